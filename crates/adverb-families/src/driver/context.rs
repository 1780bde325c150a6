//! A context, and the objects that have no data path.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use adverb_sys::fork::Generation;
use adverb_sys::lock::{Guard, Lock};
use adverb_uverbs::method::{Advise, RegisterDeviceMemory, RegisterDmaBuf};
use adverb_uverbs::steering::{DestroyFlow, DestroyTable};
use adverb_uverbs::{Channel, EventFile, Queue, abi};
use adverb_verbs::provider::{
    CompletionChannel, CompletionQueue, Context, DeviceMemory, EventSource, QueuePair,
    SharedReceiveQueue,
};
use adverb_verbs::{
    Access, AddressVector, AhId, AsyncEvent, CqId, CqSpec, DeviceAttributes, Error, FlowId, Key,
    Memory, PdId, PortAttributes, QpNumber, QpSpec, QpType, Region, RegionId, RegionSpec, Result,
    RssSpec, Sge, SrqId, SrqSpec, TableId, Token, Window, WindowId, WindowType, XrcdId, XrcdSpec,
};
use zerocopy::IntoBytes;

use super::bare::BareQp;
use super::cq::DriverCq;
use super::dct::DriverDct;
use super::events::{AsyncEvents, DriverChannel, Listeners};
use super::qp::DriverQp;
use super::reader::Reader;
use super::srq::DriverSrq;
use super::steering::{self, DriverWq, Wqs};
use super::{Creation, Driver, Extras, FastRegions, KnownRegion, KnownWindow};

/// The kernel knows nothing of null regions. Their handles count from here, above any of its own.
const FIRST_NULL_REGION: u32 = 1 << 31;

/// An open device of the family `D`, whether real or modelled.
pub struct DriverContext<D: Driver> {
    pub(super) driver: D,
    pub(super) channel: Arc<dyn Channel>,
    pub(super) listeners: Arc<Listeners>,
    pub(super) cqs: Arc<Cqs<D>>,
    pub(super) wqs: Arc<Wqs>,
    pub(super) events: AsyncEvents,
    completion_vectors: u32,
    generation: Generation,
    ahs: Lock<Ahs>,
    null_regions: AtomicU32,
}

pub(super) type Cqs<D> = Lock<Readers<D>>;
type Readers<D> = HashMap<CqId, Arc<Lock<Reader<<D as Driver>::Completions>>>>;

/// The kernel's handles. Several may share a number, so an id has a serial above the number.
#[derive(Default)]
struct Ahs {
    handles: HashMap<AhId, u32>,
    serial: u16,
}

impl<D: Driver> DriverContext<D> {
    /// Opens the device at the other end of `channel`.
    pub fn open(channel: Arc<dyn Channel>) -> Result<Self> {
        let (driver, created) = D::open(&*channel)?;
        Ok(Self {
            driver,
            channel,
            listeners: Arc::default(),
            cqs: Arc::default(),
            wqs: Arc::default(),
            // SAFETY: the command made the file descriptor for its caller.
            events: AsyncEvents(unsafe { EventFile::adopt(created.async_fd) }, Arc::default()),
            completion_vectors: created.completion_vectors,
            generation: Generation::current(),
            ahs: Lock::default(),
            null_regions: AtomicU32::new(0),
        })
    }

    /// The family's own part.
    pub fn driver(&self) -> &D {
        &self.driver
    }

    /// Whether its device is a model.
    pub fn is_modelled(&self) -> bool {
        self.channel.is_model()
    }

    /// The device's features and limits.
    pub fn attributes(&self) -> DeviceAttributes {
        let all = D::EXTRAS.limit(self.driver.attributes());
        DeviceAttributes { completion_vectors: self.completion_vectors, ..all }
    }

    /// The state of a port.
    pub fn port(&self, port: u8) -> Result<PortAttributes> {
        Ok((&self.channel().call(&abi::QueryPort { port, ..Default::default() })?).into())
    }

    /// Creates a completion queue with the family's own options.
    pub fn create_cq_with(
        &self,
        spec: &CqSpec,
        options: D::CqOptions,
    ) -> Result<Box<dyn CompletionQueue>> {
        Ok(Box::new(DriverCq::create(self, spec, options)?))
    }

    /// Creates a queue pair with the family's own options.
    pub fn create_qp_with(
        &self,
        spec: &QpSpec,
        options: D::QpOptions,
    ) -> Result<Box<dyn QueuePair>> {
        Ok(match spec.kind {
            QpType::XrcRecv => Box::new(BareQp::create_target(self, spec)?),
            QpType::Dct => Box::new(DriverDct::create(self, spec, options)?),
            QpType::Wq => Box::new(DriverWq::create(self, spec)?),
            _ => Box::new(DriverQp::create(self, spec, options)?),
        })
    }

    /// Takes note that the program will post to a shared receive queue by itself.
    pub(crate) fn watch_srq(&self, srq: SrqId) {
        self.channel().watch(Queue::SharedRecv(srq.0));
    }

    fn note_region(&self, handle: u32, [lkey, rkey]: [u32; 2], spec: &RegionSpec) -> Region {
        let region = Region { id: RegionId(handle), lkey: Key(lkey), rkey: Key(rkey) };
        if let Some(keys) = self.driver.keys() {
            let known = KnownRegion { region, pd: spec.pd, access: spec.access };
            let old = keys.regions.lock().insert(region.id, known);
            old.inspect(|old| keys.extents.remove(old.region.lkey.0));
            keys.extents.insert(lkey, spec);
        }
        region
    }

    fn alloc_null_region(&self) -> Result<Region> {
        let lkey = self.driver.keys().and_then(|keys| keys.null);
        let lkey = lkey.ok_or_else(|| Error::unsupported("the null region"))?;
        let id = RegionId(FIRST_NULL_REGION | self.null_regions.fetch_add(1, Ordering::Relaxed));
        Ok(Region { id, lkey, rkey: Key(0) })
    }

    /// The number of the kernel's driver, for a method that belongs to `feature`.
    fn number_for(feature: Extras) -> Result<u32> {
        D::EXTRAS.check(feature, true).map(|()| D::NUMBER.unwrap_or_default())
    }

    /// What a model lends of the verbs that only the kernel has, if the driver can use them.
    fn kernel_verbs(&self) -> Option<(Arc<dyn Context>, &FastRegions)> {
        self.channel.kernel_verbs().zip(self.driver.fast_regions())
    }

    /// Refuses a forked child, which may find any lock held.
    pub(super) fn cqs(&self) -> Result<Guard<'_, Readers<D>>> {
        self.generation.check().map(|()| self.cqs.lock())
    }

    /// The channel, for a family's own objects to keep.
    pub(crate) fn shared_channel(&self) -> Arc<dyn Channel> {
        self.channel.clone()
    }

    pub(super) fn channel(&self) -> &dyn Channel {
        &*self.channel
    }
}

impl<D: Driver> Context for DriverContext<D> {
    fn events(&self) -> &dyn EventSource<AsyncEvent> {
        &self.events
    }

    fn alloc_pd(&self) -> Result<PdId> {
        self.driver.alloc_pd(self.channel()).map(PdId)
    }

    fn dealloc_pd(&self, pd: PdId) -> Result<()> {
        self.channel().call(&abi::DeallocPd { handle: pd.0 })
    }

    unsafe fn register(&self, spec: &RegionSpec) -> Result<Region> {
        if matches!(spec.memory, Memory::Null) {
            return self.alloc_null_region();
        }
        if let Memory::Device { id, offset } = spec.memory {
            let (memory, pd, access) = (id.0, spec.pd.0, spec.access.bits());
            let length = spec.length;
            let method =
                RegisterDeviceMemory { memory, offset, length, pd, access, ..Default::default() };
            // SAFETY: it names none of the process's memory.
            let made = unsafe {
                self.channel().perform(Self::number_for(Extras::DEVICE_MEMORY)?, method)
            }?;
            return Ok(self.note_region(made.handle, [made.lkey, made.rkey], spec));
        }
        if let (Memory::Descriptor { file, offset }, Some(driver)) = (&spec.memory, D::NUMBER) {
            spec.check()?;
            let method = RegisterDmaBuf {
                pd: spec.pd.0,
                offset: *offset,
                length: spec.length,
                iova: spec.iova,
                file: file.as_fd().as_raw_fd(),
                access: spec.access.bits(),
                ..Default::default()
            };
            // SAFETY: the file descriptor is open, and the rest is the caller's promise.
            let made = unsafe { self.channel().perform(driver, method) }?;
            return Ok(self.note_region(made.handle, [made.lkey, made.rkey], spec));
        }
        // SAFETY: the caller's promise.
        let created =
            unsafe { D::lend_region(self.channel(), &registration(spec)?, &spec.memory) }?;
        Ok(self.note_region(created.handle, [created.lkey, created.rkey], spec))
    }

    unsafe fn register_dma(&self, pd: PdId, access: Access) -> Result<Region> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.kernel_verbs() {
                Some((kernel, _)) => kernel.register_dma(pd, access),
                None => self.register(&RegionSpec::implicit(pd, access)),
            }
        }
    }

    unsafe fn reregister(&self, region: RegionId, spec: &RegionSpec) -> Result<Region> {
        let changes = abi::CHANGE_RANGE | abi::CHANGE_PD | abi::CHANGE_ACCESS;
        let request =
            abi::ReregisterRegion { handle: region.0, changes, region: registration(spec)? };
        // SAFETY: the caller's promise.
        let keys = unsafe { D::lend_region(self.channel(), &request, &spec.memory) }?;
        Ok(self.note_region(region.0, keys, spec))
    }

    fn deregister(&self, region: RegionId) -> Result<()> {
        self.generation.check()?;
        if region.0 >= FIRST_NULL_REGION {
            return Ok(());
        }
        // The handle may be given out again at once, so it leaves the table in the same step.
        let known = self.driver.keys().map(|keys| (keys.regions.lock(), keys));
        self.channel().call(&abi::DeregisterRegion { handle: region.0 })?;
        if let Some((mut known, keys)) = known
            && let Some(old) = known.remove(&region)
        {
            keys.extents.remove(old.region.lkey.0);
        }
        Ok(())
    }

    fn prefetch(&self, pd: PdId, sges: &[Sge], write: bool) -> Result<()> {
        let advice = if write { Advise::WRITE } else { Advise::READ };
        let sges = sges.iter().flat_map(|&sge| abi::Sge::from(sge).as_bytes().to_vec()).collect();
        let method = Advise { pd: pd.0, advice, flags: Advise::WAITS, sges };
        // SAFETY: it names only memory that is registered.
        unsafe { self.channel().perform(Self::number_for(Extras::ON_DEMAND_PAGING)?, method) }
            .map(drop)
    }

    fn alloc_device_memory(&self, length: u64) -> Result<Box<dyn DeviceMemory>> {
        self.generation.check()?;
        self.driver.alloc_device_memory(&self.channel, length)
    }

    fn alloc_window(&self, pd: PdId, kind: WindowType) -> Result<Window> {
        let keys = self.driver.keys().ok_or_else(|| Error::unsupported("memory windows"))?;
        let request = abi::AllocWindow { pd: pd.0, kind: kind as u8, reserved: [0; 3] };
        let created = self.channel().call(&request)?;
        let (id, key) = (WindowId(created.handle), Key(created.rkey));
        keys.windows.lock().insert(id, KnownWindow { key, pd, kind });
        Ok(Window { id, rkey: key })
    }

    fn alloc_fast_region(&self, region: RegionId, max_pages: u32) -> Result<Window> {
        let lent = self.kernel_verbs();
        let (kernel, regions) = lent.ok_or_else(|| Error::unsupported("fast registration"))?;
        kernel.alloc_fast_region(region, max_pages).inspect(|&window| regions.add(window))
    }

    fn stage_pages(&self, window: WindowId, key: Key, pieces: &[Range<u64>]) -> Result<()> {
        let (kernel, _) = self.kernel_verbs().ok_or_else(|| foreign("fast region"))?;
        kernel.stage_pages(window, key, pieces)
    }

    fn dealloc_window(&self, window: WindowId) -> Result<()> {
        self.generation.check()?;
        if self.driver.fast_regions().is_some_and(|regions| regions.remove(window)) {
            return self.channel().call(&abi::DeallocWindow { handle: window.0 });
        }
        let mut known = self.driver.keys().ok_or_else(|| foreign("window"))?.windows.lock();
        self.channel().call(&abi::DeallocWindow { handle: window.0 })?;
        known.remove(&window);
        Ok(())
    }

    fn create_ah(&self, pd: PdId, path: &AddressVector) -> Result<AhId> {
        self.generation.check()?;
        let request = abi::CreateAh { pd: pd.0, address: path.into(), ..Default::default() };
        let Ahs { handles, serial } = &mut *self.ahs.lock();
        let make = |creation: &mut Creation<'_, _>| {
            let number = self.driver.create_ah(creation)?;
            let mut ids = (0..=u16::MAX).map(|_| {
                *serial = serial.wrapping_add(1);
                AhId(u32::from(*serial) << 16 | u32::from(number))
            });
            ids.find(|id| !handles.contains_key(id))
                .ok_or_else(|| Error::exhausted("a context may have 65536 handles of one address"))
        };
        let (handle, id) =
            Creation::run(self.channel(), request, make, |handle| abi::DestroyAh { handle })?;
        handles.insert(id, handle);
        Ok(id)
    }

    fn destroy_ah(&self, ah: AhId) -> Result<()> {
        self.generation.check()?;
        let handles = &mut self.ahs.lock().handles;
        let &handle = handles.get(&ah).ok_or_else(|| foreign("address handle"))?;
        self.channel().call(&abi::DestroyAh { handle })?;
        handles.remove(&ah);
        self.driver.forget_ah(ah.0 as u16);
        Ok(())
    }

    fn create_channel(&self) -> Result<Box<dyn CompletionChannel>> {
        Ok(Box::new(DriverChannel::create(self.channel.clone(), self.listeners.clone())?))
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<Box<dyn CompletionQueue>> {
        self.create_cq_with(spec, Default::default())
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<Box<dyn SharedReceiveQueue>> {
        Ok(Box::new(DriverSrq::create(self, spec)?))
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<Box<dyn QueuePair>> {
        self.create_qp_with(spec, Default::default())
    }

    fn create_table(&self, queues: &[QpNumber]) -> Result<TableId> {
        steering::create_table(self, queues)
    }

    fn destroy_table(&self, table: TableId) -> Result<()> {
        self.channel().call(&DestroyTable { comp_mask: 0, handle: table.0 })
    }

    fn create_rss_qp(&self, spec: &RssSpec) -> Result<Box<dyn QueuePair>> {
        Ok(Box::new(steering::create_rss_qp(self, spec)?))
    }

    fn destroy_flow(&self, flow: FlowId) -> Result<()> {
        self.channel().call(&DestroyFlow { comp_mask: 0, handle: flow.0 })
    }

    fn open_xrcd(&self, spec: &XrcdSpec<'_>) -> Result<XrcdId> {
        D::EXTRAS.check(Extras::XRC, true)?;
        let flags =
            (libc::O_CREAT * i32::from(spec.create)) | (libc::O_EXCL * i32::from(spec.exclusive));
        let file = spec.file.map_or(-1, |file| file.as_raw_fd());
        self.channel().call(&abi::OpenXrcd { file, flags }).map(XrcdId)
    }

    fn close_xrcd(&self, xrcd: XrcdId) -> Result<()> {
        self.channel().call(&abi::CloseXrcd { handle: xrcd.0 })
    }

    fn open_qp(&self, xrcd: XrcdId, number: QpNumber, token: Token) -> Result<Box<dyn QueuePair>> {
        Ok(Box::new(BareQp::open_target(self, xrcd, number, token)?))
    }

    fn clock(&self) -> Result<u64> {
        self.channel.process(Queue::Clock);
        self.driver.clock()
    }

    fn wall_clock(&self, timestamp: u64) -> Result<u64> {
        self.driver.wall_clock(timestamp)
    }
}

impl<D: Driver> Drop for DriverContext<D> {
    fn drop(&mut self) {
        self.channel().close();
    }
}

fn registration(spec: &RegionSpec) -> Result<abi::RegisterRegion> {
    let (Memory::Host { address } | Memory::Shared { address, .. }) = spec.memory else {
        return Err(Error::unsupported("regions outside the program's own memory"));
    };
    spec.check()?;
    Ok(abi::RegisterRegion {
        address: address as u64,
        length: spec.length,
        iova: spec.iova,
        pd: spec.pd.0,
        access: spec.access.bits(),
    })
}

pub(crate) fn foreign(noun: &str) -> Error {
    Error::invalid(format!("the {noun} is destroyed, or belongs to another context"))
}
