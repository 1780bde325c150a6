#include "queues.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { SEGMENT = 16, RMP_STRIDE = 2 * SEGMENT };

void set(void *mailbox, struct field field, uint64_t value) {
    for (unsigned bit = field.at + field.bits; bit-- > field.at; value >>= 1) {
        uint8_t *byte = (uint8_t *)mailbox + bit / 8, mask = 0x80 >> bit % 8;
        *byte = value & 1 ? *byte | mask : *byte & ~mask;
    }
}

uint64_t get(const void *mailbox, struct field field) {
    uint64_t value = 0;
    for (unsigned bit = field.at; bit < field.at + field.bits; bit++)
        value = value << 1 | (((const uint8_t *)mailbox)[bit / 8] >> (7 - bit % 8) & 1);
    return value;
}

struct mailbox command(uint16_t opcode, uint32_t number) {
    struct mailbox in = {0};
    set(&in, OPCODE, opcode);
    set(&in, NUMBER, number);
    return in;
}

struct mailbox create_cq(const struct rig *r) {
    struct mailbox in = command(CREATE_CQ, 0);
    set(&in, CQ_LOG_SIZE, LOG_DEPTH);
    set(&in, CQ_UAR, r->uar->page_id);
    set(&in, CQ_EQN, r->eq);
    set(&in, CQ_UMEM, r->cq.umem->umem_id);
    set(&in, CQ_DBR_UMEM, r->cq.umem->umem_id);
    set(&in, CQ_DBR_OFFSET, RECORD);
    return in;
}

struct mailbox create_rmp(const struct rig *r) {
    struct mailbox in = command(CREATE_RMP, 0);
    set(&in, RMP_STATE, 1);
    set(&in, WQ(0, 4), r->receives == CYCLIC_RMP);
    set(&in, RMP_PD, r->pd);
    set(&in, WQ(0x80, 64), RECORD);
    set(&in, RMP_LOG_STRIDE, 5);
    set(&in, WQ(0x11b, 5), LOG_DEPTH);
    set(&in, WQ(0x140, 32), r->rmp.umem->umem_id);
    set(&in, WQ(0x160, 32), r->rmp.umem->umem_id);
    return in;
}

struct mailbox create_qp(const struct rig *r) {
    struct mailbox in = command(CREATE_QP, 0);
    set(&in, QP_PD, r->pd);
    set(&in, QPC(0x49, 4), r->receives == OWN_RING ? LOG_DEPTH : 0);
    set(&in, QP_LOG_SQ_SIZE, LOG_DEPTH);
    set(&in, QP_UAR, r->uar->page_id);
    set(&in, QPC(0x88, 24), USER_INDEX);
    set(&in, QP_SEND_CQ, r->cq.number);
    set(&in, QPC(0x4e8, 24), r->cq.number);
    set(&in, QPC(0x500, 64), RECORD);
    set(&in, QP_RQ_TYPE, r->receives != OWN_RING);
    set(&in, QP_RMP, r->receives == OWN_RING ? 0 : r->rmp.number);
    set(&in, QPC(0x720, 32), r->qp.umem->umem_id);
    set(&in, FIELD(0x840, 32), r->qp.umem->umem_id);
    return in;
}

// Each transition takes its own fields from a context that has them all.
struct mailbox transition(const struct rig *r, uint16_t opcode) {
    const struct end *e = r->e;
    struct mailbox in = command(opcode, r->qp.number);
    set(&in, QP_PORT, PORT);
    set(&in, QP_RWE, true);
    set(&in, QP_MTU, e->options.mtu);
    set(&in, QPC(0x43, 5), 30);
    set(&in, QP_PEER, e->self.qp_number);
    set(&in, QPC(0x4a8, 24), e->self.psn);
    set(&in, QPC(0x3c8, 24), e->self.psn);
    set(&in, QPC(0x38d, 3), 7);
    set(&in, QPC(0x390, 3), RNR_FOREVER);
    set(&in, QPC(0x4a3, 5), e->options.rnr_timer);
    set(&in, PATH(0x30, 16), e->self.lid);
    set(&in, PATH(0x40, 5), e->options.timeout);
    set(&in, PATH(0x48, 8), e->gid_index);
    set(&in, PATH(0x58, 8), 64);
    memcpy(in.bytes + PATH(0x80, 0).at / 8, &e->self.gid, sizeof e->self.gid);
    return in;
}

static struct queue new_ring(const struct end *e) {
    struct queue q = {.ring = memset(MADE(aligned_alloc(UMEM_SIZE, UMEM_SIZE)), 0, UMEM_SIZE)};
    q.umem = MADE(mlx5dv_devx_umem_reg(e->context, q.ring, UMEM_SIZE, IBV_ACCESS_LOCAL_WRITE));
    return q;
}

static void create(const struct end *e, struct queue *q, struct mailbox in) {
    struct mailbox out;
    q->object = MADE(mlx5dv_devx_obj_create(e->context, MAILBOXES(&in, &out)));
    q->number = get(&out, NUMBER);
}

struct rig new_rig(enum receives receives) {
    struct end *e = introduced();
    struct rig r = {e, receives, .cq = new_ring(e), .rmp = new_ring(e), .qp = new_ring(e)};
    struct mlx5dv_pd pd = {0};
    OK(mlx5dv_init_obj(&(struct mlx5dv_obj){.pd = {e->pd, &pd}}, MLX5DV_OBJ_PD));
    r.pd = pd.pdn;
    r.uar = MADE(mlx5dv_devx_alloc_uar(e->context, MLX5DV_UAR_ALLOC_TYPE_BF));
    OK(mlx5dv_devx_query_eqn(e->context, 0, &r.eq));
    memset(r.cq.ring, 0xff, RECORD);
    // A list runs backwards, which tells it from a cyclic ring.
    for (int at = 0; at < DEPTH; at++)
        set(r.rmp.ring + at * RMP_STRIDE, FIELD(16, 16), (at + DEPTH - 1) % DEPTH);
    create(e, &r.cq, create_cq(&r));
    create(e, &r.rmp, create_rmp(&r));
    create(e, &r.qp, create_qp(&r));
    return r;
}

struct rig connected_rig(enum receives receives) {
    struct rig r = new_rig(receives);
    r.e->peer.qp_number = r.qp.number;
    advance(r.e, IBV_QPS_RTS);
    for (uint16_t opcode = RST2INIT; opcode <= RTR2RTS; opcode++)
        modify(&r, transition(&r, opcode));
    return r;
}

void modify(const struct rig *r, struct mailbox in) {
    struct mailbox out;
    OK(mlx5dv_devx_obj_modify(r->qp.object, MAILBOXES(&in, &out)));
}

struct mailbox query_rig(const struct rig *r) {
    struct mailbox in = command(QUERY_QP, r->qp.number), out;
    OK(mlx5dv_devx_obj_query(r->qp.object, MAILBOXES(&in, &out)));
    return out;
}

static void record(const struct queue *q, int word, uint32_t value) {
    atomic_store((_Atomic __be32 *)(q->ring + RECORD) + word, htobe32(value));
}

void write_send(struct rig *r) {
    size_t start = r->receives == OWN_RING ? DEPTH * SEGMENT : 0;
    uint8_t *wqe = r->qp.ring + start + r->qp.count % DEPTH * MLX5_SEND_WQE_BB;
    mlx5dv_set_ctrl_seg((void *)wqe, r->qp.count, MLX5_OPCODE_SEND, 0, r->qp.number,
                        MLX5_WQE_CTRL_CQ_UPDATE, 2, 0, 0);
    mlx5dv_set_data_seg((void *)(wqe + SEGMENT), LENGTH, r->e->mr->lkey, r->e->self.buffer);
    record(&r->qp, MLX5_SND_DBR, ++r->qp.count);
    memcpy(r->uar->reg_addr, wqe, sizeof(uint64_t));
}

void write_receive(struct rig *r, size_t offset) {
    uint32_t at = (r->receives == LINKED_RMP ? -r->received : r->received) % DEPTH;
    bool is_own = r->receives == OWN_RING;
    void *buffer = is_own ? r->qp.ring + at * SEGMENT : r->rmp.ring + at * RMP_STRIDE + SEGMENT;
    mlx5dv_set_data_seg(buffer, LENGTH, r->e->mr->lkey, r->e->self.buffer + offset);
    record(is_own ? &r->qp : &r->rmp, MLX5_RCV_DBR, ++r->received);
}

void arm(const struct rig *r) {
    record(&r->cq, 1, r->cq.count);
    uint64_t doorbell = htobe64((uint64_t)r->cq.count << 32 | r->cq.number);
    memcpy((char *)r->uar->base_addr + MLX5_CQ_DOORBELL, &doorbell, sizeof doorbell);
}

struct mlx5_cqe64 next_cqe(struct rig *r, uint8_t kind) {
    struct mlx5_cqe64 *slot = (struct mlx5_cqe64 *)r->cq.ring + r->cq.count % DEPTH;
    for (double limit = now() + PATIENCE;; CHECK(now() < limit)) {
        if ((atomic_load((_Atomic uint8_t *)&slot->op_own) & 1) == r->cq.count / DEPTH % 2)
            break;
        sched_yield();
    }
    struct mlx5_cqe64 cqe = *slot;
    CHECK_EQ(mlx5dv_get_cqe_opcode(&cqe), kind);
    record(&r->cq, 0, ++r->cq.count);
    return cqe;
}
