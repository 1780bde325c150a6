//! The processes that this one has links to. It may be its own peer.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::{Index, IndexMut};

use adverb_verbs::QpNumber;
use slab::Slab;

use super::attention::ring;
use super::choice::{Choice, Way};
use super::frame::Frame;
use super::line::Line;
use super::links::Notice;
use super::loans::{Borrowing, Loan};
use super::message::Realm;
use super::protocol::Presence;
use super::reach::Reach;
use super::replies::Reply;
use super::ring::{Consumer, Producer};
use super::scalable::Flow;
use crate::engine::numbers::{BLOCKS, block_of};
use crate::fabric::NodeId;
use crate::objects::fifo::Fifo;
use crate::objects::grant::SegmentId;
use crate::objects::qp::QpIndex;
use crate::objects::receive_queue::Shortage;
use crate::sys::conduit::Conduit;
use crate::sys::fork::PrivateFd;
use crate::sys::lock::Backoff;

/// The polls after which a peer that has not moved is nudged. Having needed that, it is nudged
/// early for a while.
const NUDGE_AFTER: u32 = 1024;
const EARLY_NUDGE_AFTER: u32 = 128;
const EARLY_NUDGES: u8 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerId(pub u16);

pub struct Peer {
    pub node: NodeId,
    pub line: Line,
    /// Whether it is gone. What it left in its ring is still delivered.
    pub departed: bool,
    /// If it has news that it may need waking for, the next peer that has.
    dirty: Option<Option<PeerId>>,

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
    /// Whether the replies had the last turn at that room.
    pub replied_last: bool,
    /// The polls for which `outbound` has not moved.
    pub waited: u32,
    /// How many such polls pass before its cursor is read.
    pub patience: u32,
    early_nudges: u8,

    /// It has none until it has said hello.
    pub inbound: Option<Consumer>,
    pub naks_raised: u32,
    /// Why the oldest frame of `inbound` waits for a receive, and until when.
    pub stall: Option<(Shortage, u64)>,
    /// By the queue pair that sends the scalable datagrams.
    pub flows: HashMap<QpNumber, Flow>,

    /// The way to copy straight to and from it, if both allow that and the kernel does.
    pub conduit: Option<Conduit>,
    /// How messages travel that could be lent, and those that could not.
    pub lending: Choice<3>,
    pub copying: Choice<2>,
    /// The loans in `outbound`, and the licence that they are good under.
    pub loans: VecDeque<Loan>,
    pub licence: u64,
    pub borrowing: Option<Borrowing>,

    /// The way into its memory.
    pub reach: Option<Reach>,
    pub realm: Option<Realm>,
    pub invitation: Invitation,
    pub offered: HashSet<SegmentId>,
}

/// Whether a peer may access this process's memory itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Invitation {
    None,
    /// It may, if it turns out to be of this realm.
    Due,
    Sent,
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
    pub fn new(node: NodeId, outbound: Producer) -> Self {
        outbound.licence().publish([1]);
        Self {
            node,
            line: Line::default(),
            departed: false,
            dirty: None,
            outbound,
            unacknowledged: Fifo::new(),
            acknowledged: 0,
            naks_received: 0,
            blocked: VecDeque::new(),
            replies: VecDeque::new(),
            replied_last: false,
            waited: 0,
            early_nudges: 0,
            patience: 0,
            inbound: None,
            naks_raised: 0,
            stall: None,
            flows: HashMap::new(),
            conduit: None,
            lending: Choice::new([Way::Lent, Way::Cached, Way::Streamed]),
            copying: Choice::new([Way::Cached, Way::Streamed]),
            loans: VecDeque::new(),
            licence: 1,
            borrowing: None,
            reach: None,
            realm: None,
            invitation: Invitation::None,
            offered: HashSet::new(),
        }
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

    /// Returns once the access to this process's memory that it may be making is over.
    pub fn wait_out_mark(&self) {
        self.inbound.as_ref().inspect(|inbound| inbound.mark().wait_out(self.waiter()));
    }

    /// A function that waits a moment for it, and returns false if it has died.
    pub fn waiter(&self) -> impl FnMut() -> bool {
        let mut backoff = Backoff::default();
        move || {
            backoff.pause();
            !(backoff.is_sleeping() && self.line.has_hung_up())
        }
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

    /// Wakes its service thread.
    #[cold]
    fn nudge(&mut self, early_nudges: u8) {
        self.early_nudges = early_nudges;
        if let Some(bell) = &self.line.bell
            && !self.outbound.bell().shows(Presence::Serving)
        {
            ring(bell);
        }
    }
}

pub struct Peers {
    slab: Slab<Peer>,
    ids: Vec<PeerId>,
    by_node: HashMap<NodeId, PeerId>,
    /// For each block of queue numbers, one more than its owner's id, or zero.
    routes: Box<[u16; BLOCKS]>,
    /// The first of those that have news. Each names the next.
    dirty: Option<PeerId>,
    /// Accepted sockets that have not yet said hello.
    pub(super) strangers: Vec<PrivateFd>,
    /// This process's own.
    pub(super) realm: Option<Realm>,
    /// For the service thread to deliver.
    pub notices: Vec<Notice>,
}

impl Peers {
    pub fn new() -> Self {
        Self {
            slab: Slab::new(),
            ids: Vec::new(),
            by_node: HashMap::new(),
            routes: vec![0; BLOCKS].try_into().expect("it has that length"),
            dirty: None,
            strangers: Vec::new(),
            realm: Realm::current(),
            notices: Vec::new(),
        }
    }

    /// The id that the next peer will take.
    pub(super) fn vacancy(&self) -> PeerId {
        PeerId(self.slab.vacant_key() as u16)
    }

    pub(super) fn insert(&mut self, peer: Peer) -> PeerId {
        let id = self.vacancy();
        self.by_node.insert(peer.node, id);
        self.ids.push(id);
        self.slab.insert(peer);
        id
    }

    /// Makes a peer that has departed unreachable.
    pub(super) fn unlist(&mut self, id: PeerId) {
        self.by_node.remove(&self.slab[id.0.into()].node);
        self.routes.iter_mut().filter(|route| **route == id.0 + 1).for_each(|route| *route = 0);
    }

    pub(super) fn remove(&mut self, id: PeerId) {
        self.wake();
        self.slab.remove(id.0.into());
        self.ids.retain(|&other| other != id);
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// The id of the `n`th peer. Peers that are added while counting come last.
    #[inline(always)]
    pub(super) fn nth(&self, n: usize) -> Option<PeerId> {
        self.ids.get(n).copied()
    }

    pub(super) fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.slab.get_mut(id.0.into()).filter(|peer| !peer.departed)
    }

    pub(super) fn find(&self, node: NodeId) -> Option<PeerId> {
        self.by_node.get(&node).copied()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.slab.iter().map(|(_, peer)| peer)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.slab.iter_mut().map(|(_, peer)| peer)
    }

    #[inline(always)]
    pub(super) fn route(&self, number: QpNumber) -> Option<PeerId> {
        self.routes[usize::from(block_of(number))].checked_sub(1).map(PeerId)
    }

    /// Makes each be found afresh.
    pub fn forget_routes(&mut self) {
        self.routes.fill(0);
    }

    pub(super) fn set_route(&mut self, number: QpNumber, id: PeerId) {
        self.routes[usize::from(block_of(number))] = id.0 + 1;
    }

    /// Publishes a request, which acknowledges all that no waiting reply holds back.
    #[inline(always)]
    pub(super) fn commit(&mut self, id: PeerId, frame: &Frame) -> &mut Peer {
        let peer = self.touch(id);
        let acknowledged = peer.replies.front().map_or(peer.consumed(), |reply| reply.position);
        peer.outbound.commit(frame, acknowledged);
        peer
    }

    /// Notes that a peer has news.
    #[inline(always)]
    pub(super) fn touch(&mut self, id: PeerId) -> &mut Peer {
        let peer = &mut self.slab[id.0.into()];
        if peer.dirty.is_none() {
            peer.dirty = Some(self.dirty.replace(id));
        }
        peer
    }

    #[inline(always)]
    pub fn have_news(&self) -> bool {
        self.dirty.is_some()
    }

    /// Wakes those who have news and are asleep.
    #[inline(always)]
    pub fn wake(&mut self) {
        while let Some(id) = self.dirty {
            let peer = &mut self.slab[id.0.into()];
            self.dirty = peer.dirty.take().flatten();
            if let Some(bell) = &peer.line.bell
                && peer.outbound.bell().must_ring()
            {
                ring(bell);
            }
        }
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, id: PeerId) -> &Peer {
        &self.slab[id.0.into()]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.slab[id.0.into()]
    }
}
