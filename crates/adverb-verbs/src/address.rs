//! How one port names another.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// A port's global identifier, in network byte order.
#[derive(
    Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The GID of a port with this GUID under the default subnet prefix.
    pub const fn link_local(guid: u64) -> Self {
        Self((0xfe80 << 112 | guid as u128).to_be_bytes())
    }

    /// Whether it names a multicast group, in its IPv6 or its IPv4-mapped form.
    pub fn is_multicast(self) -> bool {
        self.to_ip().is_multicast()
    }

    /// The VLAN in a GID of early RoCE, which put its id in place of the `ff:fe` of a link-local
    /// address. Linux now takes the VLAN from the interface of the source GID instead.
    ///
    /// ```
    /// # use adverb_verbs::Gid;
    /// assert_eq!(Gid::link_local(0x020e_1e00_64aa_bbcc).vlan(), Some(100));
    /// assert_eq!(Gid::link_local(0x020e_1eff_feaa_bbcc).vlan(), None);
    /// ```
    pub fn vlan(self) -> Option<u16> {
        let id = u16::from_be_bytes([self.0[11], self.0[12]]);
        (self.0[..8] == Self::link_local(0).0[..8] && (1..0xfff).contains(&id)).then_some(id)
    }

    /// The IP address that it stands for on RoCE.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A port's address within an InfiniBand subnet. It is zero on Ethernet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Lid(pub u16);

impl Lid {
    /// Whether it lies in the multicast range.
    pub const fn is_multicast(self) -> bool {
        matches!(self.0, 0xc000..=0xfffe)
    }
}

abi_enum! {
    /// The protocol that a GID is used with.
    pub enum GidType {
        /// InfiniBand.
        Ib = 0 => "IB",
        /// InfiniBand's network layer in Ethernet frames.
        RoceV1 = 1 => "RoCE v1",
        /// InfiniBand's transport layer in UDP.
        RoceV2 = 2 => "RoCE v2",
    }
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// The address.
    pub gid: Gid,
    /// Its protocol.
    pub kind: GidType,
    /// The index of the network interface behind it, or zero.
    pub interface: u32,
}

/// The fields of a global route header that a sender chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GlobalRoute {
    /// The destination port or multicast group.
    pub destination: Gid,
    /// The entry of the local GID table to send from.
    pub source_index: u8,
    /// The 20-bit flow label.
    pub flow_label: u32,
    /// How many routers a packet may cross.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
}

/// The path to a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressVector {
    /// The local port, counted from 1.
    pub port: u8,
    /// The destination within the subnet.
    pub lid: Lid,
    /// The route beyond the subnet. Ethernet requires one.
    pub global: Option<GlobalRoute>,
    /// The service level.
    pub service_level: u8,
    /// The low bits of the source LID.
    pub source_path_bits: u8,
    /// The highest rate to send at, as the ABI encodes it.
    pub static_rate: u8,
}
