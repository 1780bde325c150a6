//! The CM transport: carries a manager's messages over the fabric, or to other hosts.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use adverb_sys::random::random;
use adverb_verbs::cm::{Address, Id};
use adverb_verbs::{QpNumber, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::message::{Message, Service};
use super::network::{Input, Network};
use super::path;
use super::remote::{Remote, RemotePort};
use crate::device::Device;
use crate::fabric::NodeId;
use crate::fabric::namespace::{Port, Taken};
use crate::host::endpoint;
use crate::links::Links;
use crate::net::Notice;
use crate::port::{DevicePort, PortId};

pub struct Transport {
    pub links: Arc<Links>,
    nic_ports: HashMap<PortId, RemotePort>,
    /// A Rust program may open several models under one index, and so with the same ports.
    devices: Vec<Arc<Device>>,
    /// What the manager has yet to be told.
    pub inputs: VecDeque<(Peer, Input)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Peer {
    /// A process on this fabric.
    Process(NodeId),
    /// One connection with another host, through a port.
    Host(PortId, Remote),
}

impl Transport {
    pub fn new(links: Arc<Links>) -> Self {
        Self { links, nic_ports: HashMap::new(), devices: Vec::new(), inputs: VecDeque::new() }
    }

    pub fn add(&mut self, device: &Arc<Device>, nic_port: DevicePort) {
        let new = || RemotePort::new(device.clone(), nic_port);
        self.nic_ports.entry(nic_port.id).or_insert_with(new);
        if !self.devices.iter().any(|known| Arc::ptr_eq(known, device)) {
            self.devices.push(device.clone());
        }
    }

    /// The device that has a port which was added.
    pub fn device_of(&self, nic_port: PortId) -> &Arc<Device> {
        &self.nic_ports[&nic_port].device
    }

    /// Takes what has come from another host.
    pub fn receive(&mut self, at: PortId, notice: Notice) {
        let received = self.nic_ports.get_mut(&at).and_then(|port| port.receive(notice));
        self.inputs.extend(received.map(|(from, input)| (Peer::Host(at, from), input)));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.nic_ports.values().filter_map(RemotePort::deadline).min()
    }

    pub fn expire(&mut self) {
        for (&at, port) in &mut self.nic_ports {
            self.inputs.extend(port.expire().map(|it| (Peer::Host(at, it), Input::TimedOut)));
        }
    }

    pub fn send_mads(&mut self) {
        self.nic_ports.values_mut().for_each(RemotePort::send_mads);
    }

    /// The process that has a port in the network namespace of `address`. Every namespace has the
    /// loopback addresses and the GIDs, so there this one's comes first, and then any other's.
    fn owner(&self, address: Address, port: Port) -> Result<Option<NodeId>> {
        let (fabric, host) = (&self.links.fabric, address.host());
        let particular = address.as_ip().filter(|_| !host.to_ip().is_loopback());
        if particular.is_none_or(|address| self.is_local(address)) {
            let owner = fabric.namespace.owner(port, &fabric.claims)?;
            if owner.is_some() || particular.is_some() {
                return Ok(owner);
            }
        }
        for namespace in fabric.other_namespaces() {
            let namespace = namespace?;
            if (particular.is_none() || namespace.has_address(host)?)
                && let Some(owner) = namespace.owner(port, &fabric.claims)?
            {
                return Ok(Some(owner));
            }
        }
        Ok(None)
    }

    fn nic_port(&mut self, id: PortId) -> &mut RemotePort {
        self.nic_ports.get_mut(&id).expect("the manager has only ports that were added")
    }
}

impl Network for Transport {
    type Peer = Peer;

    fn claim(&self, port: Port, on_any_address: bool) -> Result<Result<(), Taken>> {
        self.links.fabric.namespace.claim(port, on_any_address, &self.links.fabric.claims)
    }

    fn release(&self, port: Port) {
        self.links.fabric.namespace.release(port);
    }

    fn flush_qp(&self, qps: [QpNumber; 2]) {
        for device in &self.devices {
            device.each_transport(|host| endpoint::disconnect(host, qps));
        }
    }

    fn listen(&self, on: PortId, address: SocketAddr, ipv6_only: bool) -> Result<()> {
        self.nic_ports[&on].listen(address, ipv6_only)
    }

    fn stop_listening(&self, address: SocketAddr) {
        self.nic_ports.values().for_each(|port| port.stop_listening(address));
    }

    fn check_is_up(&self, nic_port: PortId) -> Result<()> {
        self.links.fabric.check_is_up(nic_port)
    }

    fn locate(&mut self, client: Id, from: DevicePort, service: &Service) -> Result<Option<Peer>> {
        if let (Address::Ip(own), Address::Ip(to)) = (service.client, service.server)
            && path::is_remote(from, service.server)
        {
            let remote = self.nic_port(from.id).open(client, service, [own, to])?;
            return Ok(Some(Peer::Host(from.id, remote)));
        }
        Ok(self.owner(service.server, (service.space, service.server.port()))?.map(Peer::Process))
    }

    fn send(&mut self, to: Peer, message: &Message) -> Result<()> {
        let input = match to {
            Peer::Process(node) => {
                (!self.links.send_cm(node, message.encode())?).then_some(Input::Departed)
            }
            Peer::Host(at, remote) => self.nic_port(at).send(remote, message).map(Input::Message),
        };
        self.inputs.extend(input.map(|input| (to, input)));
        Ok(())
    }

    fn is_local(&self, mut address: SocketAddr) -> bool {
        address.set_port(0);
        udp_socket(address).is_some_and(|socket| net::bind(socket, &address).is_ok())
    }

    fn is_neighbour(&self, address: SocketAddr) -> Result<bool> {
        let mut others = self.links.fabric.other_namespaces();
        others.try_fold(false, |found, other| Ok(found || other?.has_address(address.ip().into())?))
    }

    fn source_for(&self, destination: SocketAddr) -> Option<SocketAddr> {
        // Connecting a UDP socket consults the routing table, and sends nothing.
        let socket = udp_socket(destination)?;
        net::connect(&socket, &destination).ok()?;
        net::getsockname(&socket).ok()?.try_into().ok()
    }

    fn random(&self) -> u64 {
        random()
    }

    fn now(&self) -> Instant {
        Instant::now()
    }
}

/// It is made by a system call, since librspreload would turn the C library's into an rsocket.
fn udp_socket(like: SocketAddr) -> Option<OwnedFd> {
    let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok()
}
