#include "talker.h"

#include <stdlib.h>
#include <string.h>

enum { INLINE_SIZE = 32 };

static bool uses_extended_calls(void) {
    const char *interface = getenv("BENCHMARK_INTERFACE");
    return interface && strcmp(interface, "extended") == 0;
}

static bool is_inline(const struct talker *t) {
    bool carries = t->opcode == IBV_WR_SEND || t->opcode == IBV_WR_RDMA_WRITE;
    // EFA cannot write inline.
    bool may = t->opcode == IBV_WR_SEND || !is_datagram(t->end->options.type);
    return carries && may && t->outbox.length <= INLINE_SIZE;
}

static uint64_t builder_flag(enum ibv_wr_opcode opcode) {
    return opcode == IBV_WR_SEND         ? IBV_QP_EX_WITH_SEND
           : opcode == IBV_WR_RDMA_WRITE ? IBV_QP_EX_WITH_RDMA_WRITE
           : opcode == IBV_WR_RDMA_READ  ? IBV_QP_EX_WITH_RDMA_READ
                                         : IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
}

static struct ibv_cq_ex *extended_cq(struct end *e, struct ibv_cq **place) {
    struct ibv_cq_ex *cq =
        MADE(ibv_create_cq_ex(e->context, &(struct ibv_cq_init_attr_ex){.cqe = DEPTH}));
    *place = ibv_cq_ex_to_cq(cq);
    return cq;
}

static void connect_talker(struct talker *t) {
    int device = side == RESPONDER && getenv("OTHER_DEVICE");
    struct end *e = t->end =
        opened(.device = device, .depth = DEPTH, .sges = 1, .inline_size = INLINE_SIZE,
               .region_access = IBV_ACCESS_LOCAL_WRITE);
    if (side == RESPONDER && getenv("OTHER_USER"))
        OK(setuid(atoi(getenv("OTHER_USER"))));
    e->options.mtu = e->port.active_mtu;
    if (e->context->device->transport_type == IBV_TRANSPORT_UNSPECIFIED)
        e->options.type = IBV_QPT_DRIVER;
    if (uses_extended_calls()) {
        e->options.builder = builder_flag(t->opcode);
        t->send_cq = extended_cq(e, &e->send_cq);
        t->recv_cq = extended_cq(e, &e->recv_cq);
    }
    add_qp(e);
    connect_end(e);
    t->builder = e->options.builder ? MADE(ibv_qp_to_qp_ex(e->qp)) : NULL;
}

static void make_boxes(struct talker *t) {
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    if (t->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        access |= IBV_ACCESS_REMOTE_ATOMIC;
    size_t size = message_size(), stride = (size + 4095) / 4096 * 4096;
    uint8_t *bytes = memset(MADE(aligned_alloc(4096, 2 * stride)), 0, 2 * stride);
    struct ibv_mr *mr = MADE(ibv_reg_mr(t->end->pd, bytes, 2 * stride, access));
    t->outbox = (struct ibv_sge){(uintptr_t)bytes, size, mr->lkey};
    t->inbox = (struct ibv_sge){(uintptr_t)bytes + stride, size, mr->lkey};
    t->peer_inbox = swap(t->inbox.addr);
    t->peer_key = swap(mr->rkey);
}

void start_talker(struct talker *t, enum ibv_wr_opcode opcode) {
    take_cores();
    *t = (struct talker){.opcode = opcode};
    connect_talker(t);
    make_boxes(t);
    t->signaled = t->end->ah ? LIST : 1;
    for (int i = 0; i < LIST; i++) {
        bool last = i == LIST - 1;
        unsigned flags = (i >= LIST - t->signaled ? IBV_SEND_SIGNALED : 0) |
                         (is_inline(t) ? IBV_SEND_INLINE : 0);
        struct request request =
            REQUEST(t->end, .opcode = opcode, .flags = flags, .list = &t->outbox, .entries = 1,
                    .remote = t->peer_inbox, .rkey = t->peer_key, .operand = 1);
        t->sends[i] = work_request(t->end, request, &(struct ibv_sge){0});
        t->sends[i].next = last ? NULL : &t->sends[i + 1];
        t->receives[i] = (struct ibv_recv_wr){0, last ? NULL : &t->receives[i + 1], &t->inbox, 1};
    }
}

static void build_request(struct talker *t, const struct ibv_send_wr *wr) {
    struct ibv_qp_ex *builder = t->builder;
    struct ibv_sge sge = t->outbox;
    builder->wr_flags = wr->send_flags & IBV_SEND_SIGNALED;
    if (t->opcode == IBV_WR_SEND)
        ibv_wr_send(builder);
    else if (t->opcode == IBV_WR_RDMA_WRITE)
        ibv_wr_rdma_write(builder, t->peer_key, t->peer_inbox);
    else if (t->opcode == IBV_WR_RDMA_READ)
        ibv_wr_rdma_read(builder, t->peer_key, t->peer_inbox);
    else
        ibv_wr_atomic_fetch_add(builder, t->peer_key, t->peer_inbox, 1);
    if (t->end->ah)
        ibv_wr_set_ud_addr(builder, t->end->ah, t->end->peer.qp_number, QKEY);
    if (wr->send_flags & IBV_SEND_INLINE)
        ibv_wr_set_inline_data(builder, (void *)sge.addr, sge.length);
    else
        ibv_wr_set_sge(builder, sge.lkey, sge.addr, sge.length);
}

static int build_requests(struct talker *t, const struct ibv_send_wr *wr) {
    ibv_wr_start(t->builder);
    for (; wr; wr = wr->next)
        build_request(t, wr);
    return ibv_wr_complete(t->builder);
}

void post_requests(struct talker *t, int count) {
    struct ibv_send_wr *first = &t->sends[LIST - count], *bad;
    if (t->builder ? build_requests(t, first) : ibv_post_send(t->end->qp, first, &bad))
        fail("a request was refused");
}

void post_receives(struct talker *t, int count) {
    struct ibv_recv_wr *bad;
    if (ibv_post_recv(t->end->qp, &t->receives[LIST - count], &bad))
        fail("a receive was refused");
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

int take_requests(struct talker *t, int most) {
    return t->builder ? take_extended(t->send_cq, most) : take(t->end->send_cq, most);
}

int take_receives(struct talker *t, int most) {
    return t->builder ? take_extended(t->recv_cq, most) : take(t->end->recv_cq, most);
}
