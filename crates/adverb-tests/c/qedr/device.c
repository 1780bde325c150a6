// What both drivers do on RoCE. The stock one gives some errnos as negative numbers.
#include <stdlib.h>

#include "markers.h"

enum { MAX_INLINE = 256 };

CASE(limits_are_real) {
    struct end *e = opened();
    struct ibv_device_attr device;
    OK(ibv_query_device(e->context, &device));
    CHECK_EQ(device.max_sge, 4);
    uint32_t most = device.max_qp_wr;
    const struct ibv_qp_cap excesses[] = {
        {most + 1, 1, 1, 1, 0},
        {1, 1, 5, 1, 0},
        {1, 1, 1, 5, 0},
        {1, 1, 1, 1, MAX_INLINE + 1},
    };
    for (size_t i = 0; i < COUNT(excesses); i++)
        REFUSED(try_qp(e, IBV_QPT_RC, excesses[i]), EINVAL);
    struct ibv_qp_cap largest = {most, most, 4, 4, MAX_INLINE};
    OK(ibv_destroy_qp(MADE(try_qp(e, IBV_QPT_RC, largest))));
    REFUSED(try_qp(e, IBV_QPT_UD, largest), EOPNOTSUPP);
    REFUSED(ibv_create_cq(e->context, device.max_cqe + 1, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_reg_mr(e->pd, e->buffer, LENGTH, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    CHECK_EQ(ibv_resize_cq(e->send_cq, 1000), EOPNOTSUPP);
    CHECK(ibv_query_pkey(e->context, PORT, e->port.pkey_tbl_len, &(__be16){0}) != 0);
}

// The kernel allows more than the 32 that it reports.
CASE(reads_in_flight_are_limited) {
    struct end *e = introduced(.reads = 65);
    advance(e, IBV_QPS_INIT);
    CHECK_EQ(try_move(e, IBV_QPS_RTR), EINVAL);
    e->options.reads = 64;
    move(e, IBV_QPS_RTR);
    e->options.reads = 52;
    CHECK_EQ(try_move(e, IBV_QPS_RTS), EINVAL);
    e->options.reads = 51;
    move(e, IBV_QPS_RTS);
    perform(e, READ);
}

CASE(requests_wait_for_their_states) {
    struct end *e = introduced();
    CHECK_EQ(abs(try_receive(e)), EINVAL);
    advance(e, IBV_QPS_INIT);
    receive(e, .id = 7);
    CHECK_EQ(abs(try_post(e)), EINVAL);
    advance(e, IBV_QPS_RTS);
    perform(e);
    CHECK_EQ(received(e, 7).byte_len, LENGTH);
}

CASE(immediates_keep_their_order) {
    struct end *e = connected();
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM};
    for (size_t i = 0; i < COUNT(opcodes); i++) {
        receive(e);
        perform(e, .opcode = opcodes[i], .immediate = 0x01020304);
        CHECK_EQ(received(e, 0).imm_data, 0x01020304);
    }
}

CASE(every_inline_length_arrives_and_no_more) {
    struct end *e = connected(.inline_size = MAX_INLINE);
    unsigned flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
    for (uint32_t length = 0; length <= MAX_INLINE; length++) {
        fill(e->buffer, length, length);
        receive(e, AT(e, 1000), .length = MAX_INLINE);
        perform(e, .length = length, .flags = flags);
        CHECK_EQ(received(e, 0).byte_len, length);
        expect_filled(e->buffer + 1000, length, length);
    }
    CHECK_EQ(abs(try_post(e, .length = MAX_INLINE + 1, .flags = flags)), EINVAL);
}

CASE(atomics_have_their_operands) {
    struct end *e = connected();
    uint64_t *words = (uint64_t *)e->buffer;
    words[0] = 1ull << 40;
    perform(e, FETCH_ADD, AT(e, 8), .operand = 5);
    CHECK_EQ(words[1], 1ull << 40);
    perform(e, COMPARE_SWAP, AT(e, 8), .operand = words[0], .swap = 3ull << 33);
    CHECK_EQ(words[1], (1ull << 40) + 5);
    CHECK_EQ(words[0], 3ull << 33);
}

static void exchange(struct end *e, uint64_t count) {
    for (uint64_t first = 0; first < count; first += e->options.depth) {
        uint64_t end = first + e->options.depth;
        for (uint64_t id = first; id < end; id++) {
            receive(e, .id = id << 40 | id);
            post(e, .id = id, .flags = id + 1 == end ? IBV_SEND_SIGNALED : 0);
        }
        sent(e, end - 1);
        for (uint64_t id = first; id < end; id++)
            received(e, id << 40 | id);
    }
}

CASE(sixteen_bit_counts_wrap) {
    exchange(connected(.depth = 100), 66000);
}

CASE(srq_wraps) {
    exchange(connected_with_srq(32), 1000);
}

CASE(success_is_not_flushed_for_being_unsignaled) {
    struct end *e = connected();
    receive(e);
    post(e, .id = 1, .flags = 0);
    received(e, 0);
    expect_nothing(e->send_cq);
    post(e, .id = 2, .flags = 0);
    move(e, IBV_QPS_ERR);
    expect(e->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
    expect_no_more_sends(e);
}

PAIR_CASE(deregistered_key_is_dead) {
    struct end *e = connected();
    ON(REQUESTER)
        perform(e, WRITE);
    ON(RESPONDER)
        OK(ibv_dereg_mr(e->mr));
    ON(REQUESTER)
        expect_failure(e, IBV_WC_REM_ACCESS_ERR, WRITE);
}

CASE(short_timeout_expires) {
    struct end *e = introduced(.timeout = 1);
    e->peer.qp_number ^= 0x800000;
    advance(e, IBV_QPS_RTS);
    expect_failure(e, IBV_WC_RETRY_EXC_ERR);
}

CASE(srq_has_its_size_and_limit) {
    struct end *e = connected_with_srq(4);
    struct ibv_srq *srq = e->options.srq;
    struct ibv_srq_init_attr excess = {.attr = {.max_wr = 32768, .max_sge = 1}};
    REFUSED(ibv_create_srq(e->pd, &excess), EINVAL);
    for (uint64_t id = 0; id < 4; id++)
        receive(e, .id = id);
    CHECK_EQ(abs(try_receive(e)), ENOMEM);
    struct ibv_srq_attr attr = {.max_wr = 8, .srq_limit = 3};
    CHECK_EQ(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR), EINVAL);
    CHECK_EQ(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 4}, IBV_SRQ_LIMIT), EINVAL);
    OK(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
    attr = (struct ibv_srq_attr){0};
    OK(ibv_query_srq(srq, &attr));
    CHECK_EQ(attr.srq_limit, 3);
    perform(e);
    perform(e);
    expect_event(e, IBV_EVENT_SRQ_LIMIT_REACHED);
}
