// Where the Rust driver is right and a release of the stock one is not.
#include <limits.h>

#include "work.h"

// Stages a signaled send of inline bytes from the start of the buffer.
static void stage(const struct end *e, uint64_t id, size_t length) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    qp->wr_id = id, qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(qp);
    if (e->ah)
        ibv_wr_set_ud_addr(qp, e->ah, e->peer.qp_number, QKEY);
    ibv_wr_set_inline_data(qp, e->buffer, length);
}

static int build(const struct end *e, int count, size_t length) {
    ibv_wr_start(ibv_qp_to_qp_ex(e->qp));
    for (int id = 0; id < count; id++)
        stage(e, id, length);
    return ibv_wr_complete(ibv_qp_to_qp_ex(e->qp));
}

CASE(cq_works_after_a_refused_resize_and_one_to_its_own_size) {
    struct end *e = connected();
    post(e, WRITE, .id = 1);
    CHECK_EQ(ibv_resize_cq(e->send_cq, INT_MAX), EINVAL);
    OK(ibv_resize_cq(e->send_cq, e->options.cq_size));
    sent(e, 1);
    perform(e, WRITE);
}

CASE(qp_with_an_srq_takes_no_receives) {
    struct end *e = opened();
    struct ibv_srq_init_attr init = {.attr = {.max_wr = 4, .max_sge = 1}};
    e = connect_end(sibling(e, .srq = MADE(ibv_create_srq(e->pd, &init))));
    struct ibv_recv_wr wr = {0}, *bad;
    CHECK_EQ(ibv_post_recv(e->qp, &wr, &bad), EINVAL);
}

CASE(srq_regains_what_a_destroyed_qp_left_unpolled) {
    struct end *first = opened();
    struct ibv_srq_init_attr init = {.attr = {.max_wr = 3, .max_sge = 1}};
    struct ibv_srq *srq = MADE(ibv_create_srq(first->pd, &init));
    for (uint32_t life = 0; life < 3 * init.attr.max_wr; life++) {
        struct end *e = connect_end(sibling(first, .srq = srq));
        receive(e);
        perform(e);
        OK(ibv_destroy_qp(e->qp));
    }
    expect_nothing(first->recv_cq);
}

CASE(send_before_rtr_is_refused) {
    struct end *e = introduced();
    advance(e, IBV_QPS_INIT);
    CHECK_EQ(try_post(e), EINVAL);
}

CASE(datagram_with_no_address_handle_is_refused) {
    struct end *e = connected(.type = IBV_QPT_UD);
    e->ah = NULL;
    CHECK_EQ(try_post(e), EINVAL);
}

CASE(receive_with_no_entries_completes) {
    struct end *e = connected(.depth = 1);
    for (uint64_t id = 0; id < 8; id++) {
        uint32_t length = id < 4 ? LENGTH : 0;
        receive(e, .id = id, .length = length);
        perform(e, .length = length);
        CHECK_EQ(received(e, id).byte_len, length);
    }
}

CASE(whole_batch_executes_after_a_refused_one) {
    struct end *e = connected(.builder = IBV_QP_EX_WITH_SEND);
    fill(e->buffer, LENGTH, 1);
    CHECK_EQ(build(e, 1, 1000), EINVAL);
    for (int id = 0; id < 3; id++)
        receive(e, .id = id, AT(e, LENGTH * (id + 1)));
    OK(build(e, 3, 50));
    for (int id = 0; id < 3; id++) {
        sent(e, id);
        received(e, id);
        expect_filled(e->buffer + LENGTH * (id + 1), 50, 1);
    }
}

CASE(built_datagrams_are_right_on_later_laps) {
    struct end *e = connected(.type = IBV_QPT_UD, .builder = IBV_QP_EX_WITH_SEND);
    for (uint32_t round = 0; round < 1000; round++) {
        receive(e, AT(e, LENGTH), .length = GRH_SIZE + LENGTH);
        OK(build(e, 1, round % 61));
        sent(e, 0);
        CHECK_EQ(received(e, 0).byte_len, GRH_SIZE + round % 61);
    }
}

CASE(all_limits_of_a_qp_can_be_had_at_once) {
    struct end *e = opened();
    struct ibv_device_attr limits;
    OK(ibv_query_device(e->context, &limits));
    uint32_t depth = limits.max_qp_wr, sges = limits.max_sge;
    MADE(try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){depth, depth, sges, sges, 16 * sges}));
    CHECK(!try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){depth + 1, 1, 1, 1, 0}));
    CHECK(!try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){1, depth + 1, 1, 1, 0}));
}
