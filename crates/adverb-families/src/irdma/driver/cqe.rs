//! Decoding a CQE.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use adverb_verbs::{Completion, CompletionFlags, CompletionOpcode, QpNumber};

use super::memory::Shared;
use crate::codes::{add_immediate, received};
use crate::driver::Step;
use crate::driver::ledger::{Flusher, Ledger};
use crate::irdma::layouts::{cqe, is_flush, is_remark, opcode, to_status};

pub struct Cqe {
    pub words: [u64; 4],
    pub immediate: Option<u64>,
}

#[derive(Clone)]
pub struct Tracker {
    pub(super) send: Ledger,
    pub(super) recv: Ledger,
    pub(super) recv_shift: u32,
    pub(super) is_datagram: bool,
    pub(super) is_roce: bool,
    pub(super) shared: Arc<Shared>,
}

impl Cqe {
    #[inline]
    pub fn qp(&self) -> QpNumber {
        QpNumber((self.words[2] >> 32) as u32 & 0xff_ffff)
    }

    /// Gives nothing for the WQEs with which the kernel starts an iWARP connection.
    #[inline(always)]
    pub fn decode(
        &self,
        tracker: &Tracker,
        flusher: &mut Flusher,
        sink: impl FnOnce(&Completion),
    ) -> Step {
        let (qp, header) = (self.qp(), self.words[3]);
        if header & cqe::FAILED != 0 {
            return Step::deliver(qp, fail(qp, header, tracker, flusher), sink);
        }
        if header & cqe::FROM_SEND_QUEUE == 0 {
            return Step::deliver(qp, self.received(tracker), sink);
        }
        if header & cqe::PUSH_DROPPED != 0 {
            tracker.shared.pushing.store(false, Relaxed);
        }
        Step::deliver(qp, tracker.send.retire_at(index(header)), sink)
    }

    #[inline(always)]
    fn received(&self, tracker: &Tracker) -> Option<Completion> {
        let (qp, [length, _, detail, header]) = (self.qp(), self.words);
        let id = tracker.recv.retire_at(index(header) >> tracker.recv_shift)?.id;
        let mut completion =
            Completion { id, qp, source_qp: qp, length: length as u32, ..received() };
        if tracker.is_datagram {
            (completion.source_qp, completion.flags) =
                (QpNumber(detail as u32), CompletionFlags::GRH);
        } else if header & cqe::INVALIDATED != 0 {
            (completion.extra, completion.flags) = (detail as u32, CompletionFlags::WITH_INV);
        }
        if let Some(word) = self.immediate {
            add_immediate(&mut completion, word as u32);
            let code = (header >> cqe::OPCODE_SHIFT) as u8 & opcode::MASK;
            // On iWARP only a write has an immediate.
            if !tracker.is_roce || matches!(code, opcode::ROCE_WRITE_LAST | opcode::ROCE_WRITE_ONLY)
            {
                completion.opcode = CompletionOpcode::RecvWriteImmediate;
            }
        }
        Some(completion)
    }
}

/// One CQE stands for a whole failed queue. Its status goes to the oldest request.
#[cold]
fn fail(qp: QpNumber, header: u64, tracker: &Tracker, flusher: &mut Flusher) -> Option<Completion> {
    let (code, is_send) = (header as u32, header & cqe::FROM_SEND_QUEUE != 0);
    let ledger = if is_send { &tracker.send } else { &tracker.recv };
    if is_send && tracker.is_datagram && is_remark(code) {
        return ledger.retire_at(index(header));
    }
    if is_flush(code) {
        tracker.shared.failed.store(true, Relaxed);
        flusher.add(qp, ledger);
    }
    let request = if is_send && !is_flush(code) {
        ledger.retire_at(index(header))
    } else {
        ledger.retire_oldest()
    };
    Some(Completion { qp, status: to_status(code), vendor_error: code, ..request? })
}

#[inline]
fn index(header: u64) -> u32 {
    (header >> cqe::INDEX_SHIFT) as u32 & cqe::INDEX
}
