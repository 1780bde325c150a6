//! Pages that both sides can reach. Every view of them keeps them mapped.

use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use adverb_sys::mapping::Mapping;
use adverb_verbs::{Error, Result};
use rustix::mm::{MapFlags, ProtFlags};

use super::pinning::{self, Allocation};
use super::{Area, Cursor, Peek, Register, Ring};
use crate::Layout;

static SERVES_KERNEL: AtomicBool = AtomicBool::new(false);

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
pub struct DmaBuffer {
    address: usize,
    length: usize,
    /// Only a driver's own memory has one.
    _allocation: Option<Allocation>,
    /// A model has none for the memory that it borrows from its driver.
    _mapping: Option<Mapping>,
}

impl DmaBuffer {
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
        let mapping = Mapping::device(file, offset, length, protection);
        Ok(Self::owning(mapping.map_err(|error| Error::system("mapping a queue", error))?, None))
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

    /// Leaves all later rings out of forked children, which could otherwise take their pages from
    /// under a real device.
    pub(crate) fn serve_kernel() {
        SERVES_KERNEL.store(true, Ordering::Relaxed);
    }

    fn anonymous(length: usize, flags: MapFlags) -> Result<Arc<Self>> {
        let map = || Mapping::anonymous(length, flags);
        let mapping =
            if SERVES_KERNEL.load(Ordering::Relaxed) { Mapping::uninherited(map) } else { map() };
        let mapping = mapping.map_err(|error| Error::system("allocating a queue", error))?;
        let allocation = Allocation::new(mapping.address()..mapping.address() + length);
        Ok(Self::owning(mapping, Some(allocation)))
    }

    fn owning(mapping: Mapping, allocation: Option<Allocation>) -> Arc<Self> {
        Arc::new(Self {
            address: mapping.address(),
            length: mapping.size(),
            _allocation: allocation,
            _mapping: Some(mapping),
        })
    }

    /// A model's view of memory that its driver has lent, where Linux calls `ib_umem_get`. `length`
    /// is what Linux pins. It gives `EFAULT` unless all of that is mapped and writable, and lies in
    /// one allocation if it comes from [`private`](Self::private) or [`huge`](Self::huge).
    ///
    /// # Safety
    ///
    /// Whatever is mapped there must be lent for as long as the view is used.
    pub unsafe fn borrowed(address: u64, length: usize) -> Result<Arc<Self>> {
        let address = address as usize;
        pinning::check(address, length)?;
        Ok(Arc::new(Self { address, length, _allocation: None, _mapping: None }))
    }

    /// Where it starts, as a command names it.
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    /// The `length` bytes at `offset`.
    pub fn area(self: &Arc<Self>, offset: usize, length: usize) -> Result<Area> {
        Ok(Area { address: self.place(offset, length, 8)?, length, _buffer: self.clone() })
    }

    /// The first of the `entries` at `offset`, which lie `stride` bytes apart.
    pub fn cursor<T: Layout>(
        self: &Arc<Self>,
        offset: usize,
        entries: usize,
        stride: usize,
    ) -> Result<Cursor<T>> {
        let start = self.place_entries::<T>(offset, entries, stride)?;
        let peek = Peek { _buffer: Some(self.clone()), ..Peek::default() };
        let end = start + entries * stride;
        Ok(Cursor { entry: start, lap: !0, start, end, stride, peek, kind: PhantomData })
    }

    /// The 32-bit register at `offset`.
    pub fn register(self: &Arc<Self>, offset: usize) -> Result<Register> {
        Ok(Register { address: self.place(offset, 4, 4)?, _buffer: self.clone() })
    }

    /// The ring at `offset`, of `entries` that lie `stride` bytes apart and each start with a `T`.
    pub fn ring<T: Layout>(
        self: &Arc<Self>,
        offset: usize,
        entries: u32,
        stride: usize,
    ) -> Result<Ring<T>> {
        if !entries.is_power_of_two() {
            return Err(misfit());
        }
        let address = self.place_entries::<T>(offset, entries as usize, stride)?;
        Ok(Ring { address, mask: entries - 1, stride, _buffer: self.clone(), entry: PhantomData })
    }

    /// The address of the `length` bytes at `offset`, if it holds them so aligned.
    fn place(&self, offset: usize, length: usize, alignment: usize) -> Result<usize> {
        let fits = offset.saturating_add(length) <= self.length && offset.is_multiple_of(alignment);
        if fits { Ok(self.address + offset) } else { Err(misfit()) }
    }

    /// The same for `entries` that lie `stride` bytes apart, and each start with a `T`.
    fn place_entries<T>(&self, offset: usize, entries: usize, stride: usize) -> Result<usize> {
        const { assert!(size_of::<T>() >= 8) };
        if entries == 0 || stride < size_of::<T>() || !stride.is_multiple_of(8) {
            return Err(misfit());
        }
        self.place(offset, stride.saturating_mul(entries), 8)
    }
}

/// The size of a page.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

fn misfit() -> Error {
    Error::new(libc::EPROTO, "the device described a queue that does not fit its memory")
}
