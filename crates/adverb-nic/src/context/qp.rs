//! Queue pairs.

use adverb_verbs::provider::QueuePair;
use adverb_verbs::seam::{self, ShortMessageSink, Start, Work};
use adverb_verbs::{
    Batch, Completion, Error, EventsDelivered, Failure, FlowId, FlowRule, Gid, Lid, PostError,
    QpAttributes, QpCapacities, QpMask, QpNumber, QpState, RecvRequest, Result, SendRequest,
    ensure,
};

use super::Handle;
use crate::Link;
use crate::device::Member;
use crate::host::{Host, backlog, multicast, requester};
use crate::objects::qp::QpIndex;
use crate::objects::steering::Sink;
use crate::objects::xrc::HolderId;

pub struct Pair {
    pub(super) handle: Handle<QpIndex>,
    pub(super) number: QpNumber,
    pub(super) capacities: QpCapacities,
}

/// An XRC target.
pub struct Target {
    pub(super) handle: Handle<HolderId>,
    pub(super) number: QpNumber,
}

impl Pair {
    /// Runs a step of the data path on its transport.
    #[inline(always)]
    fn with<T, E: From<Error>>(
        &self,
        step: impl FnOnce(&mut Host<'_>, QpIndex) -> Result<T, E>,
    ) -> Result<T, E> {
        let Handle { device, owner, id } = &self.handle;
        let mut shard = device.get()?.shards.lock_home(Member::Qp(*id)).1;
        step(&mut shard.host_of(*owner, *id)?, *id)
    }

    /// Runs a verb on its transport, once all that has been sent to that is dealt with.
    fn caught_up<T>(&self, verb: impl FnOnce(&mut Host<'_>, QpIndex) -> Result<T>) -> Result<T> {
        let Handle { device, owner, id } = &self.handle;
        verb(&mut device.get()?.catch_up(*id).host_of(*owner, *id)?, *id)
    }
}

impl QueuePair for Pair {
    fn number(&self) -> QpNumber {
        self.number
    }

    fn capacities(&self) -> QpCapacities {
        self.capacities
    }

    fn query(&self) -> Result<QpAttributes> {
        self.caught_up(|host, index| Ok(host.qps[index].qp.attributes))
    }

    fn modify(&self, attributes: &QpAttributes, mask: QpMask) -> Result<()> {
        let Handle { device, owner, id } = &self.handle;
        let device = device.get()?;
        if device.config.link == Link::Iwarp {
            if mask.is_empty() {
                return Ok(());
            }
            let names_rts = mask.contains(QpMask::STATE) && attributes.state == QpState::Rts;
            ensure!(
                !names_rts || self.query()?.state == QpState::Rts,
                "on iWARP only a connection takes a QP to RTS: use rdma_connect and rdma_accept"
            );
        }
        device.modify_qp(*owner, *id, attributes, mask)
    }

    unsafe fn post_send(
        &self,
        requests: &[SendRequest<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        self.with(
            #[inline(always)]
            |host, index| {
                requester::anticipate(host, index);
                // SAFETY: by this function's contract.
                let posted = unsafe { host.qps[index].qp.post_send(host.objects, requests, batch) };
                requester::transmit(host, index);
                posted
            },
        )
    }

    unsafe fn post_recv(
        &self,
        requests: &[RecvRequest<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        self.with(
            #[inline(always)]
            |host, index| {
                let qp = &mut host.qps[index].qp;
                let (posted, queue) =
                    (qp.post_recv(host.objects, requests, batch), qp.parts.receive_queue);
                backlog::receives_posted(host, queue);
                posted
            },
        )
    }

    fn attach(&self, group: Gid, lid: Lid) -> Result<()> {
        self.caught_up(|host, index| multicast::attach(host, index, group, lid))
    }

    fn detach(&self, group: Gid, _: Lid) -> Result<()> {
        self.caught_up(|host, index| multicast::detach(host, index, group))
    }

    fn create_flow(&self, rule: &FlowRule) -> Result<FlowId> {
        let Handle { device, owner, id } = &self.handle;
        device.get()?.create_flow(*owner, Sink::Raw(*id), rule)
    }

    fn take_reason(&self, completion: &Completion) -> Option<String> {
        self.caught_up(|host, index| Ok(host.qps[index].qp.take_reason(completion))).ok()?
    }

    fn failure(&self) -> Option<Failure> {
        self.caught_up(|host, index| Ok(host.qps[index].qp.failure.clone())).ok()?
    }

    fn seam(&self) -> Option<&dyn seam::QueuePair> {
        Some(self)
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        self.handle.device.destroy(|device| device.destroy_qp(self.handle.owner, self.handle.id))
    }
}

impl seam::QueuePair for Pair {
    fn validate(&self, work: &Work<'_>) -> Result<()> {
        self.with(|host, index| {
            work.path.map_or(Ok(()), |path| host.setup.port.check_path(path))?;
            host.qps[index].qp.validate(host.objects, work)
        })
    }

    unsafe fn submit(&self, work: &Work<'_>, start: Start) -> Result<()> {
        self.with(|host, index| {
            requester::anticipate(host, index);
            work.path.map_or(Ok(()), |path| host.setup.port.check_path(path))?;
            // SAFETY: by this function's contract.
            unsafe { host.qps[index].qp.submit(host.objects, work) }?;
            if start == Start::Now {
                requester::transmit(host, index);
            }
            Ok(())
        })
    }

    fn start(&self) {
        // A queue pair that has gone has nothing to start.
        let _ = self.with(|host, index| {
            requester::resume(host, index);
            Result::<()>::Ok(())
        });
    }

    fn divert_short_messages(&self, limit: u32, sink: Box<ShortMessageSink>) {
        let _ = self.caught_up(|host, index| {
            let receive = &mut host.qps[index].qp.receive;
            (receive.short_limit, receive.short_sink) = (limit, Some(sink));
            Ok(())
        });
    }
}

impl QueuePair for Target {
    fn number(&self) -> QpNumber {
        self.number
    }

    fn capacities(&self) -> QpCapacities {
        QpCapacities::default()
    }

    fn query(&self) -> Result<QpAttributes> {
        let Handle { device, owner, id } = &self.handle;
        Ok(device.get()?.xrc.target(*owner, *id)?.attributes())
    }

    fn modify(&self, attributes: &QpAttributes, mask: QpMask) -> Result<()> {
        let Handle { device, owner, id } = &self.handle;
        device.get()?.modify_target(*owner, *id, attributes, mask)
    }

    unsafe fn post_send(&self, _: &[SendRequest<'_>], _: Batch) -> Result<(), PostError> {
        Err(Error::invalid("an XRC target has no send queue").into())
    }

    unsafe fn post_recv(&self, _: &[RecvRequest<'_>], _: Batch) -> Result<(), PostError> {
        Err(Error::invalid("an XRC target has no receive queue; post to an XRC SRQ").into())
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        let Handle { device, owner, id } = &self.handle;
        device.destroy(|device| device.xrc.release_target(*owner, *id))
    }
}
