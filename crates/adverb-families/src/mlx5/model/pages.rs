//! The pages that a driver maps: doorbells, the clock and device memory.
//!
//! Each queue's record says all that its doorbell does, so the model never reads a doorbell.

use adverb_uverbs::dma::{Area, barrier, page_size};
use adverb_verbs::Result;
use adverb_verbs::provider::Context;

use super::device_memory;
use crate::mlx5::abi::{ClockInfo, Page};
use crate::model::{Block, DeviceMemory};

pub struct Pages {
    clock: Area,
    info: Area,
    pub device_memory: Area,
    updates: u32,
    _block: Block,
}

impl Pages {
    /// It must be the first to allocate, since drivers know these pages by their offsets.
    pub fn new(memory: &mut DeviceMemory) -> Result<Self> {
        let (start, length) = (Page::DeviceMemory.offset(), device_memory::PAGES * page_size());
        let block = memory.allocate(start + length)?;
        Ok(Self {
            clock: block.mapping.area(Page::Clock.offset(), size_of::<u64>())?,
            info: block.mapping.area(Page::ClockInfo.offset(), size_of::<ClockInfo>())?,
            device_memory: block.mapping.area(start, length)?,
            updates: 0,
            _block: block,
        })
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
