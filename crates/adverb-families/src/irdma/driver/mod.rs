//! The driver's control path. Queues lie in its own memory, which it registers with the kernel
//! before the command that creates them.

mod completions;
mod context;
mod cqe;
mod encoder;
mod geometry;
mod memory;
mod recv;
mod send;

use std::sync::Arc;

use adverb_uverbs::Channel;
use adverb_uverbs::abi::{self as uverbs, Command};
use adverb_uverbs::dma::{Direction, DmaBuffer};
use adverb_verbs::{
    DeviceAttributes, Error, Memory, Operations, QpCapacities, QpSpec, QpType, Result, ensure,
};
use completions::IrdmaCompletions;
use cqe::Tracker;
use geometry::Geometry;
use memory::{QueueMemory, Registrar, Shared};
use recv::RecvQueue;
use send::SendQueue;

use super::FAMILY;
use super::abi::{self, capability, negotiated};
use super::layouts::{CQ_DOORBELL, Generation, PAGE};
use crate::driver::{Creation, Driver, EventCount, Grant, Keys, Queues};

/// The irdma driver.
pub struct Irdma {
    attributes: DeviceAttributes,
    device: abi::ContextOpened,
    doorbells: Arc<DmaBuffer>,
    registrar: Registrar,
    keys: Arc<Keys>,
}

impl Irdma {
    fn operations(&self, kind: QpType, capabilities: u32) -> Operations {
        let mut operations =
            kind.operations() - Operations::FETCHING_ATOMICS - Operations::ATOMIC_WRITE;
        for (operation, needed) in [
            (Operations::SEND_WITH_IMM, capability::SEND_WITH_IMMEDIATE),
            (Operations::RDMA_WRITE_WITH_IMM, capability::WRITE_WITH_IMMEDIATE),
        ] {
            // The first generation's rings are sized with no room for immediates.
            if capabilities & needed == 0 || Generation::of(&self.device) == Generation::First {
                operations -= operation;
            }
        }
        operations
    }

    /// Creates a queue pair whose rings lie in `memory`.
    fn queues(
        &self,
        creation: &mut Creation<'_, uverbs::CreateQp>,
        spec: &QpSpec,
        geometry: Geometry,
        memory: &QueueMemory,
    ) -> Result<Queues<Self>> {
        let request = abi::CreateQp { rings: memory.address(), cookie: 0 };
        // SAFETY: the tracker holds the memory until the queue pair is destroyed.
        let (common, created): (_, abi::QpCreated) = unsafe { creation.lend(&request) }?;
        if (created.send_slots, created.recv_slots) != (geometry.send.slots, geometry.recv.slots) {
            return Err(Error::new(libc::EPROTO, "the kernel gave the QP's rings other sizes"));
        }
        let (max_send_wr, max_recv_wr) = geometry.depths();
        let capacities = QpCapacities { max_send_wr, max_recv_wr, ..spec.capacities };
        creation.amend(|created| created.capacities = capacities.into());

        let grant = Grant::new(spec, self.operations(spec.kind, created.capabilities), capacities);
        let shared = Arc::new(Shared::new(common.handle, memory.clone()));
        let send = SendQueue::new(self, shared.clone(), geometry.send, grant, &created)?;
        let recv = RecvQueue::new(&self.device, shared.clone(), geometry, capacities.max_recv_sge)?;
        let tracker = Tracker {
            send: send.ledger(),
            recv: recv.ledger(),
            recv_shift: geometry.recv.shift,
            is_datagram: spec.kind.is_datagram(),
            is_roce: created.capabilities & capability::SEND_WITH_IMMEDIATE != 0,
            shared,
        };
        Ok(Queues { send, recv: Some(recv), tracker })
    }
}

fn allocate_pd(channel: &dyn Channel) -> Result<u32> {
    Ok(channel.call_with::<_, abi::Numbered>(&uverbs::AllocPd {}, &())?.0)
}

impl Driver for Irdma {
    type SendQueue = SendQueue;
    type RecvQueue = RecvQueue;
    type Completions = IrdmaCompletions;
    type CqOptions = ();
    type QpOptions = ();

    const NUMBER: Option<u32> = Some(9);

    fn open(channel: &dyn Channel) -> Result<(Self, uverbs::ContextCreated)> {
        let (created, device) = context::open(channel)?;
        let driver = Self {
            attributes: Self::claimed(&channel.call(&uverbs::QueryDeviceEx::default())?),
            device,
            doorbells: channel.map(device.doorbell_key, PAGE, Direction::Both)?,
            registrar: Registrar::new(allocate_pd(channel)?),
            keys: Arc::default(),
        };
        Ok((driver, created))
    }

    fn firmware(version: u64) -> String {
        let [minor, major] = [0, 32].map(|shift| (version >> shift) as u16);
        format!("{major}.{minor}")
    }

    fn attributes(&self) -> DeviceAttributes {
        self.attributes.clone()
    }

    fn alloc_pd(&self, channel: &dyn Channel) -> Result<u32> {
        allocate_pd(channel)
    }

    unsafe fn lend_region<C: Command>(
        channel: &dyn Channel,
        request: &C,
        memory: &Memory,
    ) -> Result<C::Response> {
        let plain = abi::RegisterRegion { purpose: abi::purpose::MEMORY, ..Default::default() };
        // SAFETY: the caller's promise.
        unsafe { channel.register(request, &plain, memory) }
    }

    fn keys(&self) -> Option<&Keys> {
        Some(&self.keys)
    }

    fn create_ah(&self, creation: &mut Creation<'_, uverbs::CreateAh>) -> Result<u16> {
        let number = creation.execute::<abi::Numbered>(&())?.1.number;
        number
            .try_into()
            .map_err(|_| Error::exhausted("the first 65536 address handles are in use"))
    }

    fn create_cq(
        &self,
        creation: &mut Creation<'_, uverbs::CreateCq>,
        events: EventCount,
        (): (),
    ) -> Result<IrdmaCompletions> {
        let doorbell = self.doorbells.register(CQ_DOORBELL)?;
        IrdmaCompletions::create(creation, &self.device, self.registrar, doorbell, events)
    }

    fn create_qp(
        &self,
        creation: &mut Creation<'_, uverbs::CreateQp>,
        spec: &QpSpec,
        (): (),
    ) -> Result<Queues<Self>> {
        FAMILY.check_kind(spec.kind, &[QpType::Rc, QpType::Ud])?;
        ensure!(spec.srq.is_none(), "irdma has no shared receive queues");
        if !spec.required.is_empty() {
            return Err(Error::unsupported("the ibv_wr_* builder"));
        }
        let geometry = Geometry::holding(&self.device, &spec.capacities)?;
        if self.device.comp_mask & negotiated::RAW_DEPTHS == 0 {
            let (max_send_wr, max_recv_wr) = (geometry.send.slots, geometry.recv.slots);
            creation.request.capacities =
                QpCapacities { max_send_wr, max_recv_wr, ..spec.capacities }.into();
        }
        let memory = self.registrar.qp(creation.channel, geometry)?;
        memory.unless_failing(creation.channel, || self.queues(creation, spec, geometry, &memory))
    }

    fn modify_qp(
        channel: &dyn Channel,
        request: &uverbs::ModifyQp,
        queue: &mut SendQueue,
    ) -> Result<()> {
        queue.modify(channel, request)
    }

    /// i40iw flushes only a queue pair that has a connection, and only once.
    fn must_flush(queue: &SendQueue) -> bool {
        queue.generation() == Generation::First
    }
}
