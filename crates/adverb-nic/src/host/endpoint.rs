//! A transport's queue pairs, and what becomes of their connections as they change state.

use std::ops::{Deref, DerefMut};

use adverb_verbs::{
    Error, EventKind, Failure, Psn, QpAttributes, QpMask, QpNumber, QpState, QpType, Result, Status,
};

use super::requester::Wait;
use super::{
    Host, Pace, Requester, Responder, access, backlog, dynamic, multicast, network, progress,
    replies, requester, routing,
};
use crate::Link;
use crate::objects::numbers::{Places, Vacancy};
use crate::objects::qp::{Qp, QpIndex};
use crate::objects::responder::ResponderError;
use crate::objects::table::{Owner, Store};
use crate::port::PortId;

/// A queue pair, and where its connection stands.
pub struct Endpoint {
    pub qp: Qp,
    pub requester: Requester,
    pub responder: Responder,
    /// The port on this host that its path leads to.
    pub destination: PortId,
    /// Why its path leads to no such port, if it does not.
    pub unreachable: Option<Box<str>>,
    pub vacancy: Vacancy,
}

/// The endpoints of a transport, by index and by number.
pub struct Qps {
    store: Store<QpIndex, Endpoint>,
    places: Places,
    /// The iWARP QPs that have stopped, each with its peer, until the connection manager is told.
    pub stopped: Vec<[QpNumber; 2]>,
}

impl Endpoint {
    pub fn new(qp: Qp, vacancy: Vacancy) -> Self {
        let (responder, destination, unreachable) = Default::default();
        Self {
            qp,
            requester: Requester::after(vacancy.epoch),
            responder,
            destination,
            unreachable,
            vacancy,
        }
    }

    #[inline(always)]
    pub fn can_transmit(&self) -> bool {
        self.qp.may_start()
            && match self.requester.wait {
                None => true,
                // One slow receiver must not hold up the datagrams for others.
                Some(Wait::Paused { .. }) => self.qp.sq.fans_out(),
                Some(_) => false,
            }
    }

    /// The sequence number of the next request.
    #[inline(always)]
    pub(super) fn psn(&self) -> Psn {
        Psn::new(self.qp.attributes.send_psn.0.wrapping_add(self.requester.sequence))
    }

    /// Goes back to the oldest unfinished request.
    pub fn rewind(&mut self) {
        let sq = &mut self.qp.sq;
        self.requester.sequence = self.requester.sequence.wrapping_sub(sq.in_flight());
        sq.rewind();
        self.requester.abandon();
    }

    /// If its oldest request is being retried, the status that it gets if that is in vain.
    pub fn retrying(&self) -> Option<Status> {
        let (retry, sq) = (self.requester.retry?, &self.qp.sq);
        (retry.position == sq.completed() && !sq.is_finished()).then_some(retry.status)
    }
}

impl Qps {
    pub fn new(places: Places) -> Self {
        Self { store: Store::new("QP"), places, stopped: Vec::new() }
    }

    /// The queue pair at `index`, if it has not started over since `epoch`.
    #[inline(always)]
    pub fn current(&mut self, index: QpIndex, epoch: u16) -> Option<&mut Endpoint> {
        self.find_mut(index).filter(|endpoint| endpoint.requester.epoch == epoch)
    }

    #[inline(always)]
    pub fn index_of(&self, number: QpNumber) -> Option<QpIndex> {
        let index = self.places.index(number);
        (self.find(index)?.qp.parts.number == number).then_some(index)
    }

    pub fn indices(&self) -> Vec<QpIndex> {
        self.handles().collect()
    }
}

impl Deref for Qps {
    type Target = Store<QpIndex, Endpoint>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.store
    }
}

impl DerefMut for Qps {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.store
    }
}

/// Takes new attributes that have been checked. They do not lead to RESET or ERR.
pub fn update(host: &mut Host<'_>, index: QpIndex, new: &QpAttributes, mask: QpMask) -> Result<()> {
    let (destination, flow) =
        (routing::destination(host, &new.path), network::flow(host, &new.path));
    let endpoint = &mut host.qps[index];
    let (kind, from) = (endpoint.qp.parts.kind, endpoint.qp.state());
    // On DC the path says only how packets leave.
    let has_path = mask.contains(QpMask::AV) && !kind.is_dynamic();
    let flow = flow.filter(|_| has_path && !kind.is_datagram());
    if has_path && from != QpState::Init && flow.is_some() != endpoint.qp.is_remote {
        return Err(Error::unsupported("moving a connection between this host and another"));
    }
    endpoint.qp.update(new, mask);
    if has_path {
        endpoint.destination = destination.as_ref().copied().unwrap_or_default();
        endpoint.unreachable = destination.err().map(String::into_boxed_str);
    }
    if mask.contains(QpMask::RQ_PSN) {
        endpoint.responder.psn = endpoint.qp.attributes.recv_psn;
    }
    let to = endpoint.qp.state();
    network::on_roce(host, |roce, cx| match (flow, cx.qps.qp(index)) {
        (Some(flow), _) => roce.connect(cx, index, flow),
        (None, qp) if kind == QpType::Srd => roce.equip(&mut qp.attributes),
        _ => {}
    });
    if (from, to) == (QpState::Init, QpState::Rtr) && kind.is_connected() {
        // A ring takes a while to make. Any failure shows again at the first send.
        routing::connected_peer(host, index);
    }
    access::export_qp(host, index);
    requester::resume(host, index);
    Ok(())
}

pub fn enter_error(host: &mut Host<'_>, index: QpIndex) {
    replies::cancel_responses(host, index, QpState::Error);
    host.qps[index].qp.enter_error(host.objects);
    halt(host, index);
}

/// Moves a queue pair to ERR, for a reason from outside.
pub fn force_error(host: &mut Host<'_>, index: QpIndex, reason: &str) {
    let qp = &mut host.qps[index].qp;
    log::warn!("QP {}: {reason}", qp.parts.number);
    qp.failure = Some(Failure { status: Status::Flushed, reason: reason.into() });
    enter_error(host, index);
}

/// Flushes the QP `number` if this transport has it, and it is still connected to `peer`. What has
/// been sent to it arrives first.
pub fn disconnect(host: &mut Host<'_>, [number, peer]: [QpNumber; 2]) {
    let Some(index) = host.qps.index_of(number) else { return };
    progress::make(host, Pace::Thorough);
    let qp = &host.qps[index].qp;
    if qp.state().receives() && qp.attributes.peer == peer {
        enter_error(host, index);
    }
}

pub fn reset(host: &mut Host<'_>, index: QpIndex) {
    if host.qps[index].qp.state().receives() {
        note_stop(host, index);
    }
    if host.qps[index].qp.is_remote {
        network::run(host, |network, cx| network.disconnect(cx, index));
    }
    replies::cancel_responses(host, index, QpState::Reset);
    backlog::forget(host, index);
    dynamic::forget(host, index);
    let Endpoint { qp, requester, responder, unreachable, .. } = &mut host.qps[index];
    qp.reset(host.objects);
    (*requester, *responder, *unreachable) =
        (Requester::after(requester.epoch), Responder::default(), None);
    access::export_qp(host, index);
    if !host.peers.is_empty() {
        host.setup.links.note_disuse();
    }
}

/// Resets a queue pair and takes it out, unless something still leads to it.
pub fn remove(host: &mut Host<'_>, index: QpIndex) -> Result<(Qp, Vacancy)> {
    let owner = host.qps[index].qp.parts.owner;
    host.qps.check_unused(owner, index)?;
    if let Some(group) = host.multicast.groups_of(index).next() {
        return Err(Error::busy(format!(
            "the QP is still attached to the multicast group {group}"
        )));
    }
    reset(host, index);
    if host.qps[index].qp.parts.kind == QpType::XrcRecv {
        host.arriving.retain(|(queue, _), _| *queue != index);
    }
    let Endpoint { qp, requester, vacancy, .. } = host.qps.take(owner, index)?;
    Ok((qp, Vacancy { epoch: requester.epoch, ..vacancy }))
}

/// Takes a context's queue pairs out of their multicast groups, and returns them. Those that stand
/// for XRC SRQs go with their SRQs.
pub fn leave_groups(host: &mut Host<'_>, owner: Owner) -> Vec<QpIndex> {
    let mut owned = host.qps.owned_by(owner);
    owned.retain(|&index| host.qps[index].qp.parts.kind != QpType::XrcRecv);
    for &index in &owned {
        for group in Vec::from_iter(host.multicast.groups_of(index)) {
            // It has left the group on this host even if the network's membership stays.
            let _ = multicast::detach(host, index, group);
        }
    }
    owned
}

#[cold]
pub fn fail_send(host: &mut Host<'_>, index: QpIndex, failure: Failure) {
    if host.qps[index].qp.parts.kind == QpType::Srd {
        host.qps[index].rewind();
    }
    host.qps[index].qp.fail_send(host.objects, failure);
    halt(host, index);
}

#[cold]
pub fn fail(host: &mut Host<'_>, index: QpIndex, event: EventKind, reason: String) {
    host.qps[index].qp.fail(host.objects, event, reason);
    halt(host, index);
}

/// Returns what to tell the requester.
#[cold]
pub fn fail_request(host: &mut Host<'_>, index: QpIndex, error: ResponderError) -> Failure {
    let failure = error.report(&mut host.qps[index].qp, host.objects);
    if host.qps[index].qp.state() == QpState::Error {
        halt(host, index);
    }
    failure
}

/// Catches the transport up with a queue pair whose send queue has been flushed.
pub fn halt(host: &mut Host<'_>, index: QpIndex) {
    // On RoCE the connection stays, since its responder may still owe a NAK.
    if host.qps[index].qp.is_remote {
        network::on_iwarp(host, |iwarp, cx| iwarp.disconnect(cx, index));
    }
    note_stop(host, index);
    host.qps[index].requester.abandon();
    host.objects.note_failure(&host.qps[index].qp);
    access::export_qp(host, index);
}

/// An iWARP connection ends with either of its QPs.
fn note_stop(host: &mut Host<'_>, index: QpIndex) {
    let qp = &host.qps[index].qp;
    if host.setup.port.link == Link::Iwarp {
        let ends = [qp.parts.number, qp.attributes.peer];
        host.qps.stopped.push(ends);
        host.mode.activity.wake();
    }
}

/// Fails the queue pairs whose CQs have overrun.
#[cold]
pub fn fail_overrun(host: &mut Host<'_>) {
    for index in host.qps.indices() {
        let qp = &host.qps[index].qp;
        let has_overrun = |cq| host.objects.cqs[cq].has_overrun();
        let is_live = !matches!(qp.state(), QpState::Reset | QpState::Error);
        if is_live && (has_overrun(qp.parts.send_cq) || has_overrun(qp.parts.recv_cq)) {
            fail(host, index, EventKind::QpFatal, "its CQ overran".into());
        }
    }
}
