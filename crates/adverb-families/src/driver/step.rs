//! Decoding one entry at a time, so that a completion goes straight to where it is wanted.

use adverb_verbs::{Completion, QpNumber};

use super::{Completions, Directory};

/// What came of a look at a completion queue's next entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// There is none.
    Empty,
    /// It gave no completion, and another may follow.
    Skipped,
    /// It gave a completion.
    Delivered,
}

impl Step {
    /// Hands `sink` the completion of `qp` that an entry gave, if it gave one.
    #[inline(always)]
    pub fn deliver(
        qp: QpNumber,
        completion: Option<Completion>,
        sink: impl FnOnce(&Completion),
    ) -> Self {
        let Some(completion) = completion else { return Self::Skipped };
        sink(&Completion { qp, ..completion });
        Self::Delivered
    }

    /// [`Completions::next`], for a queue that has its own [`Completions::step`].
    #[inline(never)]
    pub fn repeat<C: Completions>(
        queue: &mut C,
        qps: &Directory<C::Tracker>,
    ) -> Option<Completion> {
        let mut found = None;
        while queue.step(qps, |completion| found = Some(*completion)) == Self::Skipped {}
        found
    }
}
