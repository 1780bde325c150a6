// Checked traffic between UCP workers, on whichever transports UCX_TLS allows.
//
// Each of three sides works with both of the others at once, so that a target has several
// initiators, and an initiator several targets. Run it with --polling: a worker that waits for the
// other sides must still make progress.
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <ucp/api/ucp.h>

#include "work.h"

enum { SIDES = 3, LONGEST = 1 << 20, LONGEST_ADDRESS = 1024, PIECE = 128 };

// These take each of UCX's protocols: in the WQE, copied, from the buffer, and by rendezvous.
static const size_t LENGTHS[] = {1, 8, 50, 180, 1000, 5000, 20000, 100000, LONGEST};

// What a side lets the others reach.
struct window {
    uint64_t sum, lock, guarded;
    uint8_t slots[SIDES][LONGEST];
};

static ucp_context_h context;
static ucp_worker_h worker;
static struct window *window;
static struct peer {
    ucp_ep_h endpoint;
    ucp_rkey_h key;
    // An address in its process.
    struct window *window;
} peers[SIDES];
static uint8_t outgoing[SIDES][LONGEST], incoming[SIDES][LONGEST];
static const ucp_request_param_t PLAIN;

#define EACH_OTHER(other) \
    for (int step = 1, other; other = (side + step) % SIDES, step < SIDES; step++)
#define finish(request) HERE(await_request(request))

static void progress(void *unused) {
    (void)unused;
    ucp_worker_progress(worker);
}

static void await_request(ucs_status_ptr_t request) {
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        double deadline = now() + PATIENCE;
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
            require(now() < deadline, "the request completes");
            if (!ucp_worker_progress(worker))
                sched_yield();
        }
        ucp_request_free(request);
    }
    if (status != UCS_OK)
        fail("the request ended with: %s", ucs_status_string(status));
}

// Gives each side every side's address or key.
static void exchange(const void *mine, size_t length, char all[SIDES][LONGEST_ADDRESS]) {
    char padded[LONGEST_ADDRESS] = {0}, pieces[SIDES][PIECE];
    CHECK(length <= sizeof padded);
    memcpy(padded, mine, length);
    for (size_t at = 0; at < sizeof padded; at += PIECE) {
        gather(padded + at, PIECE, pieces);
        for (int other = 0; other < SIDES; other++)
            memcpy(all[other] + at, pieces[other], PIECE);
    }
}

static void create_worker(void) {
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                             .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64};
    OK(ucp_init(&features, NULL, &context));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    while_waiting(progress, NULL);
}

static void connect_workers(void) {
    char addresses[SIDES][LONGEST_ADDRESS];
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(worker, &address, &length));
    exchange(address, length, addresses);
    EACH_OTHER(other) {
        ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (ucp_address_t *)addresses[other]};
        OK(ucp_ep_create(worker, &to, &peers[other].endpoint));
    }
}

static void share_windows(void) {
    window = MADE(calloc(1, sizeof *window));
    ucp_mem_map_params_t range = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                  .address = window,
                                  .length = sizeof *window};
    char keys[SIDES][LONGEST_ADDRESS];
    struct window *windows[SIDES];
    ucp_mem_h memory;
    void *key;
    size_t length;
    OK(ucp_mem_map(context, &range, &memory));
    OK(ucp_rkey_pack(context, memory, &key, &length));
    exchange(key, length, keys);
    gather(&window, sizeof window, windows);
    EACH_OTHER(other) {
        OK(ucp_ep_rkey_unpack(peers[other].endpoint, keys[other], &peers[other].key));
        peers[other].window = windows[other];
    }
}

static void begin(void) {
    create_worker();
    connect_workers();
    share_windows();
    // This names the release, and the transport of each lane.
    ON(0) {
        printf("UCX %s\n", ucp_get_version_string());
        ucp_ep_print_info(peers[1].endpoint, stdout);
    }
}

// Waits until all that any side has started is over.
static void settle(void) {
    finish(ucp_worker_flush_nbx(worker, &PLAIN));
    meet();
}

static uint64_t seed(int from, int to, size_t length) {
    return from * 1009 + to * 101 + length;
}

static void exchange_messages(size_t length, int count) {
    for (int n = 0; n < count; n++) {
        ucs_status_ptr_t sends[SIDES], receives[SIDES];
        EACH_OTHER(other) {
            fill(outgoing[other], length, seed(side, other, length) + n);
            receives[other] = ucp_tag_recv_nbx(worker, incoming[other], length, other, -1, &PLAIN);
            sends[other] =
                ucp_tag_send_nbx(peers[other].endpoint, outgoing[other], length, side, &PLAIN);
        }
        EACH_OTHER(other) {
            finish(sends[other]);
            finish(receives[other]);
            expect_filled(incoming[other], length, seed(other, side, length) + n);
        }
    }
}

GROUP_CASE(tagged_messages_arrive_whole, SIDES) {
    begin();
    for (size_t i = 0; i < COUNT(LENGTHS); i++)
        exchange_messages(LENGTHS[i], 2);
    settle();
}

// There are more of them than a send ring or a window of UCX's flow control holds.
GROUP_CASE(tagged_messages_keep_their_order, SIDES) {
    static uint64_t numbers[1500];
    static ucs_status_ptr_t sends[SIDES][COUNT(numbers)];
    begin();
    for (size_t n = 0; n < COUNT(numbers); n++) {
        numbers[n] = n;
        EACH_OTHER(other) {
            sends[other][n] = ucp_tag_send_nbx(peers[other].endpoint, &numbers[n], 8, side, &PLAIN);
        }
    }
    for (size_t n = 0; n < COUNT(numbers); n++) {
        EACH_OTHER(other) {
            uint64_t number;
            finish(ucp_tag_recv_nbx(worker, &number, sizeof number, other, -1, &PLAIN));
            CHECK_EQ(number, n);
            finish(sends[other][n]);
        }
    }
    settle();
}

GROUP_CASE(puts_land_and_gets_bring_them_back, SIDES) {
    begin();
    for (size_t i = 0; i < COUNT(LENGTHS); i++) {
        size_t length = LENGTHS[i];
        EACH_OTHER(other) {
            struct peer *to = &peers[other];
            fill(outgoing[other], length, seed(side, other, length));
            finish(ucp_put_nbx(to->endpoint, outgoing[other], length,
                               (uintptr_t)to->window->slots[side], to->key, &PLAIN));
        }
        settle();
        EACH_OTHER(other) {
            struct peer *from = &peers[other];
            expect_filled(window->slots[other], length, seed(other, side, length));
            expect_zeros(window->slots[other] + length, MIN(LONGEST - length, 64));
            finish(ucp_get_nbx(from->endpoint, incoming[other], length,
                               (uintptr_t)from->window->slots[side], from->key, &PLAIN));
            expect_filled(incoming[other], length, seed(side, other, length));
        }
        meet();
    }
}

// Returns what the peer's word held. A comparison stores `swap` if that is `operand`.
static uint64_t atomic(struct peer *at, uint64_t *word, ucp_atomic_op_t operation, uint64_t operand,
                       uint64_t swap) {
    ucp_request_param_t fetching = {.op_attr_mask =
                                        UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                    .datatype = ucp_dt_make_contig(sizeof *word),
                                    .reply_buffer = &swap};
    finish(ucp_atomic_op_nbx(at->endpoint, operation, &operand, 1, (uintptr_t)word, at->key,
                             &fetching));
    return swap;
}

GROUP_CASE(atomics_lose_no_update, SIDES) {
    enum { ROUNDS = 20, UPDATES = ROUNDS * (SIDES - 1) };
    begin();
    for (int round = 0; round < ROUNDS; round++) {
        EACH_OTHER(other) {
            struct peer *at = &peers[other];
            uint64_t before = atomic(at, &at->window->sum, UCP_ATOMIC_OP_ADD, 3, 0);
            CHECK(before % 3 == 0 && before / 3 >= (uint64_t)round && before / 3 < UPDATES);
            // Under the lock, a count that takes two steps is safe.
            while (atomic(at, &at->window->lock, UCP_ATOMIC_OP_CSWAP, 0, 1 + side)) {
            }
            uint64_t count = atomic(at, &at->window->guarded, UCP_ATOMIC_OP_ADD, 0, 0);
            CHECK_EQ(atomic(at, &at->window->guarded, UCP_ATOMIC_OP_CSWAP, count, count + 1),
                     count);
            CHECK_EQ(atomic(at, &at->window->lock, UCP_ATOMIC_OP_CSWAP, 1 + side, 0), 1 + side);
        }
    }
    settle();
    CHECK_EQ(window->sum, 3 * UPDATES);
    CHECK_EQ(window->guarded, UPDATES);
}
