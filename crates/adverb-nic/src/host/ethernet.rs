//! The frames of raw packet queue pairs. Each goes to every process that has a flow rule.

use adverb_sys::span::Span;
use adverb_verbs::{CompletionFlags, Gid, Operation, Result, SendFlags, Status};
use adverb_wire::ethernet::{HEADER_LEN, Headers, SHORTEST, Segment, fill_checksums};

use super::frame::{Frame, Op};
use super::peer::PeerId;
use super::requester::Stop;
use super::{Host, backlog, multicast, overflow};
use crate::limits::{MAX_FRAME, MAX_TSO};
use crate::objects::keys::Keys;
use crate::objects::qp::{Qp, QpIndex};
use crate::objects::responder::{self, Request};
use crate::objects::steering::Recipient;
use crate::objects::table::Owner;

/// The group of those processes. No queue pair can join it, since it is not a multicast GID.
const LISTENERS: Gid = Gid([0; 16]);

/// Room that is kept from one frame to the next.
#[derive(Default)]
pub struct Ethernet {
    bytes: Vec<u8>,
    recipients: Vec<Recipient>,
}

/// Frames come to this process until it has stopped as often as it has started.
pub fn start_listening(host: &Host<'_>) -> Result<()> {
    multicast::join(host, LISTENERS)
}

pub fn stop_listening(host: &Host<'_>) {
    multicast::leave(host, LISTENERS);
}

/// Sends the next frame of a queue pair's next request.
#[inline(never)]
pub(super) fn send(host: &mut Host<'_>, index: QpIndex) -> Result<(), Stop> {
    let qp = &mut host.qps[index].qp;
    let (source, address) = (qp.parts.number, qp.parts.owner.0);
    let taken = build(qp, &host.objects.keys, &mut host.ethernet.bytes)?;
    let len = host.ethernet.bytes.len();
    if let Some(&[a, b, c, d, e, f]) = host.ethernet.bytes.first_chunk() {
        qp.sq.note_destination(u64::from_be_bytes([0, 0, a, b, c, d, e, f]));
        let frame =
            Frame { op: Op::Ethernet, len: len as u16, source, address, ..Frame::default() };
        for &id in multicast::audience(host, index, LISTENERS, len)?.iter() {
            overflow::send(host.peers, id, &frame, |room| {
                room.write(&host.ethernet.bytes);
                Ok(())
            })?;
        }
        host.setup.counters.sent.add(len);
    }
    let qp = &mut host.qps[index].qp;
    match taken {
        Some(len) => qp.sq.advance(len as u32),
        None => qp.complete_unacknowledged(host.objects),
    }
    Ok(())
}

/// Delivers it to the queues that the rules choose.
pub(super) fn take(host: &mut Host<'_>, id: PeerId, frame: &Frame, payload: Span<'_>) {
    let Ethernet { mut bytes, mut recipients } = std::mem::take(host.ethernet);
    bytes.resize(payload.len(), 0);
    payload.read(&mut bytes);
    recipients.clear();
    if let Some(headers) = Headers::parse(&bytes) {
        let sender =
            (host.peers[id].address.node == host.setup.fabric.id).then_some(Owner(frame.address));
        host.objects.steering.choose(&headers, sender, &mut recipients);
        let mut request = Request::default();
        if !recipients.is_empty() && headers.checksums_hold() {
            request.origin.flags = CompletionFlags::IP_CSUM_OK;
        }
        for &Recipient { queue, tag } in &recipients {
            let qp = &host.qps[queue].qp;
            if !qp.state().receives() {
                continue;
            }
            let mut stripped = qp.parts.strip_vlan.then(|| strip_vlan(&bytes)).flatten();
            let (vlan, payload) = match &mut stripped {
                Some((vlan, rest)) => (*vlan, Span::from(&mut rest[..])),
                None => (0, payload),
            };
            (request.origin.flow_tag, request.origin.vlan) = (tag, vlan);
            request.length = payload.len() as u32;
            backlog::deliver(host, queue, (id, frame), &request, responder::Segment::only(payload));
        }
    }
    *host.ethernet = Ethernet { bytes, recipients };
}

/// The customer VLAN tag of a frame that has one, and the frame without it.
fn strip_vlan(frame: &[u8]) -> Option<(u16, Vec<u8>)> {
    let (addresses, [0x81, 0, high, low, rest @ ..]) = frame.split_at_checked(12)? else {
        return None;
    };
    Some((u16::from_be_bytes([*high, *low]), [addresses, rest].concat()))
}

/// Makes the next frame of the next WQE. If more frames follow, it returns how many of the WQE's
/// bytes this one took. A send of no bytes makes none.
fn build(qp: &mut Qp, keys: &Keys, frame: &mut Vec<u8>) -> Result<Option<usize>, Stop> {
    let (request, position, offset) = (*qp.sq.next(), qp.sq.sent(), qp.sq.offset() as usize);
    request.check_length(MAX_TSO)?;
    let total = request.length as usize;
    let Operation::Tso(cut) = request.operation else {
        frame.clear();
        if total != 0 {
            qp.sq.gather(keys, qp.parts.pd, 0, make_room(frame, total)?)?;
            if request.flags.contains(SendFlags::IP_CSUM) {
                fill_checksums(frame);
            }
            frame.resize(total.max(SHORTEST), 0);
        }
        return Ok(None);
    };
    let (segment, lead) = (Segment::at(offset, total, &cut), usize::from(cut.header_length));
    let (header, payload) = make_room(frame, lead + segment.len)?.split_at(lead);
    header.copy_from(qp.sq.header(position, &cut));
    qp.sq.gather(keys, qp.parts.pd, offset, payload)?;
    segment.finish(frame);
    frame.resize(frame.len().max(SHORTEST), 0);
    Ok((!segment.is_last).then_some(segment.len))
}

fn make_room(frame: &mut Vec<u8>, len: usize) -> Result<Span<'_>, Stop> {
    if !(HEADER_LEN..=MAX_FRAME).contains(&len) {
        let reason =
            format!("the frame has {len} bytes, but must have from {HEADER_LEN} to {MAX_FRAME}");
        return Err(Stop::failed(Status::LocalLength, reason));
    }
    frame.resize(len, 0);
    Ok(Span::from(&mut frame[..]))
}
