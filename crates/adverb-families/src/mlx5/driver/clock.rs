//! The device's clock, and the kernel's page that turns its readings into times.

use std::hint;

use adverb_uverbs::Channel;
use adverb_uverbs::dma::{Area, Direction, Register, barrier, page_size};
use adverb_verbs::{Error, Result};

use crate::mlx5::abi::{ClockInfo, ContextOpened, HAS_CLOCK, Page};

/// How often to look at a page that is being updated.
const PATIENCE: u32 = 1 << 20;

pub struct Clock {
    /// The high half and the low.
    halves: Option<[Register; 2]>,
    info: Option<Area>,
}

impl Clock {
    pub fn map(channel: &dyn Channel, limits: &ContextOpened) -> Result<Self> {
        let map = |page: Page| channel.map(page.offset() as u64, page_size(), Direction::Read);
        let mut clock = Self { halves: None, info: None };
        if limits.present & HAS_CLOCK != 0 {
            let (page, offset) = (map(Page::Clock)?, limits.clock_offset as usize % page_size());
            clock.halves = Some([page.register(offset)?, page.register(offset + 4)?]);
        }
        if limits.clock_info_versions & 1 != 0 {
            clock.info = Some(map(Page::ClockInfo)?.area(0, size_of::<ClockInfo>())?);
        }
        Ok(clock)
    }

    pub fn read(&self) -> Result<u64> {
        let [high, low] =
            self.halves.as_ref().ok_or_else(|| Error::unsupported("reading its clock"))?;
        loop {
            let (before, low) = (high.read(), low.read());
            if high.read() == before {
                return Ok(u64::from(u32::from_be(before)) << 32 | u64::from(u32::from_be(low)));
            }
        }
    }

    /// Nanoseconds since the Unix epoch at a reading, which may precede the page's own.
    pub fn time_of(&self, reading: u64) -> Result<u64> {
        let ClockInfo { nanoseconds, cycles, fraction, multiplier, shift, mask, .. } =
            self.info()?;
        let since = reading.wrapping_sub(cycles) & mask;
        let since = i128::from(since) - if since > mask / 2 { i128::from(mask) + 1 } else { 0 };
        let elapsed =
            (since * i128::from(multiplier) + i128::from(fraction)) >> shift.min(u64::BITS);
        Ok(nanoseconds.wrapping_add(elapsed as u64))
    }

    pub fn info(&self) -> Result<ClockInfo> {
        let page = self.info.as_ref().ok_or_else(|| Error::unsupported("wall-clock timestamps"))?;
        let sequence = || page.read::<[u32; 2]>(0)[0];
        for _ in 0..PATIENCE {
            let before = sequence();
            barrier::from_device();
            let info = page.read(0);
            barrier::from_device();
            if before % 2 == 0 && sequence() == before {
                return Ok(info);
            }
            hint::spin_loop();
        }
        Err(Error::busy("the kernel is still updating the clock's page"))
    }
}
