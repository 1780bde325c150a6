//! Shared receive queues.

use adverb_uverbs::{Queue, abi};
use adverb_verbs::provider::SharedReceiveQueue;
use adverb_verbs::{
    Batch, Error, EventsDelivered, PostError, QpState, RecvRequest, Result, SrqAttributes, SrqId,
    SrqNumber, SrqSpec,
};

use super::context::Line;
use super::lifetime::Lifetime;
use super::posting::Poster;
use super::{Creation, Driver, DriverContext, WorkQueue};

pub(super) struct DriverSrq<D: Driver> {
    queue: Poster<D::RecvQueue>,
    line: Line,
    handle: u32,
    lifetime: Lifetime,
}

impl<D: Driver> DriverSrq<D> {
    pub(super) fn create(context: &DriverContext<D>, spec: &SrqSpec) -> Result<Self> {
        let SrqSpec { token, pd, max_wr, max_sge, xrc: None } = *spec else {
            return Err(Error::unsupported("XRC"));
        };
        let (abi::SrqCreated { handle, .. }, queue) = Creation::run(
            context.channel(),
            abi::CreateSrq { token: token.0, pd: pd.0, max_wr, max_sge, limit: 0 },
            |creation| context.driver.create_srq(creation),
            |created| abi::DestroySrq { handle: created.handle, reserved: 0 },
        )?;
        // It has no states, and takes requests as a ready queue pair's receive queue does.
        let queue = Poster::new(queue, QpState::Rts, Queue::SharedRecv(handle));
        Ok(Self { queue, line: context.line.clone(), handle, lifetime: Lifetime::new("SRQ") })
    }
}

impl<D: Driver> SharedReceiveQueue for DriverSrq<D> {
    fn id(&self) -> SrqId {
        SrqId(self.handle)
    }

    fn number(&self) -> Option<SrqNumber> {
        None
    }

    fn query(&self) -> Result<SrqAttributes> {
        self.lifetime.check()?;
        let abi::Srq { max_wr, max_sge, limit, .. } =
            self.line.channel.call(&abi::QuerySrq { handle: self.handle, reserved: 0 })?;
        Ok(SrqAttributes { max_wr, max_sge, limit })
    }

    fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.lifetime.check()?;
        let request = abi::ModifySrq {
            handle: self.handle,
            mask: u32::from(max_wr.is_some()) | u32::from(limit.is_some()) << 1,
            max_wr: max_wr.unwrap_or(0),
            limit: limit.unwrap_or(0),
        };
        D::modify_srq(&*self.line.channel, &request, &mut self.queue.locked.lock().0)
    }

    unsafe fn post(&self, requests: &[RecvRequest<'_>], batch: Batch) -> Result<(), PostError> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.post(&self.line, requests, batch) }
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        let request = abi::DestroySrq { handle: self.handle, reserved: 0 };
        let asynchronous = self.lifetime.end(|| self.line.channel.call(&request))?;
        self.queue.locked.lock().0.release(&*self.line.channel);
        Ok(EventsDelivered { completion: 0, asynchronous })
    }
}
