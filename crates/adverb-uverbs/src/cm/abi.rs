//! The commands of `rdma/rdma_user_cm.h`, version 4, and their translation.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use adverb_verbs::cm::{self, Attachment, Destination, Ece, Parameters};
use adverb_verbs::{Error, Gid, Lid, Mtu, QKey, QpAttributes, QpMask, QpNumber, Result, ensure};
use zerocopy::IntoBytes;

use crate::Layout;
use crate::abi::{Address, Attributes, Capacities};

/// The numbers of the commands.
pub mod command {
    pub const CREATE_ID: u32 = 0;
    pub const DESTROY_ID: u32 = 1;
    pub const BIND: u32 = 2;
    pub const RESOLVE_ADDRESS: u32 = 3;
    pub const RESOLVE_ROUTE: u32 = 4;
    pub const QUERY_ROUTE: u32 = 5;
    pub const CONNECT: u32 = 6;
    pub const LISTEN: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const REJECT: u32 = 9;
    pub const DISCONNECT: u32 = 10;
    pub const QP_ATTRIBUTES: u32 = 11;
    pub const GET_EVENT: u32 = 12;
    pub const SET_OPTION: u32 = 14;
    pub const NOTIFY: u32 = 15;
    pub const LEAVE: u32 = 17;
    pub const MIGRATE: u32 = 18;
    pub const JOIN: u32 = 22;
}

/// The bytes that any message has room for in the ABI.
const PRIVATE_DATA: usize = 256;

layouts! {
    Header[8] { command: u32, request_size: u16, response_size: u16 }
    CreateId[24] { token: u64, response: u64, space: u16, kind: u8, reserved: [u8; 5] }
    /// Any command that gives an identifier and one number, and has a response.
    Ask[16] { response: u64, id: u32, argument: u32 }
    /// A `sockaddr_in6`, or a `sockaddr_in` at its start.
    Socket[28] { family: u16, port: [u8; 2], ipv4: [u8; 4], ipv6: [u8; 16], scope: u32 }
    Bind[40] { response: u64, address: Socket, id: u32 }
    Resolve[64] { source: Socket, destination: Socket, id: u32, timeout_ms: u32 }
    SetOption[24] { value: u64, id: u32, level: u32, name: u32, size: u32 }
    Join[152] { response: u64, token: u64, id: u32, size: u16, send_only: u16, group: Socket, rest: [u8; 100] }

    Terms[272] {
        qp: u32, qkey: u32, private_data: [u8; PRIVATE_DATA], private_length: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry: u8, valid: u8,
    }
    Connect[288] { terms: Terms, id: u32, reserved: u32, ece: [u32; 2] }
    Accept[296] { token: u64, connect: Connect }
    Reject[264] { id: u32, private_length: u8, reason: u8, reserved: u16, private_data: [u8; PRIVATE_DATA] }

    /// It starts like [`Terms`] when the identifier is for connections.
    Service[304] {
        qp: u32, qkey: u32, path: Address, private_data: [u8; PRIVATE_DATA], private_length: u8,
        reserved: [u8; 7],
    }
    Event[336] { token: u64, id: u32, kind: u32, status: i32, body: Service, reserved: u32, ece: [u32; 2] }

    /// Its LIDs, flow label and P_Key are big-endian.
    PathRecord[64] {
        destination: [u8; 16], source: [u8; 16], destination_lid: u16, source_lid: u16, raw: u32,
        flow_label: u32, reversible: u32, mtu: u32, pkey: u16, hop_limit: u8, traffic_class: u8,
        paths: u8, service_level: u8, selectors: [u8; 2], rate: u8, lifetime_selector: u8,
        lifetime: u8, preference: u8,
    }
    Route[208] {
        guid: u64, paths: [PathRecord; 2], source: Socket, destination: Socket, path_count: u32,
        port: u8, reserved: [u8; 11],
    }
    Modification[144] {
        mask: u32, state: u32, current_state: u32, path_mtu: u32, migration: u32, qkey: u32,
        recv_psn: u32, send_psn: u32, peer: u32, access: u32, path: Address, alternate: Address,
        capacities: Capacities, pkey_index: u16, alternate_pkey_index: u16, drain: [u8; 2],
        initiator_depth: u8, responder_resources: u8, min_rnr_timer: u8, port: u8, timeout: u8,
        retry_count: u8, rnr_retry: u8, reserved: [u8; 7],
    }
}

impl TryFrom<cm::Address> for Socket {
    type Error = Error;

    fn try_from(address: cm::Address) -> Result<Self> {
        let address = address.as_ip().ok_or_else(|| Error::unsupported("connecting by GID"))?;
        let socket = Self { port: address.port().to_be_bytes(), ..Self::default() };
        Ok(match address {
            SocketAddr::V4(v4) => {
                Self { family: libc::AF_INET as u16, ipv4: v4.ip().octets(), ..socket }
            }
            SocketAddr::V6(v6) => Self {
                family: libc::AF_INET6 as u16,
                ipv6: v6.ip().octets(),
                scope: v6.scope_id(),
                ..socket
            },
        })
    }
}

impl Socket {
    fn decode(&self) -> Option<cm::Address> {
        let port = u16::from_be_bytes(self.port);
        Some(cm::Address::Ip(match self.family.into() {
            libc::AF_INET => (Ipv4Addr::from(self.ipv4), port).into(),
            libc::AF_INET6 => {
                SocketAddrV6::new(Ipv6Addr::from(self.ipv6), port, 0, self.scope).into()
            }
            _ => return None,
        }))
    }
}

/// The bytes in their field, and how many they are.
pub fn private_data(bytes: &[u8]) -> Result<([u8; PRIVATE_DATA], u8)> {
    ensure!(
        bytes.len() < PRIVATE_DATA,
        "{} bytes of private data are more than any message holds",
        bytes.len()
    );
    Ok((Layout::from_prefix(bytes), bytes.len() as u8))
}

impl Connect {
    pub fn new(id: cm::Id, parameters: &Parameters) -> Result<Self> {
        let (private_data, private_length) = private_data(&parameters.private_data)?;
        let terms = alike!(Terms, parameters, [responder_resources initiator_depth retry_count rnr_retry]
            qp: parameters.qp.0, qkey: 0, private_data, private_length, srq: parameters.srq.into(),
            flow_control: parameters.flow_control.into(), valid: 1);
        Ok(Self {
            terms,
            id: id.0,
            reserved: 0,
            ece: [parameters.ece.vendor_id, parameters.ece.options],
        })
    }
}

impl Event {
    /// The peer's terms, in an event of an identifier for connections.
    pub fn parameters(&self) -> Parameters {
        let terms: Terms = Layout::from_prefix(self.body.as_bytes());
        alike!(Parameters, terms, [responder_resources initiator_depth retry_count rnr_retry]
            qp: QpNumber(terms.qp), srq: terms.srq != 0, flow_control: terms.flow_control != 0,
            private_data: terms.private_data[..terms.private_length.into()].into(),
            ece: Ece { vendor_id: self.ece[0], options: self.ece[1] })
    }

    /// The private data and the destination, in an event of an identifier for datagrams.
    pub fn service(&self) -> (Parameters, Destination) {
        let Service { qp, qkey, path, private_data, private_length, .. } = &self.body;
        let parameters = Parameters {
            private_data: private_data[..usize::from(*private_length)].into(),
            ..Parameters::default()
        };
        (parameters, Destination { path: path.into(), qp: QpNumber(*qp), qkey: QKey(*qkey) })
    }
}

impl From<&Route> for cm::Route {
    fn from(route: &Route) -> Self {
        let record = &route.paths[0];
        let attachment = Attachment {
            guid: u64::from_be(route.guid),
            port: route.port,
            pkey: u16::from_be(record.pkey),
            source: Gid(record.source),
            destination: Gid(record.destination),
        };
        let path = alike!(cm::Path, record, [service_level traffic_class hop_limit rate]
            source: Lid(u16::from_be(record.source_lid)),
            destination: Lid(u16::from_be(record.destination_lid)),
            mtu: Mtu::from_raw(record.mtu).unwrap_or_default(),
            flow_label: u32::from_be(record.flow_label),
            packet_lifetime: record.lifetime);
        Self {
            source: route.source.decode(),
            destination: route.destination.decode(),
            attachment: (route.guid != 0).then_some(attachment),
            path: (route.path_count != 0).then_some(path),
        }
    }
}

impl From<&Modification> for (QpAttributes, QpMask) {
    fn from(change: &Modification) -> Self {
        let attributes = alike!(Attributes, change, [
            qkey recv_psn send_psn peer access pkey_index initiator_depth responder_resources
            min_rnr_timer port timeout retry_count rnr_retry
        ] state: change.state as u8, path_mtu: change.path_mtu as u8, ..Attributes::default());
        (attributes.with_path((&change.path).into()), QpMask::from_bits_retain(change.mask))
    }
}
