//! A send: its control segment, its destination, what its operation needs, and then its data.

use adverb_uverbs::layouts;
use adverb_verbs::{Immediate, Key, Operation, Operations, QpType, RemoteAddress, SendFlags};
use zerocopy::big_endian::{U16, U32, U64};

use super::{BIND_SEGMENTS, PATH_SEGMENTS};
use crate::mlx5::rings::Segments;

/// In the first word of a data segment: that many bytes follow the word, in place of a buffer.
pub const INLINE: u32 = 1 << 31;
/// The bytes in that word.
pub const INLINE_HEADER: u32 = 4;
/// The operations that change a key, and go nowhere.
pub const LOCAL: Operations = Operations::BIND_MW.union(Operations::LOCAL_INV);
const REMOTE: Operations =
    Operations::RDMA_WRITE.union(Operations::RDMA_WRITE_WITH_IMM).union(Operations::FETCHING);

layouts! {
    /// `block` is the count of blocks before it. The low byte of `qp_segments` counts its own
    /// segments. `word` is an immediate or a key.
    Control[16] {
        modifier: u8, block: U16, opcode: u8, qp_segments: U32, signature: u8, stream: [u8; 2],
        flags: u8, word: U32,
    }
    XrcTarget[16] { srq: U32, reserved: [u32; 3] }
    Target[16] { address: U64, key: U32, reserved: u32 }
    Operands[16] { swap_or_add: U64, compare: U64 }
}

impl From<RemoteAddress> for Target {
    #[inline]
    fn from(remote: RemoteAddress) -> Self {
        Self { address: remote.address.into(), key: remote.key.0.into(), reserved: 0 }
    }
}

/// The values of [`Control::opcode`].
pub mod opcode {
    pub const NOP: u8 = 0x00;
    pub const SEND_INVALIDATE: u8 = 0x01;
    pub const WRITE: u8 = 0x08;
    pub const WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    pub const TSO: u8 = 0x0e;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
    /// A change of a key: user-mode memory registration.
    pub const UMR: u8 = 0x25;
    /// A frame in each data segment: the enhanced multi-packet send.
    pub const FRAMES: u8 = 0x29;
}

impl Control {
    const SOLICITED: u8 = 1 << 1;
    pub const SIGNALED: u8 = 1 << 3;
    /// It waits for earlier changes of keys.
    pub const SMALL_FENCE: u8 = 1 << 5;
    const FENCE: u8 = 4 << 5;

    /// The flags of a request that needs at least the fence `least`.
    #[inline]
    pub fn flags_for(flags: SendFlags, least: u8) -> u8 {
        /// By `SendFlags`' bits: fence, signaled and solicited.
        const TABLE: [u8; 8] = {
            let (fence, signaled, solicited) =
                (Control::FENCE, Control::SIGNALED, Control::SOLICITED);
            let both = signaled | solicited;
            [0, fence, signaled, signaled | fence, solicited, solicited | fence, both, both | fence]
        };
        let own = TABLE[usize::from(flags.bits() & 7)];
        if own & Self::FENCE == 0 { own | least } else { own }
    }

    #[inline]
    pub fn send_flags(&self) -> SendFlags {
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, self.flags & Self::SIGNALED != 0);
        flags.set(SendFlags::SOLICITED, self.flags & Self::SOLICITED != 0);
        flags.set(SendFlags::FENCE, self.flags >> 5 > Self::SMALL_FENCE >> 5);
        flags
    }

    #[inline]
    pub fn segments(&self) -> u32 {
        self.qp_segments.get() & 0xff
    }

    /// Whether its opcode has a use for [`word`](Self::word).
    pub fn has_word(&self) -> bool {
        use opcode::*;
        matches!(self.opcode, SEND_INVALIDATE | WRITE_IMMEDIATE | SEND_IMMEDIATE | UMR)
    }
}

/// The most segments that come before the data, in any of `operations` on a queue pair of `kind`.
#[inline]
pub fn head_segments(kind: QpType, operations: Operations) -> u32 {
    let destination = match kind {
        QpType::Ud | QpType::Dci => PATH_SEGMENTS,
        QpType::XrcSend => 1,
        QpType::Raw => 2,
        _ => 0,
    };
    let has = |some| u32::from(operations.intersects(some));
    let remote = has(REMOTE) + has(Operations::FETCHING_ATOMICS);
    1 + destination + remote.max(BIND_SEGMENTS * has(LOCAL))
}

/// What a WQE says of an operation that is not [local](LOCAL).
pub struct Encoded {
    pub opcode: u8,
    /// For [`Control::word`].
    pub word: u32,
    /// The segments that come before the data.
    pub target: Option<Target>,
    pub operands: Option<Operands>,
}

#[inline(always)]
pub fn encode_operation(operation: &Operation) -> Encoded {
    let operands = |swap_or_add: u64, compare: u64| {
        Some(Operands { swap_or_add: swap_or_add.into(), compare: compare.into() })
    };
    let (opcode, word, remote, operands) = match *operation {
        Operation::SendWithImmediate(data) => (opcode::SEND_IMMEDIATE, data.value(), None, None),
        Operation::SendWithInvalidate(key) => (opcode::SEND_INVALIDATE, key.0, None, None),
        Operation::Write(to) => (opcode::WRITE, 0, Some(to), None),
        Operation::WriteWithImmediate(to, data) => {
            (opcode::WRITE_IMMEDIATE, data.value(), Some(to), None)
        }
        Operation::Read(from) => (opcode::READ, 0, Some(from), None),
        Operation::CompareSwap { target, compare, swap } => {
            (opcode::COMPARE_SWAP, 0, Some(target), operands(swap, compare))
        }
        Operation::FetchAdd { target, add } => {
            (opcode::FETCH_ADD, 0, Some(target), operands(add, 0))
        }
        Operation::Tso(_) => (opcode::TSO, 0, None, None),
        _ => (opcode::SEND, 0, None, None),
    };
    Encoded { opcode, word, target: remote.map(Target::from), operands }
}

/// Reads what [`encode_operation`] gives.
#[inline]
pub fn decode_operation(control: &Control, from: &mut Segments<'_>) -> Option<Operation> {
    let word = control.word.get();
    let mut remote = || {
        let Target { address, key, .. } = from.take();
        RemoteAddress { address: address.get(), key: Key(key.get()) }
    };
    Some(match control.opcode {
        opcode::SEND => Operation::Send,
        opcode::SEND_IMMEDIATE => Operation::SendWithImmediate(Immediate::from_value(word)),
        opcode::SEND_INVALIDATE => Operation::SendWithInvalidate(Key(word)),
        opcode::WRITE => Operation::Write(remote()),
        opcode::WRITE_IMMEDIATE => {
            Operation::WriteWithImmediate(remote(), Immediate::from_value(word))
        }
        opcode::READ => Operation::Read(remote()),
        opcode::COMPARE_SWAP => {
            let (target, Operands { swap_or_add, compare }) = (remote(), from.take());
            Operation::CompareSwap { target, compare: compare.get(), swap: swap_or_add.get() }
        }
        opcode::FETCH_ADD => {
            let (target, Operands { swap_or_add, .. }) = (remote(), from.take());
            Operation::FetchAdd { target, add: swap_or_add.get() }
        }
        _ => return None,
    })
}
