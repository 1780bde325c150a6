//! Where regions lie in the process, for copying a message that travels in its completion entry.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr;

use adverb_verbs::{Memory, RegionSpec};

/// Regions of the process's own memory, each under a number of the owner's choice.
#[derive(Default)]
pub struct Extents {
    all: BTreeMap<u32, Extent>,
    /// The latest to be looked up. Most of a queue's buffers lie in one region.
    recent: Cell<Option<(u32, Extent)>>,
}

#[derive(Clone, Copy)]
struct Extent {
    /// What requests call its first byte.
    start: u64,
    length: u64,
    address: usize,
}

impl Extents {
    pub(crate) fn insert(&mut self, name: u32, spec: &RegionSpec) {
        if let Memory::Host { address } | Memory::Shared { address, .. } = spec.memory {
            self.recent.take();
            self.all.insert(name, Extent { start: spec.start(), length: spec.length, address });
        }
    }

    pub(crate) fn remove(&mut self, name: u32) {
        self.recent.take();
        self.all.remove(&name);
    }

    /// Copies `bytes` into a region, and returns whether that holds them at `start`.
    ///
    /// # Safety
    ///
    /// A request must have lent that part of the region for writing.
    #[inline(always)]
    pub(crate) unsafe fn write(&self, name: u32, start: u64, bytes: &[u8]) -> bool {
        let place = self.locate(name, start, bytes.len());
        // SAFETY: the region is registered, and the rest is the caller's promise.
        place.inspect(|place| unsafe { place.copy_from(bytes.as_ptr(), bytes.len()) }).is_some()
    }

    /// Fills `bytes` from a region, and returns whether that holds them at `start`.
    ///
    /// # Safety
    ///
    /// A request must have lent that part of the region.
    #[inline]
    pub(crate) unsafe fn read(&self, name: u32, start: u64, bytes: &mut [u8]) -> bool {
        let place = self.locate(name, start, bytes.len());
        // SAFETY: the region is registered, and the rest is the caller's promise.
        place.inspect(|place| unsafe { place.copy_to(bytes.as_mut_ptr(), bytes.len()) }).is_some()
    }

    #[cold]
    fn search(&self, name: u32) -> Option<Extent> {
        self.all.get(&name).copied().inspect(|&extent| self.recent.set(Some((name, extent))))
    }

    #[inline(always)]
    fn locate(&self, name: u32, start: u64, length: usize) -> Option<*mut u8> {
        let extent = match self.recent.get() {
            Some((known, extent)) if known == name => extent,
            _ => self.search(name)?,
        };
        let offset = start.checked_sub(extent.start)?;
        (length as u64 <= extent.length.checked_sub(offset)?)
            .then(|| ptr::with_exposed_provenance_mut(extent.address + offset as usize))
    }
}
