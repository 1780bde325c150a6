//! The model's control path: a BCM57508, of the fifth generation.

mod completions;
mod pages;
mod wqes;

use adverb_nic::{Config, GidLayout, Link, setting};
use adverb_uverbs::Call;
use adverb_uverbs::dma::{Register, page_size};
use adverb_uverbs::method::Invocation;
use adverb_verbs::{
    Access, AddressVector, AhId, CqSpec, DeviceAttributes, DeviceCapabilities, PdId, QpAttributes,
    QpCapacities, QpMask, QpNumber, QpSpec, QpState, QpType, Result, SrqSpec, Transport, ensure,
};
use completions::CompletionRing;
use pages::{Pages, Toggle};
use wqes::{RecvRing, WorkRings};

use super::geometry::{self, Format, STATIC_PAYLOAD, STATIC_SLOTS, SendGeometry, Table};
use super::layouts::{Cqe, DbValue, HEAD_SLOTS, MAX_PAYLOAD_SLOTS, SLOT};
use super::{BnxtRe, DRIVER_ABI, FAMILY, VENDOR, abi};
use crate::model::{
    AhNumbers, Backend, Block, DeviceMemory, DoorbellTarget, Hardware, Nameplate, OwnQueues,
    Quirks, SrqReader,
};

const CHIP: u16 = 0x1750;
const MAX_QP: u32 = 1 << 16;
const MAX_CQE: u32 = (1 << 20) - 1;
/// So that a ring holds no more requests than a queue of the software NIC.
const MAX_QP_WR: u32 = (1 << 15) - geometry::RESERVED_SENDS - 1;
const MAX_AH: u32 = 1 << 16;
const MAX_READS: u32 = 126;

setting! {
    /// How the model wants sends laid out.
    WqeMode in "ADVERB_BNXT_RE_WQE" {
        /// In 128 bytes each, with a table of packet sequence numbers.
        #[default]
        Static = "static",
        /// In as few slots as they need, with a table of messages, if the driver can.
        Variable = "variable",
    }
}

/// The model of a bnxt_re device.
pub struct BnxtReHardware {
    format: Format,
    pages: Pages,
    doorbell_key: u64,
    ahs: AhNumbers,
    latest_ah: Register,
    limits: DeviceAttributes,
    _block: Block,
}

impl Hardware for BnxtReHardware {
    type Driver = BnxtRe;
    type Qp = WorkRings;
    type Cq = CompletionRing;

    const NAMEPLATE: Nameplate = Nameplate {
        prefix: "bnxt_re",
        driver: "bnxt_re",
        driver_abi: DRIVER_ABI,
        pci_id: (VENDOR, CHIP),
        transport: Transport::Ib,
        // Its own file is named after the release.
        stock_library: "libibverbs.so.1",
        stock_extended_cqs: false,
        stock_extended_qps: true,
    };
    const FIRMWARE: u64 = 226;
    const QUIRKS: Quirks = Quirks {
        one_doorbell: true,
        late_extended_qps: true,
        failed_receive_flushes: true,
        ..Quirks::NONE
    };

    /// A doorbell has 20 bits for a QP's number, and stock drivers report 16 of a sender's.
    fn configure(config: Config) -> Config {
        Config { link: Link::Roce, gids: GidLayout::V1AndV2(256), narrow_numbers: true, ..config }
    }

    fn attributes(nic: DeviceAttributes) -> DeviceAttributes {
        // Opening the device is what refuses a bad setting.
        let max_sge = match WqeMode::from_env().unwrap_or_default() {
            WqeMode::Static => STATIC_PAYLOAD,
            WqeMode::Variable => MAX_PAYLOAD_SLOTS as u32,
        };
        DeviceAttributes {
            capabilities: DeviceCapabilities::CURR_QP_STATE_MOD
                | DeviceCapabilities::RC_RNR_NAK_GEN
                | DeviceCapabilities::PORT_ACTIVE_EVENT
                | DeviceCapabilities::SYS_IMAGE_GUID
                | DeviceCapabilities::MEM_MGT_EXTENSIONS,
            max_window: 0,
            max_ah: MAX_AH,
            max_cqe: MAX_CQE,
            max_qp: MAX_QP,
            max_qp_wr: MAX_QP_WR,
            max_sge,
            max_read_sge: max_sge,
            max_initiator_depth: MAX_READS,
            max_responder_resources: MAX_READS,
            max_total_responder_resources: 0,
            max_srq_wr: u16::MAX.into(),
            max_srq_sge: STATIC_PAYLOAD,
            max_multicast_groups: 0,
            max_multicast_members: 0,
            ..nic
        }
    }

    fn open(_: Backend, memory: &mut DeviceMemory, call: &mut Call<'_>) -> Result<Self> {
        let packs = call.driver_request::<abi::OpenContext>()?.understood & abi::PACKS_SENDS != 0;
        let variable = WqeMode::from_env()? == WqeMode::Variable && packs;
        let format = Format { variable, table: if variable { Table::Msn } else { Table::WidePsn } };
        // Being the first, these have the key zero.
        let (page, block) = (page_size(), memory.allocate(2 * page_size())?);
        let pages = Pages::new(&block, page)?;
        let optional = if variable { abi::MSN_TABLE } else { 0 }
            | if pages.offered { abi::PUSH_PAGE } else { 0 };
        call.answer_driver(&abi::ContextOpened {
            max_qp: MAX_QP,
            page_size: page as u32,
            cqe_size: size_of::<Cqe>() as u32,
            max_cqe: MAX_CQE,
            features: abi::HAS_CHIP | abi::HAS_MODE | optional,
            chip: CHIP,
            mode: if variable { abi::VARIABLE } else { 0 },
            ..Default::default()
        });
        Ok(Self {
            format,
            pages,
            doorbell_key: block.key + page as u64,
            ahs: AhNumbers::new(MAX_AH),
            latest_ah: block.mapping.register(abi::AH_NUMBER_AT)?,
            limits: Self::attributes(DeviceAttributes::default()),
            _block: block,
        })
    }

    fn invoke(context: &mut OwnQueues<'_, Self>, invocation: &mut Invocation<'_>) -> Result<()> {
        let (hardware, memory) = context.with_memory();
        hardware.pages.invoke(memory, invocation)
    }

    #[inline]
    fn take_doorbell(&mut self) -> Option<(DoorbellTarget, u64)> {
        let db_value = Some(self.pages.take_doorbell()).filter(|db_value| db_value.0 != 0)?;
        let rung = match db_value.kind() {
            DbValue::SEND => DoorbellTarget::Send(QpNumber(db_value.queue())),
            DbValue::RECV => DoorbellTarget::Recv(QpNumber(db_value.queue())),
            DbValue::SRQ | DbValue::ARM_SRQ => DoorbellTarget::SharedRecv(db_value.queue()),
            DbValue::CQ | DbValue::ARM_SOLICITED | DbValue::ARM_NEXT => {
                DoorbellTarget::Completion(db_value.queue())
            }
            _ => return None,
        };
        Some((rung, db_value.0))
    }

    fn add_pd(&mut self, pd: PdId, call: &mut Call<'_>) {
        let doorbell_key = self.doorbell_key;
        call.answer_driver(&abi::PdAllocated { number: pd.0, doorbell_index: 0, doorbell_key });
    }

    fn add_ah(&mut self, ah: AhId, _: &AddressVector, _: &mut Call<'_>) -> Result<()> {
        self.ahs.add(ah).map(|number| self.latest_ah.write(number))
    }

    fn remove_ah(&mut self, ah: AhId) {
        self.ahs.remove(ah);
    }

    fn create_cq(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &mut CqSpec,
        call: &mut Call<'_>,
    ) -> Result<CompletionRing> {
        let address = call.driver_request::<abi::CreateCq>()?.ring;
        let number = spec.token.0 as u32;
        let toggle = self.pages.add_toggle::<abi::CqCreated>(memory, (abi::OF_CQ, number), call)?;
        let features = Toggle::features(&toggle);
        call.answer_driver(&abi::CqCreated { number, phase: 1, features, ..Default::default() });
        let ring = CompletionRing::new(address, spec.capacity, toggle)?;
        spec.capacity = geometry::entries(spec.capacity) - 1;
        Ok(ring)
    }

    fn create_srq(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &mut SrqSpec,
        call: &mut Call<'_>,
    ) -> Result<Box<dyn SrqReader>> {
        let entries = geometry::check_srq(spec.max_wr, spec.max_sge, &self.limits)?;
        let address = call.driver_request::<abi::CreateSrq>()?.ring;
        let number = spec.token.0 as u32;
        let toggle =
            self.pages.add_toggle::<abi::SrqCreated>(memory, (abi::OF_SRQ, number), call)?;
        call.answer_driver(&abi::SrqCreated {
            number,
            reserved: 0,
            features: Toggle::features(&toggle),
        });
        let ring = RecvRing::new(address, entries, STATIC_SLOTS as usize * SLOT, toggle)?;
        (spec.max_wr, spec.max_sge) = ((entries - 1).max(1), spec.max_sge.max(1));
        Ok(Box::new(ring))
    }

    fn plan_qp(&self, spec: &mut QpSpec, call: &Call<'_>) -> Result<()> {
        let geometry = SendGeometry::check(self.format, spec, &self.limits)?;
        let slots = call.driver_request::<abi::CreateQp>()?.send_slots;
        ensure!(
            !self.format.variable || slots == geometry.slots,
            "the driver's send ring has {slots} slots, but should have {}",
            geometry.slots
        );
        Ok(())
    }

    fn backing(&self, spec: &QpSpec) -> QpCapacities {
        let geometry = SendGeometry::new(self.format, &spec.capacities);
        let asked = spec.capacities;
        QpCapacities {
            max_send_wr: geometry.capacity / if self.format.variable { HEAD_SLOTS } else { 1 },
            max_recv_wr: if spec.srq.is_none() { geometry::entries(asked.max_recv_wr) } else { 0 },
            max_recv_sge: if spec.srq.is_none() { asked.max_recv_sge.max(1) } else { 0 },
            ..asked
        }
    }

    fn create_qp(
        &mut self,
        _: &mut DeviceMemory,
        spec: &QpSpec,
        number: QpNumber,
        call: &mut Call<'_>,
    ) -> Result<WorkRings> {
        let rings = WorkRings::new(self.format, spec, &call.driver_request()?)?;
        call.answer_driver(&abi::QpCreated { number: number.0, reserved: 0 });
        Ok(rings)
    }

    fn plan_change(
        kind: QpType,
        _: QpState,
        attributes: &mut QpAttributes,
        mask: &mut QpMask,
    ) -> Result<()> {
        // Linux lowers one of these limits, and refuses the other.
        attributes.initiator_depth = attributes.initiator_depth.min(MAX_READS as u8);
        FAMILY.check_reads(attributes, *mask, MAX_READS)?;
        // Linux grants these whatever is asked, so only a region's access holds them back.
        if kind == QpType::Rc {
            attributes.access |= Access::REMOTE_READ | Access::REMOTE_WRITE;
        }
        Ok(())
    }
}
