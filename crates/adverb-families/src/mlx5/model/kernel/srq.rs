//! Creating shared receive queues.

use std::sync::Arc;

use adverb_uverbs::Call;
use adverb_uverbs::dma::DmaBuffer;
use adverb_verbs::{Result, SrqSpec, ensure};

use super::context::Context;
use super::{pin_record, pin_ring};
use crate::mlx5::layouts::SEGMENT;
use crate::mlx5::model::chip::{MAX_RECV_WQE, MAX_RING};
use crate::mlx5::rings::{RecvRing, RecvShape};
use crate::mlx5::{FAMILY, abi};

/// What Linux gives the firmware for a shared receive queue.
pub struct SrqContext {
    pub ring: RecvRing,
    pub record: Arc<DmaBuffer>,
    /// What the CQEs of an XRC queue carry in version 1.
    pub index: Option<u32>,
}

/// `mlx5_ib_create_srq` and `create_srq_user`. The driver sends no sizes of its own, so its ring
/// must be the one that Linux works out from `max_wr` and `max_sge`.
pub fn create(context: &Context, spec: &SrqSpec, call: &Call<'_>) -> Result<SrqContext> {
    FAMILY.at_most("max_wr", spec.max_wr, MAX_RING - 1)?;
    // Linux allows one more, for which the WQE is then too long for the firmware.
    FAMILY.at_most("max_sge", spec.max_sge, MAX_RECV_WQE / SEGMENT as u32 - 1)?;
    let entries = (spec.max_wr + 1).next_power_of_two();
    // A WQE has a link to the next before its SGEs, and a power of two of bytes from 32 up.
    let stride = (SEGMENT * (1 + spec.max_sge as usize)).next_power_of_two().max(32);

    let request: abi::CreateSrq = super::request(call, 20)?;
    ensure!((request.padding, request.reserved) == (0, 0), "an SRQ's reserved bytes are not zero");
    let index = if spec.xrc.is_some() { context.index(request.index)? } else { None };
    let memory = pin_ring(request.ring, entries as usize * stride)?;
    let shape = RecvShape { entries, shift: (stride / SEGMENT).ilog2(), header: 1 };
    Ok(SrqContext {
        ring: RecvRing::new(&memory, shape)?,
        record: pin_record(request.record)?,
        index,
    })
}
