//! One connection: framing WQEs and read responses as FPDUs, and carrying out those that come.

use std::collections::VecDeque;
use std::mem::take;

use adverb_sys::span::Span;
use adverb_sys::words;
use adverb_verbs::{
    EventKind, Failure, Immediate, Key, Operation, QpState, RemoteAddress, SendFlags, Status,
};
use adverb_wire::Malformed;
use adverb_wire::iwarp::{Cause, Message, Segment};
use adverb_wire::roce::Rider;

use super::QpContext;
use crate::net::payload::{gather, place, read};
use crate::objects::grant::{AccessError, Use};
use crate::objects::place::Place;
use crate::objects::qp::Qp;
use crate::objects::receive_queue::Shortage;
use crate::objects::responder::{self, Opcode, Request, ResponderError, Response};
use crate::objects::send_queue::Wqe;
use crate::port::MAX_MESSAGE;

/// How much is framed at once: enough to be worth a system call, and little enough to stay in cache.
const BATCH: usize = 120 << 10;

pub struct Connection {
    /// The most payload in an FPDU.
    max_payload: usize,
    is_server: bool,
    /// A server sends nothing before its client has (RFC 5044, section 7.1.2).
    may_send: bool,
    has_received: bool,
    /// Where each request that is framed and unfinished ends in the stream, unless it is a read.
    ends: VecDeque<Option<u64>>,
    /// The bytes that have come of the oldest read's response.
    placed: u32,
    responses: VecDeque<ReadResponse>,
    /// The bytes that have come of the send, and of the write, that is arriving.
    received: u32,
    written: u32,
    /// The length of the last whole write, which an immediate reports.
    last_write: u32,
    /// The MSN that it expects next in each untagged queue.
    expected: [u32; 3],
}

/// The response to a read of the peer's. Its key is checked for each FPDU.
struct ReadResponse {
    sink: RemoteAddress,
    /// Its memory, unless it is for no bytes.
    asked: Option<Use>,
    offset: usize,
}

/// What became of the bytes that were offered.
#[derive(Default)]
pub struct Taken {
    /// How many were whole FPDUs, and have been dealt with.
    pub len: usize,
    /// Whether the next FPDU waits for a receive.
    pub stalled: bool,
    /// Whether any was one-sided, so that no completion tells the program of it.
    pub unannounced: bool,
    /// Whether the last ended its message.
    pub is_whole: bool,
    /// Whether there was only one, which ended a write.
    pub is_one_write: bool,
}

enum Refusal {
    NoReceive(Shortage),
    Error(Cause, ResponderError),
}

impl Connection {
    pub fn new(max_payload: usize, is_server: bool) -> Self {
        Self {
            max_payload,
            is_server,
            may_send: !is_server,
            has_received: false,
            ends: VecDeque::new(),
            placed: 0,
            responses: VecDeque::new(),
            received: 0,
            written: 0,
            last_write: 0,
            expected: [1; 3],
        }
    }

    /// Sends a client's RTR indication, a write of no bytes (RFC 6581), unless the server has spoken
    /// or a message is half framed. Its key is not checked, but some NICs treat zero specially.
    pub fn send_rtr(&self, QpContext { qp, out, .. }: &mut QpContext<'_>) {
        if !self.is_server && !self.has_received && !qp.sq.is_midway() {
            out.push_empty(Message::Write(RemoteAddress { address: 0, key: Key(1) }));
        }
    }

    /// The peer has had time to get ready. A client repeats its RTR indication. A server stops waiting
    /// for one, since programs in which the server speaks first work on siw, whose clients send none.
    pub fn break_silence(&mut self, cx: &mut QpContext<'_>) {
        self.may_send = true;
        self.send_rtr(cx);
    }

    /// Adds FPDUs to the output until it is full, or nothing more may go. [`Output::send`] must
    /// follow before the shard is unlocked.
    ///
    /// [`Output::send`]: super::Output::send
    pub fn produce(&mut self, cx: &mut QpContext<'_>) {
        while cx.out.end < BATCH && self.may_send && cx.qp.state().receives() {
            // The FPDUs of two messages are never mixed (RFC 5041, section 5.3).
            if !self.responses.is_empty() && !cx.qp.sq.is_midway() {
                if let Err(error) = self.frame_response(cx) {
                    ResponderError::from(error).report(cx.qp, cx.objects);
                    cx.out.terminate(Cause::ACCESS);
                }
                continue;
            }
            match cx.qp.may_start().then(|| self.frame_request(cx)) {
                Some(Ok(())) => {}
                // Completions come in order, so a failure recurs when its request is the oldest.
                Some(Err(failure)) if cx.qp.sq.is_idle() => {
                    cx.qp.fail_send(cx.objects, *failure);
                    cx.out.terminate(Cause::LOCAL);
                }
                _ => return,
            }
        }
    }

    /// Completes the requests that TCP has acknowledged.
    pub fn complete(&mut self, cx: &mut QpContext<'_>) {
        while cx.qp.state() != QpState::Error
            && self
                .ends
                .pop_front_if(|end| end.is_some_and(|end| end <= cx.out.acknowledged))
                .is_some()
        {
            cx.qp.complete_send(cx.objects, Status::Success);
        }
    }

    /// Takes the whole FPDUs at the start of `bytes`. A send that finds no receive is left there
    /// if it `may_stall` and the queue has had some, and otherwise ends the connection.
    pub fn consume(&mut self, cx: &mut QpContext<'_>, bytes: &mut [u8], may_stall: bool) -> Taken {
        let mut taken = Taken::default();
        while cx.qp.state().receives() {
            let (cause, error) = match self.take_frame(cx, bytes, &mut taken) {
                Ok(true) => continue,
                Ok(false) => break,
                Err(Refusal::NoReceive(shortage))
                    if shortage != Shortage::Starved && (may_stall || taken.len != 0) =>
                {
                    return Taken { stalled: true, ..taken };
                }
                Err(Refusal::NoReceive(_)) => (Cause::NO_RECEIVE, ResponderError::no_receive()),
                Err(Refusal::Error(cause, error)) => (cause, error),
            };
            error.report(cx.qp, cx.objects);
            cx.out.terminate(cause);
        }
        taken
    }

    fn frame_response(&mut self, cx: &mut QpContext<'_>) -> Result<(), AccessError> {
        let response = self.responses.front_mut().expect("there is one");
        let (address, length) =
            response.asked.map_or((0, 0), |asked| (asked.address, asked.length));
        let left = length as usize - response.offset;
        let len = words::piece(address + response.offset as u64, left, self.max_payload);
        let message = Message::ReadResponse(offset_by(response.sink, response.offset));
        cx.out.frame(message, len == left, len, |draft| match response.asked {
            Some(asked) => read(cx.objects.keys.resolve(asked)?.part(response.offset, len), draft),
            None => Ok(()),
        })?;
        response.offset += len;
        self.responses.pop_front_if(|_| len == left);
        Ok(())
    }

    fn frame_request(&mut self, cx: &mut QpContext<'_>) -> Result<(), Box<Failure>> {
        let (request, offset) = (*cx.qp.sq.next(), cx.qp.sq.offset());
        request.check_length(MAX_MESSAGE)?;
        let solicited = request.flags.contains(SendFlags::SOLICITED);
        let send = |invalidate| Message::Send { offset, invalidate, solicited };
        match request.operation {
            Operation::Send => self.frame_segment(cx, &request, send(None))?,
            Operation::SendWithInvalidate(key) => {
                self.frame_segment(cx, &request, send(Some(key)))?;
            }
            Operation::Write(at) | Operation::WriteWithImmediate(at, _) => {
                self.frame_segment(cx, &request, Message::Write(offset_by(at, offset as usize)))?;
            }
            Operation::Read(source) => self.frame_read(cx, source, request.length as u32),
            local if local.is_local() => cx.qp.run_local(cx.objects)?,
            other => {
                let reason = format!("iWARP has no {}", other.kind());
                return Err(Failure { status: Status::LocalQpOperation, reason }.into());
            }
        }
        Ok(())
    }

    fn frame_read(
        &mut self,
        QpContext { qp, out, .. }: &mut QpContext<'_>,
        source: RemoteAddress,
        length: u32,
    ) {
        out.push_empty(Message::Read { sink: sink(qp, qp.sq.sent()), source, length });
        self.ends.push_back(None);
        qp.sq.begin_fetch();
        qp.sq.mark_sent();
    }

    /// Frames the next segment of a send or a write.
    fn frame_segment(
        &mut self,
        QpContext { qp, objects, out, .. }: &mut QpContext<'_>,
        request: &Wqe,
        message: Message,
    ) -> Result<(), Failure> {
        let offset = qp.sq.offset() as usize;
        let left = request.length as usize - offset;
        let address = if let Message::Write(at) = message { at.address } else { offset as u64 };
        let len = words::piece(address, left, self.max_payload);
        let (keys, position) = (&objects.keys, qp.sq.sent());
        match place(qp, keys, position, offset, len)?.and_then(Place::span) {
            // SAFETY: the region stays registered while the shard is locked, and the transport calls
            // `send` before it unlocks that.
            Some(payload) if out.may_borrow(len) => unsafe {
                out.frame_borrowed(message, len == left, payload);
            },
            _ => out.frame(message, len == left, len, |draft| {
                gather(qp, keys, position, offset, draft)
            })?,
        }
        qp.sq.advance(len as u32);
        if len == left {
            if let Operation::WriteWithImmediate(_, Immediate([a, b, c, d])) = request.operation {
                let solicited = request.flags.contains(SendFlags::SOLICITED);
                out.push_empty(Message::Immediate { data: [a, b, c, d, 0, 0, 0, 0], solicited });
            }
            self.ends.push_back(Some(out.end_position()));
            qp.sq.mark_sent();
        }
        Ok(())
    }

    /// Takes the FPDU that follows those `taken`, or returns false if it has not all come.
    fn take_frame(
        &mut self,
        cx: &mut QpContext<'_>,
        bytes: &mut [u8],
        taken: &mut Taken,
    ) -> Result<bool, Refusal> {
        let rest = &mut bytes[taken.len..];
        let (segment, len) = match Segment::parse(rest, cx.out.has_crc) {
            Ok((segment, payload)) => (segment, payload.len()),
            Err(Malformed::Truncated) => return Ok(false),
            Err(problem) => return Err(malformed(problem)),
        };
        let is_one_sided = matches!(segment.message, Message::Write(_) | Message::Read { .. });
        taken.unannounced |= is_one_sided || !segment.last;
        self.take(cx, &segment, Span::from(rest).part(segment.payload_offset(), len))?;
        taken.is_one_write =
            taken.len == 0 && segment.last && matches!(segment.message, Message::Write(_));
        taken.len += segment.len(len);
        taken.is_whole = segment.last;
        Ok(true)
    }

    fn take(
        &mut self,
        cx: &mut QpContext<'_>,
        segment: &Segment,
        payload: Span<'_>,
    ) -> Result<(), Refusal> {
        let Segment { message, last, msn } = *segment;
        let is_first = !std::mem::replace(&mut self.has_received, true);
        self.may_send = true;
        // RFC 5041, section 7.1.
        if message.queue().is_some_and(|queue| msn != self.expected[queue]) {
            return Err(unexpected("a message is out of sequence"));
        }
        match message {
            Message::Write(at) => self.take_write(cx, at, payload, last)?,
            // An empty first read may be MPA's RTR indication, which no access rights apply to
            // (RFC 6581).
            Message::Read { sink, length: 0, .. } if is_first => {
                self.responses.push_back(ReadResponse { sink, asked: None, offset: 0 });
            }
            Message::Read { sink, source, length } => self.take_read(cx, sink, source, length)?,
            Message::ReadResponse(at) => self.take_response(cx, at, payload, last)?,
            Message::Send { offset, .. } if offset != self.received => {
                return Err(unexpected("a frame is out of place in its message"));
            }
            Message::Send { invalidate, solicited, .. } => {
                let rider = invalidate.map_or(Rider::None, Rider::Invalidate);
                let request = Request { rider, solicited, ..Request::default() };
                self.take_send(cx, request, payload, last)?;
            }
            Message::Immediate { data, solicited } => self.take_immediate(cx, data, solicited)?,
            Message::Terminate(cause) => self.take_terminate(cx, cause),
        }
        if let Some(queue) = message.queue().filter(|_| last) {
            self.expected[queue] = msn.wrapping_add(1);
        }
        Ok(())
    }

    /// RFC 5040, section 5.3.
    fn take_send(
        &mut self,
        cx: &mut QpContext<'_>,
        request: Request,
        payload: Span<'_>,
        last: bool,
    ) -> Result<(), Refusal> {
        let segment = responder::Segment { offset: self.received, payload, last };
        if segment.end() > MAX_MESSAGE.into() {
            return Err(unexpected("a send is longer than the port allows"));
        }
        let length = segment.end() as u32;
        respond(cx, Request { length, ..request }, segment)?;
        self.received = if last { 0 } else { length };
        Ok(())
    }

    /// It follows its write (RFC 7306). Verbs has room for the first half of its data.
    fn take_immediate(
        &mut self,
        cx: &mut QpContext<'_>,
        [a, b, c, d, ..]: [u8; 8],
        solicited: bool,
    ) -> Result<(), Refusal> {
        if self.received != 0 {
            return Err(unexpected("an immediate interrupts a send"));
        }
        let rider = Rider::Immediate(Immediate([a, b, c, d]));
        let request = Request { opcode: Opcode::Write, rider, solicited, ..Request::default() };
        respond(cx, request, responder::Segment::empty(self.last_write))?;
        self.last_write = 0;
        Ok(())
    }

    /// Each tagged segment names its own address, so it is a write by itself. An empty one is not
    /// checked (RFC 5041, section 5.2), and may be the RTR indication.
    fn take_write(
        &mut self,
        cx: &mut QpContext<'_>,
        remote: RemoteAddress,
        payload: Span<'_>,
        last: bool,
    ) -> Result<(), Refusal> {
        let length = payload.len() as u32;
        if length != 0 {
            let request = Request { opcode: Opcode::Write, remote, length, ..Request::default() };
            respond(cx, request, responder::Segment { offset: 0, payload, last })?;
        }
        self.written = self.written.wrapping_add(length);
        if last {
            self.last_write = take(&mut self.written);
        }
        Ok(())
    }

    /// RFC 5040, section 5.2.1.
    fn take_read(
        &mut self,
        cx: &mut QpContext<'_>,
        sink: RemoteAddress,
        remote: RemoteAddress,
        length: u32,
    ) -> Result<(), Refusal> {
        if self.responses.len() > u8::MAX.into() {
            return Err(unexpected("the peer has too many reads outstanding"));
        }
        let request = Request { opcode: Opcode::Read, remote, length, ..Request::default() };
        let asked = match respond(cx, request, responder::Segment::empty(0))? {
            Response::Memory(asked) => Some(asked),
            _ => None,
        };
        self.responses.push_back(ReadResponse { sink, asked, offset: 0 });
        Ok(())
    }

    /// RFC 5040, section 5.2.2.
    fn take_response(
        &mut self,
        cx: &mut QpContext<'_>,
        at: RemoteAddress,
        payload: Span<'_>,
        last: bool,
    ) -> Result<(), Refusal> {
        self.complete(cx);
        let (qp, offset) = (&*cx.qp, self.placed as usize);
        let (position, end) = (qp.sq.completed(), (offset + payload.len()) as u64);
        let length = qp.sq.wqe(position).length;
        if self.ends.front() != Some(&None)
            || at != offset_by(sink(qp, position), offset)
            || end > length
            || last && end < length
        {
            return Err(unexpected("a response does not fit any read"));
        }
        if let Err(failure) = qp.place_response(cx.objects, self.placed, payload) {
            cx.qp.fail_send(cx.objects, failure);
            cx.out.terminate(Cause::LOCAL);
        } else if last {
            (self.placed, self.ends[0]) = (0, Some(0));
            cx.qp.sq.end_fetch();
            self.complete(cx);
        } else {
            self.placed = end as u32;
        }
        Ok(())
    }

    /// RFC 5040, section 5.4. The request at fault has usually completed already, unless it is a read.
    fn take_terminate(&mut self, cx: &mut QpContext<'_>, cause: Cause) {
        let reason = format!("the peer ended the connection: {cause}");
        let (status, event) = match cause.is_protection() {
            true => (Status::RemoteAccess, EventKind::QpAccessError),
            false => (Status::RemoteOperation, EventKind::QpFatal),
        };
        match cx.qp.sq.is_idle() && !cx.qp.sq.is_midway() {
            true => cx.qp.fail(cx.objects, event, reason),
            false => cx.qp.fail_send(cx.objects, Failure { status, reason }),
        }
    }
}

fn respond(
    cx: &mut QpContext<'_>,
    mut request: Request,
    segment: responder::Segment<'_>,
) -> Result<Response, Refusal> {
    request.origin.qp = cx.qp.attributes.peer;
    let cause = if request.opcode == Opcode::Send { Cause::OPERATION } else { Cause::ACCESS };
    request.execute(cx.qp, cx.objects, segment).map_err(|refusal| match refusal {
        responder::Refusal::NoReceive(shortage) => Refusal::NoReceive(shortage),
        responder::Refusal::Error(error) => Refusal::Error(cause, error),
    })
}

fn offset_by(at: RemoteAddress, offset: usize) -> RemoteAddress {
    RemoteAddress { address: at.address.wrapping_add(offset as u64), ..at }
}

/// The data sink that a read request names. Its response is scattered over all the SGEs anyway.
fn sink(qp: &Qp, position: u32) -> RemoteAddress {
    let first = qp.sq.sges(position).first().copied().unwrap_or_default();
    RemoteAddress { address: first.address, key: first.key }
}

#[cold]
fn malformed(problem: Malformed) -> Refusal {
    let cause = if problem == Malformed::Checksum { Cause::CRC } else { Cause::UNEXPECTED };
    Refusal::Error(cause, ResponderError::invalid(format!("a frame is malformed: {problem}")))
}

#[cold]
fn unexpected(reason: &str) -> Refusal {
    Refusal::Error(Cause::UNEXPECTED, ResponderError::invalid(reason))
}
