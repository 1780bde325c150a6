//! Asynchronous events, and the acknowledgements that keep an event's queue alive.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use adverb_abi::verbs::*;
use adverb_verbs::{AsyncEvent, EventKind, EventsDelivered, Subject};

use super::{Context, Cq, Qp, Srq, enumerated};
use crate::edge::{Argument, Attempt, Handle, MinusOne, Out};
use crate::report;

/// How long a destruction waits before it says what for.
const PATIENCE: Duration = Duration::from_secs(1);

/// The events about one queue that the program has acknowledged.
#[derive(Default)]
pub(super) struct Acknowledgements {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    acknowledged: EventsDelivered,
    /// Notifying costs a system call, so it is done only for a waiter.
    awaited: bool,
}

impl Acknowledgements {
    /// Changes the counts. A waiter may free the queue as soon as `count` has returned.
    pub fn record(&self, count: impl FnOnce(&mut EventsDelivered)) {
        let mut state = self.lock();
        count(&mut state.acknowledged);
        if state.awaited {
            self.changed.notify_all();
        }
    }

    /// Returns when all the events that were delivered have been acknowledged.
    pub fn wait(&self, delivered: EventsDelivered, verb: &str) {
        let mut state = self.lock();
        state.awaited = true;
        let is_owed = |state: &mut State| state.owed(delivered) != [0, 0];
        let waited = self.changed.wait_timeout_while(state, PATIENCE, is_owed);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let remedies = ["ibv_ack_cq_events", "ibv_ack_async_event"];
        for (count, remedy) in state.owed(delivered).into_iter().zip(remedies) {
            if count > 0 {
                let events = if count == 1 { "event is" } else { "events are" };
                report::once(format_args!(
                    "{verb}: waiting, because {count} {events} unacknowledged: call {remedy}"
                ));
            }
        }
        drop(self.changed.wait_while(state, is_owed));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// The completion events, and the asynchronous ones, still to acknowledge. The counts wrap.
    fn owed(&self, delivered: EventsDelivered) -> [i32; 2] {
        let completion = delivered.completion.wrapping_sub(self.acknowledged.completion);
        let asynchronous = delivered.asynchronous.wrapping_sub(self.acknowledged.asynchronous);
        [completion, asynchronous].map(|count| count.cast_signed().max(0))
    }
}

entry! {
    blocking fn ibv_get_async_event(
        context: Handle<Context>,
        event: Out<ibv_async_event>,
    ) -> MinusOne {
        let source = context.get().inner.events();
        let Some(next) = source.try_next()? else { return Ok(Attempt::Wait(source)) };
        event.write(to_c(next));
        Ok(Attempt::Done(()))
    }

    fn ibv_ack_async_event(event: &ibv_async_event) {
        use EventKind::*;
        let kind = enumerated(EventKind::from_raw, event.event_type, "event_type")?;
        // SAFETY: the event came from `to_c`, and its queue lives until it is acknowledged.
        let acknowledgements = unsafe {
            let queue = event.element.queue;
            match kind {
                CqError => &Handle::<Cq>::from_c(queue.cast(), "cq")?.get().acknowledgements,
                SrqError | SrqLimitReached => {
                    &Handle::<Srq>::from_c(queue.cast(), "srq")?.get().acknowledgements
                }
                QpFatal | QpRequestError | QpAccessError | Established | SqDrained
                | PathMigrated | PathMigrationError | LastRequestReached => {
                    &Handle::<Qp>::from_c(queue.cast(), "qp")?.get().acknowledgements
                }
                DeviceFatal | PortActive | PortError | LidChange | PkeyChange | SmChange
                | ClientReregister | GidChange => return Ok(()),
            }
        };
        acknowledgements.record(|count| count.asynchronous = count.asynchronous.wrapping_add(1));
        Ok(())
    }
}

fn to_c(event: AsyncEvent) -> ibv_async_event {
    let mut c = ibv_async_event { event_type: event.kind as u32, ..Default::default() };
    match event.subject {
        Subject::Cq(token) => c.element.queue = Handle::<Cq>::pointer_for(token).cast(),
        Subject::Qp(token) => c.element.queue = Handle::<Qp>::pointer_for(token).cast(),
        Subject::Srq(token) => c.element.queue = Handle::<Srq>::pointer_for(token).cast(),
        Subject::Port(port) => c.element.port_num = port.into(),
        Subject::Device => {}
    }
    c
}
