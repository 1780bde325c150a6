//! The iWARP protocol of one queue pair (RFC 5040 and 5041).
//!
//! It has no socket and no clock: it makes the bytes of one stream, and takes those of another. TCP
//! delivers them, so a send or a write completes once the kernel has it.

mod receiving;
mod sending;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use adverb_verbs::RemoteAddress;
use adverb_wire::iwarp::{Cause, Message, Segment};

use crate::objects::Objects;
use crate::objects::grant::{Denial, Use};
use crate::objects::keys::KeyIndex;
use crate::objects::qp::Qp;
use crate::sys::span::Span;

/// What the protocol works on, for the length of one call.
pub struct Turn<'a> {
    pub qp: &'a mut Qp,
    pub objects: &'a mut Objects,
    pub out: &'a mut Output,
    /// The keys that have been bound or invalidated.
    pub changed_keys: &'a mut Vec<KeyIndex>,
}

pub struct Conversation {
    /// The most payload in a frame.
    piece: usize,
    /// Whether it must hear from its peer before it speaks.
    muted: bool,
    heard: bool,
    /// The bytes of the next request that have been framed.
    framed: u32,
    /// Where each request that is framed and unfinished ends in the stream, unless it is a read.
    ends: VecDeque<Option<u64>>,
    /// The reads that await their answers, and the bytes of the oldest that have come.
    reading: u8,
    answered: u32,
    answers: VecDeque<Answer>,
    /// The bytes that have come of the send, and of the write, that is arriving.
    received: u32,
    written: u32,
    /// The length of the last whole write, which an immediate reports.
    last_write: u32,
    /// The number of the next message that it expects in each queue.
    expected: [u32; 3],
}

/// A read of the peer's. Its key is checked for each frame.
struct Answer {
    sink: RemoteAddress,
    asked: Use,
    offset: usize,
}

/// The bytes that are to be sent.
#[derive(Default)]
pub struct Output {
    /// It keeps its length, so that it is zeroed only as it grows.
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    /// How many have been sent, ever.
    position: u64,
    /// How many messages each queue has finished.
    finished: [u32; 3],
}

impl Conversation {
    pub fn new(piece: usize, muted: bool) -> Self {
        Self {
            piece,
            muted,
            heard: false,
            framed: 0,
            ends: VecDeque::new(),
            reading: 0,
            answered: 0,
            answers: VecDeque::new(),
            received: 0,
            written: 0,
            last_write: 0,
            expected: [1; 3],
        }
    }

    /// Sends a write of no bytes, unless the peer has spoken or a message is on its way.
    pub fn nudge(&self, out: &mut Output) {
        if !self.heard && !self.is_midway() {
            out.say(Message::Write(RemoteAddress::default()));
        }
    }

    /// Whether part of the next request has gone.
    fn is_midway(&self) -> bool {
        self.framed != 0
    }
}

impl Output {
    pub fn pending(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// Forgets bytes that have been sent.
    pub fn advance(&mut self, len: usize) {
        (self.start, self.position) = (self.start + len, self.position + len as u64);
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.room(bytes.len()).copy_from_slice(bytes);
        self.end += bytes.len();
    }

    /// Adds a message that has no payload.
    fn say(&mut self, message: Message) {
        self.frame(message, true, 0, |_| Ok(())).expect("no key is involved");
    }

    fn terminate(&mut self, cause: Cause) {
        self.say(Message::Terminate(cause));
    }

    fn frame(
        &mut self,
        message: Message,
        last: bool,
        len: usize,
        fill: impl FnOnce(Span<'_>) -> Result<(), Denial>,
    ) -> Result<(), Denial> {
        let msn = message.queue().map_or(0, |queue| self.finished[queue].wrapping_add(1));
        let segment = Segment { message, last, msn };
        let frame = self.room(segment.len(len));
        fill(segment.write(len, frame).into())?;
        Segment::seal(frame);
        self.end += segment.len(len);
        if let Some(queue) = message.queue().filter(|_| last) {
            self.finished[queue] = msn;
        }
        Ok(())
    }

    /// The position in the stream after all that it holds.
    fn end_position(&self) -> u64 {
        self.position + self.pending().len() as u64
    }

    fn room(&mut self, len: usize) -> &mut [u8] {
        if self.bytes.len() < self.end + len {
            self.bytes.resize(self.end + len, 0);
        }
        &mut self.bytes[self.end..][..len]
    }
}

fn offset_by(at: RemoteAddress, offset: usize) -> RemoteAddress {
    RemoteAddress { address: at.address.wrapping_add(offset as u64), ..at }
}

/// Where the answer to a read is said to go. It is scattered over the whole list all the same.
fn sink(qp: &Qp, position: u32) -> RemoteAddress {
    let first = qp.sq.sges(position).first().copied().unwrap_or_default();
    RemoteAddress { address: first.address, key: first.key }
}
