//! Completion queues.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use adverb_sys::clock::clock;
use adverb_verbs::{
    ChannelId, Completion, CqSpec, Error, EventKind, EventsDelivered, Notify, QpNumber, Result,
    SrqId, Status, Token, ensure,
};

use super::fifo::Fifo;
use super::moderator::Moderator;
use super::notifier::Notifier;
use super::qp::QpIndex;
use crate::events::{EventQueue, Publisher};
use crate::limits::MAX_CQE;

pub struct Cq {
    entries: Fifo<Entry>,
    /// How many of those have been purged, and only keep their places.
    purged: usize,
    index: Index,
    capacity: u32,
    timestamps: bool,
    ignore_overrun: bool,
    overrun: bool,
    armed: Option<Notify>,
    /// The position after the last CQE that an event has covered, and after the last solicited one.
    announced_end: usize,
    solicited_end: usize,
    moderator: Option<Box<Moderator>>,
    channel: Option<Channel>,
    notifier: Notifier,
}

struct Channel {
    id: ChannelId,
    events: Publisher<Token>,
    token: Token,
}

/// Where the CQEs of each work queue are. Purging extends it over those that have come since, so it
/// costs a completion nothing, and destroying many QPs reads each CQE once.
#[derive(Default)]
struct Index {
    positions: BTreeMap<Producer, VecDeque<usize>>,
    end: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Producer {
    Sends(QpIndex),
    /// A receive queue, and the number of the QP that took from it.
    Receives(u32, u32),
}

#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub completion: Completion,
    pub frees: Slots,
}

/// The slots of a work queue that polling a completion frees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slots {
    /// All of a send queue's before this position.
    Send(QpIndex, u32),
    /// One of a receive queue's.
    Receive(SrqId),
}

impl Slots {
    /// What a purged CQE has. No receive queue has this handle.
    const PURGED: Self = Self::Receive(SrqId(u32::MAX));
}

impl Default for Slots {
    fn default() -> Self {
        Self::PURGED
    }
}

impl Cq {
    pub fn new(
        spec: &CqSpec,
        channel: Option<Arc<EventQueue<Token>>>,
        notifier: Notifier,
    ) -> Result<Self> {
        let capacity = grant_capacity(spec.capacity)?;
        let token = spec.token;
        Ok(Self {
            entries: Fifo::new(),
            purged: 0,
            index: Index::default(),
            capacity,
            timestamps: spec.timestamps,
            ignore_overrun: spec.ignore_overrun,
            overrun: false,
            armed: None,
            announced_end: 0,
            solicited_end: 0,
            moderator: None,
            channel: spec.channel.zip(channel).map(|(id, queue)| Channel {
                id,
                events: Publisher::new(queue),
                token,
            }),
            notifier,
        })
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    pub fn channel(&self) -> Option<ChannelId> {
        self.channel.as_ref().map(|channel| channel.id)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len() - self.purged
    }

    pub fn has_overrun(&self) -> bool {
        self.overrun
    }

    /// The error of a poll that finds nothing left in an overrun queue.
    #[inline]
    pub fn check_intact(&self) -> Result<()> {
        if self.overrun { Err(self.overrun_error()) } else { Ok(()) }
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<&Entry> {
        if self.purged != 0 {
            self.skip_purged();
        }
        self.entries.pop()
    }

    /// Removes the CQEs of a send queue.
    pub fn purge_sends(&mut self, qp: QpIndex) {
        self.purge(Producer::Sends(qp)..=Producer::Sends(qp));
    }

    /// Removes the CQEs of the receives that one QP, or any, took from a queue. Returns how many.
    pub fn purge_receives(&mut self, queue: SrqId, qp: Option<QpNumber>) -> u32 {
        let (first, last) = qp.map_or((0, u32::MAX), |qp| (qp.0, qp.0));
        self.purge(Producer::Receives(queue.0, first)..=Producer::Receives(queue.0, last))
    }

    pub fn arm(&mut self, notify: Notify) {
        self.armed = self.armed.max(Some(notify));
    }

    /// An event that was being held is raised now.
    pub(super) fn moderate(&mut self, moderator: Option<Moderator>) {
        let old = std::mem::replace(&mut self.moderator, moderator.map(Box::new));
        if old.is_some_and(|old| old.holds_event()) {
            self.announce();
        }
    }

    /// Raises an event that has been held until `now`. Returns whether it is moderated.
    pub(super) fn expire(&mut self, now: u64) -> bool {
        if self.moderator.as_mut().is_some_and(|moderator| moderator.expire(now)) {
            self.announce();
        }
        self.moderator.is_some()
    }

    /// Raises the event that it is armed for, if an unpolled CQE since its last event would have.
    ///
    /// A ConnectX does that. No NIC finishes a request as soon as this one, so a program may also
    /// arm just after it posts.
    pub fn announce_unpolled(&mut self) {
        let live = self.entries.positions();
        let end = if self.armed == Some(Notify::Next) { live.end } else { self.solicited_end };
        if end > self.announced_end.max(live.start) && self.len() != 0 {
            self.count_towards_event();
        }
    }

    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        let (granted, held) = (grant_capacity(capacity)?, self.len());
        ensure!(capacity as usize >= held, "the CQ holds {held} completions, more than {capacity}");
        self.capacity = granted;
        Ok(())
    }

    pub fn close(self) -> EventsDelivered {
        let completion = self.channel.map_or(0, |channel| channel.events.close());
        EventsDelivered { completion, ..self.notifier.close() }
    }

    /// Returns false if the entry is lost. A queue that ignores overruns grows instead, which the
    /// sizes of its work queues bound.
    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry, solicited: bool) -> bool {
        if self.overrun || self.entries.len() >= self.capacity as usize && self.is_full() {
            self.report_overrun();
            return false;
        }
        let timestamp = if self.timestamps { clock() } else { 0 };
        self.entries
            .push(Entry { completion: Completion { timestamp, ..entry.completion }, ..entry });
        let is_solicited = solicited || entry.completion.status != Status::Success;
        if is_solicited {
            self.solicited_end = self.entries.positions().end;
        }
        if self.armed.is_some_and(|notify| notify == Notify::Next || is_solicited) {
            self.count_towards_event();
        }
        true
    }

    #[cold]
    fn is_full(&self) -> bool {
        self.len() >= self.capacity as usize && !self.ignore_overrun
    }

    fn purge(&mut self, producers: RangeInclusive<Producer>) -> u32 {
        self.index.extend(&mut self.entries);
        let before = self.purged;
        for (_, positions) in self.index.positions.extract_if(producers, |_, _| true) {
            for position in positions {
                if let Some(entry) = self.entries.get_mut(position) {
                    entry.frees = Slots::PURGED;
                    self.purged += 1;
                }
            }
        }
        let count = (self.purged - before) as u32;
        if self.purged > self.len() {
            self.compact();
        }
        count
    }

    /// Removes the purged CQEs, which gives the others new positions.
    fn compact(&mut self) {
        let Range { start, end } = self.entries.positions();
        for mark in [&mut self.announced_end, &mut self.solicited_end] {
            let is_kept = |&at: &usize| {
                self.entries.get_mut(at).is_some_and(|entry| entry.frees != Slots::PURGED)
            };
            *mark = end + (start..*mark).filter(is_kept).count();
        }
        self.entries.retain(|entry| entry.frees != Slots::PURGED);
        (self.purged, self.index) = Default::default();
    }

    #[cold]
    fn skip_purged(&mut self) {
        while self.entries.pop_if(|entry| entry.frees == Slots::PURGED).is_some() {
            self.purged -= 1;
        }
    }

    #[inline(never)]
    fn count_towards_event(&mut self) {
        if self.moderator.as_mut().is_none_or(|moderator| moderator.count()) {
            self.announce();
        }
    }

    fn announce(&mut self) {
        (self.armed, self.announced_end) = (None, self.entries.positions().end);
        if let Some(channel) = &mut self.channel {
            channel.events.publish(channel.token);
        }
    }

    #[cold]
    fn report_overrun(&mut self) {
        if !std::mem::replace(&mut self.overrun, true) {
            log::warn!("{}", self.overrun_error());
            self.notifier.raise(EventKind::CqError);
        }
    }

    #[cold]
    fn overrun_error(&self) -> Error {
        let reason = format!(
            "a CQ of {} entries overran: poll it sooner, or create it larger",
            self.capacity
        );
        Error::new(libc::EOVERFLOW, reason)
    }
}

impl Index {
    fn extend(&mut self, entries: &mut Fifo<Entry>) {
        let live = entries.positions();
        if self.end <= live.start {
            self.positions.clear();
        }
        for position in self.end.max(live.start)..live.end {
            let Some(entry) = entries.get_mut(position) else { continue };
            let producer = match entry.frees {
                Slots::Send(qp, _) => Producer::Sends(qp),
                Slots::Receive(queue) => Producer::Receives(queue.0, entry.completion.qp.0),
            };
            let positions = self.positions.entry(producer).or_default();
            while positions.pop_front_if(|polled| *polled < live.start).is_some() {}
            positions.push_back(position);
        }
        self.end = live.end;
    }
}

/// Hardware rounds up like this, and programs that ask for too little have come to rely on it.
fn grant_capacity(asked: u32) -> Result<u32> {
    ensure!((1..=MAX_CQE).contains(&asked), "cqe is {asked}, but must be from 1 to {MAX_CQE}");
    Ok((asked + 1).next_power_of_two() - 1)
}

#[cfg(test)]
mod tests {
    use adverb_verbs::Subject;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn purging_removes_exactly_one_producers_cqes(
            steps in prop::collection::vec((0..12u8, 0..6u32), 0..400),
        ) {
            let events = Arc::new(EventQueue::new().unwrap());
            let spec = CqSpec { capacity: 15, ..CqSpec::default() };
            let mut cq = Cq::new(&spec, None, Notifier::new(&events, Subject::Cq(Token(0)))).unwrap();
            let mut model = VecDeque::new();
            for (id, (step, qp)) in (0..).zip(steps) {
                let (queue, is_send) = (SrqId(qp % 2), step % 2 == 0);
                let before = model.len();
                match step {
                    0 => {
                        cq.purge_sends(QpIndex(qp));
                        model.retain(|&(_, other, sends)| (other, sends) != (qp, true));
                    }
                    1 | 2 => {
                        let count = cq.purge_receives(queue, (step == 1).then_some(QpNumber(qp)));
                        let spared = |other: u32| if step == 1 { other != qp } else { other % 2 != queue.0 };
                        model.retain(|&(_, other, sends)| sends || spared(other));
                        prop_assert_eq!(count as usize, before - model.len());
                    }
                    _ if step == 3 || before == 15 => {
                        let polled = cq.pop().map(|entry| entry.completion.id);
                        prop_assert_eq!(polled, model.pop_front().map(|(id, ..)| id));
                    }
                    _ => {
                        let frees = if is_send { Slots::Send(QpIndex(qp), 0) } else { Slots::Receive(queue) };
                        let completion = Completion { id, qp: QpNumber(qp), ..Completion::default() };
                        let is_kept = cq.push(Entry { completion, frees }, false);
                        prop_assert!(is_kept);
                        model.push_back((id, qp, is_send));
                    }
                }
                prop_assert_eq!(cq.len(), model.len());
            }
        }
    }
}
