//! Receive queues, shared or not.

use adverb_sys::span::Span;
use adverb_verbs::seam::{MAX_SHORT_MESSAGE, ShortMessageSink};
use adverb_verbs::{
    Batch, CqId, EventKind, PdId, PostError, RecvRequest, Refusal, Result, Sge, SrqAttributes,
    SrqNumber, XrcdId, check_sges, ensure,
};

use super::fifo::Fifo;
use super::notifier::Notifier;
use super::qp::QpIndex;
use crate::limits::{MAX_SGE, MAX_SRQ_WR};

pub struct ReceiveQueue {
    pub pd: PdId,
    attributes: SrqAttributes,
    requests: Fifo<Request>,
    /// The entries of each request after its first.
    sges: Fifo<Sge>,
    /// Requests that have left the queue, but whose completions have not been polled.
    unpolled: u32,
    /// Whether a message has waited in vain since the last post. The next need not wait.
    starved: bool,
    /// What only a shared queue has.
    pub shared: Option<Shared>,
}

#[derive(Clone, Copy, Default)]
struct Request {
    id: u64,
    first: Sge,
    count: u32,
}

pub struct Shared {
    pub notifier: Notifier,
    pub xrc: Option<Xrc>,
}

#[derive(Clone, Copy)]
pub struct Xrc {
    pub number: SrqNumber,
    /// The entry that has that number in the table of queue pairs.
    pub index: QpIndex,
    pub xrcd: XrcdId,
    /// The identity of that domain.
    pub domain: u64,
    pub cq: CqId,
}

/// The receive that a queue pair has taken for the message now arriving.
#[derive(Default)]
pub struct Receive {
    pub id: Option<u64>,
    pub room: u64,
    count: usize,
    /// A model may take messages up to this length, to deliver them in their CQEs.
    pub short_limit: u32,
    pub short_sink: Option<Box<ShortMessageSink>>,
    sges: [Sge; MAX_SGE as usize],
}

impl Receive {
    #[inline(always)]
    pub fn sges(&self) -> &[Sge] {
        &self.sges[..self.count]
    }

    /// Moves its request to `other`. Each keeps its own way with short messages.
    pub fn move_to(&mut self, other: &mut Self) {
        (other.id, other.room, other.count) = (self.id.take(), self.room, self.count);
        other.sges[..self.count].copy_from_slice(self.sges());
    }

    /// Offers a whole message to the model, and returns whether that has taken it.
    #[inline(never)]
    pub fn divert(&self, message: Span<'_>) -> bool {
        let mut copy = [0; MAX_SHORT_MESSAGE];
        let (Some(sink), Some(id), Some(bytes @ [_, ..])) =
            (&self.short_sink, self.id, copy.get_mut(..message.len()))
        else {
            return false;
        };
        message.read(bytes);
        sink(&RecvRequest { id, sges: self.sges() }, bytes)
    }
}

/// Why a queue has no request for a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shortage {
    /// The program has completions still to poll, and will likely post when it has.
    Behind,
    /// It has polled them all, and may be about to post.
    JustEmptied,
    /// Nothing suggests that it will.
    Starved,
}

impl ReceiveQueue {
    pub fn new(pd: PdId, max_wr: u32, max_sge: u32, shared: Option<Shared>) -> Self {
        let attributes = SrqAttributes { max_wr, max_sge, limit: 0 };
        let (requests, sges) = (Fifo::new(), Fifo::new());
        Self { pd, attributes, requests, sges, unpolled: 0, starved: true, shared }
    }

    pub fn attributes(&self) -> SrqAttributes {
        self.attributes
    }

    /// The requests that no message has taken.
    pub fn waiting(&self) -> u32 {
        self.requests.len() as u32
    }

    pub fn modify(&mut self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        let max_wr = max_wr.unwrap_or(self.attributes.max_wr);
        let (limit, least) = (limit.unwrap_or(self.attributes.limit), self.occupied().max(1));
        ensure!(
            (least..=MAX_SRQ_WR).contains(&max_wr),
            "max_wr is {max_wr}, but must be from {least} to {MAX_SRQ_WR}"
        );
        ensure!(limit <= max_wr, "srq_limit is {limit}, more than max_wr, {max_wr}");
        self.attributes = SrqAttributes { max_wr, limit, ..self.attributes };
        Ok(())
    }

    #[inline(always)]
    pub fn post(&mut self, requests: &[RecvRequest<'_>], batch: Batch) -> Result<(), PostError> {
        let before = (self.requests.len(), self.sges.len());
        for (index, request) in requests.iter().enumerate() {
            if let Err(refusal) = self.push(request) {
                if batch == Batch::Whole {
                    self.requests.truncate(before.0);
                    self.sges.truncate(before.1);
                }
                return Err(PostError { index, error: refusal.into() });
            }
        }
        Ok(())
    }

    /// Moves the oldest request into `receive`, or says why there is none.
    #[inline(always)]
    pub fn take(&mut self, receive: &mut Receive) -> Result<(), Shortage> {
        let Some(&Request { id, first, count }) = self.requests.pop() else {
            return Err(self.shortage());
        };
        (receive.id, receive.room, receive.count) = (Some(id), first.length.into(), count as usize);
        receive.sges[0] = first;
        if count > 1 {
            self.take_rest(receive);
        }
        self.unpolled += 1;
        if (self.requests.len() as u32) < self.attributes.limit {
            self.reach_limit();
        }
        Ok(())
    }

    /// Undoes the [`take`](Self::take) that filled `receive`, if one did.
    pub fn put_back(&mut self, receive: &mut Receive) {
        let Some(id) = receive.id.take() else { return };
        let (first, count) = (receive.sges[0], receive.count as u32);
        self.requests.prepend(&[Request { id, first, count }]);
        self.sges.prepend(receive.sges().get(1..).unwrap_or_default());
        self.unpolled -= 1;
    }

    /// Frees the slot of a request that was taken.
    #[inline]
    pub fn free_slot(&mut self) {
        self.unpolled -= 1;
    }

    pub fn mark_starved(&mut self) {
        self.starved = true;
    }

    /// Forgets every request, and every slot that a lost completion would have freed.
    pub fn clear(&mut self) {
        *self = Self::new(self.pd, self.attributes.max_wr, self.attributes.max_sge, None);
    }

    #[inline(never)]
    fn take_rest(&mut self, receive: &mut Receive) {
        for sge in &mut receive.sges[1..receive.count] {
            *sge = self.sges.pop().copied().unwrap_or_default();
            receive.room += u64::from(sge.length);
        }
    }

    #[inline(always)]
    fn push(&mut self, request: &RecvRequest<'_>) -> Result<(), Refusal> {
        check_sges(request.sges, self.attributes.max_sge)?;
        if self.occupied() >= self.attributes.max_wr {
            return Err(Refusal::Full);
        }
        let first = request.sges.first().copied().unwrap_or_default();
        self.requests.push(Request { id: request.id, first, count: request.sges.len() as u32 });
        if let [_, rest @ ..] = request.sges {
            rest.iter().for_each(|&sge| self.sges.push(sge));
        }
        self.starved = false;
        Ok(())
    }

    #[inline]
    fn occupied(&self) -> u32 {
        self.requests.len() as u32 + self.unpolled
    }

    /// Why it has no request, if it has none.
    pub fn shortage(&self) -> Shortage {
        match (self.starved, self.unpolled) {
            (true, _) => Shortage::Starved,
            (false, 0) => Shortage::JustEmptied,
            (false, _) => Shortage::Behind,
        }
    }

    #[cold]
    fn reach_limit(&mut self) {
        self.attributes.limit = 0;
        if let Some(shared) = &mut self.shared {
            shared.notifier.raise(EventKind::SrqLimitReached);
        }
    }
}
