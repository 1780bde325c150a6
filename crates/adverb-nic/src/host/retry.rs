//! Trying a rejected request again, and giving up on it.
//!
//! A request is never lost here, so no timer runs while it is in a ring: a peer that is merely
//! stopped breaks nothing. The limits of verbs apply from its first rejection, as lengths of time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::mem;

use adverb_sys::clock::clock;
use adverb_sys::span::Span;
use adverb_verbs::{Failure, QpType, RNR_RETRY_FOREVER, SrqId, Statistic, Status, rnr_delay};

use super::backlog::Backlog;
use super::choice::Way;
use super::frame::Frame;
use super::peer::PeerId;
use super::rejection::Rejection;
use super::requester::Wait;
use super::{Endpoint, Host, backlog, endpoint, requester};
use crate::Link;
use crate::limits::retry_limit;
use crate::objects::qp::QpIndex;

const MILLISECOND: u64 = 1_000_000;
/// The longest that a request is retried when no process could ever answer it.
const WITHOUT_PEER: u64 = 1000 * MILLISECOND;
/// After this long a wait looks like a hang, and is explained.
const WARN_AFTER: u64 = 2000 * MILLISECOND;
const LONGEST_PAUSE: u64 = 100 * MILLISECOND;
/// How long a sender of unreliable messages waits for a receiver to catch up.
const CATCH_UP: u64 = 500 * MILLISECOND;
/// How long it then waits for none, if that was in vain.
const IGNORE_PAUSES: u64 = 10_000 * MILLISECOND;

#[derive(Default)]
pub struct Retries {
    timers: BinaryHeap<Reverse<(u64, QpIndex)>>,
    pub(super) backlogs: HashMap<SrqId, Backlog>,
}

/// The tries at one request so far.
#[derive(Clone, Copy)]
pub struct Retry {
    pub(super) position: u32,
    /// The status that it gets if they are in vain.
    pub(super) status: Status,
    since: u64,
    explained: bool,
}

#[cold]
pub(super) fn take_nak(host: &mut Host<'_>, nak: &Frame, payload: Span<'_>) {
    let Some(index) = host.qps.index_of(nak.destination) else { return };
    let Some(endpoint) = host.qps.current(index, nak.epoch) else { return };
    if endpoint.qp.sq.is_idle() && !endpoint.qp.sq.is_midway() {
        return;
    }
    endpoint.rewind();
    let rejection = Rejection::decode(payload).unwrap_or(Rejection::NoQp);
    let reason = || rejection.explain(nak.source, nak.psn);
    match &rejection {
        Rejection::Fatal(failure) => {
            endpoint::fail_send(host, index, Failure { status: failure.status, reason: reason() });
        }
        Rejection::NoRendezvous => {
            let peer = &mut host.peers[endpoint.requester.peer];
            peer.long_way.refuse(Way::Rendezvous);
            peer.mapped_way.refuse(Way::Rendezvous);
        }
        Rejection::NotReady(timer) => {
            endpoint.qp.statistics.count(Statistic::RnrNaks);
            let (tries, delay) =
                (endpoint.qp.attributes.rnr_retry, rnr_delay(*timer).as_nanos() as u64);
            // iWARP has no `rnr_retry`. There it is the responder that gives up.
            let is_endless = tries == RNR_RETRY_FOREVER || host.setup.port.link == Link::Iwarp;
            let limit = if is_endless { u64::MAX } else { u64::from(tries) * delay };
            count_try(
                host,
                index,
                Status::RnrRetryExceeded,
                limit,
                |waited| delay.max(waited.min(LONGEST_PAUSE)),
                reason,
            );
        }
        Rejection::State(_) if endpoint.qp.parts.kind == QpType::Srd => {
            endpoint::fail_send(
                host,
                index,
                Failure { status: Status::RemoteAborted, reason: reason() },
            );
        }
        _ => retry_unanswered(host, index, u64::MAX, reason),
    }
    // On SRD, the requests after one that has failed go on.
    requester::resume(host, index);
}

/// The oldest request of an idle queue pair has nowhere to go.
pub(super) fn retry_lost(host: &mut Host<'_>, index: QpIndex, reason: &str) {
    host.qps[index].rewind();
    retry_unanswered(host, index, WITHOUT_PEER, || reason.into());
}

/// A receiver of a QP's unreliable messages has fallen behind.
#[cold]
pub(super) fn take_pause(host: &mut Host<'_>, frame: &Frame) {
    let Some(index) = host.qps.index_of(frame.destination) else { return };
    let (Endpoint { qp, requester, .. }, now) = (&mut host.qps[index], clock());
    if qp.parts.kind.is_reliable() || qp.sq.fans_out() || now < requester.ignores_pauses_until {
        return;
    }
    match &mut requester.wait {
        Some(Wait::Paused { receivers, .. }) => *receivers += 1,
        wait => {
            *wait = Some(Wait::Paused { receivers: 1, until: now + CATCH_UP });
            set_timer(host, index, now + CATCH_UP);
        }
    }
}

/// The responder has a receive now, so there is no need to wait out a timer.
#[cold]
pub(super) fn take_resume(host: &mut Host<'_>, frame: &Frame) {
    let Some(index) = host.qps.index_of(frame.destination) else { return };
    let endpoint = &mut host.qps[index];
    let is_next = endpoint.psn() == frame.psn;
    match &mut endpoint.requester.wait {
        Some(Wait::Paused { receivers: receivers @ 2.., .. }) => return *receivers -= 1,
        Some(Wait::Paused { .. }) => {}
        Some(Wait::Until(_)) if is_next => {}
        _ => return,
    }
    endpoint.requester.wait = None;
    host.mode.streaming |= !endpoint.qp.parts.kind.is_reliable();
    requester::resume(host, index);
}

/// Holds a QP's datagrams back for a moment, while the link to other hosts catches up.
pub(super) fn await_link(host: &mut Host<'_>, index: QpIndex) {
    let due = clock() + MILLISECOND / 4;
    host.qps[index].requester.wait = Some(Wait::Until(due));
    set_timer(host, index, due);
}

/// Has a QP's requester looked at when `due` comes.
pub(super) fn set_timer(host: &mut Host<'_>, index: QpIndex, due: u64) {
    host.retries.timers.push(Reverse((due, index)));
    host.mode.alarm(due);
}

pub(super) fn expire(host: &mut Host<'_>, now: u64) {
    backlog::review(host, now);
    while let Some(&Reverse((due, index))) = host.retries.timers.peek() {
        if due > now {
            return host.mode.alarm(due);
        }
        host.retries.timers.pop();
        let Some(Endpoint { requester, .. }) = host.qps.find_mut(index) else { continue };
        match requester.wait {
            Some(Wait::Until(until)) if until == due => {}
            Some(Wait::Room) if requester.room_alarm == due => {}
            Some(Wait::Paused { until, .. }) if until == due => {
                requester.ignores_pauses_until = now + IGNORE_PAUSES;
            }
            _ => continue,
        }
        requester.wait = None;
        requester::resume(host, index);
    }
}

/// Sends again whatever was on its way to a peer that has departed, so that it fails.
pub(super) fn restart_requesters(host: &mut Host<'_>, id: PeerId) {
    for index in host.qps.indices() {
        let endpoint = &mut host.qps[index];
        if endpoint.requester.peer == id
            && !endpoint.qp.is_remote
            && !matches!(endpoint.requester.wait, Some(Wait::Until(_)))
        {
            endpoint.requester.tail = None;
            endpoint.rewind();
            // One that never answered may live on, and refuse the next link as well.
            if host.peers[id].inbound.is_none()
                && matches!(endpoint.qp.parts.kind, QpType::Rc | QpType::Dci)
                && endpoint.qp.may_start()
            {
                retry_lost(
                    host,
                    index,
                    "the peer's process does not take a link: it has run out of descriptors, or runs another version of adverb",
                );
            } else {
                requester::resume(host, index);
            }
        }
    }
}

fn retry_unanswered(
    host: &mut Host<'_>,
    index: QpIndex,
    most: u64,
    reason: impl FnOnce() -> String,
) {
    host.qps[index].qp.statistics.count(Statistic::Timeouts);
    let limit = match retry_limit(&host.qps[index].qp.attributes) {
        u64::MAX => u64::MAX,
        limit => limit.min(most),
    };
    count_try(
        host,
        index,
        Status::RetryExceeded,
        limit,
        |waited| waited.clamp(MILLISECOND, LONGEST_PAUSE),
        reason,
    );
}

/// Fails the oldest request if it has met such rejections for `limit`, and otherwise waits
/// for `pause` of the time so far.
fn count_try(
    host: &mut Host<'_>,
    index: QpIndex,
    status: Status,
    limit: u64,
    pause: impl FnOnce(u64) -> u64,
    reason: impl FnOnce() -> String,
) {
    let (endpoint, now) = (&mut host.qps[index], clock());
    let (position, requester) = (endpoint.qp.sq.completed(), &mut endpoint.requester);
    requester.retry.take_if(|retry| (retry.position, retry.status) != (position, status));
    let retry =
        requester.retry.get_or_insert(Retry { position, status, since: now, explained: false });
    let waited = now - retry.since;
    if waited >= limit {
        return endpoint::fail_send(host, index, Failure { status, reason: reason() });
    }
    if waited >= WARN_AFTER && !mem::replace(&mut retry.explained, true) {
        log::warn!("QP {} is still waiting: {}", endpoint.qp.parts.number, reason());
    }
    let due = now + pause(waited).min(limit - waited);
    requester.wait = Some(Wait::Until(due));
    set_timer(host, index, due);
}
