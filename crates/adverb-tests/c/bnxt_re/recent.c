// What release 44 of the stock driver lacks or gets wrong, and later ones get right.
#include <netinet/in.h>

#include "work.h"

CASE(completions_keep_their_order_through_resizes) {
    struct end *e = connected(.cq_size = 16);
    uint64_t posted = 0, polled = 0;
    for (int round = 0; round < 6; round++) {
        for (int i = 0; i < 7; i++)
            post(e, WRITE, .id = posted++);
        OK(ibv_resize_cq(e->send_cq, round % 2 ? 40 : 300));
        for (int i = 0; i < 4; i++)
            sent(e, polled++);
    }
    while (polled < posted)
        sent(e, polled++);
    for (int i = 0; i < 300; i++)
        perform(e, WRITE);
}

CASE(requests_in_err_are_flushed_and_a_reset_ends_that) {
    struct end *e = connected();
    for (int life = 0; life < 3; life++) {
        receive(e, .id = 1);
        perform(e);
        received(e, 1);
        move(e, IBV_QPS_ERR);
        for (uint64_t id = 0; id < 300; id++) {
            post(e, .id = id);
            receive(e, .id = id);
            expect(e->send_cq, id, IBV_WC_WR_FLUSH_ERR);
            expect(e->recv_cq, id, IBV_WC_WR_FLUSH_ERR);
        }
        move(e, IBV_QPS_RESET);
        advance(e, IBV_QPS_RTS);
    }
}

CASE(built_request_executes) {
    struct end *e = connected(.builder = IBV_QP_EX_WITH_RDMA_WRITE);
    struct ibv_qp_ex *qp = MADE(ibv_qp_to_qp_ex(e->qp));
    OK(ibv_req_notify_cq(e->send_cq, 0));
    ibv_wr_start(qp);
    qp->wr_id = 3, qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, e->peer.rkey, e->peer.buffer + LENGTH);
    ibv_wr_set_sge(qp, e->mr->lkey, e->self.buffer, LENGTH);
    OK(ibv_wr_complete(qp));
    CHECK(is_readable(e->channel->fd, PATIENCE));
    sent(e, 3);
}

PAIR_CASE(atomics_return_what_was_there) {
    struct end *e = connected();
    uint64_t *word = (uint64_t *)e->buffer;
    ON(REQUESTER) {
        CHECK_EQ(perform(e, FETCH_ADD, .operand = 5).opcode, IBV_WC_FETCH_ADD);
        CHECK_EQ(perform(e, COMPARE_SWAP, .operand = 5, .swap = 8).byte_len, 8);
        CHECK_EQ(*word, 5);
    }
    ON(RESPONDER)
        CHECK_EQ(*word, 8);
}

CASE(each_arming_gives_an_event) {
    struct end *e = connected();
    for (int round = 0; round < 6; round++) {
        OK(ibv_req_notify_cq(e->send_cq, 0));
        post(e, WRITE);
        CHECK(is_readable(e->channel->fd, PATIENCE));
        OK(ibv_get_cq_event(e->channel, &(struct ibv_cq *){NULL}, &(void *){NULL}));
        ibv_ack_cq_events(e->send_cq, 1);
        sent(e, 0);
    }
}

// P7's deepest receive queue is no power of two, and Linux will not round it up to one.
CASE(receive_queue_has_just_its_depth) {
    enum { DEPTH = 4351 };
    struct end *e = connected(.depth = DEPTH, .sges = 1);
    uint64_t posted = 0;
    while (posted < DEPTH)
        receive(e, .id = posted++);
    CHECK_EQ(try_receive(e), ENOMEM);
    for (uint64_t id = 0; id < 2 * DEPTH + 2; id++) {
        perform(e, .length = 0);
        received(e, id);
        receive(e, .id = posted++);
    }
}

CASE(datagram_tells_its_ip_version) {
    struct end *e = connected(.type = IBV_QPT_UD);
    // These are the first two of RoCE v2.
    for (int index = 1; index < 4; index += 2) {
        OK(ibv_query_gid(e->context, PORT, e->gid_index = index, &e->peer.gid));
        struct ibv_ah_attr path = path_to(e, &e->peer);
        e->ah = MADE(ibv_create_ah(e->pd, &path));
        receive(e, .length = GRH_SIZE + LENGTH);
        perform(e);
        bool is_ipv4 = IN6_IS_ADDR_V4MAPPED((struct in6_addr *)e->peer.gid.raw);
        CHECK_EQ(received(e, 0).sl, is_ipv4 ? 2 : 3);
    }
}
