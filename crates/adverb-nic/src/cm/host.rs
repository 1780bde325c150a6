//! The process's one manager on a fabric: its mail, its ports and its clock.

use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::Instant;

use adverb_verbs::cm::Address;
use adverb_verbs::{Error, Result};

use super::delivery::Delivery;
use super::manager::{Manager, Network, Port};
use super::message::Message;
use crate::Link;
use crate::fabric::{Claim, NodeId, random};
use crate::node::{Node, Recipient};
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
pub struct Fabric(Weak<Node>);

impl Host {
    pub fn of(node: &Arc<Node>, link: Link) -> Arc<Self> {
        node.recipient(|| {
            let manager = Manager::new(Fabric(Arc::downgrade(node)), link);
            let state = Mutex::new(State { manager, delivery: Delivery::default(), timer: None });
            Arc::new_cyclic(|this| Self { this: this.clone(), state })
        })
    }

    /// Runs `action`, and then all that follows from it.
    pub fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = action(&mut state);
        while let Some(notice) = state.manager.next_notice() {
            state.delivery.post(notice);
        }
        match (state.manager.deadline(), &state.timer) {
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

/// The body of a thread that lasts only as long as the manager has deadlines.
fn keep_time(host: &Weak<Host>) {
    let tick = |state: &mut State| {
        state.manager.expire();
        state.timer = state.manager.deadline().map(|deadline| (thread::current(), deadline));
        state.manager.deadline()
    };
    while let Some(deadline) = host.upgrade().and_then(|host| host.with(tick)) {
        thread::park_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

impl Recipient for Host {
    fn receive(&self, from: NodeId, bytes: &[u8]) {
        match Message::decode(bytes) {
            Some(message) => self.with(|state| state.manager.receive(from, message)),
            None => log::warn!("a process on the fabric sent a malformed connection message"),
        }
    }

    fn departed(&self, node: NodeId) {
        self.with(|state| state.manager.departed(node));
    }
}

impl Fabric {
    fn node(&self) -> Result<Arc<Node>> {
        self.0.upgrade().ok_or_else(|| Error::new(libc::ENODEV, "the process has left the fabric"))
    }
}

impl Network for Fabric {
    type Peer = NodeId;

    fn claim(&self, port: Port) -> Result<bool> {
        self.node()?.claim(claim(port))
    }

    fn release(&self, port: Port) {
        if let Ok(node) = self.node() {
            node.release(claim(port));
        }
    }

    fn owner(&self, port: Port) -> Result<Option<NodeId>> {
        self.node()?.owner(claim(port))
    }

    fn send(&self, to: NodeId, message: &Message) -> Result<()> {
        self.node()?.mail(to, &message.encode())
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
