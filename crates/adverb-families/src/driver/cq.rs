//! Completion queues.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use adverb_sys::lock::Lock;
use adverb_uverbs::dma::Peek;
use adverb_uverbs::{Queue, abi};
use adverb_verbs::provider::CompletionQueue;
use adverb_verbs::{Completion, CqId, CqSpec, EventsDelivered, Moderation, Notify, Result};

use super::context::Cqs;
use super::events::Listeners;
use super::object::Object;
use super::reader::Reader;
use super::{Completions, Creation, Driver, DriverContext, EventCount, Extras};

/// A completion queue of the family `D`.
pub struct DriverCq<D: Driver> {
    reader: Arc<Lock<Reader<D::Completions>>>,
    peek: Peek,
    object: Object,
    capacity: AtomicU32,
    spec: CqSpec,
    cqs: Arc<Cqs<D>>,
    listeners: Arc<Listeners>,
}

impl<D: Driver> DriverCq<D> {
    /// Polls, and tells `sink` each completion's place among those of this call. The `limit` is a
    /// function so that a constant one is compiled in.
    #[inline(always)]
    pub fn poll_into(
        &self,
        limit: impl Fn() -> usize,
        sink: impl FnMut(usize, &Completion),
    ) -> Result<usize> {
        self.object.generation.check()?;
        if !D::Completions::HAS_PEEK {
            return Ok(self.reader.lock().poll(&self.object, limit(), sink));
        }
        Ok(match (self.peek.is_quiet(), self.object.is_model) {
            (true, false) => 0,
            (true, true) => self.poll_quiet_model(limit, sink),
            (false, _) => self.poll_apart(limit, sink),
        })
    }

    /// This keeps the registers that decoding needs out of an empty poll.
    #[inline(never)]
    fn poll_apart(&self, limit: impl Fn() -> usize, sink: impl FnMut(usize, &Completion)) -> usize {
        self.reader.lock().poll(&self.object, limit(), sink)
    }

    /// A model's ring stays quiet until the model is run.
    #[inline(never)]
    fn poll_quiet_model(
        &self,
        limit: impl Fn() -> usize,
        sink: impl FnMut(usize, &Completion),
    ) -> usize {
        self.reader.lock().poll_slowly(&self.object, limit(), sink)
    }

    /// Looks at the family's own part.
    pub fn inspect<T>(&self, look: impl FnOnce(&D::Completions) -> T) -> T {
        look(&self.reader.lock().ring)
    }

    /// The same, for a program that will read and arm the ring itself.
    pub(crate) fn expose<T>(&self, look: impl FnOnce(&D::Completions) -> T) -> T {
        let mut reader = self.reader.lock();
        reader.is_exposed = true;
        self.object.channel.watch(Queue::Completion(self.object.handle));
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
        let peek = ring.peek();
        let reader = Arc::new(Lock::new(Reader::new(ring)));
        context.cqs.lock().insert(id, reader.clone());
        if let Some(channel) = spec.channel {
            let (reader, device) = (reader.clone(), context.channel.clone());
            let listener = move || reader.lock().take_event(&events, &*device, id);
            context.listeners.add(channel, spec.token, id, Box::new(listener));
        }
        Ok(Self {
            reader,
            peek,
            object: Object::new(&context.channel, "CQ", id.0),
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
        self.poll_into(|| limit, |_, completion| sink(completion))
    }

    fn arm(&self, notify: Notify) -> Result<()> {
        let channel = self.object.channel()?;
        self.reader.lock().arm(channel, self.id(), notify)
    }

    fn moderate(&self, Moderation { count, period }: Moderation) -> Result<()> {
        D::EXTRAS.check(Extras::MODERATION, true)?;
        let (handle, mask) = (self.object.handle, abi::CQ_MODERATE);
        self.object.channel()?.call(&abi::ModifyCq { handle, mask, count, period, reserved: 0 })
    }

    fn resize(&self, capacity: u32) -> Result<()> {
        let (channel, mut reader) = (self.object.channel()?, self.reader.lock());
        self.capacity.store(reader.resize(channel, capacity)?, Ordering::Relaxed);
        Ok(())
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        self.object.channel()?;
        // The handle may be given out again at once, so it leaves the table in the same step.
        let mut cqs = self.cqs.lock();
        let request = abi::DestroyCq { handle: self.object.handle, reserved: 0 };
        let destroyed = self.object.destroy(&request)?;
        cqs.remove(&self.id());
        self.reader.lock().ring.release(&*self.object.channel);
        if let Some(channel) = self.spec.channel {
            self.listeners.remove(channel, self.spec.token, self.id());
        }
        Ok(EventsDelivered {
            completion: destroyed.completion_events,
            asynchronous: destroyed.async_events,
        })
    }
}
