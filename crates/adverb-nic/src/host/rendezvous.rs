//! Messages that are copied once, from buffer to buffer.
//!
//! In place of a piece's bytes, the requester sends their address. The responder, which knows both
//! ends, does the copy. It offers the requester half of a long one, as a
//! [`Job`](super::protocol::Job). A write or a read ends with an ordinary frame.
//!
//! Nothing here fails a request: a piece that cannot be copied is rejected, and goes by the ring.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use adverb_sys::kernel_copy::{Direction, LONGEST_CALL};
use adverb_sys::span::Span;
use adverb_sys::words::{End, WORD};
use adverb_verbs::{Access, Key, QpType, Sge};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::endpoint::Qps;
use super::exports::{Revoked, Subject};
use super::frame::{Frame, Op, Operands};
use super::peer_memory::{PeerAddress, PeerMemory, Transfer};
use super::protocol::Outcome;
use super::ring::{Consumer, Producer};
use crate::objects::Objects;
use crate::objects::grant::SegmentId;
use crate::objects::keys::{KeyIndex, Keys};
use crate::objects::qp::{Qp, QpIndex};
use crate::objects::send_queue::precedes;

/// The shortest message that is worth two system calls.
pub const LONG: u32 = 64 << 10;
/// The shortest copy without system calls that is worth sharing between two cores.
pub const LONG_MAPPED: u32 = 128 << 10;
/// The most long pieces in a ring, and the most long reads that a queue pair has outstanding.
pub const DEPTH: u8 = 4;
/// How often the responder asks whether the requester has finished, before it turns to other work.
const PATIENCE: u32 = 64;

/// The payload of a frame that stands for a piece.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Announcement {
    start: PeerAddress,
    pub len: u64,
    /// The piece may be touched while the ring shows this generation.
    generation: u64,
}

/// This process's end of a copy.
#[derive(Clone, Copy)]
pub struct Buffer<'a> {
    bytes: Span<'a>,
    pub segment: Option<SegmentId>,
    holder: Holder,
}

/// What keeps a buffer open to the peer.
#[derive(Clone, Copy)]
struct Holder {
    qp: QpIndex,
    key: Key,
}

/// The pieces that this side has announced to one peer, as their requester.
#[derive(Default)]
pub struct Outgoing {
    pieces: VecDeque<Piece>,
    generation: u64,
}

struct Piece {
    /// The position of its frame in the ring, and of its WQE in the send queue.
    frame: u32,
    wqe: u32,
    /// Its place in its message.
    offset: u32,
    len: u32,
    op: Op,
    holder: Holder,
}

/// The piece at the head of a peer's ring, while the peer is still copying its half.
#[derive(Default)]
pub struct Incoming(Option<FirstHalf>);

#[derive(Clone, Copy)]
struct FirstHalf {
    /// The position of its frame in the ring.
    frame: u32,
    is_copied: bool,
    holder: Holder,
}

impl Holder {
    fn is(self, revoked: Revoked) -> bool {
        match revoked {
            Revoked::Qp(index, _) => self.qp == index,
            Revoked::Key(index) => KeyIndex::of(self.key) == index,
        }
    }
}

impl<'a> Buffer<'a> {
    /// The memory of a WQE, if it is in one piece that is plainly mapped.
    #[inline]
    pub fn of_request(qp: &Qp, wqe: u32, keys: &'a Keys) -> Option<Self> {
        let ([only], QpType::Rc | QpType::Srd | QpType::Dci) = (qp.sq.sges(wqe), qp.parts.kind)
        else {
            return None;
        };
        let need = if qp.sq.wqe(wqe).fetches() { Access::LOCAL_WRITE } else { Access::empty() };
        Some(Self::new(qp, keys, only.key, keys.local(qp.parts.pd, only, need).ok()?.span()?))
    }

    /// The responder's memory for `len` bytes of a message, under the same condition.
    pub fn of_response(
        qp: &Qp,
        objects: &'a Objects,
        frame: &Frame,
        offset: u32,
        len: u64,
    ) -> Option<Self> {
        let (key, place) = match (frame.op, qp.receive.sges()) {
            (Op::Send, [first, ..]) if qp.receive.id.is_some() && first.length >= frame.total => {
                let pd = objects.receive_queues[qp.parts.receive_queue].pd;
                let touched = Sge { length: frame.total, ..*first };
                (first.key, objects.keys.local(pd, &touched, Access::LOCAL_WRITE))
            }
            (Op::Write | Op::Read, _) => {
                let asked =
                    frame.request(Operands::default).key_use(qp.parts.pd, qp.parts.number)?;
                (asked.key, objects.keys.resolve(asked))
            }
            _ => return None,
        };
        let fits = len.saturating_add(offset.into()) <= frame.total.into();
        let span = place.ok()?.span().filter(|_| fits)?;
        Some(Self::new(qp, &objects.keys, key, span.part(offset as usize, len as usize)))
    }

    fn new(qp: &Qp, keys: &Keys, key: Key, bytes: Span<'a>) -> Self {
        let segment = keys.grant(key).and_then(|grant| grant.segment);
        Self { bytes, segment, holder: Holder { qp: qp.parts.index, key } }
    }

    fn address(self, offset: usize) -> PeerAddress {
        PeerAddress::new(self.bytes.address() + offset, self.segment)
    }
}

/// The length of the piece at `offset` of a message, if that can go by rendezvous.
///
/// It starts at a word of the responder, and so do its halves. The final bytes of a write go by the
/// ring, so that they land last.
pub fn piece_len(frame: &Frame, offset: u32) -> Option<u32> {
    let (left, word) = (frame.total - offset, WORD as u32);
    let len = if frame.op == Op::Write { left.saturating_sub(word) / word * word } else { left };
    (len != 0 && frame.address.is_multiple_of(word.into())).then_some(len.min(LONGEST_CALL as u32))
}

/// One side's part in a message.
fn transfer(op: Op, is_requester: bool) -> Transfer {
    Transfer {
        direction: if (op == Op::Read) == is_requester { Direction::Pull } else { Direction::Push },
        whole: match op {
            Op::Write => Some(End::Destination),
            Op::Read => Some(End::Source),
            _ => None,
        },
    }
}

impl Outgoing {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// Writes the payload of the next frame of `ring`, for the next `len` bytes of the WQE that is
    /// being sent from `buffer`. Returns `None` if there is no room.
    pub fn announce(
        &mut self,
        ring: &Producer,
        qp: &Qp,
        op: Op,
        buffer: Buffer<'_>,
        len: u32,
    ) -> Option<()> {
        self.forget_consumed(ring);
        let room = ring.reserve(size_of::<Announcement>());
        let (wqe, offset, generation) = (qp.sq.sent(), qp.sq.offset(), self.generation);
        let announcement =
            Announcement { start: buffer.address(offset as usize), len: len.into(), generation };
        let is_too_deep = len >= LONG_MAPPED && self.pieces.len() >= DEPTH.into();
        room.filter(|_| !is_too_deep)?.write(announcement.as_bytes());
        self.pieces.push_back(Piece {
            frame: ring.written(),
            wqe,
            offset,
            len,
            op,
            holder: buffer.holder,
        });
        Some(())
    }

    /// Does the half of a copy that the responder has offered. Returns whether there was one.
    pub fn help(&mut self, ring: &Producer, memory: &PeerMemory, qps: &Qps, keys: &Keys) -> bool {
        self.forget_consumed(ring);
        if !ring.job().is_open() {
            return false;
        }
        let access = memory.access(Subject::RENDEZVOUS);
        let copy = |[frame, skipped, address, segment]: [u64; 4]| {
            let piece = self.pieces.iter().find(|piece| u64::from(piece.frame) == frame)?;
            let bytes = Buffer::of_request(&qps[piece.holder.qp].qp, piece.wqe, keys)?.bytes;
            let len = u64::from(piece.len).checked_sub(skipped)? as usize;
            let start = piece.offset as usize + skipped as usize;
            let half = (start + len <= bytes.len()).then(|| bytes.part(start, len))?;
            Some(access.copy(half, PeerAddress { address, segment }, transfer(piece.op, true)))
        };
        ring.job().help(|words| copy(words) == Some(true))
    }

    /// Withdraws every piece, if any depends on what is `revoked`. Returns whether it did.
    pub fn revoke(&mut self, ring: &Producer, revoked: Revoked) -> bool {
        self.forget_consumed(ring);
        let is_affected = self.pieces.iter().any(|piece| piece.holder.is(revoked));
        if is_affected {
            self.pieces.clear();
            self.generation += 1;
            ring.generation().store(self.generation, Ordering::Relaxed);
        }
        is_affected
    }

    fn forget_consumed(&mut self, ring: &Producer) {
        while self.pieces.pop_front_if(|piece| precedes(piece.frame, ring.freed())).is_some() {}
    }
}

impl Incoming {
    pub fn is_pending(&self) -> bool {
        self.0.is_some()
    }

    /// Copies between `buffer` and the piece at the head of `ring`. If the requester `may_help`, it
    /// is offered the second half of a long one.
    pub fn copy(
        &mut self,
        ring: &Consumer,
        memory: &PeerMemory,
        (op, piece): (Op, &Announcement),
        buffer: Buffer<'_>,
        may_help: bool,
    ) -> Outcome {
        let copy = |half, skipped| {
            let access = memory.access(Subject::RENDEZVOUS);
            ring.generation().load(Ordering::Acquire) == piece.generation
                && access.copy(half, piece.start.skip(skipped), transfer(op, false))
        };
        let shortest = if memory.has_mapped(piece.start) { LONG_MAPPED } else { LONG / 2 };
        if piece.len < shortest.into() && !self.is_pending() {
            return if copy(buffer.bytes, 0) { Outcome::Done } else { Outcome::Undone };
        }
        let (first, second) = buffer.bytes.split_at((buffer.bytes.len() / 2) & !0xfff);
        let skipped = first.len() as u64;
        // A piece that was rejected meanwhile is remembered until its other half is over.
        let (frame, job) = (ring.consumed(), ring.job());
        self.0.take_if(|first| first.frame != frame && job.close() != Outcome::Pending);
        let earlier = self.0.take_if(|first| first.frame == frame);
        let PeerAddress { address, segment } = buffer.address(first.len());
        let is_offered = earlier.is_some()
            || may_help
                && !self.is_pending()
                && job.offer([frame.into(), skipped, address, segment]);
        let is_copied = earlier.map_or_else(|| copy(first, 0), |first| first.is_copied);
        let close = |_| if is_offered { job.close() } else { Outcome::Undone };
        // A requester that was not done in time may be stopped, and must not slow every poll.
        let patience = if earlier.is_some() { 1 } else { PATIENCE };
        let mut outcomes = (0..patience).map(close).inspect(|_| std::hint::spin_loop());
        match outcomes.find(|&outcome| outcome != Outcome::Pending) {
            Some(helped) if is_copied && (helped == Outcome::Done || copy(second, skipped)) => {
                Outcome::Done
            }
            Some(_) => Outcome::Undone,
            None => {
                self.0 = Some(FirstHalf { frame, is_copied, holder: buffer.holder });
                Outcome::Pending
            }
        }
    }

    /// Gives up the piece, if it depends on what is `revoked`. Returns whether it did. The requester
    /// took its half under its access guard, which can now be interrupted.
    pub fn revoke(&mut self, revoked: Revoked) -> bool {
        self.0.take_if(|first| first.holder.is(revoked)).is_some()
    }
}
