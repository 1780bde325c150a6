//! The model's control path.

mod announced;
mod completions;
mod rings;
mod variant;
mod wqes;

use std::sync::Arc;

use adverb_nic::{Config, GidLayout, Link};
use adverb_uverbs::dma::{DmaBuffer, page_size};
use adverb_uverbs::{Call, Layout};
use adverb_verbs::{
    Access, AddressVector, AhId, CqSpec, DeviceAttributes, DeviceCapabilities, Error,
    PortAttributes, QpAttributes, QpCapacities, QpMask, QpNumber, QpSpec, QpState, QpType, Region,
    RegionId, RegionSpec, Result, Transport, ensure,
};
use announced::Announcements;
use completions::CompletionRing;
use rings::WorkRings;
use variant::MAX_ENTRIES;
pub use variant::Variant;

use super::abi::{self, capability, feature, purpose};
use super::geometry::{Geometry, SEND_GAP, connection_quanta};
use super::layouts::{CQ_DOORBELL, Generation, PAGE, QUANTUM, cqe_stride, shadow};
use super::{Irdma, VENDOR};
use crate::model::{
    AhNumbers, Backend, Block, DeviceMemory, Hardware, ModelDevice, Modelled, Nameplate, Quirks,
};

const MAX_AH: u32 = u16::MAX as u32;
const MAX_GROUP_MEMBERS: u32 = 8;

/// The model of an irdma device of the first generation or the second, on iWARP or RoCE.
pub struct IrdmaHardware<const FIRST: bool, const IWARP: bool> {
    device: abi::ContextOpened,
    pushes: bool,
    doorbells: Block,
    announced: Announcements,
    ahs: AhNumbers,
}

/// The model of the [`Variant`] in the environment. Opening it reports a word that names none.
pub(crate) fn model(config: Config) -> Arc<dyn Modelled> {
    match (Variant::from_env(), config.link) {
        (Ok(Variant::X722), _) => Arc::new(ModelDevice::<IrdmaHardware<true, true>>::new(config)),
        (_, Link::Iwarp) => Arc::new(ModelDevice::<IrdmaHardware<false, true>>::new(config)),
        _ => Arc::new(ModelDevice::<IrdmaHardware<false, false>>::new(config)),
    }
}

/// The links that the [`Variant`] in the environment has.
pub(crate) fn links() -> &'static [Link] {
    match Variant::from_env() {
        Ok(Variant::X722) => &[Link::Iwarp],
        _ => &[Link::Roce, Link::Iwarp],
    }
}

impl<const FIRST: bool, const IWARP: bool> IrdmaHardware<FIRST, IWARP> {
    fn take_cq_ring(&mut self, address: u64, entries: u32) -> Result<(Arc<DmaBuffer>, usize)> {
        // The largest CQ may need two CQEs for each completion.
        let doubled = !FIRST && cqe_stride(&self.device) == QUANTUM;
        let most = (MAX_ENTRIES << u32::from(doubled)).next_multiple_of(2);
        ensure!(
            (4..=most).contains(&entries),
            "the CQ needs {entries} entries, but irdma allows 4 to {most}"
        );
        let length = entries as usize * cqe_stride(&self.device);
        Ok((self.announced.take(purpose::CQ, address, length)?, length))
    }

    fn capabilities(kind: QpType) -> u32 {
        let roce = capability::ROCE | capability::SEND_WITH_IMMEDIATE;
        match kind {
            _ if FIRST => 0,
            _ if IWARP => capability::PUSH | capability::WRITE_WITH_IMMEDIATE,
            QpType::Ud => capability::PUSH | roce,
            _ => capability::PUSH | roce | capability::WRITE_WITH_IMMEDIATE,
        }
    }

    /// The rings of a queue pair that has passed `plan_qp`.
    fn geometry(&self, spec: &QpSpec) -> Geometry {
        Geometry::named(&self.device, &spec.capacities).expect("its capacities were checked")
    }
}

impl<const FIRST: bool, const IWARP: bool> Hardware for IrdmaHardware<FIRST, IWARP> {
    type Driver = Irdma;
    type Qp = WorkRings;
    type Cq = CompletionRing;

    const NAMEPLATE: Nameplate = Nameplate {
        prefix: "irdma",
        driver: "irdma",
        driver_abi: 0,
        pci_id: (VENDOR, if FIRST { 0x37d0 } else { 0x1592 }),
        transport: if IWARP { Transport::Iwarp } else { Transport::Ib },
        stock_library: "libibverbs.so.1",
        stock_extended_cqs: true,
        stock_extended_qps: false,
    };
    const QUIRKS: Quirks = Quirks { failed_receive_flushes: true, ..Quirks::NONE };
    const REREGISTERS: bool = true;

    fn configure(config: Config) -> Config {
        // A push doorbell has only 20 bits for the number of a queue pair.
        let narrow_numbers = Variant::from_env() == Ok(Variant::E810Push);
        Config {
            link: if IWARP { Link::Iwarp } else { Link::Roce },
            gids: GidLayout::V2(32),
            narrow_numbers,
            ..config
        }
    }

    fn attributes(nic: DeviceAttributes) -> DeviceAttributes {
        let device = variant::device(FIRST);
        let mut capabilities =
            DeviceCapabilities::MEM_WINDOW | DeviceCapabilities::MEM_MGT_EXTENSIONS;
        capabilities.set(DeviceCapabilities::RC_RNR_NAK_GEN, !IWARP);
        let groups = if IWARP { 0 } else { nic.max_multicast_groups };
        DeviceAttributes {
            capabilities,
            max_ah: MAX_AH,
            max_cqe: MAX_ENTRIES - 1,
            max_qp_wr: (device.max_send_quanta - SEND_GAP - 1) / u32::from(device.chunk),
            max_sge: device.max_sge,
            max_read_sge: device.max_read_sge,
            max_multicast_groups: groups,
            max_multicast_members: MAX_GROUP_MEMBERS,

            atomics: Default::default(),
            max_srq: 0,
            max_srq_wr: 0,
            max_srq_sge: 0,
            ..nic
        }
    }

    fn port(nic: PortAttributes) -> PortAttributes {
        PortAttributes { max_message_size: i32::MAX as u32, ..nic }
    }

    fn open(_: Backend, memory: &mut DeviceMemory, call: &mut Call<'_>) -> Result<Self> {
        // Its mask offers features, none of which is taken up.
        let version = abi::OpenContext::from_prefix(call.driver_request).version;
        ensure!(
            version == abi::VERSION,
            "the irdma driver has version {version}, not {}",
            abi::VERSION
        );
        let (variant, doorbells) = (Variant::from_env()?, memory.allocate(PAGE)?);
        let mut device =
            abi::ContextOpened { doorbell_key: doorbells.key, ..variant::device(FIRST) };
        device.features |= if variant == Variant::E810Wide { feature::WIDE_CQES } else { 0 };
        call.answer_driver(&device);
        let pushes = variant == Variant::E810Push;
        Ok(Self {
            device,
            pushes,
            doorbells,
            announced: Announcements::default(),
            ahs: AhNumbers::new(MAX_AH),
        })
    }

    fn add_region(&mut self, region: &Region, spec: &RegionSpec, call: &Call<'_>) -> Result<()> {
        let purpose = call.driver_request::<abi::RegisterRegion>()?.purpose;
        self.announced.add(region.id, purpose, spec)
    }

    fn remove_region(&mut self, region: RegionId) {
        self.announced.remove(region);
    }

    fn add_ah(&mut self, ah: AhId, _: &AddressVector, call: &mut Call<'_>) -> Result<()> {
        call.answer_driver(&abi::Numbered { number: self.ahs.add(ah)?, reserved: 0 });
        Ok(())
    }

    fn remove_ah(&mut self, ah: AhId) {
        self.ahs.remove(ah);
    }

    fn create_cq(
        &mut self,
        _: &mut DeviceMemory,
        spec: &mut CqSpec,
        call: &mut Call<'_>,
    ) -> Result<CompletionRing> {
        let request = call.driver_request::<abi::CreateCq>()?;
        let (memory, length) = self.take_cq_ring(request.ring, spec.capacity)?;
        let shadow = match self.device.features & feature::RESIZE {
            0 => memory.area(length.next_multiple_of(PAGE), shadow::SIZE),
            _ => self
                .announced
                .take(purpose::CQ, request.shadow, shadow::SIZE)?
                .area(0, shadow::SIZE),
        };
        call.answer_driver(&abi::CqCreated { number: spec.token.0 as u32, entries: spec.capacity });
        let doorbell = self.doorbells.mapping.register(CQ_DOORBELL)?;
        Ok(CompletionRing::new(
            memory.area(0, length)?,
            cqe_stride(&self.device),
            shadow?,
            doorbell,
        ))
    }

    /// The depths in the command are the numbers of slots in the rings.
    fn plan_qp(&self, spec: &mut QpSpec, _: &Call<'_>) -> Result<()> {
        if spec.srq.is_some() || spec.kind != QpType::Rc && (IWARP || spec.kind != QpType::Ud) {
            return Err(Error::unsupported("this kind of QP"));
        }
        let Geometry { send, recv } = Geometry::named(&self.device, &spec.capacities)?;
        for (name, shape, least, most) in [
            ("send", send, SEND_GAP + 1, self.device.max_send_quanta),
            ("receive", recv, 2, self.device.max_recv_quanta),
        ] {
            let fits = shape.slots <= most >> shape.shift && shape.quanta() >= least;
            ensure!(
                fits && shape.slots.is_power_of_two(),
                "a {name} ring cannot have {} slots",
                shape.slots
            );
        }
        Ok(())
    }

    /// Small sends take less than a slot.
    fn backing(&self, spec: &QpSpec) -> QpCapacities {
        QpCapacities {
            max_send_wr: self.geometry(spec).send.quanta() - SEND_GAP,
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
        let (request, geometry) = (call.driver_request::<abi::CreateQp>()?, self.geometry(spec));
        let lent = self.announced.take(
            purpose::QP,
            request.rings,
            geometry.shadow_offset() + shadow::SIZE,
        )?;

        call.answer_driver(&abi::QpCreated {
            number: number.0,
            send_slots: geometry.send.slots,
            recv_slots: geometry.recv.slots,
            starts_connection: IWARP.into(),
            capabilities: Self::capabilities(spec.kind),
            ..Default::default()
        });
        let identity = rings::Identity {
            number,
            cookie: request.cookie,
            generation: Generation::of(&self.device),
            is_datagram: spec.kind.is_datagram(),
            is_iwarp: IWARP,
        };
        let start = if IWARP { connection_quanta(&self.device) } else { 0 };
        let push = self.pushes.then(|| memory.allocate(2 * page_size())).transpose()?;
        WorkRings::new(identity, &lent, geometry, start, self.doorbells.mapping.register(0)?, push)
    }

    fn plan_change(
        _: QpType,
        from: QpState,
        attributes: &mut QpAttributes,
        mask: &mut QpMask,
    ) -> Result<()> {
        let leaves = mask.contains(QpMask::STATE)
            && !matches!(attributes.state, QpState::Reset | QpState::Error);
        ensure!(
            from != QpState::Sqe || !leaves,
            "irdma does not recover from a failed send; reset the QP"
        );
        // Linux takes the flag, though the device answers no atomics.
        attributes.access -= Access::REMOTE_ATOMIC;
        Ok(())
    }
}
