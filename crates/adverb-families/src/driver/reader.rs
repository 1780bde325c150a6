//! Reading a completion queue's ring, under its lock.

use std::collections::VecDeque;

use adverb_uverbs::{Channel, Queue};
use adverb_verbs::{Completion, CqId, Notify, QpMask, QpNumber, QpState, Result};

use super::object::Object;
use super::{Completions, Directory, EventCount, Step};

pub(super) struct Reader<C: Completions> {
    pub(super) ring: C,
    /// Completions that had to leave the ring before they were polled, each with the number
    /// under which its QP or XRC SRQ is listed.
    backlog: VecDeque<(QpNumber, Completion)>,
    pub(super) qps: Directory<C::Tracker>,
    /// Whether the program reads the ring itself, so that nothing else may empty it.
    pub(super) is_exposed: bool,
    /// Whether there may be a backlog, polls are stalled, or a trace is being taken.
    is_slow: bool,
}

impl<C: Completions> Reader<C> {
    pub(super) fn new(ring: C) -> Self {
        let (backlog, qps) = (VecDeque::new(), Directory::new());
        Self { ring, backlog, qps, is_exposed: false, is_slow: true }
    }

    /// Moves to a ring of `capacity`, and returns the size that it was granted.
    pub(super) fn resize(&mut self, channel: &dyn Channel, capacity: u32) -> Result<u32> {
        self.is_slow = true;
        let Self { ring, backlog, qps, .. } = self;
        ring.resize(channel, capacity, &mut |ring| backlog.extend(decode_all(ring, qps)))
    }

    /// Drops the completions of a QP or XRC SRQ that the device has stopped. No CQE is left that
    /// could be mistaken for one of its later requests, or for its successor's.
    pub(super) fn purge(&mut self, qp: QpNumber) {
        self.drain();
        self.backlog.retain(|&(owner, _)| owner != qp);
        self.ring.forget(qp);
    }

    /// Flushes one queue of a QP in ERR, behind the completions that the device did give.
    pub(super) fn flush(&mut self, qp: QpNumber, sends: bool) {
        self.drain();
        self.qps.get(qp).inspect(|tracker| self.ring.flush(qp, tracker, sends));
    }

    /// Answers an event of the failure of `qp`, unless a reset has overtaken that. A later reset
    /// waits for the lock, and so undoes this.
    pub(super) fn flush_if_failed(&mut self, id: CqId, qp: &Object, number: QpNumber, sends: bool) {
        if qp.query_qp(QpMask::STATE).is_ok_and(|now| now.state == QpState::Error) {
            // A model has yet to write the CQEs from before the failure.
            qp.channel.process(Queue::Completion(id.0));
            self.flush(number, sends);
        }
    }

    fn drain(&mut self) {
        // It cannot see the backlog.
        self.ring.peek().suspend();
        self.is_slow = true;
        let before = self.backlog.len();
        if !self.is_exposed {
            self.backlog.extend(decode_all(&mut self.ring, &self.qps));
        }
        if self.backlog.len() != before {
            self.ring.acknowledge();
        }
    }

    /// A model must see the doorbell under the lock, before another thread's poll overwrites it.
    pub(super) fn arm(&mut self, channel: &dyn Channel, id: CqId, notify: Notify) -> Result<()> {
        self.ring.arm(channel, notify).map(|()| channel.process(Queue::Completion(id.0)))
    }

    pub(super) fn take_event(&mut self, events: &EventCount, channel: &dyn Channel, id: CqId) {
        events.add_one();
        if let Some(notify) = self.ring.take_postponed() {
            // Whatever could refuse it did so when it was asked for.
            let _ = self.arm(channel, id, notify);
        }
    }

    /// A model is run only when the ring runs out. A program that is behind then slows its senders,
    /// and does not run out of receives.
    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        cq: &Object,
        limit: usize,
        mut sink: impl FnMut(usize, &Completion),
    ) -> usize {
        if self.is_slow {
            adverb_verbs::cold_path();
            return self.poll_slowly(cq, limit, sink);
        }
        let count = self.poll_ring(limit, &mut sink);
        if count < limit && cq.is_model { self.poll_model(cq, count, limit, sink) } else { count }
    }

    #[inline(never)]
    pub(super) fn poll_slowly(
        &mut self,
        cq: &Object,
        limit: usize,
        mut sink: impl FnMut(usize, &Completion),
    ) -> usize {
        let count = limit.min(self.backlog.len());
        self.backlog
            .drain(..count)
            .enumerate()
            .for_each(|(at, (_, completion))| sink(at, &completion));
        // Under a trace every poll first runs the model, so that no doorbell is overwritten unseen.
        self.is_slow =
            !self.backlog.is_empty() || self.ring.stalls() || log::log_enabled!(log::Level::Trace);
        if !self.backlog.is_empty() {
            return count;
        }
        self.ring.stall();
        cq.channel.process(Queue::Completion(cq.handle));
        let count = self.poll_on(count, limit, sink);
        self.ring.note_poll(count, limit);
        count
    }

    #[inline(never)]
    fn poll_model(
        &mut self,
        cq: &Object,
        count: usize,
        limit: usize,
        sink: impl FnMut(usize, &Completion),
    ) -> usize {
        // A shared doorbell may have been in use when the ring was last read.
        self.ring.acknowledge();
        cq.channel.process(Queue::Completion(cq.handle));
        self.poll_on(count, limit, sink)
    }

    /// Goes on with a poll that has `count` completions so far.
    #[inline(always)]
    fn poll_on(
        &mut self,
        count: usize,
        limit: usize,
        mut sink: impl FnMut(usize, &Completion),
    ) -> usize {
        count + self.poll_ring(limit - count, |at, completion| sink(count + at, completion))
    }

    #[inline(always)]
    fn poll_ring(&mut self, limit: usize, mut sink: impl FnMut(usize, &Completion)) -> usize {
        let mut count = 0;
        while count < limit {
            match self.ring.step(
                &self.qps,
                #[inline(always)]
                |completion| sink(count, completion),
            ) {
                Step::Delivered => {}
                Step::Skipped => {
                    let Some(completion) = next(&mut self.ring, &self.qps) else { break };
                    sink(count, &completion);
                }
                Step::Empty => break,
            }
            count += 1;
        }
        if count != 0 {
            self.ring.acknowledge();
        }
        self.ring.publish();
        count
    }
}

/// Decodes CQEs until one gives a completion.
#[inline(never)]
fn next<C: Completions>(ring: &mut C, qps: &Directory<C::Tracker>) -> Option<Completion> {
    let mut found = None;
    while ring.step(qps, |completion| found = Some(*completion)) == Step::Skipped {}
    found
}

/// Empties a ring, and names the owner of each completion. That of an XRC receive has the target
/// as its `qp`, which is not listed.
fn decode_all<C: Completions>(
    ring: &mut C,
    qps: &Directory<C::Tracker>,
) -> impl Iterator<Item = (QpNumber, Completion)> {
    std::iter::from_fn(|| {
        let completion = next(ring, qps)?;
        let is_listed = qps.get(completion.qp).is_some();
        Some((if is_listed { completion.qp } else { ring.latest_xrc_srq() }, completion))
    })
}
