#include "end.h"

#include <infiniband/efadv.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

// RoCE devices list a link-local GID first, but the one to use is RoCE v2 with an IPv4 address.
static void choose_gid(struct end *e) {
    for (int index = 0; is_roce(e) && index < e->port.gid_tbl_len; index++) {
        struct ibv_gid_entry entry;
        if (!ibv_query_gid_ex(e->context, e->options.port, index, &entry, 0) &&
            entry.gid_type != IBV_GID_TYPE_ROCE_V1 && IN6_IS_ADDR_V4MAPPED(entry.gid.raw)) {
            e->gid_index = index;
            break;
        }
    }
    require_equal(ibv_query_gid(e->context, e->options.port, e->gid_index, &e->self.gid), 0,
                  "ibv_query_gid");
}

static void poll_empty_cq(void *cq) {
    struct ibv_wc wc;
    require_equal(ibv_poll_cq(cq, 1, &wc), 0, "a poll of an unused CQ");
}

static struct ibv_cq *create_cq(struct end *e, struct ibv_comp_channel *channel) {
    return require_made(ibv_create_cq(e->context, e->options.cq_size, e, channel, 0), "a CQ");
}

struct end *open_end(struct options options) {
    struct end *e = copy_end(&(struct end){0}, options);
    struct ibv_device **devices = require_made(ibv_get_device_list(NULL), "the device list");
    require(devices[options.device], "there is an RDMA device");
    e->context = require_made(ibv_open_device(devices[options.device]), "ibv_open_device");
    ibv_free_device_list(devices);
    require_equal(ibv_query_port(e->context, e->options.port, &e->port), 0, "ibv_query_port");
    choose_gid(e);
    e->pd = require_made(ibv_alloc_pd(e->context), "ibv_alloc_pd");
    e->channel = require_made(ibv_create_comp_channel(e->context), "a completion channel");
    e->send_cq = create_cq(e, e->channel);
    e->recv_cq = create_cq(e, e->channel);
    while_waiting(poll_empty_cq, create_cq(e, NULL));
    e->buffer = memset(require_made(aligned_alloc(PAGE, BUFFER_SIZE), "a buffer"), 0, BUFFER_SIZE);
    e->mr = ibv_reg_mr(e->pd, e->buffer, BUFFER_SIZE, options.region_access);
    require_made(e->mr, "ibv_reg_mr");
    e->self.lid = e->port.lid;
    e->self.rkey = e->mr->rkey;
    e->self.buffer = (uintptr_t)e->buffer;
    // Close to the end of its range, so that most cases see it wrap.
    e->self.psn = 0xfffffe - side;
    return e;
}

struct end *copy_end(const struct end *e, struct options options) {
    struct end *copy = require_made(malloc(sizeof *copy), "an end");
    *copy = *e;
    copy->options = options;
    return copy;
}

struct end *with_srq(struct end *e, uint32_t size) {
    struct ibv_srq_init_attr init = {.attr = {.max_wr = size, .max_sge = 1}};
    e->options.srq = require_made(ibv_create_srq(e->pd, &init), "an SRQ");
    return e;
}

struct end *add_qp(struct end *e) {
    const struct options *o = &e->options;
    struct ibv_qp_init_attr_ex init = {
        .qp_context = e,
        .qp_type = o->type,
        .send_cq = e->send_cq,
        .recv_cq = e->recv_cq,
        .srq = o->srq,
        .cap = {o->depth, o->depth, o->sges, o->sges, o->inline_size},
        .sq_sig_all = o->signal_all,
        .comp_mask = IBV_QP_INIT_ATTR_PD | (o->builder ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
        .pd = e->pd,
        .send_ops_flags = o->builder,
    };
    struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
    struct ibv_qp *qp = o->type == IBV_QPT_DRIVER
                            ? efadv_create_qp_ex(e->context, &init, &srd, sizeof srd)
                            : ibv_create_qp_ex(e->context, &init);
    adopt_qp(e, require_made(qp, "a QP"));
    e->granted = init.cap;
    return e;
}

struct end *adopt_qp(struct end *e, struct ibv_qp *qp) {
    e->qp = qp;
    e->self.qp_number = qp->qp_num;
    return e;
}

struct end *introduce(struct end *e) {
    struct address all[sides];
    gather(&e->self, sizeof e->self, all);
    e->peer = all[side ? 0 : sides - 1];
    if (is_datagram(e->options.type)) {
        struct ibv_ah_attr path = path_to(e, &e->peer);
        e->ah = require_made(ibv_create_ah(e->pd, &path), "ibv_create_ah");
    }
    return e;
}

struct end *connect_end(struct end *e) {
    advance_to(introduce(e), IBV_QPS_RTS);
    meet();
    return e;
}

struct end *link_sides(const struct end *e, int a, int b, struct options options) {
    struct end *link = side == a || side == b ? add_qp(copy_end(e, options)) : NULL;
    struct address all[sides];
    gather(link ? &link->self : &e->self, sizeof e->self, all);
    if (link) {
        link->peer = all[side == a ? b : a];
        advance_to(link, IBV_QPS_RTS);
    }
    meet();
    return link;
}

struct ibv_qp *try_qp(const struct end *e, enum ibv_qp_type type, struct ibv_qp_cap cap) {
    struct ibv_qp_init_attr init = {
        .send_cq = e->send_cq, .recv_cq = e->recv_cq, .cap = cap, .qp_type = type};
    return ibv_create_qp(e->pd, &init);
}

void advance_to(struct end *e, enum ibv_qp_state state) {
    bool is_managed =
        state == IBV_QPS_RTS && e->context->device->transport_type == IBV_TRANSPORT_IWARP;
    while (e->qp->state < (is_managed ? IBV_QPS_INIT : state))
        require_equal(try_move(e, e->qp->state + 1), 0, "ibv_modify_qp");
    if (is_managed)
        connect_by_manager(e);
}

int try_move(struct end *e, enum ibv_qp_state state) {
    struct ibv_qp_attr attr = attributes(e, state);
    return ibv_modify_qp(e->qp, &attr, required_mask(e->options.type, e->qp->state, state));
}

struct ibv_qp_attr attributes(const struct end *e, enum ibv_qp_state state) {
    return (struct ibv_qp_attr){
        .qp_state = state,
        .port_num = e->options.port,
        .qkey = QKEY,
        .qp_access_flags = e->options.access,
        .ah_attr = path_to(e, &e->peer),
        .path_mtu = e->options.mtu,
        .dest_qp_num = e->peer.qp_number,
        .rq_psn = e->peer.psn,
        .sq_psn = e->self.psn,
        .max_dest_rd_atomic = e->options.reads,
        .max_rd_atomic = e->options.reads,
        .min_rnr_timer = e->options.rnr_timer,
        .timeout = e->options.timeout,
        .retry_cnt = 6,
        .rnr_retry = e->options.rnr_retry,
    };
}

int required_mask(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to) {
    bool responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
    bool retries = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
    int mask = IBV_QP_STATE;
    if (from == IBV_QPS_RESET && to == IBV_QPS_INIT) {
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        mask |= is_datagram(type) ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    } else if (from == IBV_QPS_INIT && to == IBV_QPS_RTR && !is_datagram(type)) {
        mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        mask |= responds ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0;
    } else if (from == IBV_QPS_RTR && to == IBV_QPS_RTS) {
        mask |= IBV_QP_SQ_PSN | (responds || retries ? IBV_QP_TIMEOUT : 0);
        mask |= retries ? IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0;
    }
    return mask;
}

struct ibv_qp_attr query(const struct end *e) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    int every_attribute = (IBV_QP_DEST_QPN << 1) - 1;
    require_equal(ibv_query_qp(e->qp, &attr, every_attribute, &init), 0, "ibv_query_qp");
    return attr;
}

void await_drain(const struct end *e) {
    for (double deadline = now() + PATIENCE; query(e).sq_draining;)
        require(now() < deadline, "the send queue drains");
}

struct ibv_ah_attr path_to(const struct end *e, const struct address *peer) {
    return (struct ibv_ah_attr){
        .port_num = e->options.port,
        .dlid = peer->lid,
        .is_global = e->port.link_layer != IBV_LINK_LAYER_INFINIBAND,
        .grh = {.dgid = peer->gid, .sgid_index = e->gid_index, .hop_limit = 64},
    };
}

bool is_roce(const struct end *e) {
    return e->port.link_layer == IBV_LINK_LAYER_ETHERNET;
}

bool is_datagram(enum ibv_qp_type type) {
    return type == IBV_QPT_UD || type == IBV_QPT_DRIVER;
}
