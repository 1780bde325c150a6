//! Carrying out the requests that come to a connected queue pair.

use adverb_verbs::{
    Completion, CompletionFlags, CompletionOpcode, EventKind, Failure, Key, Psn, QpNumber, QpState,
    QpType, Status,
};

use super::frame::{Flags, Frame, Op};
use super::peer::PeerId;
use super::rejection::Rejection;
use super::replies::Content;
use crate::engine::{Endpoint, Engine};
use crate::objects::grant::{Denial, Use};
use crate::objects::keys::KeyIndex;
use crate::objects::qp::{Qp, QpIndex};
use crate::sys::span::Span;

/// A queue pair's progress as a responder.
#[derive(Default)]
pub struct Responder {
    /// The sequence number that it expects.
    pub psn: Psn,
    /// The sender of the message that has begun, and the bytes of it so far.
    pub arriving: Option<(QpNumber, u32)>,
    /// Whom to tell when it has a receive.
    pub(super) promised: Option<(PeerId, Frame)>,
}

/// Why a frame was not carried out.
pub(super) enum Refused {
    /// It stays in the ring for now.
    Stalled,
    Rejected(Rejection),
}

impl From<Rejection> for Refused {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}

impl Engine {
    /// Deals with a piece of a request, and returns false if it must stay in the ring.
    #[inline(always)]
    pub(super) fn take_request(&mut self, id: PeerId, frame: &Frame, payload: Span<'_>) -> bool {
        if frame.has(Flags::SCALABLE) {
            return self.take_scalable(id, frame, payload);
        }
        let found = match frame.target.0 {
            0 => self.qps.index_of(frame.destination).ok_or(Rejection::NoQp),
            _ => self.enter_target(frame),
        };
        let outcome = found.map_err(Refused::from).and_then(|index| {
            let outcome = self.respond(index, id, frame, payload);
            if frame.target.0 != 0 {
                self.leave_target(index, frame);
            }
            outcome
        });
        match outcome {
            Ok(()) => {}
            Err(Refused::Stalled) => return false,
            Err(Refused::Rejected(rejection)) => self.reject(id, frame, rejection),
        }
        true
    }

    #[inline(always)]
    fn respond(
        &mut self,
        index: QpIndex,
        id: PeerId,
        frame: &Frame,
        payload: Span<'_>,
    ) -> Result<(), Refused> {
        let endpoint = &mut self.qps[index];
        let offset = endpoint.admit(frame)?;
        if !endpoint.qp.established {
            self.establish(index);
        }
        let receives = frame.op == Op::Send || frame.has(Flags::IMMEDIATE);
        if frame.op != Op::Send && !self.qps[index].qp.remote_access().contains(frame.op.need()) {
            return Err(self.refuse_operation(index, frame).into());
        }
        if receives && let Err(shortage) = self.qps[index].qp.take_receive(&mut self.objects) {
            return Err(self.lack_receive(index, id, frame, shortage));
        }
        match frame.op {
            Op::Send => self.place_send(index, frame, offset, payload)?,
            _ => self.access_memory(index, id, frame, offset, payload)?,
        }
        let Endpoint { qp, responder, .. } = &mut self.qps[index];
        if !frame.has(Flags::LAST) {
            responder.arriving = Some((frame.source, offset + u32::from(frame.len)));
        } else {
            responder.psn = frame.psn.next();
            if receives {
                qp.complete_receive(
                    &mut self.objects,
                    completion(frame),
                    frame.has(Flags::SOLICITED),
                );
                return Ok(());
            }
        }
        self.attention.streaming = true;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn place_send(
        &mut self,
        index: QpIndex,
        frame: &Frame,
        offset: u32,
        payload: Span<'_>,
    ) -> Result<(), Rejection> {
        let (qp, keys) = (&self.qps[index].qp, &mut self.objects.keys);
        if u64::from(frame.total) > qp.receive.room {
            let reason = format!(
                "the message has {} bytes, but the receive has room for {}",
                frame.total, qp.receive.room
            );
            return Err(self.spoil_receive(
                index,
                Status::LocalLength,
                Status::RemoteInvalidRequest,
                reason,
            ));
        }
        let pd = self.objects.receive_queues[qp.parts.receive_queue].pd;
        if let Err(denial) = keys.scatter(pd, &qp.receive.sges, offset as usize, payload) {
            let reason = format!("the receive's {denial}");
            return Err(self.spoil_receive(
                index,
                Status::LocalProtection,
                Status::RemoteOperation,
                reason,
            ));
        }
        if frame.has(Flags::INVALIDATE | Flags::LAST) {
            if let Err(error) = keys.invalidate(qp.parts.pd, qp.parts.number, Key(frame.extra)) {
                let status = Status::RemoteInvalidRequest;
                return Err(self.spoil_receive(index, status, status, error.to_string()));
            }
            self.publish_key(KeyIndex::of(Key(frame.extra)));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn access_memory(
        &mut self,
        index: QpIndex,
        id: PeerId,
        frame: &Frame,
        offset: u32,
        payload: Span<'_>,
    ) -> Result<(), Rejection> {
        let asked = asked(&self.qps[index].qp, frame);
        match self.touch_memory(index, frame, asked, offset, payload) {
            Ok(Some(content)) if frame.op.fetches() => {
                self.reply(id, frame.reply(Op::Answer), content);
            }
            Ok(Some(_)) => {}
            Ok(None) => {
                let reason = format!(
                    "an atomic needs an address that is aligned to 8 bytes, not {:#x}",
                    frame.address
                );
                return Err(self.spoil(
                    index,
                    EventKind::QpRequestError,
                    Status::RemoteInvalidRequest,
                    reason,
                ));
            }
            Err(denial) => {
                return Err(self.spoil(
                    index,
                    EventKind::QpAccessError,
                    Status::RemoteAccess,
                    denial.to_string(),
                ));
            }
        }
        if let Some(segment) = self.objects.keys.grant(asked.key).and_then(|grant| grant.segment)
            && frame.has(Flags::FIRST)
            && frame.total != 0
        {
            self.offer_segment(id, segment);
        }
        Ok(())
    }

    /// Returns what to answer, or `None` for an atomic that is not aligned.
    #[inline(always)]
    fn touch_memory(
        &self,
        qp: QpIndex,
        frame: &Frame,
        asked: Use,
        offset: u32,
        payload: Span<'_>,
    ) -> Result<Option<Content>, Denial> {
        // A request for no bytes may name any key.
        if frame.total == 0 {
            return Ok(Some(Content::Nothing));
        }
        let place = self.objects.keys.resolve(asked)?;
        match frame.op {
            Op::Read => return Ok(Some(Content::Memory { qp, asked, offset: 0 })),
            Op::Write if frame.has(Flags::LAST) => {
                place.part(offset as usize, payload.len()).write_in_order(payload)?;
            }
            Op::Write => place.part(offset as usize, payload.len()).write(payload)?,
            atomic => {
                let word = place.word()?.filter(|_| frame.address.is_multiple_of(8));
                let operands = zerocopy::transmute!(payload.to_array::<16>());
                return Ok(word.map(|word| Content::Value(atomic.apply(word, operands))));
            }
        }
        Ok(Some(Content::Nothing))
    }

    #[cold]
    fn establish(&mut self, index: QpIndex) {
        let qp = &mut self.qps[index].qp;
        qp.established = true;
        if qp.state() == QpState::Rtr {
            qp.raise(EventKind::Established);
            self.publish_qp(index);
        }
    }

    #[cold]
    fn refuse_operation(&mut self, index: QpIndex, frame: &Frame) -> Rejection {
        let (attributes, need) = (&self.qps[index].qp.attributes, frame.op.need());
        let reason = match attributes.access.contains(need) {
            true => "its max_dest_rd_atomic is 0, so it serves no reads or atomics".into(),
            false => format!("its qp_access_flags lack {need}"),
        };
        self.spoil(index, EventKind::QpRequestError, Status::RemoteInvalidRequest, reason)
    }

    /// Fails a reliable connection for a peer's bad request. Any other queue pair only drops it.
    #[cold]
    fn spoil(
        &mut self,
        index: QpIndex,
        event: EventKind,
        status: Status,
        reason: String,
    ) -> Rejection {
        let qp = &self.qps[index].qp;
        match qp.parts.kind {
            QpType::Srd => {}
            kind if kind.is_reliable() => self.fail(index, event, reason.clone()),
            _ => log::warn!("QP {}: a peer's write was dropped: {reason}", qp.parts.number),
        }
        Rejection::fatal(status, reason)
    }

    #[cold]
    fn spoil_receive(
        &mut self,
        index: QpIndex,
        status: Status,
        reported: Status,
        reason: String,
    ) -> Rejection {
        let rejection = Rejection::fatal(reported, &reason);
        self.fail_receive(index, Failure { status, reason });
        rejection
    }

    /// A NAK for a message's first piece stops the requester early. One for its last keeps the
    /// cursor from acknowledging it. The pieces between need none, unless they are what failed.
    #[cold]
    fn reject(&mut self, id: PeerId, frame: &Frame, rejection: Rejection) {
        if !frame.has(Flags::RELIABLE) {
            log::info!(
                "a message from QP {} was dropped: {}",
                frame.source,
                rejection.explain(frame.destination, frame.psn)
            );
        } else if frame.flags.intersects(Flags::FIRST | Flags::LAST)
            || matches!(rejection, Rejection::Fatal(_))
        {
            let source = if frame.target.0 == 0 { frame.destination } else { frame.target };
            self.reply(id, Frame { source, ..frame.reply(Op::Nak) }, Content::Nak(rejection));
        }
    }
}

impl Endpoint {
    /// Checks that `frame` is next on this connection, and returns its offset in its message.
    #[inline(always)]
    fn admit(&mut self, frame: &Frame) -> Result<u32, Rejection> {
        let Self { qp, responder, astray, .. } = self;
        let kind = match (frame.has(Flags::RELIABLE), frame.target.0) {
            (false, _) => QpType::Uc,
            (true, 0) => QpType::Rc,
            (true, _) => QpType::XrcRecv,
        };
        if qp.parts.kind != kind {
            return Err(Rejection::Kind(qp.parts.kind));
        }
        if !qp.state().receives() {
            return Err(Rejection::State(qp.state()));
        }
        if kind.is_reliable() {
            if qp.attributes.peer != frame.source {
                return Err(Rejection::Peer(qp.attributes.peer));
            }
            if astray.is_some() {
                return Err(Rejection::Astray);
            }
            if responder.psn != frame.psn {
                return Err(Rejection::Sequence(responder.psn));
            }
        }
        let offset = match responder.arriving.take() {
            _ if frame.has(Flags::FIRST) => 0,
            Some((source, offset)) if source == frame.source => offset,
            // It has been reset since the message began.
            _ => return Err(Rejection::State(QpState::Reset)),
        };
        Ok(offset)
    }
}

#[inline(always)]
fn asked(qp: &Qp, frame: &Frame) -> Use {
    let (key, address, length) = (frame.rkey(), frame.address, frame.total.into());
    Use { key, address, length, need: frame.op.need(), pd: qp.parts.pd, via: Some(qp.parts.number) }
}

/// The completion of the receive that a message has taken.
#[inline(always)]
pub(super) fn completion(frame: &Frame) -> Completion {
    let mut flags = CompletionFlags::empty();
    flags.set(CompletionFlags::WITH_IMM, frame.has(Flags::IMMEDIATE));
    flags.set(CompletionFlags::WITH_INV, frame.has(Flags::INVALIDATE));
    flags.set(CompletionFlags::GRH, frame.has(Flags::ROUTED));
    let opcode = if frame.op == Op::Write {
        CompletionOpcode::RecvWriteImmediate
    } else {
        CompletionOpcode::Recv
    };
    Completion {
        length: frame.total,
        extra: frame.extra,
        source_qp: frame.source,
        opcode,
        flags,
        ..Completion::default()
    }
}
