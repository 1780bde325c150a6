//! One identifier: its options, its addresses and its state.

use std::time::Instant;

use adverb_verbs::cm::{Address, Destination, Id, PortSpace, Route, Setting};
use adverb_verbs::{
    Access, Error, Mtu, Psn, QpAttributes, QpMask, QpNumber, QpState, QpType, Result, Transition,
    ensure,
};

use super::connection::Connection;
use super::message::{Body, Service};
use super::path::{self, PortAddress};
use super::resolver::Resolution;
use crate::Link;
use crate::port::DevicePort;

pub struct Endpoint<Peer> {
    pub space: PortSpace,
    pub kind: QpType,
    pub phase: Phase,
    pub source: Option<Address>,
    pub destination: Option<Address>,
    /// A wildcard or a loopback address has none.
    pub nic_port: Option<DevicePort>,
    pub peer_port: Option<PortAddress>,
    /// The GUID of the device that the program has asked for.
    pub device: Option<u64>,
    pub session: Option<Session<Peer>>,
    /// When its latest timer is, or was, due.
    pub timer: Option<Instant>,
    pub traffic_class: u8,
    pub reuse_address: bool,
    pub ipv6_only: bool,
    ack_timeout: Option<u8>,
    /// The MTU that a client asked for.
    mtu: Option<Mtu>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    New,
    Bound,
    Listening,
    /// It waits for some network namespace to have its destination.
    Resolving,
    AddressResolved,
    RouteResolved,
    /// It has sent or received a request, and has a [`Session`].
    InSession,
}

/// A connection, and where its messages go.
pub struct Session<Peer> {
    /// There is none while nothing has the port that the client asked for.
    pub peer: Option<Peer>,
    /// The client's identifier, which names the connection in messages.
    pub client: Id,
    pub is_client: bool,
    pub connection: Connection,
    /// The client's request, until it is answered.
    pub request: Option<Box<Request>>,
}

/// A REQ, kept so that it can be sent again if it finds no listener.
pub struct Request {
    pub service: Service,
    pub body: Body,
    pub first_sent: Instant,
}

impl<Peer> Endpoint<Peer> {
    pub fn new(space: PortSpace, kind: QpType) -> Self {
        Self {
            space,
            kind,
            phase: Phase::New,
            source: None,
            destination: None,
            nic_port: None,
            peer_port: None,
            device: None,
            session: None,
            timer: None,
            traffic_class: 0,
            reuse_address: false,
            ipv6_only: false,
            ack_timeout: None,
            mtu: None,
        }
    }

    /// The server's end of a request that this listener has taken.
    pub fn for_request(
        &self,
        service: &Service,
        (nic_port, peer_port): (DevicePort, PortAddress),
        session: Session<Peer>,
    ) -> Self {
        Self {
            phase: Phase::InSession,
            source: Some(service.server),
            destination: Some(service.client),
            nic_port: Some(nic_port),
            peer_port: Some(peer_port),
            session: Some(session),
            traffic_class: service.traffic_class,
            ack_timeout: self.ack_timeout,
            mtu: Some(service.mtu),
            ..Self::new(self.space, self.kind)
        }
    }

    pub fn peer(&self) -> Option<Peer>
    where
        Peer: Copy,
    {
        self.session.as_ref()?.peer
    }

    /// Its connection, if that is iWARP on this host. With no TCP stream between its QPs, the
    /// manager must end them together.
    pub fn local_iwarp(&self) -> Option<&Connection> {
        let (nic_port, destination) = self.nic_port.zip(self.destination)?;
        let is_one = nic_port.link == Link::Iwarp && !path::is_remote(nic_port, destination);
        self.session.as_ref().filter(|_| is_one).map(|session| &session.connection)
    }

    pub fn expect(&self, phases: &[Phase], action: &str) -> Result<()> {
        if phases.contains(&self.phase) { Ok(()) } else { Err(self.wrong_state(action)) }
    }

    pub fn set(&mut self, setting: Setting) -> Result<()> {
        match setting {
            Setting::TypeOfService(class) => self.traffic_class = class,
            Setting::ReuseAddress(reuse) => {
                if !reuse || self.phase == Phase::Listening {
                    self.expect(&[Phase::New], "change whether the address is shared")?;
                }
                self.reuse_address = reuse;
            }
            Setting::Ipv6Only(only) => {
                self.expect(&[Phase::New, Phase::Bound], "change the address families")?;
                self.ipv6_only = only;
            }
            Setting::AckTimeout(timeout) => {
                let kind = self.kind;
                ensure!(matches!(kind, QpType::Rc | QpType::XrcSend), "{kind} has no ACK timeout");
                ensure!(timeout <= 31, "the ACK timeout is {timeout}, but must be from 0 to 31");
                self.ack_timeout = Some(timeout);
            }
            Setting::Device(guid) => {
                self.expect(&[Phase::New], "choose the device")?;
                self.device = Some(guid);
            }
        }
        Ok(())
    }

    /// Whether, listening at `own`, it answers for `address`. Linux takes a loopback address for a
    /// wildcard. Here that does not open it to a client that `is_remote`, on another host.
    pub fn answers(&self, own: Address, address: Address, is_remote: bool) -> bool {
        match covers_others(own, address) && (own.is_wildcard() || !is_remote) {
            true => own.is_like(address) || !self.keeps_to_family(own),
            false => own.host() == address.host(),
        }
    }

    /// The errno of binding it to `own`, if that clashes with `other`, which has the same port at
    /// `theirs` (Linux's `cma_check_port`).
    pub fn clash(&self, own: Address, other: &Self, theirs: Address) -> Option<i32> {
        if self.keeps_to_family(own) && other.keeps_to_family(theirs) && !own.is_like(theirs) {
            None
        } else if covers_others(own, theirs) || covers_others(theirs, own) {
            Some(libc::EADDRNOTAVAIL)
        } else {
            (own.host() == theirs.host()).then_some(libc::EADDRINUSE)
        }
    }

    fn keeps_to_family(&self, own: Address) -> bool {
        self.ipv6_only || own.as_ip().is_some_and(|ip| ip.is_ipv4())
    }

    /// Whether, as a listener, it takes queue pairs of the client's `kind`.
    pub fn pairs_with(&self, kind: QpType) -> bool {
        match kind {
            QpType::XrcSend => self.kind == QpType::XrcRecv,
            QpType::XrcRecv => self.kind == QpType::XrcSend,
            kind => self.kind == kind,
        }
    }

    /// Its port and its local address, which a wildcard lacks.
    pub fn attached(&self, action: &str) -> Result<(DevicePort, Address)> {
        self.nic_port.zip(self.source).ok_or_else(|| {
            Error::invalid(format!(
                "cannot {action}: the id has no device until it resolves an address, or binds one \
                 that is neither a wildcard nor loopback"
            ))
        })
    }

    /// Takes the way to `destination`. It keeps the port number that it is bound to.
    pub fn resolve(&mut self, destination: Address, way: Resolution) {
        self.source = self.source.map(|bound| way.source.with_port(bound.port()));
        (self.nic_port, self.peer_port) = (Some(way.nic_port), Some(way.peer_port));
        (self.phase, self.destination) = (Phase::AddressResolved, Some(destination));
    }

    /// Its own end of the path.
    pub fn port_address(&self) -> Option<PortAddress> {
        Some(PortAddress::local(self.nic_port?, self.source?))
    }

    pub fn route(&self) -> Route {
        let attach = |(nic_port, source)| path::attachment(nic_port, source, self.peer_port);
        let ends = self.nic_port.zip(self.peer_port).filter(|_| self.phase >= Phase::RouteResolved);
        Route {
            source: self.source,
            destination: self.destination,
            attachment: self.nic_port.zip(self.source).map(attach),
            path: ends.map(|(own, peer)| {
                path::record(own, peer, self.mtu.unwrap_or(own.mtu()), self.traffic_class)
            }),
        }
    }

    /// The addresses and path of its REQ.
    pub fn service(&self) -> Result<Service> {
        let (Phase::RouteResolved, Some(nic_port), Some(client), Some(server)) =
            (self.phase, self.nic_port, self.source, self.destination)
        else {
            return Err(self.wrong_state("connect"));
        };
        // As with TCP, a wildcard means this host.
        let server = if server.is_wildcard() { client.with_port(server.port()) } else { server };
        let &Self { space, kind, traffic_class, .. } = self;
        Ok(Service { space, kind, client, server, traffic_class, mtu: nic_port.mtu() })
    }

    /// How to reach the datagram service that answered with `qp`.
    pub fn datagram_destination(&self, qp: QpNumber) -> Option<Destination> {
        let path = path::vector(self.nic_port?, self.source?, self.peer_port, self.traffic_class);
        Some(Destination { path, qp, qkey: path::qkey(self.space) })
    }

    pub fn qp_attributes(&self, state: QpState) -> Result<(QpAttributes, QpMask)> {
        let (nic_port, source) = self.attached("ready a QP")?;
        let connection = self.session.as_ref().map(|session| &session.connection);
        let (from, agreed) = match state {
            QpState::Init => (QpState::Reset, QpAttributes::default()),
            QpState::Rtr => (QpState::Init, self.agreed()?),
            QpState::Rts => (QpState::Rtr, self.agreed()?),
            _ => {
                return Err(Error::invalid(format!(
                    "only INIT, RTR and RTS have attributes, not {state}"
                )));
            }
        };
        let path = path::vector(nic_port, source, self.peer_port, self.traffic_class);
        // iWARP has no PSNs.
        let psn = |psn| if nic_port.link == Link::Iwarp { Psn(0) } else { psn };
        let attributes = QpAttributes {
            state,
            send_psn: psn(agreed.send_psn),
            recv_psn: psn(agreed.recv_psn),
            port: path.port,
            path,
            path_mtu: self.mtu.unwrap_or(nic_port.mtu()),
            qkey: path::qkey(self.space),
            access: connection.map_or(Access::empty(), Connection::access),
            timeout: self.ack_timeout.unwrap_or(path::PACKET_LIFETIME + 1),
            ..agreed
        };
        let required = Transition::between(self.kind, from, state).map(|step| step.required);
        Ok((attributes, QpMask::STATE | required.unwrap_or_default()))
    }

    fn agreed(&self) -> Result<QpAttributes> {
        match &self.session {
            _ if self.kind == QpType::Ud => Ok(QpAttributes::default()),
            Some(session) => session.connection.attributes(),
            None => Err(self.wrong_state("ready a QP to send or receive")),
        }
    }

    fn wrong_state(&self, action: &str) -> Error {
        let situation = match self.phase {
            Phase::New => "has no address yet",
            Phase::Bound => "is bound, and has resolved no address",
            Phase::Listening => "is listening",
            Phase::Resolving => "is resolving an address",
            Phase::AddressResolved => "has resolved an address, but no route",
            Phase::RouteResolved => "has resolved a route, and has not connected",
            Phase::InSession => "has been used for a connection",
        };
        Error::invalid(format!("cannot {action}: the id {situation}"))
    }
}

/// Whether `own` stands for `address` too. Two IPv4 loopback addresses stay apart, because they
/// name different ports of this host.
fn covers_others(own: Address, address: Address) -> bool {
    let are_ports = own.is_loopback() && address.is_loopback() && own.is_like(address);
    own.is_any() && !(are_ports && own.host() != address.host())
}
