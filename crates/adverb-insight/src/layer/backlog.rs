//! Completions that the device has yielded, but the program has not seen.

use std::collections::VecDeque;

use adverb_verbs::provider::CompletionQueue;
use adverb_verbs::{Completion, CqSpec, QpNumber, Result, SrqId};
use fastrand::Rng;
use slab::Slab;

use super::request::is_send;

/// How far a completion may overtake those of other work queues.
const WINDOW: usize = 16;
/// The top half of the id that the device sees for a receive of an XRC SRQ.
const XRC_MARK: u64 = 0xad7e_7ec5 << 32;

pub struct Backlog {
    cqes: VecDeque<Completion>,
    /// The SRQ and the program's id of each unpolled XRC receive. Its completion names only the
    /// XRC target, which serves many SRQs, so the device gets an index into this as the id.
    xrc_receives: Slab<(SrqId, u64)>,
    /// What only a strict queue has.
    strict: Option<Strict>,
    /// Whether any queue pair's receives have been sent here.
    pub takes_receives: bool,
}

struct Strict {
    dice: Rng,
    /// The CQEs that the program asked for.
    capacity: u32,
    watches_overrun: bool,
}

impl Backlog {
    /// It is strict if it has dice.
    pub fn new(spec: &CqSpec, dice: Option<Rng>) -> Self {
        let (capacity, watches_overrun) = (spec.capacity, !spec.ignore_overrun);
        let strict = dice.map(|dice| Strict { dice, capacity, watches_overrun });
        Self { cqes: VecDeque::new(), xrc_receives: Slab::new(), strict, takes_receives: false }
    }

    pub fn len(&self) -> usize {
        self.cqes.len()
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
        let polled = device.poll(wanted, &mut |completion| self.cqes.push_back(*completion));
        let len = self.len();
        if let Some(strict) = &mut self.strict
            && len > strict.capacity as usize
            && std::mem::take(&mut strict.watches_overrun)
        {
            adverb_sys::tally::finding(format_args!(
                "a CQ that was created with cqe {} held more completions than that: on a \
                 NIC that grants no more, it overruns",
                strict.capacity
            ));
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
        (1..WINDOW).contains(&self.len()) && self.cqes.iter().all(is_send)
    }

    /// The oldest completion. A strict queue gives the oldest of any one work queue, which is all
    /// the order that verbs promises.
    pub fn next(&mut self) -> Option<Completion> {
        let mut index = 0;
        if let (Some(strict), len @ 2..) = (&mut self.strict, self.cqes.len()) {
            let queue = |completion: &Completion| (completion.qp, is_send(completion));
            let chosen = queue(&self.cqes[strict.dice.usize(..len.min(WINDOW))]);
            index = self.cqes.iter().position(|completion| queue(completion) == chosen)?;
        }
        let completion = self.cqes.remove(index)?;
        Some(Completion { id: self.untrack(completion.id), ..completion })
    }

    /// Records a receive of an XRC SRQ, and returns the id to post it with.
    pub fn track(&mut self, srq: SrqId, id: u64) -> u64 {
        XRC_MARK | self.xrc_receives.insert((srq, id)) as u64
    }

    /// Undoes [`track`](Self::track), and returns the program's id. Other ids pass unchanged.
    pub fn untrack(&mut self, id: u64) -> u64 {
        self.xrc_receives.try_remove(xrc_index(id)).map_or(id, |(_, own)| own)
    }

    /// Drops the completions of a queue pair that is reset or destroyed.
    pub fn forget(&mut self, qp: QpNumber) {
        self.cqes.retain(|completion| completion.qp != qp);
    }

    /// Drops the completions of an XRC SRQ that is destroyed.
    pub fn forget_srq(&mut self, srq: SrqId) {
        let owner = |id| self.xrc_receives.get(xrc_index(id)).map(|&(owner, _)| owner);
        self.cqes.retain(|completion| owner(completion.id) != Some(srq));
        self.xrc_receives.retain(|_, (owner, _)| *owner != srq);
    }
}

/// For an id without the mark, this is too large to be an index.
fn xrc_index(id: u64) -> usize {
    (id ^ XRC_MARK) as usize
}
