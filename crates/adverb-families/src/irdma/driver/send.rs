//! The send queue: what it takes, and where in its ring each WQE goes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use adverb_uverbs::dma::{Area, Direction, Register, barrier};
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{
    Access, Bind, Error, Operation, QpMask, QpState, Result, SendFlags, SendRequest, Sge,
    check_sges, ensure,
};

use super::Irdma;
use super::encoder::Encoder;
use super::geometry::{SEND_GAP, Shape, connection_quanta};
use super::memory::Shared;
use crate::driver::ledger::{Ledger, Recorder};
use crate::driver::{Grant, Keys, WorkQueue};
use crate::irdma::abi::{self, QpModified, capability};
use crate::irdma::layouts::{
    Generation, HEADER, PAGE, PUSH_CHUNK_SHIFT, QUANTUM, VALID, fragment_quanta, header, opcode,
    validity,
};

const PAGE_QUANTA: u32 = (PAGE / QUANTUM) as u32;

/// A send queue. Its unit is the quantum.
pub struct SendQueue {
    ring: Area,
    quanta: u32,
    /// No WQE crosses a multiple of this many quanta.
    chunk: u32,
    requests: Recorder,
    /// The position that the device was last told of.
    announced: u32,
    doorbell: Register,
    number: u32,
    generation: Generation,
    grant: Grant,
    max_read_sge: u32,
    /// The flags of every header.
    implied: u64,
    may_push: bool,
    push: Option<Push>,
    keys: Arc<Keys>,
    shared: Arc<Shared>,
}

impl SendQueue {
    pub(super) fn new(
        driver: &Irdma,
        shared: Arc<Shared>,
        shape: Shape,
        grant: Grant,
        created: &abi::QpCreated,
    ) -> Result<Self> {
        let (device, quanta) = (&driver.device, shape.quanta());
        // The first generation has only iWARP, and i40iw does not say so.
        let is_iwarp =
            created.starts_connection != 0 || Generation::of(device) == Generation::First;
        let start = if is_iwarp { connection_quanta(device) } else { 0 };
        let mut requests = Recorder::new(quanta, quanta - SEND_GAP);
        requests.restart(start);
        Ok(Self {
            ring: shared.memory.area(0, shape.bytes())?,
            quanta,
            chunk: device.chunk.into(),
            requests,
            announced: start,
            doorbell: driver.doorbells.register(0)?,
            number: created.number,
            generation: Generation::of(device),
            grant,
            max_read_sge: device.max_read_sge,
            implied: if grant.implied.contains(SendFlags::SIGNALED) { header::SIGNALED } else { 0 },
            may_push: created.capabilities & capability::PUSH != 0,
            push: None,
            keys: driver.keys.clone(),
            shared,
        })
    }

    pub(super) fn ledger(&self) -> Ledger {
        self.requests.ledger()
    }

    pub(super) fn generation(&self) -> Generation {
        self.generation
    }

    /// Sets the queue pair's attributes. A change of state may bring it a push page.
    pub(super) fn modify(
        &mut self,
        channel: &dyn Channel,
        request: &uverbs::ModifyQp,
    ) -> Result<()> {
        if request.mask & QpMask::STATE.bits() == 0 {
            return channel.call(request);
        }
        // Only the extended command has an answer, and i40iw does not take it.
        let offer: abi::QpModified = if self.may_push {
            let extended = uverbs::ModifyQpEx { base: *request, ..Default::default() };
            channel.call_with(&extended, &abi::ModifyQp::default())?.1
        } else {
            channel.call(request).map(|()| Default::default())?
        };
        self.shared.failed.store(request.attributes.state == QpState::Error as u8, Relaxed);
        if offer.can_push != 0 && self.push.is_none() {
            // The state has changed, and the ring alone is enough.
            self.push = Push::map(channel, &offer).ok();
            self.implied |= if self.push.is_some() { header::PUSHED } else { 0 };
        }
        Ok(())
    }

    #[inline]
    fn offset(&self, position: u32) -> usize {
        (position & (self.quanta - 1)) as usize * QUANTUM
    }

    #[inline]
    fn encoder(&self, at: usize, valid: u64) -> Encoder<'_> {
        Encoder { ring: &self.ring, generation: self.generation, at, valid }
    }

    /// The quanta that are left in the chunk at `position`, if a WQE of `units` needs more.
    #[inline]
    fn padding(&self, position: u32, units: u32) -> u32 {
        let left = self.chunk - (position & (self.chunk - 1));
        if units > 1 && units > left { left } else { 0 }
    }

    #[inline]
    fn units(&self, request: &SendRequest<'_>, length: u64) -> u32 {
        match request.operation {
            _ if request.is_inline() => self.generation.inline_quanta(length as u32),
            Operation::Bind(_) | Operation::LocalInvalidate(_) => 1,
            Operation::SendWithImmediate(_) | Operation::WriteWithImmediate(..) => {
                fragment_quanta(request.sges.len() + 1)
            }
            _ => fragment_quanta(request.sges.len()),
        }
    }

    #[cold]
    fn check_bind(&self, bind: &Bind) -> Result<()> {
        let (window, Some(region)) = self.keys.resolve(bind)? else { return Ok(()) };
        ensure!(
            !region.access.contains(Access::ZERO_BASED),
            "a window cannot lie in a zero-based region"
        );
        if window.pd != region.pd {
            return Err(Error::new(libc::EPERM, "the window and the region are in different PDs"));
        }
        Ok(())
    }

    #[inline(never)]
    fn pad(&mut self, quanta: u32) {
        let position = self.requests.position();
        self.requests.pad(quanta);
        let nop = u64::from(opcode::NOP) << header::OPCODE_SHIFT | validity(position, self.quanta);
        for at in (0..quanta).map(|quantum| self.offset(position + quantum)) {
            self.ring.write(at, &[0u64; 3]);
            barrier::to_device();
            self.ring.write(at + HEADER, &nop);
        }
        self.push(position, quanta);
    }

    /// Takes room for a WQE, and returns its position, its offset and its valid bit.
    #[inline(always)]
    fn claim(&mut self, request: &SendRequest<'_>, units: u32, length: u32) -> (u32, usize, u64) {
        let position = self.requests.position();
        let (at, valid) = (self.offset(position), validity(position, self.quanta));
        self.requests.record(units, request.id, length, request.operation.completion_opcode());
        if position.is_multiple_of(PAGE_QUANTA) {
            self.clear_page(position.wrapping_add(PAGE_QUANTA));
        }
        // The first generation fetches a whole chunk, whose second half may be left from a longer one.
        if self.generation == Generation::First && units == 1 && position.is_multiple_of(2) {
            self.ring.write(at + QUANTUM + HEADER, &(valid ^ VALID));
        }
        (position, at, valid)
    }

    /// Makes every quantum of the page at `position` invalid, since the device reads ahead.
    #[cold]
    fn clear_page(&self, position: u32) {
        let byte = if validity(position, self.quanta) == VALID { 0 } else { !0 };
        self.ring.fill(self.offset(position), PAGE, byte);
    }

    #[inline]
    fn publish(&mut self, position: u32, units: u32, flags: SendFlags, fields: u64) {
        let flag = |flag, bit| if flags.contains(flag) { bit } else { 0 };
        let flags =
            flag(SendFlags::SIGNALED, header::SIGNALED) | flag(SendFlags::FENCE, header::FENCE);
        barrier::to_device();
        self.ring.write(self.offset(position) + HEADER, &(fields | flags | self.implied));
        if self.push.is_some() {
            self.push(position, units);
        }
    }

    /// Pushing starts when the queue is idle, and goes on until the device drops one.
    #[inline(never)]
    fn push(&mut self, position: u32, quanta: u32) {
        let Some(push) = &self.push else { return };
        if !self.requests.has_retired(self.announced) && !self.shared.pushing.load(Relaxed) {
            return;
        }
        let chunk = (position & (self.quanta - 1)) / self.chunk;
        push.send(
            &self.ring,
            self.offset(position),
            quanta,
            chunk << PUSH_CHUNK_SHIFT | self.number,
        );
        self.shared.pushing.store(true, Relaxed);
    }
}

impl WorkQueue for SendQueue {
    type Request<'a> = SendRequest<'a>;

    /// A send may be posted in any state, and waits for RTS.
    #[inline(always)]
    fn check(&self, request: &SendRequest<'_>, _: QpState) -> Result<()> {
        let length = self.grant.check(request)?;
        check_sges(request.sges, self.grant.capacities.max_send_sge)?;
        ensure!(
            length >> 31 == 0,
            "the request has {length} bytes, but irdma allows less than 2 GiB"
        );
        match request.operation {
            Operation::Read(_) => check_sges(request.sges, self.max_read_sge)?,
            Operation::Bind(bind) => self.check_bind(&bind)?,
            _ => {}
        }
        Ok(())
    }

    #[inline(always)]
    fn footprint(&self, request: &SendRequest<'_>, ahead: u32) -> u32 {
        let units = self.units(request, Sge::total(request.sges));
        units + self.padding(self.requests.position().wrapping_add(ahead), units)
    }

    #[inline]
    fn room(&self) -> u32 {
        self.requests.room()
    }

    #[inline(always)]
    unsafe fn write(&mut self, request: &SendRequest<'_>) {
        let length = Sge::total(request.sges);
        let units = self.units(request, length);
        if let padding @ 1.. = self.padding(self.requests.position(), units) {
            self.pad(padding);
        }
        let (position, at, valid) = self.claim(request, units, length as u32);
        let encoder = self.encoder(at, valid);
        let fields = match request.operation {
            Operation::Bind(bind) => encoder.bind(&bind, &self.keys),
            Operation::LocalInvalidate(key) => encoder.invalidation(key),
            // SAFETY: the caller's promise.
            _ => unsafe { encoder.transfer(request, length) },
        };
        self.publish(position, units, request.flags, fields | valid);
    }

    #[inline(always)]
    fn ring(&mut self, channel: &dyn Channel) -> Result<()> {
        barrier::to_device();
        self.doorbell.write(self.number);
        let first = std::mem::replace(&mut self.announced, self.requests.position());
        if self.shared.has_failed() && self.requests.has_retired(first) {
            self.shared
                .flush_again(channel, abi::ModifyQp { flush_sends: 1, ..Default::default() });
        }
        Ok(())
    }

    /// This only drops its requests: the kernel lets no queue pair leave RESET a second time.
    fn reset(&mut self) {
        self.requests.restart(self.announced);
        self.shared.failed.store(false, Relaxed);
    }

    fn release(&mut self, channel: &dyn Channel) {
        self.shared.memory.release(channel);
    }
}

/// A chunk of the device's own memory. A WQE copied there need not be fetched.
pub struct Push {
    chunk: Area,
    doorbell: Register,
}

impl Push {
    pub fn map(channel: &dyn Channel, offer: &QpModified) -> Result<Self> {
        let (page, offset) =
            (|key| channel.map(key, PAGE, Direction::Both), offer.push_offset.into());
        Ok(Self {
            chunk: page(offer.push_key)?.area(offset, 8 * QUANTUM)?,
            doorbell: page(offer.push_doorbell_key)?.register(offset)?,
        })
    }

    /// Copies the `quanta` at `offset` in `ring`, which lie in one chunk, and rings with `value`.
    pub fn send(&self, ring: &Area, offset: usize, quanta: u32, value: u32) {
        barrier::start_writes_locked();
        for at in (offset..).step_by(QUANTUM).take(quanta as usize) {
            self.chunk.write(at % self.chunk.size(), &ring.read::<[u64; 4]>(at));
        }
        barrier::flush_writes();
        self.doorbell.write(value);
    }
}
