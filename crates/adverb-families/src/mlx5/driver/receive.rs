//! Encoding receives. Their only doorbell is the count in the record.

use std::mem;
use std::sync::Arc;

use adverb_sys::lock::Lock;
use adverb_uverbs::Channel;
use adverb_uverbs::dma::{DmaBuffer, barrier};
use adverb_verbs::{CompletionOpcode, QpState, RecvRequest, Result};

use super::direct::{RingLayout, SrqLayout};
use crate::driver::grant::check_receive;
use crate::driver::ledger::{Ledger, Recorder};
use crate::driver::tags::{Issuer, Tags};
use crate::driver::{Handle, WorkQueue};
use crate::mlx5::layouts::{Buffer, RecvHeader, recv_signature};
use crate::mlx5::rings::{Count, RecvRing, RecvShape};

/// A receive queue, shared or not.
pub struct RecvQueue {
    ring: RecvRing,
    record: Count,
    posted: u32,
    max_sge: u32,
    order: Order,
    /// What its CQEs name it by, if it receives frames.
    _handle: Option<Handle>,
    /// A raw packet queue pair's record must stay zero until RTR. So until then `record` is a spare
    /// word, and this is the true one; afterwards they are the other way round.
    other_record: Option<Count>,
    is_ready: bool,
}

enum Order {
    /// A queue pair's own WQEs are used in turn.
    Own { recorder: Recorder, qp: u32 },
    /// Each shared one names the next, so one must always be free.
    Shared { issuer: Issuer, shared: Arc<Shared> },
}

/// What a shared receive queue's queue pairs and completion queues know of it.
pub struct Shared {
    pub tags: Lock<Tags>,
    pub ring: RecvRing,
    pub record: Count,
    pub number: u32,
    index: Handle,
    address: u64,
}

/// The polling side of a receive queue.
#[derive(Clone)]
pub enum Receives {
    Own(Ledger, RecvRing),
    Shared(Arc<Shared>),
}

impl From<Arc<Shared>> for Receives {
    fn from(shared: Arc<Shared>) -> Self {
        Self::Shared(shared)
    }
}

impl Receives {
    #[inline]
    pub fn ring(&self) -> &RecvRing {
        match self {
            Self::Own(_, ring) => ring,
            Self::Shared(shared) => &shared.ring,
        }
    }

    /// Frees the receive whose CQE has this `counter`, and returns its id.
    #[inline(always)]
    pub fn retire(&self, counter: u16) -> Option<u64> {
        match self {
            Self::Own(ledger, _) => ledger.retire_unit(),
            Self::Shared(shared) => Some(shared.tags.lock().retire(counter)),
        }
    }
}

impl Shared {
    pub fn index(&self) -> u32 {
        self.index.value() as u32
    }

    pub fn layout(&self) -> SrqLayout {
        let (address, shape) = (self.address, self.ring.shape);
        let ring = RingLayout { address, entries: shape.entries, stride: shape.stride() as u32 };
        SrqLayout { ring, record: address + shape.bytes() as u64, number: self.number }
    }
}

impl RecvQueue {
    pub(super) fn own(ring: RecvRing, record: Count, qp: u32) -> Self {
        let recorder = Recorder::new(ring.shape.entries, ring.shape.entries);
        Self::new(ring, record, Order::Own { recorder, qp })
    }

    fn new(ring: RecvRing, record: Count, order: Order) -> Self {
        let max_sge = ring.shape.max_sge();
        Self {
            ring,
            record,
            posted: 0,
            max_sge,
            order,
            _handle: None,
            other_record: None,
            is_ready: false,
        }
    }

    /// Makes it one that receives frames, and with a `spare` word one of a raw packet queue pair.
    pub(super) fn for_frames(mut self, handle: Handle, spare: Option<Count>) -> Self {
        if let Order::Own { qp, .. } = self.order {
            handle.assign(qp);
        }
        self.other_record = spare.map(|spare| mem::replace(&mut self.record, spare));
        Self { _handle: Some(handle), ..self }
    }

    /// A shared queue whose record follows its ring in `memory`.
    pub(super) fn shared(
        memory: &Arc<DmaBuffer>,
        shape: RecvShape,
        number: u32,
        index: Handle,
    ) -> Result<(Self, Arc<Shared>)> {
        let (ring, issuer) = (RecvRing::new(memory, shape)?, Issuer::new(shape.entries));
        for next in 1..shape.entries {
            ring.wqe(next - 1).put(&link(next as u16));
        }
        let record = || Count::new(memory, shape.bytes());
        let (tags, address) = (Lock::new(issuer.tags()), memory.address());
        let shared = Arc::new(Shared {
            tags,
            ring: ring.clone(),
            record: record()?,
            number,
            index,
            address,
        });
        let order = Order::Shared { issuer, shared: shared.clone() };
        Ok((Self::new(ring, record()?, order), shared))
    }

    pub(super) fn tracker(&self) -> Receives {
        match &self.order {
            Order::Own { recorder, .. } => Receives::Own(recorder.ledger(), self.ring.clone()),
            Order::Shared { shared, .. } => shared.clone().into(),
        }
    }

    /// Signs the WQE that is being posted, which has so many `buffers`. No shared one is signed.
    #[inline(never)]
    fn sign(&self, buffers: u32) {
        let Order::Own { qp, .. } = self.order else { return };
        let mut wqe = self.ring.wqe(self.posted);
        wqe.clone().put(&RecvHeader::default());
        let signature = recv_signature(&wqe.clone().bytes(1 + buffers), qp, self.posted as u16);
        wqe.put(&RecvHeader { signature, ..RecvHeader::default() });
    }
}

#[inline]
fn link(next: u16) -> RecvHeader {
    RecvHeader { next: next.into(), ..RecvHeader::default() }
}

impl WorkQueue for RecvQueue {
    type Request<'a> = RecvRequest<'a>;

    #[inline(always)]
    fn check(&self, request: &RecvRequest<'_>, state: QpState) -> Result<()> {
        check_receive(request, state, self.max_sge)?;
        Ok(())
    }

    #[inline]
    fn room(&self) -> u32 {
        match &self.order {
            Order::Own { recorder, .. } => recorder.room(),
            Order::Shared { issuer, .. } => issuer.room() - 1,
        }
    }

    #[inline(always)]
    unsafe fn write(&mut self, &RecvRequest { id, sges }: &RecvRequest<'_>) {
        let mut to = match &mut self.order {
            Order::Own { recorder, .. } => {
                recorder.record(1, id, 0, CompletionOpcode::Recv);
                let mut to = self.ring.wqe(self.posted);
                to.skip(self.ring.shape.header);
                to
            }
            Order::Shared { issuer, .. } => {
                let mut to = self.ring.wqe(issuer.issue(id).into());
                to.put(&link(issuer.upcoming()));
                to
            }
        };
        let first = to.at;
        to.put_buffers(sges);
        let buffers = to.at.wrapping_sub(first);
        if buffers < self.max_sge {
            to.put(&Buffer::END);
        }
        if self.ring.shape.header != 0 {
            self.sign(buffers);
        }
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline(always)]
    fn ring(&mut self, _: &dyn Channel) -> Result<()> {
        barrier::to_device();
        self.record.set(self.posted & 0xffff);
        Ok(())
    }

    fn enter(&mut self, state: QpState) {
        let is_ready = !matches!(state, QpState::Reset | QpState::Init);
        if let Some(other) = &mut self.other_record
            && mem::replace(&mut self.is_ready, is_ready) != is_ready
        {
            mem::swap(&mut self.record, other);
            self.record.set(self.posted & 0xffff);
        }
    }

    fn reset(&mut self) {
        if let Order::Own { recorder, .. } = &mut self.order {
            recorder.restart(0);
            self.record.set(0);
            self.posted = 0;
        }
    }
}
