//! Times the safe Rust API, and the same work on the device traits beneath it.

mod raw;
mod safe;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use adverb::{Endpoint, Remote};
use anyhow::Result;
use tokio::runtime::Runtime;

use self::safe::Safe;
use crate::floors::duet::{Duet, spin_until};
use crate::measure::Load;
use crate::process::{Cores, PATIENCE};

/// How many small requests are in flight in a stream.
const WINDOW: usize = 32;
/// A wait that takes this many polls, which is some tens of seconds, will never end.
const MOST_POLLS: u32 = 1 << 30;

/// Work between two processes, in memory that each can map.
#[derive(Clone, Copy)]
pub enum Work {
    /// Each side writes a word that the other spins on.
    WriteLatency,
    /// Each side answers the other's message.
    SendLatency,
    /// One side writes, a request at a time, to a target that makes no calls.
    WriteStream,
    /// One side sends lists of messages, and the other posts its receives again.
    SendStream,
}

/// How the work is posted.
#[derive(Clone, Copy)]
pub enum Path {
    /// Through the `adverb` crate, polling.
    Safe,
    /// The same, with its blocking waits.
    Blocking,
    /// The same, under tokio.
    Async,
    /// Straight to the device, with nothing kept track of.
    Raw,
}

/// One end of a connection. Every request is signaled, and has a buffer of its own.
trait End: Sized {
    /// Connects over `socket`, with `window` buffers of `size` bytes in each direction.
    fn open(socket: &UnixStream, size: usize, window: usize) -> Result<Self>;

    /// The first word of the memory that the peer writes.
    fn word(&self) -> &AtomicU64;

    /// Writes `value` inline.
    fn write_word(&mut self, value: u64) -> Result<()>;

    /// Writes a buffer.
    fn write(&mut self) -> Result<()>;

    /// Sends a buffer.
    fn send(&mut self) -> Result<()>;

    /// Sends [`WINDOW`] buffers in one call.
    fn send_list(&mut self) -> Result<()>;

    /// Polls until `count` requests of the send queue have completed.
    fn finish(&mut self, count: usize) -> Result<()>;

    /// Polls until `count` messages have come.
    fn take(&mut self, count: usize) -> Result<()>;

    /// Posts again the receives of the messages that were taken.
    fn replenish(&mut self) -> Result<()>;
}

impl Path {
    /// Its name in a table.
    pub fn label(self) -> &'static str {
        match self {
            Self::Safe => "safe API",
            Self::Blocking => "blocking API",
            Self::Async => "async API",
            Self::Raw => "raw device calls",
        }
    }

    /// The mean seconds that one message takes, one way.
    pub fn time(self, work: Work, cores: Cores, load: Load) -> Result<f64> {
        match self {
            Self::Safe => time::<Safe<safe::Polling>>(work, cores, load),
            Self::Blocking => time::<Safe<safe::Blocking>>(work, cores, load),
            Self::Async => time::<Safe<Runtime>>(work, cores, load),
            Self::Raw => time::<raw::Raw>(work, cores, load),
        }
    }
}

fn time<E: End>(work: Work, cores: Cores, Load { size, count }: Load) -> Result<f64> {
    // A large write reuses one buffer, as `ucx_perftest` does.
    let window = if size > 4096 { 1 } else { WINDOW };
    let game = |per_turn: usize| Game { cores, size: size as usize, window, per_turn, count };
    match work {
        Work::WriteLatency => game(2).play(
            |end: &mut E, turn| {
                spin_until(|| end.word().load(Acquire) == turn)?;
                end.write_word(turn).and_then(|()| end.finish(1))
            },
            |end, turn| {
                end.write_word(turn).and_then(|()| end.finish(1))?;
                spin_until(|| end.word().load(Acquire) == turn)
            },
        ),
        Work::SendLatency => game(2).play(
            |end: &mut E, turn| {
                end.take(1).and_then(|()| end.send())?;
                end.replenish().and_then(|()| end.finish(usize::from(turn > 1)))
            },
            |end, _| {
                end.send().and_then(|()| end.replenish())?;
                end.take(1).and_then(|()| end.finish(1))
            },
        ),
        Work::WriteStream => game(window).play(
            |_: &mut E, _| Ok(()),
            |end, _| (0..window).try_for_each(|_| end.write()).and_then(|()| end.finish(window)),
        ),
        Work::SendStream => Game { window: 4 * WINDOW, ..game(WINDOW) }.play(
            |end: &mut E, _| end.take(WINDOW).and_then(|()| end.replenish()),
            |end, turn| {
                end.send_list().and_then(|()| end.finish(if turn > 2 { WINDOW } else { 0 }))
            },
        ),
    }
}

struct Game {
    cores: Cores,
    size: usize,
    window: usize,
    /// The messages in a turn.
    per_turn: usize,
    count: u64,
}

impl Game {
    fn play<E: End>(
        self,
        server: impl Fn(&mut E, u64) -> Result<()>,
        client: impl Fn(&mut E, u64) -> Result<()>,
    ) -> Result<f64> {
        let Self { cores, size, window, per_turn, count } = self;
        let (near, far) = UnixStream::pair()?;
        near.set_read_timeout(Some(PATIENCE))?;
        // Neither end goes before the server's process has been killed.
        let mut ends = (None, None);
        let seconds = Duet { cores, count: count.div_ceil(per_turn as u64) }.play(
            || {
                let end = ends.0.insert(E::open(&far, size, window)?);
                Ok(move |turn| server(end, turn))
            },
            |_| {
                let end = ends.1.insert(E::open(&near, size, window)?);
                Ok(move |turn| client(end, turn))
            },
        )?;
        Ok(seconds / per_turn as f64)
    }
}

/// Tells the peer how to reach this end, `connect`s to it, and returns its memory once it has too.
fn meet(
    mut socket: &UnixStream,
    own: (Endpoint, Remote),
    connect: impl FnOnce(&Endpoint) -> Result<()>,
) -> Result<Remote> {
    let mut peer = [0; Endpoint::LEN + Remote::LEN];
    socket.write_all(&[&own.0.to_bytes()[..], &own.1.to_bytes()].concat())?;
    socket.read_exact(&mut peer)?;
    connect(&Endpoint::from_bytes(&peer)?)?;
    socket.write_all(&[0])?;
    socket.read_exact(&mut [0])?;
    Ok(Remote::from_bytes(&peer[Endpoint::LEN..])?)
}
