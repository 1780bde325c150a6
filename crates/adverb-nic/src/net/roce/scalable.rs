//! Scalable reliable datagrams (SRD), as short connections that need no setting up.
//!
//! A [`Run`] is a QP's consecutive requests to one other. Its packets carry its number and
//! count from zero, so a responder needs only to remember each sender's latest. The next run starts
//! when the last has ended, as it does when it has nothing in flight or a request fails.
//!
//! A refusal is final: the responder carries out nothing more of that run, however late a copy
//! comes. So the requests after it can go again in the next, and none takes effect twice.

use std::collections::HashMap;

use adverb_sys::random::random;
use adverb_sys::span::Span;
use adverb_verbs::{
    Failure, Gid, Mtu, Operation, Psn, QKey, QpAttributes, QpNumber, QpType, RNR_RETRY_FOREVER,
    Status,
};
use adverb_wire::roce::{self as wire, Flow, Op, Packet, Syndrome};

use super::service::{Rest, Service};
use super::{Dropped, QpContext, Responder, Wire, after};
use crate::limits::{MAX_SRD_SEND, SRD_RNR_TIMER};
use crate::net::hosts;
use crate::objects::Objects;
use crate::objects::qp::Qp;
use crate::objects::responder::Origin;
use crate::objects::send_queue::SendQueue;

/// The bits of a run's number that count. Those above tell a process from the last that had its
/// QPs' numbers.
const COUNT_BITS: u32 = 40;
/// A sender is forgotten once this many others have come since its last packet, or twice as many.
const SENDERS: usize = 1 << 14;

/// A process's runs, and the senders that it has heard from.
pub struct Runs {
    last: u64,
    /// By host, QP number, and the process that had that.
    recent: HashMap<(Gid, QpNumber, u64), Sender>,
    earlier: HashMap<(Gid, QpNumber, u64), Sender>,
}

/// What one end puts in each packet of a run.
#[derive(Clone, Copy)]
pub struct Run {
    pub number: u64,
    pub peer: QpNumber,
    pub qkey: QKey,
}

/// What a responder remembers of one sender.
pub struct Sender {
    run: u64,
    responder: Responder,
    /// Why the run has ended, if it has.
    refusal: Option<Status>,
    /// The packet that last found no receive, and how often it has come again.
    waits: Option<(Psn, u8)>,
}

/// Gives a QP the attributes that SRD leaves to the device. A silent peer gets two seconds.
pub fn equip(attributes: &mut QpAttributes, path_mtu: Mtu) {
    *attributes = QpAttributes {
        path_mtu,
        timeout: 17,
        retry_count: 3,
        min_rnr_timer: SRD_RNR_TIMER,
        ..*attributes
    };
}

impl Runs {
    pub fn new() -> Self {
        Self { last: random() << COUNT_BITS, recent: HashMap::new(), earlier: HashMap::new() }
    }

    /// A new run, for the next WQE of `qp`.
    pub fn start(&mut self, qp: &Qp) -> Run {
        self.last = self.last.wrapping_add(1);
        Run::starting(self.last, qp)
    }

    pub fn sender(&mut self, host: Gid, packet: &Packet) -> &mut Sender {
        if self.recent.len() == SENDERS {
            self.earlier = std::mem::take(&mut self.recent);
        }
        let origin = (host, packet.source, packet.run >> COUNT_BITS);
        let recall = || self.earlier.remove(&origin).unwrap_or_else(|| Sender::new(packet.run));
        self.recent.entry(origin).or_insert_with(recall)
    }
}

impl Run {
    /// For the next request of `qp`.
    pub fn starting(number: u64, qp: &Qp) -> Self {
        let (peer, qkey) = qp.sq.next().recipient();
        Self { number, peer, qkey: qkey.or_own(qp.attributes.qkey) }
    }

    /// For the answers to `packet`.
    pub fn answering(packet: &Packet) -> Self {
        Self { number: packet.run, peer: packet.source, qkey: packet.qkey }
    }

    /// The start of a packet from the QP `source`.
    fn headers(self, source: QpNumber, op: Op, psn: Psn) -> Packet {
        let Self { number: run, peer: destination, qkey } = self;
        Packet {
            service: wire::Service::Srd,
            op,
            destination,
            psn,
            qkey,
            source,
            run,
            ..Packet::default()
        }
    }
}

impl Service for Run {
    fn packet(&self, qp: &Qp, op: Op, psn: Psn) -> Packet {
        Packet { rnr_retry: qp.attributes.rnr_retry, ..self.headers(qp.parts.number, op, psn) }
    }

    fn first_psn(&self, _: &Qp) -> Psn {
        Psn(0)
    }

    fn owns(&self, packet: &Packet) -> bool {
        packet.run == self.number
    }

    /// A send that is too long is left to fail at the start of the next run.
    fn may_follow(&self, sq: &SendQueue) -> bool {
        let addressee = |position| (sq.wqe(position).recipient(), sq.path(position));
        let is_send =
            matches!(sq.next().operation, Operation::Send | Operation::SendWithImmediate(_));
        addressee(sq.sent()) == addressee(sq.sent().wrapping_sub(1))
            && !(is_send && sq.next().length > MAX_SRD_SEND.into())
    }

    fn is_transient(&self) -> bool {
        true
    }

    fn requester_counts_rnr(&self) -> bool {
        false
    }

    fn timeout_status(&self) -> Status {
        Status::ResponseTimeout
    }

    /// The rest go again in the next run, unless they may have taken effect.
    fn fail(&self, qp: &mut Qp, objects: &mut Objects, failure: Failure, rest: Rest) {
        let started = qp.sq.in_flight() + u32::from(qp.sq.is_midway());
        for _ in 0..if rest == Rest::Doubtful { started.max(1) } else { 1 } {
            qp.fail_send(objects, failure.clone());
        }
    }

    fn origin(&self, _: &Qp, flow: &Flow) -> Origin {
        Origin { qp: self.peer, host: hosts::number(flow.destination), ..Origin::default() }
    }

    fn reassembly_limit(&self) -> Option<u32> {
        Some(MAX_SRD_SEND)
    }
}

impl Sender {
    pub fn new(run: u64) -> Self {
        Self { run, responder: Responder::new(Psn(0)), refusal: None, waits: None }
    }

    /// Whether `qp` takes this request.
    pub fn is_accepted_by(qp: &Qp, packet: &Packet) -> bool {
        qp.parts.kind == QpType::Srd && qp.state().receives() && qp.attributes.qkey == packet.qkey
    }

    /// Takes a request that the QP [accepts](Self::is_accepted_by), and answers it.
    pub fn take(
        &mut self,
        cx: &mut QpContext<'_, impl Wire>,
        packet: &Packet,
        payload: Span<'_>,
    ) -> Result<(), Dropped> {
        self.follow(packet)?;
        if packet.op != Op::Send
            && self.refusal.is_none()
            && packet.psn == self.responder.expected()
            && let Err(reason) = cx.objects.ahs.check_initiator(cx.qp.parts.pd, cx.flow.destination)
        {
            log::warn!("QP {}: a peer's request was refused: {reason}", cx.qp.parts.number);
            self.refusal = Some(Status::RemoteOperation);
        }
        if self.refusal.is_some() && !self.responder.has_taken(packet.psn) {
            return self.refuse(cx.wire, &cx.flow, packet);
        }
        let taken = self.responder.take(cx, packet, payload);
        let ack = self.responder.ack;
        match ack {
            Some((_, Syndrome::Failed(status))) => self.refusal = Some(status),
            Some((psn, Syndrome::NotReady(_))) if !self.may_wait(psn, packet.rnr_retry) => {
                self.refusal = Some(Status::RnrRetryExceeded);
                self.responder.ack = Some((psn, Syndrome::Failed(Status::RnrRetryExceeded)));
            }
            _ => {}
        }
        self.responder.reply_in_full(cx);
        taken
    }

    /// Answers a request that no QP takes now. One may have before, and its ACK been lost.
    pub fn refuse(
        &mut self,
        wire: &mut impl Wire,
        back: &Flow,
        packet: &Packet,
    ) -> Result<(), Dropped> {
        self.follow(packet)?;
        let expected = self.responder.expected();
        let (psn, syndrome) = match (self.responder.has_taken(packet.psn), packet.op) {
            (true, Op::Read) => return Err(Dropped::Unexpected),
            (true, _) => (after(expected, !0), Syndrome::Ack),
            (false, _) => {
                let status = self.refusal.get_or_insert(Status::RemoteInvalidRdRequest);
                (expected, Syndrome::Failed(*status))
            }
        };
        let answer = Run::answering(packet).headers(packet.destination, Op::Acknowledge, psn);
        wire.send_bytes(back, &Packet { syndrome, ..answer }, &[]);
        Err(Dropped::Unexpected)
    }

    /// Moves on to the run of `packet`, unless that is over.
    fn follow(&mut self, packet: &Packet) -> Result<(), Dropped> {
        if packet.run > self.run {
            *self = Self::new(packet.run);
        }
        if packet.run == self.run { Ok(()) } else { Err(Dropped::Unexpected) }
    }

    /// The responder counts these, since only it knows that no copy of the packet has succeeded.
    fn may_wait(&mut self, psn: Psn, limit: u8) -> bool {
        let same = self.waits.filter(|&(waiting, _)| waiting == psn);
        let retries = same.map_or(0, |(_, retries)| retries.saturating_add(1));
        self.waits = Some((psn, retries));
        limit == RNR_RETRY_FOREVER || retries < limit
    }
}
