//! Every function of rdma-core 44 to 65 that programs call, by version and way of failing.

use super::Version::{Inline, Named, Private};
use super::{Failure, Group};

macro_rules! groups {
    ($($version:ident $(($node:literal))? $failure:ident: $($name:ident)+;)+) => {
        &[$(Group {
            version: $version $(($node))?,
            failure: Failure::$failure,
            names: &[$(stringify!($name)),+],
        }),+]
    };
}

/// The functions of libibverbs.
pub(super) const LIBIBVERBS: &[Group] = groups! {
    Named("IBVERBS_1.0") Errno: ibv_destroy_comp_channel;
    Named("IBVERBS_1.0") MinusOne: ibv_rate_to_mult ibv_read_sysfs_file;
    Named("IBVERBS_1.0") Null: ibv_create_comp_channel ibv_get_sysfs_path;
    Named("IBVERBS_1.0") Zero: ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern
        ibv_copy_qp_attr_from_kern mult_to_ibv_rate;
    Named("IBVERBS_1.1") Errno: ibv_attach_mcast ibv_dealloc_pd ibv_dereg_mr ibv_destroy_ah
        ibv_destroy_cq ibv_destroy_qp ibv_destroy_srq ibv_detach_mcast ibv_dofork_range
        ibv_dontfork_range ibv_fork_init ibv_modify_qp ibv_modify_srq ibv_query_device
        ibv_query_port ibv_query_qp ibv_query_srq ibv_resize_cq ibv_resolve_eth_l2_from_gid;
    Named("IBVERBS_1.1") MinusOne: ibv_close_device ibv_get_async_event ibv_get_cq_event
        ibv_init_ah_from_wc ibv_query_gid ibv_query_pkey ibv_rate_to_mbps ibv_rereg_mr;
    Named("IBVERBS_1.1") Null: ibv_alloc_pd ibv_create_ah ibv_create_ah_from_wc ibv_create_cq
        ibv_create_qp ibv_create_srq ibv_event_type_str ibv_get_device_list ibv_get_device_name
        ibv_node_type_str ibv_open_device ibv_port_state_str ibv_reg_mr ibv_wc_status_str;
    Named("IBVERBS_1.1") Zero: ibv_ack_async_event ibv_ack_cq_events ibv_copy_ah_attr_from_kern
        ibv_free_device_list ibv_get_device_guid mbps_to_ibv_rate;
    Named("IBVERBS_1.5") MinusOne: ibv_get_pkey_index;
    Named("IBVERBS_1.6") Null: ibv_qp_to_qp_ex;
    Named("IBVERBS_1.7") Null: ibv_reg_mr_iova;
    Named("IBVERBS_1.8") Null: ibv_reg_mr_iova2;
    Named("IBVERBS_1.9") MinusOne: ibv_get_device_index;
    Named("IBVERBS_1.10") Errno: ibv_query_ece ibv_set_ece;
    Named("IBVERBS_1.10") Null: ibv_import_device ibv_import_mr ibv_import_pd;
    Named("IBVERBS_1.10") Zero: ibv_unimport_mr ibv_unimport_pd;
    Named("IBVERBS_1.11") Errno: _ibv_query_gid_ex;
    Named("IBVERBS_1.11") NegatedErrno: _ibv_query_gid_table;
    Named("IBVERBS_1.12") Null: ibv_reg_dmabuf_mr;
    Named("IBVERBS_1.13") Null: ibv_import_dm;
    Named("IBVERBS_1.13") Zero: ibv_is_fork_initialized ibv_unimport_dm;
    Named("IBVERBS_1.14") Zero: ibv_query_qp_data_in_order;
    Named("IBVERBS_1.15") Errno: ibv_dealloc_dmah;
    Named("IBVERBS_1.15") Null: ibv_alloc_dmah ibv_reg_mr_ex;
    Named("IBVERBS_1.16") Errno: ibv_query_port_speed;
    Named("IBVERBS_1.16") MinusOne: ibv_dm_export_dmabuf_fd;
    Named("IBVERBS_1.17") Null: ibv_alloc_buf ibv_reg_buf_mr;
    Named("IBVERBS_1.17") Zero: ibv_free_buf;
    Named("IBVERBS_1.18") Errno: _ibv_query_comp_cntr_caps ibv_destroy_comp_cntr ibv_inc_comp_cntr
        ibv_inc_err_comp_cntr ibv_qp_attach_comp_cntr ibv_read_comp_cntr ibv_read_err_comp_cntr
        ibv_set_comp_cntr ibv_set_err_comp_cntr;
    Named("IBVERBS_1.18") MinusOne: ibv_export_buf_dmabuf_fd;
    Named("IBVERBS_1.18") Null: ibv_create_comp_cntr;
    Private MinusOne: ibv_query_gid_type;
    Private Null: ibv_wr_opcode_str;
    Inline Errno: ___ibv_query_port ibv_advise_mr ibv_attach_counters_point_flow ibv_bind_mw
        ibv_close_xrcd ibv_dealloc_mw ibv_dealloc_td ibv_destroy_counters ibv_destroy_flow
        ibv_destroy_flow_action ibv_destroy_rwq_ind_table ibv_destroy_wq ibv_free_dm ibv_get_srq_num
        ibv_memcpy_from_dm ibv_memcpy_to_dm ibv_modify_cq ibv_modify_flow_action_esp
        ibv_modify_qp_rate_limit ibv_modify_wq ibv_next_poll ibv_post_recv ibv_post_send
        ibv_post_srq_ops ibv_post_srq_recv ibv_post_wq_recv ibv_query_device_ex
        ibv_query_rt_values_ex ibv_read_counters ibv_req_notify_cq ibv_start_poll ibv_wr_complete;
    Inline MinusOne: ibv_poll_cq;
    Inline Null: ibv_alloc_dm ibv_alloc_mw ibv_alloc_null_mr ibv_alloc_parent_domain ibv_alloc_td
        ibv_create_counters ibv_create_cq_ex ibv_create_flow ibv_create_flow_action_esp
        ibv_create_qp_ex ibv_create_rwq_ind_table ibv_create_srq_ex ibv_create_wq ibv_open_qp
        ibv_open_xrcd ibv_reg_dm_mr;
    Inline Zero: ibv_end_poll ibv_wc_read_byte_len ibv_wc_read_completion_ts
        ibv_wc_read_completion_wallclock_ns ibv_wc_read_cvlan ibv_wc_read_dlid_path_bits
        ibv_wc_read_flow_tag ibv_wc_read_imm_data ibv_wc_read_opcode ibv_wc_read_qp_num
        ibv_wc_read_sl ibv_wc_read_slid ibv_wc_read_src_qp ibv_wc_read_tm_info
        ibv_wc_read_vendor_err ibv_wc_read_wc_flags ibv_wr_abort ibv_wr_atomic_cmp_swp
        ibv_wr_atomic_fetch_add ibv_wr_atomic_write ibv_wr_bind_mw ibv_wr_flush ibv_wr_local_inv
        ibv_wr_rdma_read ibv_wr_rdma_write ibv_wr_rdma_write_imm ibv_wr_send ibv_wr_send_imm
        ibv_wr_send_inv ibv_wr_send_tso ibv_wr_set_inline_data ibv_wr_set_inline_data_list
        ibv_wr_set_sge ibv_wr_set_sge_list ibv_wr_set_ud_addr ibv_wr_set_xrc_srqn ibv_wr_start;
};

/// The functions of librdmacm.
pub(super) const LIBRDMACM: &[Group] = groups! {
    Named("RDMACM_1.0") MinusOne: raccept rbind rclose rconnect rdma_accept rdma_ack_cm_event
        rdma_bind_addr rdma_connect rdma_create_ep rdma_create_id rdma_create_qp rdma_create_qp_ex
        rdma_create_srq rdma_create_srq_ex rdma_destroy_id rdma_disconnect rdma_get_cm_event
        rdma_get_request rdma_getaddrinfo rdma_join_multicast rdma_leave_multicast rdma_listen
        rdma_migrate_id rdma_notify rdma_reject rdma_resolve_addr rdma_resolve_route rdma_set_option
        rfcntl rgetpeername rgetsockname rgetsockopt riomap riounmap riowrite rlisten rpoll rread
        rreadv rrecv rrecvfrom rrecvmsg rselect rsend rsendmsg rsendto rsetsockopt rshutdown rsocket
        rwrite rwritev;
    Named("RDMACM_1.0") Null: rdma_create_event_channel rdma_event_str rdma_get_devices;
    Named("RDMACM_1.0") Zero: rdma_destroy_ep rdma_destroy_event_channel rdma_destroy_qp
        rdma_destroy_srq rdma_free_devices rdma_freeaddrinfo rdma_get_dst_port rdma_get_src_port;
    Named("RDMACM_1.1") MinusOne: rdma_join_multicast_ex;
    Named("RDMACM_1.2") MinusOne: rdma_establish rdma_init_qp_attr;
    Named("RDMACM_1.3") MinusOne: rdma_get_remote_ece rdma_reject_ece rdma_set_local_ece;
    Named("RDMACM_1.4") MinusOne: rdma_query_addrinfo rdma_resolve_addrinfo rdma_write_cm_event;
    Named("RDMACM_1.5") MinusOne: repoll_create repoll_ctl repoll_wait;
};

/// The functions of libefa.
pub(super) const LIBEFA: &[Group] = groups! {
    Named("EFA_1.0") Null: efadv_create_driver_qp;
    Named("EFA_1.1") Errno: efadv_query_ah efadv_query_device;
    Named("EFA_1.1") Null: efadv_create_qp_ex;
    Named("EFA_1.2") Null: efadv_cq_from_ibv_cq_ex efadv_create_cq;
    Inline NegatedErrno: efadv_wc_read_sgid;
    Named("EFA_1.3") Errno: efadv_query_mr;
    Named("EFA_1.4") Errno: efadv_query_cq efadv_query_qp_wqs;
    Named("EFA_1.5") NegatedErrno: efadv_get_max_rq_depth efadv_get_max_sq_depth;
    Named("EFA_1.6") Null: efadv_qp_from_ibv_qp_ex;
    Named("EFA_1.7") Null: efadv_create_comp_cntr;
};

/// The functions of libmlx5.
pub(super) const LIBMLX5: &[Group] = groups! {
    Named("MLX5_1.0") Errno: mlx5dv_query_device;
    Named("MLX5_1.1") Null: mlx5dv_create_cq;
    Named("MLX5_1.2") Errno: mlx5dv_init_obj mlx5dv_set_context_attr;
    Named("MLX5_1.3") Null: mlx5dv_create_qp mlx5dv_create_wq;
    Named("MLX5_1.4") Errno: mlx5dv_get_clock_info;
    Named("MLX5_1.5") Null: mlx5dv_create_flow_action_esp;
    Named("MLX5_1.6") Errno: mlx5dv_destroy_flow_matcher;
    Named("MLX5_1.6") Null: mlx5dv_create_flow mlx5dv_create_flow_matcher;
    Named("MLX5_1.7") Errno: mlx5dv_devx_general_cmd mlx5dv_devx_obj_destroy mlx5dv_devx_obj_modify
        mlx5dv_devx_obj_query mlx5dv_devx_query_eqn mlx5dv_devx_umem_dereg;
    Named("MLX5_1.7") Null: mlx5dv_create_flow_action_modify_header
        mlx5dv_create_flow_action_packet_reformat mlx5dv_devx_alloc_uar mlx5dv_devx_obj_create
        mlx5dv_devx_umem_reg mlx5dv_open_device;
    Named("MLX5_1.7") Zero: mlx5dv_devx_free_uar;
    Named("MLX5_1.8") Errno: mlx5dv_devx_cq_modify mlx5dv_devx_cq_query mlx5dv_devx_ind_tbl_modify
        mlx5dv_devx_ind_tbl_query mlx5dv_devx_qp_modify mlx5dv_devx_qp_query mlx5dv_devx_srq_modify
        mlx5dv_devx_srq_query mlx5dv_devx_wq_modify mlx5dv_devx_wq_query;
    Named("MLX5_1.8") Zero: mlx5dv_is_supported;
    Named("MLX5_1.9") Errno: mlx5dv_devx_get_async_cmd_comp mlx5dv_devx_obj_query_async;
    Named("MLX5_1.9") Null: mlx5dv_devx_create_cmd_comp;
    Named("MLX5_1.9") Zero: mlx5dv_devx_destroy_cmd_comp;
    Named("MLX5_1.10") Errno: mlx5dv_destroy_mkey mlx5dv_dr_action_destroy mlx5dv_dr_domain_destroy
        mlx5dv_dr_domain_sync mlx5dv_dr_matcher_destroy mlx5dv_dr_rule_destroy
        mlx5dv_dr_table_destroy;
    Named("MLX5_1.10") Null: mlx5dv_alloc_dm mlx5dv_create_mkey mlx5dv_dr_action_create_dest_ibv_qp
        mlx5dv_dr_action_create_dest_table mlx5dv_dr_action_create_dest_vport
        mlx5dv_dr_action_create_drop mlx5dv_dr_action_create_flow_counter
        mlx5dv_dr_action_create_modify_header mlx5dv_dr_action_create_packet_reformat
        mlx5dv_dr_action_create_tag mlx5dv_dr_domain_create mlx5dv_dr_matcher_create
        mlx5dv_dr_rule_create mlx5dv_dr_table_create mlx5dv_qp_ex_from_ibv_qp_ex;
    Named("MLX5_1.11") Errno: mlx5dv_devx_subscribe_devx_event mlx5dv_devx_subscribe_devx_event_fd;
    Named("MLX5_1.11") NegatedErrno: mlx5dv_devx_get_event;
    Named("MLX5_1.11") Null: mlx5dv_devx_create_event_channel;
    Named("MLX5_1.11") Zero: mlx5dv_devx_destroy_event_channel;
    Named("MLX5_1.12") Errno: mlx5dv_dr_action_modify_flow_meter;
    Named("MLX5_1.12") NegatedErrno: mlx5dv_dump_dr_domain mlx5dv_dump_dr_matcher
        mlx5dv_dump_dr_rule mlx5dv_dump_dr_table;
    Named("MLX5_1.12") Null: mlx5dv_alloc_var mlx5dv_dr_action_create_flow_meter;
    Named("MLX5_1.12") Zero: mlx5dv_free_var;
    Named("MLX5_1.13") Null: mlx5dv_pp_alloc;
    Named("MLX5_1.13") Zero: mlx5dv_pp_free;
    Named("MLX5_1.14") Errno: mlx5dv_modify_qp_lag_port mlx5dv_query_qp_lag_port;
    Named("MLX5_1.14") Null: mlx5dv_dr_action_create_default_miss;
    Named("MLX5_1.14") Zero: mlx5dv_dr_domain_set_reclaim_device_memory;
    Named("MLX5_1.15") Null: mlx5dv_dr_action_create_dest_devx_tir;
    Named("MLX5_1.16") Null: mlx5dv_dr_action_create_dest_array
        mlx5dv_dr_action_create_flow_sampler;
    Named("MLX5_1.17") Errno: mlx5dv_dr_action_modify_aso mlx5dv_modify_qp_sched_elem
        mlx5dv_modify_qp_udp_sport mlx5dv_sched_leaf_destroy mlx5dv_sched_leaf_modify
        mlx5dv_sched_node_destroy mlx5dv_sched_node_modify;
    Named("MLX5_1.17") Null: mlx5dv_dr_action_create_aso mlx5dv_dr_action_create_pop_vlan
        mlx5dv_dr_action_create_push_vlan mlx5dv_sched_leaf_create mlx5dv_sched_node_create;
    Named("MLX5_1.18") Errno: mlx5dv_reserved_qpn_alloc mlx5dv_reserved_qpn_dealloc;
    Named("MLX5_1.19") Errno: _mlx5dv_query_port;
    Named("MLX5_1.19") Null: mlx5dv_devx_umem_reg_ex mlx5dv_dm_map_op_addr;
    Named("MLX5_1.20") Errno: _mlx5dv_mkey_check mlx5dv_map_ah_to_qp;
    Named("MLX5_1.20") NegatedErrno: mlx5dv_qp_cancel_posted_send_wrs;
    Named("MLX5_1.20") Zero: mlx5dv_dr_domain_allow_duplicate_rules;
    Named("MLX5_1.21") Errno: mlx5dv_crypto_login mlx5dv_crypto_login_query_state
        mlx5dv_crypto_logout mlx5dv_dci_stream_id_reset mlx5dv_dek_destroy mlx5dv_dek_query
        mlx5dv_dr_matcher_set_layout mlx5dv_vfio_process_events;
    Named("MLX5_1.21") MinusOne: mlx5dv_vfio_get_events_fd;
    Named("MLX5_1.21") Null: mlx5dv_dek_create mlx5dv_dr_action_create_dest_ib_port
        mlx5dv_get_vfio_device_list;
    Named("MLX5_1.22") Errno: mlx5dv_dr_aso_other_domain_link mlx5dv_dr_aso_other_domain_unlink;
    Named("MLX5_1.23") Errno: mlx5dv_devx_destroy_eq mlx5dv_devx_free_msi_vector;
    Named("MLX5_1.23") Null: mlx5dv_devx_alloc_msi_vector mlx5dv_devx_create_eq;
    Named("MLX5_1.24") Errno: mlx5dv_crypto_login_destroy mlx5dv_crypto_login_query
        mlx5dv_destroy_steering_anchor;
    Named("MLX5_1.24") Null: mlx5dv_create_steering_anchor mlx5dv_crypto_login_create
        mlx5dv_dr_action_create_dest_root_table;
    Named("MLX5_1.25") Errno: mlx5dv_get_data_direct_sysfs_path;
    Named("MLX5_1.25") Null: mlx5dv_reg_dmabuf_mr;
    Named("MLX5_1.25.1") Null: __mlx5dv_create_flow;
    Named("MLX5_1.26") MinusOne: mlx5dv_devx_uar_export_dmabuf_fd;
    Named("MLX5_1.27") Errno: mlx5dv_devx_obj_export mlx5dv_devx_umem_export mlx5dv_var_export;
    Named("MLX5_1.27") Null: mlx5dv_devx_obj_import mlx5dv_devx_umem_import mlx5dv_var_import;
    Named("MLX5_1.27") Zero: _mlx5dv_get_export_sizes mlx5dv_devx_obj_unimport
        mlx5dv_devx_umem_unimport mlx5dv_var_unimport;
    Inline Zero: mlx5dv_wr_set_dc_addr mlx5dv_wr_set_dc_addr_stream;
};
