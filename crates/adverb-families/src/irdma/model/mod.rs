//! The model's control path.

mod completions;
mod kernel;
mod rings;
mod variant;
mod wqes;

use std::mem::offset_of;
use std::sync::Arc;

use adverb_nic::{Config, GidLayout, Link};
use adverb_uverbs::dma::page_size;
use adverb_uverbs::{Call, Layout};
use adverb_verbs::{
    Access, AddressVector, AhId, CqSpec, DeviceAttributes, Error, PortAttributes, QpAttributes,
    QpCapacities, QpMask, QpNumber, QpSpec, QpState, QpType, Region, RegionId, RegionSpec, Result,
    Transport, ensure,
};
use completions::CompletionRing;
use kernel::context::{self, MAX_AH, Terms};
use kernel::qp::{self, RESERVED_SEND_QUANTA, Sizes};
use kernel::regions::QueueRegions;
use kernel::states;
use rings::WorkRings;
use variant::Kernel;
pub use variant::Variant;

use super::abi::{self, feature, purpose};
use super::layouts::{CQ_DOORBELL, Generation, PAGE, QUANTUM, shadow};
use super::{Irdma, VENDOR};
use crate::model::udata::check_sizes;
use crate::model::{
    AhNumbers, Backend, Block, DeviceMemory, Hardware, ModelDevice, Modelled, Nameplate, Quirks,
};

/// The reads that the software NIC can have in flight.
const MOST_READS: u8 = 128;

/// The model of an irdma device of the first generation or the second, on iWARP or RoCE.
pub struct IrdmaHardware<const FIRST: bool, const IWARP: bool> {
    terms: Terms,
    pushes: bool,
    doorbells: Block,
    regions: QueueRegions,
    ahs: AhNumbers,
}

/// The model of the [`Variant`] in the environment.
pub(crate) fn model(config: Config) -> Arc<dyn Modelled> {
    match (Variant::chosen().chip().generation, config.link) {
        (Generation::First, _) => Arc::new(ModelDevice::<IrdmaHardware<true, true>>::new(config)),
        (_, Link::Iwarp) => Arc::new(ModelDevice::<IrdmaHardware<false, true>>::new(config)),
        _ => Arc::new(ModelDevice::<IrdmaHardware<false, false>>::new(config)),
    }
}

/// The links that the [`Variant`] in the environment has.
pub(crate) fn links() -> &'static [Link] {
    match Variant::chosen().chip().generation {
        Generation::First => &[Link::Iwarp],
        Generation::Second => &[Link::Roce, Link::Iwarp],
    }
}

impl<const FIRST: bool, const IWARP: bool> IrdmaHardware<FIRST, IWARP> {
    /// The bytes from one CQE to the next.
    fn cqe_size(&self) -> usize {
        if self.terms.chip.has(feature::WIDE_CQES) { 2 * QUANTUM } else { QUANTUM }
    }

    /// The rings of a queue pair that has passed `plan_qp`.
    fn sizes(&self, spec: &QpSpec) -> Sizes {
        qp::sizes(&self.terms, &spec.capacities).expect("its capacities were checked")
    }
}

impl<const FIRST: bool, const IWARP: bool> Hardware for IrdmaHardware<FIRST, IWARP> {
    type Driver = Irdma;
    type Qp = WorkRings;
    type Cq = CompletionRing;

    const NAMEPLATE: Nameplate = Nameplate {
        prefix: "irdma",
        driver: "irdma",
        driver_abi: abi::VERSION as u32,
        pci_id: (VENDOR, if FIRST { 0x37d0 } else { 0x1592 }),
        transport: if IWARP { Transport::Iwarp } else { Transport::Ib },
        stock_library: "libibverbs.so.1",
        stock_extended_cqs: true,
        stock_extended_qps: false,
    };
    const QUIRKS: Quirks = Quirks {
        failed_receive_flushes: true,
        failed_send_ends_qp: true,
        postpones_arming: true,
        ..Quirks::NONE
    };
    const REREGISTERS: bool = true;

    fn configure(config: Config) -> Config {
        // A push doorbell has only 20 bits for the number of a queue pair.
        let narrow_numbers = Variant::from_env() == Ok(Variant::E810Push);
        Config {
            link: if IWARP { Link::Iwarp } else { Link::Roce },
            gids: GidLayout::V2(32),
            takes_ucx_flush: false,
            narrow_numbers,
            ..config
        }
    }

    fn attributes(nic: DeviceAttributes) -> DeviceAttributes {
        context::attributes(Variant::chosen(), IWARP, nic)
    }

    fn port(nic: PortAttributes) -> PortAttributes {
        PortAttributes { max_message_size: i32::MAX as u32, ..nic }
    }

    fn open(_: Backend, memory: &mut DeviceMemory, call: &mut Call<'_>) -> Result<Self> {
        // Being the first, this takes the key zero, which is where i40iw has it.
        let (variant, doorbells) = (Variant::from_env()?, memory.allocate(PAGE)?);
        Ok(Self {
            terms: context::open(variant, doorbells.key, call)?,
            pushes: variant == Variant::E810Push,
            doorbells,
            regions: QueueRegions::default(),
            ahs: AhNumbers::new(MAX_AH),
        })
    }

    /// `irdma_reg_user_mr`.
    fn check_region(&self, spec: &RegionSpec) -> Result<()> {
        if spec.access.contains(Access::ON_DEMAND) {
            return Err(Error::unsupported("on-demand paging"));
        }
        let (length, most) = (spec.length, context::max_region_size(self.terms.kernel));
        ensure!(length <= most, "the region has {length} bytes, but irdma allows {most}");
        Ok(())
    }

    fn add_region(&mut self, region: &Region, spec: &RegionSpec, call: &Call<'_>) -> Result<()> {
        self.regions.add(&self.terms, region.id, spec, call)
    }

    fn check_reregistration(&self, region: RegionId) -> Result<()> {
        self.regions.check_reregistration(&self.terms, region)
    }

    fn check_deregistration(&self, region: RegionId) -> Result<()> {
        self.regions.check_removal(region)
    }

    fn remove_region(&mut self, region: RegionId) {
        self.regions.remove(region);
    }

    /// `irdma_create_user_ah`, which only RoCE has.
    fn add_ah(&mut self, ah: AhId, _: &AddressVector, call: &mut Call<'_>) -> Result<()> {
        if IWARP {
            return Err(Error::unsupported("address handles on iWARP"));
        }
        check_sizes(call, 0, size_of::<abi::Numbered>())?;
        call.answer_driver(&abi::Numbered { number: self.ahs.add(ah)?, reserved: 0 });
        Ok(())
    }

    fn remove_ah(&mut self, ah: AhId) {
        self.ahs.remove(ah);
    }

    /// `irdma_create_cq`. The driver asks for the CQEs of its ring, and not for completions.
    fn create_cq(
        &mut self,
        _: &mut DeviceMemory,
        spec: &mut CqSpec,
        call: &mut Call<'_>,
    ) -> Result<CompletionRing> {
        check_sizes(call, offset_of!(abi::CreateCq, shadow), size_of::<abi::CqCreated>())?;
        let request = abi::CreateCq::from_prefix(call.driver_request);
        spec.capacity = context::cq_size(self.terms.kernel, spec.capacity)?;
        let region = self.regions.take(purpose::CQ, request.ring, libc::EPROTO)?;
        let shadow = if self.terms.chip.has(feature::RESIZE) {
            self.regions.take(purpose::CQ, request.shadow, libc::EPROTO)?.cq_ring(shadow::SIZE)?
        } else {
            region.cq_shadow()?
        };
        let ring = region.cq_ring(spec.capacity as usize * self.cqe_size())?;
        call.answer_driver(&abi::CqCreated { number: spec.token.0 as u32, entries: spec.capacity });
        let doorbell = self.doorbells.mapping.register(CQ_DOORBELL)?;
        Ok(CompletionRing::new(ring, self.cqe_size(), shadow, doorbell))
    }

    /// `irdma_create_qp`, which leaves the capacities as they were asked for.
    fn plan_qp(&self, spec: &mut QpSpec, call: &Call<'_>) -> Result<()> {
        qp::validate(&self.terms, IWARP, spec)?;
        check_sizes(call, size_of::<abi::CreateQp>(), offset_of!(abi::QpCreated, capabilities))?;
        qp::sizes(&self.terms, &spec.capacities).map(drop)
    }

    /// A small send takes one quantum, and drivers use the first of those reserved.
    fn backing(&self, spec: &QpSpec) -> QpCapacities {
        let Sizes { send, recv, .. } = self.sizes(spec);
        QpCapacities {
            max_send_wr: send.quanta - RESERVED_SEND_QUANTA + 1,
            max_recv_wr: recv.slots(),
            ..spec.capacities
        }
    }

    fn create_qp(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &QpSpec,
        number: QpNumber,
        call: &mut Call<'_>,
    ) -> Result<WorkRings> {
        let (request, sizes) = (abi::CreateQp::from_prefix(call.driver_request), self.sizes(spec));
        let region = self.regions.take(purpose::QP, request.rings, libc::ENODATA)?;
        let areas = region.work_rings(sizes.send.bytes(), sizes.recv.bytes())?;
        call.answer_driver(&abi::QpCreated {
            number: number.0,
            send_slots: sizes.send.slots(),
            recv_slots: sizes.recv.slots(),
            starts_connection: (IWARP && self.terms.kernel != Kernel::I40iw).into(),
            capabilities: qp::capabilities(&self.terms, IWARP, spec.kind),
            ..Default::default()
        });
        let identity = rings::Identity {
            number,
            cookie: request.cookie,
            generation: self.terms.chip.generation,
            is_datagram: spec.kind.is_datagram(),
            is_iwarp: IWARP,
        };
        let push = self.pushes.then(|| memory.allocate(2 * page_size())).transpose()?;
        WorkRings::new(
            identity,
            &self.terms,
            sizes,
            areas,
            self.doorbells.mapping.register(0)?,
            push,
        )
    }

    fn check_change(&self, _: QpType, _: QpState, call: &Call<'_>) -> Result<()> {
        states::check_command(self.terms.kernel, call)
    }

    fn plan_change(
        _: QpType,
        _: QpState,
        attributes: &mut QpAttributes,
        mask: &mut QpMask,
    ) -> Result<()> {
        states::plan(&Variant::chosen().chip(), MOST_READS, attributes, *mask)
    }
}
