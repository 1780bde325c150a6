#include "station.h"

#include <stdlib.h>
#include <string.h>

static uint8_t *put(uint8_t *at, uint32_t value, int bytes) {
    while (bytes--)
        *at++ = value >> 8 * bytes;
    return at;
}

static uint32_t sum(const uint8_t *bytes, size_t count) {
    uint32_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += bytes[i] << (i % 2 ? 0 : 8);
    return total;
}

static void put_checksum(uint8_t *at, uint32_t total) {
    while (total >> 16)
        total = (total & 0xffff) + (total >> 16);
    put(at, ~total, 2);
}

// These return the end of the header.

static uint8_t *put_link(uint8_t *at, const struct packet *p, bool is_ipv6) {
    at = put(put(at, p->mac << 8, 2), 2, 4);
    at = put(put(at, 2 << 8, 2), 1, 4);
    if (p->vlan)
        at = put(put(at, 0x8100, 2), p->vlan, 2);
    return put(at, is_ipv6 ? 0x86dd : 0x800, 2);
}

static uint8_t *put_ip(uint8_t *ip, const struct packet *p, bool is_ipv6, size_t payload) {
    int family = is_ipv6 ? AF_INET6 : AF_INET, size = is_ipv6 ? 16 : 4;
    uint8_t *at = is_ipv6 ? put(put(ip, 6 << 28, 4), payload << 16 | p->protocol << 8 | 64, 4)
                          : put(put(put(ip, 0x4500 << 16 | (20 + payload), 4), p->id << 16, 4),
                                64 << 24 | p->protocol << 16, 4);
    require(inet_pton(family, p->source, at) && inet_pton(family, p->destination, at + size),
            "the addresses are valid");
    if (!is_ipv6 && !p->unsummed)
        put_checksum(ip + 10, sum(ip, 20));
    return at + 2 * size;
}

size_t build(void *frame, struct packet p) {
    bool is_ipv6 = strchr(p.source, ':'), is_tcp = p.protocol == IPPROTO_TCP;
    size_t header = is_tcp ? 20 : 8, length = header + p.length, addresses = is_ipv6 ? 32 : 8;
    uint8_t *start = put_ip(put_link(frame, &p, is_ipv6), &p, is_ipv6, length);
    uint8_t *at = put(put(memset(start, 0, header), p.source_port, 2), p.port, 2);
    if (is_tcp)
        put(put(at, p.sequence, 4) + 4, 5 << 12 | p.tcp_flags, 2);
    else
        put(at, length, 2);
    fill(start + header, p.length, p.seed);
    if (!p.unsummed)
        put_checksum(start + (is_tcp ? 16 : 6),
                     p.protocol + length + sum(start - addresses, addresses + length));
    return start + length - (uint8_t *)frame;
}

static struct end *make_station(const struct end *other, uint32_t flags) {
    struct options options = OPTIONS(.type = IBV_QPT_RAW_PACKET);
    struct end *e = other ? copy_end(other, options) : open_end(options);
    struct ibv_cq_init_attr_ex tagged = {
        .cqe = options.cq_size,
        .wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_FLOW_TAG | IBV_WC_EX_WITH_CVLAN};
    e->recv_cq = ibv_cq_ex_to_cq(require_made(ibv_create_cq_ex(e->context, &tagged), "a CQ"));
    e->buffer = require_made(calloc(1, BUFFER_SIZE), "a buffer");
    e->mr =
        require_made(ibv_reg_mr(e->pd, e->buffer, BUFFER_SIZE, IBV_ACCESS_LOCAL_WRITE), "an MR");
    e->self.buffer = (uintptr_t)e->buffer;
    struct ibv_qp_init_attr_ex init = {
        .qp_type = options.type,
        .send_cq = e->send_cq,
        .recv_cq = e->recv_cq,
        .cap = {options.depth, options.depth, options.sges, options.sges, options.inline_size},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
                     IBV_QP_INIT_ATTR_MAX_TSO_HEADER | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = e->pd,
        .create_flags = flags,
        .max_tso_header = MAX_HEADER,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_TSO,
    };
    enter(adopt_qp(e, require_made(ibv_create_qp_ex(e->context, &init), "a raw packet QP")),
          IBV_QPS_INIT);
    for (int slot = 0; slot < SLOTS; slot++)
        require_equal(try_receive(e, .id = slot, AT(e, slot * SLOT), .length = SLOT), 0,
                      "a receive");
    return e;
}

struct end *early_station(const struct end *other) {
    return make_station(other, 0);
}

struct end *station(const struct end *other) {
    return flagged_station(other, 0);
}

struct end *flagged_station(const struct end *other, uint32_t flags) {
    struct end *e = make_station(other, flags);
    enter(e, IBV_QPS_RTR);
    enter(e, IBV_QPS_RTS);
    return e;
}

void enter(struct end *e, enum ibv_qp_state state) {
    struct ibv_qp_attr attr = {.qp_state = state, .port_num = PORT};
    int mask = IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0);
    require_equal(ibv_modify_qp(e->qp, &attr, mask), 0, "ibv_modify_qp");
}

void send_packet(struct end *e, struct packet packet, unsigned flags) {
    perform_request(e, REQUEST(e, AT(e, OUTBOX), .length = build(e->buffer + OUTBOX, packet),
                               .flags = IBV_SEND_SIGNALED | flags));
}

struct ibv_wc await_packet(struct end *e, struct packet packet) {
    uint8_t expected[SLOT] = {0};
    size_t length = build(expected, packet);
    struct ibv_wc wc = next_completion(e->recv_cq);
    require_equal(wc.status, IBV_WC_SUCCESS, "the status");
    require_equal(wc.opcode, IBV_WC_RECV, "the opcode");
    require_equal(wc.byte_len, length < 60 ? 60 : length, "the frame's length");
    require(!memcmp(e->buffer + wc.wr_id * SLOT, expected, wc.byte_len), "the frame is right");
    return wc;
}

struct ibv_flow *create_flow(struct ibv_qp *qp, struct ibv_flow_attr attr, const void **specs) {
    _Alignas(8) uint8_t bytes[512];
    for (attr.size = sizeof attr; *specs; specs++, attr.num_of_specs++) {
        uint16_t size = ((const struct ibv_flow_spec_action_drop *)*specs)->size;
        memcpy(bytes + attr.size, *specs, size);
        attr.size += size;
    }
    return ibv_create_flow(qp, memcpy(bytes, &attr, sizeof attr));
}
