//! Binding, listening and resolving.

use std::ops::RangeInclusive;

use adverb_verbs::cm::{Address, Destination, EventKind, Id, PortSpace};
use adverb_verbs::{Error, QpType, Result, ensure};

use super::{Manager, Network, Port};
use crate::cm::endpoint::{Endpoint, Phase};
use crate::cm::message::Service;
use crate::cm::path;

/// Linux's default range.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

impl<N: Network> Manager<N> {
    pub fn bind(&mut self, id: Id, address: Address) -> Result<()> {
        let endpoint = self.endpoint(id)?;
        endpoint.expect(&[Phase::New], "bind")?;
        let (space, shared) = (endpoint.space, endpoint.reuse_address);
        self.check_local(address)?;
        let port = match address.port() {
            0 => self.claim_any(space)?,
            port if self.ports.contains_key(&(space, port)) => {
                self.check_free(id, address, shared).map(|()| port)?
            }
            port if self.network.claim((space, port))? => port,
            port => return Err(in_use(format!("another process on the fabric has port {port}"))),
        };
        self.ports.entry((space, port)).or_default().push(id);
        let endpoint = self.endpoint(id)?;
        (endpoint.phase, endpoint.source) = (Phase::Bound, Some(address.with_port(port)));
        Ok(())
    }

    pub fn listen(&mut self, id: Id) -> Result<()> {
        let Some(address) = self.endpoint(id)?.source else {
            self.bind(id, Address::Ip(([0; 4], 0).into()))?;
            return self.listen(id);
        };
        self.endpoint(id)?.expect(&[Phase::Bound], "listen")?;
        self.check_free(id, address, false)?;
        let Endpoint { space, ipv6_only, .. } = *self.endpoint(id)?;
        if let (PortSpace::Tcp, Address::Ip(address)) = (space, address) {
            self.network.listen(address, ipv6_only)?;
        }
        let endpoint = self.endpoint(id)?;
        (endpoint.phase, endpoint.reuse_address) = (Phase::Listening, false);
        Ok(())
    }

    pub fn resolve_address(
        &mut self,
        id: Id,
        source: Option<Address>,
        destination: Address,
    ) -> Result<()> {
        let endpoint = self.endpoint(id)?;
        endpoint.expect(&[Phase::New, Phase::Bound], "resolve an address")?;
        let wanted = endpoint.source.or(source).unwrap_or(destination.wildcard());
        ensure!(wanted.is_like(destination), "{wanted} and {destination} differ in family");
        let unbound = endpoint.phase == Phase::New;
        let host = self.choose_source(wanted, destination)?;
        if unbound {
            self.bind(id, wanted)?;
        }
        let endpoint = self.endpoint(id)?;
        endpoint.source = endpoint.source.map(|bound| host.with_port(bound.port()));
        (endpoint.phase, endpoint.destination) = (Phase::AddressResolved, Some(destination));
        self.notify(id, EventKind::AddressResolved);
        Ok(())
    }

    pub fn resolve_route(&mut self, id: Id) -> Result<()> {
        self.endpoint(id)?.expect(&[Phase::AddressResolved], "resolve a route")?;
        match self.network.check_port_is_up() {
            Ok(()) => {
                self.endpoint(id)?.phase = Phase::RouteResolved;
                self.notify(id, EventKind::RouteResolved);
            }
            Err(down) => {
                log::warn!("a route was not resolved: {down}");
                self.report(id, EventKind::RouteError, -down.errno());
            }
        }
        Ok(())
    }

    /// The multicast group that the identifier would join. Attaching a queue pair does the rest.
    pub fn group(&mut self, id: Id, group: Address) -> Result<Destination> {
        let (profile, random) = (self.profile, self.network.random());
        let endpoint = self.endpoint(id)?;
        let (source, kind) = (endpoint.attached("join a group")?, endpoint.kind);
        endpoint.expect(&[Phase::Bound, Phase::AddressResolved], "join a group")?;
        ensure!(kind == QpType::Ud, "only UD can join a multicast group, not {kind}");
        path::group(profile, endpoint.space, source, group, random)
    }

    pub(super) fn listener(&self, service: &Service) -> Option<(Id, &Endpoint<N::Peer>)> {
        let found =
            self.bound_to((service.space, service.server.port())).find(|(_, own, other)| {
                other.phase == Phase::Listening && other.covers(*own, service.server)
            });
        found.map(|(id, _, endpoint)| (id, endpoint))
    }

    pub(super) fn unbind(&mut self, id: Id) {
        let Some(Endpoint { space, source: Some(source), phase, .. }) = self.endpoints.get(&id)
        else {
            return;
        };
        if let (PortSpace::Tcp, Phase::Listening, Address::Ip(address)) = (space, phase, source) {
            self.network.stop_listening(*address);
        }
        let port = (*space, source.port());
        let Some(users) = self.ports.get_mut(&port) else { return };
        users.retain(|&user| user != id);
        if users.is_empty() {
            self.ports.remove(&port);
            self.network.release(port);
        }
    }

    fn bound_to(&self, port: Port) -> impl Iterator<Item = (Id, Address, &Endpoint<N::Peer>)> {
        self.ports.get(&port).into_iter().flatten().filter_map(|id| {
            let endpoint = self.endpoints.get(id)?;
            Some((*id, endpoint.source?, endpoint))
        })
    }

    fn check_local(&self, address: Address) -> Result<()> {
        let (gid, ip) = (address.host(), address.host().to_ip());
        let local = match address {
            _ if address.is_wildcard() => true,
            Address::Ib { .. } => self.profile.gids().any(|entry| entry.gid == gid),
            Address::Ip(_) if ip.is_loopback() || ip.is_multicast() => ip.is_loopback(),
            Address::Ip(address) => self.network.is_local(address),
        };
        let foreign =
            || Error::new(libc::EADDRNOTAVAIL, format!("{ip} is not an address of this host"));
        if local { Ok(()) } else { Err(foreign().routine()) }
    }

    /// Checks that `id` can have `address`, beside those that allow it if it is `shared`.
    fn check_free(&self, id: Id, address: Address, shared: bool) -> Result<()> {
        let endpoint = &self.endpoints[&id];
        let mut rivals = self
            .bound_to((endpoint.space, address.port()))
            .filter(|&(user, _, other)| user != id && !(shared && other.reuse_address));
        match rivals
            .find(|(_, own, other)| other.covers(*own, address) || endpoint.covers(address, *own))
        {
            Some((_, taken, _)) => Err(in_use(format!("another id is bound to {taken}"))),
            None => Ok(()),
        }
    }

    fn claim_any(&self, space: PortSpace) -> Result<u16> {
        let start = self.network.random() as usize % EPHEMERAL_PORTS.len();
        for port in EPHEMERAL_PORTS.skip(start).chain(EPHEMERAL_PORTS.take(start)) {
            if !self.ports.contains_key(&(space, port)) && self.network.claim((space, port))? {
                return Ok(port);
            }
        }
        let (first, last) = EPHEMERAL_PORTS.into_inner();
        Err(Error::new(libc::EADDRNOTAVAIL, format!("ports {first} to {last} are all in use")))
    }

    /// The address to reach `destination` from, for a program that has asked for `wanted`.
    fn choose_source(&self, wanted: Address, destination: Address) -> Result<Address> {
        let host = if wanted.is_wildcard() { self.source_for(destination) } else { wanted };
        let outward = self.profile.interface.filter(|_| path::is_remote(self.profile, destination));
        // Another host is reached only through the NIC's interface, whatever the routing table says.
        let Some(interface) = outward.filter(|it| !it.gids.contains(&host.host())) else {
            return Ok(host);
        };
        let own = interface.source_like(destination.host()).filter(|_| wanted.is_wildcard());
        own.map(|own| Address::Ip((own.to_ip(), 0).into())).ok_or_else(|| {
            let name = &interface.name;
            let reason = format!("{name} has no address that leads from {wanted} to {destination}");
            Error::new(libc::ENETUNREACH, reason)
        })
    }

    fn source_for(&self, destination: Address) -> Address {
        let ip = destination.host().to_ip();
        let remote = destination.as_ip().filter(|_| !ip.is_loopback() && !ip.is_unspecified());
        let routed = remote.and_then(|remote| self.network.source_for(remote));
        routed.map_or(path::loopback(destination), Address::Ip)
    }
}

fn in_use(reason: String) -> Error {
    // Programs that look for a free port meet this.
    Error::new(libc::EADDRINUSE, reason).routine()
}
