//! The driver's control path.

mod clock;
mod completions;
mod dc;
mod device_memory;
pub mod devx;
pub mod direct;
mod doorbell;
mod frames;
mod geometry;
mod memory;
mod paths;
mod receive;
mod send;
mod settings;
mod stall;

use std::collections::HashMap;
use std::sync::Arc;

use adverb_sys::lock::Lock;
use adverb_uverbs::dma::DmaBuffer;
use adverb_uverbs::steering::{CreateWq, ModifyWq};
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::provider::DeviceMemory;
use adverb_verbs::{
    DeviceAttributes, DeviceCapabilities, Error, Key, Operations, PdId, QpNumber, QpSpec, QpType,
    RateLimits, RawPackets, Result, RssSpec, SrqId, SrqNumber, ensure,
};
use clock::Clock;
use completions::{Mlx5Completions, Tracker};
use device_memory::Allocations;
use doorbell::Uar;
use frames::{Receivers, TsoLimits};
use geometry::SendShape;
use memory::QpMemory;
use paths::Paths;
use receive::{RecvQueue, Shared};
use send::{SendParts, SendQueue};

use super::layouts::record;
use super::rings::{Count, RecvRing, SendRing};
use super::{FAMILY, abi};
use crate::driver::grant::available;
use crate::driver::{Creation, Driver, EventCount, Extras, Grant, Handles, Keys, Queues, SrqTable};

/// The kernel's number for its driver.
const NUMBER: u32 = 1;

/// The mlx5 driver.
pub struct Mlx5 {
    attributes: DeviceAttributes,
    limits: abi::ContextOpened,
    described: abi::DeviceDescribed,
    uar: Uar,
    has_devx: bool,
    devx_uars: devx::Uars,
    clock: Clock,
    paths: Paths,
    keys: Arc<Keys>,
    device_memory: Allocations,
    srqs: SrqTable<Shared>,
    /// What CQEs of version 1 name XRC SRQs by.
    indices: Handles,
    receivers: Receivers,
    /// The device's own numbers for protection domains.
    domains: Lock<HashMap<PdId, u32>>,
}

/// What the direct verbs add to a completion queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct CqOptions {
    /// The bytes in a CQE, if not those that `MLX5_CQE_SIZE` gives.
    pub cqe_size: Option<u32>,
    /// The format that the device may compress CQEs in. Only direct polling can read those.
    pub compression: Option<u8>,
}

/// What the direct verbs add to a queue pair.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpOptions {
    /// Which short messages may arrive in their CQEs, if not as `MLX5_SCATTER_TO_CQE` says.
    pub scatter: Option<Scatter>,
    /// Whether a request may be a WQE that the program wrote.
    pub takes_raw_wqes: bool,
}

/// Which short messages may arrive in their CQEs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scatter {
    /// None.
    Never,
    /// Receives, and the responses to reads and atomics if every send is signaled.
    Usual,
    /// Those answers in any case.
    Always,
}

impl Mlx5 {
    /// What a command is to give as a queue's index, if the driver has use for that `own` one.
    fn index(&self, own: u32) -> u32 {
        if self.limits.cqe_version == 0 { abi::NO_INDEX } else { own }
    }

    /// What a queue pair can do, which includes what it requires.
    fn operations(&self, spec: &QpSpec) -> Result<Operations> {
        if !matches!(
            spec.kind,
            QpType::Rc | QpType::Uc | QpType::Ud | QpType::XrcSend | QpType::Dci | QpType::Raw
        ) {
            return Err(Error::invalid(format!("mlx5 has no QPs of type {}", spec.kind)));
        }
        let offered =
            available(spec.kind.operations() - Operations::ATOMIC_WRITE, &self.attributes);
        FAMILY.offer(offered, spec).map_err(Error::routine)
    }

    /// WQEs have room for the operations that are required, or for all if none is.
    fn qp_memory(&self, spec: &QpSpec, operations: Operations, signed: bool) -> Result<QpMemory> {
        let QpSpec { kind, required, capacities: asked, .. } = *spec;
        let roomy = if required.is_empty() { operations } else { required };
        let send = SendShape::new(kind, roomy, &asked, spec.max_tso_header, &self.limits)?;
        let receives =
            if spec.srq.is_some() || kind == QpType::XrcSend { 0 } else { asked.max_recv_wr };
        let recv = geometry::own_receives(receives, asked.max_recv_sge, signed, &self.limits)?;
        QpMemory::new(kind, send, recv)
    }

    /// Makes a shared receive queue, for which `create` sends the command with the granted sizes.
    fn shared_queue(
        &self,
        max_wr: u32,
        max_sge: u32,
        create: impl FnOnce((u32, u32), &abi::CreateSrq) -> Result<(uverbs::SrqCreated, abi::Numbered)>,
    ) -> Result<(RecvQueue, Arc<Shared>)> {
        let (shape, index) = (
            geometry::shared_receives(max_wr.max(1), max_sge, &self.limits)?,
            self.indices.take()?,
        );
        let memory = settings::allocate("SRQ", None, shape.bytes() + record::SIZE)?;
        let lent = abi::CreateSrq {
            ring: memory.address(),
            record: memory.address() + shape.bytes() as u64,
            flags: abi::SIGNED * u32::from(settings::is_signed("SRQ")),
            index: self.index(index.value() as u32),
            ..Default::default()
        };
        let (created, numbered) = create((shape.entries - 1, shape.max_sge()), &lent)?;
        let (queue, shared) = RecvQueue::shared(&memory, shape, numbered.number, index)?;
        self.srqs.add(SrqId(created.handle), &shared);
        Ok((queue, shared))
    }

    /// Checks what a queue pair asks of raw packets, and returns what it may do with TSO.
    fn tso_limits(&self, spec: &QpSpec) -> Result<TsoLimits> {
        let header = spec.max_tso_header;
        match (spec.kind, self.attributes.raw_packets) {
            (QpType::Raw, Some(raw)) if spec.srq.is_none() => {
                Ok(TsoLimits { header, payload: raw.max_tso })
            }
            (QpType::Raw, Some(_)) => Err(Error::unsupported("an SRQ on a RAW_PACKET QP")),
            (QpType::Raw, None) => Err(Error::unsupported("RAW_PACKET on this link")),
            (kind, _) if header != 0 => Err(Error::unsupported(&format!("TSO on {kind}"))),
            _ => Ok(TsoLimits::default()),
        }
    }
}

impl Driver for Mlx5 {
    type SendQueue = SendQueue;
    type RecvQueue = RecvQueue;
    type Completions = Mlx5Completions;
    type CqOptions = CqOptions;
    type QpOptions = QpOptions;

    const NUMBER: Option<u32> = Some(NUMBER);
    const EXTRAS: Extras = Extras::all();

    fn open(channel: &dyn Channel) -> Result<(Self, uverbs::ContextCreated)> {
        let request = abi::OpenContext {
            registers: doorbell::REGISTERS,
            own_registers: doorbell::OWN_REGISTERS,
            max_cqe_version: 1,
            ..Default::default()
        };
        let open = |flags| {
            channel.call_with(&uverbs::GetContext {}, &abi::OpenContext { flags, ..request })
        };
        // As with rdma-core, every context has DEVX if the kernel allows that.
        let with_devx = open(abi::DEVX);
        let has_devx = with_devx.is_ok();
        let (created, limits): (_, abi::ContextOpened) = with_devx.or_else(|_| open(0))?;
        let (device, described) = channel.call_with(&uverbs::QueryDeviceEx::default(), &())?;
        let mut attributes = attributes(&device, &described);
        attributes.raw_packets.take_if(|_| !frames::suits(&limits));
        let null_key = (limits.present & abi::HAS_NULL_KEY != 0).then_some(Key(limits.null_key));
        let driver = Self {
            uar: Uar::map(channel, &limits)?,
            has_devx,
            devx_uars: devx::Uars::default(),
            clock: Clock::map(channel, &limits)?,
            paths: Paths::new(channel, attributes.ports)?,
            keys: Arc::new(Keys::with_null(null_key)),
            device_memory: Allocations::default(),
            srqs: SrqTable::new(),
            indices: Handles::new(attributes.max_srq.min(abi::NO_INDEX - 1))?,
            receivers: Receivers::new(attributes.max_qp)?,
            domains: Lock::default(),
            attributes,
            limits,
            described,
        };
        Ok((driver, created))
    }

    fn firmware(version: u64) -> String {
        let [major, minor, patch] = [32, 16, 0].map(|shift| (version >> shift) as u16);
        format!("{major}.{minor}.{patch:04}")
    }

    fn attributes(&self) -> DeviceAttributes {
        self.attributes.clone()
    }

    fn alloc_pd(&self, channel: &dyn Channel) -> Result<u32> {
        let (handle, abi::PdAllocated { number }) = channel.call_with(&uverbs::AllocPd {}, &())?;
        self.domains.lock().insert(PdId(handle), number);
        Ok(handle)
    }

    fn alloc_device_memory(
        &self,
        channel: &Arc<dyn Channel>,
        length: u64,
    ) -> Result<Box<dyn DeviceMemory>> {
        self.device_memory.allocate(channel, length, self.attributes.max_device_memory)
    }

    fn keys(&self) -> Option<&Keys> {
        Some(&self.keys)
    }

    fn create_ah(&self, creation: &mut Creation<'_, uverbs::CreateAh>) -> Result<u16> {
        self.paths.add(creation)
    }

    fn forget_ah(&self, number: u16) {
        self.paths.remove(number);
    }

    fn create_cq(
        &self,
        creation: &mut Creation<'_, uverbs::CreateCq>,
        events: EventCount,
        options: CqOptions,
    ) -> Result<Mlx5Completions> {
        let cqe_size = options.cqe_size.map_or_else(settings::cqe_size, Ok)?;
        let max_cqe = self.attributes.max_cqe;
        let shape = geometry::completions(creation.request.capacity, cqe_size, max_cqe)?;
        if let Some(format) = options.compression {
            let is_offered = u32::from(format) & self.described.compression_formats != 0;
            ensure!(is_offered, "the device cannot compress CQEs in the format {format:#x}");
        }
        let doorbell = self.uar.arming()?;
        let mut queue = Mlx5Completions::new(
            shape,
            max_cqe,
            doorbell,
            events,
            self.keys.clone(),
            self.receivers.clone(),
        )?;
        let lent = abi::CreateCq {
            ring: queue.layout.ring.address,
            record: queue.layout.record,
            cqe_size,
            compresses: options.compression.is_some().into(),
            compression_format: options.compression.unwrap_or(0),
            ..Default::default()
        };
        creation.request.capacity = shape.entries - 1;
        // SAFETY: the context keeps the ring and the record until the queue is destroyed.
        let (created, abi::Numbered { number, .. }) = unsafe { creation.lend_flagged(&lent) }?;
        (queue.handle, queue.layout.number) = (created.handle, number);
        Ok(queue)
    }

    fn create_qp(
        &self,
        creation: &mut Creation<'_, uverbs::CreateQp>,
        spec: &QpSpec,
        options: QpOptions,
    ) -> Result<Queues<Self>> {
        let (operations, signed) = (self.operations(spec)?, settings::is_signed("QP"));
        let tso = self.tso_limits(spec)?;
        let shared = spec.srq.map(|srq| self.srqs.find(srq)).transpose()?;
        let memory = self.qp_memory(spec, operations, signed)?;

        let flags = scatter_flags(spec.kind, options)
            | (abi::SIGNED * u32::from(signed))
            | dc::dci_flag(spec)?;
        let capacities = memory.capacities(&spec.capacities);
        creation.request.capacities = capacities.into();
        let mut lent = abi::CreateQp { flags, index: self.index(0), ..memory.lent() };
        let receiver = (spec.kind == QpType::Raw).then(|| self.receivers.add()).transpose()?;
        if let Some((_, index)) = receiver {
            (lent.index, lent.separate_send_ring) = (index, lent.rings + memory.send_start as u64);
        }
        // SAFETY: the completion queues keep the memory until the queue pair is destroyed.
        let (created, abi::QpCreated { register, .. }) = unsafe { creation.lend_flagged(&lent) }?;
        creation.amend(|created| created.capacities = capacities.into());

        let doorbell = self.uar.sending(register)?;
        let parts = SendParts {
            ring: SendRing::new(&memory.mapping, memory.send_start, memory.send.blocks)?,
            record: memory.count(record::SEND_BLOCKS)?,
            layout: memory.layout(doorbell.layout()),
            doorbell,
            paths: self.paths.table(),
            keys: self.keys.clone(),
            tso,
        };
        let mut grant = Grant::new(spec, operations, capacities);
        grant.operations.set(Operations::DESCRIPTOR, options.takes_raw_wqes);
        let send = SendQueue::new(parts, memory.send, grant, created.number, signed);
        let recv =
            shared.is_none().then(|| memory.receives(created.number, receiver)).transpose()?;
        let receives = recv.as_ref().map(RecvQueue::tracker).or(shared.map(Into::into));
        let tracker = Tracker { sends: Some(send.tracker()), receives };
        Ok(Queues { send, recv: recv.filter(|_| spec.kind != QpType::XrcSend), tracker })
    }

    fn create_srq(&self, creation: &mut Creation<'_, uverbs::CreateSrq>) -> Result<RecvQueue> {
        let uverbs::CreateSrq { max_wr, max_sge, .. } = creation.request;
        let (queue, _) = self.shared_queue(max_wr, max_sge, |(max_wr, max_sge), lent| {
            (creation.request.max_wr, creation.request.max_sge) = (max_wr, max_sge);
            // SAFETY: the queue keeps the memory until it is destroyed, and the device only reads it.
            unsafe { creation.lend(lent) }
        })?;
        Ok(queue)
    }

    fn create_xrc_srq(
        &self,
        creation: &mut Creation<'_, uverbs::CreateXrcSrq>,
    ) -> Result<(RecvQueue, QpNumber, Tracker)> {
        let uverbs::CreateXrcSrq { max_wr, max_sge, .. } = creation.request;
        let (queue, shared) = self.shared_queue(max_wr, max_sge, |(max_wr, max_sge), lent| {
            (creation.request.max_wr, creation.request.max_sge) = (max_wr, max_sge);
            // SAFETY: as for a basic one.
            unsafe { creation.lend(lent) }
        })?;
        let index = if self.limits.cqe_version == 0 { shared.number } else { shared.index() };
        Ok((queue, completions::alias(index), Tracker::of_xrc(shared)))
    }

    /// Programs that use DC ask for it.
    fn srq_number(&self, srq: SrqId) -> Option<SrqNumber> {
        self.srqs.find(srq).ok().map(|shared| SrqNumber(shared.number))
    }

    fn create_xrc_target(&self, creation: &mut Creation<'_, uverbs::CreateQp>) -> Result<()> {
        let request = abi::CreateQp { index: self.index(0), ..Default::default() };
        creation.execute::<abi::QpCreated>(&request).map(drop)
    }

    fn create_dct(
        &self,
        creation: &mut Creation<'_, uverbs::CreateQp>,
        spec: &QpSpec,
        options: QpOptions,
    ) -> Result<Tracker> {
        let srq = spec.srq.ok_or_else(|| Error::invalid("a DCT needs an SRQ"))?;
        let receives = self.srqs.find(srq)?.into();
        let request =
            dc::dct_request(spec.dc_key, scatter_flags(spec.kind, options), &self.described)?;
        creation.execute::<abi::QpCreated>(&abi::CreateQp { index: self.index(0), ..request })?;
        Ok(Tracker { sends: None, receives: Some(receives) })
    }

    fn modify_dct(channel: &dyn Channel, request: &uverbs::ModifyQp) -> Result<QpNumber> {
        dc::modify_dct(channel, request)
    }

    fn create_wq(&self, creation: &mut Creation<'_, CreateWq>) -> Result<(RecvQueue, Tracker)> {
        self.attributes.raw_packets.ok_or_else(|| Error::unsupported("RSS on this link"))?;
        let (CreateWq { max_wr, max_sge, .. }, signed) =
            (creation.request, settings::is_signed("RWQ"));
        ensure!(max_wr != 0, "max_wr must be at least 1");
        let shape = geometry::own_receives(max_wr, max_sge, signed, &self.limits)?;
        let (memory, (handle, index)) =
            (DmaBuffer::private(shape.bytes() + record::SIZE)?, self.receivers.add()?);
        let lent = abi::CreateWq {
            ring: memory.address(),
            record: memory.address() + shape.bytes() as u64,
            entries: shape.entries,
            shift: shape.stride().ilog2(),
            index,
            flags: abi::SIGNED * u32::from(signed),
            striding: [0; 4],
        };
        (creation.request.max_wr, creation.request.max_sge) = (shape.entries, shape.max_sge());
        // SAFETY: its completion queue keeps the memory until it is destroyed.
        let (created, _): (_, abi::Numbered) = unsafe { creation.lend(&lent) }?;
        let (ring, record) = (RecvRing::new(&memory, shape)?, Count::new(&memory, shape.bytes())?);
        let queue = RecvQueue::own(ring, record, created.number).for_frames(handle, None);
        let tracker = Tracker { sends: None, receives: Some(queue.tracker()) };
        Ok((queue, tracker))
    }

    /// Linux refuses the command if it has no part for the driver.
    fn modify_wq(channel: &dyn Channel, request: &ModifyWq) -> Result<()> {
        channel.call_with::<_, ()>(request, &abi::ModifyWq::default()).map(drop)
    }

    fn create_rss_qp(
        &self,
        creation: &mut Creation<'_, uverbs::CreateQpEx>,
        spec: &RssSpec,
    ) -> Result<()> {
        creation.execute::<abi::QpCreated>(&frames::hash(spec)).map(drop)
    }

    fn clock(&self) -> Result<u64> {
        self.clock.read()
    }

    fn wall_clock(&self, timestamp: u64) -> Result<u64> {
        self.clock.time_of(timestamp)
    }
}

fn attributes(device: &uverbs::DeviceEx, described: &abi::DeviceDescribed) -> DeviceAttributes {
    let all = Mlx5::claimed(device);
    let abi::DeviceDescribed { least_rate: least, most_rate: most, paced_types: types, .. } =
        *described;
    DeviceAttributes {
        capabilities: all.capabilities - DeviceCapabilities::SRQ_RESIZE,
        max_ah: all.max_ah.min(paths::MAX_PATHS),
        rate_limits: (most != 0).then_some(RateLimits { least, most, types }),
        raw_packets: all.raw_packets.map(|raw| RawPackets { max_tso: described.tso[0], ..raw }),
        ..all
    }
}

fn scatter_flags(kind: QpType, options: QpOptions) -> u32 {
    match options.scatter.unwrap_or_else(settings::scatter) {
        _ if kind == QpType::Raw => 0,
        Scatter::Never => 0,
        Scatter::Usual => abi::SCATTERS,
        Scatter::Always => abi::SCATTERS | abi::SCATTERS_RESPONSES,
    }
}
