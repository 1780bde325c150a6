//! Rings that each side walks an entry at a time.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::words::{load, store};
use super::{DmaBuffer, barrier};
use crate::Layout;

/// One side's place in a ring of any number of entries, which each start with a `T`.
#[derive(Debug)]
pub struct Cursor<T> {
    /// The address of its entry.
    pub(super) entry: usize,
    /// All ones on even laps, and zero on odd ones.
    pub(super) lap: u64,
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) stride: usize,
    pub(super) peek: Peek,
    pub(super) kind: PhantomData<fn(T) -> T>,
}

/// What a reader's cursor has [published](Cursor::publish), so that a thread which does not hold
/// it can tell that nothing has come.
#[derive(Clone, Debug)]
pub struct Peek {
    /// The address of a byte, above the value that its lowest bit has once the entry is written.
    pub(super) awaited: Arc<AtomicUsize>,
    pub(super) _buffer: Option<Arc<DmaBuffer>>,
}

impl<T: Layout> Cursor<T> {
    /// How many entries its ring has.
    pub fn entries(&self) -> usize {
        (self.end - self.start) / self.stride
    }

    /// The bytes in an entry.
    #[inline]
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The place of its entry in the ring.
    #[inline]
    pub fn index(&self) -> usize {
        (self.entry - self.start) / self.stride
    }

    /// Whether this lap is even, as the first is.
    #[inline]
    pub fn is_even_lap(&self) -> bool {
        self.lap != 0
    }

    /// Whether the entry belongs to this lap, by a `phase` bit that is set on the first, in the
    /// word at `offset`. If it does, later reads see all of it.
    #[inline]
    pub fn is_written(&self, offset: usize, phase: u64) -> bool {
        let is_written = (self.read_at::<u64>(offset) ^ self.lap) & phase == 0;
        barrier::from_device();
        is_written
    }

    /// Copies out what lies `offset` bytes into the entry, which must hold it.
    #[inline]
    pub fn read_at<U: Layout>(&self, offset: usize) -> U {
        // SAFETY: `part` checks.
        unsafe { load(self.part::<U>(offset)) }
    }

    /// Copies `value` to `offset` bytes into the entry, which must hold it.
    #[inline]
    pub fn write_at<U: Layout>(&self, offset: usize, value: &U) {
        // SAFETY: `part` checks.
        unsafe { store(self.part::<U>(offset), value, 0) }
    }

    /// Reads the start of the entry, and moves on.
    #[inline]
    pub fn pull<U: Layout>(&mut self) -> U {
        let value = self.read_at(0);
        self.advance();
        value
    }

    /// Writes the start of the entry, and moves on.
    #[inline]
    pub fn push(&mut self, value: &impl Layout) {
        self.write_at(0, value);
        self.advance();
    }

    /// Moves to the next entry.
    #[inline]
    pub fn advance(&mut self) {
        self.entry += self.stride;
        if self.entry == self.end {
            adverb_verbs::cold_path();
            (self.entry, self.lap) = (self.start, !self.lap);
        }
    }

    /// Goes back to the start of the first lap.
    pub fn rewind(&mut self) {
        (self.entry, self.lap) = (self.start, !0);
    }

    /// Its peek, which sees nothing until the first [`publish`](Self::publish).
    pub fn peek(&self) -> Peek {
        self.peek.clone()
    }

    /// Has its peek watch this entry, whose byte at `offset` is odd on even laps.
    #[inline]
    pub fn publish(&self, offset: usize) {
        assert!(offset < size_of::<T>());
        let awaited = (self.entry + offset) << 1 | self.lap as usize & 1;
        self.peek.awaited.store(awaited, Ordering::Release);
    }

    /// No stride is less than a `T`, so a part of that is checked when it is compiled.
    #[inline]
    fn part<U>(&self, offset: usize) -> *mut u64 {
        let end = offset.saturating_add(size_of::<U>());
        assert!(offset.is_multiple_of(8) && (end <= size_of::<T>() || end <= self.stride));
        ptr::with_exposed_provenance_mut(self.entry + offset)
    }
}

impl Peek {
    /// Whether the entry that was last published is yet to be written.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        let awaited = self.awaited.load(Ordering::Acquire);
        // SAFETY: the byte is a static, or lies in the mapping.
        let byte = unsafe { ptr::with_exposed_provenance::<u8>(awaited >> 1).read_volatile() };
        barrier::from_device();
        // If the reader has moved on meanwhile, the byte may be that of a later lap.
        (byte ^ awaited as u8) & 1 != 0 && self.awaited.load(Ordering::Relaxed) == awaited
    }

    /// Keeps it from being quiet until the next [`Cursor::publish`].
    pub fn suspend(&self) {
        self.awaited.store(already_written(), Ordering::Release);
    }
}

/// One that is never quiet.
impl Default for Peek {
    fn default() -> Self {
        Self { awaited: Arc::new(already_written().into()), _buffer: None }
    }
}

fn already_written() -> usize {
    static ZERO: u8 = 0;
    (&raw const ZERO).expose_provenance() << 1
}
