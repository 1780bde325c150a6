//! The requests that come to a connected QP: their sequence, and the replies to them.

use adverb_sys::clock::clock;
use adverb_sys::span::Span;
use adverb_verbs::{Mtu, Psn, QpNumber, QpState, QpType, Status};

use super::frame::{Flags, Frame, Op};
use super::peer::PeerId;
use super::rejection::Rejection;
use super::replies::Content;
use super::{Endpoint, Host, access, backlog, endpoint};
use crate::Link;
use crate::limits::IWARP_RECEIVE_WAIT;
use crate::objects::qp::QpIndex;
use crate::objects::receive_queue::Shortage;
use crate::objects::responder::{Refusal, Request, ResponderError, Response, Segment};

/// How long a reliable message may hold up its ring for a receive, in nanoseconds.
const STALL: u64 = 100_000;
/// How soon a send on iWARP that waits for a receive is looked at again, as an RNR timer: 10 ms.
const IWARP_RNR_TIMER: u8 = 20;

/// A queue pair's progress as a responder.
#[derive(Default)]
pub struct Responder {
    /// The sequence number that it expects.
    pub psn: Psn,
    /// The sender of the message that has begun, and the bytes of it so far.
    pub arriving: Option<(QpNumber, u32)>,
    /// After an RNR NAK, the frame to send when it has a receive.
    pub(super) resume: Option<(PeerId, Frame)>,
    /// On iWARP, the latest send that found no receive, and when it first did.
    unreceived: Option<(Psn, u64)>,
}

/// Why a frame was not carried out.
pub(super) enum Refused {
    /// It stays in the ring for now.
    Stalled,
    Rejected(Rejection),
}

impl From<Rejection> for Refused {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}

/// Deals with a piece of a request, and returns false if it must stay in the ring.
#[inline(always)]
pub(super) fn take(host: &mut Host<'_>, id: PeerId, frame: &Frame, payload: Span<'_>) -> bool {
    let outcome = match host.qps.index_of(frame.destination) {
        Some(index) => respond(host, index, id, frame, payload),
        None => Err(Rejection::NoQp.into()),
    };
    conclude(host, id, frame, outcome)
}

/// Returns false if the frame must stay in the ring.
#[inline(always)]
pub(super) fn conclude(
    host: &mut Host<'_>,
    id: PeerId,
    frame: &Frame,
    outcome: Result<(), Refused>,
) -> bool {
    match outcome {
        Ok(()) => {}
        Err(Refused::Stalled) => return false,
        Err(Refused::Rejected(rejection)) => reject(host, id, *frame, rejection),
    }
    true
}

#[inline(always)]
pub(super) fn respond(
    host: &mut Host<'_>,
    index: QpIndex,
    id: PeerId,
    frame: &Frame,
    payload: Span<'_>,
) -> Result<(), Refused> {
    let offset = check_sequence(&mut host.qps[index], frame)?;
    check_mtu(host, index, frame)?;
    let len = match (frame.op, frame.has(Flags::RELIABLE), offset) {
        (Op::Send, false, 1..) => continue_unreliable(host, index, id, frame, offset, payload),
        _ => execute(host, index, id, frame, offset, payload),
    }?;
    let responder = &mut host.qps[index].responder;
    match frame.has(Flags::LAST) {
        true => responder.psn = frame.psn.next(),
        false => responder.arriving = Some((frame.source, offset.saturating_add(len))),
    }
    Ok(())
}

/// Carries out the frame at `offset` of its message, and returns how many bytes it stood for.
#[inline(always)]
pub(super) fn execute(
    host: &mut Host<'_>,
    index: QpIndex,
    id: PeerId,
    frame: &Frame,
    offset: u32,
    payload: Span<'_>,
) -> Result<u32, Refused> {
    let qp = &mut host.qps[index].qp;
    let (is_first, last) = (!qp.established, frame.has(Flags::LAST));
    let mut request = frame.request(|| zerocopy::transmute!(payload.to_array::<16>()));
    // Without a connection, the CQE says where the message came from.
    if frame.has(Flags::SCALABLE) {
        request.origin.host = host.peers[id].source_host;
    } else if frame.has(Flags::DYNAMIC) && host.setup.port.link == Link::Ib {
        request.origin.lid = host.peers[id].port.lid();
        request.origin.service_level = frame.target.0 as u8;
    }
    let outcome = match frame.op {
        _ if frame.has(Flags::RENDEZVOUS) => {
            request.admit(qp, host.objects).map(|()| Response::Empty)
        }
        op => {
            let len = if matches!(op, Op::Send | Op::Write) { payload.len() } else { 0 };
            let segment = Segment { offset, payload: payload.part(0, len), last };
            request.execute(qp, host.objects, segment)
        }
    };
    // Until its first request, a QP in RTR is closed to direct access.
    if is_first && qp.state() == QpState::Rtr {
        access::export_qp(host, index);
    }
    let response = match outcome {
        Ok(response) => response,
        Err(Refusal::Error(error)) => return Err(refuse(host, index, error)),
        Err(Refusal::NoReceive(shortage)) if frame.has(Flags::RELIABLE) => {
            return Err(lack_receive(host, index, id, *frame, shortage));
        }
        Err(Refusal::NoReceive(_)) => {
            return hold_unreliable(host, index, id, *frame, offset, payload);
        }
    };
    if frame.has(Flags::RENDEZVOUS) {
        return take_announced(host, index, id, *frame, offset, payload);
    }
    if frame.op.fetches() {
        // The earlier frames of a read by rendezvous have carried its data.
        let content = Content::new(index, if offset == 0 { response } else { Response::Empty });
        host.peers[id].reply(frame.reply(Op::Response), content);
    }
    if frame.op != Op::Send && last {
        offer_region(host, id, &request);
        if frame.op == Op::Write && !request.takes_receive() {
            host.peers[id].last_write = host.peers[id].consumed();
        }
    }
    host.mode.streaming |= !(last && request.takes_receive());
    Ok(frame.len.into())
}

/// Copies a piece that has been admitted. The last piece of a send also ends it.
#[inline(never)]
fn take_announced(
    host: &mut Host<'_>,
    index: QpIndex,
    id: PeerId,
    frame: Frame,
    offset: u32,
    payload: Span<'_>,
) -> Result<u32, Refused> {
    let len = access::copy_announced(host, index, id, frame, offset, payload)?;
    if frame.has(Flags::LAST) {
        let end = Frame { flags: frame.flags - Flags::RENDEZVOUS, len: 0, ..frame };
        execute_seldom(host, index, id, &end, offset + len, payload.part(0, 0))?;
    }
    Ok(len)
}

/// Lets a peer map the region that it has accessed, if that is shareable.
#[inline(always)]
fn offer_region(host: &mut Host<'_>, id: PeerId, request: &Request) {
    let grant = host.objects.keys.grant(request.remote.key).filter(|_| request.length != 0);
    if let Some(segment) = grant.and_then(|grant| grant.segment) {
        host.peers[id].offer(segment, &host.objects.keys);
    }
}

#[cold]
fn refuse(host: &mut Host<'_>, index: QpIndex, error: ResponderError) -> Refused {
    Rejection::Fatal(endpoint::fail_request(host, index, error).into()).into()
}

/// A reliable message has found no receive. If its program is about to post one, a moment's
/// wait costs less than an RNR NAK.
#[cold]
fn lack_receive(
    host: &mut Host<'_>,
    index: QpIndex,
    id: PeerId,
    frame: Frame,
    shortage: Shortage,
) -> Refused {
    let (now, queue) = (clock(), host.qps[index].qp.parts.receive_queue);
    let deadline = *host.peers[id].stall.get_or_insert(now + STALL);
    if shortage == Shortage::Behind && now < deadline && !host.setup.strict {
        host.mode.stalled = true;
        host.mode.alarm(deadline);
        return Refused::Stalled;
    }
    let link = host.setup.port.link;
    let timer = match link {
        Link::Iwarp if may_wait_on_iwarp(host, index, frame.psn, shortage) => IWARP_RNR_TIMER,
        Link::Iwarp => return refuse(host, index, ResponderError::no_receive()),
        Link::Ib | Link::Roce => {
            host.objects.receive_queues[queue].mark_starved();
            host.qps[index].qp.attributes.min_rnr_timer
        }
    };
    if host.qps[index].responder.resume.replace((id, frame.reply(Op::Resume))).is_none() {
        backlog::await_receive(host, index);
    }
    Rejection::NotReady(timer).into()
}

/// Whether the send that has `psn` may go on waiting for a receive. See [`IWARP_RECEIVE_WAIT`].
fn may_wait_on_iwarp(host: &mut Host<'_>, index: QpIndex, psn: Psn, shortage: Shortage) -> bool {
    let (now, unreceived) = (clock(), &mut host.qps[index].responder.unreceived);
    unreceived.take_if(|(earlier, _)| *earlier != psn);
    let (_, since) = *unreceived.get_or_insert((psn, now));
    shortage != Shortage::Starved && !host.setup.strict && now < since + IWARP_RECEIVE_WAIT
}

/// A UC message has found no receive. A write lands all the same, so that no later one can
/// overtake it, and only its immediate waits.
#[cold]
fn hold_unreliable(
    host: &mut Host<'_>,
    index: QpIndex,
    id: PeerId,
    frame: Frame,
    offset: u32,
    payload: Span<'_>,
) -> Result<u32, Refused> {
    let (request, last) = (frame.request(Default::default), frame.has(Flags::LAST));
    let is_held = match frame.op {
        Op::Send => {
            backlog::hold(host, index, (id, &frame), request, Segment { offset, payload, last })
        }
        Op::Write if backlog::may_hold(host, index) => {
            let plain = Frame { flags: frame.flags - Flags::IMMEDIATE, ..frame };
            execute_seldom(host, index, id, &plain, offset, payload)?;
            let immediate = Request { length: 0, ..request };
            !last
                || backlog::hold(host, index, (id, &frame), immediate, Segment::empty(frame.total))
        }
        _ => false,
    };
    if is_held { Ok(frame.len.into()) } else { Err(Rejection::NotReady(0).into()) }
}

/// A later frame of a UC send goes where the first went, and never takes a receive itself.
#[inline(never)]
fn continue_unreliable(
    host: &mut Host<'_>,
    index: QpIndex,
    id: PeerId,
    frame: &Frame,
    offset: u32,
    payload: Span<'_>,
) -> Result<u32, Refused> {
    let segment = Segment { offset, payload, last: frame.has(Flags::LAST) };
    match backlog::hold_more(host, index, (id, frame), segment) {
        Some(true) => Ok(frame.len.into()),
        None if host.qps[index].qp.receive.id.is_some() => {
            execute_seldom(host, index, id, frame, offset, payload)
        }
        _ => Err(Rejection::NotReady(0).into()),
    }
}

/// [`execute`], for the paths that need no copy of their own.
#[inline(never)]
fn execute_seldom(
    host: &mut Host<'_>,
    index: QpIndex,
    id: PeerId,
    frame: &Frame,
    offset: u32,
    payload: Span<'_>,
) -> Result<u32, Refused> {
    execute(host, index, id, frame, offset, payload)
}

/// A NAK for a message's first piece stops the requester early. One for its last keeps the
/// cursor from acknowledging it. The pieces between need none, unless they are what failed.
#[cold]
fn reject(host: &mut Host<'_>, id: PeerId, frame: Frame, rejection: Rejection) {
    if !frame.has(Flags::RELIABLE) {
        log::info!(
            "a message from QP {} was dropped: {}",
            frame.source,
            rejection.explain(frame.destination, frame.psn)
        );
    } else if frame.flags.intersects(Flags::FIRST | Flags::LAST)
        || matches!(rejection, Rejection::Fatal(_) | Rejection::NoRendezvous)
    {
        let source = if frame.target.0 == 0 { frame.destination } else { frame.target };
        host.peers[id].reply(Frame { source, ..frame.reply(Op::Nak) }, Content::Nak(rejection));
    }
}

#[inline(always)]
pub(super) fn check_mtu(host: &mut Host<'_>, index: QpIndex, frame: &Frame) -> Result<(), Refused> {
    let is_same = frame.mtu == host.qps[index].qp.attributes.path_mtu as u8;
    if is_same { Ok(()) } else { check_packets(host, index, *frame) }
}

/// A ring has no packets, but ends that differ in `path_mtu` would agree only on the packets of a
/// message that fits the smaller (InfiniBand volume 1, C9-92).
#[cold]
fn check_packets(host: &mut Host<'_>, index: QpIndex, frame: Frame) -> Result<(), Refused> {
    let (own, length) = (host.qps[index].qp.attributes.path_mtu, frame.total);
    let theirs = Mtu::from_raw(frame.mtu.into()).unwrap_or(own);
    if own == theirs || length <= own.min(theirs).bytes() {
        return Ok(());
    }
    let reason = format!(
        "the message has {length} bytes, and path_mtu is {theirs} at the requester but {own} at \
         the responder: both ends need the same"
    );
    Err(match frame.op {
        // It is the requester that finds fault, with the packets of the response.
        Op::Read => Rejection::fatal(Status::BadResponse, reason).into(),
        _ => refuse(host, index, ResponderError::invalid(reason)),
    })
}

/// Checks that `frame` is next on this connection, and returns its offset in its message.
#[inline(always)]
fn check_sequence(endpoint: &mut Endpoint, frame: &Frame) -> Result<u32, Rejection> {
    let Endpoint { qp, responder, unreachable, .. } = endpoint;
    let kind = match (frame.has(Flags::RELIABLE), frame.target.0) {
        (false, _) => QpType::Uc,
        (true, 0) => QpType::Rc,
        (true, _) => QpType::XrcRecv,
    };
    if qp.parts.kind != kind {
        return Err(Rejection::Kind(qp.parts.kind));
    }
    if !qp.state().receives() {
        return Err(Rejection::State(qp.state()));
    }
    if kind.is_reliable() {
        if qp.attributes.peer != frame.source {
            return Err(Rejection::Peer(qp.attributes.peer));
        }
        if unreachable.is_some() {
            return Err(Rejection::Unreachable);
        }
        if responder.psn != frame.psn {
            return Err(Rejection::Sequence(responder.psn));
        }
    }
    let offset = match responder.arriving.take() {
        _ if frame.has(Flags::FIRST) => 0,
        Some((source, offset)) if source == frame.source => offset,
        // It has been reset since the message began.
        _ => return Err(Rejection::State(QpState::Reset)),
    };
    Ok(offset)
}
