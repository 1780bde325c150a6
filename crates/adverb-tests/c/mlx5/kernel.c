// What Linux's driver refuses, rounds and reports, under either driver.
#include "work.h"

static struct ibv_device_attr limits(const struct end *e) {
    struct ibv_device_attr device;
    OK(ibv_query_device(e->context, &device));
    return device;
}

CASE(no_qp_drains_or_has_a_rate_limit) {
    struct end *e = connected();
    CHECK_EQ(try_move(e, IBV_QPS_SQD), EINVAL);
    CHECK_EQ(ibv_modify_qp_rate_limit(e->qp, &(struct ibv_qp_rate_limit_attr){.rate_limit = 9}),
             EOPNOTSUPP);
    perform(e, WRITE);
}

CASE(read_depths_are_powers_of_two) {
    struct end *e = connected(.reads = 5);
    CHECK_EQ(query(e).max_rd_atomic, 8);
    CHECK_EQ(query(e).max_dest_rd_atomic, 8);
    CHECK_EQ(query(e).qp_access_flags, REMOTE_ACCESS);
    e = introduced(.reads = limits(e).max_qp_rd_atom + 1);
    advance(e, IBV_QPS_INIT);
    CHECK_EQ(try_move(e, IBV_QPS_RTR), EINVAL);
}

CASE(depth_of_zero_may_read_but_not_be_read) {
    struct end *e = introduced(.reads = 0), *peer = sibling(e);
    e->peer = peer->self;
    peer->peer = e->self;
    advance(e, IBV_QPS_RTS);
    advance(peer, IBV_QPS_RTS);
    CHECK_EQ(query(e).max_rd_atomic, 1);
    CHECK_EQ(query(e).qp_access_flags, IBV_ACCESS_REMOTE_WRITE);
    perform(e, READ);
    post(peer, READ);
    CHECK(next_completion(peer->send_cq).status != IBV_WC_SUCCESS);
}

// On InfiniBand, Linux never sees an address handle.
CASE(unknown_static_rate_is_refused) {
    struct end *e = introduced();
    advance(e, IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    attr.ah_attr.static_rate = 1;
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, required_mask(IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR)),
             EINVAL);
    CHECK_EQ(!ibv_create_ah(e->pd, &attr.ah_attr), is_roce(e));
}

CASE(queues_reach_their_limits) {
    struct end *e = opened();
    struct ibv_device_attr device = limits(e);
    uint32_t depth = device.max_qp_wr, sges = device.max_sge;
    MADE(try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){depth, depth, 1, 1, 0}));
    REFUSED(try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){depth + 1, 1, 1, 1, 0}), EINVAL);
    MADE(try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){1, 1, sges, sges, 0}));
    struct ibv_srq_init_attr srq = {.attr = {.max_wr = device.max_srq_wr, .max_sge = 1}};
    MADE(ibv_create_srq(e->pd, &srq));
    srq.attr.max_wr = device.max_srq_wr + 1;
    REFUSED(ibv_create_srq(e->pd, &srq), EINVAL);
    REFUSED(ibv_create_cq(e->context, device.max_cqe + 1, NULL, NULL, 0), EINVAL);
}

CASE(read_has_a_limit_of_sges) {
    struct ibv_sge list[32];
    struct end *e = connected(.sges = COUNT(list));
    int most = limits(e).max_sge_rd;
    for (int i = 0; i <= most; i++)
        list[i] = entry(e, LENGTH + i, 1);
    perform(e, READ, .list = list, .entries = most);
    post(e, READ, .id = 1, .list = list, .entries = most + 1);
    CHECK_EQ(expect(e->send_cq, 1, IBV_WC_LOC_QP_OP_ERR).vendor_err, 0x68);
}
