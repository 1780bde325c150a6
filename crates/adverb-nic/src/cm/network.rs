//! What a manager needs of the world, which tests simulate.

use std::hash::Hash;
use std::net::SocketAddr;
use std::time::Instant;

use adverb_verbs::cm::Id;
use adverb_verbs::{QpNumber, Result};

use super::message::{Message, Service};
use crate::fabric::namespace::{Port, Taken};
use crate::port::{DevicePort, PortId};

/// What a manager learns of a peer.
pub enum Input {
    Message(Message),
    /// The peer's process has ended.
    Departed,
    /// The peer's host does not answer.
    TimedOut,
}

pub trait Network {
    /// Another manager, or this one.
    type Peer: Copy + Eq + Hash;

    /// Takes a port, unless any manager in this network namespace has it.
    fn claim(&self, port: Port, on_any_address: bool) -> Result<Result<(), Taken>>;

    fn release(&self, port: Port);

    /// Flushes the first of these QPs, if it is still connected to the second.
    fn flush_qp(&self, _qps: [QpNumber; 2]) {}

    /// Lets in other hosts' requests for connections, where a port alone does not.
    fn listen(&self, _on: PortId, _address: SocketAddr, _ipv6_only: bool) -> Result<()> {
        Ok(())
    }

    fn stop_listening(&self, _address: SocketAddr) {}

    fn check_is_up(&self, _nic_port: PortId) -> Result<()> {
        Ok(())
    }

    /// Where a request of `client` should go, if anything there may have its port.
    fn locate(
        &mut self,
        client: Id,
        from: DevicePort,
        service: &Service,
    ) -> Result<Option<Self::Peer>>;

    /// Delivers a message later, once and in order. It fails if the peer is known to be gone.
    fn send(&mut self, to: Self::Peer, message: &Message) -> Result<()>;

    /// Whether this network namespace has the address.
    fn is_local(&self, address: SocketAddr) -> bool;

    /// Whether another namespace on the fabric has it.
    fn is_neighbour(&self, address: SocketAddr) -> Result<bool>;

    /// The address that this host would send to `destination` from, if it has a route there.
    fn source_for(&self, destination: SocketAddr) -> Option<SocketAddr>;

    fn random(&self) -> u64;

    fn now(&self) -> Instant;
}
