//! Encoding receives. They have no doorbell: the device looks for a valid bit when a message comes.

use std::sync::Arc;

use adverb_uverbs::Channel;
use adverb_uverbs::dma::{Area, barrier};
use adverb_verbs::{CompletionOpcode, QpState, RecvRequest, Result, check_sges};

use super::encoder::Encoder;
use super::geometry::{Geometry, Shape};
use super::memory::Shared;
use crate::driver::WorkQueue;
use crate::driver::ledger::{Ledger, Recorder};
use crate::irdma::abi;
use crate::irdma::layouts::{Generation, HEADER, QUANTUM, validity};

/// A receive queue. Each request takes a whole slot.
pub struct RecvQueue {
    ring: Area,
    shape: Shape,
    requests: Recorder,
    /// The position at the end of the previous list.
    announced: u32,
    max_sge: u32,
    generation: Generation,
    shared: Arc<Shared>,
}

impl RecvQueue {
    pub(super) fn new(
        device: &abi::ContextOpened,
        shared: Arc<Shared>,
        geometry: Geometry,
        max_sge: u32,
    ) -> Result<Self> {
        let shape = geometry.recv;
        Ok(Self {
            ring: shared.memory.area(geometry.recv_offset(), shape.bytes())?,
            shape,
            requests: Recorder::new(shape.slots, shape.slots - 1),
            announced: 0,
            max_sge,
            generation: Generation::of(device),
            shared,
        })
    }

    pub(super) fn ledger(&self) -> Ledger {
        self.requests.ledger()
    }
}

impl WorkQueue for RecvQueue {
    type Request<'a> = RecvRequest<'a>;

    #[inline(always)]
    fn check(&self, request: &RecvRequest<'_>, _: QpState) -> Result<()> {
        check_sges(request.sges, self.max_sge)?;
        Ok(())
    }

    #[inline]
    fn room(&self) -> u32 {
        self.requests.room()
    }

    #[inline(always)]
    unsafe fn write(&mut self, request: &RecvRequest<'_>) {
        let (Shape { slots, shift }, position) = (self.shape, self.requests.position());
        let (at, valid) =
            (((position & (slots - 1)) << shift) as usize * QUANTUM, validity(position, slots));
        self.requests.record(1, request.id, 0, CompletionOpcode::Recv);
        let encoder = Encoder { ring: &self.ring, generation: self.generation, at, valid };
        let count = encoder.fragments(0, request.sges);
        barrier::to_device();
        self.ring.write(at + HEADER, &(count | valid));
    }

    #[inline(always)]
    fn ring(&mut self, channel: &dyn Channel) -> Result<()> {
        let first = std::mem::replace(&mut self.announced, self.requests.position());
        if self.shared.has_failed() && self.requests.has_retired(first) {
            self.shared
                .flush_again(channel, abi::ModifyQp { flush_receives: 1, ..Default::default() });
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.requests.restart(self.announced);
    }
}
