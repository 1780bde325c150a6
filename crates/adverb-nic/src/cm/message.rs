//! What two managers say to each other, and its form as mail on a fabric.
//!
//! The messages are InfiniBand's (volume 1, section 12.6). A datagram service's SIDR_REQ is a
//! request for UD, and its SIDR_REP a response or a rejection.

use std::net::{Ipv6Addr, SocketAddr};

use adverb_verbs::cm::{Address, Ece, Id, Parameters, PortSpace, RejectReason};
use adverb_verbs::{Gid, Mtu, Psn, QpNumber, QpType};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// With the client's host, this names the connection.
    pub client: Id,
    pub from_client: bool,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Service {
    pub space: PortSpace,
    /// The type of the client's queue pair.
    pub kind: QpType,
    pub client: Address,
    pub server: Address,
    pub traffic_class: u8,
    pub mtu: Mtu,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub terms: Parameters,
    /// The first sequence number that the sender expects.
    pub psn: Psn,
}

impl Message {
    /// One from another host, to this end's `client` or else to a server. Each connection there is a
    /// peer of its own, so a server has no clients to tell apart.
    pub fn from_peer(client: Option<Id>, body: Body) -> Self {
        Self { client: client.unwrap_or(Id(0)), from_client: client.is_none(), body }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut head = Head::new_zeroed();
        (head.client, head.from_client) = (self.client.0, self.from_client.into());
        let (tag, private_data): (u8, &[u8]) = match &self.body {
            Body::Request(service, offer) => {
                head.set_service(service);
                (REQUEST, head.set_offer(offer))
            }
            Body::Response(offer) => (RESPONSE, head.set_offer(offer)),
            Body::Ready => (READY, &[]),
            Body::Reject(reason, private_data) => {
                head.reason = reason.0;
                (REJECT, private_data)
            }
            Body::Disconnect => (DISCONNECT, &[]),
            Body::Disconnected => (DISCONNECTED, &[]),
        };
        head.tag = tag;
        [head.as_bytes(), private_data].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (head, private_data) = Head::read_from_prefix(bytes).ok()?;
        u8::try_from(private_data.len()).ok()?;
        let body = match head.tag {
            REQUEST => Body::Request(head.service()?, head.offer(private_data)),
            RESPONSE => Body::Response(head.offer(private_data)),
            READY => Body::Ready,
            REJECT => Body::Reject(RejectReason(head.reason), private_data.to_vec()),
            DISCONNECT => Body::Disconnect,
            DISCONNECTED => Body::Disconnected,
            _ => return None,
        };
        Some(Self { client: Id(head.client), from_client: head.from_client != 0, body })
    }
}

const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
const READY: u8 = 3;
const REJECT: u8 = 4;
const DISCONNECT: u8 = 5;
const DISCONNECTED: u8 = 6;

/// The fields of every message, in the host's byte order. Private data follows.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Head {
    tag: u8,
    from_client: u8,
    client: u32,
    reason: u16,
    space: u16,
    kind: u8,
    traffic_class: u8,
    mtu: u8,
    ends: [End; 2],
    qp: u32,
    psn: u32,
    ece: [u32; 2],
    limits: [u8; 6],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct End {
    /// The IP version, or zero for a GID.
    version: u8,
    host: [u8; 16],
    port: u16,
}

impl Head {
    fn set_service(&mut self, service: &Service) {
        (self.space, self.kind) = (service.space as u16, service.kind as u8);
        (self.traffic_class, self.mtu) = (service.traffic_class, service.mtu as u8);
        self.ends = [service.client, service.server].map(End::from);
    }

    fn service(&self) -> Option<Service> {
        Some(Service {
            space: PortSpace::from_raw(self.space.into())?,
            kind: QpType::from_raw(self.kind.into())?,
            client: self.ends[0].address()?,
            server: self.ends[1].address()?,
            traffic_class: self.traffic_class,
            mtu: Mtu::from_raw(self.mtu.into())?,
        })
    }

    /// Returns what is left to send: the private data.
    fn set_offer<'a>(&mut self, Offer { terms, psn }: &'a Offer) -> &'a [u8] {
        (self.qp, self.psn) = (terms.qp.0, psn.0);
        self.ece = [terms.ece.vendor_id, terms.ece.options];
        self.limits = [
            terms.srq.into(),
            terms.flow_control.into(),
            terms.responder_resources,
            terms.initiator_depth,
            terms.retry_count,
            terms.rnr_retry,
        ];
        &terms.private_data
    }

    fn offer(&self, private_data: &[u8]) -> Offer {
        let [srq, flow_control, responder_resources, initiator_depth, retry_count, rnr_retry] =
            self.limits;
        let [vendor_id, options] = self.ece;
        let terms = Parameters {
            qp: QpNumber(self.qp),
            srq: srq != 0,
            flow_control: flow_control != 0,
            responder_resources,
            initiator_depth,
            retry_count,
            rnr_retry,
            private_data: private_data.to_vec(),
            ece: Ece { vendor_id, options },
        };
        Offer { terms, psn: Psn::new(self.psn) }
    }
}

impl From<Address> for End {
    fn from(address: Address) -> Self {
        let version = address.as_ip().map_or(0, |ip| if ip.is_ipv4() { 4 } else { 6 });
        Self { version, host: address.host().0, port: address.port() }
    }
}

impl End {
    fn address(self) -> Option<Address> {
        let (host, port) = (Ipv6Addr::from(self.host), self.port);
        match self.version {
            0 => Some(Address::Ib { gid: Gid(self.host), port }),
            4 => Some(SocketAddr::from((host.to_ipv4_mapped()?, port)).into()),
            6 => Some(SocketAddr::from((host, port)).into()),
            _ => None,
        }
    }
}
