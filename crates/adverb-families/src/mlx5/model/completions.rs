//! Encoding completions.

use std::sync::Arc;

use adverb_uverbs::Call;
use adverb_uverbs::dma::DmaBuffer;
use adverb_verbs::{Completion, Notify, Result, Status, ensure};

use super::compression::Run;
use super::receives::queue_of;
use super::sends::{HAS_HELD_RESPONSE, IS_PARTIAL};
use super::{Mlx5Hardware, WorkRings, kernel};
use crate::mlx5::layouts::{ArmingWord, Cqe, LOW_24, Trailer, encode_frame, kind, record};
use crate::mlx5::rings::{Count, CqRing, Message};
use crate::model::{Arming, CqeWriter, trace};

/// No arming has this value. A first one can be all zeros, so the record holds this until it comes.
const UNARMED: u32 = u32::MAX;

/// A completion queue's ring.
pub struct CompletionRing {
    ring: CqRing,
    written: u32,
    consumed: Count,
    arming: Count,
    /// What the driver's count was at the latest resize, and how many marks that leaves out. A
    /// stock driver steps over a mark without recording that it has.
    unrecorded: (u32, u32),
    ignores_overrun: bool,
    /// Whether a CQE stays free, for the mark that a resize writes.
    pub(super) is_resizable: bool,
    /// Whether the program arms it with no call, so that the model hears of that late.
    is_watched: bool,
    /// It has one if it may compress CQEs.
    run: Option<Run>,
}

impl CompletionRing {
    pub(super) fn new(
        ring: CqRing,
        record: &Arc<DmaBuffer>,
        ignores_overrun: bool,
    ) -> Result<Self> {
        let arming = Count::new(record, record::ARMING)?;
        arming.set(UNARMED);
        let consumed = Count::new(record, record::CONSUMED)?;
        Ok(Self {
            ring,
            written: 0,
            consumed,
            arming,
            unrecorded: (0, 0),
            ignores_overrun,
            is_resizable: true,
            is_watched: false,
            run: None,
        })
    }

    /// Has it compress the receives that complete together. A device does so only when it is busy,
    /// and no driver's poll can read the result. So the model waits until the program takes the ring.
    pub(super) fn compress(&mut self) {
        self.run = Some(Run::default());
    }

    #[inline]
    fn unread(&self) -> u32 {
        let (consumed, (then, marks)) = (self.consumed.get(), self.unrecorded);
        let unread = self.written.wrapping_sub(consumed) & LOW_24;
        unread.saturating_sub(if consumed == then { marks } else { 0 })
    }

    #[inline]
    fn publish(&mut self, cqe: &Cqe, message: Option<Message>) {
        if let Some(run) = self.run.as_mut().filter(|_| self.is_watched) {
            let suits = message.is_none() && Run::suits(cqe);
            if !(suits && run.takes(cqe)) {
                self.written = self.written.wrapping_add(run.publish(&self.ring, self.written));
            }
            if suits {
                return run.push(cqe);
            }
        }
        self.ring.publish(self.written, cqe, message.as_ref());
        self.written = self.written.wrapping_add(1);
    }

    /// The CQE of a completion whose queue has this `index`.
    #[inline]
    fn cqe(completion: &Completion, index: u32) -> Cqe {
        let mut cqe = Cqe::encode(completion);
        (cqe.body.index, cqe.trailer.counter) = (index.into(), (completion.id as u16).into());
        cqe
    }

    /// The most bytes of a message that a CQE holds.
    pub(super) fn message_size(&self) -> u32 {
        self.ring.shape.cqe_size / 2
    }

    #[inline]
    fn write_send(&mut self, qp: &WorkRings, completion: &Completion) {
        if completion.id & IS_PARTIAL != 0
            && matches!(completion.status, Status::Success | Status::Flushed)
        {
            return;
        }
        let mut cqe = Self::cqe(completion, qp.index.unwrap_or(0));
        cqe.trailer.opcode_qp |= ((completion.id >> u16::BITS) as u32) << 24;
        let is_held =
            completion.id & HAS_HELD_RESPONSE != 0 && completion.status == Status::Success;
        let responses = qp.send.as_ref().and_then(|send| send.responses.as_ref());
        let response = responses.filter(|_| is_held).map(|held| held.take(completion.id as u16));
        self.publish(&cqe, response);
    }

    #[inline]
    fn write_receive(&mut self, hardware: &Mlx5Hardware, qp: &WorkRings, completion: &Completion) {
        let srq = || queue_of(completion.id).and_then(|token| hardware.srqs.get(&token));
        let index = qp.index.unwrap_or_else(|| srq().map_or(0, |view| view.number));
        let (mut cqe, has_succeeded) =
            (Self::cqe(completion, index), completion.status == Status::Success);
        if qp.takes_frames && has_succeeded {
            encode_frame(&mut cqe, completion, qp.index.is_some());
        }
        let message = qp.messages.as_ref().and_then(|held| held.take(completion.id));
        self.publish(&cqe, message.filter(|_| has_succeeded));
    }
}

impl CqeWriter<Mlx5Hardware> for CompletionRing {
    fn capacity(&self) -> u32 {
        self.ring.shape.entries - 1
    }

    /// A queue that ignores overruns has its unread CQEs overwritten.
    #[inline]
    fn room(&self) -> u32 {
        let capacity = self.ring.shape.entries - u32::from(self.is_resizable);
        if self.ignores_overrun { capacity } else { capacity.saturating_sub(self.unread()) }
    }

    #[inline]
    fn write(&mut self, hardware: &Mlx5Hardware, qp: &mut WorkRings, completion: &Completion) {
        match completion.opcode.is_receive() {
            true => self.write_receive(hardware, qp, completion),
            false => self.write_send(qp, completion),
        }
    }

    fn write_xrc(&mut self, hardware: &Mlx5Hardware, completion: &Completion) {
        if let Some(view) = queue_of(completion.id).and_then(|token| hardware.srqs.get(&token)) {
            self.publish(&Self::cqe(completion, view.index.unwrap_or(view.number)), None);
        }
    }

    /// The driver moves the unread CQEs itself.
    fn resize(&mut self, _: &mut Mlx5Hardware, capacity: u32, call: &mut Call<'_>) -> Result<u32> {
        let Some(ring) = kernel::cq::resize(self.ring.shape, capacity, call)? else {
            return Ok(self.capacity());
        };
        let unread = self.unread();
        let fits = unread < ring.shape.entries.min(self.ring.shape.entries);
        ensure!(fits, "the CQ holds {unread} completions, more than {capacity}");
        self.publish(&Cqe { trailer: Trailer::of(kind::RESIZED), ..Cqe::default() }, None);
        let consumed = self.consumed.get();
        self.unrecorded = (consumed, (self.written.wrapping_sub(consumed) & LOW_24) - unread);
        self.ring = ring;
        Ok(self.capacity())
    }

    #[inline]
    fn finish(&mut self) {
        if let Some(run) = &mut self.run {
            self.written = self.written.wrapping_add(run.publish(&self.ring, self.written));
        }
    }

    fn watch(&mut self) {
        self.is_watched = true;
    }

    /// A late arming may follow the solicited CQE that it was for, so then any CQE answers it.
    #[inline]
    fn take_arming(&mut self) -> Option<Arming> {
        if self.arming.get() == UNARMED {
            return None;
        }
        let word = ArmingWord(self.arming.replace(UNARMED));
        trace("completion", word.0, &[]);
        let notify = if self.is_watched { Notify::Next } else { word.notify() };
        Some(Arming {
            notify,
            due: notify == Notify::Next && word.consumed() != self.written & LOW_24,
        })
    }
}
