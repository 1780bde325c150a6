//! The acknowledgements that keep an object alive while the program holds an event about it.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::lock;
use crate::report;

/// How long a wait lasts before it says what it is for.
const PATIENCE: Duration = Duration::from_secs(1);

/// Counts the events of one kind, about one object, that the program has acknowledged.
#[derive(Default)]
pub struct Acknowledgements {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    count: u32,
    /// Notifying costs a system call, so it is done only for a waiter.
    awaited: bool,
}

impl Acknowledgements {
    /// Counts more. A waiter may free the object as soon as this has counted the last.
    pub fn add(&self, events: u32) {
        self.add_then(events, |_| ());
    }

    /// As [`add`](Self::add), and shows `publish` the total while the object is sure to live.
    pub fn add_then(&self, events: u32, publish: impl FnOnce(u32)) {
        let mut state = lock(&self.state);
        state.count = state.count.wrapping_add(events);
        publish(state.count);
        if state.awaited {
            self.changed.notify_all();
        }
    }

    /// Holds up the function `verb` until all the `delivered` events have been acknowledged, which
    /// the program does with the function `remedy`.
    pub fn wait(&self, delivered: u32, verb: &str, remedy: &str) {
        // The counts wrap, and a program may acknowledge more than it took.
        let owed = |state: &State| delivered.wrapping_sub(state.count).cast_signed();
        let mut state = lock(&self.state);
        state.awaited = true;
        let waited = self.changed.wait_timeout_while(state, PATIENCE, |state| owed(state) > 0);
        let (state, patience) = waited.unwrap_or_else(PoisonError::into_inner);
        if patience.timed_out() {
            let count = owed(&state);
            let events = if count == 1 { "event is" } else { "events are" };
            report::once(format_args!(
                "{verb}: waiting, because {count} {events} unacknowledged: call {remedy}"
            ));
            drop(self.changed.wait_while(state, |state| owed(state) > 0));
        }
    }
}
