// Where the Rust driver is right and the stock one is not.
#include "work.h"

CASE(full_receive_queue_refuses) {
    struct end *e = connected(.depth = 5);
    for (uint64_t id = 0; id < 5; id++)
        receive(e, .id = id);
    CHECK_EQ(try_receive(e, .id = 5), ENOMEM);
    perform(e);
    received(e, 0);
}

CASE(capacity_survives_a_refusal) {
    struct end *e = connected(.depth = 5);
    struct ibv_sge list[5] = {0};
    for (int round = 0; round < 100; round++) {
        CHECK_EQ(try_post(e, .opcode = IBV_WR_LOCAL_INV), EINVAL);
        CHECK_EQ(try_post(e, .list = list, .entries = COUNT(list)), EINVAL);
        for (uint64_t id = 0; id < 5; id++)
            post(e, WRITE, .id = id);
        CHECK_EQ(try_post(e, WRITE), ENOMEM);
        for (uint64_t id = 0; id < 5; id++)
            sent(e, id);
    }
}

CASE(wide_key_names_no_region) {
    struct end *e = connected();
    receive(e, .lkey = e->mr->lkey | 1u << 27);
    post(e);
    expect(e->recv_cq, 0, IBV_WC_LOC_PROT_ERR);
}

CASE(refused_transition_keeps_the_state) {
    struct end *e = connected();
    CHECK_EQ(try_move(e, IBV_QPS_RESET), EINVAL);
    expect_state(e, IBV_QPS_RTS);
    perform(e, WRITE);
}

CASE(limits_that_the_kernel_skips_hold) {
    struct end *e = opened();
    REFUSED(try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){1, 32768, 1, 1, 0}), EINVAL);
    REFUSED(ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){.attr = {1, 5, 0}}), EINVAL);
}

CASE(srq_reports_its_own_size) {
    struct ibv_srq_attr attr;
    OK(ibv_query_srq(with_srq(opened(), 4)->options.srq, &attr));
    CHECK_EQ(attr.max_wr, 4);
}
