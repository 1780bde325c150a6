//! Tracking requests that complete in order, by where their WQEs lie in the ring.
//!
//! Posting moves the head and polling the tail, so neither needs the other's lock. Positions count
//! the queue's own units, and run freely.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use adverb_verbs::{Completion, CompletionOpcode, QpNumber, Status};

/// The posting side.
pub struct Recorder {
    ledger: Ledger,
    head: u32,
    capacity: u32,
}

/// The polling side. One thread at a time may use it or any of its clones.
#[derive(Clone)]
pub struct Ledger {
    /// Their number is a power of two.
    slots: Arc<[Slot]>,
    /// One less than that.
    mask: u32,
    ends: Arc<Ends>,
}

#[derive(Default)]
struct Ends {
    head: AtomicU32,
    tail: AtomicU32,
    /// How many requests [`Ledger::retire_until`] has retired, by the device's modulus.
    counted: AtomicU32,
}

#[derive(Default)]
struct Slot {
    id: AtomicU64,
    /// From the top: the length, the units in 24 bits, and the opcode or `PADDING`.
    rest: AtomicU64,
}

const PADDING: u8 = u8::MAX;
/// Beside an opcode: the request gives no completion when it succeeds.
const QUIET: u8 = 1 << 6;

impl Recorder {
    /// Tracks a ring of `slots` units, rounded up to a power of two, of which `capacity` may be in use.
    pub fn new(slots: u32, capacity: u32) -> Self {
        assert!(capacity <= slots);
        let mask = slots.next_power_of_two() - 1;
        let slots = (0..=mask).map(|_| Slot::default()).collect();
        Self { ledger: Ledger { slots, mask, ends: Arc::default() }, head: 0, capacity }
    }

    /// Its polling side.
    pub fn ledger(&self) -> Ledger {
        self.ledger.clone()
    }

    /// Where the next request starts.
    #[inline]
    pub fn position(&self) -> u32 {
        self.head
    }

    /// How many units are free.
    #[inline]
    pub fn room(&self) -> u32 {
        self.capacity - self.head.wrapping_sub(self.ledger.ends.tail.load(Acquire))
    }

    /// Whether polling has got exactly as far as `position`.
    #[inline]
    pub fn has_retired(&self, position: u32) -> bool {
        self.ledger.ends.tail.load(Acquire) == position
    }

    /// Takes `units` for a request, before the device can see its WQE.
    #[inline]
    pub fn record(&mut self, units: u32, id: u64, length: u32, opcode: CompletionOpcode) {
        self.advance(units, id, u64::from(length) << 32 | opcode as u64);
    }

    /// The same, for a send that a CQE may retire without naming it.
    #[inline]
    pub fn record_send(
        &mut self,
        units: u32,
        id: u64,
        length: u32,
        opcode: CompletionOpcode,
        signaled: bool,
    ) {
        let quiet = if signaled { 0 } else { QUIET };
        self.advance(units, id, u64::from(length) << 32 | u64::from(opcode as u8 | quiet));
    }

    /// Takes `units` that hold no request.
    #[inline]
    pub fn pad(&mut self, units: u32) {
        self.advance(units, 0, PADDING.into());
    }

    /// Forgets every request, and goes on from `position`. No completion may be left for the
    /// polling side.
    pub fn restart(&mut self, position: u32) {
        self.head = position;
        self.ledger.ends.counted.store(0, Relaxed);
        self.ledger.ends.head.store(position, Release);
        self.ledger.ends.tail.store(position, Release);
    }

    #[inline]
    fn advance(&mut self, units: u32, id: u64, rest: u64) {
        let (slot, head) = (self.ledger.slot(self.head), self.head.wrapping_add(units));
        slot.id.store(id, Relaxed);
        slot.rest.store(rest | u64::from(units) << 8, Relaxed);
        self.head = head;
        self.ledger.ends.head.store(head, Release);
    }
}

impl Ledger {
    /// Where the oldest request that has not been retired starts.
    #[inline]
    pub fn tail(&self) -> u32 {
        self.ends.tail.load(Relaxed)
    }

    /// Retires the request that starts at `index` in the ring, and all before it. Gives its id,
    /// length and opcode, or nothing if no outstanding request starts there.
    #[inline(always)]
    pub fn retire_at(&self, index: u32) -> Option<Completion> {
        let tail = self.tail();
        let ahead = index.wrapping_sub(tail) & self.mask;
        if ahead >= self.ends.head.load(Acquire).wrapping_sub(tail) {
            return None;
        }
        self.retire(tail.wrapping_add(ahead))
    }

    /// Works through a CQE which says that `count` requests have succeeded so far, modulo
    /// `modulus`. Gives the next signaled one of those, and whether the CQE is used up.
    #[inline(always)]
    pub fn retire_until(&self, count: u32, modulus: u32) -> (Option<Completion>, bool) {
        let ends = &*self.ends;
        let (head, mut tail) = (ends.head.load(Acquire), ends.tail.load(Relaxed));
        let mut counted = ends.counted.load(Relaxed);
        while counted != count && tail != head {
            let slot = self.slot(tail);
            let rest = slot.rest.load(Relaxed);
            tail = tail.wrapping_add(rest as u32 >> 8);
            let next = if counted + 1 == modulus { 0 } else { counted + 1 };
            if rest as u8 & QUIET == 0 {
                let completion = completion(slot.id.load(Relaxed), rest);
                ends.counted.store(next, Relaxed);
                ends.tail.store(tail, Release);
                return (Some(completion), next == count);
            }
            // Kept out of line, so that a signaled request sets up no loop.
            adverb_verbs::cold_path();
            counted = if rest as u8 == PADDING { counted } else { next };
        }
        adverb_verbs::cold_path();
        ends.counted.store(counted, Relaxed);
        ends.tail.store(tail, Release);
        (None, true)
    }

    /// Retires the oldest request of a queue whose requests each take one unit, and gives its id.
    #[inline(always)]
    pub fn retire_unit(&self) -> Option<u64> {
        let (ends, tail) = (&*self.ends, self.tail());
        (tail != ends.head.load(Acquire)).then(|| {
            let id = self.slot(tail).id.load(Relaxed);
            ends.tail.store(tail.wrapping_add(1), Release);
            id
        })
    }

    /// Retires the oldest request, if there is one.
    #[inline]
    pub fn retire_oldest(&self) -> Option<Completion> {
        while self.tail() != self.ends.head.load(Acquire) {
            if let Some(completion) = self.retire(self.tail()) {
                return Some(completion);
            }
        }
        None
    }

    #[inline(always)]
    fn retire(&self, position: u32) -> Option<Completion> {
        let slot = self.slot(position);
        let (id, rest) = (slot.id.load(Relaxed), slot.rest.load(Relaxed));
        self.ends.tail.store(position.wrapping_add(rest as u32 >> 8), Release);
        (rest as u8 != PADDING).then(|| completion(id, rest))
    }

    #[inline]
    fn slot(&self, position: u32) -> &Slot {
        // SAFETY: there is at least one slot, and the masked index is at most the last one's.
        unsafe { self.slots.get_unchecked((position & self.mask) as usize) }
    }
}

#[inline(always)]
fn completion(id: u64, rest: u64) -> Completion {
    let opcode = CompletionOpcode::from_raw((rest as u8 & !QUIET).into()).unwrap_or_default();
    Completion { id, opcode, length: (rest >> 32) as u32, ..Completion::default() }
}

/// The failed queues that complete to one completion queue. Whatever they hold, or are given
/// later, is flushed here without the device.
#[derive(Default)]
pub struct Flusher(Vec<(QpNumber, Ledger)>);

impl Flusher {
    /// Whether no queue has failed.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Starts flushing a queue, unless that has been done.
    pub fn add(&mut self, qp: QpNumber, ledger: &Ledger) {
        if !self.0.iter().any(|(_, known)| Arc::ptr_eq(&known.ends, &ledger.ends)) {
            self.0.push((qp, ledger.clone()));
        }
    }

    /// Stops flushing the queues of a queue pair.
    pub fn forget(&mut self, qp: QpNumber) {
        self.0.retain(|(number, _)| *number != qp);
    }

    /// Flushes one request. Each queue's come in the order of posting.
    #[cold]
    pub fn flush_one(&self) -> Option<Completion> {
        self.0.iter().find_map(|&(qp, ref ledger)| {
            Some(Completion { qp, status: Status::Flushed, ..ledger.retire_oldest()? })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    #[test]
    fn one_cqe_retires_many_and_reports_the_signaled() {
        let mut recorder = Recorder::new(16, 16);
        let ledger = recorder.ledger();
        for (ids, count) in [(0..4, 4), (4..9, 3)] {
            for id in ids.clone() {
                recorder.record_send(3, id, 0, CompletionOpcode::Send, id % 2 == 1);
            }
            let (mut reported, mut used_up) = (Vec::new(), false);
            while !used_up {
                let completion;
                (completion, used_up) = ledger.retire_until(count, 6);
                reported.extend(completion.map(|completion| completion.id));
            }
            assert_eq!(reported, Vec::from_iter(ids.filter(|id| id % 2 == 1)));
            assert_eq!(recorder.room(), 16);
        }
    }

    proptest! {
        #![proptest_config(crate::rig::trials(256))]

        #[test]
        fn requests_retire_in_order_across_the_wrap(
            steps in prop::collection::vec((0..8u8, 1..4u32, any::<Index>()), 0..200),
        ) {
            let (mut recorder, mut pending) = (Recorder::new(16, 13), VecDeque::new());
            recorder.restart(u32::MAX - 20);
            let (ledger, mut flusher) = (recorder.ledger(), Flusher::default());
            flusher.add(QpNumber(7), &ledger);
            for (id, (step, units, which)) in (0..).zip(steps) {
                match step {
                    0..5 if recorder.room() < units => {}
                    0 => recorder.pad(units),
                    1..5 => {
                        pending.push_back((recorder.position() % 16, id));
                        recorder.record(units, id, id as u32, CompletionOpcode::Read);
                    }
                    5 if !pending.is_empty() => {
                        let (index, id) = pending.drain(..=which.index(pending.len())).next_back().unwrap();
                        let done = ledger.retire_at(index).unwrap();
                        prop_assert_eq!((done.id, done.length), (id, id as u32));
                        prop_assert_eq!(ledger.retire_at(index), None);
                    }
                    _ => prop_assert_eq!(
                        flusher.flush_one().map(|flushed| flushed.id),
                        pending.pop_front().map(|(_, id)| id)
                    ),
                }
            }
            while flusher.flush_one().is_some() {}
            prop_assert_eq!(recorder.room(), 13);
        }
    }
}
