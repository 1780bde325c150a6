//! The model's control path: a FastLinQ QL41000.

mod completions;
mod wqes;

use std::sync::Arc;

use adverb_nic::{Config, GidLayout, Link};
use adverb_uverbs::Call;
use adverb_uverbs::dma::page_size;
use adverb_verbs::seam::Work;
use adverb_verbs::{
    AddressVector, AhId, AtomicScope, CqSpec, DeviceAttributes, DeviceCapabilities, Error, PdId,
    QpAttributes, QpMask, QpNumber, QpSpec, QpState, QpType, RecvRequest, Region, RegionSpec,
    Result, SrqSpec, Transport,
};
use completions::{CompletionRing, Progress};
use wqes::{RecvRing, SendRing, SharedRing};

use super::layouts::{KEY_BITS, MAX_SGE, SEND_ELEMENTS, SRQ_ELEMENTS};
use super::{DRIVER_ABI, FAMILY, Qedr, VENDOR, abi, rules};
use crate::model::{
    Backend, Block, DeviceMemory, Hardware, Malformed, ModelDevice, Modelled, Nameplate, SrqReader,
    WqeReader,
};

/// Doorbells and CQEs count requests in 16 bits.
const MAX_WR: u32 = (1 << 15) - 1;
const MAX_CQE: u32 = (1 << 22) - 1;
const MAX_READS: u32 = 32;

/// Where the registers lie in the doorbell page. All of a context's queues share them, so the
/// model reads each queue's record instead.
mod register {
    pub const SEND: u32 = 0x210;
    pub const CQ: u32 = 0x260;
    pub const ROCE_RECV: u32 = 0x2c8;
    pub const IWARP_RECV: u32 = 0x2d8;
    pub const IWARP_FLAGS: u32 = 0x358;
}

/// The model of a qedr device, on iWARP or RoCE.
pub struct QedrHardware<const IWARP: bool> {
    limits: DeviceAttributes,
    _doorbells: Block,
}

/// A queue pair's rings. A request's id is the 16-bit count of its queue, itself included.
pub struct WorkRings {
    send: SendRing,
    recv: Option<RecvRing>,
    progress: Progress,
    _records: Block,
}

/// The model, on iWARP if `config` asks for that, and otherwise on RoCE.
pub(crate) fn model(config: Config) -> Arc<dyn Modelled> {
    match config.link {
        Link::Iwarp => Arc::new(ModelDevice::<QedrHardware<true>>::new(config)),
        _ => Arc::new(ModelDevice::<QedrHardware<false>>::new(config)),
    }
}

impl<const IWARP: bool> Hardware for QedrHardware<IWARP> {
    type Driver = Qedr;
    type Qp = WorkRings;
    type Cq = CompletionRing;

    const NAMEPLATE: Nameplate = Nameplate {
        prefix: "qedr",
        driver: "qedr",
        driver_abi: DRIVER_ABI,
        pci_id: (VENDOR, 0x8070),
        transport: if IWARP { Transport::Iwarp } else { Transport::Ib },
        // Its own file is named after the release.
        stock_library: "libibverbs.so.1",
        stock_extended_cqs: false,
        stock_extended_qps: false,
    };
    const FIRMWARE: u64 = u32::from_be_bytes([8, 59, 1, 0]) as u64;

    /// A receive has room for 26 bits of a key.
    fn configure(config: Config) -> Config {
        Config {
            link: if IWARP { Link::Iwarp } else { Link::Roce },
            gids: GidLayout::V1AndV2(128),
            narrow_keys: true,
            ..config
        }
    }

    fn attributes(nic: DeviceAttributes) -> DeviceAttributes {
        DeviceAttributes {
            capabilities: DeviceCapabilities::CURR_QP_STATE_MOD
                | DeviceCapabilities::RC_RNR_NAK_GEN
                | DeviceCapabilities::MEM_MGT_EXTENSIONS,
            atomics: if IWARP { AtomicScope::None } else { AtomicScope::Global },
            max_region: nic.max_region.min((1 << (KEY_BITS - 8)) - 1),
            max_cqe: MAX_CQE,
            max_qp_wr: MAX_WR,
            max_sge: MAX_SGE,
            max_read_sge: MAX_SGE,
            max_initiator_depth: MAX_READS,
            max_responder_resources: MAX_READS,
            max_total_responder_resources: 0,
            max_srq_wr: MAX_WR,
            max_srq_sge: MAX_SGE,
            max_window: 0,
            max_ah: 0,
            max_multicast_groups: 0,
            max_multicast_members: 0,
            ..nic
        }
    }

    /// It does not offer pushing, since a pushed send leaves no record.
    fn open(_: Backend, memory: &mut DeviceMemory, call: &mut Call<'_>) -> Result<Self> {
        if call.driver_request::<abi::OpenContext>()?.understood & abi::KEEPS_RECORDS == 0 {
            return Err(Error::unsupported("a qedr driver that keeps no doorbell records"));
        }
        // Being the first, this takes the key zero, which would mean that a queue has no record.
        let doorbells = memory.allocate(page_size())?;
        call.answer_driver(&abi::ContextOpened {
            doorbell_key: doorbells.key,
            doorbell_size: page_size() as u32,
            max_send_wr: MAX_WR,
            max_recv_wr: MAX_WR,
            max_srq_wr: MAX_WR,
            send_elements: SEND_ELEMENTS,
            recv_elements: MAX_SGE,
            srq_elements: SRQ_ELEMENTS,
            max_cqe: MAX_CQE,
            ..Default::default()
        });
        Ok(Self { limits: Self::attributes(DeviceAttributes::default()), _doorbells: doorbells })
    }

    fn add_pd(&mut self, pd: PdId, call: &mut Call<'_>) {
        call.answer_driver(&abi::PdAllocated { number: pd.0, reserved: 0 });
    }

    fn add_region(&mut self, region: &Region, _: &RegionSpec, _: &Call<'_>) -> Result<()> {
        if region.lkey.0 >> KEY_BITS != 0 {
            return Err(Error::exhausted(format!("every key of {KEY_BITS} bits is in use")));
        }
        Ok(())
    }

    fn add_ah(&mut self, _: AhId, _: &AddressVector, _: &mut Call<'_>) -> Result<()> {
        Err(Error::unsupported("address handles"))
    }

    fn create_cq(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &mut CqSpec,
        call: &mut Call<'_>,
    ) -> Result<CompletionRing> {
        let entries = rules::cq_entries(spec.capacity, &self.limits)?;
        let page = memory.allocate(page_size())?;
        let (record, id) = (page.key, spec.token.0 as u16);
        let ring = CompletionRing::new(call.driver_request()?, entries, page)?;
        call.answer_driver(&abi::CqCreated { doorbell: register::CQ, id, reserved: 0, record });
        spec.capacity = ring.capacity;
        Ok(ring)
    }

    fn create_srq(
        &mut self,
        _: &mut DeviceMemory,
        spec: &mut SrqSpec,
        call: &mut Call<'_>,
    ) -> Result<Box<dyn SrqReader>> {
        rules::check_srq(spec.max_wr, spec.max_sge, &self.limits)?;
        let ring = SharedRing::new(&call.driver_request()?, spec.max_wr)?;
        call.answer_driver(&abi::SrqCreated { id: spec.token.0 as u16, ..Default::default() });
        spec.max_sge = MAX_SGE;
        Ok(Box::new(ring))
    }

    fn plan_qp(&self, spec: &mut QpSpec, _: &Call<'_>) -> Result<()> {
        rules::grant(spec, &self.limits).map(|granted| spec.capacities = granted)
    }

    fn create_qp(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &QpSpec,
        number: QpNumber,
        call: &mut Call<'_>,
    ) -> Result<WorkRings> {
        let request: abi::CreateQp = call.driver_request()?;
        let (records, granted) = (memory.allocate(2 * page_size())?, spec.capacities);
        let send = SendRing::new(request.send, granted.max_send_wr, records.mapping.register(0)?)?;
        let recv = spec.srq.is_none().then(|| {
            RecvRing::new(request.recv, granted.max_recv_wr, records.mapping.register(page_size())?)
        });
        let id = spec.token.0 as u16;
        call.answer_driver(&abi::QpCreated {
            number: number.0,
            has_atomics: (!IWARP).into(),
            send_doorbell: register::SEND,
            send_id: id,
            send_record: records.key,
            recv_doorbell: if IWARP { register::IWARP_RECV } else { register::ROCE_RECV },
            recv_id: id,
            recv_record: records.key + page_size() as u64,
            recv_flags_doorbell: if IWARP { register::IWARP_FLAGS } else { 0 },
            ..Default::default()
        });
        let progress =
            Progress::new(u64::from(request.handle_high) << 32 | u64::from(request.handle_low));
        Ok(WorkRings { send, recv: recv.transpose()?, progress, _records: records })
    }

    fn plan_change(
        _: QpType,
        from: QpState,
        attributes: &mut QpAttributes,
        mask: &mut QpMask,
    ) -> Result<()> {
        FAMILY.check_reads(attributes, *mask, MAX_READS)?;
        if !IWARP && mask.contains(QpMask::STATE) && attributes.state == QpState::Reset {
            rules::check_reset(from)?;
        }
        Ok(())
    }
}

impl<H> WqeReader<H> for WorkRings {
    #[inline]
    fn next_send(&mut self, _: &H) -> Option<Result<Work<'_>, Malformed>> {
        Some(self.send.next()?.map(Work::from))
    }

    #[inline]
    fn next_recv(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>> {
        self.recv.as_mut()?.next()
    }

    fn reset(&mut self) {
        self.send.queue.reset();
        self.recv.iter_mut().for_each(|recv| recv.queue.reset());
        self.progress.reset();
    }
}
