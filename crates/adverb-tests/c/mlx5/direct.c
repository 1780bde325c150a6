// Programs that write descriptors and read entries themselves, with no call in between.
#include <infiniband/mlx5dv.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "work.h"

enum { HALF = BUFFER_SIZE / 2, SEGMENT = 16 };

struct completions {
    struct mlx5dv_cq ring;
    uint32_t consumed;
};

struct direct {
    struct end *e;
    struct mlx5dv_qp rings;
    struct completions sent, received;
    uint16_t blocks, receives;
};

static struct direct take_over(struct end *e) {
    struct direct d = {.e = e};
    struct mlx5dv_obj objects = {.qp = {e->qp, &d.rings}, .cq = {e->send_cq, &d.sent.ring}};
    OK(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
    objects.cq.in = e->recv_cq;
    objects.cq.out = &d.received.ring;
    OK(mlx5dv_init_obj(&objects, MLX5DV_OBJ_CQ));
    return d;
}

static void set_count(__be32 *count, uint32_t value) {
    atomic_store((_Atomic __be32 *)count, htobe32(value));
}

// Posts a signaled descriptor that has `size` bytes after its control segment, and returns its
// place.
static uint16_t write_send(struct direct *d, uint8_t opcode, const void *rest, size_t size) {
    uint8_t bytes[256] = {0}, segments = 1 + size / SEGMENT;
    uint16_t place = d->blocks;
    mlx5dv_set_ctrl_seg((void *)bytes, place, opcode, 0, d->e->self.qp_number,
                        MLX5_WQE_CTRL_CQ_UPDATE, segments, 0, 0);
    memcpy(bytes + SEGMENT, rest, size);
    for (int at = 0; at < segments * SEGMENT; at += MLX5_SEND_WQE_BB)
        memcpy((char *)d->rings.sq.buf + d->blocks++ % d->rings.sq.wqe_cnt * MLX5_SEND_WQE_BB,
               bytes + at, MLX5_SEND_WQE_BB);
    set_count(&d->rings.dbrec[MLX5_SND_DBR], d->blocks);
    memcpy(d->rings.bf.reg, bytes, sizeof(uint64_t));
    return place;
}

static void write_receive(struct direct *d) {
    struct mlx5_wqe_data_seg *list =
        (void *)((char *)d->rings.rq.buf + d->receives % d->rings.rq.wqe_cnt * d->rings.rq.stride);
    mlx5dv_set_data_seg(&list[0], HALF, d->e->mr->lkey, d->e->self.buffer + HALF);
    mlx5dv_set_data_seg(&list[1], 0, MLX5_INVALID_LKEY, 0);
    set_count(&d->rings.dbrec[MLX5_RCV_DBR], ++d->receives);
}

// Waits for the next entry, which must be of this kind and for the descriptor at `place`.
static struct mlx5_cqe64 *next_entry(struct completions *cq, uint8_t kind, uint16_t place) {
    char *end = (char *)cq->ring.buf + (cq->consumed % cq->ring.cqe_cnt + 1) * cq->ring.cqe_size;
    struct mlx5_cqe64 *entry = (struct mlx5_cqe64 *)end - 1;
    for (double limit = now() + PATIENCE;; CHECK(now() < limit)) {
        uint8_t state = atomic_load((_Atomic uint8_t *)&entry->op_own);
        if (state >> 4 != MLX5_CQE_INVALID && (state & 1) == cq->consumed / cq->ring.cqe_cnt % 2)
            break;
        sched_yield();
    }
    CHECK_EQ(mlx5dv_get_cqe_opcode(entry), kind);
    CHECK_EQ(be16toh(entry->wqe_counter), place);
    set_count(cq->ring.dbrec, ++cq->consumed);
    return entry;
}

// Each descriptor takes three blocks, so some wrap in the middle of their inline bytes.
CASE(inline_bytes_and_a_buffer_make_one_message) {
    struct direct d = take_over(connected(.depth = 4, .cq_size = 7));
    struct {
        __be32 length;
        uint8_t bytes[124];
        struct mlx5_wqe_data_seg buffer;
    } data = {.length = htobe32(MLX5_INLINE_SEG | sizeof data.bytes)};
    mlx5dv_set_data_seg(&data.buffer, LENGTH, d.e->mr->lkey, d.e->self.buffer);
    for (uint16_t round = 0; round < 40; round++) {
        fill(data.bytes, sizeof data.bytes, round);
        fill(d.e->buffer, LENGTH, round + sizeof data.bytes);
        write_receive(&d);
        next_entry(&d.sent, MLX5_CQE_REQ, write_send(&d, MLX5_OPCODE_SEND, &data, sizeof data));
        struct mlx5_cqe64 *entry = next_entry(&d.received, MLX5_CQE_RESP_SEND, round);
        CHECK_EQ(be32toh(entry->byte_cnt), sizeof data.bytes + LENGTH);
        expect_filled(d.e->buffer + HALF, sizeof data.bytes + LENGTH, round);
    }
}

// A raw packet queue pair that gets its own frames back. InfiniBand has none.
static struct end *sniffer(void) {
    struct end *e = opened(.type = IBV_QPT_RAW_PACKET);
    struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RAW_PACKET,
                                    .send_cq = e->send_cq,
                                    .recv_cq = e->recv_cq,
                                    .cap = {4, 4, 2, 2, 128}};
    struct ibv_qp *qp = ibv_create_qp(e->pd, &init);
    CHECK_EQ(qp ? 0 : errno, is_roce(e) ? 0 : EOPNOTSUPP);
    if (!qp)
        return NULL;
    for (struct ibv_qp_attr to = {.port_num = PORT}; to.qp_state++ < IBV_QPS_RTS;)
        OK(ibv_modify_qp(qp, &to, IBV_QP_STATE | (to.qp_state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
    MADE(ibv_create_flow(qp, &(struct ibv_flow_attr){.type = IBV_FLOW_ATTR_SNIFFER, .port = PORT}));
    return adopt_qp(e, qp);
}

CASE(frames_share_a_descriptor) {
    enum { ENHANCED_MULTI_PACKET_SEND = 0x29 };
    struct end *e = sniffer();
    if (!e)
        return;
    struct mlx5dv_context offered = {0};
    OK(mlx5dv_query_device(e->context, &offered));
    CHECK(offered.flags & MLX5DV_CONTEXT_FLAGS_ENHANCED_MPW);
    struct direct d = take_over(e);
    struct {
        uint8_t offloads[SEGMENT];
        struct mlx5_wqe_data_seg first;
        __be32 length;
        uint8_t second[76];
        struct mlx5_wqe_data_seg third;
    } data = {.length = htobe32(MLX5_INLINE_SEG | sizeof data.second)};
    mlx5dv_set_data_seg(&data.first, 60, e->mr->lkey, e->self.buffer);
    mlx5dv_set_data_seg(&data.third, LENGTH, e->mr->lkey, e->self.buffer);
    const uint32_t lengths[] = {60, sizeof data.second, LENGTH};
    for (uint16_t round = 0, place = 0; round < 10; round++) {
        fill(e->buffer, LENGTH, round);
        for (size_t i = 0; i < COUNT(lengths); i++)
            write_receive(&d);
        next_entry(&d.sent, MLX5_CQE_REQ,
                   write_send(&d, ENHANCED_MULTI_PACKET_SEND, &data, sizeof data));
        for (size_t i = 0; i < COUNT(lengths); i++)
            CHECK_EQ(be32toh(next_entry(&d.received, MLX5_CQE_RESP_SEND, place++)->byte_cnt),
                     lengths[i]);
        expect_filled(e->buffer + HALF, LENGTH, round);
    }
}

CASE(only_connectx_4_needs_a_header_in_the_descriptor) {
    enum { CONNECTX_4 = 0x1013 };
    struct end *e = sniffer();
    if (!e)
        return;
    struct ibv_device_attr device;
    OK(ibv_query_device(e->context, &device));
    struct direct d = take_over(e);
    struct {
        uint8_t offloads[SEGMENT];
        struct mlx5_wqe_data_seg buffer;
    } data = {0};
    mlx5dv_set_data_seg(&data.buffer, LENGTH, e->mr->lkey, e->self.buffer);
    next_entry(&d.sent, device.vendor_part_id == CONNECTX_4 ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ,
               write_send(&d, MLX5_OPCODE_SEND, &data, sizeof data));
}

CASE(frame_starts_in_its_descriptor) {
    struct end *e = sniffer();
    if (!e)
        return;
    struct direct d = take_over(e);
    enum { HEADER = 18 };
    struct {
        struct mlx5_wqe_eth_seg start;
        struct mlx5_wqe_data_seg buffer;
    } data = {.start.inline_hdr_sz = htobe16(HEADER)};
    fill((char *)&data + sizeof data.start - HEADER, HEADER, 0);
    fill(e->buffer, LENGTH, HEADER);
    mlx5dv_set_data_seg(&data.buffer, LENGTH, e->mr->lkey, e->self.buffer);
    write_receive(&d);
    next_entry(&d.sent, MLX5_CQE_REQ, write_send(&d, MLX5_OPCODE_SEND, &data, sizeof data));
    CHECK_EQ(be32toh(next_entry(&d.received, MLX5_CQE_RESP_SEND, 0)->byte_cnt), HEADER + LENGTH);
    expect_filled(e->buffer + HALF, HEADER + LENGTH, 0);
}

static struct direct with_entries_of(uint16_t size, uint32_t qp_flags) {
    struct end *e = opened();
    struct mlx5dv_cq_init_attr sized = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
                                        .cqe_size = size};
    e->recv_cq = ibv_cq_ex_to_cq(
        MADE(mlx5dv_create_cq(e->context, &(struct ibv_cq_init_attr_ex){.cqe = 3}, &sized)));
    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_RC,
                                       .send_cq = e->send_cq,
                                       .recv_cq = e->recv_cq,
                                       .cap = {4, 4, 2, 2, 0},
                                       .comp_mask = IBV_QP_INIT_ATTR_PD,
                                       .pd = e->pd};
    struct mlx5dv_qp_init_attr own = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
                                      .create_flags = qp_flags};
    return take_over(connect_end(adopt_qp(e, MADE(mlx5dv_create_qp(e->context, &init, &own)))));
}

CASE(entry_holds_a_message_that_fits) {
    static const struct {
        uint32_t entry_size, qp_flags, length, held;
    } TRIALS[] = {
        {64, 0, 32, MLX5_INLINE_SCATTER_32},
        {64, 0, 33, 0},
        {128, 0, 32, MLX5_INLINE_SCATTER_32},
        {128, 0, 64, MLX5_INLINE_SCATTER_64},
        {128, 0, 65, 0},
        {64, MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, 8, 0},
    };
    for (size_t i = 0; i < COUNT(TRIALS); i++) {
        struct direct d = with_entries_of(TRIALS[i].entry_size, TRIALS[i].qp_flags);
        CHECK_EQ(d.received.ring.cqe_size, TRIALS[i].entry_size);
        struct mlx5_wqe_data_seg data;
        mlx5dv_set_data_seg(&data, TRIALS[i].length, d.e->mr->lkey, d.e->self.buffer);
        fill(d.e->buffer, LENGTH, i);
        write_receive(&d);
        write_send(&d, MLX5_OPCODE_SEND, &data, sizeof data);
        struct mlx5_cqe64 *entry = next_entry(&d.received, MLX5_CQE_RESP_SEND, 0);
        uint32_t held = entry->op_own & (MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64);
        CHECK_EQ(held, TRIALS[i].held);
        void *message =
            held ? (void *)(entry - (held == MLX5_INLINE_SCATTER_64)) : d.e->buffer + HALF;
        expect_filled(message, TRIALS[i].length, i);
        if (held)
            expect_zeros(d.e->buffer + HALF, TRIALS[i].length);
    }
}

// The buffer stays untouched, so a reader that does not copy the bytes never gets them.
CASE(cqe_alone_holds_a_short_response) {
    struct direct d = take_over(connected(.signal_all = true));
    fill(d.e->buffer, LENGTH, 1);
    struct {
        struct mlx5_wqe_raddr_seg source;
        struct mlx5_wqe_data_seg buffer;
    } read = {.source = {htobe64(d.e->self.buffer), htobe32(d.e->mr->rkey)}};
    for (uint32_t length = 31; length <= 33; length++) {
        mlx5dv_set_data_seg(&read.buffer, length, d.e->mr->lkey, d.e->self.buffer + HALF);
        uint16_t place = write_send(&d, MLX5_OPCODE_RDMA_READ, &read, sizeof read);
        struct mlx5_cqe64 *cqe = next_entry(&d.sent, MLX5_CQE_REQ, place);
        bool held = cqe->op_own & MLX5_INLINE_SCATTER_32;
        CHECK_EQ(held, length <= 32);
        expect_filled(held ? (void *)cqe : d.e->buffer + HALF, length, 1);
        if (held)
            expect_zeros(d.e->buffer + HALF, length);
    }
}

// Descriptors of three blocks alternate with sends of one, so some wrap.
CASE(builder_takes_a_raw_descriptor) {
    struct end *e = opened();
    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_RC,
                                       .send_cq = e->send_cq,
                                       .recv_cq = e->recv_cq,
                                       .cap = {2, 4, 2, 2, 160},
                                       .comp_mask =
                                           IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                       .pd = e->pd,
                                       .send_ops_flags = IBV_QP_EX_WITH_SEND};
    struct mlx5dv_qp_init_attr own = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
                                      .send_ops_flags = MLX5DV_QP_EX_WITH_RAW_WQE};
    e = connect_end(adopt_qp(e, MADE(mlx5dv_create_qp(e->context, &init, &own))));
    struct ibv_qp_ex *builder = MADE(ibv_qp_to_qp_ex(e->qp));
    struct {
        struct mlx5_wqe_ctrl_seg control;
        __be32 length;
        uint8_t bytes[140];
    } raw = {.length = htobe32(MLX5_INLINE_SEG | sizeof raw.bytes)};
    mlx5dv_set_ctrl_seg(&raw.control, 0, MLX5_OPCODE_SEND, 0, e->self.qp_number,
                        MLX5_WQE_CTRL_CQ_UPDATE, sizeof raw / SEGMENT, 0, 0);
    struct ibv_sge room = {e->self.buffer + HALF, HALF, e->mr->lkey};
    for (unsigned round = 0; round < 40; round++) {
        bool is_raw = round % 3;
        struct ibv_recv_wr *refused;
        OK(ibv_post_recv(e->qp, &(struct ibv_recv_wr){.sg_list = &room, .num_sge = 1}, &refused));
        fill(is_raw ? raw.bytes : (uint8_t *)e->buffer, sizeof raw.bytes, round);
        ibv_wr_start(builder);
        builder->wr_id = round;
        builder->wr_flags = IBV_SEND_SIGNALED;
        if (is_raw) {
            mlx5dv_wr_raw_wqe(mlx5dv_qp_ex_from_ibv_qp_ex(builder), &raw);
        } else {
            ibv_wr_send(builder);
            ibv_wr_set_sge(builder, e->mr->lkey, e->self.buffer, sizeof raw.bytes);
        }
        memset(raw.bytes, 0, sizeof raw.bytes);
        OK(ibv_wr_complete(builder));
        struct ibv_wc sent = next_completion(e->send_cq);
        CHECK_EQ(sent.status, IBV_WC_SUCCESS);
        CHECK_EQ(sent.wr_id, round);
        CHECK_EQ(sent.opcode, is_raw ? IBV_WC_DRIVER2 : IBV_WC_SEND);
        CHECK_EQ(next_completion(e->recv_cq).byte_len, sizeof raw.bytes);
        expect_filled(e->buffer + HALF, sizeof raw.bytes, round);
    }
}

// The first arming of a queue is a word of zeros.
CASE(nop_completes_and_answers_an_arming) {
    struct direct d = take_over(connected());
    set_count(&d.sent.ring.dbrec[1], MLX5_CQ_DB_REQ_NOT);
    expect_unreadable(d.e->channel->fd);
    uint16_t place = write_send(&d, MLX5_OPCODE_NOP, "", 0);
    CHECK(is_readable(d.e->channel->fd, PATIENCE));
    CHECK_EQ(be32toh(next_entry(&d.sent, MLX5_CQE_REQ, place)->sop_drop_qpn), d.e->self.qp_number);
    OK(ibv_destroy_qp(d.e->qp));
    OK(ibv_dereg_mr(d.e->mr));
    OK(ibv_dealloc_pd(d.e->pd));
}

CASE(malformed_descriptor_fails) {
    __be32 overlong[4] = {htobe32(MLX5_INLINE_SEG | 13)};
    static const uint8_t OPCODES[] = {MLX5_OPCODE_SEND, MLX5_OPCODE_ATOMIC_FA, MLX5_OPCODE_UMR,
                                      0x7f};
    for (size_t i = 0; i < COUNT(OPCODES); i++) {
        struct direct d = take_over(connected());
        uint16_t place = write_send(&d, OPCODES[i], overlong, sizeof overlong);
        struct mlx5_err_cqe *entry = (void *)next_entry(&d.sent, MLX5_CQE_REQ_ERR, place);
        CHECK_EQ(entry->syndrome, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR);
        expect_state(d.e, IBV_QPS_ERR);
    }
}

CASE(path_keeps_its_priority) {
    struct end *e = introduced();
    struct ibv_ah_attr path = path_to(e, &e->peer);
    path.sl = 5;
    struct mlx5dv_ah described;
    OK(mlx5dv_init_obj(&(struct mlx5dv_obj){.ah = {MADE(ibv_create_ah(e->pd, &path)), &described}},
                       MLX5DV_OBJ_AH));
    CHECK_EQ(described.av->stat_rate_sl, is_roce(e) ? 5 << 1 : 5);
}

CASE(paths_without_a_flow_label_get_their_own_udp_ports) {
    struct end *e = introduced();
    struct ibv_ah_attr path = path_to(e, &e->peer);
    uint16_t ports[8];
    for (size_t i = 0; i < COUNT(ports); i++) {
        struct mlx5dv_ah described;
        struct mlx5dv_obj object = {.ah = {MADE(ibv_create_ah(e->pd, &path)), &described}};
        OK(mlx5dv_init_obj(&object, MLX5DV_OBJ_AH));
        ports[i] = be16toh(described.av->rlid);
        CHECK(is_roce(e) ? ports[i] >= 0xc000 : ports[i] == path.dlid);
    }
    CHECK_EQ(memcmp(ports, ports + 1, sizeof ports - sizeof *ports) != 0, is_roce(e));
}

// Reads the next run of receives as Linux's Ethernet driver does, and returns how many it has. The
// message at each place is that much longer than LENGTH.
static uint32_t decompress(struct completions *cq) {
    uint32_t first = cq->consumed, mask = cq->ring.cqe_cnt - 1;
    struct mlx5_cqe64 *ring = cq->ring.buf, *title = next_entry(cq, MLX5_CQE_RESP_SEND, first);
    if (mlx5dv_get_cqe_format(title) != 3) {
        CHECK_EQ(be32toh(title->byte_cnt), LENGTH + first);
        return 1;
    }
    uint32_t count = be32toh(title->byte_cnt);
    for (uint32_t i = 0; i < count; i++) {
        __be32(*shorts)[2] = (void *)&ring[(first + (i < 8 ? 1 : i / 8 * 8)) & mask];
        CHECK_EQ(be32toh(shorts[i % 8][1]), LENGTH + first + i);
    }
    for (uint32_t i = 0; i < count; i++)
        ring[(first + i) & mask].op_own = MLX5_CQE_INVALID << 4;
    set_count(cq->ring.dbrec, cq->consumed = first + count);
    return count;
}

CASE(receives_that_complete_together_are_compressed) {
    enum { BURST = 20, ROUNDS = 10 };
    // The driver sees no receive complete, so it must have room for them all.
    struct end *e = opened(.depth = BURST * ROUNDS);
    struct mlx5dv_cq_init_attr compressed = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE,
                                             .cqe_comp_res_format = MLX5DV_CQE_RES_FORMAT_HASH};
    e->recv_cq = ibv_cq_ex_to_cq(
        MADE(mlx5dv_create_cq(e->context, &(struct ibv_cq_init_attr_ex){.cqe = 63}, &compressed)));
    connect_end(add_qp(e));
    struct completions cq = {0};
    OK(mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {e->recv_cq, &cq.ring}}, MLX5DV_OBJ_CQ));
    uint32_t longest = 0;
    for (int round = 0; round < ROUNDS; round++) {
        struct ibv_sge sges[BURST];
        struct ibv_send_wr list[BURST], *refused;
        for (int i = 0; i < BURST; i++) {
            receive(e, AT(e, HALF), .length = HALF);
            list[i] = work_request(e, REQUEST(e, .length = LENGTH + cq.consumed + i), &sges[i]);
            list[i].next = i + 1 < BURST ? &list[i + 1] : NULL;
        }
        OK(ibv_post_send(e->qp, list, &refused));
        for (int i = 0; i < BURST; i++)
            sent(e, 0);
        for (uint32_t count, left = BURST; left; left -= count)
            if ((count = decompress(&cq)) > longest)
                longest = count;
    }
    CHECK(longest > 8);
}

CASE(compression_is_accepted) {
    struct end *e = opened();
    struct mlx5dv_context offered = {.comp_mask = MLX5DV_CONTEXT_MASK_CQE_COMPRESION};
    OK(mlx5dv_query_device(e->context, &offered));
    CHECK(offered.flags & MLX5DV_CONTEXT_FLAGS_CQE_V1);
    CHECK(offered.cqe_comp_caps.supported_format & MLX5DV_CQE_RES_FORMAT_HASH);
    struct ibv_cq_init_attr_ex cq = {.cqe = 3};
    struct mlx5dv_cq_init_attr compressed = {MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE,
                                             MLX5DV_CQE_RES_FORMAT_HASH, 0, 0};
    MADE(mlx5dv_create_cq(e->context, &cq, &compressed));
    compressed.cqe_comp_res_format = MLX5DV_CQE_RES_FORMAT_CSUM_STRIDX;
    REFUSED(mlx5dv_create_cq(e->context, &cq, &compressed), EINVAL);

    struct ibv_device *device = e->context->device;
    CHECK(mlx5dv_is_supported(device));
    MADE(mlx5dv_open_device(device, &(struct mlx5dv_context_attr){0}));
}
