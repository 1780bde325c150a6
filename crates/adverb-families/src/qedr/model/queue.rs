//! A queue pair's ring, with the record that says how many requests it has been given.

use adverb_uverbs::dma::{Register, barrier};
use adverb_verbs::{Completion, CompletionOpcode, Result, Status};

use crate::model::Malformed;
use crate::qedr::abi::Lent;
use crate::qedr::chain::{self, Chain};
use crate::qedr::layouts::ELEMENT;

pub(super) struct Queue {
    pub(super) chain: Chain<ELEMENT>,
    record: Register,
    fetched: u16,
    /// The ring could not hold more requests than this.
    elements: u32,
}

impl Queue {
    pub(super) fn new(ring: Lent, elements: u32, record: Register) -> Result<Self> {
        // SAFETY: the command that names the ring lends it until the queue pair is destroyed.
        Ok(Self { chain: unsafe { chain::borrow(ring, elements) }?, record, fetched: 0, elements })
    }

    /// If a request is waiting, counts it, and gives its id and the doorbell that announced it. A
    /// doorbell that counts more than the ring can hold announces nothing.
    #[inline]
    pub(super) fn claim(&mut self) -> Option<(u64, u32)> {
        let doorbell = self.record.read();
        let waiting = ((doorbell >> 16) as u16).wrapping_sub(self.fetched);
        if !(1..=self.elements).contains(&waiting.into()) {
            return None;
        }
        barrier::from_device();
        self.fetched = self.fetched.wrapping_add(1);
        Some((self.fetched.into(), doorbell))
    }

    /// The stock driver starts its count afresh, but leaves the old one in its record.
    pub(super) fn reset(&mut self) {
        self.chain.rewind();
        self.record.write(0);
        self.fetched = 0;
    }
}

#[cold]
pub(super) fn malformed(id: u64, opcode: CompletionOpcode, fault: String) -> Malformed {
    let status = Status::LocalQpOperation;
    Malformed {
        completion: Completion { id, opcode, status, ..Completion::default() },
        reason: format!("its descriptor is malformed: {fault}"),
    }
}
