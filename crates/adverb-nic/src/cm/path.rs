//! Paths between two ports.

use std::net::{IpAddr, Ipv6Addr};

use adverb_verbs::cm::{Address, Attachment, Destination, Path, PortSpace};
use adverb_verbs::{AddressVector, Gid, GlobalRoute, Lid, Mtu, QKey, QpNumber, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Link;
use crate::port::{DevicePort, PKEY, PortId, device_guid};

/// As an exponent of 4.096 µs: about a quarter of a second, as Linux assumes on RoCE.
pub const PACKET_LIFETIME: u8 = 16;

const HOP_LIMIT: u8 = 64;

/// One end of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortAddress {
    pub link: Link,
    lid: u16,
    gid: Gid,
}

impl PortAddress {
    /// That of a port of this host, when it serves `address`.
    pub fn local(nic_port: DevicePort, address: Address) -> Self {
        let (DevicePort { id, link, interface, .. }, host) = (nic_port, address.host());
        let gid = match (link, interface, address) {
            (Link::Ib, ..) | (_, None, Address::Ib { .. }) => Gid::link_local(id.guid()),
            _ if nic_port.has_gid(host) => host,
            (_, None, _) if host.to_ip().is_ipv6() && id == PortId::default() => {
                IpAddr::from(Ipv6Addr::LOCALHOST).into()
            }
            (_, None, _) => IpAddr::from(id.loopback()).into(),
            (_, Some(interface), _) => interface.source_like(host).unwrap_or(interface.main_gid()),
        };
        Self { link, lid: nic_port.attributes().lid.0, gid }
    }

    /// That of the other host's port which has `address`.
    pub fn remote(link: Link, address: Address) -> Self {
        Self { link, lid: 0, gid: address.host() }
    }
}

/// The port that serves `source`, and the GID of the peer if that is known.
pub fn attachment(nic_port: DevicePort, source: Address, peer: Option<PortAddress>) -> Attachment {
    Attachment {
        guid: device_guid(nic_port.id.device()),
        port: nic_port.id.number(),
        pkey: PKEY,
        source: PortAddress::local(nic_port, source).gid,
        destination: peer.map(|peer| peer.gid).unwrap_or_default(),
    }
}

/// Whether `address` is reached over the network.
pub fn is_remote(nic_port: DevicePort, address: Address) -> bool {
    let is_host = address.as_ip().is_some() && !address.is_wildcard();
    is_host && nic_port.interface.is_some_and(|interface| !interface.is_own(address.host()))
}

pub fn record(nic_port: DevicePort, peer: PortAddress, mtu: Mtu, traffic_class: u8) -> Path {
    /// 100 Gb/s, the port's own.
    const RATE: u8 = 16;
    Path {
        source: nic_port.attributes().lid,
        destination: Lid(peer.lid),
        mtu,
        traffic_class,
        hop_limit: if nic_port.link != Link::Ib { HOP_LIMIT } else { 0 },
        rate: RATE,
        packet_lifetime: PACKET_LIFETIME,
        ..Path::default()
    }
}

/// The address vector from `source` to `peer`, or without one to its own port.
pub fn vector(
    nic_port: DevicePort,
    source: Address,
    peer: Option<PortAddress>,
    traffic_class: u8,
) -> AddressVector {
    let own = PortAddress::local(nic_port, source);
    let PortAddress { lid, gid, .. } = peer.unwrap_or(own);
    // Only the first port has `::1`, so the two ends may have chosen GIDs of different families.
    let is_like_peers = |own: &Gid| own.to_ip().is_ipv4() == gid.to_ip().is_ipv4();
    let from = [own.gid].into_iter().chain(nic_port.id.inner_gids()).find(is_like_peers);
    let global = (nic_port.link != Link::Ib)
        .then(|| global_route(nic_port, from.unwrap_or(own.gid), gid, traffic_class));
    AddressVector { port: nic_port.id.number(), lid: Lid(lid), global, ..AddressVector::default() }
}

pub fn qkey(space: PortSpace) -> QKey {
    /// That of the broadcast group that subnet managers make by default.
    const IPOIB_QKEY: QKey = QKey(0x0b1b);
    if space == PortSpace::Ipoib { IPOIB_QKEY } else { Destination::UDP_QKEY }
}

/// The multicast group that `group` stands for. A wildcard gets a new one, told apart by `random`.
pub fn group(
    nic_port: DevicePort,
    space: PortSpace,
    source: Address,
    group: Address,
    random: u64,
) -> Result<Destination> {
    let (gid, lid) = match nic_port.link {
        Link::Roce | Link::Iwarp => (group.host(), Lid(0)),
        Link::Ib => {
            let gid = ib_group(space, group, random);
            // Members filter by GID, so groups may share a LID.
            (gid, Lid(0xc000 | u16::from_be_bytes([gid.0[14], gid.0[15]]) & 0x1fff))
        }
    };
    ensure!(gid.is_multicast(), "{} is not a multicast address", gid.to_ip());
    let global = Some(global_route(nic_port, PortAddress::local(nic_port, source).gid, gid, 0));
    let path =
        AddressVector { port: nic_port.id.number(), lid, global, ..AddressVector::default() };
    Ok(Destination { path, qp: QpNumber::MULTICAST, qkey: qkey(space) })
}

fn global_route(
    nic_port: DevicePort,
    source: Gid,
    destination: Gid,
    traffic_class: u8,
) -> GlobalRoute {
    let source_index = nic_port.gid_index(source).unwrap_or(0);
    GlobalRoute { destination, source_index, flow_label: 0, hop_limit: HOP_LIMIT, traffic_class }
}

/// The mapping of RFC 4391, section 4. Linux marks the UDP space's groups in the signature.
fn ib_group(space: PortSpace, group: Address, random: u64) -> Gid {
    /// The signature of groups that the subnet names itself.
    const ASSIGNED: u16 = 0xa01b;
    let mark = if space == PortSpace::Udp { 0x01 } else { 0x1b };
    let (signature, low) = match group.as_ip().map(|address| address.ip()) {
        _ if group.is_wildcard() => (ASSIGNED, random.into()),
        Some(IpAddr::V4(ip)) => (0x4000 | mark, u128::from(ip.to_bits() & 0x0fff_ffff)),
        Some(IpAddr::V6(ip)) if ip.segments()[1] != ASSIGNED => {
            (0x6000 | mark, ip.to_bits() & ((1 << 80) - 1))
        }
        _ => return group.host(),
    };
    let prefix = Ipv6Addr::new(0xff12, signature, PKEY, 0, 0, 0, 0, 0);
    Gid((prefix.to_bits() | low).to_be_bytes())
}
