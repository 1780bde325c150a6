//! WQEs, CQEs and doorbells. All are little-endian.

use adverb_uverbs::dma::Cursor;
use adverb_uverbs::layouts;
use adverb_verbs::{
    Access, Immediate, Key, Notify, Operation, RemoteAddress, SendFlags, Sge, Status,
};

use crate::codes::{Bits, Codes, Receipts};

/// The bytes in the unit that WQEs are made of.
pub const ELEMENT: usize = 16;
/// The bytes in a CQE.
pub const CQE_SIZE: usize = 32;
/// The bits that a queue pair's own receive has for a key.
pub const KEY_BITS: u32 = 26;

/// One side's place in a ring of any number of pages, whose elements have `SIZE` bytes.
pub type Chain<const SIZE: usize> = Cursor<[u8; SIZE]>;

/// Room for any send's inline bytes. In the ring, those of each word are reversed.
pub type InlineBytes = [[u64; 2]; 16];

layouts! {
    /// The first element of a send. `word` is an immediate or a key to invalidate, and `elements`
    /// counts this one too.
    Header[16] {
        word: u32, length: u32, xrc_srq: u32, kind: u8, flags: u8, elements: u8, previous: u8,
    }
    /// The same for a request that concerns no peer. It is all of a local invalidation.
    LocalHeader[16] { address: u64, key: u32, kind: u8, flags: u8, elements: u8, previous: u8 }
    /// The second element of a fast registration. `pages` is where the kernel keeps its list of
    /// them, which a model finds by the key instead.
    Registration[16] {
        control: u8, access: u8, reserved: u8, length_high: u8, length_low: u32, pages: u64,
    }
    /// The second of any other, which a plain send leaves empty.
    Target[16] { address: u64, key: u32, reserved: u32 }
    /// The third, which only an atomic has.
    Operands[16] { compare: u64, swap_or_add: u64 }
    SendBuffer[16] { length: u32, address_low: u32, address_high: u32, key: u32 }

    /// The first of a queue pair's own receive has their count above its key.
    RecvBuffer[16] { address: u64, length: u32, key: u32 }
    /// The first element of a shared receive. Only the low byte of `buffers` counts.
    SharedHeader[16] { id: u64, buffers: u64 }
    /// What a shared receive queue has in place of a doorbell.
    Producers[8] { elements: u32, requests: u32 }

    /// `subject` is a shared receive's id, or in its low 16 bits the count of sends that have ended.
    Body[24] { subject: u64, handle: u64, word: u32, length: u32 }
    /// The last word of a CQE, which the device writes last. `receives` counts those ended.
    Trailer[8] { reserved: u32, receives: u16, flags: u8, status: u8 }

    /// A completion queue's doorbell.
    CqDoorbell[8] { id: u16, arming: u8, command: u8, consumed: u32 }
}

/// A work queue's doorbell, which counts requests and not elements.
#[inline]
pub fn work_doorbell(id: u16, count: u16) -> u32 {
    u32::from(count) << 16 | u32::from(id)
}

/// As the count in iWARP's second receive doorbell: look at the first.
pub const RECEIVES_POSTED: u16 = 1 << 1;

impl CqDoorbell {
    /// The `command` that every one has.
    pub const SET: u8 = 1;
    const SOLICITED: u8 = 1 << 3;
    const NEXT: u8 = 1 << 4;

    pub fn arm(&mut self, notify: Notify) {
        self.arming = if notify == Notify::Next { Self::NEXT } else { Self::SOLICITED };
    }

    #[inline]
    pub fn notify(&self) -> Option<Notify> {
        if self.arming & Self::NEXT != 0 {
            return Some(Notify::Next);
        }
        (self.arming & Self::SOLICITED != 0).then_some(Notify::Solicited)
    }
}

impl From<&Sge> for SendBuffer {
    #[inline]
    fn from(&Sge { address, length, key }: &Sge) -> Self {
        Self {
            length,
            address_low: address as u32,
            address_high: (address >> 32) as u32,
            key: key.0,
        }
    }
}

impl From<SendBuffer> for Sge {
    #[inline]
    fn from(buffer: SendBuffer) -> Self {
        let address = u64::from(buffer.address_high) << 32 | u64::from(buffer.address_low);
        Self { address, length: buffer.length, key: Key(buffer.key) }
    }
}

impl From<&Sge> for RecvBuffer {
    #[inline]
    fn from(sge: &Sge) -> Self {
        Self { address: sge.address, length: sge.length, key: sge.key.0 }
    }
}

impl From<RecvBuffer> for Sge {
    #[inline]
    fn from(buffer: RecvBuffer) -> Self {
        Self { address: buffer.address, length: buffer.length, key: Key(buffer.key) }
    }
}

/// The values of [`Header::kind`].
pub mod kind {
    pub const SEND: u8 = 0;
    pub const SEND_IMMEDIATE: u8 = 1;
    pub const SEND_INVALIDATE: u8 = 2;
    pub const WRITE: u8 = 3;
    pub const WRITE_IMMEDIATE: u8 = 4;
    pub const READ: u8 = 5;
    pub const COMPARE_SWAP: u8 = 6;
    pub const FETCH_ADD: u8 = 7;
    pub const INVALIDATE: u8 = 8;
    pub const REGISTER: u8 = 9;
}

/// Among the flags of a read: it invalidates the key of its first buffer.
const READ_INVALIDATES: u8 = 1 << 6;

impl Registration {
    /// In `control`, whose low five bits are the logarithm of the size of a page, less 12.
    pub const ZERO_BASED: u8 = 1 << 5;
    /// In `access`, beside [`RIGHTS`](Self::RIGHTS).
    pub const LOCAL_READ: u8 = 1 << 3;
    pub const RIGHTS: Bits<Access, 4> = Bits([
        (Access::REMOTE_READ, 1 << 0),
        (Access::REMOTE_WRITE, 1 << 1),
        (Access::REMOTE_ATOMIC, 1 << 2),
        (Access::LOCAL_WRITE, 1 << 4),
    ]);
}

pub const FLAGS: Bits<SendFlags, 4> = Bits([
    (SendFlags::SIGNALED, 1 << 0),
    (SendFlags::FENCE, 1 << 1),
    (SendFlags::SOLICITED, 1 << 3),
    (SendFlags::INLINE, 1 << 4),
]);

impl Header {
    /// Whether [`Operands`] follow the target.
    #[inline]
    pub fn is_atomic(&self) -> bool {
        matches!(self.kind, kind::COMPARE_SWAP | kind::FETCH_ADD)
    }

    #[inline]
    pub fn has_immediate(&self) -> bool {
        matches!(self.kind, kind::SEND_IMMEDIATE | kind::WRITE_IMMEDIATE)
    }

    #[inline]
    pub fn send_flags(&self) -> SendFlags {
        FLAGS.decode(self.flags)
    }
}

/// The elements of a send that come before its buffers or inline bytes.
#[derive(Clone, Copy)]
pub struct SendHead {
    pub header: Header,
    pub target: Target,
    pub operands: Operands,
}

impl SendHead {
    /// The head of a send that has `payload` more elements, and follows one of `previous` in all.
    #[inline(always)]
    pub fn encode(
        operation: &Operation,
        flags: SendFlags,
        length: u32,
        payload: u8,
        previous: u8,
    ) -> Self {
        let (nowhere, mut operands) = (RemoteAddress { address: 0, key: Key(0) }, [0; 2]);
        let (kind, word, remote) = match *operation {
            Operation::SendWithImmediate(data) => (kind::SEND_IMMEDIATE, data.value(), nowhere),
            Operation::SendWithInvalidate(key) => (kind::SEND_INVALIDATE, key.0, nowhere),
            Operation::Write(remote) => (kind::WRITE, 0, remote),
            Operation::WriteWithImmediate(remote, data) => {
                (kind::WRITE_IMMEDIATE, data.value(), remote)
            }
            Operation::Read(remote) | Operation::ReadWithInvalidate(remote) => {
                (kind::READ, 0, remote)
            }
            Operation::CompareSwap { target, compare, swap } => {
                operands = [compare, swap];
                (kind::COMPARE_SWAP, 0, target)
            }
            Operation::FetchAdd { target, add } => {
                operands = [0, add];
                (kind::FETCH_ADD, 0, target)
            }
            _ => (kind::SEND, 0, nowhere),
        };
        let invalidates = matches!(operation, Operation::ReadWithInvalidate(_));
        let flags = FLAGS.encode(flags) | if invalidates { READ_INVALIDATES } else { 0 };
        let mut header = Header { word, length, xrc_srq: 0, kind, flags, elements: 0, previous };
        header.elements = 2 + u8::from(header.is_atomic()) + payload;
        Self {
            header,
            target: Target { address: remote.address, key: remote.key.0, reserved: 0 },
            operands: Operands { compare: operands[0], swap_or_add: operands[1] },
        }
    }

    #[inline]
    pub fn operation(&self) -> Option<Operation> {
        let (word, Operands { compare, swap_or_add }) = (self.header.word, self.operands);
        let target = RemoteAddress { address: self.target.address, key: Key(self.target.key) };
        Some(match self.header.kind {
            kind::SEND => Operation::Send,
            kind::SEND_IMMEDIATE => Operation::SendWithImmediate(Immediate::from_value(word)),
            kind::SEND_INVALIDATE => Operation::SendWithInvalidate(Key(word)),
            kind::WRITE => Operation::Write(target),
            kind::WRITE_IMMEDIATE => {
                Operation::WriteWithImmediate(target, Immediate::from_value(word))
            }
            kind::READ if self.header.flags & READ_INVALIDATES != 0 => {
                Operation::ReadWithInvalidate(target)
            }
            kind::READ => Operation::Read(target),
            kind::COMPARE_SWAP => Operation::CompareSwap { target, compare, swap: swap_or_add },
            kind::FETCH_ADD => Operation::FetchAdd { target, add: swap_or_add },
            _ => return None,
        })
    }
}

impl Trailer {
    /// Where it lies in a CQE.
    pub const AT: usize = size_of::<Body>();

    /// Set on even laps.
    pub const TOGGLE: u8 = 1 << 0;
    /// The same, within its word.
    pub const TOGGLE_BIT: u64 = (Self::TOGGLE as u64) << (8 * std::mem::offset_of!(Self, flags));
    /// The bits that hold one of the next three.
    pub const KIND: u8 = 3 << 1;
    pub const SEND: u8 = 0 << 1;
    pub const RECV: u8 = 1 << 1;
    pub const SHARED_RECV: u8 = 2 << 1;
}

/// The rest of a trailer's `flags`.
pub const RECEIPTS: Receipts = Receipts { invalidated: 1 << 3, immediate: 1 << 4, write: 1 << 5 };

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
    Status::LocalQpOperation,
    Status::LocalProtection,
    Status::WindowBind,
    Status::RemoteInvalidRequest,
    Status::Flushed,
]);
