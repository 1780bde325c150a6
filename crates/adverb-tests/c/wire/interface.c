// A port follows its interface, which is eth0 on each of two hosts.
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "work.h"

// An interface that goes down also loses addresses.
static void expect_amid_gid_changes(struct end *e, enum ibv_event_type type) {
    struct ibv_async_event event;
    do {
        CHECK(is_readable(e->context->async_fd, PATIENCE));
        OK(ibv_get_async_event(e->context, &event));
        ibv_ack_async_event(&event);
        CHECK_EQ(event.element.port_num, PORT);
    } while (event.event_type != type && event.event_type == IBV_EVENT_GID_CHANGE);
    CHECK_EQ(event.event_type, type);
    OK(ibv_query_port(e->context, PORT, &e->port));
}

static int index_of(const struct end *e, const char *address) {
    union ibv_gid wanted, gid;
    CHECK_EQ(inet_pton(AF_INET6, address, wanted.raw), 1);
    for (int index = 0; index < e->port.gid_tbl_len; index++)
        if (!ibv_query_gid(e->context, PORT, index, &gid) && !memcmp(&gid, &wanted, sizeof gid))
            return index;
    return -1;
}

CASE(addresses_come_and_go) {
    struct end *e = opened();
    OK(system("ip address add 192.0.2.9/24 dev eth0 label eth0:1"));
    expect_event(e, IBV_EVENT_GID_CHANGE);
    e->gid_index = index_of(e, "::ffff:192.0.2.9");
    CHECK_EQ(e->gid_index, 3);
    CHECK_EQ(index_of(e, "2001:db8::1"), 2);
    struct ibv_ah_attr path = path_to(e, &(struct address){.gid = e->self.gid});
    OK(ibv_destroy_ah(MADE(ibv_create_ah(e->pd, &path))));

    OK(system("ip address delete 192.0.2.9/24 dev eth0"));
    expect_event(e, IBV_EVENT_GID_CHANGE);
    CHECK_EQ(index_of(e, "::ffff:192.0.2.9"), -1);
    CHECK_EQ(ibv_query_gid_ex(e->context, PORT, 3, &(struct ibv_gid_entry){0}, 0), ENODATA);
    REFUSED(ibv_create_ah(e->pd, &path), ENODATA);
}

CASE(the_mtu_leaves_96_bytes_for_headers) {
    struct end *e = opened();
    OK(system("ip link set eth0 mtu 2143"));
    OK(ibv_query_port(e->context, PORT, &e->port));
    CHECK_EQ(e->port.active_mtu, IBV_MTU_1024);
    OK(system("ip link set eth0 mtu 2144"));
    OK(ibv_query_port(e->context, PORT, &e->port));
    CHECK_EQ(e->port.active_mtu, IBV_MTU_2048);
    OK(system("ip link set eth0 mtu 1500"));
}

PAIR_CASE(a_connection_outlasts_a_short_outage) {
    enum { POLLING = 2, DISABLED = 3 };
    struct end *e = connected(.timeout = 20);
    ON(RESPONDER)
        OK(system("ip link set eth0 down"));
    // The other end of the cable loses its carrier.
    expect_amid_gid_changes(e, IBV_EVENT_PORT_ERR);
    CHECK_EQ(e->port.state, IBV_PORT_DOWN);
    CHECK_EQ(e->port.phys_state, side == RESPONDER ? DISABLED : POLLING);
    ON(REQUESTER)
        post(e, WRITE);
    ON(RESPONDER)
        OK(system("ip link set eth0 up"));
    expect_amid_gid_changes(e, IBV_EVENT_PORT_ACTIVE);
    CHECK_EQ(e->port.state, IBV_PORT_ACTIVE);
    ON(REQUESTER)
        sent(e, 0);
}
