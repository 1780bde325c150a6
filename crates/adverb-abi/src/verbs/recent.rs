//! What rdma-core 44 lacks altogether.

use std::ffi::{c_int, c_void};

/// A buffer's handle, which programs do not look into.
pub enum ibv_buf {}

declare! {
    const IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC: u32 = 1 << 2;
    const IBV_REG_MR_MASK_IOVA: u64 = 1 << 0;
    const IBV_REG_MR_MASK_ADDR: u64 = 1 << 1;
    const IBV_REG_MR_MASK_FD: u64 = 1 << 2;
    const IBV_REG_MR_MASK_FD_OFFSET: u64 = 1 << 3;
    const IBV_REG_MR_MASK_BUF: u64 = 1 << 5;

    struct ibv_mr_init_attr {
        length: usize,
        access: u32,
        comp_mask: u64,
        iova: u64,
        addr: *mut c_void,
        fd: c_int,
        fd_offset: u64,
        dmah: *mut c_void,
    } later {
        buf: *mut ibv_buf,
    }
}
