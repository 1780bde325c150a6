//! Completion queues and their CQEs.

use std::fmt;

use bitflags::bitflags;

use crate::{ChannelId, Immediate, Key, Lid, QpNumber, Token};

abi_enum! {
    /// How a request ended.
    #[derive(Default)]
    pub enum Status {
        /// It was carried out.
        #[default]
        Success = 0 => "IBV_WC_SUCCESS",
        /// The message was too long for the port, or for the receive.
        LocalLength = 1 => "IBV_WC_LOC_LEN_ERR",
        /// The request does not suit the queue pair.
        LocalQpOperation = 2 => "IBV_WC_LOC_QP_OP_ERR",
        /// An SGE lies outside what its local key permits.
        LocalProtection = 4 => "IBV_WC_LOC_PROT_ERR",
        /// The queue pair had already failed.
        Flushed = 5 => "IBV_WC_WR_FLUSH_ERR",
        /// The window could not be bound.
        WindowBind = 6 => "IBV_WC_MW_BIND_ERR",
        /// The responder's answer did not match the request.
        BadResponse = 7 => "IBV_WC_BAD_RESP_ERR",
        /// A write with immediate broke the protection of local memory.
        LocalAccess = 8 => "IBV_WC_LOC_ACCESS_ERR",
        /// The responder found the request invalid.
        RemoteInvalidRequest = 9 => "IBV_WC_REM_INV_REQ_ERR",
        /// The remote key does not permit the access.
        RemoteAccess = 10 => "IBV_WC_REM_ACCESS_ERR",
        /// The responder could not carry it out.
        RemoteOperation = 11 => "IBV_WC_REM_OP_ERR",
        /// The responder never answered.
        RetryExceeded = 12 => "IBV_WC_RETRY_EXC_ERR",
        /// The responder never had a receive for it.
        RnrRetryExceeded = 13 => "IBV_WC_RNR_RETRY_EXC_ERR",
        /// The responder found a reliable datagram request invalid.
        RemoteInvalidRdRequest = 15 => "IBV_WC_REM_INV_RD_REQ_ERR",
        /// The other side abandoned the operation.
        RemoteAborted = 16 => "IBV_WC_REM_ABORT_ERR",
        /// The device failed.
        Fatal = 19 => "IBV_WC_FATAL_ERR",
        /// The answer came too late.
        ResponseTimeout = 20 => "IBV_WC_RESP_TIMEOUT_ERR",
        /// Any other failure.
        General = 21 => "IBV_WC_GENERAL_ERR",
    }
}

abi_enum! {
    /// The kind of request that completed.
    #[derive(Default)]
    pub enum CompletionOpcode {
        /// A send of any kind.
        #[default]
        Send = 0 => "IBV_WC_SEND",
        /// An RDMA write, with or without an immediate.
        Write = 1 => "IBV_WC_RDMA_WRITE",
        /// An RDMA read.
        Read = 2 => "IBV_WC_RDMA_READ",
        /// A compare and swap.
        CompareSwap = 3 => "IBV_WC_COMP_SWAP",
        /// A fetch and add.
        FetchAdd = 4 => "IBV_WC_FETCH_ADD",
        /// A window bind.
        Bind = 5 => "IBV_WC_BIND_MW",
        /// A local invalidation.
        LocalInvalidate = 6 => "IBV_WC_LOCAL_INV",
        /// A send that was cut into segments.
        Tso = 7 => "IBV_WC_TSO",
        /// An atomic write.
        AtomicWrite = 9 => "IBV_WC_ATOMIC_WRITE",
        /// A receive that took a send.
        Recv = 128 => "IBV_WC_RECV",
        /// A receive that took the immediate of an RDMA write.
        RecvWriteImmediate = 129 => "IBV_WC_RECV_RDMA_WITH_IMM",
        /// A WQE that the program wrote.
        Descriptor = 136 => "IBV_WC_DRIVER2",
    }
}

impl CompletionOpcode {
    /// Whether it came from a receive queue.
    #[inline]
    pub const fn is_receive(self) -> bool {
        matches!(self, Self::Recv | Self::RecvWriteImmediate)
    }
}

bitflags! {
    /// What a receive's completion holds besides its length.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CompletionFlags: u8 {
        /// The buffer starts with a [`RouteHeader`](crate::RouteHeader).
        const GRH = 1 << 0;
        /// It has an [immediate](Completion::immediate).
        const WITH_IMM = 1 << 1;
        /// The frame is TCP or UDP over IPv4, and both its checksums are right.
        const IP_CSUM_OK = 1 << 2;
        /// It [invalidated](Completion::invalidated) a key.
        const WITH_INV = 1 << 3;
    }
}

/// The end of a request. If it failed, only `id`, `status`, `qp` and `vendor_error` are certain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    /// The request's own `id`.
    pub id: u64,
    /// The device's clock when it completed, if the queue records that.
    pub timestamp: u64,
    /// Bytes transferred. For a datagram this counts the room for the route header.
    pub length: u32,
    /// The immediate as it lies in memory, or the invalidated key, as `flags` say. A frame has the
    /// tag of the flow rule that steered it here.
    pub extra: u32,
    /// The local queue pair.
    pub qp: QpNumber,
    /// The queue pair that sent the datagram.
    pub source_qp: QpNumber,
    /// The device's own code for a failure.
    pub vendor_error: u32,
    /// The index of the datagram's P_Key, or the VLAN tag that was stripped from the frame.
    pub partition: u16,
    /// The low bits of the LID that the datagram was sent to.
    pub path_bits: u8,
    /// The device's own number for the host that sent the datagram, or zero. It stands in for a
    /// GID, which would not fit here, and only that device can turn it into one.
    pub source_host: u16,
    /// The port that sent the datagram.
    pub source_lid: Lid,
    /// The datagram's service level.
    pub service_level: u8,
    /// How it ended.
    pub status: Status,
    /// What kind of request it was.
    pub opcode: CompletionOpcode,
    /// Which optional parts are present.
    pub flags: CompletionFlags,
}

impl Completion {
    /// The immediate that came with the message.
    #[inline]
    pub fn immediate(&self) -> Option<Immediate> {
        self.flags.contains(CompletionFlags::WITH_IMM).then(|| Immediate(self.extra.to_ne_bytes()))
    }

    /// The tag of the flow rule that steered a frame here, or zero.
    #[inline]
    pub fn flow_tag(&self) -> u32 {
        let is_other = self.flags.intersects(CompletionFlags::WITH_IMM | CompletionFlags::WITH_INV);
        if is_other { 0 } else { self.extra }
    }

    /// The key that the message invalidated.
    #[inline]
    pub fn invalidated(&self) -> Option<Key> {
        self.flags.contains(CompletionFlags::WITH_INV).then_some(Key(self.extra))
    }
}

/// A failed request's status, and why.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Failure {
    /// The status of its completion.
    pub status: Status,
    /// What was wrong.
    pub reason: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.status, self.reason)
    }
}

impl std::error::Error for Failure {}

/// A completion queue to create.
#[derive(Clone, Copy, Debug, Default)]
pub struct CqSpec {
    /// The value that its events carry.
    pub token: Token,
    /// The least number of CQEs that it must hold.
    pub capacity: u32,
    /// Where its completion events go.
    pub channel: Option<ChannelId>,
    /// Its completion vector.
    pub vector: u32,
    /// Whether completions carry a timestamp.
    pub timestamps: bool,
    /// Whether overrunning it leaves it usable.
    pub ignore_overrun: bool,
}

/// How an armed completion queue holds back its event, so that one stands for several completions.
/// The event comes at whichever limit is reached first. If either is zero, it comes at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moderation {
    /// The completions to wait for.
    pub count: u16,
    /// The microseconds to wait after the first.
    pub period: u16,
}

impl Moderation {
    /// Whether it delays any event.
    pub fn is_on(self) -> bool {
        self.count > 1 && self.period != 0
    }
}

/// Which completion raises the next event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notify {
    /// A solicited receive, or a failure.
    Solicited,
    /// Any.
    Next,
}
