//! The driver's control path.

mod completions;
mod queues;

use adverb_uverbs::dma::{Direction, Register, page_size};
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{
    AhId, DeviceAttributes, Error, Operations, QpCapacities, QpMask, QpSpec, QpType, Result, ensure,
};
use completions::{EfaCompletions, Tracker};
use queues::{RecvQueue, SendQueue};

use super::abi::{self, Capabilities};
use super::layouts::{Cqe, CqeTail, RecvWqe, SEND_PAYLOAD, SendWqe, code};
use crate::driver::{Creation, Driver, EventCount, Grant, Queues};
use crate::efa::FAMILY;

/// Doorbells count in 16 bits, so a ring may have half as many entries.
const MAX_RING: u32 = 1 << 15;

/// The EFA driver.
pub struct Efa {
    attributes: DeviceAttributes,
    limits: Limits,
    context: abi::ContextOpened,
}

/// What an EFA device allows, beyond what its attributes say.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most requests in a send queue.
    pub max_send_wr: u32,
    /// The most buffers in a receive queue, over all its requests.
    pub max_recv_wr: u32,
    /// The most SGEs in a send.
    pub max_send_sge: u16,
    /// The most SGEs in a receive.
    pub max_recv_sge: u16,
    /// The most inline bytes.
    pub max_inline: u16,
    /// The longest RDMA read or write.
    pub max_rdma_size: u32,
    /// Its optional features.
    pub capabilities: Capabilities,
}

/// EFA's own options for a completion queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct CqOptions {
    /// Whether receives from unknown senders report their GIDs.
    pub source_gids: bool,
}

/// EFA's own options for a queue pair.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpOptions {
    /// The service level of all that it sends.
    pub service_level: u8,
}

/// The number that receives from an address handle's port report as their source LID.
#[inline]
pub fn address_number(ah: AhId) -> u16 {
    ah.0 as u16
}

impl Efa {
    /// What the device allows.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// The most requests in a send queue with these capacities, if they are possible.
    pub fn max_send_depth(&self, sges: u32, inline: u32) -> Result<u32> {
        let Limits { max_send_wr, max_send_sge, max_inline, .. } = self.limits;
        FAMILY.at_most("max_send_sge", sges, max_send_sge.into())?;
        FAMILY.at_most("max_inline_data", inline, max_inline.into())?;
        let depth = (self.context.max_send_ring / size_of::<SendWqe>() as u32).min(max_send_wr);
        Ok(1 << depth.clamp(1, MAX_RING).ilog2())
    }

    /// The most requests in a receive queue whose requests have `sges` SGEs, if they can.
    pub fn max_recv_depth(&self, sges: u32) -> Result<u32> {
        FAMILY.at_most("max_recv_sge", sges, self.limits.max_recv_sge.into())?;
        Ok(self.limits.max_recv_wr.min(MAX_RING) / sges.max(1))
    }

    fn operations(&self, spec: &QpSpec) -> Result<Operations> {
        FAMILY.check_kind(spec.kind, &[QpType::Ud, QpType::Srd])?;
        let mut operations = QpType::Ud.operations();
        if spec.kind == QpType::Srd {
            let has = |capability| self.limits.capabilities.contains(capability);
            operations.set(Operations::RDMA_READ, has(Capabilities::RDMA_READ));
            let writes = Operations::RDMA_WRITE | Operations::RDMA_WRITE_WITH_IMM;
            operations.set(writes, has(Capabilities::RDMA_WRITE));
        }
        FAMILY.offer(operations, spec)
    }

    /// The flags of a completion queue, if the device has what they ask for.
    fn cq_flags(&self, has_channel: bool, options: CqOptions) -> Result<u8> {
        let has = |capability| self.limits.capabilities.contains(capability);
        if has_channel && !has(Capabilities::CQ_NOTIFICATIONS) {
            return Err(Error::unsupported("CQ events"));
        }
        if options.source_gids && !has(Capabilities::CQ_WITH_SGID) {
            return Err(Error::unsupported("source GIDs"));
        }
        Ok((abi::CQ_WITH_CHANNEL * u8::from(has_channel))
            | (abi::CQ_WITH_SGID * u8::from(options.source_gids)))
    }

    /// The capacities that fill whole rings, and the entries in the receive ring.
    fn grant(&self, asked: QpCapacities) -> Result<(QpCapacities, u32)> {
        FAMILY.at_most(
            "max_send_wr",
            asked.max_send_wr,
            self.max_send_depth(asked.max_send_sge, asked.max_inline_data)?,
        )?;
        FAMILY.at_most(
            "max_recv_wr",
            asked.max_recv_wr,
            self.max_recv_depth(asked.max_recv_sge)?,
        )?;
        // Even a receive with no buffers takes a WQE.
        let per_receive = asked.max_recv_sge.max(1);
        let recv_entries = (asked.max_recv_wr * per_receive).next_power_of_two();
        let max_send_wr =
            asked.max_send_wr.max(self.context.min_send_wr.into()).next_power_of_two();
        Ok((
            QpCapacities { max_send_wr, max_recv_wr: recv_entries / per_receive, ..asked },
            recv_entries,
        ))
    }

    /// The most sends between two doorbells.
    fn max_batch(&self, depth: u32) -> u32 {
        let abi::ContextOpened { max_batch, min_send_wr, .. } = self.context;
        let batch = if max_batch == 0 { u32::MAX } else { max_batch.into() };
        // A device that has a least depth cannot take its whole ring in one doorbell.
        if min_send_wr == 0 { batch } else { batch.min(depth - 1).max(1) }
    }
}

impl Driver for Efa {
    type SendQueue = SendQueue;
    type RecvQueue = RecvQueue;
    type Completions = EfaCompletions;
    type CqOptions = CqOptions;
    type QpOptions = QpOptions;

    const QUERY: QpMask = QpMask::STATE
        .union(QpMask::PKEY_INDEX)
        .union(QpMask::PORT)
        .union(QpMask::QKEY)
        .union(QpMask::SQ_PSN)
        .union(QpMask::CAP)
        .union(QpMask::RNR_RETRY);
    const NUMBER: Option<u32> = Some(17);

    fn open(channel: &dyn Channel) -> Result<(Self, uverbs::ContextCreated)> {
        let request = abi::OpenContext { understood: abi::HEEDS_SEND_LIMITS, reserved: 0 };
        let (created, context): (_, abi::ContextOpened) =
            channel.call_with(&uverbs::GetContext {}, &request)?;
        if context.with_driver_data & abi::QUERY_AND_AH != abi::QUERY_AND_AH || context.sub_cqs == 0
        {
            return Err(Error::new(libc::EPROTO, "the kernel's EFA driver is too old"));
        }
        let (common, device): (_, abi::Device) =
            channel.call_with(&uverbs::QueryDeviceEx::default(), &())?;
        let limits = Limits {
            max_send_wr: device.max_send_wr,
            max_recv_wr: device.max_recv_wr,
            max_send_sge: device.max_send_sge.min(2),
            max_recv_sge: device.max_recv_sge,
            max_inline: context.max_inline.min(SEND_PAYLOAD as u16),
            max_rdma_size: device.max_rdma_size,
            capabilities: Capabilities::from_bits_truncate(device.capabilities),
        };

        let attributes = DeviceAttributes {
            max_qp_wr: common
                .base
                .max_qp_wr
                .min(context.max_send_ring / size_of::<SendWqe>() as u32),
            ..Self::claimed(&common)
        };
        Ok((Self { attributes, limits, context }, created))
    }

    fn explain(vendor_error: u32) -> Option<&'static str> {
        code::explain(vendor_error)
    }

    fn attributes(&self) -> DeviceAttributes {
        self.attributes.clone()
    }

    fn alloc_pd(&self, channel: &dyn Channel) -> Result<u32> {
        Ok(channel.call_with::<_, abi::PdAllocated>(&uverbs::AllocPd {}, &())?.0)
    }

    fn create_ah(&self, creation: &mut Creation<'_, uverbs::CreateAh>) -> Result<u16> {
        Ok(creation.execute::<abi::AhCreated>(&())?.1.number)
    }

    fn create_cq(
        &self,
        creation: &mut Creation<'_, uverbs::CreateCq>,
        events: EventCount,
        options: CqOptions,
    ) -> Result<EfaCompletions> {
        let flags = self.cq_flags(creation.request.channel >= 0, options)?;
        let asked = creation.request.capacity;
        FAMILY.check_cqe(asked, self.attributes.max_cqe)?;
        creation.request.capacity = asked.next_power_of_two();
        let (sub_cqs, stride) = (self.context.sub_cqs, size_of::<(Cqe, CqeTail)>());
        let request =
            abi::CreateCq { cqe_size: stride as u32, sub_cqs, flags, ..Default::default() };
        let (uverbs::CqCreated { capacity, .. }, created): (_, abi::CqCreated) =
            creation.execute(&request)?;

        let channel = creation.channel;
        let memory = channel.map(created.ring_key, created.ring_size as usize, Direction::Read)?;
        let entries = capacity as usize;
        let rings = (0..usize::from(sub_cqs))
            .map(|at| memory.cursor(at * stride * entries, entries, stride));
        let doorbell = (created.comp_mask & abi::CQ_HAS_DOORBELL != 0)
            .then(|| doorbell(channel, created.doorbell_key, created.doorbell_offset));
        Ok(EfaCompletions::new(
            rings.collect::<Result<_>>()?,
            doorbell.transpose()?,
            events,
            options,
        ))
    }

    fn create_qp(
        &self,
        creation: &mut Creation<'_, uverbs::CreateQp>,
        spec: &QpSpec,
        options: QpOptions,
    ) -> Result<Queues<Self>> {
        let operations = self.operations(spec)?;
        ensure!(spec.srq.is_none(), "EFA has no shared receive queues");
        let (capacities, recv_entries) = self.grant(spec.capacities)?;
        let (depth, send_stride, recv_stride) =
            (capacities.max_send_wr, size_of::<SendWqe>(), size_of::<RecvWqe>());
        let request = abi::CreateQp {
            recv_ring_size: recv_entries * recv_stride as u32,
            send_ring_size: depth * send_stride as u32,
            service_level: options.service_level,
            ..Default::default()
        };
        creation.request.capacities = capacities.into();
        let (_, created): (_, abi::QpCreated) = creation.execute(&request)?;

        let (channel, offset) = (creation.channel, created.send_ring_offset as usize);
        let map = |key, length| channel.map(key, length, Direction::Write);
        let send_memory = map(created.send_ring_key, offset + request.send_ring_size as usize)?;
        let recv_memory = map(created.recv_ring_key, created.recv_ring_size as usize)?;
        let send = SendQueue::new(
            send_memory.ring(offset, depth, send_stride)?,
            doorbell(channel, created.send_doorbell_key, created.send_doorbell_offset)?,
            Grant::new(spec, operations, capacities),
            self.max_batch(depth),
        );
        let recv = RecvQueue::new(
            recv_memory.ring(0, recv_entries, recv_stride)?,
            doorbell(channel, created.recv_doorbell_key, created.recv_doorbell_offset)?,
            &capacities,
        );
        let tracker = Tracker {
            send: send.tags(),
            recv: recv.tags(),
            sub_cqs: [created.send_sub_cq, created.recv_sub_cq],
        };
        Ok(Queues { send, recv: Some(recv), tracker })
    }
}

fn doorbell(channel: &dyn Channel, key: u64, offset: u32) -> Result<Register> {
    channel.map(key, page_size(), Direction::Write)?.register(offset as usize)
}
