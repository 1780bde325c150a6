//! Encoding sends.

use adverb_uverbs::dma::Area;
use adverb_uverbs::{Channel, Layout, abi as uverbs};
use adverb_verbs::{Mtu, QpMask, QpState, QpType, Result, SendFlags, SendRequest, Sge, check_sges};

use super::doorbell::{Doorbell, Push};
use super::geometry::SendGeometry;
use super::refuse;
use crate::bnxt_re::layouts::{
    Buffer, DbValue, HEAD_SLOTS, MAX_PAYLOAD_SLOTS, MAX_PUSHED, SLOT, SendHead, Table, join,
};
use crate::driver::grant::{check_atomic_sges, check_ready, length_of};
use crate::driver::ledger::{Ledger, Recorder};
use crate::driver::{Grant, WorkQueue, inline_words};

const PSN: u32 = 0xff_ffff;
/// Before the fifth generation, a UD queue pair stalls after this many sends unless it is modified.
const SENDS_TO_STALL: u32 = 1 << 22;

/// A send queue, with the table of sequence numbers behind it.
pub struct SendQueue {
    memory: Area,
    geometry: SendGeometry,
    doorbell: Doorbell,
    db_value: DbValue,
    push: Option<Push>,
    /// Whether the latest WQE was pushed, and so needs no other doorbell.
    pushed: bool,
    recorder: Recorder,
    index: u32,
    message: u32,
    psn: u32,
    mtu_shift: u32,
    grant: Grant,
    /// If it can stall: its handle, and the recorder's position when it was last modified.
    stall: Option<(u32, u32)>,
}

impl SendQueue {
    pub(super) fn new(
        memory: Area,
        geometry: SendGeometry,
        doorbell: Doorbell,
        grant: Grant,
        created: &uverbs::QpCreated,
        stalls: bool,
    ) -> Self {
        Self {
            memory,
            geometry,
            push: doorbell.take_push(),
            pushed: false,
            doorbell,
            db_value: DbValue::new(DbValue::SEND, created.number),
            recorder: Recorder::new(geometry.indices, geometry.capacity),
            index: 0,
            message: 0,
            psn: 0,
            mtu_shift: Mtu::default().bytes().ilog2(),
            grant,
            stall: stalls.then_some((created.handle, 0)),
        }
    }

    pub(super) fn ledger(&self) -> Ledger {
        self.recorder.ledger()
    }

    /// Takes note of a modification that has succeeded.
    pub(super) fn follow(&mut self, request: &uverbs::ModifyQp) {
        let mask = QpMask::from_bits_retain(request.mask);
        if mask.contains(QpMask::SQ_PSN) {
            self.psn = request.attributes.send_psn & PSN;
        }
        let mtu = Mtu::from_raw(request.attributes.path_mtu.into());
        if let Some(mtu) = mtu.filter(|_| mask.contains(QpMask::PATH_MTU)) {
            self.mtu_shift = mtu.bytes().ilog2();
        }
    }

    /// Writes the slot `ahead` of a WQE that starts at `first`.
    #[inline]
    fn put(&self, first: u32, ahead: usize, value: &impl Layout) {
        self.memory.write(self.geometry.offset(first, ahead), value);
    }

    /// Pushes the WQE that was just written at `index`, if it is `small` enough.
    #[inline(never)]
    fn offer(&mut self, index: u32, slots: u32, small: bool) {
        self.pushed = small;
        if let Some(push) = self.push.as_ref().filter(|_| small) {
            self.doorbell.pace(None);
            let first = index * self.geometry.step;
            let slot = |ahead| self.memory.read(self.geometry.offset(first, ahead));
            push.send(self.db_value.queue(), [index, self.index], (0..slots as usize).map(slot));
        }
    }

    /// # Safety
    ///
    /// The SGEs must be readable memory.
    #[inline(always)]
    unsafe fn put_inline(&self, first: u32, sges: &[Sge]) {
        let put = |at: usize, word: u64| {
            let slot = self.geometry.offset(first, HEAD_SLOTS as usize + at / 2);
            self.memory.write(slot + at % 2 * 8, &word);
        };
        // SAFETY: the caller's promise.
        unsafe { inline_words::<{ MAX_PAYLOAD_SLOTS * SLOT }>(sges, put) };
    }

    /// Tells the device which packets the next request, of `length` bytes, will be.
    #[inline(always)]
    fn number_packets(&mut self, length: u32) {
        let first = self.psn;
        self.psn = (first + (length.saturating_sub(1) >> self.mtu_shift) + 1) & PSN;
        let (numbers, index) = (join(first, self.psn), u64::from(self.index));
        let at = |index| self.geometry.table_entry(index);
        match self.geometry.format.table {
            Table::Psn => self.memory.write(at(self.index), &numbers),
            Table::WidePsn => self.memory.write(at(self.index), &[numbers, index]),
            Table::Msn => {
                let entry = index << 48 | u64::from(self.psn) << 24 | u64::from(first);
                self.memory.write(at(self.message), &entry);
                self.message = (self.message + 1) & (self.geometry.messages - 1);
            }
        }
    }

    /// Rings for a queue that can stall, or whose doorbell is still full.
    #[inline(never)]
    fn ring_slowly(&mut self, channel: &dyn Channel) {
        if let Some((handle, since)) = &mut self.stall
            && self.recorder.position().wrapping_sub(*since) >= SENDS_TO_STALL
        {
            *since = self.recorder.position();
            avert_stall(channel, *handle);
        }
        if !self.pushed {
            self.doorbell.ring(channel, self.db_value.at(self.index));
        }
    }

    #[inline]
    fn units(&self, slots: u32) -> u32 {
        if self.geometry.format.variable { slots } else { 1 }
    }
}

#[inline]
fn slots(request: &SendRequest<'_>, length: u32) -> u32 {
    HEAD_SLOTS
        + if request.is_inline() { length.div_ceil(SLOT as u32) } else { request.sges.len() as u32 }
}

impl WorkQueue for SendQueue {
    type Request<'a> = SendRequest<'a>;

    #[inline(always)]
    fn check(&self, request: &SendRequest<'_>, state: QpState) -> Result<()> {
        check_ready(state)?;
        self.grant.check(request).map_err(refuse)?;
        if request.sges.len() > 1 {
            check_sges(request.sges, self.grant.capacities.max_send_sge).map_err(refuse)?;
            check_atomic_sges(request)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn footprint(&self, request: &SendRequest<'_>, _: u32) -> u32 {
        self.units(slots(request, length_of(request.sges)))
    }

    #[inline]
    fn room(&self) -> u32 {
        self.recorder.room()
    }

    #[inline(always)]
    unsafe fn write(&mut self, request: &SendRequest<'_>) {
        let SendRequest { id, ref operation, sges, destination, .. } = *request;
        let length = length_of(sges);
        let (first, slots) = (self.index * self.geometry.step, slots(request, length));
        let mut flags = self.grant.flags(request);
        if request.is_inline() {
            // SAFETY: the caller's promise.
            unsafe { self.put_inline(first, sges) };
        } else {
            flags -= SendFlags::INLINE;
            for (at, sge) in sges.iter().enumerate() {
                self.put(first, HEAD_SLOTS as usize + at, &Buffer::from(sge));
            }
        }
        let head = SendHead::encode(operation, destination, flags, length, slots);
        self.memory.write(SLOT * first as usize, &head.header);
        self.put(first, 1, &head.operands);
        if self.grant.kind == QpType::Rc {
            self.number_packets(length);
        }
        let (units, signaled) = (self.units(slots), flags.contains(SendFlags::SIGNALED));
        self.recorder.record_send(units, id, length, operation.completion_opcode(), signaled);
        let index = self.index;
        self.index += units;
        if self.index >= self.geometry.indices {
            self.index -= self.geometry.indices;
            self.db_value.flip();
        }
        if self.push.is_some() {
            self.offer(index, slots, request.is_inline() && length <= MAX_PUSHED);
        }
    }

    #[inline(always)]
    fn ring(&mut self, channel: &dyn Channel) -> Result<()> {
        if self.stall.is_some()
            || !(self.pushed || self.doorbell.try_ring(Some(channel), self.db_value.at(self.index)))
        {
            self.ring_slowly(channel);
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.recorder.restart(self.recorder.position());
        self.index = 0;
    }
}

#[cold]
fn avert_stall(channel: &dyn Channel, handle: u32) {
    let ready = QpState::Rts as u8;
    let attributes =
        uverbs::Attributes { state: ready, current_state: ready, ..Default::default() };
    let mask = (QpMask::STATE | QpMask::CUR_STATE).bits();
    // It is refused if the queue pair has failed, and then there is nothing to avert.
    let _ = channel.call(&uverbs::ModifyQp { handle, mask, attributes, ..Default::default() });
}
