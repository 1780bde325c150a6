// What hardware does, and a NIC with no packets and no latency would not by itself.
#include "memory.h"

// Short requests work, and give the requester every chance to reach the peer's memory itself.
static void fails_past_the_mtu(enum memory memory, enum ibv_wr_opcode opcode,
                               enum ibv_wc_status status) {
    struct end *e = connected_with(memory, MIB, .mtu = side ? IBV_MTU_1024 : IBV_MTU_4096);
    ON(RESPONDER)
        receive(e, .length = MIB);
    ON(REQUESTER) {
        for (int i = 0; i < 20; i++)
            perform(e, WRITE, .length = KIB);
        fill(e->buffer, MIB, 1);
        expect_failure(e, status, .opcode = opcode, .length = 128 * KIB);
        expect_filled(e->buffer, MIB, 1);
    }
    ON(RESPONDER)
        expect_zeros(e->buffer, MIB);
}

PAIR_CASE(unequal_mtus_fail_on_every_path) {
    for (enum memory memory = HEAP; memory <= SHAREABLE; memory++) {
        fails_past_the_mtu(memory, IBV_WR_SEND, IBV_WC_REM_INV_REQ_ERR);
        fails_past_the_mtu(memory, IBV_WR_RDMA_WRITE, IBV_WC_REM_INV_REQ_ERR);
        fails_past_the_mtu(memory, IBV_WR_RDMA_READ, IBV_WC_BAD_RESP_ERR);
    }
}

PAIR_CASE(long_message_fits_a_receive_that_passes_its_region) {
    struct end *e = connected_with(HEAP, MIB);
    ON(RESPONDER)
        receive(e, AT(e, MIB / 2), .length = MIB);
    ON(REQUESTER) {
        fill(e->buffer, MIB / 2, 1);
        perform(e, .length = MIB / 2);
    }
    ON(RESPONDER) {
        received(e, 0);
        expect_filled(e->buffer + MIB / 2, MIB / 2, 1);
    }
}

static void take_event(struct end *e) {
    struct ibv_cq *cq;
    void *context;
    CHECK(is_readable(e->channel->fd, PATIENCE));
    OK(ibv_get_cq_event(e->channel, &cq, &context));
    ibv_ack_cq_events(cq, 1);
}

CASE(arming_just_after_a_post_gives_an_event) {
    struct end *e = connected();
    for (int i = 0; i < 20; i++) {
        post(e, WRITE, AT(e, LENGTH));
        OK(ibv_req_notify_cq(e->send_cq, 0));
        take_event(e);
        sent(e, 0);
    }
}

CASE(late_arming_for_solicited_ignores_the_rest) {
    struct end *e = connected();
    receive(e);
    receive(e);
    perform(e);
    OK(ibv_req_notify_cq(e->recv_cq, 1));
    expect_unreadable(e->channel->fd);
    e->recv_cq = MADE(ibv_create_cq(e->context, 4, e, e->channel, 0));
    e = connect_end(sibling(e));
    receive(e);
    perform(e, .flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED);
    OK(ibv_req_notify_cq(e->recv_cq, 1));
    take_event(e);
}
