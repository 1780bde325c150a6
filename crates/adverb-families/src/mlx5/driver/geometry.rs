//! From the capacities that a program asks for to the sizes of rings.

use adverb_verbs::{Operations, QpCapacities, QpType, Result, ensure};

use crate::mlx5::FAMILY;
use crate::mlx5::abi::ContextOpened;
use crate::mlx5::layouts::{BLOCK, INLINE_HEADER, SEGMENT, head_segments};
use crate::mlx5::rings::{CqShape, RecvShape};

const SEGMENT_BYTES: u32 = SEGMENT as u32;

/// A send ring. WQEs take whole blocks, and it has room for `depth` of the longest.
#[derive(Clone, Copy, Default)]
pub struct SendShape {
    pub blocks: u32,
    pub depth: u32,
    /// The segments of the longest WQE.
    pub segments: u32,
    pub max_inline: u32,
}

impl SendShape {
    /// The ring of a queue pair that leaves room for `operations`.
    pub fn new(
        kind: QpType,
        operations: Operations,
        asked: &QpCapacities,
        tso_header: u16,
        limits: &ContextOpened,
    ) -> Result<Self> {
        if asked.max_send_wr == 0 {
            return Ok(Self::default());
        }
        let head = SEGMENT_BYTES * head_segments(kind, operations)
            + u32::from(tso_header).next_multiple_of(SEGMENT_BYTES);
        let spare = u32::from(limits.send_size).saturating_sub(head);
        FAMILY.at_most("max_send_sge", asked.max_send_sge, spare / SEGMENT_BYTES)?;
        let most_inline = spare.saturating_sub(INLINE_HEADER);
        FAMILY.at_most("max_inline_data", asked.max_inline_data, most_inline)?;
        let inline =
            if asked.max_inline_data == 0 { 0 } else { INLINE_HEADER + asked.max_inline_data };
        let size = head + inline.max(SEGMENT_BYTES * asked.max_send_sge);
        let blocks = size.div_ceil(BLOCK as u32);
        ensure!(
            asked.max_send_wr <= limits.max_send_blocks / blocks,
            "max_send_wr is {}, but a send ring has {} blocks, and these requests take {blocks} each",
            asked.max_send_wr,
            limits.max_send_blocks
        );
        let (size, all) = (blocks * BLOCK as u32, (asked.max_send_wr * blocks).next_power_of_two());
        Ok(Self {
            blocks: all,
            depth: all / blocks,
            segments: size / SEGMENT_BYTES,
            max_inline: (size - head).saturating_sub(INLINE_HEADER),
        })
    }
}

/// A queue pair's own receive ring, which fills at least a block.
pub fn own_receives(
    max_wr: u32,
    max_sge: u32,
    signed: bool,
    limits: &ContextOpened,
) -> Result<RecvShape> {
    if max_wr == 0 {
        return Ok(RecvShape::default());
    }
    FAMILY.at_most("max_recv_wr", max_wr, limits.max_recv_wr)?;
    let shape = receives_holding("max_recv_sge", max_sge, signed.into(), limits)?;
    let least = (BLOCK / SEGMENT) as u32 >> shape.shift;
    Ok(RecvShape { entries: max_wr.next_power_of_two().max(least), ..shape })
}

/// A shared receive ring. It is a list, whose last WQE stays free.
pub fn shared_receives(max_wr: u32, max_sge: u32, limits: &ContextOpened) -> Result<RecvShape> {
    FAMILY.at_most("max_wr", max_wr, limits.max_srq_wr.saturating_sub(1).min(u16::MAX.into()))?;
    let shape = receives_holding("max_sge", max_sge, 1, limits)?;
    Ok(RecvShape { entries: (max_wr + 1).next_power_of_two(), ..shape })
}

fn receives_holding(
    name: &str,
    buffers: u32,
    header: u32,
    limits: &ContextOpened,
) -> Result<RecvShape> {
    let most = u32::from(limits.recv_size) / SEGMENT_BYTES;
    FAMILY.at_most(name, buffers, most.saturating_sub(header))?;
    let shift = (buffers.max(1) + header).next_power_of_two().ilog2();
    Ok(RecvShape { entries: 0, shift, header })
}

/// A completion ring. One CQE stays free, for the mark that ends it when it is resized.
pub fn completions(capacity: u32, cqe_size: u32, max_cqe: u32) -> Result<CqShape> {
    FAMILY.check_cqe(capacity, max_cqe)?;
    ensure!(matches!(cqe_size, 64 | 128), "a CQE has 64 or 128 bytes, not {cqe_size}");
    Ok(CqShape { entries: (capacity + 1).next_power_of_two(), cqe_size })
}
