//! One TCP connection of iWARP, with its buffers.

use std::io;

use adverb_sys::fork::PrivateFd;
use adverb_wire::iwarp::MpaFrame;
use rustix::event::epoll::{EventData, EventFlags};

use super::iwarp::{Connection, Output};
use super::lone_write::LoneWrite;
use crate::objects::qp::QpIndex;
use crate::sys::tcp::Tcp;

/// An input starts small, and doubles while reads fill it. Its limit holds the longest FPDU.
const LEAST_INPUT: usize = 4 << 10;
const MOST_INPUT: usize = 256 << 10;

/// A connection or a listener. No other ever has its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId(pub(super) u64);

pub(super) struct Stream {
    pub socket: Tcp,
    pub stage: Stage,
    /// The peer's MPA request or reply.
    pub peer_frame: MpaFrame,
    pub open: Option<(QpIndex, Connection)>,
    pub output: Output,
    /// Its first `filled` bytes have come, and have not been dealt with.
    pub input: Vec<u8>,
    pub filled: usize,
    pub stalled_since: Option<u64>,
    /// Whether it has read bytes since it last sent any.
    pub owes_ack: bool,
    pub lone_write: LoneWrite,
    /// The sends since the socket's reports of ACKs were cleared.
    pub sends: u8,
    /// Why it can no longer send. It still reads all that its TCP has acknowledged.
    pub send_error: Option<io::Error>,
    interest: EventFlags,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    AwaitingRequest,
    AwaitingReply,
    /// The program has been told of the peer's MPA frame.
    Deciding,
    Open,
    /// Its own stream ends once its output has gone, and all that comes is dropped.
    Closing,
}

impl Stream {
    /// Its socket is being watched for input.
    pub fn new(socket: Tcp, stage: Stage) -> Self {
        Self {
            socket,
            stage,
            peer_frame: MpaFrame::default(),
            open: None,
            output: Output::default(),
            input: Vec::new(),
            filled: 0,
            stalled_since: None,
            owes_ack: false,
            lone_write: LoneWrite::default(),
            sends: 0,
            send_error: None,
            interest: EventFlags::IN,
        }
    }

    /// Reads once, and returns how many bytes came.
    pub fn fill(&mut self) -> io::Result<usize> {
        if self.filled == MOST_INPUT {
            return Err(io::Error::other("the peer sent much before the connection was made"));
        }
        if self.input.is_empty() {
            self.input.resize(LEAST_INPUT, 0);
        }
        let len = self.socket.receive(&mut self.input[self.filled..])?;
        self.filled += len;
        if self.filled == self.input.len() {
            self.input.resize(MOST_INPUT.min(2 * self.filled), 0);
        }
        Ok(len)
    }

    /// Sends as much of its output as the socket takes, and returns how many bytes that was.
    pub fn send(&mut self) -> usize {
        if self.output.pending() == 0 {
            return 0;
        }
        let Self { output, socket, send_error, .. } = self;
        let was_awaiting_ack = output.awaits_ack();
        let len = output.send(|parts| match send_error {
            Some(_) => 0,
            None => socket.send(parts).unwrap_or_else(|error| {
                socket.finish();
                *send_error = Some(error);
                0
            }),
        });
        // Bytes that queue behind others may not leave for a while, and so carry no ACK.
        self.owes_ack &= len == 0 || was_awaiting_ack;
        self.sends = self.sends.saturating_add(1);
        len
    }

    pub fn clear_ack_reports(&mut self) {
        self.socket.clear_ack_reports();
        self.sends = 0;
    }

    pub fn discard(&mut self, len: usize) {
        self.input.copy_within(len..self.filled, 0);
        self.filled -= len;
    }

    /// Asks to hear of what it can now use: bytes, room for its own, or both.
    pub fn update_interest(&mut self, epoll: &PrivateFd, id: StreamId, has_more: bool) {
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, self.stalled_since.is_none());
        let wants_room = has_more || self.output.pending() != 0;
        interest.set(EventFlags::OUT, wants_room && self.send_error.is_none());
        if std::mem::replace(&mut self.interest, interest) != interest {
            crate::poller::modify(epoll, &self.socket, EventData::new_u64(id.0), interest);
        }
    }
}
