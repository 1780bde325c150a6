//! Decoding sends. A request's id is its opcode, above the 16-bit count of the blocks before it.
//! Above both it may have [`HAS_HELD_RESPONSE`] and [`IS_PARTIAL`].

use std::mem::offset_of;
use std::time::{Duration, Instant};

use adverb_uverbs::dma::barrier;
use adverb_verbs::seam::{Internal, Work};
use adverb_verbs::{
    AddressVector, AhId, CompletionOpcode, Destination, Key, Operation, Operations, PdId,
    QpCapacities, QpNumber, QpSpec, QpType, Result, Segmentation, SendFlags, SendRequest, Sge,
    SrqNumber,
};

use super::Mlx5Hardware;
use super::chip::{MAX_READ_SGES, MAX_SEND_WQE};
use super::null::NullRegion;
use super::scatter::HeldResponses;
use super::scratch::Scratch;
use crate::mlx5::layouts::{
    BLOCK, BLOCK_SEGMENTS, Buffer, Control, Global, INLINE, INLINE_HEADER, LOW_24, Local, Offloads,
    Operands, Path, SEGMENT, XrcTarget, decode_change, decode_operation, opcode, signature,
};
use crate::mlx5::rings::{Count, Segments, SendRing};
use crate::model::{Malformed, trace};

/// In an id: the response goes into the request's CQE.
pub(super) const HAS_HELD_RESPONSE: u64 = 1 << 32;
/// More frames of its WQE follow, and only the last has a CQE unless this one fails.
pub(super) const IS_PARTIAL: u64 = 1 << 33;
const MAX_SEGMENTS: u32 = MAX_SEND_WQE / SEGMENT as u32;

/// How many SGEs the NIC must take in a request. The device does not hold a program that writes
/// WQEs to its capacities, so this covers any WQE that fits in a doorbell.
pub(super) fn max_sges(granted: &QpCapacities) -> u32 {
    granted.max_send_sge.max(16)
}

pub(super) struct SendReader {
    ring: SendRing,
    /// The ring as a region, for inline bytes that the NIC does not copy as they are posted.
    ring_region: Scratch,
    record: Count,
    null: NullRegion,
    fetched: u16,
    /// How many data segments of the next WQE have left already, as frames of their own.
    sent_segments: u32,
    kind: QpType,
    number: QpNumber,
    signed: bool,
    max_inline: u32,
    pub(super) pace: Option<Pace>,
    pub(super) responses: Option<HeldResponses>,
    /// What the latest request refers to.
    sges: Vec<Sge>,
    header: Vec<u8>,
    path: Option<AddressVector>,
}

/// What a WQE's data segments hold, besides its SGEs.
#[derive(Default)]
struct Data {
    /// A bit for each SGE that is inline bytes, which lie in the ring.
    inline: u128,
    /// How many bytes at the end of the WQE are only padding.
    padding: usize,
}

impl SendReader {
    pub(super) fn new(
        ring: SendRing,
        record: Count,
        null: NullRegion,
        spec: &QpSpec,
        number: QpNumber,
        signed: bool,
    ) -> Self {
        let (kind, max_inline) = (spec.kind, spec.capacities.max_inline_data);
        let sges = Vec::with_capacity(MAX_SEGMENTS as usize);
        Self {
            ring_region: Scratch::new(ring.bytes.clone(), spec.pd.unwrap_or(PdId(0))),
            ring,
            record,
            null,
            fetched: 0,
            sent_segments: 0,
            kind,
            number,
            signed,
            max_inline,
            pace: None,
            responses: None,
            sges,
            header: Vec::new(),
            path: None,
        }
    }

    pub(super) fn reset(&mut self) {
        (self.fetched, self.sent_segments) = (0, 0);
    }

    #[inline]
    pub(super) fn next(&mut self, hardware: &Mlx5Hardware) -> Option<Result<Work<'_>, Malformed>> {
        let (announced, block) = (self.record.get() as u16, self.fetched);
        let waiting = u32::from(announced.wrapping_sub(block));
        if waiting == 0 || self.pace.as_ref().is_some_and(|pace| !pace.is_due()) {
            return None;
        }
        barrier::from_device();
        let control: Control = self.ring.wqe(block.into()).take();
        let id = u64::from(control.opcode) << 16 | u64::from(block);
        let fail = |fault| Some(Err(Malformed::new(id, CompletionOpcode::Send, fault)));
        if let Err(fault) = self.check(&control, waiting) {
            // Nothing says where the next one starts.
            self.fetched = announced;
            return fail(fault);
        }
        self.fetched = block.wrapping_add(control.segments().div_ceil(BLOCK_SEGMENTS) as u16);
        match self.decode(&control, hardware) {
            Ok((operation, destination, flags)) => {
                self.pace.iter_mut().for_each(|pace| pace.spend(Sge::total(&self.sges)));
                let is_held = Operations::FETCHING.contains(operation.kind())
                    && flags.contains(SendFlags::SIGNALED)
                    && self
                        .responses
                        .as_mut()
                        .is_some_and(|responses| responses.divert(hardware, block, &mut self.sges));
                let id = if is_held { id | HAS_HELD_RESPONSE } else { id };
                let id = if self.sent_segments == 0 { id } else { id | IS_PARTIAL };
                let request = SendRequest { id, operation, flags, sges: &self.sges, destination };
                Some(Ok(Work { request, path: self.path.as_ref() }))
            }
            Err(fault) => fail(fault),
        }
    }

    /// Checks that a WQE is this queue's next, and lies within the `waiting` blocks.
    #[inline]
    fn check(&self, control: &Control, waiting: u32) -> Result<(), String> {
        let (segments, qp) = (control.segments(), QpNumber(control.qp_segments.get() >> 8));
        if waiting as usize > self.ring.bytes.size() / BLOCK {
            return Err(format!("the record announces {waiting} blocks, more than the ring has"));
        }
        if qp != self.number || control.block != self.fetched {
            return Err(format!(
                "it says that it is block {} of QP {qp}, not block {}",
                control.block, self.fetched
            ));
        }
        if !(1..=MAX_SEGMENTS.min(waiting * BLOCK_SEGMENTS)).contains(&segments) {
            return Err(format!(
                "it has {segments} segments, and the record announces {waiting} blocks"
            ));
        }
        if self.signed && signature(&self.ring.wqe(self.fetched.into()).bytes(segments)) != 0 {
            return Err("its signature is wrong".into());
        }
        Ok(())
    }

    #[inline]
    fn decode(
        &mut self,
        control: &Control,
        hardware: &Mlx5Hardware,
    ) -> Result<(Operation, Destination, SendFlags), String> {
        let mut from = self.ring.wqe(control.block.get().into());
        let mut end = from.at + control.segments();
        from.skip(1);
        self.sges.clear();
        let (mut data, mut flags) = (Data::default(), control.send_flags());
        let (operation, destination) = match control.opcode {
            _ if control.modifier != 0 => return Err(format!("its opmod is {}", control.modifier)),
            code @ (opcode::SEND | opcode::TSO) if self.kind == QpType::Raw => {
                let header = Header::take(&self.ring, &mut from, end)?;
                header.check(hardware.chip.needs_inline_header)?;
                flags |= header.offloads.send_flags();
                let operation = match code {
                    opcode::TSO => header.segmentation(&mut self.header),
                    _ => header.prefix(&mut data, &mut self.sges),
                };
                (operation, Destination::Connected)
            }
            opcode::FRAMES if self.kind == QpType::Raw && hardware.chip.packs_frames => {
                flags |= Header::take(&self.ring, &mut from, end)?.offloads.send_flags();
                from.skip(self.sent_segments);
                let segments = data_segments(from.clone().take());
                if from.at + segments < end {
                    (end, self.fetched) = (from.at + segments, control.block.get());
                    self.sent_segments += segments;
                    flags.remove(SendFlags::SIGNALED);
                } else {
                    self.sent_segments = 0;
                }
                (Operation::Send, Destination::Connected)
            }
            opcode::NOP => {
                (from.at, self.path) = (end, None);
                (Operation::Internal(Internal::Nop), Destination::Connected)
            }
            opcode::UMR => {
                (decode_change(Key(control.word.get()), &mut from)?, Destination::Connected)
            }
            code => {
                let destination =
                    destination(self.kind, &mut from, hardware.is_ethernet, &mut self.path);
                let operation = decode_operation(control, &mut from);
                (operation.ok_or_else(|| format!("its opcode is {code:#04x}"))?, destination)
            }
        };
        data.gather(&self.ring, from, end, &mut self.sges)?;
        if control.opcode == opcode::READ && self.sges.len() > MAX_READ_SGES as usize {
            return Err(format!("it reads into more than {MAX_READ_SGES} SGEs"));
        }
        self.null.translate(&mut self.sges);
        if log::log_enabled!(log::Level::Trace) {
            self.show(control, data.padding);
        }
        if data.inline != 0 {
            flags |= self.place_inline(&operation, data.inline, hardware)?;
        }
        Ok((operation, destination, flags))
    }

    /// The NIC copies a request that is all inline. For any other it reads the ring as a region.
    #[inline]
    fn place_inline(
        &mut self,
        operation: &Operation,
        inline: u128,
        hardware: &Mlx5Hardware,
    ) -> Result<SendFlags, String> {
        if !Operations::GATHERING.contains(operation.kind()) {
            return Err(format!("{} cannot have inline bytes", operation.kind()));
        }
        if inline.count_ones() as usize == self.sges.len()
            && Sge::total(&self.sges) <= self.max_inline.into()
        {
            return Ok(SendFlags::INLINE);
        }
        let key = self.ring_region.key(&hardware.nic).map_err(|error| error.to_string())?;
        let pieces = self.sges.iter_mut().enumerate().filter(|(at, _)| inline >> at & 1 != 0);
        pieces.for_each(|(_, sge)| sge.key = key);
        Ok(SendFlags::empty())
    }

    /// Logs a WQE, less the bytes that mean nothing and are left from an earlier lap.
    #[cold]
    fn show(&self, control: &Control, padding: usize) {
        let mut bytes = self.ring.wqe(control.block.get().into()).bytes(control.segments());
        if !control.has_word() {
            bytes[SEGMENT - size_of::<u32>()..SEGMENT].fill(0);
        }
        if control.opcode == opcode::FETCH_ADD {
            // Only the buffer for the result follows them.
            let operands = control.segments() as usize - 2;
            bytes[operands * SEGMENT..][offset_of!(Operands, compare)..SEGMENT].fill(0);
        }
        trace("send", self.record.get(), &bytes[..bytes.len() - padding]);
    }
}

/// How many segments the data that starts with this one takes.
fn data_segments(Buffer { length, .. }: Buffer) -> u32 {
    match length.get() {
        ..INLINE => 1,
        inline => (INLINE_HEADER + (inline & !INLINE)).div_ceil(SEGMENT as u32),
    }
}

/// Reads where a request goes. On UD and DC, the WQE holds its whole `path`.
#[inline]
fn destination(
    kind: QpType,
    from: &mut Segments<'_>,
    is_ethernet: bool,
    path: &mut Option<AddressVector>,
) -> Destination {
    match kind {
        QpType::Ud | QpType::Dci => {
            let local: Local = from.take();
            let global = if local.is_extended() { from.take() } else { Global::default() };
            *path = Some(Path { local, global }.decode(is_ethernet));
            let (qp, qkey) = local.recipient();
            match kind {
                QpType::Ud => Destination::Datagram { ah: AhId(0), qp, qkey },
                _ => Destination::Dynamic { ah: AhId(0), dct: qp, key: local.dc_key() },
            }
        }
        QpType::XrcSend => Destination::Xrc(SrqNumber(from.take::<XrcTarget>().srq.get() & LOW_24)),
        _ => Destination::Connected,
    }
}

/// The start of a frame, which lies in its WQE, and may wrap in the ring.
struct Header<'a> {
    ring: &'a SendRing,
    start: u32,
    offloads: Offloads,
}

impl<'a> Header<'a> {
    /// Steps over it, in a WQE that has the segments before `end`.
    fn take(ring: &'a SendRing, from: &mut Segments<'_>, end: u32) -> Result<Self, String> {
        let (start, offloads) = (from.at, from.take::<Offloads>());
        from.skip(offloads.segments() - 1);
        if from.at > end {
            return Err("it has too few segments for its header".into());
        }
        Ok(Self { ring, start, offloads })
    }

    /// An older chip steers a frame by the Ethernet header in its WQE.
    fn check(&self, is_needed: bool) -> Result<(), String> {
        match self.offloads.header_length.get() {
            length @ ..14 if is_needed => {
                Err(format!("it holds {length} bytes of its frame, less than the Ethernet header"))
            }
            _ => Ok(()),
        }
    }

    /// A send that begins with it.
    fn prefix(&self, data: &mut Data, sges: &mut Vec<Sge>) -> Operation {
        let length = self.offloads.header_length.get().into();
        data.add_inline(self.ring, (self.start, Offloads::HEADER), length, sges);
        Operation::Send
    }

    /// Segments that each begin with a `copy` of it.
    fn segmentation(&self, copy: &mut Vec<u8>) -> Operation {
        let Offloads { header_length, mss, .. } = self.offloads;
        let mut from = self.ring.wqe(0);
        from.skip(self.start);
        *copy = from.bytes(self.offloads.segments());
        let header = copy[Offloads::HEADER..].as_ptr().expose_provenance() as u64;
        Operation::Tso(Segmentation { header, header_length: header_length.get(), mss: mss.get() })
    }
}

impl Data {
    /// Reads the data segments before `end`.
    #[inline]
    fn gather(
        &mut self,
        ring: &SendRing,
        mut from: Segments<'_>,
        end: u32,
        sges: &mut Vec<Sge>,
    ) -> Result<(), String> {
        while from.at < end {
            let (at, buffer) = (from.at, from.take::<Buffer>());
            let length = (buffer.length.get() & !INLINE) as usize;
            self.padding = 0;
            if buffer.length.get() & INLINE == 0 {
                sges.push(buffer.into());
                continue;
            }
            let size = INLINE_HEADER as usize + length;
            from.skip(data_segments(buffer) - 1);
            self.padding = size.next_multiple_of(SEGMENT) - size;
            self.add_inline(ring, (at, INLINE_HEADER as usize), length, sges);
        }
        if from.at != end {
            return Err("it has too few segments for its opcode and its inline bytes".into());
        }
        Ok(())
    }

    /// Adds SGEs for `length` bytes of the ring, which start `skip` bytes into a segment.
    #[inline]
    fn add_inline(
        &mut self,
        ring: &SendRing,
        (segment, skip): (u32, usize),
        length: usize,
        sges: &mut Vec<Sge>,
    ) {
        let (offset, fitting) = ring.span(segment, skip, length);
        for (offset, length) in [(offset, fitting), (0, length - fitting)] {
            if length != 0 {
                self.inline |= 1 << sges.len();
                let address = ring.bytes.address() + offset as u64;
                sges.push(Sge { address, length: length as u32, key: Key(0) });
            }
        }
    }
}

/// How much unused time a queue may make up for. It covers the wait between two looks at it.
const CREDIT: Duration = Duration::from_millis(2);

/// Spaces requests so that their bytes leave at a rate. Each request leaves whole.
pub struct Pace {
    kilobits_per_second: u32,
    /// When the next may leave.
    due: Instant,
}

impl Pace {
    /// A rate of zero is no limit.
    pub fn new(kilobits_per_second: u32) -> Option<Self> {
        (kilobits_per_second != 0).then(|| Self { kilobits_per_second, due: Instant::now() })
    }

    pub fn is_due(&self) -> bool {
        self.due <= Instant::now()
    }

    pub fn spend(&mut self, bytes: u64) {
        let earliest = Instant::now().checked_sub(CREDIT).unwrap_or(self.due);
        let nanoseconds = bytes.saturating_mul(8_000_000) / u64::from(self.kilobits_per_second);
        self.due = self.due.max(earliest) + Duration::from_nanos(nanoseconds);
    }
}
