//! Where a MAD goes.

use std::fs;
use std::path::PathBuf;

use adverb_verbs::{
    AddressVector, Error, Gid, GlobalRoute, Lid, LinkLayer, PortState, QpNumber, Result,
};

use super::abi::{Envelope, Mad, Refusal};
use super::agents::Firmware;
use super::servers::Server;
use crate::host::{Adapter, Host};

/// A requester's id is its QP's number, above this many bits that name its agent.
pub const AGENT_BITS: u32 = 5;

/// A port that has a GSI QP.
#[derive(Clone, Copy)]
pub struct Port<'a> {
    pub host: &'a Host,
    pub adapter: &'a Adapter,
    pub number: u8,
}

/// What becomes of a MAD.
pub enum Route {
    /// It goes to the file that has this QP.
    Qp(QpNumber),
    /// The port that it is for answers by itself.
    Answered(Box<Mad>),
    /// Nothing takes it.
    Lost,
}

impl<'a> Port<'a> {
    /// The port of the node `umad{index}`.
    pub fn of(host: &'a Host, index: usize) -> Result<Self> {
        let port = Self::all(host).nth(index);
        port.ok_or_else(|| Error::new(libc::ENXIO, format!("no port has the node umad{index}")))
    }

    fn all(host: &'a Host) -> impl Iterator<Item = Self> {
        host.management_ports().map(move |(adapter, number)| Self { host, adapter, number })
    }

    pub fn is_infiniband(self) -> Result<bool> {
        Ok(self.adapter.device.port(self.number)?.link_layer == LinkLayer::InfiniBand)
    }

    /// The directory in which its agents are registered.
    pub fn directory(self) -> Result<PathBuf> {
        let all = adverb_nic::private_path(&self.host.config.fabric, "umad")?;
        let path = all.join(format!("port-{}-{}", self.adapter.index, self.number));
        fs::create_dir_all(&path)
            .map_err(|error| Error::system(format_args!("creating {path:?}"), error))?;
        Ok(path)
    }

    /// The index of a GID in its table.
    pub fn gid_index(self, gid: Gid) -> Result<Option<usize>> {
        Ok(self.adapter.gids(self.number)?.iter().position(|it| it.is_some_and(|it| it.gid == gid)))
    }

    /// The path from here that an envelope asks for.
    pub fn path(self, envelope: &Envelope) -> AddressVector {
        let global = GlobalRoute {
            destination: Gid(envelope.gid),
            source_index: envelope.gid_index,
            flow_label: envelope.flow_label.get(),
            hop_limit: envelope.hop_limit,
            traffic_class: envelope.traffic_class,
        };
        AddressVector {
            port: self.number,
            lid: Lid(envelope.lid.get()),
            global: (envelope.has_grh != 0).then_some(global),
            service_level: envelope.service_level,
            ..AddressVector::default()
        }
    }

    /// What becomes of a MAD that is sent from here along `path`.
    pub fn route(self, path: &AddressVector, mad: &Mad) -> Result<Route> {
        if mad.is_response() {
            return Ok(Route::Qp(QpNumber(mad.requester.get() >> AGENT_BITS)));
        }
        let target = match mad.class {
            // There is no switch to take a hop through.
            Mad::DIRECTED_ROUTE => Some(self).filter(|_| mad.hop_count == 0),
            _ => self.reach(path)?,
        };
        let Some(target) = target else { return Ok(Route::Lost) };
        let directory = target.directory()?;
        let firmware =
            Firmware { adapter: target.adapter, port: target.number, directory: &directory };
        Ok(match (firmware.respond(mad)?, Server::find(&directory, mad)) {
            (Some(response), _) => Route::Answered(response.into()),
            (None, Some(qp)) => Route::Qp(qp),
            // As Linux's `generate_unmatched_resp`.
            (None, None) if matches!(mad.method, Mad::GET | Mad::SET) => {
                Route::Answered(mad.response(Err(Refusal::Unsupported)).into())
            }
            (None, None) => Route::Lost,
        })
    }

    /// The port of this host that a path leads to, if both ends are up.
    fn reach(self, path: &AddressVector) -> Result<Option<Self>> {
        let own = self.adapter.device.port(self.number)?;
        for other in [self].into_iter().chain(Self::all(self.host)) {
            let port = other.adapter.device.port(other.number)?;
            let is_named = match (port.link_layer, path.global) {
                (link, _) if link != own.link_layer => false,
                (LinkLayer::InfiniBand, _) => port.lid == path.lid,
                (_, Some(route)) => other.gid_index(route.destination)?.is_some(),
                (_, None) => false,
            };
            if is_named {
                return Ok(([own.state, port.state] == [PortState::Active; 2]).then_some(other));
            }
        }
        match path.global.filter(|_| own.link_layer != LinkLayer::InfiniBand) {
            Some(route) => {
                log::warn!("a MAD was lost: no port of this host has GID {}", route.destination);
            }
            None => log::warn!("a MAD was lost: no port has LID {}", path.lid.0),
        }
        Ok(None)
    }
}
