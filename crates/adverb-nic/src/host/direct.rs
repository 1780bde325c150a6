//! One-sided requests that the requester carries out itself, in the responder's memory.
//!
//! Whatever cannot go this way goes by the ring, where the responder decides. So nothing here
//! fails a request.

use adverb_sys::clock::clock;
use adverb_sys::span::Span;
use adverb_sys::words::WORD;
use adverb_verbs::{Access, QKey, QpAttributes};

use super::choice::Way;
use super::exports::{Initiator, Subject, Tables};
use super::frame::{Frame, Op, Operands};
use super::peer::Peer;
use super::peer_memory::{PeerAddress, PeerBytes, Transfer};
use super::rendezvous::{LONG, LONG_MAPPED};
use super::requester::Requester;
use crate::objects::keys::Keys;
use crate::objects::place::Backing;
use crate::objects::qp::Qp;
use crate::objects::responder::Opcode;

/// Past this length, a service thread that is awake answers a read sooner than the kernel does.
const LONGEST_LONE_READ: u32 = 4 << 10;
/// About what it costs to wake a service thread, in nanoseconds.
const WAKING: u64 = 10_000;

/// The next WQE of a queue pair that has no other in flight: a write, a read or an atomic.
pub struct DirectRequest<'a> {
    pub qp: &'a mut Qp,
    pub keys: &'a Keys,
    pub frame: Frame,
    pub operands: Operands,
    /// Whether the peer could do half of the copying.
    pub can_share: bool,
}

/// Why a queue pair's requests are in the ring, although the requester could map their target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detour {
    /// The peer has yet to offer this memory, which a request by the ring prompts it to.
    Offer(PeerAddress),
    /// Two cores copy faster than one.
    SharedCopy,
}

impl Detour {
    /// Whether the request that has this frame had better go directly.
    pub fn is_over(self, peer: &Peer, frame: &Frame) -> bool {
        match self {
            Self::Offer(at) => !peer.memory.awaits_offer(at),
            Self::SharedCopy => frame.total >= LONG_MAPPED && peer.mapped_way.way() == Way::Direct,
        }
    }
}

/// The time that a queue pair has spent in system calls without a break.
///
/// The ring is several times faster for a stream, but first a thread must wake. Switching once the
/// calls have cost as much as that is never far from the best choice.
#[derive(Default)]
pub struct SystemCallBudget {
    spent: u64,
    /// When the last call ended.
    until: u64,
}

impl SystemCallBudget {
    /// Makes a call, unless the ring is the better way by now.
    fn spend(&mut self, is_served: bool, call: impl FnOnce() -> Option<()>) -> Option<()> {
        if self.spent > WAKING || is_served {
            self.spent = 0;
            return None;
        }
        let start = clock();
        call()?;
        let end = clock();
        let is_unbroken = start - self.until.min(start) < (end - start) / 2;
        (self.spent, self.until) = (if is_unbroken { self.spent + (end - start) } else { 0 }, end);
        Some(())
    }
}

impl DirectRequest<'_> {
    /// Carries it out, if it can and that is best.
    #[inline(always)]
    pub fn perform(mut self, peer: &Peer, requester: &mut Requester) -> Option<()> {
        let (memory, Frame { op, total, destination, .. }) = (&peer.memory, self.frame);
        let tables = memory.tables().filter(|_| peer.is_alive())?;
        let access = memory.access(Subject::direct(destination, self.frame.rkey()));
        let Some(at) = self.admit(tables)? else { return Some(()) };
        let transfer = if op == Op::Read { Transfer::READ } else { Transfer::WRITE };
        let mut take_detour = |detour| {
            requester.detour = Some(detour);
            None
        };
        match access.mapped(at, total as usize, transfer) {
            Some(word) if op.is_atomic() => self.apply_atomic(word),
            Some(_) if self.can_share && peer.mapped_way.way() == Way::Rendezvous => {
                take_detour(Detour::SharedCopy)
            }
            Some(bytes) => self.copy(bytes),
            None if memory.awaits_offer(at) => take_detour(Detour::Offer(at)),
            None if op.is_atomic() => None,
            None => {
                let bytes = access.by_kernel(at, total as usize, transfer)?;
                self.copy_by_kernel(bytes, peer, &mut requester.budget)
            }
        }
    }

    #[inline(never)]
    fn copy_by_kernel(
        mut self,
        bytes: PeerBytes<'_>,
        peer: &Peer,
        budget: &mut SystemCallBudget,
    ) -> Option<()> {
        let Frame { op, total, .. } = self.frame;
        let is_lone =
            self.qp.sq.outstanding() == 1 && (op == Op::Write || total <= LONGEST_LONE_READ);
        match is_lone || !peer.memory.is_timed() {
            true => self.copy(bytes),
            // Two cores copy a stream of long requests faster than one.
            false if total >= LONG && self.qp.sq.outstanding() > 1 && peer.is_awake() => None,
            false => budget.spend(peer.is_served(), || self.copy(bytes)),
        }
    }

    /// Makes the checks that the responder would. Returns where its bytes lie, if it has any.
    #[inline(always)]
    fn admit(&self, tables: &Tables) -> Option<Option<PeerAddress>> {
        let (Self { qp, frame, .. }, request) = (self, self.frame.request(Operands::default));
        let exported = tables.qp(frame.destination)?;
        let (QpAttributes { send_psn, path_mtu, .. }, qkey) = (qp.attributes, QKey(frame.target.0));
        if exported.initiator
            != Initiator::new(qp.parts.kind, frame.source, send_psn, path_mtu, qkey)?
            || !exported.access.contains(request.need())
        {
            return None;
        }
        let Some(asked) = request.key_use(exported.pd, exported.number) else { return Some(None) };
        let grant = tables.keys.grant(asked.key)?;
        let host = grant.check(&asked)?;
        matches!(grant.backing, Backing::Mapped | Backing::File)
            .then(|| Some(PeerAddress::new(host, grant.segment)))
    }

    #[inline(always)]
    fn copy(&mut self, bytes: PeerBytes<'_>) -> Option<()> {
        let (Self { qp, keys, frame, .. }, mut offset) = (self, 0);
        if let Some(inline) = qp.sq.inline(qp.sq.sent()) {
            return bytes.copy(0, inline).then_some(());
        }
        let need = if frame.op == Op::Read { Access::LOCAL_WRITE } else { Access::empty() };
        for sge in qp.sq.sges(qp.sq.sent()).iter().filter(|sge| sge.length != 0) {
            let local = keys.local(qp.parts.pd, sge, need).ok()?.span()?;
            let end = offset + local.len();
            // The ring joins SGEs that share a word.
            let splits_word = end != frame.total as usize
                && !(frame.address as usize).wrapping_add(end).is_multiple_of(WORD);
            if splits_word || !bytes.copy(offset, local) {
                return None;
            }
            offset = end;
        }
        Some(())
    }

    /// An atomic cannot be done again by the ring, so nothing may fail after it.
    #[inline(always)]
    fn apply_atomic(&self, word: PeerBytes<'_>) -> Option<()> {
        let (Self { qp, keys, frame, .. }, request) = (self, self.frame.request(|| self.operands));
        let (Opcode::Atomic(atomic), true) = (request.opcode, request.is_aligned()) else {
            return None;
        };
        let result = match qp.sq.sges(qp.sq.sent()) {
            _ if !frame.op.fetches() => None,
            [only] => Some(keys.local(qp.parts.pd, only, Access::LOCAL_WRITE).ok()?.span()?),
            _ => return None,
        };
        let held = word.update(|held| atomic.outcome(held))?;
        result.inspect(|result| result.write_words(Span::from(&mut held.to_ne_bytes()[..])));
        Some(())
    }
}
