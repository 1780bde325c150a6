// Where the kernel's own answers show through the stock driver.
#include "work.h"

CASE(refused_reset_has_happened) {
    struct end *e = connected();
    CHECK_EQ(try_move(e, IBV_QPS_RESET), -EINVAL);
    expect_state(e, IBV_QPS_RESET);
}

CASE(some_sizes_go_unchecked) {
    struct end *e = opened();
    MADE(try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){1, 32768, 1, 1, 0}));
    MADE(ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){.attr = {1, 5, 0}}));
}

CASE(srq_reports_the_limit_of_the_device) {
    struct ibv_srq_attr attr;
    OK(ibv_query_srq(with_srq(opened(), 4)->options.srq, &attr));
    CHECK_EQ(attr.max_wr, 32767);
}
