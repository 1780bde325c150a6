// Mistakes that make a program wait for ever, as they would on hardware.
#include <unistd.h>

#include "work.h"

PAIR_CASE(no_receive) {
    struct end *e = connected(.rnr_retry = RNR_FOREVER);
    ON(REQUESTER)
        post(e);
    pause();
}

CASE(unacknowledged_events) {
    struct end *e = connected();
    for (int i = 0; i < 2; i++) {
        OK(ibv_req_notify_cq(e->send_cq, 0));
        perform(e, WRITE, AT(e, LENGTH));
        OK(ibv_get_cq_event(e->channel, &(struct ibv_cq *){0}, &(void *){0}));
    }
    OK(ibv_destroy_qp(e->qp));
    ibv_destroy_cq(e->send_cq);
}
