//! The sizes of rings, which follow from a queue pair's capacities.

use adverb_verbs::{QpCapacities, Result, ensure};

use crate::irdma::FAMILY;
use crate::irdma::abi::{ContextOpened, OLD_VERSION, feature};
use crate::irdma::layouts::{Generation, PAGE, QUANTUM};

/// Quanta of a send ring that are never in use, so that the driver can clear ahead of itself.
pub const SEND_GAP: u32 = 257;

/// A ring of slots, each of which holds the largest WQE that its queue allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub slots: u32,
    /// A slot has two to this power of quanta.
    pub shift: u32,
}

/// A queue pair's memory: the send ring, the receive ring, then the shadow area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub send: Shape,
    pub recv: Shape,
}

impl Shape {
    pub fn quanta(self) -> u32 {
        self.slots << self.shift
    }

    pub fn bytes(self) -> usize {
        self.quanta() as usize * QUANTUM
    }

    pub fn pages(self) -> usize {
        self.bytes().div_ceil(PAGE)
    }

    /// The least ring that holds `slots` requests and `spare` quanta.
    fn holding(self, name: &str, spare: u32, min_slots: u32, max_quanta: u32) -> Result<Self> {
        let (Self { slots, shift }, most) = (self, max_quanta.saturating_sub(spare) >> self.shift);
        ensure!(slots <= most, "{name} is {slots}, but irdma allows {most} requests of this size");
        let quanta = (self.quanta() + spare).next_power_of_two();
        Ok(Self { slots: (quanta >> shift).max(min_slots), shift })
    }
}

impl Geometry {
    /// The least rings that hold what a program has asked for.
    pub fn holding(device: &ContextOpened, asked: &QpCapacities) -> Result<Self> {
        let QpCapacities { max_send_sge, max_recv_sge, max_inline_data, .. } = *asked;
        FAMILY.at_most("max_send_sge", max_send_sge, device.max_sge)?;
        FAMILY.at_most("max_recv_sge", max_recv_sge, device.max_sge)?;
        FAMILY.at_most("max_inline_data", max_inline_data, device.max_inline)?;
        let generation = Generation::of(device);
        // An immediate takes the place of a fragment.
        let fragments = max_send_sge + u32::from(generation == Generation::Second);
        let recv_shift = match generation {
            Generation::First if device.version > OLD_VERSION => 2,
            _ => shift(generation, max_recv_sge, 0),
        };
        let send = Shape {
            slots: asked.max_send_wr,
            shift: shift(generation, fragments, max_inline_data),
        };
        let (recv, least) =
            (Shape { slots: asked.max_recv_wr, shift: recv_shift }, device.min_slots.into());
        Ok(Self {
            send: send.holding("max_send_wr", SEND_GAP + 1, least, device.max_send_quanta)?,
            recv: recv.holding("max_recv_wr", 1, least, device.max_recv_quanta)?,
        })
    }

    /// How many of the largest sends and receives always fit.
    pub fn depths(self) -> (u32, u32) {
        ((self.send.quanta() - SEND_GAP - 1) >> self.send.shift, self.recv.slots - 1)
    }

    pub fn recv_offset(self) -> usize {
        self.send.pages() * PAGE
    }

    pub fn shadow_offset(self) -> usize {
        self.recv_offset() + self.recv.pages() * PAGE
    }
}

/// The quantum at which the sends of an iWARP queue pair start. Those before it are the kernel's.
pub fn connection_quanta(device: &ContextOpened) -> u32 {
    if device.features & feature::RTS_EVENT == 0 { 1 } else { 3 }
}

fn shift(generation: Generation, fragments: u32, inline: u32) -> u32 {
    (fragments / 2 + 1).max(generation.inline_quanta(inline)).next_power_of_two().ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_double_at_the_documented_sizes() {
        for (fragments, inline, expected) in [
            (1, 8, 0),
            (2, 0, 1),
            (0, 9, 1),
            (3, 39, 1),
            (4, 0, 2),
            (0, 40, 2),
            (7, 101, 2),
            (8, 0, 3),
            (14, 0, 3),
        ] {
            assert_eq!(shift(Generation::Second, fragments, inline), expected);
        }
        assert_eq!([16, 17, 48].map(|inline| shift(Generation::First, 1, inline)), [0, 1, 1]);
    }

    #[test]
    fn a_depth_that_would_overflow_is_refused() {
        let holding =
            |slots| Shape { slots, shift: 3 }.holding("max_send_wr", SEND_GAP + 1, 8, 1 << 15);
        assert_eq!(holding(4063).unwrap().slots, 4096);
        assert!(holding(4064).is_err() && holding(1 << 29).is_err());
    }
}
