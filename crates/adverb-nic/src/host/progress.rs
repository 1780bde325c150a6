//! Moving traffic along: consuming what peers have sent, and following what they have consumed.

use adverb_sys::span::Span;
use adverb_verbs::QpNumber;

use super::frame::{Flags, Frame, Op};
use super::peer::PeerId;
use super::requester::Wait;
use super::ring::{Arrival, INLINE, SLOTS};
use super::{
    Host, access, datagram, dynamic, ethernet, network, replies, requester, responder, responses,
    retry, scalable, xrc,
};

/// The polls that wait for a peer's reply to bring an acknowledgement. Reading its cursor any
/// sooner would take the cache line that it is about to write.
const PATIENCE: u32 = 64;
/// After this many frames in a row, the producer is taken to be well ahead.
const BACKLOG: u32 = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// The program polls in a loop, so what this pass leaves the next will do.
    Polling,
    /// Nothing that could be done now is left.
    Thorough,
    /// The same for the service thread, which may set an alarm instead.
    Serving,
}

#[inline(always)]
pub fn make(host: &mut Host<'_>, pace: Pace) {
    if pace == Pace::Polling {
        host.mode.count_poll();
    }
    if host.network.is_some() {
        network::look_at(host, pace);
    }
    match host.mode.activity.doorbell().take_groups() {
        0 => {}
        groups => host.peers.unpark_groups(groups),
    }
    let mut n = 0;
    while let Some(id) = host.peers.nth(n) {
        let peer = &mut host.peers[id];
        if peer.has_frame() || peer.is_awaited() && !peer.departed {
            peer.idle_looks = 0;
            exchange(host, id, pace);
        } else if peer.departed {
            dynamic::disconnect_peer(host, id);
            host.peers.remove(n);
            continue;
        } else if host.peers.note_idle(n) {
            continue;
        }
        n += 1;
    }
}

/// Completes what peers have consumed, and leaves what they have sent.
pub fn follow_all(host: &mut Host<'_>) {
    for n in 0..host.peers.active() {
        if let Some(id) = host.peers.nth(n)
            && host.peers[id].is_awaited()
            && !host.peers[id].departed
        {
            follow(host, id);
        }
    }
}

#[inline(never)]
pub(super) fn exchange(host: &mut Host<'_>, id: PeerId, pace: Pace) {
    let freed = host.peers[id].outbound.freed();
    let heard = consume(host, id, if pace == Pace::Polling { SLOTS / 8 } else { SLOTS });
    let peer = &mut host.peers[id];
    if peer.departed {
        return;
    }
    if heard {
        (peer.waited, peer.patience, peer.write_due) = (0, PATIENCE, None);
        if pace == Pace::Serving {
            peer.expect_write();
            // A program that polls between such writes will take the next itself.
            host.mode.streaming &= peer.write_due.is_none() || !host.mode.activity.is_polled();
        }
    }
    let short_of_room = !peer.blocked.is_empty() || !peer.replies.is_empty();
    if !peer.outgoing.is_empty() {
        access::help(host, id);
    }
    if heard && short_of_room {
        refill(host, id);
    }
    let peer = &mut host.peers[id];
    if peer.is_awaited() {
        let is_due = match pace {
            _ if !peer.blocked.is_empty() || !peer.replies.is_empty() => true,
            Pace::Polling => peer.waited >= peer.patience && peer.write_due().is_none(),
            Pace::Serving => peer.write_due().inspect(|&due| host.mode.alarm(due)).is_none(),
            Pace::Thorough => true,
        };
        if is_due {
            follow(host, id);
        }
    }
    let peer = &mut host.peers[id];
    if peer.outbound.freed() != freed {
        peer.waited = 0;
    } else if pace == Pace::Polling {
        peer.outbound.warm();
        peer.wait();
    }
}

/// Deals with up to `budget` frames, and returns whether there were any.
#[inline(always)]
fn consume(host: &mut Host<'_>, id: PeerId, budget: u32) -> bool {
    let first = host.peers[id].consumed();
    for count in 0..budget {
        let Some(arrival) = host.peers[id].inbound.as_ref().and_then(|inbound| inbound.peek())
        else {
            break;
        };
        let Arrival { frame, acknowledged, payload } = arrival;
        // SAFETY: a ring is unmapped only when `progress` removes its peer, which is not
        // reached from here.
        let payload = unsafe { payload.extend() };
        let peer = &mut host.peers[id];
        if std::mem::replace(&mut peer.acknowledged, acknowledged) != acknowledged {
            peer.outbound.free(acknowledged);
            responses::acknowledge(host, id, acknowledged);
        }
        let plain =
            Frame { op: Op::Send, flags: Flags::WHOLE_RELIABLE, target: QpNumber(0), ..frame };
        // Both arms do the same. Knowing the commonest case, the compiler halves the first.
        let taken =
            if (frame.op, frame.flags, frame.target) == (plain.op, plain.flags, plain.target) {
                responder::take(host, id, &plain, payload)
            } else {
                take_frame(host, id, frame, payload)
            };
        if !taken {
            break;
        }
        // An announcement is no payload. Its bytes are counted as they are copied.
        if !frame.has(Flags::RENDEZVOUS) {
            host.setup.counters.received.add(payload.len());
        }
        let peer = &mut host.peers[id];
        let Some(inbound) = &mut peer.inbound else { break };
        inbound.advance(&frame);
        if count >= BACKLOG {
            inbound.read_ahead();
        }
        peer.stall = None;
        // The producer can fill this room while the next piece is copied out.
        if payload.len() > 16 * INLINE || frame.has(Flags::RENDEZVOUS) {
            inbound.tell(peer.naks_raised);
        }
    }
    let heard = host.peers[id].consumed() != first;
    if heard {
        let peer = host.peers.touch(id);
        peer.inbound.as_ref().inspect(|inbound| inbound.tell(peer.naks_raised));
    }
    heard
}

/// Returns false if the frame must stay in the ring.
#[inline(never)]
fn take_frame(host: &mut Host<'_>, id: PeerId, frame: Frame, payload: Span<'_>) -> bool {
    match frame.op {
        _ if !frame.is_well_formed() => log::warn!("a peer has overwritten its ring"),
        Op::Response => responses::take(host, &frame, payload),
        Op::Pause => retry::take_pause(host, &frame),
        Op::Resume => retry::take_resume(host, &frame),
        Op::Nak => {
            host.peers[id].naks_received = host.peers[id].naks_received.wrapping_add(1);
            retry::take_nak(host, &frame, payload);
        }
        Op::Datagram => datagram::take(host, id, &frame, payload),
        Op::Ethernet => ethernet::take(host, id, &frame, payload),
        Op::Connect => dynamic::accept(host, id, &frame),
        _ if frame.has(Flags::DYNAMIC) => return dynamic::take(host, id, &frame, payload),
        _ if frame.has(Flags::SCALABLE) => return scalable::take(host, id, &frame, payload),
        _ if frame.target.0 != 0 => return xrc::take(host, id, &frame, payload),
        _ => return responder::take(host, id, &frame, payload),
    }
    true
}

/// Reads the peer's cursor. It acknowledges only once the NAKs that it counts have come.
#[inline(always)]
fn follow(host: &mut Host<'_>, id: PeerId) {
    let peer = &mut host.peers[id];
    let (consumed, naks) = peer.outbound.cursor().read();
    let moved = peer.outbound.free(consumed);
    if (naks.wrapping_sub(peer.naks_received) as i32) <= 0 {
        responses::acknowledge(host, id, consumed);
    }
    if moved {
        let peer = &mut host.peers[id];
        (peer.waited, peer.patience) = (0, 0);
        refill(host, id);
    }
}

/// Gives the room in a ring to the replies and to the blocked queue pairs, in turn.
#[inline(never)]
pub(super) fn refill(host: &mut Host<'_>, id: PeerId) {
    let peer = &mut host.peers[id];
    peer.replied_last ^= true;
    if peer.replied_last {
        replies::flush(host, id);
    }
    while let Some(index) = host.peers[id].blocked.pop_front() {
        let Some(endpoint) = host.qps.find_mut(index) else { continue };
        if endpoint.requester.wait.take_if(|wait| *wait == Wait::Room).is_some() {
            host.mode.streaming = true;
            requester::resume(host, index);
            if host.peers[id].blocked.back() == Some(&index) {
                break;
            }
        }
    }
    replies::flush(host, id);
}
