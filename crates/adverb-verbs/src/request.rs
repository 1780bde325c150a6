//! Work requests.

use std::fmt;

use bitflags::bitflags;

use crate::{
    AhId, Bind, CompletionOpcode, DcKey, Error, Key, QKey, QpCapacities, QpNumber, QpType, Refusal,
    SrqNumber, check_sges, seam,
};

/// A scatter/gather entry: a piece of a registered region. It is laid out as in the ABI.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// The first byte, as the region addresses it.
    pub address: u64,
    /// The length in bytes.
    pub length: u32,
    /// The region's local key.
    pub key: Key,
}

impl Sge {
    /// The bytes in a whole list.
    #[inline]
    pub fn total(list: &[Self]) -> u64 {
        match list {
            [only] => only.length.into(),
            _ => list.iter().map(|sge| u64::from(sge.length)).sum(),
        }
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAddress {
    /// The first byte, as the peer's region addresses it.
    pub address: u64,
    /// The remote key of that region or window.
    pub key: Key,
}

/// Four bytes that travel with a message to its completion, in wire order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Immediate(pub [u8; 4]);

impl Immediate {
    /// The one whose bytes are `value` in network order.
    #[inline]
    pub fn from_value(value: u32) -> Self {
        Self(value.to_be_bytes())
    }

    /// The number that its bytes are in network order.
    #[inline]
    pub fn value(self) -> u32 {
        u32::from_be_bytes(self.0)
    }
}

/// How a send on a raw packet queue pair is cut into frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segmentation {
    /// The headers that each frame starts with. Like inline bytes, they are at a plain address in
    /// this process, and are copied while the request is posted.
    pub header: u64,
    /// Their length in bytes.
    pub header_length: u16,
    /// The most bytes that follow them in a frame. With zero, there is one frame.
    pub mss: u16,
}

impl Segmentation {
    /// Checks it against a queue pair's `max_tso_header`.
    pub fn check(&self, limit: u16) -> Result<(), Refusal> {
        let given = self.header_length;
        if given > limit { Err(Refusal::Header { given, limit }) } else { Ok(()) }
    }
}

/// What a request on a send queue does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Sends to the peer's next receive.
    Send,
    /// Sends, with an immediate.
    SendWithImmediate(Immediate),
    /// Sends, and invalidates one of the peer's keys.
    SendWithInvalidate(Key),
    /// Writes to the peer's memory.
    Write(RemoteAddress),
    /// Writes, then completes the peer's next receive with an immediate.
    WriteWithImmediate(RemoteAddress, Immediate),
    /// Reads the peer's memory.
    Read(RemoteAddress),
    /// Reads, then invalidates the fast region that its first SGE names. C has no such verb.
    ReadWithInvalidate(RemoteAddress),
    /// Replaces a 64-bit word if it has the expected value, and returns what it held.
    CompareSwap {
        /// The word, which must be aligned.
        target: RemoteAddress,
        /// The value expected.
        compare: u64,
        /// The value to store.
        swap: u64,
    },
    /// Adds to a 64-bit word, and returns what it held.
    FetchAdd {
        /// The word, which must be aligned.
        target: RemoteAddress,
        /// The amount to add.
        add: u64,
    },
    /// Stores a 64-bit word in one step.
    AtomicWrite {
        /// The word, which must be aligned.
        target: RemoteAddress,
        /// The value to store.
        value: u64,
    },
    /// Invalidates a local key.
    LocalInvalidate(Key),
    /// Binds a local window.
    Bind(Bind),
    /// Sends its bytes as a series of TCP segments, or of UDP datagrams.
    Tso(Segmentation),
    /// Does what its inline bytes say. They are a WQE in the device's own format.
    Descriptor,
    #[doc(hidden)]
    Internal(seam::Internal),
}

bitflags! {
    /// A set of kinds of [`Operation`].
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Operations: u32 {
        /// [`Operation::Write`].
        const RDMA_WRITE = 1 << 0;
        /// [`Operation::WriteWithImmediate`].
        const RDMA_WRITE_WITH_IMM = 1 << 1;
        /// [`Operation::Send`].
        const SEND = 1 << 2;
        /// [`Operation::SendWithImmediate`].
        const SEND_WITH_IMM = 1 << 3;
        /// [`Operation::Read`].
        const RDMA_READ = 1 << 4;
        /// [`Operation::CompareSwap`].
        const ATOMIC_CMP_AND_SWP = 1 << 5;
        /// [`Operation::FetchAdd`].
        const ATOMIC_FETCH_AND_ADD = 1 << 6;
        /// [`Operation::LocalInvalidate`].
        const LOCAL_INV = 1 << 7;
        /// [`Operation::Bind`].
        const BIND_MW = 1 << 8;
        /// [`Operation::SendWithInvalidate`].
        const SEND_WITH_INV = 1 << 9;
        /// [`Operation::Tso`].
        const TSO = 1 << 10;
        /// [`Operation::AtomicWrite`].
        const ATOMIC_WRITE = 1 << 12;
        /// [`Operation::ReadWithInvalidate`].
        const RDMA_READ_WITH_INV = 1 << 29;
        #[doc(hidden)]
        const INTERNAL = 1 << 30;
        /// [`Operation::Descriptor`], which only a vendor's own verbs can ask for.
        const DESCRIPTOR = 1 << 31;
    }

    /// How a request on a send queue is carried out.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        /// It starts only when earlier reads and atomics have finished.
        const FENCE = 1 << 0;
        /// It gives a completion even when it succeeds.
        const SIGNALED = 1 << 1;
        /// It wakes a receiver that waits for solicited completions.
        const SOLICITED = 1 << 2;
        /// Its bytes are copied while it is posted. The SGEs hold plain addresses in this process;
        /// their keys are ignored, and so is the limit on their number.
        const INLINE = 1 << 3;
        /// On a raw packet queue pair, the device fills in the IPv4, TCP and UDP checksums.
        const IP_CSUM = 1 << 4;
    }
}
display_flags!(Operations, "IBV_WR_");

impl Operations {
    /// Those that C's verbs have, and that are no vendor's own.
    pub const STANDARD: Self = Self::all()
        .difference(Self::DESCRIPTOR.union(Self::INTERNAL).union(Self::RDMA_READ_WITH_INV));
    /// Those that concern no peer.
    pub const LOCAL: Self = Self::LOCAL_INV.union(Self::BIND_MW).union(Self::INTERNAL);
    /// The atomics that return a value.
    pub const FETCHING_ATOMICS: Self = Self::ATOMIC_CMP_AND_SWP.union(Self::ATOMIC_FETCH_AND_ADD);
    /// The operations whose SGEs receive the responder's answer.
    pub const FETCHING: Self = Self::FETCHING_ATOMICS.union(Self::RDMA_READ);
    /// The operations whose SGEs are sent to the responder.
    pub const CARRYING: Self = Self::SEND
        .union(Self::SEND_WITH_IMM)
        .union(Self::SEND_WITH_INV)
        .union(Self::RDMA_WRITE)
        .union(Self::RDMA_WRITE_WITH_IMM);
    /// The operations whose SGEs the device reads.
    pub const GATHERING: Self = Self::CARRYING.union(Self::TSO);
}

impl Operation {
    /// Whether it concerns no peer.
    #[inline]
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Bind(_) | Self::LocalInvalidate(_) | Self::Internal(_))
    }

    /// The set that holds just this kind of operation.
    #[inline]
    pub const fn kind(&self) -> Operations {
        match self {
            Self::Send => Operations::SEND,
            Self::SendWithImmediate(_) => Operations::SEND_WITH_IMM,
            Self::SendWithInvalidate(_) => Operations::SEND_WITH_INV,
            Self::Write(_) => Operations::RDMA_WRITE,
            Self::WriteWithImmediate(..) => Operations::RDMA_WRITE_WITH_IMM,
            Self::Read(_) => Operations::RDMA_READ,
            Self::ReadWithInvalidate(_) => Operations::RDMA_READ_WITH_INV,
            Self::CompareSwap { .. } => Operations::ATOMIC_CMP_AND_SWP,
            Self::FetchAdd { .. } => Operations::ATOMIC_FETCH_AND_ADD,
            Self::AtomicWrite { .. } => Operations::ATOMIC_WRITE,
            Self::LocalInvalidate(_) => Operations::LOCAL_INV,
            Self::Bind(_) => Operations::BIND_MW,
            Self::Tso(_) => Operations::TSO,
            Self::Descriptor => Operations::DESCRIPTOR,
            Self::Internal(_) => Operations::INTERNAL,
        }
    }

    /// The opcode of its completion.
    #[inline]
    pub const fn completion_opcode(&self) -> CompletionOpcode {
        match self {
            Self::Send
            | Self::SendWithImmediate(_)
            | Self::SendWithInvalidate(_)
            | Self::Internal(_) => CompletionOpcode::Send,
            Self::Write(_) | Self::WriteWithImmediate(..) => CompletionOpcode::Write,
            Self::Read(_) | Self::ReadWithInvalidate(_) => CompletionOpcode::Read,
            Self::CompareSwap { .. } => CompletionOpcode::CompareSwap,
            Self::FetchAdd { .. } => CompletionOpcode::FetchAdd,
            Self::AtomicWrite { .. } => CompletionOpcode::AtomicWrite,
            Self::LocalInvalidate(_) => CompletionOpcode::LocalInvalidate,
            Self::Bind(_) => CompletionOpcode::Bind,
            Self::Tso(_) => CompletionOpcode::Tso,
            Self::Descriptor => CompletionOpcode::Descriptor,
        }
    }
}

/// Where a request goes, beyond what its queue pair's connection says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Destination {
    /// To the connected peer.
    #[default]
    Connected,
    /// To any datagram queue pair.
    Datagram {
        /// The path to its port.
        ah: AhId,
        /// Its number.
        qp: QpNumber,
        /// Its Q_Key.
        qkey: QKey,
    },
    /// To one of the shared receive queues behind the connected XRC target.
    Xrc(SrqNumber),
    /// To any DCT.
    Dynamic {
        /// The path to its port.
        ah: AhId,
        /// Its number.
        dct: QpNumber,
        /// Its key.
        key: DcKey,
    },
}

/// A request for a send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendRequest<'a> {
    /// The value that its completion carries.
    pub id: u64,
    /// What it does.
    pub operation: Operation,
    /// How.
    pub flags: SendFlags,
    /// The local memory that it reads or fills.
    pub sges: &'a [Sge],
    /// Where it goes.
    pub destination: Destination,
}

impl SendRequest<'_> {
    /// Whether its bytes are copied while it is posted. The flag means nothing to an operation
    /// that sends none.
    #[inline]
    pub fn is_inline(&self) -> bool {
        self.flags.contains(SendFlags::INLINE)
            && Operations::GATHERING.contains(self.operation.kind())
    }

    /// Checks it against a queue pair that supports `operations`, and returns its length.
    #[inline]
    pub fn check(
        &self,
        kind: QpType,
        operations: Operations,
        capacities: &QpCapacities,
    ) -> Result<u64, Refusal> {
        let operation = self.operation.kind();
        if !operations.contains(operation) {
            return Err(Refusal::Operation(operation));
        }
        let addressed = match self.destination {
            Destination::Datagram { .. } => kind.is_datagram(),
            Destination::Xrc(_) => kind == QpType::XrcSend,
            Destination::Dynamic { .. } => kind == QpType::Dci,
            Destination::Connected => {
                matches!(kind, QpType::Rc | QpType::Uc | QpType::Raw)
                    || Operations::LOCAL.contains(operation)
            }
        };
        if !addressed {
            return Err(Refusal::Destination(kind));
        }
        let length = Sge::total(self.sges);
        if !self.is_inline() {
            check_sges(self.sges, capacities.max_send_sge)?;
        } else if length > capacities.max_inline_data.into() {
            return Err(Refusal::Inline { given: length, limit: capacities.max_inline_data });
        }
        if Operations::FETCHING_ATOMICS.contains(operation) && length != 8 {
            return Err(Refusal::AtomicLength(length));
        }
        Ok(length)
    }
}

/// A request for a receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecvRequest<'a> {
    /// The value that its completion carries.
    pub id: u64,
    /// The local memory that it fills.
    pub sges: &'a [Sge],
}

/// What becomes of the requests before a refused one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Batch {
    /// They stay posted.
    Prefix,
    /// They are withdrawn: the list posts whole or not at all.
    Whole,
}

/// The first request of a list that was refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PostError {
    /// Its place in the list.
    pub index: usize,
    /// Why.
    pub error: Error,
}

impl From<Error> for PostError {
    /// The refusal of a whole list.
    fn from(error: Error) -> Self {
        Self { index: 0, error }
    }
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "request {} was refused: {}", self.index, self.error)
    }
}

impl std::error::Error for PostError {}
