//! Who looks at the rings: the program as it polls, or else the service thread.

use std::sync::Arc;

use super::Pace;
use super::protocol::{Bell, Presence};
use super::pulse::{Pulse, Source};
use crate::engine::Engine;

/// Traffic keeps a program from polling, so a poll counts once more for each so many bytes that the
/// program has moved since its last, up to a limit.
const BYTES_PER_POLL: u64 = 8 << 10;
const WEIGHTIEST_POLL: u64 = 24;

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
        self.pulse.count_poll(weight as u32);
    }

    /// Whether the program is in a loop of polls.
    pub fn will_poll(&self) -> bool {
        self.service == Presence::Watching && self.pulse.is_attended()
    }

    /// Has the service thread look by `deadline`, or within a tick of it.
    pub fn alarm(&self, deadline: u64) {
        if deadline < self.pulse.deadline() {
            self.pulse.set_deadline(deadline);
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
        self.attention.pulse.set_deadline(u64::MAX);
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
