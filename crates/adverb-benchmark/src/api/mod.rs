//! Times the safe Rust API, and the same work on the device traits beneath it.

mod link;
mod raw;
mod safe;
mod seat;
mod waiting;

use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use adverb::{Nic, Nics, Route};
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;

use self::link::{Connection, Link};
use self::safe::Safe;
use self::seat::Seat;
use crate::floors::duet::{Duet, spin_until};
use crate::measure::Load;
use crate::process::{Cores, PATIENCE};
use crate::traffic::Work;

/// How many small requests are in flight in a stream.
const WINDOW: usize = 32;
/// A wait that takes this many polls, which is some tens of seconds, will never end.
const MOST_POLLS: u32 = 1 << 30;

/// One measurement. It forks, so it runs in a process of its own, on the device that the
/// environment names.
#[derive(Serialize, Deserialize)]
pub struct Play {
    /// How the work is posted.
    pub path: Path,
    /// What the two processes do, in memory that each can map.
    pub work: Work,
    /// Where they run.
    pub cores: Cores,
    /// How much of it.
    pub load: Load,
}

/// How the work is posted.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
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
    fn open(seat: &Seat) -> Result<Self>;

    /// The first word of the memory that the peer writes.
    fn word(&self) -> &AtomicU64;

    /// Writes `value`, inline if the device can.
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

/// The requests that are timed only through the safe API. All use the same shared memory.
trait Asking: End {
    /// Posts `count` sends, reads or writes in one call, or one atomic.
    fn ask(&mut self, work: Work, count: usize) -> Result<()>;

    /// Posts `count` receives.
    fn expect(&mut self, count: usize) -> Result<()>;
}

impl Play {
    /// The mean seconds that one message takes, one way.
    pub fn time(&self) -> Result<f64> {
        let is_efa = Nics::from_env()?.kinds() == [Nic::Efa];
        if is_efa { self.over::<Route>() } else { self.over::<Connection>() }
    }

    fn over<L: Link>(&self) -> Result<f64> {
        match self.path {
            Path::Safe => self.any::<Safe<L, waiting::Polling>>(),
            Path::Blocking => self.any::<Safe<L, waiting::Blocking>>(),
            Path::Async => self.any::<Safe<L, Runtime>>(),
            Path::Raw => self.common::<raw::Raw>(),
        }
    }

    fn any<E: Asking>(&self) -> Result<f64> {
        let (work, idle) = (self.work, |_: &mut E, _| Ok(()));
        let stream = |end: &mut E, turn| {
            end.ask(work, WINDOW).and_then(|()| end.finish(if turn > 2 { WINDOW } else { 0 }))
        };
        let receive = |end: &mut E, turn| {
            end.expect(if turn > 1 { WINDOW } else { 4 * WINDOW }).and_then(|()| end.take(WINDOW))
        };
        match work {
            Work::ReadLatency | Work::AtomicLatency => {
                self.play(1, 1, idle, |end, _| end.ask(work, 1).and_then(|()| end.finish(1)))
            }
            Work::WriteStream | Work::ReadStream => self.play(1, WINDOW, idle, stream),
            Work::Tags => self.play(0, WINDOW, receive, stream),
            _ => self.common::<E>(),
        }
    }

    fn common<E: End>(&self) -> Result<f64> {
        // A large write reuses one buffer, as `ucx_perftest` does.
        let window = if self.load.size > 4096 { 1 } else { WINDOW };
        match self.work {
            Work::WriteLatency => self.play(
                window,
                2,
                |end: &mut E, turn| {
                    spin_until(|| end.word().load(Acquire) == turn)?;
                    end.write_word(turn).and_then(|()| end.finish(1))
                },
                |end, turn| {
                    end.write_word(turn).and_then(|()| end.finish(1))?;
                    spin_until(|| end.word().load(Acquire) == turn)
                },
            ),
            Work::SendLatency => self.play(
                WINDOW,
                2,
                |end: &mut E, turn| {
                    end.take(1).and_then(|()| end.send())?;
                    end.replenish().and_then(|()| end.finish(usize::from(turn > 1)))
                },
                |end, _| {
                    end.send().and_then(|()| end.replenish())?;
                    end.take(1).and_then(|()| end.finish(1))
                },
            ),
            Work::Puts => self.play(
                window,
                window,
                |_: &mut E, _| Ok(()),
                |end, _| {
                    (0..window).try_for_each(|_| end.write()).and_then(|()| end.finish(window))
                },
            ),
            Work::SendStream => self.play(
                4 * WINDOW,
                WINDOW,
                |end: &mut E, _| end.take(WINDOW).and_then(|()| end.replenish()),
                |end, turn| {
                    end.send_list().and_then(|()| end.finish(if turn > 2 { WINDOW } else { 0 }))
                },
            ),
            _ => bail!("this work is not written for raw calls"),
        }
    }

    /// Each end has `window` buffers each way, and a turn has `per_turn` messages.
    fn play<E: End>(
        &self,
        window: usize,
        per_turn: usize,
        server: impl Fn(&mut E, u64) -> Result<()>,
        client: impl Fn(&mut E, u64) -> Result<()>,
    ) -> Result<f64> {
        let (near, far) = UnixStream::pair()?;
        near.set_read_timeout(Some(PATIENCE))?;
        let size = self.load.size as usize;
        let seat = |socket, serves| Seat { socket, serves, size, window };
        let duet = Duet { cores: self.cores, count: self.load.count.div_ceil(per_turn as u64) };
        // Neither end goes before the server's process has been killed.
        let mut ends = (None, None);
        let seconds = duet.play(
            || {
                let end = ends.0.insert(E::open(&seat(far, true))?);
                Ok(move |turn| server(end, turn))
            },
            |_| {
                let end = ends.1.insert(E::open(&seat(near, false))?);
                Ok(move |turn| client(end, turn))
            },
        )?;
        Ok(seconds / per_turn as f64)
    }
}
