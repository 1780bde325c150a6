//! The model's control path: a FastLinQ QL41000.

mod completions;
mod kernel;
mod wqes;

use std::sync::Arc;

use adverb_nic::{Config, GidLayout, Link};
use adverb_uverbs::dma::page_size;
use adverb_uverbs::{Call, abi as uverbs};
use adverb_verbs::seam::Work;
use adverb_verbs::{
    AddressVector, AhId, CqSpec, DeviceAttributes, Error, PdId, QpAttributes, QpCapacities, QpMask,
    QpNumber, QpSpec, QpState, QpType, RecvRequest, Region, RegionSpec, Result, SrqSpec, Transport,
};
use completions::{CompletionRing, Progress};
use kernel::LinkLimits;
use wqes::{Queue, RecvRing, SendRing, SharedRing};

use super::layouts::KEY_BITS;
use super::{DRIVER_ABI, Qedr, VENDOR, abi};
use crate::model::udata::validated;
use crate::model::{
    Backend, Block, DeviceMemory, Hardware, Malformed, ModelDevice, Modelled, Nameplate, SrqReader,
    WqeReader,
};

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

impl<const IWARP: bool> QedrHardware<IWARP> {
    const LINK: &LinkLimits = if IWARP { &kernel::IWARP } else { &kernel::ROCE };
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
            takes_ucx_flush: false,
            narrow_keys: true,
            ..config
        }
    }

    fn attributes(nic: DeviceAttributes) -> DeviceAttributes {
        kernel::attributes(IWARP, nic)
    }

    /// It does not offer pushing, since a pushed send leaves no record.
    fn open(_: Backend, memory: &mut DeviceMemory, call: &mut Call<'_>) -> Result<Self> {
        if validated::<abi::OpenContext>(call, size_of::<abi::OpenContext>())?.understood
            & abi::KEEPS_RECORDS
            == 0
        {
            return Err(Error::unsupported("a qedr driver that keeps no doorbell records"));
        }
        // Being the first, this takes the key zero, which would mean that a queue has no record.
        let doorbells = memory.allocate(page_size())?;
        call.answer_driver(&kernel::context(doorbells.key));
        Ok(Self { _doorbells: doorbells })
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

    /// Only the kernel has them: there is no `create_user_ah`.
    fn add_ah(&mut self, _: AhId, _: &AddressVector, _: &mut Call<'_>) -> Result<()> {
        Err(Error::unsupported("address handles"))
    }

    fn create_cq(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &mut CqSpec,
        call: &mut Call<'_>,
    ) -> Result<CompletionRing> {
        let request = validated(call, size_of::<abi::RingMemory>())?;
        // SAFETY: the command that names the ring lends it until the queue is destroyed.
        let chain = unsafe { kernel::pin_cq(spec.capacity, request) }?;
        let page = memory.allocate(page_size())?;
        let (record, id) = (page.key, spec.token.0 as u16);
        let ring = CompletionRing::new(chain, id, page)?;
        call.answer_driver(&abi::CqCreated { doorbell: register::CQ, id, reserved: 0, record });
        spec.capacity = ring.capacity;
        Ok(ring)
    }

    /// `qedr_create_srq`, which reports any failure to pin as `EFAULT`.
    fn create_srq(
        &mut self,
        _: &mut DeviceMemory,
        spec: &mut SrqSpec,
        call: &mut Call<'_>,
    ) -> Result<Box<dyn SrqReader>> {
        kernel::check_srq(spec.max_wr)?;
        let request = validated(call, size_of::<abi::CreateSrq>())?;
        let ring = SharedRing::new(&request, spec.max_wr)
            .map_err(|error| Error::new(libc::EFAULT, error.to_string()))?;
        call.answer_driver(&abi::SrqCreated { id: spec.token.0 as u16, ..Default::default() });
        spec.max_sge = kernel::MAX_SGE;
        Ok(Box::new(ring))
    }

    /// The kernel leaves the capacities as they were asked for.
    fn plan_qp(&self, spec: &mut QpSpec, _: &Call<'_>) -> Result<()> {
        kernel::check_qp(Self::LINK, spec)
    }

    fn backing(&self, spec: &QpSpec) -> QpCapacities {
        kernel::device_capacities(Self::LINK, &spec.capacities)
    }

    /// `qedr_create_user_qp`, and `qedr_copy_qp_uresp`.
    fn create_qp(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &QpSpec,
        number: QpNumber,
        call: &mut Call<'_>,
    ) -> Result<WorkRings> {
        let request: abi::CreateQp = validated(call, size_of::<abi::CreateQp>())?;
        let records = memory.allocate(2 * page_size())?;
        // On RoCE each queue has an id of its own.
        let recv_id = (spec.token.0 as u16) << u8::from(!IWARP);
        let send_id = recv_id + u16::from(!IWARP);
        let send = Queue::new(request.send, send_id, records.mapping.register(0)?)?;
        kernel::check_pages("send", request.send, Self::LINK.max_send_pages)?;
        let mut created = abi::QpCreated {
            number: number.0,
            has_atomics: (!IWARP).into(),
            send_doorbell: register::SEND,
            send_id,
            send_record: records.key,
            ..Default::default()
        };
        let mut recv = None;
        // `qedr_qp_has_rq`.
        if spec.srq.is_none() {
            recv = Some(Queue::new(request.recv, recv_id, records.mapping.register(page_size())?)?);
            kernel::check_pages("receive", request.recv, Self::LINK.max_recv_pages)?;
            (created.recv_id, created.recv_record) = (recv_id, records.key + page_size() as u64);
            (created.recv_doorbell, created.recv_flags_doorbell) = match IWARP {
                true => (register::IWARP_RECV, register::IWARP_FLAGS),
                false => (register::ROCE_RECV, 0),
            };
        }
        call.answer_driver(&created);
        let handle = u64::from(request.handle_high) << 32 | u64::from(request.handle_low);
        Ok(WorkRings {
            send: SendRing::new(send),
            recv: recv.map(RecvRing::new),
            progress: Progress::new(handle),
            _records: records,
        })
    }

    /// Any state leads to RESET. `qedr_update_qp_state` is stricter, but is not for users' QPs.
    fn plan_change(
        _: QpType,
        _: QpState,
        attributes: &mut QpAttributes,
        mask: &mut QpMask,
    ) -> Result<()> {
        kernel::check_change(Self::LINK, attributes, *mask)
    }
}

impl<const IWARP: bool> WqeReader<QedrHardware<IWARP>> for WorkRings {
    #[inline]
    fn next_send(&mut self, _: &QedrHardware<IWARP>) -> Option<Result<Work<'_>, Malformed>> {
        Some(self.send.next(IWARP)?.map(Work::from))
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

    /// `qedr_query_qp`.
    fn describe(&self, answer: &mut uverbs::Qp) {
        answer.capacities.max_inline_data = QedrHardware::<IWARP>::LINK.max_inline;
        if self.recv.is_none() {
            (answer.capacities.max_recv_wr, answer.capacities.max_recv_sge) = (0, 0);
        }
    }
}
