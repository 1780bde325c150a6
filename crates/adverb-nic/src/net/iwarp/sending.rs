//! Framing a send queue's requests, and the answers to the peer's reads.

use adverb_verbs::{Failure, Operation, QpState, SendFlags, Status};
use adverb_wire::iwarp::{Cause, Message};

use super::{Conversation, Turn, offset_by, sink};
use crate::objects::grant::Denial;
use crate::profile::MAX_MESSAGE;
use crate::sys::span::Span;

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
        let (len, message) =
            (left.min(self.piece), Message::ReadResponse(offset_by(answer.sink, answer.offset)));
        turn.out.frame(message, len == left, len, |room| match len {
            // A request for no bytes may name any key.
            0 => Ok(()),
            _ => {
                Ok(turn.objects.keys.resolve(answer.asked)?.part(answer.offset, len).read(room)?)
            }
        })?;
        answer.offset += len;
        self.answers.pop_front_if(|_| len == left);
        Ok(())
    }

    /// Returns whether it made progress.
    fn frame_request(&mut self, turn: &mut Turn<'_>) -> Result<bool, Box<Failure>> {
        let (qp, out, offset) = (&mut *turn.qp, &mut *turn.out, self.framed);
        let request = *qp.sq.next();
        let solicited = request.flags.contains(SendFlags::SOLICITED);
        if self.reading != 0 && request.flags.contains(SendFlags::FENCE) {
            return Ok(false);
        }
        request.check_length(MAX_MESSAGE)?;
        let message = match request.operation {
            Operation::Send => Message::Send { offset, invalidate: None, solicited },
            Operation::SendWithInvalidate(key) => {
                Message::Send { offset, invalidate: Some(key), solicited }
            }
            Operation::Write(at) | Operation::WriteWithImmediate(at, _) => {
                Message::Write(offset_by(at, offset as usize))
            }
            Operation::Read(_) if self.reading >= qp.attributes.initiator_depth.max(1) => {
                return Ok(false);
            }
            Operation::Read(source) => {
                out.say(Message::Read {
                    sink: sink(qp, qp.sq.sent),
                    source,
                    length: request.length as u32,
                });
                self.ends.push_back(None);
                (self.reading, qp.sq.sent) = (self.reading + 1, qp.sq.sent.wrapping_add(1));
                return Ok(true);
            }
            Operation::Bind(_) | Operation::LocalInvalidate(_) if !qp.sq.is_idle() => {
                return Ok(false);
            }
            Operation::Bind(_) | Operation::LocalInvalidate(_) => {
                turn.changed_keys.push(turn.objects.keys.run_request(qp)?);
                qp.sq.sent = qp.sq.sent.wrapping_add(1);
                qp.complete_send(turn.objects, Status::Success);
                return Ok(true);
            }
            other => {
                let reason = format!("iWARP has no {}", other.kind());
                return Err(Failure { status: Status::LocalQpOperation, reason }.into());
            }
        };
        let left = (request.length as u32 - offset) as usize;
        let (len, keys, pd) = (left.min(self.piece), &turn.objects.keys, qp.parts.pd);
        let fill = |room: Span<'_>| qp.sq.gather(keys, pd, offset as usize, room);
        out.frame(message, len == left, len, fill).map_err(Failure::from)?;
        self.framed += len as u32;
        if len == left {
            if let Operation::WriteWithImmediate(_, immediate) = request.operation {
                let [a, b, c, d] = immediate.0;
                out.say(Message::Immediate { data: [a, b, c, d, 0, 0, 0, 0], solicited });
            }
            self.ends.push_back(Some(out.end_position()));
            (self.framed, qp.sq.sent) = (0, qp.sq.sent.wrapping_add(1));
        }
        Ok(true)
    }
}
