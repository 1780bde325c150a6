// What programs meet on mlx5 under either driver, in every mode.
#include <fcntl.h>
#include <stdlib.h>
#include <time.h>

#include "work.h"

enum { HALF = BUFFER_SIZE / 2, SHORT_LENGTHS = 70 };

static struct ibv_srq *make_srq(const struct end *e, uint32_t sges) {
    return ibv_create_srq(e->pd,
                          &(struct ibv_srq_init_attr){.attr = {.max_wr = 7, .max_sge = sges}});
}

// Some of these arrive in their entries, and the last ones are too long to.
static void exchange_short_messages(struct end *e) {
    for (uint32_t length = 1; length <= SHORT_LENGTHS; length++) {
        uint32_t cut = length % 3 ? length : length / 2;
        struct ibv_sge list[] = {entry(e, HALF, cut), entry(e, HALF + cut, LENGTH)};
        fill(e->buffer, length, length);
        receive(e, .id = length, .list = list, .entries = COUNT(list));
        perform(e, .length = length);
        CHECK_EQ(received(e, length).byte_len, length);
        expect_filled(e->buffer + HALF, length, length);
        expect_zeros(e->buffer + HALF + length, LENGTH);
    }
}

CASE(short_messages_arrive_whole) {
    exchange_short_messages(connected());
}

CASE(short_messages_arrive_whole_through_an_srq) {
    struct end *e = opened();
    exchange_short_messages(connect_end(sibling(e, .srq = MADE(make_srq(e, 2)))));
}

CASE(short_answers_arrive_whole) {
    struct end *e = connected(.signal_all = true);
    for (uint32_t length = 1; length <= SHORT_LENGTHS; length++) {
        fill(e->buffer, length, length);
        CHECK_EQ(perform(e, READ, AT(e, HALF), .length = length).byte_len, length);
        expect_filled(e->buffer + HALF, length, length);
    }
    *(uint64_t *)e->buffer = 40;
    perform(e, FETCH_ADD, AT(e, HALF), .operand = 2);
    CHECK_EQ(*(uint64_t *)(e->buffer + HALF), 40);
    CHECK_EQ(*(uint64_t *)e->buffer, 42);
}

CASE(refusals_have_its_errnos) {
    struct end *e = introduced();
    CHECK_EQ(try_receive(e), EINVAL);
    advance(e, IBV_QPS_RTR);
    CHECK_EQ(try_post(e), ENOMEM);
    advance(e, IBV_QPS_RTS);
    struct ibv_sge list[16] = {0};
    CHECK_EQ(try_post(e, .list = list, .entries = e->granted.max_send_sge + 1), ENOMEM);
    CHECK_EQ(try_receive(e, .list = list, .entries = e->granted.max_recv_sge + 1), EINVAL);
    CHECK_EQ(try_post(e, .flags = IBV_SEND_INLINE, .length = e->granted.max_inline_data + 1),
             ENOMEM);
}

CASE(port_zero_is_refused) {
    struct end *e = introduced();
    struct ibv_qp_attr attr = attributes(e, IBV_QPS_INIT);
    attr.port_num = 0;
    CHECK_EQ(ibv_modify_qp(e->qp, &attr, required_mask(IBV_QPT_RC, IBV_QPS_RESET, IBV_QPS_INIT)),
             EINVAL);
}

CASE(xrc_and_basic_srqs_have_one_limit) {
    struct end *e = opened();
    struct ibv_device_attr device;
    OK(ibv_query_device(e->context, &device));
    struct ibv_xrcd_init_attr domain = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1,
                                        O_CREAT};
    struct ibv_srq_init_attr_ex init = {
        .attr = {.max_wr = 1, .max_sge = device.max_srq_sge},
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
                     IBV_SRQ_INIT_ATTR_CQ,
        .srq_type = IBV_SRQT_XRC,
        .pd = e->pd,
        .xrcd = MADE(ibv_open_xrcd(e->context, &domain)),
        .cq = e->recv_cq,
    };
    MADE(ibv_create_srq_ex(e->context, &init));
    MADE(make_srq(e, device.max_srq_sge));
    init.attr.max_sge = device.max_srq_sge + 1;
    REFUSED(ibv_create_srq_ex(e->context, &init), EINVAL);
    REFUSED(make_srq(e, device.max_srq_sge + 1), EINVAL);
}

static uint64_t read_clock(const struct end *e) {
    struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
    OK(ibv_query_rt_values_ex(e->context, &values));
    return values.raw_clock.tv_nsec;
}

CASE(timestamps_follow_the_clock) {
    struct end *e = opened();
    struct ibv_cq_init_attr_ex init = {
        .cqe = 4,
        .wc_flags =
            IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    };
    struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(e->context, &init));
    e->send_cq = ibv_cq_ex_to_cq(cq);
    connect_end(add_qp(e));
    uint64_t before = read_clock(e);
    post(e, WRITE);
    for (double end = now() + PATIENCE; ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0});)
        CHECK(now() < end);
    uint64_t stamp = ibv_wc_read_completion_ts(cq);
    time_t seconds = ibv_wc_read_completion_wallclock_ns(cq) / 1000000000;
    ibv_end_poll(cq);
    CHECK(before < stamp && stamp < read_clock(e));
    CHECK(labs(time(NULL) - seconds) < PATIENCE);
}

PAIR_CASE(failures_have_the_vendors_codes) {
    struct end *e = connected();
    ON(REQUESTER) {
        post(e, WRITE, .id = 1, .rkey = e->peer.rkey ^ 1);
        CHECK_EQ(expect(e->send_cq, 1, IBV_WC_REM_ACCESS_ERR).vendor_err, 0x88);
        post(e, .id = 2);
        CHECK_EQ(expect(e->send_cq, 2, IBV_WC_WR_FLUSH_ERR).vendor_err, 0xf9);
    }
}

CASE(protection_error_has_a_code_for_each_queue) {
    struct end *e = connected();
    post(e, .id = 1, .lkey = 0);
    CHECK_EQ(expect(e->send_cq, 1, IBV_WC_LOC_PROT_ERR).vendor_err, 0x51);
    e = connected();
    receive(e, .id = 2, .lkey = 0);
    post(e);
    CHECK_EQ(expect(e->recv_cq, 2, IBV_WC_LOC_PROT_ERR).vendor_err, 0x32);
}
