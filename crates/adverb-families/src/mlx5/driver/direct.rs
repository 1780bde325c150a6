//! What a program needs in order to write WQEs and read CQEs itself.

use adverb_verbs::{AhId, DeviceMemoryId, PdId, Result, SrqId, ensure};

use super::Mlx5;
use crate::driver::{DriverContext, DriverCq, DriverQp, foreign};
use crate::mlx5::abi::{ClockInfo, PACKS_EQUAL_FRAMES, PACKS_FRAMES};
use crate::mlx5::layouts::{Control, SEGMENT};

/// The most bytes that a control segment can count.
pub const MAX_WQE: usize = 63 * SEGMENT;

/// The bytes in the WQE that starts with `control`.
pub fn wqe_size(control: &[u8; SEGMENT]) -> usize {
    let control: Control = zerocopy::transmute!(*control);
    control.segments() as usize % 64 * SEGMENT
}

/// What the device offers such a program.
#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// The version of its CQEs.
    pub cqe_version: u8,
    /// Whether a doorbell can take a whole WQE.
    pub has_blue_flame: bool,
    /// The most CQEs that it compresses into one.
    pub max_compressed: u32,
    /// The formats that it compresses them in, one bit each.
    pub compression_formats: u32,
    /// Whether a WQE may hold several frames of one length.
    pub packs_equal_frames: bool,
    /// Whether it may hold a frame in each data segment.
    pub packs_frames: bool,
}

/// Where a ring lies.
#[derive(Clone, Copy, Debug)]
pub struct RingLayout {
    /// Its first byte.
    pub address: u64,
    /// How many entries it has.
    pub entries: u32,
    /// The bytes in each.
    pub stride: u32,
}

/// The memory of a queue pair.
#[derive(Clone, Copy, Debug)]
pub struct QpLayout {
    /// The address of its counts of receives and of send blocks.
    pub record: u64,
    /// Its send ring, in blocks.
    pub send: RingLayout,
    /// Its receive ring.
    pub recv: RingLayout,
    /// The address of its doorbell.
    pub register: u64,
    /// The bytes in each half of that, or zero if it takes no whole WQEs.
    pub register_size: u32,
}

/// The memory of a completion queue.
#[derive(Clone, Copy, Debug)]
pub struct CqLayout {
    /// Its ring.
    pub ring: RingLayout,
    /// The address of its count of consumed CQEs, and of its arming.
    pub record: u64,
    /// The address of the page that has its doorbell.
    pub doorbells: u64,
    /// What that doorbell names it by.
    pub number: u32,
}

/// The memory of a shared receive queue, whose WQEs are linked in order.
#[derive(Clone, Copy, Debug)]
pub struct SrqLayout {
    /// Its ring.
    pub ring: RingLayout,
    /// The address of its count of receives.
    pub record: u64,
    /// The device's number for it.
    pub number: u32,
}

impl DriverContext<Mlx5> {
    /// What the device offers.
    pub fn features(&self) -> Features {
        let Mlx5 { limits, described, .. } = self.driver();
        Features {
            cqe_version: limits.cqe_version,
            has_blue_flame: limits.register_size != 0,
            max_compressed: described.max_compressed,
            compression_formats: described.compression_formats,
            packs_equal_frames: described.multi_packet & PACKS_EQUAL_FRAMES != 0,
            packs_frames: described.multi_packet & PACKS_FRAMES != 0,
        }
    }

    /// How readings of the clock turn into times.
    pub fn clock_info(&self) -> Result<ClockInfo> {
        self.driver().clock.info()
    }

    /// The device's number for a protection domain.
    pub fn pd_number(&self, pd: PdId) -> Result<u32> {
        self.driver().domains.lock().get(&pd).copied().ok_or_else(|| foreign("PD"))
    }

    /// Where device memory is mapped, and its length.
    pub fn device_memory(&self, id: DeviceMemoryId) -> Result<(u64, u64)> {
        self.driver().device_memory.place(id)
    }

    /// Where an address handle's path lies, for as long as the handle lives.
    pub fn path_address(&self, ah: AhId) -> u64 {
        self.driver().paths.address(ah)
    }

    /// Hands the program a shared receive queue that nothing has been posted to.
    pub fn expose_srq(&self, srq: SrqId) -> Result<SrqLayout> {
        let shared = self.driver().srqs.find(srq)?;
        ensure!(
            shared.record.get() == 0,
            "the SRQ has been posted to, so its list is the driver's"
        );
        self.watch_srq(srq);
        Ok(shared.layout())
    }
}

impl DriverQp<Mlx5> {
    /// Hands the program its rings.
    pub fn layout(&self) -> Result<QpLayout> {
        self.expose(|queue| queue.parts.layout)
    }
}

impl DriverCq<Mlx5> {
    /// Hands the program its ring.
    pub fn layout(&self) -> CqLayout {
        self.expose(|queue| queue.layout)
    }
}
