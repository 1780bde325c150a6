//! Counts a queue pair's requests and their failures, for a model's hardware counters.

use adverb_sys::part::Part;
use adverb_verbs::Statistic::*;
use adverb_verbs::{Operation, Operations, Statistic, Status};

use super::send_queue::Wqe;
use crate::fabric::board::Counters;

/// The counters of a QP's port. The software NIC itself has none, and pays one branch.
#[derive(Default)]
pub struct Statistics(pub Option<Part<Counters>>);

/// The kinds of request that are counted apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Send,
    Write,
    Read,
    Atomic,
}

impl Class {
    /// A local operation has none.
    fn of(operation: &Operation) -> Option<Self> {
        Some(match operation {
            _ if operation.is_local() => return None,
            Operation::Write(_) | Operation::WriteWithImmediate(..) => Self::Write,
            Operation::Read(_) | Operation::ReadWithInvalidate(_) => Self::Read,
            _ if (Operations::FETCHING | Operations::ATOMIC_WRITE).contains(operation.kind()) => {
                Self::Atomic
            }
            _ => Self::Send,
        })
    }
}

impl Statistics {
    #[inline(always)]
    pub fn count(&self, statistic: Statistic) {
        self.0.as_ref().inspect(|counters| counters.count(statistic, 1));
    }

    /// A request of its own has finished.
    #[inline(always)]
    pub fn completed(&self, wqe: &Wqe, status: Status) {
        self.0.as_ref().inspect(|counters| count_completion(counters, wqe, status));
    }

    /// It has carried out a peer's request. `describe` gives its class and its length.
    #[inline(always)]
    pub fn served(&self, describe: impl FnOnce() -> (Class, u64)) {
        self.0.as_ref().inspect(|counters| count_service(counters, describe()));
    }

    /// It has carried out a request of its own in the peer's memory.
    #[inline(always)]
    pub fn served_directly<'a>(&self, wqe: impl FnOnce() -> &'a Wqe) {
        self.served(|| {
            let wqe = wqe();
            (Class::of(&wqe.operation).unwrap_or(Class::Write), wqe.length)
        });
    }

    /// A receive has finished.
    #[inline(always)]
    pub fn received(&self, status: Status) {
        if status != Status::Success {
            self.count(FailedReceives);
            match status {
                Status::Flushed => self.count(FlushedReceives),
                Status::LocalLength => self.count(ShortReceives),
                _ => {}
            }
        }
    }
}

#[inline(never)]
fn count_completion(counters: &Counters, wqe: &Wqe, status: Status) {
    let (requests, bytes) = match Class::of(&wqe.operation) {
        class if status != Status::Success => return count_failure(counters, class, status),
        Some(Class::Send) => (Sends, SendBytes),
        Some(Class::Write) => (Writes, WriteBytes),
        Some(Class::Read) => (Reads, ReadBytes),
        Some(Class::Atomic) => return counters.count(Atomics, 1),
        None => return,
    };
    counters.count(requests, 1);
    counters.count(bytes, wqe.length);
}

#[inline(never)]
fn count_service(counters: &Counters, (class, length): (Class, u64)) {
    let (requests, bytes) = match class {
        Class::Send => (ServedSends, ServedSendBytes),
        Class::Write => (ServedWrites, ServedWriteBytes),
        Class::Read => (ServedReads, ServedReadBytes),
        Class::Atomic => return counters.count(ServedAtomics, 1),
    };
    counters.count(requests, 1);
    counters.count(bytes, length);
}

#[cold]
fn count_failure(counters: &Counters, class: Option<Class>, status: Status) {
    let by_class = match class {
        Some(Class::Write) => Some(FailedWrites),
        Some(Class::Read) => Some(FailedReads),
        _ => None,
    };
    let by_status = match status {
        Status::Flushed => Some(FlushedRequests),
        Status::LocalProtection => Some(LocalProtectionErrors),
        Status::RemoteAccess => Some(RemoteAccessErrors),
        Status::RemoteInvalidRequest => Some(RemoteInvalidRequests),
        Status::RemoteOperation => Some(RemoteOperationErrors),
        Status::RetryExceeded => Some(RetriesExceeded),
        Status::RnrRetryExceeded => Some(RnrRetriesExceeded),
        _ => None,
    };
    let all = [Some(FailedRequests), by_class, by_status];
    all.into_iter().flatten().for_each(|statistic| counters.count(statistic, 1));
}
