//! Who looks at the rings: the program as it polls, or else the service thread.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};

use super::Pace;
use super::peer::PeerId;
use super::protocol::{Bell, Presence};
use crate::engine::Engine;
use crate::sys::fork::PrivateFd;

/// A program that has polled this often since the service thread last asked will poll again.
const ATTENTIVE: u32 = 64;
/// Traffic keeps a program from polling, so a poll counts once more for each so many bytes that the
/// program has moved since its last, up to a limit.
const BYTES_PER_POLL: u64 = 8 << 10;
const WEIGHTIEST_POLL: u64 = 24;

/// What the service thread can use without the engine's lock.
pub struct Pulse {
    epoll: PrivateFd,
    pub(super) bell: Arc<PrivateFd>,
    polls: AtomicU32,
    stirred: AtomicBool,
    /// The time by which the engine needs a look.
    deadline: AtomicU64,
}

/// What woke the service thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Bell,
    /// The listener, or a socket that has not yet said whose it is.
    Door,
    /// The socket that other hosts send to.
    Network,
    Peer(PeerId),
}

pub struct Attention {
    pub pulse: Arc<Pulse>,
    /// What the service thread is doing.
    service: Presence,
    /// Whether the program's last wait for an event ended while it still spun.
    spinner: bool,
    /// The process's traffic when a poll was last counted, and the service thread's since then.
    traffic: u64,
    /// Whether there has been traffic that no completion will bring the program to continue.
    pub streaming: bool,
    /// Whether a message may be waiting for a receive.
    pub(super) stalled: bool,
}

impl Pulse {
    pub fn new() -> io::Result<Self> {
        let epoll = PrivateFd::open(|| epoll::create(CreateFlags::CLOEXEC))?;
        let bell = Arc::new(PrivateFd::open(|| {
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
        })?);
        let pulse = Self {
            epoll,
            bell,
            polls: AtomicU32::new(0),
            stirred: AtomicBool::new(false),
            deadline: AtomicU64::new(u64::MAX),
        };
        pulse.watch(&*pulse.bell, Source::Bell, EventFlags::IN)?;
        Ok(pulse)
    }

    /// Reports each change of `file` once, so the bell is never read.
    pub fn watch(&self, file: impl AsFd, source: Source, interest: EventFlags) -> io::Result<()> {
        let _ = epoll::delete(&self.epoll, &file);
        Ok(epoll::add(&self.epoll, &file, source.into(), interest | EventFlags::ET)?)
    }

    /// Reports a file that is watched when it can next be read, and then no more.
    pub fn watch_once(&self, file: impl AsFd, source: Source) {
        // It allocates nothing, and so does not fail.
        let _ =
            epoll::modify(&self.epoll, file, source.into(), EventFlags::IN | EventFlags::ONESHOT);
    }

    /// From now on, also reports when a file that is watched has room.
    pub fn watch_room(&self, file: impl AsFd, source: Source) {
        // It allocates nothing, and so does not fail.
        let _ = epoll::modify(&self.epoll, file, source.into(), EventFlags::OUT | EventFlags::ET);
    }

    /// Sleeps until something happens, or for `nanoseconds` rounded up to a millisecond.
    pub fn wait(&self, events: &mut Vec<Event>, nanoseconds: u64) -> impl Iterator<Item = Source> {
        const HOUR: u64 = 3_600_000_000_000;
        let timeout = Timespec::try_from(std::time::Duration::from_nanos(nanoseconds.min(HOUR)));
        // It fails only if a debugger interrupts it.
        let _ = epoll::wait(&self.epoll, spare_capacity(events), timeout.ok().as_ref());
        events.drain(..).map(|event| match event.data.u64() {
            0 => Source::Bell,
            1 => Source::Door,
            2 => Source::Network,
            id => Source::Peer(PeerId((id - 3) as u16)),
        })
    }

    /// Wakes the service thread.
    pub fn ring(&self) {
        ring(&self.bell);
    }

    pub fn deadline(&self) -> u64 {
        self.deadline.load(Ordering::Relaxed)
    }

    pub fn is_attended(&self) -> bool {
        self.polls.load(Ordering::Relaxed) >= ATTENTIVE
    }

    /// Whether the program has polled at all since this was last asked.
    pub fn take_stirred(&self) -> bool {
        self.stirred.swap(false, Ordering::Relaxed)
    }

    /// Starts the count of the program's polls afresh.
    pub fn recount(&self) {
        self.polls.store(0, Ordering::Relaxed);
    }
}

impl From<Source> for EventData {
    fn from(source: Source) -> Self {
        Self::new_u64(match source {
            Source::Bell => 0,
            Source::Door => 1,
            Source::Network => 2,
            Source::Peer(id) => 3 + u64::from(id.0),
        })
    }
}

#[cold]
pub(super) fn ring(bell: &PrivateFd) {
    // It fails only when the count is full, after 2⁶⁴ rings.
    let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
}

impl Attention {
    pub fn new(pulse: Arc<Pulse>) -> Self {
        Self {
            pulse,
            service: Presence::Watching,
            spinner: false,
            traffic: 0,
            streaming: false,
            stalled: false,
        }
    }

    #[cold]
    fn count_poll(&mut self, traffic: u64) {
        let moved = traffic.wrapping_sub(std::mem::replace(&mut self.traffic, traffic));
        let weight = (1 + moved / BYTES_PER_POLL).min(WEIGHTIEST_POLL);
        self.pulse.polls.fetch_add(weight as u32, Ordering::Relaxed);
        self.pulse.stirred.store(true, Ordering::Relaxed);
    }

    /// Whether the program is in a loop of polls.
    pub fn will_poll(&self) -> bool {
        self.service == Presence::Watching && self.pulse.is_attended()
    }

    /// Has the service thread look by `deadline`, or within a tick of it.
    pub fn alarm(&self, deadline: u64) {
        if deadline < self.pulse.deadline() {
            self.pulse.deadline.store(deadline, Ordering::Relaxed);
            if self.service == Presence::Asleep {
                self.pulse.ring();
            }
        }
    }
}

impl Engine {
    /// Counts a poll, until the program is known to be in a loop of them.
    #[inline(always)]
    pub fn count_poll(&mut self) {
        if !self.attention.pulse.is_attended() {
            self.attention.count_poll(self.fabric.counters().traffic());
        }
    }

    /// One turn of the service thread. Returns whether more traffic is likely to need it.
    pub fn serve(&mut self, sources: &[Source]) -> bool {
        if self.attention.service == Presence::Asleep {
            self.attention.service = Presence::Watching;
        }
        self.attention.streaming = false;
        for &source in sources {
            self.tend(source);
        }
        let before = self.fabric.counters().traffic();
        self.progress(Pace::Thorough);
        let served = self.fabric.counters().traffic().wrapping_sub(before);
        self.attention.traffic = self.attention.traffic.wrapping_add(served);
        self.attention.streaming
    }

    /// Does what has fallen due by `now`. Whatever is still to come sets its alarm again.
    pub fn expire(&mut self, now: u64) {
        self.attention.pulse.deadline.store(u64::MAX, Ordering::Relaxed);
        self.retry_due(now);
        self.expire_remotes(now);
        self.tend(Source::Door);
    }

    /// Tells the peers what the service thread does next. Work that came before they knew of it
    /// is done here.
    pub fn set_presence(&mut self, presence: Presence) {
        self.announce(presence);
        self.serve(&[]);
        self.attention.service = presence;
    }

    /// The program has armed a completion queue, and may sleep where the NIC cannot see it.
    pub fn expect_sleep(&mut self) {
        // A program that spins first says so itself when it stops.
        if self.attention.spinner {
            return;
        }
        self.attention.pulse.recount();
        if self.attention.service == Presence::Watching {
            self.announce(Presence::Asleep);
        }
        self.progress(Pace::Thorough);
    }

    /// The program has stopped spinning for an event. Without one it goes to sleep.
    pub fn end_spin(&mut self, has_event: bool) {
        self.attention.spinner = has_event;
        if !has_event {
            self.expect_sleep();
        }
    }

    fn announce(&mut self, presence: Presence) {
        self.watch_network(presence);
        Bell::announce(
            self.peers.iter().filter_map(|peer| Some(peer.inbound.as_ref()?.bell())),
            presence,
        );
    }
}
