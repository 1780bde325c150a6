//! `<infiniband/efadv.h>`, under its C names.
//!
//! Each call gives the size of its struct, which has grown from release to release.

#![allow(missing_docs, nonstandard_style, reason = "these are the names and types of C")]

use std::ffi::c_int;

/// A capability that is newer than rdma-core 44.
pub const EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE: u32 = 1 << 3;

declare! {
    const EFADV_QP_DRIVER_TYPE_SRD: u32 = 0;
    const EFADV_DEVICE_ATTR_CAPS_RDMA_READ: u32 = 1 << 0;
    const EFADV_DEVICE_ATTR_CAPS_RNR_RETRY: u32 = 1 << 1;
    const EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID: u32 = 1 << 2;
    const EFADV_WC_EX_WITH_SGID: u64 = 1 << 0;

    struct efadv_device_attr {
        comp_mask: u64,
        max_sq_wr: u32,
        max_rq_wr: u32,
        max_sq_sge: u16,
        max_rq_sge: u16,
        inline_buf_size: u16,
    } later { inline_buf_size_ex: u16, device_caps: u32, max_rdma_size: u32 }

    struct efadv_ah_attr { comp_mask: u64, ahn: u16, reserved: [u8; 6] }

    struct efadv_qp_init_attr { comp_mask: u64, driver_qp_type: u32 }
        later { flags: u16, sl: u8, r#reserved: u8, wr_flags: u64 }

    struct efadv_cq_init_attr { comp_mask: u64, wc_flags: u64 }
        later { r#flags: u64, ext_mem_dmabuf: [u64; 4] }

    struct efadv_cq {
        comp_mask: u64,
        wc_read_sgid: slot!(*mut efadv_cq, *mut [u8; 16] => c_int),
    } later { wc_is_unsolicited: slot!(*mut efadv_cq => bool) }
}

/// The argument of `efadv_get_max_sq_depth`, which is newer than rdma-core 44.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct efadv_sq_depth_attr {
    pub comp_mask: u64,
    pub flags: u32,
    pub max_send_sge: u32,
    pub max_rdma_sge: u32,
    pub max_inline_data: u32,
}

/// The argument of `efadv_get_max_rq_depth`, which is newer than rdma-core 44.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct efadv_rq_depth_attr {
    pub comp_mask: u64,
    pub max_recv_sge: u32,
}

/// All that this module declares.
pub const ALL_DECLARATIONS: &[crate::layout::Declarations] = &[DECLARATIONS];
