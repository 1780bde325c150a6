//! Protection domains.

use std::fmt;
use std::sync::Arc;

use adverb_verbs::{Access, Memory, PdId};

use crate::error::destroyed;
use crate::memory::Heap;
use crate::{
    Buffer, CompletionQueue, Device, DeviceMemory, Qp, QpBuilder, Receiving, Region, Result,
    SharedMemory, SharedReceiveQueue, Transport,
};

/// A protection domain: its queue pairs, and their peers, can use its memory and no other.
///
/// Clones share it. Most programs need one; give each client its own to keep them apart.
#[derive(Clone)]
pub struct Domain {
    pub(crate) pd: Arc<Pd>,
    heaps: Arc<Heaps>,
}

/// Peers map whole pages, so buffers never lie in the files that they map.
#[derive(Default)]
struct Heaps {
    private: Heap,
    shared: Heap,
}

pub(crate) struct Pd {
    pub device: Device,
    pub id: PdId,
}

impl Domain {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let pd = Pd { id: device.context().alloc_pd()?, device: device.clone() };
        Ok(Self { pd: Arc::new(pd), heaps: Arc::default() })
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.pd.device
    }

    /// Allocates a buffer of `len` zeros, at most [`Buffer::MAX_CAPACITY`].
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Buffer::new(&self.pd, &self.heaps.private, len)
    }

    /// Allocates a buffer that holds a copy of `bytes`.
    pub fn buffer_from(&self, bytes: impl AsRef<[u8]>) -> Result<Buffer> {
        let bytes = bytes.as_ref();
        let mut buffer = self.buffer(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Allocates `len` zeros that peers may use as `access` says.
    pub fn shared_memory(&self, len: usize, access: Access) -> Result<SharedMemory> {
        SharedMemory::new(&self.pd, &self.heaps.shared, len, access)
    }

    /// Allocates `len` zeros on the device, which peers may use as `access` says.
    pub fn device_memory(&self, len: usize, access: Access) -> Result<DeviceMemory> {
        DeviceMemory::new(&self.pd, len, access)
    }

    /// A region with no memory behind it: sending from it sends zeros, and whatever is received
    /// into it vanishes.
    pub fn null_region(&self) -> Result<Region> {
        // SAFETY: there is no memory to be touched.
        unsafe { self.register(Memory::Null, usize::MAX, Access::LOCAL_WRITE) }
    }

    /// A region of all of the process's memory, like the kernel's DMA region. Its
    /// [parts](Region::part) go by address, and nothing is pinned. The model of qedr has it, and so
    /// does any device with implicit on-demand paging.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register), of the bytes that its parts name. With any remote
    /// `access`, that holds for every byte of the process.
    pub unsafe fn dma_region(&self, access: Access) -> Result<Region> {
        // SAFETY: by this function's contract.
        unsafe { Region::dma(&self.pd, access) }
    }

    /// Registers `len` bytes of memory that this crate did not allocate. `access` is taken as it
    /// is: without [`Access::LOCAL_WRITE`], nothing can be received or read into the region.
    ///
    /// # Safety
    ///
    /// The device may read the memory, and write it if `access` allows, until the region is
    /// deregistered: that is when it and its windows have been dropped, and every request that
    /// uses it has come back from its completion queue. Until then the memory must stay valid,
    /// and must not be accessed through a reference while a request or a peer may access it too,
    /// unless both only read.
    pub unsafe fn register(&self, memory: Memory, len: usize, access: Access) -> Result<Region> {
        // SAFETY: by this function's contract.
        unsafe { Region::new(&self.pd, memory, len, access, None) }
    }

    /// Creates a queue pair of the default size, whose requests complete on `cq`.
    pub fn qp<T: Transport>(&self, cq: &CompletionQueue) -> Result<Qp<T>> {
        self.qp_builder().build(cq)
    }

    /// Starts to describe a queue pair.
    pub fn qp_builder<T: Transport>(&self) -> QpBuilder<'_, T> {
        QpBuilder::new(self)
    }

    /// Creates a queue of `depth` receives, each of up to `pieces` chained buffers, for any number
    /// of queue pairs to draw on. They complete on `cq`.
    pub fn shared_receive_queue<T: Receiving>(
        &self,
        cq: &CompletionQueue,
        depth: u32,
        pieces: u32,
    ) -> Result<SharedReceiveQueue<T>> {
        SharedReceiveQueue::new(self, cq, depth, pieces, None)
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain").field("device", self.device()).field("id", &self.pd.id.0).finish()
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        destroyed("a protection domain", self.device.context().dealloc_pd(self.id));
    }
}
