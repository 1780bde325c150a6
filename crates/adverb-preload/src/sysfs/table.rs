//! State that goes with a few of the C library's handles, such as a `DIR`.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

/// It takes no lock, and while it is empty a search costs one load.
pub struct Table<T> {
    used: AtomicUsize,
    slots: [(AtomicUsize, AtomicPtr<T>); 64],
}

impl<T> Table<T> {
    pub const fn new() -> Self {
        let slots = [const { (AtomicUsize::new(0), AtomicPtr::new(ptr::null_mut())) }; _];
        Self { used: AtomicUsize::new(0), slots }
    }

    /// Returns false if there is no room.
    pub fn insert(&self, handle: usize, state: Box<T>) -> bool {
        let mut slots = self.slots.iter();
        let free = slots.find(|(key, _)| key.compare_exchange(0, handle, AcqRel, Relaxed).is_ok());
        let Some((_, slot)) = free else { return false };
        slot.store(Box::into_raw(state), Release);
        self.used.fetch_add(1, Release);
        true
    }

    /// # Safety
    ///
    /// Nothing else may use this handle while the result lives.
    #[inline]
    pub unsafe fn get<'a>(&self, handle: usize) -> Option<&'a mut T> {
        // SAFETY: the caller's promise.
        unsafe { self.find(handle)?.1.load(Acquire).as_mut() }
    }

    /// # Safety
    ///
    /// Nothing else may be using this handle.
    #[inline]
    pub unsafe fn remove(&self, handle: usize) -> Option<Box<T>> {
        let (key, slot) = self.find(handle)?;
        let state = slot.swap(ptr::null_mut(), AcqRel);
        key.store(0, Release);
        self.used.fetch_sub(1, Release);
        // SAFETY: it came from a box in `insert`.
        Some(unsafe { Box::from_raw(state) })
    }

    #[inline]
    fn find(&self, handle: usize) -> Option<&(AtomicUsize, AtomicPtr<T>)> {
        (handle != 0 && self.used.load(Acquire) != 0).then_some(())?;
        self.slots.iter().find(|(key, _)| key.load(Acquire) == handle)
    }
}
