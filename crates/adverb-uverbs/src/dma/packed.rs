//! A ring whose entries have no gaps, held in registers.

use std::marker::PhantomData;
use std::ptr;

use super::{Ring, load, store};
use crate::Layout;

/// A ring's first entries, as they would lie if its stride were their size.
///
/// A store to shared memory makes the compiler load a ring's fields afresh. These are a copy, so a
/// run of accesses costs less.
#[derive(Clone, Copy, Debug)]
pub struct Packed<'a, T> {
    address: usize,
    mask: u32,
    ring: PhantomData<&'a Ring<T>>,
}

impl<T: Layout> Ring<T> {
    /// The same entries, if its stride is their size.
    #[inline(always)]
    pub fn packed(&self) -> Packed<'_, T> {
        debug_assert_eq!(self.stride, size_of::<T>());
        Packed { address: self.address, mask: self.mask, ring: PhantomData }
    }
}

impl<T: Layout> Packed<'_, T> {
    /// Copies an entry out.
    #[inline(always)]
    pub fn read(self, index: u32) -> T {
        self.read_at(index, 0)
    }

    /// Copies out what lies `offset` bytes into an entry, which must hold it.
    #[inline(always)]
    pub fn read_at<U: Layout>(self, index: u32, offset: usize) -> U {
        assert!(
            offset.is_multiple_of(8) && offset.saturating_add(size_of::<U>()) <= size_of::<T>()
        );
        // SAFETY: no stride is less than an entry's size, so this lies within the ring.
        unsafe { load(self.entry(index).wrapping_byte_add(offset)) }
    }

    /// Copies an entry in, a word at a time in ascending order, as write combining wants.
    #[inline(always)]
    pub fn write(self, index: u32, value: &T) {
        // SAFETY: as in `read_at`.
        unsafe { store(self.entry(index), value, 0) }
    }

    #[inline(always)]
    fn entry(self, index: u32) -> *mut u64 {
        ptr::with_exposed_provenance_mut(
            self.address + (index & self.mask) as usize * size_of::<T>(),
        )
    }
}
