//! The queue pairs of one device by number, for the threads that do not own them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use adverb_verbs::{QpAttributes, QpMask, QpNumber, QpState, Status, provider};

use crate::{Completion, Error, Result, lock};

/// A queue pair is not destroyed while it is listed here.
#[derive(Default)]
pub struct Directory(Mutex<Sges>);

#[derive(Default)]
pub struct Sges(HashMap<QpNumber, KnownQp>);

struct KnownQp {
    raw: Arc<dyn provider::QueuePair>,
    /// Why this crate flushed it.
    ended: Option<&'static str>,
}

impl Directory {
    pub fn insert(&self, raw: &Arc<dyn provider::QueuePair>) {
        self.lock().0.insert(raw.number(), KnownQp { raw: Arc::clone(raw), ended: None });
    }

    pub fn remove(&self, number: QpNumber) {
        self.lock().0.remove(&number);
    }

    pub fn lock(&self) -> MutexGuard<'_, Sges> {
        lock(&self.0)
    }

    /// The error for a request that failed.
    #[cold]
    pub fn explain(&self, cqe: &adverb_verbs::Completion, completion: Completion) -> Error {
        let (entries, status) = (self.lock(), completion.status());
        let entry = entries.0.get(&completion.qp());
        if let Some(reason) = entry.and_then(|entry| entry.raw.take_reason(cqe)) {
            return Error::failed(completion, &reason);
        }
        let reason = match (
            entry.and_then(|entry| entry.raw.failure()),
            entry.and_then(|entry| entry.ended),
        ) {
            (Some(failure), _) if failure.status == status => failure.reason,
            (Some(failure), _) if status == Status::Flushed => {
                format!("an earlier one failed with {failure}")
            }
            (_, Some(ended)) if status == Status::Flushed => ended.to_owned(),
            _ => "the device gave no reason".to_owned(),
        };
        Error::failed(completion, &reason)
    }
}

impl Sges {
    /// Moves a queue pair to the error state, if it is still listed.
    pub fn flush(&mut self, number: QpNumber, reason: &'static str) -> Result<()> {
        let Some(entry) = self.0.get_mut(&number) else { return Ok(()) };
        entry.ended.get_or_insert(reason);
        let attributes = QpAttributes { state: QpState::Error, ..Default::default() };
        Ok(entry.raw.modify(&attributes, QpMask::STATE)?)
    }
}
