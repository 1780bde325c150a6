//! Address handles. Each is a path, ready to be copied into WQEs.

use std::sync::Arc;

use adverb_sys::lock::Lock;
use adverb_uverbs::dma::{DmaBuffer, Ring};
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{AddressVector, AhId, Error, LinkLayer, PortAttributes, Result};
use slab::Slab;

use crate::driver::Creation;
use crate::mlx5::abi;
use crate::mlx5::layouts::Path;

pub const MAX_PATHS: u32 = 1 << u16::BITS;
const STRIDE: usize = 64;

pub struct Paths {
    /// Pages that cost nothing until they are used, and that posting reads without a lock.
    memory: Arc<DmaBuffer>,
    table: Ring<Path>,
    taken: Lock<Slab<()>>,
    ethernet_ports: Vec<u8>,
}

impl Paths {
    pub fn new(channel: &dyn Channel, ports: u8) -> Result<Self> {
        let mut ethernet_ports = Vec::new();
        for port in 1..=ports {
            let answer = channel.call(&uverbs::QueryPort { port, ..Default::default() })?;
            if PortAttributes::from(&answer).link_layer == LinkLayer::Ethernet {
                ethernet_ports.push(port);
            }
        }
        let memory = DmaBuffer::private(MAX_PATHS as usize * STRIDE)?;
        let table = memory.ring(0, MAX_PATHS, STRIDE)?;
        Ok(Self { memory, table, taken: Lock::default(), ethernet_ports })
    }

    /// The paths, by the low half of their handles.
    pub fn table(&self) -> Ring<Path> {
        self.table.clone()
    }

    /// The kernel checks the path, and on Ethernet finds the next hop.
    pub fn add(&self, creation: &mut Creation<'_, uverbs::CreateAh>) -> Result<u16> {
        let mut taken = self.taken.lock();
        let number = u16::try_from(taken.vacant_key()).map_err(|_| {
            Error::exhausted(format!("a context may have {MAX_PATHS} address handles"))
        })?;
        let path = AddressVector::from(&creation.request.address);
        let is_ethernet = self.ethernet_ports.contains(&path.port);
        // rdma-core shows Linux no path on InfiniBand, so there a rate that Linux refuses works.
        creation.request.address.static_rate *= u8::from(is_ethernet);
        let (_, abi::AhCreated { mac, .. }) = creation.execute(&())?;
        self.table.write(number.into(), &Path::encode(&path, is_ethernet.then_some(mac)));
        taken.insert(());
        Ok(number)
    }

    pub fn remove(&self, number: u16) {
        self.taken.lock().try_remove(number.into());
    }

    /// Where a handle's path lies.
    pub fn address(&self, ah: AhId) -> u64 {
        self.memory.address() + u64::from(ah.0 % MAX_PATHS) * STRIDE as u64
    }
}
