//! The driver's own pages, registered to hold queues.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use adverb_uverbs::dma::{Area, DmaBuffer};
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{Access, QpMask, QpState, Result};

use super::geometry::Geometry;
use crate::irdma::abi;
use crate::irdma::abi::{RegisterRegion, purpose};
use crate::irdma::layouts::{PAGE, shadow};

/// Registers queues in a protection domain that no program sees.
#[derive(Clone, Copy)]
pub struct Registrar {
    pd: u32,
}

/// Registered pages.
#[derive(Clone)]
pub struct QueueMemory {
    mapping: Arc<DmaBuffer>,
    handle: u32,
}

impl Registrar {
    pub fn new(pd: u32) -> Self {
        Self { pd }
    }

    pub fn qp(self, channel: &dyn Channel, geometry: Geometry) -> Result<QueueMemory> {
        let (send_pages, recv_pages) = (geometry.send.pages() as u16, geometry.recv.pages() as u16);
        let request = RegisterRegion { purpose: purpose::QP, send_pages, recv_pages, cq_pages: 0 };
        self.lend(channel, geometry.shadow_offset() + shadow::SIZE, request)
    }

    /// Room for `ring` bytes of a completion queue in whole pages, then for `more`.
    pub fn cq(self, channel: &dyn Channel, ring: usize, more: usize) -> Result<QueueMemory> {
        let pages = ring.div_ceil(PAGE);
        let request =
            RegisterRegion { purpose: purpose::CQ, cq_pages: pages as u16, ..Default::default() };
        self.lend(channel, pages * PAGE + more, request)
    }

    fn lend(
        self,
        channel: &dyn Channel,
        length: usize,
        request: RegisterRegion,
    ) -> Result<QueueMemory> {
        let mapping = DmaBuffer::private(length)?;
        let (address, access) = (mapping.address(), Access::LOCAL_WRITE.bits());
        let common = uverbs::RegisterRegion {
            address,
            length: length as u64,
            iova: address,
            pd: self.pd,
            access,
        };
        // SAFETY: no request can name a region of this domain, so only a queue made there uses it.
        let (created, ()) = unsafe { channel.lend(&common, &request) }?;
        Ok(QueueMemory { mapping, handle: created.handle })
    }
}

impl QueueMemory {
    pub fn address(&self) -> u64 {
        self.mapping.address()
    }

    pub fn area(&self, offset: usize, length: usize) -> Result<Area> {
        self.mapping.area(offset, length)
    }

    /// Makes what is to lie here, or else gives the pages up.
    pub fn unless_failing<T>(
        &self,
        channel: &dyn Channel,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        make().inspect_err(|_| self.release(channel))
    }

    pub fn release(&self, channel: &dyn Channel) {
        // If this fails, the region goes with the context.
        let _ = channel.call(&uverbs::DeregisterRegion { handle: self.handle });
    }
}

/// What a queue pair's two queues, and its completion queues, all need of it.
pub struct Shared {
    pub memory: QueueMemory,
    /// Whether it is known to be in ERR.
    pub failed: AtomicBool,
    /// Whether the device has been taking pushed WQEs.
    pub pushing: AtomicBool,
    handle: u32,
}

impl Shared {
    pub fn new(handle: u32, memory: QueueMemory) -> Self {
        Self { memory, failed: false.into(), pushing: false.into(), handle }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    /// The device flushes a queue once. What is posted after that needs another flush.
    #[cold]
    pub fn flush_again(&self, channel: &dyn Channel, queues: abi::ModifyQp) {
        let mut request = uverbs::ModifyQpEx::default();
        (request.base.handle, request.base.mask) = (self.handle, QpMask::STATE.bits());
        request.base.attributes.state = QpState::Error as u8;
        // The requests are posted whatever comes of this.
        let _ = channel.call_with::<_, ()>(&request, &queues);
    }
}
