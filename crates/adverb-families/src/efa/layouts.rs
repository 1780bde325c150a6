//! WQEs, CQEs and doorbells. The device is little-endian, as its hosts are.

use adverb_uverbs::layouts;
use adverb_verbs::{Key, Sge, Status};

/// The bytes in a send WQE that hold its buffers, or its inline data.
pub const SEND_PAYLOAD: usize = 32;
/// The bits of a local key that WQEs have room for.
pub const KEY_MASK: u32 = 0xff_ffff;
/// The sender of a receive, when the context has no address handle for it.
pub const UNKNOWN_SENDER: u16 = 0xffff;

layouts! {
    /// A WQE of the send queue.
    SendWqe[64] {
        tag: u16, control: u16, qp: u16,
        /// How many buffers there are, or how many inline bytes.
        count: u16,
        immediate: u32, ah: u16, hints: u16, qkey: u32, reserved: [u32; 3],
        /// For RDMA, the first is the remote one.
        buffers: [Buffer; 2],
    }
    Buffer[16] { length: u32, key: u32, address: u64 }

    /// One buffer of a receive.
    RecvWqe[16] { address: u64, tag: u16, length: u16, key_and_marks: u32 }

    /// A CQE. The fields from `length` on belong to receives.
    Cqe[16] {
        tag: u16, status: u8, flags: u8, qp: u16, length: u16, ah: u16, source_qp: u16,
        immediate: u32,
    }
}

/// What follows an [`Cqe`] in a wide queue: the high half of a write's length, or else the GID of
/// an unknown sender.
pub type CqeTail = [u8; 16];

/// What a request does, in WQEs and CQEs alike.
pub mod operation {
    use adverb_verbs::CompletionOpcode;

    pub const SEND: u8 = 0;
    pub const READ: u8 = 1;
    pub const WRITE: u8 = 2;

    /// The opcode that a request of the send queue completes with.
    #[inline]
    pub fn completion_opcode(code: u8) -> CompletionOpcode {
        match code {
            READ => CompletionOpcode::Read,
            WRITE => CompletionOpcode::Write,
            _ => CompletionOpcode::Send,
        }
    }
}

impl SendWqe {
    pub const OPERATION: u16 = 0xf;
    pub const HAS_IMMEDIATE: u16 = 1 << 4;
    pub const INLINE: u16 = 1 << 5;
    /// Clear on the first lap.
    pub const PHASE: u16 = 1 << 8;
    /// Always set: it is metadata, it is both first and last, and it wants a completion.
    pub const REQUIRED: u16 = 1 << 7 | 1 << 10 | 1 << 11 | 1 << 12;

    #[inline]
    pub fn operation(&self) -> u8 {
        (self.control & Self::OPERATION) as u8
    }
}

impl RecvWqe {
    pub const FIRST: u32 = 1 << 30;
    pub const LAST: u32 = 1 << 31;
}

impl Cqe {
    /// The lowest of its flags, within its first word. It is set on the first lap.
    pub const PHASE_BIT: u64 = 1 << 24;
    pub const FROM_SEND_QUEUE: u8 = 1 << 1;
    pub const FROM_RECV_QUEUE: u8 = 2 << 1;
    pub const HAS_IMMEDIATE: u8 = 1 << 3;
    pub const OPERATION_SHIFT: u32 = 4;

    #[inline]
    pub fn operation(&self) -> u8 {
        self.flags >> Self::OPERATION_SHIFT & 7
    }
}

/// The fields of a completion queue's doorbell, above the 16-bit count of CQEs consumed.
pub mod cq_doorbell {
    /// Where two bits of the count of events lie.
    pub const SEQUENCE_SHIFT: u32 = 29;
    pub const ARM: u32 = 1 << 31;
}

impl Buffer {
    #[inline]
    pub fn local(sge: &Sge) -> Self {
        Self { length: sge.length, key: sge.key.0 & KEY_MASK, address: sge.address }
    }

    #[inline]
    pub fn to_sge(self) -> Sge {
        Sge { address: self.address, length: self.length, key: Key(self.key & KEY_MASK) }
    }
}

/// The device's codes that say more than a [`Status`] can.
pub mod code {
    pub const UNSUPPORTED_OPERATION: u8 = 3;
    pub const INVALID_AH: u8 = 4;
    pub const UNKNOWN_PEER: u8 = 14;

    /// What a code means, unless it is that of success or of a flush.
    pub fn explain(code: u32) -> Option<&'static str> {
        Some(match code {
            2 => "the QP met an internal error",
            3 => "the device does not have the operation",
            4 => "the address handle does not exist",
            5 => "the lkey is not registered, or does not cover the buffer",
            6 => "the message is longer than the device or the receive allows",
            7 => "the rkey is not registered, or does not allow this access to the address",
            8 => "the peer aborted the request",
            9 => "the peer has no ready SRD QP with this number and Q_Key",
            10 => "the peer has no receive posted",
            11 => "the peer's receive is too short",
            12 => "the peer could not carry out the request",
            13 => "the peer has stopped answering",
            14 => {
                "the peer's PD has no address handle for this device, which a write or a read needs"
            }
            15 => "the peer has never answered",
            18 => "the peer's QP was created with other features",
            _ => return None,
        })
    }
}

/// What each of the device's codes means, by code. Any other is a general error.
const STATUSES: [Status; 19] = [
    Status::Success,
    Status::Flushed,
    Status::LocalQpOperation,
    Status::LocalQpOperation,
    Status::LocalQpOperation,
    Status::LocalProtection,
    Status::LocalLength,
    Status::RemoteAccess,
    Status::RemoteAborted,
    Status::RemoteInvalidRdRequest,
    Status::RnrRetryExceeded,
    Status::RemoteInvalidRequest,
    Status::BadResponse,
    Status::ResponseTimeout,
    Status::RemoteOperation,
    Status::ResponseTimeout,
    Status::General,
    Status::General,
    Status::RemoteInvalidRequest,
];

#[inline]
pub fn to_status(code: u8) -> Status {
    const ALL: [Status; 256] = {
        let mut all = [Status::General; 256];
        all.split_at_mut(STATUSES.len()).0.copy_from_slice(&STATUSES);
        all
    };
    ALL[usize::from(code)]
}

/// The code that comes nearest to a status of the software NIC.
#[inline]
pub fn from_status(status: Status) -> u8 {
    let nearest = match status {
        Status::Success => return 0,
        Status::RetryExceeded => Status::ResponseTimeout,
        // The code that drivers report as this is for a write or a read.
        Status::RemoteOperation => Status::BadResponse,
        Status::LocalAccess => Status::LocalProtection,
        status => status,
    };
    let code = |status| STATUSES.iter().position(|&known| known == status);
    code(nearest).or(code(Status::LocalQpOperation)).unwrap_or_default() as u8
}
