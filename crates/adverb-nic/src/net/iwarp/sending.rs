//! Framing a send queue's requests, and the answers to the peer's reads.

use adverb_verbs::{Failure, Immediate, Operation, QpState, RemoteAddress, SendFlags, Status};
use adverb_wire::iwarp::{Cause, Message};

use super::{Conversation, Turn, offset_by, sink};
use crate::net::requests::{gather, read, run_local};
use crate::objects::grant::Denial;
use crate::objects::send_queue::Request;
use crate::profile::MAX_MESSAGE;

/// How much is framed at once: enough to be worth a system call, and little enough to stay in cache.
const BATCH: usize = 120 << 10;

impl Conversation {
    /// Adds frames to the output until it is full, or nothing more may go.
    pub fn produce(&mut self, turn: &mut Turn<'_>) {
        while turn.out.end < BATCH && (self.heard || !self.muted) && turn.qp.state().receives() {
            // The frames of two messages are never mixed.
            if !self.answers.is_empty() && !self.is_midway() {
                if let Err(denial) = self.frame_answer(turn) {
                    turn.qp.suffer(turn.objects, denial.into());
                    turn.out.terminate(Cause::ACCESS);
                }
                continue;
            }
            match turn.qp.has_work().then(|| self.frame_request(turn)) {
                Some(Ok(true)) => {}
                // Completions come in order, so a failure recurs when its request is the oldest.
                Some(Err(failure)) if turn.qp.sq.is_idle() => {
                    turn.qp.fail_send(turn.objects, *failure);
                    turn.out.terminate(Cause::LOCAL);
                }
                _ => return,
            }
        }
    }

    /// Completes the requests that have left the output.
    pub fn complete(&mut self, turn: &mut Turn<'_>) {
        while turn.qp.state() != QpState::Error
            && self
                .ends
                .pop_front_if(|end| end.is_some_and(|end| end <= turn.out.position))
                .is_some()
        {
            turn.qp.complete_send(turn.objects, Status::Success);
        }
    }

    fn frame_answer(&mut self, turn: &mut Turn<'_>) -> Result<(), Denial> {
        let answer = self.answers.front_mut().expect("there is one");
        let left = answer.asked.length as usize - answer.offset;
        let len = left.min(self.piece);
        let message = Message::ReadResponse(offset_by(answer.sink, answer.offset));
        turn.out.frame(message, len == left, len, |draft| match len {
            // A request for no bytes may name any key.
            0 => Ok(()),
            _ => read(turn.objects.keys.resolve(answer.asked)?.part(answer.offset, len), draft),
        })?;
        answer.offset += len;
        self.answers.pop_front_if(|_| len == left);
        Ok(())
    }

    /// Returns whether it made progress.
    fn frame_request(&mut self, turn: &mut Turn<'_>) -> Result<bool, Box<Failure>> {
        let (request, offset) = (*turn.qp.sq.next(), self.framed);
        if !self.may_start(turn, &request) {
            return Ok(false);
        }
        request.check_length(MAX_MESSAGE)?;
        let solicited = request.flags.contains(SendFlags::SOLICITED);
        let send = |invalidate| Message::Send { offset, invalidate, solicited };
        match request.operation {
            Operation::Send => self.frame_piece(turn, &request, send(None))?,
            Operation::SendWithInvalidate(key) => {
                self.frame_piece(turn, &request, send(Some(key)))?;
            }
            Operation::Write(at) | Operation::WriteWithImmediate(at, _) => {
                self.frame_piece(turn, &request, Message::Write(offset_by(at, offset as usize)))?;
            }
            Operation::Read(source) => self.frame_read(turn, source, request.length as u32),
            local if local.is_local() => turn.changed_keys.push(run_local(turn.qp, turn.objects)?),
            other => {
                let reason = format!("iWARP has no {}", other.kind());
                return Err(Failure { status: Status::LocalQpOperation, reason }.into());
            }
        }
        Ok(true)
    }

    fn may_start(&self, Turn { qp, .. }: &Turn<'_>, request: &Request) -> bool {
        let is_fenced = self.reading != 0 && request.flags.contains(SendFlags::FENCE);
        !is_fenced
            && match request.operation {
                Operation::Read(_) => self.reading < qp.attributes.initiator_depth.max(1),
                other => !other.is_local() || qp.sq.is_idle(),
            }
    }

    fn frame_read(
        &mut self,
        Turn { qp, out, .. }: &mut Turn<'_>,
        source: RemoteAddress,
        length: u32,
    ) {
        out.say(Message::Read { sink: sink(qp, qp.sq.sent), source, length });
        self.ends.push_back(None);
        self.reading += 1;
        qp.sq.sent = qp.sq.sent.wrapping_add(1);
    }

    /// Frames the next piece of a send or a write.
    fn frame_piece(
        &mut self,
        Turn { qp, objects, out, .. }: &mut Turn<'_>,
        request: &Request,
        message: Message,
    ) -> Result<(), Failure> {
        let offset = self.framed as usize;
        let left = request.length as usize - offset;
        let len = left.min(self.piece);
        out.frame(message, len == left, len, |draft| {
            gather(qp, &objects.keys, qp.sq.sent, offset, draft)
        })?;
        self.framed += len as u32;
        if len == left {
            if let Operation::WriteWithImmediate(_, Immediate([a, b, c, d])) = request.operation {
                let solicited = request.flags.contains(SendFlags::SOLICITED);
                out.say(Message::Immediate { data: [a, b, c, d, 0, 0, 0, 0], solicited });
            }
            self.ends.push_back(Some(out.end_position()));
            (self.framed, qp.sq.sent) = (0, qp.sq.sent.wrapping_add(1));
        }
        Ok(())
    }
}
