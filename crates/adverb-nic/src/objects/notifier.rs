//! One object's share of an event queue.

use std::sync::Arc;

use adverb_verbs::{AsyncEvent, EventKind, EventsDelivered, Subject};

use crate::events::EventQueue;

/// Raises the asynchronous events of one object, and counts them.
pub struct Notifier {
    queue: Arc<EventQueue<AsyncEvent>>,
    subject: Subject,
    raised: u32,
}

impl Notifier {
    pub fn new(queue: &Arc<EventQueue<AsyncEvent>>, subject: Subject) -> Self {
        Self { queue: queue.clone(), subject, raised: 0 }
    }

    #[cold]
    pub fn raise(&mut self, kind: EventKind) {
        self.raised = self.raised.wrapping_add(1);
        let kind = if let Subject::Wq(_) = self.subject { EventKind::WqFatal } else { kind };
        self.queue.push(AsyncEvent { kind, subject: self.subject });
    }

    /// Withdraws the events that the program has not taken, and counts those that it has.
    pub fn close(self) -> EventsDelivered {
        let withdrawn = match self.raised {
            0 => 0,
            _ => self.queue.retain(|event| event.subject != self.subject),
        };
        EventsDelivered { completion: 0, asynchronous: self.raised.wrapping_sub(withdrawn as u32) }
    }
}
