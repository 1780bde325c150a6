//! The device's registers. They combine writes, and a send's can take its whole descriptor.

use std::sync::Arc;

use adverb_uverbs::Channel;
use adverb_uverbs::dma::{Area, Direction, Mapping, barrier, page_size};
use adverb_verbs::{Error, Result};

use crate::mlx5::abi::{ContextOpened, Page, RegisterIndex};
use crate::mlx5::layouts::{ARMING_REGISTER, ArmingWord, BLOCK, BLOCK_SEGMENTS};
use crate::mlx5::rings::SendRing;

/// How many send doorbells a context asks for, and how many of those go to one queue pair each.
pub const REGISTERS: u32 = 16;
pub const OWN_REGISTERS: u32 = 4;

/// A context's pages of doorbells.
pub struct Doorbells {
    pages: Vec<Arc<Mapping>>,
    register_size: u32,
    first_own: u32,
}

impl Doorbells {
    pub fn map(channel: &dyn Channel, limits: &ContextOpened) -> Result<Self> {
        let map = |page| {
            let offset = Page::Doorbells.offset() + page * page_size();
            channel.map(offset as u64, page_size(), Direction::Write)
        };
        Ok(Self {
            pages: (0..limits.registers as usize / 2).map(map).collect::<Result<_>>()?,
            register_size: limits.register_size,
            first_own: limits.registers.saturating_sub(OWN_REGISTERS).max(1),
        })
    }

    pub fn arming(&self) -> Result<ArmingBell> {
        self.area(ARMING_REGISTER, size_of::<u64>()).map(ArmingBell)
    }

    pub fn sending(&self, register: u32) -> Result<SendBell> {
        let index = RegisterIndex(register);
        let half = if index.place() < self.first_own { 0 } else { self.register_size as usize / 2 };
        let register =
            self.area(index.offset(self.register_size), size_of::<u64>().max(2 * half))?;
        Ok(SendBell { register, half, next: 0 })
    }

    fn area(&self, offset: usize, length: usize) -> Result<Area> {
        let missing = || Error::new(libc::EPROTO, "the device named a doorbell that it lacks");
        self.pages.get(offset / page_size()).ok_or_else(missing)?.area(offset % page_size(), length)
    }
}

/// The doorbell that all completion queues share.
pub struct ArmingBell(Area);

impl ArmingBell {
    pub fn ring(&self, word: ArmingWord, queue: u32) {
        barrier::flush_writes();
        self.0.write(0, &(u64::from(word.0) << 32 | u64::from(queue)).to_be());
        barrier::flush_writes();
    }

    /// The address of its page.
    pub fn page(&self) -> u64 {
        self.0.address() - ARMING_REGISTER as u64
    }
}

/// A send queue's doorbell.
///
/// One of its own has two halves, used in turn, and takes a whole descriptor (BlueFlame). A shared
/// one gets a single store, and so needs no lock.
pub struct SendBell {
    register: Area,
    /// The bytes in each half, or zero if it is shared.
    half: usize,
    next: usize,
}

impl SendBell {
    /// Announces the descriptor at `block`, and those before it. If it is alone it has `segments`.
    #[inline(always)]
    pub fn ring(&mut self, ring: &SendRing, block: u32, segments: Option<u32>) {
        let mut descriptor = ring.descriptor(block);
        barrier::flush_writes();
        match segments.map(|segments| segments.div_ceil(BLOCK_SEGMENTS) as usize * BLOCK) {
            Some(bytes) if bytes <= self.half => {
                for offset in (0..bytes).step_by(BLOCK) {
                    self.register.write(self.next + offset, &descriptor.take::<[u64; 8]>());
                }
            }
            _ => self.register.write(self.next, &descriptor.take::<[u64; 2]>()[0]),
        }
        barrier::flush_writes();
        self.next ^= self.half;
    }

    /// Its address, and the bytes in each half.
    pub fn layout(&self) -> (u64, u32) {
        (self.register.address(), self.half as u32)
    }
}
