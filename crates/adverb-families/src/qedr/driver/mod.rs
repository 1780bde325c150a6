//! The driver's control path.

mod completions;
mod doorbell;
mod receive;
mod send;
mod sizes;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use adverb_uverbs::dma::{Direction, DmaBuffer, page_size};
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{
    DeviceAttributes, DeviceCapabilities, Error, Operations, QpSpec, Result, SrqId,
};
use completions::{QedrCompletions, Receives, Tracker};
use doorbell::{Pages, WqDoorbell, map_record};
use receive::{Kind, RecvQueue};
use send::{SendQueue, StateRules};
use sizes::{MAX_SGE, SRQ_ELEMENTS};

use super::layouts::{Chain, ELEMENT, Producers, RECEIVES_POSTED, work_doorbell};
use super::{FAMILY, abi};
use crate::driver::grant::available;
use crate::driver::ledger::Recorder;
use crate::driver::{Creation, Driver, EventCount, FastRegions, Grant, Handles, Queues, SrqTable};

/// The qedr driver.
pub struct Qedr {
    attributes: DeviceAttributes,
    is_iwarp: bool,
    doorbells: Pages,
    handles: Handles,
    fast_regions: Arc<FastRegions>,
    /// Each shared receive queue's count of completions.
    srqs: SrqTable<AtomicU32>,
}

impl Qedr {
    /// A queue pair's own receive queue, and a second way to its doorbell.
    fn recv_queue(
        &self,
        channel: &dyn Channel,
        chain: Chain<ELEMENT>,
        recorder: Recorder,
        created: &abi::QpCreated,
    ) -> Result<(RecvQueue, WqDoorbell)> {
        let record = map_record(channel, created.recv_record)?;
        let doorbell = || self.doorbells.work(created.recv_doorbell, created.recv_id, &record);
        let posted = work_doorbell(created.recv_id, RECEIVES_POSTED);
        let flags =
            self.is_iwarp.then(|| self.doorbells.0.register(created.recv_flags_doorbell as usize));
        let iwarp = flags.transpose()?.map(|register| (register, posted));
        Ok((
            RecvQueue { chain, kind: Kind::Own { recorder, doorbell: doorbell()?, iwarp } },
            doorbell()?,
        ))
    }
}

impl Driver for Qedr {
    type SendQueue = SendQueue;
    type RecvQueue = RecvQueue;
    type Completions = QedrCompletions;
    type CqOptions = ();
    type QpOptions = ();

    fn open(channel: &dyn Channel) -> Result<(Self, uverbs::ContextCreated)> {
        let request = abi::OpenContext { understood: abi::KEEPS_RECORDS, reserved: 0 };
        let (created, context): (_, abi::ContextOpened) =
            channel.call_with(&uverbs::GetContext {}, &request)?;
        let all = Self::claimed(&channel.call(&uverbs::QueryDeviceEx::default())?);
        let attributes = DeviceAttributes {
            capabilities: all.capabilities - DeviceCapabilities::XRC,
            max_qp_wr: context.max_send_wr.min(context.max_recv_wr).min(u16::MAX.into()),
            max_srq_wr: context.max_srq_wr,
            max_cqe: context.max_cqe,
            max_window: 0,
            max_ah: 0,
            ..all
        };
        let size = context.doorbell_size as usize;
        let driver = Self {
            doorbells: Pages(channel.map(context.doorbell_key, size, Direction::Write)?),
            handles: Handles::new(attributes.max_qp)?,
            fast_regions: Arc::default(),
            srqs: SrqTable::new(),
            is_iwarp: channel.is_iwarp(),
            attributes,
        };
        Ok((driver, created))
    }

    fn firmware(version: u64) -> String {
        let [.., a, b, c, d] = version.to_be_bytes();
        format!("{a}.{b}.{c}.{d}")
    }

    fn attributes(&self) -> DeviceAttributes {
        self.attributes.clone()
    }

    fn alloc_pd(&self, channel: &dyn Channel) -> Result<u32> {
        Ok(channel.call_with::<_, abi::PdAllocated>(&uverbs::AllocPd {}, &())?.0)
    }

    fn fast_regions(&self) -> Option<&FastRegions> {
        Some(&self.fast_regions)
    }

    fn create_ah(&self, _: &mut Creation<'_, uverbs::CreateAh>) -> Result<u16> {
        Err(Error::unsupported("address handles"))
    }

    fn create_cq(
        &self,
        creation: &mut Creation<'_, uverbs::CreateCq>,
        events: EventCount,
        (): (),
    ) -> Result<QedrCompletions> {
        FAMILY.check_cqe(creation.request.capacity, self.attributes.max_cqe)?;
        // One CQE stays empty, though the kernel counts it.
        let (chain, ring) = sizes::allocate(creation.request.capacity + 1)?;
        // SAFETY: the context keeps the ring until the queue is destroyed.
        let (_, abi::CqCreated { doorbell, id, record, .. }) = unsafe { creation.lend(&ring) }?;
        creation.amend(|created| created.capacity = chain.entries() as u32 - 1);
        let doorbell = self.doorbells.cq(doorbell, &map_record(creation.channel, record)?)?;
        Ok(QedrCompletions::new(chain, doorbell, id, self.handles.clone(), events))
    }

    fn create_qp(
        &self,
        creation: &mut Creation<'_, uverbs::CreateQp>,
        spec: &QpSpec,
        (): (),
    ) -> Result<Queues<Self>> {
        let capacities = sizes::grant(spec, &self.attributes, self.is_iwarp)?;
        let mut operations =
            available(Operations::CARRYING | Operations::FETCHING, &self.attributes);
        if self.is_iwarp {
            operations -= Operations::SEND_WITH_IMM | Operations::RDMA_WRITE_WITH_IMM;
        }
        let grant = Grant::new(spec, FAMILY.offer(operations, spec)?, capacities);
        let (handle, depth) = (self.handles.take()?, capacities.max_recv_wr);
        let (chain, send) = sizes::allocate(sizes::send_elements(&capacities))?;
        let (receives, own, recv) = match spec.srq {
            Some(srq) => (Receives::Shared(self.srqs.find(srq)?), None, abi::RingMemory::default()),
            None => {
                let (chain, lent) = sizes::allocate(depth * MAX_SGE)?;
                let recorder = Recorder::new(depth, depth);
                (Receives::Own(recorder.ledger()), Some((chain, recorder)), lent)
            }
        };
        let (handle_high, handle_low) = ((handle.value() >> 32) as u32, handle.value() as u32);
        creation.request.capacities = capacities.into();
        // SAFETY: the device reads the rings only when the queues that keep them have rung.
        let (_, created): (_, abi::QpCreated) =
            unsafe { creation.lend(&abi::CreateQp { handle_high, handle_low, send, recv }) }?;
        handle.assign(created.number);

        let channel = creation.channel;
        let own = own.map(|(chain, recorder)| self.recv_queue(channel, chain, recorder, &created));
        let (recv, recv_doorbell) = own.transpose()?.unzip();
        let rules = if self.is_iwarp { StateRules::Iwarp } else { StateRules::Roce(recv_doorbell) };
        let record = map_record(channel, created.send_record)?;
        let doorbell = self.doorbells.work(created.send_doorbell, created.send_id, &record)?;
        let send = SendQueue::new(chain, doorbell, grant, rules, self.fast_regions.clone());
        let tracker = Tracker { sends: send.ledger(), receives, _handle: Arc::new(handle) };
        Ok(Queues { send, recv, tracker })
    }

    fn modify_qp(
        channel: &dyn Channel,
        request: &uverbs::ModifyQp,
        queue: &mut SendQueue,
    ) -> Result<()> {
        queue.modify(channel, request)
    }

    /// The kernel gives the device's limits.
    fn srq_size(queue: &RecvQueue) -> Option<(u32, u32)> {
        let Kind::Shared { depth, .. } = queue.kind else { return None };
        Some((depth, MAX_SGE))
    }

    fn create_srq(&self, creation: &mut Creation<'_, uverbs::CreateSrq>) -> Result<RecvQueue> {
        let uverbs::CreateSrq { max_wr: depth, max_sge, .. } = creation.request;
        sizes::check_srq(depth, max_sge, &self.attributes)?;
        let (chain, ring) = sizes::allocate(depth * SRQ_ELEMENTS)?;
        let page = DmaBuffer::private(page_size())?;
        let producers = page.area(0, size_of::<Producers>())?;
        // SAFETY: the queue keeps both until it is destroyed, and the device only reads them.
        let (created, abi::SrqCreated { .. }) =
            unsafe { creation.lend(&abi::CreateSrq { producers: page.address(), ring }) }?;
        let (posted, completed) = (Producers::default(), Arc::default());
        self.srqs.add(SrqId(created.handle), &completed);
        Ok(RecvQueue { chain, kind: Kind::Shared { depth, posted, producers, completed } })
    }
}
