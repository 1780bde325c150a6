//! Whether a handle still names its object. The kernel gives a freed handle to the next one made.

use std::sync::atomic::{AtomicBool, Ordering};

use adverb_verbs::Result;

use super::foreign;

pub(super) struct Lifetime {
    noun: &'static str,
    ended: AtomicBool,
}

impl Lifetime {
    pub(super) fn new(noun: &'static str) -> Self {
        Self { noun, ended: AtomicBool::new(false) }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.ended.load(Ordering::Acquire) { Err(foreign(self.noun)) } else { Ok(()) }
    }

    /// Runs `destroy`. If the device refuses, the object is as it was.
    pub(super) fn end<T>(&self, destroy: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        destroy().inspect(|_| self.ended.store(true, Ordering::Release))
    }
}
