//! Queue pairs.

use std::sync::Arc;

use adverb_sys::lock::Lock;
use adverb_uverbs::{Queue, abi};
use adverb_verbs::provider::QueuePair;
use adverb_verbs::seam::{self, INVALID_SGE, Internal, Start, Work};
use adverb_verbs::{
    Batch, Completion, CqId, Error, EventsDelivered, FlowId, FlowRule, Gid, Lid, Operation, PdId,
    PostError, QpAttributes, QpCapacities, QpMask, QpNumber, QpSpec, QpState, QpType, RecvRequest,
    Result, SendFlags, SendRequest,
};

use super::context::Cqs;
use super::events::FailureListeners;
use super::object::Object;
use super::posting::Poster;
use super::reader::Reader;
use super::{
    Appender, Completions, Creation, Driver, DriverContext, Extras, Queues, WorkQueue, foreign,
};

/// A queue pair of the family `D`.
///
/// Its locks are taken in this order: the table of completion queues, send, receive, a completion queue.
pub struct DriverQp<D: Driver> {
    send: Poster<D::SendQueue>,
    recv: Option<Poster<D::RecvQueue>>,
    object: Object,
    number: QpNumber,
    capacities: QpCapacities,
    cqs: [Arc<Lock<Reader<D::Completions>>>; 2],
    cq_ids: [CqId; 2],
    table: Arc<Cqs<D>>,
    token: u64,
    listeners: Arc<FailureListeners>,
}

impl<D: Driver> DriverQp<D> {
    pub(super) fn create(
        context: &DriverContext<D>,
        spec: &QpSpec,
        options: D::QpOptions,
    ) -> Result<Self> {
        D::EXTRAS.check(Extras::XRC, spec.kind == QpType::XrcSend)?;
        D::EXTRAS.check(Extras::BLOCKING_OWN_MULTICAST, spec.block_own_multicast)?;
        D::EXTRAS.check(Extras::RAW_PACKETS, spec.strip_vlan)?;
        let recv_cq = if spec.kind == QpType::XrcSend { spec.send_cq } else { spec.recv_cq };
        let (Some(pd), Some(send_cq), Some(recv_cq)) = (spec.pd, spec.send_cq, recv_cq) else {
            return Err(Error::invalid("a QP needs a PD, a send CQ and a receive CQ"));
        };
        let table = context.cqs()?;
        let find = |cq: CqId| table.get(&cq).cloned().ok_or_else(|| foreign("CQ"));
        let cqs = [find(send_cq)?, find(recv_cq)?];
        let request = creation(spec, pd, [send_cq, recv_cq]);
        let (created, Queues { send, recv, tracker }) = Creation::run(
            context.channel(),
            request,
            |creation| {
                creation.flags = (abi::QP_BLOCKS_OWN_MULTICAST
                    * u32::from(spec.block_own_multicast))
                    | (abi::QP_STRIPS_VLAN * u32::from(spec.strip_vlan));
                context.driver.create_qp(creation, spec, options)
            },
            |created| abi::DestroyQp { handle: created.handle, reserved: 0 },
        )?;
        let (handle, number) = (created.handle, QpNumber(created.number));
        for (queue, cq) in cqs.iter().enumerate() {
            let mut cq = cq.lock();
            cq.ring.count_user(&tracker, queue, 1);
            cq.qps.insert(number, tracker.clone());
        }
        if D::Completions::FLUSHES_ON_EVENT {
            let qp = Object::new(&context.channel, "QP", handle);
            let readers = [(send_cq, cqs[0].clone(), true), (recv_cq, cqs[1].clone(), false)];
            let flush = move || {
                for (id, cq, sends) in &readers {
                    cq.lock().flush_if_failed(*id, &qp, number, *sends);
                }
            };
            context.events.1.lock().insert((spec.token.0, handle), Box::new(flush));
        }
        Ok(Self {
            send: Poster::new(send, QpState::Reset, &context.channel, Queue::Send(handle)),
            recv: recv.map(|recv| {
                Poster::new(recv, QpState::Reset, &context.channel, Queue::Recv(handle))
            }),
            object: Object::new(&context.channel, "QP", handle),
            number,
            capacities: created.capacities.into(),
            cqs,
            cq_ids: [send_cq, recv_cq],
            table: context.cqs.clone(),
            token: spec.token.0,
            listeners: context.events.1.clone(),
        })
    }

    /// Posts the sends that `fill` appends, with one doorbell. If it fails, those before stay posted.
    #[inline(always)]
    pub fn append_sends(
        &self,
        fill: impl FnOnce(&mut Appender<'_, D::SendQueue>) -> Result<()>,
    ) -> Result<()> {
        self.send.append(fill)
    }

    /// The same for receives.
    #[inline(always)]
    pub fn append_receives(
        &self,
        fill: impl FnOnce(&mut Appender<'_, D::RecvQueue>) -> Result<()>,
    ) -> Result<()> {
        self.own_receives()?.append(fill)
    }

    #[inline]
    fn own_receives(&self) -> Result<&Poster<D::RecvQueue>> {
        self.recv
            .as_ref()
            .ok_or_else(|| Error::invalid("the QP takes its receives from an SRQ; post to that"))
    }

    /// Looks at the family's send queue, for a program that will write WQEs itself.
    pub(crate) fn expose<T>(&self, look: impl FnOnce(&D::SendQueue) -> T) -> Result<T> {
        self.object.channel.watch(Queue::Recv(self.object.handle));
        self.object.channel.watch(Queue::Send(self.object.handle));
        Ok(look(&self.send.lock()?.0))
    }

    /// Flushes both queues without the device. A model first writes the CQEs that it holds.
    fn flush(&self) {
        for ((cq, id), sends) in self.cqs.iter().zip(self.cq_ids).zip([true, false]) {
            let mut cq = cq.lock();
            self.object.channel.process(Queue::Completion(id.0));
            cq.flush(self.number, sends);
        }
    }

    /// The kernel's handle for it.
    pub(crate) fn handle(&self) -> u32 {
        self.object.handle
    }

    /// Runs a command that may take it to another state, while nothing is posted.
    fn change<T>(
        &self,
        state: Option<QpState>,
        command: impl FnOnce(&mut D::SendQueue) -> Result<T>,
    ) -> Result<T> {
        let mut send = self.send.lock()?;
        let mut recv = self.recv.as_ref().map(Poster::lock).transpose()?;
        let response = command(&mut send.0)?;
        if let Some(state) = state {
            if state == QpState::Reset {
                self.cqs.iter().for_each(|cq| cq.lock().purge(self.number));
                send.0.reset();
                recv.iter_mut().for_each(|recv| recv.0.reset());
            }
            if state == QpState::Error && D::must_flush(&send.0) {
                self.flush();
            }
            send.1 = state;
            if let Some((queue, known)) = recv.as_deref_mut() {
                queue.enter(state);
                *known = state;
            }
        }
        Ok(response)
    }
}

/// The command that creates a queue pair.
pub(super) fn creation(spec: &QpSpec, pd: PdId, [send_cq, recv_cq]: [CqId; 2]) -> abi::CreateQp {
    abi::CreateQp {
        token: spec.token.0,
        pd: pd.0,
        send_cq: send_cq.0,
        recv_cq: recv_cq.0,
        srq: spec.srq.map_or(0, |srq| srq.0),
        capacities: spec.capacities.into(),
        signal_all: spec.signal_all.into(),
        kind: spec.kind.abi_number(),
        has_srq: spec.srq.is_some().into(),
        reserved: 0,
    }
}

/// The command that sets the attributes in `mask`.
pub(super) fn modification(
    handle: u32,
    attributes: &QpAttributes,
    mask: QpMask,
) -> Result<abi::ModifyQp> {
    if mask.intersects(QpMask::ALT_PATH | QpMask::PATH_MIG_STATE) {
        return Err(Error::unsupported("alternate paths"));
    }
    let (path, attributes) = ((&attributes.path).into(), attributes.into());
    Ok(abi::ModifyQp { path, handle, mask: mask.bits(), attributes, ..Default::default() })
}

impl<D: Driver> QueuePair for DriverQp<D> {
    fn number(&self) -> QpNumber {
        self.number
    }

    fn capacities(&self) -> QpCapacities {
        self.capacities
    }

    fn query(&self) -> Result<QpAttributes> {
        self.object.query_qp(D::QUERY)
    }

    fn modify(&self, attributes: &QpAttributes, mask: QpMask) -> Result<()> {
        D::EXTRAS.check(Extras::RATE_LIMITS, mask.contains(QpMask::RATE_LIMIT))?;
        let base = modification(self.object.handle, attributes, mask)?;
        self.change(mask.contains(QpMask::STATE).then_some(attributes.state), |queue| {
            if !mask.contains(QpMask::RATE_LIMIT) {
                return D::modify_qp(self.object.channel()?, &base, queue);
            }
            self.object
                .call(&abi::ModifyQpEx { base, rate_limit: attributes.rate_limit, reserved: 0 })
                .map(drop)
        })
    }

    #[inline(always)]
    unsafe fn post_send(
        &self,
        requests: &[SendRequest<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        // SAFETY: the caller's promise.
        unsafe { self.send.post(requests, batch) }
    }

    #[inline(always)]
    unsafe fn post_recv(
        &self,
        requests: &[RecvRequest<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        let recv = self.own_receives()?;
        // SAFETY: the caller's promise.
        unsafe { recv.post(requests, batch) }
    }

    fn attach(&self, group: Gid, lid: Lid) -> Result<()> {
        self.object.call(&abi::Attach {
            gid: group.0,
            handle: self.object.handle,
            lid: lid.0,
            reserved: 0,
        })
    }

    fn detach(&self, group: Gid, lid: Lid) -> Result<()> {
        self.object.call(&abi::Detach {
            gid: group.0,
            handle: self.object.handle,
            lid: lid.0,
            reserved: 0,
        })
    }

    fn create_flow(&self, rule: &FlowRule) -> Result<FlowId> {
        self.object.create_flow(rule)
    }

    fn take_reason(&self, completion: &Completion) -> Option<String> {
        D::explain(completion.vendor_error).map(String::from)
    }

    fn seam(&self) -> Option<&dyn seam::QueuePair> {
        Some(self)
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        self.object.channel()?;
        // Its number may be given out again at once, so no other QP is made until it is forgotten.
        let _table = self.table.lock();
        let delivered = self.change(Some(QpState::Reset), |_| self.object.destroy_qp())?;
        self.listeners.lock().remove(&(self.token, self.object.handle));
        for (queue, cq) in self.cqs.iter().enumerate() {
            let Reader { ring, qps, .. } = &mut *cq.lock();
            qps.get(self.number)
                .into_iter()
                .for_each(|tracker| ring.count_user(tracker, queue, -1));
        }
        self.cqs.iter().for_each(|cq| cq.lock().qps.remove(self.number));
        self.send.lock()?.0.release(&*self.object.channel);
        Ok(delivered)
    }
}

impl<D: Driver> seam::QueuePair for DriverQp<D> {
    fn validate(&self, work: &Work<'_>) -> Result<()> {
        let (queue, state) = &*self.send.lock()?;
        queue.check(&work.request, *state)
    }

    unsafe fn submit(&self, &Work { mut request, .. }: &Work<'_>, _: Start) -> Result<()> {
        if let Operation::Internal(Internal::Fail(status)) = request.operation {
            (request.operation, request.sges) = (Operation::Send, &[INVALID_SGE]);
            request.flags.remove(SendFlags::INLINE);
            self.validate(&request.into())?;
            self.object.channel()?.expect_failure(self.object.handle, status);
        }
        // SAFETY: the caller's promise.
        unsafe { self.post_send(&[request], Batch::Prefix) }.map_err(|refusal| refusal.error)
    }
}
