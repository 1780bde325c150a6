//! The traits that a device implements.
//!
//! Objects without a data path are plain handles, as they are in the kernel's ABI. Queues are
//! trait objects, so that posting and polling reach the device in one call. Every method may be
//! called from any thread. An optional verb refuses with `EOPNOTSUPP` until a device overrides it.
//!
//! Nothing is destroyed by dropping it, because destruction can be refused. The exception is the
//! [`Context`], which takes with it whatever it still holds.

use std::any::Any;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::{
    Access, AddressVector, AhId, AsyncEvent, Batch, ChannelId, Completion, CqId, CqSpec,
    DeviceAttributes, DeviceMemoryId, Error, EventsDelivered, Failure, FlowId, FlowRule, Gid,
    GidEntry, Identity, Key, Lid, Moderation, Notify, PdId, PortAttributes, PortCounters,
    PostError, QpAttributes, QpCapacities, QpMask, QpNumber, QpSpec, RecvRequest, Region, RegionId,
    RegionSpec, Result, RssSpec, SendRequest, Sge, SrqAttributes, SrqId, SrqNumber, SrqSpec,
    TableId, Token, Window, WindowId, WindowType, XrcdId, XrcdSpec, seam,
};

/// An RDMA device. Describing it costs little, and needs no open context.
pub trait Device: Send + Sync {
    /// Its name and GUID.
    fn identity(&self) -> &Identity;

    /// Its features and limits.
    fn attributes(&self) -> Result<DeviceAttributes>;

    /// The state of a port, counted from 1.
    fn port(&self, port: u8) -> Result<PortAttributes>;

    /// An entry of a port's GID table, or `None` if that entry is empty.
    fn gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>>;

    /// An entry of a port's P_Key table.
    fn pkey(&self, port: u8, index: u16) -> Result<u16>;

    /// The traffic that has crossed a port, from every process.
    fn counters(&self, port: u8) -> Result<PortCounters>;

    /// Opens it for use by this process.
    fn open(&self) -> Result<Arc<dyn Context>>;

    /// Creates a channel of the connection manager that serves it.
    fn create_cm_channel(&self) -> Result<Arc<dyn crate::cm::Channel>> {
        Err(Error::unsupported("connection management"))
    }
}

/// A queue of events behind a file descriptor that is readable while one is waiting.
pub trait EventSource<T>: AsFd + Send + Sync {
    /// Takes the next event if there is one. It never blocks.
    fn try_next(&self) -> Result<Option<T>>;

    /// Lets the device use a thread that is about to [`wait`](Self::wait), for a moment. Returns
    /// whether an event has come, and the thread must take that instead.
    fn spin(&self) -> bool {
        false
    }

    /// Returns when an event may be waiting, blocking as `read` on the file descriptor would: it
    /// fails with `EAGAIN` if that is non-blocking, and with `EINTR` on a signal that does not
    /// restart calls.
    ///
    /// It is a cancellation point of C threads, so it holds no lock and owns nothing as it sleeps.
    fn wait(&self) -> std::io::Result<()>;
}

/// An open device, and the owner of every object made through it. A vendor's own verbs are on the
/// type behind it.
#[allow(unused_variables, reason = "the optional verbs name their arguments for the reader")]
pub trait Context: Any + Send + Sync {
    /// Its asynchronous events.
    fn events(&self) -> &dyn EventSource<AsyncEvent>;

    /// Allocates a protection domain.
    fn alloc_pd(&self) -> Result<PdId>;

    /// Frees a protection domain that nothing belongs to.
    fn dealloc_pd(&self, pd: PdId) -> Result<()>;

    /// Registers a region.
    ///
    /// # Safety
    ///
    /// Until the region is deregistered, the device may read its memory, and write it if the
    /// access allows, whenever a local or remote request names it. Host memory that is not
    /// on-demand must stay mapped for as long as such requests can come.
    unsafe fn register(&self, spec: &RegionSpec) -> Result<Region>;

    /// Registers all of the process's memory, as `ib_get_dma_mr` does for the kernel's.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register), of every byte that a request can name.
    unsafe fn register_dma(&self, pd: PdId, access: Access) -> Result<Region> {
        // SAFETY: by this function's contract.
        unsafe { self.register(&RegionSpec::implicit(pd, access)) }
    }

    /// Replaces all that is known of a region. If this fails, the region is unchanged.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    unsafe fn reregister(&self, region: RegionId, spec: &RegionSpec) -> Result<Region> {
        Err(Error::unsupported("re-registration"))
    }

    /// Deregisters a region that no window is bound to. No access lands after this returns.
    fn deregister(&self, region: RegionId) -> Result<()>;

    /// Brings in pages of on-demand regions ahead of their use, for writing if `write`.
    fn prefetch(&self, pd: PdId, sges: &[Sge], write: bool) -> Result<()> {
        Err(Error::unsupported("on-demand paging"))
    }

    /// Allocates a memory window.
    fn alloc_window(&self, pd: PdId, kind: WindowType) -> Result<Window> {
        Err(Error::unsupported("memory windows"))
    }

    /// Allocates a key for fast registration: a window onto up to `max_pages` pages of `region`, in
    /// any order. It also serves as a local key, and any queue pair of its domain can invalidate it.
    fn alloc_fast_region(&self, region: RegionId, max_pages: u32) -> Result<Window> {
        Err(Error::unsupported("fast registration"))
    }

    /// Lists the `pieces` of its region that a fast region is to be made of, by the
    /// [bind](crate::Bind) that gives it `key`. They must meet each other at the ends of pages.
    fn stage_pages(&self, window: WindowId, key: Key, pieces: &[Range<u64>]) -> Result<()> {
        Err(Error::unsupported("fast registration"))
    }

    /// Unbinds and frees a memory window.
    fn dealloc_window(&self, window: WindowId) -> Result<()> {
        Err(Error::unsupported("memory windows"))
    }

    /// Allocates zeroed device memory.
    fn alloc_device_memory(&self, length: u64) -> Result<Box<dyn DeviceMemory>> {
        Err(Error::unsupported("device memory"))
    }

    /// Creates an address handle.
    fn create_ah(&self, pd: PdId, path: &AddressVector) -> Result<AhId>;

    /// Destroys an address handle.
    fn destroy_ah(&self, ah: AhId) -> Result<()>;

    /// Creates a completion channel.
    fn create_channel(&self) -> Result<Box<dyn CompletionChannel>>;

    /// Creates a completion queue.
    fn create_cq(&self, spec: &CqSpec) -> Result<Box<dyn CompletionQueue>>;

    /// Creates a shared receive queue.
    fn create_srq(&self, spec: &SrqSpec) -> Result<Box<dyn SharedReceiveQueue>> {
        Err(Error::unsupported("shared receive queues"))
    }

    /// Creates a queue pair.
    fn create_qp(&self, spec: &QpSpec) -> Result<Box<dyn QueuePair>>;

    /// Creates an indirection table, whose entries are a power of two of its work queues.
    fn create_table(&self, queues: &[QpNumber]) -> Result<TableId> {
        Err(Error::unsupported("RSS"))
    }

    /// Destroys an indirection table that no queue pair uses.
    fn destroy_table(&self, table: TableId) -> Result<()> {
        Err(Error::unsupported("RSS"))
    }

    /// Creates an RSS queue pair. It takes flow rules, and has no queues, attributes or number.
    fn create_rss_qp(&self, spec: &RssSpec) -> Result<Box<dyn QueuePair>> {
        Err(Error::unsupported("RSS"))
    }

    /// Destroys a flow rule.
    fn destroy_flow(&self, flow: FlowId) -> Result<()> {
        Err(Error::unsupported("flow rules"))
    }

    /// Opens an XRC domain.
    fn open_xrcd(&self, spec: &XrcdSpec<'_>) -> Result<XrcdId> {
        Err(Error::unsupported("XRC"))
    }

    /// Closes an XRC domain that nothing in this context belongs to.
    fn close_xrcd(&self, xrcd: XrcdId) -> Result<()> {
        Err(Error::unsupported("XRC"))
    }

    /// Opens an XRC target that any process created. It lives until its last holder destroys it.
    fn open_qp(&self, xrcd: XrcdId, number: QpNumber, token: Token) -> Result<Box<dyn QueuePair>> {
        Err(Error::unsupported("XRC"))
    }

    /// The clock that stamps completions.
    fn clock(&self) -> Result<u64> {
        Err(Error::unsupported("reading its clock"))
    }

    /// Nanoseconds since the Unix epoch at a reading of the [`clock`](Self::clock).
    fn wall_clock(&self, timestamp: u64) -> Result<u64> {
        Err(Error::unsupported("wall-clock timestamps"))
    }
}

/// Memory on the device.
pub trait DeviceMemory: Send + Sync {
    /// Its handle.
    fn id(&self) -> DeviceMemoryId;

    /// Copies into it.
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Copies out of it.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()>;

    /// Frees it, unless a region lies in it.
    fn destroy(&self) -> Result<()>;
}

/// Where armed completion queues announce themselves, each by its token.
pub trait CompletionChannel: EventSource<Token> {
    /// Its handle.
    fn id(&self) -> ChannelId;

    #[doc(hidden)]
    fn seam(&self) -> Option<&dyn seam::CompletionChannel> {
        None
    }

    /// Destroys it, unless a completion queue uses it.
    fn destroy(&self) -> Result<()>;
}

/// A completion queue.
pub trait CompletionQueue: Any + Send + Sync {
    /// Its handle.
    fn id(&self) -> CqId;

    /// How many CQEs it holds.
    fn capacity(&self) -> u32;

    /// Hands up to `limit` completions to `sink`, oldest first, and returns how many. The sink
    /// must not call the device.
    fn poll(&self, limit: usize, sink: &mut dyn FnMut(&Completion)) -> Result<usize>;

    /// Asks for one event when a matching completion is next added.
    fn arm(&self, notify: Notify) -> Result<()>;

    /// Sets how its events are held back.
    fn moderate(&self, _moderation: Moderation) -> Result<()> {
        Err(Error::unsupported("CQ moderation"))
    }

    /// Makes it hold at least `capacity` CQEs, keeping those that it has.
    fn resize(&self, _capacity: u32) -> Result<()> {
        Err(Error::unsupported("resizing a CQ"))
    }

    /// Destroys it, unless another queue uses it.
    fn destroy(&self) -> Result<EventsDelivered>;
}

/// A shared receive queue.
pub trait SharedReceiveQueue: Send + Sync {
    /// Its handle.
    fn id(&self) -> SrqId;

    /// The number that XRC requests name it by, if it is an XRC queue. mlx5 numbers any.
    fn number(&self) -> Option<SrqNumber>;

    /// Its size and limit.
    fn query(&self) -> Result<SrqAttributes>;

    /// Resizes it, sets its limit, or both.
    fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()>;

    /// Posts receives.
    ///
    /// # Safety
    ///
    /// As for [`QueuePair::post_recv`].
    unsafe fn post(&self, requests: &[RecvRequest<'_>], batch: Batch) -> Result<(), PostError>;

    /// Destroys it, unless a queue pair uses it. Its unpolled completions go with it.
    fn destroy(&self) -> Result<EventsDelivered>;
}

/// A queue pair.
pub trait QueuePair: Any + Send + Sync {
    /// Its address on the fabric.
    fn number(&self) -> QpNumber;

    /// The sizes that it was granted.
    fn capacities(&self) -> QpCapacities;

    /// Its attributes.
    fn query(&self) -> Result<QpAttributes>;

    /// Sets the attributes in `mask`. If this fails, none has changed.
    fn modify(&self, attributes: &QpAttributes, mask: QpMask) -> Result<()>;

    /// Posts requests to its send queue.
    ///
    /// # Safety
    ///
    /// The SGEs of an inline request, and a TSO header, must be readable memory of this process.
    /// Any other memory belongs to the device until the request, or a later one, completes, or the
    /// queue pair is reset or destroyed.
    unsafe fn post_send(&self, requests: &[SendRequest<'_>], batch: Batch)
    -> Result<(), PostError>;

    /// Posts requests to its receive queue.
    ///
    /// # Safety
    ///
    /// The memory of a request belongs to the device until the request completes, or its queue
    /// is reset or destroyed.
    unsafe fn post_recv(&self, requests: &[RecvRequest<'_>], batch: Batch)
    -> Result<(), PostError>;

    /// Joins a multicast group.
    fn attach(&self, _group: Gid, _lid: Lid) -> Result<()> {
        Err(Error::unsupported("multicast"))
    }

    /// Leaves a multicast group.
    fn detach(&self, _group: Gid, _lid: Lid) -> Result<()> {
        Err(Error::unsupported("multicast"))
    }

    /// Steers frames to it.
    fn create_flow(&self, _rule: &FlowRule) -> Result<FlowId> {
        Err(Error::unsupported("flow rules"))
    }

    /// The failure that began its flush, if the device knows why.
    fn failure(&self) -> Option<Failure> {
        None
    }

    /// Why a request failed that began no flush, as on SRD, if the device knows. It must be asked
    /// once for each such completion, in the order of polling.
    fn take_reason(&self, _completion: &Completion) -> Option<String> {
        None
    }

    #[doc(hidden)]
    fn seam(&self) -> Option<&dyn seam::QueuePair> {
        None
    }

    /// Destroys it, unless it is in a multicast group, a flow rule or an indirection table. Its
    /// unpolled completions go with it.
    fn destroy(&self) -> Result<EventsDelivered>;
}
