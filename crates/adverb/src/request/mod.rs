//! Requests, and the queues that take them.

mod local;
mod queue;
mod slots;

pub(crate) use local::Flaw;
pub use local::{Sink, Source};
pub(crate) use queue::{ReceiveQueue, ReceiveTarget, SendQueue};

use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};

use adverb_verbs::{
    Access, Destination, Immediate, Key, Operation, QpType, SendFlags, SendRequest, Sge, SrqNumber,
};

use self::local::{Local, Owning};
use crate::{
    Connected, Datagram, FastRegion, Reliable, Remote, Result, Route, Srd, Transport, Window, Xrc,
};

/// A request for the send queue of a [`Qp<T>`](crate::Qp). It can only be built if transport `T`
/// has the operation.
///
/// Its id is zero, and it is signaled, unless it is told otherwise.
#[must_use = "a request does nothing until it is posted"]
#[derive(Debug)]
pub struct Request<'a, T> {
    pub(crate) work: Owning<Work<'a>>,
    transport: PhantomData<T>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Work<'a> {
    id: u64,
    operation: Operation,
    flags: SendFlags,
    local: Local<'a>,
    /// The most bytes that the peer's memory has room for.
    reach: u64,
    destination: Destination,
    route: Option<&'a Route>,
}

/// A request for a receive queue. Any [`Sink`] converts to one, with an id of zero.
#[must_use = "a receive does nothing until it is posted"]
#[derive(Debug)]
pub struct Receive<'a>(pub(crate) Owning<Landing<'a>>);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Landing<'a> {
    id: u64,
    local: Local<'a>,
}

impl<'a, T: Transport> Request<'a, T> {
    /// Sets the id that its completion carries.
    #[inline]
    pub fn id(mut self, id: u64) -> Self {
        self.work.plain.id = id;
        self
    }

    /// Spares the device a completion. The request still comes back, but only along with the next
    /// signaled one of its queue. The request that fills a queue is always signaled, and so is
    /// any of [`Srd`], whose completions say nothing of each other.
    #[inline]
    pub fn unsignaled(mut self) -> Self {
        self.work.plain.flags.set(SendFlags::SIGNALED, T::KIND == QpType::Srd);
        self
    }

    /// Wakes a receiver that [waits](crate::CqOptions::wake_on) only for solicited completions.
    #[inline]
    pub fn solicited(mut self) -> Self {
        self.work.plain.flags.insert(SendFlags::SOLICITED);
        self
    }

    /// A request as the device sees it, for memory that the caller manages.
    ///
    /// # Safety
    ///
    /// The SGEs of an inline request must be readable memory. The memory of any other belongs to
    /// the device until the request has come back, or its queue pair has been dropped. An address
    /// handle that it names must last as long.
    #[inline]
    pub unsafe fn raw(request: SendRequest<'a>) -> Self {
        let SendRequest { id, operation, flags, sges, destination } = request;
        let mut raw = Self::new(operation, Local::Raw(sges).borrowed()).id(id);
        (raw.work.plain.flags, raw.work.plain.destination) = (flags, destination);
        if flags.contains(SendFlags::SIGNALED) { raw } else { raw.unsignaled() }
    }

    #[inline]
    fn new(operation: Operation, Owning { buffer, plain: local }: Owning<Local<'a>>) -> Self {
        let mut flags = SendFlags::SIGNALED;
        flags.set(SendFlags::INLINE, matches!(local, Local::Inline(_)));
        let (reach, destination) = (u64::MAX, Destination::Connected);
        let plain = Work { id: 0, operation, flags, local, reach, destination, route: None };
        Self { work: Owning { buffer, plain }, transport: PhantomData }
    }

    #[inline]
    fn reaching(mut self, remote: Remote) -> Self {
        self.work.plain.reach = remote.len;
        self
    }
}

impl<'a, T: Connected> Request<'a, T> {
    /// Sends `source` to the peer's next receive.
    #[inline]
    pub fn send(source: impl Source<'a>) -> Self {
        Self::new(Operation::Send, source.into_local())
    }

    /// Sends, with a value for the peer's completion.
    #[inline]
    pub fn send_with_immediate(source: impl Source<'a>, immediate: u32) -> Self {
        Self::new(
            Operation::SendWithImmediate(Immediate::from_value(immediate)),
            source.into_local(),
        )
    }

    /// Sends, and revokes the peer's type 2 window or fast region that has `key`.
    #[inline]
    pub fn send_with_invalidate(source: impl Source<'a>, key: Key) -> Self {
        Self::new(Operation::SendWithInvalidate(key), source.into_local())
    }

    /// Writes `source` to the start of `target`. Its last bytes land last.
    #[inline]
    pub fn write(source: impl Source<'a>, target: Remote) -> Self {
        Self::new(Operation::Write(target.start()), source.into_local()).reaching(target)
    }

    /// Writes, and then completes the peer's next receive with `immediate`.
    #[inline]
    pub fn write_with_immediate(source: impl Source<'a>, target: Remote, immediate: u32) -> Self {
        let operation =
            Operation::WriteWithImmediate(target.start(), Immediate::from_value(immediate));
        Self::new(operation, source.into_local()).reaching(target)
    }

    /// Gives `window` a new [`remote`](Window::remote), which grants `access` to `range` of its
    /// region. An empty range revokes a type 1 window. A type 2 window serves only this queue
    /// pair, and must be [invalidated](Self::invalidate) before it is bound again.
    ///
    /// # Panics
    ///
    /// If `range` is not within the region.
    #[track_caller]
    pub fn bind(window: &'a mut Window, range: impl RangeBounds<usize>, access: Access) -> Self {
        let bind = window.rebind(range, access);
        Self::new(Operation::Bind(bind), Local::Part(window.region().part(..0)).borrowed())
    }

    /// Gives `region` a new [`remote`](Window::remote), which grants `access` to `ranges` of the
    /// region that it was made from, joined in this order. Each range but the first must start a
    /// page, and each but the last must end one. It completes as a bind does, and must be
    /// [invalidated](Self::invalidate) before it is registered again.
    ///
    /// # Panics
    ///
    /// If a range is not within the region.
    #[track_caller]
    pub fn register(
        region: &mut FastRegion,
        ranges: impl IntoIterator<Item = Range<usize>>,
        access: Access,
    ) -> Result<Self> {
        Ok(Self::new(Operation::Bind(region.stage(ranges, access)?), Local::NONE))
    }

    /// Revokes a type 2 window, or a fast region.
    pub fn invalidate(window: &Window) -> Self {
        Self::new(Operation::LocalInvalidate(window.remote().key), Local::NONE)
    }
}

impl<'a, T: Reliable> Request<'a, T> {
    /// Fills `sink` from the start of `origin`.
    #[inline]
    pub fn read(sink: impl Sink<'a>, origin: Remote) -> Self {
        Self::new(Operation::Read(origin.start()), sink.into_local()).reaching(origin)
    }

    /// Fills all that `sink` was last [registered](Self::register) for from the start of `origin`,
    /// and then invalidates it. That registration needs [`Access::LOCAL_WRITE`].
    pub fn read_and_invalidate(sink: &'a FastRegion, origin: Remote) -> Self {
        let local = Local::Fast(sink.pages(), sink.local_key()).borrowed();
        Self::new(Operation::ReadWithInvalidate(origin.start()), local).reaching(origin)
    }

    /// Adds to the aligned word at `word`, and puts what it held in the 8 bytes of `sink`.
    #[inline]
    pub fn fetch_add(sink: impl Sink<'a>, word: Remote, add: u64) -> Self {
        Self::new(Operation::FetchAdd { target: word.start(), add }, sink.into_local())
            .reaching(word)
    }

    /// Stores `swap` in the aligned word at `word` if that holds `compare`, and puts what it held
    /// in the 8 bytes of `sink`.
    #[inline]
    pub fn compare_swap(sink: impl Sink<'a>, word: Remote, compare: u64, swap: u64) -> Self {
        let operation = Operation::CompareSwap { target: word.start(), compare, swap };
        Self::new(operation, sink.into_local()).reaching(word)
    }

    /// Stores `value` in the aligned word at `word`, in one step.
    #[inline]
    pub fn atomic_write(word: Remote, value: u64) -> Self {
        let operation = Operation::AtomicWrite { target: word.start(), value };
        Self::new(operation, Local::NONE).reaching(word)
    }

    /// Holds it back until the reads and atomics before it have finished.
    #[inline]
    pub fn fenced(mut self) -> Self {
        self.work.plain.flags.insert(SendFlags::FENCE);
        self
    }
}

impl<'a, T: Datagram> Request<'a, T> {
    /// Sends `source` along `route`. On [`Ud`](crate::Ud) it holds at most one MTU.
    #[inline]
    pub fn datagram(source: impl Source<'a>, route: &'a Route) -> Self {
        Self::new(Operation::Send, source.into_local()).along(route)
    }

    /// Sends a datagram, with a value for the peer's completion.
    #[inline]
    pub fn datagram_with_immediate(
        source: impl Source<'a>,
        route: &'a Route,
        immediate: u32,
    ) -> Self {
        Self::new(
            Operation::SendWithImmediate(Immediate::from_value(immediate)),
            source.into_local(),
        )
        .along(route)
    }

    #[inline]
    fn along(mut self, route: &'a Route) -> Self {
        (self.work.plain.destination, self.work.plain.route) = (route.destination, Some(route));
        self
    }
}

impl<'a> Request<'a, Srd> {
    /// Writes `source` to the start of `target`, at the end of `route`.
    #[inline]
    pub fn write_to(source: impl Source<'a>, target: Remote, route: &'a Route) -> Self {
        Self::new(Operation::Write(target.start()), source.into_local())
            .reaching(target)
            .along(route)
    }

    /// Writes, and then completes the peer's next receive with `immediate`.
    #[inline]
    pub fn write_to_with_immediate(
        source: impl Source<'a>,
        target: Remote,
        route: &'a Route,
        immediate: u32,
    ) -> Self {
        let operation =
            Operation::WriteWithImmediate(target.start(), Immediate::from_value(immediate));
        Self::new(operation, source.into_local()).reaching(target).along(route)
    }

    /// Fills `sink` from the start of `origin`, at the end of `route`.
    #[inline]
    pub fn read_from(sink: impl Sink<'a>, origin: Remote, route: &'a Route) -> Self {
        Self::new(Operation::Read(origin.start()), sink.into_local()).reaching(origin).along(route)
    }
}

impl Request<'_, Xrc> {
    /// Names the peer's shared receive queue, which every request but a bind or an invalidation
    /// must.
    #[inline]
    pub fn to(mut self, queue: SrqNumber) -> Self {
        self.work.plain.destination = Destination::Xrc(queue);
        self
    }
}

impl<'a> Receive<'a> {
    /// A receive into `sink`.
    #[inline]
    pub fn new(sink: impl Sink<'a>) -> Self {
        Self::with(sink.into_local())
    }

    /// A receive with no memory: for an empty message, or the immediate of a write.
    #[inline]
    pub fn empty() -> Self {
        Self::with(Local::NONE)
    }

    /// A receive into memory that the caller manages.
    ///
    /// # Safety
    ///
    /// The memory belongs to the device until the receive has come back, or its queue has been
    /// destroyed.
    #[inline]
    pub unsafe fn raw(entries: &'a [Sge]) -> Self {
        Self::with(Local::Raw(entries).borrowed())
    }

    /// Sets the id that its completion carries.
    #[inline]
    pub fn id(mut self, id: u64) -> Self {
        self.0.plain.id = id;
        self
    }

    #[inline]
    fn with(Owning { buffer, plain: local }: Owning<Local<'a>>) -> Self {
        Self(Owning { buffer, plain: Landing { id: 0, local } })
    }
}

impl<'a, S: Sink<'a>> From<S> for Receive<'a> {
    #[inline]
    fn from(sink: S) -> Self {
        Self::new(sink)
    }
}
