//! Queue pairs, completion queues and shared receive queues.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use adverb_verbs::provider::{CompletionQueue, QueuePair, SharedReceiveQueue};
use adverb_verbs::seam::{self, ShortMessageSink, Start, Work};
use adverb_verbs::{
    AddressVector, Batch, Completion, CqId, Error, EventsDelivered, Failure, FlowId, FlowRule, Gid,
    Lid, Moderation, Notify, PostError, QpAttributes, QpCapacities, QpMask, QpNumber, QpState,
    RecvRequest, Result, SendRequest, SrqAttributes, SrqId, SrqNumber, ensure,
};

use super::backlog::Backlog;
use super::session::{Session, State};
use crate::census::Kind;
use crate::fault::Verb;

/// How long a strict poll may sit on completed sends: time enough for a peer to reply.
const LINGER: Duration = Duration::from_micros(400);

pub struct Qp {
    pub session: Arc<Session>,
    pub device: Arc<dyn QueuePair>,
    pub capacities: QpCapacities,
    pub kind: Kind,
}

pub struct Cq {
    pub session: Arc<Session>,
    pub device: Box<dyn CompletionQueue>,
}

pub struct Srq {
    pub session: Arc<Session>,
    pub device: Box<dyn SharedReceiveQueue>,
    /// The CQ of an XRC SRQ. Any other SRQ's completions belong to its QPs, and go with those.
    pub xrc_cq: Option<CqId>,
}

impl Qp {
    /// Holds back the requests that pass the checks. Datagrams take `path` if there is one.
    ///
    /// # Safety
    ///
    /// As for [`QueuePair::post_send`].
    unsafe fn post(
        &self,
        requests: &[SendRequest<'_>],
        path: Option<&AddressVector>,
        batch: Batch,
    ) -> Result<(), PostError> {
        self.session.plan.call(Verb::PostSend)?;
        let state = &mut *self.session.lock()?;
        let sender = state.senders.get_mut(&self.number()).ok_or_else(queueless)?;
        let (admitted, outcome) = admit(requests, batch, |&request, earlier| {
            sender.check_send(&Work { request, path }, earlier, &self.session.plan)
        });
        for &request in admitted {
            // SAFETY: by this function's contract.
            unsafe { sender.hold(&Work { request, path }, &mut state.around) };
        }
        self.session.attend(state, self.number());
        outcome
    }
}

impl seam::QueuePair for Qp {
    fn validate(&self, work: &Work<'_>) -> Result<()> {
        seam_of(&*self.device)?.validate(work)
    }

    /// The layer decides by itself when a request starts.
    unsafe fn submit(&self, work: &Work<'_>, _: Start) -> Result<()> {
        // SAFETY: by this function's contract.
        unsafe { self.post(&[work.request], work.path, Batch::Prefix) }
            .map_err(|refusal| refusal.error)
    }

    fn start(&self) {}

    fn divert_short_messages(&self, limit: u32, sink: Box<ShortMessageSink>) {
        if let Some(device) = self.device.seam() {
            device.divert_short_messages(limit, sink);
        }
    }
}

impl QueuePair for Qp {
    fn number(&self) -> QpNumber {
        self.device.number()
    }

    fn capacities(&self) -> QpCapacities {
        self.capacities
    }

    fn query(&self) -> Result<QpAttributes> {
        self.device.query()
    }

    fn modify(&self, attributes: &QpAttributes, mask: QpMask) -> Result<()> {
        self.session.plan.call(Verb::ModifyQp)?;
        let state = &mut *self.session.lock()?;
        self.device.modify(attributes, mask)?;
        if mask.contains(QpMask::STATE) && attributes.state == QpState::Reset {
            state.forget_completions(self.number());
        }
        let sender = state.senders.get_mut(&self.number()).ok_or_else(destroyed)?;
        sender.modified(attributes, mask, &mut state.around);
        Ok(())
    }

    unsafe fn post_send(
        &self,
        requests: &[SendRequest<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        // SAFETY: by this function's contract.
        unsafe { self.post(requests, None, batch) }
    }

    unsafe fn post_recv(
        &self,
        requests: &[RecvRequest<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        self.session.plan.call(Verb::PostRecv)?;
        let mut state = self.session.lock()?;
        let sender = state.senders.get_mut(&self.number()).ok_or_else(queueless)?;
        let (admitted, outcome) = admit(requests, batch, |request, earlier| {
            if self.session.is_strict() {
                sender.check_receive(request, earlier.len())
            } else {
                Ok(())
            }
        });
        // SAFETY: by this function's contract.
        let posted = unsafe { self.device.post_recv(admitted, batch) };
        sender.receives_posted(count_posted(admitted.len(), batch, &posted));
        posted.and(outcome)
    }

    fn attach(&self, group: Gid, lid: Lid) -> Result<()> {
        self.device.attach(group, lid)
    }

    fn detach(&self, group: Gid, lid: Lid) -> Result<()> {
        self.device.detach(group, lid)
    }

    fn create_flow(&self, rule: &FlowRule) -> Result<FlowId> {
        Ok(self.session.created(Kind::Flow, self.device.create_flow(rule)?))
    }

    fn seam(&self) -> Option<&dyn seam::QueuePair> {
        Some(self)
    }

    fn failure(&self) -> Option<Failure> {
        self.device.failure()
    }

    fn take_reason(&self, completion: &Completion) -> Option<String> {
        self.device.take_reason(completion)
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        self.session.plan.call(Verb::DestroyQp)?;
        let forget = |state: &mut State| {
            state.forget_completions(self.number());
            state.senders.remove(&self.number());
        };
        self.session.destroy(self.kind, || self.device.destroy(), forget)
    }
}

/// The part of a list that is to be posted, and the first refusal. `check` sees each request with
/// those before it.
fn admit<R>(
    requests: &[R],
    batch: Batch,
    check: impl Fn(&R, &[R]) -> Result<()>,
) -> (&[R], Result<(), PostError>) {
    for (index, request) in requests.iter().enumerate() {
        if let Err(error) = check(request, &requests[..index]) {
            let kept = if batch == Batch::Prefix { index } else { 0 };
            return (&requests[..kept], Err(PostError { index, error }));
        }
    }
    (requests, Ok(()))
}

/// How many requests of a list of `length` the device has kept.
fn count_posted(length: usize, batch: Batch, outcome: &Result<(), PostError>) -> usize {
    match (outcome, batch) {
        (Ok(()), _) => length,
        (Err(refusal), Batch::Prefix) => refusal.index,
        (Err(_), Batch::Whole) => 0,
    }
}

fn destroyed() -> Error {
    Error::invalid("the queue is destroyed")
}

pub fn seam_of(qp: &dyn QueuePair) -> Result<&dyn seam::QueuePair> {
    qp.seam().ok_or_else(|| Error::invalid("the QP has no send queue"))
}

fn queueless() -> Error {
    Error::invalid("the QP has no queues: it is destroyed, or is for RSS")
}

impl Cq {
    /// Brings its backlog up to date, and then looks at it.
    fn refill<T>(&self, limit: usize, look: impl FnOnce(&mut Backlog) -> T) -> Result<T> {
        let mut state = self.session.lock()?;
        state.release_due();
        let backlog = state.backlogs.get_mut(&self.id()).ok_or_else(destroyed)?;
        backlog.fill(&*self.device, limit)?;
        Ok(look(backlog))
    }
}

impl CompletionQueue for Cq {
    fn id(&self) -> CqId {
        self.device.id()
    }

    fn capacity(&self) -> u32 {
        let asked = || self.session.lock().ok()?.backlogs.get(&self.id())?.capacity();
        asked().unwrap_or_else(|| self.device.capacity())
    }

    /// A completion is delayed within the poll that finds it. One that was left for a later poll
    /// would have had its event already, and the program might sleep for good.
    fn poll(&self, limit: usize, sink: &mut dyn FnMut(&Completion)) -> Result<usize> {
        self.session.plan.call(Verb::PollCq)?;
        if self.refill(limit, Backlog::should_linger)? {
            let end = Instant::now() + LINGER;
            while self.refill(limit, |backlog| backlog.awaits_receive())? && Instant::now() < end {
                thread::yield_now();
            }
        }
        let mut state = self.session.lock()?;
        let completions = (0..limit).map_while(|_| state.next_completion(self.id()));
        Ok(completions.inspect(sink).count())
    }

    fn arm(&self, notify: Notify) -> Result<()> {
        self.session.plan.call(Verb::ReqNotifyCq)?;
        self.device.arm(notify)
    }

    fn moderate(&self, moderation: Moderation) -> Result<()> {
        self.device.moderate(moderation)
    }

    fn resize(&self, capacity: u32) -> Result<()> {
        let mut state = self.session.lock()?;
        let backlog = state.backlogs.get_mut(&self.id()).ok_or_else(destroyed)?;
        let held = backlog.len();
        ensure!(capacity as usize >= held, "the CQ holds {held} completions, more than {capacity}");
        self.device.resize(capacity)?;
        backlog.resized(capacity);
        Ok(())
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        self.session.plan.call(Verb::DestroyCq)?;
        let forget = |state: &mut State| drop(state.backlogs.remove(&self.id()));
        self.session.destroy(Kind::Cq, || self.device.destroy(), forget)
    }
}

impl Srq {
    /// Posts receives, so that their completions can be told from those of other SRQs.
    ///
    /// # Safety
    ///
    /// As for [`SharedReceiveQueue::post`].
    unsafe fn post_tracked(
        &self,
        requests: &[RecvRequest<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        // SAFETY: by this function's contract.
        let post = |requests: &[RecvRequest<'_>]| unsafe { self.device.post(requests, batch) };
        let Some(cq) = self.xrc_cq else { return post(requests) };
        let mut state = self.session.lock()?;
        let backlog = state.backlogs.get_mut(&cq).ok_or_else(destroyed)?;
        let tracked = Vec::from_iter(
            requests
                .iter()
                .map(|&recv| RecvRequest { id: backlog.track(self.id(), recv.id), ..recv }),
        );
        let outcome = post(&tracked);
        for refused in &tracked[count_posted(tracked.len(), batch, &outcome)..] {
            backlog.untrack(refused.id);
        }
        outcome
    }
}

impl SharedReceiveQueue for Srq {
    fn id(&self) -> SrqId {
        self.device.id()
    }

    fn number(&self) -> Option<SrqNumber> {
        self.device.number()
    }

    fn query(&self) -> Result<SrqAttributes> {
        self.device.query()
    }

    fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.device.modify(max_wr, limit)
    }

    unsafe fn post(&self, requests: &[RecvRequest<'_>], batch: Batch) -> Result<(), PostError> {
        self.session.plan.call(Verb::PostSrqRecv)?;
        // SAFETY: by this function's contract.
        match unsafe { self.post_tracked(requests, batch) } {
            Err(PostError { index, error }) if error.is_routine() && self.session.is_strict() => {
                let reason = format!("max_wr is {}, and {error}", self.query()?.max_wr);
                Err(PostError { index, error: Error::new(error.errno(), reason) })
            }
            outcome => outcome,
        }
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        let forget = |state: &mut State| {
            if let Some(backlog) = self.xrc_cq.and_then(|cq| state.backlogs.get_mut(&cq)) {
                backlog.forget_srq(self.id());
            }
        };
        self.session.destroy(Kind::Srq, || self.device.destroy(), forget)
    }
}
