//! One shared 32-bit word.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::DmaBuffer;

/// A doorbell, or an index that one side publishes. It orders nothing: see [`barrier`](super::barrier).
#[derive(Debug, Clone)]
pub struct Register {
    pub(super) address: usize,
    pub(super) _buffer: Arc<DmaBuffer>,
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
