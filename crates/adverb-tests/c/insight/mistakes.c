// The usual mistakes, each of which adverb explains.
#include <arpa/inet.h>

#include "work.h"

CASE(queue_of_unsignaled_requests) {
    struct end *e = connected(.depth = 4);
    for (int i = 0; i < 4; i++)
        post(e, WRITE, .flags = 0);
    CHECK_EQ(try_post(e, WRITE), ENOMEM);
}

CASE(queue_of_unpolled_requests) {
    struct end *e = connected(.depth = 4);
    for (int i = 0; i < 4; i++)
        post(e, WRITE, .flags = i == 1 ? IBV_SEND_SIGNALED : 0);
    for (int i = 0; i < 1000; i++)
        CHECK_EQ(try_post(e, WRITE), ENOMEM);
}

CASE(too_many_sges) {
    struct end *e = connected(.sges = 2);
    struct ibv_sge list[] = {entry(e, 0, 1), entry(e, 1, 1), entry(e, 2, 1)};
    CHECK_EQ(try_post(e, WRITE, .list = list, .entries = 3), EINVAL);
    CHECK_EQ(try_receive(e, .list = list, .entries = 3), EINVAL);
}

CASE(too_much_inline_data) {
    struct end *e = connected();
    CHECK_EQ(try_post(e, WRITE, .flags = IBV_SEND_INLINE, .length = 65), EINVAL);
}

CASE(wrong_mask) {
    struct end *e = introduced();
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_INIT);
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, mask), EINVAL);
}

CASE(no_grh) {
    struct end *e = introduced();
    advance(e, IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    attr.ah_attr.is_global = 0;
    int mask = required_mask(IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR);
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, mask), EINVAL);
}

static void path_is_refused(const char *gid, int error) {
    struct end *e = introduced();
    CHECK(inet_pton(AF_INET6, gid, &e->peer.gid));
    advance(e, IBV_QPS_INIT);
    CHECK_EQ(try_move(e, IBV_QPS_RTR), error);
    struct ibv_ah_attr path = path_to(e, &e->peer);
    REFUSED(ibv_create_ah(e->pd, &path), error);
}

CASE(gid_of_another_family) {
    path_is_refused("::1", EINVAL);
}

CASE(gid_of_nobody) {
    path_is_refused("::ffff:198.51.100.7", ETIMEDOUT);
}

CASE(gid_of_zeros) {
    path_is_refused("::ffff:0.0.0.0", ENETUNREACH);
}

PAIR_CASE(unequal_mtus) {
    struct end *e = connected(.mtu = side == REQUESTER ? IBV_MTU_4096 : IBV_MTU_1024);
    ON(REQUESTER)
        expect_failure(e, IBV_WC_REM_INV_REQ_ERR, WRITE, .length = 2000);
}

CASE(too_many_srqs) {
    struct end *e = opened();
    struct ibv_device_attr device;
    struct ibv_srq_init_attr init = {.attr = {.max_wr = 1, .max_sge = 1}};
    struct ibv_srq *last = NULL;
    OK(ibv_query_device(e->context, &device));
    for (int i = 0; i < device.max_srq; i++)
        last = MADE(ibv_create_srq(e->pd, &init));
    REFUSED(ibv_create_srq(e->pd, &init), ENOMEM);
    OK(ibv_destroy_srq(last));
    MADE(ibv_create_srq(e->pd, &init));
}

static void goes_unanswered(struct end *e) {
    advance(e, IBV_QPS_RTS);
    expect_failure(e, IBV_WC_RETRY_EXC_ERR, WRITE);
}

CASE(wrong_qp_number) {
    struct end *e = introduced(.timeout = SHORT_TIMEOUT);
    e->peer.qp_number += 100;
    goes_unanswered(e);
}

CASE(roce_on_infiniband) {
    struct end *e = introduced(.timeout = SHORT_TIMEOUT);
    CHECK_EQ(ibv_query_gid(e->context, PORT, 3, &(union ibv_gid){0}), -1);
    advance(e, IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_RTR);
    int mask = required_mask(IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR);
    attr.ah_attr.is_global = 1, attr.ah_attr.dlid = 0, attr.ah_attr.grh.sgid_index = 3;
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, mask), EINVAL);
    attr.ah_attr.grh.sgid_index = 0;
    OK(ibv_modify_qp(e->qp, &attr, mask));
    goes_unanswered(e);
}

PAIR_CASE(peer_not_in_rtr) {
    struct end *e = introduced(.timeout = SHORT_TIMEOUT);
    advance(e, IBV_QPS_INIT);
    meet();
    ON(REQUESTER)
        goes_unanswered(e);
}

CASE(psn_mismatch) {
    struct end *e = introduced(.timeout = SHORT_TIMEOUT);
    e->self.psn = 0x50, e->peer.psn = 0x60;
    goes_unanswered(e);
}

PAIR_CASE(peer_exited) {
    struct end *e = connected(.timeout = SHORT_TIMEOUT);
    ON(REQUESTER)
        perform(e, WRITE);
    if (side == RESPONDER)
        die();
    struct ibv_wc wc;
    do
        post(e, WRITE);
    while ((wc = next_completion(e->send_cq)).status == IBV_WC_SUCCESS);
    CHECK_EQ(wc.status, IBV_WC_RETRY_EXC_ERR);
}

// Its addresses start at 0x1000, so that they can be told in a message.
static struct ibv_mr *region(struct end *e, struct ibv_pd *pd, int access) {
    return MADE(ibv_reg_mr_iova(pd, e->buffer, 4096, 0x1000, access));
}

static void write_is_refused(struct end *e, struct ibv_mr *mr, uint64_t address) {
    uint32_t rkey = swap(mr->rkey);
    ON(REQUESTER)
        expect_failure(e, IBV_WC_REM_ACCESS_ERR, WRITE, .rkey = rkey, .remote = address);
}

PAIR_CASE(rkey_of_another_pd) {
    struct end *e = connected();
    write_is_refused(e, region(e, MADE(ibv_alloc_pd(e->context)), FULL_ACCESS), 0x1000);
}

PAIR_CASE(address_past_the_region) {
    struct end *e = connected();
    write_is_refused(e, region(e, e->pd, FULL_ACCESS), 0x2000);
}

PAIR_CASE(missing_access_flag) {
    struct end *e = connected();
    write_is_refused(e, region(e, e->pd, IBV_ACCESS_REMOTE_READ), 0x1000);
}

CASE(sge_past_the_region) {
    struct end *e = connected();
    struct ibv_mr *mr = region(e, e->pd, FULL_ACCESS);
    expect_failure(e, IBV_WC_LOC_PROT_ERR, WRITE, .lkey = mr->lkey, .address = 0x1fc0);
}

PAIR_CASE(no_receive) {
    struct end *e = connected(.rnr_retry = 1);
    ON(REQUESTER)
        expect_failure(e, IBV_WC_RNR_RETRY_EXC_ERR);
}

CASE(flush_errors) {
    struct end *e = connected();
    expect_failure(e, IBV_WC_LOC_PROT_ERR, WRITE, .lkey = 0);
    for (int i = 0; i < 1000; i++) {
        post(e, WRITE);
        expect(e->send_cq, 0, IBV_WC_WR_FLUSH_ERR);
    }
}

// These two hang until they are killed.

CASE(hang_for_a_receive) {
    struct end *e = connected();
    perform(e);
}

CASE(hang_in_destroy) {
    struct end *e = connected();
    for (int i = 0; i < 2; i++) {
        struct ibv_cq *cq;
        void *context;
        OK(ibv_req_notify_cq(e->send_cq, 0));
        perform(e, WRITE);
        OK(ibv_get_cq_event(e->channel, &cq, &context));
    }
    OK(ibv_destroy_qp(e->qp));
    OK(ibv_destroy_cq(e->send_cq));
}
