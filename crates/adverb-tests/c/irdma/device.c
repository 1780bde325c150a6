// What a program meets on irdma, whichever driver it has.
#include "work.h"

CASE(limits_hold) {
    struct end *e = opened();
    MADE(try_qp(e, IBV_QPT_RC, (struct ibv_qp_cap){4063, 4095, 13, 13, 101}));
    REFUSED(try_qp(e, IBV_QPT_UC, (struct ibv_qp_cap){1, 1, 1, 1, 0}), EOPNOTSUPP);
    struct ibv_qp_cap beyond[] = {
        {4064, 1, 13, 1, 0}, {1, 4096, 1, 13, 0}, {1, 1, 14, 1, 0},
        {1, 1, 1, 14, 0},    {1, 1, 1, 1, 102},
    };
    for (size_t i = 0; i < COUNT(beyond); i++)
        REFUSED(try_qp(e, IBV_QPT_RC, beyond[i]), EINVAL);
    REFUSED(ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}}), EOPNOTSUPP);
    CHECK_EQ(try_post(connected(), FETCH_ADD), EINVAL);
}

CASE(requests_wait_for_their_state) {
    struct end *e = introduced();
    receive(e, .id = 1);
    post(e, .id = 2);
    expect_nothing(e->send_cq);
    advance(e, IBV_QPS_RTS);
    sent(e, 2);
    received(e, 1);
}

CASE(small_sends_fill_the_whole_ring) {
    struct end *e = connected();
    CHECK_EQ(e->granted.max_send_wr, 63);
    uint64_t taken = 0;
    while (!try_post(e, WRITE, .id = taken))
        taken++;
    CHECK_EQ(taken, 255);
    for (uint64_t id = 0; id < taken; id++)
        sent(e, id);
}

PAIR_CASE(failure_is_laid_on_the_oldest_unretired_request) {
    struct end *e = connected();
    ON(REQUESTER) {
        post(e, WRITE, .id = 1, .flags = 0);
        post(e, WRITE, .id = 2, .rkey = 0);
        CHECK_EQ(expect(e->send_cq, 1, IBV_WC_REM_ACCESS_ERR).vendor_err, 0x10003);
        CHECK_EQ(expect(e->send_cq, 2, IBV_WC_WR_FLUSH_ERR).vendor_err, 0x10001);
    }
}

CASE(immediates_cross_the_end_of_a_small_ring) {
    struct end *e = connected(.cq_size = 2);
    for (uint32_t id = 0; id < 40; id++) {
        receive(e, .id = id);
        perform(e, .opcode = id % 3 ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND, .immediate = id);
        struct ibv_wc wc = received(e, id);
        CHECK_EQ(wc.wc_flags ? wc.imm_data : 0, id % 3 ? id : 0);
    }
}

CASE(inline_bytes_of_every_length_arrive) {
    struct end *e = connected(.inline_size = 101);
    for (uint32_t length = 1; length <= 101; length++) {
        fill(e->buffer, length, length);
        receive(e, AT(e, 1024), .length = 128);
        perform(e, .length = length, .flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE);
        CHECK_EQ(received(e, 0).byte_len, length);
        expect_filled(e->buffer + 1024, length, length);
    }
}

CASE(repeated_solicited_arming_waits_for_the_event) {
    struct end *e = connected();
    OK(ibv_req_notify_cq(e->recv_cq, 1));
    OK(ibv_req_notify_cq(e->recv_cq, 1));
    for (int round = 0; round < 3; round++) {
        expect_nothing(e->recv_cq);
        receive(e);
        perform(e, .flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED);
        CHECK_EQ(is_readable(e->channel->fd, round < 2 ? PATIENCE : MOMENT), round < 2);
        if (round < 2) {
            OK(ibv_get_cq_event(e->channel, &(struct ibv_cq *){NULL}, &(void *){NULL}));
            ibv_ack_cq_events(e->recv_cq, 1);
        }
        received(e, 0);
    }
}

CASE(reset_queue_pair_is_never_used_again) {
    struct end *ends[] = {connected(), introduced()};
    for (size_t i = 0; i < COUNT(ends); i++) {
        move(ends[i], IBV_QPS_RESET);
        expect_state(ends[i], IBV_QPS_RESET);
        CHECK_EQ(try_move(ends[i], IBV_QPS_INIT), EINVAL);
    }
}

CASE(failed_datagram_ends_its_queue_pair) {
    struct end *e = connected(.type = IBV_QPT_UD);
    receive(e, .id = 1);
    post(e, .id = 2, .lkey = 0);
    expect(e->send_cq, 2, IBV_WC_LOC_PROT_ERR);
    expect(e->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
    expect_state(e, IBV_QPS_ERR);
}

CASE(only_the_region_can_refuse_a_peer) {
    struct end *e = connected(.access = 0, .reads = 0);
    perform(e, WRITE);
    perform(e, READ);
    struct ibv_qp_attr now = query(e);
    int always = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    CHECK_EQ(now.qp_access_flags, always);
    CHECK_EQ(now.max_dest_rd_atomic, 127);
}

CASE(reads_in_flight_are_limited) {
    struct end *e = introduced(.reads = 128);
    advance(e, IBV_QPS_INIT);
    CHECK_EQ(try_move(e, IBV_QPS_RTR), EINVAL);
    e->options.reads = 127;
    advance(e, IBV_QPS_RTS);
    perform(e, READ);
}

CASE(group_has_eight_members) {
    union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 1, 1, 7}};
    struct end *e = opened();
    struct ibv_qp *qps[9];
    for (size_t i = 0; i < COUNT(qps); i++) {
        qps[i] = sibling(e, .type = IBV_QPT_UD)->qp;
        CHECK_EQ(ibv_attach_mcast(qps[i], &group, 0), i < 8 ? 0 : ENOMEM);
    }
    OK(ibv_detach_mcast(qps[0], &group, 0));
    OK(ibv_attach_mcast(qps[8], &group, 0));
}
