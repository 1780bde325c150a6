//! An open software NIC: the provider traits, over a device.

mod cq;
mod device_memory;
mod qp;
mod region;
mod rss;
mod srq;

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use adverb_sys::clock::clock;
use adverb_verbs::provider::{
    self, CompletionChannel, CompletionQueue, DeviceMemory, EventSource, QueuePair,
    SharedReceiveQueue,
};
use adverb_verbs::{
    AddressVector, AhId, AsyncEvent, CqSpec, Error, FlowId, Key, PdId, QpNumber, QpSpec, QpType,
    Region, RegionId, RegionSpec, Result, RssSpec, Sge, SrqSpec, Subject, TableId, Token, Window,
    WindowId, WindowType, XrcdId, XrcdSpec,
};

use self::device_memory::Allocations;
use crate::device::{Creator, Device};
use crate::host::steering;
use crate::limits;
use crate::objects::keys::{Registration, fast};
use crate::objects::table::Owner;
use crate::runtime::OpenDevice;

pub struct Context {
    device: OpenDevice,
    creator: Arc<Creator>,
    owner: Owner,
    device_memory: Arc<Allocations>,
}

/// An object of a device, as its context names it.
struct Handle<Id> {
    device: OpenDevice,
    owner: Owner,
    id: Id,
}

impl Context {
    pub fn new(device: OpenDevice) -> Result<Self> {
        let creator = device.get()?.open()?;
        Ok(Self { device, owner: creator.owner, creator, device_memory: Arc::default() })
    }

    fn handle<Id>(&self, id: Id) -> Handle<Id> {
        Handle { device: self.device.clone(), owner: self.owner, id }
    }

    fn prepare(&self, spec: &RegionSpec) -> Result<Registration> {
        let device: Weak<Device> = Arc::downgrade(self.device.get()?);
        region::prepare(spec, &self.device_memory, device)
    }
}

impl provider::Context for Context {
    fn events(&self) -> &dyn EventSource<AsyncEvent> {
        &*self.creator.events
    }

    fn alloc_pd(&self) -> Result<PdId> {
        self.device.get()?.alloc_pd(self.owner)
    }

    fn dealloc_pd(&self, pd: PdId) -> Result<()> {
        self.device.destroy(|device| device.dealloc_pd(self.owner, pd))
    }

    unsafe fn register(&self, spec: &RegionSpec) -> Result<Region> {
        let (region, device) = (self.prepare(spec)?, self.device.get()?);
        // SAFETY: by this function's contract.
        let register = || unsafe { device.keys.registry().register(self.owner, region) };
        device.in_pd(self.owner, spec.pd, register)
    }

    unsafe fn reregister(&self, id: RegionId, spec: &RegionSpec) -> Result<Region> {
        let (region, device) = (self.prepare(spec)?, self.device.get()?);
        // SAFETY: by this function's contract.
        let replace = || unsafe { device.keys.registry().reregister(self.owner, id, region) };
        let (region, old) = device.in_pd(self.owner, spec.pd, replace)?;
        device.retire_key(old);
        Ok(region)
    }

    fn deregister(&self, region: RegionId) -> Result<()> {
        self.device.destroy(|device| {
            let retired = device.keys.registry().deregister(self.owner, region);
            retired.map(|retired| device.retire_key(retired))
        })
    }

    fn prefetch(&self, pd: PdId, sges: &[Sge], write: bool) -> Result<()> {
        self.device.get()?.prefetch(self.owner, pd, sges, write)
    }

    fn alloc_window(&self, pd: PdId, kind: WindowType) -> Result<Window> {
        self.device.get()?.alloc_window(self.owner, pd, kind)
    }

    fn alloc_fast_region(&self, region: RegionId, max_pages: u32) -> Result<Window> {
        self.device.get()?.alloc_fast_region(self.owner, region, max_pages)
    }

    fn stage_pages(&self, window: WindowId, key: Key, pieces: &[Range<u64>]) -> Result<()> {
        fast::stage_pages(&mut self.device.get()?.keys.registry(), self.owner, window, key, pieces)
    }

    fn dealloc_window(&self, window: WindowId) -> Result<()> {
        self.device.destroy(|device| {
            let retired = device.keys.registry().dealloc_window(self.owner, window);
            retired.map(|retired| device.retire_key(retired))
        })
    }

    fn alloc_device_memory(&self, length: u64) -> Result<Box<dyn DeviceMemory>> {
        Ok(Box::new(self.device_memory.allocate(length)?))
    }

    fn create_ah(&self, pd: PdId, path: &AddressVector) -> Result<AhId> {
        self.device.get()?.create_ah(self.owner, pd, path)
    }

    fn destroy_ah(&self, ah: AhId) -> Result<()> {
        self.device.destroy(|device| device.destroy_ah(self.owner, ah))
    }

    fn create_channel(&self) -> Result<Box<dyn CompletionChannel>> {
        let (id, shared) = self.device.get()?.create_channel(self.owner)?;
        Ok(Box::new(cq::Channel::new(self.handle(id), shared)))
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<Box<dyn CompletionQueue>> {
        let (id, capacity, channel) = self.device.get()?.create_cq(&self.creator, spec)?;
        Ok(Box::new(cq::Queue::new(self.handle(id), capacity, channel)))
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<Box<dyn SharedReceiveQueue>> {
        let (id, number) = self.device.get()?.create_srq(&self.creator, spec)?;
        Ok(Box::new(srq::Queue { handle: self.handle(id), number }))
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<Box<dyn QueuePair>> {
        let device = self.device.get()?;
        limits::check_offers(device.config.link, spec.kind)?;
        if spec.kind.is_dynamic() && device.config.net.is_some() {
            return Err(Error::unsupported("DC with --net").routine());
        }
        if spec.kind == QpType::XrcRecv {
            let missing = || Error::invalid("a QP of type XRC_RECV needs an XRC domain");
            let (xrcd, notifier) =
                (spec.xrcd.ok_or_else(missing)?, self.creator.notifier(Subject::Qp(spec.token)));
            let (id, number) = device.xrc.create_target(self.owner, xrcd, notifier)?;
            return Ok(Box::new(qp::Target { handle: self.handle(id), number }));
        }
        let parts = device.create_qp(&self.creator, spec)?;
        let (number, capacities) = (parts.number, parts.capacities);
        Ok(Box::new(qp::Pair { handle: self.handle(parts.index), number, capacities }))
    }

    fn create_table(&self, queues: &[QpNumber]) -> Result<TableId> {
        steering::create_table(
            &mut self.device.get()?.first_shard().first_host(),
            self.owner,
            queues,
        )
    }

    fn destroy_table(&self, table: TableId) -> Result<()> {
        self.device.destroy(|device| {
            steering::destroy_table(&mut device.first_shard().first_host(), self.owner, table)
        })
    }

    fn create_rss_qp(&self, spec: &RssSpec) -> Result<Box<dyn QueuePair>> {
        Ok(Box::new(self.handle(self.device.get()?.create_rss_qp(self.owner, spec)?)))
    }

    fn destroy_flow(&self, flow: FlowId) -> Result<()> {
        self.device.destroy(|device| {
            steering::destroy_flow(&mut device.first_shard().first_host(), self.owner, flow)
        })
    }

    fn open_xrcd(&self, spec: &XrcdSpec<'_>) -> Result<XrcdId> {
        self.device.get()?.xrc.open_domain(self.owner, spec)
    }

    fn close_xrcd(&self, xrcd: XrcdId) -> Result<()> {
        self.device.destroy(|device| device.xrc.close_domain(self.owner, xrcd))
    }

    fn open_qp(&self, xrcd: XrcdId, number: QpNumber, token: Token) -> Result<Box<dyn QueuePair>> {
        let notifier = self.creator.notifier(Subject::Qp(token));
        let id = self.device.get()?.xrc.open_target(self.owner, xrcd, number, notifier)?;
        Ok(Box::new(qp::Target { handle: self.handle(id), number }))
    }

    fn clock(&self) -> Result<u64> {
        Ok(clock())
    }

    fn wall_clock(&self, timestamp: u64) -> Result<u64> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        Ok(now.wrapping_sub(clock()).wrapping_add(timestamp))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let closed = self.device.destroy(|device| device.close(self.owner));
        closed.expect("only a context's own objects use its objects");
    }
}
