//! The pages that a driver maps: doorbells, and the clock.
//!
//! Each queue's record says all that its doorbell does, so the model never reads a doorbell.

use std::sync::Arc;

use adverb_uverbs::dma::{Area, barrier, page_size};
use adverb_verbs::provider::Context;
use adverb_verbs::{Result, ensure};

use crate::mlx5::abi::{ClockInfo, OpenContext, Page, RegisterIndex};
use crate::model::{Block, DeviceMemory};

/// The bytes in both halves of a send doorbell.
pub const REGISTER_SIZE: u32 = 512;
pub const MAX_REGISTERS: u32 = 512;

/// While it is kept, no other queue pair gets its doorbell.
pub type Lease = Option<Arc<()>>;

pub struct Pages {
    shared_registers: u32,
    /// Those after the shared ones, each with a count of its holders.
    own_registers: Vec<Arc<()>>,
    clock: Area,
    info: Area,
    updates: u32,
    _block: Block,
}

impl Pages {
    /// It must be the first to allocate, since drivers know these pages by their offsets.
    pub fn new(memory: &mut DeviceMemory, request: &OpenContext) -> Result<Self> {
        let (all, own) = (request.registers, request.own_registers);
        ensure!(
            all <= MAX_REGISTERS && own < all,
            "a context cannot have {all} send doorbells, of which {own} are not shared"
        );
        let block = memory.allocate(Page::ClockInfo.offset() + page_size())?;
        Ok(Self {
            shared_registers: all.next_multiple_of(2) - own,
            own_registers: (0..own).map(|_| Arc::default()).collect(),
            clock: block.mapping.area(Page::Clock.offset(), size_of::<u64>())?,
            info: block.mapping.area(Page::ClockInfo.offset(), size_of::<ClockInfo>())?,
            updates: 0,
            _block: block,
        })
    }

    pub fn registers(&self) -> u32 {
        self.shared_registers + self.own_registers.len() as u32
    }

    /// A doorbell for a queue pair: one of its own, while there are any.
    pub fn lend_register(&self) -> (RegisterIndex, Lease) {
        let mut own = (self.shared_registers..).zip(&self.own_registers);
        match own.find(|(_, holders)| Arc::strong_count(holders) == 1) {
            Some((place, holders)) => (RegisterIndex::nth(place), Some(holders.clone())),
            None => (RegisterIndex::nth(self.shared_registers - 1), None),
        }
    }

    /// Sets the clock, which counts nanoseconds as the NIC's does.
    pub fn tick(&mut self, nic: &dyn Context) {
        let Ok(cycles) = nic.clock() else { return };
        self.clock.write(0, &cycles.to_be());
        let Ok(nanoseconds) = nic.wall_clock(cycles) else { return };
        let (mask, valid_for) = (u64::MAX, u64::MAX >> 1);
        let sequence = self.updates.wrapping_add(1);
        self.updates = sequence.wrapping_add(1);
        self.info.write(0, &[sequence, 0]);
        barrier::to_device();
        let info = ClockInfo {
            sequence,
            nanoseconds,
            cycles,
            multiplier: 1,
            mask,
            valid_for,
            ..Default::default()
        };
        self.info.write(0, &info);
        barrier::to_device();
        self.info.write(0, &[self.updates, 0]);
    }
}
