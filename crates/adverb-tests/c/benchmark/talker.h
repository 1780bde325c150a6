// One end of the traffic cases, which posts and polls through the classic calls or the extended
// ones.
//
// It takes the interface from BENCHMARK_INTERFACE. On a device with no RC it uses SRD. The
// responder takes the second device if OTHER_DEVICE is set, and becomes the user whose id is in
// OTHER_USER.
#pragma once

#include "timing.h"

enum { DEPTH = 256, LIST = 32 };

struct talker {
    struct end *end;
    enum ibv_wr_opcode opcode;
    // These are set if it uses the extended calls.
    struct ibv_qp_ex *builder;
    struct ibv_cq_ex *send_cq, *recv_cq;
    // What its requests carry or fetch, and what its peer's requests reach.
    struct ibv_sge outbox, inbox;
    uint64_t peer_inbox;
    uint32_t peer_key;
    // How many of a list's requests are signaled: the last, or on SRD all, as EFA demands.
    int signaled;
    // Chains of LIST requests, of which any tail can be posted.
    struct ibv_send_wr sends[LIST];
    struct ibv_recv_wr receives[LIST];
};

// Connects both sides, for requests with this opcode.
void start_talker(struct talker *t, enum ibv_wr_opcode opcode);
// These post at most LIST requests, in one call.
void post_requests(struct talker *t, int count);
void post_receives(struct talker *t, int count);
// These spin until there are completions, and return how many they took.
int take_requests(struct talker *t, int most);
int take_receives(struct talker *t, int most);
