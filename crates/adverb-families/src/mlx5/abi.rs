//! The driver's parts of the commands, from `rdma/mlx5-abi.h`.
//!
//! A `record` is the address of two words where the driver keeps a queue's counts. An `index` is a
//! number of the driver's choice, which CQEs of version 1 carry.

use adverb_uverbs::dma::page_size;
use adverb_uverbs::method::DRIVERS_OWN;
use adverb_uverbs::{layouts, methods};

/// In [`OpenContext::flags`]: the program may send commands straight to the firmware.
pub const DEVX: u32 = 1 << 0;
/// In [`OpenContext::library_capabilities`]: it allocates its UARs by methods.
pub const ALLOCATES_UARS: u64 = 1 << 1;
/// In [`ContextOpened::present`]: the clock can be mapped.
pub const HAS_CLOCK: u32 = 1 << 0;
/// The device has a local key that stands for no memory.
pub const HAS_NULL_KEY: u32 = 1 << 1;
/// In [`ContextOpened::driver_data`]: these commands have a part for the driver.
pub const DATA_IN_QUERY_DEVICE: u8 = 1 << 0;
pub const DATA_IN_CREATE_AH: u8 = 1 << 1;
/// In [`ContextOpened::least_inline`]: no part of a frame need lie in its WQE.
pub const NO_INLINE_HEADER: u8 = 1;
/// Each frame's Ethernet header must.
pub const INLINE_ETHERNET_HEADER: u8 = 2;
/// In [`DeviceDescribed::flags`]: a DCT may have [`SCATTERS`].
pub const DCTS_SCATTER: u32 = 1 << 3;
/// In [`DeviceDescribed::multi_packet`]: a WQE may hold several frames of one length.
pub const PACKS_EQUAL_FRAMES: u32 = 1 << 1;
/// A WQE may hold a frame in each data segment.
pub const PACKS_FRAMES: u32 = 1 << 2;
/// The one function of [`CreateRss`].
pub const TOEPLITZ: u8 = 1 << 0;
/// The index of every queue, where CQEs are of version 0.
pub const NO_INDEX: u32 = 0xff_ffff;

/// In [`CreateQp::flags`] and [`CreateSrq::flags`]: WQEs are signed.
pub const SIGNED: u32 = 1 << 0;
/// Short messages may arrive in their CQEs.
pub const SCATTERS: u32 = 1 << 1;
/// The driver has mapped a doorbell for it, as it does in a thread domain.
pub const NAMES_REGISTER: u32 = 1 << 3;
/// A queue pair of the driver's own type is a DCT, or a DCI.
pub const IS_DCT: u32 = 1 << 4;
pub const IS_DCI: u32 = 1 << 5;
/// The responses to reads and atomics may arrive in their CQEs, although not every send is
/// signaled.
pub const SCATTERS_RESPONSES: u32 = 1 << 8;
/// The driver has allocated a page of doorbells for it by a method.
pub const NAMES_UAR: u32 = 1 << 10;

/// In [`CreateCq::flags`]: its 64-byte CQEs are padded to 128.
pub const CQ_PADDED: u16 = 1 << 0;
/// It has a `uar` of its own.
pub const CQ_NAMES_UAR: u16 = 1 << 1;
/// Its timestamps are times of day.
pub const CQ_REAL_TIME: u16 = 1 << 2;

/// What can be mapped from the device file.
#[derive(Clone, Copy)]
pub enum Page {
    /// The first of the pages of doorbells.
    Uar = 0,
    Clock = 5,
    ClockInfo = 7,
    /// The first page of device memory.
    DeviceMemory = 8,
}

impl Page {
    /// Its offset in the file.
    pub fn offset(self) -> usize {
        self.offset_of(0)
    }

    /// That of the page with this `index` among those of its kind.
    pub fn offset_of(self, index: u16) -> usize {
        let [low, high] = index.to_le_bytes().map(usize::from);
        (high << 16 | (self as usize) << 8 | low) * page_size()
    }
}

methods! {
    /// Allocates device memory, which starts at `start` in the [page](Page::DeviceMemory) with the
    /// index `page`. `alignment` is a logarithm, and any `kind` but zero is for steering.
    AllocDeviceMemory = (14, 0), 0, "allocating device memory" {
        Made handle: u32, Given length: u64, Given alignment: u32, Answer start: u64 = DRIVERS_OWN,
        Answer page: u16, Given kind: Option<u64>,
    }
}

layouts! {
    /// The last `own_registers` of the send doorbells go to one queue pair each.
    OpenContext[32] {
        registers: u32, own_registers: u32, flags: u32, comp_mask: u32, max_cqe_version: u8,
        reserved: [u8; 7], library_capabilities: u64,
    }
    /// The sizes are those of the longest WQEs, in bytes.
    ContextOpened[72] {
        max_qp: u32, register_size: u32, registers: u32, cache_line: u32, send_size: u16,
        recv_size: u16, max_send_blocks: u32, max_recv_wr: u32, max_srq_wr: u32, ports: u16,
        flow_actions: u16, present: u32, length: u32, cqe_version: u8, driver_data: u8,
        least_inline: u8, clock_info_versions: u8, clock_offset: u64, page_shift: u32,
        doorbell_pages_per_page: u32, dynamic_registers: u32, null_key: u32,
    }
    /// The rates are in kbit/s, and `paced_types` has a bit for each type of queue pair.
    DeviceDescribed[64] {
        comp_mask: u32, length: u32, tso: [u32; 2], rss: [u64; 2], max_compressed: u32,
        compression_formats: u32, least_rate: u32, most_rate: u32, paced_types: u32,
        pacing_flags: u32, multi_packet: u32, flags: u32,
    }
    /// It is big enough for any number that names an object.
    Numbered[8] { number: u32, reserved: u32 }
    PdAllocated[4] { number: u32 }
    AhCreated[16] { length: u32, mac: [u8; 6], reserved: [u8; 6] }

    CreateCq[32] {
        ring: u64, record: u64, cqe_size: u32, compresses: u8, compression_format: u8, flags: u16,
        uar: u16, reserved: [u16; 3],
    }
    ResizeCq[16] { ring: u64, cqe_size: u16, reserved: [u16; 3] }
    CreateSrq[32] { ring: u64, record: u64, flags: u32, padding: u32, index: u32, reserved: u32 }

    /// The receive ring comes first in `rings`. Its WQEs have `1 << recv_shift` bytes. Only a raw
    /// packet queue pair has a `separate_send_ring`, and a DCT has its key there.
    CreateQp[56] {
        rings: u64, record: u64, send_blocks: u32, recv_entries: u32, recv_shift: u32, flags: u32,
        index: u32, register: u32, separate_send_ring: u64, reserved: u64,
    }
    CreateWq[48] {
        ring: u64, record: u64, entries: u32, shift: u32, index: u32, flags: u32, striding: [u32; 4],
    }
    ModifyWq[8] { comp_mask: u32, reserved: u32 }
    /// The first two sizes shape the bursts of a rate limit.
    ModifyQp[16] { comp_mask: u32, burst_size: u32, packet_size: u16, reserved: u16, ece: u32 }
    CreateRss[152] {
        fields: u64, function: u8, key_length: u8, reserved: [u8; 6], key: [u8; 128], comp_mask: u32,
        flags: u32,
    }
    QpCreated[40] { register: u32, reserved: [u32; 9] }
    /// A DCT gets its `number` as it enters RTR.
    DctModified[8] { length: u32, number: u32 }

    /// The time was `nanoseconds` when the clock read `cycles`. `sequence` is odd during an update.
    ClockInfo[56] {
        sequence: u32, reserved: u32, nanoseconds: u64, cycles: u64, fraction: u64, multiplier: u32,
        shift: u32, mask: u64, valid_for: u64,
    }
}

/// A send doorbell, as [`QpCreated`] numbers it. A page has room for four, of which two are in use.
#[derive(Clone, Copy)]
pub struct RegisterIndex(pub u32);

impl RegisterIndex {
    /// Its place among those in use.
    pub fn place(self) -> u32 {
        self.0 / 4 * 2 + self.0 % 2
    }

    /// Where it lies in the pages of doorbells, if each has `size` bytes.
    pub fn offset(self, size: u32) -> usize {
        (self.0 / 4) as usize * page_size() + 0x800 + (self.0 % 4 * size) as usize
    }
}
