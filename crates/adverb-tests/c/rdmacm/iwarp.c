// What only iWARP refuses, or does.
#include "link.h"

PAIR_CASE(unknown_queue_pair_is_refused) {
    struct link *l = routed(RDMA_PS_TCP);
    ON(CLIENT) {
        FAILS(rdma_connect(l->id, TERMS(.qp_num = 100)), EINVAL);
        l->e = equip(l->id);
        DONE(rdma_connect(l->id, TERMS()));
    }
    ON(SERVER) {
        l->id = hear(l->channel, CONNECT_REQUEST, 0).event.id;
        FAILS(rdma_accept(l->id, TERMS(.qp_num = 100)), EINVAL);
    }
}

PAIR_CASE(a_rejection_has_an_errno) {
    struct link *l = requested(TERMS());
    ON(SERVER)
        DONE(rdma_reject(l->id, NULL, 0));
    ON(CLIENT)
        hear(l->channel, REJECTED, -ECONNREFUSED);
}

CASE(only_a_connection_starts_a_queue_pair) {
    struct end *e = introduced(.sges = 1, .inline_size = 0);
    advance(e, IBV_QPS_RTR);
    CHECK_EQ(try_move(e, IBV_QPS_RTS), EINVAL);
    expect_state(e, IBV_QPS_RTR);
}

// As `rping -q` does.
static void follow_the_manager(struct link *l) {
    for (struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT}; attr.qp_state <= IBV_QPS_RTS;) {
        int mask, next = attr.qp_state + 1;
        DONE(rdma_init_qp_attr(l->id, &attr, &mask));
        CHECK_EQ(mask == 0, next > IBV_QPS_RTS);
        OK(ibv_modify_qp(l->e->qp, &attr, mask));
        attr.qp_state = next;
    }
}

PAIR_CASE(the_managers_step_to_rts_changes_nothing) {
    struct link *l = routed(RDMA_PS_TCP);
    ON(CLIENT) {
        l->e = equip(l->id);
        DONE(rdma_connect(l->id, TERMS()));
    }
    ON(SERVER) {
        l->id = hear(l->channel, CONNECT_REQUEST, 0).event.id;
        l->e = equip_apart(l->id);
        follow_the_manager(l);
        expect_state(l->e, IBV_QPS_RTR);
        DONE(rdma_accept(l->id, TERMS(.qp_num = l->e->qp->qp_num)));
    }
    hear(l->channel, ESTABLISHED, 0);
    expect_state(l->e, IBV_QPS_RTS);
}

static uint32_t left_in_init(struct link *l) {
    l->e = equip_apart(l->id);
    advance(l->e, IBV_QPS_INIT);
    return l->e->qp->qp_num;
}

PAIR_CASE(the_device_starts_a_queue_pair_of_the_programs_own) {
    struct link *l = routed(RDMA_PS_TCP);
    ON(CLIENT)
        DONE(rdma_connect(l->id, TERMS(.qp_num = left_in_init(l))));
    ON(SERVER) {
        l->id = hear(l->channel, CONNECT_REQUEST, 0).event.id;
        DONE(rdma_accept(l->id, TERMS(.qp_num = left_in_init(l))));
    }
    hear(l->channel, ESTABLISHED, 0);
    introduce(l->e);
    ON(SERVER)
        receive(l->e);
    ON(CLIENT) {
        fill(l->e->buffer, LENGTH, 5);
        perform(l->e, .length = LENGTH);
    }
    ON(SERVER) {
        received(l->e, 0);
        expect_filled(l->e->buffer, LENGTH, 5);
    }
}

PAIR_CASE(send_takes_no_immediate) {
    struct link *l = established(TERMS(), TERMS());
    ON(SERVER)
        receive(l->e);
    // Some drivers leave it to their device.
    ON(CLIENT)
        if (!try_post(l->e, .opcode = IBV_WR_SEND_WITH_IMM))
            CHECK(next_completion(l->e->send_cq).status != IBV_WC_SUCCESS);
}

// Both ends are told, and each has its receive flushed by then.
static void ends_everywhere(struct link *l, int flushed_side) {
    hear(l->channel, DISCONNECTED, 0);
    expect_state(l->e, IBV_QPS_ERR);
    if (side == flushed_side)
        expect(l->e->recv_cq, 7, IBV_WC_WR_FLUSH_ERR);
    meet();
}

static void send_ends_the_connection(int receives) {
    struct link *l = established(TERMS(), TERMS());
    ON(SERVER)
        for (int i = 0; i < receives; i++)
            receive(l->e);
    ON(CLIENT) {
        receive(l->e, .id = 7);
        for (int i = 0; i <= receives; i++)
            post(l->e);
    }
    ends_everywhere(l, CLIENT);
}

PAIR_CASE(send_before_any_receive_ends_the_connection) {
    send_ends_the_connection(0);
}

PAIR_CASE(send_beyond_the_receives_ends_the_connection) {
    send_ends_the_connection(1);
}

PAIR_CASE(receiver_that_is_a_moment_behind_is_waited_for) {
    struct link *l = established(TERMS(.rnr_retry_count = 0), TERMS(.rnr_retry_count = 0));
    ON(SERVER)
        receive(l->e, .id = 1);
    ON(CLIENT) {
        post(l->e, .id = 1);
        post(l->e, .id = 2);
    }
    ON(SERVER) {
        received(l->e, 1);
        receive(l->e, .id = 2);
        received(l->e, 2);
    }
}

PAIR_CASE(disconnecting_flushes_the_peer) {
    struct link *l = established(TERMS(), TERMS());
    ON(SERVER)
        receive(l->e, .id = 7);
    ON(CLIENT)
        DONE(rdma_disconnect(l->id));
    ends_everywhere(l, SERVER);
}

PAIR_CASE(failed_qp_ends_the_connection) {
    struct link *l = established(TERMS(), TERMS());
    ON(SERVER)
        receive(l->e, .id = 7);
    ON(CLIENT)
        expect_failure(l->e, IBV_WC_LOC_PROT_ERR, WRITE, .lkey = ~l->e->mr->lkey);
    ends_everywhere(l, SERVER);
}

PAIR_CASE(destroyed_qp_ends_the_connection) {
    struct link *l = established(TERMS(), TERMS());
    ON(SERVER)
        receive(l->e, .id = 7);
    ON(CLIENT)
        rdma_destroy_qp(l->id);
    hear(l->channel, DISCONNECTED, 0);
    ON(SERVER)
        expect(l->e->recv_cq, 7, IBV_WC_WR_FLUSH_ERR);
}
