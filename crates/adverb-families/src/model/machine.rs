//! A model's data path: from WQEs to requests, and from completions to CQEs.

use std::collections::{HashMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use adverb_uverbs::Queue;
use adverb_verbs::provider::SharedReceiveQueue;
use adverb_verbs::provider::{CompletionChannel, CompletionQueue, Context, QueuePair};
use adverb_verbs::seam::{INVALID_SGE, Internal, Start};
use adverb_verbs::{
    AsyncEvent, Batch, Completion, CompletionOpcode, DeviceAttributes, Error, EventKind, Gid, Key,
    Notify, Operation, PdId, QpAttributes, QpMask, QpSpec, QpState, RecvRequest, Sge, Status,
    Subject, Token, Transport,
};
use slab::Slab;

use super::interrupts::{EventFiles, Next, QueueEvents, RETRY};
use super::regions::Regions;
use super::targets::Targets;
use super::watch::Watch;
use super::{CqeWriter, DeviceMemory, DoorbellTarget, Hardware, Malformed, SrqReader, WqeReader};
use crate::driver::Directory;

/// The buffer of a malformed receive, so that it fails on the queue pair that takes it.
const INVALID_BUFFER: Sge = Sge { address: 0, length: u32::MAX >> 1, key: Key(0) };

/// An open context. The software NIC knows each queue by its handle here, as its token.
pub(super) struct Machine<H: Hardware> {
    pub(super) hardware: H,
    /// How many protection domains it has.
    pub(super) pds: usize,
    pub(super) qps: Slab<Qp<H>>,
    pub(super) cqs: Slab<Cq<H>>,
    pub(super) srqs: Slab<Srq>,
    pub(super) targets: Targets,
    /// The entries of each indirection table. One stays until its handle is used again.
    pub(super) table_sizes: HashMap<u32, usize>,
    /// Some queue pairs that have yet to reach RTS. See [`Machine::fetch_unannounced`].
    pub(super) unannounced: Vec<usize>,
    pub(super) watch: Watch,
    /// The handles of the queue pairs.
    pub(super) numbers: Directory<usize>,
    pub(super) regions: Regions,
    pub(super) limits: DeviceAttributes,
    pub(super) memory: DeviceMemory,
    pub(super) event_files: EventFiles,
    /// Where the NIC says that an armed CQ has a completion.
    pub(super) wake: Arc<dyn CompletionChannel>,
    /// Whether any queue has ever been armed.
    pub(super) was_armed: bool,
    pub(super) nic: Arc<dyn Context>,
}

pub(super) struct Qp<H: Hardware> {
    pub(super) rings: H::Qp,
    pub(super) nic: Box<dyn QueuePair>,
    /// The statuses of the failures that its driver has announced, and that are yet to be fetched.
    pub(super) failures: VecDeque<Status>,
    /// The multicast groups that it has joined.
    pub(super) groups: Vec<Gid>,
    pub(super) spec: QpSpec,
    /// Its state after the latest modification. It may have failed since.
    pub(super) state: QpState,
    pub(super) send_cq: usize,
    pub(super) recv_cq: usize,
    pub(super) events: QueueEvents,
}

pub(super) struct Srq {
    pub(super) ring: Box<dyn SrqReader>,
    pub(super) nic: Box<dyn SharedReceiveQueue>,
    pub(super) pd: PdId,
    pub(super) events: QueueEvents,
}

pub(super) struct Cq<H: Hardware> {
    pub(super) ring: H::Cq,
    pub(super) nic: Box<dyn CompletionQueue>,
    pub(super) armed: Option<Notify>,
    /// How many of its driver's armings have been seen.
    pub(super) armings: u32,
    /// Whether a CQE has been written since its last event. Older ones raise no second event.
    pub(super) has_new_cqes: bool,
    /// Whether the NIC decides when its event is due.
    pub(super) is_moderated: bool,
    /// Whether its error has been raised. Both its ring and the NIC's CQ behind that can overrun.
    pub(super) has_overrun: bool,
    pub(super) events: QueueEvents,
}

impl<H: Hardware> Machine<H> {
    #[inline]
    pub(super) fn process(&mut self, queue: Queue) {
        if self.was_armed { self.process_with_events(queue) } else { self.process_doorbells(queue) }
    }

    /// The events that processing raises are passed on at once, and not by the model's thread.
    #[inline(never)]
    fn process_with_events(&mut self, queue: Queue) {
        let wake = self.wake.clone();
        wake.seam()
            .expect("the NIC has a seam")
            .without_wakeups(&mut || self.process_doorbells(queue));
        self.process_armed();
    }

    #[inline]
    fn process_doorbells(&mut self, queue: Queue) {
        while let Some((target, value)) = self.hardware.take_doorbell() {
            if let Some(target) =
                self.note_doorbell(target, value).filter(|&target| target != queue)
            {
                self.run(target);
            }
        }
        self.run(queue);
    }

    /// Hands a shared doorbell to its queue, and returns which that is.
    #[inline]
    fn note_doorbell(&mut self, target: DoorbellTarget, value: u64) -> Option<Queue> {
        let mut qp = |number| {
            let handle = *self.numbers.get(number)?;
            self.qps[handle].rings.note_doorbell(value);
            Some(handle as u32)
        };
        match target {
            DoorbellTarget::Send(number) => qp(number).map(Queue::Send),
            DoorbellTarget::Recv(number) => qp(number).map(Queue::Recv),
            DoorbellTarget::SharedRecv(srq) => {
                self.srqs.get_mut(srq as usize)?.ring.note_doorbell(value);
                Some(Queue::SharedRecv(srq))
            }
            DoorbellTarget::Completion(cq) => {
                self.cqs.get_mut(cq as usize)?.ring.note_doorbell(value);
                Some(Queue::Completion(cq))
            }
        }
    }

    #[inline]
    pub(super) fn run(&mut self, queue: Queue) {
        match queue {
            Queue::Send(qp) => self.fetch_sends(qp as usize),
            Queue::Recv(qp) => self.fetch_receives(qp as usize),
            Queue::Completion(cq) => self.report(cq as usize),
            Queue::SharedRecv(srq) => self.fetch_shared(srq as usize),
            Queue::Clock => self.hardware.tick(&*self.nic),
            Queue::Any => {}
        }
    }

    /// Passes on what the NIC has announced.
    pub(super) fn serve(&mut self) -> Next {
        while let Ok(Some(event)) = self.nic.events().try_next() {
            self.forward(event);
        }
        self.process_armed();
        let delay = self.process_watched();
        let has_raised = self.hardware.raise(self.event_files.own.drain(..));
        let retry = (!(self.event_files.flush() && has_raised)).then_some(RETRY);
        delay.into_iter().chain(retry).min().map_or(Next::Sleep, Next::Return)
    }

    /// Processes the armed queues, and returns the first event that this raises on `channel`.
    pub(super) fn take_event(&mut self, channel: RawFd) -> Option<u64> {
        self.event_files.claim = Some((channel, None));
        self.process_armed();
        self.event_files.claim.take()?.1
    }

    /// Processes each armed queue that the NIC has a completion for.
    pub(super) fn process_armed(&mut self) {
        while let Ok(Some(Token(handle))) = self.wake.try_next() {
            self.report(handle as usize);
            let Some(cq) = self.cqs.get_mut(handle as usize) else { continue };
            match cq.armed {
                // Only the NIC knows whether a completion was solicited.
                Some(Notify::Solicited) => cq.announce(&mut self.event_files),
                Some(Notify::Next) if cq.is_moderated && cq.has_new_cqes => {
                    cq.announce(&mut self.event_files);
                }
                // That was the answer to an earlier arming.
                Some(Notify::Next) => {
                    cq.arm(Notify::Next);
                    self.report_cqes(handle as usize, true);
                }
                None => {}
            }
        }
    }

    /// Sends wait in their ring until the queue pair is ready for them. The first starts at once,
    /// and any others together.
    pub(super) fn fetch_sends(&mut self, handle: usize) {
        let mut count = 0;
        while let Some(qp) = self.qps.get_mut(handle)
            && qp.has_started()
            && let Some(fetched) = qp.rings.next_send(&self.hardware)
            && let Some(nic) = qp.nic.seam()
        {
            self.watch.note_activity();
            let posted = fetched.and_then(|mut work| {
                let request = &mut work.request;
                let (id, opcode) = (request.id, request.operation.completion_opcode());
                if let Some(status) = qp.failures.pop_front_if(|_| request.sges == [INVALID_SGE]) {
                    request.operation = Operation::Internal(Internal::Fail(status));
                }
                let start = if count == 0 { Start::Now } else { Start::Deferred };
                // SAFETY: inline bytes lie in the rings' own copy, and any other memory is what
                // the driver lent when it posted.
                unsafe { nic.submit(&work, start) }.map_err(|error| refused(id, opcode, error))
            });
            count += 1;
            if let Err(malformed) = posted {
                let cq = qp.send_cq;
                nic.start();
                self.fail(handle, cq, malformed);
            }
        }
        if count > 1
            && let Some(nic) = self.qps[handle].nic.seam()
        {
            nic.start();
        }
        if H::NAMEPLATE.transport == Transport::Iwarp
            && count == 0
            && self.qps.get_mut(handle).is_some_and(|qp| !qp.has_started())
            && !self.unannounced.contains(&handle)
        {
            self.unannounced.push(handle);
        }
    }

    pub(super) fn fetch_receives(&mut self, handle: usize) {
        while let Some(qp) = self.qps.get_mut(handle)
            && qp.state != QpState::Reset
            && let Some(fetched) = qp.rings.next_recv()
        {
            let posted = fetched.and_then(|request| {
                // SAFETY: the memory is what the driver lent when it posted.
                unsafe { qp.nic.post_recv(&[request], Batch::Prefix) }
                    .map_err(|error| refused(request.id, CompletionOpcode::Recv, error.error))
            });
            if let Err(malformed) = posted {
                let cq = qp.recv_cq;
                self.fail(handle, cq, malformed);
            }
        }
    }

    pub(super) fn fetch_shared(&mut self, handle: usize) {
        let Some(Srq { ring, nic, .. }) = self.srqs.get_mut(handle) else { return };
        while let Some(fetched) = ring.next_recv() {
            let request = fetched.unwrap_or_else(|Malformed { completion, reason }| {
                log::warn!("SRQ {handle}: a receive will fail: {reason}");
                RecvRequest { id: completion.id, sges: &[INVALID_BUFFER] }
            });
            // SAFETY: the memory is what the driver lent when it posted.
            if let Err(refusal) = unsafe { nic.post(&[request], Batch::Prefix) } {
                log::warn!("SRQ {handle}: a receive is lost: {}", refusal.error);
            }
        }
    }

    /// Fetches the requests that became due with no call to the model. Each poll and new rule looks.
    ///
    /// A driver announces the receives that a raw packet queue pair got in INIT only after the
    /// command that takes it to RTR. On iWARP, early sends are due once a connection is made.
    #[cold]
    pub(super) fn fetch_unannounced(&mut self) {
        let mut handles = std::mem::take(&mut self.unannounced);
        handles.retain(|&handle| {
            self.fetch_receives(handle);
            self.fetch_sends(handle);
            self.qps.get_mut(handle).is_some_and(|qp| !qp.has_started())
        });
        self.unannounced = handles;
    }

    /// Has the model's thread process a queue on a timer from now on.
    pub(super) fn watch(&mut self, queue: Queue) {
        if let Queue::Completion(cq) = queue {
            self.cqs.get_mut(cq as usize).into_iter().for_each(|cq| cq.ring.watch());
        }
        self.watch.add(queue);
        self.event_files.wake_thread();
    }

    /// Processes each watched queue, and says when to do so again, if there are any.
    fn process_watched(&mut self) -> Option<Duration> {
        // A CQ that overruns leaves the list.
        let mut at = 0;
        while let Some(&queue) = self.watch.queues.get(at) {
            self.run(queue);
            at += 1;
        }
        (!self.watch.queues.is_empty()).then(|| self.watch.delay())
    }

    /// Fails a CQ if a completion waits behind its full ring, where hardware would have lost it.
    #[cold]
    fn check_overrun(&mut self, handle: usize) {
        let cq = &mut self.cqs[handle];
        let mut is_lost = false;
        // The program may have made room by now.
        let taken = cq.nic.poll(1, &mut |completion| match self.numbers.get(completion.qp) {
            Some(&qp) if !cq.ring.is_full() => {
                cq.ring.write(&self.hardware, &mut self.qps[qp].rings, completion);
            }
            _ => is_lost = true,
        });
        if matches!(taken, Ok(1)) && !is_lost {
            cq.has_new_cqes = true;
            if cq.armed.is_some() {
                cq.announce(&mut self.event_files);
            }
        }
        if is_lost {
            self.overrun(handle as u32);
        }
    }

    /// Ends a CQ that has lost a CQE, and the queue pairs that use it.
    #[cold]
    fn overrun(&mut self, cq: u32) {
        log::warn!("a CQ overran: consume its CQEs sooner, or create it larger");
        self.watch.remove(Queue::Completion(cq));
        let subject = Subject::Cq(Token(cq.into()));
        self.forward(AsyncEvent { kind: EventKind::CqError, subject });
        for (_, qp) in &mut self.qps {
            let is_live = || qp.nic.query().is_ok_and(|now| now.state != QpState::Error);
            if [qp.send_cq, qp.recv_cq].contains(&(cq as usize)) && is_live() {
                qp.enter_error();
                let (kind, subject) = (EventKind::QpFatal, Subject::Qp(qp.events.token));
                self.event_files.raise(AsyncEvent { kind, subject }, Some(&mut qp.events));
            }
        }
    }

    /// Reports a WQE that the NIC never got. In an ordered queue, those before it end first.
    #[cold]
    fn fail(&mut self, qp: usize, cq: usize, Malformed { completion, reason }: Malformed) {
        let number = self.qps[qp].nic.number();
        log::warn!("QP {number}: a request failed with {}: {reason}", completion.status);
        if H::ORDERED {
            self.qps[qp].enter_error();
            // The report must not fetch those after it.
            self.unannounced.retain(|&handle| handle != qp);
            self.report(cq);
        }
        let (qp, cq) = (&mut self.qps[qp], &mut self.cqs[cq]);
        if cq.ring.room() != 0 {
            cq.ring.write(&self.hardware, &mut qp.rings, &Completion { qp: number, ..completion });
            cq.ring.finish();
        }
        cq.has_new_cqes = true;
        if cq.armed.is_some() {
            cq.announce(&mut self.event_files);
        }
    }

    #[inline]
    pub(super) fn report(&mut self, handle: usize) {
        self.report_cqes(handle, false);
    }

    /// The NIC raises no event for a completion that came before its arming. So where it
    /// `is_newly_armed`, what is found raises one at once, even under moderation.
    fn report_cqes(&mut self, handle: usize, mut is_newly_armed: bool) {
        if !self.unannounced.is_empty() {
            self.fetch_unannounced();
        }
        let Some(cq) = self.cqs.get_mut(handle) else { return };
        let mut due = false;
        if let Some(arming) = cq.ring.take_arming() {
            // Arming comes first, so that no completion falls between the poll and it.
            cq.arm(arming.notify);
            cq.armings = cq.armings.wrapping_add(1);
            (due, self.was_armed, is_newly_armed) = (arming.due && cq.has_new_cqes, true, true);
        }
        let room = cq.ring.room() as usize;
        let mut failed = Vec::new();
        let written = cq.nic.poll(room, &mut |completion| {
            self.watch.note_activity();
            if H::QUIRKS.failed_send_ends_qp
                && !matches!(completion.status, Status::Success | Status::Flushed)
            {
                failed.extend(self.numbers.get(completion.qp).copied());
            }
            match self.numbers.get(completion.qp) {
                Some(&qp) => cq.ring.write(&self.hardware, &mut self.qps[qp].rings, completion),
                None => cq.ring.write_xrc(&self.hardware, completion),
            }
        });
        cq.ring.finish();
        failed.into_iter().for_each(|qp: usize| self.qps[qp].enter_error());
        let has_written = matches!(written, Ok(1..));
        cq.has_new_cqes |= has_written;
        if due
            || has_written && cq.armed == Some(Notify::Next) && (is_newly_armed || !cq.is_moderated)
        {
            cq.announce(&mut self.event_files);
        }
        if matches!(written, Ok(count) if count == room) && cq.ring.is_full() && !cq.has_overrun {
            self.check_overrun(handle);
        }
    }

    /// Makes up for an arming that a poll has overwritten, if none has been seen since there were
    /// `before`. The CQEs that the poll took were unread when it was made.
    pub(super) fn confirm_arming(&mut self, handle: u32, notify: Notify, before: u32) {
        self.process(Queue::Completion(handle));
        if let Some(cq) = self.cqs.get_mut(handle as usize).filter(|cq| cq.armings == before) {
            cq.arm(notify);
            self.was_armed = true;
            if notify == Notify::Next && cq.has_new_cqes {
                cq.announce(&mut self.event_files);
            }
        }
    }

    fn forward(&mut self, event: AsyncEvent) {
        let (events, subject): (_, fn(_) -> _) = match event.subject {
            Subject::Cq(Token(cq)) => {
                let cq = self.cqs.get_mut(cq as usize).filter(|cq| !cq.has_overrun);
                let events = cq.map(|cq| {
                    cq.has_overrun = event.kind == EventKind::CqError;
                    &mut cq.events
                });
                (events, Subject::Cq)
            }
            Subject::Qp(Token(qp)) if Targets::owns(qp as u32) => {
                (self.targets.get(qp as u32).ok().map(|target| &mut target.events), Subject::Qp)
            }
            Subject::Qp(Token(qp)) => {
                (self.qps.get_mut(qp as usize).map(|qp| &mut qp.events), Subject::Qp)
            }
            Subject::Wq(Token(wq)) => {
                (self.qps.get_mut(wq as usize).map(|wq| &mut wq.events), Subject::Wq)
            }
            Subject::Srq(Token(srq)) => {
                let mut srq = self.srqs.get_mut(srq as usize);
                srq.iter_mut().for_each(|srq| srq.ring.announce());
                (srq.map(|srq| &mut srq.events), Subject::Srq)
            }
            _ => return self.event_files.raise(event, None),
        };
        if let Some(events) = events {
            self.event_files
                .raise(AsyncEvent { subject: subject(events.token), ..event }, Some(events));
        }
    }
}

impl<H: Hardware> Qp<H> {
    #[cold]
    fn enter_error(&self) {
        let failed = QpAttributes { state: QpState::Error, ..QpAttributes::default() };
        // Every state that has requests leads to this one.
        let _ = self.nic.modify(&failed, QpMask::STATE);
    }

    /// Whether it has reached RTS. On iWARP a connection takes it there without the driver.
    #[inline]
    fn has_started(&mut self) -> bool {
        let is_early = |state| matches!(state, QpState::Reset | QpState::Init | QpState::Rtr);
        if is_early(self.state) && self.nic.query().is_ok_and(|now| now.state == QpState::Rts) {
            self.state = QpState::Rts;
        }
        !is_early(self.state)
    }
}

impl<H: Hardware> Cq<H> {
    fn arm(&mut self, notify: Notify) {
        self.armed = self.armed.max(Some(notify));
        // It fails only in a forked child, which gets no events.
        let _ = self.nic.arm(notify);
    }

    fn announce(&mut self, event_files: &mut EventFiles) {
        (self.armed, self.has_new_cqes) = (None, false);
        self.ring.announce();
        event_files.raise_completion(&mut self.events);
    }
}

#[cold]
fn refused(id: u64, opcode: CompletionOpcode, refusal: Error) -> Malformed {
    let completion =
        Completion { id, opcode, status: Status::LocalQpOperation, ..Completion::default() };
    Malformed { completion, reason: refusal.to_string() }
}
