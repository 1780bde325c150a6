//! The service thread, which reads the links, and does each transport's work when the program does not.
//!
//! While the program polls a transport, the thread only checks now and then that this is still so.
//! While a peer streams to one that is not polled, it spins. Otherwise it sleeps until it is woken.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use adverb_sys::clock::clock;
use adverb_sys::scheduling::prefer_short_slices;
use adverb_sys::worker::{Paused, checkpoint};
use rustix::event::epoll;

use super::{Core, inspection};
use crate::device::{Device, Member};
use crate::fabric::doorbell::Progress;
use crate::host::{Activity, Host, network, progress_mode, routing};
use crate::links::{Event, Reader};
use crate::poller::Wakeup;

/// The time between checks that the program still polls, in nanoseconds like the rest.
const TICK: u64 = 2_000_000;
/// The shortest spin for a stream's next frame, and the longest.
const BRIEF_SPIN: u64 = 4_000;
const SPIN: u64 = 100_000;
/// How long a stream may keep the thread from its sockets.
const SOCKET_PERIOD: u64 = 250_000;
/// How long it waits for a shard's lock, before it serves the others and leaves that for a tick.
const LOCK_WAIT: Duration = Duration::from_micros(500);

struct Service<'a> {
    core: &'a Core,
    reader: Reader<'a>,
    transports: Vec<Watched>,
}

/// A transport, and what the thread is doing about it.
struct Watched {
    device: Arc<Device>,
    activity: Arc<Activity>,
    progress: Progress,
    /// Whether the thread has learnt of work for it.
    is_due: bool,
    /// How long the next spin may last. It grows when the last ended just too soon.
    spin: u64,
    /// When a spin last found work, or ended.
    busy_at: u64,
    /// When the count of the program's polls last began.
    counted_from: u64,
    /// Until when it is left alone, since a thread that is not running has its shard.
    left_until: u64,
}

pub fn run(core: &Core) -> ControlFlow<Paused> {
    prefer_short_slices();
    let mut service = Service { core, reader: Reader::new(&core.links), transports: Vec::new() };
    let (mut ready, mut waited_at) = (Vec::<epoll::Event>::with_capacity(64), 0);
    while !core.stopping.load(Ordering::Acquire) {
        let next = service.turn();
        checkpoint()?;
        let now = clock();
        if next > now || now - waited_at > SOCKET_PERIOD {
            let wakeups = core.links.poller().wait(&mut ready, next.saturating_sub(now));
            wakeups.for_each(|wakeup| service.heed(wakeup));
            waited_at = clock();
        }
    }
    ControlFlow::Continue(())
}

impl Service<'_> {
    /// Does all that is due, and returns when more will be.
    fn turn(&mut self) -> u64 {
        let (core, now) = (self.core, clock());
        self.reader.expire(now, || core.nodes_in_use());
        self.find_transports();
        for event in std::mem::take(&mut self.reader.events) {
            self.deliver(event);
        }
        let next = self.transports.iter_mut().map(|transport| transport.step(core, now)).min();
        next.unwrap_or(u64::MAX).min(self.reader.deadline())
    }

    fn heed(&mut self, wakeup: Wakeup) {
        match wakeup {
            Wakeup::Eventfd => {}
            Wakeup::Listener => self.reader.accept(),
            Wakeup::Link(node) => self.reader.serve(node),
            Wakeup::Network(slot) => self.visit(1 << slot, network::heed),
            Wakeup::Interfaces => self.core.heed_interfaces(),
        }
    }

    fn deliver(&mut self, event: Event) {
        let recipient = self.core.recipient.get();
        match event {
            Event::Cm(link, bytes) => {
                self.visit(link.subscribers(), |host| routing::drain(host, &link));
                recipient.inspect(|recipient| recipient.receive(link.node, &bytes));
            }
            Event::Transport { link, from, to, bytes, mut files } => {
                let slots = 1u64.checked_shl(to.into()).unwrap_or(0);
                self.visit(slots, |host| {
                    routing::hear(host, &link, from, &bytes, std::mem::take(&mut files));
                });
            }
            Event::Ready(link) => {
                self.visit(link.subscribers(), |host| routing::open_rings(host, &link));
            }
            // A transport may have been about to subscribe.
            Event::Closed(link) => self.visit(u64::MAX, |host| routing::close_rings(host, &link)),
            Event::Departed(node) => _ = recipient.inspect(|recipient| recipient.departed(node)),
            Event::Foreign(socket, bytes) => {
                if !inspection::answer(self.core, &socket, &bytes) {
                    log::warn!(
                        "a link from another process was refused: it runs another version of adverb"
                    );
                }
            }
        }
    }

    /// Runs `action` on the transports whose slots are among the bits of `slots`.
    fn visit(&mut self, slots: u64, mut action: impl FnMut(&mut Host<'_>)) {
        for transport in self.transports.iter_mut().filter(|it| slots & it.activity.bit() != 0) {
            transport.device.with_transport(transport.activity.slot(), &mut action);
            transport.is_due = true;
        }
    }

    fn find_transports(&mut self) {
        let known = self.transports.iter().fold(0, |bits, it| bits | it.activity.bit());
        if self.core.links.fabric.seat().slots_taken() == known {
            return;
        }
        for device in self.core.devices() {
            let new = device.activities().into_iter().filter(|it| known & it.bit() == 0);
            self.transports.extend(new.map(|activity| Watched::new(device.clone(), activity)));
        }
    }
}

impl Watched {
    fn new(device: Arc<Device>, activity: Arc<Activity>) -> Self {
        let progress = Progress::Polled;
        Self {
            device,
            activity,
            progress,
            is_due: true,
            spin: SPIN,
            busy_at: 0,
            counted_from: 0,
            left_until: 0,
        }
    }

    fn with<T>(&self, action: impl FnOnce(&mut Host<'_>) -> T) -> Option<T> {
        let slot = self.activity.slot();
        let mut shard = self.device.shards.lock_home_within(Member::Transport(slot), LOCK_WAIT)?;
        Some(action(&mut shard.host(slot)))
    }

    /// Does what is due, and returns when more will be.
    fn step(&mut self, core: &Core, now: u64) -> u64 {
        if now >= self.left_until && self.work(core, now).is_none() {
            (self.is_due, self.left_until) = (true, clock() + TICK);
        }
        self.left_until.max(self.activity.deadline().min(match self.progress {
            _ if self.is_due => 0,
            Progress::Served => 0,
            Progress::Polled => self.counted_from + TICK,
            Progress::Asleep => u64::MAX,
        }))
    }

    /// This and the methods below return `None` if the shard cannot be had.
    fn work(&mut self, core: &Core, now: u64) -> Option<()> {
        let is_tick = self.progress == Progress::Polled && now >= self.counted_from + TICK;
        let is_called = self.activity.doorbell().take_call();
        let is_due = std::mem::take(&mut self.is_due)
            || is_called
            || now >= self.activity.deadline()
            || is_tick && !self.activity.is_polled();
        let is_streaming = is_due && self.look(core, now)?;
        match self.progress {
            Progress::Served => self.spin(is_streaming)?,
            _ if is_streaming => self.start_spinning()?,
            _ if is_due => self.rest()?,
            _ if is_tick => self.recount(now),
            _ => {}
        }
        Some(())
    }

    /// Does all that there is to do. Returns whether more is likely to follow.
    fn look(&mut self, core: &Core, now: u64) -> Option<bool> {
        let (is_streaming, port, notices, stopped) = self.with(|host| {
            if now >= self.activity.deadline() {
                progress_mode::expire(host, now);
            }
            let is_streaming = progress_mode::serve(host);
            let stopped = std::mem::take(&mut host.qps.stopped);
            (is_streaming, host.setup.port.id, network::take_notices(host), stopped)
        })?;
        if let Some(recipient) = core.recipient.get() {
            notices.into_iter().for_each(|notice| recipient.receive_remote(port, notice));
            stopped.into_iter().for_each(|qps| recipient.qp_stopped(qps));
        }
        Some(is_streaming)
    }

    fn start_spinning(&mut self) -> Option<()> {
        let now = clock();
        // A program that is running may be waiting for this very processor. Each moment spun there
        // also makes the scheduler slower to let this thread in the next time.
        if self.activity.take_has_polled() {
            self.spin = BRIEF_SPIN;
        } else if now - self.busy_at < SPIN {
            self.spin = SPIN;
        }
        self.recount(now);
        self.busy_at = now;
        self.set_progress(Progress::Served)
    }

    /// Spins for a moment, and stops once the stream has ended or the program has taken over.
    fn spin(&mut self, was_busy: bool) -> Option<()> {
        let is_busy = (0..32)
            .try_fold(was_busy, |is_busy, _| Some(is_busy | self.with(progress_mode::serve)?))?;
        let now = clock();
        if is_busy {
            self.busy_at = now;
        }
        if now - self.busy_at >= self.spin || self.activity.is_polled() {
            (self.spin, self.busy_at) = (BRIEF_SPIN.max(self.spin / 2), now);
            self.rest()?;
        }
        Some(())
    }

    fn rest(&mut self) -> Option<()> {
        self.set_progress(if self.activity.is_polled() {
            Progress::Polled
        } else {
            Progress::Asleep
        })?;
        self.recount(clock());
        Some(())
    }

    fn set_progress(&mut self, progress: Progress) -> Option<()> {
        self.with(|host| progress_mode::set_progress(host, progress))?;
        self.progress = progress;
        Some(())
    }

    /// Starts the count of the program's polls afresh, unless it is recent and still adding up.
    /// Otherwise a thread that peers keep waking would never notice that it is not needed.
    fn recount(&mut self, now: u64) {
        if self.activity.is_polled() || now - self.counted_from >= TICK {
            self.activity.recount();
            self.counted_from = now;
        }
    }
}
