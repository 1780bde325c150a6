//! The identifiers of one process: their addresses, their ports and their connections.

mod addressing;
mod calls;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::hash::Hash;
use std::net::SocketAddr;
use std::time::Instant;

use adverb_verbs::cm::{Event, EventKind, Id, PortSpace, Route};
use adverb_verbs::{Error, QpAttributes, QpMask, QpState, QpType, Result, Token};

use super::endpoint::Endpoint;
use super::message::{Message, Service};
use crate::profile::{MAX_OBJECTS, Profile};

/// A port, in its space.
pub type Port = (PortSpace, u16);

/// All that a manager needs of the world.
pub trait Network {
    /// Another manager, or this one.
    type Peer: Copy + Eq + Hash;

    /// Takes a port, unless any manager has it.
    fn claim(&self, port: Port) -> Result<bool>;

    fn release(&self, port: Port);

    /// Lets in other hosts' requests for connections, where a port alone does not.
    fn listen(&self, _address: SocketAddr, _ipv6_only: bool) -> Result<()> {
        Ok(())
    }

    fn stop_listening(&self, _address: SocketAddr) {}

    fn check_port_is_up(&self) -> Result<()> {
        Ok(())
    }

    /// Where a request of `client` should go, if anything there may have its port.
    fn locate(&mut self, client: Id, service: &Service) -> Result<Option<Self::Peer>>;

    /// Delivers a message later, once and in order. It fails if the peer is known to be gone.
    fn send(&mut self, to: Self::Peer, message: &Message) -> Result<()>;

    /// Whether this host has the address.
    fn is_local(&self, address: SocketAddr) -> bool;

    /// The address that this host would send to `destination` from, if it has a route there.
    fn source_for(&self, destination: SocketAddr) -> Option<SocketAddr>;

    fn random(&self) -> u64;

    fn now(&self) -> Instant;
}

pub struct Manager<N: Network> {
    pub network: N,
    profile: Profile,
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

enum Timer {
    /// It is time to look for a listener again.
    Repeat,
    /// The wait for stray packets is over.
    Timewait,
}

/// An event that has no token yet.
#[derive(Debug)]
pub struct Notice {
    /// Whose event it is: for a request, the listener's.
    pub to: Id,
    pub event: Event,
}

impl<N: Network> Manager<N> {
    pub fn new(network: N, profile: Profile) -> Self {
        Self {
            network,
            profile,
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
        self.hang_up(id);
        self.unbind(id);
        if let Some(due) = self.endpoints.remove(&id).and_then(|endpoint| endpoint.timer) {
            self.timers.remove(&(due, id));
        }
    }

    /// Ends the connections of the identifiers that have a device, and tells those that it is gone.
    pub fn remove_device(&mut self) {
        let attached = self.endpoints.iter().filter(|(_, endpoint)| endpoint.has_device());
        for id in BTreeSet::from_iter(attached.map(|(&id, _)| id)) {
            self.hang_up(id);
            self.notify(id, EventKind::DeviceRemoved);
        }
    }

    pub fn endpoint(&mut self, id: Id) -> Result<&mut Endpoint<N::Peer>> {
        self.endpoints.get_mut(&id).ok_or_else(|| unknown(id))
    }

    pub fn route(&self, id: Id) -> Result<Route> {
        Ok(self.endpoints.get(&id).ok_or_else(|| unknown(id))?.route(self.profile))
    }

    pub fn qp_attributes(&self, id: Id, state: QpState) -> Result<(QpAttributes, QpMask)> {
        self.endpoints.get(&id).ok_or_else(|| unknown(id))?.qp_attributes(self.profile, state)
    }

    /// The next thing that the program should hear of. Any call or message may leave some.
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
                ((_, id), Timer::Repeat) => self.send_request(id),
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

    /// Handles are not reused until they wrap, so a late message finds no stranger.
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
}

pub fn unknown(id: Id) -> Error {
    Error::invalid(format!("there is no id {} on this channel", id.0))
}
