//! Handing the slots of a ring from its producer to its consumer, and back.

use super::atomic::{AtomicU64, Ordering};

/// The word that publishes a slot: 16 bits that name the lap, and 48 of the producer's own.
///
/// The consumer polls the slot itself, so a small message costs one cache miss.
#[derive(Default)]
#[repr(transparent)]
pub struct Stamp(AtomicU64);

impl Stamp {
    /// Hands over all that was written to the slot in `lap`, which counts from zero.
    #[inline]
    pub fn publish(&self, lap: u32, bits: u64) {
        self.0.store(bits << 16 | u64::from(Self::name(lap)), Ordering::Release);
    }

    /// The producer's bits, once it has published the slot in `lap`.
    #[inline]
    pub fn read(&self, lap: u32) -> Option<u64> {
        let word = self.0.load(Ordering::Acquire);
        (word as u16 == Self::name(lap)).then_some(word >> 16)
    }

    /// A zeroed slot belongs to the lap before the first.
    #[inline]
    fn name(lap: u32) -> u16 {
        (lap as u16).wrapping_add(1)
    }
}

/// How many slots the consumer has finished with, and how many NAKs it has raised for them.
#[derive(Default)]
#[repr(transparent)]
pub struct Cursor(AtomicU64);

impl Cursor {
    #[inline]
    pub fn publish(&self, consumed: u32, naks: u32) {
        self.0.store(u64::from(naks) << 32 | u64::from(consumed), Ordering::Release);
    }

    #[inline]
    pub fn read(&self) -> (u32, u32) {
        let word = self.0.load(Ordering::Acquire);
        (word as u32, (word >> 32) as u32)
    }
}
