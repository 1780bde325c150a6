//! The chips that can be modelled, and the kernel drivers on them.

use adverb_nic::setting;

use crate::irdma::abi::feature;
use crate::irdma::layouts::Generation;

setting! {
    /// Which irdma device is modelled, and under which kernel.
    Variant in "ADVERB_IRDMA" {
        /// The second generation, as Linux 7.2 sets it up.
        #[default]
        E810 = "e810",
        /// The same, with a push page for each queue pair.
        E810Push = "e810-push",
        /// The same, with 64-byte CQEs.
        E810Wide = "e810-cqe64",
        /// The second generation under an early Linux 6, which offers memory windows.
        E810Linux6 = "e810-linux6",
        /// The first generation.
        X722 = "x722",
        /// The same under i40iw, the driver that irdma replaced.
        X722I40iw = "x722-i40iw",
        /// The same under an i40iw that knows only version 4 of the ABI.
        X722Abi4 = "x722-abi4",
    }
}

/// A kernel driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    Linux7,
    Linux6,
    I40iw,
}

/// What the kernel knows of a chip (`irdma_sc_dev_init`, then the chip's own `init_hw`).
#[derive(Clone, Copy, Debug)]
pub(super) struct Chip {
    pub(super) generation: Generation,
    pub(super) features: u64,
    pub(super) max_sge: u32,
    pub(super) max_read_sge: u32,
    pub(super) max_inline: u32,
    pub(super) max_send_quanta: u32,
    pub(super) max_recv_quanta: u32,
    pub(super) min_slots: u32,
    /// The quanta of the largest send.
    pub(super) chunk: u32,
    /// The reads in flight: as a responder, and as an initiator.
    pub(super) max_ird: u8,
    pub(super) max_ord: u8,
    pub(super) page_sizes: u64,
}

/// `icrdma_init_hw`.
const E810: Chip = Chip {
    generation: Generation::Second,
    features: feature::RTS_EVENT | feature::RESIZE,
    max_sge: 13,
    max_read_sge: 13,
    max_inline: 101,
    max_send_quanta: 32768,
    max_recv_quanta: 32768,
    min_slots: 8,
    chunk: 8,
    max_ird: 127,
    max_ord: 255,
    page_sizes: 1 << 12 | 1 << 21 | 1 << 30,
};

/// `i40iw_init_hw`.
const X722: Chip = Chip {
    generation: Generation::First,
    features: 0,
    max_sge: 3,
    max_read_sge: 1,
    max_inline: 48,
    max_send_quanta: 2048,
    max_recv_quanta: 16384,
    min_slots: 4,
    chunk: 2,
    max_ird: 63,
    max_ord: 127,
    page_sizes: 1 << 12 | 1 << 21,
};

impl Variant {
    /// The one in the environment. Opening the device reports a word that names none.
    pub(super) fn chosen() -> Self {
        Self::from_env().unwrap_or_default()
    }

    pub(super) fn chip(self) -> Chip {
        match self {
            Self::E810 | Self::E810Push | Self::E810Linux6 => E810,
            Self::E810Wide => Chip { features: E810.features | feature::WIDE_CQES, ..E810 },
            Self::X722 | Self::X722I40iw | Self::X722Abi4 => X722,
        }
    }

    pub(super) fn kernel(self) -> Kernel {
        match self {
            Self::E810 | Self::E810Push | Self::E810Wide | Self::X722 => Kernel::Linux7,
            Self::E810Linux6 => Kernel::Linux6,
            Self::X722I40iw | Self::X722Abi4 => Kernel::I40iw,
        }
    }
}

impl Chip {
    pub(super) fn has(&self, feature: u64) -> bool {
        self.features & feature != 0
    }
}
