//! Shared receive queues.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use adverb_verbs::{QpType, SrqId, SrqNumber, SrqSpec, Token, ensure, provider};

use crate::completion::{CqHandle, Lease, Role};
use crate::domain::Pd;
use crate::error::destroyed;
use crate::request::{ReceiveQueue, ReceiveTarget};
use crate::{CompletionQueue, Device, Domain, Receive, Result, Transport, Ud, Xrc, XrcDomain};

/// Receives that any number of queue pairs of transport `T` draw on. They keep it alive.
///
/// A receive that a dropped queue pair had taken stays here until the queue itself goes. To get
/// those back, [`close`](crate::Qp::close) the queue pair and poll before dropping it.
pub struct SharedReceiveQueue<T> {
    queue: ReceiveQueue,
    pub(super) handle: Arc<SrqHandle>,
    transport: PhantomData<T>,
}

pub struct SrqHandle {
    raw: Arc<dyn provider::SharedReceiveQueue>,
    token: Token,
    lease: Option<Lease>,
    cq: Arc<CqHandle>,
    pd: Arc<Pd>,
    _xrc: Option<XrcDomain>,
}

impl<T: Transport> SharedReceiveQueue<T> {
    pub(crate) fn new(
        domain: &Domain,
        cq: &CompletionQueue,
        depth: u32,
        pieces: u32,
        xrc: Option<&XrcDomain>,
    ) -> Result<Self> {
        ensure!(depth != 0, "a queue's depth must be at least 1");
        let (device, pd) = (domain.device(), Arc::clone(&domain.pd));
        let (cq, token) = (Arc::clone(cq.handle(device)?), device.new_token());
        let xrcd = xrc.map(|xrc| xrc.id(device)).transpose()?;
        let spec = SrqSpec {
            token,
            pd: pd.id,
            max_wr: depth,
            max_sge: pieces,
            xrc: xrcd.map(|id| (id, cq.id())),
        };
        let raw = device.context().create_srq(&spec)?.into();
        let mut handle = SrqHandle { raw, token, lease: None, cq, pd, _xrc: xrc.cloned() };
        let (tickets, lease) = handle.cq.open_lane(depth, receive_role(T::KIND))?;
        handle.lease = Some(lease);
        let queue = ReceiveQueue::new(
            ReceiveTarget::Shared(Arc::clone(&handle.raw)),
            tickets,
            pieces,
            device,
        );
        Ok(Self { queue, handle: Arc::new(handle), transport: PhantomData })
    }

    /// Posts a receive. If that is refused, the error holds the buffer.
    #[inline(always)]
    pub fn receive<'a>(&mut self, receive: impl Into<Receive<'a>>) -> Result<()> {
        self.queue.post(receive.into())
    }

    /// Posts a batch of receives, whole or not at all.
    #[inline]
    pub fn receive_all<'a>(
        &mut self,
        batch: impl IntoIterator<Item: Into<Receive<'a>>>,
    ) -> Result<()> {
        self.queue.post_all(batch.into_iter().map(Into::into))
    }

    /// Asks for one [`SrqLimitReached`](crate::verbs::EventKind::SrqLimitReached) event when fewer
    /// than `limit` receives are left.
    pub fn set_limit(&mut self, limit: u32) -> Result<()> {
        Ok(self.handle.raw.modify(None, Some(limit))?)
    }

    /// What asynchronous events name it by.
    pub fn token(&self) -> Token {
        self.handle.token
    }
}

impl SharedReceiveQueue<Xrc> {
    /// What senders [name](crate::Request::to) it by.
    pub fn number(&self) -> SrqNumber {
        self.handle.raw.number().expect("an XRC queue has a number")
    }
}

impl<T> fmt::Debug for SharedReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedReceiveQueue").field(&self.handle.id().0).finish()
    }
}

impl SrqHandle {
    pub fn id(&self) -> SrqId {
        self.raw.id()
    }

    /// Where its receives complete, for a queue pair of `device`.
    pub fn cq(&self, device: &Device) -> Result<&Arc<CqHandle>> {
        device.check_owns("the shared receive queue", &self.pd.device)?;
        Ok(&self.cq)
    }
}

impl Drop for SrqHandle {
    fn drop(&mut self) {
        if destroyed("a shared receive queue", self.raw.destroy())
            && let Some(lease) = self.lease.take()
        {
            lease.release();
        }
    }
}

pub(super) fn receive_role(kind: QpType) -> Role {
    Role::Receive { header: if kind == QpType::Ud { Ud::HEADER as u32 } else { 0 } }
}
