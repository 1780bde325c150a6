//! Working through a send queue, and choosing where each request goes.

use adverb_verbs::{Destination, Failure, Operation, QpNumber, QpType, SendFlags, Status};

use super::direct::{Detour, SystemCallBudget};
use super::frame::{Flags, Frame, Operands};
use super::peer::PeerId;
use super::retry::Retry;
use super::ring::INLINE;
use super::{
    Endpoint, Host, access, datagram, dynamic, endpoint, ethernet, network, pieces, retry, routing,
    scalable,
};
use crate::objects::grant::AccessError;
use crate::objects::qp::QpIndex;
use crate::objects::send_queue::Wqe;
use crate::port::{MAX_MESSAGE, PortId};

/// A queue pair's progress as a requester.
#[derive(Default)]
pub struct Requester {
    /// See [`Frame::epoch`].
    pub epoch: u16,
    /// The sequence number of the next request, counted from the queue pair's first.
    pub(super) sequence: u32,
    /// Whether the next request goes by rendezvous.
    pub(super) by_rendezvous: bool,
    /// Whether any of the reads and atomics that are outstanding will be answered with data.
    pub(super) awaits_data: bool,
    /// Requests that are acknowledged, but complete only after an earlier read, end here.
    pub(super) acknowledged: Option<u32>,
    /// The bytes of the oldest response that have come.
    pub(super) placed: u32,
    /// Where its latest requests went.
    pub(super) peer: PeerId,
    /// The DCT that a DCI has connected to in this epoch.
    pub(super) dct: Option<dynamic::Target>,
    /// The position in that ring after its last unreliable frame, until that is consumed.
    pub(super) tail: Option<u32>,
    pub(super) wait: Option<Wait>,
    pub(super) retry: Option<Retry>,
    /// When a datagram that waits for room is next looked at.
    pub(super) room_alarm: u64,
    /// Until when it ignores requests to pause, since the last did not end in time.
    pub(super) ignores_pauses_until: u64,
    /// Whether its last request went by direct access, and so took no frame.
    pub(super) went_direct: bool,
    pub(super) detour: Option<Detour>,
    pub(super) budget: SystemCallBudget,
}

/// What a requester that has work is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    Room,
    /// The time for another try.
    Until(u64),
    /// This many receivers of its unreliable messages to catch up, or else this time.
    Paused {
        receivers: u32,
        until: u64,
    },
}

/// Why the next request cannot go on.
pub(super) enum Stop {
    /// Earlier ones must finish first.
    Busy,
    Full(PeerId),
    /// Nothing is there to receive it, for this reason.
    Lost(Box<str>),
    Failed(Box<Failure>),
}

impl Stop {
    #[cold]
    pub(super) fn failed(status: Status, reason: impl ToString) -> Self {
        Self::Failed(Box::new(Failure { status, reason: reason.to_string() }))
    }
}

impl From<Box<Failure>> for Stop {
    fn from(failure: Box<Failure>) -> Self {
        Self::Failed(failure)
    }
}

impl From<AccessError> for Stop {
    #[cold]
    fn from(error: AccessError) -> Self {
        Self::Failed(Box::new(error.into()))
    }
}

impl Requester {
    /// A fresh one, to which no reply to an earlier epoch applies.
    pub fn after(epoch: u16) -> Self {
        Self { epoch: epoch.wrapping_add(1), ..Self::default() }
    }

    /// Forgets the requests in flight.
    pub fn abandon(&mut self) {
        let Self { sequence, peer, tail, .. } = *self;
        *self = Self { sequence, peer, tail, retry: self.retry.take(), ..Self::after(self.epoch) };
    }
}

/// Starts all of a queue pair's requests that can start.
#[inline(always)]
pub fn transmit(host: &mut Host<'_>, index: QpIndex) {
    if host.qps[index].qp.is_remote {
        return network::transmit(host, index);
    }
    while host.qps[index].can_transmit() {
        if let Err(stop) = step(host, index)
            && !hold_up(host, index, stop)
        {
            return;
        }
    }
}

/// Starts the cache miss that a queue pair's next frame will take, so that it overlaps the
/// work of posting.
#[inline(always)]
pub fn anticipate(host: &mut Host<'_>, index: QpIndex) {
    if let Some(endpoint) = host.qps.find_mut(index)
        && !endpoint.requester.went_direct
        && let Some(peer) = host.peers.get_mut(endpoint.requester.peer)
    {
        peer.outbound.anticipate();
    }
}

/// [`transmit`], for paths on which there is seldom anything to start.
#[inline(never)]
pub fn resume(host: &mut Host<'_>, index: QpIndex) {
    transmit(host, index);
}

/// The peer that owns `number`.
#[inline(always)]
pub(super) fn locate(host: &mut Host<'_>, number: QpNumber, port: PortId) -> Result<PeerId, Stop> {
    match routing::route(host, number, port) {
        Ok(Some(id)) => Ok(id),
        Ok(None) => Err(Stop::Lost(format!("no process on this fabric has QP {number}: the number is wrong, or its process has exited").into())),
        Err(error) => Err(Stop::Lost(error.reason().into())),
    }
}

/// Both arms are the same. Knowing the commonest case, the compiler halves the first.
#[inline(always)]
fn step(host: &mut Host<'_>, index: QpIndex) -> Result<(), Stop> {
    let qp = &host.qps[index].qp;
    match qp.sq.next() {
        Wqe { operation: Operation::Send, destination: Destination::Connected, length, .. }
            if *length <= INLINE as u64 && qp.parts.kind == QpType::Rc && !qp.sq.is_midway() =>
        {
            send_next(host, index, true)
        }
        _ => send_any(host, index),
    }
}

#[inline(never)]
fn send_any(host: &mut Host<'_>, index: QpIndex) -> Result<(), Stop> {
    let qp = &host.qps[index].qp;
    if qp.parts.kind == QpType::Raw && !qp.sq.next().operation.is_local() {
        return ethernet::send(host, index);
    }
    // As in `step`, for the commonest one-sided request.
    if let Wqe { operation: Operation::Write(_), destination: Destination::Connected, .. } =
        qp.sq.next()
    {
        return send_next(host, index, false);
    }
    send_next(host, index, false)
}

/// A send that `is_short` fits one slot of the ring.
#[inline(always)]
fn send_next(host: &mut Host<'_>, index: QpIndex, is_short: bool) -> Result<(), Stop> {
    let endpoint = &host.qps[index];
    let (qp, request) = (&endpoint.qp, endpoint.qp.sq.next());
    let (destination, target) = match (&request.operation, request.destination) {
        (Operation::Bind(_) | Operation::LocalInvalidate(_) | Operation::Internal(_), _) => {
            return run_locally(host, index);
        }
        (_, Destination::Datagram { .. }) if qp.parts.kind == QpType::Srd => {
            return scalable::send(host, index);
        }
        (_, Destination::Datagram { .. }) => return datagram::send(host, index),
        (_, Destination::Dynamic { dct, key, .. }) => return dynamic::send(host, index, dct, key),
        (_, Destination::Xrc(srq)) => (QpNumber(srq.0 & 0xff_ffff), qp.attributes.peer),
        (_, Destination::Connected) => (qp.attributes.peer, QpNumber(0)),
    };
    let (mut frame, operands) = describe(endpoint)?;
    (frame.destination, frame.target) = (destination, target);
    let id = locate(host, destination, endpoint.destination)?;
    let Endpoint { qp, requester, .. } = &host.qps[index];
    // Only one ring keeps order, and XRC's queues may be in several processes.
    if !qp.sq.is_idle() && id != requester.peer {
        return Err(Stop::Busy);
    }
    if !is_short && target.0 == 0 && access::try_direct(host, index, id, frame, operands)? {
        return Ok(());
    }
    match is_short {
        true => pieces::send_piece(host, index, id, frame, operands),
        false => pieces::send_frame(host, index, id, frame, operands),
    }
}

#[inline(never)]
fn run_locally(host: &mut Host<'_>, index: QpIndex) -> Result<(), Stop> {
    Ok(host.qps[index].qp.run_local(host.objects)?)
}

/// Returns whether the requests after the one that stopped may go on.
#[inline(never)]
fn hold_up(host: &mut Host<'_>, index: QpIndex, stop: Stop) -> bool {
    let Endpoint { qp, requester, .. } = &mut host.qps[index];
    match stop {
        Stop::Full(id) => {
            (requester.wait, requester.peer) = (Some(Wait::Room), id);
            host.peers[id].blocked.push_back(index);
        }
        Stop::Busy => {}
        // Completions come in order, so it stops here again when it is the oldest.
        _ if !qp.sq.is_idle() => {}
        Stop::Failed(failure) => {
            endpoint::fail_send(host, index, *failure);
            return true;
        }
        Stop::Lost(reason) => {
            let sges = qp.sq.sges(qp.sq.sent());
            if let Err(error) = host.objects.keys.check_list(qp.parts.pd, sges, Default::default())
            {
                return hold_up(host, index, error.into());
            }
            if !qp.parts.kind.is_reliable() {
                log::info!("QP {}: a message was lost: {reason}", qp.parts.number);
                qp.complete_unacknowledged(host.objects);
                return true;
            }
            retry::retry_lost(host, index, &reason);
        }
    }
    false
}

/// The frame of the next request, but for its destination and its piece.
#[inline(always)]
pub(super) fn describe(endpoint: &Endpoint) -> Result<(Frame, Operands), Stop> {
    let (qp, request) = (&endpoint.qp, endpoint.qp.sq.next());
    request.check_length(MAX_MESSAGE)?;
    if let Some(reason) = &endpoint.unreachable {
        return Err(Stop::Lost(reason.clone()));
    }
    let (mut frame, operands) = Frame::describe(&request.operation);
    if !frame.op.is_atomic() {
        frame.total = request.length as u32;
    }
    frame.flags.set(Flags::SOLICITED, request.flags.contains(SendFlags::SOLICITED));
    frame.flags.set(Flags::RELIABLE, qp.parts.kind.is_reliable());
    Ok((
        Frame {
            epoch: endpoint.requester.epoch,
            source: qp.parts.number,
            psn: endpoint.psn(),
            mtu: qp.attributes.path_mtu as u8,
            ..frame
        },
        operands,
    ))
}
