#include "words.h"

#include <string.h>

enum { DEEP = 16 };
static const double WATCH = 0.002;

// Requests for `length` bytes, `offset` into the responder's buffer and `local` into their slot.
struct shape {
    enum ibv_wr_opcode opcode;
    uint32_t length, offset, local, depth;
};

// Every value that is ever stored in a word has equal bytes. `at` counts from the responder's
// buffer, of which `bytes` has the part that the shape names. It checks the word that holds `at`.
static void check_word(const struct shape *s, const uint8_t *bytes, uint32_t at) {
    for (uint32_t size = 8; size >= 4; size /= 2) {
        uint64_t start = at / size * size;
        if (start < s->offset || start + size > s->offset + s->length)
            continue;
        const uint8_t *word = bytes + (start - s->offset);
        uint64_t value = 0;
        if (side == REQUESTER)
            memcpy(&value, word, size);
        else
            value = size == 8 ? *(const volatile uint64_t *)word : *(const volatile uint32_t *)word;
        if (value != (value & 0xff) * (0x0101010101010101ul >> (64 - 8 * size)))
            fail("a %s of %u bytes at %u, %u deep, tore the word at %lu: %#lx",
                 s->opcode == IBV_WR_RDMA_READ ? "read" : "write", s->length, s->offset, s->depth,
                 start, value);
        return;
    }
}

// The ends, the end of the first SGE, and every `step` bytes, where packets and pieces meet.
static void check_words(const struct shape *s, const uint8_t *bytes, uint32_t step) {
    uint32_t ends[] = {3, s->length / 2 + 1, s->length - 8, s->length - 4, s->length - 1};
    for (size_t i = 0; i < COUNT(ends); i++)
        check_word(s, bytes, s->offset + ends[i]);
    for (uint32_t at = 0; at < s->length; at += step)
        check_word(s, bytes, s->offset + at);
}

static void respond(struct end *e, const struct shape *s, double deadline) {
    volatile uint64_t *words = (uint64_t *)e->buffer;
    for (uint8_t round = 0; round % 16 || now() < deadline; round++) {
        if (s->opcode == IBV_WR_RDMA_WRITE) {
            check_words(s, e->buffer + s->offset, round % 16 ? 1024 : 8);
            continue;
        }
        for (uint32_t word = s->offset / 8; 8 * word < s->offset + s->length; word++)
            words[word] = round * 0x0101010101010101ul;
    }
}

static void request(struct end *e, const struct shape *s, double deadline,
                    int (*poster)(struct end *, struct request)) {
    uint32_t stride = (s->local + s->length + 63) / 64 * 64, posted = 0;
    // SRD completes in any order, so each request takes the slot that the last one freed.
    for (uint32_t done = 0, at = 0;; done++) {
        for (; posted < done + s->depth && (posted == 0 || now() < deadline); posted++) {
            uint32_t first = s->length / 2 + 1;
            if (done == 0)
                at = posted * stride + s->local;
            memset(e->buffer + at, posted + 1, s->length);
            struct ibv_sge list[] = {entry(e, at, first), entry(e, at + first, s->length - first)};
            struct request request =
                REQUEST(e, .id = at, .opcode = s->opcode, AT(e, at), .length = s->length,
                        .remote = e->peer.buffer + s->offset);
            if (posted % 4 == 3 && e->granted.max_send_sge > 1 && s->opcode == IBV_WR_RDMA_WRITE)
                request.list = list, request.entries = 2;
            OK(poster(e, request));
        }
        if (done == posted)
            break;
        struct ibv_wc wc = next_completion(e->send_cq);
        OK(wc.status);
        at = wc.wr_id;
        check_words(s, e->buffer + at, 8);
    }
    // A write may complete before it lands, but a read does not pass it.
    OK(poster(e, REQUEST(e, READ, .length = 1, .remote = e->peer.buffer + s->offset)));
    sent(e, 0);
    if (s->opcode == IBV_WR_RDMA_WRITE && s->depth == 1)
        CHECK_EQ(e->buffer[0], (uint8_t)posted);
}

void expect_whole_words(struct end *e, size_t size, int (*poster)(struct end *, struct request)) {
    const uint32_t lengths[] = {4, 8, 12, 64, 333, PAGE, 40000, 200000};
    const uint32_t offsets[] = {0, 3, 8, 68, PAGE - 8};
    for (size_t n = 0; n < 4 * COUNT(lengths) * COUNT(offsets); n++) {
        struct shape s = {
            .opcode = n % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
            .depth = n / 2 % 2 ? DEEP : 1,
            .length = lengths[n / 4 % COUNT(lengths)],
            .offset = offsets[n / 4 / COUNT(lengths)],
            .local = n % 3 ? 0 : 5,
        };
        if (s.depth * (s.length + 128) + PAGE > size)
            continue;
        memset(e->buffer, 0, PAGE + s.length);
        meet();
        double deadline = now() + WATCH;
        if (side == REQUESTER)
            request(e, &s, deadline, poster);
        else
            respond(e, &s, deadline);
        meet();
    }
}
