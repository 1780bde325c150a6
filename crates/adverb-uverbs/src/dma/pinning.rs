//! Whether the range that a command names can be pinned.
//!
//! The kernel merges neighbouring mappings, so a ring that is too short often ends in another one,
//! and is pinned without complaint. The drivers here therefore note each of their allocations.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use adverb_sys::fork::PerProcess;
use adverb_sys::protection;
use adverb_verbs::{Error, Result};

/// The end of each allocation, by its start.
static ALLOCATIONS: PerProcess<Mutex<BTreeMap<usize, usize>>> = PerProcess::new();

/// The note of a driver's allocation. It must be dropped before the pages are unmapped.
#[derive(Debug)]
pub(super) struct Allocation(usize);

impl Allocation {
    pub(super) fn new(range: Range<usize>) -> Self {
        allocations().insert(range.start, range.end);
        Self(range.start)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        allocations().remove(&self.0);
    }
}

/// Checks that the `length` bytes at `address` are mapped and writable, and that they end in the
/// allocation that they start in.
pub(super) fn check(address: usize, length: usize) -> Result<()> {
    let refuse = |reason: &str| {
        let reason = format!("the {length} bytes at {address:#x} cannot be pinned: {reason}");
        Err(Error::new(libc::EFAULT, reason))
    };
    let Some(end) = address.checked_add(length) else { return refuse("they wrap around") };
    if !address.is_multiple_of(8) {
        return refuse("they are not aligned to a word");
    }
    let allocated = allocations().range(..=address).next_back().map(|(_, &end)| end);
    match allocated.filter(|&allocated| address < allocated) {
        Some(allocated) if end <= allocated => Ok(()),
        Some(allocated) => refuse(&format!("the driver allocated only {}", allocated - address)),
        None => {
            protection::check(address..end, true).map(drop).or_else(|error| match error.errno() {
                libc::EFAULT => refuse(error.reason()),
                _ => Err(error),
            })
        }
    }
}

fn allocations() -> MutexGuard<'static, BTreeMap<usize, usize>> {
    ALLOCATIONS.get().lock().unwrap_or_else(PoisonError::into_inner)
}
