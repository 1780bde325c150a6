// The first generation, whose driver flushes what the kernel may not.
#include "work.h"

#define FIRST .sges = 1, .inline_size = 0

CASE(unconnected_queue_pair_is_flushed) {
    struct end *e = introduced(FIRST);
    advance(e, IBV_QPS_INIT);
    for (uint64_t id = 0; id < 6; id++) {
        if (id == 3)
            move(e, IBV_QPS_ERR);
        receive(e, .id = id);
        post(e, .id = id);
    }
    for (uint64_t id = 0; id < 6; id++) {
        expect(e->recv_cq, id, IBV_WC_WR_FLUSH_ERR);
        expect(e->send_cq, id, IBV_WC_WR_FLUSH_ERR);
    }
    expect_nothing(e->recv_cq);
    expect_nothing(e->send_cq);
}

CASE(what_succeeded_is_not_flushed) {
    struct end *e = connected(FIRST);
    receive(e, .id = 1);
    receive(e, .id = 2);
    perform(e);
    move(e, IBV_QPS_ERR);
    received(e, 1);
    expect(e->recv_cq, 2, IBV_WC_WR_FLUSH_ERR);
    expect_nothing(e->recv_cq);
}
