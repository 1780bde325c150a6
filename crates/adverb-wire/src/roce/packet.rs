//! The transport headers of a packet (InfiniBand volume 1, sections 9.2 and 9.3).

use adverb_verbs::{
    Immediate, Key, Operation, Psn, QKey, QpNumber, RemoteAddress, SrqNumber, Status,
};

use super::opcode::{self, Op, Place, Rider, Service};
use super::{BTH_LEN, ICRC_LEN};
use crate::Malformed;
use crate::cursor::{Reader, Writer};

/// The default partition, as a full member. It is the only one that RoCE uses.
const PKEY: u16 = 0xffff;
/// The bit of the BTH that a CNP has set, and the reserved bytes that follow that.
const BECN: u8 = 0x40;
const CNP_PADDING: usize = 16;

/// The headers of a packet. A field that its opcode has no header for is not written, and reads
/// as its default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packet {
    /// The transport service.
    pub service: Service,
    /// What it asks or answers.
    pub op: Op,
    /// Where it is in its message. Only sends, writes and read responses have several packets.
    pub place: Place,
    /// What a send or a write carries in its last packet. A write invalidates nothing.
    pub rider: Rider,
    /// Whether it wakes a receiver that waits for solicited completions.
    pub solicited: bool,
    /// Whether it asks to be acknowledged.
    pub ack_request: bool,
    /// The queue pair that it is for.
    pub destination: QpNumber,
    /// Its sequence number.
    pub psn: Psn,
    /// A datagram's key.
    pub qkey: QKey,
    /// A datagram's sender.
    pub source: QpNumber,
    /// On SRD, how often a request that finds no receive may come again.
    pub rnr_retry: u8,
    /// On SRD, the series of requests that it is part of, or answers.
    pub run: u64,
    /// The shared receive queue of an XRC request.
    pub srq: SrqNumber,
    /// The memory of a read, an atomic, or the first packet of a write.
    pub remote: RemoteAddress,
    /// The bytes of that whole read or write.
    pub length: u32,
    /// What an atomic stores or adds, or in its acknowledgement, what the word held.
    pub value: u64,
    /// What a compare and swap expects.
    pub compare: u64,
    /// What a response says. The middle packets of a read's have none.
    pub syndrome: Syndrome,
    /// How many messages the responder has finished, in 24 bits.
    pub msn: u32,
}

/// What a response says of the request that has its sequence number (section 9.7.5.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Syndrome {
    /// It was carried out. No count of credits is given, and any that is read is ignored.
    #[default]
    Ack,
    /// It found no receive, and should be sent again after this RNR timer.
    NotReady(u8),
    /// It has not come, though a later one has.
    Sequence,
    /// It failed, and completes with this status: one of the three `Remote` ones of a connection.
    /// SRD also has `RemoteInvalidRdRequest` and `RnrRetryExceeded`.
    Failed(Status),
}

impl Packet {
    /// It as the only packet of a request for `operation`, unless that sends none.
    #[inline]
    pub fn requesting(self, operation: &Operation) -> Option<Self> {
        Some(match *operation {
            Operation::Send => Self { op: Op::Send, ..self },
            Operation::SendWithImmediate(data) => {
                Self { op: Op::Send, rider: Rider::Immediate(data), ..self }
            }
            Operation::SendWithInvalidate(key) => {
                Self { op: Op::Send, rider: Rider::Invalidate(key), ..self }
            }
            Operation::Write(remote) => Self { op: Op::Write, remote, ..self },
            Operation::WriteWithImmediate(remote, data) => {
                Self { op: Op::Write, remote, rider: Rider::Immediate(data), ..self }
            }
            Operation::Read(remote) | Operation::ReadWithInvalidate(remote) => {
                Self { op: Op::Read, remote, ..self }
            }
            Operation::CompareSwap { target: remote, compare, swap: value } => {
                Self { op: Op::CompareSwap, remote, compare, value, ..self }
            }
            Operation::FetchAdd { target: remote, add: value } => {
                Self { op: Op::FetchAdd, remote, value, ..self }
            }
            Operation::AtomicWrite { target: remote, value } => {
                Self { op: Op::AtomicWrite, remote, value, length: 8, ..self }
            }
            Operation::LocalInvalidate(_)
            | Operation::Bind(_)
            | Operation::Tso(_)
            | Operation::Descriptor
            | Operation::Internal(_) => return None,
        })
    }

    /// The one at `place` in a message that has these headers. Only the last completes a receive.
    #[inline]
    pub fn at(self, place: Place) -> Self {
        match place.is_last() {
            true => Self { place, ..self },
            false => Self { place, rider: Rider::None, solicited: false, ..self },
        }
    }

    /// Whether it ends a message that takes a receive.
    #[inline]
    pub fn completes_receive(&self) -> bool {
        self.place.is_last() && (self.op == Op::Send || self.rider != Rider::None)
    }

    /// The bytes of the whole UDP payload, for a payload of its own of `payload` bytes.
    #[inline]
    pub fn len(&self, payload: usize) -> usize {
        let headers = [
            (self.has_deth(), 8),
            (self.service == Service::Srd, 8),
            (self.has_xrceth(), 4),
            (self.has_reth(), 16),
            (self.has_atomiceth(), 28),
            (self.has_aeth(), 4),
            (self.op == Op::AtomicAcknowledge, 8),
            (self.rider != Rider::None, 4),
            (self.op == Op::Congestion, CNP_PADDING),
        ];
        let extensions: usize = headers.map(|(has, len)| usize::from(has) * len).iter().sum();
        BTH_LEN + extensions + payload.next_multiple_of(4) + ICRC_LEN
    }

    /// Where its payload starts.
    #[inline]
    pub fn payload_offset(&self) -> usize {
        self.len(0) - ICRC_LEN
    }

    /// Writes its headers and padding to `bytes`, around a payload of `payload` bytes.
    #[inline]
    pub(super) fn write(&self, payload: usize, bytes: &mut [u8]) {
        let (mut out, pad) = (Writer(bytes), payload.wrapping_neg() % 4);
        let opcode = opcode::encode(self.service, self.op, self.place, self.rider);
        out.bytes(&[opcode, u8::from(self.solicited) << 7 | (pad as u8) << 4]);
        out.u16(PKEY);
        out.u8_u24(if self.op == Op::Congestion { BECN } else { 0 }, self.destination.0);
        out.u8_u24(u8::from(self.ack_request) << 7, self.psn.0);
        self.write_extensions(&mut out);
        out.0[payload..][..pad].fill(0);
    }

    /// Reads a UDP payload, and returns its headers and its own payload.
    /// [`Flow::verify`](super::Flow::verify) checks the CRC.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let mut input = Reader(bytes.split_last_chunk::<ICRC_LEN>().ok_or(Malformed::Truncated)?.0);
        let [opcode, flags, pkey @ ..] = input.array::<4>()?;
        let (service, op, place, rider) =
            opcode::decode(opcode).ok_or(Malformed::Field("opcode"))?;
        if flags & 0x0f != 0 {
            return Err(Malformed::Field("header version"));
        }
        if u16::from_be_bytes(pkey) | 0x8000 != PKEY {
            return Err(Malformed::Field("P_Key"));
        }
        let ((_, destination), (request, psn)) = (input.u8_u24()?, input.u8_u24()?);
        let mut packet = Self {
            service,
            op,
            place,
            rider,
            solicited: flags >> 7 != 0,
            ack_request: request >> 7 != 0,
            destination: QpNumber(destination),
            psn: Psn(psn),
            ..Self::default()
        };
        packet.read_extensions(&mut input)?;
        let padded = input.0.len();
        match padded.checked_sub(usize::from(flags >> 4 & 3)) {
            Some(len) if padded % 4 == 0 && (padded == 0 || op.has_payload()) => {
                Ok((packet, &input.0[..len]))
            }
            _ => Err(Malformed::Field("length")),
        }
    }

    #[inline]
    fn write_extensions(&self, out: &mut Writer<'_>) {
        if self.has_deth() {
            out.u32(self.qkey.0);
            out.u8_u24(self.rnr_retry, self.source.0);
        }
        if self.service == Service::Srd {
            out.u64(self.run);
        }
        if self.has_xrceth() {
            out.u8_u24(0, self.srq.0);
        }
        if self.has_reth() || self.has_atomiceth() {
            out.u64(self.remote.address);
            out.u32(self.remote.key.0);
        }
        if self.has_reth() {
            out.u32(self.length);
        }
        if self.has_aeth() {
            out.u8_u24(self.syndrome.encode(), self.msn);
        }
        if self.has_atomiceth() || self.op == Op::AtomicAcknowledge {
            out.u64(self.value);
        }
        if self.has_atomiceth() {
            out.u64(self.compare);
        }
        if self.op == Op::Congestion {
            out.bytes(&[0; CNP_PADDING]);
        }
        match self.rider {
            Rider::None => {}
            Rider::Immediate(immediate) => out.bytes(&immediate.0),
            Rider::Invalidate(key) => out.u32(key.0),
        }
    }

    #[inline]
    fn read_extensions(&mut self, input: &mut Reader<'_>) -> Result<(), Malformed> {
        if self.has_deth() {
            let (qkey, (reserved, source)) = (input.u32()?, input.u8_u24()?);
            (self.qkey, self.source) = (QKey(qkey), QpNumber(source));
            if self.service == Service::Srd {
                (self.rnr_retry, self.run) = (reserved, input.u64()?);
            }
        }
        if self.has_xrceth() {
            self.srq = SrqNumber(input.u8_u24()?.1);
        }
        if self.has_reth() || self.has_atomiceth() {
            self.remote = RemoteAddress { address: input.u64()?, key: Key(input.u32()?) };
        }
        if self.has_reth() {
            self.length = input.u32()?;
        }
        if self.has_aeth() {
            let (syndrome, msn) = input.u8_u24()?;
            (self.syndrome, self.msn) = (Syndrome::decode(syndrome, self.service)?, msn);
        }
        if self.has_atomiceth() || self.op == Op::AtomicAcknowledge {
            self.value = input.u64()?;
        }
        if self.has_atomiceth() {
            self.compare = input.u64()?;
        }
        if self.op == Op::Congestion {
            input.array::<CNP_PADDING>()?;
        }
        match &mut self.rider {
            Rider::None => {}
            Rider::Immediate(immediate) => *immediate = Immediate(input.array()?),
            Rider::Invalidate(key) => *key = Key(input.u32()?),
        }
        Ok(())
    }

    #[inline]
    fn has_deth(&self) -> bool {
        matches!(self.service, Service::Ud | Service::Srd)
    }

    #[inline]
    fn has_xrceth(&self) -> bool {
        self.service == Service::Xrc && !self.op.is_response()
    }

    #[inline]
    fn has_reth(&self) -> bool {
        matches!(self.op, Op::Write | Op::Read | Op::AtomicWrite) && self.place.is_first()
    }

    #[inline]
    fn has_atomiceth(&self) -> bool {
        matches!(self.op, Op::CompareSwap | Op::FetchAdd)
    }

    #[inline]
    fn has_aeth(&self) -> bool {
        self.op.is_response() && self.place != Place::Middle
    }
}

impl Syndrome {
    #[inline]
    fn encode(self) -> u8 {
        match self {
            Self::Ack => 0x1f,
            Self::NotReady(timer) => 0x20 | timer & 0x1f,
            Self::Sequence => 0x60,
            Self::Failed(Status::RemoteInvalidRequest) => 0x61,
            Self::Failed(Status::RemoteAccess) => 0x62,
            Self::Failed(Status::RemoteInvalidRdRequest) => 0x64,
            Self::Failed(Status::RnrRetryExceeded) => 0x65,
            Self::Failed(_) => 0x63,
        }
    }

    #[inline]
    fn decode(byte: u8, service: Service) -> Result<Self, Malformed> {
        Ok(match byte & 0x7f {
            0x00..=0x1f => Self::Ack,
            0x20..=0x3f => Self::NotReady(byte & 0x1f),
            0x60 => Self::Sequence,
            0x61 => Self::Failed(Status::RemoteInvalidRequest),
            0x62 => Self::Failed(Status::RemoteAccess),
            0x63 => Self::Failed(Status::RemoteOperation),
            0x64 if service == Service::Srd => Self::Failed(Status::RemoteInvalidRdRequest),
            0x65 if service == Service::Srd => Self::Failed(Status::RnrRetryExceeded),
            _ => return Err(Malformed::Field("syndrome")),
        })
    }
}
