// What the model of bnxt_re does under any driver.
#include "markers.h"

// More than one lap of the smallest send ring, in either layout.
enum { LAPS = 2000 };

CASE(what_the_family_lacks_is_refused) {
    struct end *e = opened();
    struct ibv_device_attr limits;
    OK(ibv_query_device(e->context, &limits));
    CHECK(!try_qp(e, IBV_QPT_UC, (struct ibv_qp_cap){1, 1, 1, 1, 0}));
    CHECK(!try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){1, 1, limits.max_sge + 1, 1, 0}));
    CHECK(!try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){1, 1, 1, 1, 16 * limits.max_sge + 1}));
    REFUSED(ibv_alloc_mw(e->pd, IBV_MW_TYPE_1), EOPNOTSUPP);
    REFUSED(ibv_reg_mr(e->pd, e->buffer, 1, IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
}

CASE(too_many_entries_look_like_a_full_queue) {
    struct end *e = connected(.sges = 1);
    struct ibv_sge list[] = {entry(e, 0, 1), entry(e, 1, 1)};
    CHECK_EQ(try_post(e, .list = list, .entries = 2), ENOMEM);
    CHECK_EQ(try_receive(e, .list = list, .entries = 2), ENOMEM);
}

CASE(one_entry_retires_the_unsignaled_across_laps) {
    struct end *e = connected();
    for (uint64_t id = 0; id < LAPS; id++) {
        uint32_t length = 1 + id % 64;
        bool signaled = id % 7 == 6;
        fill(e->buffer, length, id);
        post(e, WRITE, .id = id, .length = length, .remote = e->peer.buffer + LENGTH,
             .flags = IBV_SEND_INLINE | (signaled ? IBV_SEND_SIGNALED : 0));
        if (signaled) {
            sent(e, id);
            expect_filled(e->buffer + LENGTH, length, id);
        }
    }
}

PAIR_CASE(failure_is_blamed_on_its_own_request) {
    struct end *e = connected();
    ON(REQUESTER) {
        receive(e, .id = 9);
        struct ibv_sge sges[4];
        struct ibv_send_wr wrs[4], *bad;
        for (int id = 0; id < 4; id++) {
            wrs[id] = work_request(e, REQUEST(e, WRITE, .id = id, .flags = 0), &sges[id]);
            wrs[id].next = id < 3 ? &wrs[id + 1] : NULL;
        }
        wrs[2].wr.rdma.rkey++;
        OK(ibv_post_send(e->qp, wrs, &bad));
        expect(e->send_cq, 2, IBV_WC_REM_ACCESS_ERR);
        expect(e->send_cq, 3, IBV_WC_WR_FLUSH_ERR);
        expect(e->recv_cq, 9, IBV_WC_WR_FLUSH_ERR);
        expect_no_more_sends(e);
    }
}

CASE(shared_receives_survive_laps_and_rearming) {
    struct end *e = connected_with_srq(7);
    for (uint64_t lap = 0; lap < 10; lap++) {
        OK(ibv_modify_srq(e->options.srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT));
        // The third rings twice, and its second doorbell does not hold the index.
        for (uint64_t id = 0; id < 3; id++)
            receive(e, .id = 3 * lap + id);
        for (uint64_t id = 0; id < 3; id++) {
            perform(e);
            received(e, 3 * lap + id);
        }
        expect_event(e, IBV_EVENT_SRQ_LIMIT_REACHED);
    }
    CHECK_EQ(ibv_modify_srq(e->options.srq, &(struct ibv_srq_attr){.max_wr = 64}, IBV_SRQ_MAX_WR),
             EINVAL);
}

CASE(qp_with_an_srq_is_flushed) {
    struct end *e = connected_with_srq(4);
    post(e, .id = 1);
    post(e, .id = 2);
    move(e, IBV_QPS_ERR);
    expect(e->send_cq, 1, IBV_WC_WR_FLUSH_ERR);
    expect(e->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
    expect_nothing(e->recv_cq);
}

CASE(overrun_is_reported) {
    struct end *e = connected(.cq_size = 2, .depth = 128);
    for (int i = 0; i < 4 * e->send_cq->cqe; i++)
        post(e, WRITE, AT(e, LENGTH));
    CHECK(expect_event(e, IBV_EVENT_CQ_ERR).element.cq == e->send_cq);
}

CASE(arming_works_after_a_refused_destruction) {
    struct end *e = connected();
    CHECK_EQ(ibv_destroy_cq(e->send_cq), EBUSY);
    OK(ibv_req_notify_cq(e->send_cq, 0));
    post(e, WRITE);
    CHECK(is_readable(e->channel->fd, PATIENCE));
    sent(e, 0);
}

CASE(inline_size_that_is_reported_can_be_sent) {
    struct end *e = connected(.inline_size = 1);
    struct ibv_device_attr limits;
    OK(ibv_query_device(e->context, &limits));
    uint32_t length = e->granted.max_inline_data;
    // Only static WQEs, which have 6 SGEs, have room to spare.
    CHECK_EQ(length, limits.max_sge == 6 ? 96 : 1);
    perform(e, WRITE, .length = length, .flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED);
}

PAIR_CASE(qp_access_flags_hold) {
    struct end *e = connected(.access = IBV_ACCESS_REMOTE_READ);
    ON(REQUESTER)
        expect_failure(e, IBV_WC_REM_INV_REQ_ERR, WRITE);
}

CASE(one_read_is_always_allowed) {
    struct end *e = connected(.reads = 0);
    CHECK_EQ(query(e).max_rd_atomic, 1);
    CHECK_EQ(query(e).max_dest_rd_atomic, 1);
    perform(e, READ);
}

CASE(message_beyond_the_ports_limit_fails) {
    struct end *e = connected();
    CHECK_EQ(e->port.max_msg_sz, 1 << 30);
    post(e, WRITE, .length = e->port.max_msg_sz + 1);
    expect(e->send_cq, 0, IBV_WC_LOC_LEN_ERR);
}

CASE(limits_are_reached_and_enforced) {
    struct end *e = opened();
    struct ibv_device_attr limits;
    OK(ibv_query_device(e->context, &limits));
    uint32_t depth = limits.max_qp_wr;
    MADE(try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){depth, depth, 6, limits.max_sge, 96}));
    MADE(ibv_create_cq(e->context, limits.max_cqe, NULL, NULL, 0));
    CHECK(!ibv_create_cq(e->context, limits.max_cqe + 1, NULL, NULL, 0));
    // Linux refuses the size that it reports.
    struct ibv_srq_init_attr shared = {.attr = {limits.max_srq_wr, limits.max_srq_sge, 0}};
    REFUSED(ibv_create_srq(e->pd, &shared), EINVAL);
    shared.attr.max_wr--;
    MADE(ibv_create_srq(e->pd, &shared));
    for (int count = 1; count < limits.max_pd; count++)
        MADE(ibv_alloc_pd(e->context));
    REFUSED(ibv_alloc_pd(e->context), ENOMEM);
}
