//! A transport that this one has a pair of rings with. It may be its own peer.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use adverb_sys::clock::clock;
use adverb_sys::part::Part;
use adverb_sys::span::Span;
use adverb_verbs::{CqId, QpNumber};

use super::choice::{Choice, Way};
use super::dynamic::Connection;
use super::exports::{Admission, Revoked, Subject};
use super::frame::{Frame, Op};
use super::message::Message;
use super::overflow::Overflow;
use super::peer_memory::PeerMemory;
use super::rendezvous::{Incoming, LONG, Outgoing};
use super::replies::{Content, Reply};
use super::ring::{Consumer, Producer};
use super::scalable::Flow;
use super::transport::Setup;
use crate::fabric::Address;
use crate::fabric::board::Seat;
use crate::fabric::doorbell::{Answered, Doorbell, Progress};
use crate::limits::REPLY_TIME;
use crate::links::{Enclosure, ProcessLink};
use crate::objects::fifo::Fifo;
use crate::objects::grant::SegmentId;
use crate::objects::keys::Keys;
use crate::objects::qp::QpIndex;
use crate::objects::revocation::Revocation;
use crate::port::PortId;

/// The polls after which a peer that has not moved is nudged. Having needed that, it is nudged
/// early for a while.
const NUDGE_AFTER: u32 = 1024;
const EARLY_NUDGE_AFTER: u32 = 128;
const EARLY_NUDGES: u8 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerId(pub u16);

pub struct Peer {
    pub link: Arc<ProcessLink>,
    pub address: Address,
    /// The port that it serves.
    pub port: PortId,
    /// How completions name that port as a datagram's [source](crate::Source).
    pub source_host: u16,
    /// The slot of this side's transport.
    own_slot: u8,
    seat: Part<Seat>,
    doorbell: Part<Doorbell>,
    answered: Answered,
    /// Whether polls pass it by until it rings, and otherwise how many rings they have looked at
    /// since it last had anything.
    pub(super) is_parked: bool,
    pub(super) idle_looks: u32,
    /// Whether it is gone. What it left in its ring is still delivered.
    pub departed: bool,
    /// If it has news that it may need waking for, the next peer that has.
    pub(super) dirty: Option<Option<PeerId>>,

    pub outbound: Producer,
    /// The reliable messages in `outbound`, oldest first.
    pub unacknowledged: Fifo<Sent>,
    /// What its last frame acknowledged.
    pub acknowledged: u32,
    pub naks_received: u32,
    /// Queue pairs that wait for room in `outbound`.
    pub blocked: VecDeque<QpIndex>,
    /// Replies that wait for room, in the order of their requests.
    pub replies: VecDeque<Reply>,
    pub overflow: Overflow,
    /// Whether the replies had the last turn at that room.
    pub replied_last: bool,
    /// The polls for which `outbound` has not moved.
    pub waited: u32,
    /// How many such polls pass before its cursor is read.
    pub patience: u32,
    /// What [`consumed`](Self::consumed) was as its latest write that takes no receive ended.
    pub last_write: u32,
    /// See [`expect_write`](Self::expect_write).
    pub write_due: Option<u64>,
    early_nudges: u8,

    /// It has none until it has sent its own ring.
    pub inbound: Option<Consumer>,
    pub naks_raised: u32,
    /// Until when the oldest frame of `inbound` waits for a receive.
    pub stall: Option<u64>,
    /// By the queue pair that sends the scalable datagrams.
    pub flows: HashMap<QpNumber, Flow>,
    /// The latest connection of each of its DCIs.
    pub connections: HashMap<QpNumber, Connection>,

    /// How the messages travel that could go by rendezvous, and those that only the ring can carry.
    pub long_way: Choice<3>,
    pub ring_way: Choice<2>,
    /// Whether it shares the copying of long one-sided requests between memory that both have mapped.
    pub mapped_way: Choice<2>,
    /// The rendezvous in `outbound`, and in `inbound`.
    pub outgoing: Outgoing,
    pub incoming: Incoming,
    /// What it has opened to this side, and this side to it.
    pub memory: PeerMemory,
    pub admission: Admission,
}

/// A message that has been written whole.
#[derive(Clone, Copy, Default)]
pub struct Sent {
    /// The position in the ring after its last frame.
    pub end: u32,
    pub qp: QpIndex,
    pub epoch: u16,
    /// The position in the send queue after its request.
    pub next: u32,
}

impl Peer {
    pub fn new(
        setup: &Setup,
        link: Arc<ProcessLink>,
        slot: u8,
        outbound: Producer,
        memory: PeerMemory,
    ) -> Self {
        let address = Address { node: link.node, slot };
        let seat = Part::of(&setup.fabric, |fabric| fabric.board.seat(link.node));
        let port = seat.slot(slot).port().unwrap_or_default();
        Self {
            address,
            port,
            source_host: setup.source_host(port),
            link,
            own_slot: setup.slot,
            seat,
            doorbell: setup.fabric.doorbell(address),
            answered: Answered::default(),
            is_parked: false,
            idle_looks: 0,
            departed: false,
            dirty: None,
            outbound,
            unacknowledged: Fifo::new(),
            acknowledged: 0,
            naks_received: 0,
            blocked: VecDeque::new(),
            replies: VecDeque::new(),
            overflow: Overflow::default(),
            replied_last: false,
            waited: 0,
            early_nudges: 0,
            patience: 0,
            last_write: 0,
            write_due: None,
            inbound: None,
            naks_raised: 0,
            stall: None,
            flows: HashMap::new(),
            connections: HashMap::new(),
            long_way: Choice::new([Way::Rendezvous, Way::Cached, Way::Streamed], setup.data_path),
            ring_way: Choice::new([Way::Cached, Way::Streamed], setup.data_path),
            mapped_way: Choice::new([Way::Direct, Way::Rendezvous], setup.data_path),
            outgoing: Outgoing::default(),
            incoming: Incoming::default(),
            memory,
            admission: Admission::default(),
        }
    }

    pub fn send(&self, message: &Message, enclosures: Vec<Enclosure>) {
        message.send(&self.link, self.own_slot, self.address.slot, enclosures);
    }

    /// Lets it map a segment, if it is invited and has not been offered that.
    #[inline]
    pub fn offer(&mut self, id: SegmentId, keys: &Keys) {
        if let Some((message, files)) = self.admission.offer(id, keys, &self.link) {
            self.send(&message, files);
        }
    }

    /// Queues a reply to the oldest frame of its ring.
    #[inline]
    pub(super) fn reply(&mut self, frame: Frame, content: Content) {
        if !self.departed {
            self.naks_raised =
                self.naks_raised.wrapping_add(matches!(content, Content::Nak(_)).into());
            self.replies.push_back(Reply { frame, position: self.consumed(), content });
        }
    }

    /// The room in the ring for a datagram, unless it would overtake others there.
    #[inline(always)]
    pub(super) fn datagram_room(&self, len: usize) -> Option<Span<'_>> {
        self.outbound.reserve(len).filter(|_| self.overflow.is_empty())
    }

    /// Ends any rendezvous that depends on what is `revoked`, and interrupts any access that does.
    /// Completions of `cqs` give that memory back.
    pub fn revoke(
        &mut self,
        revoked: Revoked,
        cqs: Option<[CqId; 2]>,
        revocation: &mut Revocation,
    ) {
        let Some(accessor) = &self.admission.accessor else { return };
        let ends_rendezvous =
            self.outgoing.revoke(&self.outbound, revoked) | self.incoming.revoke(revoked);
        let is_withdrawn = |subject| match Subject(subject) {
            Subject::RENDEZVOUS => ends_rendezvous,
            direct => direct.names(revoked),
        };
        revocation.interrupt(accessor, is_withdrawn, cqs);
    }

    /// Whether a message from memory in `segment`, if that has one, is worth a rendezvous. It must be
    /// long, unless the peer needs no system call and the message no reply.
    #[inline]
    pub fn suits_rendezvous(&self, frame: &Frame, segment: Option<SegmentId>) -> bool {
        match frame.total {
            LONG.. => self.memory.is_attached() || segment.is_some() && self.admission.is_invited(),
            _ => frame.op != Op::Read && segment.is_some_and(|id| self.admission.has_mapped(id)),
        }
    }

    /// Lets go of its memory, opens no more to it, and has it do the same. It keeps its rings.
    pub fn estrange(&mut self) {
        if self.admission.close() {
            self.memory.close();
            self.send(&Message::Estranged, Vec::new());
        }
    }

    /// Forgets all that was on its way there.
    pub fn depart(&mut self) {
        (self.departed, self.outgoing, self.incoming) =
            (true, Outgoing::default(), Incoming::default());
        self.memory.close();
        self.replies.clear();
        self.blocked.clear();
        self.unacknowledged.truncate(0);
    }

    /// Whether its process is alive. It costs no system call.
    #[inline]
    pub fn is_alive(&self) -> bool {
        self.seat.is_held_by(self.address.node)
    }

    /// Whether its service thread is spinning for it.
    #[inline]
    pub fn is_served(&self) -> bool {
        self.doorbell.shows(Progress::Served)
    }

    /// Whether its program or its service thread is looking at its rings.
    pub fn is_awake(&self) -> bool {
        !self.doorbell.shows(Progress::Asleep)
    }

    /// Sees that it learns of what has been written for it.
    #[inline]
    pub fn ring_doorbell(&mut self) {
        // Until its ring has come, its service thread has yet to look for the first time.
        if self.inbound.is_some() && self.doorbell.ring(self.outbound.parking(), &mut self.answered)
        {
            self.wake();
        }
    }

    /// Wakes its service thread.
    #[cold]
    fn wake(&self) {
        self.doorbell.call();
        self.link.wake();
    }

    /// How many of its frames this process has finished with.
    #[inline(always)]
    pub fn consumed(&self) -> u32 {
        self.inbound.as_ref().map_or(0, Consumer::consumed)
    }

    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.inbound.as_ref().is_some_and(|inbound| !inbound.is_empty())
    }

    /// Whether this process waits for it to consume something.
    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        self.outbound.freed() != self.outbound.written() || !self.unacknowledged.is_empty()
    }

    /// If its last frame was a write that the program can see only by watching its memory, leaves its
    /// cursor unread for a while. The program's reply then completes with the peer's next write, so
    /// the program's own poll takes that, and no service thread has to wake.
    #[cold]
    pub fn expect_write(&mut self) {
        let is_last = self.last_write.wrapping_add(1) == self.consumed();
        self.write_due = is_last.then(|| clock() + REPLY_TIME);
    }

    /// Until when its cursor stays unread, if it still does.
    #[inline(always)]
    pub fn write_due(&mut self) -> Option<u64> {
        self.write_due.take_if(|due| clock() >= *due);
        self.write_due
    }

    /// Counts a poll in which it has not moved. In time its program is taken not to be polling.
    #[inline(always)]
    pub fn wait(&mut self) {
        self.waited = self.waited.saturating_add(1);
        match (self.waited, self.early_nudges) {
            (NUDGE_AFTER, _) => self.nudge(EARLY_NUDGES),
            (EARLY_NUDGE_AFTER, left @ 1..) => self.nudge(left - 1),
            _ => {}
        }
    }

    #[cold]
    fn nudge(&mut self, early_nudges: u8) {
        self.early_nudges = early_nudges;
        if !self.is_served() {
            self.wake();
        }
    }
}
