//! The device and its contexts.

use std::ops::Range;
use std::sync::Arc;

use adverb_nic::inspect::take_faults;
use adverb_sys::worker::Worker;
use adverb_verbs::provider::{
    self, CompletionChannel, CompletionQueue, DeviceMemory, EventSource, QueuePair,
    SharedReceiveQueue,
};
use adverb_verbs::{
    Access, AddressVector, AhId, AsyncEvent, CqSpec, DeviceAttributes, Error, FlowId, GidEntry,
    Identity, Key, PdId, PortAttributes, PortCounters, QpCapacities, QpNumber, QpSpec, QpType,
    Region, RegionId, RegionSpec, Result, RssSpec, Sge, SrqSpec, TableId, Token, Window, WindowId,
    WindowType, XrcdId, XrcdSpec, cm, ensure,
};

use super::backlog::Backlog;
use super::queues::{Cq, Qp, Srq};
use super::sender::Sender;
use super::session::{Session, State};
use crate::capture::Capture;
use crate::census::{self, Kind, Pinned};
use crate::fault::{Plan, Verb};
use crate::{Settings, memory};

pub struct Device {
    device: Arc<dyn provider::Device>,
    plan: Arc<Plan>,
}

pub(super) struct Context {
    session: Arc<Session>,
    timer: Option<Worker>,
    pub(super) device: Arc<dyn provider::Context>,
}

impl Device {
    pub fn new(device: Arc<dyn provider::Device>, settings: Settings) -> Self {
        let plan = Arc::new(Plan::new(settings));
        if !plan.settings.faults.is_empty() {
            take_faults(device.identity().guid, &plan);
        }
        Self { device, plan }
    }
}

impl provider::Device for Device {
    fn identity(&self) -> &Identity {
        self.device.identity()
    }

    fn attributes(&self) -> Result<DeviceAttributes> {
        self.device.attributes()
    }

    fn port(&self, port: u8) -> Result<PortAttributes> {
        self.device.port(port)
    }

    fn gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        self.device.gid(port, index)
    }

    fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.device.pkey(port, index)
    }

    fn counters(&self, port: u8) -> Result<PortCounters> {
        self.device.counters(port)
    }

    fn open(&self) -> Result<Arc<dyn provider::Context>> {
        self.plan.call(Verb::OpenDevice)?;
        census::begin();
        let capture = self.plan.settings.capture.as_deref();
        let capture = capture.map(|path| Capture::open(path, self.device.clone())).transpose()?;
        let session = Arc::new(Session::new(self.plan.clone(), capture));
        let (device, timed, woken) = (self.device.open()?, session.clone(), session.clone());
        let timer =
            Worker::start("adverb-timer", move || woken.wake_timer(), move || timed.keep_time())
                .map_err(|error| Error::system("starting a thread", error))?;
        Ok(Arc::new(Context { session, timer: Some(timer), device }))
    }

    fn create_cm_channel(&self) -> Result<Arc<dyn cm::Channel>> {
        self.device.create_cm_channel()
    }
}

impl Context {
    /// Has `verb` create a completion queue, and puts the layer over that.
    pub(super) fn wrap_cq(
        &self,
        spec: &CqSpec,
        verb: impl FnOnce() -> Result<Box<dyn CompletionQueue>>,
    ) -> Result<Box<dyn CompletionQueue>> {
        let session = self.session.clone();
        session.plan.call(Verb::CreateCq)?;
        let device = verb()?;
        let backlog = Backlog::new(spec, session.is_strict().then(|| session.plan.dice()));
        session.lock()?.backlogs.insert(device.id(), backlog);
        Ok(self.session.created(Kind::Cq, Box::new(Cq { session, device })))
    }

    /// The same for a queue pair.
    pub(super) fn wrap_qp(
        &self,
        spec: &QpSpec,
        verb: impl FnOnce() -> Result<Box<dyn QueuePair>>,
    ) -> Result<Box<dyn QueuePair>> {
        let session = self.session.clone();
        session.plan.call(Verb::CreateQp)?;
        let device = verb()?;
        if spec.kind == QpType::XrcRecv {
            // It has no queues, and several processes hold it.
            return Ok(device);
        }
        let mut state = self.session.lock()?;
        if let Some(backlog) = spec.recv_cq.and_then(|cq| state.backlogs.get_mut(&cq)) {
            backlog.takes_receives = true;
        }
        if spec.kind == QpType::Dct {
            // It has no queues either, and may have no number yet.
            return Ok(device);
        }
        let (granted, device) = (device.capacities(), Arc::<dyn QueuePair>::from(device));
        let capacities =
            if session.is_strict() { least(spec.capacities, granted) } else { granted };
        let sender = Sender::new(device.clone(), spec, capacities, session.plan.dice());
        state.senders.insert(device.number(), sender);
        let kind = if spec.kind == QpType::Wq { Kind::Wq } else { Kind::Qp };
        Ok(self.session.created(kind, Box::new(Qp { session, device, capacities, kind })))
    }

    /// Has `verb` register a region, in place of an `old` one if there is one.
    fn admit_region(
        &self,
        old: Option<RegionId>,
        spec: &RegionSpec,
        verb: impl FnOnce() -> Result<Region>,
    ) -> Result<Region> {
        let is_strict = self.session.is_strict();
        ensure!(
            !is_strict || spec.length != 0 || memory::host(spec).is_none(),
            "strict: the region has no bytes, which some NICs refuse"
        );
        let (region, memory) = (verb()?, &mut self.session.lock()?.around.memory);
        old.inspect(|&old| memory.remove(old));
        let pins = is_strict && !spec.access.contains(Access::ON_DEMAND);
        let pinned = memory::host(spec).filter(|_| pins).map(|host| Pinned::new(host, spec.length));
        memory.insert(region, spec, pinned);
        Ok(region)
    }
}

impl provider::Context for Context {
    fn events(&self) -> &dyn EventSource<AsyncEvent> {
        self.device.events()
    }

    fn alloc_pd(&self) -> Result<PdId> {
        self.session.plan.call(Verb::AllocPd)?;
        Ok(self.session.created(Kind::Pd, self.device.alloc_pd()?))
    }

    fn dealloc_pd(&self, pd: PdId) -> Result<()> {
        self.session.destroy(Kind::Pd, || self.device.dealloc_pd(pd), |_| ())
    }

    unsafe fn register(&self, spec: &RegionSpec) -> Result<Region> {
        self.session.plan.call(Verb::RegMr)?;
        // SAFETY: by this function's contract.
        let region = self.admit_region(None, spec, || unsafe { self.device.register(spec) })?;
        Ok(self.session.created(Kind::Region, region))
    }

    unsafe fn register_dma(&self, pd: PdId, access: Access) -> Result<Region> {
        self.session.plan.call(Verb::RegMr)?;
        // SAFETY: by this function's contract.
        let register = || unsafe { self.device.register_dma(pd, access) };
        let region = self.admit_region(None, &RegionSpec::implicit(pd, access), register)?;
        Ok(self.session.created(Kind::Region, region))
    }

    unsafe fn reregister(&self, region: RegionId, spec: &RegionSpec) -> Result<Region> {
        // SAFETY: by this function's contract.
        self.admit_region(Some(region), spec, || unsafe { self.device.reregister(region, spec) })
    }

    fn deregister(&self, region: RegionId) -> Result<()> {
        self.session.plan.call(Verb::DeregMr)?;
        let forget = |state: &mut State| state.around.memory.remove(region);
        self.session.destroy(Kind::Region, || self.device.deregister(region), forget)
    }

    fn prefetch(&self, pd: PdId, sges: &[Sge], write: bool) -> Result<()> {
        self.device.prefetch(pd, sges, write)
    }

    fn alloc_window(&self, pd: PdId, kind: WindowType) -> Result<Window> {
        self.session.plan.call(Verb::AllocMw)?;
        Ok(self.session.created(Kind::Window, self.device.alloc_window(pd, kind)?))
    }

    fn alloc_fast_region(&self, region: RegionId, max_pages: u32) -> Result<Window> {
        Ok(self.session.created(Kind::Window, self.device.alloc_fast_region(region, max_pages)?))
    }

    fn stage_pages(&self, window: WindowId, key: Key, pieces: &[Range<u64>]) -> Result<()> {
        self.device.stage_pages(window, key, pieces)
    }

    fn dealloc_window(&self, window: WindowId) -> Result<()> {
        self.session.destroy(Kind::Window, || self.device.dealloc_window(window), |_| ())
    }

    fn alloc_device_memory(&self, length: u64) -> Result<Box<dyn DeviceMemory>> {
        self.device.alloc_device_memory(length)
    }

    fn create_ah(&self, pd: PdId, path: &AddressVector) -> Result<AhId> {
        self.session.plan.call(Verb::CreateAh)?;
        let ah = self.device.create_ah(pd, path)?;
        if let Some(capture) = &mut self.session.lock()?.around.capture {
            capture.paths.insert(ah, *path);
        }
        Ok(self.session.created(Kind::Ah, ah))
    }

    fn destroy_ah(&self, ah: AhId) -> Result<()> {
        // A request that named it could no longer be posted, even to fail.
        if let Ok(mut state) = self.session.lock() {
            state.release_all();
        }
        let forget = |state: &mut State| {
            state.around.capture.as_mut().and_then(|capture| capture.paths.remove(&ah));
        };
        self.session.destroy(Kind::Ah, || self.device.destroy_ah(ah), forget)
    }

    fn create_channel(&self) -> Result<Box<dyn CompletionChannel>> {
        self.session.plan.call(Verb::CreateCompChannel)?;
        self.device.create_channel()
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<Box<dyn CompletionQueue>> {
        self.wrap_cq(spec, || self.device.create_cq(spec))
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<Box<dyn SharedReceiveQueue>> {
        self.session.plan.call(Verb::CreateSrq)?;
        let (session, device) = (self.session.clone(), self.device.create_srq(spec)?);
        let srq = Srq { session, device, xrc_cq: spec.xrc.map(|(_, cq)| cq) };
        Ok(self.session.created(Kind::Srq, Box::new(srq)))
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<Box<dyn QueuePair>> {
        self.wrap_qp(spec, || self.device.create_qp(spec))
    }

    fn create_table(&self, queues: &[QpNumber]) -> Result<TableId> {
        Ok(self.session.created(Kind::Table, self.device.create_table(queues)?))
    }

    fn destroy_table(&self, table: TableId) -> Result<()> {
        self.session.destroy(Kind::Table, || self.device.destroy_table(table), |_| ())
    }

    fn create_rss_qp(&self, spec: &RssSpec) -> Result<Box<dyn QueuePair>> {
        self.session.plan.call(Verb::CreateQp)?;
        let (session, device) = (self.session.clone(), self.device.create_rss_qp(spec)?.into());
        let qp = Qp { session, device, capacities: QpCapacities::default(), kind: Kind::Qp };
        Ok(self.session.created(Kind::Qp, Box::new(qp)))
    }

    fn destroy_flow(&self, flow: FlowId) -> Result<()> {
        self.session.destroy(Kind::Flow, || self.device.destroy_flow(flow), |_| ())
    }

    fn open_xrcd(&self, spec: &XrcdSpec<'_>) -> Result<XrcdId> {
        self.device.open_xrcd(spec)
    }

    fn close_xrcd(&self, xrcd: XrcdId) -> Result<()> {
        self.device.close_xrcd(xrcd)
    }

    fn open_qp(&self, xrcd: XrcdId, number: QpNumber, token: Token) -> Result<Box<dyn QueuePair>> {
        self.device.open_qp(xrcd, number, token)
    }

    fn clock(&self) -> Result<u64> {
        self.device.clock()
    }

    fn wall_clock(&self, timestamp: u64) -> Result<u64> {
        self.device.wall_clock(timestamp)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        match (self.session.close(), self.timer.take()) {
            (Ok(()), Some(timer)) => timer.join(),
            // The thread is not in a forked child. Its share keeps the session from being dropped.
            (_, timer) => std::mem::forget(timer),
        }
    }
}

/// A queue that a queue pair does not have is granted nothing, whatever was asked.
fn least(asked: QpCapacities, granted: QpCapacities) -> QpCapacities {
    QpCapacities {
        max_send_wr: asked.max_send_wr.min(granted.max_send_wr),
        max_recv_wr: asked.max_recv_wr.min(granted.max_recv_wr),
        max_send_sge: asked.max_send_sge.min(granted.max_send_sge),
        max_recv_sge: asked.max_recv_sge.min(granted.max_recv_sge),
        max_inline_data: asked.max_inline_data.min(granted.max_inline_data),
    }
}
