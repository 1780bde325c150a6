//! Access to another process's memory that its owner can take back.
//!
//! The initiator raises its [`Mark`], and then reads the [`Row`] that permits the access. The
//! owner withdraws the row, and then waits out the marks that it finds raised.

use super::atomic::{AtomicU32, AtomicU64, Ordering, fence};

/// Odd while its initiator may be touching the owner's memory.
#[derive(Default)]
#[repr(transparent)]
pub struct Mark(AtomicU32);

/// A raised mark.
pub struct InFlight<'a>(&'a Mark, u32);

impl Mark {
    /// Only one thread at a time may raise a mark.
    #[inline]
    pub fn raise(&self) -> InFlight<'_> {
        let raised = self.0.load(Ordering::Relaxed) | 1;
        self.0.store(raised, Ordering::Release);
        fence(Ordering::SeqCst);
        InFlight(self, raised)
    }

    /// Returns once an access that may have read a withdrawn row is over, or `wait` returns false.
    pub fn wait_out(&self, mut wait: impl FnMut() -> bool) {
        let seen = self.0.load(Ordering::Acquire);
        while seen & 1 == 1 && self.0.load(Ordering::Acquire) == seen && wait() {}
    }
}

impl Drop for InFlight<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.store(self.1.wrapping_add(1), Ordering::Release);
    }
}

/// Words that permit something for as long as the first is not zero.
#[repr(transparent)]
pub struct Row<const N: usize>(pub [AtomicU64; N]);

impl<const N: usize> Row<N> {
    /// Fills a row that is new, or that was withdrawn before every mark was waited out.
    pub fn publish(&self, words: [u64; N]) {
        for (cell, word) in self.0.iter().zip(words).skip(1) {
            cell.store(word, Ordering::Relaxed);
        }
        self.0[0].store(words[0], Ordering::Release);
    }

    /// Returns whether it permitted anything. If so, the owner must wait out every mark.
    pub fn withdraw(&self) -> bool {
        let published = self.0[0].load(Ordering::Relaxed) != 0;
        if published {
            self.0[0].store(0, Ordering::Relaxed);
            fence(Ordering::SeqCst);
        }
        published
    }

    /// Its words, which hold good until the mark is lowered.
    #[inline]
    pub fn read(&self, _: &InFlight<'_>) -> Option<[u64; N]> {
        let first = self.0[0].load(Ordering::Acquire);
        let word =
            |index: usize| if index == 0 { first } else { self.0[index].load(Ordering::Relaxed) };
        (first != 0).then(|| std::array::from_fn(word))
    }
}
