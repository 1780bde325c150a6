//! The handles that entries name queue pairs by. Each is chosen before its number is known.

use std::sync::Arc;

use adverb_nic::Lock;
use adverb_uverbs::dma::{Area, Mapping};
use adverb_verbs::{Error, QpNumber, Result};
use slab::Slab;

/// A handle is one more than its place here, so that none is zero.
#[derive(Clone)]
pub struct Handles {
    /// Pages that cost nothing until they are used, and that polling reads without a lock.
    numbers: Area,
    taken: Arc<Lock<Slab<()>>>,
}

/// It is free again once it is dropped.
pub struct Handle {
    place: usize,
    handles: Handles,
}

impl Handles {
    /// Has room for `count` at once.
    pub fn new(count: u32) -> Result<Self> {
        let size = 8 * count as usize;
        Ok(Self { numbers: Mapping::private(size)?.area(0, size)?, taken: Arc::default() })
    }

    /// A free handle.
    pub fn take(&self) -> Result<Handle> {
        let handle = Handle { place: self.taken.lock().insert(()), handles: self.clone() };
        if handle.place >= self.numbers.size() / 8 {
            return Err(Error::exhausted("the context has as many QPs as the device allows"));
        }
        Ok(handle)
    }

    /// The queue pair that was last given a handle.
    #[inline(always)]
    pub fn number(&self, handle: u64) -> Option<QpNumber> {
        let place = (handle as usize).wrapping_sub(1);
        (place < self.numbers.size() / 8)
            .then(|| QpNumber(self.numbers.read::<u64>(8 * place) as u32))
    }
}

impl Handle {
    /// What the device is told.
    pub fn value(&self) -> u64 {
        self.place as u64 + 1
    }

    /// Makes it lead to a queue pair.
    pub fn assign(&self, number: u32) {
        self.handles.numbers.write(8 * self.place, &u64::from(number));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.handles.taken.lock().remove(self.place);
    }
}
