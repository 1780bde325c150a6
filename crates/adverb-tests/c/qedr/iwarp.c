// What differs on iWARP. Each case's name starts with the drivers that it is for.
#include "work.h"

enum { MAX_WR = 32767, MAX_INLINE = 128 };

CASE(both_have_fewer_inline_bytes) {
    struct end *e = introduced(.inline_size = MAX_INLINE);
    CHECK_EQ(e->granted.max_inline_data, MAX_INLINE);
    REFUSED(try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){1, 1, 1, 1, MAX_INLINE + 1}), EINVAL);
}

// The kernel takes the queue pair to RTS, so the driver must not mind its state.
CASE(both_take_an_early_send_even_with_an_srq) {
    struct end *e = introduce(add_qp(with_srq(opened(), 4)));
    receive(e, .id = 1);
    post(e, .id = 2);
    advance(e, IBV_QPS_RTS);
    sent(e, 2);
    received(e, 1);
}

CASE(rust_driver_refuses_immediates) {
    struct end *e = connected();
    CHECK_EQ(try_post(e, .opcode = IBV_WR_SEND_WITH_IMM), EINVAL);
    CHECK_EQ(try_post(e, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM), EINVAL);
}

CASE(stock_driver_leaves_immediates_to_the_device) {
    expect_failure(connected(), IBV_WC_LOC_QP_OP_ERR, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM);
}

CASE(rust_driver_reaches_the_deepest_queues) {
    MADE(try_qp(opened(), IBV_QPT_RC, (struct ibv_qp_cap){MAX_WR, MAX_WR, 4, 4, MAX_INLINE}));
}

// It allows 288 bytes for each send, and the device maps 6 MiB.
CASE(stock_driver_runs_out_of_pages) {
    struct end *e = opened();
    MADE(try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){21845, MAX_WR, 1, 1, 0}));
    REFUSED(try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){21846, 1, 1, 1, 0}), ENOMEM);
}
