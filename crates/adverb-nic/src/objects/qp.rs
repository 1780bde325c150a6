//! Queue pairs: posting to them, completing their requests, and flushing them.

use std::collections::VecDeque;

use adverb_sys::span::Span;
use adverb_sys::tally::{self, Count};
use adverb_verbs::seam::{Internal, Work};
use adverb_verbs::{
    Access, AddressVector, Batch, Completion, CompletionOpcode, CqId, DcKey, Destination, Error,
    EventKind, Failure, Operation, Operations, PdId, PostError, QKey, QpAttributes, QpCapacities,
    QpMask, QpNumber, QpState, QpType, RecvRequest, Refusal, Result, SendFlags, SendRequest, Sge,
    SrqId, Status,
};

use super::Objects;
use super::cq::{Entry, Slots};
use super::keys::{KeyIndex, fast, windows};
use super::notifier::Notifier;
use super::receive_queue::{Receive, Shortage};
use super::send_queue::{Ordering, SendQueue, Wqe};
use super::statistics::Statistics;
use super::table::{Owner, handles};
use crate::fabric::board::Counters;
use crate::limits::SRD_READS;

/// The place of a queue pair in its device's tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpIndex(pub u32);
handles!(QpIndex);

/// What a queue pair is made of, and keeps for life.
#[derive(Clone, Copy)]
pub struct Parts {
    pub owner: Owner,
    pub index: QpIndex,
    pub number: QpNumber,
    pub kind: QpType,
    pub operations: Operations,
    pub pd: PdId,
    pub send_cq: CqId,
    pub recv_cq: CqId,
    pub receive_queue: SrqId,
    pub shares_receives: bool,
    pub capacities: QpCapacities,
    pub signal_all: bool,
    pub block_own_multicast: bool,
    pub strip_vlan: bool,
    pub drop_long_datagrams: bool,
    pub takes_ucx_flush: bool,
    pub max_tso_header: u16,
    pub dc_key: DcKey,
}

pub struct Qp {
    pub parts: Parts,
    pub attributes: QpAttributes,
    pub sq: SendQueue,
    pub receive: Receive,
    /// Whether it has taken a request since it left INIT.
    pub established: bool,
    /// Whether the network transport works its send queue.
    pub is_remote: bool,
    /// Whether an SRD QP's PD has been seen to have an address handle for its own port.
    pub knows_own_port: bool,
    pub failure: Option<Failure>,
    /// Why requests have failed alone, oldest first, each with whether it was a receive.
    pub lone_failures: VecDeque<(bool, Failure)>,
    pub notifier: Option<Notifier>,
    pub statistics: Statistics,
}

impl Qp {
    pub fn new(parts: Parts, notifier: Option<Notifier>) -> Result<Self> {
        tally::count(Count::Qps);
        Ok(Self {
            parts,
            attributes: QpAttributes::default(),
            sq: SendQueue::new(
                parts.kind,
                &parts.capacities,
                parts.max_tso_header,
                parts.takes_ucx_flush,
            )?,
            receive: Receive::default(),
            established: false,
            is_remote: false,
            knows_own_port: false,
            failure: None,
            lone_failures: VecDeque::new(),
            notifier,
            statistics: Statistics::default(),
        })
    }

    #[inline]
    pub fn state(&self) -> QpState {
        self.attributes.state
    }

    /// Whether it takes a datagram that has `qkey`. One with the wrong Q_Key is counted and reported.
    #[inline]
    pub fn accepts_datagram(&self, qkey: QKey, counters: &Counters) -> bool {
        let (is_ready, own) =
            (self.parts.kind == QpType::Ud && self.state().receives(), self.attributes.qkey);
        if is_ready && qkey != own {
            report_qkey_violation(self.parts.number, qkey, own, counters);
        }
        is_ready && qkey == own
    }

    /// What its peer may do.
    #[inline]
    pub fn remote_access(&self) -> Access {
        match self.parts.kind {
            QpType::Srd => Access::REMOTE_WRITE | Access::REMOTE_READ,
            QpType::Dct => self.attributes.access & Access::REMOTE,
            kind if kind.is_reliable() && self.attributes.responder_resources != 0 => {
                self.attributes.access & Access::REMOTE
            }
            // Reads and atomics need responder resources.
            _ => self.attributes.access & Access::REMOTE_WRITE,
        }
    }

    /// Notes its first request. A connection that is still in RTR raises an event for that.
    #[cold]
    pub(super) fn establish(&mut self) {
        self.established = true;
        if self.state() == QpState::Rtr && self.parts.kind.is_connected() {
            self.raise(EventKind::Established);
        }
    }

    /// Whether the send queue has a WQE that the transport may work on now.
    #[inline(always)]
    pub fn may_start(&self) -> bool {
        self.sq.may_start(|| match self.parts.kind {
            // A read can fail after later requests were carried out, and SRD then sends those
            // again. Only reads can be repeated.
            QpType::Srd => Ordering { read_depth: SRD_READS, implicit_fence: true },
            _ => Ordering {
                read_depth: self.attributes.initiator_depth.max(1),
                implicit_fence: false,
            },
        })
    }

    /// Takes new attributes that have been checked. They do not lead to RESET or ERR.
    pub fn update(&mut self, new: &QpAttributes, mask: QpMask) {
        let from = self.state();
        self.attributes.update(new, mask);
        match (from, self.state()) {
            (QpState::Init, QpState::Rtr) => tally::count(Count::ConnectedQps),
            (QpState::Rts, QpState::Sqd) => {
                self.sq.start_draining();
                self.check_drained();
            }
            (_, QpState::Rts) => {
                self.sq.stop_draining();
                (self.attributes.draining, self.failure) = (false, None);
            }
            _ => {}
        }
    }

    pub fn raise(&mut self, kind: EventKind) {
        if let Some(notifier) = &mut self.notifier {
            notifier.raise(kind);
        }
    }

    /// # Safety
    ///
    /// The entries of an inline request, and a TSO header, must be readable memory.
    #[inline(always)]
    pub unsafe fn post_send(
        &mut self,
        objects: &mut Objects,
        requests: &[SendRequest<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        let mut result = Ok(());
        for (index, request) in requests.iter().enumerate() {
            // SAFETY: by this function's contract.
            if let Err(error) = unsafe { self.push(objects, request, None) } {
                if batch == Batch::Whole {
                    self.sq.unpush(index);
                }
                result = Err(PostError { index, error });
                break;
            }
        }
        self.flush_if_failed(objects);
        result
    }

    /// Posts a request from the seam, whose path has been checked.
    ///
    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send).
    #[inline]
    pub unsafe fn submit(&mut self, objects: &mut Objects, work: &Work<'_>) -> Result<()> {
        let nowhere;
        let request = match work.request.operation {
            // It must not look like a datagram, or a transport would take it for one of a series.
            Operation::Internal(_) => {
                nowhere = SendRequest { destination: Destination::Connected, ..work.request };
                &nowhere
            }
            _ => &work.request,
        };
        // SAFETY: by this function's contract.
        unsafe { self.push(objects, request, work.path) }?;
        self.flush_if_failed(objects);
        Ok(())
    }

    /// Makes the checks of [`submit`](Self::submit), except that for room.
    pub fn validate(&self, objects: &mut Objects, work: &Work<'_>) -> Result<()> {
        self.check_send(&as_carried(objects, &work.request)?)?;
        if let Operation::Tso(cut) = work.request.operation {
            cut.check(self.parts.max_tso_header)?;
        }
        if let (Destination::Datagram { ah, .. } | Destination::Dynamic { ah, .. }, None) =
            (work.request.destination, work.path)
        {
            objects.ahs.path(self.parts.owner, ah)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn flush_if_failed(&mut self, objects: &mut Objects) {
        if matches!(self.state(), QpState::Sqe | QpState::Error) {
            self.flush_sends(objects);
        }
    }

    #[inline(always)]
    fn check_send(&self, request: &SendRequest<'_>) -> Result<u64, Refusal> {
        if matches!(self.state(), QpState::Reset | QpState::Init | QpState::Rtr) {
            return Err(Refusal::State(self.state()));
        }
        request.check(self.parts.kind, self.parts.operations, &self.parts.capacities)
    }

    #[inline(always)]
    unsafe fn push(
        &mut self,
        objects: &mut Objects,
        request: &SendRequest<'_>,
        path: Option<&AddressVector>,
    ) -> Result<()> {
        if let Operation::ReadWithInvalidate(_) = request.operation {
            // SAFETY: by the caller's contract.
            return unsafe { self.push_invalidating(objects, request) };
        }
        let Parts { signal_all, owner, .. } = &self.parts;
        let length = self.check_send(request)?;
        if self.sq.is_full() {
            return Err(self.sq.full_error());
        }
        if let Destination::Datagram { ah, qp, .. } | Destination::Dynamic { ah, dct: qp, .. } =
            request.destination
        {
            self.sq.note_destination(qp.0.into());
            self.sq.set_next_path(match path {
                Some(path) => path,
                None => objects.ahs.path(*owner, ah)?,
            });
        }
        let mut flags = request.flags;
        flags.set(SendFlags::INLINE, request.is_inline());
        if *signal_all {
            flags |= SendFlags::SIGNALED;
        }
        // SAFETY: by the caller's contract.
        Ok(unsafe { self.sq.push(request, flags, length) }?)
    }

    #[cold]
    #[inline(never)]
    unsafe fn push_invalidating(
        &mut self,
        objects: &mut Objects,
        request: &SendRequest<'_>,
    ) -> Result<()> {
        let read = as_carried(objects, request)?;
        // SAFETY: by the caller's contract.
        unsafe { self.push(objects, &read, None) }
    }

    #[inline(always)]
    pub fn post_recv(
        &mut self,
        objects: &mut Objects,
        requests: &[RecvRequest<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        let refuse = |error: Error| Err(error.into());
        if self.parts.shares_receives {
            return refuse(Error::invalid("the QP takes its receives from an SRQ; post to that"));
        }
        if self.state() == QpState::Reset && self.parts.kind != QpType::Wq {
            return refuse(Refusal::State(QpState::Reset).into());
        }
        let result = objects.receive_queues[self.parts.receive_queue].post(requests, batch);
        if self.state() == QpState::Error {
            self.flush_receives(objects);
        }
        result
    }

    /// Finishes the oldest unfinished request of the send queue.
    #[inline(always)]
    pub fn complete_send(&mut self, objects: &mut Objects, status: Status) {
        let request = self.sq.oldest();
        self.statistics.completed(request, status);
        if request.flags.contains(Wqe::INVALIDATES) && status == Status::Success {
            self.invalidate_sink(objects);
        }
        if request.flags.contains(SendFlags::SIGNALED) || status != Status::Success {
            let completion = Completion {
                id: request.id,
                length: request.length as u32,
                qp: self.parts.number,
                status,
                opcode: request.operation.completion_opcode(),
                ..Completion::default()
            };
            let frees = Slots::Send(self.parts.index, self.sq.completed().wrapping_add(1));
            objects.complete(self.parts.send_cq, Entry { completion, frees }, false);
        }
        self.sq.mark_completed();
        if self.attributes.draining {
            self.check_drained();
        }
    }

    /// Invalidates the fast region that the oldest WQE has read into, unless it is gone already.
    #[cold]
    fn invalidate_sink(&self, objects: &mut Objects) {
        let Some(&Sge { key, .. }) = self.sq.sges(self.sq.completed()).first() else { return };
        let (pd, number) = (self.parts.pd, self.parts.number);
        if windows::invalidate(&mut objects.keys.registry(), pd, number, key).is_ok() {
            objects.changed_keys.push(KeyIndex::of(key));
        }
    }

    /// Finishes the next WQE of an idle send queue, which needs no acknowledgement.
    #[inline(always)]
    pub fn complete_unacknowledged(&mut self, objects: &mut Objects) {
        self.sq.mark_sent();
        self.complete_send(objects, Status::Success);
    }

    /// Carries out and finishes the local operation that is next. A key that it changes is added to
    /// [`Objects::changed_keys`].
    pub fn run_local(&mut self, objects: &mut Objects) -> Result<(), Box<Failure>> {
        match self.sq.next().operation {
            Operation::Internal(Internal::Nop) => {}
            Operation::Internal(Internal::Fail(status)) => {
                return Err(Failure { status, reason: "--fault made it fail".into() }.into());
            }
            _ => {
                objects
                    .changed_keys
                    .push(windows::run_request(&mut objects.keys.registry(), self)?);
            }
        }
        self.complete_unacknowledged(objects);
        Ok(())
    }

    /// Stores part of the response to the oldest WQE, which is a read or an atomic.
    #[inline(always)]
    pub fn place_response(
        &self,
        objects: &Objects,
        offset: u32,
        bytes: Span<'_>,
    ) -> Result<(), Failure> {
        let sges = self.sq.sges(self.sq.completed());
        Ok(objects.keys.scatter(self.parts.pd, sges, offset as usize, bytes)?)
    }

    #[cold]
    fn check_drained(&mut self) {
        self.attributes.draining = self.sq.is_draining();
        if !self.attributes.draining && std::mem::take(&mut self.attributes.notify_drained) {
            self.raise(EventKind::SqDrained);
        }
    }

    /// Makes sure that it holds a receive. One that an abandoned message took serves the next.
    #[inline(always)]
    pub(super) fn take_receive(&mut self, objects: &mut Objects) -> Result<(), Shortage> {
        match self.receive.id {
            Some(_) => Ok(()),
            None => objects.receive_queues[self.parts.receive_queue].take(&mut self.receive),
        }
    }

    /// Finishes the receive that it holds, if it holds one.
    #[inline(always)]
    pub(super) fn complete_receive(
        &mut self,
        objects: &mut Objects,
        completion: Completion,
        solicited: bool,
    ) {
        if let Some(id) = self.receive.id.take() {
            self.statistics.received(completion.status);
            let completion = Completion { id, qp: self.parts.number, ..completion };
            let frees = Slots::Receive(self.parts.receive_queue);
            objects.complete(self.parts.recv_cq, Entry { completion, frees }, solicited);
        }
    }

    /// Fails the oldest unfinished send, and flushes the rest. An unreliable queue pair moves to
    /// SQE and goes on receiving; a reliable connection moves to ERR. SRD loses only the one,
    /// and sends the rest again.
    #[cold]
    pub fn fail_send(&mut self, objects: &mut Objects, failure: Failure) {
        let what = match self.sq.oldest().operation {
            Operation::Internal(_) => "a request".into(),
            operation => operation.kind().to_string(),
        };
        // On SRD this is flow control: libfabric backs off, and sends the request again.
        let is_routine =
            (self.parts.kind, failure.status) == (QpType::Srd, Status::RnrRetryExceeded);
        let level = if is_routine { log::Level::Info } else { log::Level::Warn };
        log::log!(level, "QP {}: {what} failed with {failure}", self.parts.number);
        if self.parts.kind == QpType::Srd {
            self.sq.rewind();
            self.sq.mark_sent();
            self.complete_send(objects, failure.status);
            return self.keep_reason(false, failure);
        }
        self.attributes.draining = false;
        self.complete_send(objects, failure.status);
        self.failure.get_or_insert(failure);
        if self.parts.kind.is_reliable() {
            return self.enter_error(objects);
        }
        self.attributes.state = QpState::Sqe;
        self.flush_sends(objects);
    }

    /// Fails the receive that it holds.
    #[cold]
    pub(super) fn fail_receive(&mut self, objects: &mut Objects, failure: &Failure) {
        log::warn!("QP {}: a receive failed with {failure}", self.parts.number);
        self.complete_receive(objects, failed_receive(failure.status), false);
        if self.parts.kind.is_datagram() {
            self.keep_reason(true, failure.clone());
        }
    }

    /// A program that never asks leaves no more reasons than it can have requests.
    fn keep_reason(&mut self, is_receive: bool, failure: Failure) {
        let QpCapacities { max_send_wr, max_recv_wr, .. } = self.parts.capacities;
        if self.lone_failures.len() > (max_send_wr + max_recv_wr) as usize {
            self.lone_failures.pop_front();
        }
        self.lone_failures.push_back((is_receive, failure));
    }

    /// Why the oldest request that has failed alone as `completion` says did so.
    pub fn take_reason(&mut self, completion: &Completion) -> Option<String> {
        let wanted = (completion.opcode.is_receive(), completion.status);
        let at = self.lone_failures.iter().position(|(side, it)| (*side, it.status) == wanted)?;
        self.lone_failures.remove(at).map(|(_, failure)| failure.reason)
    }

    /// Moves to ERR for a cause that only an event can report.
    #[cold]
    pub fn fail(&mut self, objects: &mut Objects, event: EventKind, reason: String) {
        log::warn!("QP {}: {event}: {reason}", self.parts.number);
        self.failure.get_or_insert(Failure { status: Status::Flushed, reason });
        self.raise(event);
        self.enter_error(objects);
    }

    #[cold]
    pub fn enter_error(&mut self, objects: &mut Objects) {
        let before = std::mem::replace(&mut self.attributes.state, QpState::Error);
        self.attributes.draining = false;
        self.flush_sends(objects);
        self.flush_receives(objects);
        if self.parts.shares_receives && before != QpState::Error {
            self.raise(EventKind::LastRequestReached);
        }
    }

    /// Forgets its requests, its attributes and its unpolled completions.
    pub fn reset(&mut self, objects: &mut Objects) {
        let Parts { index, number, send_cq, recv_cq, receive_queue, .. } = self.parts;
        self.lone_failures.clear();
        objects.cqs[send_cq].purge_sends(index);
        let purged = objects.cqs[recv_cq].purge_receives(receive_queue, Some(number));
        let queue = &mut objects.receive_queues[receive_queue];
        for _ in 0..purged + u32::from(self.receive.id.take().is_some()) {
            queue.free_slot();
        }
        if !self.parts.shares_receives {
            queue.clear();
        }
        self.sq.clear();
        (self.attributes, self.established, self.failure) = (QpAttributes::default(), false, None);
    }

    #[cold]
    fn flush_sends(&mut self, objects: &mut Objects) {
        self.sq.abandon();
        while !self.sq.is_finished() {
            self.complete_send(objects, Status::Flushed);
        }
    }

    /// A shared queue's requests stay for its other users.
    #[cold]
    fn flush_receives(&mut self, objects: &mut Objects) {
        self.complete_receive(objects, failed_receive(Status::Flushed), false);
        while !self.parts.shares_receives && self.take_receive(objects).is_ok() {
            self.complete_receive(objects, failed_receive(Status::Flushed), false);
        }
    }
}

/// The request that transports see. A read that invalidates is a plain one to them.
fn as_carried<'a>(objects: &Objects, request: &SendRequest<'a>) -> Result<SendRequest<'a>> {
    let Operation::ReadWithInvalidate(origin) = request.operation else { return Ok(*request) };
    fast::check_sink(&objects.keys.registry(), request.sges)?;
    let (operation, flags) = (Operation::Read(origin), request.flags | Wqe::INVALIDATES);
    Ok(SendRequest { operation, flags, ..*request })
}

fn failed_receive(status: Status) -> Completion {
    Completion { status, opcode: CompletionOpcode::Recv, ..Completion::default() }
}

#[cold]
fn report_qkey_violation(qp: QpNumber, sent: QKey, own: QKey, counters: &Counters) {
    counters.qkey_violations.add(1);
    log::warn!("QP {qp}: a datagram was dropped: its Q_Key is {sent}, but the QP's is {own}");
}
