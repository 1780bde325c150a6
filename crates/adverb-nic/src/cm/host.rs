//! The process's one manager on a fabric: its mail, its ports and its clock.

use std::cell::RefCell;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::Instant;

use adverb_verbs::cm::{Address, Id};
use adverb_verbs::{Error, Result};
use adverb_wire::cm::Mad;
use adverb_wire::roce::Flow;

use super::delivery::Delivery;
use super::exchanges::Exchanges;
use super::greetings::{Greetings, Heard};
use super::manager::{Manager, Network, Port};
use super::message::{Message, Service};
use super::path;
use crate::Link;
use crate::fabric::{Claim, NodeId, random};
use crate::net::{Interface, Lane, Net, News, StreamId};
use crate::node::{Node, Recipient};
use crate::profile::Profile;
use crate::sys::thread::spawn_deaf;

pub struct Host {
    this: Weak<Self>,
    state: Mutex<State>,
}

pub struct State {
    pub manager: Manager<Fabric>,
    pub delivery: Delivery,
    /// The thread that keeps the manager's deadlines, if it has any, and when that next wakes.
    timer: Option<(Thread, Instant)>,
}

/// The node owns the host, and each channel owns the node.
pub struct Fabric {
    node: Weak<Node>,
    profile: Profile,
    exchanges: RefCell<Exchanges>,
    greetings: RefCell<Greetings>,
    /// Messages that are taken as said, and have yet to be heard.
    implied: RefCell<Vec<(Peer, Message)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Peer {
    Process(NodeId),
    /// One connection with another host, over RoCE.
    Exchange(u32),
    /// The same over iWARP.
    Stream(StreamId),
}

impl Host {
    pub fn of(node: &Arc<Node>) -> Result<Arc<Self>> {
        let (profile, lane) =
            node.engine().map(|engine| (engine.profile, engine.net.as_deref().map(Net::lane)))?;
        Ok(node.recipient(|| {
            let exchanges = Exchanges::new(lane.unwrap_or(Lane(0)), profile.mtu()).into();
            let (greetings, implied) = Default::default();
            let fabric =
                Fabric { node: Arc::downgrade(node), profile, exchanges, greetings, implied };
            let manager = Manager::new(fabric, profile);
            let state = Mutex::new(State { manager, delivery: Delivery::default(), timer: None });
            Arc::new_cyclic(|this| Self { this: this.clone(), state })
        }))
    }

    /// Runs `action`, and then all that follows from it.
    pub fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = action(&mut state);
        for (peer, message) in state.manager.network.implied.take() {
            state.manager.receive(peer, message);
        }
        while let Some(notice) = state.manager.next_notice() {
            state.delivery.post(notice);
        }
        state.manager.network.send_mads();
        match (state.deadline(), &state.timer) {
            (Some(deadline), Some((thread, wakes))) if deadline < *wakes => thread.unpark(),
            (Some(deadline), None) => {
                let this = self.this.clone();
                // If no thread can be had, the next call or message tries again.
                let spawned = spawn_deaf("adverb-cm", move || keep_time(&this)).ok();
                state.timer = spawned.map(|spawned| (spawned.thread().clone(), deadline));
            }
            _ => {}
        }
        result
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn exchanges(&mut self) -> &mut Exchanges {
        self.manager.network.exchanges.get_mut()
    }

    fn deadline(&mut self) -> Option<Instant> {
        self.exchanges().deadline().into_iter().chain(self.manager.deadline()).min()
    }
}

/// The body of a thread that lasts only as long as the manager has deadlines.
fn keep_time(host: &Weak<Host>) {
    let tick = |state: &mut State| {
        state.manager.expire();
        for exchange in state.exchanges().expire(Instant::now()) {
            state.manager.time_out(Peer::Exchange(exchange));
        }
        state.timer = state.deadline().map(|deadline| (thread::current(), deadline));
        state.deadline()
    };
    while let Some(deadline) = host.upgrade().and_then(|host| host.with(tick)) {
        thread::park_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

impl Recipient for Host {
    fn receive(&self, from: NodeId, bytes: &[u8]) {
        match Message::decode(bytes) {
            Some(message) => self.with(|state| state.manager.receive(Peer::Process(from), message)),
            None => log::warn!("a process on the fabric sent a malformed connection message"),
        }
    }

    fn departed(&self, node: NodeId) {
        self.with(|state| state.manager.departed(Peer::Process(node)));
    }

    fn device_failed(&self) {
        self.with(|state| state.manager.remove_device());
    }

    fn receive_news(&self, id: StreamId, news: News) {
        self.with(|State { manager, .. }| {
            let Fabric { greetings, profile, .. } = &mut manager.network;
            match greetings.get_mut().receive(id, news, profile.mtu()) {
                Heard::Message(message) => manager.receive(Peer::Stream(id), message),
                Heard::Silence => manager.time_out(Peer::Stream(id)),
            }
        });
    }

    fn receive_mad(&self, back: Flow, mad: Mad) {
        self.with(|state| {
            if let Some((exchange, message)) = state.exchanges().receive(back, mad, Instant::now())
            {
                state.manager.receive(Peer::Exchange(exchange), message);
            }
        });
    }
}

impl Fabric {
    fn send_mads(&mut self) {
        for (flow, mad) in std::mem::take(&mut self.exchanges.get_mut().outgoing) {
            // Only a process that has left the fabric fails, and it has nothing more to say.
            let _ = self
                .node()
                .and_then(|node| node.engine().map(|mut engine| engine.send_mad(&flow, &mad)));
        }
    }

    fn node(&self) -> Result<Arc<Node>> {
        self.node
            .upgrade()
            .ok_or_else(|| Error::new(libc::ENODEV, "the process has left the fabric"))
    }
}

impl Network for Fabric {
    type Peer = Peer;

    fn claim(&self, port: Port) -> Result<bool> {
        self.node()?.claim(claim(port))
    }

    fn release(&self, port: Port) {
        if let Ok(node) = self.node() {
            node.release(claim(port));
        }
    }

    fn listen(&self, address: SocketAddr, ipv6_only: bool) -> Result<()> {
        let is_outward = |interface: &Interface| {
            address.ip().is_unspecified() || interface.gids.contains(&address.ip().into())
        };
        match (self.profile.link, self.profile.interface.is_some_and(is_outward)) {
            (Link::Iwarp, true) => self.node()?.engine()?.streams().listen(address, ipv6_only),
            _ => Ok(()),
        }
    }

    fn stop_listening(&self, address: SocketAddr) {
        if let Ok(node) = self.node()
            && let Ok(mut engine) = node.engine()
            && let Some(streams) = &mut engine.streams
        {
            streams.stop_listening(address);
        }
    }

    fn check_port_is_up(&self) -> Result<()> {
        self.node()?.engine()?.check_port_is_up()
    }

    fn locate(&self, client: Id, service: &Service) -> Result<Option<Peer>> {
        if let (Address::Ip(from), Address::Ip(to)) = (service.client, service.server)
            && path::is_remote(self.profile, service.server)
        {
            self.profile.link.check_offers(service.kind)?;
            return Ok(Some(match self.profile.link {
                Link::Iwarp => Peer::Stream(self.node()?.engine()?.streams().connect(from, to)?),
                _ => Peer::Exchange(self.exchanges.borrow_mut().open(client, service, self.now())),
            }));
        }
        Ok(self.node()?.owner(claim((service.space, service.server.port())))?.map(Peer::Process))
    }

    fn send(&self, to: Peer, message: &Message) -> Result<()> {
        match to {
            Peer::Process(node) => self.node()?.mail(node, &message.encode())?,
            Peer::Stream(id) => {
                let implied =
                    self.greetings.borrow_mut().send(&mut *self.node()?.engine()?, id, message);
                self.implied.borrow_mut().extend(implied.map(|message| (to, message)));
            }
            Peer::Exchange(id) => self.exchanges.borrow_mut().send(id, &message.body, self.now()),
        }
        Ok(())
    }

    fn is_local(&self, mut address: SocketAddr) -> bool {
        address.set_port(0);
        UdpSocket::bind(address).is_ok()
    }

    fn source_for(&self, destination: SocketAddr) -> Option<SocketAddr> {
        // Connecting a UDP socket consults the routing table, and sends nothing.
        let socket = UdpSocket::bind(Address::Ip(destination).wildcard().as_ip()?).ok()?;
        socket.connect(destination).and_then(|()| socket.local_addr()).ok()
    }

    fn random(&self) -> u64 {
        random()
    }

    fn now(&self) -> Instant {
        Instant::now()
    }
}

fn claim((space, port): Port) -> Claim {
    // The spaces differ in their low bytes.
    Claim::Port { space: space as u8, port }
}
