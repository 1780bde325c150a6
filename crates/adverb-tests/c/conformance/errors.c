// Each error status, with the flush that follows it, on both sides.
#include "work.h"

// A key that no region has.
static uint32_t stale_key(struct end *e) {
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, e->buffer, BUFFER_SIZE, FULL_ACCESS));
    uint32_t key = mr->rkey;
    OK(ibv_dereg_mr(mr));
    return key;
}

static struct ibv_mr *region_in_another_pd(struct end *e) {
    struct ibv_pd *other = MADE(ibv_alloc_pd(e->context));
    return MADE(ibv_reg_mr(other, e->buffer, BUFFER_SIZE, FULL_ACCESS));
}

static struct ibv_mr *region_without(struct end *e, unsigned access) {
    return MADE(ibv_reg_mr(e->pd, e->buffer, BUFFER_SIZE, FULL_ACCESS & ~access));
}

// The requester's own mistake harms nobody else.
static void fails_locally(struct end *e, struct request request) {
    ON(REQUESTER) {
        fill(e->buffer, BUFFER_SIZE, 1);
        HERE(await_failure(e, IBV_WC_LOC_PROT_ERR, request));
        expect_filled(e->buffer, BUFFER_SIZE, 1);
    }
    ON(RESPONDER) {
        expect_zeros(e->buffer, BUFFER_SIZE);
        expect_state(e, IBV_QPS_RTS);
    }
}

PAIR_CASE(unknown_lkey) {
    struct end *e = connected();
    fails_locally(e, REQUEST(e, WRITE, .lkey = stale_key(e)));
}

PAIR_CASE(lkey_of_another_pd) {
    struct end *e = connected();
    fails_locally(e, REQUEST(e, WRITE, .lkey = region_in_another_pd(e)->lkey));
}

PAIR_CASE(entry_runs_past_its_region) {
    struct end *e = connected();
    fails_locally(e, REQUEST(e, WRITE, AT(e, BUFFER_SIZE - LENGTH + 1)));
}

PAIR_CASE(entry_starts_before_its_region) {
    struct end *e = connected();
    fails_locally(e, REQUEST(e, WRITE, AT(e, -1)));
}

PAIR_CASE(read_into_a_read_only_region) {
    struct end *e = connected();
    fails_locally(e, REQUEST(e, READ, .lkey = region_without(e, FULL_ACCESS)->lkey));
}

// The request fails on both sides, and changes no memory.
static void fails_remotely(struct end *e, enum ibv_wc_status status, struct request request) {
    ON(RESPONDER)
        receive(e, .id = 1);
    ON(REQUESTER) {
        fill(e->buffer, BUFFER_SIZE, 1);
        HERE(await_failure(e, status, request));
        expect_filled(e->buffer, BUFFER_SIZE, 1);
    }
    ON(RESPONDER) {
        expect(e->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
        expect_state(e, IBV_QPS_ERR);
        expect_zeros(e->buffer, BUFFER_SIZE);
    }
}

static void is_forbidden(struct end *e, struct request request) {
    fails_remotely(e, IBV_WC_REM_ACCESS_ERR, request);
}

PAIR_CASE(unknown_rkey) {
    struct end *e = connected();
    is_forbidden(e, REQUEST(e, WRITE, .rkey = swap(stale_key(e))));
}

PAIR_CASE(rkey_of_another_pd) {
    struct end *e = connected();
    is_forbidden(e, REQUEST(e, WRITE, .rkey = swap(region_in_another_pd(e)->rkey)));
}

PAIR_CASE(write_runs_past_the_region) {
    struct end *e = connected();
    is_forbidden(e, REQUEST(e, WRITE, .length = BUFFER_SIZE, .remote = e->peer.buffer + 1));
}

PAIR_CASE(read_starts_before_the_region) {
    struct end *e = connected();
    is_forbidden(e, REQUEST(e, READ, .remote = e->peer.buffer - 1));
}

PAIR_CASE(range_wraps_around) {
    struct end *e = connected();
    is_forbidden(e, REQUEST(e, WRITE, .remote = UINT64_MAX - 8));
}

PAIR_CASE(region_forbids_writes) {
    struct end *e = connected();
    uint32_t rkey = swap(region_without(e, IBV_ACCESS_REMOTE_WRITE)->rkey);
    is_forbidden(e, REQUEST(e, WRITE, .rkey = rkey));
}

PAIR_CASE(region_forbids_reads) {
    struct end *e = connected();
    uint32_t rkey = swap(region_without(e, IBV_ACCESS_REMOTE_READ)->rkey);
    is_forbidden(e, REQUEST(e, READ, .rkey = rkey));
}

PAIR_CASE(region_forbids_atomics) {
    struct end *e = connected();
    uint32_t rkey = swap(region_without(e, IBV_ACCESS_REMOTE_ATOMIC)->rkey);
    is_forbidden(e, REQUEST(e, FETCH_ADD, .operand = 1, .rkey = rkey));
}

// Only the last packet has the immediate, so a longer write fails before it takes a receive.
PAIR_CASE(immediate_reports_a_bad_rkey_to_its_receive) {
    struct end *e = connected();
    struct request request =
        REQUEST(e, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .rkey = swap(stale_key(e)));
    ON(RESPONDER) {
        receive(e, .id = 1);
        receive(e, .id = 2);
    }
    ON(REQUESTER)
        HERE(await_failure(e, IBV_WC_REM_ACCESS_ERR, request));
    ON(RESPONDER) {
        expect(e->recv_cq, 1, IBV_WC_LOC_ACCESS_ERR);
        expect(e->recv_cq, 2, IBV_WC_WR_FLUSH_ERR);
        expect_unreadable(e->context->async_fd);
    }
    request.length = BUFFER_SIZE;
    is_forbidden(connect_end(sibling(e)), request);
}

PAIR_CASE(qp_forbids_writes) {
    struct end *e = connected(.access = IBV_ACCESS_REMOTE_READ);
    fails_remotely(e, IBV_WC_REM_INV_REQ_ERR, REQUEST(e, WRITE));
}

PAIR_CASE(qp_withdraws_its_permission) {
    struct end *e = connected();
    ON(REQUESTER)
        perform(e, WRITE);
    ON(RESPONDER)
        OK(ibv_modify_qp(e->qp, &(struct ibv_qp_attr){0}, IBV_QP_ACCESS_FLAGS));
    fails_remotely(e, IBV_WC_REM_INV_REQ_ERR, REQUEST(e, WRITE));
}

PAIR_CASE(misaligned_atomic) {
    struct end *e = connected();
    struct request request = REQUEST(e, FETCH_ADD, .operand = 1, .remote = e->peer.buffer + 4);
    fails_remotely(e, IBV_WC_REM_INV_REQ_ERR, request);
}

// The receive takes the blame, and the one behind it is flushed.
static void receive_fails(struct end *e, struct request bad, enum ibv_wc_status local,
                          enum ibv_wc_status remote) {
    ON(RESPONDER) {
        OK(post_receive(e, bad));
        receive(e, .id = 1);
    }
    ON(REQUESTER) {
        fill(e->buffer, LENGTH, 1);
        expect_failure(e, remote);
    }
    ON(RESPONDER) {
        expect(e->recv_cq, 0, local);
        expect(e->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
        expect_state(e, IBV_QPS_ERR);
        expect_zeros(e->buffer + bad.length, LENGTH);
    }
}

PAIR_CASE(receive_is_too_short) {
    struct end *e = connected();
    receive_fails(e, REQUEST(e, .length = LENGTH - 1), IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR);
}

PAIR_CASE(receive_has_an_unknown_lkey) {
    struct end *e = connected();
    receive_fails(e, REQUEST(e, .lkey = stale_key(e)), IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
}

PAIR_CASE(receive_into_a_read_only_region) {
    struct end *e = connected();
    struct request bad = REQUEST(e, .lkey = region_without(e, FULL_ACCESS)->lkey);
    receive_fails(e, bad, IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
}

PAIR_CASE(receive_fails_only_once_a_message_passes_its_region) {
    struct end *e = connected();
    struct request long_receive = REQUEST(e, AT(e, BUFFER_SIZE - LENGTH), .length = BUFFER_SIZE);
    ON(RESPONDER) {
        OK(post_receive(e, long_receive));
        OK(post_receive(e, long_receive));
    }
    ON(REQUESTER) {
        fill(e->buffer, LENGTH, 1);
        perform(e);
        expect_failure(e, IBV_WC_REM_OP_ERR, .length = LENGTH + 1);
    }
    ON(RESPONDER) {
        received(e, 0);
        expect_filled(e->buffer + BUFFER_SIZE - LENGTH, LENGTH, 1);
        expect(e->recv_cq, 0, IBV_WC_LOC_PROT_ERR);
    }
}

// The region is never touched, so it need not exist.
PAIR_CASE(message_is_too_long) {
    struct end *e = connected();
    struct ibv_sge half = entry(e, 0, e->port.max_msg_sz / 2 + 1);
    ON(REQUESTER) {
        expect_failure(e, IBV_WC_LOC_LEN_ERR, .list = (struct ibv_sge[]){half, half}, .entries = 2);
    }
}

PAIR_CASE(requests_before_a_failure_succeed) {
    struct end *e = connected();
    ON(REQUESTER) {
        fill(e->buffer, BUFFER_SIZE, 1);
        post(e, WRITE, .id = 1, .length = BUFFER_SIZE / 2);
        post(e, WRITE, .id = 2, .remote = 8);
        post(e, WRITE, .id = 3, .remote = e->peer.buffer + BUFFER_SIZE / 2);
        sent(e, 1);
        expect(e->send_cq, 2, IBV_WC_REM_ACCESS_ERR);
        expect(e->send_cq, 3, IBV_WC_WR_FLUSH_ERR);
    }
    ON(RESPONDER) {
        expect_filled(e->buffer, BUFFER_SIZE / 2, 1);
        expect_zeros(e->buffer + BUFFER_SIZE / 2, LENGTH);
    }
}
