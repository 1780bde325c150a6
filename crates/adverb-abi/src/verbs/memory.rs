//! Domains, regions, windows and device memory.

use std::ffi::{c_int, c_void};

use super::ibv_context;

declare! {
    const IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS: u32 = 1 << 0;
    const IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT: u32 = 1 << 1;
    const IBV_XRCD_INIT_ATTR_FD: u32 = 1 << 0;
    const IBV_XRCD_INIT_ATTR_OFLAGS: u32 = 1 << 1;
    const IBV_REREG_MR_CHANGE_TRANSLATION: c_int = 1 << 0;
    const IBV_REREG_MR_CHANGE_PD: c_int = 1 << 1;
    const IBV_REREG_MR_CHANGE_ACCESS: c_int = 1 << 2;
    const IBV_ADVISE_MR_ADVICE_PREFETCH: u32 = 0;
    const IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE: u32 = 1;
    const IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT: u32 = 2;
    const IBV_ADVISE_MR_FLAG_FLUSH: u32 = 1 << 0;
    const IBV_DM_MASK_HANDLE: u32 = 1 << 0;

    struct ibv_pd { context: *mut ibv_context, handle: u32 }

    struct ibv_td { context: *mut ibv_context }

    struct ibv_td_init_attr { comp_mask: u32 }

    struct ibv_parent_domain_init_attr {
        pd: *mut ibv_pd,
        td: *mut ibv_td,
        comp_mask: u32,
        alloc: slot!(*mut ibv_pd, *mut c_void, usize, usize, u64 => *mut c_void),
        free: slot!(*mut ibv_pd, *mut c_void, *mut c_void, u64),
        pd_context: *mut c_void,
    }

    struct ibv_xrcd { context: *mut ibv_context }

    struct ibv_xrcd_init_attr { comp_mask: u32, fd: c_int, oflags: c_int }

    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    struct ibv_mw {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        rkey: u32,
        handle: u32,
        r#type: u32,
    }

    struct ibv_mw_bind_info { mr: *mut ibv_mr, addr: u64, length: u64, mw_access_flags: u32 }

    struct ibv_mw_bind { wr_id: u64, send_flags: u32, bind_info: ibv_mw_bind_info }

    struct ibv_alloc_dm_attr { length: usize, log_align_req: u32, comp_mask: u32 }

    struct ibv_dm {
        context: *mut ibv_context,
        memcpy_to_dm: slot!(*mut ibv_dm, u64, *const c_void, usize => c_int),
        memcpy_from_dm: slot!(*mut c_void, *mut ibv_dm, u64, usize => c_int),
        comp_mask: u32,
        handle: u32,
    }
}
