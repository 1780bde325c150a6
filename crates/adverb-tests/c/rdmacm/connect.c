// Making, refusing and ending connections.
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "link.h"

enum { REQUEST_ROOM = 56, RESPONSE_ROOM = 196, REJECTION_ROOM = 148 };

static void expect_private_data(const struct news *news, size_t sent, size_t room) {
    CHECK_EQ(news->event.param.conn.private_data_len, room);
    expect_filled(news->private_data, sent, 1);
    expect_zeros(news->private_data + sent, room - sent);
}

static struct rdma_conn_param *carrying(uint8_t length) {
    uint8_t *bytes = MADE(malloc(UINT8_MAX));
    struct rdma_conn_param *terms = MADE(malloc(sizeof *terms));
    fill(bytes, UINT8_MAX, 1);
    *terms = *TERMS(.private_data = bytes, .private_data_len = length);
    return terms;
}

PAIR_CASE(each_end_knows_the_others_address) {
    struct link *l = established(NULL, NULL);
    CHECK_EQ(swap(rdma_get_src_port(l->id)), rdma_get_dst_port(l->id));
    CHECK_EQ(l->id->route.addr.dst_sin.sin_addr.s_addr, l->service.sin_addr.s_addr);
    CHECK_EQ(l->id->route.num_paths, 1);
    CHECK_EQ(l->id->route.path_rec->mtu, query(l->e).path_mtu);
    CHECK_EQ(l->heard.event.param.conn.qp_num, l->e->peer.qp_number);
    CHECK(l->heard.event.listen_id == l->listener);
}

PAIR_CASE(private_data_is_padded) {
    struct link *l = established(carrying(5), carrying(7));
    ON(SERVER)
        expect_private_data(&l->heard, 5, REQUEST_ROOM);
    ON(CLIENT)
        expect_private_data(&l->heard, 7, RESPONSE_ROOM);
}

PAIR_CASE(private_data_fills_its_room) {
    struct link *l = established(carrying(REQUEST_ROOM), carrying(RESPONSE_ROOM));
    size_t room = side == SERVER ? REQUEST_ROOM : RESPONSE_ROOM;
    expect_private_data(&l->heard, room, room);
}

PAIR_CASE(too_much_private_data_is_refused) {
    struct link *l = requested(NULL);
    ON(CLIENT) {
        struct rdma_cm_id *id = routed_id(l->channel, RDMA_PS_TCP, l->service);
        FAILS(rdma_connect(id, carrying(REQUEST_ROOM + 1)), EINVAL);
    }
    ON(SERVER) {
        FAILS(rdma_reject(l->id, carrying(0)->private_data, REJECTION_ROOM + 1), EINVAL);
        FAILS(rdma_accept(l->id, carrying(RESPONSE_ROOM + 1)), EINVAL);
    }
}

PAIR_CASE(a_rejection_carries_its_data_and_flushes) {
    struct link *l = requested(NULL);
    ON(CLIENT)
        receive(l->e, .id = 1);
    ON(SERVER)
        DONE(rdma_reject(l->id, carrying(0)->private_data, REJECTION_ROOM));
    ON(CLIENT) {
        struct news news = hear(l->channel, REJECTED, REJECTED_BY_PROGRAM);
        expect_private_data(&news, REJECTION_ROOM, REJECTION_ROOM);
        expect(l->e->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
    }
}

PAIR_CASE(no_listener) {
    struct link *l = routed(RDMA_PS_TCP);
    ON(SERVER) {
        DONE(rdma_destroy_id(l->listener));
        rdma_destroy_event_channel(l->channel);
    }
    ON(CLIENT) {
        DONE(rdma_connect(l->id, TERMS()));
        hear(l->channel, REJECTED, REJECTED_NO_LISTENER);
    }
}

PAIR_CASE(a_client_that_gives_up_rejects) {
    struct link *l = requested(TERMS());
    ON(CLIENT) {
        rdma_destroy_qp(l->id);
        DONE(rdma_destroy_id(l->id));
    }
    ON(SERVER) {
        // Linux reports no event for a request that has not been accepted.
        struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR};
        for (double deadline = now() + PATIENCE; !rdma_init_qp_attr(l->id, &attr, &(int){0});)
            CHECK(now() < deadline && !usleep(1000));
        FAILS(rdma_accept(l->id, TERMS()), EINVAL);
    }
}

PAIR_CASE(unseen_requests_die_with_their_listener) {
    struct link *l = routed(RDMA_PS_TCP);
    ON(CLIENT)
        DONE(rdma_connect(l->id, TERMS()));
    ON(SERVER) {
        CHECK(is_readable(l->channel->fd, PATIENCE));
        DONE(rdma_destroy_id(l->listener));
        expect_unreadable(l->channel->fd);
    }
    ON(CLIENT)
        hear(l->channel, REJECTED, rejection(l, REJECTED_BY_PROGRAM));
}

PAIR_CASE(read_limits_appear_swapped_and_are_served) {
    enum { READS = 16 };
    struct link *l = established(TERMS(.initiator_depth = READS, .responder_resources = 2), NULL);
    struct rdma_conn_param *seen = &l->heard.event.param.conn;
    CHECK_EQ(seen->responder_resources, side == SERVER ? READS : 2);
    CHECK_EQ(seen->initiator_depth, side == SERVER ? 2 : READS);
    ON(SERVER)
        fill(l->e->buffer, READS * LENGTH, 3);
    ON(CLIENT) {
        CHECK_EQ(query(l->e).max_rd_atomic, READS);
        for (int i = 0; i < READS; i++)
            post(l->e, READ, .id = i, AT(l->e, i * LENGTH),
                 .remote = l->e->peer.buffer + i * LENGTH);
        for (int i = 0; i < READS; i++)
            sent(l->e, i);
        expect_filled(l->e->buffer, READS * LENGTH, 3);
    }
}

PAIR_CASE(rnr_retry_count_governs_the_peer) {
    struct link *l = established(TERMS(), TERMS(.rnr_retry_count = 0));
    CHECK_EQ(query(l->e).rnr_retry, side == SERVER ? RNR_FOREVER : 0);
    ON(SERVER)
        post(l->e, .id = 1);
    ON(CLIENT) {
        expect_nothing(l->e->recv_cq);
        receive(l->e, .id = 2);
        received(l->e, 2);
        expect_failure(l->e, IBV_WC_RNR_RETRY_EXC_ERR);
    }
}

PAIR_CASE(disconnecting_tells_both_and_flushes) {
    struct link *l = established(NULL, NULL);
    receive(l->e, .id = 1);
    ON(CLIENT)
        DONE(rdma_disconnect(l->id));
    ON(SERVER) {
        hear(l->channel, DISCONNECTED, 0);
        DONE(rdma_disconnect(l->id));
    }
    ON(CLIENT)
        hear(l->channel, DISCONNECTED, 0);
    expect(l->e->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
    hear(l->channel, TIMEWAIT_EXIT, 0);
}

PAIR_CASE(the_last_message_comes_before_the_disconnection) {
    struct link *l = established(NULL, NULL);
    ON(SERVER)
        receive(l->e, .id = 1);
    if (side == CLIENT) {
        perform(l->e);
        DONE(rdma_disconnect(l->id));
    }
    hear(l->channel, DISCONNECTED, 0);
    DONE(rdma_disconnect(l->id));
    ON(SERVER)
        received(l->e, 1);
}

PAIR_CASE(a_peers_death_disconnects) {
    struct link *l = established(NULL, NULL);
    if (side == SERVER)
        die();
    hear(l->channel, DISCONNECTED, 0);
}

PAIR_CASE(a_servers_death_rejects) {
    struct link *l = requested(NULL);
    if (side == SERVER)
        die();
    hear(l->channel, REJECTED, rejection(l, REJECTED_BY_PROGRAM));
}

static void move_as_told(struct link *l, enum ibv_qp_state state) {
    struct ibv_qp_attr attr = {.qp_state = state};
    int mask;
    DONE(rdma_init_qp_attr(l->id, &attr, &mask));
    OK(ibv_modify_qp(l->e->qp, &attr, mask));
}

static void start_as_told(struct link *l) {
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        move_as_told(l, state);
}

PAIR_CASE(the_program_may_move_its_own_queue_pair) {
    struct link *l = routed(RDMA_PS_TCP);
    struct ibv_ece ece = {.vendor_id = 0x123456, .options = 7};
    ON(CLIENT) {
        l->e = equip_apart(l->id);
        FAILS(rdma_connect(l->id, NULL), EINVAL);
        DONE(rdma_set_local_ece(l->id, &ece));
        DONE(rdma_connect(l->id, TERMS(.qp_num = l->e->qp->qp_num)));
    }
    ON(SERVER) {
        l->id = hear(l->channel, CONNECT_REQUEST, 0).event.id;
        struct ibv_ece seen;
        DONE(rdma_get_remote_ece(l->id, &seen));
        CHECK(memcmp(&seen, &ece, sizeof ece) == 0);
        l->e = equip_apart(l->id);
        start_as_told(l);
        DONE(rdma_accept(l->id, TERMS(.qp_num = l->e->qp->qp_num)));
    }
    introduce(l->e);
    ON(CLIENT) {
        hear(l->channel, CONNECT_RESPONSE, 0);
        start_as_told(l);
        fill(l->e->buffer, LENGTH, 5);
        perform(l->e, WRITE);
        DONE(rdma_establish(l->id));
    }
    ON(SERVER) {
        hear(l->channel, ESTABLISHED, 0);
        expect_filled(l->e->buffer, LENGTH, 5);
        FAILS(rdma_notify(l->id, IBV_EVENT_COMM_EST), EISCONN);
    }
}

PAIR_CASE(requests_beyond_the_backlog_are_not_lost) {
    enum { CLIENTS = 3 };
    struct link *l = routed(RDMA_PS_TCP);
    struct rdma_cm_id *ids[CLIENTS];
    ON(CLIENT) {
        for (int i = 0; i < CLIENTS; i++)
            ids[i] = routed_id(l->channel, RDMA_PS_TCP, l->service);
        for (int i = 0; i < CLIENTS; i++)
            DONE(rdma_connect(ids[i], TERMS(.qp_num = 100 + i)));
    }
    ON(SERVER) {
        for (int i = 0; i < CLIENTS; i++)
            hear(l->channel, CONNECT_REQUEST, 0);
    }
}

// They are more than the socket between two processes holds.
PAIR_CASE(requests_to_a_stopped_server_are_not_lost) {
    enum { CLIENTS = 1000 };
    struct link *l = routed(RDMA_PS_TCP);
    pid_t peer = swap(getpid());
    ON(SERVER) {
        DONE(rdma_destroy_id(l->listener));
        l->listener = new_id(l->channel, RDMA_PS_TCP);
        DONE(rdma_bind_addr(l->listener, ADDRESS(l->service)));
        DONE(rdma_listen(l->listener, CLIENTS + 1));
    }
    ON(CLIENT)
        DONE(rdma_connect(l->id, TERMS(.qp_num = 99)));
    ON(SERVER)
        hear(l->channel, CONNECT_REQUEST, 0);
    ON(CLIENT) {
        OK(kill(peer, SIGSTOP));
        for (int i = 0; i < CLIENTS; i++)
            DONE(rdma_connect(routed_id(l->channel, RDMA_PS_TCP, l->service),
                              TERMS(.qp_num = 100 + i)));
        OK(kill(peer, SIGCONT));
    }
    ON(SERVER) {
        for (int i = 0; i < CLIENTS; i++)
            hear(l->channel, CONNECT_REQUEST, 0);
    }
}

PAIR_CASE(read_depths_of_zero_allow_no_read) {
    struct link *l = established(TERMS(), TERMS());
    ON(CLIENT)
        expect_failure(l->e, IBV_WC_REM_INV_REQ_ERR, READ);
}
