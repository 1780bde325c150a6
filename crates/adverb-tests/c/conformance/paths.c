// Paths whose ends do not agree.
#include <arpa/inet.h>

#include "work.h"

enum { SMALLER_MTU = 512 };

static struct end *with_unequal_mtus(enum ibv_qp_type type, int larger) {
    return connected(.type = type, .mtu = side == larger ? IBV_MTU_1024 : IBV_MTU_512);
}

static void is_refused_past_the_smaller_mtu(enum ibv_wr_opcode opcode) {
    for (int larger = REQUESTER; larger <= RESPONDER; larger++) {
        struct end *e = with_unequal_mtus(IBV_QPT_RC, larger);
        ON(RESPONDER) {
            receive(e, .length = BUFFER_SIZE);
            receive(e, .length = BUFFER_SIZE);
        }
        ON(REQUESTER) {
            perform(e, .opcode = opcode, .length = SMALLER_MTU);
            fill(e->buffer, BUFFER_SIZE, 1);
            expect_failure(e, IBV_WC_REM_INV_REQ_ERR, .opcode = opcode, .length = SMALLER_MTU + 1);
        }
        ON(RESPONDER) {
            expect_state(e, IBV_QPS_ERR);
            expect_zeros(e->buffer, BUFFER_SIZE);
        }
    }
}

PAIR_CASE(unequal_mtus_fail_a_send) {
    is_refused_past_the_smaller_mtu(IBV_WR_SEND);
}

PAIR_CASE(unequal_mtus_fail_a_write) {
    is_refused_past_the_smaller_mtu(IBV_WR_RDMA_WRITE);
}

PAIR_CASE(unequal_mtus_fail_a_read_at_the_requester) {
    struct end *e = with_unequal_mtus(IBV_QPT_RC, RESPONDER);
    ON(REQUESTER) {
        perform(e, READ, .length = SMALLER_MTU);
        expect_failure(e, IBV_WC_BAD_RESP_ERR, READ, .length = SMALLER_MTU + 1);
    }
    ON(RESPONDER)
        expect_state(e, IBV_QPS_RTS);
}

PAIR_CASE(unequal_mtus_lose_an_unreliable_message) {
    struct end *e = with_unequal_mtus(IBV_QPT_UC, REQUESTER);
    ON(RESPONDER)
        receive(e, .length = BUFFER_SIZE);
    ON(REQUESTER) {
        perform(e, .length = SMALLER_MTU + 1);
        perform(e, .length = SMALLER_MTU);
    }
    ON(RESPONDER)
        CHECK_EQ(received(e, 0).byte_len, SMALLER_MTU);
}

// On RoCE an end has an IPv4 GID.
CASE(ipv4_gid_does_not_lead_to_an_ipv6_one) {
    struct end *e = introduced();
    if (!is_roce(e))
        return;
    union ibv_gid own = e->peer.gid;
    CHECK(inet_pton(AF_INET6, "::1", &e->peer.gid));
    struct ibv_ah_attr path = path_to(e, &e->peer);
    REFUSED(ibv_create_ah(e->pd, &path), EINVAL);
    advance(e, IBV_QPS_INIT);
    CHECK_EQ(try_move(e, IBV_QPS_RTR), EINVAL);
    e->peer.gid = own;
    advance(e, IBV_QPS_RTS);
    perform(e, WRITE, AT(e, LENGTH));
}
