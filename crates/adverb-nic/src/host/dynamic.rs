//! The dynamically connected transport (DC): reliable requests from any DCI to any DCT.
//!
//! A DCI is connected to one DCT at a time, and moves on only when nothing is in flight, so its
//! requests keep their order. It connects by presenting a key, and is then a requester as on RC.
//!
//! A DCT serves many DCIs at once. What it knows of each is in a [`Connection`], so between frames
//! it holds no receive itself. A failure ends that connection and its DCI, and never the DCT.

use adverb_sys::span::Span;
use adverb_verbs::{DcKey, QpNumber, QpState, QpType, SrqId};

use super::frame::{Flags, Frame, Op};
use super::peer::PeerId;
use super::rejection::Rejection;
use super::replies::Content;
use super::requester::Stop;
use super::responder::Refused;
use super::{Endpoint, Host, pieces, requester, responder, routing};
use crate::objects::Objects;
use crate::objects::qp::QpIndex;
use crate::objects::receive_queue::Receive;

/// What a DCI is connected to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Target {
    peer: PeerId,
    dct: QpNumber,
    key: DcKey,
}

/// What a responder knows of one DCI.
pub struct Connection {
    /// The key that it presented.
    key: DcKey,
    /// Whether a request was rejected. Those that follow are sent again, on a new connection.
    is_rejected: bool,
    arriving: Option<Arriving>,
}

/// A message that has begun.
struct Arriving {
    dct: QpIndex,
    /// Its bytes so far.
    offset: u32,
    /// The receive that a send has taken, and the SRQ that this came from.
    receive: Option<(SrqId, Box<Receive>)>,
}

/// Sends the next frame of a DCI's next request, which is for `dct`.
#[inline(never)]
pub(super) fn send(
    host: &mut Host<'_>,
    index: QpIndex,
    dct: QpNumber,
    key: DcKey,
) -> Result<(), Stop> {
    let endpoint = &host.qps[index];
    let (sq, (mut frame, operands)) = (&endpoint.qp.sq, requester::describe(endpoint)?);
    let (path, dct) = (sq.path(sq.sent()), QpNumber(dct.0 & 0xff_ffff));
    (frame.destination, frame.target) = (dct, QpNumber(path.service_level.into()));
    frame.flags |= Flags::DYNAMIC;
    let port = routing::destination(host, path).map_err(|reason| Stop::Lost(reason.into()))?;
    let peer = requester::locate(host, dct, port)?;
    connect(host, index, Target { peer, dct, key })?;
    pieces::send_frame(host, index, peer, frame, operands)
}

/// Connects a DCI to `target`, unless it is connected to that.
fn connect(host: &mut Host<'_>, index: QpIndex, target: Target) -> Result<(), Stop> {
    let (Endpoint { qp, requester, .. }, id) = (&mut host.qps[index], target.peer);
    if requester.dct == Some(target) {
        return Ok(());
    }
    if !qp.sq.is_idle() {
        return Err(Stop::Busy);
    }
    host.peers[id].outbound.reserve(0).ok_or(Stop::Full(id))?;
    let (source, address) = (qp.parts.number, target.key.value());
    host.peers.commit(id, &Frame { op: Op::Connect, source, address, ..Frame::default() });
    (requester.dct, requester.peer) = (Some(target), id);
    Ok(())
}

/// Begins a DCI's connection. Its key is checked with each request, so this has no answer.
#[inline(never)]
pub(super) fn accept(host: &mut Host<'_>, id: PeerId, frame: &Frame) {
    let key = DcKey::from_value(frame.address);
    let connection = Connection { key, is_rejected: false, arriving: None };
    let earlier = host.peers[id].connections.insert(frame.source, connection);
    abandon(host.objects, earlier.and_then(|earlier| earlier.arriving));
}

/// Deals with a piece of a request, and returns false if it must stay in the ring.
#[inline(never)]
pub(super) fn take(host: &mut Host<'_>, id: PeerId, frame: &Frame, payload: Span<'_>) -> bool {
    let (key, mut arriving) = match host.peers[id].connections.get_mut(&frame.source) {
        Some(Connection { is_rejected: false, key, arriving }) => (*key, arriving.take()),
        // Its DCI has been told to start over.
        _ => return true,
    };
    let outcome = find_dct(host, frame.destination, key)
        .map_err(Refused::from)
        .and_then(|dct| carry_out(host, dct, id, frame, payload, &mut arriving));
    let (is_stalled, is_rejected) = match outcome {
        Ok(()) => (false, false),
        Err(Refused::Stalled) => (true, false),
        Err(Refused::Rejected(rejection)) => {
            abandon(host.objects, arriving.take());
            host.peers[id].reply(frame.reply(Op::Nak), Content::Nak(rejection));
            (false, true)
        }
    };
    if is_rejected || arriving.is_some() {
        host.peers[id].connections.insert(frame.source, Connection { key, is_rejected, arriving });
    }
    !is_stalled
}

/// Gives up the messages that were arriving at a queue pair which is being reset or destroyed.
pub(super) fn forget(host: &mut Host<'_>, index: QpIndex) {
    if host.qps[index].qp.parts.kind == QpType::Dct {
        for connection in host.peers.iter_mut().flat_map(|peer| peer.connections.values_mut()) {
            abandon(host.objects, connection.arriving.take_if(|message| message.dct == index));
        }
    }
}

/// Ends the connections of a peer that has departed.
#[cold]
pub(super) fn disconnect_peer(host: &mut Host<'_>, id: PeerId) {
    for (_, connection) in host.peers[id].connections.drain() {
        abandon(host.objects, connection.arriving);
    }
}

/// The DCT with this number, if it takes requests with this key.
fn find_dct(host: &Host<'_>, number: QpNumber, key: DcKey) -> Result<QpIndex, Rejection> {
    let index = host.qps.index_of(number).ok_or(Rejection::NoQp)?;
    let qp = &host.qps[index].qp;
    match qp.parts.kind {
        QpType::Dct if !qp.state().receives() => Err(Rejection::State(qp.state())),
        QpType::Dct if qp.parts.dc_key != key => Err(Rejection::DcKey(key.value())),
        QpType::Dct => Ok(index),
        kind => Err(Rejection::Kind(kind)),
    }
}

/// Carries out a frame of the message that is `arriving`, or of a new one, and brings that up to
/// date.
fn carry_out(
    host: &mut Host<'_>,
    dct: QpIndex,
    id: PeerId,
    frame: &Frame,
    payload: Span<'_>,
    arriving: &mut Option<Arriving>,
) -> Result<(), Refused> {
    let (is_first, is_last) = (frame.has(Flags::FIRST), frame.has(Flags::LAST));
    if is_first {
        responder::check_mtu(host, dct, frame)?;
        arriving.get_or_insert(Arriving { dct, offset: 0, receive: None });
    }
    let Some(message) = arriving.as_mut().filter(|message| message.dct == dct) else {
        // The DCT that it began at has been destroyed.
        return Err(Rejection::State(QpState::Reset).into());
    };
    // A write needs its receive only at its end.
    let mut frame = *frame;
    if frame.op == Op::Write && !is_last {
        frame.flags -= Flags::IMMEDIATE;
    }
    if let Some((_, receive)) = &mut message.receive {
        receive.move_to(&mut host.qps[dct].qp.receive);
    }
    let outcome = responder::execute(host, dct, id, &frame, message.offset, payload);
    let qp = &mut host.qps[dct].qp;
    if qp.receive.id.is_some() {
        let queue = qp.parts.receive_queue;
        qp.receive.move_to(&mut message.receive.get_or_insert_with(|| (queue, Box::default())).1);
    }
    message.offset = message.offset.saturating_add(outcome?);
    if is_last {
        abandon(host.objects, arriving.take());
    }
    Ok(())
}

/// Returns the receive that a message holds, if any, to the head of its SRQ.
fn abandon(objects: &mut Objects, message: Option<Arriving>) {
    if let Some((queue, mut receive)) = message.and_then(|message| message.receive) {
        objects.receive_queues[queue].put_back(&mut receive);
    }
}
