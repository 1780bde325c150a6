//! Decoding completions.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use adverb_uverbs::Channel;
use adverb_uverbs::dma::Peek;
use adverb_verbs::{Completion, Notify, Result, Status};

use super::doorbell::CqRegister;
use crate::codes::received;
use crate::driver::ledger::Ledger;
use crate::driver::{Completions, Directory, EventCount, Handle, Handles, Step};
use crate::qedr::layouts::{
    Body, CQE_SIZE, Chain, CqDoorbell, RECEIPTS, RECV_CODES, SEND_CODES, Trailer,
};

/// Where a CQE's count wraps.
const MODULUS: u32 = 1 << u16::BITS;

/// A completion queue. A CQE stays in the ring until all the requests that it covers have left.
pub struct QedrCompletions {
    chain: Chain<CQE_SIZE>,
    consumed: u32,
    doorbell: CqRegister,
    /// The latest doorbell.
    rung: CqDoorbell,
    handles: Handles,
    events: EventCount,
    /// How many events had been fetched when it was last armed.
    armed_after: u32,
}

#[derive(Clone)]
pub struct Tracker {
    pub(super) sends: Ledger,
    pub(super) receives: Receives,
    pub(super) _handle: Arc<Handle>,
}

#[derive(Clone)]
pub(super) enum Receives {
    Own(Ledger),
    /// How many of a shared queue's have completed.
    Shared(Arc<AtomicU32>),
}

/// The next completion that a CQE gives, and whether the CQE is used up.
type Yield = (Option<Completion>, bool);

impl QedrCompletions {
    pub(super) fn new(
        chain: Chain<CQE_SIZE>,
        doorbell: CqRegister,
        id: u16,
        handles: Handles,
        events: EventCount,
    ) -> Self {
        let rung = CqDoorbell { id, command: CqDoorbell::SET, ..CqDoorbell::default() };
        Self { chain, consumed: 0, doorbell, rung, handles, events, armed_after: 0 }
    }

    /// Moves past the CQE if it is used up.
    #[inline(always)]
    fn leave(&mut self, (completion, used_up): Yield) -> Option<Completion> {
        if used_up {
            self.chain.advance();
            self.consumed = self.consumed.wrapping_add(1);
        }
        completion
    }

    #[inline(always)]
    fn ring(&mut self) {
        self.rung.consumed = self.consumed;
        self.doorbell.ring(&self.rung);
    }
}

impl Completions for QedrCompletions {
    type Tracker = Tracker;

    const HAS_PEEK: bool = true;

    #[inline(always)]
    fn step(&mut self, qps: &Directory<Tracker>, sink: impl FnOnce(&Completion)) -> Step {
        if !self.chain.is_written(Trailer::AT, Trailer::TOGGLE_BIT) {
            // A CQE may have been consumed that gave no completion.
            self.acknowledge();
            return Step::Empty;
        }
        let (body, trailer): (Body, Trailer) =
            (self.chain.read_at(0), self.chain.read_at(Trailer::AT));
        let Some((qp, tracker)) = self.handles.find(body.handle, qps) else {
            self.leave((None, true));
            return Step::Skipped;
        };
        if trailer.status != 0 {
            Step::deliver(qp, self.leave(tracker.failed(body.subject, trailer)), sink)
        } else if trailer.flags & Trailer::KIND == Trailer::SEND {
            let count = (body.subject as u16).into();
            Step::deliver(qp, self.leave(tracker.sends.retire_until(count, MODULUS)), sink)
        } else {
            let id = tracker.receives.retire(body.subject);
            let receipt = id.map(|id| RECEIPTS.decode(id, body.length, trailer.flags, body.word));
            Step::deliver(qp, self.leave((receipt, true)), sink)
        }
    }

    /// Each doorbell replaces the record, so it repeats an arming until its event has come.
    #[inline]
    fn acknowledge(&mut self) {
        if self.consumed != self.rung.consumed {
            if self.rung.arming != 0 && self.events.get() != self.armed_after {
                self.rung.arming = 0;
            }
            self.ring();
        }
    }

    fn peek(&self) -> Peek {
        self.chain.peek()
    }

    #[inline]
    fn publish(&self) {
        self.chain.publish(Trailer::AT + offset_of!(Trailer, flags));
    }

    fn arm(&mut self, _: &dyn Channel, notify: Notify) -> Result<()> {
        self.armed_after = self.events.get();
        self.rung.arm(notify);
        self.ring();
        Ok(())
    }
}

impl Tracker {
    /// The `subject` is a count of sends, or a shared receive's id.
    #[cold]
    fn failed(&self, subject: u64, Trailer { flags, status, receives, .. }: Trailer) -> Yield {
        if flags & Trailer::KIND == Trailer::SEND {
            return fail(&self.sends, subject as u16, SEND_CODES.status(status));
        }
        match (&self.receives, RECV_CODES.status(status)) {
            (Receives::Own(ledger), Status::Flushed) => {
                retire_as(ledger, receives, Status::Flushed)
            }
            (receives, status) => {
                (receives.retire(subject).map(|id| Completion { id, status, ..received() }), true)
            }
        }
    }
}

impl Receives {
    /// The id of the receive that ends. A shared one's is in its CQE.
    #[inline(always)]
    fn retire(&self, carried: u64) -> Option<u64> {
        match self {
            Self::Own(ledger) => ledger.retire_unit(),
            Self::Shared(completed) => {
                completed.fetch_add(1, Ordering::Release);
                Some(carried)
            }
        }
    }
}

/// A flush is of every send up to `count`. Any other failure is of the last, and the rest succeeded.
#[cold]
fn fail(sends: &Ledger, count: u16, status: Status) -> Yield {
    let succeeded = count.wrapping_sub(1);
    if status != Status::Flushed
        && sends.tail() as u16 != succeeded
        && let (Some(completion), _) = sends.retire_until(succeeded.into(), MODULUS)
    {
        return (Some(completion), false);
    }
    retire_as(sends, count, status)
}

/// Ends the oldest request with `status`, unless `count` have ended.
#[cold]
fn retire_as(ledger: &Ledger, count: u16, status: Status) -> Yield {
    let is_used_up = || ledger.tail() as u16 == count;
    match if is_used_up() { None } else { ledger.retire_oldest() } {
        Some(oldest) => (Some(Completion { status, ..oldest }), is_used_up()),
        None => (None, true),
    }
}

#[cfg(test)]
mod tests {
    use adverb_verbs::CompletionOpcode;

    use super::*;
    use crate::driver::ledger::Recorder;

    /// The model gives each signaled or failed send its own CQE, but a device need not.
    #[test]
    fn one_cqe_fails_or_flushes_many() {
        let mut recorder = Recorder::new(8, 8);
        let sends = recorder.ledger();
        (0..7).for_each(|id| recorder.record_send(1, id, 0, CompletionOpcode::Send, id % 2 == 1));
        let mut ended = Vec::new();
        for (count, status) in
            [(5, Status::RemoteAccess), (7, Status::Flushed), (7, Status::Flushed)]
        {
            let mut used_up = false;
            while !used_up {
                let completion;
                (completion, used_up) = fail(&sends, count, status);
                ended.extend(completion.map(|completion| (completion.id, completion.status)));
            }
        }
        let (fine, flushed) = (Status::Success, Status::Flushed);
        let expected =
            [(1, fine), (3, fine), (4, Status::RemoteAccess), (5, flushed), (6, flushed)];
        assert_eq!((ended, recorder.room()), (expected.into(), 8));
    }
}
