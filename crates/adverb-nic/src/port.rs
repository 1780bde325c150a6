//! A device's ports, and their addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use adverb_verbs::{
    AddressVector, Error, Gid, GidEntry, GidType, Lid, LinkLayer, Mtu, PortAttributes, PortState,
    Result, ensure,
};

use crate::gid_table::{self, Address, GidLayout};
use crate::interface::Interface;
use crate::{Config, Link, MAX_DEVICES, MAX_PORTS, ROCE_ADVICE};

/// The GUID of the first device, and of its first port: a locally administered EUI-64.
pub const GUID: u64 = 0x0261_64ff_fe76_6201;
pub const MTU: Mtu = Mtu::Mtu4096;
pub const PKEY: u16 = 0xffff;
pub const MAX_MESSAGE: u32 = 1 << 31;

const LOOPBACK_INTERFACE: u32 = 1;

/// A port among all those of a fabric. Every process on the fabric sees the same devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PortId(pub u8);

impl PortId {
    pub const COUNT: usize = (MAX_DEVICES * MAX_PORTS) as usize;

    pub fn new(device: u8, number: u8) -> Self {
        Self(device * MAX_PORTS + number - 1)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    /// The index of its device.
    pub fn device(self) -> u8 {
        self.0 / MAX_PORTS
    }

    /// Its number on its device, counted from 1.
    pub fn number(self) -> u8 {
        self.0 % MAX_PORTS + 1
    }

    pub fn bit(self) -> u64 {
        1 << self.0
    }

    pub fn guid(self) -> u64 {
        GUID + u64::from(self.0)
    }

    pub fn lid(self) -> Lid {
        Lid(1 + u16::from(self.0))
    }

    /// Its address within the host. The first port of the first device has 127.0.0.1.
    pub fn loopback(self) -> Ipv4Addr {
        Ipv4Addr::new(127, self.device(), 0, self.number())
    }

    /// Its GIDs where it has no interface. There is only one IPv6 loopback address to give.
    pub fn inner_gids(self) -> impl Iterator<Item = Gid> {
        let loopback = [IpAddr::from(self.loopback()), Ipv6Addr::LOCALHOST.into()];
        let all = [Gid::link_local(self.guid()), loopback[0].into(), loopback[1].into()];
        all.into_iter().take(if self.0 == 0 { 3 } else { 2 })
    }

    /// The port that has `gid` among its [inner GIDs](Self::inner_gids).
    pub fn with_gid(gid: Gid) -> Option<Self> {
        let id = match gid.to_ip() {
            IpAddr::V4(ip) => {
                let [_, device, _, number] = ip.octets();
                device.wrapping_mul(MAX_PORTS).wrapping_add(number).wrapping_sub(1)
            }
            IpAddr::V6(Ipv6Addr::LOCALHOST) => 0,
            IpAddr::V6(ip) => (ip.to_bits() as u8).wrapping_sub(GUID as u8),
        };
        Some(Self(id % Self::COUNT as u8)).filter(|id| id.inner_gids().any(|own| own == gid))
    }
}

/// The GUID of the device with this index, which is that of its first port.
pub fn device_guid(device: u8) -> u64 {
    GUID + u64::from(device) * u64::from(MAX_PORTS)
}

/// The ports of a device with sound settings, as the bits of their ids.
pub fn port_bits(config: &Config) -> u64 {
    (1..=config.ports).map(|number| PortId::new(config.index, number).bit()).sum()
}

/// One port of a device.
#[derive(Clone, Copy)]
pub struct DevicePort {
    pub id: PortId,
    pub link: Link,
    pub layout: GidLayout,
    /// The way to other hosts, if there is one.
    pub interface: Option<&'static Interface>,
}

impl From<Link> for DevicePort {
    fn from(link: Link) -> Self {
        Self { id: PortId::default(), link, layout: GidLayout::default(), interface: None }
    }
}

impl DevicePort {
    /// The port with this number, if the settings are sound and the device has it.
    pub fn new(config: &Config, number: u8) -> Result<Self> {
        let Config { index, ports, link, .. } = *config;
        ensure!(
            index < MAX_DEVICES,
            "the device's index is {index}, but must be below {MAX_DEVICES}"
        );
        ensure!(
            (1..=MAX_PORTS).contains(&ports),
            "a device has 1 to {MAX_PORTS} ports, not {ports}"
        );
        ensure!(
            config.net.is_none() || link != Link::Ib,
            "InfiniBand cannot cross an IP network: with --net, use --link roce or iwarp"
        );
        ensure!(
            (1..=ports).contains(&number),
            "there is no port {number}; {} has {}",
            config.name(),
            if ports == 1 { "only port 1".into() } else { format!("ports 1 to {ports}") }
        );
        let layout = if link == Link::Roce { config.gids } else { GidLayout::default() };
        let find = |_| Interface::find(interface_name(config, number)?, layout);
        let interface = config.net.as_ref().map(find).transpose()?;
        Ok(Self { id: PortId::new(index, number), link, layout, interface })
    }

    /// Each port of a device.
    pub fn all(config: &Config) -> Result<Vec<Self>> {
        (1..=config.ports.max(1)).map(|number| Self::new(config, number)).collect()
    }

    /// The ports of any device that `config` gives an interface, but for this one.
    pub fn others_on_network(self, config: &Config) -> Vec<Self> {
        let devices = config.interfaces().count().div_ceil(config.ports.into()) as u8;
        let ports = (0..devices).flat_map(|index| Self::all(&Config { index, ..config.clone() }));
        ports.flatten().filter(|other| other.id != self.id).collect()
    }

    pub fn mtu(self) -> Mtu {
        self.interface.map_or(MTU, Interface::mtu)
    }

    pub fn attributes(self) -> PortAttributes {
        const CM_SUPPORTED: u32 = 1 << 16;
        const IP_BASED_GIDS: u32 = 1 << 26;
        let (link_layer, lid, capabilities) = match self.link {
            Link::Ib => (LinkLayer::InfiniBand, self.id.lid(), CM_SUPPORTED),
            Link::Iwarp => (LinkLayer::Ethernet, Lid(0), CM_SUPPORTED),
            Link::Roce => (LinkLayer::Ethernet, Lid(0), CM_SUPPORTED | IP_BASED_GIDS),
        };
        PortAttributes {
            state: PortState::Active,
            physical_state: 5,
            link_layer,
            requires_global_route: self.link == Link::Roce,
            max_mtu: MTU,
            active_mtu: self.mtu(),
            max_message_size: MAX_MESSAGE,
            lid,
            sm_lid: Lid(lid.0.min(1)),
            capabilities,
            // Four lanes of EDR: the fastest that every client knows.
            width: 2,
            speed: 32,
            gid_table_len: self.gid_table_len() as u32,
            pkey_table_len: 1,
            qkey_violations: 0,
        }
    }

    /// The length of its GID table, counting empty entries.
    #[inline]
    pub fn gid_table_len(self) -> usize {
        match (self.link, self.interface) {
            (Link::Ib, _) => 1,
            (_, Some(interface)) => self.layout.len(interface.state().gids.len()),
            (Link::Iwarp, None) => self.inner_addresses().count(),
            (Link::Roce, None) => self.layout.len(self.inner_addresses().count()),
        }
    }

    /// An entry of its GID table, unless that is empty.
    #[inline]
    pub fn gid(self, index: usize) -> Option<GidEntry> {
        let (place, kind) = match self.link {
            Link::Roce => self.layout.entry(index),
            Link::Ib | Link::Iwarp => (index, GidType::Ib),
        };
        let (gid, interface) = match self.interface {
            Some(interface) => (interface.address(place)?, interface.index),
            None => self.inner_addresses().nth(place)?,
        };
        // Linux gives an interface only to the GIDs of Ethernet ports.
        let is_ethernet = self.link != Link::Ib && self.layout != GidLayout::Single;
        Some(GidEntry { gid, kind, interface: if is_ethernet { interface } else { 0 } })
    }

    /// The index of `gid` in its table. Like Linux's connection manager, it prefers RoCE v2.
    pub fn gid_index(self, gid: Gid) -> Option<u8> {
        let is_wanted = |entry: GidEntry| entry.gid == gid && entry.kind != GidType::RoceV1;
        let mut indices = (0..=u8::MAX).take(self.gid_table_len());
        indices.find(|&index| self.gid(index.into()).is_some_and(is_wanted))
    }

    /// Whether the addresses of the host's interfaces are among its GIDs. Without `--net` they all
    /// lead to the first port.
    #[inline]
    pub fn has_host_addresses(self) -> bool {
        (self.id, self.link) == (PortId::default(), Link::Roce)
            && self.interface.is_none()
            && self.layout != GidLayout::Single
    }

    /// Its addresses where it has no interface.
    #[inline]
    fn inner_addresses(self) -> impl Iterator<Item = Address> {
        let own = self.id.inner_gids().take(if self.link == Link::Ib { 1 } else { usize::MAX });
        let host = if self.has_host_addresses() { gid_table::host_addresses() } else { &[] };
        own.map(|gid| (gid, LOOPBACK_INTERFACE)).chain(host.iter().copied())
    }

    /// Checks that an address vector is one that this port can send along.
    pub fn check_path(self, path: &AddressVector) -> Result<()> {
        self.attributes().check_path(path).map_err(|error| self.advise_roce(error))?;
        match path.global.map(|route| route.source_index) {
            Some(index) if self.gid(index.into()).is_none() => {
                let reason = format!(
                    "grh.sgid_index is {index}, but that entry of port {}'s GID table is empty; \
                     `ibv_devinfo -v` lists the others",
                    path.port
                );
                Err(Error::new(libc::ENODATA, reason))
            }
            _ => Ok(()),
        }
    }

    /// Adds to an error about a GID index. On InfiniBand, only a program for RoCE asks past the first.
    #[cold]
    pub fn advise_roce(self, error: Error) -> Error {
        match self.link {
            Link::Ib => Error::new(error.errno(), format!("{error}; {ROCE_ADVICE}")),
            Link::Roce | Link::Iwarp => error,
        }
    }

    /// The port on this host that `path` leads to, out of those whose bits are `present`.
    ///
    /// The `others` are those of [`others_on_network`](Self::others_on_network). `is_on_host` tells
    /// the addresses of each network namespace on the fabric.
    #[inline]
    pub fn destination(
        self,
        path: &AddressVector,
        present: u64,
        others: &[Self],
        is_on_host: impl FnOnce(Gid) -> bool,
    ) -> Result<PortId, String> {
        let is_present = |id: &PortId| present & id.bit() != 0;
        if self.link == Link::Ib {
            let (lid, own) = (path.lid.0, self.id.lid().0);
            let id = lid.checked_sub(1).filter(|&id| usize::from(id) < PortId::COUNT);
            let missing = || match (lid, path.global) {
                (0, Some(_)) => format!("the path has a GID, but no LID; {ROCE_ADVICE}"),
                _ => format!("no port has LID {lid}; the peer's is {own}"),
            };
            return id.map(|id| PortId(id as u8)).filter(is_present).ok_or_else(missing);
        }
        let gid = path.global.map(|route| route.destination).unwrap_or_default();
        if self.has_gid(gid) {
            return Ok(self.id);
        }
        let found = match self.interface {
            None => PortId::with_gid(gid).or_else(|| is_on_host(gid).then(PortId::default)),
            Some(interface) => {
                let other = others.iter().find(|other| other.has_gid(gid));
                other.map(|other| other.id).or(interface.is_own(gid).then_some(self.id))
            }
        };
        found.filter(is_present).ok_or_else(|| format!("no port has GID {gid}"))
    }

    pub fn has_gid(self, gid: Gid) -> bool {
        match self.interface {
            Some(interface) => interface.has_gid(gid),
            None => self.inner_addresses().any(|(own, _)| own == gid),
        }
    }
}

/// The interface that `config` gives a port of its device.
fn interface_name(config: &Config, number: u8) -> Result<&str> {
    let place = usize::from(config.index * config.ports + number - 1);
    let name = config.interfaces().nth(place).ok_or_else(|| {
        let device = config.name();
        Error::invalid(format!(
            "--net has no interface for port {number} of {device}: name one for each port of each \
             device"
        ))
    })?;
    ensure!(
        config.interfaces().take(place).all(|earlier| earlier != name),
        "--net names {name:?} twice, but each port needs an interface of its own"
    );
    Ok(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_of_two_versions_lists_each_address_twice() {
        let config =
            Config { link: Link::Roce, gids: GidLayout::V1AndV2(255), ..Config::default() };
        let port = DevicePort::new(&Config { index: 1, ..config }, 1).unwrap();
        let (link_local, ipv4) = (Gid::link_local(GUID + 4), IpAddr::from([127, 1, 0, 1]).into());
        let table = (0..port.gid_table_len()).map_while(|index| port.gid(index));
        let (v1, v2) = (GidType::RoceV1, GidType::RoceV2);
        assert_eq!(
            Vec::from_iter(table.map(|entry| (entry.gid, entry.kind))),
            [(link_local, v1), (link_local, v2), (ipv4, v1), (ipv4, v2)]
        );
        assert_eq!(port.gid_index(ipv4), Some(3));
    }

    #[test]
    fn each_inner_gid_names_one_port() {
        for id in PortId::all() {
            assert!(id.inner_gids().all(|gid| PortId::with_gid(gid) == Some(id)), "{id:?}");
        }
        for stray in ["127.0.0.5", "127.0.1.1", "127.16.0.1", "127.1.0.0", "10.0.0.1", "fe80::1"] {
            assert_eq!(PortId::with_gid(stray.parse::<IpAddr>().unwrap().into()), None, "{stray}");
        }
    }
}
