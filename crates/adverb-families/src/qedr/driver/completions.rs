//! Decoding completions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use adverb_uverbs::Channel;
use adverb_uverbs::dma::barrier;
use adverb_verbs::{
    Completion, CompletionFlags, CompletionOpcode, Immediate, Notify, Result, Status,
};

use super::doorbell::CqBell;
use crate::driver::ledger::Ledger;
use crate::driver::{Completions, Directory, EventCount, Handle, Handles};
use crate::qedr::chain::Chain;
use crate::qedr::layouts::{Body, CqDoorbell, ENTRY, RECV_CODES, SEND_CODES, Trailer};

/// Where an entry's count wraps.
const MODULUS: u32 = 1 << u16::BITS;

/// A completion queue. An entry stays in the ring until all the requests that it covers have left.
pub struct QedrCompletions {
    chain: Chain<ENTRY>,
    consumed: u32,
    bell: CqBell,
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

/// The next completion that an entry gives, and whether the entry is used up.
type Step = (Option<Completion>, bool);

impl QedrCompletions {
    pub(super) fn new(
        chain: Chain<ENTRY>,
        bell: CqBell,
        id: u16,
        handles: Handles,
        events: EventCount,
    ) -> Self {
        let rung = CqDoorbell { id, command: CqDoorbell::SET, ..CqDoorbell::default() };
        Self { chain, consumed: 0, bell, rung, handles, events, armed_after: 0 }
    }

    #[inline(always)]
    fn ring(&mut self) {
        self.rung.consumed = self.consumed;
        self.bell.ring(&self.rung);
    }
}

impl Completions for QedrCompletions {
    type Tracker = Tracker;

    #[inline(always)]
    fn next(&mut self, qps: &Directory<Tracker>) -> Option<Completion> {
        loop {
            let trailer: Trailer = self.chain.read_at(Trailer::AT);
            if (trailer.flags & Trailer::TOGGLE != 0) != self.chain.is_even_lap() {
                // An entry may have been consumed that gave no completion.
                self.acknowledge();
                return None;
            }
            barrier::from_device();
            let (body, mut step) = (self.chain.read_at::<Body>(0), (None, true));
            if let Some(qp) = self.handles.number(body.handle)
                && let Some(tracker) = qps.get(qp)
            {
                step = tracker.step(&body, trailer);
                if let Some(completion) = &mut step.0 {
                    completion.qp = qp;
                }
            }
            if step.1 {
                self.chain.advance();
                self.consumed = self.consumed.wrapping_add(1);
            }
            if step.0.is_some() {
                return step.0;
            }
        }
    }

    /// Each doorbell replaces the record, so it repeats an arming until its event has come.
    #[inline(always)]
    fn acknowledge(&mut self) {
        if self.consumed != self.rung.consumed {
            if self.rung.arming != 0 && self.events.get() != self.armed_after {
                self.rung.arming = 0;
            }
            self.ring();
        }
    }

    fn arm(&mut self, _: &dyn Channel, notify: Notify) -> Result<()> {
        self.armed_after = self.events.get();
        self.rung.arm(notify);
        self.ring();
        Ok(())
    }
}

impl Tracker {
    #[inline(always)]
    fn step(&self, body: &Body, trailer: Trailer) -> Step {
        let Trailer { flags, status, receives, .. } = trailer;
        if flags & Trailer::KIND == Trailer::SEND {
            let count = body.subject as u16;
            return match status {
                0 => self.sends.retire_until(count.into(), MODULUS),
                _ => fail(&self.sends, count, SEND_CODES.status(status)),
            };
        }
        let id = match &self.receives {
            Receives::Own(ledger)
                if status != 0 && RECV_CODES.status(status) == Status::Flushed =>
            {
                return retire_as(ledger, receives, Status::Flushed);
            }
            Receives::Own(ledger) => match ledger.retire_oldest() {
                Some(oldest) => oldest.id,
                None => return (None, true),
            },
            Receives::Shared(completed) => {
                completed.fetch_add(1, Ordering::Release);
                body.subject
            }
        };
        (Some(receipt(id, body, trailer)), true)
    }
}

#[inline(always)]
fn receipt(id: u64, body: &Body, Trailer { flags, status, .. }: Trailer) -> Completion {
    let mut completion = Completion { id, opcode: CompletionOpcode::Recv, ..Completion::default() };
    if status != 0 {
        return Completion { status: RECV_CODES.status(status), ..completion };
    }
    completion.length = body.length;
    if flags & Trailer::IMMEDIATE != 0 {
        completion.flags = CompletionFlags::WITH_IMM;
        completion.extra = u32::from_ne_bytes(Immediate::from_value(body.word).0);
        if flags & Trailer::WRITE != 0 {
            completion.opcode = CompletionOpcode::RecvWriteImmediate;
        }
    } else if flags & Trailer::INVALIDATED != 0 {
        (completion.flags, completion.extra) = (CompletionFlags::WITH_INV, body.word);
    }
    completion
}

/// A flush is of every send up to `count`. Any other failure is of the last, and the rest succeeded.
#[cold]
fn fail(sends: &Ledger, count: u16, status: Status) -> Step {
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
fn retire_as(ledger: &Ledger, count: u16, status: Status) -> Step {
    let is_used_up = || ledger.tail() as u16 == count;
    match if is_used_up() { None } else { ledger.retire_oldest() } {
        Some(oldest) => (Some(Completion { status, ..oldest }), is_used_up()),
        None => (None, true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::ledger::Recorder;

    /// The model gives each signaled or failed send its own entry, but a device need not.
    #[test]
    fn one_entry_fails_or_flushes_many() {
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
