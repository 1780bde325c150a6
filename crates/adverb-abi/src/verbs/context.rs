//! An open device, and the function tables that the header's inline verbs call through.

use std::ffi::{c_int, c_void};

use super::*;

/// The `abi_compat` of a context that lies at the end of a [`verbs_context`].
pub const VERBS_ABI_IS_EXTENDED: usize = usize::MAX;

/// A slot that stays null, which the header's inline verbs take to mean `EOPNOTSUPP`.
type Unused = slot!();

declare! {
    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t,
        abi_compat: usize,
    }

    struct ibv_context_ops {
        _compat_query_device: slot!(*mut ibv_context, *mut ibv_device_attr => c_int),
        _compat_query_port: slot!(*mut ibv_context, u8, *mut ibv_port_attr => c_int),
        _compat_alloc_pd: Unused,
        _compat_dealloc_pd: Unused,
        _compat_reg_mr: Unused,
        _compat_rereg_mr: Unused,
        _compat_dereg_mr: Unused,
        alloc_mw: slot!(*mut ibv_pd, u32 => *mut ibv_mw),
        bind_mw: slot!(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind => c_int),
        dealloc_mw: slot!(*mut ibv_mw => c_int),
        _compat_create_cq: Unused,
        poll_cq: slot!(*mut ibv_cq, c_int, *mut ibv_wc => c_int),
        req_notify_cq: slot!(*mut ibv_cq, c_int => c_int),
        _compat_cq_event: Unused,
        _compat_resize_cq: Unused,
        _compat_destroy_cq: Unused,
        _compat_create_srq: Unused,
        _compat_modify_srq: Unused,
        _compat_query_srq: Unused,
        _compat_destroy_srq: Unused,
        post_srq_recv: slot!(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr => c_int),
        _compat_create_qp: Unused,
        _compat_query_qp: Unused,
        _compat_modify_qp: Unused,
        _compat_destroy_qp: Unused,
        post_send: slot!(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr => c_int),
        post_recv: slot!(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr => c_int),
        _compat_create_ah: Unused,
        _compat_destroy_ah: Unused,
        _compat_attach_mcast: Unused,
        _compat_detach_mcast: Unused,
        _compat_async_event: Unused,
    }

    // Newer releases add slots at the front, and read `sz` to learn that this table lacks them.
    struct verbs_context {
        query_port: slot!(*mut ibv_context, u8, *mut ibv_port_attr, usize => c_int),
        advise_mr: slot!(*mut ibv_pd, u32, u32, *mut ibv_sge, u32 => c_int),
        alloc_null_mr: slot!(*mut ibv_pd => *mut ibv_mr),
        read_counters: Unused,
        attach_counters_point_flow: Unused,
        create_counters: Unused,
        destroy_counters: Unused,
        reg_dm_mr: slot!(*mut ibv_pd, *mut ibv_dm, u64, usize, u32 => *mut ibv_mr),
        alloc_dm: slot!(*mut ibv_context, *mut ibv_alloc_dm_attr => *mut ibv_dm),
        free_dm: slot!(*mut ibv_dm => c_int),
        modify_flow_action_esp: Unused,
        destroy_flow_action: Unused,
        create_flow_action_esp: Unused,
        modify_qp_rate_limit: slot!(*mut ibv_qp, *mut ibv_qp_rate_limit_attr => c_int),
        alloc_parent_domain:
            slot!(*mut ibv_context, *mut ibv_parent_domain_init_attr => *mut ibv_pd),
        dealloc_td: slot!(*mut ibv_td => c_int),
        alloc_td: slot!(*mut ibv_context, *mut ibv_td_init_attr => *mut ibv_td),
        modify_cq: slot!(*mut ibv_cq, *mut ibv_modify_cq_attr => c_int),
        post_srq_ops: Unused,
        destroy_rwq_ind_table: slot!(*mut ibv_rwq_ind_table => c_int),
        create_rwq_ind_table:
            slot!(*mut ibv_context, *mut ibv_rwq_ind_table_init_attr => *mut ibv_rwq_ind_table),
        destroy_wq: slot!(*mut ibv_wq => c_int),
        modify_wq: slot!(*mut ibv_wq, *mut ibv_wq_attr => c_int),
        create_wq: slot!(*mut ibv_context, *mut ibv_wq_init_attr => *mut ibv_wq),
        query_rt_values: slot!(*mut ibv_context, *mut ibv_values_ex => c_int),
        create_cq_ex: slot!(*mut ibv_context, *mut ibv_cq_init_attr_ex => *mut ibv_cq_ex),
        r#priv: *mut c_void,
        query_device_ex: slot!(
            *mut ibv_context, *mut ibv_query_device_ex_input, *mut ibv_device_attr_ex, usize
            => c_int
        ),
        ibv_destroy_flow: slot!(*mut ibv_flow => c_int),
        ABI_placeholder2: Unused,
        ibv_create_flow: slot!(*mut ibv_qp, *mut ibv_flow_attr => *mut ibv_flow),
        ABI_placeholder1: Unused,
        open_qp: slot!(*mut ibv_context, *mut ibv_qp_open_attr => *mut ibv_qp),
        create_qp_ex: slot!(*mut ibv_context, *mut ibv_qp_init_attr_ex => *mut ibv_qp),
        get_srq_num: slot!(*mut ibv_srq, *mut u32 => c_int),
        create_srq_ex: slot!(*mut ibv_context, *mut ibv_srq_init_attr_ex => *mut ibv_srq),
        open_xrcd: slot!(*mut ibv_context, *mut ibv_xrcd_init_attr => *mut ibv_xrcd),
        close_xrcd: slot!(*mut ibv_xrcd => c_int),
        _ABI_placeholder3: u64,
        sz: usize,
        context: ibv_context,
    }
}
