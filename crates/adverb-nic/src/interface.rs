//! The network interface that a port reaches other hosts through.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};

use adverb_sys::fork::without_forks;
use adverb_verbs::{AddressVector, Error, Gid, Mtu, Result, ensure};
use adverb_wire::iwarp::Segment;
use adverb_wire::roce::{Flow, OVERHEAD, SRD_OVERHEAD};
use arc_swap::{ArcSwap, Guard};

use crate::gid_table::{GidLayout, MAX_GIDS, is_link_local};
use crate::sys::interfaces::{self, Entry, namespace};

const EMPTY: Gid = Gid([0; 16]);

static KNOWN: Mutex<Vec<&Interface>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    /// That of its port's GID table.
    layout: GidLayout,
    /// The network namespace that it is in, if that is known.
    namespace: Option<u32>,
    state: ArcSwap<State>,
}

/// What may change while programs run.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct State {
    pub is_enabled: bool,
    pub has_carrier: bool,
    /// Its own MTU.
    packet_len: usize,
    /// Its addresses. Each keeps its place for as long as the interface has it, and a gap is zero.
    pub gids: Vec<Gid>,
    /// The addresses of all this host's interfaces.
    host: Vec<Gid>,
}

impl Interface {
    pub fn find(name: &str, layout: GidLayout) -> Result<&'static Self> {
        with_known(|known| {
            if let Some(&found) = known.iter().find(|it| it.name == name && it.layout == layout) {
                return Ok(found);
            }
            let interface = &*Box::leak(Box::new(Self::look_up(name, layout)?));
            known.push(interface);
            Ok(interface)
        })
    }

    /// How it was when it was last [refreshed](Self::refresh).
    #[inline]
    pub fn state(&self) -> Guard<Arc<State>> {
        self.state.load()
    }

    /// Asks the kernel again, unless this thread has left its namespace.
    pub fn refresh(&self) {
        if namespace().is_none_or(|own| self.namespace.is_none_or(|its| its == own)) {
            with_known(|_| interfaces::list().map(|all| self.update(&all)).ok());
        }
    }

    /// The largest of RoCE's MTUs that fits it.
    pub fn mtu(&self) -> Mtu {
        self.state().fitting(OVERHEAD)
    }

    /// The same for SRD, whose headers are longer.
    pub fn srd_mtu(&self) -> Mtu {
        self.state().fitting(SRD_OVERHEAD)
    }

    #[inline]
    pub fn has_gid(&self, gid: Gid) -> bool {
        gid != EMPTY && self.state().gids.contains(&gid)
    }

    /// Its main address, or any other if it has lost that.
    pub fn main_gid(&self) -> Gid {
        let gids = &self.state().gids;
        gids.iter().skip(1).chain(gids).copied().find(|&gid| gid != EMPTY).unwrap_or(EMPTY)
    }

    /// Whether `gid` is an address of this host.
    pub fn is_own(&self, gid: Gid) -> bool {
        self.state().host.contains(&gid) || gid.to_ip().is_loopback()
    }

    /// Its first address of the same family and scope as `other`, or else just the same family.
    pub fn source_like(&self, other: Gid) -> Option<Gid> {
        let (state, other) = (self.state(), other.to_ip());
        let kin = |gid: &&Gid| **gid != EMPTY && gid.to_ip().is_ipv4() == other.is_ipv4();
        let unlike = |gid: &&Gid| is_link_local(gid.to_ip()) != is_link_local(other);
        state.gids.iter().filter(kin).min_by_key(unlike).copied()
    }

    /// The way along `path`, if that leaves this host.
    pub fn flow(&self, path: &AddressVector) -> Option<Flow> {
        let route = path.global.filter(|route| !self.is_own(route.destination))?;
        let (destination, chosen) = (route.destination, self.gid(route.source_index)?);
        let source = match chosen.to_ip().is_ipv4() == destination.to_ip().is_ipv4() {
            true => chosen,
            false => self.source_like(destination).filter(|_| destination.is_multicast())?,
        };
        Some(Flow {
            source,
            source_port: (route.flow_label ^ route.flow_label >> 14) as u16,
            destination,
            traffic_class: route.traffic_class,
            hop_limit: if route.hop_limit == 0 { 64 } else { route.hop_limit },
        })
    }

    /// The most payload for which an iWARP frame fits one TCP segment.
    pub fn frame_payload(&self) -> usize {
        const IPV6_AND_TCP: usize = 40 + 32;
        let packet_len = self.state().packet_len.clamp(least_packet_len(), 1 << 15);
        (packet_len - IPV6_AND_TCP - Segment::OVERHEAD) & !3
    }

    pub fn check_mtu(&self, mtu: Mtu) -> Result<()> {
        ensure!(
            mtu.bytes() <= self.mtu().bytes(),
            "path_mtu is {mtu}, but {0} carries {1}: use the port's active_mtu, or raise the MTU \
             of {0} to {2}",
            self.name,
            self.mtu(),
            mtu.bytes() as usize + OVERHEAD
        );
        Ok(())
    }

    /// The address at this place among [its own](State::gids).
    #[inline]
    pub fn address(&self, place: usize) -> Option<Gid> {
        self.state().gids.get(place).copied().filter(|&gid| gid != EMPTY)
    }

    fn gid(&self, index: u8) -> Option<Gid> {
        self.address(self.layout.entry(index.into()).0)
    }

    fn look_up(name: &str, layout: GidLayout) -> Result<Self> {
        let all = interfaces::list()
            .map_err(|error| Error::system("listing network interfaces", error))?;
        let has_address = all.iter().any(|entry| entry.name == name && entry.address.is_some());
        let (Ok((index, mtu)), true) = (interfaces::describe(name), has_address) else {
            return Err(unknown(name, &all));
        };
        let least = least_packet_len();
        ensure!(mtu >= least, "the MTU of {name:?} is {mtu}; raise it to at least {least}");
        let (name, namespace, state) = (name.into(), namespace(), ArcSwap::default());
        let interface = Self { name, index, layout, namespace, state };
        interface.update(&all).map_err(|error| Error::system("reading an interface", error))?;
        Ok(interface)
    }

    /// One that has been deleted stays down, since sockets are bound to its index.
    fn update(&self, all: &[Entry]) -> io::Result<()> {
        let packet_len = match interfaces::describe(&self.name) {
            Ok((index, mtu)) => Some(mtu).filter(|_| index == self.index),
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => None,
            Err(error) => return Err(error),
        };
        let own = || all.iter().filter(|entry| entry.name == self.name && packet_len.is_some());
        let wanted = arrange(own().filter_map(|entry| entry.address).collect());
        let gids = match self.layout {
            GidLayout::Single => vec![wanted.get(1).copied().unwrap_or(EMPTY); 2],
            _ => merge(&self.state().gids, &wanted),
        };
        self.state.store(Arc::new(State {
            is_enabled: own().any(|entry| entry.is_enabled),
            has_carrier: own().any(|entry| entry.has_carrier),
            packet_len: packet_len.unwrap_or(0),
            gids,
            host: all.iter().filter_map(|entry| entry.address).map(Gid::from).collect(),
        }));
        Ok(())
    }
}

impl State {
    pub fn is_up(&self) -> bool {
        self.is_enabled && self.has_carrier
    }

    fn fitting(&self, overhead: usize) -> Mtu {
        let fits = |mtu: &&Mtu| mtu.bytes() as usize + overhead <= self.packet_len;
        *Mtu::ALL.iter().rfind(fits).unwrap_or(&Mtu::Mtu256)
    }
}

fn with_known<T>(action: impl FnOnce(&mut Vec<&'static Interface>) -> T) -> T {
    without_forks(|| action(&mut KNOWN.lock().unwrap_or_else(PoisonError::into_inner)))
}

fn least_packet_len() -> usize {
    Mtu::Mtu256.bytes() as usize + OVERHEAD
}

/// The error for an interface that is not among those with addresses.
fn unknown(name: &str, all: &[Entry]) -> Error {
    let addressed = all.iter().filter(|entry| entry.address.is_some());
    let names = BTreeSet::from_iter(addressed.map(|entry| format!("{:?}", entry.name)));
    let names = Vec::from_iter(names).join(", ");
    let reason = format!("no interface named {name:?} has an IP address; those that do: {names}");
    Error::new(libc::ENODEV, reason)
}

/// Orders addresses as Linux's rxe does: link-local, IPv4, then the rest. Scripts take index 1 for
/// the main address, so without a link-local one that has index 0 as well.
fn arrange(mut addresses: Vec<IpAddr>) -> Vec<Gid> {
    addresses.sort_by_key(|&address| (is_link_local(address), address.is_ipv6()));
    let link_local = addresses.iter().position(|&address| is_link_local(address));
    let first = match link_local {
        Some(at @ 1..) => Some(addresses.remove(at)),
        _ => addresses.first().copied(),
    };
    first.into_iter().chain(addresses).take(MAX_GIDS).map(Gid::from).collect()
}

/// The table with the `wanted` GIDs. Those that the `old` has stay where they are, and each other
/// goes to its own place if that is free.
fn merge(old: &[Gid], wanted: &[Gid]) -> Vec<Gid> {
    let kept = |gid: &Gid| if wanted.contains(gid) { *gid } else { EMPTY };
    let mut table = Vec::from_iter(old.iter().map(kept));
    table.resize(GidLayout::Fitted.len(old.len().max(wanted.len())), EMPTY);
    let new = || wanted.iter().enumerate().filter(|(_, gid)| !old.contains(gid));
    for (index, &gid) in new() {
        if table[index] == EMPTY {
            table[index] = gid;
        }
    }
    for (_, &gid) in new() {
        if let (false, Some(free)) =
            (table.contains(&gid), table.iter().position(|&it| it == EMPTY))
        {
            table[free] = gid;
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Vec<IpAddr> {
        text.split(' ').map(|word| word.parse().unwrap()).collect()
    }

    #[test]
    fn the_main_address_has_index_one() {
        for (addresses, table) in [
            ("2001:db8::1 fe80::1 192.0.2.1", "fe80::1 192.0.2.1 2001:db8::1"),
            ("192.0.2.1", "192.0.2.1 192.0.2.1"),
            ("fe80::1", "fe80::1 fe80::1"),
        ] {
            assert_eq!(
                Vec::from_iter(arrange(parse(addresses)).into_iter().map(Gid::to_ip)),
                parse(table)
            );
        }
    }

    #[test]
    fn an_address_keeps_its_index_while_others_come_and_go() {
        let mut table = Vec::new();
        for (addresses, start) in [
            ("fe80::1 192.0.2.1 2001:db8::1", "fe80::1 192.0.2.1 2001:db8::1 ::"),
            ("fe80::1 192.0.2.1 192.0.2.9 2001:db8::1", "fe80::1 192.0.2.1 2001:db8::1 192.0.2.9"),
            ("192.0.2.9", ":: :: :: 192.0.2.9"),
            ("fe80::1 192.0.2.1 192.0.2.9", "fe80::1 192.0.2.1 :: 192.0.2.9"),
        ] {
            table = merge(&table, &arrange(parse(addresses)));
            assert_eq!(Vec::from_iter(table[..4].iter().map(|gid| gid.to_ip())), parse(start));
        }
    }
}
