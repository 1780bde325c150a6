//! Encoding receives.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use adverb_uverbs::Channel;
use adverb_uverbs::dma::{Area, Register, barrier};
use adverb_verbs::{CompletionOpcode, QpState, RecvRequest, Refusal, Result, check_sges};

use super::doorbell::WqDoorbell;
use super::sizes::MAX_SGE;
use crate::driver::WorkQueue;
use crate::driver::ledger::Recorder;
use crate::qedr::layouts::{Chain, ELEMENT, KEY_BITS, Producers, RecvBuffer, SharedHeader};

/// A receive queue, shared or not. Its ring has room for the largest WQEs, so only requests are
/// counted.
pub struct RecvQueue {
    pub(super) chain: Chain<ELEMENT>,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    /// A queue pair's own receives complete in order. iWARP has a second doorbell, with one value.
    Own { recorder: Recorder, doorbell: WqDoorbell, iwarp: Option<(Register, u32)> },
    /// Shared ones carry their ids to their CQEs, and the device reads their count from memory.
    Shared { depth: u32, posted: Producers, producers: Area, completed: Arc<AtomicU32> },
}

impl WorkQueue for RecvQueue {
    type Request<'a> = RecvRequest<'a>;

    #[inline(always)]
    fn check(&self, request: &RecvRequest<'_>, state: QpState) -> Result<()> {
        if state == QpState::Reset && matches!(self.kind, Kind::Own { iwarp: None, .. }) {
            return Err(Refusal::State(state).into());
        }
        check_sges(request.sges, MAX_SGE).map_err(|refusal| refusal.with_errno(libc::ENOMEM))
    }

    #[inline]
    fn room(&self) -> u32 {
        match &self.kind {
            Kind::Own { recorder, .. } => recorder.room(),
            Kind::Shared { depth, posted, completed, .. } => {
                depth - posted.requests.wrapping_sub(completed.load(Ordering::Acquire))
            }
        }
    }

    #[inline(always)]
    unsafe fn write(&mut self, &RecvRequest { id, sges }: &RecvRequest<'_>) {
        let count = sges.len() as u32;
        match &mut self.kind {
            Kind::Own { recorder, .. } => {
                recorder.record(1, id, 0, CompletionOpcode::Recv);
                // The count lies in the first buffer, so even an empty receive has one.
                let mut above = count.max(1) << KEY_BITS;
                if count == 0 {
                    self.chain.push(&RecvBuffer { key: above, ..RecvBuffer::default() });
                }
                for sge in sges {
                    // A key that does not fit names no region, and nor does zero.
                    let key = if sge.key.0 >> KEY_BITS == 0 { sge.key.0 } else { 0 };
                    self.chain.push(&RecvBuffer { key: key | above, ..sge.into() });
                    above = 0;
                }
            }
            Kind::Shared { posted, .. } => {
                self.chain.push(&SharedHeader { id, buffers: count.into() });
                for sge in sges {
                    self.chain.push(&RecvBuffer::from(sge));
                }
                posted.elements = posted.elements.wrapping_add(1 + count);
                posted.requests = posted.requests.wrapping_add(1);
            }
        }
    }

    #[inline(always)]
    fn ring(&mut self, _: &dyn Channel) -> Result<()> {
        match &self.kind {
            Kind::Own { recorder, doorbell, iwarp } => {
                doorbell.ring(recorder.position());
                if let Some((register, value)) = iwarp {
                    register.write(*value);
                    barrier::flush_writes();
                }
            }
            Kind::Shared { posted, producers, .. } => {
                barrier::to_device();
                producers.write(0, posted);
            }
        }
        Ok(())
    }

    fn reset(&mut self) {
        if let Kind::Own { recorder, doorbell, .. } = &mut self.kind {
            self.chain.rewind();
            doorbell.reset();
            recorder.restart(0);
        }
    }
}
