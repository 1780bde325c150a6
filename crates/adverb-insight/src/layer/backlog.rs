//! Completions that the device has yielded, but the program has not seen.

use std::collections::VecDeque;

use adverb_verbs::provider::CompletionQueue;
use adverb_verbs::{Completion, CqSpec, QpNumber, Result};
use fastrand::Rng;

use super::request::is_send;

/// How far a completion may overtake those of other work queues.
const WINDOW: usize = 16;

pub struct Backlog {
    entries: VecDeque<Completion>,
    /// What only a strict queue has.
    strict: Option<Strict>,
    /// Whether any queue pair's receives have been sent here.
    pub takes_receives: bool,
}

struct Strict {
    dice: Rng,
    /// The entries that the program asked for.
    capacity: u32,
    watches_overrun: bool,
}

impl Backlog {
    /// It is strict if it has dice.
    pub fn new(spec: &CqSpec, dice: Option<Rng>) -> Self {
        let (capacity, watches_overrun) = (spec.capacity, !spec.ignore_overrun);
        let strict = dice.map(|dice| Strict { dice, capacity, watches_overrun });
        Self { entries: VecDeque::new(), strict, takes_receives: false }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Its size, if that is not the device's to say.
    pub fn capacity(&self) -> Option<u32> {
        self.strict.as_ref().map(|strict| strict.capacity)
    }

    pub fn resized(&mut self, capacity: u32) {
        self.strict.iter_mut().for_each(|strict| strict.capacity = capacity);
    }

    /// Takes from the device what a poll for `limit` needs. A strict queue takes all that it should
    /// have room for, to choose from, and one more to see whether it would have overrun.
    pub fn fill(&mut self, device: &dyn CompletionQueue, limit: usize) -> Result<()> {
        let room = self.capacity().map_or(limit, |capacity| capacity as usize + 1);
        let wanted = room.saturating_sub(self.len());
        let polled = device.poll(wanted, &mut |completion| self.entries.push_back(*completion));
        let len = self.len();
        if let Some(strict) = &mut self.strict
            && len > strict.capacity as usize
            && std::mem::take(&mut strict.watches_overrun)
        {
            log::warn!(
                "strict: a CQ that was created with cqe {} held more completions than that: on a \
                 NIC that grants no more, it overruns",
                strict.capacity
            );
        }
        if len == 0 { polled.map(drop) } else { Ok(()) }
    }

    /// Whether to give a receive the chance to overtake the sends that have completed.
    pub fn should_linger(&mut self) -> bool {
        self.takes_receives
            && self.awaits_receive()
            && self.strict.as_mut().is_some_and(|strict| strict.dice.u8(..4) == 0)
    }

    pub fn awaits_receive(&self) -> bool {
        (1..WINDOW).contains(&self.len()) && self.entries.iter().all(is_send)
    }

    /// The oldest completion. A strict queue gives the oldest of any one work queue, which is all
    /// the order that verbs promises.
    pub fn next(&mut self) -> Option<Completion> {
        let mut index = 0;
        if let (Some(strict), len @ 2..) = (&mut self.strict, self.entries.len()) {
            let queue = |completion: &Completion| (completion.qp, is_send(completion));
            let chosen = queue(&self.entries[strict.dice.usize(..len.min(WINDOW))]);
            index = self.entries.iter().position(|completion| queue(completion) == chosen)?;
        }
        self.entries.remove(index)
    }

    /// Drops the completions of a queue pair that is reset or destroyed.
    pub fn forget(&mut self, qp: QpNumber) {
        self.entries.retain(|completion| completion.qp != qp);
    }
}
