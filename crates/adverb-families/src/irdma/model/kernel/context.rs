//! The device's limits, and what a driver and the kernel agree when it is opened.

use std::mem::offset_of;

use adverb_uverbs::{Call, Layout};
use adverb_verbs::{DeviceAttributes, DeviceCapabilities, Error, Result, ensure};

use super::qp::RESERVED_SEND_QUANTA;
use crate::irdma::abi::{ContextOpened, OLD_VERSION, OpenContext, VERSION, negotiated};
use crate::irdma::layouts::Generation;
use crate::irdma::model::variant::{Chip, Kernel, Variant};
use crate::model::udata::{check_sizes, validated};

/// The most CQEs that a ring is said to have (`irdma_sc_dev_init`).
pub const MAX_CQ_SIZE: u32 = (1 << 20) - 1;
pub const MAX_AH: u32 = u16::MAX as u32;
const MAX_GROUP_MEMBERS: u32 = 8;

/// The request and the answer of i40iw, with which irdma's start.
const OLD_REQUEST: usize = offset_of!(OpenContext, comp_mask);
const OLD_ANSWER: usize = offset_of!(ContextOpened, features);

/// What holds for every later command of a context.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub chip: Chip,
    pub kernel: Kernel,
    pub version: u8,
    /// Whether the kernel works out the sizes of a queue pair's rings from the program's depths.
    pub has_raw_depths: bool,
}

/// `irdma_query_device`, or `i40iw_query_device`. The counts of objects depend on a real device's
/// firmware, and here are those of the software NIC.
pub fn attributes(variant: Variant, is_iwarp: bool, nic: DeviceAttributes) -> DeviceAttributes {
    let (chip, kernel) = (variant.chip(), variant.kernel());
    let mut capabilities = DeviceCapabilities::MEM_WINDOW | DeviceCapabilities::MEM_MGT_EXTENSIONS;
    capabilities.set(DeviceCapabilities::RC_RNR_NAK_GEN, !is_iwarp);
    let on_roce = |count| if is_iwarp { 0 } else { count };
    let attributes = DeviceAttributes {
        capabilities,
        page_sizes: chip.page_sizes,
        max_region_size: max_region_size(kernel),
        // Linux 7 gives `alloc_mw` to the third generation only, but leaves the capability set.
        max_window: if kernel == Kernel::Linux6 { nic.max_window } else { 0 },
        max_ah: on_roce(MAX_AH),
        max_cqe: MAX_CQ_SIZE - 1,
        max_qp_wr: (chip.max_send_quanta - RESERVED_SEND_QUANTA) / chip.chunk,
        max_sge: chip.max_sge,
        max_read_sge: chip.max_read_sge,
        max_responder_resources: chip.max_ird.into(),
        max_initiator_depth: nic.max_initiator_depth.min(chip.max_ord.into()),
        max_total_responder_resources: 0,
        max_multicast_groups: on_roce(nic.max_multicast_groups),
        max_multicast_members: on_roce(MAX_GROUP_MEMBERS),
        atomics: Default::default(),
        max_srq: 0,
        max_srq_wr: 0,
        max_srq_sge: 0,
        ..nic
    };
    match kernel {
        Kernel::I40iw => DeviceAttributes {
            capabilities: DeviceCapabilities::MEM_MGT_EXTENSIONS,
            max_qp_wr: chip.max_send_quanta / 4 - 1,
            max_initiator_depth: chip.max_ird.into(),
            ..attributes
        },
        _ => attributes,
    }
}

pub fn max_region_size(kernel: Kernel) -> u64 {
    if kernel == Kernel::I40iw { i32::MAX as u64 } else { 1 << 45 }
}

/// `irdma_alloc_ucontext`, or `i40iw_alloc_ucontext`.
pub fn open(variant: Variant, doorbell_key: u64, call: &mut Call<'_>) -> Result<Terms> {
    let (chip, kernel) = (variant.chip(), variant.kernel());
    let OpenContext { version, comp_mask, .. } = request(kernel, call)?;
    let newest = if variant == Variant::X722Abi4 { OLD_VERSION } else { VERSION };
    if !(OLD_VERSION..=newest).contains(&version) {
        let reason = format!("the driver has version {version}, not {OLD_VERSION} to {newest}");
        // Drivers try each version in turn.
        return Err(Error::invalid(reason).routine());
    }
    // The library of i40iw is known by how little room it has.
    let is_old = kernel == Kernel::I40iw || call.driver_response.len() == OLD_ANSWER;
    if is_old && chip.generation != Generation::First {
        return Err(Error::unsupported("the library of i40iw on this generation"));
    }
    call.answer_driver(&match is_old {
        true => ContextOpened { version, ..Default::default() },
        false => answer(&chip, kernel, doorbell_key),
    });
    Ok(Terms { chip, kernel, version, has_raw_depths: comp_mask & negotiated::RAW_DEPTHS != 0 })
}

fn request(kernel: Kernel, call: &Call<'_>) -> Result<OpenContext> {
    check_sizes(call, OLD_REQUEST, OLD_ANSWER)?;
    if kernel != Kernel::Linux7 {
        return Ok(OpenContext::from_prefix(&call.driver_request[..OLD_REQUEST]));
    }
    let request: OpenContext = validated(call, OLD_REQUEST)?;
    if request.comp_mask & !(negotiated::RAW_DEPTHS | negotiated::NEW_WQES) != 0 {
        return Err(Error::unsupported(&format!("the comp_mask {:#x}", request.comp_mask)));
    }
    Ok(request)
}

fn answer(chip: &Chip, kernel: Kernel, doorbell_key: u64) -> ContextOpened {
    let older = ContextOpened {
        version: VERSION,
        features: chip.features,
        doorbell_key,
        max_sge: chip.max_sge,
        max_read_sge: chip.max_read_sge,
        max_inline: chip.max_inline,
        max_recv_quanta: chip.max_recv_quanta,
        max_send_quanta: chip.max_send_quanta,
        min_entries: 1,
        max_entries: MAX_CQ_SIZE,
        chunk: chip.chunk as u16,
        generation: chip.generation as u8,
        ..Default::default()
    };
    let comp_mask = negotiated::RAW_DEPTHS | negotiated::MIN_SLOTS | negotiated::SRQ_QUANTA;
    match kernel {
        Kernel::Linux7 => ContextOpened { comp_mask, min_slots: chip.min_slots as u16, ..older },
        _ => older,
    }
}

/// The CQEs of a new ring (`irdma_create_cq`). Only i40iw checks that they are not too many, but
/// no driver needs more than two for each completion.
pub fn cq_size(kernel: Kernel, asked: u32) -> Result<u32> {
    let most = if kernel == Kernel::I40iw { MAX_CQ_SIZE } else { 2 * MAX_CQ_SIZE };
    ensure!(asked <= most, "the CQ needs a ring of {asked} CQEs, but irdma allows {most}");
    Ok(asked.max(4))
}

/// The same for `irdma_resize_cq`, whose limit is on the ring and not on the completions.
pub fn resized_cq_size(asked: u32) -> Result<u32> {
    ensure!(
        asked <= MAX_CQ_SIZE,
        "the CQ needs a ring of {asked} CQEs, but irdma resizes one to at most {MAX_CQ_SIZE}"
    );
    Ok(asked.max(4))
}
