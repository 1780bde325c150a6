//! What RoCE and iWARP do alike with requests and receives.

use adverb_verbs::{Completion, CompletionFlags, CompletionOpcode, Failure, Status};
use adverb_wire::roce::{Op, Rider};

use crate::objects::Objects;
use crate::objects::keys::KeyIndex;
use crate::objects::qp::Qp;

/// Carries out and completes the bind or the invalidation that is next on an idle queue pair.
/// Returns the key that it changed.
pub fn run_local(qp: &mut Qp, objects: &mut Objects) -> Result<KeyIndex, Box<Failure>> {
    let changed = objects.keys.run_request(qp)?;
    qp.sq.sent = qp.sq.sent.wrapping_add(1);
    qp.complete_send(objects, Status::Success);
    Ok(changed)
}

/// The completion of the receive that a message of `length` bytes has taken.
pub fn completion(op: Op, rider: Rider, length: u32) -> Completion {
    let (flags, extra) = match rider {
        Rider::None => (CompletionFlags::empty(), 0),
        Rider::Immediate(data) => (CompletionFlags::WITH_IMM, u32::from_ne_bytes(data.0)),
        Rider::Invalidate(key) => (CompletionFlags::WITH_INV, key.0),
    };
    let opcode = match op {
        Op::Write => CompletionOpcode::RecvWriteImmediate,
        _ => CompletionOpcode::Recv,
    };
    Completion { length, extra, opcode, flags, ..Completion::default() }
}
