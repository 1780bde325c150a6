//! Work queues, indirection tables and RSS queue pairs.

use std::collections::HashMap;
use std::sync::Arc;

use adverb_sys::lock::Lock;
use adverb_uverbs::steering::{
    CreateTable, CreateWq, DestroyWq, ModifyWq, QP_HAS_TABLE, WQ_STRIPS_VLAN,
};
use adverb_uverbs::{Queue, abi};
use adverb_verbs::provider::QueuePair;
use adverb_verbs::{
    Batch, Error, EventsDelivered, PostError, QpAttributes, QpCapacities, QpMask, QpNumber, QpSpec,
    QpState, QpType, RecvRequest, Result, RssSpec, SendRequest, TableId, ensure,
};
use zerocopy::IntoBytes;

use super::bare::BareQp;
use super::object::Object;
use super::posting::Poster;
use super::reader::Reader;
use super::{Creation, Driver, DriverContext, WorkQueue, foreign};

/// The handles of a context's work queues. Its lock is taken before any queue's.
pub(super) type Wqs = Lock<HashMap<QpNumber, u32>>;

pub(super) fn create_table<D: Driver>(
    context: &DriverContext<D>,
    queues: &[QpNumber],
) -> Result<TableId> {
    let (size, wqs) = (queues.len(), context.wqs.lock());
    ensure!(size.is_power_of_two(), "the table has {size} entries, not a power of two");
    let handles =
        queues.iter().map(|queue| wqs.get(queue).copied().ok_or_else(|| foreign("work queue")));
    let (request, handles) = (
        CreateTable { comp_mask: 0, log_size: size.ilog2() },
        handles.collect::<Result<Vec<_>>>()?,
    );
    Ok(TableId(context.channel().call_long(&request, handles.as_bytes())?.handle))
}

pub(super) fn create_rss_qp<D: Driver>(
    context: &DriverContext<D>,
    spec: &RssSpec,
) -> Result<BareQp> {
    let base = abi::CreateQp { pd: spec.pd.0, kind: QpType::Raw as u8, ..Default::default() };
    let (created, ()) = Creation::run(
        context.channel(),
        abi::CreateQpEx {
            base,
            comp_mask: QP_HAS_TABLE,
            table: spec.table.0,
            ..Default::default()
        },
        |creation| context.driver.create_rss_qp(creation, spec),
        |created| abi::DestroyQp { handle: created.base.handle, reserved: 0 },
    )?;
    Ok(BareQp::new(context, created.base))
}

/// A work queue of the family `D`.
pub(super) struct DriverWq<D: Driver> {
    queue: Poster<D::RecvQueue>,
    object: Object,
    number: QpNumber,
    capacities: QpCapacities,
    cq: Arc<Lock<Reader<D::Completions>>>,
    wqs: Arc<Wqs>,
}

impl<D: Driver> DriverWq<D> {
    pub(super) fn create(context: &DriverContext<D>, spec: &QpSpec) -> Result<Self> {
        let (Some(pd), Some(id)) = (spec.pd, spec.recv_cq) else {
            return Err(Error::invalid("a work queue needs a PD and a CQ"));
        };
        let cq = context.cqs()?.get(&id).cloned().ok_or_else(|| foreign("CQ"))?;
        let QpCapacities { max_recv_wr: max_wr, max_recv_sge: max_sge, .. } = spec.capacities;
        let mut wqs = context.wqs.lock();
        let (created, (queue, tracker)) = Creation::run(
            context.channel(),
            CreateWq {
                token: spec.token.0,
                pd: pd.0,
                cq: id.0,
                max_wr,
                max_sge,
                flags: WQ_STRIPS_VLAN * u32::from(spec.strip_vlan),
                ..Default::default()
            },
            |creation| context.driver.create_wq(creation),
            |created| DestroyWq { comp_mask: 0, handle: created.handle },
        )?;
        let (handle, number) = (created.handle, QpNumber(created.number));
        let (max_recv_wr, max_recv_sge) = (created.max_wr, created.max_sge);
        wqs.insert(number, handle);
        cq.lock().qps.insert(number, tracker);
        Ok(Self {
            queue: Poster::new(queue, QpState::Reset, &context.channel, Queue::Recv(handle)),
            object: Object::new(&context.channel, "work queue", handle),
            number,
            capacities: QpCapacities { max_recv_wr, max_recv_sge, ..QpCapacities::default() },
            cq,
            wqs: context.wqs.clone(),
        })
    }

    /// Runs a command that may take it to another state, while nothing is posted.
    fn change<T>(&self, state: Option<QpState>, command: impl FnOnce() -> Result<T>) -> Result<T> {
        let (queue, known) = &mut *self.queue.lock()?;
        let response = command()?;
        if state == Some(QpState::Reset) {
            self.cq.lock().purge(self.number);
            queue.reset();
        }
        *known = state.unwrap_or(*known);
        Ok(response)
    }
}

impl<D: Driver> QueuePair for DriverWq<D> {
    fn number(&self) -> QpNumber {
        self.number
    }

    fn capacities(&self) -> QpCapacities {
        self.capacities
    }

    fn query(&self) -> Result<QpAttributes> {
        Err(Error::unsupported("querying a work queue"))
    }

    fn modify(&self, attributes: &QpAttributes, mask: QpMask) -> Result<()> {
        let request = ModifyWq::encode(self.object.handle, attributes, mask)?;
        self.change(mask.contains(QpMask::STATE).then_some(attributes.state), || {
            D::modify_wq(self.object.channel()?, &request)
        })
    }

    unsafe fn post_send(&self, _: &[SendRequest<'_>], _: Batch) -> Result<(), PostError> {
        Err(Error::invalid("a work queue only receives").into())
    }

    unsafe fn post_recv(
        &self,
        requests: &[RecvRequest<'_>],
        batch: Batch,
    ) -> Result<(), PostError> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.post(requests, batch) }
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        self.object.channel()?;
        let (mut wqs, request) =
            (self.wqs.lock(), DestroyWq { comp_mask: 0, handle: self.object.handle });
        let destroy = || self.object.destroy(&request);
        let destroyed = self.change(Some(QpState::Reset), destroy)?;
        self.cq.lock().qps.remove(self.number);
        wqs.remove(&self.number);
        Ok(EventsDelivered { completion: 0, asynchronous: destroyed.events })
    }
}
