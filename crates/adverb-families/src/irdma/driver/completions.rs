//! A completion queue: its rings through resizing, its flushing and its arming.

use std::collections::VecDeque;

use adverb_uverbs::dma::{Area, Register, barrier};
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{Completion, Error, Notify, QpNumber, Result};

use super::cqe::{Cqe, Tracker};
use super::memory::{QueueMemory, Registrar};
use crate::driver::ledger::Flusher;
use crate::driver::{Completions, Creation, Directory, EventCount, Step};
use crate::irdma::FAMILY;
use crate::irdma::abi::{self, feature};
use crate::irdma::layouts::{FLUSHED, Generation, HEADER, PAGE, QUANTUM, VALID, cqe, shadow};

/// A completion queue.
pub struct IrdmaCompletions {
    ring: CqRing,
    /// The rings before it, oldest first. The device has left them once it writes a later one.
    earlier: VecDeque<CqRing>,
    /// Memory that only waits for a command to free it.
    spent: Vec<QueueMemory>,
    flusher: Flusher,
    shadow: Area,
    shadow_memory: Option<QueueMemory>,
    /// The shadow area's control word.
    control: u64,
    /// The count of events when it was last armed.
    armed_at: Option<u32>,
    /// Whether a solicited arming waits until the event of the one before is taken.
    postponed: bool,
    events: EventCount,
    doorbell: Register,
    number: u32,
    handle: u32,
    device: abi::ContextOpened,
    registrar: Registrar,
}

impl IrdmaCompletions {
    pub(super) fn create(
        creation: &mut Creation<'_, uverbs::CreateCq>,
        device: &abi::ContextOpened,
        registrar: Registrar,
        doorbell: Register,
        events: EventCount,
    ) -> Result<Self> {
        // If the ring can move, the shadow area has a region of its own.
        let (channel, capacity, apart) =
            (creation.channel, creation.request.capacity, device.features & feature::RESIZE != 0);
        let ring = CqRing::new(
            channel,
            registrar,
            device,
            capacity,
            if apart { 0 } else { shadow::SIZE },
        )?;
        let shadow_memory = ring.memory.unless_failing(channel, || {
            apart.then(|| registrar.cq(channel, shadow::SIZE, 0)).transpose()
        })?;
        let (home, offset) = match &shadow_memory {
            Some(memory) => (memory, 0),
            None => (&ring.memory, ring.end()),
        };
        let request =
            abi::CreateCq { ring: ring.memory.address(), shadow: home.address() + offset as u64 };
        creation.request.capacity = ring.entries();
        let mut queue = Self {
            shadow: home.area(offset, shadow::SIZE)?,
            ring,
            earlier: VecDeque::new(),
            spent: Vec::new(),
            flusher: Flusher::default(),
            shadow_memory,
            control: 0,
            armed_at: None,
            postponed: false,
            events,
            doorbell,
            number: 0,
            handle: 0,
            device: *device,
            registrar,
        };
        // SAFETY: the context holds the queue, and so its memory, until it is destroyed.
        let (common, created): (_, abi::CqCreated) =
            unsafe { creation.lend(&request) }.inspect_err(|_| queue.release(channel))?;
        creation.amend(|created| created.capacity = capacity);
        Ok(Self { number: created.number, handle: common.handle, ..queue })
    }

    #[cold]
    fn take_after_resize(&mut self) -> Option<Cqe> {
        loop {
            // A later ring is looked at first, so that no CQE can slip into this one behind it.
            let is_left = self.earlier.iter().skip(1).chain([&self.ring]).any(CqRing::is_begun);
            barrier::from_device();
            let Some(oldest) = self.earlier.front_mut() else { return self.ring.take() };
            match oldest.take() {
                None if is_left => {
                    self.spent.extend(self.earlier.pop_front().map(|ring| ring.memory));
                }
                taken => return taken,
            }
            self.shadow.write(shadow::INDEX, &0u64);
            barrier::to_device();
            self.set_control(shadow::RESIZES, self.control + 1);
        }
    }

    fn set_control(&mut self, mask: u64, value: u64) {
        self.control = self.control & !mask | value & mask;
        self.shadow.write(shadow::CONTROL, &self.control);
    }
}

impl Completions for IrdmaCompletions {
    type Tracker = Tracker;

    #[inline(always)]
    fn step(&mut self, qps: &Directory<Tracker>, sink: impl FnOnce(&Completion)) -> Step {
        if !self.flusher.is_empty()
            && let Some(flushed) = self.flusher.flush_one()
        {
            sink(&Completion { vendor_error: FLUSHED, ..flushed });
            return Step::Delivered;
        }
        let cqe = if self.earlier.is_empty() { self.ring.take() } else { self.take_after_resize() };
        let Some(cqe) = cqe else { return Step::Empty };
        if let Some(tracker) = qps.get(cqe.qp())
            && cqe.decode(tracker, &mut self.flusher, sink) == Step::Delivered
        {
            return Step::Delivered;
        }
        self.acknowledge();
        Step::Skipped
    }

    #[inline]
    fn acknowledge(&mut self) {
        let ring = self.earlier.front().unwrap_or(&self.ring);
        barrier::from_device();
        self.shadow.write(shadow::INDEX, &ring.index());
    }

    /// A solicited arming would narrow the one before it, and so waits for that one's event.
    fn arm(&mut self, _: &dyn Channel, notify: Notify) -> Result<()> {
        let events = self.events.get();
        self.postponed = self.armed_at.replace(events) == Some(events) && notify != Notify::Next;
        if self.postponed {
            return Ok(());
        }
        let next = if notify == Notify::Next { shadow::ARM_NEXT } else { 0 };
        let sequence = (self.control + shadow::SEQUENCE_STEP) & shadow::SEQUENCE;
        self.set_control(!shadow::RESIZES, sequence | shadow::ARM_SOLICITED | next);
        barrier::to_device();
        self.doorbell.write(self.number);
        Ok(())
    }

    fn take_postponed(&mut self) -> Option<Notify> {
        std::mem::take(&mut self.postponed).then_some(Notify::Solicited)
    }

    fn flush(&mut self, qp: QpNumber, tracker: &Tracker, sends: bool) {
        self.flusher.add(qp, if sends { &tracker.send } else { &tracker.recv });
    }

    fn forget(&mut self, qp: QpNumber) {
        self.flusher.forget(qp);
    }

    fn resize(
        &mut self,
        channel: &dyn Channel,
        capacity: u32,
        _: &mut dyn FnMut(&mut Self),
    ) -> Result<u32> {
        if self.device.features & feature::RESIZE == 0 {
            return Err(Error::unsupported("resizing a CQ"));
        }
        self.spent.drain(..).for_each(|memory| memory.release(channel));
        let ring = CqRing::new(channel, self.registrar, &self.device, capacity, 0)?;
        let common = uverbs::ResizeCq { handle: self.handle, capacity: ring.entries() };
        if common.capacity == self.ring.entries() {
            ring.memory.release(channel);
            return Ok(capacity);
        }
        let request = abi::ResizeCq { ring: ring.memory.address() };
        // SAFETY: the ring is kept until the device has left it.
        let resize = || unsafe { channel.lend::<_, ()>(&common, &request) };
        ring.memory.unless_failing(channel, resize)?;
        self.earlier.push_back(std::mem::replace(&mut self.ring, ring));
        Ok(capacity)
    }

    fn release(&mut self, channel: &dyn Channel) {
        let rings = self.earlier.iter().chain([&self.ring]).map(|ring| &ring.memory);
        rings
            .chain(&self.spent)
            .chain(&self.shadow_memory)
            .for_each(|memory| memory.release(channel));
    }
}

/// A ring of any even number of CQEs.
pub struct CqRing {
    area: Area,
    stride: usize,
    /// The offset of the next CQE, and its valid bit.
    next: (usize, u64),
    pub memory: QueueMemory,
}

impl CqRing {
    /// A ring for `capacity` completions, and `more` bytes on the page after it.
    pub fn new(
        channel: &dyn Channel,
        registrar: Registrar,
        device: &abi::ContextOpened,
        capacity: u32,
        more: usize,
    ) -> Result<Self> {
        FAMILY.check_cqe(capacity, device.max_entries.saturating_sub(1))?;
        let stride = if device.features & feature::WIDE_CQES == 0 { QUANTUM } else { 2 * QUANTUM };
        // One CQE stays empty, and an immediate takes a second one if they are narrow.
        let doubled = stride == QUANTUM && Generation::of(device) == Generation::Second;
        let entries = ((capacity + 1) << u32::from(doubled)).next_multiple_of(2).max(4);
        let memory = registrar.cq(channel, entries as usize * stride, more)?;
        Ok(Self {
            area: memory.area(0, entries as usize * stride)?,
            stride,
            next: (0, VALID),
            memory,
        })
    }

    pub fn entries(&self) -> u32 {
        (self.area.size() / self.stride) as u32
    }

    /// The offset of the page after it.
    pub fn end(&self) -> usize {
        self.area.size().next_multiple_of(PAGE)
    }

    /// The index of the next CQE.
    #[inline]
    pub fn index(&self) -> u64 {
        (self.next.0 >> self.stride.trailing_zeros()) as u64
    }

    /// Whether the device has written the next CQE.
    pub fn is_begun(&self) -> bool {
        self.is_written(self.next)
    }

    #[inline]
    fn is_written(&self, (at, valid): (usize, u64)) -> bool {
        self.area.read::<u64>(at + HEADER) & VALID == valid
    }

    #[inline]
    fn after(&self, (at, valid): (usize, u64)) -> (usize, u64) {
        if at + self.stride == self.area.size() {
            (0, valid ^ VALID)
        } else {
            (at + self.stride, valid)
        }
    }

    #[inline(always)]
    pub fn take(&mut self) -> Option<Cqe> {
        let mut last = self.next;
        if !self.is_written(last) {
            return None;
        }
        barrier::from_device();
        let (words, mut immediate) = (self.area.read::<[u64; 4]>(last.0), None);
        if words[3] & cqe::EXTENDED != 0 {
            let narrow = self.stride == QUANTUM;
            let second = if narrow { self.after(last) } else { (last.0 + QUANTUM, last.1) };
            if !self.is_written(second) {
                return None;
            }
            barrier::from_device();
            let [word, .., header] = self.area.read::<[u64; 4]>(second.0);
            immediate = (header & cqe::HAS_IMMEDIATE != 0).then_some(word);
            last = if narrow { second } else { last };
        }
        self.next = self.after(last);
        Some(Cqe { words, immediate })
    }
}
