//! The driver's control path.

mod completions;
mod doorbell;
mod flushes;
mod geometry;
mod pacing;
mod receive;
mod send;
mod toggle;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use adverb_sys::lock::Lock;
use adverb_uverbs::dma::{Direction, DmaBuffer, Register, page_size};
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{
    DeviceAttributes, DeviceCapabilities, Error, Operations, QpSpec, QpType, Refusal, Result, SrqId,
};
use completions::{BnxtReCompletions, CqMemory, Receives, Tracker};
use doorbell::Doorbell;
use flushes::Flushes;
use geometry::{Format, QpGeometry};
use receive::{RecvQueue, Tracking};
use send::SendQueue;
use toggle::Toggle;

use super::layouts::{Cqe, DbValue, SLOT, STATIC_SLOTS, Table};
use super::{FAMILY, abi};
use crate::driver::grant::available;
use crate::driver::ledger::Recorder;
use crate::driver::tags::{Issuer, Tags};
use crate::driver::{Creation, Driver, EventCount, Grant, Handles, Queues, SrqTable, foreign};

/// The chips of the fifth and seventh generations.
const LATER_CHIPS: [u16; 5] = [0x1750, 0x1751, 0x1752, 0x1760, 0xd818];

/// The bnxt_re driver.
pub struct BnxtRe {
    attributes: DeviceAttributes,
    format: Format,
    is_early_chip: bool,
    /// Those of [`abi::ContextOpened`] that the driver uses.
    features: u64,
    ah_number: Register,
    /// A device has few of these pages, so a context that only queries takes none.
    doorbell: Lock<Option<Doorbell>>,
    handles: Handles,
    srqs: SrqTable<Lock<Tags>>,
    /// By the handle of their CQ.
    flushes: Lock<HashMap<u32, Weak<Flushes>>>,
}

impl BnxtRe {
    fn doorbell(&self, channel: &dyn Channel) -> Result<Doorbell> {
        match &mut *self.doorbell.lock() {
            Some(doorbell) => Ok(doorbell.clone()),
            unmapped => Ok(unmapped.insert(Doorbell::map(channel, self.features)?).clone()),
        }
    }

    fn flushes(&self, cq: u32) -> Result<Arc<Flushes>> {
        self.flushes.lock().get(&cq).and_then(Weak::upgrade).ok_or_else(|| foreign("CQ"))
    }

    fn operations(&self, spec: &QpSpec) -> Result<Operations> {
        let operations = spec.kind.operations() & (Operations::CARRYING | Operations::FETCHING);
        FAMILY.offer(available(operations, &self.attributes), spec)
    }
}

impl Driver for BnxtRe {
    type SendQueue = SendQueue;
    type RecvQueue = RecvQueue;
    type Completions = BnxtReCompletions;
    type CqOptions = ();
    type QpOptions = ();

    const NUMBER: Option<u32> = Some(abi::DRIVER);

    fn open(channel: &dyn Channel) -> Result<(Self, uverbs::ContextCreated)> {
        let request = abi::OpenContext { understood: abi::WRAPS_ANYWHERE | abi::PACKS_SENDS };
        let (created, context): (_, abi::ContextOpened) =
            channel.call_with(&uverbs::GetContext {}, &request)?;
        if context.cqe_size as usize != size_of::<Cqe>() {
            return Err(Error::new(libc::EPROTO, "the device's CQEs are of an unknown size"));
        }
        let has = |feature| context.features & feature != 0;
        let is_early_chip = !has(abi::HAS_CHIP) || !LATER_CHIPS.contains(&context.chip);
        let table = match (has(abi::MSN_TABLE), is_early_chip) {
            (true, _) => Table::Msn,
            (false, true) => Table::Psn,
            (false, false) => Table::WidePsn,
        };
        let format = Format {
            variable: has(abi::HAS_MODE) && context.mode == abi::VARIABLE,
            exact: has(abi::EXACT_DEPTHS),
            table,
            pinned_entry: if is_early_chip { table } else { Table::WidePsn }.entry_size(),
        };
        let all = Self::claimed(&channel.call(&uverbs::QueryDeviceEx::default())?);
        // The kernel keeps its windows for itself.
        let windows = DeviceCapabilities::MEM_WINDOW | DeviceCapabilities::MEM_WINDOW_TYPE_2B;
        let attributes = DeviceAttributes {
            capabilities: all.capabilities - windows,
            max_window: 0,
            max_srq_wr: all.max_srq_wr.min(u16::MAX.into()),
            ..all
        };
        let driver = Self {
            ah_number: channel.map(0, page_size(), Direction::Both)?.register(abi::AH_NUMBER_AT)?,
            handles: Handles::new(attributes.max_qp)?,
            attributes,
            format,
            is_early_chip,
            features: context.features & !if is_early_chip { abi::PUSH_PAGE } else { 0 },
            doorbell: Lock::default(),
            srqs: SrqTable::new(),
            flushes: Lock::default(),
        };
        Ok((driver, created))
    }

    fn attributes(&self) -> DeviceAttributes {
        let max_qp_wr = self.attributes.max_qp_wr.min(geometry::MAX_SENDS);
        DeviceAttributes { max_qp_wr, ..self.attributes.clone() }
    }

    fn alloc_pd(&self, channel: &dyn Channel) -> Result<u32> {
        Ok(channel.call_with::<_, abi::PdAllocated>(&uverbs::AllocPd {}, &())?.0)
    }

    /// The context creates one at a time, so the page holds this one's number.
    fn create_ah(&self, creation: &mut Creation<'_, uverbs::CreateAh>) -> Result<u16> {
        creation.execute::<()>(&())?;
        u16::try_from(self.ah_number.read())
            .map_err(|_| Error::exhausted("the device has more than 65536 address handles"))
    }

    fn create_cq(
        &self,
        creation: &mut Creation<'_, uverbs::CreateCq>,
        _: EventCount,
        (): (),
    ) -> Result<BnxtReCompletions> {
        let memory =
            CqMemory::new(creation.request.capacity, self.format, self.attributes.max_cqe)?;
        let doorbell = self.doorbell(creation.channel)?;
        creation.request.capacity = memory.capacity;
        let request = abi::CreateCq { ring: memory.address, ..Default::default() };
        // SAFETY: the context keeps the ring until the queue is destroyed.
        let (uverbs::CqCreated { handle, .. }, abi::CqCreated { number, features, .. }) =
            unsafe { creation.lend(&request) }?;
        creation.amend(|created| created.capacity = memory.holds());
        let toggle = Toggle::map(creation.channel, abi::OF_CQ, number, features)?;
        let cq =
            BnxtReCompletions::new(memory, doorbell, toggle, self.handles.clone(), handle, number);
        self.flushes.lock().insert(handle, cq.flushes());
        Ok(cq)
    }

    fn create_qp(
        &self,
        creation: &mut Creation<'_, uverbs::CreateQp>,
        spec: &QpSpec,
        (): (),
    ) -> Result<Queues<Self>> {
        let QpGeometry { send: geometry, recv_entries, recv_stride, capacities } =
            self.format.qp(spec, &self.attributes)?;
        let grant = Grant::new(spec, self.operations(spec)?, capacities);
        let (doorbell, handle) = (self.doorbell(creation.channel)?, self.handles.take()?);
        let shared = spec.srq.map(|srq| self.srqs.find(srq)).transpose()?;
        let uverbs::CreateQp { send_cq, recv_cq, .. } = creation.request;
        let flushes = [self.flushes(send_cq)?, self.flushes(recv_cq)?];
        let recv_at = geometry.size().next_multiple_of(page_size());
        let memory = DmaBuffer::private(recv_at + recv_entries as usize * recv_stride)?;
        let request = abi::CreateQp {
            send_ring: memory.address(),
            recv_ring: if shared.is_none() { memory.address() + recv_at as u64 } else { 0 },
            handle: handle.value(),
            send_slots: if self.format.variable { geometry.slots } else { 0 },
            ..Default::default()
        };
        creation.request.capacities = capacities.into();
        // SAFETY: the device reads the rings only when the queues that keep them have rung.
        let (created, abi::QpCreated { number, .. }) = unsafe { creation.lend(&request) }?;
        // The program is told what the driver enforces, whatever the kernel has made of it.
        creation.amend(|created| created.capacities = capacities.into());
        handle.assign(number);

        let (recv, receives) = match shared {
            Some(tags) => (None, Receives::Shared(tags)),
            None => {
                let ring = memory.cursor(recv_at, recv_entries as usize, recv_stride)?;
                let recorder = Recorder::new(recv_entries, capacities.max_recv_wr);
                let (receives, db_value) =
                    (Receives::Own(recorder.ledger()), DbValue::new(DbValue::RECV, number));
                let (sges, tracking) = (capacities.max_recv_sge, Tracking::Own(recorder));
                (Some(RecvQueue::new(ring, doorbell.clone(), db_value, sges, tracking)), receives)
            }
        };
        let (ring, stalls) =
            (memory.area(0, recv_at)?, self.is_early_chip && spec.kind == QpType::Ud);
        let send = SendQueue::new(ring, geometry, doorbell, grant, &created, stalls);
        let tracker = Tracker {
            sends: send.ledger(),
            modulus: geometry.indices,
            receives,
            flushes,
            _handle: Arc::new(handle),
        };
        Ok(Queues { send, recv, tracker })
    }

    fn modify_qp(
        channel: &dyn Channel,
        request: &uverbs::ModifyQp,
        queue: &mut SendQueue,
    ) -> Result<()> {
        channel.call(request).map(|()| queue.follow(request))
    }

    fn create_srq(&self, creation: &mut Creation<'_, uverbs::CreateSrq>) -> Result<RecvQueue> {
        let uverbs::CreateSrq { max_wr, max_sge, .. } = creation.request;
        let entries = self.format.srq_entries(max_wr, max_sge, &self.attributes)?;
        let (doorbell, stride) = (self.doorbell(creation.channel)?, STATIC_SLOTS as usize * SLOT);
        let memory = DmaBuffer::private(entries as usize * stride)?;
        let request = abi::CreateSrq { ring: memory.address(), handle: 0 };
        // SAFETY: the device reads the ring only when the queue that keeps it has rung.
        let (uverbs::SrqCreated { handle, .. }, abi::SrqCreated { number, features, .. }) =
            unsafe { creation.lend(&request) }?;
        let issuer = Issuer::new(entries - 1);
        let listed = Arc::new(Lock::new(issuer.tags()));
        self.srqs.add(SrqId(handle), &listed);
        let toggle = Toggle::map(creation.channel, abi::OF_SRQ, number, features)?;
        let tracking = Tracking::Shared { issuer, _listed: listed, unarmed: None, toggle };
        let (ring, db_value) =
            (memory.cursor(0, entries as usize, stride)?, DbValue::new(DbValue::SRQ, number));
        Ok(RecvQueue::new(ring, doorbell, db_value, max_sge, tracking))
    }

    fn modify_srq(
        channel: &dyn Channel,
        request: &uverbs::ModifySrq,
        queue: &mut RecvQueue,
    ) -> Result<()> {
        queue.modify(channel, request)
    }
}

/// This family reports a request that is too large as it does a full queue.
#[cold]
fn refuse(refusal: Refusal) -> Error {
    match refusal {
        Refusal::Sges { .. } | Refusal::Inline { .. } => refusal.with_errno(libc::ENOMEM),
        _ => refusal.into(),
    }
}
