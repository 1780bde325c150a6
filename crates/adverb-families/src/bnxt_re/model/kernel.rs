//! What Linux's bnxt_re driver makes of a command: its checks, the sizes that it gives the device,
//! and the bytes that it pins. Nothing here is shared with the Rust driver, which it judges.

use std::sync::Arc;

use adverb_uverbs::dma::{Area, Cursor, DmaBuffer, page_size};
use adverb_verbs::{
    Error, QpAttributes, QpCapacities, QpMask, QpSpec, QpState, QpType, Result, SrqSpec, ensure,
};

use super::chip::{Chip, MAX_CQE, MAX_READS, MAX_SRQ_WR, RESERVED_SENDS, STATIC_SGES};
use crate::bnxt_re::layouts::{Cqe, HEAD_SLOTS, Header, SLOT, STATIC_SLOTS, Table};
use crate::bnxt_re::{FAMILY, abi};

const MAX_SEND_SLOTS: u32 = 1 << 16;
/// The device addresses its rings in pages of this size.
const DEVICE_PAGE: u64 = 4096;

/// What the kernel keeps of a context.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub(super) chip: Chip,
    /// Whether it rounds rings up to a power of two.
    rounds: bool,
    /// Whether a send takes only the slots that it needs.
    variable: bool,
}

/// A send ring, as the device is told of it.
pub(super) struct SendRing {
    /// The slots, and on RC the table behind them.
    pub(super) memory: Area,
    pub(super) slots: u32,
    pub(super) variable: bool,
    /// Where the index of a doorbell wraps. It counts WQEs, or in a variable ring slots.
    pub(super) indices: u32,
    pub(super) table: Table,
    /// Where the numbers of messages wrap.
    pub(super) messages: u32,
}

impl Kernel {
    /// `bnxt_re_alloc_ucontext`. Also returns the features that it answers with.
    pub(super) fn open(chip: Chip, understood: u64) -> Result<(Self, u64)> {
        check_mask("a context", understood, abi::WRAPS_ANYWHERE | abi::PACKS_SENDS)?;
        let (rounds, packs) =
            (understood & abi::WRAPS_ANYWHERE == 0, understood & abi::PACKS_SENDS != 0);
        let features = [
            (true, abi::HAS_CHIP),
            (!rounds, abi::EXACT_DEPTHS),
            (packs, abi::HAS_MODE),
            (chip == Chip::P7, abi::PUSH_PAGE | abi::PACING | abi::MSN_TABLE),
        ];
        let features = features.iter().filter(|(has, _)| *has).map(|(_, bits)| bits).sum();
        // `bnxt_re_set_drv_mode` gives only P7 variable WQEs.
        Ok((Self { chip, rounds, variable: packs && chip == Chip::P7 }, features))
    }

    pub(super) fn mode(self) -> u32 {
        if self.variable { abi::VARIABLE } else { 0 }
    }

    /// `bnxt_re_create_user_cq` and `bnxt_re_resize_cq` add a CQE, and pin just the ring.
    pub(super) fn cq_ring(self, address: u64, cqe: u32) -> Result<Cursor<Cqe>> {
        FAMILY.check_cqe(cqe, MAX_CQE)?;
        let (entries, stride) = (self.depth(cqe + 1, MAX_CQE + 1) as usize, size_of::<Cqe>());
        pin(address, entries * stride)?.cursor(0, entries, stride)
    }

    /// `bnxt_re_create_srq` refuses the very `max_srq_wr` that it reports, and adds a WQE.
    /// `bnxt_re_init_user_srq` pins whole pages of the largest WQEs.
    pub(super) fn srq_ring(self, address: u64, spec: &SrqSpec) -> Result<Cursor<Header>> {
        let max_wr = spec.max_wr;
        ensure!(
            max_wr < MAX_SRQ_WR,
            "max_wr is {max_wr}, but bnxt_re allows fewer than {MAX_SRQ_WR}"
        );
        if spec.xrc.is_some() {
            return Err(FAMILY.lacks("XRC"));
        }
        // Linux does not check this, but a WQE has room for no more.
        FAMILY.at_most("max_sge", spec.max_sge, STATIC_SGES)?;
        let (entries, stride) = (self.depth(max_wr + 1, MAX_SRQ_WR + 1), wqe_size(STATIC_SGES));
        pin_pages(address, entries as usize * stride)?.cursor(0, entries as usize, stride)
    }

    /// Checks a queue pair, and changes its capacities as the kernel's answer does.
    pub(super) fn plan_qp(self, spec: &mut QpSpec, request: &abi::CreateQp) -> Result<()> {
        // `bnxt_re_create_qp`. The one bit that it knows is for direct verbs, which the model lacks.
        check_mask("a QP", request.comp_mask, 0)?;
        // `bnxt_re_test_qp_limits` checks the receive queue even where there is an SRQ.
        let (asked, most, sges) = (spec.capacities, self.chip.max_qp_wr(), self.chip.max_sge());
        FAMILY.at_most("max_send_wr", asked.max_send_wr, most)?;
        FAMILY.at_most("max_recv_wr", asked.max_recv_wr, most)?;
        FAMILY.at_most("max_send_sge", asked.max_send_sge, sges)?;
        FAMILY.at_most("max_recv_sge", asked.max_recv_sge, sges)?;
        FAMILY.at_most("max_inline_data", asked.max_inline_data, sges * SLOT as u32)?;
        // `bnxt_re_init_qp_type`
        FAMILY.check_kind(spec.kind, &[QpType::Rc, QpType::Ud])?;
        if self.variable {
            // `bnxt_re_init_qp_attr` takes the driver's word for the size of the ring.
            let slots = request.send_slots;
            ensure!(
                (1..=MAX_SEND_SLOTS).contains(&slots),
                "the send ring has {slots} slots of 16 bytes, but bnxt_re allows 1 to {MAX_SEND_SLOTS}"
            );
        } else if asked.max_inline_data != 0 {
            // `bnxt_re_setup_swqe_size` answers with all the room in a WQE.
            spec.capacities.max_inline_data = STATIC_SGES * SLOT as u32;
        }
        Ok(())
    }

    /// The most requests that the rings of a queue pair can hold.
    pub(super) fn room(self, spec: &QpSpec, send_slots: u32) -> QpCapacities {
        let max_send_wr = match self.variable {
            true => send_slots / HEAD_SLOTS,
            false => self.static_sends(spec) - RESERVED_SENDS,
        };
        let (max_recv_wr, max_recv_sge) = match spec.srq {
            None => (self.receives(spec), spec.capacities.max_recv_sge.max(1)),
            Some(_) => (0, 0),
        };
        QpCapacities { max_send_wr, max_recv_wr, max_recv_sge, ..spec.capacities }
    }

    /// `bnxt_re_init_user_qp` pins whole pages: the slots, and on RC the table.
    pub(super) fn send_ring(self, spec: &QpSpec, request: &abi::CreateQp) -> Result<SendRing> {
        let indices = if self.variable { request.send_slots } else { self.static_sends(spec) };
        let (slots, table) =
            (indices * if self.variable { 1 } else { STATIC_SLOTS }, self.chip.table());
        // `bnxt_re_get_psn_bytes`. Linux 7.2 pins 8 bytes for each message, but older kernels 16.
        let table_size = match (spec.kind, self.chip) {
            (QpType::Rc, Chip::P4) => 8 * indices,
            (QpType::Rc, Chip::P5) => 16 * indices,
            (QpType::Rc, Chip::P7) => 16 * indices.next_power_of_two(),
            _ => 0,
        };
        // `bnxt_re_qp_calculate_msn_psn_size` counts whole pages of slots, and two to a message.
        let messages = match self.variable {
            true => slots.next_multiple_of(256).next_power_of_two() / 2,
            false => indices.next_power_of_two(),
        };
        let size = (slots as usize * SLOT + table_size as usize).next_multiple_of(page_size());
        let memory = pin(request.send_ring, size)?.area(0, size)?;
        Ok(SendRing { memory, slots, variable: self.variable, indices, table, messages })
    }

    /// `bnxt_re_setup_rwqe_size` pins static WQEs at the chip's most SGEs, although
    /// `bnxt_qplib_create_qp` tells the device of six.
    pub(super) fn recv_ring(self, spec: &QpSpec, address: u64) -> Result<Cursor<Header>> {
        let (entries, asked) = (self.receives(spec) as usize, spec.capacities.max_recv_sge);
        let (pinned, used) =
            if self.variable { (asked, asked) } else { (self.chip.max_sge(), STATIC_SGES) };
        pin_pages(address, entries * wqe_size(pinned))?.cursor(0, entries, wqe_size(used))
    }

    /// `bnxt_re_init_sq_attr` adds the reserved WQEs, and one more.
    fn static_sends(self, spec: &QpSpec) -> u32 {
        let extra = RESERVED_SENDS + 1;
        self.depth(spec.capacities.max_send_wr + extra, self.chip.max_qp_wr() + extra)
    }

    /// `bnxt_re_init_rq_attr` adds one WQE.
    fn receives(self, spec: &QpSpec) -> u32 {
        self.depth(spec.capacities.max_recv_wr + 1, self.chip.max_qp_wr() + 1)
    }

    /// `bnxt_re_init_depth` rounds up for a driver that expects it, but not beyond the `most`.
    fn depth(self, entries: u32, most: u32) -> u32 {
        if self.rounds { entries.next_power_of_two().min(most) } else { entries }
    }
}

/// Checks a modification, and changes it as the kernel does on its way to the firmware.
pub(super) fn plan_change(
    from: QpState,
    attributes: &mut QpAttributes,
    mask: &mut QpMask,
) -> Result<()> {
    // `bnxt_re_modify_qp` lowers one of these limits, and refuses the other.
    attributes.initiator_depth = attributes.initiator_depth.min(MAX_READS);
    FAMILY.check_reads(attributes, *mask, MAX_READS.into())?;
    match (from, mask.contains(QpMask::STATE).then_some(attributes.state)) {
        // `__modify_flags_from_init_state` leaves room for one read.
        (QpState::Init, Some(QpState::Rtr)) => {
            attributes.responder_resources = attributes.responder_resources.max(1);
        }
        // So does `__modify_flags_from_rtr_state`, which also drops a new RNR timer.
        (QpState::Rtr, Some(QpState::Rts)) => {
            attributes.initiator_depth = attributes.initiator_depth.max(1);
            if mask.contains(QpMask::MAX_QP_RD_ATOMIC) {
                *mask -= QpMask::MIN_RNR_TIMER;
            }
        }
        _ => {}
    }
    Ok(())
}

/// `ib_copy_validate_udata_in_cm` refuses the bits of a request that the kernel does not know.
pub(super) fn check_mask(object: &str, mask: u64, known: u64) -> Result<()> {
    match mask & !known {
        0 => Ok(()),
        unknown => Err(Error::unsupported(&format!("{object} with the comp_mask {unknown:#x}"))),
    }
}

fn wqe_size(sges: u32) -> usize {
    SLOT * (HEAD_SLOTS + sges) as usize
}

fn pin_pages(address: u64, length: usize) -> Result<Arc<DmaBuffer>> {
    pin(address, length.next_multiple_of(page_size()))
}

/// `bnxt_re_setup_sginfo` refuses a ring that does not start a page of the device.
fn pin(address: u64, length: usize) -> Result<Arc<DmaBuffer>> {
    ensure!(address.is_multiple_of(DEVICE_PAGE), "the ring at {address:#x} does not start a page");
    // SAFETY: the command that names a ring lends it until its queue is destroyed or resized.
    unsafe { DmaBuffer::borrowed(address, length) }
}
