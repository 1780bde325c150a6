//! Compressing CQEs, in the layout that Linux's `mlx5e_decompress_cqes_start` reads.
//!
//! A run of receives that differ only in length keeps its places in the ring. The first place holds
//! a title, which has their count and all that they share. Their lengths go eight at a time into the
//! second place, the ninth, the seventeenth and so on. The other places are not written.

use zerocopy::IntoBytes;

use super::chip::MAX_COMPRESSED;
use crate::mlx5::layouts::{Cqe, ShortCqe, Trailer, kind};
use crate::mlx5::rings::CqRing;

const PER_PLACE: usize = size_of::<Cqe>() / size_of::<ShortCqe>();

/// The CQEs that are yet to be written.
#[derive(Default)]
pub(super) struct Run(Vec<Cqe>);

impl Run {
    /// Whether a CQE can be in any run.
    pub(super) fn suits(cqe: &Cqe) -> bool {
        cqe.trailer.kind() == kind::RECEIVED
    }

    /// Whether it can join this one.
    pub(super) fn takes(&self, cqe: &Cqe) -> bool {
        self.0.last().is_none_or(|last| {
            self.0.len() < MAX_COMPRESSED as usize
                && last.trailer.counter.get().wrapping_add(1) == cqe.trailer.counter.get()
                && (last.trailer.opcode_qp, last.body.index)
                    == (cqe.trailer.opcode_qp, cqe.body.index)
                && last.source.as_bytes() == cqe.source.as_bytes()
        })
    }

    pub(super) fn push(&mut self, cqe: &Cqe) {
        self.0.push(*cqe);
    }

    /// Writes them after `written` others, and returns how many they were.
    pub(super) fn publish(&mut self, ring: &CqRing, written: u32) -> u32 {
        let (Some(mut title), count) = (self.0.first().copied(), self.0.len() as u32) else {
            return 0;
        };
        if count > 1 {
            for (place, cqes) in (0u32..).step_by(PER_PLACE).zip(self.0.chunks(PER_PLACE)) {
                let mut shorts = [ShortCqe::default(); PER_PLACE];
                shorts.iter_mut().zip(cqes).for_each(|(short, cqe)| short.length = cqe.body.length);
                ring.put(written.wrapping_add(place.max(1)), 0, &shorts);
            }
            title.body.length = count.into();
            title.trailer.state |= Trailer::COMPRESSED;
        }
        ring.publish(written, &title, None);
        self.0.clear();
        count
    }
}
