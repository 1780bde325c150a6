// GID tables on RoCE, without --net. The cases make network namespaces, so they need to be root.
#include <arpa/inet.h>
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "work.h"

// Gives this side a network namespace with an address of its own, and returns that as a GID.
static union ibv_gid enter_container(void) {
    char command[200];
    snprintf(command, sizeof command,
             "ip link add e0 type veth peer name e1 && ip address add 192.0.2.%d/24 dev e0 && "
             "ip link set e0 up && ip link set lo up",
             1 + side);
    OK(unshare(CLONE_NEWNET));
    OK(system(command));
    return (union ibv_gid){.raw = {[10] = 0xff, 0xff, 192, 0, 2, 1 + side}};
}

// Makes the end send from the last entry that has `gid`, and returns that.
static struct ibv_gid_entry use_gid(struct end *e, union ibv_gid gid) {
    struct ibv_gid_entry table[16];
    ssize_t count = ibv_query_gid_table(e->context, table, COUNT(table), 0);
    while (--count >= 0 && memcmp(&table[count].gid, &gid, sizeof gid)) {
    }
    CHECK(count >= 0);
    e->gid_index = table[count].gid_index;
    e->self.gid = gid;
    return table[count];
}

PAIR_CASE(containers_reach_each_other_by_their_own_addresses) {
    union ibv_gid own = enter_container();
    struct end *e = opened();
    struct ibv_gid_entry entry = use_gid(e, own);
    CHECK_EQ(entry.gid_type, IBV_GID_TYPE_ROCE_V2);
    CHECK_EQ(entry.ndev_ifindex, if_nametoindex("e0"));
    connect_end(add_qp(e));
    ON(REQUESTER) {
        fill(e->buffer, LENGTH, 1);
        perform(e, WRITE);
    }
    ON(RESPONDER)
        expect_filled(e->buffer, LENGTH, 1);
}

CASE(empty_entry_is_zero_and_starts_no_path) {
    struct end *e = opened();
    union ibv_gid gid;
    e->gid_index = e->port.gid_tbl_len - 1;
    OK(ibv_query_gid(e->context, PORT, e->gid_index, &gid));
    expect_zeros(&gid, sizeof gid);
    struct ibv_gid_entry entry;
    CHECK_EQ(ibv_query_gid_ex(e->context, PORT, e->gid_index, &entry, 0), ENODATA);
    struct ibv_ah_attr path = path_to(e, &e->self);
    REFUSED(ibv_create_ah(e->pd, &path), ENODATA);
}

CASE(reply_to_a_datagram_keeps_its_version_of_roce) {
    struct end *e = connected(.type = IBV_QPT_UD);
    struct ibv_gid_entry entry;
    for (int index = 0; !ibv_query_gid_ex(e->context, PORT, index, &entry, 0); index++) {
        e->gid_index = index;
        struct ibv_ah_attr path = path_to(e, &(struct address){.gid = entry.gid}), back;
        e->ah = MADE(ibv_create_ah(e->pd, &path));
        receive(e, .length = GRH_SIZE + LENGTH);
        perform(e, AT(e, 1000));
        struct ibv_wc wc = received(e, 0);
        OK(ibv_init_ah_from_wc(e->context, PORT, &wc, (struct ibv_grh *)e->buffer, &back));
        CHECK_EQ(back.grh.sgid_index, index);
    }
    CHECK(e->gid_index >= 2);
}
