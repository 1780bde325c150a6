//! The responder: taking each request once and in order, and sending the responses in that order.

use std::collections::VecDeque;

use adverb_sys::span::Span;
use adverb_verbs::{Psn, Statistic};
use adverb_wire::roce::{Op, Packet, Place, Syndrome};

use super::message::Message;
use super::split_word::SplitWord;
use super::{Dropped, QpContext, Wire, after, distance};
use crate::net::payload::read;
use crate::objects::grant::AccessError;
use crate::objects::responder::{Origin, Refusal, Request, ResponderError, Response, Segment};

/// The most response packets at a time, so that a long read holds up nothing else.
const BURST: u32 = 64;
/// Half of the sequence numbers are still to come, and the other half are duplicates.
const HALF: u32 = 1 << 23;
/// As many as any requester can have outstanding.
const MAX_FETCHES: usize = u8::MAX as usize;

pub struct Responder {
    expected: Psn,
    /// The messages that it has finished, which each AETH reports.
    msn: u32,
    arriving: Option<Message>,
    /// The bytes so far of a send that is being reassembled.
    staged: Vec<u8>,
    /// Whether it has told the requester to go back to `expected`. Each NAK costs that a retry.
    rejecting: bool,
    /// Whether any packet has come out of sequence.
    has_seen_loss: bool,
    /// What the latest atomics found, for their duplicates.
    results: VecDeque<(Psn, u64)>,
    responses: VecDeque<Outgoing>,
    /// The ACK or NAK that follows those.
    pub(super) ack: Option<(Psn, Syndrome)>,
}

/// The response to a read or an atomic, while it is being sent.
struct Outgoing {
    psn: Psn,
    content: Response,
    /// The packets of it that have gone.
    sent: u32,
    split: SplitWord,
}

impl Responder {
    pub fn new(expected: Psn) -> Self {
        Self {
            expected,
            msn: 0,
            arriving: None,
            staged: Vec::new(),
            rejecting: false,
            has_seen_loss: false,
            results: VecDeque::new(),
            responses: VecDeque::new(),
            ack: None,
        }
    }

    pub fn expected(&self) -> Psn {
        self.expected
    }

    pub fn has_taken(&self, psn: Psn) -> bool {
        distance(self.expected, psn) >= HALF
    }

    /// Catches up with an XRC target that other processes serve too.
    pub fn skip_to(&mut self, expected: Psn) {
        if self.expected != expected {
            (self.expected, self.arriving, self.rejecting) = (expected, None, false);
        }
    }

    pub fn take(
        &mut self,
        cx: &mut QpContext<'_, impl Wire>,
        packet: &Packet,
        payload: Span<'_>,
    ) -> Result<(), Dropped> {
        if !cx.qp.parts.kind.is_reliable() {
            return self.take_unreliable(cx, packet, payload);
        }
        // Section 9.7.4.1: in sequence, a duplicate, or after a gap, which gets one NAK.
        self.has_seen_loss |= packet.psn != self.expected;
        match distance(self.expected, packet.psn) {
            0 => {}
            HALF.. => return self.take_duplicate(cx, packet),
            _ => {
                cx.qp.statistics.count(Statistic::OutOfSequence);
                if !self.rejecting {
                    self.reject(Syndrome::Sequence);
                }
                return Err(Dropped::Unexpected);
            }
        }
        if self.responses.len() > MAX_FETCHES {
            return Err(Dropped::Unexpected);
        }
        let message = Message::of(self.arriving, packet, payload.len() as u32, cx.mtu());
        let message = message.map_err(|reason| ResponderError::invalid(reason).into());
        match message.and_then(|message| self.carry_out(cx, packet, message, payload)) {
            Ok(()) => {}
            // Section 9.7.5.2.8.
            Err(Refusal::NoReceive(_)) => {
                self.reject(Syndrome::NotReady(cx.qp.attributes.min_rnr_timer));
            }
            Err(Refusal::Error(error)) => self.fail(cx, packet.psn, error),
        }
        // Most responses go at once, before a later request can change their memory.
        if !self.responses.is_empty() {
            self.reply(cx);
        }
        Ok(())
    }

    /// Whether [`reply`](Self::reply) has anything to send.
    pub fn owes(&self) -> bool {
        self.ack.is_some() || !self.responses.is_empty()
    }

    /// Whether it is about to say that a request found no receive.
    pub fn owes_rnr_nak(&self) -> bool {
        matches!(self.ack, Some((_, Syndrome::NotReady(_))))
    }

    /// Says that it has a receive now, by repeating its last acknowledgement unasked, as a responder
    /// that has new credits may (section 9.7.7.2). A requester that ignores this waits out its timer.
    pub fn send_credit(&mut self, cx: &mut QpContext<'_, impl Wire>) {
        self.reply(cx);
        self.ack.get_or_insert((after(self.expected(), !0), Syndrome::Ack));
        self.reply(cx);
    }

    /// Sends what it owes as its QP goes. Nothing will be left to answer a repeat, so on a path that
    /// loses packets it sends its last ACK a few more times.
    pub fn send_last_ack(&mut self, cx: &mut QpContext<'_, impl Wire>) {
        const COPIES: usize = 3;
        self.reply(cx);
        if self.has_seen_loss && cx.qp.state().receives() {
            (0..COPIES).for_each(|_| self.send_credit(cx));
        }
    }

    /// Sends all that it owes, for a responder that is not called again unless a request comes.
    pub fn reply_in_full(&mut self, cx: &mut QpContext<'_, impl Wire>) {
        self.send_responses(cx, |_, _| true);
    }

    /// Sends a burst of its responses, and once those have gone, its acknowledgement.
    pub fn reply(&mut self, cx: &mut QpContext<'_, impl Wire>) {
        self.send_responses(cx, |sent, cx| sent < BURST && !cx.wire.is_full(&cx.flow));
    }

    fn send_responses<W: Wire>(
        &mut self,
        cx: &mut QpContext<'_, W>,
        may_go: impl Fn(u32, &QpContext<'_, W>) -> bool,
    ) {
        if !cx.qp.state().receives() {
            self.responses.clear();
        }
        for sent in 0.. {
            let Some(outgoing) = self.responses.front_mut().filter(|_| may_go(sent, cx)) else {
                break;
            };
            let psn = outgoing.next_psn();
            match outgoing.send_next(cx, self.msn) {
                Ok(true) => drop(self.responses.pop_front()),
                Ok(false) => {}
                Err(error) => self.fail(cx, psn, error.into()),
            }
        }
        if let Some((psn, syndrome)) = self.ack.take_if(|_| self.responses.is_empty()) {
            let packet = Packet { syndrome, msn: self.msn, ..cx.packet(Op::Acknowledge, psn) };
            cx.wire.send_bytes(&cx.flow, &packet, &[]);
        }
    }

    /// A message that has lost a packet is dropped, and its receive serves the next.
    fn take_unreliable<W>(
        &mut self,
        cx: &mut QpContext<'_, W>,
        packet: &Packet,
        payload: Span<'_>,
    ) -> Result<(), Dropped> {
        if packet.psn != self.expected || packet.place.is_first() {
            (self.expected, self.arriving) = (packet.psn, None);
        }
        let message = Message::of(self.arriving.take(), packet, payload.len() as u32, cx.mtu());
        let message = message.map_err(|_| Dropped::Unexpected)?;
        let result = self.carry_out(cx, packet, message, payload);
        self.ack = None;
        result.map_err(|refusal| Dropped::after(refusal, cx.qp, cx.objects))
    }

    /// Section 9.7.5.1: a read is done again, and nothing else is.
    fn take_duplicate(
        &mut self,
        cx: &mut QpContext<'_, impl Wire>,
        packet: &Packet,
    ) -> Result<(), Dropped> {
        // The requester has gone back, so it may have missed the last NAK.
        self.rejecting = false;
        let behind = distance(packet.psn, self.expected);
        let content = match packet.op {
            Op::Send | Op::Write => {
                self.ack.get_or_insert((after(self.expected, !0), Syndrome::Ack));
                return Ok(());
            }
            Op::Read if cx.packets(packet.length) <= behind => {
                let nothing = Span::from(&mut [][..]);
                let message = Message::of(None, packet, 0, cx.mtu()).ok();
                let request = message.map(|read| read.request(packet, nothing, Origin::default()));
                request
                    .and_then(|read| read.execute(cx.qp, cx.objects, Segment::only(nothing)).ok())
            }
            Op::Read => None,
            Op::AtomicWrite => Some(Response::Empty),
            _ => {
                let found = self.results.iter().rfind(|(psn, _)| *psn == packet.psn);
                found.map(|&(_, value)| Response::Value(value))
            }
        };
        let outgoing = Outgoing::new(packet.psn, content.ok_or(Dropped::Unexpected)?);
        // It will ask again for all that follow.
        self.responses.retain(|other| distance(other.next_psn(), self.expected) > behind);
        self.responses.truncate(MAX_FETCHES);
        self.responses.push_back(outgoing);
        self.reply(cx);
        Ok(())
    }

    fn carry_out<W>(
        &mut self,
        cx: &mut QpContext<'_, W>,
        packet: &Packet,
        mut message: Message,
        payload: Span<'_>,
    ) -> Result<(), Refusal> {
        let completes = packet.place.is_last() && matches!(packet.op, Op::Send | Op::Write);
        let origin = if completes { cx.service.origin(cx.qp, &cx.flow) } else { Origin::default() };
        let request = message.request(packet, payload, origin);
        let segment = Segment { offset: message.offset, payload, last: packet.place.is_last() };
        let response = match (packet.op, cx.service.reassembly_limit()) {
            (Op::Send, Some(limit)) if packet.place != Place::Only => {
                self.reassemble(cx, &request, segment, limit)?
            }
            (Op::Write, _) if message.split.exists() => {
                let respond = |segment: Segment<'_>| request.execute(cx.qp, cx.objects, segment);
                message.split.store(segment, respond)?
            }
            _ => request.execute(cx.qp, cx.objects, segment)?,
        };
        if let Response::Value(found) = response {
            if self.results.len() == MAX_FETCHES {
                self.results.pop_front();
            }
            self.results.push_back((packet.psn, found));
        }
        let content = (!matches!(packet.op, Op::Send | Op::Write)).then_some(response);
        let packets = if packet.op == Op::Read { cx.packets(packet.length) } else { 1 };
        self.arriving = (!segment.last).then(|| message.after(payload.len() as u32));
        self.msn = self.msn.wrapping_add(packet.place.is_last().into());
        (self.expected, self.rejecting) = (after(packet.psn, packets), false);
        // A response acknowledges all before it, and a NAK that has not gone yet no longer applies.
        let acknowledge = content.is_none() && (packet.ack_request || self.ack.is_some());
        self.ack = acknowledge.then_some((packet.psn, Syndrome::Ack));
        self.responses.extend(content.map(|content| Outgoing::new(packet.psn, content)));
        Ok(())
    }

    /// Keeps a packet of a send, and places the whole if it is the last.
    fn reassemble<W>(
        &mut self,
        cx: &mut QpContext<'_, W>,
        request: &Request,
        segment: Segment<'_>,
        limit: u32,
    ) -> Result<Response, Refusal> {
        if segment.end() > limit.into() {
            return Err(ResponderError::invalid("a send is longer than its service allows").into());
        }
        self.staged.resize(segment.end() as usize, 0);
        segment.payload.read(&mut self.staged[segment.offset as usize..]);
        if segment.last {
            let whole = Segment::only(self.staged.as_mut_slice().into());
            request.execute(cx.qp, cx.objects, whole)?;
            self.staged = Vec::new();
        }
        Ok(Response::Empty)
    }

    fn reject(&mut self, syndrome: Syndrome) {
        (self.ack, self.rejecting) = (Some((self.expected, syndrome)), true);
    }

    #[cold]
    fn fail<W>(&mut self, cx: &mut QpContext<'_, W>, psn: Psn, error: ResponderError) {
        let failure = error.report(cx.qp, cx.objects);
        self.responses.clear();
        self.ack = Some((psn, Syndrome::Failed(failure.status)));
    }
}

impl Outgoing {
    fn new(psn: Psn, content: Response) -> Self {
        let address = if let Response::Memory(asked) = content { asked.address } else { 0 };
        Self { psn, content, sent: 0, split: SplitWord::new(address) }
    }

    fn next_psn(&self) -> Psn {
        after(self.psn, self.sent)
    }

    /// Returns whether that was its last packet.
    fn send_next(
        &mut self,
        cx: &mut QpContext<'_, impl Wire>,
        msn: u32,
    ) -> Result<bool, AccessError> {
        let mut packet = Packet { msn, ..cx.packet(Op::ReadResponse, self.next_psn()) };
        match self.content {
            Response::Empty => cx.wire.send_bytes(&cx.flow, &packet, &[]),
            Response::Value(value) => {
                let packet = Packet { op: Op::AtomicAcknowledge, value, ..packet };
                cx.wire.send_bytes(&cx.flow, &packet, &[]);
            }
            Response::Memory(asked) => {
                let offset = (self.sent * cx.mtu()) as usize;
                let left = asked.length as usize - offset;
                let len = left.min(cx.mtu() as usize);
                packet.place = Place::new(offset == 0, len == left);
                let place = cx.objects.keys.resolve(asked)?;
                cx.wire.send(&cx.flow, &packet, len, |draft| match self.split.exists() {
                    true => Ok(self.split.load(place, offset, draft.room().into())?),
                    false => read(place.part(offset, len), draft),
                })?;
            }
        }
        self.sent += 1;
        Ok(packet.place.is_last())
    }
}
