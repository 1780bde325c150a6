//! Where posted requests wait for their completions.
//!
//! Each work queue has a lane: a wait-free ring from whoever posts to whoever polls, which holds
//! what its requests own. The device sees a *ticket* in place of the program's id, which names the
//! lane and counts its requests. So posting and polling share no lock, and allocate nothing.

use std::sync::Arc;
use std::{hint, thread};

use adverb_verbs::{Completion as Entry, CompletionOpcode, Status};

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

/// What is left of a request that has come back.
struct Returned {
    id: u64,
    length: u32,
    opcode: CompletionOpcode,
    buffer: Option<Buffer>,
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
    role: Role,
    /// Requests that were overtaken, with their tickets.
    overtaken: Vec<(u64, Held)>,
}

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

pub(super) fn open(index: usize, depth: u32, role: Role) -> (Tickets, Lane) {
    let ((writer, reader), index) = (ring::new(depth as usize), LaneIndex(index as u64));
    (
        Tickets { ring: writer, lane: index },
        Lane { ring: reader, index, role, overtaken: Vec::new() },
    )
}

#[inline]
pub(super) fn index_of(ticket: u64) -> usize {
    ticket as usize % MAX_LANES
}

impl LaneIndex {
    /// The ticket of the request at `position` in its ring.
    #[inline(always)]
    pub fn ticket(self, position: u64) -> u64 {
        position.wrapping_mul(MAX_LANES as u64) | self.0
    }
}

impl Lane {
    /// Whether the oldest request is an unsignaled send, and `entry` is for a later one.
    #[inline(always)]
    pub fn has_unsignaled_before(&mut self, entry: &Entry) -> bool {
        entry.id != self.oldest()
            && matches!(self.role, Role::Send)
            && self.overtaken.is_empty()
            && !published(|| self.ring.front(|held| held.is_signaled))
    }

    /// That unsignaled send, which must have succeeded.
    #[inline(always)]
    pub fn redeem_unsignaled(&mut self, entry: &Entry) -> Completion {
        self.take_oldest().into_send(&Entry { status: Status::Success, ..*entry })
    }

    /// The request that `entry` names.
    #[inline(always)]
    pub fn redeem(&mut self, entry: &Entry) -> Completion {
        let request =
            if entry.id == self.oldest() { self.take_oldest() } else { self.find(entry.id) };
        match self.role {
            Role::Send => request.into_send(entry),
            Role::Receive { header } => request.into_receive(entry, header),
        }
    }

    /// The ticket of the oldest request in the ring.
    #[inline(always)]
    fn oldest(&self) -> u64 {
        self.index.ticket(self.ring.position())
    }

    #[inline(always)]
    fn take_oldest(&mut self) -> Returned {
        let request = published(|| self.ring.take(Held::release));
        self.ring.free();
        request
    }

    /// Sets aside the requests that the one with `ticket` has overtaken.
    ///
    /// A send keeps its room meanwhile, as it does in the device. A receive does not: its queue
    /// pair may have been dropped, and then it never completes.
    #[cold]
    fn find(&mut self, ticket: u64) -> Returned {
        let keeps_room = matches!(self.role, Role::Send);
        if let Some(place) = self.overtaken.iter().rposition(|(other, _)| *other == ticket) {
            if keeps_room {
                self.ring.free();
            }
            return self.overtaken.swap_remove(place).1.release();
        }
        while self.oldest() != ticket {
            let overtaken = (self.oldest(), published(|| self.ring.take(std::mem::take)));
            self.overtaken.push(overtaken);
            if !keeps_room {
                self.ring.free();
            }
        }
        self.take_oldest()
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
        hint::cold_path();
        thread::yield_now();
    }
}

impl Held {
    /// Lets go of all that it owns.
    #[inline(always)]
    fn release(&mut self) -> Returned {
        if self.region.is_some() || self.path.is_some() {
            hint::cold_path();
            (self.region, self.path) = (None, None);
        }
        let Self { id, length, opcode, .. } = *self;
        Returned { id, length, opcode, buffer: self.buffer.take() }
    }
}

impl Returned {
    /// A device need not repeat a send's length and opcode.
    #[inline(always)]
    fn into_send(self, &Entry { status, qp, timestamp, .. }: &Entry) -> Completion {
        let Self { id, length, opcode, buffer } = self;
        Completion {
            entry: Entry { id, length, opcode, status, qp, timestamp, ..Entry::default() },
            buffer,
        }
    }

    #[inline(always)]
    fn into_receive(self, entry: &Entry, header: u32) -> Completion {
        let Self { id, mut buffer, .. } = self;
        let filled = entry.status == Status::Success && entry.opcode == CompletionOpcode::Recv;
        if let Some(buffer) = &mut buffer {
            buffer.set_received(if filled { entry.length } else { 0 }, header);
        }
        Completion {
            entry: Entry { id, length: entry.length.saturating_sub(header), ..*entry },
            buffer,
        }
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
        let (mut tickets, mut lane) = open(5, 6, role);
        let mut draft = tickets.ring.draft();
        (0..6).for_each(|id| draft.push(|held| (held.id, held.is_signaled) = (id, true)));
        draft.publish();
        [3, 0, 4, 2, 5, 1].map(|id| {
            let entry = Entry { id: tickets.lane.ticket(id), ..Entry::default() };
            assert!(index_of(entry.id) == 5 && !lane.has_unsignaled_before(&entry));
            assert_eq!(lane.redeem(&entry).id(), id);
            tickets.ring.room()
        })
    }

    #[test]
    fn signaled_requests_may_overtake_each_other() {
        assert_eq!(rooms(Role::Send), [1, 2, 3, 4, 5, 6]);
        assert_eq!(rooms(Role::Receive { header: 0 }), [4, 4, 5, 5, 6, 6]);
    }
}
