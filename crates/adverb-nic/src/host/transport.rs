//! A transport: the queue pairs of one shard on one port, and their traffic.

use std::sync::Arc;

use adverb_sys::part::Part;
use adverb_verbs::{Gid, PortCounters, Result};

use super::choice::DataPath;
use super::endpoint::Qps;
use super::ethernet::Ethernet;
use super::exports::Exports;
use super::multicast::Multicast;
use super::network::Network;
use super::peers::Peers;
use super::progress_mode::{Activity, ProgressMode};
use super::retry::Retries;
use super::xrc::Arriving;
use crate::fabric::board::Counters;
use crate::fabric::{Attachment, Fabric};
use crate::links::Links;
use crate::net::{self, Lane, LaneClaim};
use crate::objects::Objects;
use crate::objects::numbers::Places;
use crate::objects::xrc::Xrc;
use crate::port::{DevicePort, PortId};

/// What a device gives each of its transports.
pub struct Equipment {
    pub links: Arc<Links>,
    pub xrc: Arc<Xrc>,
    /// A QP has its number before it has a port, so a device's ports share one lane.
    pub lane: Option<LaneClaim>,
    /// What peers need for direct access, unless it is off.
    pub exports: Option<Arc<Exports>>,
    pub strict: bool,
    pub statistics: bool,
    pub data_path: DataPath,
}

/// What a transport keeps for life.
pub struct Setup {
    pub port: DevicePort,
    /// The host's other ports that have an interface.
    pub other_ports: Vec<DevicePort>,
    pub fabric: Arc<Fabric>,
    /// Its slot in this process's seat.
    pub slot: u8,
    pub counters: Part<Counters>,
    /// The traffic of those who had that slot before it.
    pub earlier: PortCounters,
    /// The same counters, if its QPs are to count their requests.
    pub statistics: Option<Part<Counters>>,
    pub links: Arc<Links>,
    pub xrc: Arc<Xrc>,
    pub exports: Option<Arc<Exports>>,
    pub strict: bool,
    pub data_path: DataPath,
}

pub struct Transport {
    pub qps: Qps,
    pub peers: Peers,
    pub mode: ProgressMode,
    setup: Setup,
    retries: Retries,
    multicast: Multicast,
    ethernet: Ethernet,
    arriving: Arriving,
    network: Option<Box<Network>>,
}

/// A [`Transport`] at work, with the objects of its shard.
pub struct Host<'a> {
    pub objects: &'a mut Objects,
    pub qps: &'a mut Qps,
    pub peers: &'a mut Peers,
    pub mode: &'a mut ProgressMode,
    pub setup: &'a Setup,
    pub retries: &'a mut Retries,
    pub multicast: &'a mut Multicast,
    pub ethernet: &'a mut Ethernet,
    /// The messages that have begun to arrive through XRC targets.
    pub arriving: &'a mut Arriving,
    /// The way to other hosts, if its port has one.
    pub network: &'a mut Option<Box<Network>>,
}

impl Setup {
    /// The `source_host` of a completion for a datagram from a port of this host.
    pub fn source_host(&self, from: PortId) -> u16 {
        if from == self.port.id { 0 } else { net::host_number(self.first_gid(from)) }
    }

    /// The GID that a port of this host is known by.
    pub fn first_gid(&self, id: PortId) -> Gid {
        let port = std::iter::once(&self.port).chain(&self.other_ports).find(|port| port.id == id);
        let first = port.and_then(|port| port.gid(0));
        first.map_or(Gid::link_local(id.guid()), |entry| entry.gid)
    }
}

impl Transport {
    pub fn new(
        equipment: &Equipment,
        port: DevicePort,
        other_ports: Vec<DevicePort>,
        attachment: Attachment,
        places: Places,
    ) -> Result<Self> {
        let Equipment { links, xrc, lane, exports, strict, statistics, data_path } = equipment;
        let (fabric, slot) = (attachment.fabric.clone(), attachment.slot);
        let lane = lane.as_ref().map_or(Lane(0), |claim| claim.lane);
        let network = net::Transport::open(&fabric, slot, port, lane)?.map(Network::new);
        let setup = Setup {
            port,
            other_ports,
            fabric,
            slot,
            counters: attachment.counters(),
            earlier: attachment.counters().read(),
            statistics: statistics.then(|| attachment.counters()),
            links: links.clone(),
            xrc: xrc.clone(),
            exports: exports.clone(),
            strict: *strict,
            data_path: *data_path,
        };
        let mode = ProgressMode::new(Activity::new(attachment, links.clone()));
        let (retries, multicast, ethernet, arriving) = Default::default();
        let (qps, peers) = (Qps::new(places), Peers::new());
        Ok(Self { qps, peers, mode, setup, retries, multicast, ethernet, arriving, network })
    }

    #[inline]
    pub fn slot(&self) -> u8 {
        self.setup.slot
    }

    #[inline(always)]
    pub fn host<'a>(&'a mut self, objects: &'a mut Objects) -> Host<'a> {
        let Self { qps, peers, mode, setup, retries, multicast, ethernet, arriving, network } =
            self;
        Host { objects, qps, peers, mode, setup, retries, multicast, ethernet, arriving, network }
    }
}
