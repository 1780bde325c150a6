//! Decoding completions.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use adverb_sys::lock::Lock;
use adverb_uverbs::dma::{Cursor, DmaBuffer};
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{Completion, CompletionFlags, Error, Notify, QpNumber, Result};

use super::doorbell::Doorbell;
use super::flushes::Flushes;
use super::geometry::Format;
use super::toggle::Toggle;
use crate::bnxt_re::layouts::{Cqe, DbValue, RECEIPTS, RECV_CODES, SEND_CODES, Trailer, cqe};
use crate::bnxt_re::{FAMILY, abi};
use crate::codes::received;
use crate::driver::ledger::Ledger;
use crate::driver::tags::Tags;
use crate::driver::{Completions, Directory, Handle, Handles, Step};

/// How long a device may take to cut off a ring.
const CUT_OFF_PATIENCE: Duration = Duration::from_secs(2);

/// A completion queue.
pub struct BnxtReCompletions {
    memory: CqMemory,
    /// How many CQEs have been consumed since the doorbell last rang for them.
    unreported: u32,
    doorbell: Doorbell,
    /// With the epoch of the ring's even laps.
    db_value: DbValue,
    handles: Handles,
    flushes: Arc<Flushes>,
    /// The other CQs that a terminal CQE here has made flush a queue pair.
    told: Vec<(QpNumber, Arc<Flushes>)>,
    handle: u32,
    toggle: Toggle,
    /// The ring that the device has been told to move to.
    successor: Option<CqMemory>,
    /// The toggle of the CQE that ends this ring, once that has been reached.
    cut_off: Option<u32>,
}

#[derive(Clone)]
pub struct Tracker {
    pub(super) sends: Ledger,
    /// Where a CQE's count of sends wraps.
    pub(super) modulus: u32,
    pub(super) receives: Receives,
    /// Those of the CQs where sends and receives complete.
    pub(super) flushes: [Arc<Flushes>; 2],
    pub(super) _handle: Arc<Handle>,
}

impl Tracker {
    /// The queue pair's own queues, each with where it is flushed.
    fn queues(&self) -> impl Iterator<Item = (&Ledger, &Arc<Flushes>)> {
        let receives = match &self.receives {
            Receives::Own(ledger) => Some(ledger),
            Receives::Shared(_) => None,
        };
        [&self.sends].into_iter().chain(receives).zip(&self.flushes)
    }
}

#[derive(Clone)]
pub(super) enum Receives {
    Own(Ledger),
    Shared(Arc<Lock<Tags>>),
}

impl Receives {
    /// The id of the receive that a CQE ends.
    #[inline(always)]
    fn retire(&self, trailer: Trailer) -> Option<u64> {
        match self {
            Self::Own(ledger) => ledger.retire_unit(),
            Self::Shared(tags) => Some(tags.lock().retire(trailer.tag as u16)),
        }
    }
}

impl BnxtReCompletions {
    pub(super) fn new(
        memory: CqMemory,
        doorbell: Doorbell,
        toggle: Toggle,
        handles: Handles,
        handle: u32,
        number: u32,
    ) -> Self {
        Self {
            memory,
            unreported: 0,
            doorbell,
            db_value: DbValue::new(DbValue::CQ, number),
            handles,
            flushes: Arc::default(),
            told: Vec::new(),
            handle,
            toggle,
            successor: None,
            cut_off: None,
        }
    }

    pub(super) fn flushes(&self) -> Weak<Flushes> {
        Arc::downgrade(&self.flushes)
    }

    /// The doorbell that reports where reading has got to.
    #[inline]
    fn position(&self) -> DbValue {
        let (ring, mut db_value) = (&self.memory.ring, self.db_value);
        if !ring.is_even_lap() {
            db_value.flip();
        }
        db_value.at(ring.index() as u32)
    }

    #[inline]
    fn consume(&mut self) {
        self.memory.ring.advance();
        self.unreported += 1;
    }

    #[inline(never)]
    fn report(&mut self) {
        if self.doorbell.try_ring(None, self.position()) {
            self.unreported = 0;
        }
    }

    /// Steps over a CQE of no queue pair, unless it ends the ring.
    #[cold]
    fn pass(&mut self, trailer: Trailer) -> Step {
        if trailer.kind() == cqe::CUT_OFF {
            self.cut_off = Some(trailer.toggle());
            return Step::Empty;
        }
        self.consume();
        Step::Skipped
    }

    /// With no CQE waiting, a failed queue's requests are flushed.
    #[inline(always)]
    fn idle(&mut self, sink: impl FnOnce(&Completion)) -> Step {
        self.acknowledge();
        if self.flushes.is_active()
            && let Some(flushed) = self.flush_one()
        {
            return Step::deliver(flushed.qp, Some(flushed), sink);
        }
        Step::Empty
    }

    #[cold]
    fn flush_one(&self) -> Option<Completion> {
        self.flushes.flush_one(|| self.cut_off.is_none() && self.memory.read().is_some())
    }

    /// The CQE stays in the ring until every request that it covers has been retired.
    #[inline(always)]
    fn sent(&mut self, count: u16, tracker: &Tracker) -> Option<Completion> {
        let mut count = u32::from(count);
        if count >= tracker.modulus {
            adverb_verbs::cold_path();
            count %= tracker.modulus;
        }
        let (completion, used_up) = tracker.sends.retire_until(count, tracker.modulus);
        if used_up {
            self.consume();
        }
        completion
    }

    #[inline(always)]
    fn received(&mut self, cqe: &Cqe, tracker: &Tracker) -> Option<Completion> {
        self.consume();
        let (id, flags) = (tracker.receives.retire(cqe.trailer)?, cqe.trailer.flags);
        let (length, word) = (cqe.body[0] as u32, (cqe.body[0] >> 32) as u32);
        let mut completion = RECEIPTS.decode(id, length, flags, word);
        if cqe.trailer.kind() == cqe::RECV_UD {
            completion.length &= Cqe::UD_LENGTH;
            completion.flags |= CompletionFlags::GRH;
            completion.source_qp = cqe.source_qp();
            // RoCE has no service level. Programs learn from this how to read the GRH.
            completion.service_level = flags >> Trailer::IP_VERSION_SHIFT & 3;
        }
        Some(completion)
    }

    /// A failed request is the oldest, and a terminal CQE ends both queues.
    #[cold]
    fn failed(&mut self, trailer: Trailer, qp: QpNumber, tracker: &Tracker) -> Option<Completion> {
        self.consume();
        let (code, vendor_error) = (trailer.status, trailer.status.into());
        match trailer.kind() {
            cqe::SEND => {
                self.flushes.add(qp, &tracker.sends);
                let status = SEND_CODES.status(code);
                return Some(Completion { status, vendor_error, ..tracker.sends.retire_oldest()? });
            }
            cqe::RECV_RC | cqe::RECV_UD => {
                if let Receives::Own(ledger) = &tracker.receives {
                    self.flushes.add(qp, ledger);
                }
                let (id, status) = (tracker.receives.retire(trailer)?, RECV_CODES.status(code));
                return Some(Completion { id, status, vendor_error, ..received() });
            }
            cqe::TERMINAL => {
                for (ledger, flushes) in tracker.queues() {
                    flushes.add(qp, ledger);
                    if !Arc::ptr_eq(flushes, &self.flushes) {
                        self.told.push((qp, flushes.clone()));
                    }
                }
            }
            _ => {}
        }
        None
    }

    /// Keeps what is left in the old ring, and goes on in its successor if it has one.
    fn move_on(&mut self, channel: &dyn Channel, drain: &mut dyn FnMut(&mut Self)) -> Result<()> {
        let deadline = Instant::now() + CUT_OFF_PATIENCE;
        while self.successor.is_some() {
            drain(self);
            let Some(toggle) = self.cut_off else {
                if Instant::now() > deadline {
                    return Err(Error::new(
                        libc::EIO,
                        "the device has not cut off the CQ's old ring",
                    ));
                }
                thread::sleep(Duration::from_millis(1));
                continue;
            };
            // To this the kernel responds by letting go of the old ring. It gives no CQE, but with a
            // limit of zero its driver would not be called.
            channel.call(&uverbs::PollCq { handle: self.handle, limit: 1 })?;
            // The device drops a doorbell whose index goes back within an epoch.
            let last = self.position();
            self.db_value.0 = self.db_value.0 & !DbValue::EPOCH | last.0 & DbValue::EPOCH;
            if last.index() != 0 {
                self.db_value.flip();
            }
            self.memory = self.successor.take().expect("the loop has checked");
            (self.unreported, self.cut_off) = (0, None);
            let seen = self.db_value.with_kind(DbValue::CUT_OFF_SEEN).with_toggle(toggle);
            self.doorbell.ring(channel, seen);
        }
        Ok(())
    }
}

impl Completions for BnxtReCompletions {
    type Tracker = Tracker;

    const FLUSHES_ON_EVENT: bool = true;

    #[inline(always)]
    fn step(&mut self, qps: &Directory<Tracker>, sink: impl FnOnce(&Completion)) -> Step {
        let Some(cqe) = self.memory.read() else { return self.idle(sink) };
        let (trailer, [first, second, _]) = (cqe.trailer, cqe.body);
        let is_receive = matches!(trailer.kind(), cqe::RECV_RC | cqe::RECV_UD);
        let Some((qp, tracker)) = self.handles.find(if is_receive { second } else { first }, qps)
        else {
            return self.pass(trailer);
        };
        match (trailer.status, trailer.kind()) {
            (0, cqe::SEND) => Step::deliver(qp, self.sent(second as u16, tracker), sink),
            (0, _) if is_receive => Step::deliver(qp, self.received(&cqe, tracker), sink),
            (_, cqe::CUT_OFF) => self.pass(trailer),
            _ => Step::deliver(qp, self.failed(trailer, qp, tracker), sink),
        }
    }

    #[inline]
    fn acknowledge(&mut self) {
        if self.unreported >= self.memory.threshold {
            self.report();
        }
    }

    fn arm(&mut self, channel: &dyn Channel, notify: Notify) -> Result<()> {
        let kind = if notify == Notify::Next { DbValue::ARM_NEXT } else { DbValue::ARM_SOLICITED };
        self.doorbell
            .ring(channel, self.position().with_kind(kind).with_toggle(self.toggle.read()));
        Ok(())
    }

    fn flush(&mut self, qp: QpNumber, tracker: &Tracker, sends: bool) {
        if let Some((ledger, flushes)) = tracker.queues().nth(usize::from(!sends)) {
            flushes.add(qp, ledger);
        }
    }

    fn forget(&mut self, qp: QpNumber) {
        self.flushes.forget(qp);
        // The other CQ may have forgotten the queue pair before this one read its terminal CQE.
        self.told.extract_if(.., |(told, _)| *told == qp).for_each(|(_, other)| other.forget(qp));
    }

    fn release(&mut self, channel: &dyn Channel) {
        self.toggle.release(channel);
    }

    fn resize(
        &mut self,
        channel: &dyn Channel,
        capacity: u32,
        drain: &mut dyn FnMut(&mut Self),
    ) -> Result<u32> {
        // An earlier resize may have run out of patience.
        self.move_on(channel, drain)?;
        let memory = CqMemory::new(capacity, self.memory.format, self.memory.most)?;
        if memory.ring.entries() == self.memory.ring.entries() {
            self.memory.threshold = memory.threshold;
            return Ok(memory.holds());
        }
        let request = uverbs::ResizeCq { handle: self.handle, capacity: memory.capacity };
        // SAFETY: the ring is kept until the queue is destroyed or has moved on again.
        let (_, ()) = unsafe { channel.lend(&request, &abi::ResizeCq { ring: memory.address }) }?;
        self.successor = Some(memory);
        self.move_on(channel, drain)?;
        Ok(self.memory.holds())
    }
}

/// The ring of a completion queue.
pub(super) struct CqMemory {
    ring: Cursor<Cqe>,
    pub(super) address: u64,
    /// What to ask of the kernel.
    pub(super) capacity: u32,
    /// How many consumed CQEs are worth a doorbell.
    threshold: u32,
    format: Format,
    /// The device's largest CQ.
    most: u32,
}

impl CqMemory {
    /// Where it can, it takes twice the room, so that the doorbell need only ring each half lap.
    pub(super) fn new(asked: u32, format: Format, most: u32) -> Result<Self> {
        FAMILY.check_cqe(asked, most)?;
        let doubled = asked < most.div_ceil(2);
        let capacity = if doubled { 2 * asked } else { asked };
        let entries = format.entries(capacity, most);
        let memory = DmaBuffer::private(entries as usize * size_of::<Cqe>())?;
        Ok(Self {
            ring: memory.cursor(0, entries as usize, size_of::<Cqe>())?,
            address: memory.address(),
            capacity,
            threshold: if doubled { entries / 2 } else { 1 },
            format,
            most,
        })
    }

    /// How many CQEs may wait, when the device has yet to hear of the most that were consumed.
    pub(super) fn holds(&self) -> u32 {
        self.ring.entries() as u32 - self.threshold
    }

    /// The next CQE, if it has been written.
    #[inline]
    fn read(&self) -> Option<Cqe> {
        self.ring.is_written(Trailer::AT, Trailer::PHASE.into()).then(|| self.ring.read_at(0))
    }
}
