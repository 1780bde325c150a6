//! Completion queues, their channels and their entries.

use std::ffi::{c_int, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use super::{ibv_context, ibv_pd};

declare! {
    const IBV_CQ_INIT_ATTR_MASK_FLAGS: u32 = 1 << 0;
    const IBV_CQ_INIT_ATTR_MASK_PD: u32 = 1 << 1;
    const IBV_CREATE_CQ_ATTR_SINGLE_THREADED: u32 = 1 << 0;
    const IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN: u32 = 1 << 1;
    const IBV_CQ_ATTR_MODERATE: u32 = 1 << 0;
    const IBV_WC_STANDARD_FLAGS: u64 = 0x7f;
    const IBV_WC_EX_WITH_COMPLETION_TIMESTAMP: u64 = 1 << 7;
    const IBV_WC_EX_WITH_CVLAN: u64 = 1 << 8;
    const IBV_WC_EX_WITH_FLOW_TAG: u64 = 1 << 9;
    const IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK: u64 = 1 << 11;

    struct ibv_moderate_cq { cq_count: u16, cq_period: u16 }

    struct ibv_modify_cq_attr { attr_mask: u32, moderate: ibv_moderate_cq }

    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    struct ibv_comp_channel { context: *mut ibv_context, fd: c_int, refcnt: c_int }

    struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }

    struct ibv_poll_cq_attr { comp_mask: u32 }

    struct ibv_cq_ex {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: slot!(*mut ibv_cq_ex, *mut ibv_poll_cq_attr => c_int),
        next_poll: slot!(*mut ibv_cq_ex => c_int),
        end_poll: slot!(*mut ibv_cq_ex),
        read_opcode: slot!(*mut ibv_cq_ex => u32),
        read_vendor_err: slot!(*mut ibv_cq_ex => u32),
        read_byte_len: slot!(*mut ibv_cq_ex => u32),
        read_imm_data: slot!(*mut ibv_cq_ex => u32),
        read_qp_num: slot!(*mut ibv_cq_ex => u32),
        read_src_qp: slot!(*mut ibv_cq_ex => u32),
        read_wc_flags: slot!(*mut ibv_cq_ex => u32),
        read_slid: slot!(*mut ibv_cq_ex => u32),
        read_sl: slot!(*mut ibv_cq_ex => u8),
        read_dlid_path_bits: slot!(*mut ibv_cq_ex => u8),
        read_completion_ts: slot!(*mut ibv_cq_ex => u64),
        read_cvlan: slot!(*mut ibv_cq_ex => u16),
        read_flow_tag: slot!(*mut ibv_cq_ex => u32),
        read_tm_info: slot!(*mut ibv_cq_ex, *mut c_void),
        read_completion_wallclock_ns: slot!(*mut ibv_cq_ex => u64),
    }
}
