//! Send queues.

use adverb_sys::room::Room;
use adverb_sys::span::Span;
use adverb_verbs::{
    AddressVector, Destination, Error, Failure, Key, Operation, Operations, PdId, QKey,
    QpCapacities, QpNumber, QpType, Refusal, RemoteAddress, Result, Segmentation, SendFlags,
    SendRequest, Sge, Status,
};
use zerocopy::FromZeros;

use super::grant::AccessError;
use super::keys::Keys;

/// UCX's fence after a put reads from this place, and ignores the bytes. UCX has a real key for that
/// only through a ConnectX's firmware; elsewhere it sends its own mark for "no key", which names no
/// region here either. The read goes as an empty one, which needs no key and orders as well.
const UCX_FLUSH: RemoteAddress = RemoteAddress { address: 0, key: Key(0xff) };
const UCX_FLUSH_LENGTH: u64 = 8;

/// A ring of WQEs, and the rules for when the next may start.
///
/// A position counts WQEs, and wraps. In ring order the cursors are `retired`, `completed`, `sent`
/// and `posted`. A transport reads them, and moves them only by reporting what it has done.
pub struct SendQueue {
    wqes: Box<[Wqe]>,
    /// Each slot's SGEs, inline bytes, path and TSO header.
    lists: Reserve<Sge>,
    inline: Reserve<u8>,
    paths: Box<[AddressVector]>,
    headers: Box<[u8]>,
    max_header: u16,
    takes_ucx_flush: bool,
    max_sge: usize,
    max_inline: usize,
    capacity: u32,
    /// Before this, slots are free: the program has polled a CQE at or after them.
    retired: u32,
    /// Before this, WQEs have finished.
    completed: u32,
    /// Before this, WQEs have been handed whole to the transport.
    sent: u32,
    posted: u32,
    /// In SQD, the first WQE that must not start.
    drain_at: Option<u32>,
    /// The bytes of the WQE at `sent` that the transport has taken.
    offset: u32,
    /// The reads and atomics that await their responses.
    fetching: u8,
    /// Where its first datagram was for, and whether any has been for somewhere else.
    first_destination: Option<u64>,
    fans_out: bool,
}

/// A request, as it waits in the queue.
#[derive(Clone, Copy)]
pub struct Wqe {
    pub id: u64,
    pub operation: Operation,
    pub destination: Destination,
    pub length: u64,
    /// `INLINE` is set only if the bytes were copied, and `SIGNALED` whenever it is signaled.
    pub flags: SendFlags,
    sge_count: u8,
    /// Its SGE, if it has just one.
    only: Sge,
}

impl Wqe {
    /// Among the `flags` of a read: it invalidates the key of its first SGE when it succeeds.
    pub(super) const INVALIDATES: SendFlags = SendFlags::from_bits_retain(1 << 7);

    /// Whether its SGEs receive the response.
    #[inline]
    pub fn fetches(&self) -> bool {
        Operations::FETCHING.contains(self.operation.kind())
    }

    /// Whether it takes one of the responder's resources for reads and atomics.
    #[inline]
    pub fn needs_resource(&self) -> bool {
        (Operations::FETCHING | Operations::ATOMIC_WRITE).contains(self.operation.kind())
    }

    /// Checks it against the longest message, or for a datagram the MTU.
    #[inline(always)]
    pub fn check_length(&self, limit: u32) -> Result<(), Box<Failure>> {
        if self.length > limit.into() { Err(self.too_long(limit)) } else { Ok(()) }
    }

    #[cold]
    fn too_long(&self, limit: u32) -> Box<Failure> {
        let reason = match (self.destination, self.length) {
            (Destination::Datagram { .. }, length) => {
                format!("the datagram has {length} bytes, but the MTU is {limit}")
            }
            (_, length) => format!("the message has {length} bytes, but the port allows {limit}"),
        };
        Box::new(Failure { status: Status::LocalLength, reason })
    }

    /// The queue pair that a datagram is for, and the Q_Key that it names.
    #[inline]
    pub fn recipient(&self) -> (QpNumber, QKey) {
        match self.destination {
            Destination::Datagram { qp, qkey, .. } => (QpNumber(qp.0 & 0xff_ffff), qkey),
            _ => Default::default(),
        }
    }
}

/// How a QP's WQEs may overlap its reads and atomics.
#[derive(Clone, Copy)]
pub(super) struct Ordering {
    /// How many of those may be outstanding.
    pub read_depth: u8,
    /// Whether every other WQE waits for them, as if it were fenced.
    pub implicit_fence: bool,
}

impl SendQueue {
    pub fn new(
        kind: QpType,
        capacities: &QpCapacities,
        max_header: u16,
        takes_ucx_flush: bool,
    ) -> Result<Self> {
        let slots = capacities.max_send_wr.next_power_of_two() as usize;
        let (max_sge, max_inline) =
            (capacities.max_send_sge as usize, capacities.max_inline_data as usize);
        let (operation, destination, flags) =
            (Operation::Send, Destination::Connected, SendFlags::empty());
        let only = Sge::default();
        let blank = Wqe { id: 0, operation, destination, length: 0, flags, sge_count: 0, only };
        let full =
            || Error::exhausted(format!("there is no memory for a send queue of {slots} requests"));
        // Zeros take no memory until they are used.
        let headers = <[u8]>::new_box_zeroed_with_elems(slots * usize::from(max_header));
        let paths = if kind.is_datagram() || kind == QpType::Dci { slots } else { 0 };
        Ok(Self {
            wqes: filled(blank, slots).ok_or_else(full)?,
            lists: Reserve::new(slots * max_sge).ok_or_else(full)?,
            inline: Reserve::new(slots * max_inline).ok_or_else(full)?,
            paths: filled(AddressVector::default(), paths).ok_or_else(full)?,
            headers: headers.map_err(|_| full())?,
            max_header,
            takes_ucx_flush,
            max_sge,
            max_inline,
            capacity: capacities.max_send_wr,
            retired: 0,
            completed: 0,
            sent: 0,
            posted: 0,
            drain_at: None,
            offset: 0,
            fetching: 0,
            first_destination: None,
            fans_out: false,
        })
    }

    /// WQEs whose slots are not yet free.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.posted.wrapping_sub(self.retired)
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.outstanding() == self.capacity
    }

    /// Why a full queue refuses. That is routine, unless no completion will ever free a slot.
    #[cold]
    pub fn full_error(&self) -> Error {
        let mut requests = (0..self.capacity).map(|i| self.wqe(self.retired.wrapping_add(i)));
        if requests.any(|request| request.flags.contains(SendFlags::SIGNALED)) {
            return Refusal::Full.into();
        }
        let reason = format!(
            "the send queue is full for good: max_send_wr is {0}, and all {0} outstanding requests \
             are unsignaled; set IBV_SEND_SIGNALED on some, and poll their completions",
            self.capacity
        );
        Error::new(libc::ENOMEM, reason)
    }

    /// Adds a request that has been checked, to a queue that is not full.
    ///
    /// # Safety
    ///
    /// If `flags` has `INLINE`, the SGEs must be readable memory. So must a TSO header.
    #[inline(always)]
    pub(super) unsafe fn push(
        &mut self,
        request: &SendRequest<'_>,
        flags: SendFlags,
        length: u64,
    ) -> Result<(), Refusal> {
        let slot = self.slot(self.posted);
        let mut sge_count = 0;
        if flags.contains(SendFlags::INLINE) {
            let mut room = Span::from(self.inline.part(slot * self.max_inline, length as usize));
            for sge in request.sges {
                let (piece, rest) = room.split_at(sge.length as usize);
                // SAFETY: by this function's contract.
                piece.copy_from(unsafe { Span::new(sge.address as usize, piece.len()) });
                room = rest;
            }
        } else {
            match request.sges {
                [only] => self.wqes[slot].only = *only,
                list => self.lists.part(slot * self.max_sge, list.len()).copy_from_slice(list),
            }
            sge_count = request.sges.len() as u8;
        }
        // Field by field, or the compiler builds it on the stack first.
        let stored = &mut self.wqes[slot];
        (stored.id, stored.length, stored.flags, stored.sge_count) =
            (request.id, length, flags, sge_count);
        stored.destination = request.destination;
        match request.operation {
            Operation::Send => stored.operation = Operation::Send,
            Operation::Read(UCX_FLUSH) if length == UCX_FLUSH_LENGTH && self.takes_ucx_flush => {
                (stored.operation, stored.length, stored.sge_count) = (request.operation, 0, 0);
            }
            _ => {
                stored.operation = request.operation;
                if let Operation::Tso(cut) = &request.operation {
                    // SAFETY: by this function's contract.
                    unsafe { self.keep_header(cut) }?;
                }
            }
        }
        self.posted = self.posted.wrapping_add(1);
        Ok(())
    }

    /// # Safety
    ///
    /// The header must be readable memory.
    #[inline(never)]
    unsafe fn keep_header(&mut self, cut: &Segmentation) -> Result<(), Refusal> {
        cut.check(self.max_header)?;
        let room = self.header(self.posted, cut);
        // SAFETY: by this function's contract.
        room.copy_from(unsafe { Span::new(cut.header as usize, room.len()) });
        Ok(())
    }

    /// The header of a request that is cut into segments.
    pub fn header(&mut self, position: u32, cut: &Segmentation) -> Span<'_> {
        let start = self.slot(position) * usize::from(self.max_header);
        Span::from(&mut self.headers[start..][..cut.header_length.into()])
    }

    /// Records the QP number, or the MAC address, that a datagram is for.
    #[inline]
    pub fn note_destination(&mut self, destination: u64) {
        self.fans_out |= *self.first_destination.get_or_insert(destination) != destination;
    }

    /// Whether its datagrams have had more than one destination.
    pub fn fans_out(&self) -> bool {
        self.fans_out
    }

    /// Records the path of the request about to be pushed, whose handle may then be destroyed.
    #[inline]
    pub(super) fn set_next_path(&mut self, path: &AddressVector) {
        self.paths[self.slot(self.posted)] = *path;
    }

    #[inline]
    pub fn wqe(&self, position: u32) -> &Wqe {
        &self.wqes[self.slot(position)]
    }

    #[inline(always)]
    pub fn sges(&self, position: u32) -> &[Sge] {
        match self.wqe(position) {
            Wqe { sge_count: 1, only, .. } => std::slice::from_ref(only),
            Wqe { sge_count: 0, .. } => &[],
            request => {
                &self.lists.0[self.slot(position) * self.max_sge..][..request.sge_count.into()]
            }
        }
    }

    #[inline]
    pub fn path(&self, position: u32) -> &AddressVector {
        &self.paths[self.slot(position)]
    }

    /// The bytes of an inline request.
    #[inline(always)]
    pub fn inline(&mut self, position: u32) -> Option<Span<'_>> {
        let (request, start) = (self.wqe(position), self.slot(position) * self.max_inline);
        let (inline, len) = (request.flags.contains(SendFlags::INLINE), request.length as usize);
        if inline { Some(Span::from(self.inline.part(start, len))) } else { None }
    }

    /// Fills `into` with the payload of the next WQE, from `offset` on.
    #[inline(always)]
    pub fn gather<'a>(
        &mut self,
        keys: &Keys,
        pd: PdId,
        offset: usize,
        into: impl Into<Room<'a>>,
    ) -> Result<(), AccessError> {
        self.gather_at(self.sent, keys, pd, offset, into)
    }

    /// The same for the WQE at any position.
    #[inline(always)]
    pub fn gather_at<'a>(
        &mut self,
        position: u32,
        keys: &Keys,
        pd: PdId,
        offset: usize,
        into: impl Into<Room<'a>>,
    ) -> Result<(), AccessError> {
        let into = into.into();
        match self.inline(position) {
            Some(bytes) => into.span.copy_from(bytes.part(offset, into.span.len())),
            None => keys.gather(pd, self.sges(position), offset, into)?,
        }
        Ok(())
    }

    /// The WQE that is next to be handed to the transport.
    #[inline]
    pub fn next(&self) -> &Wqe {
        self.wqe(self.sent)
    }

    /// The oldest WQE that has not finished.
    #[inline]
    pub fn oldest(&self) -> &Wqe {
        self.wqe(self.completed)
    }

    /// The position of [`next`](Self::next).
    #[inline]
    pub fn sent(&self) -> u32 {
        self.sent
    }

    /// The position of [`oldest`](Self::oldest).
    #[inline]
    pub fn completed(&self) -> u32 {
        self.completed
    }

    /// The bytes of the next WQE that the transport has taken.
    #[inline]
    pub fn offset(&self) -> u32 {
        self.offset
    }

    /// Whether the transport has taken part of the next WQE.
    #[inline]
    pub fn is_midway(&self) -> bool {
        self.offset != 0
    }

    /// How many reads and atomics await their responses.
    #[inline]
    pub fn fetching(&self) -> u8 {
        self.fetching
    }

    /// How many WQEs have been handed whole to the transport, and have not finished.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.sent.wrapping_sub(self.completed)
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.completed == self.sent
    }

    /// Whether every WQE that was posted has finished.
    pub fn is_finished(&self) -> bool {
        self.completed == self.posted
    }

    /// How many WQEs wait for the transport. In SQD, those that are held back do not count.
    #[inline]
    pub fn unsent(&self) -> u32 {
        self.drain_at.unwrap_or(self.posted).wrapping_sub(self.sent)
    }

    /// Whether there is a next WQE, and those before it let it go on.
    #[inline(always)]
    pub(super) fn may_start(&self, ordering: impl FnOnce() -> Ordering) -> bool {
        if self.unsent() == 0 {
            return false;
        }
        let wqe = self.next();
        // A bind or an invalidation completes as it runs, and completions come in order.
        if wqe.operation.is_local() {
            return self.is_idle();
        }
        self.fetching == 0 || self.may_pass_fetches(wqe, ordering())
    }

    fn may_pass_fetches(&self, wqe: &Wqe, ordering: Ordering) -> bool {
        let is_fenced =
            wqe.flags.contains(SendFlags::FENCE) || ordering.implicit_fence && !wqe.fetches();
        // A read that goes in parts does not wait at its own fence for the earlier ones.
        let waits = is_fenced && !self.is_midway();
        !(waits || wqe.needs_resource() && self.fetching >= ordering.read_depth)
    }

    /// The transport has taken `len` more bytes of the next WQE, and not its last.
    #[inline]
    pub fn advance(&mut self, len: u32) {
        self.offset += len;
    }

    /// The transport has taken all of the next WQE.
    #[inline]
    pub fn mark_sent(&mut self) {
        (self.sent, self.offset) = (self.sent.wrapping_add(1), 0);
    }

    /// The transport has sent a read or an atomic.
    #[inline]
    pub fn begin_fetch(&mut self) {
        self.fetching += 1;
    }

    /// All of the response to one has come.
    #[inline]
    pub fn end_fetch(&mut self) {
        self.fetching -= 1;
    }

    /// Takes back all that the transport has, so that the oldest WQE is next.
    pub fn rewind(&mut self) {
        (self.sent, self.offset, self.fetching) = (self.completed, 0, 0);
    }

    /// Finishes the oldest WQE.
    #[inline]
    pub(super) fn mark_completed(&mut self) {
        self.completed = self.completed.wrapping_add(1);
    }

    /// Frees the slots before `position`.
    #[inline]
    pub fn retire(&mut self, position: u32) {
        self.retired = position;
    }

    /// Takes back the last `count` WQEs that were pushed, which have not started.
    pub(super) fn unpush(&mut self, count: usize) {
        self.posted = self.posted.wrapping_sub(count as u32);
    }

    /// Holds back every WQE that has not started.
    pub(super) fn start_draining(&mut self) {
        self.drain_at = Some(self.sent.wrapping_add(self.is_midway().into()));
    }

    pub(super) fn stop_draining(&mut self) {
        self.drain_at = None;
    }

    pub(super) fn is_draining(&self) -> bool {
        self.drain_at.is_some_and(|end| end != self.completed)
    }

    /// Keeps every WQE from the transport, so that all can be flushed.
    pub(super) fn abandon(&mut self) {
        (self.sent, self.drain_at, self.offset, self.fetching) = (self.posted, None, 0, 0);
    }

    pub(super) fn clear(&mut self) {
        (self.retired, self.completed, self.posted) = (0, 0, 0);
        (self.first_destination, self.fans_out) = (None, false);
        self.abandon();
    }

    #[inline]
    fn slot(&self, position: u32) -> usize {
        position as usize & (self.wqes.len() - 1)
    }
}

/// Room that is set aside at once, but takes memory only as far as it has been used.
struct Reserve<T>(Vec<T>);

impl<T: Clone + Default> Reserve<T> {
    fn new(len: usize) -> Option<Self> {
        let mut items = Vec::new();
        items.try_reserve_exact(len).ok().map(|()| Self(items))
    }

    #[inline(always)]
    fn part(&mut self, start: usize, len: usize) -> &mut [T] {
        if start + len > self.0.len() {
            self.extend(start + len);
        }
        &mut self.0[start..start + len]
    }

    #[cold]
    #[inline(never)]
    fn extend(&mut self, len: usize) {
        self.0.resize(len, T::default());
    }
}

/// A program chooses the length, so there may be no room.
fn filled<T: Clone>(value: T, len: usize) -> Option<Box<[T]>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).ok()?;
    items.resize(len, value);
    Some(items.into())
}

/// Whether wrapping position `a` comes before `b`.
#[inline]
pub fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}
