//! Completion queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use adverb_nic::Lock;
use adverb_uverbs::dma::Lookout;
use adverb_uverbs::{Queue, abi};
use adverb_verbs::provider::CompletionQueue;
use adverb_verbs::{Completion, CqId, CqSpec, EventsDelivered, Notify, QpNumber, Result};

use super::context::{Cqs, Line};
use super::events::Listeners;
use super::object::Object;
use super::{Completions, Creation, Directory, Driver, DriverContext, EventCount, Extras, Step};

/// A completion queue of the family `D`.
pub struct DriverCq<D: Driver> {
    reader: Arc<Lock<Reader<D::Completions>>>,
    lookout: Lookout,
    object: Object,
    capacity: AtomicU32,
    spec: CqSpec,
    cqs: Arc<Cqs<D>>,
    listeners: Arc<Listeners>,
}

/// What a completion queue's lock guards.
pub(super) struct Reader<C: Completions> {
    ring: C,
    /// Completions that had to leave the ring before they were polled.
    backlog: VecDeque<Completion>,
    pub(super) qps: Directory<C::Tracker>,
    /// Whether the program reads the ring itself, so that nothing else may empty it.
    is_exposed: bool,
    /// Whether there may be a backlog, or a trace is being taken.
    needs_care: bool,
}

impl<C: Completions> Reader<C> {
    /// Drops the completions of a queue pair that the device has stopped. No entry is left that
    /// could be mistaken for one of its later requests, or for its successor's.
    pub(super) fn purge(&mut self, qp: QpNumber) {
        self.drain();
        self.backlog.retain(|completion| completion.qp != qp);
        self.ring.forget(qp);
    }

    /// The same for an XRC queue that has been destroyed, which is listed as `alias`.
    pub(super) fn remove_xrc(&mut self, alias: QpNumber) {
        self.drain();
        self.backlog.retain(|completion| completion.detail != alias.0);
        self.qps.remove(alias);
    }

    fn drain(&mut self) {
        // It cannot see the backlog.
        self.ring.lookout().suspend();
        self.needs_care = true;
        let before = self.backlog.len();
        if !self.is_exposed {
            self.backlog.extend(std::iter::from_fn(|| self.ring.next(&self.qps)));
        }
        if self.backlog.len() != before {
            self.ring.acknowledge();
        }
    }

    /// A model must see the doorbell under the lock, before another thread's poll overwrites it.
    fn arm(&mut self, line: &Line, id: CqId, notify: Notify) -> Result<()> {
        self.ring.arm(&*line.channel, notify).map(|()| line.turn(Queue::Completion(id.0)))
    }

    fn take_event(&mut self, events: &EventCount, line: &Line, id: CqId) {
        events.add_one();
        if let Some(notify) = self.ring.take_postponed() {
            // Whatever could refuse it did so when it was asked for.
            let _ = self.arm(line, id, notify);
        }
    }

    /// A model gets its turn only when the ring runs out. A program that is behind then slows its
    /// senders, and does not run out of receives.
    #[inline(always)]
    fn poll(
        &mut self,
        cq: &Object,
        limit: usize,
        mut sink: impl FnMut(usize, &Completion),
    ) -> usize {
        if self.needs_care {
            std::hint::cold_path();
            return self.poll_with_care(cq, limit, sink);
        }
        let count = self.poll_ring(limit, &mut sink);
        if count < limit && cq.line.takes_turns() {
            self.poll_after_turn(cq, count, limit, sink)
        } else {
            count
        }
    }

    #[inline(never)]
    fn poll_with_care(
        &mut self,
        cq: &Object,
        limit: usize,
        mut sink: impl FnMut(usize, &Completion),
    ) -> usize {
        let count = limit.min(self.backlog.len());
        self.backlog.drain(..count).enumerate().for_each(|(at, completion)| sink(at, &completion));
        // Under a trace every poll starts with a turn, so that no doorbell is overwritten unseen.
        self.needs_care = !self.backlog.is_empty() || log::log_enabled!(log::Level::Trace);
        if !self.backlog.is_empty() {
            return count;
        }
        cq.line.turn(Queue::Completion(cq.handle));
        self.poll_on(count, limit, sink)
    }

    #[inline(never)]
    fn poll_after_turn(
        &mut self,
        cq: &Object,
        count: usize,
        limit: usize,
        sink: impl FnMut(usize, &Completion),
    ) -> usize {
        // A shared doorbell may have been in use when the ring was last read.
        self.ring.acknowledge();
        cq.line.turn(Queue::Completion(cq.handle));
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
                Step::Skipped if let Some(completion) = self.ring.next(&self.qps) => {
                    sink(count, &completion);
                }
                _ => break,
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

impl<D: Driver> DriverCq<D> {
    /// Polls, and tells `sink` each completion's place among those of this call. The `limit` is a
    /// function so that a constant one is compiled in.
    #[inline(always)]
    pub fn poll_into(
        &self,
        limit: impl Fn() -> usize,
        sink: impl FnMut(usize, &Completion),
    ) -> usize {
        if !D::Completions::HAS_LOOKOUT {
            return self.reader.lock().poll(&self.object, limit(), sink);
        }
        match (self.lookout.is_quiet(), self.object.line.takes_turns()) {
            (true, false) => 0,
            (true, true) => self.poll_quiet_model(limit, sink),
            (false, _) => self.poll_apart(limit, sink),
        }
    }

    /// This keeps the registers that decoding needs out of an empty poll.
    #[inline(never)]
    fn poll_apart(&self, limit: impl Fn() -> usize, sink: impl FnMut(usize, &Completion)) -> usize {
        self.reader.lock().poll(&self.object, limit(), sink)
    }

    /// A model's ring stays quiet until it gets a turn.
    #[inline(never)]
    fn poll_quiet_model(
        &self,
        limit: impl Fn() -> usize,
        sink: impl FnMut(usize, &Completion),
    ) -> usize {
        self.reader.lock().poll_with_care(&self.object, limit(), sink)
    }

    /// Looks at the family's own part.
    pub fn inspect<T>(&self, look: impl FnOnce(&D::Completions) -> T) -> T {
        look(&self.reader.lock().ring)
    }

    /// The same, for a program that will read and arm the ring itself.
    pub(crate) fn expose<T>(&self, look: impl FnOnce(&D::Completions) -> T) -> T {
        let mut reader = self.reader.lock();
        reader.is_exposed = true;
        self.object.line.channel.watch(Queue::Completion(self.object.handle));
        look(&reader.ring)
    }

    pub(super) fn create(
        context: &DriverContext<D>,
        spec: &CqSpec,
        options: D::CqOptions,
    ) -> Result<Self> {
        D::EXTRAS.check(Extras::TIMESTAMPS, spec.timestamps)?;
        D::EXTRAS.check(Extras::IGNORING_OVERRUN, spec.ignore_overrun)?;

        let events = EventCount::default();
        let (created, ring) = Creation::run(
            context.channel(),
            creation(spec),
            |creation| {
                creation.flags = (abi::CQ_TIMESTAMPS * u32::from(spec.timestamps))
                    | (abi::CQ_IGNORES_OVERRUN * u32::from(spec.ignore_overrun));
                context.driver.create_cq(creation, events.clone(), options)
            },
            |created| abi::DestroyCq { handle: created.handle, reserved: 0 },
        )?;
        let id = CqId(created.handle);
        let (backlog, qps, lookout) = (VecDeque::new(), Directory::new(), ring.lookout());
        let reader =
            Arc::new(Lock::new(Reader { ring, backlog, qps, is_exposed: false, needs_care: true }));
        context.cqs.lock().insert(id, reader.clone());
        if let Some(channel) = spec.channel {
            let (reader, line) = (reader.clone(), context.line.clone());
            let listener = move || reader.lock().take_event(&events, &line, id);
            context.listeners.add(channel, spec.token, id, Box::new(listener));
        }
        Ok(Self {
            reader,
            lookout,
            object: Object::new(&context.line, "CQ", id.0),
            capacity: created.capacity.into(),
            spec: *spec,

            cqs: context.cqs.clone(),
            listeners: context.listeners.clone(),
        })
    }
}

/// The command that creates a completion queue.
fn creation(spec: &CqSpec) -> abi::CreateCq {
    abi::CreateCq {
        token: spec.token.0,
        capacity: spec.capacity,
        vector: spec.vector,
        channel: spec.channel.map_or(-1, |channel| channel.0.cast_signed()),
        reserved: 0,
    }
}

impl<D: Driver> CompletionQueue for DriverCq<D> {
    fn id(&self) -> CqId {
        CqId(self.object.handle)
    }

    fn capacity(&self) -> u32 {
        self.capacity.load(Ordering::Relaxed)
    }

    fn poll(&self, limit: usize, sink: &mut dyn FnMut(&Completion)) -> Result<usize> {
        Ok(self.poll_into(|| limit, |_, completion| sink(completion)))
    }

    fn arm(&self, notify: Notify) -> Result<()> {
        let mut reader = self.reader.lock();
        self.object.channel()?;
        reader.arm(&self.object.line, self.id(), notify)
    }

    fn resize(&self, capacity: u32) -> Result<()> {
        let mut reader = self.reader.lock();
        let channel = self.object.channel()?;
        reader.needs_care = true;
        let Reader { ring, backlog, qps, .. } = &mut *reader;
        let mut drain =
            |ring: &mut D::Completions| backlog.extend(std::iter::from_fn(|| ring.next(qps)));
        self.capacity.store(ring.resize(channel, capacity, &mut drain)?, Ordering::Relaxed);
        Ok(())
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        // The handle may be given out again at once, so it leaves the table in the same step.
        let mut cqs = self.cqs.lock();
        let request = abi::DestroyCq { handle: self.object.handle, reserved: 0 };
        let destroyed = self.object.destroy(&request)?;
        cqs.remove(&self.id());
        self.reader.lock().ring.release(&*self.object.line.channel);
        if let Some(channel) = self.spec.channel {
            self.listeners.remove(channel, self.spec.token, self.id());
        }
        Ok(EventsDelivered {
            completion: destroyed.completion_events,
            asynchronous: destroyed.async_events,
        })
    }
}
