//! WQEs, CQEs and the doorbell. All are little-endian.

use adverb_uverbs::layouts;
use adverb_verbs::{
    AhId, Destination, Immediate, Key, Operation, QKey, QpNumber, RemoteAddress, SendFlags, Sge,
    Status,
};

use crate::codes::{Bits, Codes, Receipts};

/// The bytes in the unit that WQEs are made of.
pub const SLOT: usize = 16;
/// The slots before a WQE's buffers or inline bytes.
pub const HEAD_SLOTS: u32 = 2;
/// The most slots after them.
pub const MAX_PAYLOAD_SLOTS: usize = 13;
/// The slots of a WQE of static size, as each of an SRQ is.
pub const STATIC_SLOTS: u32 = 8;

/// The table behind an RC send ring, in which the device finds a request to send again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// PSNs, at each request's index.
    Psn,
    /// The same, followed by that index.
    WidePsn,
    /// PSNs and the index, at each message's sequence number (MSN).
    Msn,
}

impl Table {
    #[inline]
    pub fn entry_size(self) -> usize {
        if self == Self::WidePsn { 16 } else { 8 }
    }
}

layouts! {
    /// The first slot of a WQE. `slots` counts it too.
    Header[16] { kind: u8, flags: u8, slots: u8, reserved: u8, word: u32, operand: u64 }
    Buffer[16] { address: u64, key: u32, length: u32 }
    /// The last word of a CQE, which the device writes last.
    Trailer[8] { control: u8, status: u8, flags: u8, reserved: u8, tag: u32 }
    Cqe[32] { body: [u64; 3], trailer: Trailer }
}

impl From<&Sge> for Buffer {
    #[inline]
    fn from(sge: &Sge) -> Self {
        Self { address: sge.address, key: sge.key.0, length: sge.length }
    }
}

impl From<Buffer> for Sge {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self { address: buffer.address, length: buffer.length, key: Key(buffer.key) }
    }
}

/// The values of [`Header::kind`].
pub mod kind {
    pub const SEND: u8 = 0x00;
    pub const SEND_IMMEDIATE: u8 = 0x01;
    pub const SEND_INVALIDATE: u8 = 0x02;
    pub const WRITE: u8 = 0x04;
    pub const WRITE_IMMEDIATE: u8 = 0x05;
    pub const READ: u8 = 0x06;
    pub const COMPARE_SWAP: u8 = 0x08;
    pub const FETCH_ADD: u8 = 0x0b;
    pub const RECEIVE: u8 = 0x80;
}

const READ_FENCE: u8 = 1 << 1;
const FLAGS: Bits<SendFlags, 4> = Bits([
    (SendFlags::SIGNALED, 1 << 0),
    (SendFlags::FENCE, 1 << 2),
    (SendFlags::SOLICITED, 1 << 3),
    (SendFlags::INLINE, 1 << 4),
]);

/// The first two slots of a send.
#[derive(Clone, Copy)]
pub struct SendHead {
    pub header: Header,
    pub operands: [u64; 2],
}

impl SendHead {
    /// A datagram's address handle must hold the device's number in its low half.
    #[inline(always)]
    pub fn encode(
        operation: &Operation,
        destination: Destination,
        flags: SendFlags,
        length: u32,
        slots: u32,
    ) -> Self {
        let (length, address) = match destination {
            Destination::Datagram { ah, qp, qkey } => {
                (join(length, qkey.0), [join(qp.0, (ah.0 as u16).into()), 0])
            }
            _ => (length.into(), [0; 2]),
        };
        let place = |remote: RemoteAddress| [remote.address, remote.key.0.into()];
        let (kind, word, operand, operands) = match *operation {
            Operation::SendWithImmediate(immediate) => {
                (kind::SEND_IMMEDIATE, immediate.value(), length, address)
            }
            Operation::SendWithInvalidate(key) => (kind::SEND_INVALIDATE, key.0, length, address),
            Operation::Write(remote) => (kind::WRITE, 0, length, place(remote)),
            Operation::WriteWithImmediate(remote, immediate) => {
                (kind::WRITE_IMMEDIATE, immediate.value(), length, place(remote))
            }
            Operation::Read(remote) => (kind::READ, 0, length, place(remote)),
            Operation::CompareSwap { target, compare, swap } => {
                (kind::COMPARE_SWAP, target.key.0, target.address, [swap, compare])
            }
            Operation::FetchAdd { target, add } => {
                (kind::FETCH_ADD, target.key.0, target.address, [add, 0])
            }
            _ => (kind::SEND, 0, length, address),
        };
        let flags = FLAGS.encode(flags);
        Self {
            header: Header { kind, flags, slots: slots as u8, reserved: 0, word, operand },
            operands,
        }
    }

    #[inline]
    pub fn operation(&self) -> Option<Operation> {
        let (Header { kind, word, operand, .. }, [first, second]) = (self.header, self.operands);
        let remote = RemoteAddress { address: first, key: Key(second as u32) };
        let target = RemoteAddress { address: operand, key: Key(word) };
        Some(match kind {
            kind::SEND => Operation::Send,
            kind::SEND_IMMEDIATE => Operation::SendWithImmediate(Immediate::from_value(word)),
            kind::SEND_INVALIDATE => Operation::SendWithInvalidate(Key(word)),
            kind::WRITE => Operation::Write(remote),
            kind::WRITE_IMMEDIATE => {
                Operation::WriteWithImmediate(remote, Immediate::from_value(word))
            }
            kind::READ => Operation::Read(remote),
            kind::COMPARE_SWAP => Operation::CompareSwap { target, compare: second, swap: first },
            kind::FETCH_ADD => Operation::FetchAdd { target, add: first },
            _ => return None,
        })
    }

    #[inline]
    pub fn flags(&self) -> SendFlags {
        FLAGS.decode(self.header.flags | (self.header.flags & READ_FENCE) << 1)
    }

    /// The bytes that it moves, unless it is an atomic.
    #[inline]
    pub fn length(&self) -> u32 {
        self.header.operand as u32
    }

    /// The number of a datagram's address handle.
    #[inline]
    pub fn ah_number(&self) -> u32 {
        (self.operands[0] >> 32) as u32 & 0xf_ffff
    }

    /// Where a datagram goes, by way of `ah`.
    #[inline]
    pub fn destination(&self, ah: AhId) -> Destination {
        let qkey = QKey((self.header.operand >> 32) as u32);
        Destination::Datagram { ah, qp: QpNumber(self.operands[0] as u32 & 0xff_ffff), qkey }
    }
}

/// The values of [`Trailer::kind`], with what the body then holds.
pub mod cqe {
    /// The handle, then the count of requests that have ended.
    pub const SEND: u8 = 0x0;
    /// The length and the immediate or key, then the handle.
    pub const RECV_RC: u8 = 0x1;
    /// The same, then the low bits of the sender's number.
    pub const RECV_UD: u8 = 0x2;
    /// The handle of a queue pair whose remaining requests the driver is to flush.
    pub const TERMINAL: u8 = 0xe;
    /// Nothing. It ends a ring that has been replaced.
    pub const CUT_OFF: u8 = 0xf;
}

impl Trailer {
    /// Where it lies in a CQE.
    pub const AT: usize = 24;
    /// In `control`. It is set on a ring's even laps.
    pub const PHASE: u8 = 1 << 0;
    /// In `flags`, beside those of [`RECEIPTS`].
    pub const FROM_SRQ: u8 = 1 << 0;
    /// Where two bits of a datagram's `flags` say RoCE v1 (0), or v2 on IPv4 (2) or IPv6 (3).
    pub const IP_VERSION_SHIFT: u32 = 4;
    /// The bits of `tag` that a receive's WQE gave it.
    pub const TAG: u32 = 0xf_ffff;

    #[inline]
    pub fn kind(&self) -> u8 {
        self.control >> 1 & 0xf
    }

    /// What the acknowledgement of a cut-off must echo.
    pub fn toggle(&self) -> u32 {
        (self.control >> 5 & 3).into()
    }
}

impl Cqe {
    /// The bits of a datagram's length.
    pub const UD_LENGTH: u32 = 0x3fff;

    #[inline]
    pub fn new(kind: u8, status: u8, body: [u64; 3]) -> Self {
        Self { body, trailer: Trailer { control: kind << 1, status, ..Trailer::default() } }
    }

    #[inline]
    pub fn source_qp(&self) -> QpNumber {
        QpNumber((self.trailer.tag >> 24) << 16 | (self.body[2] >> 48) as u32)
    }

    #[inline]
    pub fn set_source_qp(&mut self, qp: QpNumber) {
        self.body[2] = u64::from(qp.0) << 48;
        self.trailer.tag |= (qp.0 >> 16) << 24;
    }
}

pub const RECEIPTS: Receipts = Receipts { immediate: 1 << 1, invalidated: 1 << 2, write: 1 << 3 };

pub const SEND_CODES: Codes = Codes(&[
    Status::Success,
    Status::BadResponse,
    Status::LocalLength,
    Status::LocalQpOperation,
    Status::LocalProtection,
    Status::WindowBind,
    Status::RemoteInvalidRequest,
    Status::RemoteAccess,
    Status::RemoteOperation,
    Status::RnrRetryExceeded,
    Status::RetryExceeded,
    Status::Flushed,
]);

pub const RECV_CODES: Codes = Codes(&[
    Status::Success,
    Status::LocalAccess,
    Status::LocalLength,
    Status::LocalProtection,
    Status::LocalQpOperation,
    Status::WindowBind,
    Status::RemoteInvalidRequest,
    Status::Flushed,
    Status::Flushed,
]);

/// A store to the doorbell.
#[derive(Clone, Copy)]
pub struct DbValue(pub u64);

impl DbValue {
    pub const SEND: u32 = 0;
    pub const RECV: u32 = 1;
    pub const SRQ: u32 = 2;
    /// Its index is the limit.
    pub const ARM_SRQ: u32 = 3;
    pub const CQ: u32 = 4;
    pub const ARM_SOLICITED: u32 = 5;
    pub const ARM_NEXT: u32 = 6;
    pub const CUT_OFF_SEEN: u32 = 9;
    /// Its index is that of the WQE which is about to be pushed.
    pub const PUSH_START: u32 = 12;
    pub const PUSH_END: u32 = 13;

    /// The bit that changes each time the index wraps.
    pub const EPOCH: u64 = 1 << 24;
    const TOGGLE_SHIFT: u32 = 25;
    const VALID: u32 = 1 << 26;
    const QUEUE: u32 = 0xf_ffff;

    /// With index zero, in the first epoch.
    #[inline]
    pub fn new(kind: u32, queue: u32) -> Self {
        Self(join(0, kind << 28 | Self::VALID | queue & Self::QUEUE))
    }

    #[inline]
    pub fn at(self, index: u32) -> Self {
        Self(self.0 | u64::from(index))
    }

    #[inline]
    pub fn with_toggle(self, toggle: u32) -> Self {
        self.at((toggle & 3) << Self::TOGGLE_SHIFT)
    }

    pub fn toggle(self) -> u32 {
        self.0 as u32 >> Self::TOGGLE_SHIFT & 3
    }

    /// A push doorbell has the index of its page in place of an epoch.
    pub fn through(self, page: u32) -> Self {
        Self(self.0 | join(page << 24, (page & 0xf00) << 12))
    }

    #[inline]
    pub fn flip(&mut self) {
        self.0 ^= Self::EPOCH;
    }

    /// The same queue, index and epoch for another purpose.
    #[inline]
    pub fn with_kind(self, kind: u32) -> Self {
        Self(self.0 & u64::MAX >> 4 | u64::from(kind) << 60)
    }

    #[inline]
    pub fn kind(self) -> u32 {
        (self.0 >> 60) as u32
    }

    #[inline]
    pub fn queue(self) -> u32 {
        (self.0 >> 32) as u32 & Self::QUEUE
    }

    #[inline]
    pub fn index(self) -> u32 {
        self.0 as u32 & 0xff_ffff
    }
}

/// A push page is cut into buffers of this many bytes. The doorbells of each are the word of the
/// doorbell page that follows its own number.
pub const PUSH_BUFFER: usize = 256;
pub const PUSH_BUFFERS: usize = 16;
/// The most inline bytes that are pushed.
pub const MAX_PUSHED: u32 = 96;

/// The word whose halves these are.
#[inline]
pub fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}
