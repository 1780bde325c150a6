//! The objects of verbs and their rules: key checks, receive matching, completions and flushing.
//!
//! Nothing here knows how a message travels, so it serves every transport.

pub mod access_guard;
pub mod address_handles;
pub mod cq;
pub mod fifo;
pub mod grant;
pub mod keys;
pub mod moderator;
pub mod notifier;
pub mod numbers;
pub mod place;
pub mod qp;
pub mod receive_queue;
pub mod responder;
pub mod revocation;
pub mod row;
pub mod send_queue;
pub mod statistics;
pub mod steering;
pub mod table;
pub mod xrc;

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic;

use adverb_sys::clock::clock;
use adverb_verbs::{CqId, Failure, QpNumber, SrqId};

use self::address_handles::AddressHandles;
use self::cq::Cq;
use self::keys::{KeyIndex, Keys};
use self::moderator::Moderator;
use self::qp::Qp;
use self::receive_queue::ReceiveQueue;
use self::revocation::Revocation;
use self::steering::Steering;
use self::table::Store;

/// How many failures a process remembers for inspectors.
pub const FAILURES_KEPT: usize = 8;

/// Everything that the queue pairs of one shard refer to.
pub struct Objects {
    /// The device's.
    pub keys: Keys,
    pub ahs: AddressHandles,
    pub cqs: Store<CqId, Cq>,
    /// The handles of those that are moderated, and perhaps of some that were.
    moderated: BTreeSet<u32>,
    /// Shared receive queues, and each queue pair's own.
    pub receive_queues: Store<SrqId, ReceiveQueue>,
    /// Only a device's first shard has any rules.
    pub steering: Steering,
    /// Whether a completion queue has overrun since its queue pairs were last failed.
    pub overrun: bool,
    /// The keys that requests have bound or invalidated, until the shard has revoked them.
    pub changed_keys: Vec<KeyIndex>,
    /// The accesses by peers that must be over before the program sees certain completions.
    pub revocation: Revocation,
    /// The latest, oldest first.
    pub failures: VecDeque<Failed>,
}

/// What began the flush of a queue pair, which may be gone by now.
#[derive(Clone)]
pub struct Failed {
    pub time: u64,
    pub qp: QpNumber,
    pub failure: Failure,
}

impl Objects {
    pub fn new(keys: Keys, ahs: AddressHandles) -> Self {
        let (cqs, receive_queues, steering) =
            (Store::new("CQ"), Store::new("SRQ"), Steering::new());
        let (overrun, changed_keys, revocation, failures) = Default::default();
        Self {
            keys,
            ahs,
            cqs,
            moderated: BTreeSet::new(),
            receive_queues,
            steering,
            overrun,
            changed_keys,
            revocation,
            failures,
        }
    }

    #[inline(always)]
    pub fn complete(&mut self, cq: CqId, entry: cq::Entry, solicited: bool) {
        if !self.cqs[cq].push(entry, solicited) {
            self.overrun = true;
        }
    }

    pub fn moderate(&mut self, cq: CqId, moderator: Option<Moderator>) {
        self.cqs[cq].moderate(moderator);
        self.moderated.insert(cq.0);
    }

    /// Raises the completion events that have been held until `now`.
    pub fn expire(&mut self, now: u64) {
        self.moderated.retain(|&id| self.cqs.find_mut(CqId(id)).is_some_and(|cq| cq.expire(now)));
    }

    /// Takes the queues of another shard, which is not the first.
    pub fn absorb(&mut self, other: &mut Self) {
        self.revocation.absorb(&mut other.revocation);
        self.cqs.absorb(&mut other.cqs);
        self.moderated.append(&mut other.moderated);
        self.receive_queues.absorb(&mut other.receive_queues);
    }

    pub fn note_failure(&mut self, qp: &Qp) {
        let (number, Some(failure)) = (qp.parts.number, &qp.failure) else { return };
        if !self.failures.iter().any(|known| (known.qp, &known.failure) == (number, failure)) {
            self.failures.push_back(Failed { time: clock(), qp: number, failure: failure.clone() });
            self.failures.drain(..self.failures.len().saturating_sub(FAILURES_KEPT));
        }
    }
}
