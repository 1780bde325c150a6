//! Posting a list to any work queue.

use std::sync::Arc;

use adverb_sys::fork::Generation;
use adverb_sys::lock::{Guard, Lock};
use adverb_uverbs::{Channel, Queue};
use adverb_verbs::{Batch, Error, PostError, QpState, Refusal, Result};

use super::WorkQueue;

/// A work queue, with the state that this side last gave its owner.
pub(super) struct Poster<Q> {
    locked: Lock<(Q, QpState)>,
    generation: Generation,
    channel: Arc<dyn Channel>,
    is_model: bool,
    name: Queue,
}

/// A locked work queue, which takes a list one request at a time.
pub struct Appender<'a, Q> {
    queue: &'a mut Q,
    state: QpState,
    has_written: bool,
}

impl<Q: WorkQueue> Appender<'_, Q> {
    /// Checks a request, and encodes it behind the others.
    ///
    /// # Safety
    ///
    /// Its memory must be as posting requires.
    #[inline(always)]
    pub unsafe fn append(&mut self, request: &Q::Request<'_>) -> Result<()> {
        admit(self.queue, request, self.state, 0)?;
        // SAFETY: it was just admitted, and the rest is the caller's promise.
        unsafe { self.queue.write(request) };
        self.has_written = true;
        Ok(())
    }
}

impl<Q: WorkQueue> Poster<Q> {
    pub(super) fn new(queue: Q, state: QpState, channel: &Arc<dyn Channel>, name: Queue) -> Self {
        Self {
            locked: Lock::new((queue, state)),
            generation: Generation::current(),
            channel: channel.clone(),
            is_model: channel.is_model(),
            name,
        }
    }

    /// Refuses a forked child, which shares its parent's doorbells, and may find the lock held.
    #[inline(always)]
    pub(super) fn lock(&self) -> Result<Guard<'_, (Q, QpState)>> {
        self.generation.check().map(|()| self.locked.lock())
    }

    /// # Safety
    ///
    /// The memory of the requests must be as posting requires.
    #[inline(always)]
    pub(super) unsafe fn post(
        &self,
        requests: &[Q::Request<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        let (queue, state) = &mut *self.lock()?;
        let [request] = requests else {
            // SAFETY: the caller's promise.
            return unsafe { self.post_list(queue, *state, requests, batch) };
        };
        // SAFETY: the caller's promise.
        if unsafe { queue.post_short(request, *state) } {
            if self.is_model {
                self.run_model();
            }
            return Ok(());
        }
        admit(queue, request, *state, 0).map_err(|error| refuse::<Q>(error, *state, batch))?;
        // SAFETY: it was just admitted, and the rest is the caller's promise.
        unsafe { queue.write(request) };
        Ok(self.ring(queue)?)
    }

    /// Announces what `fill` appends, even if it then fails.
    #[inline(always)]
    pub(super) fn append(
        &self,
        fill: impl FnOnce(&mut Appender<'_, Q>) -> Result<()>,
    ) -> Result<()> {
        let (queue, state) = &mut *self.lock()?;
        let mut appender = Appender { queue, state: *state, has_written: false };
        if let Err(error) = fill(&mut appender) {
            adverb_verbs::cold_path();
            return if appender.has_written {
                self.ring(queue).and(Err(error))
            } else {
                Err(error)
            };
        }
        if appender.has_written { self.ring(queue) } else { Ok(()) }
    }

    #[inline(never)]
    unsafe fn post_list(
        &self,
        queue: &mut Q,
        state: QpState,
        requests: &[Q::Request<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        let admit = |taken, (index, request)| {
            admit(queue, request, state, taken)
                .map_err(|error| PostError { index, error: refuse::<Q>(error, state, batch) })
        };
        let refusal = requests.iter().enumerate().try_fold(0, admit).err();
        let admitted = match (&refusal, batch) {
            (None, _) => requests,
            (Some(refusal), Batch::Prefix) => &requests[..refusal.index],
            (Some(_), Batch::Whole) => &[],
        };
        for request in admitted {
            // SAFETY: it was admitted, and the rest is the caller's promise.
            unsafe { queue.write(request) };
        }
        if !admitted.is_empty() {
            self.ring(queue).map_err(|error| PostError { index: 0, error })?;
        }
        refusal.map_or(Ok(()), Err)
    }

    #[inline(always)]
    fn ring(&self, queue: &mut Q) -> Result<()> {
        queue.ring(&*self.channel)?;
        if self.is_model {
            self.run_model();
        }
        Ok(())
    }

    #[inline(never)]
    fn run_model(&self) {
        self.channel.process(self.name);
    }
}

#[inline]
fn refuse<Q: WorkQueue>(error: Error, state: QpState, batch: Batch) -> Error {
    if batch == Batch::Whole { Q::batch_refusal(error, state) } else { error }
}

/// Checks a request that follows `taken` units of a batch, and returns how many are taken then.
#[inline(always)]
fn admit<Q: WorkQueue>(
    queue: &Q,
    request: &Q::Request<'_>,
    state: QpState,
    taken: u32,
) -> Result<u32> {
    queue.check(request, state)?;
    let taken = taken + queue.footprint(request, taken);
    if taken <= queue.room() { Ok(taken) } else { Err(Refusal::Full.into()) }
}
