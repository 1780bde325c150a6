//! The regions that hold queues. A driver registers one, then names it in the command that makes
//! the queue.

use std::collections::HashMap;
use std::sync::Arc;

use adverb_uverbs::dma::{Area, DmaBuffer};
use adverb_uverbs::{Call, Layout};
use adverb_verbs::{Error, Memory, RegionId, RegionSpec, Result, ensure};

use super::context::Terms;
use crate::irdma::abi::{RegisterRegion, feature, purpose};
use crate::irdma::layouts::{PAGE, shadow};
use crate::irdma::model::variant::Kernel;
use crate::model::udata::check_sizes;

/// A context's.
#[derive(Default)]
pub struct QueueRegions(HashMap<RegionId, Entry>);

struct Entry {
    region: QueueRegion,
    /// The address by which a command finds it, until one has.
    name: Option<u64>,
}

/// Pinned pages, and how the driver said that they are divided.
#[derive(Clone)]
pub struct QueueRegion {
    memory: Arc<DmaBuffer>,
    pages: RegisterRegion,
}

impl QueueRegions {
    /// `irdma_reg_user_mr`. It takes note of a region only if that is for a queue.
    pub fn add(
        &mut self,
        terms: &Terms,
        id: RegionId,
        spec: &RegionSpec,
        call: &Call<'_>,
    ) -> Result<()> {
        let Memory::Host { address } = spec.memory else {
            let is_offered = terms.kernel != Kernel::I40iw;
            return is_offered.then_some(()).ok_or_else(|| Error::unsupported("dma-buf regions"));
        };
        check_sizes(call, size_of::<RegisterRegion>(), 0)?;
        let pages = RegisterRegion::from_prefix(call.driver_request);
        let [cq, recv, send] = [pages.cq_pages, pages.recv_pages, pages.send_pages].map(u64::from);
        // `irdma_reg_user_mr_type_qp` and its siblings. The last page is the shadow area's.
        let needed = match pages.purpose {
            purpose::MEMORY => return Ok(()),
            purpose::QP => send + recv + 1,
            purpose::SRQ => recv + 1,
            purpose::CQ => cq + u64::from(!terms.chip.has(feature::RESIZE)),
            other => return Err(Error::invalid(format!("irdma has no regions of type {other}"))),
        };
        // Linux checks this only on iWARP, but the device always starts at a page.
        ensure!(address.is_multiple_of(PAGE), "the queue at {address:#x} does not start a page");
        let pinned = spec.length.div_ceil(PAGE as u64);
        ensure!(needed <= pinned, "the queue needs {needed} pages, but its region has {pinned}");
        // SAFETY: the driver lends this memory until it deregisters it, which fails while any
        // queue has a view of it.
        let memory = unsafe { DmaBuffer::borrowed(address as u64, spec.length as usize) }?;
        self.0.insert(id, Entry { region: QueueRegion { memory, pages }, name: Some(spec.iova) });
        Ok(())
    }

    /// `irdma_rereg_user_mr`, which i40iw lacks.
    pub fn check_reregistration(&self, terms: &Terms, id: RegionId) -> Result<()> {
        if terms.kernel == Kernel::I40iw {
            return Err(Error::unsupported("re-registration"));
        }
        ensure!(!self.0.contains_key(&id), "the region of a queue cannot be re-registered");
        Ok(())
    }

    /// `irdma_del_memlist`.
    pub fn check_removal(&self, id: RegionId) -> Result<()> {
        match self.0.get(&id) {
            Some(entry) if Arc::strong_count(&entry.region.memory) > 1 => {
                Err(Error::busy("a queue still lies in the region"))
            }
            _ => Ok(()),
        }
    }

    pub fn remove(&mut self, id: RegionId) {
        self.0.remove(&id);
    }

    /// `irdma_get_pbl`: each region serves one command, which has its own `errno` for finding none.
    pub fn take(&mut self, purpose: u16, address: u64, errno: i32) -> Result<QueueRegion> {
        let is_named = |entry: &&mut Entry| {
            (entry.region.pages.purpose, entry.name) == (purpose, Some(address))
        };
        let Some(entry) = self.0.values_mut().find(is_named) else {
            return Err(Error::new(errno, format!("no queue was registered at {address:#x}")));
        };
        entry.name = None;
        Ok(entry.region.clone())
    }
}

/// `irdma_handle_q_mem` finds each part by the counts of pages alone. Linux does not compare those
/// with the sizes of the rings, and the device would overrun what is too short.
impl QueueRegion {
    /// The send ring and the receive ring, which have so many bytes.
    pub fn work_rings(&self, send: usize, recv: usize) -> Result<[Area; 2]> {
        let (sends, receives) = (self.pages.send_pages.into(), self.pages.recv_pages.into());
        self.part("shadow area", sends + receives, 1, shadow::SIZE)?;
        Ok([
            self.part("send ring", 0, sends, send)?,
            self.part("receive ring", sends, receives, recv)?,
        ])
    }

    /// The ring of a completion queue, or its shadow area if that has a region of its own.
    pub fn cq_ring(&self, length: usize) -> Result<Area> {
        self.part("CQ", 0, self.pages.cq_pages.into(), length)
    }

    /// The shadow area that follows the ring of a completion queue.
    pub fn cq_shadow(&self) -> Result<Area> {
        self.part("shadow area", self.pages.cq_pages.into(), 1, shadow::SIZE)
    }

    fn part(&self, name: &str, first: usize, pages: usize, length: usize) -> Result<Area> {
        let area = self.memory.area(first * PAGE, length).ok().filter(|_| length <= pages * PAGE);
        area.ok_or_else(|| {
            Error::invalid(format!(
                "the {name} has {length} bytes, more than was registered for it"
            ))
        })
    }
}
