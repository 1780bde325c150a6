//! The driver's parts of commands, from `rdma/irdma-abi.h`.

use adverb_uverbs::layouts;

/// The version that a driver asks for when it opens the device.
pub const VERSION: u8 = 5;
/// The one before, in which the first generation's receives take only the room that they need.
pub const OLD_VERSION: u8 = 4;

/// The bits of `comp_mask` when the device is opened.
pub mod negotiated {
    /// A command gives a queue pair's depths as the program did, and not as numbers of slots.
    pub const RAW_DEPTHS: u64 = 1 << 0;
    /// The answer has `min_slots`.
    pub const MIN_SLOTS: u64 = 1 << 1;
    /// The answer has `max_srq_quanta`.
    pub const SRQ_QUANTA: u64 = 1 << 2;
    /// The driver knows the third generation's WQEs.
    pub const NEW_WQES: u64 = 1 << 3;
}

/// Features of a device.
pub mod feature {
    /// An iWARP connection takes three WQEs to start, not one.
    pub const RTS_EVENT: u64 = 1 << 0;
    pub const RESIZE: u64 = 1 << 1;
    /// CQEs lie 64 bytes apart.
    pub const WIDE_CQES: u64 = 1 << 5;
}

/// Capabilities of a queue pair.
pub mod capability {
    pub const WRITE_WITH_IMMEDIATE: u32 = 1 << 0;
    pub const SEND_WITH_IMMEDIATE: u32 = 1 << 1;
    pub const ROCE: u32 = 1 << 2;
    pub const PUSH: u32 = 1 << 3;
}

/// What a region is registered for.
pub mod purpose {
    pub const MEMORY: u16 = 0;
    pub const QP: u16 = 1;
    pub const CQ: u16 = 2;
    pub const SRQ: u16 = 3;
}

layouts! {
    OpenContext[16] { reserved: u32, version: u8, padding: [u8; 3], comp_mask: u64 }
    /// The older kernel driver, i40iw, answers only as far as `reserved`.
    ContextOpened[80] {
        legacy: [u32; 3], version: u8, reserved: [u8; 3], features: u64, doorbell_key: u64,
        max_sge: u32, max_read_sge: u32, max_inline: u32, max_recv_quanta: u32,
        max_send_quanta: u32, min_entries: u32, max_entries: u32, chunk: u16, generation: u8,
        padding: u8, comp_mask: u64, min_slots: u16, more_padding: u16, max_srq_quanta: u32,
    }
    /// The answer to allocating a PD, or to creating an address handle.
    Numbered[8] { number: u32, reserved: u32 }
    RegisterRegion[8] { purpose: u16, cq_pages: u16, recv_pages: u16, send_pages: u16 }
    CreateCq[16] { ring: u64, shadow: u64 }
    CqCreated[8] { number: u32, entries: u32 }
    ResizeCq[8] { ring: u64 }
    /// Each CQE echoes `cookie`.
    CreateQp[16] { rings: u64, cookie: u64 }
    QpCreated[24] {
        number: u32, send_slots: u32, recv_slots: u32, options: u32, push_index: u16,
        starts_connection: u8, reserved: u8, capabilities: u32,
    }
    ModifyQp[8] { flush_sends: u8, flush_receives: u8, reserved: [u8; 6] }
    QpModified[24] {
        push_key: u64, push_doorbell_key: u64, push_offset: u16, can_push: u8, reserved: [u8; 5],
    }
}
