//! How a program names one end of a connection.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::Gid;

/// A host and a port in some [`PortSpace`](super::PortSpace).
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Address {
    /// The usual kind, which the manager resolves to a GID.
    Ip(SocketAddr),
    /// A GID itself, for hosts whose device has no IP address.
    Ib {
        /// The device's port.
        gid: Gid,
        /// The low 16 bits of the service ID.
        port: u16,
    },
}

impl Address {
    /// The socket address, if it is one.
    pub fn as_ip(self) -> Option<SocketAddr> {
        match self {
            Self::Ip(address) => Some(address),
            Self::Ib { .. } => None,
        }
    }

    /// Its host, written as a GID.
    pub fn host(self) -> Gid {
        match self {
            Self::Ip(address) => address.ip().into(),
            Self::Ib { gid, .. } => gid,
        }
    }

    /// Its port.
    pub fn port(self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Ib { port, .. } => port,
        }
    }

    /// The same host with another port.
    #[must_use]
    pub fn with_port(mut self, new: u16) -> Self {
        match &mut self {
            Self::Ip(address) => address.set_port(new),
            Self::Ib { port, .. } => *port = new,
        }
        self
    }

    /// The wildcard of its family, with port 0.
    #[must_use]
    pub fn wildcard(self) -> Self {
        let ip = |ip: IpAddr| Self::Ip((ip, 0).into());
        match self {
            Self::Ip(SocketAddr::V4(_)) => ip(Ipv4Addr::UNSPECIFIED.into()),
            Self::Ip(SocketAddr::V6(_)) => ip(Ipv6Addr::UNSPECIFIED.into()),
            Self::Ib { .. } => Self::Ib { gid: Gid::default(), port: 0 },
        }
    }

    /// Whether it stands for every local host address of its family.
    pub fn is_wildcard(self) -> bool {
        self.host().to_ip().is_unspecified()
    }

    /// Whether it is in 127.0.0.0/8, or is `::1`.
    pub fn is_loopback(self) -> bool {
        self.host().to_ip().is_loopback()
    }

    /// Whether it is a wildcard or a loopback address. Binding to one chooses no device, and takes
    /// the port on every address (Linux's `cma_any_addr`).
    pub fn is_any(self) -> bool {
        self.is_wildcard() || self.is_loopback()
    }

    /// Whether both are IPv4, both IPv6 or both GIDs.
    pub fn is_like(self, other: Self) -> bool {
        self.wildcard() == other.wildcard()
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::Ip(address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Ib { gid, port } => write!(f, "GID {gid} port {port}"),
        }
    }
}
