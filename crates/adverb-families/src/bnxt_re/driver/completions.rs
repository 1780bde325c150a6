//! Decoding completions.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use adverb_uverbs::dma::{Mapping, Ring, barrier};
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{
    Completion, CompletionFlags, CompletionOpcode, Error, Immediate, Notify, QpNumber, Result,
    ensure,
};

use super::doorbell::Doorbell;
use super::toggle::Toggle;
use crate::bnxt_re::layouts::{Entry, Knock, RECV_CODES, SEND_CODES, Trailer, entry};
use crate::bnxt_re::{abi, geometry};
use crate::driver::ledger::{Flusher, Ledger};
use crate::driver::tags::SharedTags;
use crate::driver::{Completions, Directory, Handle, Handles};

/// How long a device may take to cut off a ring.
const CUT_OFF_PATIENCE: Duration = Duration::from_secs(2);

/// A completion queue.
pub struct BnxtReCompletions {
    memory: CqMemory,
    consumed: u32,
    /// The entries consumed since the doorbell last rang for them.
    unreported: u32,
    doorbell: Doorbell,
    /// With the epoch of the ring's even laps.
    knock: Knock,
    handles: Handles,
    flusher: Flusher,
    handle: u32,
    max_cqe: u32,
    toggle: Toggle,
    /// The ring that the device has been told to move to.
    successor: Option<CqMemory>,
    /// The toggle of the entry that ends this ring, once that has been reached.
    cut_off: Option<u32>,
}

/// The ring of a completion queue.
pub(super) struct CqMemory {
    ring: Ring<Entry>,
    pub(super) address: u64,
    /// What to ask of the kernel.
    pub(super) capacity: u32,
    /// How many consumed entries are worth a doorbell.
    threshold: u32,
}

impl CqMemory {
    /// Where it can, it takes twice the room, so that the doorbell need only ring each half lap.
    pub(super) fn new(asked: u32, most: u32) -> Result<Self> {
        ensure!((1..=most).contains(&asked), "cqe is {asked}, but must be from 1 to {most}");
        let doubled = 2 * asked < most;
        let capacity = if doubled { 2 * asked } else { asked };
        let entries = geometry::entries(capacity);
        let mapping = Mapping::private(entries as usize * size_of::<Entry>())?;
        let (ring, threshold) =
            (mapping.ring(0, entries, size_of::<Entry>())?, if doubled { entries / 2 } else { 1 });
        Ok(Self { ring, address: mapping.address(), capacity, threshold })
    }
}

#[derive(Clone)]
pub struct Tracker {
    pub(super) sends: Ledger,
    /// Where an entry's count of sends wraps.
    pub(super) modulus: u32,
    pub(super) receives: Receives,
    /// The handles of the queues where sends and receives complete.
    pub(super) cqs: [u32; 2],
    pub(super) _handle: Arc<Handle>,
}

#[derive(Clone)]
pub(super) enum Receives {
    Own(Ledger),
    Shared(SharedTags),
}

impl BnxtReCompletions {
    pub(super) fn new(
        memory: CqMemory,
        doorbell: Doorbell,
        toggle: Toggle,
        handles: Handles,
        handle: u32,
        number: u32,
        max_cqe: u32,
    ) -> Self {
        Self {
            memory,
            consumed: 0,
            unreported: 0,
            doorbell,
            knock: Knock::new(Knock::CQ, number),
            handles,
            flusher: Flusher::default(),
            handle,
            max_cqe,
            toggle,
            successor: None,
            cut_off: None,
        }
    }

    /// The doorbell that reports where reading has got to.
    #[inline(always)]
    fn position(&self) -> Knock {
        let (ring, mut knock) = (&self.memory.ring, self.knock);
        if !ring.is_even_lap(self.consumed) {
            knock.flip();
        }
        knock.at(self.consumed & (ring.entries() - 1))
    }

    #[inline(always)]
    fn consume(&mut self) {
        self.consumed = self.consumed.wrapping_add(1);
        self.unreported += 1;
    }

    #[inline(always)]
    fn find<'a>(
        &self,
        qps: &'a Directory<Tracker>,
        handle: u64,
    ) -> Option<(QpNumber, &'a Tracker)> {
        let qp = self.handles.number(handle)?;
        Some((qp, qps.get(qp)?))
    }

    /// The entry stays in the ring until every request that it covers has been retired.
    #[inline(always)]
    fn sent(&mut self, entry: &Entry, qps: &Directory<Tracker>) -> Option<Completion> {
        let Some((qp, tracker)) = self.find(qps, entry.body[0]) else {
            self.consume();
            return None;
        };
        let mut count = u32::from(entry.body[1] as u16);
        if count >= tracker.modulus {
            count %= tracker.modulus;
        }
        let (completion, used_up) = tracker.sends.retire_until(count, tracker.modulus);
        if used_up {
            self.consume();
        }
        Some(Completion { qp, ..completion? })
    }

    #[inline(always)]
    fn received(&mut self, entry: &Entry, qps: &Directory<Tracker>) -> Option<Completion> {
        self.consume();
        let (qp, tracker) = self.find(qps, entry.body[1])?;
        let Trailer { status, flags, tag, .. } = entry.trailer;
        let id = match &tracker.receives {
            Receives::Own(ledger) => {
                if status != 0 {
                    self.flusher.add(qp, ledger);
                }
                ledger.retire_oldest()?.id
            }
            Receives::Shared(tags) => tags.lock().retire(tag as u16),
        };
        let mut completion =
            Completion { id, qp, opcode: CompletionOpcode::Recv, ..Completion::default() };
        if status != 0 {
            let vendor_error = status.into();
            return Some(Completion {
                status: RECV_CODES.status(status),
                vendor_error,
                ..completion
            });
        }
        let word = (entry.body[0] >> 32) as u32;
        completion.length = entry.body[0] as u32;
        if flags & Trailer::IMMEDIATE != 0 {
            completion.flags = CompletionFlags::WITH_IMM;
            completion.extra = u32::from_ne_bytes(Immediate::from_value(word).0);
        }
        if entry.trailer.kind() == entry::RECV_UD {
            completion.length &= Entry::UD_LENGTH;
            completion.flags |= CompletionFlags::GRH;
            completion.source_qp = entry.source_qp();
        } else if flags & Trailer::WRITE != 0 {
            completion.opcode = CompletionOpcode::RecvWriteImmediate;
        } else if flags & Trailer::INVALIDATED != 0 {
            (completion.flags, completion.extra) = (CompletionFlags::WITH_INV, word);
        }
        Some(completion)
    }

    /// A failed send is the oldest, and a terminal entry ends the queues that complete here.
    #[cold]
    fn failed(&mut self, entry: &Entry, qps: &Directory<Tracker>) -> Option<Completion> {
        self.consume();
        let (qp, tracker) = self.find(qps, entry.body[0])?;
        match entry.trailer.kind() {
            entry::SEND => {
                self.flusher.add(qp, &tracker.sends);
                let code = entry.trailer.status;
                let (status, vendor_error) = (SEND_CODES.status(code), code.into());
                return Some(Completion {
                    qp,
                    status,
                    vendor_error,
                    ..tracker.sends.retire_oldest()?
                });
            }
            entry::TERMINAL => {
                if tracker.cqs[0] == self.handle {
                    self.flusher.add(qp, &tracker.sends);
                }
                if let Receives::Own(ledger) = &tracker.receives
                    && tracker.cqs[1] == self.handle
                {
                    self.flusher.add(qp, ledger);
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
            // To this the kernel responds by letting go of the old ring.
            channel.call(&uverbs::PollCq { handle: self.handle, limit: 0 })?;
            // The device drops a doorbell whose index goes back within an epoch.
            let last = self.position();
            self.knock.0 = self.knock.0 & !Knock::EPOCH | last.0 & Knock::EPOCH;
            if last.index() != 0 {
                self.knock.flip();
            }
            self.memory = self.successor.take().expect("the loop has checked");
            (self.consumed, self.unreported, self.cut_off) = (0, 0, None);
            let seen = self.knock.with_kind(Knock::CUT_OFF_SEEN).with_toggle(toggle);
            self.doorbell.ring(channel, seen);
        }
        Ok(())
    }
}

impl Completions for BnxtReCompletions {
    type Tracker = Tracker;

    #[inline(always)]
    fn next(&mut self, qps: &Directory<Tracker>) -> Option<Completion> {
        loop {
            let ring = &self.memory.ring;
            let trailer = ring.read_at::<Trailer>(self.consumed, Trailer::AT);
            if trailer.phase() != ring.is_even_lap(self.consumed) {
                self.acknowledge();
                return if self.flusher.is_empty() { None } else { self.flusher.flush_one() };
            }
            barrier::from_device();
            let entry = Entry { body: ring.read_at(self.consumed, 0), trailer };
            let completion = match trailer.kind() {
                entry::SEND if trailer.status == 0 => self.sent(&entry, qps),
                entry::RECV_RC | entry::RECV_UD => self.received(&entry, qps),
                entry::CUT_OFF => {
                    self.cut_off = Some(trailer.toggle());
                    return None;
                }
                _ => self.failed(&entry, qps),
            };
            if completion.is_some() {
                return completion;
            }
        }
    }

    #[inline(always)]
    fn acknowledge(&mut self) {
        if self.unreported >= self.memory.threshold && self.doorbell.try_ring(self.position()) {
            self.unreported = 0;
        }
    }

    fn arm(&mut self, channel: &dyn Channel, notify: Notify) -> Result<()> {
        let kind = if notify == Notify::Next { Knock::ARM_NEXT } else { Knock::ARM_SOLICITED };
        self.doorbell
            .ring(channel, self.position().with_kind(kind).with_toggle(self.toggle.read()));
        Ok(())
    }

    fn forget(&mut self, qp: QpNumber) {
        self.flusher.forget(qp);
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
        let memory = CqMemory::new(capacity, self.max_cqe)?;
        if memory.ring.entries() == self.memory.ring.entries() {
            self.memory.threshold = memory.threshold;
            return Ok(memory.ring.entries());
        }
        let request = uverbs::ResizeCq { handle: self.handle, capacity: memory.capacity };
        // SAFETY: the ring is kept until the queue is destroyed or has moved on again.
        let (resized, ()) =
            unsafe { channel.lend(&request, &abi::ResizeCq { ring: memory.address }) }?;
        self.successor = Some(memory);
        self.move_on(channel, drain)?;
        Ok(resized.capacity)
    }
}
