//! Cutting a send queue's requests into packets, for the first time or again.
//!
//! Packets are counted from the queue pair's first, so that the count never wraps.

use std::collections::VecDeque;

use adverb_verbs::{
    Destination, Failure, Mtu, Operation, Operations, Psn, RemoteAddress, SendFlags, Status,
};
use adverb_wire::roce::{Op, Packet, Place};

use super::timer::Timer;
use super::window::Window;
use super::{Turn, Wire, after, is_sending, rider};
use crate::objects::send_queue::{Request, SendQueue};
use crate::profile::{MAX_MESSAGE, MAX_SRD_SEND};
use crate::sys::span::Span;

/// A long read is asked for in parts of this many packets, because nothing else paces its answer.
/// A part has the same end whenever it is asked for, so that a repeat is always a duplicate.
const READ_PART: u32 = 64;
/// A long message asks for an acknowledgement this often.
const ACK_EVERY: u64 = 32;

pub struct Requester {
    /// The first packet that is not acknowledged.
    pub(super) oldest: Mark,
    /// The first packet that has never gone.
    pub(super) front: Mark,
    /// The request and the packet that go next, while those before the front go again.
    pub(super) again: Option<(u32, Mark)>,
    /// Where each answer that is awaited ends.
    pub(super) fetches: VecDeque<u64>,
    pub(super) window: Window,
    pub(super) timer: Timer,
    /// After a timeout one packet goes, to learn whether the rest were lost or only slow.
    pub(super) probing: bool,
    /// When it last went back for a loss.
    pub(super) recovered_at: u64,
    /// When its wait for the peer to post a receive ends.
    pub(super) paused_until: Option<u64>,
    pub(super) rnr_tries: u8,
    /// Whether a request has failed, which ends a run.
    failed: bool,
}

/// What has become of the requests in flight behind one that fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rest {
    /// They were not carried out, or are reads.
    Repeatable,
    Doubtful,
}

/// A packet, and the first of its request.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    pub start: u64,
    pub packet: u64,
}

impl Mark {
    /// Its place in its request.
    pub fn index(self) -> u32 {
        (self.packet - self.start) as u32
    }

    /// Moves on, and returns whether that ends its request, which has `total` packets.
    pub fn advance(&mut self, packets: u32, total: u32) -> bool {
        self.packet += u64::from(packets);
        let ended = self.index() == total;
        if ended {
            self.start = self.packet;
        }
        ended
    }
}

impl Requester {
    pub(super) fn new(mtu: Mtu) -> Self {
        Self {
            oldest: Mark::default(),
            front: Mark::default(),
            again: None,
            fetches: VecDeque::new(),
            window: Window::new(mtu),
            timer: Timer::default(),
            probing: false,
            recovered_at: 0,
            paused_until: None,
            rnr_tries: 0,
            failed: false,
        }
    }

    /// Whether part of the next request has gone.
    pub fn is_midway(&self) -> bool {
        self.front.index() != 0
    }

    /// Sends all that may go now.
    pub fn transmit(&mut self, turn: &mut Turn<'_, impl Wire>) {
        while self.paused_until.is_none() && is_sending(turn.qp) && !self.failed {
            let position = self.again.map_or(turn.qp.sq.sent, |(position, _)| position);
            let sent = match self.again {
                Some((position, mark)) => self.send_again(turn, position, mark),
                None if turn.qp.has_work() => self.send_new(turn),
                None => Ok(false),
            };
            match sent {
                Ok(true) => {}
                // Completions come in order, so a failure recurs when its request is the oldest.
                Err(failure) if position == turn.qp.sq.completed => {
                    self.fail(turn, *failure, Rest::Doubtful);
                }
                _ => return,
            }
        }
    }

    /// Fails the oldest request. On SRD the rest are left for the next run, or fail with it.
    #[cold]
    pub(super) fn fail<W>(&mut self, turn: &mut Turn<'_, W>, failure: Failure, rest: Rest) {
        if turn.run.is_some() {
            let sq = &mut turn.qp.sq;
            let in_flight = sq.sent.wrapping_sub(sq.completed) + u32::from(self.is_midway());
            sq.sent = sq.completed;
            for _ in 1..if rest == Rest::Doubtful { in_flight } else { 0 } {
                turn.qp.fail_send(turn.objects, failure.clone());
            }
            (self.oldest, self.failed) = (self.front, true);
        }
        self.front.start = self.front.packet;
        turn.qp.fail_send(turn.objects, failure);
    }

    fn send_new(&mut self, turn: &mut Turn<'_, impl Wire>) -> Result<bool, Box<Failure>> {
        let request = *turn.qp.sq.next();
        if !self.may_start(turn, &request) {
            return Ok(false);
        }
        if is_local(&request) {
            turn.changed_keys.push(turn.objects.keys.run_request(turn.qp)?);
            turn.qp.sq.sent = turn.qp.sq.sent.wrapping_add(1);
            turn.qp.complete_send(turn.objects, Status::Success);
            return Ok(true);
        }
        request.check_length(MAX_MESSAGE)?;
        let Some(packets) = self.send(turn, turn.qp.sq.sent, self.front)? else { return Ok(false) };
        if self.front.packet == self.oldest.packet {
            self.timer.restart(turn.now);
        }
        self.timer.sent(self.front.packet, turn.now);
        let ended = self.front.advance(packets, turn.total(&request));
        if is_answered(&request) {
            self.fetches.push_back(self.front.packet);
        }
        turn.qp.sq.sent = turn.qp.sq.sent.wrapping_add(ended.into());
        if !turn.qp.parts.kind.is_reliable() {
            self.oldest = self.front;
            if ended {
                turn.qp.complete_send(turn.objects, Status::Success);
            }
        }
        Ok(true)
    }

    fn send_again(
        &mut self,
        turn: &mut Turn<'_, impl Wire>,
        position: u32,
        mut mark: Mark,
    ) -> Result<bool, Box<Failure>> {
        if mark.packet == self.front.packet {
            self.again = None;
            return Ok(true);
        }
        let Some(packets) = self.send(turn, position, mark)? else { return Ok(false) };
        let ended = mark.advance(packets, turn.total(turn.qp.sq.request(position)));
        self.again = Some((position.wrapping_add(ended.into()), mark));
        Ok(true)
    }

    fn may_start<W>(&self, turn: &Turn<'_, W>, request: &Request) -> bool {
        let (sq, depth) = (&turn.qp.sq, turn.qp.attributes.initiator_depth.max(1));
        if is_answered(request) && self.fetches.len() >= depth.into() {
            return false;
        }
        if turn.run.is_some() {
            return self.is_midway() || self.front.packet == 0 || continues_run(sq);
        }
        if sq.is_idle() || self.is_midway() {
            return true;
        }
        let fenced = request.flags.contains(SendFlags::FENCE) && !self.fetches.is_empty();
        // XRC's queues may be in different processes, which would take packets out of order.
        let turning = request.destination != sq.request(sq.sent.wrapping_sub(1)).destination;
        !(fenced || turning || is_local(request))
    }

    /// Sends one packet if the window allows, and returns how many sequence numbers it takes.
    fn send(
        &self,
        turn: &mut Turn<'_, impl Wire>,
        position: u32,
        mark: Mark,
    ) -> Result<Option<u32>, Box<Failure>> {
        let request = *turn.qp.sq.request(position);
        let (mut packet, index, total) =
            (turn.describe(&request, mark), mark.index(), turn.total(&request));
        let packets = match packet.op {
            Op::Read => (READ_PART - index % READ_PART).min(total - index),
            _ => 1,
        };
        let window = if self.probing { 1 } else { self.window.size() };
        let in_flight = (mark.packet - self.oldest.packet) as u32;
        if in_flight != 0 && in_flight + packets > window {
            return Ok(None);
        }
        let offset = index * turn.mtu();
        let len = (request.length as u32 - offset).min(packets * turn.mtu());
        let Turn { qp, objects, wire, flow, .. } = turn;
        match request.operation {
            Operation::AtomicWrite { value, .. } => {
                wire.send_bytes(flow, &Packet { length: 8, ..packet }, &value.to_ne_bytes());
            }
            _ if is_answered(&request) => {
                packet.remote.address = packet.remote.address.wrapping_add(offset.into());
                wire.send_bytes(flow, &Packet { length: len, ..packet }, &[]);
            }
            _ => {
                packet.place = Place::new(index == 0, index + 1 == total);
                if packet.place.is_last() {
                    packet.rider = rider(&request.operation);
                    packet.solicited = request.flags.contains(SendFlags::SOLICITED);
                }
                packet.ack_request &= packet.place.is_last()
                    || in_flight + 1 == window
                    || mark.packet % ACK_EVERY == ACK_EVERY - 1;
                let (keys, pd) = (&objects.keys, qp.parts.pd);
                let fill =
                    |room: Span<'_>| qp.sq.gather_at(position, keys, pd, offset as usize, room);
                wire.send(flow, &packet, len as usize, fill).map_err(Failure::from)?;
            }
        }
        Ok(Some(packets))
    }
}

impl<W> Turn<'_, W> {
    pub(super) fn psn(&self, packet: u64) -> Psn {
        after(if self.run.is_some() { Psn(0) } else { self.qp.attributes.send_psn }, packet as u32)
    }

    /// How many sequence numbers a request takes.
    pub(super) fn total(&self, request: &Request) -> u32 {
        match request.operation {
            Operation::CompareSwap { .. }
            | Operation::FetchAdd { .. }
            | Operation::AtomicWrite { .. } => 1,
            _ => self.packets(request.length as u32),
        }
    }

    /// The parts of a packet that do not depend on its place.
    fn describe(&self, request: &Request, mark: Mark) -> Packet {
        let (op, remote, value, compare) = match request.operation {
            Operation::Write(at) | Operation::WriteWithImmediate(at, _) => (Op::Write, at, 0, 0),
            Operation::Read(at) => (Op::Read, at, 0, 0),
            Operation::CompareSwap { target, compare, swap } => {
                (Op::CompareSwap, target, swap, compare)
            }
            Operation::FetchAdd { target, add } => (Op::FetchAdd, target, add, 0),
            Operation::AtomicWrite { target, .. } => (Op::AtomicWrite, target, 0, 0),
            _ => (Op::Send, RemoteAddress::default(), 0, 0),
        };
        let srq = match request.destination {
            Destination::Xrc(srq) => srq,
            _ => Default::default(),
        };
        let (length, ack_request) = (request.length as u32, self.qp.parts.kind.is_reliable());
        let packet = self.packet(op, self.psn(mark.packet));
        Packet { ack_request, srq, remote, length, value, compare, ..packet }
    }
}

/// Whether only an answer of its own finishes it, and no later acknowledgement.
pub(super) fn is_answered(request: &Request) -> bool {
    (Operations::FETCHING | Operations::ATOMIC_WRITE).contains(request.operation.kind())
}

/// Whether the next request may join the run of the last. A read can fail after later requests were
/// carried out, and only reads can be repeated. A send that is too long is left to fail at the start
/// of the next run.
fn continues_run(sq: &SendQueue) -> bool {
    let last = sq.sent.wrapping_sub(1);
    let addressee = |position| (sq.request(position).recipient(), sq.path(position));
    let is_send = matches!(sq.next().operation, Operation::Send | Operation::SendWithImmediate(_));
    addressee(sq.sent) == addressee(last)
        && !(is_send && sq.next().length > MAX_SRD_SEND.into())
        && (sq.next().fetches() || !sq.request(last).fetches() || sq.is_idle())
}

fn is_local(request: &Request) -> bool {
    matches!(request.operation, Operation::Bind(_) | Operation::LocalInvalidate(_))
}
