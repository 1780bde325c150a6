//! The requester: cutting WQEs into packets, taking their responses, and sending them again.
//!
//! Packets are counted from the connection's first, so that the count never wraps as a PSN does.

use adverb_sys::span::Span;
use adverb_sys::words::WORD;
use adverb_verbs::{
    Destination, Failure, Mtu, Operation, QpState, RNR_RETRY_FOREVER, SendFlags, Statistic, Status,
    rnr_delay,
};
use adverb_wire::Draft;
use adverb_wire::roce::{Op, Packet, Place, Syndrome};

use super::fetches::Fetches;
use super::path::{Path, Share};
use super::service::Rest;
use super::timer::Timer;
use super::window::Window;
use super::{Dropped, QpContext, Wire, after, distance};
use crate::net::payload::gather;
use crate::objects::qp::Qp;
use crate::objects::send_queue::Wqe;
use crate::port::MAX_MESSAGE;

/// The most packets that one request for a read asks for.
const READ_PART: u32 = 64;
/// A long message asks for an acknowledgement this often.
const ACK_EVERY: u64 = 32;

pub struct Requester {
    /// The first packet that is not acknowledged.
    oldest: Mark,
    /// The first packet that has never gone.
    front: Mark,
    /// The request and the packet that go next, while those before the front go again.
    again: Option<(u32, Mark)>,
    fetches: Fetches,
    pub(super) window: Window,
    share: Share,
    timer: Timer,
    /// After a timeout one packet goes, to learn whether the rest were lost or only slow.
    probing: bool,
    /// When it last went back for a loss.
    recovered_at: u64,
    /// When its window last shrank for a router's mark.
    marked_at: u64,
    /// When its wait for the peer to post a receive ends.
    pub(super) paused_until: Option<u64>,
    rnr_tries: u8,
    /// Whether a request has failed, which ends a transient connection.
    failed: bool,
}

/// What the path lets one call of [`Requester::transmit`] send.
struct Allowance {
    packets: u32,
    /// Whether a packet had to wait for want of more.
    ran_out: bool,
}

/// A packet, and the first of its request.
#[derive(Clone, Copy, Default)]
struct Mark {
    start: u64,
    packet: u64,
}

impl Mark {
    /// Its place in its request.
    fn index(self) -> u32 {
        (self.packet - self.start) as u32
    }

    /// Moves on, and returns whether that ends its request, which has `total` packets.
    fn advance(&mut self, packets: u32, total: u32) -> bool {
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
            fetches: Fetches::default(),
            window: Window::of_qp(mtu),
            share: Share::default(),
            timer: Timer::default(),
            probing: false,
            recovered_at: 0,
            marked_at: 0,
            paused_until: None,
            rnr_tries: 0,
            failed: false,
        }
    }

    /// Sends all that may go now.
    pub fn transmit(&mut self, cx: &mut QpContext<'_, impl Wire>, path: &mut Path) {
        let (index, is_reliable) = (cx.qp.parts.index, cx.qp.parts.kind.is_reliable());
        let packets = if is_reliable { path.allowance(index, &mut self.share) } else { u32::MAX };
        let allowance =
            &mut Allowance { packets: packets.max(self.probing.into()), ran_out: false };
        while self.paused_until.is_none() && is_sending(cx.qp) && !self.failed {
            let position = self.again.map_or(cx.qp.sq.sent(), |(position, _)| position);
            let sent = match self.again {
                Some((position, mark)) => self.send_again(cx, allowance, position, mark),
                None if cx.qp.may_start() && self.may_follow(cx) => self.send_new(cx, allowance),
                None => Ok(false),
            };
            match sent {
                Ok(true) => {}
                // Completions come in order, so a failure recurs when its request is the oldest.
                Err(failure) if position == cx.qp.sq.completed() => {
                    self.fail(cx, *failure, Rest::Doubtful);
                }
                _ => break,
            }
        }
        if allowance.ran_out {
            path.await_turn(index, &mut self.share);
        }
        self.update_share(cx.qp, path);
    }

    /// Whether it has nothing in flight, and has started or can no longer start.
    pub fn is_over(&self, qp: &Qp) -> bool {
        let has_yet_to_start = self.front.packet == 0 && !self.failed && qp.may_start();
        qp.sq.is_idle() && !qp.sq.is_midway() && !(has_yet_to_start && is_sending(qp))
    }

    /// Gives up its share of a path that it will use no more.
    pub fn leave(&mut self, path: &mut Path) {
        path.set_in_flight(&mut std::mem::take(&mut self.share), 0);
    }

    /// A router has marked a packet. Both windows shrink as for a loss, and nothing goes again.
    pub(super) fn note_congestion(&mut self, path: &mut Path, now: u64) {
        if now >= self.marked_at + path.round_trip.mean() {
            self.marked_at = now;
            self.window.shrink();
        }
        path.note_congestion(now);
    }

    /// A QP whose peer stays silent counts for nothing, so that it holds up no other.
    fn update_share(&mut self, qp: &Qp, path: &mut Path) {
        let next = self.again.map_or(self.front, |(_, mark)| mark);
        let packets = match self.probing {
            _ if !is_sending(qp) || self.failed => 0,
            true if self.timer.may_be_queued(&path.round_trip) => return,
            true => 0,
            false => next.packet.saturating_sub(self.oldest.packet),
        };
        path.set_in_flight(&mut self.share, packets as u32);
    }

    #[cold]
    fn fail<W>(&mut self, cx: &mut QpContext<'_, W>, failure: Failure, rest: Rest) {
        cx.service.fail(cx.qp, cx.objects, failure, rest);
        self.front.start = self.front.packet;
        self.fetches = Fetches::default();
        (self.oldest, self.failed) = (self.front, cx.service.is_transient());
    }

    fn send_new(
        &mut self,
        cx: &mut QpContext<'_, impl Wire>,
        allowance: &mut Allowance,
    ) -> Result<bool, Box<Failure>> {
        let wqe = *cx.qp.sq.next();
        if wqe.operation.is_local() {
            cx.qp.run_local(cx.objects)?;
            return Ok(true);
        }
        wqe.check_length(MAX_MESSAGE)?;
        let index = self.front.index();
        let Some(packets) = self.send(cx, allowance, cx.qp.sq.sent(), self.front)? else {
            return Ok(false);
        };
        if self.front.packet == self.oldest.packet {
            self.timer.restart(cx.now);
        }
        self.timer.sent(self.front.packet, cx.now);
        let ended = self.front.advance(packets, psns(cx, &wqe));
        if wqe.needs_resource() {
            self.fetches.add(self.front.packet);
            cx.qp.sq.begin_fetch();
        }
        match ended {
            true => cx.qp.sq.mark_sent(),
            false => cx.qp.sq.advance(bytes_of(cx, &wqe, index, packets).1),
        }
        if !cx.qp.parts.kind.is_reliable() {
            self.oldest = self.front;
            if ended {
                cx.qp.complete_send(cx.objects, Status::Success);
            }
        }
        Ok(true)
    }

    fn send_again(
        &mut self,
        cx: &mut QpContext<'_, impl Wire>,
        allowance: &mut Allowance,
        position: u32,
        mut mark: Mark,
    ) -> Result<bool, Box<Failure>> {
        if mark.packet == self.front.packet {
            self.again = None;
            return Ok(true);
        }
        let Some(packets) = self.send(cx, allowance, position, mark)? else { return Ok(false) };
        if mark.packet == self.oldest.packet {
            self.timer.sent_again(cx.now);
        }
        let wqe = cx.qp.sq.wqe(position);
        if wqe.needs_resource() && packets < self.fetches.longest_repeat(mark.packet) {
            self.fetches.cut(mark.packet + u64::from(packets));
        }
        let ended = mark.advance(packets, psns(cx, wqe));
        self.again = Some((position.wrapping_add(ended.into()), mark));
        Ok(true)
    }

    /// Whether the next WQE may go on this connection now.
    fn may_follow<W>(&self, cx: &QpContext<'_, W>) -> bool {
        self.front.packet == 0 || cx.qp.sq.is_midway() || cx.service.may_follow(&cx.qp.sq)
    }

    /// Sends one packet if the windows allow, and returns how many sequence numbers it takes.
    fn send(
        &self,
        cx: &mut QpContext<'_, impl Wire>,
        allowance: &mut Allowance,
        position: u32,
        mark: Mark,
    ) -> Result<Option<u32>, Box<Failure>> {
        let wqe = *cx.qp.sq.wqe(position);
        let (index, total) = (mark.index(), psns(cx, &wqe));
        let window = if self.probing { 1 } else { self.window.size() };
        let in_flight = (mark.packet - self.oldest.packet) as u32;
        if in_flight != 0 && self.fetches.is_cut() || cx.wire.is_full(&cx.flow) {
            return Ok(None);
        }
        // The fewest packets that are worth asking for, and the most.
        let (least, most) = match wqe.operation {
            Operation::Read(_) if index == 0 && misalignment(cx, &wqe) != 0 => (1, 1),
            Operation::Read(_) if mark.packet == self.front.packet => {
                (1, READ_PART.min(total - index).min(window))
            }
            Operation::Read(_) => match self.fetches.longest_repeat(mark.packet) {
                whole if in_flight == 0 => (1, whole.min(window)),
                whole => (whole, whole),
            },
            _ => (1, 1),
        };
        if in_flight + most > window {
            return Ok(None);
        }
        if allowance.packets == 0 {
            allowance.ran_out = true;
            return Ok(None);
        }
        let packets = allowance.packets.clamp(least, most);
        allowance.packets = allowance.packets.saturating_sub(packets);
        let (mut packet, (offset, len)) =
            (headers(cx, &wqe, mark), bytes_of(cx, &wqe, index, packets));
        if wqe.needs_resource() {
            send_fetch(cx, packet, offset, len);
            return Ok(Some(packets));
        }
        packet = packet.at(Place::new(index == 0, index + 1 == total));
        packet.ack_request &= packet.place.is_last()
            || in_flight + 1 == window
            || allowance.packets == 0
            || mark.packet % ACK_EVERY == ACK_EVERY - 1;
        let QpContext { qp, objects, wire, flow, .. } = cx;
        let fill =
            |draft: &mut Draft<'_>| gather(qp, &objects.keys, position, offset as usize, draft);
        wire.send(flow, &packet, len as usize, fill).map_err(Failure::from)?;
        Ok(Some(packets))
    }

    /// When [`expire`](Self::expire) next has work.
    pub fn deadline(&self, qp: &Qp, path: &Path) -> Option<u64> {
        let is_held_back = self.share.is_held_back() && !self.probing;
        let timeout =
            (!is_held_back).then(|| self.timer.deadline(&qp.attributes, &path.round_trip));
        let waiting = self.oldest.packet != self.front.packet && is_sending(qp);
        self.paused_until.or(timeout).filter(|_| waiting)
    }

    /// Prepares to send again if the deadline has passed, or gives up (section 9.7.6.1.3).
    /// [`transmit`](Self::transmit) must follow.
    pub fn expire<W>(&mut self, cx: &mut QpContext<'_, W>, path: &Path) {
        if self.deadline(cx.qp, path).is_none_or(|deadline| deadline > cx.now) {
            return;
        }
        if self.paused_until.take().is_some() {
            self.timer.restart(cx.now);
        } else if self.timer.try_again(&cx.qp.attributes, cx.now) {
            cx.qp.statistics.count(Statistic::Timeouts);
            self.probing = true;
        } else {
            let problem = "does not answer: check its address, its state, its rq_psn, and that \
                           UDP port 4791 is open both ways";
            let status = cx.service.timeout_status();
            return self.fail(cx, peer_failure(cx, status, problem), Rest::Doubtful);
        }
        self.go_back(cx.qp);
    }

    pub(super) fn take<W>(
        &mut self,
        cx: &mut QpContext<'_, W>,
        path: &mut Path,
        response: &Packet,
        payload: Span<'_>,
    ) -> Result<(), Dropped> {
        let ahead = distance(cx.psn(self.oldest.packet), response.psn);
        let packet = self.oldest.packet + u64::from(ahead);
        let is_ack = (response.op, response.syndrome) == (Op::Acknowledge, Syndrome::Ack);
        if is_ack && after(response.psn, 1) == cx.psn(self.oldest.packet) {
            self.end_pause(cx);
        }
        if !is_sending(cx.qp) || packet >= self.front.packet {
            // An acknowledgement is repeated for each duplicate request.
            return if response.op == Op::Acknowledge { Ok(()) } else { Err(Dropped::Unexpected) };
        }
        let before = self.oldest.packet;
        // Every response acknowledges the requests before its own, but a read or an atomic needs
        // its own response (section 9.7.5.1.2).
        let reached = self.acknowledge(cx, packet + u64::from(is_ack));
        if reached && response.syndrome == Syndrome::Ack && !is_ack {
            self.take_data(cx, response, payload);
        }
        if self.oldest.packet != before {
            self.note_progress(cx, path, response, before);
        }
        // Section 9.7.6.1.2. A missing response is an implied sequence NAK.
        match response.syndrome {
            // The rest of a stream that has a gap keeps coming for a round trip.
            _ if !reached && cx.now < self.recovered_at + path.round_trip.mean() => {}
            _ if !reached => self.recover(cx, path),
            Syndrome::Ack => {}
            Syndrome::Sequence => {
                cx.qp.statistics.count(Statistic::SequenceNaks);
                self.recover(cx, path);
            }
            Syndrome::NotReady(timer) => self.pause(cx, timer),
            Syndrome::Failed(status) => {
                self.fail(cx, peer_failure(cx, status, explain(status)), Rest::Repeatable);
            }
        }
        self.update_share(cx.qp, path);
        Ok(())
    }

    /// Finishes the packets before `end`. Returns false if a response is missing before that.
    fn acknowledge<W>(&mut self, cx: &mut QpContext<'_, W>, end: u64) -> bool {
        while self.oldest.packet < end {
            let wqe = cx.qp.sq.oldest();
            if wqe.needs_resource() {
                return false;
            }
            let total = psns(cx, wqe);
            let packets = (total - self.oldest.index()).min((end - self.oldest.packet) as u32);
            if self.oldest.advance(packets, total) {
                cx.qp.complete_send(cx.objects, Status::Success);
            }
        }
        true
    }

    /// Takes the read response or atomic ACK that is due next.
    fn take_data<W>(&mut self, cx: &mut QpContext<'_, W>, response: &Packet, payload: Span<'_>) {
        let (wqe, mut value) = (cx.qp.sq.oldest(), response.value.to_ne_bytes());
        let (offset, due) = bytes_of(cx, wqe, self.oldest.index(), 1);
        let bytes = match (response.op, wqe.operation) {
            (Op::ReadResponse, Operation::Read(_)) if payload.len() == due as usize => payload,
            (Op::ReadResponse, Operation::AtomicWrite { .. }) => payload.part(0, 0),
            (Op::AtomicAcknowledge, Operation::CompareSwap { .. } | Operation::FetchAdd { .. }) => {
                Span::from(&mut value[..due.min(8) as usize])
            }
            _ => {
                let problem = "gave an answer that does not fit: both ends need the same path_mtu";
                return self.fail(
                    cx,
                    peer_failure(cx, Status::BadResponse, problem),
                    Rest::Doubtful,
                );
            }
        };
        let total = psns(cx, wqe);
        match cx.qp.place_response(cx.objects, offset, bytes) {
            Err(failure) => self.fail(cx, failure, Rest::Repeatable),
            Ok(()) if self.oldest.advance(1, total) => {
                cx.qp.complete_send(cx.objects, Status::Success);
            }
            Ok(()) => {}
        }
    }

    fn note_progress<W>(
        &mut self,
        cx: &mut QpContext<'_, W>,
        path: &mut Path,
        response: &Packet,
        before: u64,
    ) {
        let (end, packets) = (self.oldest.packet, (self.oldest.packet - before) as u32);
        self.timer.acknowledged(end, cx.now, &mut path.round_trip);
        self.window.grow(packets);
        path.note_progress(packets);
        (self.rnr_tries, self.paused_until) = (0, None);
        (0..self.fetches.arrived(end)).for_each(|_| cx.qp.sq.end_fetch());
        let overtaken = self.again.is_some_and(|(_, mark)| mark.packet < end);
        match std::mem::take(&mut self.probing) {
            // This answers more than the probe, so the peer was only slow.
            true if overtaken || !response.place.is_last() => self.again = None,
            true if end != self.front.packet => self.note_loss(path, cx.now),
            false if overtaken => self.go_back(cx.qp),
            _ => {}
        }
    }

    fn recover<W>(&mut self, cx: &QpContext<'_, W>, path: &mut Path) {
        self.recovered_at = cx.now;
        self.timer.forget_backoff();
        self.note_loss(path, cx.now);
        self.go_back(cx.qp);
    }

    fn note_loss(&mut self, path: &mut Path, now: u64) {
        self.window.shrink();
        path.note_congestion(now);
    }

    /// Takes an RNR NAK (section 9.7.5.2.8).
    fn pause<W>(&mut self, cx: &mut QpContext<'_, W>, timer: u8) {
        cx.qp.statistics.count(Statistic::RnrNaks);
        let limit = cx.qp.attributes.rnr_retry;
        if self.paused_until.is_some() {
            return;
        }
        if limit != RNR_RETRY_FOREVER
            && self.rnr_tries >= limit
            && cx.service.requester_counts_rnr()
        {
            let status = Status::RnrRetryExceeded;
            return self.fail(cx, peer_failure(cx, status, explain(status)), Rest::Doubtful);
        }
        self.rnr_tries = self.rnr_tries.saturating_add(1);
        self.paused_until = Some(cx.now + rnr_delay(timer).as_nanos() as u64);
        self.go_back(cx.qp);
    }

    /// The peer may have a receive now. A wait that is cut short counts as no try, and the window
    /// shrinks so that a slow program is not sent all of it for each receive that it posts.
    fn end_pause<W>(&mut self, cx: &QpContext<'_, W>) {
        if cx.service.requester_counts_rnr() && self.paused_until.take().is_some() {
            self.rnr_tries = self.rnr_tries.saturating_sub(1);
            self.timer.restart(cx.now);
            self.window.shrink();
        }
    }

    fn go_back(&mut self, qp: &Qp) {
        self.again = Some((qp.sq.completed(), self.oldest));
        self.timer.forget_sample();
    }
}

/// Sends a read or an atomic. A read is for `len` of its bytes from `offset`.
fn send_fetch(cx: &mut QpContext<'_, impl Wire>, mut packet: Packet, offset: u32, len: u32) {
    if packet.op == Op::AtomicWrite {
        return cx.wire.send_bytes(&cx.flow, &packet, &packet.value.to_ne_bytes());
    }
    packet.remote.address = packet.remote.address.wrapping_add(offset.into());
    cx.wire.send_bytes(&cx.flow, &Packet { length: len, ..packet }, &[]);
}

/// How many PSNs a WQE takes. A read takes one for each packet of its response.
fn psns<W>(cx: &QpContext<'_, W>, wqe: &Wqe) -> u32 {
    match wqe.operation {
        Operation::CompareSwap { .. }
        | Operation::FetchAdd { .. }
        | Operation::AtomicWrite { .. } => 1,
        _ => cx.packets(wqe.length as u32 + misalignment(cx, wqe)),
    }
}

/// The offset and the length of the bytes in some packets of a WQE, from the one at `index` on.
fn bytes_of<W>(cx: &QpContext<'_, W>, wqe: &Wqe, index: u32, packets: u32) -> (u32, u32) {
    let start_of = |index: u32| (index * cx.mtu()).saturating_sub(misalignment(cx, wqe));
    let (start, end) = (start_of(index), start_of(index + packets).min(wqe.length as u32));
    (start, end - start)
}

/// How far into a word a read of several packets starts. Its first packet is that much shorter, and
/// is asked for alone, so that no word is split between two requests.
fn misalignment<W>(cx: &QpContext<'_, W>, wqe: &Wqe) -> u32 {
    match wqe.operation {
        Operation::Read(at) if wqe.length > cx.mtu().into() => (at.address % WORD as u64) as u32,
        _ => 0,
    }
}

/// The headers of a WQE, as if the packet at `mark` were all of it.
fn headers<W>(cx: &QpContext<'_, W>, wqe: &Wqe, mark: Mark) -> Packet {
    let srq = match wqe.destination {
        Destination::Xrc(srq) => srq,
        _ => Default::default(),
    };
    let packet = Packet {
        srq,
        length: wqe.length as u32,
        ack_request: cx.qp.parts.kind.is_reliable(),
        solicited: wqe.flags.contains(SendFlags::SOLICITED) && !wqe.needs_resource(),
        ..cx.packet(Op::Send, cx.psn(mark.packet))
    };
    packet.requesting(&wqe.operation).expect("a connected QP takes no other request")
}

fn is_sending(qp: &Qp) -> bool {
    matches!(qp.state(), QpState::Rts | QpState::Sqd)
}

/// The failure for a problem with the peer.
#[cold]
fn peer_failure<W>(cx: &QpContext<'_, W>, status: Status, problem: &str) -> Failure {
    let (peer, host) = (cx.service.origin(cx.qp, &cx.flow).qp, cx.flow.destination.to_ip());
    Failure { status, reason: format!("the peer's QP {peer} at {host} {problem}") }
}

/// A NAK carries no reason.
fn explain(status: Status) -> &'static str {
    match status {
        Status::RemoteAccess => "refused it: the rkey does not allow that access to that range",
        Status::RemoteInvalidRequest => {
            "refused it: check its qp_access_flags, its path_mtu, its max_dest_rd_atomic or \
             responder_resources, the length of its receive and the alignment of an atomic"
        }
        Status::RemoteInvalidRdRequest => {
            "refused it: it does not exist, is not an SRD QP that is ready, or has another Q_Key"
        }
        Status::RnrRetryExceeded => "has no receive posted",
        _ => "could not carry it out: check the lkey of its receive",
    }
}
