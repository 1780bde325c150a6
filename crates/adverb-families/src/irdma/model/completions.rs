//! Encoding completions.

use adverb_uverbs::dma::{Area, Register, barrier};
use adverb_uverbs::{Call, Layout};
use adverb_verbs::{Completion, CompletionOpcode, Error, Notify, Result, Status, ensure};

use super::IrdmaHardware;
use super::kernel::context::resized_cq_size;
use super::rings::WorkRings;
use crate::irdma::abi::{self, feature, purpose};
use crate::irdma::layouts::{HEADER, QUANTUM, VALID, cqe, from_status, opcode, shadow};
use crate::model::udata::check_sizes;
use crate::model::{Arming, CqeWriter, trace};

/// What a request's CQE needs to know of its WQE. It travels as the request's id.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) position: u32,
    pub(super) code: u8,
}

impl From<Origin> for u64 {
    #[inline]
    fn from(origin: Origin) -> Self {
        Self::from(origin.code) << 32 | Self::from(origin.position)
    }
}

impl From<u64> for Origin {
    #[inline]
    fn from(id: u64) -> Self {
        Self { position: id as u32, code: (id >> 32) as u8 }
    }
}

/// A failed queue's latest CQE. The driver answers it by flushing all that the queue then holds.
#[derive(Clone, Copy)]
pub(super) struct Flush {
    /// The position before which that is certain to be every request.
    covered: u32,
    /// How many CQEs had been written before it, unless the driver is known to have read it.
    serial: Option<u64>,
}

impl Flush {
    pub(super) fn was_read(&mut self) {
        self.serial = None;
    }
}

/// A completion queue's ring.
pub struct CompletionRing {
    area: Area,
    stride: usize,
    entries: u32,
    /// The index of the next CQE, and its valid bit.
    next: u32,
    valid: u64,
    written: u64,
    resizes: u64,
    shadow: Area,
    /// The sequence of the latest arming.
    sequence: u64,
    doorbell: Register,
}

impl CompletionRing {
    pub(super) fn new(area: Area, stride: usize, shadow: Area, doorbell: Register) -> Self {
        let entries = (area.size() / stride) as u32;
        Self {
            area,
            stride,
            entries,
            next: 0,
            valid: VALID,
            written: 0,
            resizes: 0,
            shadow,
            sequence: 0,
            doorbell,
        }
    }

    /// How many of this ring's CQEs the driver has yet to read.
    #[inline]
    fn unread(&self) -> u32 {
        // Until it has left every earlier ring, its index is one of theirs.
        let has_arrived =
            (self.shadow.read::<u64>(shadow::CONTROL) ^ self.resizes) & shadow::RESIZES == 0;
        barrier::from_device();
        let index = if has_arrived { self.shadow.read::<u64>(shadow::INDEX) } else { 0 };
        let index = index.min((self.entries - 1).into()) as u32;
        if index <= self.next { self.next - index } else { self.next + self.entries - index }
    }

    /// Takes the next CQE, and returns its offset and valid bit.
    #[inline]
    fn claim(&mut self) -> (usize, u64) {
        let claimed = (self.next as usize * self.stride, self.valid);
        (self.next, self.written) = (self.next + 1, self.written + 1);
        if self.next == self.entries {
            (self.next, self.valid) = (0, self.valid ^ VALID);
        }
        claimed
    }

    #[inline]
    fn publish(&self, (at, valid): (usize, u64), words: [u64; 3], header: u64) {
        self.area.write(at, &words);
        barrier::to_device();
        self.area.write(at + HEADER, &(header | valid));
    }

    /// Whether a failed request needs a CQE, or is covered by its queue's `flush`.
    #[cold]
    fn needs_cqe(&self, flush: &mut Option<Flush>, position: u32, fetched: u32) -> bool {
        if let Some(Flush { covered, serial }) = flush {
            if covered.wrapping_sub(position).cast_signed() > 0 {
                return false;
            }
            if serial.is_some_and(|serial| self.written - serial <= self.unread().into()) {
                *covered = fetched;
                return false;
            }
        }
        *flush = Some(Flush { covered: fetched, serial: Some(self.written) });
        true
    }
}

impl<const FIRST: bool, const IWARP: bool> CqeWriter<IrdmaHardware<FIRST, IWARP>>
    for CompletionRing
{
    fn capacity(&self) -> u32 {
        self.entries
    }

    /// Any completion may need two narrow CQEs.
    #[inline]
    fn room(&self) -> u32 {
        (self.entries - 1 - self.unread()) >> u32::from(self.stride == QUANTUM)
    }

    #[inline]
    fn write(
        &mut self,
        _: &IrdmaHardware<FIRST, IWARP>,
        qp: &mut WorkRings,
        completion: &Completion,
    ) {
        let (Origin { position, mut code }, identity) = (completion.id.into(), qp.identity);
        let (ring, mut header) = match completion.opcode.is_receive() {
            true => (&mut qp.recv, 0),
            false => (&mut qp.send, cqe::FROM_SEND_QUEUE),
        };
        if completion.status != Status::Success {
            if qp.history.is_silent || !self.needs_cqe(&mut ring.flush, position, ring.fetched) {
                return;
            }
            header |= cqe::FAILED | u64::from(from_status(completion.status));
        }
        if completion.opcode == CompletionOpcode::RecvWriteImmediate {
            code = if identity.is_iwarp {
                opcode::RECEIVED_IMMEDIATE
            } else {
                opcode::ROCE_WRITE_ONLY
            };
        }
        header |= u64::from(position & (ring.size.quanta - 1)) << cqe::INDEX_SHIFT;
        header |= u64::from(code) << cqe::OPCODE_SHIFT;
        let mut detail = if identity.is_datagram { completion.source_qp.0 } else { 0 };
        if let Some(key) = completion.invalidated() {
            (detail, header) = (key.0, header | cqe::INVALIDATED);
        }
        let first = self.claim();
        if let Some(immediate) = completion.immediate() {
            let second =
                if self.stride == QUANTUM { self.claim() } else { (first.0 + QUANTUM, first.1) };
            self.publish(second, [immediate.value().into(), 0, 0], cqe::HAS_IMMEDIATE);
            header |= cqe::EXTENDED;
        }
        let words = [
            completion.length.into(),
            identity.cookie,
            u64::from(completion.qp.0) << 32 | u64::from(detail),
        ];
        self.publish(first, words, header);
    }

    /// `irdma_resize_cq`.
    fn resize(
        &mut self,
        hardware: &mut IrdmaHardware<FIRST, IWARP>,
        entries: u32,
        call: &mut Call<'_>,
    ) -> Result<u32> {
        if !hardware.terms.chip.has(feature::RESIZE) {
            return Err(Error::unsupported("resizing a CQ"));
        }
        check_sizes(call, size_of::<abi::ResizeCq>(), 0)?;
        let entries = resized_cq_size(entries)?;
        // Linux takes this for no change, and keeps the old ring.
        if entries == self.entries - 1 {
            return Ok(self.entries);
        }
        let unread = self.unread();
        ensure!(
            unread < entries,
            "the CQ holds {unread} entries, too many for a ring of {entries}"
        );
        let address = abi::ResizeCq::from_prefix(call.driver_request).ring;
        let region = hardware.regions.take(purpose::CQ, address, libc::ENOMEM)?;
        self.area = region.cq_ring(entries as usize * self.stride)?;
        (self.entries, self.next, self.valid, self.resizes) = (entries, 0, VALID, self.resizes + 1);
        Ok(entries)
    }

    #[inline]
    fn take_arming(&mut self) -> Option<Arming> {
        let control = self.shadow.read::<u64>(shadow::CONTROL);
        if std::mem::replace(&mut self.sequence, control & shadow::SEQUENCE) == self.sequence {
            return None;
        }
        trace("completion", self.doorbell.read(), &(control & !shadow::RESIZES).to_le_bytes());
        let notify = if control & shadow::ARM_NEXT == 0 { Notify::Solicited } else { Notify::Next };
        Some(Arming { notify, due: notify == Notify::Next && self.unread() != 0 })
    }
}
