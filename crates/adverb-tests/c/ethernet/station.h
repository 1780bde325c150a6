// Raw packet queue pairs, their rules, and frames to send between them.
#pragma once

#include <arpa/inet.h>
#include <netinet/in.h>

#include "work.h"

enum { ETHERNET = 14, TCP_FLAGS = 13, FIN = 0x01, PSH = 0x08, ACK = 0x10, CWR = 0x80 };
// Each receive of a station has a slot of this size in its buffer, and the slot's index as its id.
enum { SLOT = 2048, SLOTS = 24, OUTBOX = SLOT * SLOTS, MAX_HEADER = 128 };

struct packet {
    uint8_t mac;
    uint16_t vlan;
    const char *source, *destination;
    uint8_t protocol, tcp_flags;
    uint16_t source_port, port, id;
    uint32_t sequence;
    // Its payload, as fill() makes it.
    size_t length, seed;
    // Whether its checksums are left as zeros.
    bool unsummed;
};

#define PACKET(...) \
    ((struct packet){.mac = 2, \
                     .source = "192.0.2.1", \
                     .destination = "192.0.2.2", \
                     .protocol = IPPROTO_UDP, \
                     .source_port = 1000, \
                     .port = 2000, \
                     .length = LENGTH, \
                     __VA_ARGS__})
#define OVER_IPV6 .source = "2001:db8::1", .destination = "2001:db8::2"
#define OVER_TCP .protocol = IPPROTO_TCP

// Writes the frame, and returns its length.
size_t build(void *frame, struct packet packet);

// A new raw packet queue pair in RTS, with its own completion queues and buffer, and with receives
// in all its slots. It is in the context of `other`, unless that is NULL.
struct end *station(const struct end *other);
// The same, with these create_flags.
struct end *flagged_station(const struct end *other, uint32_t flags);
// The same, in INIT.
struct end *early_station(const struct end *other);
void enter(struct end *e, enum ibv_qp_state state);

#define transmit(e, ...) HERE(send_packet(e, PACKET(__VA_ARGS__), 0))
void send_packet(struct end *e, struct packet packet, unsigned flags);
// Takes the next frame, which must be exactly this one.
#define arrives(e, ...) HERE(await_packet(e, PACKET(__VA_ARGS__)))
struct ibv_wc await_packet(struct end *e, struct packet packet);

#define SPEC(name, kind, ...) \
    (&(struct ibv_flow_spec_##name){ \
        .type = IBV_FLOW_SPEC_##kind, .size = sizeof(struct ibv_flow_spec_##name), __VA_ARGS__})
#define TO_PORT(kind, port) \
    SPEC(tcp_udp, kind, .val.dst_port = htons(port), .mask.dst_port = 0xffff)
#define RULE(...) ((struct ibv_flow_attr){.port = PORT, __VA_ARGS__})
// These take the attributes, and then any specifications.
#define try_steer(qp, attr, ...) \
    create_flow(qp, attr, (const void *[]){__VA_ARGS__ __VA_OPT__(, ) NULL})
#define steer(...) MADE(try_steer(__VA_ARGS__))
struct ibv_flow *create_flow(struct ibv_qp *qp, struct ibv_flow_attr attr, const void **specs);
