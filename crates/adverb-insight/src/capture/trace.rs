//! One queue pair's requests as packets.

use std::collections::VecDeque;

use adverb_verbs::{Destination, Mtu, Psn, QpAttributes, QpNumber, QpType, SendFlags, Status};
use adverb_wire::roce::{Flow, Op, Packet, Place, Service, Syndrome};

use super::Capture;
use crate::layer::Request;
use crate::memory::{Memory, Payload};

/// More than any device allows in a datagram, and less than an IP packet holds.
const LONGEST_DATAGRAM: u32 = 16 << 10;

pub struct Trace {
    kind: QpType,
    number: QpNumber,
    psn: Psn,
    /// The messages that have been answered.
    messages: u32,
    unanswered: VecDeque<Written>,
}

/// A request that is in the capture.
struct Written {
    alias: u64,
    flow: Flow,
    /// Its first packet, and how many sequence numbers it took.
    first: Packet,
    packets: u32,
    mtu: u32,
}

impl Trace {
    pub fn new(kind: QpType, number: QpNumber) -> Self {
        Self { kind, number, psn: Psn(0), messages: 0, unanswered: VecDeque::new() }
    }

    pub fn start_at(&mut self, psn: Psn) {
        *self = Self { psn, ..Self::new(self.kind, self.number) };
    }

    /// Writes a request, unless it would never leave the NIC.
    pub fn request(
        &mut self,
        request: &Request,
        qp: &QpAttributes,
        memory: &Memory,
        capture: &mut Capture,
    ) -> Option<()> {
        let payload = request.payload(memory);
        if self.kind == QpType::Raw && !request.operation.is_local() {
            return super::frames::write(request, payload, &mut capture.file);
        }
        let mut first = self.describe(request, qp, payload.len().try_into().ok()?)?;
        let (path, mtu) = match request.destination {
            Destination::Datagram { ah, .. } => (
                request.path.as_ref().or_else(|| capture.paths.get(&ah))?,
                if first.service == Service::Ud { LONGEST_DATAGRAM } else { Mtu::Mtu4096.bytes() },
            ),
            Destination::Dynamic { ah, .. } => {
                (request.path.as_ref().or_else(|| capture.paths.get(&ah))?, qp.path_mtu.bytes())
            }
            _ => (&qp.path, qp.path_mtu.bytes()),
        };
        let (flow, packets) = (capture.flow(path, self.number), first.length.div_ceil(mtu).max(1));
        let word = first.value.to_ne_bytes();
        let payload = match first.op {
            _ if first.service == Service::Ud && packets > 1 => return None,
            Op::Send | Op::Write => payload,
            Op::AtomicWrite => Payload::Inline(&word),
            _ => Payload::Inline(&[]),
        };
        first.ack_request = self.kind.is_reliable();
        write(&flow, &first, payload, mtu, capture)?;
        self.psn = Psn::new(self.psn.0 + packets);
        if first.ack_request && first.service != Service::Ud {
            self.unanswered.push_back(Written { alias: request.alias, flow, first, packets, mtu });
        }
        Some(())
    }

    /// Writes the answer to a request that has completed with `status`, or by a later one's doing.
    pub fn response(
        &mut self,
        request: &Request,
        status: Option<Status>,
        memory: &Memory,
        capture: &mut Capture,
    ) -> Option<()> {
        let index = self.unanswered.iter().position(|written| written.alias == request.alias)?;
        let Written { flow, first, packets, mtu, .. } = self.unanswered.remove(index)?;
        let has_succeeded = status.is_none_or(|status| status == Status::Success);
        self.messages = self.messages.wrapping_add(has_succeeded.into());
        let mut answer = Packet {
            service: first.service,
            op: Op::Acknowledge,
            destination: self.number,
            psn: first.psn,
            msn: self.messages & 0xff_ffff,
            ..Packet::default()
        };
        let mut payload = Payload::Inline(&[]);
        match (status.unwrap_or_default(), first.op) {
            (Status::Success, Op::Read) => {
                (answer.op, payload) = (Op::ReadResponse, request.payload(memory));
            }
            (Status::Success, Op::AtomicWrite) => answer.op = Op::ReadResponse,
            (Status::Success, Op::CompareSwap | Op::FetchAdd) => {
                (answer.op, answer.value) = (Op::AtomicAcknowledge, word(request.payload(memory))?);
            }
            // One ACK covers the unsignaled requests before it.
            (Status::Success, _) if status.is_none() => return None,
            (Status::Success, _) => answer.psn = Psn::new(first.psn.0 + packets - 1),
            (failure, _) => answer.syndrome = nak(failure)?,
        }
        let back = Flow { source: flow.destination, destination: flow.source, ..flow };
        write(&back, &answer, payload, mtu, capture)
    }

    /// The headers of a request, as if it were one packet.
    fn describe(&self, request: &Request, qp: &QpAttributes, length: u32) -> Option<Packet> {
        let solicited = request.flags.contains(SendFlags::SOLICITED);
        let plain = Packet { solicited, psn: self.psn, length, ..Packet::default() };
        let mut packet = plain.requesting(&request.operation)?;
        // SRD's packets are not public, so each request appears as its nearest standard one.
        packet.service = match (self.kind, packet.op) {
            (QpType::Srd, Op::Send) => Service::Ud,
            (QpType::Srd, _) => Service::Rc,
            (kind, _) => kind.into(),
        };
        packet.destination = qp.peer;
        match request.destination {
            Destination::Connected => {}
            Destination::Xrc(srq) => packet.srq = srq,
            Destination::Dynamic { dct, .. } => packet.destination = dct,
            Destination::Datagram { qp: to, qkey, .. } => {
                (packet.destination, packet.source) = (to, self.number);
                packet.qkey = qkey.or_own(qp.qkey);
            }
        }
        Some(packet)
    }
}

/// The NAK that a request with this status has had, if the failure was its peer's to report.
fn nak(status: Status) -> Option<Syndrome> {
    match status {
        Status::RnrRetryExceeded => Some(Syndrome::NotReady(0)),
        Status::RemoteInvalidRequest | Status::RemoteAccess | Status::RemoteOperation => {
            Some(Syndrome::Failed(status))
        }
        _ => None,
    }
}

/// What an atomic has fetched.
fn word(payload: Payload<'_>) -> Option<u64> {
    let mut word = 0;
    payload.pieces(8, |bytes| word = bytes.try_into().map_or(0, u64::from_ne_bytes))?;
    Some(word)
}

/// Cuts a message into packets. What it carries besides its payload goes in the last.
fn write(
    flow: &Flow,
    message: &Packet,
    payload: Payload<'_>,
    mtu: u32,
    capture: &mut Capture,
) -> Option<()> {
    let (mut index, count) = (0, payload.len().div_ceil(mtu.into()).max(1) as u32);
    let whole = payload.pieces(mtu, |piece| {
        let place = Place::new(index == 0, index + 1 == count);
        let psn = Psn::new(message.psn.0 + index);
        let ack_request = message.ack_request && place.is_last();
        let packet = Packet { psn, ack_request, ..message.at(place) };
        capture.file.push(&flow.ip_packet(&packet, piece));
        index += 1;
    });
    capture.file.flush();
    whole
}
