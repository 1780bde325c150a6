//! What two ends tell each other as they connect.

use std::fmt;

use crate::{QpNumber, RNR_RETRY_FOREVER, Result, ensure};

/// One end's terms. In an [`Event`](super::Event) they are the peer's, but seen from this end: its
/// initiator depth appears as the responder resources that it asks of us, and the reverse.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Parameters {
    /// Its queue pair.
    pub qp: QpNumber,
    /// Whether that takes its receives from a shared queue.
    pub srq: bool,
    /// The most reads and atomics that it serves at once.
    pub responder_resources: u8,
    /// The most reads and atomics that it has outstanding.
    pub initiator_depth: u8,
    /// Whether it offers end-to-end flow control.
    pub flow_control: bool,
    /// How often both ends retry when there is no answer. Only the client's counts.
    pub retry_count: u8,
    /// How often the other end retries when this one has no receive posted.
    pub rnr_retry: u8,
    /// Bytes for the peer's program. They arrive padded with zeros to the [`Carrier`]'s capacity.
    pub private_data: Vec<u8>,
    /// The vendor's options for enhanced connection establishment.
    pub ece: Ece,
}

impl Parameters {
    /// The number of reads and atomics that a [`Handshake`](super::Handshake) replaces with the
    /// most that can be had.
    pub const MOST: u8 = 0xff;

    /// The terms of a program that states none: as many reads and retries as can be had.
    pub fn generous() -> Self {
        Self {
            responder_resources: Self::MOST,
            initiator_depth: Self::MOST,
            retry_count: 7,
            rnr_retry: RNR_RETRY_FOREVER,
            ..Self::default()
        }
    }
}

/// Options that two devices of one vendor may agree on. A manager only carries them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Ece {
    /// The vendor that defines them, or zero if there are none.
    pub vendor_id: u32,
    /// The options.
    pub options: u32,
}

/// A message that has room for private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// A request to connect.
    Request,
    /// The same between [`Address::Ib`](super::Address::Ib)es.
    NativeRequest,
    /// Its acceptance.
    Response,
    /// Its refusal.
    Rejection,
    /// A request for a datagram service's destination.
    Lookup,
    /// The same between [`Address::Ib`](super::Address::Ib)es.
    NativeLookup,
    /// Its acceptance or refusal.
    LookupAnswer,
}

impl Carrier {
    /// The bytes that it has room for on InfiniBand and RoCE. IP addresses take 36 of a request's.
    pub const fn capacity(self) -> usize {
        match self {
            Self::Request => 92 - 36,
            Self::NativeRequest => 92,
            Self::Response => 196,
            Self::Rejection => 148,
            Self::Lookup => 216 - 36,
            Self::NativeLookup => 216,
            Self::LookupAnswer => 136,
        }
    }

    /// `private_data` as the peer will see it.
    pub fn pad(self, private_data: &[u8]) -> Result<Vec<u8>> {
        let (length, capacity) = (private_data.len(), self.capacity());
        ensure!(length <= capacity, "{length} bytes of private data, but {self} holds {capacity}");
        let mut padded = private_data.to_vec();
        padded.resize(capacity, 0);
        Ok(padded)
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Request | Self::NativeRequest => "a connection request",
            Self::Response => "an acceptance",
            Self::Rejection => "a rejection",
            Self::Lookup | Self::NativeLookup => "a datagram service request",
            Self::LookupAnswer => "a datagram service's answer",
        })
    }
}

/// Why a connection was refused, as InfiniBand's REJ message numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RejectReason(pub u16);

impl RejectReason {
    /// The peer's manager has reached a limit.
    pub const NO_RESOURCES: Self = Self(3);
    /// The peer gave up before the connection was made.
    pub const TIMEOUT: Self = Self(4);
    /// The peer knows of no such connection.
    pub const UNKNOWN_CONNECTION: Self = Self(6);
    /// Nothing listens there.
    pub const NO_LISTENER: Self = Self(8);
    /// The path's MTU is more than the peer's port carries.
    pub const MTU: Self = Self(26);
    /// The peer's program refused.
    pub const CONSUMER: Self = Self(28);
    /// The peer's program refused the [`Ece`] options.
    pub const VENDOR_OPTION: Self = Self(35);
}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NO_RESOURCES => f.pad("the peer has too many connections"),
            Self::TIMEOUT => f.pad("the peer gave up"),
            Self::UNKNOWN_CONNECTION => f.pad("the peer knows of no such connection"),
            Self::NO_LISTENER => f.pad("nothing listens on that address and port"),
            Self::MTU => f.pad("the peer's port has a smaller MTU"),
            Self::CONSUMER => f.pad("the peer rejected the connection"),
            Self::VENDOR_OPTION => f.pad("the peer rejected the vendor's options"),
            Self(other) => write!(f, "the peer rejected the connection with reason {other}"),
        }
    }
}

abi_enum! {
    /// Why a datagram service gave no destination, as InfiniBand's SIDR_REP message numbers it.
    pub enum LookupFailure {
        /// There is no such service.
        NoListener = 1 => "nothing listens on that address and port",
        /// The peer's program refused.
        Rejected = 2 => "the peer rejected the request",
        /// The peer's manager has reached a limit.
        NoResources = 3 => "the peer has too many requests",
    }
}

impl From<LookupFailure> for RejectReason {
    fn from(failure: LookupFailure) -> Self {
        match failure {
            LookupFailure::NoListener => Self::NO_LISTENER,
            LookupFailure::NoResources => Self::NO_RESOURCES,
            LookupFailure::Rejected => Self::CONSUMER,
        }
    }
}

impl From<RejectReason> for LookupFailure {
    fn from(reason: RejectReason) -> Self {
        match reason {
            RejectReason::NO_LISTENER => Self::NoListener,
            RejectReason::NO_RESOURCES => Self::NoResources,
            _ => Self::Rejected,
        }
    }
}
