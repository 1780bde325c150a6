// Creates queues of seeded random sizes, fills them to what was granted, and takes each ring round
// twice with checked data.
//
// TYPES lists the types of QP as numbers. DEPTH and INLINE are the most to ask for; SGEs go up to
// the device's limit. The first of the TRIALS asks for the most of everything, and SEED chooses the
// others. With GRANTED_CQES, a CQ must hold what it reports, and not only what was asked.
#include <arpa/inet.h>
#include <infiniband/efadv.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "work.h"

enum {
    MOST_SGES = 64,
    // No family keeps more of a ring for itself.
    RESERVED = 260,
    // The longest message that is not inline.
    GATHERED = 200,
};

struct sizes {
    enum ibv_qp_type type;
    struct ibv_qp_cap cap;
    uint32_t send_cqes, recv_cqes;
    bool shared;
};

struct message {
    struct ibv_sge sges[MOST_SGES];
    int count;
    bool is_write, is_signaled;
};

// A sender and a receiver in one context.
struct trial {
    struct end *sender, *receiver;
    struct rdma_cm_id *ids[2];
    // What was granted.
    struct sizes sizes;
    // A slot for each receive, and then one for each write of a burst.
    struct ibv_mr *sink;
    uint32_t slot;
    uint64_t sends, receives, arrivals;
};

static struct ibv_device_attr device;
static struct rdma_cm_id *listener;

static uint32_t setting(const char *name) {
    return strtoul(MADE(getenv(name)), NULL, 0);
}

// Only connections write, and the first generation of EFA has no remote access at all.
static int access_flags(void) {
    return IBV_ACCESS_LOCAL_WRITE | (is_datagram(setting("TYPES")) ? 0 : IBV_ACCESS_REMOTE_WRITE);
}

static uint32_t up_to(uint32_t most) {
    return most ? 1 + random() % most : 0;
}

// Rings change their size near a power of two, less what is reserved.
static uint32_t depth_up_to(uint32_t most) {
    uint32_t power = 1u << random() % (32 - __builtin_clz(most));
    uint32_t above = power + random() % 3;
    return random() % 2 ? up_to(most) : MIN(MAX(above, 2) - 1, most);
}

static struct sizes choose(enum ibv_qp_type type, bool shared, bool largest) {
    uint32_t depth = MIN(setting("DEPTH"), (uint32_t)device.max_qp_wr), bytes = setting("INLINE");
    uint32_t sges = MIN(device.max_sge, MOST_SGES);
    // Linux gives 0 as qedr's max_srq_sge.
    uint32_t recv_sges = shared && device.max_srq_sge ? MIN(device.max_srq_sge, MOST_SGES) : sges;
    if (largest)
        return (struct sizes){type, {depth, depth, sges, recv_sges, bytes}, depth, depth, shared};
    struct sizes sizes = {.type = type, .shared = shared};
    sizes.cap.max_send_wr = depth_up_to(depth);
    sizes.cap.max_recv_wr = depth_up_to(depth);
    sizes.cap.max_send_sge = up_to(sges);
    sizes.cap.max_recv_sge = up_to(recv_sges);
    sizes.cap.max_inline_data = random() % 4 ? up_to(bytes) : 0;
    sizes.send_cqes = depth_up_to(depth);
    sizes.recv_cqes = depth_up_to(depth);
    return sizes;
}

static void describe(const char *stage, struct sizes s) {
    printf("%s type %d: %u sends of %u SGEs or %u bytes, %u %sreceives of %u, CQs of %u and %u\n",
           stage, s.type, s.cap.max_send_wr, s.cap.max_send_sge, s.cap.max_inline_data,
           s.cap.max_recv_wr, s.shared ? "shared " : "", s.cap.max_recv_sge, s.send_cqes,
           s.recv_cqes);
}

static struct rdma_cm_id *await_cm(enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    CHECK(is_readable(listener->channel->fd, PATIENCE));
    OK(rdma_get_cm_event(listener->channel, &event));
    CHECK_EQ(event->event, type);
    struct rdma_cm_id *id = event->id;
    OK(rdma_ack_cm_event(event));
    return id;
}

// Only the connection manager connects iWARP, and it has a context of its own.
static void listen_on(struct end *e) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    OK(rdma_create_id(MADE(rdma_create_event_channel()), &listener, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(listener, (struct sockaddr *)&address));
    OK(rdma_listen(listener, 1));
    e->context = ((struct ibv_context **)MADE(rdma_get_devices(NULL)))[0];
    e->pd = MADE(ibv_alloc_pd(e->context));
    e->mr = MADE(ibv_reg_mr(e->pd, e->buffer, BUFFER_SIZE, access_flags()));
}

static void create_qp(struct end *e, struct rdma_cm_id *id, struct ibv_qp_cap cap) {
    struct ibv_qp_init_attr init = {.send_cq = e->send_cq,
                                    .recv_cq = e->recv_cq,
                                    .srq = e->options.srq,
                                    .cap = cap,
                                    .qp_type = e->options.type};
    if (id)
        OK(rdma_create_qp(id, e->pd, &init) ? errno : 0);
    adopt_qp(e, id ? id->qp
                : init.qp_type == IBV_QPT_DRIVER
                    ? MADE(efadv_create_driver_qp(e->pd, &init, EFADV_QP_DRIVER_TYPE_SRD))
                    : MADE(ibv_create_qp(e->pd, &init)));
    e->granted = init.cap;
}

static void connect_by_cm(struct trial *t, struct ibv_qp_cap cap) {
    OK(rdma_create_id(listener->channel, &t->ids[0], NULL, RDMA_PS_TCP));
    OK(rdma_resolve_addr(t->ids[0], NULL, rdma_get_local_addr(listener), 2000));
    OK(rdma_resolve_route(await_cm(RDMA_CM_EVENT_ADDR_RESOLVED), 2000));
    create_qp(t->sender, await_cm(RDMA_CM_EVENT_ROUTE_RESOLVED), cap);
    OK(rdma_connect(t->ids[0], NULL));
    create_qp(t->receiver, t->ids[1] = await_cm(RDMA_CM_EVENT_CONNECT_REQUEST), cap);
    OK(rdma_accept(t->ids[1], NULL));
    await_cm(RDMA_CM_EVENT_ESTABLISHED);
    await_cm(RDMA_CM_EVENT_ESTABLISHED);
}

static void connect_by_hand(struct trial *t, struct ibv_qp_cap cap) {
    create_qp(t->sender, NULL, cap);
    create_qp(t->receiver, NULL, cap);
    t->sender->peer = t->receiver->self;
    t->receiver->peer = t->sender->self;
    advance(t->receiver, IBV_QPS_RTS);
    advance(t->sender, IBV_QPS_RTS);
}

static struct trial set_up(struct end *e, struct sizes asked) {
    e->options.type = asked.type;
    e->send_cq = MADE(ibv_create_cq(e->context, asked.send_cqes, NULL, NULL, 0));
    e->recv_cq = MADE(ibv_create_cq(e->context, asked.recv_cqes, NULL, NULL, 0));
    struct trial t = {copy_end(e, e->options), copy_end(e, e->options), .sizes = asked};
    struct ibv_srq_init_attr shared = {.attr = {asked.cap.max_recv_wr, asked.cap.max_recv_sge, 0}};
    struct ibv_qp_cap cap = asked.cap, *granted = &t.sizes.cap;
    if (asked.shared) {
        t.receiver->options.srq = MADE(ibv_create_srq(e->pd, &shared));
        cap.max_recv_wr = cap.max_recv_sge = 1;
    }
    (listener ? connect_by_cm : connect_by_hand)(&t, cap);
    *granted = t.sender->granted;
    granted->max_recv_wr = asked.shared ? shared.attr.max_wr : t.receiver->granted.max_recv_wr;
    granted->max_recv_sge = asked.shared ? shared.attr.max_sge : t.receiver->granted.max_recv_sge;
    if (setting("GRANTED_CQES"))
        t.sizes.send_cqes = e->send_cq->cqe, t.sizes.recv_cqes = e->recv_cq->cqe;
    describe("granted", t.sizes);
    CHECK(granted->max_send_wr >= asked.cap.max_send_wr);
    CHECK(granted->max_recv_wr >= asked.cap.max_recv_wr);
    CHECK(granted->max_send_sge >= asked.cap.max_send_sge && granted->max_send_sge <= MOST_SGES);
    CHECK(granted->max_recv_sge >= asked.cap.max_recv_sge && granted->max_recv_sge <= MOST_SGES);
    CHECK(granted->max_inline_data >= asked.cap.max_inline_data);
    CHECK(t.sizes.send_cqes >= asked.send_cqes && t.sizes.recv_cqes >= asked.recv_cqes);

    t.slot = roundup(GRH_SIZE + MAX(granted->max_inline_data, GATHERED), granted->max_recv_sge);
    size_t length = (size_t)t.slot * (granted->max_recv_wr + granted->max_send_wr);
    t.sink = MADE(ibv_reg_mr(e->pd, MADE(calloc(length, 1)), length, access_flags()));
    return t;
}

static void tear_down(struct trial *t) {
    struct end *ends[] = {t->sender, t->receiver};
    for (int i = 0; i < 2; i++)
        listener ? rdma_destroy_qp(t->ids[i]) : OK(ibv_destroy_qp(ends[i]->qp));
    for (int i = 0; listener && i < 2; i++)
        OK(rdma_destroy_id(t->ids[i]));
    if (t->sizes.shared)
        OK(ibv_destroy_srq(t->receiver->options.srq));
    OK(ibv_destroy_cq(t->sender->send_cq));
    OK(ibv_destroy_cq(t->sender->recv_cq));
    void *sink = t->sink->addr;
    OK(ibv_dereg_mr(t->sink));
    free(sink);
}

static uint8_t *slot(const struct trial *t, uint32_t index) {
    return (uint8_t *)t->sink->addr + (size_t)t->slot * index;
}

// A receive has every SGE that was granted. They cover its slot from the end to the start.
static struct message receive_of(const struct trial *t, uint64_t id) {
    struct message m = {.count = t->sizes.cap.max_recv_sge};
    uint32_t piece = t->slot / m.count;
    uintptr_t end = (uintptr_t)slot(t, id % t->sizes.cap.max_recv_wr + 1);
    for (int i = 0; i < m.count; i++)
        m.sges[i] = (struct ibv_sge){end - (i + 1) * piece, piece, t->sink->lkey};
    return m;
}

static void fill_receive_queue(struct trial *t) {
    for (; t->receives - t->arrivals < t->sizes.cap.max_recv_wr; t->receives++) {
        struct message m = receive_of(t, t->receives);
        receive(t->receiver, .id = t->receives, .list = m.sges, .entries = m.count);
    }
}

// Most messages are as large as was granted, so that WQEs of any size go round the ring too.
static void post_message(struct trial *t, struct message *m, uint32_t place, bool full) {
    struct ibv_qp_cap cap = t->sizes.cap;
    bool is_inline = cap.max_inline_data && random() % 2;
    m->count = is_inline ? 1 : full ? cap.max_send_sge : up_to(cap.max_send_sge);
    for (int i = 0; i < m->count; i++) {
        uint32_t length = !is_inline ? up_to(GATHERED / m->count)
                          : full     ? cap.max_inline_data
                                     : up_to(cap.max_inline_data);
        m->sges[i] = entry(t->sender, random() % (BUFFER_SIZE / 2), length);
    }
    post(t->sender, .id = t->sends++, .opcode = m->is_write ? IBV_WR_RDMA_WRITE : IBV_WR_SEND,
         .flags = (m->is_signaled ? IBV_SEND_SIGNALED : 0) | (is_inline ? IBV_SEND_INLINE : 0),
         .list = m->sges, .entries = m->count, .rkey = t->sink->rkey,
         .remote = (uintptr_t)slot(t, cap.max_recv_wr + place));
}

static uint32_t concatenate(const struct message *m, uint8_t *bytes) {
    uint32_t length = 0;
    for (int i = 0; i < m->count; length += m->sges[i++].length)
        memcpy(bytes + length, (void *)m->sges[i].addr, m->sges[i].length);
    return length;
}

static void check_message(struct trial *t, const struct message *m, uint32_t place) {
    uint8_t expected[t->slot], scattered[t->slot];
    uint32_t length = concatenate(m, expected), skip = t->sizes.type == IBV_QPT_UD ? GRH_SIZE : 0;
    if (m->is_write)
        return CHECK(!memcmp(slot(t, t->sizes.cap.max_recv_wr + place), expected, length));
    CHECK_EQ(received(t->receiver, t->arrivals).byte_len, skip + length);
    struct message landed = receive_of(t, t->arrivals++);
    concatenate(&landed, scattered);
    CHECK(!memcmp(scattered + skip, expected, length));
}

// Posts up to `count` requests before it polls. Where the receives or a CQ would run out first, the
// earliest are writes or are unsignaled, if the type allows that. The last is a signaled send.
static void burst(struct trial *t, uint32_t count, bool full) {
    uint32_t sends = MIN(t->sizes.cap.max_recv_wr, t->sizes.recv_cqes);
    if (is_datagram(t->sizes.type))
        count = MIN(count, MIN(sends, t->sizes.send_cqes));
    struct message *messages = MADE(malloc(count * sizeof *messages));
    uint64_t first = t->sends;
    fill_receive_queue(t);
    for (uint32_t i = 0; i < count; i++) {
        messages[i].is_write = count - i > sends;
        messages[i].is_signaled = count - i <= t->sizes.send_cqes;
        post_message(t, &messages[i], i, full || random() % 4);
    }
    for (uint32_t i = 0; i < count; i++)
        if (messages[i].is_signaled)
            sent(t->sender, first + i);
    for (uint32_t i = 0; i < count; i++)
        if (!messages[i].is_write)
            check_message(t, &messages[i], i);
    for (uint32_t i = 0; i < count; i++)
        if (messages[i].is_write)
            check_message(t, &messages[i], i);
    free(messages);
}

static uint32_t power_of_two_above(uint32_t count) {
    return 1u << (32 - __builtin_clz(count));
}

static void go_round_twice(struct trial *t) {
    struct ibv_qp_cap cap = t->sizes.cap;
    uint32_t cqes = MAX(t->sender->send_cq->cqe, t->sender->recv_cq->cqe);
    // A CQ's ring may be twice what it reports.
    uint32_t ring = MAX(MAX(cap.max_send_wr + RESERVED, cap.max_recv_wr), 2 * cqes);
    uint32_t sends = MIN(MIN(cap.max_recv_wr, t->sizes.recv_cqes), t->sizes.send_cqes);
    burst(t, cap.max_send_wr, true);
    burst(t, cap.max_send_wr, true);
    for (uint64_t end = t->arrivals + 2 * power_of_two_above(ring); t->arrivals < end;)
        burst(t, up_to(MIN(cap.max_send_wr, sends)), false);
}

CASE(random_sizes) {
    struct end *e = opened(.region_access = access_flags(), .access = access_flags(), .reads = 1);
    OK(ibv_query_device(e->context, &device));
    fill(e->buffer, BUFFER_SIZE, 0);
    if (e->context->device->transport_type == IBV_TRANSPORT_IWARP)
        listen_on(e);
    enum ibv_qp_type types[8];
    uint32_t kinds = 0;
    for (char *rest = MADE(getenv("TYPES")); *rest && kinds < COUNT(types);)
        types[kinds++] = strtoul(rest, &rest, 0);
    struct ibv_ah_attr path = path_to(e, &e->self);
    e->ah = listener ? NULL : ibv_create_ah(e->pd, &path);
    srandom(setting("SEED"));
    for (uint32_t i = 0; i < setting("TRIALS"); i++) {
        enum ibv_qp_type type = types[i % kinds];
        bool shared = device.max_srq && type != IBV_QPT_UC && i / kinds % 2;
        struct sizes asked = choose(type, shared, i == 0);
        describe("asked", asked);
        struct trial t = set_up(e, asked);
        go_round_twice(&t);
        tear_down(&t);
    }
}
