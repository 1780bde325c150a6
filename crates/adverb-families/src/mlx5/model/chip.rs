//! The devices that can be modelled, by what their firmware tells Linux.
//!
//! Linux has no table of these. The values are those that `ibv_devinfo` shows on real devices.

use adverb_nic::setting;
use adverb_verbs::{OnDemandOperations, OnDemandPaging, Result};

/// The most blocks in a send ring, and WQEs in a receive ring, shared or not: `log_max_qp_sz`,
/// `log_max_wq_sz` and `log_max_srq_sz`.
pub const MAX_RING: u32 = 1 << 15;
/// The most CQEs in a ring: `log_max_cq_sz`.
pub const MAX_CQ_RING: u32 = 1 << 22;
/// The bytes in the longest send WQE: `max_wqe_sz_sq`.
pub const MAX_SEND_WQE: u32 = 1024;
/// The bytes in the longest receive WQE: `max_wqe_sz_rq`.
pub const MAX_RECV_WQE: u32 = 512;
/// The bytes in both halves of a send doorbell: `log_bf_reg_size`.
pub const REGISTER_SIZE: u32 = 512;
/// The most SGEs in a read, whose WQE may have only 512 bytes.
pub const MAX_READ_SGES: u32 = 30;
/// The most reads and atomics in flight each way: `log_max_ra_req_qp` and `log_max_ra_res_qp`.
pub const MAX_READS: u32 = 16;
/// The highest rate limit, in kbit/s: `packet_pacing_max_rate`.
pub const MAX_RATE: u32 = 100_000_000;
/// The most CQEs that are compressed together: `cqe_compression_max_num`.
pub const MAX_COMPRESSED: u32 = 64;

setting! {
    /// Which mlx5 device is modelled.
    Generation in "ADVERB_MLX5" {
        /// ConnectX-6.
        #[default]
        ConnectX6 = "connectx-6",
        /// Its virtual function, in a guest that cannot combine writes.
        ConnectX6Guest = "connectx-6-vf",
        /// ConnectX-4.
        ConnectX4 = "connectx-4",
        /// Connect-IB.
        ConnectIb = "connect-ib",
    }
}

setting! {
    /// The latest version of CQEs that the model writes.
    CqeVersion in "ADVERB_MLX5_CQE_VERSION" {
        /// They carry an index of the driver's choice.
        #[default]
        Indexed = "1",
        /// They carry the number of a shared receive queue.
        Numbered = "0",
    }
}

/// What differs between the devices.
#[derive(Clone, Copy)]
pub struct Chip {
    /// Its PCI device id.
    pub part: u16,
    pub firmware: [u16; 3],
    pub cqe_version: u8,
    pub has_ethernet: bool,
    /// Whether a doorbell can take a whole WQE.
    pub has_blue_flame: bool,
    /// Whether it gives the result of an atomic in the host's byte order. If not, Linux offers none.
    pub has_atomics: bool,
    /// Whether a frame's Ethernet header must lie in its WQE.
    pub needs_inline_header: bool,
    pub has_null_key: bool,
    pub has_devx: bool,
    pub compresses_cqes: bool,
    /// Whether a WQE may hold a frame in each data segment.
    pub packs_frames: bool,
    /// The bytes of memory that it has for programs.
    pub device_memory: u64,
    pub on_demand: OnDemandPaging,
}

const CONNECTX_6: Chip = Chip {
    part: 0x101b,
    firmware: [20, 39, 1002],
    cqe_version: 1,
    has_ethernet: true,
    has_blue_flame: true,
    has_atomics: true,
    needs_inline_header: false,
    has_null_key: true,
    has_devx: true,
    compresses_cqes: true,
    packs_frames: true,
    device_memory: 128 << 10,
    on_demand: OnDemandPaging {
        implicit: true,
        rc: OnDemandOperations::all(),
        uc: OnDemandOperations::empty(),
        ud: OnDemandOperations::SEND,
        xrc: OnDemandOperations::all().difference(OnDemandOperations::RECV),
    },
};

const CONNECTX_4: Chip = Chip {
    part: 0x1013,
    firmware: [12, 28, 2006],
    needs_inline_header: true,
    has_null_key: false,
    packs_frames: false,
    device_memory: 0,
    on_demand: OnDemandPaging {
        rc: CONNECTX_6.on_demand.rc.difference(OnDemandOperations::ATOMIC),
        xrc: CONNECTX_6.on_demand.xrc.difference(OnDemandOperations::ATOMIC),
        ..CONNECTX_6.on_demand
    },
    ..CONNECTX_6
};

const CONNECT_IB: Chip = Chip {
    part: 0x1011,
    firmware: [10, 16, 1200],
    cqe_version: 0,
    has_ethernet: false,
    has_atomics: false,
    has_devx: false,
    compresses_cqes: false,
    on_demand: OnDemandPaging {
        implicit: false,
        rc: CONNECTX_4.on_demand.rc.difference(OnDemandOperations::SRQ_RECV),
        xrc: OnDemandOperations::empty(),
        ..CONNECTX_4.on_demand
    },
    ..CONNECTX_4
};

impl Chip {
    /// The one that the environment names.
    pub fn from_env() -> Result<Self> {
        let chip = match Generation::from_env()? {
            Generation::ConnectX6 => CONNECTX_6,
            Generation::ConnectX6Guest => {
                Self { part: 0x101c, has_blue_flame: false, ..CONNECTX_6 }
            }
            Generation::ConnectX4 => CONNECTX_4,
            Generation::ConnectIb => CONNECT_IB,
        };
        let latest = u8::from(CqeVersion::from_env()? == CqeVersion::Indexed);
        Ok(Self { cqe_version: chip.cqe_version.min(latest), ..chip })
    }

    /// The same for a description, which cannot fail. Opening the device reports a bad variable.
    pub fn described() -> Self {
        Self::from_env().unwrap_or(CONNECTX_6)
    }
}
