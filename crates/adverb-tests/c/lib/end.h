// One end of a connection: a queue pair, with all that it needs.
#pragma once

#include <infiniband/verbs.h>

#include "case.h"

enum {
    PORT = 1,
    QKEY = 0x1234abcd,
    BUFFER_SIZE = 1 << 16,
    GRH_SIZE = sizeof(struct ibv_grh),
    RNR_FOREVER = 7,
    // An ACK timeout of 1 ms, for cases that wait for the retries to run out.
    SHORT_TIMEOUT = 8,
    REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    FULL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE_ACCESS,
};

struct options {
    // The device's place in the list, and its port.
    uint8_t device, port;
    enum ibv_qp_type type;
    uint32_t depth, sges, inline_size, cq_size;
    bool signal_all;
    // The operations of the ibv_wr_* builder. With none, the queue pair has no builder.
    uint64_t builder;
    struct ibv_srq *srq;
    // What the queue pair lets its peer do, and what the buffer's region permits.
    int access, region_access;
    enum ibv_mtu mtu;
    uint8_t timeout, rnr_retry, rnr_timer, reads;
};

#define OPTIONS(...) \
    ((struct options){.port = PORT, \
                      .type = IBV_QPT_RC, \
                      .depth = 32, \
                      .sges = 4, \
                      .inline_size = 64, \
                      .cq_size = 256, \
                      .access = REMOTE_ACCESS, \
                      .region_access = FULL_ACCESS, \
                      .mtu = IBV_MTU_1024, \
                      .timeout = 18, \
                      .rnr_retry = RNR_FOREVER, \
                      .rnr_timer = 12, \
                      .reads = 16, \
                      __VA_ARGS__})

// What a peer must know of an end.
struct address {
    union ibv_gid gid;
    uint16_t lid;
    uint32_t qp_number, psn, rkey;
    uint64_t buffer;
};

struct end {
    struct options options;
    struct ibv_context *context;
    struct ibv_port_attr port;
    int gid_index;
    struct ibv_pd *pd;
    // Both completion queues report to it.
    struct ibv_comp_channel *channel;
    struct ibv_cq *send_cq, *recv_cq;
    // BUFFER_SIZE bytes of zeros, registered.
    uint8_t *buffer;
    struct ibv_mr *mr;
    struct ibv_qp *qp;
    struct ibv_qp_cap granted;
    struct address self, peer;
    // The way to the peer, for datagrams.
    struct ibv_ah *ah;
};

// These take any fields of struct options, as in connected(.type = IBV_QPT_UC).

// An end with no queue pair yet.
#define opened(...) HERE(open_end(OPTIONS(__VA_ARGS__)))
// An end in RESET, which knows the other side's address. A lone side is its own peer.
#define introduced(...) HERE(introduce(add_qp(open_end(OPTIONS(__VA_ARGS__)))))
// An end in RTS, whose peer is too.
#define connected(...) HERE(connect_end(add_qp(open_end(OPTIONS(__VA_ARGS__)))))
// The same, with a shared receive queue of this size.
#define connected_with_srq(size, ...) \
    HERE(connect_end(add_qp(with_srq(open_end(OPTIONS(__VA_ARGS__)), size))))
// A new queue pair in RESET that shares everything else with `e`.
#define sibling(e, ...) HERE(add_qp(copy_end(e, OPTIONS(__VA_ARGS__))))
// Called by every side. Gives sides `a` and `b` connected siblings of `e`, and the others NULL.
#define linked(e, a, b, ...) HERE(link_sides(e, a, b, OPTIONS(__VA_ARGS__)))

// Takes the queue pair through each state after its own, up to `state`.
#define advance(e, state) HERE(advance_to(e, state))
// Makes one transition.
#define move(e, state) OK(try_move(e, state))
#define expect_state(e, state) CHECK_EQ(query(e).qp_state, state)

struct end *open_end(struct options options);
struct end *copy_end(const struct end *e, struct options options);
struct end *with_srq(struct end *e, uint32_t size);
struct end *add_qp(struct end *e);
struct end *adopt_qp(struct end *e, struct ibv_qp *qp);
struct end *introduce(struct end *e);
struct end *connect_end(struct end *e);
struct end *link_sides(const struct end *e, int a, int b, struct options options);
// A bare queue pair on the end's completion queues, or NULL with errno set.
struct ibv_qp *try_qp(const struct end *e, enum ibv_qp_type type, struct ibv_qp_cap cap);

void advance_to(struct end *e, enum ibv_qp_state state);
// Both sides of a pair call it. The responder listens at OTHER_ADDRESS, or else on loopback.
void connect_by_manager(struct end *e);
int try_move(struct end *e, enum ibv_qp_state state);
// Every attribute that any transition needs, with `state` as the next state.
struct ibv_qp_attr attributes(const struct end *e, enum ibv_qp_state state);
// The attributes that the manual requires for a transition.
int required_mask(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to);
struct ibv_qp_attr query(const struct end *e);
// Waits until the send queue is not draining, as a change out of SQD needs.
void await_drain(const struct end *e);
struct ibv_ah_attr path_to(const struct end *e, const struct address *peer);
bool is_roce(const struct end *e);
// UD, or EFA's SRD, which is IBV_QPT_DRIVER.
bool is_datagram(enum ibv_qp_type type);
