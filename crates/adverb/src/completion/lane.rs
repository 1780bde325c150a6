//! Where posted requests wait for their completions.
//!
//! Each work queue has a lane: a wait-free ring from whoever posts to whoever polls, which holds
//! what its requests own. The device sees a *ticket* in place of the program's id, which names the
//! lane and counts its requests. So posting and polling share no lock, and allocate nothing.

use std::sync::Arc;
use std::thread;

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
    pub buffer: Option<Buffer>,
    pub region: Option<Arc<Registration>>,
    pub path: Option<Arc<AddressHandle>>,
}

/// The kind of work queue that a lane serves.
#[derive(Clone, Copy)]
pub enum Role {
    /// Requests finish in order, so a completion also speaks for the unsignaled ones before it.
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
    /// Receives that were overtaken, with their tickets.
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
    /// Whether the request that `entry` names can come back now, with no unsignaled one before it.
    #[inline(always)]
    pub fn is_answered_by(&self, entry: &Entry) -> bool {
        entry.id == self.oldest() || matches!(self.role, Role::Receive { .. })
    }

    /// The oldest send, which succeeded, since `entry` is for a later one.
    #[inline(always)]
    pub fn redeem_unsignaled(&mut self, entry: &Entry) -> Completion {
        self.redeem_send(entry, Status::Success)
    }

    /// The request that `entry` names.
    #[inline(always)]
    pub fn redeem(&mut self, entry: &Entry) -> Completion {
        let Role::Receive { header } = self.role else {
            return self.redeem_send(entry, entry.status);
        };
        let (id, mut buffer) = match entry.id == self.oldest() {
            true => self.take(Held::release_receive),
            false => self.find(entry.id),
        };
        let filled = entry.status == Status::Success && entry.opcode == CompletionOpcode::Recv;
        if let Some(buffer) = &mut buffer {
            buffer.set_received(if filled { entry.length } else { 0 }, header);
        }
        Completion {
            entry: Entry { id, length: entry.length.saturating_sub(header), ..*entry },
            buffer,
        }
    }

    #[inline(always)]
    fn redeem_send(&mut self, &Entry { qp, timestamp, .. }: &Entry, status: Status) -> Completion {
        let (id, length, opcode, buffer) =
            self.take(|held| (held.id, held.length, held.opcode, held.release()));
        Completion {
            entry: Entry { id, length, opcode, status, qp, timestamp, ..Entry::default() },
            buffer,
        }
    }

    /// The ticket of the oldest request in the ring.
    #[inline(always)]
    fn oldest(&self) -> u64 {
        self.index.ticket(self.ring.position())
    }

    /// A request is published just after the device has taken it, since until then it may be
    /// refused. So another thread can poll its completion first, and must wait a moment.
    #[inline(always)]
    fn take<R>(&mut self, empty: impl Fn(&mut Held) -> R) -> R {
        loop {
            match self.ring.take(&empty) {
                Some(taken) => return taken,
                None => thread::yield_now(),
            }
        }
    }

    #[cold]
    fn find(&mut self, ticket: u64) -> (u64, Option<Buffer>) {
        if let Some(place) = self.overtaken.iter().rposition(|(other, _)| *other == ticket) {
            return self.overtaken.swap_remove(place).1.release_receive();
        }
        while self.oldest() != ticket {
            let overtaken = (self.oldest(), self.take(std::mem::take));
            self.overtaken.push(overtaken);
        }
        self.take(Held::release_receive)
    }
}

impl Held {
    /// Lets go of all that it owns, and returns the buffer.
    #[inline(always)]
    fn release(&mut self) -> Option<Buffer> {
        if self.region.is_some() || self.path.is_some() {
            std::hint::cold_path();
            (self.region, self.path) = (None, None);
        }
        self.buffer.take()
    }

    #[inline(always)]
    fn release_receive(&mut self) -> (u64, Option<Buffer>) {
        (self.id, self.release())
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

    #[test]
    fn receives_may_overtake_each_other() {
        let (mut tickets, mut lane) = open(5, 8, Role::Receive { header: 0 });
        let mut draft = tickets.ring.draft();
        (0..6).for_each(|id| draft.push(|held| held.id = id));
        draft.publish();
        for id in [3, 0, 4, 2, 5, 1] {
            let entry = Entry { id: tickets.lane.ticket(id), ..Entry::default() };
            assert!(index_of(entry.id) == 5 && lane.is_answered_by(&entry));
            assert_eq!(lane.redeem(&entry).id(), id);
        }
        assert!(lane.overtaken.is_empty());
    }
}
