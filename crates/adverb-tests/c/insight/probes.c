// Refusals that correct programs meet, which are explained only if they end the program.
#include <stdlib.h>
#include <unistd.h>

#include "work.h"

static struct end *probed(void) {
    struct end *e = opened();
    REFUSED(try_qp(e, IBV_QPT_RAW_PACKET, (struct ibv_qp_cap){1, 1, 1, 1, 0}), EOPNOTSUPP);
    return e;
}

CASE(survived) {
    probed();
}

// The rest fail.

CASE(then_exit) {
    struct end *e = probed();
    OK(ibv_dereg_mr(e->mr));
    OK(ibv_query_device(e->context, &(struct ibv_device_attr){0}));
    exit(1);
}

CASE(then__exit) {
    probed();
    _exit(1);
}

CASE(then_abort) {
    probed();
    abort();
}

CASE(then_progress) {
    add_qp(probed());
    exit(1);
}

static void query_the_port(void) {
    struct ibv_device **devices = MADE(ibv_get_device_list(NULL));
    struct ibv_context *context = MADE(ibv_open_device(devices[0]));
    struct ibv_port_attr port;
    OK(ibv_query_port(context, PORT, &port));
    OK(ibv_close_device(context));
}

CASE(link_is_not_liked) {
    query_the_port();
    exit(1);
}

CASE(server_is_not_up) {
    query_the_port();
    errno = ECONNREFUSED;
    exit(1);
}
