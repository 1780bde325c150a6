// Identifiers, their events, and connections between two sides.
#pragma once

#include <rdma/rdma_cma.h>

#include "work.h"

enum { CLIENT = REQUESTER, SERVER = RESPONDER, TIMEOUT_MS = 2000 };
enum { REJECTED_NO_LISTENER = 8, REJECTED_BY_PROGRAM = 28 };
// The status of a rejection for that reason, which iWARP does not carry.
#define rejection(l, reason) \
    ((l)->id->verbs->device->transport_type == IBV_TRANSPORT_IWARP ? -ECONNREFUSED : (reason))

// An event that has been acknowledged, with its own copy of the private data.
struct news {
    struct rdma_cm_event event;
    uint8_t private_data[256];
};

// One side of a connection. Only the server has a listener.
struct link {
    struct rdma_event_channel *channel;
    struct rdma_cm_id *listener, *id;
    // The server's address and port.
    struct sockaddr_in service;
    // The request or the response.
    struct news heard;
    // The queues and the buffer of `id`, once it has been equipped.
    struct end *e;
};

// For a call that returns zero, or else -1 with errno set.
#define DONE(call) CHECK_EQ((call) ? errno : 0, 0)
#define FAILS(call, error) (CHECK_EQ(call, -1), CHECK_EQ(errno, error))

#define ADDRESS(address) ((struct sockaddr *)&(address))
#define TERMS(...) (&(struct rdma_conn_param){.retry_count = 7, .rnr_retry_count = 7, __VA_ARGS__})

// Takes and acknowledges the next event, which must have this type and status.
#define hear(channel, type, status) HERE(await_news(channel, RDMA_CM_EVENT_##type, status))

// The device's IPv4 address, or else loopback, with port 0.
struct sockaddr_in local_address(void);
struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space);
struct rdma_cm_id *routed_id(struct rdma_event_channel *channel, enum rdma_port_space space,
                             struct sockaddr_in to);
// Gives an identifier a queue pair, and returns that with its queues and a registered buffer.
struct end *equip(struct rdma_cm_id *id);
// The same, but the queue pair is left in RESET and the identifier does not know of it.
struct end *equip_apart(struct rdma_cm_id *id);
struct news await_news(struct rdma_event_channel *channel, enum rdma_cm_event_type type,
                       int status);

// Each of these is run by both sides, and goes one step further than the one before.

// The server listens, and the client has a route to it.
struct link *routed(enum rdma_port_space space);
// The client has sent a request, and the server has heard it. Both have queue pairs.
struct link *requested(struct rdma_conn_param *asked);
// Both have heard that the connection is established, and know each other's buffers.
struct link *established(struct rdma_conn_param *asked, struct rdma_conn_param *granted);
