//! Where the two ends of a connection are.

use std::fmt;

use super::Address;
use crate::{AddressVector, Gid, Lid, Mtu, QKey, QpNumber, QpType};

/// A set of 65,535 ports, apart from those of other spaces and from the host's TCP and UDP ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[repr(u16)]
pub enum PortSpace {
    /// Datagrams that share multicast groups with IP over InfiniBand.
    Ipoib = 0x0002,
    /// Reliable connections.
    Tcp = 0x0106,
    /// Datagrams.
    Udp = 0x0111,
    /// Any type of queue pair.
    Ib = 0x013f,
}

impl fmt::Display for PortSpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ipoib => "RDMA_PS_IPOIB",
            Self::Tcp => "RDMA_PS_TCP",
            Self::Udp => "RDMA_PS_UDP",
            Self::Ib => "RDMA_PS_IB",
        })
    }
}

impl PortSpace {
    /// The space that the ABI numbers `raw`, if there is one.
    pub fn from_raw(raw: u32) -> Option<Self> {
        [Self::Ipoib, Self::Tcp, Self::Udp, Self::Ib].into_iter().find(|&space| space as u32 == raw)
    }

    /// The type of queue pair that it serves, unless the program names another.
    pub const fn usual_qp_type(self) -> QpType {
        match self {
            Self::Tcp | Self::Ib => QpType::Rc,
            Self::Udp | Self::Ipoib => QpType::Ud,
        }
    }
}

/// What is known of an identifier's two ends. It grows as the identifier is bound and resolved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The local address.
    pub source: Option<Address>,
    /// The peer's address.
    pub destination: Option<Address>,
    /// The local port. An identifier that is bound to a wildcard has none.
    pub attachment: Option<Attachment>,
    /// The path to the peer.
    pub path: Option<Path>,
}

/// The port of a device that an identifier uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attachment {
    /// The device's node GUID.
    pub guid: u64,
    /// The port, counted from 1.
    pub port: u8,
    /// The partition.
    pub pkey: u16,
    /// The local GID.
    pub source: Gid,
    /// The peer's GID, which is zero until its address is resolved.
    pub destination: Gid,
}

/// What a path record adds to an [`Attachment`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    /// The local LID.
    pub source: Lid,
    /// The peer's LID.
    pub destination: Lid,
    /// The largest packet that the whole path carries.
    pub mtu: Mtu,
    /// The service level.
    pub service_level: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// How many routers a packet may cross.
    pub hop_limit: u8,
    /// The 20-bit flow label.
    pub flow_label: u32,
    /// The rate, as the ABI encodes it.
    pub rate: u8,
    /// The longest that a packet is under way, as an exponent of 4.096 µs.
    pub packet_lifetime: u8,
}

/// All that a datagram needs to reach a queue pair or a multicast group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Destination {
    /// The path to make an address handle from.
    pub path: AddressVector,
    /// The queue pair.
    pub qp: QpNumber,
    /// The key to present.
    pub qkey: QKey,
}

impl Destination {
    /// The Q_Key of the UDP port space.
    pub const UDP_QKEY: QKey = QKey(0x0123_4567);
}
