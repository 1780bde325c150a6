//! Where posted requests wait for their completions.
//!
//! Each work queue has a lane: a wait-free ring from whoever posts to whoever polls, which holds
//! what its requests own. The device sees a *ticket* in place of the program's id, which names the
//! lane and counts its requests. So posting and polling share no lock, and allocate nothing.

use std::sync::Arc;
use std::thread;

use adverb_verbs::{CompletionFlags, CompletionOpcode, Status};
use rtrb::{Consumer, Producer, RingBuffer};

use super::{Completion, CqHandle};
use crate::Buffer;
use crate::memory::Registration;
use crate::qp::AddressHandle;

/// A ticket's low bits name its lane.
pub(super) const MAX_LANES: usize = 1 << 20;
const STEP: u64 = MAX_LANES as u64;

/// What a posted request owns, and what its completion must say of it.
pub struct Held {
    pub id: u64,
    pub length: u32,
    pub opcode: CompletionOpcode,
    pub buffer: Option<Buffer>,
    pub _region: Option<Arc<Registration>>,
    pub _path: Option<Arc<AddressHandle>>,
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
    ring: Producer<Held>,
    next: u64,
}

/// The end of a lane that polls. It owns the requests in the ring, whatever becomes of the other.
pub(super) struct Lane {
    ring: Consumer<Held>,
    /// The ticket of the oldest request in the ring.
    next: u64,
    role: Role,
    /// Receives that were overtaken, with their tickets.
    overtaken: Vec<(u64, Held)>,
}

/// A lane's place in its completion queue.
///
/// Dropping it leaves the lane open for ever, and the memory of its requests with it. That is the
/// only safe course unless the device has destroyed the work queue.
pub struct Lease {
    pub(super) cq: std::mem::ManuallyDrop<Arc<CqHandle>>,
    pub(super) index: usize,
}

pub(super) fn open(index: usize, depth: u32, role: Role) -> (Tickets, Lane) {
    let ((producer, consumer), next) = (RingBuffer::new(depth as usize), index as u64);
    (Tickets { ring: producer, next }, Lane { ring: consumer, next, role, overtaken: Vec::new() })
}

#[inline]
pub(super) fn index_of(ticket: u64) -> usize {
    ticket as usize % MAX_LANES
}

impl Tickets {
    /// How many more requests the lane can hold.
    #[inline]
    pub fn room(&self) -> usize {
        self.ring.slots()
    }

    /// The ticket of the request that is `ahead` places after the next.
    #[inline]
    pub fn peek(&self, ahead: usize) -> u64 {
        self.next.wrapping_add(ahead as u64 * STEP)
    }

    /// Hands over a request that the device has taken, for which there was room.
    #[inline]
    pub fn issue(&mut self, held: Held) {
        if let Err(refused) = self.ring.push(held) {
            std::mem::forget(refused);
            unreachable!("a request was posted without room");
        }
        self.next = self.next.wrapping_add(STEP);
    }
}

impl Lane {
    /// The next request that `entry` ends, and whether that is the one that it names.
    #[inline(always)]
    pub fn redeem(&mut self, entry: &adverb_verbs::Completion) -> (Completion, bool) {
        let named = entry.id == self.next;
        match self.role {
            Role::Send => {
                let Held { id, length, opcode, buffer, .. } = self.pop();
                let status = if named { entry.status } else { Status::Success };
                let flags = CompletionFlags::empty();
                let entry =
                    adverb_verbs::Completion { id, length, opcode, status, flags, ..*entry };
                (Completion { entry, buffer }, named)
            }
            Role::Receive { header } => {
                let Held { id, mut buffer, .. } =
                    if named { self.pop() } else { self.find(entry.id) };
                let filled =
                    entry.status == Status::Success && entry.opcode == CompletionOpcode::Recv;
                if let Some(buffer) = &mut buffer {
                    buffer.set_received(if filled { entry.length } else { 0 }, header);
                }
                let length = entry.length.saturating_sub(header);
                let entry = adverb_verbs::Completion { id, length, ..*entry };
                (Completion { entry, buffer }, true)
            }
        }
    }

    /// A request enters the ring just after the device has taken it, which keeps that work out of
    /// its latency. So another thread can poll its completion first, and must wait a moment.
    #[inline(always)]
    fn pop(&mut self) -> Held {
        self.next = self.next.wrapping_add(STEP);
        loop {
            match self.ring.pop() {
                Ok(held) => return held,
                Err(_) => thread::yield_now(),
            }
        }
    }

    #[cold]
    fn find(&mut self, ticket: u64) -> Held {
        if let Some(place) = self.overtaken.iter().rposition(|(other, _)| *other == ticket) {
            return self.overtaken.swap_remove(place).1;
        }
        while self.next != ticket {
            let overtaken = (self.next, self.pop());
            self.overtaken.push(overtaken);
        }
        self.pop()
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

    fn lane(role: Role, requests: u64) -> (Vec<u64>, Lane) {
        let (mut tickets, mut lane) = open(5, 8, role);
        // Start just short of where tickets wrap.
        tickets.next = tickets.next.wrapping_sub(2 * STEP);
        lane.next = tickets.next;
        let issued = (0..requests).map(|id| {
            let (ticket, opcode) = (tickets.peek(0), CompletionOpcode::Write);
            tickets.issue(Held { id, length: 0, opcode, buffer: None, _region: None, _path: None });
            assert_eq!(index_of(ticket), 5);
            ticket
        });
        (issued.collect(), lane)
    }

    fn redeem(lane: &mut Lane, ticket: u64, status: Status) -> (u64, Status, bool) {
        let (done, named) =
            lane.redeem(&adverb_verbs::Completion { id: ticket, status, ..Default::default() });
        (done.id(), done.status(), named)
    }

    #[test]
    fn unsignaled_sends_before_a_failure_succeeded() {
        let (tickets, mut lane) = lane(Role::Send, 3);
        let ended = [(); 3].map(|()| redeem(&mut lane, tickets[2], Status::RemoteAccess));
        let ok = Status::Success;
        assert_eq!(ended, [(0, ok, false), (1, ok, false), (2, Status::RemoteAccess, true)]);
    }

    #[test]
    fn receives_may_overtake_each_other() {
        let (tickets, mut lane) = lane(Role::Receive { header: 0 }, 6);
        for id in [3, 0, 4, 2, 5, 1] {
            let ok = Status::Success;
            assert_eq!(redeem(&mut lane, tickets[id as usize], ok), (id, ok, true));
        }
        assert!(lane.overtaken.is_empty());
    }
}
