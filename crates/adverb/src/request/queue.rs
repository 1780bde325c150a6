//! Posting: the one place where memory passes from the program to the device.

use std::sync::Arc;
use std::{mem, process};

use adverb_verbs::{
    Batch, CompletionOpcode, Operation, PostError, RecvRequest, SendFlags, SendRequest, Sge,
    provider,
};

use super::local::Extent;
use super::{Receive, Work};
use crate::completion::{Held, Tickets};
use crate::{Error, Result};

/// The posting end of a send queue.
pub struct SendQueue {
    target: Arc<dyn provider::QueuePair>,
    slots: Slots,
    list: Vec<SendRequest<'static>>,
}

/// The posting end of a receive queue.
pub struct ReceiveQueue {
    target: ReceiveTarget,
    slots: Slots,
    list: Vec<RecvRequest<'static>>,
}

pub enum ReceiveTarget {
    Own(Arc<dyn provider::QueuePair>),
    Shared(Arc<dyn provider::SharedReceiveQueue>),
}

/// What both kinds share. Every list is working space, sized once so that posting never allocates.
struct Slots {
    tickets: Tickets,
    depth: usize,
    entries: Vec<Sge>,
    /// The requests of a batch, each with its number of entries.
    batch: Vec<(Held, usize)>,
}

/// The outcome of describing a request's memory: its length, or why it cannot be posted.
type Described = Result<u32, adverb_verbs::Error>;

impl SendQueue {
    /// The lane of `tickets` must stay open until `target` is destroyed.
    pub fn new(target: Arc<dyn provider::QueuePair>, tickets: Tickets, pieces: u32) -> Self {
        let slots = Slots::new(tickets, pieces);
        Self { target, list: Vec::with_capacity(slots.depth), slots }
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.slots.tickets.room()
    }

    #[inline(always)]
    pub fn post(&mut self, work: Work<'_>) -> Result<()> {
        let (room, ticket) = (self.room(), self.slots.tickets.peek(0));
        self.slots.entries.clear();
        let described = work.describe(&mut self.slots.entries);
        let (request, held) = work.split(ticket, room == 1, &described);
        self.slots.commit(held, described, room, |sges| {
            // SAFETY: see `Slots::commit`.
            unsafe { self.target.post_send(&[SendRequest { sges, ..request }], Batch::Whole) }
        })
    }

    #[inline]
    pub fn post_all<'a>(&mut self, batch: impl Iterator<Item = Work<'a>>) -> Result<()> {
        let room = self.room();
        self.list.clear();
        let staged = self.slots.stage(batch, |work, ticket, entries| {
            let described = work.describe(entries);
            let (request, held) = work.split(ticket, self.list.len() + 1 == room, &described);
            self.list.push(request);
            (held, described)
        });
        self.slots.commit_all(staged, room, |lists| {
            let mut list: Vec<SendRequest<'_>> = mem::take(&mut self.list);
            list.iter_mut().zip(lists).for_each(|(request, sges)| request.sges = sges);
            // SAFETY: see `Slots::commit`.
            let outcome = unsafe { self.target.post_send(&list, Batch::Whole) };
            self.list = recycle(list);
            outcome
        })
    }
}

impl ReceiveQueue {
    /// The lane of `tickets` must stay open until `target` is destroyed.
    pub fn new(target: ReceiveTarget, tickets: Tickets, pieces: u32) -> Self {
        let slots = Slots::new(tickets, pieces);
        Self { target, list: Vec::with_capacity(slots.depth), slots }
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.slots.tickets.room()
    }

    #[inline(always)]
    pub fn post(&mut self, receive: Receive<'_>) -> Result<()> {
        let (room, id) = (self.room(), self.slots.tickets.peek(0));
        self.slots.entries.clear();
        let (held, described) = receive.split(&mut self.slots.entries);
        // SAFETY: see `Slots::commit`.
        self.slots.commit(held, described, room, |sges| unsafe {
            self.target.post(&[RecvRequest { id, sges }])
        })
    }

    #[inline]
    pub fn post_all<'a>(&mut self, batch: impl Iterator<Item = Receive<'a>>) -> Result<()> {
        let room = self.room();
        self.list.clear();
        let staged = self.slots.stage(batch, |receive, id, entries| {
            self.list.push(RecvRequest { id, sges: &[] });
            receive.split(entries)
        });
        self.slots.commit_all(staged, room, |lists| {
            let mut list: Vec<RecvRequest<'_>> = mem::take(&mut self.list);
            list.iter_mut().zip(lists).for_each(|(request, sges)| request.sges = sges);
            // SAFETY: see `Slots::commit`.
            let outcome = unsafe { self.target.post(&list) };
            self.list = recycle(list);
            outcome
        })
    }
}

impl ReceiveTarget {
    /// # Safety
    ///
    /// As for [`provider::QueuePair::post_recv`].
    #[inline(always)]
    unsafe fn post(&self, requests: &[RecvRequest<'_>]) -> Result<(), PostError> {
        // SAFETY: by this function's contract.
        unsafe {
            match self {
                Self::Own(qp) => qp.post_recv(requests, Batch::Whole),
                Self::Shared(srq) => srq.post(requests, Batch::Whole),
            }
        }
    }
}

impl Slots {
    fn new(tickets: Tickets, pieces: u32) -> Self {
        let depth = tickets.room();
        let entries = Vec::with_capacity(depth * pieces.max(1) as usize);
        Self { tickets, depth, entries, batch: Vec::with_capacity(depth) }
    }

    /// Has `post` give the device a request whose entries have been listed.
    ///
    /// That is sound because inline bytes are borrowed for the whole call, and any other memory is
    /// owned by `held`, which the lane keeps until the request completes or its queue is destroyed.
    #[inline(always)]
    fn commit(
        &mut self,
        held: Held,
        described: Described,
        room: usize,
        post: impl FnOnce(&[Sge]) -> Result<(), PostError>,
    ) -> Result<()> {
        let error = match described {
            Err(error) => error.into(),
            Ok(_) if room == 0 => self.no_room(1, room),
            Ok(_) => match without_unwinding(|| post(&self.entries)) {
                Ok(()) => {
                    self.tickets.issue(held);
                    return Ok(());
                }
                Err(refusal) => refusal.error.into(),
            },
        };
        Err(error.returning(held.buffer))
    }

    /// Takes in a whole batch, even past a bad request, so that every buffer can be given back.
    #[inline(always)]
    fn stage<R>(
        &mut self,
        requests: impl Iterator<Item = R>,
        mut split: impl FnMut(R, u64, &mut Vec<Sge>) -> (Held, Described),
    ) -> Result<(), PostError> {
        // The program's iterator may have panicked in the last batch.
        self.batch.clear();
        self.entries.clear();
        let mut staged = Ok(());
        for (index, request) in requests.enumerate() {
            let before = self.entries.len();
            let (held, described) = split(request, self.tickets.peek(index), &mut self.entries);
            self.batch.push((held, self.entries.len() - before));
            if let Err(error) = described {
                staged = staged.and(Err(PostError { index, error }));
            }
        }
        staged
    }

    /// Like [`commit`](Self::commit), for the batch that was staged.
    #[inline(always)]
    fn commit_all(
        &mut self,
        staged: Result<(), PostError>,
        room: usize,
        post: impl FnOnce(EntryLists<'_>) -> Result<(), PostError>,
    ) -> Result<()> {
        let lists = EntryLists { batch: self.batch.iter(), entries: &self.entries };
        let error = match staged {
            Err(refusal) => Error::in_batch(refusal),
            Ok(()) if self.batch.len() > room => self.no_room(self.batch.len(), room),
            Ok(()) => match without_unwinding(|| post(lists)) {
                Ok(()) => {
                    self.batch.drain(..).for_each(|(held, _)| self.tickets.issue(held));
                    return Ok(());
                }
                Err(refusal) => Error::in_batch(refusal),
            },
        };
        Err(error.returning(self.batch.drain(..).filter_map(|(held, _)| held.buffer)))
    }

    #[cold]
    fn no_room(&self, wanted: usize, room: usize) -> Error {
        let reason = format!(
            "the queue has room for {room} of its {} requests, not {wanted}: a request keeps its \
             slot until it has come back from the completion queue",
            self.depth
        );
        Error::new(libc::ENOMEM, reason)
    }
}

/// The entries of each request of a batch.
struct EntryLists<'a> {
    batch: std::slice::Iter<'a, (Held, usize)>,
    entries: &'a [Sge],
}

impl<'a> Iterator for EntryLists<'a> {
    type Item = &'a [Sge];

    #[inline]
    fn next(&mut self) -> Option<&'a [Sge]> {
        self.entries.split_off(..self.batch.next()?.1)
    }
}

impl Work<'_> {
    #[inline(always)]
    fn describe(&self, entries: &mut Vec<Sge>) -> Described {
        let length = match self.operation {
            Operation::AtomicWrite { .. } => 8,
            _ => self.local.describe(Extent::Contents, entries)?,
        };
        if length > self.reach {
            return Err(out_of_reach(length, self.reach));
        }
        // The device fails a message that is any longer.
        Ok(length as u32)
    }

    /// What the device is told, less the entries, and what the queue keeps.
    #[inline(always)]
    fn split(
        self,
        ticket: u64,
        fills_queue: bool,
        described: &Described,
    ) -> (SendRequest<'static>, Held) {
        let Self { id, operation, mut flags, local, destination, route, .. } = self;
        if fills_queue {
            // Otherwise nothing might ever free a slot.
            flags |= SendFlags::SIGNALED;
        }
        let length = *described.as_ref().unwrap_or(&0);
        let mut held = local.hold(id, operation.completion_opcode(), length);
        held._path = route.map(|route| Arc::clone(&route.handle));
        (SendRequest { id: ticket, operation, flags, sges: &[], destination }, held)
    }
}

impl Receive<'_> {
    #[inline(always)]
    fn split(self, entries: &mut Vec<Sge>) -> (Held, Described) {
        let described = self.local.describe(Extent::Room, entries).map(|_| 0);
        (self.local.hold(self.id, CompletionOpcode::Recv, 0), described)
    }
}

#[cold]
fn out_of_reach(length: u64, reach: u64) -> adverb_verbs::Error {
    let reason = format!("the request is for {length} bytes, but the remote range has {reach}");
    adverb_verbs::Error::invalid(reason)
}

/// An empty list in the same allocation, free of what its items borrowed.
#[inline]
fn recycle<T, U>(mut list: Vec<T>) -> Vec<U> {
    list.clear();
    list.into_iter().map(|_| unreachable!()).collect()
}

/// After a panic in the middle of a post, nobody can say which memory the device holds.
#[inline(always)]
fn without_unwinding<T>(post: impl FnOnce() -> T) -> T {
    struct Abort;
    impl Drop for Abort {
        fn drop(&mut self) {
            process::abort();
        }
    }
    let guard = Abort;
    let outcome = post();
    mem::forget(guard);
    outcome
}
