//! Where posted requests wait for their completions.
//!
//! Each work queue has a lane: a wait-free ring from whoever posts to whoever polls, which holds
//! what its requests own. The device sees a *ticket* in place of the program's id, which names the
//! lane and counts its requests. So posting and polling share no lock, and allocate nothing.
//!
//! Lane indices are reused, so each lane has a *generation*, at which its count starts: the number
//! of requests in all the lanes that closed before it opened. A completion that outlives its work
//! queue therefore matches no later request, and cannot give away a buffer that is still posted.

use std::sync::Arc;
use std::{mem, thread};

use adverb_verbs::{Completion as Cqe, CompletionOpcode, Status};

use super::ring::{self, Reader, Writer};
use super::{Completion, CqHandle};
use crate::Buffer;
use crate::memory::Registration;
use crate::qp::AddressHandle;

/// A ticket's low bits name its lane.
pub(super) const MAX_LANES: usize = 1 << 20;

/// What a posted request owns, and what its completion must say of it.
#[derive(Default)]
pub struct Held {
    pub id: u64,
    pub length: u32,
    pub opcode: CompletionOpcode,
    pub is_signaled: bool,
    pub buffer: Option<Buffer>,
    pub region: Option<Arc<Registration>>,
    pub path: Option<Arc<AddressHandle>>,
}

/// Which request of a lane comes back next.
#[derive(Debug, PartialEq)]
pub(super) enum Match {
    /// The oldest, which the device's CQE names.
    Oldest,
    /// The oldest, which has no CQE. The CQE is for a later one, so it has succeeded.
    Unsignaled,
    /// The one that the CQE names, out of order.
    Overtaker,
    /// None: the ticket is of an earlier generation.
    Stale,
}

/// The kind of work queue that a lane serves.
#[derive(Clone, Copy)]
pub enum Role {
    /// A completion also speaks for the unsignaled requests before it. Signaled ones may overtake
    /// each other, as they do on SRD.
    Send,
    /// Every request has a completion, but those of a shared queue may overtake each other.
    Receive {
        /// The bytes that come before each message.
        header: u32,
    },
}

/// The end of a lane that posts.
pub struct Tickets {
    pub ring: Writer<Held>,
    pub lane: LaneIndex,
}

/// The end of a lane that polls. It owns the requests in the ring, whatever becomes of the other.
pub(super) struct Lane {
    ring: Reader<Held>,
    index: LaneIndex,
    /// The ticket of any request in the ring is less than this far from the oldest one's.
    window: u64,
    role: Role,
    /// Requests that were overtaken, with their tickets.
    overtaken: Vec<(u64, Held)>,
}

/// A lane's index and generation, as the ticket of its first request.
#[derive(Clone, Copy)]
pub struct LaneIndex(u64);

/// A lane's place in its completion queue.
///
/// Dropping it leaves the lane open for ever, and the memory of its requests with it. That is the
/// only safe course unless the device has destroyed the work queue.
pub struct Lease {
    pub(super) cq: std::mem::ManuallyDrop<Arc<CqHandle>>,
    pub(super) index: usize,
}

pub(super) fn open(index: usize, generation: u64, depth: u32, role: Role) -> (Tickets, Box<Lane>) {
    let index = LaneIndex(LaneIndex(index as u64).ticket(generation));
    let ((writer, reader), window) =
        (ring::new(depth as usize), u64::from(depth) * MAX_LANES as u64);
    (
        Tickets { ring: writer, lane: index },
        Box::new(Lane { ring: reader, index, window, role, overtaken: Vec::new() }),
    )
}

#[inline]
pub(super) fn index_of(ticket: u64) -> usize {
    ticket as usize % MAX_LANES
}

impl LaneIndex {
    /// The ticket of the request at `position` in its ring.
    #[inline]
    pub fn ticket(self, position: u64) -> u64 {
        position.wrapping_mul(MAX_LANES as u64).wrapping_add(self.0)
    }
}

impl Lane {
    /// Which request comes back next, now that the device has reported `cqe`.
    #[inline(always)]
    pub fn match_cqe(&mut self, cqe: &Cqe) -> Match {
        if cqe.id == self.oldest() {
            return Match::Oldest;
        }
        if cqe.id.wrapping_sub(self.oldest()) >= self.window {
            adverb_verbs::cold_path();
            let was_overtaken = self.overtaken.iter().any(|(ticket, _)| *ticket == cqe.id);
            return if was_overtaken { Match::Overtaker } else { Match::Stale };
        }
        let may_be_unsignaled = matches!(self.role, Role::Send) && self.overtaken.is_empty();
        if may_be_unsignaled && !published(|| self.ring.front(|held| held.is_signaled)) {
            return Match::Unsignaled;
        }
        Match::Overtaker
    }

    /// The oldest request, which ended with `status`.
    #[inline(always)]
    pub fn redeem_oldest(&mut self, cqe: &Cqe, status: Status) -> Completion {
        let role = self.role;
        published(
            #[inline(always)]
            || {
                self.ring.take(
                    #[inline(always)]
                    |held| held.redeem(role, cqe, status),
                )
            },
        )
    }

    /// The request that `cqe` names, wherever it is. It sets aside any that this has overtaken.
    ///
    /// A send keeps its room meanwhile, as it does in the device. A receive does not: its queue
    /// pair may have been dropped, and then it never completes.
    #[cold]
    pub fn redeem(&mut self, cqe: &Cqe) -> Completion {
        if let Some(place) = self.overtaken.iter().rposition(|(ticket, _)| *ticket == cqe.id) {
            self.ring.free();
            return self.overtaken.swap_remove(place).1.redeem(self.role, cqe, cqe.status);
        }
        while self.oldest() != cqe.id {
            let ticket = self.oldest();
            let held = published(|| match self.role {
                Role::Send => self.ring.set_aside(mem::take),
                Role::Receive { .. } => self.ring.take(mem::take),
            });
            self.overtaken.push((ticket, held));
        }
        self.redeem_oldest(cqe, cqe.status)
    }

    /// How many requests have been posted to it.
    pub fn requests(&self) -> u64 {
        self.ring.published()
    }

    /// The ticket of the oldest request in the ring.
    #[inline]
    fn oldest(&self) -> u64 {
        self.index.ticket(self.ring.position())
    }
}

/// A request is published just after the device has taken it, since until then it may be refused.
/// So another thread can poll its completion first, and must wait a moment.
#[inline(always)]
fn published<R>(mut look: impl FnMut() -> Option<R>) -> R {
    loop {
        if let Some(found) = look() {
            return found;
        }
        adverb_verbs::cold_path();
        thread::yield_now();
    }
}

impl Held {
    /// Lets go of all that it owns.
    #[inline(always)]
    fn redeem(&mut self, role: Role, cqe: &Cqe, status: Status) -> Completion {
        if self.region.is_some() | self.path.is_some() {
            self.drop_handles();
        }
        let Self { id, length, opcode, .. } = *self;
        let Cqe { qp, timestamp, .. } = *cqe;
        let mut buffer = self.buffer.take();
        let cqe = match role {
            // A device need not repeat a send's length and opcode.
            Role::Send => Cqe { id, length, opcode, status, qp, timestamp, ..Cqe::default() },
            Role::Receive { header } => {
                let filled = status == Status::Success && cqe.opcode == CompletionOpcode::Recv;
                if let Some(buffer) = &mut buffer {
                    buffer.set_received(if filled { cqe.length } else { 0 }, header);
                }
                Cqe { id, length: cqe.length.saturating_sub(header), ..*cqe }
            }
        };
        Completion { cqe, buffer }
    }

    #[inline(never)]
    fn drop_handles(&mut self) {
        (self.region, self.path) = (None, None);
    }
}

impl Lease {
    /// Frees the lane's requests, once the device has destroyed their work queue.
    pub fn release(self) {
        std::mem::ManuallyDrop::into_inner(self.cq).close_lane(self.index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The room that the queue has after each of six requests has come back, out of order.
    fn rooms(role: Role) -> [usize; 6] {
        let (mut tickets, mut lane) = open(5, 1000, 6, role);
        let mut draft = tickets.ring.draft();
        (0..6).for_each(|id| draft.push(|held| (held.id, held.is_signaled) = (id, true)));
        draft.publish();
        [3, 0, 4, 2, 5, 1].map(|id| {
            let cqe = Cqe { id: tickets.lane.ticket(id), ..Cqe::default() };
            assert!(index_of(cqe.id) == 5 && lane.match_cqe(&cqe) != Match::Unsignaled);
            assert_eq!(lane.redeem(&cqe).id(), id);
            tickets.ring.room()
        })
    }

    #[test]
    fn signaled_requests_may_overtake_each_other() {
        assert_eq!(rooms(Role::Send), [1, 2, 3, 4, 5, 6]);
        assert_eq!(rooms(Role::Receive { header: 0 }), [4, 4, 5, 5, 6, 6]);
    }

    #[test]
    fn a_ticket_of_an_earlier_generation_matches_no_request() {
        let post_two = |generation| {
            let (mut tickets, lane) = open(5, generation, 2, Role::Send);
            let mut draft = tickets.ring.draft();
            (0..2).for_each(|_| draft.push(|_| ()));
            draft.publish();
            (lane, [0, 1].map(|at| Cqe { id: tickets.lane.ticket(at), ..Cqe::default() }))
        };
        let (old, stale) = post_two(0);
        let (mut new, fresh) = post_two(old.requests());
        assert_eq!(stale.map(|cqe| new.match_cqe(&cqe)), [Match::Stale, Match::Stale]);
        assert_eq!(fresh.map(|cqe| new.match_cqe(&cqe)), [Match::Oldest, Match::Unsignaled]);
    }
}
