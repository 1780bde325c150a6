//! Queue pairs and shared receive queues.

use std::ffi::{c_int, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use super::{
    ibv_ah_attr, ibv_context, ibv_cq, ibv_pd, ibv_rwq_ind_table, ibv_rx_hash_conf, ibv_xrcd,
};

declare! {
    const IBV_QPT_DRIVER: u32 = 0xff;
    const IBV_QP_INIT_ATTR_PD: u32 = 1 << 0;
    const IBV_QP_INIT_ATTR_XRCD: u32 = 1 << 1;
    const IBV_QP_INIT_ATTR_CREATE_FLAGS: u32 = 1 << 2;
    const IBV_QP_INIT_ATTR_MAX_TSO_HEADER: u32 = 1 << 3;
    const IBV_QP_INIT_ATTR_IND_TABLE: u32 = 1 << 4;
    const IBV_QP_INIT_ATTR_RX_HASH: u32 = 1 << 5;
    const IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;
    const IBV_QP_CREATE_BLOCK_SELF_MCAST_LB: u32 = 1 << 1;
    const IBV_QP_CREATE_CVLAN_STRIPPING: u32 = 1 << 9;
    const IBV_QP_OPEN_ATTR_NUM: u32 = 1 << 0;
    const IBV_QP_OPEN_ATTR_XRCD: u32 = 1 << 1;
    const IBV_QP_OPEN_ATTR_CONTEXT: u32 = 1 << 2;
    const IBV_QP_OPEN_ATTR_TYPE: u32 = 1 << 3;
    const IBV_SRQ_MAX_WR: c_int = 1 << 0;
    const IBV_SRQ_LIMIT: c_int = 1 << 1;
    const IBV_SRQT_BASIC: u32 = 0;
    const IBV_SRQT_XRC: u32 = 1;
    const IBV_SRQ_INIT_ATTR_TYPE: u32 = 1 << 0;
    const IBV_SRQ_INIT_ATTR_PD: u32 = 1 << 1;
    const IBV_SRQ_INIT_ATTR_XRCD: u32 = 1 << 2;
    const IBV_SRQ_INIT_ATTR_CQ: u32 = 1 << 3;

    struct ibv_qp {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
        state: u32,
        qp_type: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    struct ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
    }

    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        xrcd: *mut ibv_xrcd,
        create_flags: u32,
        max_tso_header: u16,
        rwq_ind_tbl: *mut ibv_rwq_ind_table,
        rx_hash_conf: ibv_rx_hash_conf,
        source_qpn: u32,
        send_ops_flags: u64,
    }

    struct ibv_qp_open_attr {
        comp_mask: u32,
        qp_num: u32,
        xrcd: *mut ibv_xrcd,
        qp_context: *mut c_void,
        qp_type: u32,
    }

    struct ibv_qp_rate_limit_attr {
        rate_limit: u32, max_burst_sz: u32, typical_pkt_sz: u16, comp_mask: u32,
    }

    struct ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }

    struct ibv_ece { vendor_id: u32, options: u32, comp_mask: u32 }

    struct ibv_srq {
        context: *mut ibv_context,
        srq_context: *mut c_void,
        pd: *mut ibv_pd,
        handle: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    struct ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }

    struct ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }

    struct ibv_srq_init_attr_ex {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
        comp_mask: u32,
        srq_type: u32,
        pd: *mut ibv_pd,
        xrcd: *mut ibv_xrcd,
        cq: *mut ibv_cq,
        tm_cap: [u32; 2],
    }
}
