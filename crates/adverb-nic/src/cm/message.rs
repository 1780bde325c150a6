//! What two managers say to each other, and its form as mail on a fabric.
//!
//! The messages are InfiniBand's (volume 1, section 12.6). A datagram service's SIDR_REQ is a
//! request for UD, and its SIDR_REP a response or a rejection.

use adverb_verbs::cm::{Address, Id, Parameters, PortSpace, RejectReason};
use adverb_verbs::{Mtu, Psn, QpType};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// With the client's host, this names the connection.
    pub client: Id,
    pub from_client: bool,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Body {
    /// REQ.
    Request(Service, Offer),
    /// REP.
    Response(Offer),
    /// RTU.
    Ready,
    /// REJ, with its private data.
    Reject(RejectReason, Vec<u8>),
    /// DREQ.
    Disconnect,
    /// DREP.
    Disconnected,
}

/// Who asks for what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub space: PortSpace,
    /// The type of the client's queue pair.
    pub kind: QpType,
    pub client: Address,
    pub server: Address,
    pub traffic_class: u8,
    pub mtu: Mtu,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub terms: Parameters,
    /// The first sequence number that the sender expects.
    pub psn: Psn,
}

impl From<Parameters> for Offer {
    /// For an exchange that has no sequence numbers.
    fn from(terms: Parameters) -> Self {
        Self { terms, psn: Psn::default() }
    }
}

impl Message {
    /// One from another host, to this end's `client` or else to a server. Each connection there is a
    /// peer of its own, so a server has no clients to tell apart.
    pub fn from_peer(client: Option<Id>, body: Body) -> Self {
        Self { client: client.unwrap_or(Id(0)), from_client: client.is_none(), body }
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("all of it has a known length")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let message: Self = postcard::from_bytes(bytes).ok()?;
        let private_data = match &message.body {
            Body::Request(_, offer) | Body::Response(offer) => &offer.terms.private_data[..],
            Body::Reject(_, private_data) => private_data,
            Body::Ready | Body::Disconnect | Body::Disconnected => &[],
        };
        // An event gives its length in a byte.
        (private_data.len() <= u8::MAX.into()).then_some(message)
    }
}
