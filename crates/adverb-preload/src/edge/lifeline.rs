//! What lets a program destroy an object while another of its threads sleeps on it.
//!
//! On Linux such a thread is inside `read`, and never looks at the object again. So programs close
//! their device without first stopping the thread that waits for its events.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

thread_local! {
    /// What this thread holds as it sleeps. A cancelled thread runs no destructors but those of
    /// its locals.
    static HELD: Cell<Option<Arc<Line<dyn Send + Sync>>>> = const { Cell::new(None) };
}

/// A part of an object that outlasts it for as long as a thread sleeps on it.
#[derive(Default)]
pub struct Lifeline<T>(Arc<Line<T>>);

#[derive(Default)]
struct Line<T: ?Sized> {
    is_cut: AtomicBool,
    value: T,
}

impl<T: Send + Sync + 'static> Lifeline<T> {
    /// Wraps that part.
    pub fn new(value: T) -> Self {
        Self(Arc::new(Line { is_cut: AtomicBool::new(false), value }))
    }

    /// Keeps it through the [wait](super::Attempt::Wait) that this thread is about to return. If
    /// the object has gone when that ends, the call fails with `EIO`.
    pub fn hold(&self) {
        // An exit handler finds the thread's locals gone, and sleeps without it.
        let _ = HELD.try_with(|held| held.set(Some(self.0.clone())));
    }
}

impl<T> Deref for Lifeline<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T> Drop for Lifeline<T> {
    fn drop(&mut self) {
        self.0.is_cut.store(true, Ordering::Release);
    }
}

/// Gives up whatever this thread holds, and returns whether its object has been destroyed.
pub(super) fn let_go() -> bool {
    let held = HELD.try_with(Cell::take).ok().flatten();
    held.is_some_and(|line| line.is_cut.load(Ordering::Acquire))
}
