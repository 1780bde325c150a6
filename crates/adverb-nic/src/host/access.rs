//! A transport's part in direct access and rendezvous: what it starts, opens and takes back.

use adverb_sys::clock::clock;
use adverb_sys::span::Span;
use adverb_verbs::QpType;
use zerocopy::transmute;

use super::direct::DirectRequest;
use super::exports::Revoked;
use super::frame::{Flags, Frame, Op, Operands};
use super::peer::{Peer, PeerId};
use super::protocol::Outcome;
use super::rejection::Rejection;
use super::rendezvous::{Announcement, Buffer, LONG, LONG_MAPPED, piece_len};
use super::requester::Stop;
use super::responder::Refused;
use super::{Endpoint, Host, routing};
use crate::objects::grant::SegmentId;
use crate::objects::keys::{KeyIndex, Keys};
use crate::objects::qp::{Parts, Qp, QpIndex};
use crate::objects::revocation::Revocation;
use crate::objects::send_queue::precedes;

/// Carries out and completes the next request, if it can and that is best. Returns whether it did.
#[inline(always)]
pub(super) fn try_direct(
    host: &mut Host<'_>,
    index: QpIndex,
    id: PeerId,
    frame: Frame,
    operands: Operands,
) -> Result<bool, Stop> {
    let (Endpoint { qp, requester, .. }, keys) = (&mut host.qps[index], &host.objects.keys);
    if frame.op == Op::Send || frame.has(Flags::IMMEDIATE) || qp.sq.is_midway() {
        return Ok(false);
    }
    let peer = &mut host.peers[id];
    if !qp.sq.is_idle() {
        // A full queue would never be idle again, unless it is left to drain.
        let is_over = requester.detour.is_some_and(|detour| detour.is_over(peer, &frame));
        return if is_over { Err(Stop::Busy) } else { Ok(false) };
    }
    // An unreliable request completes before it lands, and must not be overtaken.
    requester.tail.take_if(|tail| !precedes(peer.outbound.cursor().read().0, *tail));
    requester.detour = None;
    let can_share = frame.total >= LONG_MAPPED
        && piece_len(&frame, 0).is_some()
        && can_share_copy(qp, keys, peer);
    let request = DirectRequest { qp, keys, frame, operands, can_share };
    if requester.tail.is_some() || request.perform(peer, requester).is_none() {
        return Ok(false);
    }
    if can_share {
        peer.mapped_way.count_mapped(&frame, clock);
    }
    requester.went_direct = true;
    host.setup.counters.sent.add(frame.total as usize);
    host.setup.counters.received.add(frame.total as usize);
    qp.statistics.served_directly(|| qp.sq.next());
    qp.complete_unacknowledged(host.objects);
    Ok(true)
}

/// Whether the next request is one of a stream, from or to memory that the peer has mapped.
#[inline(never)]
fn can_share_copy(qp: &Qp, keys: &Keys, peer: &mut Peer) -> bool {
    let buffer = Buffer::of_request(qp, qp.sq.sent(), keys).filter(|_| qp.sq.outstanding() > 1);
    buffer.and_then(|buffer| buffer.segment).is_some_and(|segment| {
        peer.offer(segment, keys);
        peer.admission.has_mapped(segment)
    })
}

/// Does the half of a rendezvous that the responder has offered, if it has.
#[inline(never)]
pub(super) fn help(host: &mut Host<'_>, id: PeerId) {
    let Peer { outgoing, outbound, memory, .. } = &mut host.peers[id];
    if outgoing.help(outbound, memory, host.qps, &host.objects.keys) {
        host.peers.touch(id).waited = 0;
        host.mode.streaming = true;
    }
}

/// Copies the piece that an admitted frame announces, at `offset` of its message. Returns its length.
#[inline(always)]
pub(super) fn copy_announced(
    host: &mut Host<'_>,
    index: QpIndex,
    id: PeerId,
    frame: Frame,
    offset: u32,
    payload: Span<'_>,
) -> Result<u32, Refused> {
    let piece: Announcement = transmute!(payload.to_array::<{ size_of::<Announcement>() }>());
    let Endpoint { qp, responder, .. } = &mut host.qps[index];
    let Peer { incoming, inbound, memory, admission, .. } = &mut host.peers[id];
    let buffer = Buffer::of_response(qp, host.objects, &frame, offset, piece.len);
    let (buffer, ring) = buffer.zip(inbound.as_ref()).ok_or(Rejection::NoRendezvous)?;
    host.mode.streaming |= !incoming.is_pending() && !frame.has(Flags::LAST);
    match incoming.copy(ring, memory, (frame.op, &piece), buffer, admission.accessor.is_some()) {
        Outcome::Done => {
            // With that, the requester's half of the next copy needs no system call.
            if let Some(segment) = buffer.segment.filter(|_| piece.len >= (LONG / 2).into()) {
                host.peers[id].offer(segment, &host.objects.keys);
            }
            host.setup.counters.sent.add(piece.len as usize);
            host.setup.counters.received.add(piece.len as usize);
            Ok(piece.len as u32)
        }
        Outcome::Undone => Err(Rejection::NoRendezvous.into()),
        Outcome::Pending => {
            responder.arriving = Some((frame.source, offset));
            Err(Refused::Stalled)
        }
    }
}

/// Tells peers of a queue pair's new state, and revokes what the old one allowed. Its completions
/// wait for that.
pub fn export_qp(host: &mut Host<'_>, index: QpIndex) {
    let (Endpoint { qp, unreachable, .. }, Some(exports)) = (&host.qps[index], &host.setup.exports)
    else {
        return;
    };
    let Parts { kind, number, send_cq, recv_cq, .. } = qp.parts;
    let must_check =
        kind == QpType::Srd && host.objects.ahs.checks_initiators() && !qp.knows_own_port;
    let is_open = exports.export(qp, unreachable.is_none() && !must_check);
    for peer in host.peers.iter_mut() {
        peer.revoke(
            Revoked::Qp(index, number),
            Some([send_cq, recv_cq]),
            &mut host.objects.revocation,
        );
    }
    if is_open
        && kind != QpType::Srd
        && let Some(id) = routing::connected_peer(host, index)
    {
        invite(host, id);
    }
}

/// Interrupts the peers that may be using what a key's row said before it was changed.
pub fn revoke_key(host: &mut Host<'_>, index: KeyIndex, revocation: &mut Revocation) {
    host.peers.iter_mut().for_each(|peer| peer.revoke(Revoked::Key(index), None, revocation));
}

/// Lets a peer access this process's memory itself, as far as the tables allow.
#[inline]
pub(super) fn invite(host: &mut Host<'_>, id: PeerId) {
    host.peers[id].admission.make_due();
    send_invitation(host, id);
}

#[inline]
pub(super) fn send_invitation(host: &mut Host<'_>, id: PeerId) {
    let peer = &mut host.peers[id];
    if let Some(exports) = &host.setup.exports
        && let Some((message, files)) = peer.admission.invitation(exports, &peer.link)
    {
        peer.send(&message, files);
    }
}

/// Tells those who mapped a region to let it go.
pub fn withdraw_segment(host: &mut Host<'_>, id: SegmentId) {
    for peer in host.peers.iter_mut() {
        peer.admission.take_back(id).inspect(|message| peer.send(message, Vec::new()));
    }
}
