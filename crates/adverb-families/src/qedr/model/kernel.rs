//! What Linux's qedr and qed drivers check, round and pin. Each rule names the function that has it.
//!
//! None of this is shared with our driver, which it judges.

use adverb_uverbs::dma::{DmaBuffer, page_size};
use adverb_verbs::{
    AtomicScope, DeviceAttributes, DeviceCapabilities, Error, QpAttributes, QpCapacities, QpMask,
    QpSpec, QpType, Result, ensure,
};

use crate::qedr::FAMILY;
use crate::qedr::abi::{ContextOpened, RingMemory};
use crate::qedr::layouts::{CQE_SIZE, Chain, ELEMENT, KEY_BITS};

/// The limits of both links (`qed_rdma_init_devinfo`).
pub const MAX_WR: u32 = 0x7fff;
pub const MAX_SGE: u32 = 4;
/// The most that the software NIC holds. Linux allows twice as many.
const MAX_CQE: u32 = (1 << 22) - 1;
/// The device's page, whatever the processor's is.
const PAGE: u64 = 4096;

/// The limits that depend on the link.
pub struct LinkLimits {
    pub max_inline: u32,
    /// The reads and atomics in flight that a modification may ask for.
    max_initiator_depth: u32,
    max_responder_resources: u32,
    /// The pages of a send ring and of a receive ring.
    pub max_send_pages: u64,
    pub max_recv_pages: u64,
}

/// `qed_rdma_init_devinfo` allows the reads whose records fit in a page. The device is told the
/// pages of a ring in 16 bits.
pub const ROCE: LinkLimits = LinkLimits {
    max_inline: 256,
    max_initiator_depth: 51,
    max_responder_resources: 64,
    max_send_pages: u16::MAX as u64,
    max_recv_pages: u16::MAX as u64,
};

/// `qed_iwarp_init_devinfo`. `qed_rdma_create_qp` lists the pages of both rings in 16 KiB.
pub const IWARP: LinkLimits = LinkLimits {
    max_inline: 128,
    max_initiator_depth: 32,
    max_responder_resources: 32,
    max_send_pages: 1536,
    max_recv_pages: 512,
};

/// `qedr_query_device`. The counts of objects depend on a real device's firmware, and here are
/// those of the software NIC.
pub fn attributes(is_iwarp: bool, nic: DeviceAttributes) -> DeviceAttributes {
    let link = if is_iwarp { &IWARP } else { &ROCE };
    let max_initiator_depth = 1 << link.max_initiator_depth.ilog2();
    DeviceAttributes {
        capabilities: DeviceCapabilities::CURR_QP_STATE_MOD
            | DeviceCapabilities::RC_RNR_NAK_GEN
            | DeviceCapabilities::MEM_MGT_EXTENSIONS,
        atomics: if is_iwarp { AtomicScope::None } else { AtomicScope::Global },
        max_region: nic.max_region.min((1 << (KEY_BITS - 8)) - 1),
        max_cqe: MAX_CQE,
        max_qp_wr: MAX_WR,
        max_sge: MAX_SGE,
        max_read_sge: MAX_SGE,
        max_initiator_depth,
        max_responder_resources: link.max_responder_resources.min(max_initiator_depth),
        max_total_responder_resources: 0,
        max_srq_wr: MAX_WR,
        // `qedr_set_device_attr` never fills it in. An SRQ takes `MAX_SGE`.
        max_srq_sge: 0,
        max_window: 0,
        max_ah: 0,
        max_multicast_groups: 0,
        max_multicast_members: 0,
        ..nic
    }
}

/// `qedr_alloc_ucontext`, which gives RoCE's largest WQE on both links.
pub fn context(doorbell_key: u64) -> ContextOpened {
    ContextOpened {
        doorbell_key,
        doorbell_size: page_size() as u32,
        max_send_wr: MAX_WR,
        max_recv_wr: MAX_WR,
        max_srq_wr: MAX_WR,
        send_elements: 288 / ELEMENT as u32,
        recv_elements: MAX_SGE,
        max_cqe: MAX_CQE,
        ..Default::default()
    }
}

/// `qedr_check_qp_attrs`. It does not look at `max_recv_wr`.
pub fn check_qp(link: &LinkLimits, spec: &QpSpec) -> Result<()> {
    FAMILY.check_kind(spec.kind, &[QpType::Rc])?;
    let asked = &spec.capacities;
    FAMILY.at_most("max_send_wr", asked.max_send_wr, MAX_WR)?;
    FAMILY.at_most("max_inline_data", asked.max_inline_data, link.max_inline)?;
    FAMILY.at_most("max_send_sge", asked.max_send_sge, MAX_SGE)?;
    FAMILY.at_most("max_recv_sge", asked.max_recv_sge, MAX_SGE)
}

/// What the device takes. It is told of no capacities (`qedr_create_user_qp`), so any WQE may be
/// the largest.
pub fn device_capacities(link: &LinkLimits, asked: &QpCapacities) -> QpCapacities {
    QpCapacities {
        max_send_wr: asked.max_send_wr.max(1),
        max_recv_wr: asked.max_recv_wr.clamp(1, MAX_WR),
        max_send_sge: MAX_SGE,
        max_recv_sge: MAX_SGE,
        max_inline_data: link.max_inline,
    }
}

/// `qedr_modify_qp`. It allows more reads than the device reports.
pub fn check_change(link: &LinkLimits, attributes: &QpAttributes, mask: QpMask) -> Result<()> {
    let check = |bit, name, reads: u8, most| match mask.contains(bit) {
        true => FAMILY.at_most(name, reads.into(), most),
        false => Ok(()),
    };
    let QpAttributes { initiator_depth, responder_resources, .. } = *attributes;
    check(QpMask::MAX_QP_RD_ATOMIC, "max_rd_atomic", initiator_depth, link.max_initiator_depth)?;
    check(
        QpMask::MAX_DEST_RD_ATOMIC,
        "max_dest_rd_atomic",
        responder_resources,
        link.max_responder_resources,
    )
}

/// `qedr_init_user_queue` pins whatever length the driver names. The device gets a list of those
/// pages, and so its ring is all of them.
///
/// # Safety
///
/// As for [`DmaBuffer::borrowed`].
pub unsafe fn pin<const SIZE: usize>(ring: RingMemory) -> Result<Chain<SIZE>> {
    let RingMemory { address, length } = ring;
    ensure!(length != 0, "the ring has no bytes");
    ensure!(
        (address | length).is_multiple_of(PAGE),
        "the ring of {length} bytes at {address:#x} is not made of whole pages"
    );
    // SAFETY: the caller's promise.
    unsafe { DmaBuffer::borrowed(address, length as usize) }?.cursor(
        0,
        length as usize / SIZE,
        SIZE,
    )
}

/// `qed_rdma_create_qp`, whose every failure `qedr_create_user_qp` reports as `ENOMEM`.
pub fn check_pages(name: &str, ring: RingMemory, most: u64) -> Result<()> {
    let pages = ring.length.div_ceil(PAGE);
    if pages > most {
        let reason =
            format!("the {name} ring has {pages} pages, but qedr maps {most} on this link");
        return Err(Error::new(libc::ENOMEM, reason));
    }
    Ok(())
}

/// `qedr_create_cq`, which reports every failure as `EINVAL`.
///
/// # Safety
///
/// As for [`pin`].
pub unsafe fn pin_cq(asked: u32, ring: RingMemory) -> Result<Chain<CQE_SIZE>> {
    FAMILY.at_most("cqe", asked, MAX_CQE)?;
    // SAFETY: the caller's promise.
    let chain = unsafe { pin(ring) }.map_err(|error| Error::invalid(error.to_string()))?;
    // `qedr_align_cq_entries` sizes the device's ring, whatever was pinned.
    let length = ((asked as usize + 1) * CQE_SIZE).next_multiple_of(page_size());
    ensure!(
        ring.length == length as u64,
        "the device's ring for {asked} CQEs has {length} bytes, but the driver's has {}",
        ring.length
    );
    Ok(chain)
}

/// `qedr_check_srq_params`, which only logs a `max_sge` that is too large.
pub fn check_srq(max_wr: u32) -> Result<()> {
    FAMILY.at_most("max_wr", max_wr, MAX_WR)
}

/// `qedr_modify_srq`.
pub fn check_srq_limit(limit: u32, max_wr: u32) -> Result<()> {
    ensure!(limit < max_wr, "srq_limit is {limit}, but qedr needs it below max_wr, {max_wr}");
    Ok(())
}
