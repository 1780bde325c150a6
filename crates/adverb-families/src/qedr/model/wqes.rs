//! Decoding WQEs.

use adverb_uverbs::abi as uverbs;
use adverb_uverbs::dma::{Area, DmaBuffer, Register, barrier};
use adverb_verbs::{
    Access, CompletionOpcode, Destination, Key, Operation, RecvRequest, Result, SendFlags,
    SendRequest, Sge,
};
use zerocopy::IntoBytes;

use super::kernel::{self, MAX_SGE, MAX_WR};
use crate::model::{Fetched, Malformed, SrqReader, bind, inline_sge, trace};
use crate::qedr::abi::{CreateSrq, RingMemory};
use crate::qedr::layouts::{
    Chain, ELEMENT, FLAGS, Header, InlineBytes, KEY_BITS, LocalHeader, Operands, Producers,
    RecvBuffer, Registration, SendBuffer, SendHead, SharedHeader, kind,
};

pub(super) struct SendRing {
    pub(super) queue: Queue,
    /// What the latest request refers to.
    payload: InlineBytes,
    sges: [Sge; MAX_SGE as usize],
}

impl SendRing {
    pub(super) fn new(queue: Queue) -> Self {
        Self { queue, payload: Default::default(), sges: Default::default() }
    }

    #[inline]
    pub(super) fn next(&mut self, is_iwarp: bool) -> Option<Result<SendRequest<'_>, Malformed>> {
        let (id, doorbell) = self.queue.claim()?;
        Some(
            self.decode(id, doorbell, is_iwarp)
                .map_err(|fault| Malformed::new(id, CompletionOpcode::Send, fault)),
        )
    }

    /// Steps over a WQE, and returns its head and how many elements of payload it has.
    #[inline]
    fn fetch(&mut self) -> Result<(SendHead, usize), String> {
        let chain = &mut self.queue.chain;
        let header: Header = chain.pull();
        let elements = usize::from(header.elements);
        let count = elements.checked_sub(2 + usize::from(header.is_atomic()));
        let Some(payload) = count.and_then(|count| self.payload.get_mut(..count)) else {
            (1..elements).for_each(|_| chain.advance());
            return Err(format!("it has {elements} elements"));
        };
        let target = chain.pull();
        let operands = if header.is_atomic() { chain.pull() } else { Operands::default() };
        payload.fill_with(|| chain.pull());
        Ok((SendHead { header, target, operands }, payload.len()))
    }

    #[inline]
    fn decode(
        &mut self,
        id: u64,
        doorbell: u32,
        is_iwarp: bool,
    ) -> Result<SendRequest<'_>, String> {
        if matches!(self.queue.chain.read_at::<Header>(0).kind, kind::INVALIDATE | kind::REGISTER) {
            return self.decode_local(id, doorbell);
        }
        let (head, count) = self.fetch()?;
        let Header { kind, length, .. } = head.header;
        // `__qedr_post_send` refuses these, and the stock driver does not.
        if is_iwarp && head.header.has_immediate() {
            return Err("it has an immediate, which qedr lacks on iWARP".into());
        }
        let request = SendRequest {
            id,
            operation: head.operation().ok_or_else(|| format!("its type is {kind}"))?,
            flags: head.header.send_flags(),
            sges: &[],
            destination: Destination::Connected,
        };
        let (payload, mut bytes) = (&mut self.payload[..count], count * ELEMENT);
        let sges = if request.flags.contains(SendFlags::INLINE) {
            if !request.is_inline() || length as usize > bytes {
                return Err(format!("it cannot have {length} inline bytes"));
            }
            payload.as_flattened_mut().iter_mut().for_each(|word| *word = word.swap_bytes());
            bytes = length as usize;
            self.sges[0] = inline_sge(payload, length);
            &self.sges[..1]
        } else {
            let sges = self.sges.get_mut(..count);
            let sges = sges.ok_or_else(|| format!("it has {count} SGEs; qedr allows {MAX_SGE}"))?;
            for (sge, &element) in sges.iter_mut().zip(&*payload) {
                let buffer: SendBuffer = zerocopy::transmute!(element);
                *sge = buffer.into();
            }
            sges
        };
        if log::log_enabled!(log::Level::Trace) {
            show(doorbell, &head.header, &request, count, &payload.as_bytes()[..bytes]);
        }
        Ok(SendRequest { sges, ..request })
    }

    /// Decodes a fast registration or a local invalidation. Either fails on any other key than
    /// that of a fast region, which no command gives.
    #[cold]
    fn decode_local(&mut self, id: u64, doorbell: u32) -> Result<SendRequest<'static>, String> {
        let chain = &mut self.queue.chain;
        let header: LocalHeader = chain.pull();
        let (operation, second) = match (header.kind, header.elements) {
            (kind::INVALIDATE, 1) => (Operation::LocalInvalidate(Key(header.key)), None),
            (kind::REGISTER, 2) => {
                let second: Registration = chain.pull();
                let mut access = Registration::RIGHTS.decode(second.access);
                access.set(Access::ZERO_BASED, second.control & Registration::ZERO_BASED != 0);
                let length = u64::from(second.length_high) << 32 | u64::from(second.length_low);
                (bind(Key(header.key), Key(0), header.address, length, access), Some(second))
            }
            (_, elements) => {
                (1..elements).for_each(|_| chain.advance());
                return Err(format!("it has {elements} elements"));
            }
        };
        trace("send", doorbell, &[header.as_bytes(), second.as_slice().as_bytes()].concat());
        let (flags, destination) = (FLAGS.decode(header.flags), Destination::Connected);
        Ok(SendRequest { id, operation, flags, sges: &[], destination })
    }
}

/// Logs a WQE. Bytes that mean nothing for its type are left from an earlier lap, so they are shown
/// as zeros.
#[cold]
fn show(doorbell: u32, header: &Header, request: &SendRequest<'_>, count: usize, payload: &[u8]) {
    let length = if header.is_atomic() { 0 } else { header.length };
    let SendHead { header, target, operands } =
        SendHead::encode(&request.operation, request.flags, length, count as u8, header.previous);
    let operands = if header.is_atomic() { operands.as_bytes() } else { &[] };
    trace("send", doorbell, &[header.as_bytes(), target.as_bytes(), operands, payload].concat());
}

/// A queue pair's ring, with the record that says how many requests it has been given.
pub(super) struct Queue {
    pub(super) chain: Chain<ELEMENT>,
    record: Register,
    fetched: Fetched,
    /// What its doorbells name it by.
    id: u16,
    /// The ring could not hold more requests than this.
    elements: u32,
}

impl Queue {
    pub(super) fn new(ring: RingMemory, id: u16, record: Register) -> Result<Self> {
        // SAFETY: the command that names the ring lends it until the queue pair is destroyed.
        let chain = unsafe { kernel::pin(ring) }?;
        let elements = chain.entries() as u32;
        Ok(Self { chain, record, fetched: Fetched::default(), id, elements })
    }

    /// If a request is waiting, counts it, and gives its id and the doorbell that announced it.
    #[inline]
    pub(super) fn claim(&mut self) -> Option<(u64, u32)> {
        let doorbell = Some(self.record.read()).filter(|&doorbell| doorbell as u16 == self.id)?;
        let before = self.fetched.claim((doorbell >> 16) as u16, self.elements)?;
        Some((before.wrapping_add(1).into(), doorbell))
    }

    /// The stock driver starts its count afresh, but leaves the old one in its record.
    pub(super) fn reset(&mut self) {
        self.chain.rewind();
        self.record.write(0);
        self.fetched = Fetched::default();
    }
}

/// What the latest request refers to.
type Sges = [Sge; MAX_SGE as usize];

/// A queue pair's own receives.
pub(super) struct RecvRing {
    pub(super) queue: Queue,
    sges: Sges,
}

impl RecvRing {
    pub(super) fn new(queue: Queue) -> Self {
        Self { queue, sges: Sges::default() }
    }

    #[inline]
    pub(super) fn next(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>> {
        let (id, doorbell) = self.queue.claim()?;
        let chain = &mut self.queue.chain;
        let count = chain.read_at::<RecvBuffer>(0).key >> KEY_BITS & 0b111;
        // The count lies in the first buffer, so even an empty receive has one.
        if count == 0 {
            chain.advance();
            return Some(Err(Malformed::new(id, CompletionOpcode::Recv, "it has no SGEs")));
        }
        Some(decode(chain, &mut self.sges, id, count as usize, (1 << KEY_BITS) - 1, doorbell))
    }
}

/// Shared receives. A request's id is the program's own.
pub(super) struct SharedRing {
    chain: Chain<ELEMENT>,
    elements: usize,
    depth: u32,
    producers: Area,
    fetched: u32,
    sges: Sges,
}

impl SharedRing {
    pub(super) fn new(request: &CreateSrq, depth: u32) -> Result<Self> {
        let size = size_of::<Producers>();
        // SAFETY: the command that names these lends them until the queue is destroyed.
        let (chain, producers) = unsafe {
            let chain = kernel::pin(request.ring)?;
            (chain, DmaBuffer::borrowed(request.producers, size)?)
        };
        let (elements, producers) = (chain.entries(), producers.area(0, size)?);
        Ok(Self { chain, elements, depth, producers, fetched: 0, sges: Sges::default() })
    }
}

impl SrqReader for SharedRing {
    #[inline]
    fn next_recv(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>> {
        let announced = self.producers.read::<Producers>(0).requests;
        // No ring holds more requests than elements, so such a count is not believed.
        if !(1..=self.elements).contains(&(announced.wrapping_sub(self.fetched) as usize)) {
            return None;
        }
        barrier::from_device();
        self.fetched = self.fetched.wrapping_add(1);
        let SharedHeader { id, buffers } = self.chain.pull();
        Some(decode(&mut self.chain, &mut self.sges, id, (buffers as u8).into(), !0, announced))
    }

    fn check_limit(&self, limit: u32) -> Result<()> {
        kernel::check_srq_limit(limit, self.depth)
    }

    /// `qedr_query_srq` gives the device's limits, and not the queue's size.
    fn describe(&self, answer: &mut uverbs::Srq) {
        (answer.max_wr, answer.max_sge) = (MAX_WR, MAX_SGE);
    }
}

/// Steps over `count` buffers, and makes a request of those that are not empty.
#[inline]
fn decode<'a>(
    chain: &mut Chain<ELEMENT>,
    sges: &'a mut Sges,
    id: u64,
    count: usize,
    key_mask: u32,
    doorbell: u32,
) -> Result<RecvRequest<'a>, Malformed> {
    let mut buffers = [RecvBuffer::default(); MAX_SGE as usize];
    let Some(buffers) = buffers.get_mut(..count) else {
        (0..count).for_each(|_| chain.advance());
        let fault = format!("it has {count} SGEs; qedr allows {MAX_SGE}");
        return Err(Malformed::new(id, CompletionOpcode::Recv, fault));
    };
    buffers.fill_with(|| chain.pull());
    trace("recv", doorbell, buffers.as_bytes());
    let mut used = 0;
    for buffer in buffers.iter().filter(|buffer| buffer.length != 0) {
        sges[used] = RecvBuffer { key: buffer.key & key_mask, ..*buffer }.into();
        used += 1;
    }
    Ok(RecvRequest { id, sges: &sges[..used] })
}
