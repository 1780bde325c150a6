//! The failed queues that a CQ flushes. The device leaves that to the driver.

use std::sync::atomic::{AtomicBool, Ordering};

use adverb_sys::lock::Lock;
use adverb_verbs::{Completion, QpNumber};

use crate::driver::ledger::{Flusher, Ledger};

/// It has a lock of its own, because a CQE can also end a queue that completes to another CQ.
#[derive(Default)]
pub struct Flushes {
    flusher: Lock<Flusher>,
    /// Whether that has a queue, which spares an empty poll the lock.
    is_active: AtomicBool,
}

impl Flushes {
    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Ordering::Relaxed)
    }

    pub fn add(&self, qp: QpNumber, ledger: &Ledger) {
        self.change(|flusher| flusher.add(qp, ledger));
    }

    pub fn forget(&self, qp: QpNumber) {
        self.change(|flusher| flusher.forget(qp));
    }

    /// Flushes one request, unless the CQ `has_cqe`. That is asked under the lock, since the CQEs
    /// from before a failure must come first.
    pub fn flush_one(&self, has_cqe: impl FnOnce() -> bool) -> Option<Completion> {
        let flusher = self.flusher.lock();
        if has_cqe() { None } else { flusher.flush_one() }
    }

    fn change(&self, change: impl FnOnce(&mut Flusher)) {
        let mut flusher = self.flusher.lock();
        change(&mut flusher);
        self.is_active.store(!flusher.is_empty(), Ordering::Relaxed);
    }
}
