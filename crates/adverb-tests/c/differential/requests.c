// Posts seeded random requests to a queue pair that is its own peer, and prints each outcome.
//
// Two drivers for one device must print the same, and write the same descriptors. TYPE is the
// queue pair's type, OPERATIONS its send_ops_flags, SGES and INLINE its limits, and SEED the seed.
// BUILDER and RESIZES say whether the stock driver has those, and ORDERED whether requests complete
// in order, so that they may be unsignaled and a failure ends the connection. DEEP says that the
// queues hold more than one list. FRAIL spares the stock bnxt_re driver of release 44 all that it
// gets wrong, as docs/families/bnxt_re.md lists it. SHARED gives the queue pair an SRQ.
// UNCHECKED says that the stock driver lets a receive queue overflow, and a send have too many
// SGEs. SINGLE_USE says that a queue pair cannot be connected again after RESET. DYNAMIC makes it a
// DCI, which has only the builder, and whose peer is a DCT on the SRQ.
#include <stdio.h>
#include <stdlib.h>

#include "dc.h"
#include "work.h"

enum { ROUNDS = 200, MOST_REQUESTS = 40, MOST_ENTRIES = 16, PIECE = 256, DEPTH = 32 };
// Requests name the buffer by this address, whatever its own is.
static const uint64_t IOVA = 0x123400000000;

static const struct {
    enum ibv_wr_opcode opcode;
    uint64_t flag;
} OPERATIONS[] = {
    {IBV_WR_SEND, IBV_QP_EX_WITH_SEND},
    {IBV_WR_SEND_WITH_IMM, IBV_QP_EX_WITH_SEND_WITH_IMM},
    {IBV_WR_RDMA_READ, IBV_QP_EX_WITH_RDMA_READ},
    {IBV_WR_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE},
    {IBV_WR_RDMA_WRITE_WITH_IMM, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM},
    {IBV_WR_ATOMIC_CMP_AND_SWP, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD},
};

static uint64_t next_id, operations;
static bool ordered, resizes, deep, frail, unchecked;
// Receives whose completions have not been reported.
static int waiting;
// Whether the latest send was signaled.
static bool settled;
static struct ibv_qp *dct;

static uint32_t setting(const char *name) {
    return strtoul(MADE(getenv(name)), NULL, 0);
}

static uint32_t below(uint32_t limit) {
    return random() % limit;
}

static bool seldom(void) {
    return below(60) == 0;
}

// The Rust library rings after every DEPTH requests of a list, which a deep queue would show.
static int list_length(void) {
    return 1 + below(below(2) ? 1 : deep ? DEPTH : MOST_REQUESTS);
}

static bool is_send(enum ibv_wr_opcode opcode) {
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

static bool is_atomic(enum ibv_wr_opcode opcode) {
    return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

// The first half of the buffer is only read. What lands in the second is never looked at.
static struct ibv_sge piece(const struct end *e, bool written, uint32_t length) {
    uint64_t offset = below(BUFFER_SIZE / 4) + (written ? BUFFER_SIZE / 2 : 0);
    return (struct ibv_sge){IOVA + offset, length, e->mr->lkey};
}

static struct ibv_send_wr as_atomic(const struct end *e, struct ibv_send_wr wr) {
    wr.num_sge = 1;
    wr.sg_list[0] = piece(e, true, 8);
    wr.wr.atomic.remote_addr = piece(e, true, 8).addr & ~7ull;
    wr.wr.atomic.compare_add = random() * random();
    wr.wr.atomic.swap = wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? random() * random() : 0;
    wr.wr.atomic.rkey = e->mr->rkey;
    return wr;
}

static struct ibv_send_wr random_send(const struct end *e, bool built, struct ibv_sge *list) {
    struct ibv_send_wr wr = {.wr_id = next_id++, .sg_list = list, .imm_data = random()};
    size_t choice;
    do
        choice = below(COUNT(OPERATIONS));
    while (!(OPERATIONS[choice].flag & operations) ||
           (!built && is_datagram(e->options.type) && !is_send(OPERATIONS[choice].opcode)));
    wr.opcode = OPERATIONS[choice].opcode;
    wr.send_flags = seldom() || (ordered && below(3) == 0) ? below(8) : IBV_SEND_SIGNALED;
    if (is_atomic(wr.opcode))
        return as_atomic(e, wr);
    wr.num_sge = is_send(wr.opcode) ? below(e->options.sges + 1) + (seldom() && !unchecked) : 1;
    if (ordered && !is_send(wr.opcode))
        wr.num_sge += below(e->options.sges);
    bool is_inline = (ordered ? wr.opcode != IBV_WR_RDMA_READ : is_send(wr.opcode)) && !below(3);
    if (is_inline && frail)
        wr.num_sge = 1;
    for (int i = 0; i < wr.num_sge; i++) {
        uint32_t most =
            is_inline ? e->options.inline_size / wr.num_sge + 9 * (!frail && seldom()) : PIECE;
        list[i] = piece(e, wr.opcode == IBV_WR_RDMA_READ, 1 + below(most));
        list[i].addr += is_inline ? (uintptr_t)e->buffer - IOVA : 0;
    }
    wr.send_flags |= is_inline ? IBV_SEND_INLINE : 0;
    if (!is_send(wr.opcode))
        wr.wr.rdma = (__typeof__(wr.wr.rdma)){piece(e, wr.opcode != IBV_WR_RDMA_READ, 0).addr,
                                              !deep && seldom() ? 0 : e->mr->rkey};
    else if (is_datagram(e->options.type))
        wr.wr.ud = (__typeof__(wr.wr.ud)){e->ah, e->self.qp_number, QKEY};
    if (ordered && !is_send(wr.opcode) && !wr.wr.rdma.rkey)
        wr.send_flags |= IBV_SEND_SIGNALED;
    return wr;
}

static void stage(const struct end *e, struct ibv_qp_ex *qp, const struct ibv_send_wr *wr) {
    qp->wr_id = wr->wr_id;
    qp->wr_flags = wr->send_flags;
    if (wr->opcode == IBV_WR_SEND)
        ibv_wr_send(qp);
    else if (wr->opcode == IBV_WR_SEND_WITH_IMM)
        ibv_wr_send_imm(qp, wr->imm_data);
    else if (wr->opcode == IBV_WR_RDMA_READ)
        ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
    else if (wr->opcode == IBV_WR_RDMA_WRITE)
        ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
    else if (wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
        ibv_wr_atomic_cmp_swp(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
                              wr->wr.atomic.compare_add, wr->wr.atomic.swap);
    else if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        ibv_wr_atomic_fetch_add(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
                                wr->wr.atomic.compare_add);
    else
        ibv_wr_rdma_write_imm(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, wr->imm_data);
    if (is_datagram(e->options.type))
        ibv_wr_set_ud_addr(qp, e->ah, e->self.qp_number, QKEY);
    if (dct)
        mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), e->ah, dct->qp_num, DC_KEY);
    struct ibv_data_buf buffers[MOST_ENTRIES];
    for (int i = 0; i < wr->num_sge; i++)
        buffers[i] = (struct ibv_data_buf){(void *)wr->sg_list[i].addr, wr->sg_list[i].length};
    if (wr->send_flags & IBV_SEND_INLINE)
        ibv_wr_set_inline_data_list(qp, wr->num_sge, buffers);
    else
        ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
}

// Posts a list or a batch, and returns how many of its requests were taken.
static int post_sends(const struct end *e, struct ibv_send_wr *wrs, int count, bool built) {
    int error = -1, taken = 0;
    if (built) {
        struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
        ibv_wr_start(qp);
        for (int i = 0; i < count; i++)
            stage(e, qp, &wrs[i]);
        if (below(8) == 0)
            ibv_wr_abort(qp);
        else if (!(error = ibv_wr_complete(qp)))
            taken = count;
    } else {
        struct ibv_send_wr *bad = wrs + count;
        for (int i = 1; i < count; i++)
            wrs[i - 1].next = &wrs[i];
        error = ibv_post_send(e->qp, wrs, &bad);
        taken = error ? bad - wrs : count;
    }
    // Which of a batch's several faults is reported is the driver's choice.
    printf("sends: built=%d count=%d taken=%d error=%d\n", built, count, taken,
           built && count > 1 ? !!error : error);
    return taken;
}

// Posts lists, some of them faulty, until the queue is full.
static void post_receives(const struct end *e) {
    for (bool full = false; !full;) {
        struct ibv_sge lists[MOST_REQUESTS][MOST_ENTRIES];
        struct ibv_recv_wr wrs[MOST_REQUESTS];
        int count = list_length();
        if (unchecked && count > DEPTH - waiting && !(count = DEPTH - waiting))
            return;
        for (int i = 0; i < count; i++) {
            int entries = 1 + below(e->options.sges) + seldom();
            wrs[i] = (struct ibv_recv_wr){next_id++, i + 1 < count ? &wrs[i + 1] : NULL, lists[i],
                                          entries};
            for (int j = 0; j < entries; j++)
                lists[i][j] = piece(e, true, MOST_ENTRIES * PIECE + below(PIECE));
        }
        struct ibv_recv_wr *bad = wrs + count;
        struct ibv_srq *srq = e->options.srq;
        int error = srq ? ibv_post_srq_recv(srq, wrs, &bad) : ibv_post_recv(e->qp, wrs, &bad);
        // Some families give this for too many entries as well.
        full = abs(error) == ENOMEM && (uint32_t)bad->num_sge <= e->options.sges;
        waiting += bad - wrs;
        // A faulty request that meets a full queue is refused for either reason.
        if (error && !full && waiting >= DEPTH)
            error = 1;
        printf("receives: count=%d taken=%td error=%d\n", count, bad - wrs, error);
    }
}

// Prints only the fields that verbs define for it.
static struct ibv_wc report(const struct end *e, struct ibv_cq *cq) {
    struct ibv_wc wc = next_completion(cq);
    // This shows the model the doorbell at once.
    OK(ibv_poll_cq(cq, 0, &wc));
    CHECK_EQ(wc.qp_num, dct && cq == e->recv_cq ? dct->qp_num : e->self.qp_number);
    waiting -= cq == e->recv_cq;
    printf("completion: id=%lu status=%d vendor=%u", wc.wr_id, wc.status,
           frail ? 0 : wc.vendor_err);
    if (!wc.status)
        printf(" opcode=%d flags=%u", wc.opcode, wc.wc_flags);
    if (!wc.status && wc.opcode & IBV_WC_RECV)
        printf(" length=%u immediate=%u slid=%u own=%d", wc.byte_len,
               wc.wc_flags & IBV_WC_WITH_IMM ? wc.imm_data : 0, wc.slid,
               wc.src_qp == e->self.qp_number);
    puts("");
    return wc;
}

static bool takes_a_receive(enum ibv_wr_opcode opcode) {
    return is_send(opcode) || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

// Flushes its own receives, and a send that comes late, then connects afresh.
static void start_over(struct end *e) {
    move(e, IBV_QPS_ERR);
    while (waiting && !e->options.srq)
        report(e, e->recv_cq);
    if (frail) {
        OK(ibv_destroy_qp(e->qp));
        connect_end(add_qp(e));
        return;
    }
    if (dct) {
        struct ibv_send_wr late = {.wr_id = next_id++, .opcode = IBV_WR_SEND};
        while (!post_sends(e, &late, 1, true)) {
        }
    } else if (ordered) {
        post(e, .id = next_id++, .address = IOVA);
    }
    while (ordered && report(e, e->send_cq).wr_id != next_id - 1) {
    }
    move(e, IBV_QPS_RESET);
    if (setting("SINGLE_USE")) {
        OK(ibv_destroy_qp(e->qp));
        introduce(add_qp(e));
    }
    if (dct)
        ready_dci(e, e->qp);
    else
        advance(e, IBV_QPS_RTS);
}

// Reports the sends up to the last that is signaled, or after a failure all. Returns whether none
// failed.
static bool report_in_order(const struct end *e, const struct ibv_send_wr *wrs, int taken) {
    int last = taken - 1;
    while (last >= 0 && !(wrs[last].send_flags & IBV_SEND_SIGNALED))
        last--;
    bool failed = false;
    for (bool done = last < 0; !done;) {
        struct ibv_wc wc = report(e, e->send_cq);
        failed |= wc.status;
        done = wc.wr_id == wrs[failed ? taken - 1 : last].wr_id;
    }
    return !failed;
}

static void play_round(struct end *e) {
    struct ibv_sge lists[MOST_REQUESTS][MOST_ENTRIES];
    struct ibv_send_wr wrs[MOST_REQUESTS];
    bool built = (below(2) || dct) && e->options.builder, armed = below(4) == 0 && !frail;
    int count = list_length(), arrivals = 0;
    post_receives(e);
    // A request that meets a full queue has no other fault.
    for (int i = 0; i < count; i++)
        wrs[i] = i < DEPTH ? random_send(e, built, lists[i]) : wrs[0];
    // With nothing on its way, a failure has the same outcome in every run.
    if (deep && settled && is_send(wrs[0].opcode) && wrs[0].num_sge && below(4) == 0) {
        lists[0][0].lkey = 0;
        wrs[0].send_flags |= IBV_SEND_SIGNALED;
    }
    int taken = post_sends(e, wrs, count, built);
    settled = taken ? wrs[taken - 1].send_flags & IBV_SEND_SIGNALED : settled;
    if (taken && armed && (!ordered || wrs[0].send_flags & IBV_SEND_SIGNALED)) {
        struct ibv_cq *cq;
        OK(ibv_req_notify_cq(e->send_cq, 0));
        OK(ibv_get_cq_event(e->channel, &cq, &(void *){NULL}));
        ibv_ack_cq_events(cq, 1);
    }
    if (resizes && below(4) == 0) {
        int error = ibv_resize_cq(below(2) ? e->send_cq : e->recv_cq, 4 * DEPTH + below(8 * DEPTH));
        // That is how the stock bnxt_re driver says that its ring has the size already.
        CHECK(!error || error == -ENOMEM);
    }
    if (ordered && !report_in_order(e, wrs, taken))
        return start_over(e);
    for (int i = 0; i < taken; i++) {
        struct ibv_wc wc = ordered ? (struct ibv_wc){.wr_id = wrs[i].wr_id} : report(e, e->send_cq);
        arrivals += !wc.status && takes_a_receive(wrs[wc.wr_id - wrs[0].wr_id].opcode);
    }
    while (arrivals--)
        report(e, e->recv_cq);
}

static void connect_dynamically(struct end *e) {
    struct ibv_ah_attr path = path_to(e, &e->self);
    e->ah = MADE(ibv_create_ah(e->pd, &path));
    dct = ready_dct(e);
    adopt_qp(e, ready_dci(e, MADE(try_dc_qp(e, MLX5DV_DCTYPE_DCI))));
}

CASE(random_requests) {
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    operations = setting("OPERATIONS");
    access |= operations & IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP ? IBV_ACCESS_REMOTE_ATOMIC : 0;
    ordered = setting("ORDERED");
    resizes = setting("RESIZES");
    unchecked = setting("UNCHECKED");
    deep = setting("DEEP");
    frail = setting("FRAIL");
    // A family that grants no more than is asked needs this to make its queues deep.
    uint32_t depth = getenv("ASKED") ? setting("ASKED") : DEPTH;
    struct end *e =
        opened(.type = setting("TYPE"), .builder = setting("BUILDER") * operations, .depth = depth,
               .cq_size = ordered ? 4 * DEPTH : DEPTH, .sges = setting("SGES"),
               .inline_size = setting("INLINE"), .region_access = access);
    struct ibv_srq_init_attr shared = {.attr = {depth, setting("SGES"), 0}};
    if (setting("SHARED"))
        e->options.srq = MADE(ibv_create_srq(e->pd, &shared));
    if (setting("DYNAMIC"))
        connect_dynamically(e);
    else
        connect_end(add_qp(e));
    e->mr = MADE(ibv_reg_mr_iova(e->pd, e->buffer, BUFFER_SIZE, IOVA, access));
    fill(e->buffer, BUFFER_SIZE, 0);
    srandom(setting("SEED"));
    printf("chosen by the device: %u %u %u\n", e->self.qp_number, e->mr->lkey,
           dct ? dct->qp_num : 0);
    for (int life = 0; life < 2; life++) {
        for (int round = 0; round < ROUNDS; round++)
            play_round(e);
        post_receives(e);
        start_over(e);
    }
}
