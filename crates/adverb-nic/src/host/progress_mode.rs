//! Who looks at a transport's rings: the program as it polls, or else the service thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use adverb_sys::part::Part;

use super::{Host, Pace, network, progress, retry};
use crate::fabric::Attachment;
use crate::fabric::board::Counters;
use crate::fabric::doorbell::{Doorbell, Progress};
use crate::links::Links;

/// A program that has polled this often since the service thread last asked will poll again.
const POLLS_OF_A_LOOP: u32 = 64;
/// Traffic keeps a program from polling, so a poll counts once more for each so many bytes that the
/// program has moved since its last, up to a limit.
const BYTES_PER_POLL: u64 = 8 << 10;
const WEIGHTIEST_POLL: u64 = 24;

/// What the service thread can learn of a transport without the shard's lock.
#[repr(align(128))]
pub struct Activity {
    attachment: Attachment,
    doorbell: Part<Doorbell>,
    links: Arc<Links>,
    polls: AtomicU32,
    has_polled: AtomicBool,
    /// The time by which the transport needs a look.
    deadline: AtomicU64,
}

pub struct ProgressMode {
    pub activity: Arc<Activity>,
    /// What the service thread is doing about the transport.
    progress: Progress,
    /// Whether the program's last wait for an event ended while it still spun.
    spinner: bool,
    /// The transport's traffic when a poll was last counted, and the service thread's since then.
    traffic: u64,
    counters: Part<Counters>,
    /// Whether there has been traffic that no completion will bring the program to continue.
    pub streaming: bool,
    /// Whether a message may be waiting for a receive.
    pub(super) stalled: bool,
}

impl Activity {
    pub fn new(attachment: Attachment, links: Arc<Links>) -> Self {
        attachment.doorbell().announce(Progress::Polled);
        Self {
            doorbell: attachment.doorbell(),
            attachment,
            links,
            polls: 0.into(),
            has_polled: false.into(),
            deadline: u64::MAX.into(),
        }
    }

    pub fn slot(&self) -> u8 {
        self.attachment.slot
    }

    /// Its slot, as a bit.
    pub fn bit(&self) -> u64 {
        1 << self.slot()
    }

    #[inline]
    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    /// Has the service thread look now.
    pub fn wake(&self) {
        self.doorbell().call();
        self.links.poller().wake();
    }

    /// Has the service thread look by `deadline`, even while the program polls. The caller has the
    /// shard's lock.
    pub fn wake_by(&self, deadline: u64) {
        if deadline < self.deadline.fetch_min(deadline, Ordering::Relaxed) {
            self.links.poller().wake();
        }
    }

    pub fn deadline(&self) -> u64 {
        self.deadline.load(Ordering::Relaxed)
    }

    /// Whether the program is in a loop of polls.
    #[inline]
    pub fn is_polled(&self) -> bool {
        self.polls.load(Ordering::Relaxed) >= POLLS_OF_A_LOOP
    }

    /// Whether the program has polled at all since this was last asked.
    pub fn take_has_polled(&self) -> bool {
        self.has_polled.swap(false, Ordering::Relaxed)
    }

    /// Starts the count of the program's polls afresh.
    pub fn recount(&self) {
        self.polls.store(0, Ordering::Relaxed);
    }
}

impl ProgressMode {
    pub fn new(activity: Activity) -> Self {
        let (spinner, traffic, streaming, stalled) = Default::default();
        let counters = activity.attachment.counters();
        let (activity, progress) = (Arc::new(activity), Progress::Polled);
        Self { activity, progress, spinner, traffic, counters, streaming, stalled }
    }

    /// Counts a poll, until the program is known to be in a loop of them.
    #[inline]
    pub fn count_poll(&mut self) {
        if !self.activity.is_polled() {
            self.weigh_poll();
        }
    }

    #[cold]
    fn weigh_poll(&mut self) {
        let traffic = self.counters.traffic();
        let moved = traffic.wrapping_sub(std::mem::replace(&mut self.traffic, traffic));
        let weight = (1 + moved / BYTES_PER_POLL).min(WEIGHTIEST_POLL);
        self.activity.polls.fetch_add(weight as u32, Ordering::Relaxed);
        self.activity.has_polled.store(true, Ordering::Relaxed);
    }

    /// Whether the program is in a loop of polls, and the service thread knows it.
    pub fn will_poll(&self) -> bool {
        self.progress == Progress::Polled && self.activity.is_polled()
    }

    /// Has the service thread look by `deadline`, or within a tick of it.
    pub fn alarm(&self, deadline: u64) {
        if deadline < self.activity.deadline() {
            self.activity.deadline.store(deadline, Ordering::Relaxed);
            if self.progress == Progress::Asleep {
                self.activity.wake();
            }
        }
    }
}

/// One look by the service thread. Returns whether more traffic is likely to need it.
pub fn serve(host: &mut Host<'_>) -> bool {
    if host.mode.progress == Progress::Asleep {
        host.mode.progress = Progress::Polled;
    }
    host.mode.streaming = false;
    let before = host.setup.counters.traffic();
    progress::make(host, Pace::Serving);
    let served = host.setup.counters.traffic().wrapping_sub(before);
    host.mode.traffic = host.mode.traffic.wrapping_add(served);
    host.mode.streaming
}

/// Does what has fallen due by `now`. Whatever is still to come sets its alarm again.
pub fn expire(host: &mut Host<'_>, now: u64) {
    host.mode.activity.deadline.store(u64::MAX, Ordering::Relaxed);
    retry::expire(host, now);
    host.objects.expire(now);
    network::run(host, |network, cx| network.expire(cx, now));
}

/// Tells the peers what the service thread does next. Work that came before they knew of it
/// is done here.
pub fn set_progress(host: &mut Host<'_>, progress: Progress) {
    announce(host, progress);
    serve(host);
    host.mode.progress = progress;
}

/// The program has armed a completion queue, and may sleep where the NIC cannot see it.
pub fn expect_sleep(host: &mut Host<'_>) {
    // A program that spins first says so itself when it stops.
    if host.mode.spinner {
        return;
    }
    host.mode.activity.recount();
    if host.mode.progress == Progress::Polled {
        announce(host, Progress::Asleep);
    }
    progress::make(host, Pace::Thorough);
}

/// The program has stopped spinning for an event. Without one it goes to sleep.
pub fn end_spin(host: &mut Host<'_>, has_event: bool) {
    host.mode.spinner = has_event;
    if !has_event {
        expect_sleep(host);
    }
}

fn announce(host: &mut Host<'_>, progress: Progress) {
    network::watch(host, progress);
    host.mode.activity.doorbell().announce(progress);
}
