//! Work requests, as lists and through the builder.

use std::ffi::{c_int, c_void};

use super::{ibv_ah, ibv_mw, ibv_mw_bind_info, ibv_qp};

declare! {
    const IBV_WR_RDMA_WRITE: u32 = 0;
    const IBV_WR_RDMA_WRITE_WITH_IMM: u32 = 1;
    const IBV_WR_SEND: u32 = 2;
    const IBV_WR_SEND_WITH_IMM: u32 = 3;
    const IBV_WR_RDMA_READ: u32 = 4;
    const IBV_WR_ATOMIC_CMP_AND_SWP: u32 = 5;
    const IBV_WR_ATOMIC_FETCH_AND_ADD: u32 = 6;
    const IBV_WR_LOCAL_INV: u32 = 7;
    const IBV_WR_BIND_MW: u32 = 8;
    const IBV_WR_SEND_WITH_INV: u32 = 9;
    const IBV_WR_TSO: u32 = 10;
    const IBV_WR_ATOMIC_WRITE: u32 = 15;

    struct ibv_sge { addr: u64, length: u32, lkey: u32 }

    struct ibv_data_buf { addr: *mut c_void, length: usize }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: ibv_send_target,
        qp_type: ibv_send_xrc,
        bind_mw: ibv_send_bind,
    }

    struct ibv_send_rdma = "typeof(((struct ibv_send_wr *)0)->wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
    }

    struct ibv_send_atomic = "typeof(((struct ibv_send_wr *)0)->wr.atomic)" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    struct ibv_send_ud = "typeof(((struct ibv_send_wr *)0)->wr.ud)" {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    struct ibv_send_xrc = "typeof(((struct ibv_send_wr *)0)->qp_type.xrc)" { remote_srqn: u32 }

    struct ibv_send_bind = "typeof(((struct ibv_send_wr *)0)->bind_mw)" {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }

    // It shares its place with `bind_mw`.
    struct ibv_send_tso = "typeof(((struct ibv_send_wr *)0)->tso)" {
        hdr: *mut c_void,
        hdr_sz: u16,
        mss: u16,
    }

    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: slot!(*mut ibv_qp_ex, u32, u64, u64, u64),
        wr_atomic_fetch_add: slot!(*mut ibv_qp_ex, u32, u64, u64),
        wr_bind_mw: slot!(*mut ibv_qp_ex, *mut ibv_mw, u32, *mut ibv_mw_bind_info),
        wr_local_inv: slot!(*mut ibv_qp_ex, u32),
        wr_rdma_read: slot!(*mut ibv_qp_ex, u32, u64),
        wr_rdma_write: slot!(*mut ibv_qp_ex, u32, u64),
        wr_rdma_write_imm: slot!(*mut ibv_qp_ex, u32, u64, u32),
        wr_send: slot!(*mut ibv_qp_ex),
        wr_send_imm: slot!(*mut ibv_qp_ex, u32),
        wr_send_inv: slot!(*mut ibv_qp_ex, u32),
        wr_send_tso: slot!(*mut ibv_qp_ex, *mut c_void, u16, u16),
        wr_set_ud_addr: slot!(*mut ibv_qp_ex, *mut ibv_ah, u32, u32),
        wr_set_xrc_srqn: slot!(*mut ibv_qp_ex, u32),
        wr_set_inline_data: slot!(*mut ibv_qp_ex, *mut c_void, usize),
        wr_set_inline_data_list: slot!(*mut ibv_qp_ex, usize, *const ibv_data_buf),
        wr_set_sge: slot!(*mut ibv_qp_ex, u32, u64, u32),
        wr_set_sge_list: slot!(*mut ibv_qp_ex, usize, *const ibv_sge),
        wr_start: slot!(*mut ibv_qp_ex),
        wr_complete: slot!(*mut ibv_qp_ex => c_int),
        wr_abort: slot!(*mut ibv_qp_ex),
        wr_atomic_write: slot!(*mut ibv_qp_ex, u32, u64, *const c_void),
    } later {
        wr_flush: slot!(*mut ibv_qp_ex, u32, u64, usize, u8, u8),
    }
}

/// The part of a send request that depends on its opcode and transport.
#[derive(Clone, Copy)]
#[repr(C)]
pub union ibv_send_target {
    pub rdma: ibv_send_rdma,
    pub atomic: ibv_send_atomic,
    pub ud: ibv_send_ud,
}
