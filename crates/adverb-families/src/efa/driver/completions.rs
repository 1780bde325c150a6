//! Decoding completions.

use std::collections::HashMap;

use adverb_uverbs::Channel;
use adverb_uverbs::dma::{Cursor, Register};
use adverb_verbs::{Completion, CompletionOpcode, Error, Gid, Lid, Notify, QpNumber, Result};

use super::CqOptions;
use crate::codes::add_immediate;
use crate::driver::tags::Tags;
use crate::driver::{Completions, Directory, EventCount, Step};
use crate::efa::FAMILY;
use crate::efa::layouts::{Cqe, CqeTail, UNKNOWN_SENDER, cq_doorbell, operation, to_status};

/// The most CQEs that are read from one ring while others wait.
const BURST: u16 = 16;

/// A completion queue: several rings, which are read in rotation so that none is starved.
pub struct EfaCompletions {
    current: SubCq,
    /// In the order in which they are next read.
    others: Vec<SubCq>,
    /// Those that no queue completes to, which polls skip.
    unused: Vec<SubCq>,
    consumed: u16,
    doorbell: Option<Register>,
    events: EventCount,
    unknown_senders: Option<UnknownSenders>,
}

struct SubCq {
    ring: Cursor<Cqe>,
    number: u16,
    /// How many queues complete to it.
    users: u32,
}

/// The senders that had no address handle. A completion's `source_host` is a place here, plus one.
#[derive(Default)]
struct UnknownSenders {
    gids: Vec<Gid>,
    numbers: HashMap<Gid, u16>,
}

#[derive(Clone)]
pub struct Tracker {
    pub(super) send: Tags,
    pub(super) recv: Tags,
    /// Where the device puts the CQEs of its sends, and of its receives.
    pub(super) sub_cqs: [u16; 2],
}

impl EfaCompletions {
    /// The GID of a receive's sender, if the context had no address handle for it.
    pub fn source_gid(&self, completion: &Completion) -> Option<Gid> {
        self.unknown_senders
            .as_ref()?
            .gids
            .get(usize::from(completion.source_host.checked_sub(1)?))
            .copied()
    }

    pub(super) fn new(
        rings: Vec<Cursor<Cqe>>,
        doorbell: Option<Register>,
        events: EventCount,
        options: CqOptions,
    ) -> Self {
        let mut rings = (0..).zip(rings).map(|(number, ring)| SubCq { ring, number, users: 0 });
        Self {
            current: rings.next().expect("a CQ has a sub-CQ"),
            others: Vec::new(),
            unused: rings.collect(),
            consumed: 0,
            doorbell,
            events,
            unknown_senders: options.source_gids.then(UnknownSenders::default),
        }
    }

    #[inline]
    fn advance(&mut self) {
        self.current.ring.advance();
        self.consumed = self.consumed.wrapping_add(1);
        if self.consumed.is_multiple_of(BURST) && !self.others.is_empty() {
            self.switch(0);
        }
    }

    /// Makes one of the others current, and sends the current ring to the back.
    #[inline(never)]
    fn switch(&mut self, other: usize) {
        std::mem::swap(&mut self.current, &mut self.others[other]);
        if other + 1 < self.others.len() {
            self.others[other..].rotate_left(1);
        }
    }

    #[inline]
    fn ring_doorbell(&self, arm: u32) {
        if let Some(doorbell) = &self.doorbell {
            doorbell.write(
                u32::from(self.consumed)
                    | (self.events.get() & 3) << cq_doorbell::SEQUENCE_SHIFT
                    | arm,
            );
        }
    }
}

impl Completions for EfaCompletions {
    type Tracker = Tracker;

    #[inline(always)]
    fn step(&mut self, qps: &Directory<Tracker>, sink: impl FnOnce(&Completion)) -> Step {
        let is_written = |sub_cq: &SubCq| sub_cq.ring.is_written(0, Cqe::PHASE_BIT);
        if !is_written(&self.current) {
            let Some(ready) = self.others.iter().position(is_written) else { return Step::Empty };
            self.switch(ready);
        }
        let cqe: Cqe = self.current.ring.read_at(0);
        let (qp, tail) = (QpNumber(cqe.qp.into()), || self.current.ring.read_at(size_of::<Cqe>()));
        let Some(tracker) = qps.get(qp) else {
            self.advance();
            return Step::Skipped;
        };
        let completion = decode(&cqe, tail, tracker, &mut self.unknown_senders);
        self.advance();
        Step::deliver(qp, Some(completion), sink)
    }

    fn count_user(&mut self, tracker: &Tracker, queue: usize, change: i32) {
        self.others.append(&mut self.unused);
        let mut all = self.others.iter_mut().chain(std::iter::once(&mut self.current));
        if let Some(sub_cq) = all.find(|sub_cq| sub_cq.number == tracker.sub_cqs[queue]) {
            sub_cq.users = sub_cq.users.saturating_add_signed(change);
        }
        if self.current.users == 0
            && let Some(used) = self.others.iter().position(|sub_cq| sub_cq.users != 0)
        {
            self.switch(used);
        }
        self.unused.extend(self.others.extract_if(.., |sub_cq| sub_cq.users == 0));
    }

    #[inline]
    fn acknowledge(&mut self) {
        self.ring_doorbell(0);
    }

    fn arm(&mut self, _: &dyn Channel, notify: Notify) -> Result<()> {
        match (notify, &self.doorbell) {
            (Notify::Solicited, _) => {
                return Err(FAMILY.lacks("solicited events"));
            }
            (_, None) => return Err(Error::unsupported("CQ events")),
            _ => self.ring_doorbell(cq_doorbell::ARM),
        }
        Ok(())
    }
}

#[inline(always)]
fn decode(
    cqe: &Cqe,
    tail: impl Fn() -> CqeTail,
    tracker: &Tracker,
    unknown_senders: &mut Option<UnknownSenders>,
) -> Completion {
    let mut completion = Completion {
        status: to_status(cqe.status),
        vendor_error: cqe.status.into(),
        ..Completion::default()
    };
    if cqe.flags & Cqe::FROM_SEND_QUEUE != 0 {
        let opcode = operation::completion_opcode(cqe.operation());
        return Completion { id: tracker.send.retire(cqe.tag), opcode, ..completion };
    }
    completion.id = tracker.recv.retire(cqe.tag);
    completion.opcode = CompletionOpcode::Recv;
    completion.length = cqe.length.into();
    completion.source_qp = QpNumber(cqe.source_qp.into());
    completion.source_lid = Lid(cqe.ah);
    if cqe.flags & Cqe::HAS_IMMEDIATE != 0 {
        add_immediate(&mut completion, cqe.immediate);
    }
    if cqe.operation() == operation::WRITE {
        let [low, high, ..] = tail();
        completion.opcode = CompletionOpcode::RecvWriteImmediate;
        completion.length |= u32::from(u16::from_le_bytes([low, high])) << 16;
    } else if cqe.ah == UNKNOWN_SENDER
        && let Some(unknown_senders) = unknown_senders
    {
        completion.source_host = unknown_senders.note(Gid(tail()));
    }
    completion
}

impl UnknownSenders {
    /// The number of a sender, or zero once all numbers are taken.
    #[cold]
    fn note(&mut self, gid: Gid) -> u16 {
        let Ok(next) = u16::try_from(self.gids.len() + 1) else {
            return self.numbers.get(&gid).copied().unwrap_or(0);
        };
        *self.numbers.entry(gid).or_insert_with(|| {
            self.gids.push(gid);
            next
        })
    }
}

#[cfg(test)]
mod tests {
    use adverb_uverbs::dma::DmaBuffer;

    use super::*;
    use crate::driver::tags::Issuer;

    #[test]
    fn only_the_sub_cqs_in_use_are_read() {
        let memory = DmaBuffer::private(4096).unwrap();
        let rings = || Vec::from_iter((0..3).map(|at| memory.cursor(at * 1024, 32, 32).unwrap()));
        let mut cq =
            EfaCompletions::new(rings(), None, EventCount::default(), CqOptions::default());
        let (tags, mut device) = (Issuer::new(1).tags(), rings());
        let tracker = Tracker { send: tags.clone(), recv: tags, sub_cqs: [1, 2] };
        // Each CQE is of no QP, so reading one skips it.
        let step = |cq: &mut EfaCompletions| cq.step(&Directory::new(), |_| {});
        cq.count_user(&tracker, 0, 1);
        for (sub_cq, expected) in [(0, Step::Empty), (2, Step::Empty), (1, Step::Skipped)] {
            device[sub_cq].push(&Cqe::PHASE_BIT);
            assert_eq!(step(&mut cq), expected);
        }
        cq.count_user(&tracker, 1, 1);
        assert_eq!([step(&mut cq), step(&mut cq)], [Step::Skipped, Step::Empty]);
        cq.count_user(&tracker, 1, -1);
        device[2].push(&Cqe::PHASE_BIT);
        assert_eq!(step(&mut cq), Step::Empty);
    }
}
