//! Unreliable datagrams.

use adverb_sys::clock::clock;
use adverb_sys::span::Span;
use adverb_verbs::{CompletionFlags, GidType, QKey, QpNumber, RouteHeader, SendFlags};
use adverb_wire::roce::service_level;

use super::choice::Way;
use super::frame::{Flags, Frame, Op};
use super::peer::PeerId;
use super::pieces::MEDIUM;
use super::requester::Stop;
use super::{Host, backlog, multicast, network, overflow, requester, retry, routing};
use crate::Link;
use crate::objects::qp::{Parts, Qp, QpIndex};
use crate::objects::responder::Segment;
use crate::port::DevicePort;

/// A datagram on its way into rings.
struct Datagram {
    frame: Frame,
    header: Option<[u8; RouteHeader::LEN]>,
}

#[inline(never)]
pub(super) fn send(host: &mut Host<'_>, index: QpIndex) -> Result<(), Stop> {
    let qp = &host.qps[index].qp;
    let (datagram, path) = (Datagram::new(qp, host.setup.port)?, *qp.sq.path(qp.sq.sent()));
    let flow = network::flow(host, &path);
    if flow.is_some_and(|flow| network::roce(host).is_some_and(|roce| roce.is_full(&flow))) {
        retry::await_link(host, index);
        return Err(Stop::Busy);
    }
    match path.global.map(|route| route.destination) {
        Some(group) if datagram.frame.destination == QpNumber::MULTICAST => {
            let members = multicast::audience(host, index, group, datagram.frame.len.into())?;
            members.iter().try_for_each(|&id| write(host, index, id, &datagram))?;
        }
        _ if flow.is_some() => {}
        _ => {
            let port =
                routing::destination(host, &path).map_err(|reason| Stop::Lost(reason.into()))?;
            let id = requester::locate(host, datagram.frame.destination, port)?;
            overflow::check_room(host, index, id, datagram.frame.len.into())?;
            write(host, index, id, &datagram)?;
        }
    }
    if let Some(flow) = flow {
        network::on_roce(host, |roce, cx| roce.send_datagram(cx, index, &flow)).transpose()?;
    }
    host.qps[index].qp.complete_unacknowledged(host.objects);
    Ok(())
}

#[inline(always)]
fn write(host: &mut Host<'_>, index: QpIndex, id: PeerId, datagram: &Datagram) -> Result<(), Stop> {
    let (qp, peer, mut frame) = (&mut host.qps[index].qp, &host.peers[id], datagram.frame);
    let is_medium = frame.total >= MEDIUM;
    frame.flags.set(Flags::STREAMED, is_medium && peer.ring_way.way() == Way::Streamed);
    let fill = |room: Span<'_>| {
        let (grh, payload) = room.split_at(room.len() - frame.total as usize);
        if let Some(bytes) = &datagram.header {
            grh.write(bytes);
        }
        qp.sq.gather(&host.objects.keys, qp.parts.pd, 0, frame.room(payload))
    };
    if overflow::send(host.peers, id, &frame, fill)? {
        host.setup.counters.sent.add(frame.len.into());
    }
    if is_medium {
        host.peers[id].ring_way.count(&frame, clock);
    }
    Ok(())
}

#[inline]
pub(super) fn take(host: &mut Host<'_>, id: PeerId, frame: &Frame, payload: Span<'_>) {
    if let Some(index) = host.qps.index_of(frame.destination) {
        return offer(host, index, id, frame, payload);
    }
    if frame.destination == QpNumber::MULTICAST && frame.has(Flags::ROUTED) {
        take_multicast(host, id, frame, payload);
    }
}

#[inline(never)]
fn take_multicast(host: &mut Host<'_>, id: PeerId, frame: &Frame, payload: Span<'_>) {
    let grh = RouteHeader::parse(&payload.part(0, RouteHeader::LEN).to_array());
    let attached = grh.map(|grh| host.multicast.attached(grh.destination));
    for &index in attached.unwrap_or_default().iter() {
        let Parts { block_own_multicast, number, .. } = host.qps[index].qp.parts;
        if !(block_own_multicast && number == frame.source) {
            offer(host, index, id, frame, payload);
        }
    }
}

#[inline(always)]
fn offer(host: &mut Host<'_>, index: QpIndex, id: PeerId, frame: &Frame, payload: Span<'_>) {
    if !host.qps[index].qp.accepts_datagram(QKey(frame.key), &host.setup.counters) {
        return;
    }
    let mut request = Frame { op: Op::Send, ..*frame }.request(Default::default);
    request.length += RouteHeader::LEN as u32;
    request.origin.service_level = frame.address as u8;
    request.origin.flags.set(CompletionFlags::GRH, frame.has(Flags::ROUTED));
    if host.setup.port.link == Link::Ib {
        request.origin.lid = host.peers[id].port.lid();
    } else {
        request.origin.host = host.peers[id].source_host;
    }
    let offset = request.length - payload.len() as u32;
    backlog::deliver(host, index, (id, frame), &request, Segment { offset, payload, last: true });
}

impl Datagram {
    /// The next request of `qp`.
    #[inline(always)]
    fn new(qp: &Qp, port: DevicePort) -> Result<Self, Stop> {
        let (request, path) = (qp.sq.next(), qp.sq.path(qp.sq.sent()));
        request.check_length(port.mtu().bytes())?;
        let (total, (destination, qkey)) = (request.length as u32, request.recipient());
        let source = path.global.and_then(|route| port.gid(route.source_index.into()));
        // RoCE v1 has InfiniBand's own header, whatever the addresses.
        let is_udp = port.link == Link::Roce && source.is_none_or(|it| it.kind != GidType::RoceV1);
        let header = path.global.map(|route| {
            let source = source.map(|entry| entry.gid).unwrap_or_default();
            RouteHeader::new(source, &route).to_bytes(total as usize, is_udp)
        });
        let level = match (port.link, path.global) {
            (Link::Roce, Some(route)) if is_udp => service_level(route.destination),
            (Link::Roce, Some(_)) => 0,
            _ => path.service_level,
        };
        let mut frame = Frame {
            op: Op::Datagram,
            len: (total as usize + header.map_or(0, |header| header.len())) as u16,
            destination,
            source: qp.parts.number,
            total,
            key: qkey.or_own(qp.attributes.qkey).0,
            address: level.into(),
            ..Frame::describe(&request.operation).0
        };
        frame.flags.set(Flags::ROUTED, header.is_some());
        frame.flags.set(Flags::SOLICITED, request.flags.contains(SendFlags::SOLICITED));
        Ok(Self { frame, header })
    }
}
