// One thread arms a completion queue while another polls it.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "work.h"

enum { ROUNDS = 1000 };

static atomic_int polled;

static void *poll_all(void *cq) {
    for (struct ibv_wc wc; polled < 2 * ROUNDS;)
        if (ibv_poll_cq(cq, 1, &wc) == 1)
            polled++;
        else
            sched_yield();
    return NULL;
}

// Whichever of the first send's completion and the arming comes first, the second send follows
// the arming. Some drivers write a poll's doorbell where they wrote the arming's.
CASE(arming_survives_a_poll) {
    struct end *e = connected(.type = atoi(MADE(getenv("TYPE"))), .sges = 1, .inline_size = 0,
                              .region_access = IBV_ACCESS_LOCAL_WRITE);
    pthread_t poller;
    OK(pthread_create(&poller, NULL, poll_all, e->send_cq));
    for (int round = 0; round < ROUNDS; round++) {
        for (int half = 0; half < 2; half++) {
            receive(e, .length = GRH_SIZE + LENGTH);
            post(e);
            if (half == 0)
                OK(ibv_req_notify_cq(e->send_cq, 0));
        }
        struct ibv_cq *cq;
        CHECK(is_readable(e->channel->fd, PATIENCE));
        OK(ibv_get_cq_event(e->channel, &cq, &(void *){NULL}));
        ibv_ack_cq_events(cq, 1);
        received(e, 0);
        received(e, 0);
        while (polled < 2 * (round + 1))
            sched_yield();
    }
    OK(pthread_join(poller, NULL));
}
