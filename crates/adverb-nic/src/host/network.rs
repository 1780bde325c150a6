//! Giving the network the use of a transport's QPs, and deciding who looks at that and how often.

use std::mem;
use std::sync::Arc;

use adverb_sys::clock::clock;
use adverb_verbs::{AddressVector, Error, Gid, QpNumber, Result};
use adverb_wire::roce::Flow;
use rustix::event::epoll::EventFlags;

use super::multicast::Multicast;
use super::xrc::Targets;
use super::{Host, Pace, backlog, endpoint, requester};
use crate::fabric::doorbell::Progress;
use crate::net::{
    Context, Effects, IwarpTransport, Look, Notice, QpTable, RoceTransport, Transport,
};
use crate::objects::Objects;
use crate::objects::qp::{Qp, QpIndex};
use crate::poller::Wakeup;

/// A program that waits for a write by watching its memory also polls now and then. So after a write
/// that no poll saw, the network wakes the service thread this many times even while it polls.
const EXTRA_WAKEUPS: u8 = 16;

/// A look at the network is a system call, which would slow a program whose peers are all on this
/// host. So after this many polls without traffic, only one in [`IDLE_POLL_INTERVAL`] looks.
const IDLE_POLLS: u32 = 256;
const IDLE_POLL_INTERVAL: u32 = 16;

/// Posts with less than this between them, in nanoseconds, are a burst. After its first few, a
/// request that follows an unacknowledged one waits for the next look at the network, which that ACK
/// or a poll brings. Many then share a system call.
const BURST_GAP: u64 = 2_000;
const SENT_AT_ONCE: u32 = 4;
const MOST_DEFERRED: u32 = 32;

pub struct Network {
    transport: Transport,
    effects: Effects,
    /// The QPs whose requests wait for the next look.
    deferred: Vec<QpIndex>,
    /// How many posts the latest burst has, and when the last of them ended.
    burst: (u32, u64),
    /// The polls since there was traffic.
    quiet_polls: u32,
    /// Whether it will wake the service thread.
    is_armed: bool,
    extra_wakeups: u8,
}

/// The parts of a [`Host`] that the network borrows.
struct Borrowed<'a> {
    targets: Targets<'a>,
    multicast: &'a Multicast,
}

impl Network {
    pub fn new(transport: Transport) -> Box<Self> {
        let (effects, deferred, burst, quiet_polls, is_armed, extra_wakeups) = Default::default();
        Box::new(Self { transport, effects, deferred, burst, quiet_polls, is_armed, extra_wakeups })
    }
}

/// Readies a new transport.
pub fn enter(host: &mut Host<'_>) -> Result<()> {
    let (Some(network), links) = (&host.network, &host.setup.links) else { return Ok(()) };
    let (socket, wakeup) = (network.transport.readiness(), Wakeup::Network(host.setup.slot));
    let watched = links.poller().watch(socket, wakeup, EventFlags::ONESHOT);
    watched.map_err(|error| Error::system("watching the network", error))?;
    let Some(roce) = roce(host) else { return Ok(()) };
    // With a link to each of the others on the UDP port, it learns when one goes.
    for node in roce.neighbours() {
        roce.probe();
        links.to(node)?;
    }
    Ok(())
}

pub fn roce<'a>(host: &'a mut Host<'_>) -> Option<&'a mut RoceTransport> {
    match &mut host.network.as_mut()?.transport {
        Transport::Roce(roce) => Some(roce),
        Transport::Iwarp(_) => None,
    }
}

/// The way along `path`, if that leads to another host by RoCE.
#[inline]
pub(super) fn flow(host: &Host<'_>, path: &AddressVector) -> Option<Flow> {
    match &host.network.as_ref()?.transport {
        Transport::Roce(roce) => roce.flow(path),
        Transport::Iwarp(_) => None,
    }
}

/// Runs `work` if the network is RoCE.
pub(super) fn on_roce<T>(
    host: &mut Host<'_>,
    work: impl FnOnce(&mut RoceTransport, &mut Context<'_>) -> T,
) -> Option<T> {
    run(host, |transport, cx| match transport {
        Transport::Roce(roce) => Some(work(roce, cx)),
        Transport::Iwarp(_) => None,
    })?
}

/// Runs `work` if the network is iWARP.
pub fn on_iwarp<T>(
    host: &mut Host<'_>,
    work: impl FnOnce(&mut IwarpTransport, &mut Context<'_>) -> T,
) -> Option<T> {
    run(host, |transport, cx| match transport {
        Transport::Iwarp(iwarp) => Some(work(iwarp, cx)),
        Transport::Roce(_) => None,
    })?
}

/// Runs `work` if there is a network, and then applies its effects.
#[inline(never)]
pub(super) fn run<T>(
    host: &mut Host<'_>,
    work: impl FnOnce(&mut Transport, &mut Context<'_>) -> T,
) -> Option<T> {
    let Network { transport, effects, .. } = host.network.as_deref_mut()?;
    let targets = Targets { qps: host.qps, arriving: host.arriving, setup: host.setup };
    let (qps, notices) =
        (&mut Borrowed { targets, multicast: host.multicast }, effects.notices.len());
    let (objects, counters) = (&mut *host.objects, &*host.setup.counters);
    let result = work(transport, &mut Context { qps, objects, counters, effects });
    if effects.notices.len() != notices {
        host.mode.activity.wake();
    }
    apply_effects(host);
    Some(result)
}

/// Starts the requests of a QP that [is remote](Qp::is_remote).
#[inline(never)]
pub(super) fn transmit(host: &mut Host<'_>, index: QpIndex) {
    let (sq, Some(network)) = (&host.qps[index].qp.sq, host.network.as_deref_mut()) else { return };
    let (count, ended) = network.burst;
    let count = if clock() < ended + BURST_GAP { count.saturating_add(1) } else { 1 };
    if count > SENT_AT_ONCE && sq.in_flight() != 0 && sq.unsent() < MOST_DEFERRED {
        network.deferred.extend((network.deferred.last() != Some(&index)).then_some(index));
        network.quiet_polls = 0;
    } else {
        run(host, |transport, cx| transport.transmit(cx, index));
    }
    if let Some(network) = host.network {
        network.burst = (count, clock());
    }
}

/// Takes the events that the service thread must give to the connection manager.
pub fn take_notices(host: &mut Host<'_>) -> Vec<Notice> {
    host.network.as_mut().map(|it| mem::take(&mut it.effects.notices)).unwrap_or_default()
}

/// Takes what has come, and sends what follows from it.
#[inline(never)]
pub(super) fn look_at(host: &mut Host<'_>, pace: Pace) {
    let Some(network) = host.network else { return };
    let polls = network.quiet_polls;
    network.quiet_polls = polls.wrapping_add(1);
    let look = match pace {
        Pace::Thorough | Pace::Serving => Look::Thorough,
        _ if polls > IDLE_POLLS && !polls.is_multiple_of(IDLE_POLL_INTERVAL) => return,
        _ if host.mode.will_poll() => Look::PollingLoop,
        _ => Look::Poll,
    };
    while let Some(index) = host.network.as_mut().and_then(|it| it.deferred.pop()) {
        if host.qps.find(index).is_some_and(|endpoint| endpoint.qp.is_remote) {
            run(host, |transport, cx| transport.transmit(cx, index));
        }
    }
    let seen = run(host, |transport, cx| {
        transport.exchange(cx, look);
        (cx.effects.one_sided.take(), mem::take(&mut cx.effects.answered))
    });
    if let (Some((Some(is_whole), answered)), Look::Thorough, Some(network)) =
        (seen, look, &mut host.network)
    {
        // The service thread may spin for more. But a program that has polled since the last is
        // running, and may need that thread's processor to see a whole write.
        let activity = &host.mode.activity;
        let is_awaited = is_whole && (activity.take_has_polled() || activity.is_polled());
        host.mode.streaming |= !is_awaited;
        // A program that awaits an ACK would also have found a write that came with it.
        if !(is_awaited && answered) {
            network.extra_wakeups = EXTRA_WAKEUPS;
        }
    }
}

/// Has the network wake the service thread, unless the program will see what comes first.
pub(super) fn watch(host: &mut Host<'_>, progress: Progress) {
    if let Some(network) = host.network
        && !network.is_armed
        && (progress == Progress::Asleep
            || progress == Progress::Polled && network.extra_wakeups != 0)
    {
        let (socket, wakeup) = (network.transport.readiness(), Wakeup::Network(host.setup.slot));
        host.setup.links.poller().change(socket, wakeup, EventFlags::IN | EventFlags::ONESHOT);
        network.is_armed = true;
    }
}

/// The network has woken the service thread.
pub fn heed(host: &mut Host<'_>) {
    if let Some(network) = host.network {
        network.is_armed = false;
        network.extra_wakeups = network.extra_wakeups.saturating_sub(1);
    }
}

/// Starts or stops hearing what other hosts send to a multicast group.
pub(super) fn set_membership(host: &mut Host<'_>, group: Gid, is_member: bool) -> Result<()> {
    roce(host).map_or(Ok(()), |roce| roce.set_membership(group, is_member))
}

fn apply_effects(host: &mut Host<'_>) {
    let Some(Network { effects, quiet_polls, .. }) = host.network.as_deref_mut() else {
        return;
    };
    if mem::take(&mut effects.had_traffic) {
        *quiet_polls = 0;
    }
    host.mode.streaming |= mem::take(&mut effects.streaming);
    effects.alarm.take().inspect(|&due| host.mode.alarm(due));
    // Each of these may call the network again.
    let [halted, starved, released] =
        [&mut effects.halted, &mut effects.starved, &mut effects.released].map(mem::take);
    halted.into_iter().for_each(|index| endpoint::halt(host, index));
    starved.into_iter().for_each(|index| backlog::await_receive(host, index));
    released.into_iter().for_each(|index| requester::resume(host, index));
}

impl QpTable for Borrowed<'_> {
    fn index_of(&self, number: QpNumber) -> Option<QpIndex> {
        self.targets.qps.index_of(number)
    }

    fn qp(&mut self, index: QpIndex) -> &mut Qp {
        &mut self.targets.qps[index].qp
    }

    fn attached(&self, group: Gid) -> Arc<[QpIndex]> {
        self.multicast.attached(group)
    }

    fn with_target(
        &mut self,
        objects: &mut Objects,
        target: QpNumber,
        srq: QpNumber,
        serve: &mut dyn FnMut(&mut Qp, &mut Objects),
    ) -> bool {
        let Ok(index) = self.targets.enter(objects, target, srq) else { return false };
        serve(self.qp(index), objects);
        self.targets.leave(index, target, srq, None);
        true
    }
}
