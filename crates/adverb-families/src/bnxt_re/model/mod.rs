//! The model's control path.

mod chip;
mod completions;
mod kernel;
mod pages;
mod wqes;

use std::cell::Cell;

use adverb_nic::{Config, GidLayout, Link};
use adverb_uverbs::Call;
use adverb_uverbs::dma::{Register, page_size};
use adverb_uverbs::method::Invocation;
use adverb_verbs::{
    Access, AddressVector, AhId, CqSpec, DeviceAttributes, Error, PdId, PortAttributes,
    QpAttributes, QpCapacities, QpMask, QpNumber, QpSpec, QpState, QpType, RegionSpec, Result,
    SrqSpec, Transport,
};
use chip::{Chip, MAX_AH, MAX_CQE, MAX_MESSAGE, MAX_QP, MAX_REGION};
use completions::CompletionRing;
use kernel::Kernel;
use pages::{Pages, Toggle};
use wqes::{RecvRing, WorkRings};

use super::layouts::{Cqe, DbValue};
use super::{BnxtRe, DRIVER_ABI, VENDOR, abi};
use crate::model::{
    AhNumbers, Backend, Block, DeviceMemory, DoorbellTarget, Hardware, Nameplate, OwnQueues,
    Quirks, SrqReader,
};

/// The model of a bnxt_re device.
pub struct BnxtReHardware {
    kernel: Kernel,
    /// The slots of the send ring of the queue pair that is being created.
    send_slots: Cell<u32>,
    pages: Pages,
    doorbell_key: u64,
    ahs: AhNumbers,
    latest_ah: Register,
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
        pci_id: (VENDOR, 0x1750),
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

    /// Stock drivers know P7 by no PCI id, so sysfs shows that of P5 for it.
    fn part() -> u16 {
        if Chip::from_env().is_ok_and(|chip| chip == Chip::P4) { Chip::P4 } else { Chip::P5 }
            .number()
    }

    /// A doorbell has 20 bits for a QP's number, and stock drivers report 16 of a sender's.
    fn configure(config: Config) -> Config {
        Config {
            link: Link::Roce,
            gids: GidLayout::V1AndV2(256),
            takes_ucx_flush: false,
            narrow_numbers: true,
            ..config
        }
    }

    fn attributes(nic: DeviceAttributes) -> DeviceAttributes {
        // Opening the device is what refuses a bad setting.
        Chip::from_env().unwrap_or_default().attributes(nic)
    }

    fn port(nic: PortAttributes) -> PortAttributes {
        PortAttributes { max_message_size: MAX_MESSAGE, ..nic }
    }

    fn open(_: Backend, memory: &mut DeviceMemory, call: &mut Call<'_>) -> Result<Self> {
        let (chip, request) = (Chip::from_env()?, call.driver_request::<abi::OpenContext>()?);
        let (kernel, features) = Kernel::open(chip, request.understood)?;
        // Being the first, these have the key zero.
        let (page, block) = (page_size(), memory.allocate(2 * page_size())?);
        call.answer_driver(&abi::ContextOpened {
            max_qp: MAX_QP,
            page_size: page as u32,
            cqe_size: size_of::<Cqe>() as u32,
            max_cqe: MAX_CQE,
            features,
            chip: chip.number(),
            mode: kernel.mode(),
            ..Default::default()
        });
        Ok(Self {
            kernel,
            send_slots: Cell::new(0),
            pages: Pages::new(&block, page, chip == Chip::P7)?,
            doorbell_key: block.key + page as u64,
            ahs: AhNumbers::new(MAX_AH),
            latest_ah: block.mapping.register(abi::AH_NUMBER_AT)?,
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

    fn check_region(&self, spec: &RegionSpec) -> Result<()> {
        // `bnxt_re_reg_user_mr` only pins.
        if spec.access.contains(Access::ON_DEMAND) {
            return Err(Error::unsupported("on-demand paging"));
        }
        // `__bnxt_re_user_reg_mr`
        match spec.length {
            ..=MAX_REGION => Ok(()),
            length => Err(Error::exhausted(format!(
                "the region has {length} bytes, but bnxt_re allows {MAX_REGION}"
            ))),
        }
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
        let request = call.driver_request::<abi::CreateCq>()?;
        // The one bit that Linux knows is for direct verbs, which the model lacks.
        kernel::check_mask("a CQ", request.comp_mask, 0)?;
        let (ring, number) =
            (self.kernel.cq_ring(request.ring, spec.capacity)?, spec.token.0 as u32);
        let toggle = self.pages.add_toggle(memory, (abi::OF_CQ, number))?;
        let features = Toggle::features(&toggle);
        call.answer_driver(&abi::CqCreated { number, phase: 1, features, ..Default::default() });
        spec.capacity = ring.entries() as u32 - 1;
        Ok(CompletionRing::new(ring, toggle))
    }

    fn create_srq(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &mut SrqSpec,
        call: &mut Call<'_>,
    ) -> Result<Box<dyn SrqReader>> {
        let address = call.driver_request::<abi::CreateSrq>()?.ring;
        let (ring, number) = (self.kernel.srq_ring(address, spec)?, spec.token.0 as u32);
        let toggle = self.pages.add_toggle(memory, (abi::OF_SRQ, number))?;
        let features = Toggle::features(&toggle);
        call.answer_driver(&abi::SrqCreated { number, reserved: 0, features });
        (spec.max_wr, spec.max_sge) = ((ring.entries() as u32 - 1).max(1), spec.max_sge.max(1));
        Ok(Box::new(RecvRing::new(ring, toggle)))
    }

    fn plan_qp(&self, spec: &mut QpSpec, call: &Call<'_>) -> Result<()> {
        let request = call.driver_request::<abi::CreateQp>()?;
        self.send_slots.set(request.send_slots);
        self.kernel.plan_qp(spec, &request)
    }

    fn backing(&self, spec: &QpSpec) -> QpCapacities {
        self.kernel.room(spec, self.send_slots.get())
    }

    fn create_qp(
        &mut self,
        _: &mut DeviceMemory,
        spec: &QpSpec,
        number: QpNumber,
        call: &mut Call<'_>,
    ) -> Result<WorkRings> {
        let rings = WorkRings::new(self.kernel, spec, &call.driver_request()?)?;
        call.answer_driver(&abi::QpCreated { number: number.0, reserved: 0 });
        Ok(rings)
    }

    fn plan_change(
        _: QpType,
        from: QpState,
        attributes: &mut QpAttributes,
        mask: &mut QpMask,
    ) -> Result<()> {
        kernel::plan_change(from, attributes, mask)
    }
}
