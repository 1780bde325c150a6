//! `<rdma/rdma_cma.h>` and `<infiniband/ib.h>`, under their C names.
//!
//! Enumerations that `adverb-verbs` already numbers are not repeated here.

#![allow(missing_docs, nonstandard_style, reason = "these are the names and types of C")]

use std::ffi::{c_char, c_int, c_void};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use crate::verbs::*;

/// A flag of [`rdma_addrinfo`] that is newer than rdma-core 44.
pub const RAI_SA: c_int = 0x10;

/// The `param` of an [`rdma_cm_event`].
#[derive(Clone, Copy)]
#[repr(C)]
pub union rdma_event_param {
    pub conn: rdma_conn_param,
    pub ud: rdma_ud_param,
    pub arg: u64,
}

declare! {
    const AF_IB: c_int = 27;
    const RAI_PASSIVE: c_int = 1 << 0;
    const RAI_NUMERICHOST: c_int = 1 << 1;
    const RAI_FAMILY: c_int = 1 << 3;
    const RDMA_CM_JOIN_MC_ATTR_ADDRESS: u32 = 1 << 0;
    const RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS: u32 = 1 << 1;
    const RDMA_MC_JOIN_FLAG_FULLMEMBER: u32 = 0;
    const RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER: u32 = 1;
    const RDMA_OPTION_ID: c_int = 0;
    const RDMA_OPTION_IB: c_int = 1;
    const RDMA_OPTION_ID_TOS: c_int = 0;
    const RDMA_OPTION_ID_REUSEADDR: c_int = 1;
    const RDMA_OPTION_ID_AFONLY: c_int = 2;
    const RDMA_OPTION_ID_ACK_TIMEOUT: c_int = 3;
    const RDMA_OPTION_IB_PATH: c_int = 1;

    struct sockaddr_ib {
        sib_family: u16,
        sib_pkey: u16,
        sib_flowinfo: u32,
        sib_addr: ibv_gid,
        sib_sid: u64,
        sib_sid_mask: u64,
        sib_scope_id: u64,
    }

    struct ibv_sa_path_rec {
        dgid: ibv_gid,
        sgid: ibv_gid,
        dlid: u16,
        slid: u16,
        raw_traffic: c_int,
        flow_label: u32,
        hop_limit: u8,
        traffic_class: u8,
        reversible: c_int,
        numb_path: u8,
        pkey: u16,
        sl: u8,
        mtu_selector: u8,
        mtu: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }

    struct rdma_ib_addr { sgid: ibv_gid, dgid: ibv_gid, pkey: u16 }

    struct rdma_addr {
        src_storage: sockaddr_storage,
        dst_storage: sockaddr_storage,
        addr: rdma_ib_addr,
    }

    struct rdma_route { addr: rdma_addr, path_rec: *mut ibv_sa_path_rec, num_paths: c_int }

    struct rdma_event_channel { fd: c_int }

    struct rdma_cm_id {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        qp: *mut ibv_qp,
        route: rdma_route,
        ps: u32,
        port_num: u8,
        event: *mut rdma_cm_event,
        send_cq_channel: *mut ibv_comp_channel,
        send_cq: *mut ibv_cq,
        recv_cq_channel: *mut ibv_comp_channel,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        pd: *mut ibv_pd,
        qp_type: u32,
    }

    struct rdma_conn_param {
        private_data: *const c_void,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }

    struct rdma_ud_param {
        private_data: *const c_void,
        private_data_len: u8,
        ah_attr: ibv_ah_attr,
        qp_num: u32,
        qkey: u32,
    }

    struct rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: u32,
        status: c_int,
        param: rdma_event_param,
    }

    struct rdma_addrinfo {
        ai_flags: c_int,
        ai_family: c_int,
        ai_qp_type: c_int,
        ai_port_space: c_int,
        ai_src_len: socklen_t,
        ai_dst_len: socklen_t,
        ai_src_addr: *mut sockaddr,
        ai_dst_addr: *mut sockaddr,
        ai_src_canonname: *mut c_char,
        ai_dst_canonname: *mut c_char,
        ai_route_len: usize,
        ai_route: *mut c_void,
        ai_connect_len: usize,
        ai_connect: *mut c_void,
        ai_next: *mut rdma_addrinfo,
    }

    struct rdma_cm_join_mc_attr_ex { comp_mask: u32, join_flags: u32, addr: *mut sockaddr }
}

/// Everything that this module declares.
pub const ALL_DECLARATIONS: &[crate::layout::Declarations] = &[DECLARATIONS];
