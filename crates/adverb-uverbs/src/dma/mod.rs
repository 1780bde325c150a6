//! Memory that a driver shares with its device, and the barriers that order it.
//!
//! The other side can change this memory at any time, so it is copied in and out, never borrowed.

pub mod barrier;
mod packed;

use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use adverb_verbs::{Error, Result};
pub use packed::Packed;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Layout;

/// Who writes a mapping. A kernel may refuse wider access than a driver needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// This side only writes it.
    Write,
    /// This side only reads it.
    Read,
    /// Both.
    Both,
}

/// Pages of a device file, or of a driver's own memory.
#[derive(Debug)]
pub struct Mapping {
    address: usize,
    length: usize,
    owned: bool,
}

impl Mapping {
    /// Maps `length` bytes, rounded up to pages.
    pub fn new(
        file: BorrowedFd<'_>,
        offset: u64,
        length: usize,
        direction: Direction,
    ) -> Result<Arc<Self>> {
        let length = length.next_multiple_of(page_size());
        let protection = match direction {
            Direction::Write => ProtFlags::WRITE,
            Direction::Read => ProtFlags::READ,
            Direction::Both => ProtFlags::READ | ProtFlags::WRITE,
        };
        // SAFETY: the kernel picks an unused address.
        let address = unsafe {
            mm::mmap(ptr::null_mut(), length, protection, MapFlags::SHARED, file, offset)
        }
        .map_err(|error| Error::system("mapping a queue", error))?;
        Ok(Arc::new(Self { address: address.expose_provenance(), length, owned: true }))
    }

    /// Zeroed pages for a driver to lend to its device.
    pub fn private(length: usize) -> Result<Arc<Self>> {
        Self::anonymous(length.next_multiple_of(page_size()), MapFlags::PRIVATE)
    }

    /// The same in huge pages, which the administrator must have set aside.
    pub fn huge(length: usize) -> Result<Arc<Self>> {
        let flags = MapFlags::PRIVATE | MapFlags::HUGETLB | MapFlags::HUGE_2MB;
        Self::anonymous(length.next_multiple_of(2 << 20), flags)
    }

    fn anonymous(length: usize, flags: MapFlags) -> Result<Arc<Self>> {
        let both = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let address = unsafe { mm::mmap_anonymous(ptr::null_mut(), length, both, flags) }
            .map_err(|error| Error::system("allocating a queue", error))?;
        Ok(Arc::new(Self { address: address.expose_provenance(), length, owned: true }))
    }

    /// A model's view of memory that its driver has lent. It is refused if it is not mapped.
    ///
    /// # Safety
    ///
    /// Whatever is mapped there must be writable, and lent for as long as the view is used.
    pub unsafe fn borrowed(address: u64, length: usize) -> Result<Arc<Self>> {
        let (address, skew) = (address as usize, address as usize % page_size());
        let first = ptr::with_exposed_provenance_mut(address - skew);
        // SAFETY: with this flag the call only looks the range up.
        let mapped =
            unsafe { mm::msync(first, length.saturating_add(skew), mm::MsyncFlags::ASYNC) };
        if mapped.is_err() || !address.is_multiple_of(8) {
            let reason =
                format!("the {length} bytes of a queue at {address:#x} are unmapped or unaligned");
            return Err(Error::new(libc::EFAULT, reason));
        }
        Ok(Arc::new(Self { address, length, owned: false }))
    }

    /// Where it starts, as a command names it.
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    /// The `length` bytes at `offset`.
    pub fn area(self: &Arc<Self>, offset: usize, length: usize) -> Result<Area> {
        Ok(Area { address: self.place(offset, length, 8)?, length, _mapping: self.clone() })
    }

    /// The 32-bit register at `offset`.
    pub fn register(self: &Arc<Self>, offset: usize) -> Result<Register> {
        Ok(Register { address: self.place(offset, 4, 4)?, _mapping: self.clone() })
    }

    /// The ring at `offset`, of `entries` that lie `stride` bytes apart and each start with a `T`.
    pub fn ring<T: Layout>(
        self: &Arc<Self>,
        offset: usize,
        entries: u32,
        stride: usize,
    ) -> Result<Ring<T>> {
        const { assert!(size_of::<T>() >= 8) };
        if !entries.is_power_of_two() || stride < size_of::<T>() || !stride.is_multiple_of(8) {
            return Err(misfit());
        }
        let address = self.place(offset, stride.saturating_mul(entries as usize), 8)?;
        Ok(Ring { address, mask: entries - 1, stride, _mapping: self.clone(), entry: PhantomData })
    }

    fn place(&self, offset: usize, length: usize, alignment: usize) -> Result<usize> {
        let fits = offset.saturating_add(length) <= self.length && offset.is_multiple_of(alignment);
        if fits { Ok(self.address + offset) } else { Err(misfit()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.owned {
            return;
        }
        // SAFETY: this is the range that was mapped for it, and every view of it is gone.
        let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.address), self.length) };
    }
}

/// A doorbell, or an index that one side publishes. It orders nothing: see [`barrier`].
#[derive(Debug)]
pub struct Register {
    address: usize,
    _mapping: Arc<Mapping>,
}

impl Register {
    /// Stores a value, in one access that is never merged or dropped.
    #[inline]
    pub fn write(&self, value: u32) {
        // SAFETY: the mapping holds these aligned bytes.
        unsafe { ptr::with_exposed_provenance_mut::<u32>(self.address).write_volatile(value) }
    }

    /// Loads the value.
    #[inline]
    pub fn read(&self) -> u32 {
        // SAFETY: as in `write`.
        unsafe { ptr::with_exposed_provenance::<u32>(self.address).read_volatile() }
    }

    /// Clears `bits`, losing no store of the other side's, and returns what it held. For models.
    pub fn take(&self, bits: u32) -> u32 {
        self.atomic().fetch_and(!bits, Ordering::AcqRel)
    }

    /// The same, but it stores `value`.
    pub fn replace(&self, value: u32) -> u32 {
        self.atomic().swap(value, Ordering::AcqRel)
    }

    fn atomic(&self) -> &AtomicU32 {
        // SAFETY: as in `write`, and the mapping lives as long as `self`.
        unsafe { AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(self.address)) }
    }
}

/// Bytes that hold descriptors of any number and size. An access outside them panics.
#[derive(Clone, Debug)]
pub struct Area {
    address: usize,
    length: usize,
    _mapping: Arc<Mapping>,
}

impl Area {
    /// Where it starts.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    /// How many bytes it has.
    #[inline]
    pub fn size(&self) -> usize {
        self.length
    }

    /// Copies out the whole words at `offset`.
    #[inline(always)]
    pub fn read<T: Layout>(&self, offset: usize) -> T {
        // SAFETY: `words` checks.
        unsafe { load(self.words::<T>(offset)) }
    }

    /// Copies whole words to `offset`, in ascending order.
    #[inline(always)]
    pub fn write<T: Layout>(&self, offset: usize, value: &T) {
        // SAFETY: `words` checks.
        unsafe { store(self.words::<T>(offset), value, 0) }
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    pub fn write_bytes(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `bytes` checks, and no reference points into a mapping.
        unsafe { self.bytes(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Sets the `length` bytes at `offset`.
    pub fn fill(&self, offset: usize, length: usize, byte: u8) {
        // SAFETY: `bytes` checks.
        unsafe { self.bytes(offset, length).write_bytes(byte, length) }
    }

    /// Stores the word at `offset` if that is zero, and returns whether it was.
    #[inline]
    pub fn offer(&self, offset: usize, value: u64) -> bool {
        self.atomic(offset).compare_exchange(0, value, Ordering::Release, Ordering::Relaxed).is_ok()
    }

    /// Zeroes the word at `offset`, losing no store of the other side's, and returns what it held.
    #[inline]
    pub fn take(&self, offset: usize) -> u64 {
        let word = self.atomic(offset);
        if word.load(Ordering::Relaxed) == 0 { 0 } else { word.swap(0, Ordering::Acquire) }
    }

    #[inline(always)]
    fn atomic(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: `words` checks, and the mapping lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.words::<u64>(offset)) }
    }

    #[inline(always)]
    fn words<T>(&self, offset: usize) -> *mut u64 {
        assert!(offset.is_multiple_of(8));
        self.bytes(offset, size_of::<T>()).cast()
    }

    #[inline(always)]
    fn bytes(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset.checked_add(length).is_some_and(|end| end <= self.length));
        ptr::with_exposed_provenance_mut(self.address + offset)
    }
}

/// A ring of descriptors, whose number is a power of two. Indices run freely, and wrap here.
#[derive(Clone, Debug)]
pub struct Ring<T> {
    address: usize,
    stride: usize,
    mask: u32,
    _mapping: Arc<Mapping>,
    entry: PhantomData<fn(T) -> T>,
}

impl<T: Layout> Ring<T> {
    /// How many entries it has.
    #[inline]
    pub fn entries(&self) -> u32 {
        self.mask + 1
    }

    /// The bytes in an entry.
    #[inline]
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// Whether `index` lies on an even lap, as the first does. Phase bits follow this.
    #[inline]
    pub fn is_even_lap(&self, index: u32) -> bool {
        index & self.entries() == 0
    }

    /// Copies an entry out.
    #[inline]
    pub fn read(&self, index: u32) -> T {
        // SAFETY: `Mapping::ring` checked that a `T` fits.
        unsafe { load(self.entry(index)) }
    }

    /// Copies out what lies `offset` bytes into an entry, which must hold it.
    #[inline]
    pub fn read_at<U: Layout>(&self, index: u32, offset: usize) -> U {
        // SAFETY: `part` checks.
        unsafe { load(self.part::<U>(index, offset)) }
    }

    /// Copies out the first word of an entry.
    #[inline]
    pub fn first_word(&self, index: u32) -> u64 {
        // SAFETY: an entry is at least one word.
        unsafe { load(self.entry(index)) }
    }

    /// Copies an entry in, a word at a time in ascending order, as write combining wants.
    #[inline]
    pub fn write(&self, index: u32, value: &T) {
        // SAFETY: as in `read`.
        unsafe { store(self.entry(index), value, 0) }
    }

    /// Copies `value` to `offset` bytes into an entry, which must hold it.
    #[inline]
    pub fn write_at<U: Layout>(&self, index: u32, offset: usize, value: &U) {
        // SAFETY: `part` checks.
        unsafe { store(self.part::<U>(index, offset), value, 0) }
    }

    /// Copies `bytes` to `offset` bytes into an entry, which must hold them.
    #[inline]
    pub fn write_bytes(&self, index: u32, offset: usize, bytes: &[u8]) {
        assert!(offset.saturating_add(bytes.len()) <= self.stride);
        // SAFETY: the entry holds the range, and no reference points into a mapping.
        unsafe { self.entry(index).cast::<u8>().add(offset).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Copies an entry in so that a reader who sees its first word sees the rest.
    #[inline]
    pub fn publish(&self, index: u32, value: &T) {
        // SAFETY: as in `read`.
        unsafe {
            store(self.entry(index), value, 1);
            barrier::to_device();
            store(self.entry(index), &u64::from_prefix(value.as_bytes()), 0);
        }
    }

    #[inline]
    fn entry(&self, index: u32) -> *mut u64 {
        ptr::with_exposed_provenance_mut(self.address + (index & self.mask) as usize * self.stride)
    }

    #[inline]
    fn part<U>(&self, index: u32, offset: usize) -> *mut u64 {
        assert!(offset.is_multiple_of(8) && offset.saturating_add(size_of::<U>()) <= self.stride);
        self.entry(index).wrapping_byte_add(offset)
    }
}

/// A reader's place in a ring whose entries say in their first word which lap they belong to.
#[derive(Debug)]
pub struct Cursor<T> {
    entry: usize,
    /// All ones on even laps, and zero on odd ones.
    lap: u64,
    end: usize,
    ring: Ring<T>,
}

impl<T: Layout> Cursor<T> {
    /// Starts at the first entry.
    pub fn new(ring: Ring<T>) -> Self {
        let end = ring.address + ring.stride * ring.entries() as usize;
        Self { entry: ring.address, lap: !0, end, ring }
    }

    /// Whether the entry belongs to this lap, by a `phase` bit that is set on the first.
    #[inline(always)]
    pub fn is_written(&self, phase: u64) -> bool {
        // SAFETY: it is an entry of the ring, and so at least one word.
        (unsafe { load::<u64>(ptr::with_exposed_provenance(self.entry)) } ^ self.lap) & phase == 0
    }

    /// Copies out an entry that has been seen to be written.
    #[inline(always)]
    pub fn read(&self) -> T {
        barrier::from_device();
        // SAFETY: it is an entry of the ring.
        unsafe { load(ptr::with_exposed_provenance(self.entry)) }
    }

    /// Copies out what lies `offset` bytes into the entry, which must hold it.
    #[inline(always)]
    pub fn read_at<U: Layout>(&self, offset: usize) -> U {
        self.ring.read_at(((self.entry - self.ring.address) / self.ring.stride) as u32, offset)
    }

    /// Moves to the next entry.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.entry += self.ring.stride;
        if self.entry == self.end {
            (self.entry, self.lap) = (self.ring.address, !self.lap);
        }
    }
}

/// # Safety
///
/// `from` must be aligned, and readable for a `T`.
#[inline(always)]
unsafe fn load<T: Layout>(from: *const u64) -> T {
    const { assert!(size_of::<T>().is_multiple_of(8)) };
    let mut value = T::new_zeroed();
    for (at, word) in value.as_mut_bytes().as_chunks_mut().0.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *word = unsafe { from.add(at).read_volatile() }.to_ne_bytes();
    }
    value
}

/// Stores the words of `value` from `first` on.
///
/// # Safety
///
/// `to` must be aligned, and writable for a `T`.
#[inline(always)]
unsafe fn store<T: Layout>(to: *mut u64, value: &T, first: usize) {
    const { assert!(size_of::<T>().is_multiple_of(8)) };
    for (at, &word) in value.as_bytes().as_chunks().0.iter().enumerate().skip(first) {
        // SAFETY: the caller's promise.
        unsafe { to.add(at).write_volatile(u64::from_ne_bytes(word)) }
    }
}

/// The size of a page.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

fn misfit() -> Error {
    Error::new(libc::EPROTO, "the device described a queue that does not fit its memory")
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    fn page() -> Arc<Mapping> {
        let file = tempfile::tempfile().unwrap();
        file.set_len(page_size() as u64).unwrap();
        Mapping::new(file.as_fd(), 0, 1, Direction::Both).unwrap()
    }

    #[test]
    fn indices_wrap_and_laps_alternate() {
        let ring = page().ring::<[u64; 2]>(64, 4, 32).unwrap();
        ring.publish(5, &[1, 2]);
        ring.write_at(9, 24, &3u64);
        assert_eq!(ring.read_at::<[u64; 4]>(1, 0), [1, 2, 0, 3]);
        assert_eq!([3, 4, 8].map(|index| ring.is_even_lap(index)), [true, false, true]);
    }

    #[test]
    fn a_model_sees_what_a_driver_lends_if_it_is_mapped() {
        let lent = Mapping::private(1).unwrap();
        // SAFETY: `lent` outlives the view, and nothing is mapped at the other address.
        let [view, unmapped] =
            [lent.address() + 8, 8].map(|at| unsafe { Mapping::borrowed(at, 24) });
        view.unwrap().area(8, 16).unwrap().write(8, &7u64);
        assert_eq!(lent.area(0, 32).unwrap().read::<[u64; 4]>(0), [0, 0, 0, 7]);
        assert_eq!(unmapped.unwrap_err().errno(), libc::EFAULT);
    }

    #[test]
    fn a_queue_that_does_not_fit_is_refused() {
        let (page, end) = (page(), page_size());
        for (offset, entries, stride) in
            [(0, 3, 8), (0, 0, 8), (4, 1, 8), (end - 8, 2, 8), (0, 1, 4)]
        {
            assert!(page.ring::<u64>(offset, entries, stride).is_err());
        }
        assert!(page.register(end).is_err() && page.register(2).is_err());
    }
}
