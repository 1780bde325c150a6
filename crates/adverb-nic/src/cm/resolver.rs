//! Which port of which device serves an address.
//!
//! A port is named by its GIDs, which on one host are loopback addresses such as 127.1.0.1. Any other
//! address of the host leads to the first port.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use adverb_verbs::cm::Address;
use adverb_verbs::{Error, Gid, Result};

use super::network::Network;
use super::path::{self, PortAddress};
use crate::port::{DevicePort, PortId, device_guid};

/// The ports that a manager serves, in order.
#[derive(Default)]
pub struct Resolver(Vec<DevicePort>);

/// The way to an address.
#[derive(Clone, Copy)]
pub struct Resolution {
    /// Its port number is zero.
    pub source: Address,
    pub nic_port: DevicePort,
    /// On this host it is a guess, which the server's REP corrects.
    pub peer_port: PortAddress,
}

impl Resolver {
    pub fn add(&mut self, nic_port: DevicePort) {
        if let Err(at) = self.0.binary_search_by_key(&nic_port.id.0, |port| port.id.0) {
            self.0.insert(at, nic_port);
        }
    }

    /// The ports of the device with this GUID, or else all.
    pub fn ports_of(&self, device: Option<u64>) -> impl Iterator<Item = DevicePort> {
        let is_wanted = move |port: &DevicePort| {
            device.is_none_or(|guid| guid == device_guid(port.id.device()))
        };
        self.0.iter().copied().filter(is_wanted)
    }

    /// The port that has `address` among its GIDs.
    pub fn named_by(&self, address: Address) -> Option<DevicePort> {
        self.ports_of(None).find(|port| match port.interface {
            Some(interface) => interface.has_gid(address.host()),
            None => PortId::with_gid(address.host()) == Some(port.id),
        })
    }

    /// The port that serves an address of this host. There is none if the address is on the
    /// interface of another device than `device`.
    pub fn serving(&self, address: Address, device: Option<u64>) -> Option<DevicePort> {
        match self.named_by(address) {
            Some(named) if self.ports_of(device).any(|port| port.id == named.id) => Some(named),
            Some(DevicePort { interface: Some(_), .. }) => None,
            _ => self.ports_of(device).next(),
        }
    }

    /// The port that binding to `address` chooses. As on Linux, a wildcard or a loopback
    /// address chooses none until it has resolved a destination or taken a request.
    pub fn bind(
        &self,
        network: &impl Network,
        address: Address,
        device: Option<u64>,
    ) -> Result<Option<DevicePort>> {
        let ip = address.host().to_ip();
        let is_local = match address {
            _ if address.is_any() => return Ok(None),
            Address::Ib { .. } => self.named_by(address).is_some(),
            Address::Ip(address) => !ip.is_multicast() && network.is_local(address),
        };
        let owner = if is_local { "device" } else { "host" };
        let reason = || format!("{ip} is not an address of this {owner}");
        let nic_port = self.serving(address, device).filter(|_| is_local);
        nic_port.map(Some).ok_or_else(|| Error::new(libc::EADDRNOTAVAIL, reason()).routine())
    }

    /// The way to `destination`, for a program that has asked to start from `wanted`.
    pub fn resolve(
        &self,
        network: &impl Network,
        wanted: Address,
        destination: Address,
        device: Option<u64>,
    ) -> Result<Resolution> {
        let source =
            if wanted.is_wildcard() { self.source_for(network, destination) } else { wanted };
        let nic_port = self.serving(source, device).or_else(|| self.ports_of(device).next());
        let nic_port =
            nic_port.ok_or_else(|| Error::new(libc::ENODEV, "the device is not open"))?;
        let Some(interface) = nic_port.interface.filter(|_| path::is_remote(nic_port, destination))
        else {
            let peer_port = match self.named_by(destination) {
                Some(other) if other.id != nic_port.id => PortAddress::local(other, destination),
                _ => PortAddress::local(nic_port, source),
            };
            return Ok(Resolution { source: source.with_port(0), nic_port, peer_port });
        };
        // Another host is reached only through a port's interface, whatever the routing table says.
        let own = match interface.has_gid(source.host()) {
            true => Some(source.with_port(0)),
            false => (interface.source_like(destination.host()).filter(|_| wanted.is_wildcard()))
                .map(|own| Address::Ip((own.to_ip(), 0).into())),
        };
        let source = own.ok_or_else(|| {
            let name = &interface.name;
            let reason = format!("{name} has no address that leads from {wanted} to {destination}");
            Error::new(libc::ENETUNREACH, reason)
        })?;
        Ok(Resolution {
            source,
            nic_port,
            peer_port: PortAddress::remote(nic_port.link, destination),
        })
    }

    fn source_for(&self, network: &impl Network, destination: Address) -> Address {
        if self.named_by(destination).is_some() {
            return destination;
        }
        let ip = destination.host().to_ip();
        let remote = destination.as_ip().filter(|_| !ip.is_loopback() && !ip.is_unspecified());
        let first = self.0.first().map(|port| port.id).unwrap_or_default();
        match (remote.and_then(|remote| network.source_for(remote)), destination) {
            (Some(routed), _) => routed.into(),
            (_, Address::Ip(SocketAddr::V4(_))) => Address::Ip((Ipv4Addr::LOCALHOST, 0).into()),
            (_, Address::Ip(SocketAddr::V6(_))) => Address::Ip((Ipv6Addr::LOCALHOST, 0).into()),
            (_, Address::Ib { .. }) => Address::Ib { gid: Gid::link_local(first.guid()), port: 0 },
        }
    }
}
