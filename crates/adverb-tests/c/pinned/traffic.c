#include "traffic.h"

#include <stdlib.h>
#include <string.h>

#include "../efa/efa.h"
#include "../rdmacm/link.h"

// Lengths for the ring, a CQE of mlx5, a system call and a rendezvous, at offsets that cross pages.
enum { SHORT = 24, MEDIUM = 6 * KIB, LONG = 96 * KIB, SUCCESSOR = 777 };
static const struct part {
    uint32_t offset, length;
} RECEIVES[] = {{16 * KIB - 8, SHORT}, {32 * KIB - 2000, MEDIUM}, {SIZE - LONG, LONG}},
  ACCESSES[] = {{0, 8}, {SIZE - 8, 8}, {48 * KIB - 3, SHORT}, {SIZE / 2 - 99, MEDIUM}, {77, LONG}};

void *mapped(void *address, size_t size, int flags, int file) {
    void *memory = mmap(address, size, READ_WRITE, flags, file, 0);
    require(memory != MAP_FAILED, "mmap succeeds");
    return memory;
}

// EFA's stock driver has none in rdma-core 44.
static bool has_writes(void) {
    return !getenv("NO_RDMA_WRITE");
}

static struct end *connect_reliably(void) {
    struct ibv_device **devices = MADE(ibv_get_device_list(NULL));
    bool is_efa = !strncmp(devices[0]->name, "efa", 3);
    bool is_iwarp = devices[0]->transport_type == IBV_TRANSPORT_IWARP;
    ibv_free_device_list(devices);
    struct rdma_conn_param *terms = TERMS(.initiator_depth = 1, .responder_resources = 1);
    uint64_t builder = SEND_AND_READ | (has_writes() ? IBV_QP_EX_WITH_RDMA_WRITE : 0);
    return is_efa     ? connected(EFA, .builder = builder)
           : is_iwarp ? established(terms, terms)->e
                      : connected(.inline_size = 0);
}

bool has_atomics(const struct end *e) {
    struct ibv_device_attr device;
    OK(ibv_query_device(e->context, &device));
    return device.atomic_cap != IBV_ATOMIC_NONE;
}

// SRD's sends fit one packet.
static size_t receives(const struct end *e) {
    return COUNT(RECEIVES) - (e->qp->qp_type == IBV_QPT_DRIVER);
}

enum ibv_wc_status attempt_request(struct end *e, struct request request) {
    if (e->qp->qp_type != IBV_QPT_DRIVER || request.opcode == IBV_WR_SEND) {
        require_equal(post_request(e, request), 0, "ibv_post_send");
    } else {
        require_equal(build_plain(e, request), 0, "ibv_wr_complete");
    }
    return next_completion(e->send_cq).status;
}

struct offer *opened_offer(void) {
    static _Thread_local struct offer o;
    o = (struct offer){.e = connect_reliably(), .model = mapped(NULL, 2 * SIZE, ANONYMOUS, -1)};
    o.scratch = o.model + SIZE;
    o.scratch_mr = MADE(ibv_reg_mr(o.e->pd, o.scratch, SIZE, EFA_ACCESS));
    return &o;
}

static void expect_model(struct offer *o) {
    memset(o->scratch, 0, SIZE);
    OK(attempt(o, READ, FROM_SCRATCH(o), TO_REGION(o, 0), .length = SIZE));
    CHECK(!memcmp(o->scratch, o->model, SIZE));
}

void offer(struct offer *o, void *memory, int extra_access) {
    struct end *e = o->e;
    int access = EFA_ACCESS | extra_access | (has_atomics(e) ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    fill(o->model, SIZE, 1);
    ON(RESPONDER) {
        o->mr = MADE(ibv_reg_mr(e->pd, memcpy(memory, o->model, SIZE), SIZE, access));
        for (size_t i = 0; i < receives(e); i++)
            receive(e, .id = i, .address = (uintptr_t)memory + RECEIVES[i].offset,
                    .length = RECEIVES[i].length, .lkey = o->mr->lkey);
    }
    uint64_t address = swap((uintptr_t)memory), rkey = swap(o->mr ? o->mr->rkey : 0);
    o->address = side == RESPONDER ? (uintptr_t)memory : address;
    o->rkey = rkey;
    // With this the requester comes to reach the memory directly, where it can.
    ON(REQUESTER)
        for (int i = 0; i < 3; i++)
            expect_model(o);
}

struct offer *offer_new(struct offer *o, void *memory) {
    offer(o, memory, 0);
    return o;
}

// Gives a part new bytes in the model, and puts them at the start of the scratch buffer.
static void renew(struct offer *o, struct part part, uint64_t seed) {
    fill(o->scratch, part.length, seed);
    memcpy(o->model + part.offset, o->scratch, part.length);
}

static void as_target(struct offer *o) {
    for (size_t i = 0; i < receives(o->e); i++) {
        renew(o, RECEIVES[i], 100 + i);
        ON(REQUESTER)
            OK(attempt(o, FROM_SCRATCH(o), .length = RECEIVES[i].length));
        ON(RESPONDER)
            received(o->e, i);
    }
    ON(REQUESTER)
        expect_model(o);
    for (const struct part *p = ACCESSES; has_writes() && p < ACCESSES + COUNT(ACCESSES); p++) {
        renew(o, *p, p->offset);
        if (side == RESPONDER)
            continue;
        OK(attempt(o, WRITE, FROM_SCRATCH(o), TO_REGION(o, p->offset), .length = p->length));
        memset(o->scratch, 0, p->length);
        OK(attempt(o, READ, FROM_SCRATCH(o), TO_REGION(o, p->offset), .length = p->length));
        expect_filled(o->scratch, p->length, p->offset);
    }
    if (has_atomics(o->e)) {
        uint64_t *word = (uint64_t *)(o->model + SIZE / 2);
        ON(REQUESTER) {
            OK(attempt(o, COMPARE_SWAP, FROM_SCRATCH(o), TO_REGION(o, SIZE / 2), .operand = *word,
                       .swap = *word + 5));
            CHECK_EQ(*(uint64_t *)o->scratch, *word);
        }
        *word += 5;
    }
    ON(REQUESTER)
        expect_model(o);
}

static void as_source_and_destination(struct offer *o) {
    uint64_t remote = swap((uintptr_t)o->scratch), rkey = swap(o->scratch_mr->rkey);
    for (const struct part *p = ACCESSES; p < ACCESSES + COUNT(ACCESSES); p++) {
#define OWN_PART .address = o->address + p->offset, .length = p->length, .lkey = o->mr->lkey
        if (has_writes()) {
            ON(RESPONDER) {
                OK(attempt(o, WRITE, OWN_PART, .remote = remote, .rkey = rkey));
                // On iWARP a write completes before it lands, and a read follows it.
                OK(attempt(o, READ, FROM_SCRATCH(o), .length = 8, .remote = remote, .rkey = rkey));
            }
            ON(REQUESTER)
                CHECK(!memcmp(o->scratch, o->model + p->offset, p->length));
        }
        renew(o, *p, p->length + 1000);
        meet();
        ON(RESPONDER)
            OK(attempt(o, READ, OWN_PART, .remote = remote, .rkey = rkey));
    }
}

void exercise(struct offer *o) {
    meet();
    ON(REQUESTER)
        expect_model(o);
    as_target(o);
    as_source_and_destination(o);
    ON(REQUESTER)
        expect_model(o);
}

void expect_apart(struct offer *o, void *successor, size_t size) {
    ON(RESPONDER)
        fill(successor, size, SUCCESSOR);
    exercise(o);
    ON(RESPONDER)
        expect_filled(successor, size, SUCCESSOR);
}

void expect_shared(struct offer *o, const void *view) {
    exercise(o);
    ON(RESPONDER)
        CHECK(!memcmp(view, o->model, SIZE));
}
