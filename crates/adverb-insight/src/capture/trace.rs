//! One queue pair's requests as packets.

use std::collections::VecDeque;

use adverb_verbs::{
    Destination, Mtu, Operation, Psn, QpAttributes, QpNumber, QpType, SendFlags, Status,
};
use adverb_wire::roce::{Flow, Op, Packet, Place, Rider, Service, Syndrome};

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
        if self.kind == QpType::Raw {
            return super::frames::write(request, payload, &mut capture.file);
        }
        let mut first = self.describe(request, qp, payload.len().try_into().ok()?)?;
        let (path, mtu) = match request.destination {
            Destination::Datagram { ah, .. } if first.service == Service::Ud => {
                (capture.paths.get(&ah)?, LONGEST_DATAGRAM)
            }
            Destination::Datagram { ah, .. } => (capture.paths.get(&ah)?, Mtu::Mtu4096.bytes()),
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
                answer.op = Op::AtomicAcknowledge;
                request.payload(memory).pieces(8, |word| {
                    answer.value = word.try_into().map_or(0, u64::from_ne_bytes);
                })?;
            }
            // One ACK covers the unsignaled requests before it.
            (Status::Success, _) => {
                answer.psn = status.map(|_| Psn::new(first.psn.0 + packets - 1))?;
            }
            (Status::RnrRetryExceeded, _) => answer.syndrome = Syndrome::NotReady(0),
            (
                refusal @ (Status::RemoteInvalidRequest
                | Status::RemoteAccess
                | Status::RemoteOperation),
                _,
            ) => answer.syndrome = Syndrome::Failed(refusal),
            _ => return None,
        }
        let back = Flow { source: flow.destination, destination: flow.source, ..flow };
        write(&back, &answer, payload, mtu, capture)
    }

    /// The headers of a request, as if it were one packet.
    fn describe(&self, request: &Request, qp: &QpAttributes, length: u32) -> Option<Packet> {
        let solicited = request.flags.contains(SendFlags::SOLICITED);
        let plain = Packet { solicited, psn: self.psn, length, ..Packet::default() };
        let mut packet = match request.operation {
            Operation::Send => plain,
            Operation::SendWithImmediate(data) => Packet { rider: Rider::Immediate(data), ..plain },
            Operation::SendWithInvalidate(key) => Packet { rider: Rider::Invalidate(key), ..plain },
            Operation::Write(remote) => Packet { op: Op::Write, remote, ..plain },
            Operation::WriteWithImmediate(remote, data) => {
                Packet { op: Op::Write, remote, rider: Rider::Immediate(data), ..plain }
            }
            Operation::Read(remote) => Packet { op: Op::Read, remote, ..plain },
            Operation::CompareSwap { target: remote, compare, swap: value } => {
                Packet { op: Op::CompareSwap, remote, compare, value, ..plain }
            }
            Operation::FetchAdd { target: remote, add: value } => {
                Packet { op: Op::FetchAdd, remote, value, ..plain }
            }
            Operation::AtomicWrite { target: remote, value } => {
                Packet { op: Op::AtomicWrite, remote, value, length: 8, ..plain }
            }
            Operation::LocalInvalidate(_)
            | Operation::Bind(_)
            | Operation::Tso(_)
            | Operation::Descriptor => return None,
        };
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
            Destination::Datagram { qp: to, qkey, .. } => {
                (packet.destination, packet.source) = (to, self.number);
                packet.qkey = qkey.or_own(qp.qkey);
            }
        }
        Some(packet)
    }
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
        let (place, psn) =
            (Place::new(index == 0, index + 1 == count), Psn::new(message.psn.0 + index));
        let mut packet = Packet { place, psn, ..*message };
        if !place.is_last() {
            (packet.rider, packet.solicited, packet.ack_request) = (Rider::None, false, false);
        }
        capture.file.push(&flow.ip_packet(&packet, piece));
        index += 1;
    });
    capture.file.flush();
    whole
}
