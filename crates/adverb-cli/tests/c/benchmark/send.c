// Sends through the classic calls and through the extended ones, in otherwise equal loops.
#include "timing.h"

enum { DEPTH = 256, LIST = 32, INLINE_SIZE = 64 };

struct talker {
    struct end *end;
    // These are set if it uses the extended calls.
    struct ibv_qp_ex *builder;
    struct ibv_cq_ex *send_cq, *recv_cq;
    struct ibv_sge outbox, inbox;
    // Chains of LIST requests, of which any tail can be posted. The last send is signaled.
    struct ibv_send_wr sends[LIST];
    struct ibv_recv_wr receives[LIST];
};

static struct ibv_cq_ex *extended_cq(struct end *e, struct ibv_cq **place) {
    struct ibv_cq_ex *cq =
        MADE(ibv_create_cq_ex(e->context, &(struct ibv_cq_init_attr_ex){.cqe = DEPTH}));
    *place = ibv_cq_ex_to_cq(cq);
    return cq;
}

static void post_receives(struct talker *t, int count) {
    struct ibv_recv_wr *bad;
    if (ibv_post_recv(t->end->qp, &t->receives[LIST - count], &bad))
        fail("ibv_post_recv failed");
}

static void start(struct talker *t, bool extended) {
    take_cores();
    struct end *e =
        opened(.depth = DEPTH, .sges = 1, .builder = extended ? IBV_QP_EX_WITH_SEND : 0);
    *t = (struct talker){.end = e};
    if (extended) {
        t->send_cq = extended_cq(e, &e->send_cq);
        t->recv_cq = extended_cq(e, &e->recv_cq);
    }
    connect_end(add_qp(e));
    t->builder = extended ? MADE(ibv_qp_to_qp_ex(e->qp)) : NULL;
    CHECK(message_size() <= BUFFER_SIZE / 2);
    t->outbox = entry(e, 0, message_size());
    t->inbox = entry(e, BUFFER_SIZE / 2, message_size());
    for (int i = 0; i < LIST; i++) {
        bool last = i == LIST - 1;
        t->receives[i] = (struct ibv_recv_wr){0, last ? NULL : &t->receives[i + 1], &t->inbox, 1};
        t->sends[i] = (struct ibv_send_wr){
            .next = last ? NULL : &t->sends[i + 1],
            .sg_list = &t->outbox,
            .num_sge = 1,
            .opcode = IBV_WR_SEND,
            .send_flags = (last ? IBV_SEND_SIGNALED : 0) |
                          (message_size() <= INLINE_SIZE ? IBV_SEND_INLINE : 0),
        };
    }
}

static void fill_receive_queue(struct talker *t) {
    for (int posted = 0; posted < DEPTH; posted += LIST)
        post_receives(t, LIST);
}

static int build_sends(struct talker *t, int count) {
    struct ibv_sge sge = t->outbox;
    ibv_wr_start(t->builder);
    while (count--) {
        t->builder->wr_flags = count ? 0 : IBV_SEND_SIGNALED;
        ibv_wr_send(t->builder);
        if (sge.length <= INLINE_SIZE)
            ibv_wr_set_inline_data(t->builder, (void *)sge.addr, sge.length);
        else
            ibv_wr_set_sge(t->builder, sge.lkey, sge.addr, sge.length);
    }
    return ibv_wr_complete(t->builder);
}

static void post_sends(struct talker *t, int count) {
    struct ibv_send_wr *bad;
    if (t->builder ? build_sends(t, count)
                   : ibv_post_send(t->end->qp, &t->sends[LIST - count], &bad))
        fail("a send was refused");
}

static int take_extended(struct ibv_cq_ex *cq, int most) {
    int error, count = 0;
    while ((error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0})) == ENOENT)
        continue;
    if (error)
        fail("ibv_start_poll failed");
    do {
        if (cq->status != IBV_WC_SUCCESS)
            fail("a request completed with \"%s\"", ibv_wc_status_str(cq->status));
    } while (++count < most && ibv_next_poll(cq) == 0);
    ibv_end_poll(cq);
    return count;
}

static int take_sends(struct talker *t, int most) {
    return t->builder ? take_extended(t->send_cq, most) : take(t->end->send_cq, most);
}

static int take_receives(struct talker *t, int most) {
    return t->builder ? take_extended(t->recv_cq, most) : take(t->end->recv_cq, most);
}

// A turn is a message each way.
static void converse(void *talker, uint64_t turns) {
    while (turns--) {
        if (side == RESPONDER)
            take_receives(talker, 1);
        post_sends(talker, 1);
        if (side == REQUESTER)
            take_receives(talker, 1);
        post_receives(talker, 1);
        take_sends(talker, 1);
    }
}

// A turn is a list of messages.
static void stream(void *talker, uint64_t turns) {
    for (uint64_t posted = 0, finished = 0; side == REQUESTER && finished < turns;) {
        for (; posted < turns && posted - finished < DEPTH / LIST; posted++)
            post_sends(talker, LIST);
        finished += take_sends(talker, DEPTH / LIST);
    }
    for (uint64_t turn = 0; side == RESPONDER && turn < turns; turn++) {
        for (int left = LIST; left > 0;)
            left -= take_receives(talker, left);
        post_receives(talker, LIST);
    }
}

enum style { CLASSIC, EXTENDED, CROWDED };

static void measure(enum style style, void (*play)(void *, uint64_t), int messages_in_a_turn) {
    struct talker talker;
    start(&talker, style == EXTENDED);
    if (style == CROWDED)
        connect_crowd(talker.end);
    fill_receive_queue(&talker);
    meet();
    report(time_turns(play, &talker) / messages_in_a_turn);
}

PAIR_CASE(latency) {
    measure(CLASSIC, converse, 2);
}

PAIR_CASE(extended_latency) {
    measure(EXTENDED, converse, 2);
}

PAIR_CASE(crowded_latency) {
    measure(CROWDED, converse, 2);
}

PAIR_CASE(stream) {
    measure(CLASSIC, stream, LIST);
}

PAIR_CASE(extended_stream) {
    measure(EXTENDED, stream, LIST);
}
