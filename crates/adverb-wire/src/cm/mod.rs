//! The connection manager's messages, which travel as datagrams between the QPs numbered 1
//! (InfiniBand volume 1, sections 12.6, 12.11 and 13.4, and annex A11 for IP addresses).

mod bytes;

use std::net::{IpAddr, SocketAddr};

use adverb_verbs::cm::{LookupFailure, Parameters, PortSpace, RejectReason};
use adverb_verbs::{Mtu, Psn, QKey, QpNumber, QpType};

use crate::roce::{Packet, Service};

const QKEY: QKey = QKey(0x8001_0000);

/// A management datagram of the connection manager.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    /// An answer repeats that of its question.
    pub transaction: u64,
    /// The sender's id for the exchange. A [`Body::LookupReply`] has none.
    pub sender: u32,
    /// The receiver's id for it, or zero if that is not known.
    pub receiver: u32,
    /// What it says.
    pub body: Body,
}

/// What a [`Mad`] says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    /// REQ.
    Request(Request),
    /// MRA: the request, or else the reply, has come, and its answer will take a while.
    Received {
        /// Whether it is of the reply.
        of_reply: bool,
        /// How long, as an exponent of 4.096 µs.
        timeout: u8,
    },
    /// REJ.
    Reject {
        /// Whether it is of the reply.
        of_reply: bool,
        /// Why.
        reason: RejectReason,
        /// Bytes for the peer's program.
        private_data: Vec<u8>,
    },
    /// REP.
    Reply(Terms),
    /// RTU.
    Ready,
    /// DREQ, with the receiver's queue pair.
    Disconnect(QpNumber),
    /// DREP.
    Disconnected,
    /// SIDR_REQ, with its private data.
    Lookup(Addressing, Vec<u8>),
    /// SIDR_REP, with its private data.
    LookupReply(ServiceId, Result<(QpNumber, QKey), LookupFailure>, Vec<u8>),
}

/// The code of each kind of [`Body`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is named for its body")]
pub enum Attribute {
    Request = 0x10,
    Received,
    Reject,
    Reply,
    Ready,
    Disconnect,
    Disconnected,
    Lookup,
    LookupReply,
}

/// A request for a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// Who asks for what.
    pub addressing: Addressing,
    /// The client's terms.
    pub terms: Terms,
    /// The type of its queue pair: RC, UC or XRC's sending end.
    pub kind: QpType,
    /// The path's MTU.
    pub mtu: Mtu,
    /// The path's traffic class.
    pub traffic_class: u8,
    /// The server's ACK timeout.
    pub ack_timeout: u8,
}

/// What each end of a connection states.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Terms {
    /// What its program chose. A reply has no retry count.
    pub parameters: Parameters,
    /// The first sequence number that it expects.
    pub psn: Psn,
    /// Its device.
    pub guid: u64,
}

/// The two ends of an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addressing {
    /// The server's port.
    pub service: ServiceId,
    /// The client.
    pub client: SocketAddr,
    /// The server, in the same family.
    pub server: IpAddr,
}

/// The name of a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceId(pub u64);

impl Body {
    /// Whether its sender repeats it until an answer comes.
    pub fn is_question(&self) -> bool {
        matches!(self, Self::Request(_) | Self::Lookup(..) | Self::Reply(_) | Self::Disconnect(_))
    }
}

impl ServiceId {
    /// That of a port.
    pub fn new(space: PortSpace, port: u16) -> Self {
        Self((space as u64) << 16 | u64::from(port))
    }

    /// The port that it is, if it is one.
    pub fn port(self) -> Option<(PortSpace, u16)> {
        Some((PortSpace::from_raw((self.0 >> 16).try_into().ok()?)?, self.0 as u16))
    }
}

impl Mad {
    /// The queue pair that sends and receives them.
    pub const QP: QpNumber = QpNumber(1);
    /// The bytes in each.
    pub const LEN: usize = 256;

    /// The headers that each travels under.
    pub fn packet() -> Packet {
        let (destination, source) = (Self::QP, Self::QP);
        Packet { service: Service::Ud, destination, source, qkey: QKEY, ..Packet::default() }
    }

    /// The service that it asks for, if it starts an exchange.
    pub fn service(&self) -> Option<ServiceId> {
        match &self.body {
            Body::Request(Request { addressing, .. }) | Body::Lookup(addressing, _) => {
                Some(addressing.service)
            }
            _ => None,
        }
    }

    /// A message back to its sender.
    pub fn answer(&self, body: Body) -> Self {
        Self { transaction: self.transaction, sender: self.receiver, receiver: self.sender, body }
    }

    /// The answer, if any, of a host that knows neither its service nor its exchange.
    pub fn refusal(&self) -> Option<Self> {
        let reject = |of_reply, reason| Body::Reject { of_reply, reason, private_data: Vec::new() };
        Some(self.answer(match &self.body {
            Body::Request(_) => reject(false, RejectReason::NO_LISTENER),
            Body::Reply(_) => reject(true, RejectReason::UNKNOWN_CONNECTION),
            Body::Disconnect(_) => Body::Disconnected,
            Body::Lookup(addressing, _) => {
                Body::LookupReply(addressing.service, Err(LookupFailure::NoListener), Vec::new())
            }
            _ => return None,
        }))
    }
}
