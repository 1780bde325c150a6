//! What one slot of a ring says.

use adverb_sys::room::{Room, Stores};
use adverb_sys::span::Span;
use adverb_sys::words;
use adverb_verbs::{Immediate, Key, Operation, Psn, QpNumber, RemoteAddress, RouteHeader};
use adverb_wire::roce::Rider;
use bitflags::bitflags;

use super::rendezvous::Announcement;
use crate::objects::responder::{Atomic, Opcode, Origin, Request};

/// The header of one piece of a message. Every piece repeats it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    pub op: Op,
    pub flags: Flags,
    /// The bytes of payload in this piece.
    pub len: u16,
    /// How often the requester has started over. Replies echo it, so that stale ones are known.
    pub epoch: u16,
    /// A queue pair, or for XRC a shared receive queue.
    pub destination: QpNumber,
    pub source: QpNumber,
    /// Each message takes one, whatever its length.
    pub psn: Psn,
    /// The `path_mtu` of a connected requester, as `enum ibv_mtu`.
    pub mtu: u8,
    /// The bytes in the whole message.
    pub total: u32,
    /// The immediate, or the key to invalidate.
    pub extra: u32,
    /// The remote key, or a datagram's Q_Key.
    pub key: u32,
    /// The XRC target that it goes through, a scalable datagram's Q_Key, a DCI's service level, or
    /// zero.
    pub target: QpNumber,
    /// The remote address, a datagram's service level, a DC key, or the context that sent an
    /// Ethernet frame.
    pub address: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Op {
    #[default]
    Send,
    Write,
    Read,
    CompareSwap,
    FetchAdd,
    AtomicWrite,
    Datagram,
    Ethernet,
    /// The data of a read, or the result of an atomic.
    Response,
    /// A request was rejected.
    Nak,
    /// Many unreliable messages from a QP wait for receives, so it should send no more for now.
    Pause,
    /// A DCI presents the key for the requests that follow.
    Connect,
    /// A queue pair that had no receive now has one.
    Resume,
}

bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u16 {
        const FIRST = 1 << 0;
        const LAST = 1 << 1;
        const IMMEDIATE = 1 << 2;
        const INVALIDATE = 1 << 3;
        const SOLICITED = 1 << 4;
        /// The payload starts with a route header.
        const ROUTED = 1 << 5;
        const RELIABLE = 1 << 6;
        /// It is a scalable reliable datagram.
        const SCALABLE = 1 << 7;
        /// The payload says where the bytes are.
        const RENDEZVOUS = 1 << 8;
        /// Its payload, or that of its response, is stored past the caches.
        const STREAMED = 1 << 9;
        /// It comes from a DCI.
        const DYNAMIC = 1 << 10;
    }
}

impl Flags {
    /// Those of a plain reliable message in one piece.
    pub const WHOLE_RELIABLE: Self = Self::FIRST.union(Self::LAST).union(Self::RELIABLE);
}

/// A message of up to this many bytes is never cut.
pub const ONE_PIECE: u32 = 9 << 10;

/// The payload of an atomic request.
pub type Operands = [u64; 2];

impl Frame {
    /// The parts of a frame that `operation` decides, and its operands if it is an atomic.
    #[inline(always)]
    pub fn describe(operation: &Operation) -> (Self, Operands) {
        let remote = |op, at: RemoteAddress| Self {
            op,
            address: at.address,
            key: at.key.0,
            ..Self::default()
        };
        let with = |frame, flags, extra| Self { flags, extra, ..frame };
        let immediate = |frame, bytes| with(frame, Flags::IMMEDIATE, u32::from_ne_bytes(bytes));
        let atomic = |op, target, operands| (Self { total: 8, ..remote(op, target) }, operands);
        let frame = match *operation {
            Operation::Send
            | Operation::Tso(_)
            | Operation::Descriptor
            | Operation::Internal(_)
            | Operation::LocalInvalidate(_)
            | Operation::Bind(_) => Self::default(),
            Operation::SendWithImmediate(data) => immediate(Self::default(), data.0),
            Operation::SendWithInvalidate(key) => with(Self::default(), Flags::INVALIDATE, key.0),
            Operation::Write(at) => remote(Op::Write, at),
            Operation::WriteWithImmediate(at, data) => immediate(remote(Op::Write, at), data.0),
            Operation::Read(at) | Operation::ReadWithInvalidate(at) => remote(Op::Read, at),
            Operation::CompareSwap { target, compare, swap } => {
                return atomic(Op::CompareSwap, target, [swap, compare]);
            }
            Operation::FetchAdd { target, add } => return atomic(Op::FetchAdd, target, [add, 0]),
            Operation::AtomicWrite { target, value } => {
                return atomic(Op::AtomicWrite, target, [value, 0]);
            }
        };
        (frame, [0; 2])
    }

    /// What it asks of a responder. `operands` are those of an atomic.
    #[inline(always)]
    pub fn request(&self, operands: impl FnOnce() -> Operands) -> Request {
        let opcode = match self.op {
            Op::Write => Opcode::Write,
            Op::Read => Opcode::Read,
            Op::CompareSwap => {
                let [swap, compare] = operands();
                Opcode::Atomic(Atomic::CompareSwap { compare, swap })
            }
            Op::FetchAdd => Opcode::Atomic(Atomic::FetchAdd(operands()[0])),
            Op::AtomicWrite => Opcode::Atomic(Atomic::Write(operands()[0])),
            _ => Opcode::Send,
        };
        let rider = match (self.has(Flags::IMMEDIATE), self.has(Flags::INVALIDATE)) {
            (true, _) => Rider::Immediate(Immediate(self.extra.to_ne_bytes())),
            (_, true) => Rider::Invalidate(Key(self.extra)),
            _ => Rider::None,
        };
        Request {
            opcode,
            remote: RemoteAddress { address: self.address, key: self.rkey() },
            length: self.total,
            rider,
            solicited: self.has(Flags::SOLICITED),
            origin: Origin { qp: self.source, ..Origin::default() },
        }
    }

    /// The start of a reply to it.
    #[inline]
    pub fn reply(&self, op: Op) -> Self {
        let Self { epoch, psn, total, address, .. } = *self;
        Self {
            op,
            epoch,
            psn,
            total,
            address,
            destination: self.source,
            source: self.destination,
            flags: self.flags & Flags::STREAMED,
            ..Self::default()
        }
    }

    #[inline]
    pub fn has(&self, flags: Flags) -> bool {
        self.flags.contains(flags)
    }

    #[inline]
    pub fn rkey(&self) -> Key {
        Key(self.key)
    }

    /// `span`, as the room for its payload.
    #[inline(always)]
    pub fn room<'a>(&self, span: Span<'a>) -> Room<'a> {
        Room {
            span,
            stores: if self.has(Flags::STREAMED) { Stores::Streamed } else { Stores::Cached },
        }
    }

    /// Makes it the piece of its message that starts at `offset`. Smaller pieces let the two copies
    /// overlap sooner, but each that is streamed costs a fence.
    #[inline(always)]
    pub fn cut(&mut self, offset: u32) {
        let small = (ONE_PIECE + 1..=128 << 10).contains(&self.total) && !self.has(Flags::STREAMED);
        let (address, left) = (self.address.wrapping_add(offset.into()), self.total - offset);
        let len =
            words::piece(address, left as usize, if small { 12 << 10 } else { 32 << 10 }) as u32;
        self.len = len as u16;
        self.flags.set(Flags::FIRST, offset == 0);
        self.flags.set(Flags::LAST, offset + len == self.total);
    }

    /// Whether its payload has the length that its kind requires. Any peer can write anything here.
    pub fn is_well_formed(&self) -> bool {
        let len = usize::from(self.len);
        match self.op {
            op if self.has(Flags::RENDEZVOUS) => {
                let may_end = op == Op::Send || !self.has(Flags::LAST);
                matches!(op, Op::Send | Op::Write | Op::Read)
                    && may_end
                    && len == size_of::<Announcement>()
            }
            Op::Datagram => {
                len == self.total as usize
                    + if self.has(Flags::ROUTED) { RouteHeader::LEN } else { 0 }
            }
            op if op.is_atomic() => len == size_of::<Operands>(),
            _ => true,
        }
    }

    /// Its first 16 bits, and the rest.
    #[inline(always)]
    pub(super) fn encode(&self) -> (u16, [u64; 5]) {
        let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        let words = [
            pair(u32::from(self.epoch) << 16 | u32::from(self.len), self.destination.0),
            pair(self.source.0, u32::from(self.mtu) << 24 | self.psn.0),
            pair(self.total, self.extra),
            pair(self.key, self.target.0),
            self.address,
        ];
        (self.flags.bits() << 4 | self.op as u16, words)
    }

    #[inline(always)]
    pub(super) fn decode(head: u16, words: [u64; 5]) -> Self {
        let (low, high) =
            (|word: usize| words[word] as u32, |word: usize| (words[word] >> 32) as u32);
        Self {
            op: Op::decode(head as u8 & 0xf),
            flags: Flags::from_bits_retain(head >> 4),
            len: low(0) as u16,
            epoch: (low(0) >> 16) as u16,
            destination: QpNumber(high(0)),
            source: QpNumber(low(1)),
            psn: Psn::new(high(1)),
            mtu: (high(1) >> 24) as u8,
            total: low(2),
            extra: high(2),
            key: low(3),
            target: QpNumber(high(3)),
            address: words[4],
        }
    }
}

impl Op {
    #[inline]
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd | Self::AtomicWrite)
    }

    /// Whether the request is finished by a response, not by an acknowledgement.
    #[inline]
    pub fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::CompareSwap | Self::FetchAdd)
    }

    /// Anything unknown reads as the one frame that is always harmless.
    #[inline(always)]
    fn decode(code: u8) -> Self {
        match code {
            0 => Self::Send,
            1 => Self::Write,
            2 => Self::Read,
            3 => Self::CompareSwap,
            4 => Self::FetchAdd,
            5 => Self::AtomicWrite,
            6 => Self::Datagram,
            7 => Self::Ethernet,
            8 => Self::Response,
            9 => Self::Nak,
            10 => Self::Pause,
            11 => Self::Connect,
            _ => Self::Resume,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_survives_the_ring() {
        for op in 0..=Op::Resume as u16 {
            let encoded =
                (0xa5a0 | op, [1, 2, 3, 4, 5].map(|n: u64| n.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
            assert_eq!(Frame::decode(encoded.0, encoded.1).encode(), encoded);
        }
    }
}
