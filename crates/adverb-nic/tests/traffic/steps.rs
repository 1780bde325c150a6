//! Random requests, and the model of what each does.

use adverb_verbs::*;
use proptest::prelude::*;

use crate::rig::End;

/// No step touches memory beyond this.
pub const REACH: usize = 1_250_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Send,
    Write,
    WriteWithImmediate,
    Read,
    FetchAdd,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub kind: Kind,
    pub local: usize,
    /// For a send, this is where its receive must lie.
    pub remote: usize,
    pub len: usize,
    /// Where its list is split in two, unless that is at its start.
    pub split: usize,
    /// Whether it, and all before it, finish before the next is posted.
    pub drain: bool,
}

/// The memory of both ends, as it would be if each request finished before the next began.
pub struct Model {
    pub near: Vec<u8>,
    pub far: Vec<u8>,
}

/// Steps of which about `long` in a hundred are long.
pub fn step(long: u32) -> impl Strategy<Value = Step> {
    use Kind::*;
    let kind = prop::sample::select(&[Send, Write, WriteWithImmediate, Read, FetchAdd][..]);
    let len = prop_oneof![55 => 0..100usize, 40 => 0..20_000usize, long => 0..1_200_000usize];
    // Small ranges often overlap, so that their order shows.
    let parts = (kind, 0..256usize, 0..256usize, len, any::<(usize, bool)>());
    parts.prop_map(|(kind, local, remote, len, (split, drain))| {
        let (remote, len) = if kind == FetchAdd { (remote & !7, 8) } else { (remote, len) };
        let split = if split % 2 == 0 { 0 } else { split % (len + 1) };
        Step { kind, local, remote, len, split, drain }
    })
}

impl Step {
    pub fn takes_receive(&self) -> bool {
        matches!(self.kind, Kind::Send | Kind::WriteWithImmediate)
    }
}

impl Model {
    pub fn new() -> Self {
        let byte = |index: u32, seed: u32| ((index ^ seed).wrapping_mul(0x9e37_79b9) >> 24) as u8;
        let pattern = |seed| (0..REACH as u32).map(|index| byte(index, seed)).collect();
        Self { near: pattern(1), far: pattern(0x5555) }
    }

    /// Posts `step` from `end` to the region that has `key`, and does it to the model.
    pub fn post(&mut self, end: &End, key: Key, id: u64, step: &Step) {
        let Step { kind, local, remote, len, split, .. } = *step;
        let (ours, theirs) = (&mut self.near[local..][..len], &mut self.far[remote..][..len]);
        let at = RemoteAddress { address: remote as u64, key };
        let operation = match kind {
            Kind::Send => Operation::Send,
            Kind::Write => Operation::Write(at),
            Kind::WriteWithImmediate => Operation::WriteWithImmediate(at, Immediate([1, 2, 3, 4])),
            Kind::Read => Operation::Read(at),
            Kind::FetchAdd => Operation::FetchAdd { target: at, add: id },
        };
        match kind {
            Kind::Read | Kind::FetchAdd => ours.copy_from_slice(theirs),
            _ => theirs.copy_from_slice(ours),
        }
        if let (Kind::FetchAdd, Some(word)) = (kind, theirs.first_chunk_mut()) {
            *word = u64::from_ne_bytes(*word).wrapping_add(id).to_ne_bytes();
        }
        let sges = [end.sge(local, split), end.sge(local + split, len - split)];
        // The fence keeps a request from overtaking the data of an earlier read.
        let (sges, flags) = (&sges[usize::from(split == 0)..], SendFlags::FENCE);
        end.post_request(SendRequest {
            id,
            operation,
            flags,
            sges,
            destination: Destination::Connected,
        });
    }
}
