//! What adverb's own models and layers need of a device, beyond verbs.
//!
//! A model turns WQEs into requests for the software NIC, and the layer behind `--strict` and
//! `--fault` holds requests back. Both need things that no verb can say, so those are here and not
//! in [`provider`](crate::provider). This is no part of the public API.

use crate::{AddressVector, Key, RecvRequest, Result, SendRequest, Sge, Status};

/// An operation that only the seam offers. It concerns no peer, and completes in its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Internal {
    /// Succeeds, and does nothing.
    Nop,
    /// Fails with this status, and so ends its queue pair as any failure would.
    Fail(Status),
}

/// What a driver sends in place of [`Internal::Fail`], which no WQE can express. Every device
/// fails it, since no region has the key.
pub const INVALID_SGE: Sge = Sge { address: 0, length: 1, key: Key(0) };

/// A request, as the seam takes it.
#[derive(Clone, Copy, Debug)]
pub struct Work<'a> {
    /// Its operation may be [`Internal`].
    pub request: SendRequest<'a>,
    /// The path of a request whose WQE holds that itself. Its address handle is then ignored,
    /// and it leaves by its queue pair's port.
    pub path: Option<&'a AddressVector>,
}

impl<'a> From<SendRequest<'a>> for Work<'a> {
    #[inline]
    fn from(request: SendRequest<'a>) -> Self {
        Self { request, path: None }
    }
}

/// When a submitted request starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// At once, with any that were deferred.
    Now,
    /// By the next [`QueuePair::start`] at the latest. That costs less than starting each.
    Deferred,
}

/// The seam of a queue pair that has a send queue.
pub trait QueuePair {
    /// Makes the checks of a post, except that for room, and posts nothing.
    fn validate(&self, work: &Work<'_>) -> Result<()>;

    /// Posts one request.
    ///
    /// # Safety
    ///
    /// As for [`post_send`](crate::provider::QueuePair::post_send).
    unsafe fn submit(&self, work: &Work<'_>, start: Start) -> Result<()>;

    /// Starts the requests that were deferred.
    fn start(&self) {}

    /// Offers `sink` each whole message of up to `limit` bytes, and at most [`MAX_SHORT_MESSAGE`].
    /// One that it takes completes its receive as usual, but leaves the buffers untouched.
    fn divert_short_messages(&self, _limit: u32, _sink: Box<ShortMessageSink>) {}
}

/// The longest message that can be [diverted](QueuePair::divert_short_messages).
pub const MAX_SHORT_MESSAGE: usize = 64;

/// Gets a receive and its message, and returns whether it has taken that. It must not call the
/// device.
pub type ShortMessageSink = dyn Fn(&RecvRequest<'_>, &[u8]) -> bool + Send;

/// Counts the completion channels that a model's driver has open. It must not call the device.
pub type ChannelCounter = dyn Fn() -> u32 + Send;

/// The seam of the software NIC's completion channel.
pub trait CompletionChannel {
    /// Has reports count it as the channels that `counter` finds, and not as one.
    fn stand_for(&self, counter: Box<ChannelCounter>);

    /// Runs `work`, after which the caller takes every event. The file WQE then need not show the
    /// events that `work` raises, which saves waking a thread that sleeps on it.
    fn without_wakeups(&self, work: &mut dyn FnMut());

    /// Drives the NIC for a moment, since that may bring an event sooner than sleeping would.
    ///
    /// The file WQE may not show the events that come meanwhile. For those it calls `take`, which
    /// must take them, and return whether the thread's wait is over.
    fn busy_wait(&self, take: &mut dyn FnMut() -> bool);
}
