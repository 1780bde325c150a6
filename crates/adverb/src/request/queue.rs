//! Send and receive queues, as the program posts to them.

use std::sync::Arc;

use adverb_verbs::{Batch, Operation, PostError, RecvRequest, SendFlags, SendRequest, provider};

use super::slots::{Place, Post, Slots};
use super::{Flaw, Landing, Owning, Receive, Work};
use crate::completion::{Held, Tickets};
use crate::memory::Extent;
use crate::{Device, Result};

pub struct SendQueue {
    target: Arc<dyn provider::QueuePair>,
    slots: Slots<SendRequest<'static>>,
}

pub struct ReceiveQueue {
    target: ReceiveTarget,
    slots: Slots<RecvRequest<'static>>,
}

pub enum ReceiveTarget {
    Own(Arc<dyn provider::QueuePair>),
    Shared(Arc<dyn provider::SharedReceiveQueue>),
}

impl SendQueue {
    /// The lane of `tickets` must stay open until `target` is destroyed.
    pub fn new(
        target: Arc<dyn provider::QueuePair>,
        tickets: Tickets,
        pieces: u32,
        device: &Device,
    ) -> Self {
        Self { target, slots: Slots::new(tickets, pieces, device) }
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.slots.room()
    }

    #[inline(always)]
    pub fn post(&mut self, work: Owning<Work<'_>>) -> Result<()> {
        // SAFETY: `Slots` keeps the memory.
        self.slots.post(work, |list| unsafe { self.target.post_send(list, Batch::Whole) })
    }

    #[inline]
    pub fn post_all<'a>(&mut self, batch: impl Iterator<Item = Owning<Work<'a>>>) -> Result<()> {
        // SAFETY: `Slots` keeps the memory.
        self.slots.post_all(batch, |list| unsafe { self.target.post_send(list, Batch::Whole) })
    }
}

impl ReceiveQueue {
    /// The lane of `tickets` must stay open until `target` is destroyed.
    pub fn new(target: ReceiveTarget, tickets: Tickets, pieces: u32, device: &Device) -> Self {
        Self { target, slots: Slots::new(tickets, pieces, device) }
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.slots.room()
    }

    #[inline(always)]
    pub fn post(&mut self, receive: Receive<'_>) -> Result<()> {
        // SAFETY: `Slots` keeps the memory.
        self.slots.post(receive.0, |list| unsafe { self.target.post(list) })
    }

    #[inline]
    pub fn post_all<'a>(&mut self, batch: impl Iterator<Item = Receive<'a>>) -> Result<()> {
        // SAFETY: `Slots` keeps the memory.
        self.slots
            .post_all(batch.map(|receive| receive.0), |list| unsafe { self.target.post(list) })
    }
}

impl ReceiveTarget {
    /// # Safety
    ///
    /// As for [`provider::QueuePair::post_recv`].
    #[inline(always)]
    unsafe fn post(&self, requests: &[RecvRequest<'_>]) -> Result<(), PostError> {
        // SAFETY: by this function's contract.
        unsafe {
            match self {
                Self::Own(qp) => qp.post_recv(requests, Batch::Whole),
                Self::Shared(srq) => srq.post(requests, Batch::Whole),
            }
        }
    }
}

impl Post for Work<'_> {
    type Wire<'e> = SendRequest<'e>;

    #[inline(always)]
    fn describe<'e>(self, held: &mut Held, place: Place<'_, 'e>) -> Result<SendRequest<'e>, Flaw> {
        let Place { device, ticket, is_last, room } = place;
        let Self { id, operation, mut flags, local, reach, destination, route } = self;
        let (sges, length) = local.describe(held, device, Extent::Contents, room)?;
        let length = if matches!(operation, Operation::AtomicWrite { .. }) { 8 } else { length };
        if length > reach {
            return Err(Flaw::Reach { length, reach });
        }
        // The device fails a message that is too long for the cast.
        (held.id, held.length, held.opcode) = (id, length as u32, operation.completion_opcode());
        if let Some(route) = route {
            device.owns("the route", &route.handle.pd.device)?;
            held.path = Some(Arc::clone(&route.handle));
        }
        if is_last {
            // Otherwise nothing might ever free a slot.
            flags |= SendFlags::SIGNALED;
        }
        held.is_signaled = flags.contains(SendFlags::SIGNALED);
        Ok(SendRequest { id: ticket, operation, flags, sges, destination })
    }
}

impl Post for Landing<'_> {
    type Wire<'e> = RecvRequest<'e>;

    #[inline(always)]
    fn describe<'e>(self, held: &mut Held, place: Place<'_, 'e>) -> Result<RecvRequest<'e>, Flaw> {
        held.id = self.id;
        let (sges, _) = self.local.describe(held, place.device, Extent::Capacity, place.room)?;
        Ok(RecvRequest { id: place.ticket, sges })
    }
}
