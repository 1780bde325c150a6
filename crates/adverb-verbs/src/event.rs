//! Asynchronous events.

use crate::Token;

abi_enum! {
    /// What happened.
    pub enum EventKind {
        /// A completion queue overran.
        CqError = 0 => "IBV_EVENT_CQ_ERR",
        /// A queue pair failed in a way that no completion can report.
        QpFatal = 1 => "IBV_EVENT_QP_FATAL",
        /// A queue pair failed on a peer's invalid request.
        QpRequestError = 2 => "IBV_EVENT_QP_REQ_ERR",
        /// A queue pair failed on a peer's forbidden access.
        QpAccessError = 3 => "IBV_EVENT_QP_ACCESS_ERR",
        /// A queue pair in RTR took its first request.
        Established = 4 => "IBV_EVENT_COMM_EST",
        /// A queue pair in SQD finished the requests that it had started.
        SqDrained = 5 => "IBV_EVENT_SQ_DRAINED",
        /// A queue pair moved to its alternate path.
        PathMigrated = 6 => "IBV_EVENT_PATH_MIG",
        /// A queue pair could not move to its alternate path.
        PathMigrationError = 7 => "IBV_EVENT_PATH_MIG_ERR",
        /// The device failed.
        DeviceFatal = 8 => "IBV_EVENT_DEVICE_FATAL",
        /// A port became active.
        PortActive = 9 => "IBV_EVENT_PORT_ACTIVE",
        /// A port went down.
        PortError = 10 => "IBV_EVENT_PORT_ERR",
        /// A port's LID changed.
        LidChange = 11 => "IBV_EVENT_LID_CHANGE",
        /// A port's P_Key table changed.
        PkeyChange = 12 => "IBV_EVENT_PKEY_CHANGE",
        /// A port's subnet manager changed.
        SmChange = 13 => "IBV_EVENT_SM_CHANGE",
        /// A shared receive queue failed.
        SrqError = 14 => "IBV_EVENT_SRQ_ERR",
        /// A shared receive queue fell below its limit.
        SrqLimitReached = 15 => "IBV_EVENT_SRQ_LIMIT_REACHED",
        /// A failed queue pair will take no more from its shared receive queue.
        LastRequestReached = 16 => "IBV_EVENT_QP_LAST_WQE_REACHED",
        /// The subnet manager asks clients to register again.
        ClientReregister = 17 => "IBV_EVENT_CLIENT_REREGISTER",
        /// A port's GID table changed.
        GidChange = 18 => "IBV_EVENT_GID_CHANGE",
        /// A work queue failed in a way that no completion can report.
        WqFatal = 19 => "IBV_EVENT_WQ_FATAL",
    }
}

/// What an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// A completion queue.
    Cq(Token),
    /// A queue pair.
    Qp(Token),
    /// A shared receive queue.
    Srq(Token),
    /// A work queue.
    Wq(Token),
    /// A port, counted from 1.
    Port(u8),
    /// The whole device.
    Device,
}

/// Something that happened outside any request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent {
    /// What happened.
    pub kind: EventKind,
    /// To what.
    pub subject: Subject,
}

/// How many events about a queue were handed out in its life. The rest die with it.
///
/// Another thread may still hold one of these, and with it the queue's [`Token`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EventsDelivered {
    /// Events from its completion channel.
    pub completion: u32,
    /// Asynchronous events.
    pub asynchronous: u32,
}
