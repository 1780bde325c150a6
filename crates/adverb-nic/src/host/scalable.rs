//! Scalable reliable datagrams (SRD): acknowledged requests to any queue pair, with no connection.
//!
//! The requester is that of a connection, whose peer may change whenever nothing is in flight. A
//! failure costs one request, and leaves both queue pairs as they were.

use adverb_sys::span::Span;
use adverb_verbs::{PdId, QKey, QpNumber, QpType, Status};

use super::frame::{Flags, Frame, ONE_PIECE, Op};
use super::peer::PeerId;
use super::rejection::Rejection;
use super::replies::Content;
use super::requester::Stop;
use super::responder::Refused;
use super::{Endpoint, Host, access, network, pieces, requester, responder, routing};
use crate::limits::{MAX_SRD_SEND, SRD_RNR_TIMER};
use crate::objects::qp::QpIndex;

const _: () = assert!(MAX_SRD_SEND <= ONE_PIECE);

/// What a responder remembers of one requester. Between messages that succeed, that is nothing.
#[derive(Clone, Copy)]
pub enum Flow {
    /// A write has come this far.
    Arriving(u32),
    /// A request of this epoch was rejected, so all that follow it will be sent again.
    Rejected(u16),
}

#[inline(never)]
pub(super) fn send(host: &mut Host<'_>, index: QpIndex) -> Result<(), Stop> {
    let endpoint = &host.qps[index];
    let (qp, (mut frame, operands)) = (&endpoint.qp, requester::describe(endpoint)?);
    // Sends from many requesters meet at one responder, so none may be left half placed.
    if frame.op == Op::Send && frame.total > MAX_SRD_SEND {
        let reason =
            format!("the datagram has {} bytes, but SRD allows {MAX_SRD_SEND}", frame.total);
        return Err(Stop::failed(Status::LocalLength, reason));
    }
    if let Some(flow) = network::flow(host, qp.sq.path(qp.sq.sent())) {
        let is_busy = !qp.sq.is_idle()
            || network::on_roce(host, |roce, cx| roce.start_run(cx, index, flow)) == Some(true);
        return if is_busy { Err(Stop::Busy) } else { Ok(()) };
    }
    let reachable = routing::destination(host, qp.sq.path(qp.sq.sent()));
    let port = reachable.map_err(|reason| Stop::failed(Status::ResponseTimeout, reason))?;
    let (destination, qkey) = qp.sq.next().recipient();
    (frame.destination, frame.target) = (destination, QpNumber(qkey.or_own(qp.attributes.qkey).0));
    frame.flags |= Flags::SCALABLE;
    let id = requester::locate(host, destination, port).map_err(|stop| match stop {
        Stop::Lost(reason) => Stop::failed(Status::RemoteInvalidRdRequest, reason),
        stop => stop,
    })?;
    let Endpoint { qp, requester, .. } = &host.qps[index];
    if !qp.sq.is_idle() && id != requester.peer {
        return Err(Stop::Busy);
    }
    // An exported QP does not say which other ports it has address handles for.
    let may_go_direct = !host.objects.ahs.checks_initiators() || port == host.setup.port.id;
    if may_go_direct && access::try_direct(host, index, id, frame, operands)? {
        return Ok(());
    }
    pieces::send_frame(host, index, id, frame, operands)
}

/// Deals with a piece of a request, and returns false if it must stay in the ring.
#[inline(never)]
pub(super) fn take(host: &mut Host<'_>, id: PeerId, frame: &Frame, payload: Span<'_>) -> bool {
    let flows = &host.peers[id].flows;
    let before = if flows.is_empty() { None } else { flows.get(&frame.source).copied() };
    let offset = match before {
        Some(Flow::Rejected(epoch)) if epoch == frame.epoch => return true,
        Some(Flow::Arriving(offset)) if !frame.has(Flags::FIRST) => offset,
        _ => 0,
    };
    let after = match carry_out(host, id, frame, offset, payload) {
        Ok(_) if frame.has(Flags::LAST) => None,
        Ok(len) => Some(Flow::Arriving(offset.saturating_add(len))),
        Err(Refused::Stalled) => return false,
        Err(Refused::Rejected(rejection)) => {
            host.peers[id].reply(frame.reply(Op::Nak), Content::Nak(rejection));
            Some(Flow::Rejected(frame.epoch))
        }
    };
    match (before, after) {
        (_, Some(flow)) => _ = host.peers[id].flows.insert(frame.source, flow),
        (Some(_), None) => _ = host.peers[id].flows.remove(&frame.source),
        (None, None) => {}
    }
    true
}

/// Returns how many of its message's bytes the frame stood for.
fn carry_out(
    host: &mut Host<'_>,
    id: PeerId,
    frame: &Frame,
    offset: u32,
    payload: Span<'_>,
) -> Result<u32, Refused> {
    let refuse = |reason| Err(Rejection::fatal(Status::RemoteInvalidRdRequest, reason).into());
    let Some(index) = host.qps.index_of(frame.destination) else {
        return refuse("it does not exist".into());
    };
    let qp = &host.qps[index].qp;
    let (kind, state, sent, own) =
        (qp.parts.kind, qp.state(), QKey(frame.target.0), qp.attributes.qkey);
    if kind != QpType::Srd || !state.receives() {
        return refuse(format!("it is of type {kind}, and in {state}"));
    }
    if sent != own {
        return refuse(format!("its Q_Key is {own}, not {sent}"));
    }
    if frame.op != Op::Send && frame.has(Flags::FIRST) && host.objects.ahs.checks_initiators() {
        check_initiator(host, index, id)?;
    }
    // The receive of a write is taken last, or another sender's message would get it.
    let mut frame = *frame;
    if !frame.has(Flags::LAST) {
        frame.flags -= Flags::IMMEDIATE;
    }
    let len = responder::execute(host, index, id, &frame, offset, payload).map_err(|refused| {
        match refused {
            Refused::Rejected(Rejection::NotReady(_)) => Rejection::NotReady(SRD_RNR_TIMER).into(),
            other => other,
        }
    })?;
    // With no connection, only a key that has worked shows that the peer is meant to have access.
    if frame.op != Op::Send && frame.total != 0 && !frame.has(Flags::IMMEDIATE) {
        access::invite(host, id);
    }
    Ok(len)
}

/// Checks that a QP has an address handle for the peer `id`. Until it has served one of its own
/// port, it is closed to direct access.
fn check_initiator(host: &mut Host<'_>, index: QpIndex, id: PeerId) -> Result<(), Rejection> {
    let (qp, port) = (&mut host.qps[index].qp, host.peers[id].port);
    let is_own = port == host.setup.port.id;
    if is_own && qp.knows_own_port {
        return Ok(());
    }
    let checked = host.objects.ahs.check_initiator(qp.parts.pd, host.setup.first_gid(port));
    checked.map_err(|reason| Rejection::fatal(Status::RemoteOperation, reason))?;
    if is_own {
        qp.knows_own_port = true;
        access::export_qp(host, index);
    }
    Ok(())
}

/// Has the QPs of a PD that has lost an address handle check their initiators afresh.
pub fn forget_initiators(host: &mut Host<'_>, pd: PdId) {
    for index in host.qps.indices() {
        let qp = &mut host.qps[index].qp;
        if qp.parts.pd == pd && std::mem::take(&mut qp.knows_own_port) {
            access::export_qp(host, index);
        }
    }
}
