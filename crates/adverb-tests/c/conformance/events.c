// Completion events and asynchronous events.
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "markers.h"

static void take_cq_event(struct end *e, struct ibv_cq *expected) {
    struct ibv_cq *cq;
    void *context;
    CHECK(is_readable(e->channel->fd, PATIENCE));
    OK(ibv_get_cq_event(e->channel, &cq, &context));
    CHECK(cq == expected && context == e);
}

PAIR_CASE(arming_gives_one_event) {
    struct end *e = connected();
    for (int round = 0; round < 2; round++) {
        ON(RESPONDER) {
            receive(e, .id = 1);
            receive(e, .id = 2);
            OK(ibv_req_notify_cq(e->recv_cq, 0));
        }
        ON(REQUESTER)
            perform(e);
        ON(RESPONDER)
            take_cq_event(e, e->recv_cq);
        ON(REQUESTER)
            perform(e);
        ON(RESPONDER) {
            received(e, 1);
            received(e, 2);
            expect_no_receive_event(e);
        }
    }
}

// perftest arms before it polls, and takes each event to mean one completion.
PAIR_CASE(unread_completion_gives_no_second_event) {
    struct end *e = connected();
    ON(RESPONDER) {
        receive(e);
        OK(ibv_req_notify_cq(e->recv_cq, 0));
    }
    ON(REQUESTER)
        perform(e);
    ON(RESPONDER) {
        take_cq_event(e, e->recv_cq);
        OK(ibv_req_notify_cq(e->recv_cq, 0));
        received(e, 0);
        expect_no_receive_event(e);
    }
}

PAIR_CASE(sleeper_wakes_for_each_kind_of_request) {
    struct end *e = connected();
    struct request requests[] = {REQUEST(e), REQUEST(e, WRITE), REQUEST(e, FETCH_ADD),
                                 REQUEST(e, READ, .length = BUFFER_SIZE)};
    ON(RESPONDER)
        receive(e);
    ON(REQUESTER) {
        for (size_t i = 0; i < COUNT(requests); i++) {
            OK(ibv_req_notify_cq(e->send_cq, 0));
            OK(post_request(e, requests[i]));
            take_cq_event(e, e->send_cq);
            sent(e, 0);
        }
    }
}

PAIR_CASE(solicited_only) {
    struct end *e = connected();
    ON(RESPONDER) {
        receive(e, .id = 1);
        receive(e, .id = 2);
        OK(ibv_req_notify_cq(e->recv_cq, 1));
    }
    ON(REQUESTER)
        perform(e);
    ON(RESPONDER) {
        received(e, 1);
        expect_no_receive_event(e);
    }
    ON(REQUESTER)
        perform(e, .flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED);
    ON(RESPONDER)
        take_cq_event(e, e->recv_cq);
}

CASE(error_counts_as_solicited) {
    struct end *e = connected();
    receive(e);
    OK(ibv_req_notify_cq(e->recv_cq, 1));
    move(e, IBV_QPS_ERR);
    take_cq_event(e, e->recv_cq);
}

CASE(non_blocking_descriptors_do_not_wait) {
    struct end *e = opened();
    struct ibv_cq *cq;
    void *context;
    OK(fcntl(e->channel->fd, F_SETFL, O_NONBLOCK));
    CHECK_EQ(ibv_get_cq_event(e->channel, &cq, &context), -1);
    CHECK_EQ(errno, EAGAIN);
    OK(fcntl(e->context->async_fd, F_SETFL, O_NONBLOCK));
    CHECK_EQ(ibv_get_async_event(e->context, &(struct ibv_async_event){0}), -1);
    CHECK_EQ(errno, EAGAIN);
}

// A thread that acknowledges an event a moment after its subject's destruction has begun.
struct latecomer {
    struct ibv_cq *cq;
    struct ibv_async_event event;
    atomic_bool acknowledging;
    pthread_t thread;
};

static void *acknowledge(void *argument) {
    struct latecomer *late = argument;
    usleep(5 * MOMENT * 1e6);
    late->acknowledging = true;
    late->cq ? ibv_ack_cq_events(late->cq, 1) : ibv_ack_async_event(&late->event);
    return NULL;
}

CASE(destroying_a_cq_waits_for_acknowledgement) {
    struct end *e = connected();
    OK(ibv_req_notify_cq(e->send_cq, 0));
    perform(e, WRITE, AT(e, LENGTH));
    take_cq_event(e, e->send_cq);
    OK(ibv_destroy_qp(e->qp));
    struct latecomer late = {.cq = e->send_cq};
    OK(pthread_create(&late.thread, NULL, acknowledge, &late));
    OK(ibv_destroy_cq(e->send_cq));
    CHECK(late.acknowledging);
    OK(pthread_join(late.thread, NULL));
}

CASE(unread_event_goes_with_its_cq) {
    struct end *e = connected();
    OK(ibv_req_notify_cq(e->send_cq, 0));
    perform(e, WRITE, AT(e, LENGTH));
    CHECK(is_readable(e->channel->fd, PATIENCE));
    OK(ibv_destroy_qp(e->qp));
    OK(ibv_destroy_cq(e->send_cq));
    expect_unreadable(e->channel->fd);
}

// Leaves the responder in RTR, with the event that its first request raises.
static struct end *established(void) {
    struct end *e = introduced();
    advance(e, side == REQUESTER ? IBV_QPS_RTS : IBV_QPS_RTR);
    meet();
    ON(REQUESTER) {
        perform(e, WRITE);
        perform(e, WRITE);
    }
    return e;
}

PAIR_CASE(first_request_in_rtr_establishes) {
    struct end *e = established();
    ON(RESPONDER) {
        CHECK(expect_event(e, IBV_EVENT_COMM_EST).element.qp == e->qp);
        expect_unreadable(e->context->async_fd);
    }
}

PAIR_CASE(destroying_a_qp_waits_for_acknowledgement) {
    struct end *e = established();
    ON(RESPONDER) {
        struct latecomer late = {0};
        CHECK(is_readable(e->context->async_fd, PATIENCE));
        OK(ibv_get_async_event(e->context, &late.event));
        OK(pthread_create(&late.thread, NULL, acknowledge, &late));
        OK(ibv_destroy_qp(e->qp));
        CHECK(late.acknowledging);
        OK(pthread_join(late.thread, NULL));
    }
}

PAIR_CASE(forbidden_access_is_reported_to_the_responder) {
    struct end *e = connected();
    ON(REQUESTER)
        expect_failure(e, IBV_WC_REM_ACCESS_ERR, WRITE, .remote = 8);
    ON(RESPONDER)
        CHECK(expect_event(e, IBV_EVENT_QP_ACCESS_ERR).element.qp == e->qp);
}

PAIR_CASE(invalid_request_is_reported_to_the_responder) {
    struct end *e = connected();
    ON(REQUESTER)
        expect_failure(e, IBV_WC_REM_INV_REQ_ERR, FETCH_ADD, .remote = e->peer.buffer + 1);
    ON(RESPONDER)
        CHECK(expect_event(e, IBV_EVENT_QP_REQ_ERR).element.qp == e->qp);
}

// A poll frees only the entries that it takes, though a model has moved them all to its ring.
CASE(overrun_after_a_poll_is_reported) {
    struct end *e = connected(.cq_size = 2, .depth = 128);
    move(e, IBV_QPS_ERR);
    for (int i = 0; i < e->send_cq->cqe; i++)
        post(e);
    expect(e->send_cq, 0, IBV_WC_WR_FLUSH_ERR);
    for (int i = 0; i < 2; i++)
        post(e);
    ibv_poll_cq(e->send_cq, 1, &(struct ibv_wc){0});
    CHECK(expect_event(e, IBV_EVENT_CQ_ERR).element.cq == e->send_cq);
}

CASE(overrun_is_reported) {
    struct end *e = connected(.cq_size = 2, .depth = 128);
    CHECK(e->send_cq->cqe < 128);
    for (int i = 0; i <= e->send_cq->cqe; i++)
        post(e, WRITE, AT(e, LENGTH));
    CHECK(expect_event(e, IBV_EVENT_CQ_ERR).element.cq == e->send_cq);
}
