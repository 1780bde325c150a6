//! A datagram socket: a UDP socket that finds peers, and a UD QP that then carries the data.
//!
//! The first datagrams to a peer go by UDP, each with this socket's QP number. The peer answers with
//! its own, and from then on both use their QPs.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use adverb_sys::fork::PrivateFd;
use adverb_sys::span::Span;
use adverb_verbs::cm::{self, Address, Attachment, Channel, Id, Path, PortSpace, Route};
use adverb_verbs::{
    AddressVector, AhId, Destination, Error, GidType, GlobalRoute, LinkLayer, Operation, QpNumber,
    QpType, Result, Token,
};
use libc::{POLLIN, POLLOUT};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::device::Device;
use crate::options::{self, Options};
use crate::queue::{Queue, Sizes};
use crate::stack::{RESOLVE_TIMEOUT, Stack};
use crate::wire::{Introduction, parse_ud, ud_header};
use crate::{routine, would_block};

/// The most bytes in a datagram, with its header.
const LONGEST: usize = 2048;
const GRH: usize = 40;

pub struct Datagram {
    stack: &'static Stack,
    token: Token,
    udp: PrivateFd,
    peers: HashMap<SocketAddr, Peer>,
    /// One for each port that it has used.
    endpoints: Vec<Endpoint>,
    arrived: VecDeque<(SocketAddr, Vec<u8>)>,
}

struct Endpoint {
    queue: Queue,
    /// The GUID of its device, and the number of its port.
    port: (u64, u8),
}

struct Peer {
    endpoint: usize,
    /// This socket's address, as that peer sees it.
    source: SocketAddr,
    mtu: usize,
    ah: Ah,
    /// Its QP, once it has introduced itself.
    qp: Option<QpNumber>,
}

struct Ah(Arc<Device>, AhId);

impl Datagram {
    pub fn new(stack: &'static Stack, token: Token, family: AddressFamily) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let udp = PrivateFd::open(|| net::socket_with(family, SocketType::DGRAM, flags, None));
        let udp = udp.map_err(system)?;
        stack.watch(&udp, token)?;
        let (peers, endpoints, arrived) = Default::default();
        Ok(Self { stack, token, udp, peers, endpoints, arrived })
    }

    /// Its UDP socket, which holds its addresses and most of its options.
    pub fn udp(&self) -> impl AsFd {
        &self.udp
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        net::bind(&self.udp, &address).map_err(system)
    }

    pub fn connect(&mut self, peer: SocketAddr, options: &Options) -> Result<()> {
        net::connect(&self.udp, &peer).map_err(system)?;
        self.find(peer, options)
    }

    /// Its own address and its peer's.
    pub fn addresses(&self) -> Result<[Option<SocketAddr>; 2]> {
        let ends = [net::getsockname(&self.udp).ok(), net::getpeername(&self.udp).ok().flatten()];
        Ok(ends.map(|end| end?.try_into().ok()))
    }

    /// Sends to a peer, or to the one that it is connected to.
    pub fn send(
        &mut self,
        payload: &[u8],
        to: Option<SocketAddr>,
        options: &Options,
    ) -> Result<()> {
        let connected = || self.addresses().ok()?[1];
        let to = to.or_else(connected).ok_or_else(|| routine(libc::EDESTADDRREQ))?;
        self.find(to, options)?;
        self.progress(options);
        let peer = &self.peers[&to];
        let (mut message, most) = (ud_header(peer.source), peer.mtu.min(LONGEST));
        if message.len() + payload.len() > most {
            let reason = format!("a datagram holds at most {} bytes here", most - message.len());
            return Err(Error::new(libc::EMSGSIZE, reason));
        }
        let Some(qp) = peer.qp else { return self.introduce(to, Some(payload)) };
        let endpoint = &mut self.endpoints[peer.endpoint];
        if !endpoint.has_room() {
            return Err(would_block());
        }
        message.extend(payload);
        let to = Destination::Datagram { ah: peer.ah.1, qp, qkey: cm::Destination::UDP_QKEY };
        endpoint.queue.post(Operation::Send, Span::from(&mut message[..]), to)
    }

    /// The next datagram and its source.
    pub fn receive(&mut self, peek: bool, options: &Options) -> Result<(SocketAddr, Vec<u8>)> {
        if self.arrived.is_empty() {
            self.progress(options);
        }
        let next = if peek { self.arrived.front().cloned() } else { self.arrived.pop_front() };
        next.ok_or_else(would_block)
    }

    /// The events of `poll` that it has.
    pub fn readiness(&mut self, options: &Options) -> i16 {
        self.progress(options);
        let writable = if self.endpoints.iter().all(Endpoint::has_room) { POLLOUT } else { 0 };
        writable | if self.arrived.is_empty() { 0 } else { POLLIN }
    }

    /// Whether every send has completed.
    pub fn is_drained(&mut self, options: &Options) -> bool {
        self.progress(options);
        self.queues().all(|queue| queue.is_idle())
    }

    pub fn queues(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.endpoints.iter_mut().map(|endpoint| &mut endpoint.queue)
    }

    /// Takes what has come to the UDP socket.
    pub fn take_introductions(&mut self, options: &Options) {
        let mut bytes = [0; 2 * LONGEST];
        while let Ok((length, _, from)) = net::recvfrom(&self.udp, &mut bytes, RecvFlags::empty()) {
            let from = from.and_then(|from| SocketAddr::try_from(from).ok());
            if let Some((from, introduction)) = from.zip(Introduction::parse(&bytes[..length]))
                && let Err(error) = self.meet(from, &introduction, options)
            {
                log::warn!("an rsocket has dropped a datagram from {from}: {error}");
            }
        }
    }

    fn meet(
        &mut self,
        from: SocketAddr,
        hello: &Introduction<'_>,
        options: &Options,
    ) -> Result<()> {
        self.find(from, options)?;
        self.peers.entry(from).and_modify(|peer| peer.qp = Some(hello.qp));
        let Some(payload) = hello.payload else { return Ok(()) };
        keep(&mut self.arrived, from, payload, options);
        self.introduce(from, None)
    }

    fn introduce(&self, to: SocketAddr, payload: Option<&[u8]>) -> Result<()> {
        let peer = &self.peers[&to];
        let qp = self.endpoints[peer.endpoint].queue.number();
        let bytes = Introduction { qp, payload }.to_bytes(peer.source.ip());
        match net::sendto(&self.udp, &bytes, SendFlags::empty(), &to) {
            // A full socket loses the datagram, as a full link would.
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(error) => Err(system(error)),
        }
    }

    fn progress(&mut self, options: &Options) {
        for endpoint in &mut self.endpoints {
            // A datagram that fails is lost, and the NIC has said why.
            let _ = endpoint.queue.poll(|completion, slot| {
                let mut bytes = [0; LONGEST];
                let bytes = &mut bytes[..(completion.length as usize).saturating_sub(GRH)];
                slot.part(GRH, bytes.len()).read(bytes);
                if let Some((from, payload)) = parse_ud(bytes) {
                    keep(&mut self.arrived, from, payload, options);
                }
            });
        }
    }

    /// Finds the path to a peer, the first time, and makes a QP on its port.
    fn find(&mut self, address: SocketAddr, options: &Options) -> Result<()> {
        if self.peers.contains_key(&address) {
            return Ok(());
        }
        let channel = self.stack.new_channel()?;
        let id = channel.create_id(Token::default(), PortSpace::Udp, QpType::Ud)?;
        let Route { source, attachment: Some(attachment), path: Some(path), .. } =
            resolve(&*channel, id, address)?
        else {
            return Err(routine(libc::EHOSTUNREACH));
        };
        let (device, port) =
            (self.stack.device(attachment.guid)?, (attachment.guid, attachment.port));
        let endpoint = self.endpoints.iter().position(|it| it.port == port);
        let endpoint = endpoint.unwrap_or(self.endpoints.len());
        if endpoint == self.endpoints.len() {
            let queue =
                Queue::new(device.clone(), QpType::Ud, sizes(&device, options), self.token)?;
            queue.prepare(&*channel, id)?;
            self.endpoints.push(Endpoint { queue, port });
        }
        let ah =
            device.context.create_ah(device.pd, &address_vector(&device, &attachment, &path)?)?;
        let (ah, mtu) = (Ah(device, ah), path.mtu.bytes() as usize);
        let source = self.source(source.and_then(Address::as_ip))?;
        self.peers.insert(address, Peer { endpoint, source, mtu, ah, qp: None });
        Ok(())
    }

    /// Its address, which it binds if need be. `routed` stands in for a wildcard.
    fn source(&self, routed: Option<SocketAddr>) -> Result<SocketAddr> {
        let own = || self.addresses()?[0].ok_or_else(|| routine(libc::EAFNOSUPPORT));
        if own()?.port() == 0 {
            self.bind(own()?)?;
        }
        let own = own()?;
        let routed = routed.filter(|_| own.ip().is_unspecified());
        Ok(routed.map_or(own, |routed| (routed.ip(), own.port()).into()))
    }
}

impl Endpoint {
    /// A datagram that does not fit before the end of the ring also uses up that end.
    fn has_room(&self) -> bool {
        self.queue.free_wqes() > 0 && self.queue.free_bytes() >= 2 * LONGEST
    }
}

impl Drop for Ah {
    fn drop(&mut self) {
        let _ = self.0.context.destroy_ah(self.1);
    }
}

/// How many datagrams wait for the program before more are dropped.
fn depth(options: &Options) -> u32 {
    options.number(options::RQ_SIZE).min(options.number(options::RECEIVE_BUFFER) / LONGEST as u32)
}

fn keep(
    arrived: &mut VecDeque<(SocketAddr, Vec<u8>)>,
    from: SocketAddr,
    payload: &[u8],
    options: &Options,
) {
    if arrived.len() < depth(options) as usize {
        arrived.push_back((from, payload.to_vec()));
    }
}

fn sizes(device: &Device, options: &Options) -> Sizes {
    let most = device.attributes.max_qp_wr;
    Sizes {
        sends: options.number(options::SQ_SIZE).min(most),
        inline: options.number(options::INLINE),
        send_ring: options.number(options::SEND_BUFFER) as usize,
        receives: depth(options).min(most),
        slot: GRH + LONGEST,
        exposed: 0,
    }
}

/// Waits for an address and then its route to be resolved.
fn resolve(channel: &dyn Channel, id: Id, address: SocketAddr) -> Result<Route> {
    let outcome = || loop {
        if let Some(event) = channel.try_next()? {
            return event.outcome();
        }
        let mut fds = [PollFd::from_borrowed_fd(channel.as_fd(), PollFlags::IN)];
        retry_on_intr(|| poll(&mut fds, None)).map_err(system)?;
    };
    channel.resolve_address(id, None, address.into(), RESOLVE_TIMEOUT)?;
    outcome()?;
    channel.resolve_route(id, RESOLVE_TIMEOUT)?;
    outcome()?;
    channel.route(id)
}

fn address_vector(device: &Device, ends: &Attachment, path: &Path) -> Result<AddressVector> {
    let port = device.provider.port(ends.port)?;
    let mut global = None;
    if port.link_layer == LinkLayer::Ethernet {
        let entry = |index| Some((index, device.provider.gid(ends.port, index).ok()??));
        let sources =
            (0..port.gid_table_len).filter_map(entry).filter(|it| it.1.gid == ends.source);
        let best = sources.min_by_key(|(_, entry)| entry.kind != GidType::RoceV2);
        let absent =
            || Error::new(libc::EADDRNOTAVAIL, format!("the port has no GID {}", ends.source));
        global = Some(GlobalRoute {
            destination: ends.destination,
            source_index: best.ok_or_else(absent)?.0 as u8,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
        });
    }
    let (lid, service_level) = (path.destination, path.service_level);
    Ok(AddressVector { port: ends.port, lid, global, service_level, ..AddressVector::default() })
}

/// The UDP socket's failures are those of any socket.
fn system(errno: Errno) -> Error {
    routine(errno.raw_os_error())
}
