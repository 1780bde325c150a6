// What every EFA driver does on the model.
#include <sys/mman.h>
#include <unistd.h>

#include "efa.h"

PAIR_CASE(srd_names_its_sender_by_address_number) {
    struct end *e = connected(EFA);
    struct efadv_ah_attr known;
    OK(efadv_query_ah(e->ah, &known, sizeof known));
    ON(RESPONDER)
        receive(e, .id = 1);
    ON(REQUESTER) {
        fill(e->buffer, LENGTH, 3);
        perform(e, .opcode = IBV_WR_SEND_WITH_IMM, .immediate = 0x01020304);
    }
    ON(RESPONDER) {
        struct ibv_wc wc = received(e, 1);
        CHECK_EQ(wc.byte_len, LENGTH);
        CHECK_EQ(wc.wc_flags, IBV_WC_WITH_IMM);
        CHECK_EQ(wc.imm_data, 0x01020304);
        CHECK_EQ(wc.src_qp, e->peer.qp_number);
        CHECK_EQ(wc.slid, known.ahn);
        expect_filled(e->buffer, LENGTH, 3);
    }
}

PAIR_CASE(ud_leaves_room_for_a_route_header_and_flags_none) {
    struct end *e = connected(EFA, .type = IBV_QPT_UD);
    ON(RESPONDER)
        receive(e, .length = GRH_SIZE + LENGTH);
    ON(REQUESTER) {
        fill(e->buffer, LENGTH, 3);
        perform(e);
    }
    ON(RESPONDER) {
        struct ibv_wc wc = received(e, 0);
        CHECK_EQ(wc.byte_len, GRH_SIZE + LENGTH);
        CHECK_EQ(wc.wc_flags, 0);
        expect_filled(e->buffer + GRH_SIZE, LENGTH, 3);
    }
}

PAIR_CASE(unknown_sender_is_named_by_its_gid) {
    struct end *e = opened(EFA);
    struct ibv_cq_init_attr_ex attr = {.cqe = 8, .wc_flags = IBV_WC_STANDARD_FLAGS};
    struct efadv_cq_init_attr own = {.wc_flags = EFADV_WC_EX_WITH_SGID};
    struct ibv_cq_ex *cq = MADE(efadv_create_cq(e->context, &attr, &own, sizeof own));
    e->recv_cq = ibv_cq_ex_to_cq(cq);
    connect_end(add_qp(e));
    for (int known = 1; known >= 0; known--) {
        ON(RESPONDER) {
            receive(e);
            OK(known ? 0 : ibv_destroy_ah(e->ah));
        }
        ON(REQUESTER)
            perform(e);
        ON(RESPONDER) {
            union ibv_gid gid = {0};
            OK(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}));
            CHECK_EQ(ibv_wc_read_slid(cq) != 0xffff, known);
            CHECK_EQ(efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(cq), &gid), known ? -ENOENT : 0);
            CHECK_EQ(gid.global.interface_id, known ? 0 : e->peer.gid.global.interface_id);
            ibv_end_poll(cq);
        }
    }
}

PAIR_CASE(sends_to_several_destinations_keep_their_order) {
    struct end *e = connected(EFA);
    struct ibv_ah_attr path = path_to(e, &e->self);
    // The same queue pair, as its own peer.
    struct end inward = *e;
    inward.peer = e->self;
    inward.ah = MADE(ibv_create_ah(e->pd, &path));
    enum { EACH = 6 };
    for (uint64_t id = 0; id < EACH; id++)
        receive(e, .id = id, .length = 8000);
    ON(REQUESTER) {
        for (uint64_t id = 0; id < 2 * EACH; id++)
            post(id / 2 % 2 ? &inward : e, .id = id, .length = 7000 + id);
        for (uint64_t id = 0; id < 2 * EACH; id++)
            sent(e, id);
    }
    for (uint64_t id = 0; id < EACH; id++)
        CHECK_EQ(received(e, id).byte_len, 7000 + id / 2 * 4 + id % 2 + 2 * (side == REQUESTER));
}

CASE(failed_descriptor_overtakes_a_waiting_send) {
    struct end *e = connected(EFA);
    post(e, .id = 1);
    post(e, .id = 2, .length = e->port.max_msg_sz + 1);
    expect(e->send_cq, 2, IBV_WC_LOC_LEN_ERR);
    post(e, .id = 3);
    receive(e);
    receive(e);
    sent(e, 1);
    sent(e, 3);
}

CASE(event_comes_once_for_each_arming) {
    struct end *e = connected(EFA);
    struct ibv_cq *cq;
    void *context;
    CHECK_EQ(ibv_req_notify_cq(e->recv_cq, 1), EOPNOTSUPP);
    for (int round = 0; round < 10; round++) {
        // An entry that is still unread when the queue is armed raises the event too.
        OK(round % 2 ? 0 : ibv_req_notify_cq(e->recv_cq, 0));
        for (int i = 0; i < 2; i++) {
            receive(e);
            perform(e);
        }
        OK(round % 2 ? ibv_req_notify_cq(e->recv_cq, 0) : 0);
        OK(ibv_get_cq_event(e->channel, &cq, &context));
        CHECK(cq == e->recv_cq && context == e);
        ibv_ack_cq_events(cq, 1);
        received(e, 0);
        received(e, 0);
    }
    expect_unreadable(e->channel->fd);
}

CASE(unread_event_goes_with_its_queue) {
    struct end *e = connected(EFA);
    OK(ibv_req_notify_cq(e->send_cq, 0));
    receive(e);
    post(e);
    CHECK(is_readable(e->channel->fd, PATIENCE));
    OK(ibv_destroy_qp(e->qp));
    OK(ibv_destroy_cq(e->send_cq));
    expect_unreadable(e->channel->fd);
}

CASE(posting_refuses_what_the_device_lacks) {
    struct end *e = introduced(EFA);
    CHECK_EQ(try_receive(e), EINVAL);
    advance(e, IBV_QPS_RTR);
    CHECK_EQ(try_post(e), EINVAL);
    advance(e, IBV_QPS_RTS);
    CHECK_EQ(try_post(e, .flags = 0), EINVAL);
    CHECK_EQ(try_post(e, .flags = IBV_SEND_SIGNALED | IBV_SEND_FENCE), EINVAL);
    CHECK_EQ(try_post(e, .flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED), EINVAL);
    CHECK_EQ(try_post(e, .flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE, .length = 33), EINVAL);
    CHECK_EQ(try_post(e, READ), EINVAL);
    CHECK_EQ(try_post(e, FETCH_ADD), EINVAL);
    move(e, IBV_QPS_ERR);
    CHECK_EQ(try_post(e), EINVAL);
    CHECK_EQ(try_receive(e), EINVAL);
}

CASE(creation_refuses_what_the_device_lacks) {
    struct end *e = opened(EFA);
    struct ibv_qp_init_attr init = srd_attributes(e, (struct ibv_qp_cap){1, 1, 1, 1, 0});
    REFUSED(ibv_create_qp(e->pd, &init), EOPNOTSUPP);
    REFUSED(efadv_create_driver_qp(e->pd, &init, 1), EOPNOTSUPP);
    init.qp_type = IBV_QPT_RC;
    REFUSED(ibv_create_qp(e->pd, &init), EOPNOTSUPP);
    REFUSED(efadv_create_driver_qp(e->pd, &init, 0), EINVAL);
    struct ibv_qp_cap excessive[] = {
        {4097, 1, 1, 1, 0}, {1, 1, 3, 1, 0}, {1, 1, 1, 4, 0}, {1, 1, 1, 1, 33}};
    for (size_t i = 0; i < COUNT(excessive); i++) {
        init = srd_attributes(e, excessive[i]);
        REFUSED(efadv_create_driver_qp(e->pd, &init, 0), EINVAL);
    }
    REFUSED(ibv_reg_mr(e->pd, e->buffer, 8, FULL_ACCESS), EOPNOTSUPP);
    REFUSED(ibv_create_srq(e->pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}}), EOPNOTSUPP);
    REFUSED(ibv_create_ah(e->pd, &(struct ibv_ah_attr){.port_num = PORT}), EINVAL);
}

CASE(longer_struct_needs_a_zero_tail) {
    struct end *e = opened(EFA);
    struct {
        struct efadv_qp_init_attr known;
        uint8_t tail[64];
    } own = {0};
    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_DRIVER,
                                       .send_cq = e->send_cq,
                                       .recv_cq = e->recv_cq,
                                       .cap = {1, 1, 1, 1, 0},
                                       .comp_mask = IBV_QP_INIT_ATTR_PD,
                                       .pd = e->pd};
    MADE(efadv_create_qp_ex(e->context, &init, &own.known, sizeof own));
    own.tail[63] = 1;
    REFUSED(efadv_create_qp_ex(e->context, &init, &own.known, sizeof own), EINVAL);
    REFUSED(efadv_create_qp_ex(e->context, &init, &own.known, 8), EINVAL);
}

CASE(closing_gives_back_every_descriptor) {
    struct ibv_device **devices = MADE(ibv_get_device_list(NULL));
    int lowest[20];
    for (size_t round = 0; round < COUNT(lowest); round++) {
        struct ibv_context *context = MADE(ibv_open_device(devices[0]));
        struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));
        lowest[round] = channel->fd;
        OK(ibv_destroy_comp_channel(channel));
        OK(ibv_close_device(context));
        CHECK_EQ(lowest[round], lowest[0]);
    }
}

PAIR_CASE(dma_buf_is_sent_from_received_into_and_read) {
    const int IOVA = 5 * PAGE;
    struct end *e = connected(EFA, .builder = SEND_AND_READ);
    int file = memfd_create("region", 0);
    OK(ftruncate(file, 2 * PAGE));
    uint8_t *view = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, PAGE);
    struct ibv_mr *mr = MADE(ibv_reg_dmabuf_mr(e->pd, PAGE, PAGE, IOVA, file, EFA_ACCESS));
    OK(close(file));
    e->self.rkey = mr->rkey;
    introduce(e);
    ON(RESPONDER)
        receive(e, .address = IOVA + 8, .lkey = mr->lkey);
    ON(REQUESTER) {
        fill(view, LENGTH, 3);
        perform(e, .address = IOVA, .lkey = mr->lkey);
    }
    ON(RESPONDER) {
        received(e, 0);
        expect_filled(view + 8, LENGTH, 3);
    }
    ON(REQUESTER) {
        OK(build(e, READ, .remote = IOVA + 8));
        sent(e, 0);
        expect_filled(e->buffer, LENGTH, 3);
    }
    OK(ibv_dereg_mr(mr));
}

// The first round is long enough for the requester to be given direct access.
PAIR_CASE(rdma_needs_an_address_handle_at_its_target) {
    enum { UNKNOWN_PEER = 14 };
    struct end *e = connected(EFA, .builder = SEND_AND_READ);
    struct ibv_ah_attr back = path_to(e, &e->peer);
    ON(RESPONDER)
        MADE(ibv_create_ah(MADE(ibv_alloc_pd(e->context)), &back));
    for (int round = 0; round < 2; round++) {
        ON(REQUESTER)
            for (int i = 0; i < 50; i++) {
                OK(build(e, READ));
                sent(e, 0);
            }
        ON(RESPONDER)
            OK(ibv_destroy_ah(e->ah));
        ON(REQUESTER) {
            OK(build(e, READ));
            // Release 44 does not know the code.
            CHECK_EQ(next_completion(e->send_cq).vendor_err, UNKNOWN_PEER);
        }
        ON(RESPONDER)
            receive(e);
        ON(REQUESTER)
            perform(e);
        ON(RESPONDER) {
            received(e, 0);
            e->ah = MADE(ibv_create_ah(e->pd, &back));
        }
    }
}

CASE(only_the_first_pkey_can_be_set) {
    struct end *e = introduced(EFA);
    struct ibv_qp_attr init = attributes(e, IBV_QPS_INIT);
    init.pkey_index = 1;
    int mask = required_mask(IBV_QPT_UD, IBV_QPS_RESET, IBV_QPS_INIT);
    CHECK_EQ(ibv_modify_qp(e->qp, &init, mask), EOPNOTSUPP);
}
