//! WQEs, CQEs and the shadow area. All are little-endian 64-bit words.
//!
//! A WQE is one to eight quanta. Its fourth word is the header, which is written last.

use adverb_verbs::{Key, Sge, Status};

use super::abi::ContextOpened;

const _: () = assert!(cfg!(target_endian = "little"));

/// The device's page, whatever the processor's is.
pub const PAGE: usize = 4096;
/// The bytes in a quantum.
pub const QUANTUM: usize = 32;
/// Where a WQE holds its remote address, or a datagram's destination.
pub const TARGET: usize = 16;
/// Where the header of a WQE, or of a CQE, lies.
pub const HEADER: usize = 24;
/// In a header, it is set on the first lap of the ring and on every second one after.
pub const VALID: u64 = 1 << 63;
/// Where the register that takes a completion queue's number lies. That for a queue pair's is first.
pub const CQ_DOORBELL: usize = 64;
/// Where a push doorbell holds the number of the WQE's chunk.
pub const PUSH_CHUNK_SHIFT: u32 = 20;

/// The fields of a WQE's header. Its low half is a key or an address handle.
pub mod header {
    pub const OPCODE_SHIFT: u32 = 32;
    /// Four bits: the fragments after the first.
    pub const FRAGMENTS_SHIFT: u32 = 38;
    pub const IMMEDIATE: u64 = 1 << 47;
    /// Eight bits.
    pub const INLINE_LENGTH_SHIFT: u32 = 48;
    pub const PUSHED: u64 = 1 << 56;
    pub const INLINE: u64 = 1 << 57;
    pub const FENCE: u64 = 1 << 60;
    pub const SIGNALED: u64 = 1 << 62;
    pub const AH: u64 = (1 << 17) - 1;

    pub const BIND_READ: u64 = 1 << 50;
    pub const BIND_WRITE: u64 = 1 << 51;
    /// The window is not zero-based.
    pub const BIND_ADDRESSED: u64 = 1 << 53;
    pub const BIND_TYPE_1: u64 = 1 << 54;
}

/// The six-bit opcodes of WQEs and CQEs.
pub mod opcode {
    pub const MASK: u8 = 0x3f;
    pub const WRITE: u8 = 0x00;
    pub const READ: u8 = 0x01;
    pub const SEND: u8 = 0x03;
    pub const SEND_INVALIDATE: u8 = 0x04;
    pub const SEND_SOLICITED: u8 = 0x05;
    pub const SEND_SOLICITED_INVALIDATE: u8 = 0x06;
    pub const BIND: u8 = 0x08;
    pub const INVALIDATE: u8 = 0x0a;
    pub const NOP: u8 = 0x0c;
    pub const WRITE_SOLICITED: u8 = 0x0d;
    pub const RECEIVED: u8 = 0x3e;
    pub const RECEIVED_IMMEDIATE: u8 = 0x3f;
    /// On RoCE, a receive that took a write's immediate has the opcode of the last packet.
    pub const ROCE_WRITE_LAST: u8 = 0x09;
    pub const ROCE_WRITE_ONLY: u8 = 0x0b;
}

/// A CQE is a length, the queue pair's cookie, its number above a key or the sender's number, and a
/// header with these fields. The header's low half is the error's code.
pub mod cqe {
    /// Fifteen bits: the WQE's first quantum.
    pub const INDEX_SHIFT: u32 = 32;
    pub const INDEX: u32 = (1 << 15) - 1;
    /// A second CQE follows, whose first word is the immediate.
    pub const EXTENDED: u64 = 1 << 50;
    pub const PUSH_DROPPED: u64 = 1 << 51;
    pub const INVALIDATED: u64 = 1 << 53;
    pub const FAILED: u64 = 1 << 55;
    pub const OPCODE_SHIFT: u32 = 56;
    pub const FROM_SEND_QUEUE: u64 = 1 << 62;
    /// In the header of the second CQE.
    pub const HAS_IMMEDIATE: u64 = 1 << 62;
}

/// A completion queue's shadow area: the driver's index, and a word that arms.
pub mod shadow {
    pub const SIZE: usize = 64;
    pub const INDEX: usize = 0;
    pub const CONTROL: usize = 32;
    /// How many rings the driver has left behind.
    pub const RESIZES: u64 = (1 << 14) - 1;
    pub const ARM_NEXT: u64 = 1 << 14;
    pub const ARM_SOLICITED: u64 = 1 << 15;
    /// Each arming adds one to these two bits.
    pub const SEQUENCE: u64 = 3 << 16;
    pub const SEQUENCE_STEP: u64 = 1 << 16;
}

/// The code of a plain flush. Its upper half marks every error that flushes a queue.
pub const FLUSHED: u32 = 0x1_0001;

/// The lower half of a flush's code is a place here, plus one.
const CAUSES: [Status; 11] = [
    Status::Flushed,
    Status::LocalProtection,
    Status::RemoteAccess,
    Status::LocalQpOperation,
    Status::RemoteOperation,
    Status::LocalLength,
    Status::Fatal,
    Status::RetryExceeded,
    Status::WindowBind,
    Status::RemoteInvalidRequest,
    Status::RnrRetryExceeded,
];

pub fn is_flush(code: u32) -> bool {
    code >> 16 == FLUSHED >> 16
}

/// Whether the code of a datagram's send only remarks on it. The queue pair goes on.
pub fn is_remark(code: u32) -> bool {
    code >> 28 == 0xe
}

pub fn to_status(code: u32) -> Status {
    let otherwise = if is_flush(code) { Status::Fatal } else { Status::General };
    CAUSES.get(code.wrapping_sub(FLUSHED) as usize).copied().unwrap_or(otherwise)
}

pub fn from_status(status: Status) -> u32 {
    match CAUSES.iter().position(|&cause| cause == status) {
        Some(at) => FLUSHED + at as u32,
        None if status == Status::LocalAccess => from_status(Status::LocalProtection),
        None => from_status(Status::Fatal),
    }
}

/// The valid bit for a position, in a ring whose `size` is a power of two.
#[inline]
pub fn validity(position: u32, size: u32) -> u64 {
    if position & size == 0 { VALID } else { 0 }
}

/// Where a WQE's fragment lies. The remote address and the header follow the first.
#[inline]
pub fn fragment_offset(index: usize) -> usize {
    if index == 0 { 0 } else { 16 + 16 * index }
}

#[inline]
pub fn fragment_quanta(fragments: usize) -> u32 {
    fragments as u32 / 2 + 1
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    First = 1,
    /// Each quantum of its WQEs ends in a valid bit.
    Second = 2,
}

impl Generation {
    pub fn of(device: &ContextOpened) -> Self {
        if device.generation == Self::First as u8 { Self::First } else { Self::Second }
    }

    #[inline]
    pub fn fragment(self, sge: &Sge, valid: u64) -> [u64; 2] {
        let (length, key) = (u64::from(sge.length), u64::from(sge.key.0));
        match self {
            Self::First => [sge.address, key << 32 | length],
            Self::Second => [sge.address, valid | length << 32 & !VALID | key],
        }
    }

    #[inline]
    pub fn sge(self, [address, word]: [u64; 2]) -> Sge {
        match self {
            Self::First => Sge { address, length: word as u32, key: Key((word >> 32) as u32) },
            Self::Second => {
                Sge { address, length: ((word & !VALID) >> 32) as u32, key: Key(word as u32) }
            }
        }
    }

    /// The second word of a bind.
    pub fn bind_keys(self, window: Key, region: Key) -> u64 {
        let [low, high] = self.order([window, region]);
        u64::from(high.0) << 32 | u64::from(low.0)
    }

    /// The keys of the window and of the region in that word.
    pub fn bound_keys(self, word: u64) -> [Key; 2] {
        self.order([Key(word as u32), Key((word >> 32) as u32)])
    }

    #[inline]
    pub fn inline_quanta(self, length: u32) -> u32 {
        match self {
            Self::First => 1 + length.saturating_sub(16).div_ceil(32),
            Self::Second => 1 + length.saturating_sub(8).div_ceil(31),
        }
    }

    /// The offset and length of the inline bytes in a WQE's quantum.
    #[inline]
    pub fn inline_run(self, quantum: usize) -> (usize, usize) {
        match (self, quantum) {
            (Self::First, 0) => (0, 16),
            (Self::First, _) => (quantum * QUANTUM, QUANTUM),
            (Self::Second, 0) => (8, 8),
            (Self::Second, _) => (quantum * QUANTUM, QUANTUM - 1),
        }
    }

    fn order(self, [a, b]: [Key; 2]) -> [Key; 2] {
        if self == Self::First { [b, a] } else { [a, b] }
    }
}
