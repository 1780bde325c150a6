//! The QPs that are connected to other hosts by RoCE, and when each gets to run its protocol.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::mem;

use adverb_sys::clock::clock;
use adverb_sys::span::Span;
use adverb_verbs::Gid;
use adverb_wire::roce::{Flow, Op, Packet, Place};

use super::Context;
use super::lone_write::LoneWrite;
use super::outbox::Outbox;
use super::roce::service::Service;
use super::roce::{Connection, Dropped, Path, QpContext, Wire};
use crate::objects::qp::{Qp, QpIndex};
use crate::objects::table::Store;

/// How long a full socket is left before it is tried again, in nanoseconds, unless the program polls.
const LINK_PAUSE: u64 = 250_000;
/// Idle paths are kept for what they have measured, until there are this many.
const PATHS_KEPT: usize = 1024;

pub struct Remotes {
    pub outbox: Outbox,
    all: Store<QpIndex, Box<Remote>>,
    /// Those that may have something to send.
    due: Vec<QpIndex>,
    timers: BinaryHeap<Reverse<(u64, QpIndex)>>,
    paths: BTreeMap<Gid, Path>,
    /// How many paths there may be before the idle ones go.
    most_paths: usize,
    /// The hosts whose paths have room for a QP that waits.
    freed: Vec<Gid>,
}

/// A QP's connection with another host.
struct Remote {
    connection: Connection,
    service: Box<dyn Service>,
    flow: Flow,
    /// When its entry among the timers is due.
    alarm: u64,
    /// Whether it is in the list of those that are due.
    is_due: bool,
    /// Whether a message has come that its program may be about to reply to.
    has_message: bool,
    /// Whether its program replied to the last message.
    tends_to_reply: bool,
    lone_write: LoneWrite,
    /// Whether it has sent an RNR NAK since it last got a receive.
    is_starved: bool,
}

impl Remotes {
    pub fn new(outbox: Outbox) -> Self {
        let (all, (due, timers, paths, freed)) = (Store::new("connection"), Default::default());
        Self { outbox, all, due, timers, paths, most_paths: PATHS_KEPT, freed }
    }

    /// Gives a QP a connection along `flow`, or moves the one that it has.
    pub fn connect(&mut self, qp: &mut Qp, service: Box<dyn Service>, flow: Flow) {
        let flow = if qp.parts.kind.is_reliable() { flow.with_ecn() } else { flow };
        if self.paths.len() >= self.most_paths {
            self.paths.retain(|_, path| !path.is_idle());
            self.most_paths = PATHS_KEPT.max(2 * self.paths.len());
        }
        self.leave_path(qp.parts.index);
        if let Some(remote) = self.all.find_mut(qp.parts.index) {
            remote.flow = flow;
            return;
        }
        let remote = Remote {
            connection: Connection::new(qp),
            service,
            flow,
            alarm: u64::MAX,
            is_due: false,
            has_message: false,
            tends_to_reply: false,
            lone_write: LoneWrite::default(),
            is_starved: false,
        };
        qp.is_remote = true;
        self.all.put(qp.parts.index, qp.parts.owner, Box::new(remote));
    }

    /// Ends a connection at its program's wish.
    pub fn close(&mut self, cx: &mut Context<'_>, index: QpIndex) {
        self.run(cx, index, clock(), |connection, cx, _| connection.responder.send_last_ack(cx));
        self.disconnect(cx.qps.qp(index));
        self.flush(cx);
    }

    fn disconnect(&mut self, qp: &mut Qp) {
        qp.is_remote = false;
        self.leave_path(qp.parts.index);
        drop(self.all.take(qp.parts.owner, qp.parts.index));
    }

    /// Starts a transient connection's requests, and returns whether it goes on.
    pub fn start(&mut self, cx: &mut Context<'_>, index: QpIndex) -> bool {
        self.run(cx, index, clock(), |connection, cx, path| {
            connection.requester.transmit(cx, path);
        });
        let goes_on = !self.end_if_over(cx.qps.qp(index));
        if goes_on && self.outbox.is_full(&self.all[index].flow) {
            self.mark_due(index);
        }
        self.flush(cx);
        goes_on
    }

    /// Starts the requests that a program has posted.
    pub fn transmit(&mut self, cx: &mut Context<'_>, index: QpIndex) {
        let (remote, now) = (&mut self.all[index], clock());
        remote.tends_to_reply |= mem::take(&mut remote.has_message);
        remote.lone_write.note_post(now);
        self.send(cx, index, now, true);
        self.flush(cx);
    }

    /// Tells the peer of a starved QP that there is a receive.
    pub fn receive_posted(&mut self, cx: &mut Context<'_>, index: QpIndex) {
        if self.all.find_mut(index).is_some_and(|remote| mem::take(&mut remote.is_starved)) {
            self.run(cx, index, clock(), |connection, cx, _| connection.responder.send_credit(cx));
            self.flush(cx);
        }
    }

    /// Takes a packet for a connection. [`send_due`](Self::send_due) sends what follows from it.
    pub fn receive(
        &mut self,
        cx: &mut Context<'_>,
        flow: &Flow,
        packet: &Packet,
        payload: Span<'_>,
        now: u64,
    ) -> Result<(), Dropped> {
        let index = cx.qps.index_of(packet.destination);
        let index = index.filter(|&it| self.all.find(it).is_some()).ok_or(Dropped::Unexpected)?;
        let taken = self.run(cx, index, now, |connection, cx, path| {
            connection.receive(cx, path, flow, packet, payload)
        });
        self.mark_due(index);
        let remote = &mut self.all[index];
        if !packet.op.is_request() {
            let is_idle = cx.qps.qp(index).sq.is_idle();
            cx.effects.streaming |= !is_idle;
            cx.effects.answered |= is_idle;
            return taken;
        }
        let is_write = (packet.op, packet.place) == (Op::Write, Place::Only);
        remote.lone_write.note_request(is_write && !packet.completes_receive(), now);
        if remote.connection.responder.owes_rnr_nak() {
            if !mem::replace(&mut remote.is_starved, true) {
                cx.effects.starved.push(index);
            }
        } else if packet.completes_receive() {
            remote.has_message = true;
        } else {
            cx.effects.one_sided = Some(packet.place.is_last());
        }
        taken
    }

    /// If `may_delay`, an ACK waits to share a batch with the program's reply, which halves the
    /// system calls of a ping-pong. That of a [`LoneWrite`] may wait in any case.
    ///
    /// Returns whether any ACK waits.
    pub fn send_due(&mut self, cx: &mut Context<'_>, may_delay: bool) -> bool {
        self.outbox.catch_up();
        let (count, mut has_delayed) = (self.due.len(), false);
        let now = if count == 0 { 0 } else { clock() };
        for at in 0..count {
            let index = self.due[at];
            let Some(remote) = self.all.find_mut(index) else { continue };
            remote.is_due = false;
            if !may_delay && mem::take(&mut remote.has_message) {
                remote.tends_to_reply = false;
            }
            let reply_due = remote.lone_write.reply_due(now);
            reply_due.inspect(|&due| cx.effects.set_alarm(due));
            let delays = remote.has_message && remote.tends_to_reply || reply_due.is_some();
            if remote.has_message || delays {
                self.mark_due(index);
            }
            has_delayed |= delays;
            self.send(cx, index, now, !delays);
        }
        self.due.drain(..count);
        self.flush(cx);
        has_delayed
    }

    /// Runs the timers that are due by `now`, and sets the alarm for the rest.
    pub fn expire(&mut self, cx: &mut Context<'_>, now: u64) {
        while let Some(&Reverse((due, index))) = self.timers.peek() {
            if due > now {
                cx.effects.set_alarm(due);
                break;
            }
            self.timers.pop();
            if let Some(remote) = self.all.find_mut(index).filter(|it| it.alarm == due) {
                remote.alarm = u64::MAX;
                let now = clock();
                self.run(cx, index, now, |connection, cx, path| {
                    connection.requester.expire(cx, path);
                });
                self.send(cx, index, now, false);
            }
        }
        self.flush(cx);
    }

    /// Gives the room that has been freed on each path to the QPs that wait, and sends all that has
    /// been gathered.
    pub fn flush(&mut self, cx: &mut Context<'_>) {
        while let Some(host) = self.freed.pop() {
            while let Some(index) = self.paths.get_mut(&host).and_then(Path::next_turn) {
                if self.all.find(index).is_some() {
                    self.send(cx, index, clock(), false);
                }
            }
        }
        self.outbox.flush();
        if self.outbox.is_behind() {
            cx.effects.set_alarm(clock() + LINK_PAUSE);
        }
    }

    fn leave_path(&mut self, index: QpIndex) {
        if let Some(Remote { connection, flow, .. }) = self.all.find_mut(index).map(Box::as_mut)
            && let Some(path) = self.paths.get_mut(&flow.destination)
        {
            connection.requester.leave(path);
            self.freed.extend(path.has_turn_to_give().then_some(flow.destination));
        }
    }

    /// Ends a transient connection that has nothing left to do, and returns whether it did.
    fn end_if_over(&mut self, qp: &mut Qp) -> bool {
        let Remote { service, connection, .. } = &*self.all[qp.parts.index];
        let is_over = service.is_transient() && connection.requester.is_over(qp);
        if is_over {
            self.disconnect(qp);
        }
        is_over
    }

    /// Runs a step of a QP's protocol.
    fn run<T>(
        &mut self,
        cx: &mut Context<'_>,
        index: QpIndex,
        now: u64,
        step: impl FnOnce(&mut Connection, &mut QpContext<'_, Outbox>, &mut Path) -> T,
    ) -> T {
        let (Remote { connection, service, flow, alarm, .. }, qp) =
            (&mut *self.all[index], cx.qps.qp(index));
        let (state, objects, wire) = (qp.state(), &mut *cx.objects, &mut self.outbox);
        let (service, flow, host) = (&**service, *flow, flow.destination);
        let path = self.paths.entry(host).or_insert_with(Path::new);
        let qp_context = &mut QpContext { qp, objects, wire, service, flow, now };
        let result = step(connection, qp_context, path);
        if let Some(due) = connection.requester.deadline(qp, path).filter(|due| due < alarm) {
            *alarm = due;
            self.timers.push(Reverse((due, index)));
            cx.effects.set_alarm(due);
        }
        if path.has_turn_to_give() && self.freed.last() != Some(&host) {
            self.freed.push(host);
        }
        if qp.state() != state {
            cx.effects.halted.push(index);
        }
        result
    }

    /// Sends a QP's requests, and if `responds`, what its responder owes.
    fn send(&mut self, cx: &mut Context<'_>, index: QpIndex, now: u64, responds: bool) {
        let (owes, is_full) = self.run(cx, index, now, |connection, cx, path| {
            connection.requester.transmit(cx, path);
            if responds {
                connection.responder.reply(cx);
            }
            (responds && connection.responder.owes(), cx.wire.is_full(&cx.flow))
        });
        if owes || is_full {
            self.mark_due(index);
        }
        if owes && !is_full {
            cx.effects.streaming = true;
            cx.effects.set_alarm(now);
        }
        if self.end_if_over(cx.qps.qp(index)) {
            cx.effects.released.push(index);
        }
    }

    fn mark_due(&mut self, index: QpIndex) {
        if !mem::replace(&mut self.all[index].is_due, true) {
            self.due.push(index);
        }
    }
}
