//! Where a RoCE port's addresses lie in its GID table, and which of the host's are among them.

use std::net::IpAddr;
use std::sync::OnceLock;

use adverb_sys::fork::without_forks;
use adverb_verbs::{Gid, GidType};

use crate::sys::interfaces;

/// The most GIDs that an address vector can name.
pub const MAX_GIDS: usize = 1 << 8;

/// How a RoCE port lists its addresses. They come in one order: link-local, IPv4, then the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GidLayout {
    /// An entry of RoCE v2 for each address, in a table that has room for them all.
    #[default]
    Fitted,
    /// The same, in a table of this length.
    V2(u16),
    /// Two entries for each address, RoCE v1 and then v2, in a table of this length.
    V1AndV2(u16),
    /// One entry, which has no version: the interface's main address, or else the link-local one.
    Single,
}

/// An address, and the index of the interface that has it.
pub type Address = (Gid, u32);

impl GidLayout {
    /// The length of the table of a port with so many `addresses`.
    #[inline]
    pub(crate) fn len(self, addresses: usize) -> usize {
        /// Programs read a table's length once, so it has room for addresses that come later.
        const LEAST: usize = 16;
        match self {
            Self::Fitted => addresses.clamp(LEAST, MAX_GIDS),
            Self::V2(len) | Self::V1AndV2(len) => len.into(),
            Self::Single => 1,
        }
    }

    /// Which of the port's addresses the entry at `index` is for, and its type.
    #[inline]
    pub(crate) fn entry(self, index: usize) -> (usize, GidType) {
        match self {
            Self::Fitted | Self::V2(_) => (index, GidType::RoceV2),
            Self::V1AndV2(_) => (index / 2, [GidType::RoceV1, GidType::RoceV2][index % 2]),
            Self::Single => (index, GidType::Ib),
        }
    }
}

/// The addresses of the host's interfaces that were up when this process first asked, IPv4 first.
///
/// They are not followed: every container that starts would then raise an event in every program.
#[inline]
pub fn host_addresses() -> &'static [Address] {
    static FOUND: OnceLock<Vec<Address>> = OnceLock::new();
    FOUND.get().unwrap_or_else(|| without_forks(|| FOUND.get_or_init(list_host_addresses)))
}

#[cold]
fn list_host_addresses() -> Vec<Address> {
    // A sandbox may forbid netlink. The port then has only its loopback addresses.
    let all = interfaces::list().unwrap_or_default();
    let listed = all.iter().filter(|entry| entry.is_enabled).filter_map(|entry| {
        let address = entry.address.filter(|&ip| !ip.is_loopback() && !is_link_local(ip))?;
        Some((Gid::from(address), interfaces::describe(&entry.name).ok()?.0))
    });
    let mut found = Vec::from_iter(listed);
    found.sort_by_key(|(gid, _)| gid.to_ip().is_ipv6());
    found
}

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
