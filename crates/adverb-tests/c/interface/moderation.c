// Completion events that ibv_modify_cq holds back.
#include "work.h"

static int moderate(struct ibv_cq *cq, uint16_t count, uint16_t period) {
    return ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){IBV_CQ_ATTR_MODERATE, {count, period}});
}

static uint16_t longest_period(struct end *e) {
    struct ibv_device_attr_ex device;
    OK(ibv_query_device_ex(e->context, NULL, &device));
    CHECK(device.cq_mod_caps.max_cq_count > 1 && device.cq_mod_caps.max_cq_period != 0);
    return device.cq_mod_caps.max_cq_period;
}

static void take_event(struct end *e) {
    struct ibv_cq *cq;
    void *context;
    CHECK(is_readable(e->channel->fd, PATIENCE));
    OK(ibv_get_cq_event(e->channel, &cq, &context));
}

CASE(event_waits_for_the_period_and_completions_do_not) {
    struct end *e = connected();
    uint16_t period = longest_period(e);
    OK(moderate(e->send_cq, 100, period));
    for (int round = 0; round < 3; round++) {
        OK(ibv_req_notify_cq(e->send_cq, 0));
        double start = now();
        perform(e, WRITE);
        take_event(e);
        CHECK(now() - start >= period * 1e-6);
    }
    expect_unreadable(e->channel->fd);
}

CASE(full_count_gives_one_event) {
    struct end *e = connected();
    OK(moderate(e->send_cq, 4, longest_period(e)));
    OK(ibv_req_notify_cq(e->send_cq, 0));
    for (int i = 0; i < 4; i++)
        perform(e, WRITE);
    take_event(e);
    expect_unreadable(e->channel->fd);
}

CASE(turning_it_off_loses_no_event) {
    struct end *e = connected();
    OK(moderate(e->send_cq, 100, longest_period(e)));
    OK(ibv_req_notify_cq(e->send_cq, 0));
    perform(e, WRITE);
    OK(moderate(e->send_cq, 0, 0));
    take_event(e);
}

CASE(bad_settings_are_refused) {
    struct end *e = opened();
    CHECK_EQ(moderate(e->send_cq, 2, longest_period(e) + 1), EINVAL);
    CHECK_EQ(ibv_modify_cq(e->send_cq, &(struct ibv_modify_cq_attr){0}), EINVAL);
}
