// The dynamically connected transport, under either driver.
#include "dc.h"

#include <stdlib.h>

#include "work.h"

enum {
    HALF = BUFFER_SIZE / 2,
    OPERATIONS = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
                 IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ |
                 IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
};

// An end with an SRQ, and no queue pair yet.
#define prepared(...) with_srq(opened(.builder = OPERATIONS, __VA_ARGS__), 32)
// Posts a request to the peer's DCT.
#define post_with(e, key, ...) HERE(post_dynamic(e, key, REQUEST(e, __VA_ARGS__)))
#define post_dc(e, ...) post_with(e, DC_KEY, __VA_ARGS__)

// Gives an end a DCT, which is what its peer knows it by, and a DCI, which is its queue pair.
static struct end *joined(struct end *e) {
    introduce(adopt_qp(e, ready_dct(e)));
    struct ibv_ah_attr path = path_to(e, &e->peer);
    e->ah = MADE(ibv_create_ah(e->pd, &path));
    e->qp = ready_dci(e, MADE(try_dc_qp(e, MLX5DV_DCTYPE_DCI)));
    return e;
}

static void post_dynamic(struct end *e, uint64_t key, struct request r) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
    ibv_wr_start(qp);
    qp->wr_id = r.id;
    qp->wr_flags = r.flags;
    if (r.opcode == IBV_WR_SEND)
        ibv_wr_send(qp);
    else if (r.opcode == IBV_WR_RDMA_WRITE)
        ibv_wr_rdma_write(qp, r.rkey, r.remote);
    else if (r.opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
        ibv_wr_rdma_write_imm(qp, r.rkey, r.remote, r.immediate);
    else if (r.opcode == IBV_WR_RDMA_READ)
        ibv_wr_rdma_read(qp, r.rkey, r.remote);
    else if (r.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        ibv_wr_atomic_fetch_add(qp, r.rkey, r.remote, r.operand);
    else
        ibv_wr_atomic_cmp_swp(qp, r.rkey, r.remote, r.operand, r.swap);
    mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), e->ah, e->peer.qp_number, key);
    ibv_wr_set_sge(qp, r.lkey, r.address, r.length);
    require_equal(ibv_wr_complete(qp), 0, "ibv_wr_complete");
}

static void recover(struct end *e) {
    expect_state(e, IBV_QPS_ERR);
    move(e, IBV_QPS_RESET);
    ready_dci(e, e->qp);
}

// With CQEs of 128 bytes, the shortest arrive in those.
PAIR_CASE(sends_name_their_dct_and_their_dci) {
    struct end *e = joined(prepared());
    uint32_t dci = swap(e->qp->qp_num);
    for (uint32_t length = 40; length < BUFFER_SIZE; length *= 3) {
        ON(RESPONDER)
            receive(e, .id = length, .length = BUFFER_SIZE);
        ON(REQUESTER) {
            fill(e->buffer, length, length);
            post_dc(e, .length = length);
            sent(e, 0);
        }
        ON(RESPONDER) {
            struct ibv_wc wc = received(e, length);
            CHECK_EQ(wc.byte_len, length);
            CHECK_EQ(wc.qp_num, e->self.qp_number);
            CHECK_EQ(wc.src_qp, dci);
            CHECK_EQ(wc.slid, e->peer.lid);
            expect_filled(e->buffer, length, length);
        }
    }
}

PAIR_CASE(one_sided_requests_keep_their_order) {
    struct end *e = joined(prepared());
    uint64_t *words = (uint64_t *)e->buffer, *results = words + HALF / 8;
    ON(RESPONDER)
        receive(e, .id = 7);
    ON(REQUESTER) {
        fill(e->buffer, HALF, 1);
        words[0] = 40;
        post_dc(e, .id = 1, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .length = HALF, .immediate = 9);
        post_dc(e, .id = 2, FETCH_ADD, AT(e, HALF), .operand = 2);
        post_dc(e, .id = 3, COMPARE_SWAP, AT(e, HALF + 8), .operand = 42, .swap = 5);
        post_dc(e, .id = 4, READ, AT(e, HALF + 16), .length = 1000);
        for (int id = 1; id <= 4; id++)
            sent(e, id);
        CHECK(results[0] == 40 && results[1] == 42 && results[2] == 5);
        expect_filled(results + 3, 992, 9);
    }
    ON(RESPONDER) {
        CHECK_EQ(received(e, 7).imm_data, 9);
        expect_filled(e->buffer + 8, HALF - 8, 9);
    }
}

PAIR_CASE(a_dct_outlives_the_failures_of_its_dcis) {
    struct end *e = joined(
        prepared(.access = IBV_ACCESS_REMOTE_WRITE, .timeout = SHORT_TIMEOUT, .rnr_retry = 1));
    ON(REQUESTER) {
        fill(e->buffer, LENGTH, 1);
        post_with(e, DC_KEY & UINT32_MAX, WRITE);
        expect(e->send_cq, 0, IBV_WC_RETRY_EXC_ERR);
        recover(e);
        post_dc(e, READ);
        expect(e->send_cq, 0, IBV_WC_REM_INV_REQ_ERR);
        recover(e);
        post_dc(e, WRITE, .rkey = e->peer.rkey + 1);
        expect(e->send_cq, 0, IBV_WC_REM_ACCESS_ERR);
        recover(e);
        post_dc(e);
        expect(e->send_cq, 0, IBV_WC_RNR_RETRY_EXC_ERR);
        recover(e);
    }
    ON(RESPONDER)
        expect_zeros(e->buffer, LENGTH);
    ON(REQUESTER) {
        post_dc(e, WRITE);
        sent(e, 0);
    }
    ON(RESPONDER) {
        expect_filled(e->buffer, LENGTH, 1);
        expect_unreadable(e->context->async_fd);
    }
}

PAIR_CASE(unequal_mtus_fail_a_message_longer_than_the_smaller) {
    struct end *e = joined(prepared(.mtu = side ? IBV_MTU_512 : IBV_MTU_1024));
    ON(REQUESTER) {
        post_dc(e, WRITE, .length = 512);
        sent(e, 0);
        post_dc(e, WRITE, .length = 513);
        expect(e->send_cq, 0, IBV_WC_REM_INV_REQ_ERR);
    }
}

CASE(a_dct_has_a_number_and_attributes_only_in_rtr) {
    struct end *e = prepared();
    struct ibv_qp *dct = MADE(try_dc_qp(e, MLX5DV_DCTYPE_DCT));
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    CHECK_EQ(dct->qp_type, IBV_QPT_DRIVER);
    OK(try_dc_step(e, dct, MLX5DV_DCTYPE_DCT, 0));
    CHECK_EQ(dct->qp_num, 0);
    CHECK_EQ(ibv_query_qp(dct, &attr, IBV_QP_STATE, &init), EINVAL);
    CHECK_EQ(try_dc_step(e, dct, MLX5DV_DCTYPE_DCT, IBV_QP_PKEY_INDEX), EINVAL);
    OK(try_dc_step(e, dct, MLX5DV_DCTYPE_DCT, 0));
    CHECK(dct->qp_num != 0);
    CHECK_EQ(ibv_query_qp(dct, &attr, IBV_QP_CAP, &init), EINVAL);
    OK(ibv_query_qp(dct, &attr, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS, &init));
    CHECK(attr.qp_state == IBV_QPS_RTR && attr.qp_access_flags == REMOTE_ACCESS);
    for (attr.qp_state = IBV_QPS_RESET; attr.qp_state <= IBV_QPS_ERR; attr.qp_state++)
        CHECK_EQ(ibv_modify_qp(dct, &attr, IBV_QP_STATE), EINVAL);
    OK(ibv_get_srq_num(e->options.srq, &(uint32_t){0}));
    CHECK_EQ(ibv_destroy_srq(e->options.srq), EBUSY);
    OK(ibv_destroy_qp(dct));
    OK(ibv_destroy_srq(e->options.srq));
}

CASE(each_end_refuses_what_belongs_to_the_other) {
    struct end *e = opened(.builder = OPERATIONS);
    REFUSED(try_dc_qp(e, MLX5DV_DCTYPE_DCT), EINVAL);
    REFUSED(try_dc_qp(e, 3), EINVAL);
    struct ibv_qp *dci = MADE(try_dc_qp(e, MLX5DV_DCTYPE_DCI));
    CHECK_EQ(try_dc_step(e, dci, MLX5DV_DCTYPE_DCI, IBV_QP_ACCESS_FLAGS), EINVAL);
    OK(try_dc_step(e, dci, MLX5DV_DCTYPE_DCI, 0));
    CHECK_EQ(try_dc_step(e, dci, MLX5DV_DCTYPE_DCI, IBV_QP_DEST_QPN), EINVAL);

    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_DRIVER,
                                       .send_cq = e->send_cq,
                                       .recv_cq = e->recv_cq,
                                       .cap = {1, 0, 1, 1, 0},
                                       .comp_mask = IBV_QP_INIT_ATTR_PD,
                                       .pd = e->pd};
    struct mlx5dv_qp_init_attr own = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                                      .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI};
    REFUSED(mlx5dv_create_qp(e->context, &init, &own), EINVAL);
    init.cap.max_recv_sge = 0;
    init.qp_type = IBV_QPT_RC;
    REFUSED(mlx5dv_create_qp(e->context, &init, &own), EINVAL);
}
