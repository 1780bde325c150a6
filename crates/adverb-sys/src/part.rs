//! A reference into something that is shared, which keeps that alive.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

/// A `T` that was found once within its owner, so that a data path reaches it with one load.
pub struct Part<T> {
    part: NonNull<T>,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: it acts as a `&T` beside an `Arc` that any thread may hold.
unsafe impl<T: Sync> Send for Part<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Part<T> {}

impl<T> Part<T> {
    /// The part of `owner` that `find` returns.
    pub fn of<O: Send + Sync + 'static>(owner: &Arc<O>, find: impl FnOnce(&O) -> &T) -> Self {
        Self { part: find(owner).into(), _owner: owner.clone() }
    }
}

impl<T> Clone for Part<T> {
    fn clone(&self) -> Self {
        Self { part: self.part, _owner: self._owner.clone() }
    }
}

impl<T> Deref for Part<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `find` lent it for as long as the owner is borrowed. The `Arc` keeps the owner in
        // place, and lets nobody borrow it mutably.
        unsafe { self.part.as_ref() }
    }
}
