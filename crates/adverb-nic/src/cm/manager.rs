//! The identifiers of one process: their addresses, their ports and their connections.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use adverb_verbs::cm::{
    Address, Destination, Event, EventKind, Id, Parameters, PortSpace, RejectReason, Route,
};
use adverb_verbs::{
    Error, Psn, QpAttributes, QpMask, QpNumber, QpState, QpType, Result, Token, ensure,
};

use super::connection::{Connection, Report, Step, rejection};
use super::endpoint::{Endpoint, Phase, Request, Session};
use super::message::{Body, Message, Offer, Service};
use super::network::{Input, Network};
use super::path::{self, PortAddress};
use super::resolver::{Resolution, Resolver};
use crate::fabric::namespace::{Port, Taken};
use crate::limits::MAX_OBJECTS;

/// Linux's default range.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

/// Twice a packet's lifetime (section 12.9.8.4).
const TIMEWAIT: Duration = Duration::from_nanos(4096 << (path::PACKET_LIFETIME + 1));

/// How long a request waits for a listener to appear. Hardware takes milliseconds to resolve a
/// route, and programs such as perftest count on their server's starting to listen meanwhile.
const GRACE: Duration = Duration::from_millis(250);
const SHORTEST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub struct Manager<N: Network> {
    pub network: N,
    pub resolver: Resolver,
    endpoints: HashMap<Id, Endpoint<N::Peer>>,
    last_id: Id,
    /// The ports that it has claimed, and who is bound to each.
    ports: HashMap<Port, Vec<Id>>,
    /// The server's end of each connection, by its client.
    servers: HashMap<(N::Peer, Id), Id>,
    /// An identifier has one at most.
    timers: BTreeMap<(Instant, Id), Timer>,
    notices: VecDeque<Notice>,
}

/// Where a REQ came from: its manager, and on a fabric its port.
type Sender<N> = (<N as Network>::Peer, Option<PortAddress>);

enum Timer {
    /// No network namespace had the destination.
    RetryResolution(Box<Query>),
    /// A REQ that found no listener is to be sent again.
    RetryRequest,
    /// The TimeWait state is over.
    Timewait,
}

/// An address that is being resolved.
#[derive(Clone, Copy)]
struct Query {
    destination: Address,
    way: Resolution,
    started: Instant,
    timeout: Duration,
}

/// An event for the program, before [`events`](super::events) gives it its token.
#[derive(Debug)]
pub struct Notice {
    /// Whose event it is: for a request, the listener's.
    pub to: Id,
    pub event: Event,
}

impl<N: Network> Manager<N> {
    pub fn new(network: N) -> Self {
        Self {
            network,
            resolver: Resolver::default(),
            endpoints: HashMap::new(),
            last_id: Id(0),
            ports: HashMap::new(),
            servers: HashMap::new(),
            timers: BTreeMap::new(),
            notices: VecDeque::new(),
        }
    }

    pub fn create(&mut self, space: PortSpace, kind: QpType) -> Result<Id> {
        self.insert(Endpoint::new(space, kind))
    }

    pub fn destroy(&mut self, id: Id) {
        self.close_connection(id);
        self.unbind(id);
        if let Some(due) = self.endpoints.remove(&id).and_then(|endpoint| endpoint.timer) {
            self.timers.remove(&(due, id));
        }
    }

    /// Ends the connections on the device with this index, and tells their identifiers that it is gone.
    pub fn remove_device(&mut self, index: u8) {
        let attached = self.endpoints.iter().filter(|(_, endpoint)| {
            endpoint.nic_port.is_some_and(|nic_port| nic_port.id.device() == index)
        });
        for id in BTreeSet::from_iter(attached.map(|(&id, _)| id)) {
            self.close_connection(id);
            self.notify(id, EventKind::DeviceRemoved);
        }
    }

    /// Ends the iWARP connection between these QPs, of which the first is this process's.
    pub fn disconnect_qp(&mut self, qps: [QpNumber; 2]) {
        let found = self.endpoints.iter().find(|(_, endpoint)| {
            endpoint.local_iwarp().is_some_and(|it| it.is_open() && it.qps() == qps)
        });
        if let Some((&id, _)) = found {
            // It has a connection, so this cannot fail.
            _ = self.act(id, |connection| Ok(connection.disconnect()));
        }
    }

    pub fn endpoint(&mut self, id: Id) -> Result<&mut Endpoint<N::Peer>> {
        self.endpoints.get_mut(&id).ok_or_else(|| unknown(id))
    }

    pub fn route(&self, id: Id) -> Result<Route> {
        Ok(self.endpoints.get(&id).ok_or_else(|| unknown(id))?.route())
    }

    pub fn qp_attributes(&self, id: Id, state: QpState) -> Result<(QpAttributes, QpMask)> {
        self.endpoints.get(&id).ok_or_else(|| unknown(id))?.qp_attributes(state)
    }

    /// The next event for the program. Any call or message may queue some.
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// When [`expire`](Self::expire) next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.keys().next().map(|&(deadline, _)| deadline)
    }

    pub fn expire(&mut self) {
        let now = self.network.now();
        while let Some(entry) = self.timers.first_entry().filter(|entry| entry.key().0 <= now) {
            match entry.remove_entry() {
                ((_, id), Timer::RetryResolution(query)) => {
                    let is_known = self.is_known(query.destination, &query.way) == Ok(true);
                    self.continue_query(id, query, is_known);
                }
                ((_, id), Timer::RetryRequest) => self.send_request(id),
                ((_, id), Timer::Timewait) => self.notify(id, EventKind::TimewaitExit),
            }
        }
    }

    /// Whether it remembers nothing of any identifier.
    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.endpoints.is_empty()
            && self.ports.is_empty()
            && self.servers.is_empty()
            && self.timers.is_empty()
    }

    pub fn bind(&mut self, id: Id, address: Address) -> Result<()> {
        let endpoint = self.endpoint(id)?;
        endpoint.expect(&[Phase::New], "bind")?;
        let Endpoint { space, reuse_address: shared, device, .. } = *endpoint;
        let nic_port = self.resolver.bind(&self.network, address, device)?;
        let port = match address.port() {
            0 => self.claim_any(space, address)?,
            port if self.ports.contains_key(&(space, port)) => {
                self.check_free(id, address, shared).map(|()| port)?
            }
            port => match self.network.claim((space, port), address.is_any())? {
                Ok(()) => port,
                Err(Taken { on_any_address }) => {
                    let is_any = on_any_address || address.is_any();
                    let errno = if is_any { libc::EADDRNOTAVAIL } else { libc::EADDRINUSE };
                    return Err(in_use(
                        errno,
                        format!("another process has port {port} in {space}"),
                    ));
                }
            },
        };
        self.ports.entry((space, port)).or_default().push(id);
        let endpoint = self.endpoint(id)?;
        (endpoint.phase, endpoint.source) = (Phase::Bound, Some(address.with_port(port)));
        endpoint.nic_port = nic_port;
        Ok(())
    }

    pub fn listen(&mut self, id: Id) -> Result<()> {
        let Some(address) = self.endpoint(id)?.source else {
            self.bind(id, Address::Ip(([0; 4], 0).into()))?;
            return self.listen(id);
        };
        self.endpoint(id)?.expect(&[Phase::Bound], "listen")?;
        self.check_free(id, address, false)?;
        let Endpoint { space, ipv6_only, device, .. } = *self.endpoint(id)?;
        if let (PortSpace::Tcp, Address::Ip(address)) = (space, address) {
            (self.resolver.ports_of(device))
                .try_for_each(|nic_port| self.network.listen(nic_port.id, address, ipv6_only))
                .inspect_err(|_| self.network.stop_listening(address))?;
        }
        let endpoint = self.endpoint(id)?;
        (endpoint.phase, endpoint.reuse_address) = (Phase::Listening, false);
        Ok(())
    }

    pub fn resolve_address(
        &mut self,
        id: Id,
        source: Option<Address>,
        destination: Address,
        timeout: Duration,
    ) -> Result<()> {
        let endpoint = self.endpoint(id)?;
        endpoint.expect(&[Phase::New, Phase::Bound], "resolve an address")?;
        let wanted = endpoint.source.or(source).unwrap_or(destination.wildcard());
        ensure!(wanted.is_like(destination), "{wanted} and {destination} differ in family");
        let (unbound, device) = (endpoint.phase == Phase::New, endpoint.device);
        let way = self.resolver.resolve(&self.network, wanted, destination, device)?;
        let is_known = self.is_known(destination, &way)?;
        if !is_known && destination.as_ip().and_then(|it| self.network.source_for(it)).is_none() {
            let reason = format!("{}, and there is no route to it", stray(destination));
            return Err(Error::new(libc::ENETUNREACH, reason));
        }
        if unbound {
            self.bind(id, wanted)?;
        }
        self.endpoint(id)?.phase = Phase::Resolving;
        let query = Query { destination, way, started: self.network.now(), timeout };
        self.continue_query(id, query.into(), is_known);
        Ok(())
    }

    pub fn resolve_route(&mut self, id: Id) -> Result<()> {
        let endpoint = self.endpoint(id)?;
        endpoint.expect(&[Phase::AddressResolved], "resolve a route")?;
        let (nic_port, _) = endpoint.attached("resolve a route")?;
        match self.network.check_is_up(nic_port.id) {
            Ok(()) => {
                self.endpoint(id)?.phase = Phase::RouteResolved;
                self.notify(id, EventKind::RouteResolved);
            }
            Err(down) => {
                log::warn!("a route was not resolved: {down}");
                self.report(id, EventKind::RouteError, -down.errno());
            }
        }
        Ok(())
    }

    /// The multicast group that the identifier would join. Attaching a queue pair does the rest.
    pub fn group(&mut self, id: Id, group: Address) -> Result<Destination> {
        let random = self.network.random();
        let endpoint = self.endpoint(id)?;
        let ((nic_port, source), kind) = (endpoint.attached("join a group")?, endpoint.kind);
        endpoint.expect(&[Phase::Bound, Phase::AddressResolved], "join a group")?;
        ensure!(kind == QpType::Ud, "only UD can join a multicast group, not {kind}");
        path::group(nic_port, endpoint.space, source, group, random)
    }

    pub fn connect(&mut self, id: Id, terms: &Parameters) -> Result<()> {
        let service = self.endpoint(id)?.service()?;
        let (connection, body) = Connection::request(service, terms, self.psn())?;
        let request = Some(Box::new(Request { service, body, first_sent: self.network.now() }));
        let endpoint = self.endpoint(id)?;
        endpoint.phase = Phase::InSession;
        endpoint.session =
            Some(Session { peer: None, client: id, is_client: true, connection, request });
        self.send_request(id);
        Ok(())
    }

    pub fn connection(&mut self, id: Id) -> Result<&mut Connection> {
        // Programs disconnect whatever they have as they clean up.
        let idle = || Error::invalid("the id has neither sent nor received a request").routine();
        Ok(&mut self.endpoint(id)?.session.as_mut().ok_or_else(idle)?.connection)
    }

    /// Applies one of the program's calls to the identifier's connection.
    pub fn act(
        &mut self,
        id: Id,
        action: impl FnOnce(&mut Connection) -> Result<Step>,
    ) -> Result<()> {
        let step = action(self.connection(id)?)?;
        self.apply(id, step);
        Ok(())
    }

    pub fn receive(&mut self, peer: N::Peer, input: Input) {
        if let Input::Message(message) = input {
            return self.on_message(peer, message);
        }
        let affected = self.endpoints.iter().filter(|(_, endpoint)| endpoint.peer() == Some(peer));
        for id in BTreeSet::from_iter(affected.map(|(&id, _)| id)) {
            match input {
                Input::TimedOut => self.time_out(id),
                _ => self.lose_peer(id, RejectReason::CONSUMER),
            }
        }
    }

    /// The peer of each connection, or request for one.
    pub fn peers(&self) -> impl Iterator<Item = N::Peer> {
        self.endpoints.values().filter_map(Endpoint::peer)
    }

    /// Numbers are not reused until they wrap, so a late message cannot reach a newer identifier.
    fn insert(&mut self, endpoint: Endpoint<N::Peer>) -> Result<Id> {
        if self.endpoints.len() >= MAX_OBJECTS as usize {
            return Err(Error::exhausted(format!("a process may have {MAX_OBJECTS} ids")));
        }
        self.last_id.0 = self.last_id.0.wrapping_add(1);
        while self.endpoints.contains_key(&self.last_id) {
            self.last_id.0 = self.last_id.0.wrapping_add(1);
        }
        self.endpoints.insert(self.last_id, endpoint);
        Ok(self.last_id)
    }

    fn set_timer(&mut self, id: Id, due: Instant, timer: Timer) {
        let Some(endpoint) = self.endpoints.get_mut(&id) else { return };
        if let Some(earlier) = endpoint.timer.replace(due) {
            self.timers.remove(&(earlier, id));
        }
        self.timers.insert((due, id), timer);
    }

    fn notify(&mut self, id: Id, kind: EventKind) {
        self.report(id, kind, 0);
    }

    fn report(&mut self, id: Id, kind: EventKind, status: i32) {
        let event = Event { status, ..Event::new(kind, id, Token::default()) };
        self.notices.push_back(Notice { to: id, event });
    }

    fn listener(&self, service: &Service, is_remote: bool) -> Option<(Id, &Endpoint<N::Peer>)> {
        let (port, asked) = ((service.space, service.server.port()), service.server);
        let listeners = || self.bound_to(port).filter(|(.., it)| it.phase == Phase::Listening);
        let found = listeners().find(|(_, own, it)| it.answers(*own, asked, is_remote));
        if let (None, Some((_, own, _))) = (found, listeners().next()) {
            log::warn!("a client asked for {asked}, but the listener is bound to {own}");
        }
        found.map(|(id, _, endpoint)| (id, endpoint))
    }

    fn unbind(&mut self, id: Id) {
        let Some(Endpoint { space, source: Some(source), phase, .. }) = self.endpoints.get(&id)
        else {
            return;
        };
        if let (PortSpace::Tcp, Phase::Listening, Address::Ip(address)) = (space, phase, source) {
            self.network.stop_listening(*address);
        }
        let port = (*space, source.port());
        let Some(users) = self.ports.get_mut(&port) else { return };
        users.retain(|&user| user != id);
        if users.is_empty() {
            self.ports.remove(&port);
            self.network.release(port);
        }
    }

    fn bound_to(&self, port: Port) -> impl Iterator<Item = (Id, Address, &Endpoint<N::Peer>)> {
        self.ports.get(&port).into_iter().flatten().filter_map(|id| {
            let endpoint = self.endpoints.get(id)?;
            Some((*id, endpoint.source?, endpoint))
        })
    }

    /// Checks that no other identifier has `address`, unless both set `REUSEADDR` (`shared`).
    fn check_free(&self, id: Id, address: Address, shared: bool) -> Result<()> {
        let endpoint = &self.endpoints[&id];
        let mut rivals = self
            .bound_to((endpoint.space, address.port()))
            .filter(|&(user, _, other)| user != id && !(shared && other.reuse_address));
        rivals.try_for_each(|(_, theirs, other)| match endpoint.clash(address, other, theirs) {
            Some(errno) => Err(in_use(errno, format!("another id is bound to {theirs}"))),
            None => Ok(()),
        })
    }

    fn claim_any(&self, space: PortSpace, address: Address) -> Result<u16> {
        let start = self.network.random() as usize % EPHEMERAL_PORTS.len();
        for port in EPHEMERAL_PORTS.skip(start).chain(EPHEMERAL_PORTS.take(start)) {
            if !self.ports.contains_key(&(space, port))
                && self.network.claim((space, port), address.is_any())?.is_ok()
            {
                return Ok(port);
            }
        }
        let (first, last) = EPHEMERAL_PORTS.into_inner();
        Err(Error::new(libc::EADDRNOTAVAIL, format!("ports {first} to {last} are all in use")))
    }

    /// Whether `destination` may be anyone's. Only a request shows whether another host is there.
    fn is_known(&self, destination: Address, way: &Resolution) -> Result<bool> {
        let Address::Ip(address) = destination else { return Ok(true) };
        Ok(way.nic_port.interface.is_some()
            || destination.is_any()
            || address.ip().is_multicast()
            || self.network.is_local(address)
            || self.network.is_neighbour(address)?)
    }

    /// Reports the address resolved, or looks again later, as Linux waits for an answer to ARP.
    fn continue_query(&mut self, id: Id, query: Box<Query>, is_known: bool) {
        let (now, Query { destination, way, started, timeout }) = (self.network.now(), *query);
        let Some(endpoint) = self.endpoints.get_mut(&id) else { return };
        if is_known {
            endpoint.resolve(destination, way);
            self.notify(id, EventKind::AddressResolved);
        } else if let Some(pause) = next_pause(now - started, timeout) {
            self.set_timer(id, now + pause, Timer::RetryResolution(query));
        } else {
            log::warn!("an address was not resolved: {}", stray(destination));
            endpoint.phase = Phase::Bound;
            self.report(id, EventKind::AddressError, -libc::ETIMEDOUT);
        }
    }

    fn session(&mut self, id: Id) -> Option<&mut Session<N::Peer>> {
        self.endpoints.get_mut(&id)?.session.as_mut()
    }

    fn on_message(&mut self, from: N::Peer, message: Message) {
        let Message { client, from_client, sender, body } = message;
        if let Body::Req(service, offer) = body {
            return self.on_request((from, sender), client, &service, offer);
        }
        let id =
            if from_client { self.servers.get(&(from, client)).copied() } else { Some(client) };
        let Some(id) = id else { return };
        if let Some(session) = self
            .session(id)
            .filter(|session| session.peer == Some(from) && session.is_client != from_client)
        {
            if session.request.is_some() && matches!(body, Body::Rej(RejectReason::NO_LISTENER, _))
            {
                return self.on_no_listener(id);
            }
            session.request = None;
            let step = session.connection.receive(body);
            if let (Some(endpoint), Some(_)) = (self.endpoints.get_mut(&id), sender) {
                endpoint.peer_port = sender;
            }
            self.apply(id, step);
        }
    }

    /// Sends the DREQ or REJ of an identifier that is going away.
    fn close_connection(&mut self, id: Id) {
        let iwarp = self.endpoints.get(&id).and_then(Endpoint::local_iwarp);
        iwarp.filter(|it| it.is_open()).inspect(|it| self.network.flush_qp(it.qps()));
        let Some(Endpoint { session: Some(session), .. }) = self.endpoints.get_mut(&id) else {
            return;
        };
        if let (false, Some(peer)) = (session.is_client, session.peer) {
            self.servers.remove(&(peer, session.client));
        }
        let send = session.connection.close();
        self.take_step(id, Step { send, ..Step::default() });
    }

    fn send_request(&mut self, id: Id) {
        let Some(&mut Endpoint { session: Some(ref mut session), nic_port: Some(own), .. }) =
            self.endpoints.get_mut(&id)
        else {
            return;
        };
        let Some(request) = session.request.as_ref().filter(|_| session.connection.awaits_answer())
        else {
            return;
        };
        let mut ends = [own].into_iter().chain(self.resolver.named_by(request.service.server));
        if let Err(down) = ends.try_for_each(|nic_port| self.network.check_is_up(nic_port.id)) {
            log::warn!("a request to connect was lost: {down}");
            let step = session.connection.time_out();
            return self.apply(id, step);
        }
        let owner = self.network.locate(id, own, &request.service);
        session.peer = owner.inspect_err(|error| log::warn!("{error}")).unwrap_or(None);
        let send = Some(request.body.clone());
        if !self.take_step(id, Step { send, ..Step::default() }) {
            self.on_no_listener(id);
        }
    }

    /// Another host has not answered.
    fn time_out(&mut self, id: Id) {
        let Some(session) = self.session(id) else { return };
        if let Some(request) = session.request.take() {
            log::warn!(
                "a request to connect to {} got no answer: check the address and any firewall, \
                 and that a program there has the device open",
                request.service.server
            );
        }
        let step = session.connection.time_out();
        self.apply(id, step);
    }

    /// Tries again later, or gives up once [`GRACE`] is over.
    fn on_no_listener(&mut self, id: Id) {
        let now = self.network.now();
        let Some(session) = self.session(id) else { return };
        session.peer = None;
        let Some(Request { service, first_sent, .. }) = session.request.as_deref() else { return };
        if let Some(pause) = next_pause(now - *first_sent, GRACE) {
            return self.set_timer(id, now + pause, Timer::RetryRequest);
        }
        let Service { server, space, .. } = service;
        log::warn!(
            "a request to connect was rejected: nothing listens at {server} in {space}; check the \
             address and the port, and start the server first"
        );
        self.lose_peer(id, RejectReason::NO_LISTENER);
    }

    fn on_request(&mut self, from: Sender<N>, client: Id, service: &Service, offer: Offer) {
        if let Err(reason) = self.admit(from, client, service, offer)
            && let Ok(body) = rejection(service.kind == QpType::Ud, reason, &[])
        {
            // It fails only if the client has died.
            let _ = self
                .network
                .send(from.0, &Message { client, from_client: false, sender: None, body });
        }
    }

    /// Gives a REQ an identifier and tells its listener, or returns why not (section 12.6.7.2).
    fn admit(
        &mut self,
        (from, sender): Sender<N>,
        client: Id,
        service: &Service,
        offer: Offer,
    ) -> Result<(), RejectReason> {
        let (to, listener) =
            self.listener(service, sender.is_none()).ok_or(RejectReason::NO_LISTENER)?;
        let serving = self.resolver.serving(service.server, listener.device);
        let nic_port = listener.nic_port.or(serving).ok_or(RejectReason::NO_LISTENER)?;
        let peer_port = sender.unwrap_or(PortAddress::remote(nic_port.link, service.client));
        if peer_port.link != nic_port.link {
            let (client, theirs, own) = (service.client, peer_port.link, nic_port.link);
            log::warn!("{client} was refused: its link is {theirs}, but the server's is {own}");
            return Err(RejectReason::CONSUMER);
        }
        if !listener.pairs_with(service.kind) {
            return Err(RejectReason::CONSUMER);
        }
        let (connection, parameters) = Connection::requested(service.kind, offer, self.psn());
        let session =
            Session { peer: Some(from), client, is_client: false, connection, request: None };
        let id = self
            .insert(listener.for_request(service, (nic_port, peer_port), session))
            .map_err(|_| RejectReason::NO_RESOURCES)?;
        self.servers.insert((from, client), id);
        let event = Event { parameters, ..Event::new(EventKind::Request, id, Token::default()) };
        self.notices.push_back(Notice { to, event });
        Ok(())
    }

    fn apply(&mut self, id: Id, step: Step) {
        if !self.take_step(id, step) {
            self.lose_peer(id, RejectReason::CONSUMER);
        }
    }

    /// Ends a connection as a REJ from its peer would, and sends nothing.
    fn lose_peer(&mut self, id: Id, reason: RejectReason) {
        if let Some(Endpoint { kind, session: Some(session), .. }) = self.endpoints.get_mut(&id)
            && let Ok(body) = rejection(*kind == QpType::Ud, reason, &[])
        {
            let step = session.connection.receive(body);
            self.take_step(id, Step { send: None, ..step });
        }
    }

    /// Reports, sends and starts what `step` says. Returns false if its message could not be sent.
    fn take_step(&mut self, id: Id, step: Step) -> bool {
        let Some(endpoint @ Endpoint { session: Some(session), .. }) = self.endpoints.get(&id)
        else {
            return true;
        };
        if let Some(Report { kind, status, parameters }) = step.report {
            if let (EventKind::Disconnected, Some(connection)) = (kind, endpoint.local_iwarp()) {
                self.network.flush_qp(connection.qps());
            }
            let found = endpoint.kind == QpType::Ud && kind == EventKind::Established;
            let destination = endpoint.datagram_destination(parameters.qp).filter(|_| found);
            let event =
                Event { kind, id, token: Token::default(), status, parameters, destination };
            self.notices.push_back(Notice { to: id, event });
        }
        let delivered = step.send.is_none_or(|body| {
            let (client, from_client) = (session.client, session.is_client);
            let message = Message { client, from_client, sender: endpoint.port_address(), body };
            session.peer.is_some_and(|peer| self.network.send(peer, &message).is_ok())
        });
        if step.timewait {
            self.set_timer(id, self.network.now() + TIMEWAIT, Timer::Timewait);
        }
        delivered
    }

    fn psn(&self) -> Psn {
        Psn::new(self.network.random() as u32)
    }
}

pub fn unknown(id: Id) -> Error {
    Error::invalid(format!("there is no id {} on this channel", id.0))
}

/// How long to wait before the next try, unless `limit` has been reached.
fn next_pause(waited: Duration, limit: Duration) -> Option<Duration> {
    let left = limit.checked_sub(waited).filter(|left| !left.is_zero())?;
    Some((waited / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE).min(left))
}

fn stray(address: Address) -> String {
    let ip = address.host().to_ip();
    format!("no program on the fabric has {ip} in its network namespace; other hosts need --net")
}

fn in_use(errno: i32, reason: String) -> Error {
    // Programs that look for a free port meet this.
    Error::new(errno, reason).routine()
}
