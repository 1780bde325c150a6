//! The model: Linux's driver in [`kernel`], and around that the device that it sets up.

mod chip;
mod completions;
mod compression;
mod device_memory;
mod devx;
mod frames;
mod kernel;
mod null;
mod pages;
mod pair;
mod receives;
mod scatter;
mod scratch;
mod sends;
mod uars;

use std::collections::HashMap;
use std::sync::Arc;

use adverb_nic::{Config, GidLayout, Link};
use adverb_uverbs::method::{self, FreeDeviceMemory, Invocation, Method};
use adverb_uverbs::{Call, abi as uverbs};
use adverb_verbs::provider::Context;
use adverb_verbs::{
    AddressVector, AhId, CqSpec, DeviceAttributes, DeviceMemoryId, FlowRule, HashFields, HashKey,
    Memory, PdId, QpAttributes, QpCapacities, QpMask, QpNumber, QpSpec, QpState, QpType, Region,
    RegionId, RegionSpec, Result, SrqSpec, Transport, ensure, seam,
};
use chip::Chip;
use completions::CompletionRing;
use device_memory::OnDevice;
use devx::Devx;
use null::NullRegion;
use pages::Pages;
use pair::WorkRings;
use receives::{SharedRing, SharedView};
use scatter::PlainRegions;
use uars::Uars;

use super::layouts::BLOCK_SEGMENTS;
use super::methods::{AllocUar, FreeUar};
use super::{DRIVER_ABI, Mlx5, VENDOR, VENDOR_ID, abi};
use crate::model::{
    Backend, CqeWriter, DeviceMemory, Hardware, Nameplate, OwnEvent, OwnQueues, Quirks, SrqReader,
};

/// Basic SRQs are numbered from here, above every queue pair and XRC SRQ.
const FIRST_SRQ: u32 = 0xf8_0000;

/// The model of an mlx5 device.
pub struct Mlx5Hardware {
    chip: Chip,
    context: kernel::context::Context,
    pages: Pages,
    on_device: OnDevice,
    uars: Uars,
    devx: Devx,
    nic: Arc<dyn Context>,
    is_ethernet: bool,
    /// The software NIC has DC only on one host.
    has_dc: bool,
    regions: PlainRegions,
    /// By their tokens. One stays until its token is used again.
    srqs: HashMap<u32, SharedView>,
}

/// The firmware's numbers for objects, by the model's handles.
fn pd_number(pd: PdId) -> u32 {
    pd.0 + 1
}

fn cq_number(handle: u32) -> u32 {
    handle + 1
}

fn srq_number(handle: u32) -> u32 {
    FIRST_SRQ + handle
}

impl Hardware for Mlx5Hardware {
    type Driver = Mlx5;
    type Qp = WorkRings;
    type Cq = CompletionRing;

    const NAMEPLATE: Nameplate = Nameplate {
        prefix: "mlx5_",
        driver: "mlx5_core",
        driver_abi: DRIVER_ABI,
        pci_id: (VENDOR, 0x101b),
        transport: Transport::Ib,
        stock_library: "libmlx5.so.1",
        stock_extended_cqs: true,
        stock_extended_qps: true,
    };
    const VENDOR_ID: u32 = VENDOR_ID;
    const REREGISTERS: bool = true;
    const QUIRKS: Quirks = Quirks { replaces_complete: true, ..Quirks::NONE };

    fn configure(config: Config) -> Config {
        Config {
            link: if config.link == Link::Ib { Link::Ib } else { Link::Roce },
            gids: GidLayout::V1AndV2(255),
            ..config
        }
    }

    fn part() -> u16 {
        Chip::described().part
    }

    fn firmware() -> u64 {
        Chip::described().firmware.iter().fold(0, |version, &part| version << 16 | u64::from(part))
    }

    fn attributes(nic: DeviceAttributes) -> DeviceAttributes {
        kernel::device::attributes(&Chip::described(), nic)
    }

    fn open(backend: Backend, memory: &mut DeviceMemory, call: &mut Call<'_>) -> Result<Self> {
        let (chip, is_ethernet) = (Chip::from_env()?, kernel::device::is_ethernet(&backend));
        ensure!(chip.has_ethernet || !is_ethernet, "Connect-IB has no Ethernet: use --link ib");
        let pages = Pages::new(memory)?;
        Ok(Self {
            chip,
            context: kernel::context::Context::open(&chip, &backend, call)?,
            on_device: OnDevice::new(pages.device_memory.clone(), chip.device_memory),
            pages,
            uars: Uars::default(),
            devx: Devx::default(),
            is_ethernet,
            has_dc: !backend.is_networked,
            nic: backend.nic,
            regions: PlainRegions::default(),
            srqs: HashMap::new(),
        })
    }

    fn describe(device: &uverbs::DeviceEx, call: &mut Call<'_>) {
        kernel::device::describe(&Chip::described(), device, call);
    }

    fn tick(&mut self, nic: &dyn Context) {
        self.pages.tick(nic);
    }

    fn invoke(context: &mut OwnQueues<'_, Self>, invocation: &mut Invocation<'_>) -> Result<()> {
        let (Self { chip, uars, on_device, .. }, memory) = context.with_memory();
        match invocation.numbers() {
            AllocUar::NUMBERS => invocation.answer(|method| uars.alloc(chip, memory, method)),
            FreeUar::NUMBERS => invocation.answer(|method: &mut FreeUar| uars.free(method.handle)),
            abi::AllocDeviceMemory::NUMBERS => {
                invocation.answer(|method| on_device.allocate(method))
            }
            FreeDeviceMemory::NUMBERS => invocation.answer(|method: &mut FreeDeviceMemory| {
                on_device.free(DeviceMemoryId(method.handle))
            }),
            _ if chip.has_devx => devx::invoke(context, invocation),
            _ => Err(method::unknown()),
        }
    }

    fn raise(&mut self, events: impl Iterator<Item = OwnEvent>) -> bool {
        events.for_each(|event| self.devx.raise(event));
        self.devx.flush()
    }

    fn add_pd(&mut self, pd: PdId, call: &mut Call<'_>) {
        call.answer_driver(&abi::PdAllocated { number: pd_number(pd) });
    }

    fn check_region(&self, spec: &RegionSpec) -> Result<()> {
        kernel::device::check_region(&self.chip, spec)
    }

    fn locate(&self, memory: DeviceMemoryId, offset: u64, spec: &RegionSpec) -> Result<Memory> {
        self.on_device.locate(memory, offset, spec)
    }

    fn add_region(&mut self, region: &Region, spec: &RegionSpec, _: &Call<'_>) -> Result<()> {
        self.on_device.add_region(region.id, spec);
        self.change_region(region, spec);
        Ok(())
    }

    fn change_region(&mut self, region: &Region, spec: &RegionSpec) {
        self.regions.update(region, spec);
    }

    fn remove_region(&mut self, region: RegionId) {
        self.on_device.remove_region(region);
        self.regions.remove(region);
    }

    fn check_path(path: &AddressVector) -> Result<()> {
        kernel::device::check_static_rate(path)
    }

    fn add_ah(&mut self, _: AhId, path: &AddressVector, call: &mut Call<'_>) -> Result<()> {
        if self.is_ethernet { kernel::device::resolve(path, call) } else { Ok(()) }
    }

    fn create_cq(
        &mut self,
        _: &mut DeviceMemory,
        spec: &mut CqSpec,
        call: &mut Call<'_>,
    ) -> Result<CompletionRing> {
        let ring = kernel::cq::create(&self.chip, spec, call)?;
        call.answer_driver(&abi::Numbered { number: cq_number(spec.token.0 as u32), reserved: 0 });
        // The device stamps every CQE, so a stock driver does not ask it to.
        (spec.capacity, spec.timestamps) = (ring.capacity(), true);
        Ok(ring)
    }

    fn create_srq(
        &mut self,
        _: &mut DeviceMemory,
        spec: &mut SrqSpec,
        call: &mut Call<'_>,
    ) -> Result<Box<dyn SrqReader>> {
        let context = kernel::srq::create(&self.context, spec, call)?;
        let (shape, token) = (context.ring.shape, spec.token.0 as u32);
        let (ring, view) = SharedRing::new(context, NullRegion::new(self, spec.pd), token)?;
        self.srqs.insert(token, view);
        (spec.max_wr, spec.max_sge) = (shape.entries.max(2) - 1, shape.max_sge());
        Ok(Box::new(ring))
    }

    fn number_srq(&mut self, token: u32, number: Option<u32>, call: &mut Call<'_>) {
        let number = number.unwrap_or(srq_number(token));
        self.srqs.entry(token).and_modify(|view| view.number = number);
        call.answer_driver(&abi::Numbered { number, reserved: 0 });
    }

    fn own_kind(call: &Call<'_>) -> Result<QpType> {
        kernel::dc::kind(call)
    }

    fn plan_qp(&self, spec: &mut QpSpec, call: &Call<'_>) -> Result<()> {
        if spec.kind == QpType::Dct {
            (spec.dc_key, _) = kernel::dc::read_dct(&self.context, spec, call)?;
            return Ok(());
        }
        let request = kernel::qp::Request::read(&self.context, spec, call)?;
        spec.capacities = request.capacities(&spec.capacities);
        spec.max_tso_header = if spec.kind == QpType::Raw { frames::MAX_TSO_HEADER } else { 0 };
        Ok(())
    }

    fn backing(&self, spec: &QpSpec) -> QpCapacities {
        // Each segment of a block may be a frame.
        let per_block = if spec.kind == QpType::Raw { BLOCK_SEGMENTS } else { 1 };
        QpCapacities {
            max_send_wr: (spec.capacities.max_send_wr * per_block).min(chip::MAX_RING),
            max_send_sge: sends::max_sges(&spec.capacities),
            ..spec.capacities
        }
    }

    fn create_qp(
        &mut self,
        _: &mut DeviceMemory,
        spec: &QpSpec,
        number: QpNumber,
        call: &mut Call<'_>,
    ) -> Result<WorkRings> {
        if spec.kind == QpType::Dct {
            let (_, context) = kernel::dc::read_dct(&self.context, spec, call)?;
            return Ok(WorkRings::of_dct(&context, number));
        }
        let request = kernel::qp::Request::read(&self.context, spec, call)?;
        if spec.kind == QpType::Wq {
            return WorkRings::new(self, request.pin(spec)?, spec, number, None);
        }
        let (register, lease) = self.context.assign_register(&request.command)?;
        call.answer_driver(&abi::QpCreated { register: register.0, ..Default::default() });
        WorkRings::new(self, request.pin(spec)?, spec, number, lease)
    }

    fn attach_qp(
        &self,
        qp: &mut WorkRings,
        nic: &dyn seam::QueuePair,
        recv_pd: PdId,
        cqs: [&CompletionRing; 2],
    ) {
        qp.start_scattering(
            nic,
            self.regions.clone(),
            recv_pd,
            cqs.map(CompletionRing::message_size),
        );
    }

    fn plan_rss(table_size: usize, call: &Call<'_>) -> Result<(HashFields, HashKey)> {
        frames::plan_rss(table_size, call)
    }

    fn check_flow(rule: &FlowRule) -> Result<()> {
        frames::check_flow(rule)
    }

    fn check_change(&self, kind: QpType, from: QpState, call: &Call<'_>) -> Result<()> {
        kernel::modify::check_request(kind, from, call)
    }

    fn plan_change(
        kind: QpType,
        _: QpState,
        attributes: &mut QpAttributes,
        mask: &mut QpMask,
    ) -> Result<()> {
        kernel::modify::plan(kind, attributes, mask)
    }

    fn report_qp(kind: QpType, mask: QpMask, attributes: &mut QpAttributes) -> Result<()> {
        kernel::modify::report(kind, mask, attributes)
    }
}
