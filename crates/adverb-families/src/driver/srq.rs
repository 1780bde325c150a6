//! Shared receive queues.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use adverb_sys::lock::Lock;
use adverb_uverbs::{Queue, abi};
use adverb_verbs::provider::SharedReceiveQueue;
use adverb_verbs::{
    Batch, EventsDelivered, PostError, QpNumber, QpState, RecvRequest, Result, SrqAttributes,
    SrqId, SrqNumber, SrqSpec, XrcdId,
};

use super::object::Object;
use super::posting::Poster;
use super::reader::Reader;
use super::{Creation, Driver, DriverContext, WorkQueue, foreign};

pub(super) struct DriverSrq<D: Driver> {
    queue: Poster<D::RecvQueue>,
    object: Object,
    number: Option<SrqNumber>,
    xrc: Option<Xrc<D>>,
}

/// Where an XRC queue's completion queue lists it.
struct Xrc<D: Driver> {
    alias: QpNumber,
    reader: Arc<Lock<Reader<D::Completions>>>,
}

impl<D: Driver> DriverSrq<D> {
    pub(super) fn create(context: &DriverContext<D>, spec: &SrqSpec) -> Result<Self> {
        let SrqSpec { token, pd, max_wr, max_sge, xrc } = *spec;
        let undo =
            |created: abi::SrqCreated| abi::DestroySrq { handle: created.handle, reserved: 0 };
        let (token, pd) = (token.0, pd.0);
        let Some((XrcdId(xrcd), cq)) = xrc else {
            let request = abi::CreateSrq { token, pd, max_wr, max_sge, limit: 0 };
            let make = |creation: &mut Creation<'_, _>| context.driver.create_srq(creation);
            let (created, queue) = Creation::run(context.channel(), request, make, undo)?;
            let number = context.driver.srq_number(SrqId(created.handle));
            return Ok(Self::new(context, created.handle, queue, number, None));
        };
        let reader = context.cqs()?.get(&cq).cloned().ok_or_else(|| foreign("CQ"))?;
        let (kind, cq) = (abi::SRQ_XRC, cq.0);
        let request =
            abi::CreateXrcSrq { token, kind, pd, max_wr, max_sge, xrcd, cq, ..Default::default() };
        let make = |creation: &mut Creation<'_, _>| context.driver.create_xrc_srq(creation);
        let (created, (queue, alias, tracker)) =
            Creation::run(context.channel(), request, make, undo)?;
        reader.lock().qps.insert(alias, tracker);
        let (number, xrc) = (SrqNumber(created.number), Xrc { alias, reader });
        Ok(Self::new(context, created.handle, queue, Some(number), Some(xrc)))
    }

    fn new(
        context: &DriverContext<D>,
        handle: u32,
        queue: D::RecvQueue,
        number: Option<SrqNumber>,
        xrc: Option<Xrc<D>>,
    ) -> Self {
        // It has no states, and takes requests as a ready queue pair's receive queue does.
        let queue = Poster::new(queue, QpState::Rts, &context.channel, Queue::SharedRecv(handle));
        Self { queue, object: Object::new(&context.channel, "SRQ", handle), number, xrc }
    }
}

impl<D: Driver> SharedReceiveQueue for DriverSrq<D> {
    fn id(&self) -> SrqId {
        SrqId(self.object.handle)
    }

    fn number(&self) -> Option<SrqNumber> {
        self.number
    }

    fn query(&self) -> Result<SrqAttributes> {
        let abi::Srq { max_wr, max_sge, limit, .. } =
            self.object.call(&abi::QuerySrq { handle: self.object.handle, reserved: 0 })?;
        let (max_wr, max_sge) = D::srq_size(&self.queue.lock()?.0).unwrap_or((max_wr, max_sge));
        Ok(SrqAttributes { max_wr, max_sge, limit })
    }

    fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        let request = abi::ModifySrq {
            handle: self.object.handle,
            mask: u32::from(max_wr.is_some()) | u32::from(limit.is_some()) << 1,
            max_wr: max_wr.unwrap_or(0),
            limit: limit.unwrap_or(0),
        };
        D::modify_srq(self.object.channel()?, &request, &mut self.queue.lock()?.0)
    }

    unsafe fn post(&self, requests: &[RecvRequest<'_>], batch: Batch) -> Result<(), PostError> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.post(requests, batch) }
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        let request = abi::DestroySrq { handle: self.object.handle, reserved: 0 };
        let asynchronous = self.object.destroy(&request)?;
        self.queue.lock()?.0.release(&*self.object.channel);
        if let Some(Xrc { alias, reader }) = &self.xrc {
            let mut reader = reader.lock();
            reader.purge(*alias);
            reader.qps.remove(*alias);
        }
        Ok(EventsDelivered { completion: 0, asynchronous })
    }
}

/// A `T` for each of a context's shared receive queues.
pub struct SrqTable<T>(Lock<HashMap<SrqId, Weak<T>>>);

impl<T> SrqTable<T> {
    pub fn new() -> Self {
        Self(Lock::default())
    }

    /// Lists a queue for as long as `shared` is kept.
    pub fn add(&self, srq: SrqId, shared: &Arc<T>) {
        self.0.lock().insert(srq, Arc::downgrade(shared));
    }

    pub fn find(&self, srq: SrqId) -> Result<Arc<T>> {
        self.0.lock().get(&srq).and_then(Weak::upgrade).ok_or_else(|| foreign("SRQ"))
    }
}
