// Traffic of every kind to and from a region whose memory the responder releases.
//
// A case registers memory with offered(), releases it on the responder, and calls exercise().
#pragma once

#include <sys/mman.h>

#include "work.h"

enum { KIB = 1 << 10, MIB = 1 << 20, SIZE = 256 * KIB };
enum { READ_WRITE = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

struct offer {
    struct end *e;
    // The responder's region of SIZE bytes, and the key that the requester uses.
    struct ibv_mr *mr;
    uint64_t address;
    uint32_t rkey;
    // What its pages should hold, and a registered buffer of the same size.
    uint8_t *model, *scratch;
    struct ibv_mr *scratch_mr;
};

// Connects the sides by the device's reliable service. Each allocates all that it will need.
struct offer *opened_offer(void);
// Fills and registers the responder's `memory`, posts receives into it, and has it read.
void offer(struct offer *o, void *memory, int extra_access);
// Both of the above.
#define offered(memory) offer_new(opened_offer(), memory)
struct offer *offer_new(struct offer *o, void *memory);

// Uses the region as target, source and destination, and checks that it matches the model.
void exercise(struct offer *o);
// Posts a request as the device's service needs, and returns its status.
#define attempt(o, ...) HERE(attempt_request((o)->e, REQUEST((o)->e, __VA_ARGS__)))
enum ibv_wc_status attempt_request(struct end *e, struct request request);
#define TO_REGION(o, offset) .remote = (o)->address + (offset), .rkey = (o)->rkey
#define FROM_SCRATCH(o) .address = (uintptr_t)(o)->scratch, .lkey = (o)->scratch_mr->lkey

// Fills memory that took the region's place, runs exercise(), and checks that it is unharmed.
void expect_apart(struct offer *o, void *successor, size_t size);
// Runs exercise(), and checks that the responder sees it all at `view`.
void expect_shared(struct offer *o, const void *view);

bool has_atomics(const struct end *e);
void *mapped(void *address, size_t size, int flags, int file);
