//! Shared receive queues.

use adverb_verbs::provider::SharedReceiveQueue;
use adverb_verbs::{
    Batch, EventsDelivered, PostError, RecvRequest, Result, SrqAttributes, SrqId, SrqNumber,
};

use super::Handle;

pub struct Queue {
    pub(super) handle: Handle<SrqId>,
    pub(super) number: Option<SrqNumber>,
}

impl SharedReceiveQueue for Queue {
    fn id(&self) -> SrqId {
        self.handle.id
    }

    fn number(&self) -> Option<SrqNumber> {
        self.number
    }

    fn query(&self) -> Result<SrqAttributes> {
        let Handle { node, owner, id } = &self.handle;
        Ok(node.engine()?.srq(*owner, *id)?.attributes())
    }

    fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        let Handle { node, owner, id } = &self.handle;
        node.engine()?.srq(*owner, *id)?.modify(max_wr, limit)
    }

    unsafe fn post(&self, requests: &[RecvRequest<'_>], batch: Batch) -> Result<(), PostError> {
        let Handle { node, owner, id } = &self.handle;
        let mut engine = node.engine()?;
        let posted = engine.srq(*owner, *id)?.post(requests, batch);
        engine.receives_posted(*id);
        posted
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        self.handle.node.destroy(|engine| engine.destroy_srq(self.handle.owner, self.handle.id))
    }
}
