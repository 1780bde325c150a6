//! Flow rules, work queues and indirection tables.

use std::ffi::{c_int, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use super::{ibv_context, ibv_cq, ibv_pd, ibv_recv_wr};

declare! {
    const IBV_FLOW_ATTR_FLAGS_DONT_TRAP: u32 = 1 << 1;
    const IBV_RAW_PACKET_CAP_CVLAN_STRIPPING: u32 = 1 << 0;
    const IBV_RAW_PACKET_CAP_IP_CSUM: u32 = 1 << 2;
    const IBV_RX_HASH_FUNC_TOEPLITZ: u8 = 1 << 0;
    const IBV_WQT_RQ: u32 = 0;
    const IBV_WQ_INIT_ATTR_FLAGS: u32 = 1 << 0;
    const IBV_WQ_FLAGS_CVLAN_STRIPPING: u32 = 1 << 0;

    struct ibv_flow { comp_mask: u32, context: *mut ibv_context, handle: u32 }

    struct ibv_flow_attr {
        comp_mask: u32,
        r#type: u32,
        size: u16,
        priority: u16,
        num_of_specs: u8,
        port: u8,
        flags: u32,
    }

    // Every specification starts as this one does.
    struct ibv_flow_spec_action_drop { r#type: u32, size: u16 }

    struct ibv_flow_spec_action_tag { r#type: u32, size: u16, tag_id: u32 }

    struct ibv_flow_spec_eth { r#type: u32, size: u16, val: [u16; 8], mask: [u16; 8] }

    struct ibv_flow_spec_ipv4 { r#type: u32, size: u16, val: [u32; 2], mask: [u32; 2] }

    struct ibv_flow_spec_ipv4_ext { r#type: u32, size: u16, val: [u32; 3], mask: [u32; 3] }

    struct ibv_flow_spec_ipv6 { r#type: u32, size: u16, val: [u32; 10], mask: [u32; 10] }

    struct ibv_flow_spec_tcp_udp { r#type: u32, size: u16, val: [u16; 2], mask: [u16; 2] }

    struct ibv_wq {
        context: *mut ibv_context,
        wq_context: *mut c_void,
        pd: *mut ibv_pd,
        cq: *mut ibv_cq,
        wq_num: u32,
        handle: u32,
        state: u32,
        wq_type: u32,
        post_recv: slot!(*mut ibv_wq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr => c_int),
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
        comp_mask: u32,
    }

    struct ibv_wq_init_attr {
        wq_context: *mut c_void,
        wq_type: u32,
        max_wr: u32,
        max_sge: u32,
        pd: *mut ibv_pd,
        cq: *mut ibv_cq,
        comp_mask: u32,
        create_flags: u32,
    }

    struct ibv_wq_attr {
        attr_mask: u32,
        wq_state: u32,
        curr_wq_state: u32,
        flags: u32,
        flags_mask: u32,
    }

    struct ibv_rwq_ind_table {
        context: *mut ibv_context,
        ind_tbl_handle: c_int,
        ind_tbl_num: c_int,
        comp_mask: u32,
    }

    struct ibv_rwq_ind_table_init_attr {
        log_ind_tbl_size: u32,
        ind_tbl: *mut *mut ibv_wq,
        comp_mask: u32,
    }

    struct ibv_rx_hash_conf {
        rx_hash_function: u8,
        rx_hash_key_len: u8,
        rx_hash_key: *mut u8,
        rx_hash_fields_mask: u64,
    }
}
