//! The driver's parts of the commands, from `rdma/qedr-abi.h`.
//!
//! A `doorbell` is an offset in the context's doorbell pages. A `record` is the key of a page where
//! the driver keeps a copy of that doorbell, for the kernel to ring again if the device drops it.

use adverb_uverbs::layouts;

/// In [`OpenContext::understood`]: the driver keeps records.
pub const KEEPS_RECORDS: u32 = 1 << 1;

layouts! {
    OpenContext[8] { understood: u32, reserved: u32 }
    /// The `_elements` are the most that a request takes of its ring. `push` offers to take whole
    /// WQEs through the doorbell pages.
    ContextOpened[56] {
        doorbell_key: u64, doorbell_size: u32, max_send_wr: u32, max_recv_wr: u32, max_srq_wr: u32,
        send_elements: u32, recv_elements: u32, srq_elements: u32, max_cqe: u32, push: [u8; 16],
    }
    PdAllocated[8] { number: u32, reserved: u32 }

    /// Memory that the driver lends.
    RingMemory[16] { address: u64, length: u64 }
    CqCreated[16] { doorbell: u32, id: u16, reserved: u16, record: u64 }

    /// The device puts the handle in each of its CQEs.
    CreateQp[40] { handle_high: u32, handle_low: u32, send: RingMemory, recv: RingMemory }
    /// Only iWARP has `recv_flags_doorbell`. With an SRQ, every `recv_` field is zero.
    QpCreated[48] {
        number: u32, has_atomics: u32, send_doorbell: u32, send_id: u16, send_padding: u16,
        recv_doorbell: u32, recv_id: u16, recv_padding: u16, recv_flags_doorbell: u32,
        reserved: u32, send_record: u64, recv_record: u64,
    }

    CreateSrq[24] { producers: u64, ring: RingMemory }
    SrqCreated[8] { id: u16, reserved: [u16; 3] }
}
