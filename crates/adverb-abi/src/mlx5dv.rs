//! `<infiniband/mlx5dv.h>`, under its C names.
//!
//! Its structs grow at the end, and a mask says which later fields a program has. So each of those
//! here is only as long as the part in use, and is read and written a field at a time.

#![allow(missing_docs, nonstandard_style, reason = "these are the names and types of C")]

use std::ffi::c_void;

use crate::verbs::{ibv_ah, ibv_cq, ibv_dm, ibv_pd, ibv_qp, ibv_srq};

/// A flag that is newer than rdma-core 44.
pub const MLX5DV_CONTEXT_FLAGS_BLUEFLAME: u64 = 1 << 8;
/// A bit of `mlx5dv_context.comp_mask` that is newer too, and the place of the two fields that it
/// names: `max_dc_rd_atom` and `max_dc_init_rd_atom`.
pub const MLX5DV_CONTEXT_MASK_MAX_DC_RD_ATOM: u64 = 1 << 14;
pub const OFFSET_OF_MAX_DC_RD_ATOM: usize = 152;
/// A type of UAR that is newer too.
pub const MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED: u32 = 1 << 31;

declare! {
    const MLX5DV_CONTEXT_FLAGS_CQE_V1: u64 = 1 << 0;
    const MLX5DV_CONTEXT_FLAGS_MPW_ALLOWED: u64 = 1 << 2;
    const MLX5DV_CONTEXT_FLAGS_ENHANCED_MPW: u64 = 1 << 3;
    const MLX5DV_CONTEXT_MASK_CQE_COMPRESION: u64 = 1 << 0;
    const MLX5DV_CONTEXT_FLAGS_DEVX: u32 = 1 << 0;
    const MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE: u64 = 1 << 0;
    const MLX5DV_CQ_INIT_ATTR_MASK_FLAGS: u64 = 1 << 1;
    const MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE: u64 = 1 << 2;
    const MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS: u64 = 1 << 0;
    const MLX5DV_QP_INIT_ATTR_MASK_DC: u64 = 1 << 1;
    const MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS: u64 = 1 << 2;
    const MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS: u64 = 1 << 3;
    const MLX5DV_DCTYPE_DCT: u32 = 1;
    const MLX5DV_DCTYPE_DCI: u32 = 2;
    const MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE: u32 = 1 << 3;
    const MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE: u32 = 1 << 4;
    const MLX5DV_QP_EX_WITH_RAW_WQE: u64 = 1 << 3;
    const MLX5DV_OBJ_QP: u64 = 1 << 0;
    const MLX5DV_OBJ_CQ: u64 = 1 << 1;
    const MLX5DV_OBJ_SRQ: u64 = 1 << 2;
    const MLX5DV_OBJ_DM: u64 = 1 << 4;
    const MLX5DV_OBJ_AH: u64 = 1 << 5;
    const MLX5DV_OBJ_PD: u64 = 1 << 6;
    const MLX5DV_SRQ_MASK_SRQN: u64 = 1 << 0;
    const MLX5DV_UAR_ALLOC_TYPE_NC: u32 = 1;

    struct mlx5dv_context { version: u8, flags: u64, comp_mask: u64, cqe_comp_caps: [u32; 2] }
    struct mlx5dv_clock_info {
        nsec: u64, last_cycles: u64, frac: u64, mult: u32, shift: u32, mask: u64,
    }
    struct mlx5dv_context_attr { flags: u32, comp_mask: u64 }
    struct mlx5dv_cq_init_attr { comp_mask: u64, cqe_comp_res_format: u8, flags: u32, cqe_size: u16 }
    struct mlx5dv_dc_init_attr { dc_type: u32, dct_access_key: u64 }
    struct mlx5dv_qp_init_attr {
        comp_mask: u64, create_flags: u32, dc_init_attr: mlx5dv_dc_init_attr, send_ops_flags: u64,
    }

    struct mlx5dv_qp { dbrec: u64, sq: mlx5dv_ring, rq: mlx5dv_ring, bf: mlx5dv_register, comp_mask: u64 }
    struct mlx5dv_cq {
        buf: u64, dbrec: u64, cqe_cnt: u32, cqe_size: u32, cq_uar: u64, cqn: u32, comp_mask: u64,
    }
    struct mlx5dv_srq {
        buf: u64, dbrec: u64, stride: u32, head: u32, tail: u32, comp_mask: u64, srqn: u32,
    }
    struct mlx5dv_dm { buf: u64, length: u64, comp_mask: u64 }
    struct mlx5dv_ah { av: u64, comp_mask: u64 }
    struct mlx5dv_pd { pdn: u32, comp_mask: u64 }
    struct mlx5dv_obj {
        qp: Exposure<ibv_qp, mlx5dv_qp>,
        cq: Exposure<ibv_cq, mlx5dv_cq>,
        srq: Exposure<ibv_srq, mlx5dv_srq>,
        rwq: Exposure<c_void, c_void>,
        dm: Exposure<ibv_dm, mlx5dv_dm>,
        ah: Exposure<ibv_ah, mlx5dv_ah>,
        pd: Exposure<ibv_pd, mlx5dv_pd>,
    }

    struct mlx5dv_devx_umem { umem_id: u32 }
    struct mlx5dv_devx_umem_in {
        addr: *mut c_void, size: usize, access: u32, pgsz_bitmap: u64, comp_mask: u64,
    }
    struct mlx5dv_devx_uar { reg_addr: u64, base_addr: u64, page_id: u32, mmap_off: u64, comp_mask: u64 }
    struct mlx5dv_devx_event_channel { fd: i32 }
    struct mlx5dv_devx_cmd_comp { fd: i32 }
}

/// The builder's functions for mlx5. Those for keys and copying are null.
#[derive(Default)]
#[repr(C)]
pub struct mlx5dv_qp_ex {
    pub comp_mask: u64,
    pub wr_set_dc_addr: Option<unsafe extern "C" fn(*const mlx5dv_qp_ex, *mut ibv_ah, u32, u64)>,
    pub earlier: [usize; 7],
    pub wr_raw_wqe: Option<unsafe extern "C" fn(*const mlx5dv_qp_ex, *const c_void)>,
    pub wr_set_dc_addr_stream:
        Option<unsafe extern "C" fn(*const mlx5dv_qp_ex, *mut ibv_ah, u32, u64, u16)>,
    pub later: [usize; 2],
}

/// An object, and where to describe it. C gives these structs no name.
#[repr(C)]
pub struct Exposure<I, O> {
    pub object: *mut I,
    pub out: *mut O,
}

impl<I, O> Clone for Exposure<I, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I, O> Copy for Exposure<I, O> {}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct mlx5dv_ring {
    pub buf: u64,
    pub wqe_cnt: u32,
    pub stride: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct mlx5dv_register {
    pub reg: u64,
    pub size: u32,
}

/// All that this module declares.
pub const ALL_DECLARATIONS: &[crate::layout::Declarations] = &[DECLARATIONS];
