// Connects an end through librdmacm, which is the only way on iWARP.
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>

#include "end.h"

enum { MILLISECONDS = 2000 };

static _Thread_local struct rdma_event_channel *channel;

// Passes over the news of earlier connections.
static struct rdma_cm_id *await(enum rdma_cm_event_type type) {
    for (struct rdma_cm_event *event;;) {
        require_equal(rdma_get_cm_event(channel, &event), 0, "rdma_get_cm_event");
        struct rdma_cm_event copy = *event;
        rdma_ack_cm_event(event);
        if (copy.event == type)
            return copy.id;
        require(copy.event == RDMA_CM_EVENT_DISCONNECTED ||
                    copy.event == RDMA_CM_EVENT_TIMEWAIT_EXIT,
                "the connection is made");
    }
}

static struct rdma_cm_id *create_id(void) {
    struct rdma_cm_id *id;
    channel = channel ?: require_made(rdma_create_event_channel(), "an event channel");
    require_equal(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), 0, "rdma_create_id");
    return id;
}

void connect_by_manager(struct end *e) {
    struct sockaddr_in server = {.sin_family = AF_INET,
                                 .sin_addr = {inet_addr(getenv("OTHER_ADDRESS") ?: "127.0.0.1")}};
    struct rdma_conn_param terms = {.qp_num = e->qp->qp_num,
                                    .initiator_depth = e->options.reads,
                                    .responder_resources = e->options.reads};
    bool serves = side == sides - 1, dials = side == 0;
    struct rdma_cm_id *listener = serves ? create_id() : NULL;
    if (serves) {
        require_equal(rdma_bind_addr(listener, (void *)&server), 0, "rdma_bind_addr");
        require_equal(rdma_listen(listener, 1), 0, "rdma_listen");
        server.sin_port = rdma_get_src_port(listener);
    }
    if (!serves || !dials)
        server.sin_port = swap(server.sin_port);
    if (dials) {
        require_equal(rdma_resolve_addr(create_id(), NULL, (void *)&server, MILLISECONDS), 0,
                      "rdma_resolve_addr");
        require_equal(rdma_resolve_route(await(RDMA_CM_EVENT_ADDR_RESOLVED), MILLISECONDS), 0,
                      "rdma_resolve_route");
        require_equal(rdma_connect(await(RDMA_CM_EVENT_ROUTE_RESOLVED), &terms), 0, "rdma_connect");
    }
    if (serves)
        require_equal(rdma_accept(await(RDMA_CM_EVENT_CONNECT_REQUEST), &terms), 0, "rdma_accept");
    for (int waiting = serves + dials; waiting > 0; waiting--)
        await(RDMA_CM_EVENT_ESTABLISHED);
    if (serves)
        require_equal(rdma_destroy_id(listener), 0, "rdma_destroy_id");
}
