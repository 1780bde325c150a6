// Datagram services and multicast groups.
#include <arpa/inet.h>

#include "link.h"

enum { UNREACHABLE_NO_LISTENER = 1, UNREACHABLE_REJECTED = 2 };

static void aim(struct end *e, struct rdma_ud_param *at) {
    e->ah = MADE(ibv_create_ah(e->pd, &at->ah_attr));
    e->peer.qp_number = at->qp_num;
    CHECK_EQ(at->qkey, RDMA_UDP_QKEY);
}

PAIR_CASE(a_lookup_finds_the_queue_pair) {
    struct link *l = routed(RDMA_PS_UDP);
    ON(CLIENT) {
        l->e = equip(l->id);
        DONE(rdma_connect(l->id, TERMS(.private_data = "ask", .private_data_len = 3)));
    }
    ON(SERVER) {
        l->heard = hear(l->channel, CONNECT_REQUEST, 0);
        CHECK_EQ(l->heard.event.param.ud.private_data_len, 180);
        l->e = equip(l->heard.event.id);
        receive(l->e, .id = 1, .length = GRH_SIZE + LENGTH);
        DONE(rdma_accept(l->heard.event.id, NULL));
    }
    ON(CLIENT) {
        l->heard = hear(l->channel, ESTABLISHED, 0);
        CHECK_EQ(l->heard.event.param.ud.private_data_len, 136);
        aim(l->e, &l->heard.event.param.ud);
        fill(l->e->buffer, LENGTH, 2);
        perform(l->e, .qkey = RDMA_UDP_QKEY);
    }
    ON(SERVER) {
        received(l->e, 1);
        expect_filled(l->e->buffer + GRH_SIZE, LENGTH, 2);
    }
}

PAIR_CASE(a_refused_lookup_is_unreachable) {
    struct link *l = routed(RDMA_PS_UDP);
    ON(CLIENT)
        DONE(rdma_connect(l->id, TERMS()));
    ON(SERVER) {
        DONE(rdma_reject(hear(l->channel, CONNECT_REQUEST, 0).event.id, NULL, 0));
        DONE(rdma_destroy_id(l->listener));
    }
    ON(CLIENT) {
        hear(l->channel, UNREACHABLE, UNREACHABLE_REJECTED);
        DONE(rdma_connect(routed_id(l->channel, RDMA_PS_UDP, l->service), TERMS()));
        hear(l->channel, UNREACHABLE, UNREACHABLE_NO_LISTENER);
    }
}

PAIR_CASE(members_receive_until_they_leave) {
    struct rdma_cm_id *id = new_id(MADE(rdma_create_event_channel()), RDMA_PS_UDP);
    struct sockaddr_in own = local_address();
    struct sockaddr_in group = {.sin_family = AF_INET, .sin_addr = {inet_addr("239.1.2.3")}};
    DONE(rdma_resolve_addr(id, ADDRESS(own), ADDRESS(group), TIMEOUT_MS));
    hear(id->channel, ADDR_RESOLVED, 0);
    struct end *e = equip(id);
    struct rdma_cm_join_mc_attr_ex join = {
        RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
        side == CLIENT ? RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER : RDMA_MC_JOIN_FLAG_FULLMEMBER,
        ADDRESS(group)};
    DONE(rdma_join_multicast_ex(id, &join, e));
    struct news joined = hear(id->channel, MULTICAST_JOIN, 0);
    CHECK(joined.event.id == id && joined.event.param.ud.private_data == e);
    aim(e, &joined.event.param.ud);
    receive(e, .id = 1, .length = GRH_SIZE + LENGTH);
    receive(e, .id = 2, .length = GRH_SIZE + LENGTH);
    meet();
    ON(CLIENT)
        perform(e, .qkey = RDMA_UDP_QKEY);
    ON(SERVER) {
        received(e, 1);
        DONE(rdma_leave_multicast(id, ADDRESS(group)));
        FAILS(rdma_leave_multicast(id, ADDRESS(group)), EADDRNOTAVAIL);
    }
    ON(CLIENT)
        perform(e, .qkey = RDMA_UDP_QKEY);
    expect_nothing(e->recv_cq);
}
