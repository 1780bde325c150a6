// Work queues, and the hash that spreads frames over them.
#include <string.h>

#include "station.h"

enum { QUEUES = 16, LOG_TABLE = 11 };

// The key and some vectors of Microsoft's "Verifying the RSS Hash Calculation".
static uint8_t key[40] =
    "\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb"
    "\xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";
static const struct vector {
    const char *source, *destination;
    uint16_t source_port, port;
    uint32_t addresses, with_ports;
} vectors[] = {
    {"66.9.149.187", "161.142.100.80", 2794, 1766, 0x323e8fc2, 0x51ccc178},
    {"24.19.198.95", "12.22.207.184", 12898, 38024, 0xd2d0a5de, 0x5c2b394a},
    {"38.27.205.30", "209.142.163.6", 48228, 2217, 0x82989176, 0xafc7327f},
    {"3ffe:2501:200:1fff::7", "3ffe:2501:200:3::1", 2794, 1766, 0x2cc18cd5, 0x40207d3d},
    {"3ffe:501:8::260:97ff:fe40:efab", "ff02::1", 14230, 4739, 0x0f0c461c, 0xdde51bbf},
};

static int change(struct ibv_wq *wq, enum ibv_wq_state state) {
    return ibv_modify_wq(wq,
                         &(struct ibv_wq_attr){.attr_mask = IBV_WQ_ATTR_STATE, .wq_state = state});
}

static struct ibv_wq *create_wq(struct end *e) {
    struct ibv_wq_init_attr init = {.max_wr = 8, .max_sge = 1, .pd = e->pd, .cq = e->recv_cq};
    struct ibv_wq *wq = MADE(ibv_create_wq(e->context, &init));
    OK(change(wq, IBV_WQS_RDY));
    return wq;
}

static void offer(struct end *e, struct ibv_wq *wq, int slot) {
    struct ibv_sge sge = entry(e, slot * SLOT, SLOT);
    struct ibv_recv_wr *bad, wr = {.wr_id = slot, .sg_list = &sge, .num_sge = 1};
    OK(ibv_post_wq_recv(wq, &wr, &bad));
}

static struct ibv_rwq_ind_table *create_table(struct end *e, struct ibv_wq **queues, int log) {
    return ibv_create_rwq_ind_table(e->context,
                                    &(struct ibv_rwq_ind_table_init_attr){log, queues, 0});
}

static struct ibv_qp *create_rss(struct end *e, struct ibv_rwq_ind_table *table, uint64_t fields,
                                 int key_length) {
    struct ibv_qp_init_attr_ex init = {
        .qp_type = IBV_QPT_RAW_PACKET,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
        .pd = e->pd,
        .rwq_ind_tbl = table,
        .rx_hash_conf = {IBV_RX_HASH_FUNC_TOEPLITZ, key_length, key, fields},
    };
    return ibv_create_qp_ex(e->context, &init);
}

// TCP is hashed with its ports, and UDP without.
PAIR_CASE(frames_go_where_the_published_hashes_say) {
    struct end *e = station(NULL);
    struct ibv_wq *queues[1 << LOG_TABLE];
    ON(RESPONDER) {
        for (int i = 0; i < QUEUES; i++)
            offer(e, queues[i] = create_wq(e), i);
        for (size_t i = QUEUES; i < COUNT(queues); i++)
            queues[i] = queues[i % (QUEUES - 1)];
        struct ibv_rwq_ind_table *table = MADE(create_table(e, queues, LOG_TABLE));
        uint64_t ports = IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP,
                 ipv4 = IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4,
                 ipv6 = IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6;
        struct ibv_qp *four = MADE(create_rss(e, table, ipv4 | ports, sizeof key)),
                      *six = MADE(create_rss(e, table, ipv6 | ports, sizeof key));
        steer(four, RULE(), SPEC(ipv4, IPV4));
        steer(six, RULE(), SPEC(ipv6, IPV6));
    }
    for (size_t i = 0; i < 2 * COUNT(vectors); i++) {
        const struct vector *v = &vectors[i / 2];
        struct packet packet = PACKET(.source = v->source, .destination = v->destination,
                                      .source_port = v->source_port, .port = v->port,
                                      .protocol = i % 2 ? IPPROTO_TCP : IPPROTO_UDP);
        ON(REQUESTER)
            send_packet(e, packet, 0);
        ON(RESPONDER) {
            int entry = (i % 2 ? v->with_ports : v->addresses) % COUNT(queues);
            int chosen = entry < QUEUES ? entry : entry % (QUEUES - 1);
            CHECK_EQ(await_packet(e, packet).wr_id, chosen);
            offer(e, queues[chosen], chosen);
        }
    }
}

CASE(a_work_queue_flushes_and_starts_again) {
    struct end *e = opened();
    struct ibv_wq *wq = create_wq(e);
    offer(e, wq, 3);
    OK(change(wq, IBV_WQS_ERR));
    CHECK_EQ(wq->state, IBV_WQS_ERR);
    expect(e->recv_cq, 3, IBV_WC_WR_FLUSH_ERR);
    CHECK_EQ(change(wq, IBV_WQS_RDY), EINVAL);
    OK(change(wq, IBV_WQS_RESET));
    OK(change(wq, IBV_WQS_RDY));
}

CASE(each_object_holds_those_beneath_it) {
    struct end *e = opened();
    struct ibv_wq *wq = create_wq(e);
    struct ibv_rwq_ind_table *table = MADE(create_table(e, (struct ibv_wq *[]){wq, wq}, 1));
    struct ibv_qp *qp = MADE(create_rss(e, table, IBV_RX_HASH_SRC_IPV4, sizeof key));
    struct ibv_flow *flow = steer(qp, RULE(), SPEC(eth, ETH));
    CHECK_EQ(ibv_destroy_qp(qp), EBUSY);
    OK(ibv_destroy_flow(flow));
    CHECK_EQ(ibv_destroy_rwq_ind_table(table), EBUSY);
    OK(ibv_destroy_qp(qp));
    CHECK_EQ(ibv_destroy_wq(wq), EBUSY);
    OK(ibv_destroy_rwq_ind_table(table));
    CHECK_EQ(ibv_destroy_cq(e->recv_cq), EBUSY);
    OK(ibv_destroy_wq(wq));
    OK(ibv_destroy_cq(e->recv_cq));
}

CASE(nothing_can_be_posted_to_an_rss_qp) {
    struct end *e = opened();
    struct ibv_rwq_ind_table *table = MADE(create_table(e, (struct ibv_wq *[]){create_wq(e)}, 0));
    adopt_qp(e, MADE(create_rss(e, table, 0, sizeof key)));
    CHECK_EQ(try_post(e), EINVAL);
    CHECK_EQ(try_receive(e), EINVAL);
}

CASE(closing_the_device_takes_everything) {
    struct end *e = opened();
    while_waiting(NULL, NULL);
    struct ibv_rwq_ind_table *table = MADE(create_table(e, (struct ibv_wq *[]){create_wq(e)}, 0));
    steer(create_rss(e, table, 0, sizeof key), RULE(), SPEC(eth, ETH));
    OK(ibv_close_device(e->context));
}

CASE(bad_hashes_are_refused) {
    struct end *e = opened();
    struct ibv_rwq_ind_table *table = MADE(create_table(e, (struct ibv_wq *[]){create_wq(e)}, 0));
    REFUSED(create_rss(e, table, IBV_RX_HASH_SRC_IPV4, sizeof key - 1), EINVAL);
    REFUSED(create_rss(e, table, IBV_RX_HASH_IPSEC_SPI, sizeof key), EOPNOTSUPP);
    // Linux's mlx5 driver wants a hash to choose among several entries.
    struct ibv_wq *wq = create_wq(e);
    table = MADE(create_table(e, (struct ibv_wq *[]){wq, wq}, 1));
    bool is_mlx5 = !strncmp(ibv_get_device_name(e->context->device), "mlx5", 4);
    CHECK_EQ(create_rss(e, table, 0, sizeof key) ? 0 : errno, is_mlx5 ? EINVAL : 0);
}
