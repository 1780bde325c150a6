//! The devices that a program has.

use std::sync::Arc;

use adverb_families::model::Nameplate;
use adverb_families::{Nic, Nics};
use adverb_nic::Config;
use adverb_verbs::provider::Device;
use adverb_verbs::{GidEntry, LinkLayer, Result, Transport};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

/// A program's devices. Making one touches nothing.
#[derive(Clone)]
pub struct Host {
    pub(crate) adapters: Vec<Adapter>,
    pub(crate) config: Config,
}

/// One of them.
#[derive(Clone)]
pub(crate) struct Adapter {
    /// Its place in the list, which is also the number of its `uverbs` node.
    pub index: u8,
    pub kind: Nic,
    pub ports: u8,
    pub device: Arc<dyn Device>,
    /// The software NIC under it, which is the device itself unless that is a model.
    pub nic: Arc<dyn Device>,
    /// Only a model has one.
    pub nameplate: Option<Nameplate>,
}

impl Host {
    /// There is none if the devices are the kernel's, which describes them itself.
    pub fn new(nics: &Nics, config: Config) -> Result<Option<Self>> {
        if nics.is_host() {
            return Ok(None);
        }
        let adapter = |((kind, config), index): ((Nic, Config), u8)| {
            let model = kind.model(&config);
            let (ports, device) = (config.ports, kind.devices(config)?.remove(0));
            let nic = model.as_ref().map_or_else(|| device.clone(), |model| model.software_nic());
            let nameplate = model.map(|model| model.nameplate());
            Ok(Adapter { index, kind, ports, device, nic, nameplate })
        };
        let adapters = nics.configs(&config).into_iter().zip(0..).map(adapter);
        Ok(Some(Self { adapters: adapters.collect::<Result<_>>()?, config }))
    }

    /// The ports that have a GSI QP. The one at index `N` has the node `umadN`.
    pub(crate) fn management_ports(&self) -> impl Iterator<Item = (&Adapter, u8)> {
        let has_gsi = |adapter: &&Adapter| adapter.device.identity().transport == Transport::Ib;
        let adapters = self.adapters.iter().filter(has_gsi);
        adapters.flat_map(|adapter| (1..=adapter.ports).map(move |port| (adapter, port)))
    }
}

impl Adapter {
    pub fn name(&self) -> &str {
        &self.device.identity().name
    }

    /// Its `enum rdma_node_type`, and the name of that.
    pub fn node_type(&self) -> (u8, &'static str) {
        match self.device.identity().transport {
            Transport::Ib => (1, "CA"),
            Transport::Iwarp => (4, "RNIC"),
            Transport::Unspecified => (7, "unspecified"),
        }
    }

    /// The name of its device node for verbs.
    pub fn verbs_node(&self) -> String {
        format!("uverbs{}", self.index)
    }

    /// A port's GID table.
    pub fn gids(&self, port: u8) -> Result<Vec<Option<GidEntry>>> {
        let entries = self.device.port(port)?.gid_table_len;
        (0..entries).map(|index| self.device.gid(port, index)).collect()
    }

    /// The indexes of a port's network interfaces. Loopback comes last, because programs bind the
    /// first one's address, and only a real address gives a librdmacm id its device.
    pub fn interfaces(&self, port: u8) -> Result<Vec<u32>> {
        const LOOPBACK: u32 = 1;
        // InfiniBand's GIDs name no interface. The host's first stands in for IPoIB.
        if self.device.port(port)?.link_layer == LinkLayer::InfiniBand {
            let first = adverb_nic::host_addresses().first().map(|&(_, interface)| interface);
            return Ok(vec![first.filter(|_| (self.index, port) == (0, 1)).unwrap_or(LOOPBACK)]);
        }
        let named = self.gids(port)?.into_iter().flatten().map(|entry| entry.interface);
        let mut interfaces = Vec::from_iter(named.filter(|&index| index != 0));
        interfaces.sort_by_key(|&index| index == LOOPBACK);
        interfaces.dedup();
        Ok(interfaces)
    }
}

pub(crate) fn interface_name(index: u32) -> Option<String> {
    let socket = socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    netdevice::index_to_name(socket.ok()?, index).ok()
}
