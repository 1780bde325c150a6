//! Decoding completions.

use std::cell::Cell;
use std::sync::Arc;

use adverb_uverbs::dma::{DmaBuffer, barrier};
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{Completion, Notify, QpNumber, Result, Sge, Status};
use zerocopy::IntoBytes;

use super::direct::{CqLayout, RingLayout};
use super::doorbell::ArmDoorbell;
use super::frames::Receivers;
use super::receive::{Receives, Shared};
use super::send::Sends;
use super::stall::Stall;
use super::{geometry, settings};
use crate::codes::received;
use crate::driver::{Completions, Directory, EventCount, Keys, Step};
use crate::mlx5::abi;
use crate::mlx5::layouts::{ArmingWord, Body, LOW_24, Trailer, decode_frame, kind, record};
use crate::mlx5::rings::{Count, CqRing, CqShape, Message, Written};

/// A completion queue. CQEs of both versions name their queue pair, so only XRC's differ here.
pub struct Mlx5Completions {
    ring: CqRing,
    max_cqe: u32,
    consumed: u32,
    record: Count,
    arming: Count,
    doorbell: ArmDoorbell,
    events: EventCount,
    keys: Arc<Keys>,
    receivers: Receivers,
    /// The ring that follows the mark of a resize.
    successor: Option<CqRing>,
    latest_xrc_srq: Cell<QpNumber>,
    stall: Option<Stall>,
    pub(super) handle: u32,
    pub(super) layout: CqLayout,
}

/// The polling side of a queue pair, or of an XRC SRQ.
#[derive(Clone)]
pub struct Tracker {
    pub(super) sends: Option<Sends>,
    pub(super) receives: Option<Receives>,
}

impl Tracker {
    pub(super) fn of_xrc(shared: Arc<Shared>) -> Self {
        Self { sends: None, receives: Some(shared.into()) }
    }
}

/// What a completion queue lists the XRC SRQ with this index or number as.
pub(super) fn alias(index: u32) -> QpNumber {
    QpNumber(!LOW_24 | index)
}

fn allocate(shape: CqShape) -> Result<(CqRing, RingLayout)> {
    let memory = settings::allocate("CQ", Some("HUGE_CQ"), shape.bytes())?;
    let ring = CqRing::new(&memory, shape)?;
    ring.clear();
    Ok((
        ring,
        RingLayout { address: memory.address(), entries: shape.entries, stride: shape.cqe_size },
    ))
}

impl Mlx5Completions {
    /// A queue that the device is yet to number.
    pub(super) fn new(
        shape: CqShape,
        max_cqe: u32,
        doorbell: ArmDoorbell,
        events: EventCount,
        keys: Arc<Keys>,
        receivers: Receivers,
    ) -> Result<Self> {
        let ((ring, place), page) = (allocate(shape)?, DmaBuffer::private(record::SIZE)?);
        Ok(Self {
            ring,
            max_cqe,
            consumed: 0,
            record: Count::new(&page, record::CONSUMED)?,
            arming: Count::new(&page, record::ARMING)?,
            layout: CqLayout {
                ring: place,
                record: page.address(),
                doorbells: doorbell.page(),
                number: 0,
            },
            doorbell,
            events,
            keys,
            receivers,
            successor: None,
            latest_xrc_srq: Cell::default(),
            stall: settings::stall(),
            handle: 0,
        })
    }

    /// The completion of a send. Its WQE is read before it is retired, since another thread may
    /// then overwrite it.
    #[inline(always)]
    fn sent(&self, cqe: Written<'_>, qps: &Directory<Tracker>) -> Option<(QpNumber, Completion)> {
        let (qp, block) = (cqe.trailer.qp(), cqe.trailer.counter.get().into());
        let (sends, mut status) = (qps.get(qp)?.sends.as_ref()?, Status::Success);
        if cqe.trailer.holds_message() {
            status = self.scatter(cqe, sends.ring.buffers(block));
        }
        Some((qp, Completion { status, ..sends.retire(block)? }))
    }

    /// The completion of a receive. That of a frame names its queue only by index, and that of an
    /// XRC receive names a target, which is not listed.
    #[inline(always)]
    fn received(
        &self,
        cqe: Written<'_>,
        body: &Body,
        qps: &Directory<Tracker>,
    ) -> Option<(QpNumber, Completion)> {
        let (trailer, counter) = (cqe.trailer, cqe.trailer.counter.get());
        let frame_queue = self.receivers.find(body.index.get());
        let qp = frame_queue.unwrap_or(trailer.qp());
        let tracker = qps.get(qp).or_else(|| self.xrc_srq(body.index.get(), qps))?;
        let (receives, mut completion) = (tracker.receives.as_ref()?, received());
        if trailer.holds_message() {
            let (ring, index) = (receives.ring(), counter.into());
            if !self.scatter_to_one(cqe, body.length.get(), ring.first_buffer(index)) {
                completion.status = self.scatter(cqe, ring.buffers(index));
            }
        }
        completion.id = receives.retire(counter)?;
        if trailer.kind() != kind::RECV_FAILED {
            body.decode_receipt(trailer.kind(), &mut completion);
            if frame_queue.is_some() {
                decode_frame(&cqe.source(), trailer, &mut completion);
            } else if trailer.state & Trailer::HOLDS_32 == 0 {
                cqe.source().decode(&mut completion);
            }
        }
        Some((qp, completion))
    }

    #[cold]
    fn xrc_srq<'a>(&self, index: u32, qps: &'a Directory<Tracker>) -> Option<&'a Tracker> {
        self.latest_xrc_srq.set(alias(index));
        qps.get(alias(index))
    }

    /// Copies a message of up to 32 bytes to a buffer that holds it all, as is usual, or else fails.
    #[inline(always)]
    fn scatter_to_one(&self, cqe: Written<'_>, length: u32, buffer: Sge) -> bool {
        let message = cqe.message::<[u64; 4]>();
        message.as_bytes().get(..length as usize).is_some_and(|bytes| {
            // SAFETY: the request lent this buffer until its completion, which is this.
            length <= buffer.length
                && unsafe { self.keys.extents.write(buffer.key.0, buffer.address, bytes) }
        })
    }

    /// Copies a message out of its CQE. A buffer is found through its region, which need not lie
    /// where requests address it, and may have gone since the message came.
    #[cold]
    #[inline(never)]
    fn scatter(&self, cqe: Written<'_>, buffers: impl Iterator<Item = Sge>) -> Status {
        let message = cqe.message::<Message>();
        let Some(mut rest) = message.as_bytes().get(..cqe.body().length.get() as usize) else {
            return Status::LocalLength;
        };
        for buffer in buffers {
            let (piece, later) = rest.split_at(rest.len().min(buffer.length as usize));
            let is_null = Some(buffer.key) == self.keys.null;
            // SAFETY: the request lent this buffer until its completion, which is this.
            if !is_null && !unsafe { self.keys.extents.write(buffer.key.0, buffer.address, piece) }
            {
                return Status::LocalProtection;
            }
            if later.is_empty() {
                return Status::Success;
            }
            rest = later;
        }
        Status::LocalLength
    }

    /// Decodes the CQE of a request that has failed. Any other is of an unknown kind, or ends a ring.
    #[cold]
    fn failed(&self, cqe: Written<'_>, qps: &Directory<Tracker>) -> Option<(QpNumber, Completion)> {
        let (qp, mut completion) = match cqe.trailer.kind() {
            kind::SEND_FAILED => self.sent(cqe, qps),
            kind::RECV_FAILED => self.received(cqe, &cqe.body(), qps),
            _ => None,
        }?;
        cqe.body().decode_failure(&mut completion);
        Some((qp, completion))
    }

    /// Steps over a CQE that gave no completion.
    #[cold]
    fn pass(&mut self, trailer: Trailer) -> Step {
        if let Some(successor) = self.successor.take_if(|_| trailer.kind() == kind::RESIZED) {
            self.ring = successor;
        }
        self.consumed = self.consumed.wrapping_add(1);
        self.acknowledge();
        Step::Skipped
    }
}

impl Completions for Mlx5Completions {
    type Tracker = Tracker;

    fn latest_xrc_srq(&self) -> QpNumber {
        self.latest_xrc_srq.get()
    }

    #[inline(always)]
    fn step(&mut self, qps: &Directory<Tracker>, sink: impl FnOnce(&Completion)) -> Step {
        let Some(cqe) = self.ring.written(self.consumed) else { return Step::Empty };
        let body = cqe.body();
        let timestamp = body.timestamp.get();
        // Each arm has its own call of `sink`, so that the completion stays in registers.
        match cqe.trailer.kind() {
            kind::SENT => match self.sent(cqe, qps) {
                Some((qp, sent)) => sink(&Completion { qp, timestamp, ..sent }),
                None => return self.pass(cqe.trailer),
            },
            kind::WRITE_IMMEDIATE..=kind::RECEIVED_INVALIDATE => {
                match self.received(cqe, &body, qps) {
                    Some((qp, received)) => sink(&Completion { qp, timestamp, ..received }),
                    None => return self.pass(cqe.trailer),
                }
            }
            _ => match self.failed(cqe, qps) {
                Some((qp, failed)) => sink(&Completion { qp, ..failed }),
                None => return self.pass(cqe.trailer),
            },
        }
        self.consumed = self.consumed.wrapping_add(1);
        Step::Delivered
    }

    #[inline]
    fn acknowledge(&mut self) {
        // The device may reuse a CQE as soon as it sees this.
        barrier::from_device();
        self.record.set(self.consumed & LOW_24);
    }

    fn stalls(&self) -> bool {
        self.stall.is_some()
    }

    fn stall(&mut self) {
        self.stall.iter().for_each(Stall::wait);
    }

    fn note_poll(&mut self, count: usize, limit: usize) {
        self.stall.iter_mut().for_each(|stall| stall.note_poll(count, limit));
    }

    fn arm(&mut self, _: &dyn Channel, notify: Notify) -> Result<()> {
        let word = ArmingWord::new(notify, self.events.get(), self.consumed);
        self.arming.set(word.0);
        self.doorbell.ring(word, self.layout.number);
        Ok(())
    }

    /// The device ends the old ring with a mark before it answers, and counts on in the new.
    fn resize(
        &mut self,
        channel: &dyn Channel,
        capacity: u32,
        drain: &mut dyn FnMut(&mut Self),
    ) -> Result<u32> {
        let shape = geometry::completions(capacity, self.ring.shape.cqe_size, self.max_cqe)?;
        if shape.entries != self.ring.shape.entries {
            let (ring, place) = allocate(shape)?;
            let request = uverbs::ResizeCq { handle: self.handle, capacity: shape.entries - 1 };
            let lent = abi::ResizeCq {
                ring: place.address,
                cqe_size: place.stride as u16,
                reserved: [0; 3],
            };
            // SAFETY: the queue keeps the ring until it is resized again or destroyed.
            unsafe { channel.lend::<_, ()>(&request, &lent) }?;
            (self.successor, self.layout.ring) = (Some(ring), place);
            drain(self);
            self.acknowledge();
        }
        Ok(shape.entries - 1)
    }
}
