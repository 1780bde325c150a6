//! The three kinds of ring, as both the driver and the model see them.

use std::iter;
use std::mem::offset_of;
use std::sync::Arc;

use adverb_uverbs::Layout;
use adverb_uverbs::dma::{Area, DmaBuffer, Packed, Register, Ring, barrier};
use adverb_verbs::{Result, Sge};

use super::layouts::{
    BLOCK, BLOCK_SEGMENTS, Block, Body, Buffer, Control, Cqe, CqeSource, SEGMENT, Segment, Trailer,
    decode_operation, kind,
};

/// A count in a queue's record.
pub struct Count(Register);

impl Count {
    pub fn new(record: &Arc<DmaBuffer>, offset: usize) -> Result<Self> {
        record.register(offset).map(Self)
    }

    #[inline]
    pub fn get(&self) -> u32 {
        u32::from_be(self.0.read())
    }

    #[inline]
    pub fn set(&self, count: u32) {
        self.0.write(count.to_be());
    }

    /// Sets it, and returns what it was, losing no store of the driver's.
    pub fn replace(&self, count: u32) -> u32 {
        u32::from_be(self.0.replace(count.to_be()))
    }
}

/// A place in a ring of segments, which moves on as they are written or read.
#[derive(Clone)]
pub struct Segments<'a> {
    ring: Packed<'a, Segment>,
    /// It runs freely.
    pub at: u32,
}

impl Segments<'_> {
    #[inline(always)]
    pub fn put<T: Layout>(&mut self, value: &T) {
        const { assert!(size_of::<T>().is_multiple_of(SEGMENT)) };
        for segment in value.as_bytes().as_chunks::<SEGMENT>().0 {
            self.ring.write(self.at, &zerocopy::transmute!(*segment));
            self.skip(1);
        }
    }

    /// Writes those of `sges` that are not empty, since a length of zero would mean 2 GiB.
    #[inline(always)]
    pub fn put_buffers(&mut self, sges: &[Sge]) {
        match sges {
            [only] if only.length != 0 => self.put(&Buffer::from(only)),
            _ => self.at = self.clone().put_list(sges),
        }
    }

    #[inline(never)]
    fn put_list(mut self, sges: &[Sge]) -> u32 {
        sges.iter().filter(|sge| sge.length != 0).for_each(|sge| self.put(&Buffer::from(sge)));
        self.at
    }

    #[inline(always)]
    pub fn take<T: Layout>(&mut self) -> T {
        const { assert!(size_of::<T>().is_multiple_of(SEGMENT)) };
        let mut value = T::new_zeroed();
        for segment in value.as_mut_bytes().as_chunks_mut::<SEGMENT>().0 {
            *segment = zerocopy::transmute!(self.ring.read(self.at));
            self.skip(1);
        }
        value
    }

    #[inline]
    pub fn skip(&mut self, count: u32) {
        self.at = self.at.wrapping_add(count);
    }

    /// A copy of the next `count` segments.
    pub fn bytes(mut self, count: u32) -> Vec<u8> {
        (0..count).flat_map(|_| self.take::<[u8; SEGMENT]>()).collect()
    }

    /// The next `count` buffers, or those before the end of a receive.
    #[inline]
    fn buffers(mut self, count: u32) -> impl Iterator<Item = Sge> {
        let buffers = iter::repeat_with(move || self.take::<Buffer>()).take(count as usize);
        let (length, key) = (Buffer::END.length, Buffer::END.key);
        buffers
            .take_while(move |buffer| (buffer.length, buffer.key) != (length, key))
            .map(Sge::from)
    }
}

/// A send ring. A WQE may wrap at any segment.
#[derive(Clone)]
pub struct SendRing {
    segments: Ring<Segment>,
    blocks: Ring<Block>,
    pub bytes: Area,
}

impl SendRing {
    /// A ring of no blocks has a view of one, which is never used.
    pub fn new(memory: &Arc<DmaBuffer>, offset: usize, blocks: u32) -> Result<Self> {
        let blocks = blocks.max(1);
        Ok(Self {
            segments: memory.ring(offset, blocks * BLOCK_SEGMENTS, SEGMENT)?,
            blocks: memory.ring(offset, blocks, BLOCK)?,
            bytes: memory.area(offset, blocks as usize * BLOCK)?,
        })
    }

    /// The start of the WQE that follows so many blocks.
    #[inline]
    pub fn wqe(&self, block: u32) -> Segments<'_> {
        Segments { ring: self.segments.packed(), at: block.wrapping_mul(BLOCK_SEGMENTS) }
    }

    /// The block that follows so many.
    #[inline]
    pub fn block(&self, count: u32) -> Block {
        self.blocks.packed().read(count)
    }

    #[inline]
    pub fn put_block(&self, count: u32, block: &Block) {
        self.blocks.packed().write(count, block);
    }

    /// The `length` bytes that start `skip` bytes into a segment: their offset in the ring, and how
    /// many of them lie before its end. The rest lie at its start.
    #[inline]
    pub fn span(&self, segment: u32, skip: usize, length: usize) -> (usize, usize) {
        let size = self.bytes.size();
        let offset = (segment as usize * SEGMENT + skip) & (size - 1);
        (offset, length.min(size - offset))
    }

    /// Stores `bytes` from `skip` bytes into a segment.
    #[inline(always)]
    pub fn write(&self, segment: u32, skip: usize, bytes: &[u8]) {
        let (offset, fitting) = self.span(segment, skip, bytes.len());
        self.bytes.write_bytes(offset, &bytes[..fitting]);
        if fitting != bytes.len() {
            self.bytes.write_bytes(0, &bytes[fitting..]);
        }
    }

    /// Where the response to a read or an atomic on RC lands.
    pub fn buffers(&self, block: u32) -> impl Iterator<Item = Sge> {
        let mut segments = self.wqe(block);
        let start = segments.at;
        let control: Control = segments.take();
        let is_known = decode_operation(&control, &mut segments).is_some();
        let count = control.segments().saturating_sub(segments.at.wrapping_sub(start));
        segments.buffers(if is_known { count } else { 0 })
    }
}

/// The size of a receive ring. Each WQE has `1 << shift` segments, of which `header` hold no buffer.
#[derive(Clone, Copy, Default)]
pub struct RecvShape {
    pub entries: u32,
    pub shift: u32,
    pub header: u32,
}

impl RecvShape {
    pub fn max_sge(&self) -> u32 {
        if self.entries == 0 { 0 } else { (1 << self.shift) - self.header }
    }

    /// The bytes in a WQE.
    pub fn stride(&self) -> usize {
        SEGMENT << self.shift
    }

    pub fn bytes(&self) -> usize {
        self.entries as usize * self.stride()
    }
}

/// A receive ring, shared or not.
#[derive(Clone)]
pub struct RecvRing {
    segments: Ring<Segment>,
    pub shape: RecvShape,
}

impl RecvRing {
    /// It lies at the start of `memory`. An empty one has a view of a segment, which is never used.
    pub fn new(memory: &Arc<DmaBuffer>, shape: RecvShape) -> Result<Self> {
        Ok(Self { segments: memory.ring(0, shape.entries.max(1) << shape.shift, SEGMENT)?, shape })
    }

    /// The start of a WQE.
    #[inline]
    pub fn wqe(&self, index: u32) -> Segments<'_> {
        Segments { ring: self.segments.packed(), at: index << self.shape.shift }
    }

    /// A WQE's first buffer.
    #[inline]
    pub fn first_buffer(&self, index: u32) -> Sge {
        let mut segments = self.wqe(index);
        segments.skip(self.shape.header);
        segments.take::<Buffer>().into()
    }

    /// Where a WQE's message lands.
    #[inline]
    pub fn buffers(&self, index: u32) -> impl Iterator<Item = Sge> {
        let mut segments = self.wqe(index);
        segments.skip(self.shape.header);
        segments.buffers(self.shape.max_sge())
    }
}

/// The size of a completion ring.
#[derive(Clone, Copy)]
pub struct CqShape {
    pub entries: u32,
    pub cqe_size: u32,
}

impl CqShape {
    pub fn bytes(&self) -> usize {
        self.entries as usize * self.cqe_size as usize
    }
}

/// A completion ring.
pub struct CqRing {
    /// Each CQE is the last of one or two of these.
    halves: Ring<Cqe>,
    /// 1 if it is two.
    wide: u32,
    pub shape: CqShape,
}

/// The room that a CQE has for a message.
pub type Message = [u64; 8];

impl CqRing {
    pub fn new(memory: &Arc<DmaBuffer>, shape: CqShape) -> Result<Self> {
        let wide = shape.cqe_size / 128;
        Ok(Self { halves: memory.ring(0, shape.entries << wide, size_of::<Cqe>())?, wide, shape })
    }

    /// Marks every CQE as not yet written.
    pub fn clear(&self) {
        for count in 0..self.shape.entries {
            self.put(count, offset_of!(Cqe, trailer), &Trailer::of(kind::UNWRITTEN));
        }
    }

    /// The CQE that follows `count` others, if the device has written that.
    #[inline]
    pub fn written(&self, count: u32) -> Option<Written<'_>> {
        let (halves, half) = (self.halves.packed(), self.half(count));
        let trailer: Trailer = halves.read_at(half, offset_of!(Cqe, trailer));
        let is_written = trailer.state & Trailer::OWNER == self.owner(count)
            && trailer.kind() != kind::UNWRITTEN;
        is_written.then(barrier::from_device).map(|()| Written { halves, half, trailer })
    }

    /// Writes a CQE, and with it the `message` of that CQE's length.
    #[inline]
    pub fn publish(&self, count: u32, cqe: &Cqe, message: Option<&Message>) {
        let mut trailer = cqe.trailer;
        self.put(count, 0, &cqe.unused);
        self.put(count, offset_of!(Cqe, source), &cqe.source);
        self.put(count, offset_of!(Cqe, body), &cqe.body);
        match message {
            Some(&[a, b, c, d, ..]) if cqe.body.length.get() <= 32 => {
                self.put(count, 0, &[a, b, c, d]);
                trailer.state |= Trailer::HOLDS_32;
            }
            Some(message) => {
                self.halves.write_at(self.half(count).wrapping_sub(1), 0, message);
                trailer.state |= Trailer::HOLDS_64;
            }
            None => {}
        }
        trailer.state |= self.owner(count);
        barrier::to_device();
        self.put(count, offset_of!(Cqe, trailer), &trailer);
    }

    /// Writes part of the CQE that follows `count` others.
    #[inline]
    pub fn put(&self, count: u32, offset: usize, part: &impl Layout) {
        self.halves.write_at(self.half(count), offset, part);
    }

    #[inline]
    fn half(&self, count: u32) -> u32 {
        count << self.wide | self.wide
    }

    #[inline]
    fn owner(&self, count: u32) -> u8 {
        u8::from(count & self.shape.entries != 0)
    }
}

/// A CQE that the device has written.
#[derive(Clone, Copy)]
pub struct Written<'a> {
    halves: Packed<'a, Cqe>,
    half: u32,
    pub trailer: Trailer,
}

impl Written<'_> {
    #[inline]
    pub fn body(&self) -> Body {
        self.halves.read_at(self.half, offset_of!(Cqe, body))
    }

    #[inline]
    pub fn source(&self) -> CqeSource {
        self.halves.read_at(self.half, offset_of!(Cqe, source))
    }

    /// The start of the room in which its trailer says that it holds its message.
    #[inline]
    pub fn message<T: Layout>(&self) -> T {
        let before = u32::from(self.trailer.state & Trailer::HOLDS_64 != 0);
        self.halves.read_at(self.half.wrapping_sub(before), 0)
    }
}
