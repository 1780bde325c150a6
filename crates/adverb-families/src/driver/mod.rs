//! What every driver shares: commands, locking, batches, events and safe destruction.
//!
//! A family implements [`Driver`] for its part of each command, [`WorkQueue`] to encode requests
//! and [`Completions`] to decode their ends. [`DriverContext`] makes a verbs context of those.

mod bare;
mod context;
mod cq;
mod creation;
mod dct;
mod directory;
mod events;
mod fast;
pub(crate) mod grant;
mod handles;
mod inline;
mod keys;
pub(crate) mod ledger;
mod object;
mod posting;
mod qp;
mod reader;
mod srq;
mod steering;
pub(crate) mod tags;

use std::sync::Arc;

use adverb_uverbs::abi::Command;
use adverb_uverbs::dma::Peek;
use adverb_uverbs::steering::{CreateWq, ModifyWq};
use adverb_uverbs::{Channel, abi};
use adverb_verbs::provider::DeviceMemory;
use adverb_verbs::{
    Completion, DeviceAttributes, Error, Memory, Notify, QpMask, QpNumber, QpSpec, QpState,
    RecvRequest, Result, RssSpec, SendRequest, SrqId, SrqNumber,
};
use bitflags::bitflags;
pub use context::DriverContext;
pub(crate) use context::foreign;
pub use cq::DriverCq;
pub use creation::Creation;
pub use directory::Directory;
pub use events::EventCount;
pub use fast::FastRegions;
pub(crate) use grant::Grant;
pub(crate) use handles::{Handle, Handles};
pub(crate) use inline::{inline_pieces, inline_words};
pub use keys::{Keys, KnownRegion, KnownWindow};
pub use posting::Appender;
pub use qp::DriverQp;
pub(crate) use srq::SrqTable;

bitflags! {
    /// What a driver and its device can do beyond the usual.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Extras: u16 {
        /// Completions can have timestamps.
        const TIMESTAMPS = 1 << 0;
        /// A completion queue can ignore overruns.
        const IGNORING_OVERRUN = 1 << 1;
        /// A queue pair can be spared its own multicast.
        const BLOCKING_OWN_MULTICAST = 1 << 2;
        /// A send queue can be held to a rate.
        const RATE_LIMITS = 1 << 3;
        /// The XRC transport.
        const XRC = 1 << 4;
        /// Raw packet queue pairs, flow rules and RSS.
        const RAW_PACKETS = 1 << 5;
        /// A completion queue can hold back its events.
        const MODERATION = 1 << 6;
        /// Regions whose pages are brought in as they are touched.
        const ON_DEMAND_PAGING = 1 << 7;
        /// Memory on the device.
        const DEVICE_MEMORY = 1 << 8;
    }
}

impl Extras {
    /// A device's attributes, less the features that are not among these.
    pub(crate) fn limit(self, all: DeviceAttributes) -> DeviceAttributes {
        let has_memory = self.contains(Self::DEVICE_MEMORY);
        DeviceAttributes {
            raw_packets: all.raw_packets.filter(|_| self.contains(Self::RAW_PACKETS)),
            on_demand: all.on_demand.filter(|_| self.contains(Self::ON_DEMAND_PAGING)),
            max_device_memory: if has_memory { all.max_device_memory } else { 0 },
            ..all
        }
    }

    /// Refuses a `feature` that is wanted, unless it is among these.
    pub(crate) fn check(self, feature: Self, is_wanted: bool) -> Result<()> {
        match (feature - self).iter_names().next().filter(|_| is_wanted) {
            None => Ok(()),
            Some(("XRC", _)) => Err(Error::unsupported("XRC")),
            Some((name, _)) => Err(Error::unsupported(&name.to_lowercase().replace('_', " "))),
        }
    }
}

/// The user-space half of a family's driver, with what it learnt when it opened the device.
#[allow(unused_variables, reason = "the optional parts name their arguments for the reader")]
pub trait Driver: Sized + Send + Sync + 'static {
    /// Its send queues.
    type SendQueue: for<'a> WorkQueue<Request<'a> = SendRequest<'a>>;
    /// Its receive queues, shared or not.
    type RecvQueue: for<'a> WorkQueue<Request<'a> = RecvRequest<'a>>;
    /// Its completion queues.
    type Completions: Completions;
    /// What its direct verbs add to a completion queue.
    type CqOptions: Default;
    /// What its direct verbs add to a queue pair.
    type QpOptions: Default;

    /// The attributes that the device lets a query ask for.
    const QUERY: QpMask = QpMask::from_bits_retain(u32::MAX);
    /// The number by which methods name its half in the kernel, if that registers file descriptors.
    const NUMBER: Option<u32> = None;
    /// What it can do beyond the usual. Flags then need [`Creation::lend_flagged`].
    const EXTRAS: Extras = Extras::empty();

    /// Makes the channel a context.
    fn open(channel: &dyn Channel) -> Result<(Self, abi::ContextCreated)>;

    /// Spells the version of a device's firmware. By default each of its low four bytes is a part.
    fn firmware(version: u64) -> String {
        let [a, b, c, d, ..] = version.to_le_bytes();
        format!("{a}.{b}.{c}.{d}")
    }

    /// What a failed completion's `vendor_error` means, where that says more than its status.
    fn explain(vendor_error: u32) -> Option<&'static str> {
        None
    }

    /// The attributes that a device claims, before its driver has taken any away.
    fn claimed(device: &abi::DeviceEx) -> DeviceAttributes {
        DeviceAttributes { firmware: Self::firmware(device.base.firmware), ..device.into() }
    }

    /// The device's features and limits.
    fn attributes(&self) -> DeviceAttributes;

    /// Allocates a protection domain, and returns its handle.
    fn alloc_pd(&self, channel: &dyn Channel) -> Result<u32> {
        channel.call(&abi::AllocPd {})
    }

    /// Registers or re-registers a region.
    ///
    /// # Safety
    ///
    /// As for [`Channel::execute`].
    unsafe fn lend_region<C: Command>(
        channel: &dyn Channel,
        request: &C,
        memory: &Memory,
    ) -> Result<C::Response> {
        // SAFETY: the caller's promise.
        unsafe { channel.register(request, &(), memory) }
    }

    /// Allocates zeroed device memory.
    fn alloc_device_memory(
        &self,
        channel: &Arc<dyn Channel>,
        length: u64,
    ) -> Result<Box<dyn DeviceMemory>> {
        Err(Error::unsupported("device memory"))
    }

    /// Where to record regions and windows, if its send queues bind them.
    fn keys(&self) -> Option<&Keys> {
        None
    }

    /// Where to record fast regions, if it can use a model's
    /// [kernel verbs](Channel::kernel_verbs).
    fn fast_regions(&self) -> Option<&FastRegions> {
        None
    }

    /// Creates an address handle, and returns the number that WQEs name it by. That becomes the low
    /// half of its [`AhId`](adverb_verbs::AhId).
    fn create_ah(&self, creation: &mut Creation<'_, abi::CreateAh>) -> Result<u16>;

    /// Takes note that the address handle with this number has been destroyed.
    fn forget_ah(&self, number: u16) {}

    /// Creates a completion queue.
    fn create_cq(
        &self,
        creation: &mut Creation<'_, abi::CreateCq>,
        events: EventCount,
        options: Self::CqOptions,
    ) -> Result<Self::Completions>;

    /// Creates a queue pair.
    fn create_qp(
        &self,
        creation: &mut Creation<'_, abi::CreateQp>,
        spec: &QpSpec,
        options: Self::QpOptions,
    ) -> Result<Queues<Self>>;

    /// Sets a queue pair's attributes.
    fn modify_qp(
        channel: &dyn Channel,
        request: &abi::ModifyQp,
        queue: &mut Self::SendQueue,
    ) -> Result<()> {
        channel.call(request)
    }

    /// Whether the device may give no flush CQEs when this queue pair is moved to ERR.
    fn must_flush(queue: &Self::SendQueue) -> bool {
        false
    }

    /// Creates a shared receive queue.
    fn create_srq(&self, creation: &mut Creation<'_, abi::CreateSrq>) -> Result<Self::RecvQueue> {
        Err(Error::unsupported("shared receive queues"))
    }

    /// Creates an XRC queue. Its completion queue lists its tracker under the number returned,
    /// which no queue pair can have.
    fn create_xrc_srq(
        &self,
        creation: &mut Creation<'_, abi::CreateXrcSrq>,
    ) -> Result<(Self::RecvQueue, QpNumber, <Self::Completions as Completions>::Tracker)> {
        Err(Error::unsupported("XRC"))
    }

    /// The device's number for a basic SRQ, if programs may ask for that.
    fn srq_number(&self, srq: SrqId) -> Option<SrqNumber> {
        None
    }

    /// Creates an XRC target, which has no queues.
    fn create_xrc_target(&self, creation: &mut Creation<'_, abi::CreateQp>) -> Result<()> {
        Err(Error::unsupported("XRC"))
    }

    /// Creates a DCT, and returns the tracker of its SRQ.
    fn create_dct(
        &self,
        creation: &mut Creation<'_, abi::CreateQp>,
        spec: &QpSpec,
        options: Self::QpOptions,
    ) -> Result<<Self::Completions as Completions>::Tracker> {
        Err(Error::unsupported("DC"))
    }

    /// Modifies a DCT, and returns the number that it has from RTR on.
    fn modify_dct(channel: &dyn Channel, request: &abi::ModifyQp) -> Result<QpNumber> {
        Err(Error::unsupported("DC"))
    }

    /// Creates a work queue, and returns its tracker too.
    fn create_wq(
        &self,
        creation: &mut Creation<'_, CreateWq>,
    ) -> Result<(Self::RecvQueue, <Self::Completions as Completions>::Tracker)> {
        Err(Error::unsupported("RSS"))
    }

    /// Sets a work queue's state.
    fn modify_wq(channel: &dyn Channel, request: &ModifyWq) -> Result<()> {
        channel.call(request)
    }

    /// Creates an RSS queue pair, which has no queues.
    fn create_rss_qp(
        &self,
        creation: &mut Creation<'_, abi::CreateQpEx>,
        spec: &RssSpec,
    ) -> Result<()> {
        Err(Error::unsupported("RSS"))
    }

    /// Reads the clock that stamps completions.
    fn clock(&self) -> Result<u64> {
        Err(Error::unsupported("reading its clock"))
    }

    /// Nanoseconds since the Unix epoch at a reading of that clock.
    fn wall_clock(&self, timestamp: u64) -> Result<u64> {
        Err(Error::unsupported("wall-clock timestamps"))
    }

    /// The `max_wr` and `max_sge` of a shared receive queue, if the kernel does not report them.
    fn srq_size(queue: &Self::RecvQueue) -> Option<(u32, u32)> {
        None
    }

    /// Changes a shared receive queue's size or limit.
    fn modify_srq(
        channel: &dyn Channel,
        request: &abi::ModifySrq,
        queue: &mut Self::RecvQueue,
    ) -> Result<()> {
        channel.call(request)
    }
}

/// The parts of a new queue pair.
pub struct Queues<D: Driver> {
    /// Its send queue.
    pub send: D::SendQueue,
    /// Its receive queue, unless it shares one.
    pub recv: Option<D::RecvQueue>,
    /// What its completion queues need to know of it.
    pub tracker: <D::Completions as Completions>::Tracker,
}

/// The producing end of a ring of WQEs.
///
/// Whatever can refuse a request is in [`check`](Self::check), which changes nothing. So a batch
/// needs no rollback, and the device never sees a WQE that is then withdrawn.
pub trait WorkQueue: Send + 'static {
    /// What is posted to it.
    type Request<'a>;

    /// Checks a request for a queue pair in `state`.
    fn check(&self, request: &Self::Request<'_>, state: QpState) -> Result<()>;

    /// What a refusal in `state` becomes, if it is of a batch that posts whole or not at all.
    #[inline]
    fn batch_refusal(refusal: Error, _state: QpState) -> Error {
        refusal
    }

    /// Takes note that its queue pair has been moved to `state`.
    fn enter(&mut self, _state: QpState) {}

    /// The room that a checked request takes with its padding, after `ahead` more has been taken.
    fn footprint(&self, _request: &Self::Request<'_>, _ahead: u32) -> u32 {
        1
    }

    /// How much room there is, in units of the queue's own choice.
    fn room(&self) -> u32;

    /// Encodes a request.
    ///
    /// # Safety
    ///
    /// It must have passed the check and must fit, and its memory must be as posting requires.
    unsafe fn write(&mut self, request: &Self::Request<'_>);

    /// Posts a lone request and rings the doorbell, if the family has a cheaper way for one such.
    /// Otherwise, or if the request would be refused, it does nothing and returns false.
    ///
    /// # Safety
    ///
    /// Its memory must be as posting requires.
    unsafe fn post_short(&mut self, _request: &Self::Request<'_>, _state: QpState) -> bool {
        false
    }

    /// Tells the device of what has been written.
    fn ring(&mut self, channel: &dyn Channel) -> Result<()>;

    /// Starts afresh, as the device has.
    fn reset(&mut self);

    /// Gives up what it has registered, once it is destroyed. A queue pair asks only its send queue.
    fn release(&mut self, _channel: &dyn Channel) {}
}

/// What came of a look at a completion queue's next CQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// There is none.
    Empty,
    /// It gave no completion, and another may follow.
    Skipped,
    /// It gave a completion.
    Delivered,
}

impl Step {
    /// Hands `sink` the completion of `qp` that a CQE gave, if it gave one.
    #[inline(always)]
    pub fn deliver(
        qp: QpNumber,
        completion: Option<Completion>,
        sink: impl FnOnce(&Completion),
    ) -> Self {
        let Some(completion) = completion else { return Self::Skipped };
        sink(&Completion { qp, ..completion });
        Self::Delivered
    }
}

/// The consuming end of a completion queue.
#[allow(unused_variables, reason = "the optional parts name their arguments for the reader")]
pub trait Completions: Send + 'static {
    /// What turns a queue pair's CQEs into completions, and frees its requests' room.
    type Tracker: Clone + Send + Sync;

    /// Whether it has a [`peek`](Self::peek), which spares an empty poll the lock and costs any
    /// other a few instructions. It then has one ring, and no completion without a CQE.
    const HAS_PEEK: bool = false;
    /// Whether an event may be all that the device says of a queue pair's failure. Taking that
    /// event then calls [`flush`](Self::flush).
    const FLUSHES_ON_EVENT: bool = false;

    /// Decodes one CQE, and hands its completion straight to `sink`. One of an unknown queue pair
    /// is skipped.
    fn step(&mut self, qps: &Directory<Self::Tracker>, sink: impl FnOnce(&Completion)) -> Step;

    /// The number under which the XRC SRQ is listed that the latest XRC completion came from.
    fn latest_xrc_srq(&self) -> QpNumber {
        QpNumber::default()
    }

    /// Tells the device of what has been decoded.
    fn acknowledge(&mut self);

    /// The peek of its ring.
    fn peek(&self) -> Peek {
        Peek::default()
    }

    /// Shows its peek the next CQE.
    #[inline]
    fn publish(&self) {}

    /// Whether it has some polls wait, and so needs the next two calls around each.
    fn stalls(&self) -> bool {
        false
    }

    /// Waits before a poll, if it should.
    fn stall(&mut self) {}

    /// Takes note that a poll for `limit` completions has found `count`.
    fn note_poll(&mut self, count: usize, limit: usize) {}

    /// Asks for an event.
    fn arm(&mut self, channel: &dyn Channel, notify: Notify) -> Result<()>;

    /// The arming that it has put off until its next event was taken, as one now has been.
    fn take_postponed(&mut self) -> Option<Notify> {
        None
    }

    /// Flushes a queue pair's sends, or else its receives, without the device. The queue pair is in
    /// ERR, and its CQEs have been decoded. See [`Driver::must_flush`].
    fn flush(&mut self, qp: QpNumber, tracker: &Self::Tracker, sends: bool) {}

    /// Takes note that a queue pair's send queue (0) or receive queue (1) has begun to complete
    /// here, or with a `change` of -1 has ceased to.
    fn count_user(&mut self, tracker: &Self::Tracker, queue: usize, change: i32) {}

    /// Takes note that a queue pair has been reset or destroyed, and its CQEs decoded.
    fn forget(&mut self, qp: QpNumber) {}

    /// Gives up what it has registered, once it is destroyed.
    fn release(&mut self, channel: &dyn Channel) {}

    /// Moves to a ring of another size, and returns the size granted. Calling `drain` keeps all
    /// that [`step`](Self::step) can decode, for later polls.
    fn resize(
        &mut self,
        channel: &dyn Channel,
        capacity: u32,
        drain: &mut dyn FnMut(&mut Self),
    ) -> Result<u32> {
        Err(Error::unsupported("resizing a CQ"))
    }
}
