//! Encoding completions.

use std::collections::VecDeque;

use adverb_uverbs::Call;
use adverb_uverbs::dma::{Cursor, barrier};
use adverb_verbs::{Completion, Error, Notify, QpSpec, QpType, Result, Status};

use super::pages::Toggle;
use super::wqes::ignore;
use super::{BnxtReHardware, WorkRings};
use crate::bnxt_re::abi;
use crate::bnxt_re::layouts::{Cqe, DbValue, RECEIPTS, RECV_CODES, SEND_CODES, Trailer, cqe, join};
use crate::model::{Arming, CqeWriter, trace};

/// What a queue pair's driver has been told.
pub(super) struct Progress {
    handle: u64,
    /// Where counts of sends wrap.
    modulus: u32,
    kind: QpType,
    has_srq: bool,
    /// Whether a terminal CQE may end it. A driver then flushes both its queues, so the model must
    /// have written every earlier CQE of both. Stock 44 would also flush one that is not there.
    may_terminate: bool,
    /// The count of sends that CQEs have covered.
    covered: u32,
    /// Whether a CQE has left the rest of a queue for the driver to flush.
    left_sends: bool,
    left_receives: bool,
}

impl Progress {
    pub(super) fn new(handle: u64, modulus: u32, spec: &QpSpec) -> Self {
        Self {
            handle,
            modulus,
            kind: spec.kind,
            has_srq: spec.srq.is_some(),
            may_terminate: spec.srq.is_none() && spec.send_cq == spec.recv_cq,
            covered: 0,
            left_sends: false,
            left_receives: false,
        }
    }

    pub(super) fn has_left_sends(&self) -> bool {
        self.left_sends
    }

    pub(super) fn has_left_receives(&self) -> bool {
        self.left_receives
    }

    pub(super) fn reset(&mut self) {
        (self.covered, self.left_sends, self.left_receives) = (0, false, false);
    }

    #[inline]
    fn cover(&mut self, count: u32, status: Status) -> Cqe {
        self.covered = if count == self.modulus { 0 } else { count };
        Cqe::new(cqe::SEND, SEND_CODES.code(status), [self.handle, self.covered.into(), 0])
    }

    fn terminal(&self) -> Cqe {
        Cqe::new(cqe::TERMINAL, 0, [self.handle, 0, 0])
    }

    #[inline]
    fn receipt(&self, completion: &Completion) -> Cqe {
        let (mut flags, word) = RECEIPTS.encode(completion);
        if self.has_srq {
            flags |= Trailer::FROM_SRQ;
        }
        let kind = if self.kind == QpType::Ud { cqe::RECV_UD } else { cqe::RECV_RC };
        let body = [join(completion.length, word), self.handle, 0];
        let mut cqe = Cqe::new(kind, RECV_CODES.code(completion.status), body);
        (cqe.trailer.flags, cqe.trailer.tag) = (flags, completion.id as u32);
        if self.kind == QpType::Ud {
            cqe.set_source_qp(completion.source_qp);
            // The software NIC gives 1 for IPv6, where this family has 3.
            let version = if completion.service_level == 1 { 3 } else { completion.service_level };
            cqe.trailer.flags |= version << Trailer::IP_VERSION_SHIFT;
        }
        cqe
    }
}

/// A completion queue's ring.
pub struct CompletionRing {
    ring: Cursor<Cqe>,
    entries: u32,
    /// The index of the cursor.
    written: u32,
    /// The index in the latest doorbell.
    consumed: u32,
    /// CQEs that have no room yet. A failure can take two.
    waiting: VecDeque<Cqe>,
    arming: Option<Notify>,
    toggle: Option<Toggle>,
    /// Whether the driver is still reading a ring that has been cut off.
    is_moving: bool,
}

impl CompletionRing {
    pub(super) fn new(ring: Cursor<Cqe>, toggle: Option<Toggle>) -> Self {
        Self {
            entries: ring.entries() as u32,
            ring,
            written: 0,
            consumed: 0,
            waiting: VecDeque::new(),
            arming: None,
            toggle,
            is_moving: false,
        }
    }

    #[inline]
    fn unread(&self) -> u32 {
        self.written + if self.written < self.consumed { self.entries } else { 0 } - self.consumed
    }

    /// The CQE that stays empty can always take a cut-off.
    #[inline]
    fn free(&self) -> u32 {
        if self.is_moving { 0 } else { self.entries - 1 - self.unread() }
    }

    #[inline]
    fn push(&mut self, cqe: Cqe) {
        if self.room() == 0 { self.waiting.push_back(cqe) } else { self.publish(cqe) }
    }

    #[inline]
    fn publish(&mut self, Cqe { body, mut trailer }: Cqe) {
        trailer.control |= Trailer::PHASE * u8::from(self.ring.is_even_lap());
        self.ring.write_at(0, &body);
        barrier::to_device();
        self.ring.write_at(Trailer::AT, &trailer);
        self.ring.advance();
        self.written = if self.written + 1 == self.entries { 0 } else { self.written + 1 };
    }

    /// A driver blames the oldest send for a failure, and then flushes the rest by itself.
    #[cold]
    fn fail_send(&mut self, qp: &mut Progress, completion: &Completion) {
        let count = completion.id as u32;
        qp.left_sends = true;
        if completion.status == Status::Flushed && qp.may_terminate {
            return self.push(qp.terminal());
        }
        if completion.status != Status::Flushed && qp.covered != count {
            self.push(qp.cover(count, Status::Success));
        }
        self.push(qp.cover(count + 1, completion.status));
    }
}

impl CqeWriter<BnxtReHardware> for CompletionRing {
    fn capacity(&self) -> u32 {
        self.entries
    }

    #[inline]
    fn room(&self) -> u32 {
        if self.waiting.is_empty() { self.free() } else { 0 }
    }

    /// Its consumer index comes by a shared doorbell, which the model may see late.
    fn is_full(&self) -> bool {
        false
    }

    #[inline]
    fn write(&mut self, _: &BnxtReHardware, qp: &mut WorkRings, completion: &Completion) {
        let qp = &mut qp.progress;
        match (completion.opcode.is_receive(), completion.status) {
            (false, _) if qp.left_sends => {}
            (false, Status::Success) => {
                self.push(qp.cover(completion.id as u32 + 1, Status::Success));
            }
            (false, _) => self.fail_send(qp, completion),
            (true, _) if qp.left_receives => {}
            (true, status) => {
                qp.left_receives = status != Status::Success && !qp.has_srq;
                let ends = qp.may_terminate && status == Status::Flushed;
                self.push(if ends { qp.terminal() } else { qp.receipt(completion) });
            }
        }
    }

    fn resize(
        &mut self,
        hardware: &mut BnxtReHardware,
        capacity: u32,
        call: &mut Call<'_>,
    ) -> Result<u32> {
        // `bnxt_re_resize_cq`
        if self.is_moving {
            return Err(Error::busy("the CQ is being resized already"));
        }
        let successor =
            hardware.kernel.cq_ring(call.driver_request::<abi::ResizeCq>()?.ring, capacity)?;
        self.publish(Cqe::new(cqe::CUT_OFF, 0, [0; 3]));
        self.entries = successor.entries() as u32;
        (self.ring, self.written, self.consumed, self.is_moving) = (successor, 0, 0, true);
        Ok(self.entries - 1)
    }

    /// `bnxt_re_poll_cq` takes this to mean that the driver has reached the cut-off.
    fn polled(&mut self) -> Result<()> {
        self.is_moving = false;
        Ok(())
    }

    #[inline]
    fn note_doorbell(&mut self, doorbell: u64) {
        let db_value = DbValue(doorbell);
        trace("completion", db_value.kind() << 28 | doorbell as u32, &[]);
        match db_value.index() {
            _ if self.is_moving => {}
            index if index < self.entries => self.consumed = index,
            index => ignore(index, self.entries),
        }
        self.arming = self.arming.max(match db_value.kind() {
            _ if self.toggle.as_ref().is_some_and(|toggle| !toggle.is_echoed(db_value)) => None,
            DbValue::ARM_NEXT => Some(Notify::Next),
            DbValue::ARM_SOLICITED => Some(Notify::Solicited),
            _ => None,
        });
    }

    #[inline]
    fn take_arming(&mut self) -> Option<Arming> {
        while self.free() != 0
            && let Some(cqe) = self.waiting.pop_front()
        {
            self.publish(cqe);
        }
        let notify = self.arming.take()?;
        Some(Arming { notify, due: notify == Notify::Next && self.unread() != 0 })
    }

    fn announce(&mut self) {
        self.toggle.iter().for_each(Toggle::advance);
    }
}
