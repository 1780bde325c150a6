//! Decoding WQEs.

use adverb_uverbs::Layout;
use adverb_uverbs::dma::Cursor;
use adverb_verbs::seam::Work;
use adverb_verbs::{
    AhId, Completion, CompletionOpcode, Destination, QpSpec, QpType, RecvRequest, Result,
    SendFlags, SendRequest, Sge, Status,
};
use zerocopy::IntoBytes;

use super::BnxtReHardware;
use super::chip::MAX_MESSAGE;
use super::completions::Progress;
use super::kernel::{Kernel, SendRing};
use super::pages::Toggle;
use crate::bnxt_re::abi;
use crate::bnxt_re::layouts::{
    Buffer, DbValue, HEAD_SLOTS, Header, MAX_PAYLOAD_SLOTS, SLOT, STATIC_SLOTS, SendHead, Table,
    Trailer, kind,
};
use crate::model::{Malformed, SrqReader, WqeReader, inline_sge, trace};

/// A queue pair's rings. A send's id is the count of those before it, as CQEs wrap that.
pub struct WorkRings {
    send: SendRing,
    fetched: u32,
    announced: u32,
    /// The doorbell that announced it, for traces.
    rung: u32,
    count: u32,
    /// How many messages it has sent in all its lives.
    messages: u32,
    kind: QpType,
    /// What the latest request refers to.
    payload: [Buffer; MAX_PAYLOAD_SLOTS],
    sges: [Sge; MAX_PAYLOAD_SLOTS],
    recv: Option<RecvRing>,
    pub(super) progress: Progress,
}

impl WorkRings {
    pub(super) fn new(kernel: Kernel, spec: &QpSpec, request: &abi::CreateQp) -> Result<Self> {
        let send = kernel.send_ring(spec, request)?;
        let recv = spec.srq.is_none().then(|| kernel.recv_ring(spec, request.recv_ring));
        Ok(Self {
            progress: Progress::new(request.handle, send.indices, spec),
            send,
            fetched: 0,
            announced: 0,
            rung: 0,
            count: 0,
            messages: 0,
            kind: spec.kind,
            payload: Default::default(),
            sges: Default::default(),
            recv: recv.transpose()?.map(|ring| RecvRing::new(ring, None)),
        })
    }

    /// Reads the slot `ahead` of the WQE at `index`.
    #[inline]
    fn slot<T: Layout>(&self, index: u32, ahead: usize) -> T {
        let SendRing { ref memory, slots, variable, .. } = self.send;
        let slot = if variable { index } else { index * STATIC_SLOTS } + ahead as u32;
        memory.read(SLOT * if slot < slots { slot } else { slot - slots } as usize)
    }

    /// Steps over the next WQE, and returns the slots of its payload if it is whole.
    #[inline]
    fn advance(&mut self, header: &Header) -> Option<usize> {
        let (indices, slots) = (self.send.indices, u32::from(header.slots));
        let wrap = |index| if index < indices { index } else { index - indices };
        let (most, step) = match self.send.variable {
            false => (STATIC_SLOTS, 1),
            true => {
                let waiting = wrap(self.announced + indices - self.fetched);
                (waiting.min(HEAD_SLOTS + MAX_PAYLOAD_SLOTS as u32), slots)
            }
        };
        let whole = (HEAD_SLOTS..=most).contains(&slots);
        // Nothing says where the WQE after a broken one starts.
        self.fetched = if whole { wrap(self.fetched + step) } else { self.announced };
        self.count = wrap(self.count + 1);
        whole.then(|| (slots - HEAD_SLOTS) as usize)
    }

    #[inline]
    fn decode(&mut self, hardware: &BnxtReHardware, id: u64) -> Result<SendRequest<'_>, String> {
        let index = self.fetched;
        let head = SendHead { header: self.slot(index, 0), operands: self.slot(index, 1) };
        let Header { kind, slots, .. } = head.header;
        let count = self.advance(&head.header).ok_or_else(|| format!("it has {slots} slots"))?;
        let operation = head.operation().ok_or_else(|| format!("its type is {kind:#x}"))?;
        for at in 0..count {
            self.payload[at] = self.slot(index, HEAD_SLOTS as usize + at);
        }
        let destination = match self.kind {
            QpType::Ud => head.destination(hardware.ahs.get(head.ah_number())?),
            _ => Destination::Connected,
        };
        let request = SendRequest { id, operation, flags: head.flags(), sges: &[], destination };
        let (mut bytes, mut sges) = (count * SLOT, count);
        if request.flags.contains(SendFlags::INLINE) {
            let length = head.length();
            if !request.is_inline() || length as usize > bytes {
                return Err(format!("it cannot have {length} inline bytes"));
            }
            self.sges[0] = inline_sge(&self.payload, length);
            (bytes, sges) = (length as usize, 1);
        } else {
            for (sge, buffer) in self.sges.iter_mut().zip(&self.payload[..count]) {
                *sge = (*buffer).into();
            }
        }
        if log::log_enabled!(log::Level::Trace) {
            self.trace(index, &head, &request, bytes);
        }
        self.messages = self.messages.wrapping_add(1);
        Ok(SendRequest { sges: &self.sges[..sges], ..request })
    }

    /// Logs a WQE, then its entry in the table. Bytes that mean nothing for its type are left from
    /// an earlier lap, so they are shown as zeros.
    #[cold]
    fn trace(&self, index: u32, head: &SendHead, request: &SendRequest<'_>, payload: usize) {
        let destination = match self.kind {
            QpType::Ud => head.destination(AhId(head.ah_number())),
            _ => Destination::Connected,
        };
        let slots = head.header.slots.into();
        let clean =
            SendHead::encode(&request.operation, destination, request.flags, head.length(), slots);
        let SendRing { ref memory, slots, table, messages, .. } = self.send;
        let at = |entry: u32| slots as usize * SLOT + entry as usize * table.entry_size();
        let numbers = match table {
            _ if self.kind != QpType::Rc => 0,
            Table::Msn => memory.read(at(self.messages % messages)),
            _ => memory.read::<u64>(at(index)) & 0x00ff_ffff_00ff_ffff,
        };
        let payload = &self.payload.as_bytes()[..payload];
        let parts =
            [clean.header.as_bytes(), clean.operands.as_bytes(), payload, numbers.as_bytes()];
        trace("send", self.rung, &parts.concat());
    }
}

impl WqeReader<BnxtReHardware> for WorkRings {
    #[inline]
    fn next_send(&mut self, hardware: &BnxtReHardware) -> Option<Result<Work<'_>, Malformed>> {
        if self.fetched == self.announced || self.progress.has_left_sends() {
            return None;
        }
        let id = self.count.into();
        Some(match self.decode(hardware, id) {
            Err(fault) => Err(Malformed::new(id, CompletionOpcode::Send, fault)),
            Ok(request) => match Sge::total(request.sges) {
                length if length > MAX_MESSAGE.into() => Err(too_long(id, length)),
                _ => Ok(request.into()),
            },
        })
    }

    #[inline]
    fn next_recv(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>> {
        self.recv.as_mut().filter(|_| !self.progress.has_left_receives())?.next_recv()
    }

    fn reset(&mut self) {
        (self.fetched, self.announced, self.count) = (0, 0, 0);
        self.recv.iter_mut().for_each(RecvRing::reset);
        self.progress.reset();
    }

    #[inline]
    fn note_doorbell(&mut self, doorbell: u64) {
        match (DbValue(doorbell).kind(), DbValue(doorbell).index()) {
            (DbValue::RECV, _) => {
                self.recv.iter_mut().for_each(|recv| recv.note_doorbell(doorbell));
            }
            (_, index) if index < self.send.indices => {
                (self.announced, self.rung) = (index, doorbell as u32);
            }
            (_, index) => ignore(index, self.send.indices),
        }
    }
}

#[cold]
fn too_long(id: u64, length: u64) -> Malformed {
    Malformed {
        completion: Completion { id, status: Status::LocalLength, ..Completion::default() },
        reason: format!("it has {length} bytes, but bnxt_re's max_msg_sz is {MAX_MESSAGE}"),
    }
}

#[cold]
pub(super) fn ignore(index: u32, entries: u32) {
    log::warn!("a doorbell rang for index {index} in a ring of {entries}; it is ignored");
}

/// A ring of receives. A request's id is its WQE's tag.
pub(super) struct RecvRing {
    ring: Cursor<Header>,
    entries: u32,
    /// The index of the cursor.
    fetched: u32,
    /// The latest doorbell's index, unless an SRQ's arming has buried that.
    announced: Option<u32>,
    /// The latest doorbell, for traces.
    rung: u32,
    toggle: Option<Toggle>,
    /// What the latest request refers to.
    sges: [Sge; MAX_PAYLOAD_SLOTS],
}

impl RecvRing {
    pub(super) fn new(ring: Cursor<Header>, toggle: Option<Toggle>) -> Self {
        let (entries, sges) = (ring.entries() as u32, Default::default());
        Self { ring, entries, fetched: 0, announced: Some(0), rung: 0, toggle, sges }
    }

    pub(super) fn reset(&mut self) {
        self.ring.rewind();
        (self.fetched, self.announced) = (0, Some(0));
    }

    /// Copies out the SGEs of the WQE under the cursor, and returns how many have bytes.
    #[inline]
    fn gather(&mut self, header: &Header) -> Result<usize, String> {
        let (head, slots) = (HEAD_SLOTS as usize, usize::from(header.slots));
        if header.kind != kind::RECEIVE || !(head..=self.ring.stride() / SLOT).contains(&slots) {
            return Err(format!("its type is {:#x}, and it has {slots} slots", header.kind));
        }
        let buffers = (head..slots).map(|slot| self.ring.read_at::<Buffer>(slot * SLOT));
        let mut count = 0;
        // An empty buffer's other fields are left from an earlier lap.
        for buffer in buffers.filter(|buffer| buffer.length != 0) {
            self.sges[count] = buffer.into();
            count += 1;
        }
        Ok(count)
    }
}

impl SrqReader for RecvRing {
    #[inline]
    fn next_recv(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>> {
        let index = self.fetched;
        if self.announced == Some(index) {
            return None;
        }
        let header: Header = self.ring.read_at(0);
        // Each header is wiped when it is fetched, so any other than zero is new.
        if self.announced.is_none() && header.kind == 0 {
            self.announced = Some(index);
            return None;
        }
        let (id, gathered) = (header.operand & u64::from(Trailer::TAG), self.gather(&header));
        self.ring.push(&Header::default());
        self.fetched = if index + 1 == self.entries { 0 } else { index + 1 };
        let count = match gathered {
            Ok(count) => count,
            Err(fault) => return Some(Err(Malformed::new(id, CompletionOpcode::Recv, fault))),
        };
        if log::log_enabled!(log::Level::Trace) {
            let mut bytes = Header { word: 0, operand: id, ..header }.as_bytes().to_vec();
            bytes.extend(Vec::from_iter(self.sges[..count].iter().map(Buffer::from)).as_bytes());
            trace("recv", self.rung, &bytes);
        }
        Some(Ok(RecvRequest { id, sges: &self.sges[..count] }))
    }

    fn announce(&mut self) {
        self.toggle.iter().for_each(Toggle::advance);
    }

    #[inline]
    fn note_doorbell(&mut self, doorbell: u64) {
        self.rung = doorbell as u32;
        match (DbValue(doorbell).kind(), DbValue(doorbell).index()) {
            (DbValue::ARM_SRQ, _) => {
                trace("limit", self.rung, &[]);
                self.announced = None;
            }
            (_, index) if index < self.entries => self.announced = Some(index),
            (_, index) => ignore(index, self.entries),
        }
    }
}
