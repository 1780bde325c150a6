//! Encoding completions.

use adverb_uverbs::Layout;
use adverb_uverbs::dma::{Register, Ring};
use adverb_verbs::{Completion, CompletionOpcode, Gid, Notify, Result, Status};

use super::{EfaHardware, SUB_CQS, WorkRings};
use crate::efa::layouts::{
    Cqe, CqeTail, UNKNOWN_SENDER, code, cq_doorbell, from_status, operation,
};
use crate::model::{Arming, Block, CqeWriter, trace};

/// What a request's CQE needs to know of its WQE. It travels as the request's id.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) tag: u16,
    pub(super) sub_cq: u8,
}

impl From<Origin> for u64 {
    #[inline]
    fn from(origin: Origin) -> Self {
        Self::from(origin.sub_cq) << 16 | Self::from(origin.tag)
    }
}

impl From<u64> for Origin {
    #[inline]
    fn from(id: u64) -> Self {
        Self { tag: id as u16, sub_cq: (id >> 16) as u8 }
    }
}

/// A completion queue's rings, each with the count of its CQEs so far.
pub struct CompletionRings {
    rings: Vec<(Ring<Cqe>, u32)>,
    written: u16,
    doorbell: Register,
    /// What the doorbell held after the last look.
    seen: u32,
    source_gids: bool,
    _block: Block,
}

impl CompletionRings {
    /// The doorbell is at the start of `block`, and the rings follow each other from `offset`.
    pub(super) fn new(
        block: Block,
        offset: usize,
        entries: u32,
        stride: usize,
        source_gids: bool,
    ) -> Result<Self> {
        let ring = |at| {
            Ok((block.mapping.ring(offset + at * stride * entries as usize, entries, stride)?, 0))
        };
        let rings = (0..usize::from(SUB_CQS)).map(ring).collect::<Result<_>>()?;
        Ok(Self {
            rings,
            written: 0,
            seen: 0,
            doorbell: block.mapping.register(0)?,
            source_gids,
            _block: block,
        })
    }
}

impl CqeWriter<EfaHardware> for CompletionRings {
    fn capacity(&self) -> u32 {
        self.rings[0].0.entries()
    }

    /// Stock drivers leave the doorbell's count behind, so it cannot hold CQEs back.
    #[inline]
    fn room(&self) -> u32 {
        self.capacity()
    }

    #[inline]
    fn write(&mut self, hardware: &EfaHardware, _: &mut WorkRings, completion: &Completion) {
        let Origin { tag, sub_cq } = completion.id.into();
        let (ring, index) = &mut self.rings[usize::from(sub_cq)];
        let code = match completion.opcode {
            CompletionOpcode::Read => operation::READ,
            CompletionOpcode::Write | CompletionOpcode::RecvWriteImmediate => operation::WRITE,
            _ => operation::SEND,
        };
        let receive = completion.opcode.is_receive();
        let queue = if receive { Cqe::FROM_RECV_QUEUE } else { Cqe::FROM_SEND_QUEUE };
        let mut cqe = Cqe {
            tag,
            status: match completion.vendor_error {
                0 if completion.status == Status::RemoteOperation && code != operation::SEND => {
                    code::UNKNOWN_PEER
                }
                0 => from_status(completion.status),
                code => code as u8,
            },
            flags: u8::from(ring.is_even_lap(*index)) | queue | code << Cqe::OPERATION_SHIFT,
            qp: completion.qp.0 as u16,
            ..Default::default()
        };
        let mut tail = CqeTail::default();
        if receive && completion.status == Status::Success {
            tail = add_receipt(
                &mut cqe,
                hardware.peers.sender(completion),
                self.source_gids,
                completion,
            );
        }
        if ring.stride() > size_of::<Cqe>() {
            ring.write_at(*index, size_of::<Cqe>(), &tail);
        }
        ring.publish(*index, &cqe);
        *index = index.wrapping_add(1);
        self.written = self.written.wrapping_add(1);
    }

    #[inline]
    fn take_arming(&mut self) -> Option<Arming> {
        let rung = self.doorbell.read();
        if rung == self.seen {
            return None;
        }
        trace("completion", rung, &[]);
        self.seen = rung & !cq_doorbell::ARM;
        if rung == self.seen {
            return None;
        }
        let consumed = self.doorbell.take(cq_doorbell::ARM) as u16;
        Some(Arming { notify: Notify::Next, due: consumed != self.written })
    }
}

/// Fills in what a receive took from its `sender`, and returns what follows the CQE.
#[inline]
fn add_receipt(
    cqe: &mut Cqe,
    sender: (u16, Gid),
    source_gids: bool,
    completion: &Completion,
) -> CqeTail {
    let (number, gid) = sender;
    (cqe.length, cqe.ah, cqe.source_qp) =
        (completion.length as u16, number, completion.source_qp.0 as u16);
    if let Some(immediate) = completion.immediate() {
        cqe.flags |= Cqe::HAS_IMMEDIATE;
        cqe.immediate = immediate.value();
    }
    match cqe.operation() {
        operation::WRITE => CqeTail::from_prefix(&(completion.length >> 16).to_le_bytes()),
        _ if source_gids && number == UNKNOWN_SENDER => gid.0,
        _ => CqeTail::default(),
    }
}
