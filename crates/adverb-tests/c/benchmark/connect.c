// A turn makes a connection, sends one message on it and ends it.
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <unistd.h>

#include "timing.h"

static struct sockaddr_in loopback(in_port_t port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = port, .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static void finish_message(struct end *e) {
    if (side == REQUESTER)
        perform(e, .length = 8);
    else
        received(e, 0);
}

static void connect_by_hand(void *shared, uint64_t turns) {
    while (turns--) {
        struct end *e = introduce(sibling(shared));
        advance(e, IBV_QPS_RTS);
        receive(e);
        meet();
        finish_message(e);
        meet();
        OK(ibv_destroy_qp(e->qp));
        free(e);
    }
}

PAIR_CASE(by_hand) {
    take_cores();
    report(time_turns(connect_by_hand, opened()));
}

struct manager {
    struct rdma_event_channel *channel;
    struct sockaddr_in server;
    // The domain, queues and buffer that every connection uses.
    struct end end;
};

static struct rdma_cm_id *await(struct manager *m, enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    OK(rdma_get_cm_event(m->channel, &event));
    CHECK_EQ(event->event, type);
    struct rdma_cm_id *id = event->id;
    OK(rdma_ack_cm_event(event));
    return id;
}

static struct rdma_cm_id *bound_id(struct manager *m) {
    struct rdma_cm_id *id;
    struct sockaddr_in address = loopback(0);
    OK(rdma_create_id(m->channel, &id, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(id, (struct sockaddr *)&address));
    return id;
}

static struct rdma_cm_id *resolved_id(struct manager *m) {
    enum { MILLISECONDS = 2000 };
    struct rdma_cm_id *id;
    OK(rdma_create_id(m->channel, &id, NULL, RDMA_PS_TCP));
    OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&m->server, MILLISECONDS));
    await(m, RDMA_CM_EVENT_ADDR_RESOLVED);
    OK(rdma_resolve_route(id, MILLISECONDS));
    return await(m, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static void create_qp(struct end *e, struct rdma_cm_id *id) {
    static uint8_t buffer[LENGTH];
    if (!e->pd) {
        e->pd = MADE(ibv_alloc_pd(id->verbs));
        e->send_cq = e->recv_cq = MADE(ibv_create_cq(id->verbs, 2, NULL, NULL, 0));
        e->mr = MADE(ibv_reg_mr(e->pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE));
        e->self.buffer = (uintptr_t)buffer;
    }
    struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC,
                                    .send_cq = e->send_cq,
                                    .recv_cq = e->recv_cq,
                                    .cap = {1, 1, 1, 1, 0}};
    OK(rdma_create_qp(id, e->pd, &init));
    adopt_qp(e, id->qp);
}

static void connect_by_rdmacm(void *manager, uint64_t turns) {
    struct manager *m = manager;
    struct rdma_conn_param parameters = {.retry_count = 7, .rnr_retry_count = RNR_FOREVER};
    while (turns--) {
        bool serves = side == RESPONDER;
        struct rdma_cm_id *id = serves ? await(m, RDMA_CM_EVENT_CONNECT_REQUEST) : resolved_id(m);
        create_qp(&m->end, id);
        if (serves)
            receive(&m->end);
        OK((serves ? rdma_accept : rdma_connect)(id, &parameters));
        await(m, RDMA_CM_EVENT_ESTABLISHED);
        finish_message(&m->end);
        if (!serves)
            OK(rdma_disconnect(id));
        await(m, RDMA_CM_EVENT_DISCONNECTED);
        if (serves)
            OK(rdma_disconnect(id));
        rdma_destroy_qp(id);
        OK(rdma_destroy_id(id));
    }
}

PAIR_CASE(by_manager) {
    take_cores();
    struct manager m = {.channel = MADE(rdma_create_event_channel())};
    in_port_t port = 0;
    if (side == RESPONDER) {
        struct rdma_cm_id *listener = bound_id(&m);
        OK(rdma_listen(listener, 1));
        port = rdma_get_src_port(listener);
    }
    m.server = loopback(swap(port));
    report(time_turns(connect_by_rdmacm, &m));
}

struct tcp {
    int listener;
    struct sockaddr_in server;
};

static void connect_by_tcp(void *tcp, uint64_t turns) {
    struct tcp *t = tcp;
    char message[8] = {0};
    while (turns--) {
        int fd =
            side == RESPONDER ? accept(t->listener, NULL, NULL) : socket(AF_INET, SOCK_STREAM, 0);
        if (side == RESPONDER) {
            CHECK_EQ(read(fd, message, sizeof message), sizeof message);
        } else {
            OK(connect(fd, (struct sockaddr *)&t->server, sizeof t->server));
            CHECK_EQ(write(fd, message, sizeof message), sizeof message);
            CHECK_EQ(read(fd, message, sizeof message), 0);
            // A reset leaves no port in TIME_WAIT.
            OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0},
                          sizeof(struct linger)));
        }
        OK(close(fd));
    }
}

PAIR_CASE(by_tcp) {
    take_cores();
    struct tcp t = {.server = loopback(0)};
    if (side == RESPONDER) {
        t.listener = socket(AF_INET, SOCK_STREAM, 0);
        OK(bind(t.listener, (struct sockaddr *)&t.server, sizeof t.server));
        OK(listen(t.listener, 1));
        OK(getsockname(t.listener, (struct sockaddr *)&t.server, &(socklen_t){sizeof t.server}));
    }
    t.server = loopback(swap(t.server.sin_port));
    report(time_turns(connect_by_tcp, &t));
}
