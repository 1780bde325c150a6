//! Encoding completions.

use std::collections::VecDeque;

use adverb_uverbs::dma::{Area, barrier};
use adverb_verbs::{Completion, Notify, Result, Status};
use zerocopy::IntoBytes;

use super::{QedrHardware, WorkRings};
use crate::model::{Arming, Block, CqeWriter, trace};
use crate::qedr::layouts::{
    Body, CQE_SIZE, Chain, CqDoorbell, RECEIPTS, RECV_CODES, SEND_CODES, Trailer,
};

type Cqe = (Body, Trailer);

/// What a queue pair's driver has been told.
pub(super) struct Progress {
    handle: u64,
    /// The count of sends that CQEs have covered.
    covered: u16,
}

impl Progress {
    pub(super) fn new(handle: u64) -> Self {
        Self { handle, covered: 0 }
    }

    pub(super) fn reset(&mut self) {
        self.covered = 0;
    }

    #[inline]
    fn cover(&mut self, count: u16, status: Status) -> Cqe {
        self.covered = count;
        let body = Body { subject: count.into(), handle: self.handle, ..Body::default() };
        (
            body,
            Trailer { flags: Trailer::SEND, status: SEND_CODES.code(status), ..Trailer::default() },
        )
    }

    #[inline]
    fn receipt(&self, completion: &Completion, is_shared: bool) -> Cqe {
        let (flags, word) = RECEIPTS.encode(completion);
        let (kind, subject, receives) = match is_shared {
            true => (Trailer::SHARED_RECV, completion.id, 0),
            false => (Trailer::RECV, 0, completion.id as u16),
        };
        // The stock driver would take a code that it does not know for success.
        let status = Some(RECV_CODES.code(completion.status)).filter(|&code| code != u8::MAX);
        let status = status.unwrap_or_else(|| RECV_CODES.code(Status::LocalQpOperation));
        let body = Body { subject, handle: self.handle, word, length: completion.length };
        (body, Trailer { reserved: 0, receives, flags: flags | kind, status })
    }
}

/// A completion queue's ring.
pub struct CompletionRing {
    chain: Chain<CQE_SIZE>,
    id: u16,
    /// One less than its CQEs.
    pub(super) capacity: u32,
    written: u32,
    consumed: u32,
    /// CQEs that have no room yet. A flush can take two.
    waiting: VecDeque<Cqe>,
    record: Area,
    _page: Block,
}

impl CompletionRing {
    pub(super) fn new(chain: Chain<CQE_SIZE>, id: u16, page: Block) -> Result<Self> {
        let capacity = chain.entries() as u32 - 1;
        let (record, waiting) = (page.mapping.area(0, size_of::<CqDoorbell>())?, VecDeque::new());
        Ok(Self { chain, id, capacity, written: 0, consumed: 0, waiting, record, _page: page })
    }

    #[inline]
    fn unread(&self) -> u32 {
        self.written.wrapping_sub(self.consumed)
    }

    #[inline]
    fn free(&self) -> u32 {
        self.capacity - self.unread()
    }

    #[inline]
    fn push(&mut self, cqe: Cqe) {
        if self.free() == 0 { self.waiting.push_back(cqe) } else { self.publish(cqe) }
    }

    #[inline]
    fn publish(&mut self, (body, mut trailer): Cqe) {
        trailer.flags |= Trailer::TOGGLE * u8::from(self.chain.is_even_lap());
        self.chain.write_at(0, &body);
        barrier::to_device();
        self.chain.write_at(Trailer::AT, &trailer);
        self.chain.advance();
        self.written = self.written.wrapping_add(1);
    }

    /// Frees what the driver has consumed, and gives that room to the CQEs that wait.
    #[inline]
    fn release(&mut self, consumed: u32) {
        if consumed.wrapping_sub(self.consumed) > self.unread() {
            return log::warn!(
                "a CQ's doorbell counts entries that were never written; it is ignored"
            );
        }
        self.consumed = consumed;
        while self.free() != 0
            && let Some(cqe) = self.waiting.pop_front()
        {
            self.publish(cqe);
        }
    }
}

impl<const IWARP: bool> CqeWriter<QedrHardware<IWARP>> for CompletionRing {
    /// `qedr_create_cq` counts the CQE that stays empty.
    fn capacity(&self) -> u32 {
        self.capacity + 1
    }

    #[inline]
    fn room(&self) -> u32 {
        self.free()
    }

    #[inline]
    fn write(&mut self, _: &QedrHardware<IWARP>, qp: &mut WorkRings, completion: &Completion) {
        if completion.opcode.is_receive() {
            return self.push(qp.progress.receipt(completion, qp.recv.is_none()));
        }
        let (qp, count) = (&mut qp.progress, completion.id as u16);
        // A flush is of all that it covers, so unsignaled sends that succeeded need their own CQE.
        if completion.status == Status::Flushed && qp.covered != count.wrapping_sub(1) {
            self.push(qp.cover(count.wrapping_sub(1), Status::Success));
        }
        self.push(qp.cover(count, completion.status));
    }

    /// The record is emptied, since one arming can be the same as the last.
    #[inline]
    fn take_arming(&mut self) -> Option<Arming> {
        let word = Some(self.record.take(0)).filter(|&word| word != 0)?;
        let doorbell: CqDoorbell = zerocopy::transmute!(word);
        trace("completion", doorbell.consumed, &doorbell.as_bytes()[..4]);
        if doorbell.id != self.id {
            return None;
        }
        self.release(doorbell.consumed);
        let notify = doorbell.notify()?;
        Some(Arming { notify, due: notify == Notify::Next && self.unread() != 0 })
    }
}
