// A byte stream over rsockets, and over TCP on loopback.
#include <netinet/tcp.h>
#include <rdma/rsocket.h>
#include <stdlib.h>
#include <string.h>

#include "timing.h"

struct stream {
    bool is_rdma;
    int fd;
    uint8_t *message;
    uint32_t size;
};

#define CALL(s, name, ...) ((s)->is_rdma ? r##name(__VA_ARGS__) : name(__VA_ARGS__))

static struct stream open_stream(bool is_rdma) {
    take_cores();
    struct stream s = {is_rdma, -1, MADE(malloc(message_size())), message_size()};
    memset(s.message, 1, s.size);
    struct sockaddr_in server = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *address = (struct sockaddr *)&server;
    s.fd = CALL(&s, socket, AF_INET, SOCK_STREAM, 0);
    if (side == RESPONDER) {
        OK(CALL(&s, bind, s.fd, address, sizeof server));
        OK(CALL(&s, listen, s.fd, 1));
        OK(CALL(&s, getsockname, s.fd, address, &(socklen_t){sizeof server}));
    }
    server.sin_port = swap(server.sin_port);
    if (side == RESPONDER)
        s.fd = CALL(&s, accept, s.fd, NULL, NULL);
    else
        OK(CALL(&s, connect, s.fd, address, sizeof server));
    OK(CALL(&s, setsockopt, s.fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    return s;
}

static void transfer(const struct stream *s, bool sends, uint32_t size) {
    if ((sends ? CALL(s, send, s->fd, s->message, size, 0)
               : CALL(s, recv, s->fd, s->message, size, MSG_WAITALL)) != size)
        fail("a message was cut short");
}

// A turn is a message each way.
static void converse(void *stream, uint64_t turns) {
    const struct stream *s = stream;
    while (turns--) {
        transfer(s, side == REQUESTER, s->size);
        transfer(s, side == RESPONDER, s->size);
    }
}

// A turn is a message. The last has a reply.
static void pour(void *stream, uint64_t turns) {
    const struct stream *s = stream;
    while (turns--)
        transfer(s, side == REQUESTER, s->size);
    transfer(s, side == RESPONDER, 1);
}

#define STREAM_CASE(name, is_rdma, play, messages_in_a_turn) \
    PAIR_CASE(name) { \
        struct stream s = open_stream(is_rdma); \
        report(time_turns(play, &s) / messages_in_a_turn); \
    }

STREAM_CASE(rsocket_latency, true, converse, 2)
STREAM_CASE(rsocket_bandwidth, true, pour, 1)
STREAM_CASE(tcp_latency, false, converse, 2)
STREAM_CASE(tcp_bandwidth, false, pour, 1)
