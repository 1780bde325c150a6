//! What the driver grants, and the rings that hold it.

use adverb_uverbs::dma::{DmaBuffer, page_size};
use adverb_verbs::{DeviceAttributes, QpCapacities, QpSpec, QpType, Result, ensure};

use crate::qedr::FAMILY;
use crate::qedr::abi::RingMemory;
use crate::qedr::layouts::{Chain, ELEMENT};

pub const MAX_SGE: u32 = 4;
/// The elements of the largest shared receive.
pub const SRQ_ELEMENTS: u32 = 1 + MAX_SGE;

/// Checks a queue pair that is to be created. Every request has room for the largest WQE.
pub fn grant(spec: &QpSpec, limits: &DeviceAttributes, is_iwarp: bool) -> Result<QpCapacities> {
    FAMILY.check_kind(spec.kind, &[QpType::Rc])?;
    // The kernel reports this limit only for a queue pair that exists.
    let (asked, max_inline_data) = (spec.capacities, if is_iwarp { 128 } else { 256 });
    FAMILY.at_most("max_send_wr", asked.max_send_wr, limits.max_qp_wr)?;
    FAMILY.at_most("max_send_sge", asked.max_send_sge, MAX_SGE)?;
    FAMILY.at_most("max_inline_data", asked.max_inline_data, max_inline_data)?;
    let (mut max_recv_wr, mut max_recv_sge) = (0, 0);
    if spec.srq.is_none() {
        FAMILY.at_most("max_recv_wr", asked.max_recv_wr, limits.max_qp_wr)?;
        FAMILY.at_most("max_recv_sge", asked.max_recv_sge, MAX_SGE)?;
        (max_recv_wr, max_recv_sge) = (asked.max_recv_wr.max(1), MAX_SGE);
    }
    Ok(QpCapacities {
        max_send_wr: asked.max_send_wr.max(1),
        max_send_sge: MAX_SGE,
        max_inline_data,
        max_recv_wr,
        max_recv_sge,
    })
}

/// The elements of a send ring. The kernel suggests RoCE's WQE on both links, with which iWARP
/// could not map its deepest queue.
pub fn send_elements(granted: &QpCapacities) -> u32 {
    granted.max_send_wr * (2 + granted.max_inline_data / ELEMENT as u32)
}

/// Checks a shared receive queue that is to be created.
pub fn check_srq(max_wr: u32, max_sge: u32, limits: &DeviceAttributes) -> Result<()> {
    ensure!(max_wr != 0, "max_wr is 0, but an SRQ must hold a request");
    FAMILY.at_most("max_wr", max_wr, limits.max_srq_wr)?;
    FAMILY.at_most("max_sge", max_sge, MAX_SGE)
}

/// A ring of at least `elements`, and how a command names it.
pub fn allocate<const SIZE: usize>(elements: u32) -> Result<(Chain<SIZE>, RingMemory)> {
    let length = (elements as usize * SIZE).next_multiple_of(page_size());
    let memory = DmaBuffer::private(length)?;
    let lent = RingMemory { address: memory.address(), length: length as u64 };
    Ok((memory.cursor(0, length / SIZE, SIZE)?, lent))
}
