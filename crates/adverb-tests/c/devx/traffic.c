// Queues that DEVX has made, with a queue pair of verbs as their peer.
#include <sys/eventfd.h>
#include <unistd.h>

#include "queues.h"

enum { HALF = BUFFER_SIZE / 2, COMPLETION = 0, CQ_ERROR = 4, LAST_WQE = 0x13 };

CASE(each_kind_of_ring_wraps_twice) {
    for (enum receives receives = OWN_RING; receives <= CYCLIC_RMP; receives++) {
        struct rig r = connected_rig(receives);
        for (uint32_t round = 0; round < 3 * DEPTH; round++) {
            fill(r.e->buffer, LENGTH, round);
            receive(r.e, AT(r.e, LENGTH));
            write_send(&r);
            received(r.e, 0);
            CHECK_EQ(be16toh(next_cqe(&r, MLX5_CQE_REQ).wqe_counter), round);

            write_receive(&r, HALF + round * LENGTH);
            perform(r.e, AT(r.e, LENGTH));
            struct mlx5_cqe64 cqe = next_cqe(&r, MLX5_CQE_RESP_SEND);
            CHECK_EQ(be16toh(cqe.wqe_counter), receives == LINKED_RMP ? -round % DEPTH : round);
            CHECK_EQ(be32toh(cqe.srqn_uidx), USER_INDEX);
            expect_filled(r.e->buffer + HALF + round * LENGTH, LENGTH, round);
        }
    }
}

CASE(right_changes_only_if_the_mask_names_it) {
    struct rig r = connected_rig(OWN_RING);
    struct mailbox in = command(RTS2RTS, r.qp.number);
    modify(&r, in);
    perform(r.e, WRITE);
    set(&in, QP_OPTIONS, 1 << 3);
    modify(&r, in);
    post(r.e, WRITE);
    CHECK(next_completion(r.e->send_cq).status != IBV_WC_SUCCESS);
}

CASE(query_follows_the_states_and_an_error_flushes) {
    struct rig r = connected_rig(OWN_RING);
    struct mailbox out = query_rig(&r), created = create_qp(&r), moved = transition(&r, 0);
    struct field made[] = {QP_PD, QP_SEND_CQ, QP_LOG_SQ_SIZE, QP_RQ_TYPE};
    struct field set[] = {QP_PEER, QP_MTU, QP_PORT, QP_RWE};
    for (size_t i = 0; i < COUNT(made); i++) {
        CHECK_EQ(get(&out, made[i]), get(&created, made[i]));
        CHECK_EQ(get(&out, set[i]), get(&moved, set[i]));
    }
    CHECK_EQ(get(&out, QP_STATE), IBV_QPS_RTS);
    write_receive(&r, 0);
    modify(&r, command(TO_ERR, r.qp.number));
    next_cqe(&r, MLX5_CQE_RESP_ERR);
    for (int to_error = 0; to_error < 2; to_error++) {
        modify(&r, command(to_error ? TO_ERR : TO_RST, r.qp.number));
        out = query_rig(&r);
        CHECK_EQ(get(&out, QP_STATE), to_error ? IBV_QPS_ERR : IBV_QPS_RESET);
    }
}

CASE(qp_of_verbs_takes_commands_too) {
    struct end *e = connected();
    struct mailbox in = command(QUERY_QP, e->qp->qp_num), out;
    OK(mlx5dv_devx_qp_query(e->qp, MAILBOXES(&in, &out)));
    CHECK_EQ(get(&out, QP_PEER), e->peer.qp_number);
    receive(e, .id = 1);
    in = command(TO_ERR, e->qp->qp_num);
    OK(mlx5dv_devx_qp_modify(e->qp, MAILBOXES(&in, &out)));
    expect(e->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
}

CASE(answer_to_a_query_arrives_on_its_channel) {
    struct rig r = connected_rig(OWN_RING);
    struct mlx5dv_devx_cmd_comp *channel = MADE(mlx5dv_devx_create_cmd_comp(r.e->context));
    struct mailbox in = command(QUERY_QP, r.qp.number);
    struct {
        uint64_t id;
        struct mailbox out;
    } answer;
    OK(mlx5dv_devx_obj_query_async(r.qp.object, &in, sizeof in, sizeof answer.out, 77, channel));
    OK(mlx5dv_devx_get_async_cmd_comp(channel, (void *)&answer, sizeof answer));
    CHECK_EQ(answer.id, 77);
    CHECK_EQ(get(&answer.out, QP_PEER), r.e->self.qp_number);
    mlx5dv_devx_destroy_cmd_comp(channel);
}

CASE(unread_cookie_is_queued_once_and_an_eventfd_counts) {
    struct rig r = connected_rig(OWN_RING);
    struct mlx5dv_devx_event_channel *channel = MADE(mlx5dv_devx_create_event_channel(
        r.e->context, MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA));
    int counter = eventfd(0, 0);
    OK(mlx5dv_devx_subscribe_devx_event(channel, r.cq.object, 2, &(uint16_t){COMPLETION}, 55));
    OK(mlx5dv_devx_subscribe_devx_event_fd(channel, counter, r.cq.object, COMPLETION));
    uint64_t word;
    for (int round = 0; round < 2; round++) {
        arm(&r);
        receive(r.e);
        write_send(&r);
        CHECK(is_readable(counter, PATIENCE));
        CHECK_EQ(read(counter, &word, sizeof word), sizeof word);
        CHECK_EQ(word, 1);
        next_cqe(&r, MLX5_CQE_REQ);
    }
    CHECK_EQ(mlx5dv_devx_get_event(channel, (void *)&word, sizeof word), sizeof word);
    CHECK_EQ(word, 55);
    expect_unreadable(channel->fd);
    mlx5dv_devx_destroy_event_channel(channel);
}

CASE(cq_holds_as_many_cqes_as_its_ring_and_no_more) {
    struct rig r = connected_rig(OWN_RING);
    struct mlx5dv_devx_event_channel *channel =
        MADE(mlx5dv_devx_create_event_channel(r.e->context, 0));
    OK(mlx5dv_devx_subscribe_devx_event(channel, r.cq.object, 2, &(uint16_t){CQ_ERROR}, 0));
    for (int count = 0; count <= DEPTH; count++) {
        expect_unreadable(channel->fd);
        write_receive(&r, HALF);
        perform(r.e);
    }
    CHECK(is_readable(channel->fd, PATIENCE));
    for (int count = 0; count < DEPTH; count++)
        next_cqe(&r, MLX5_CQE_RESP_SEND);
    struct mailbox out = query_rig(&r);
    CHECK_EQ(get(&out, QP_STATE), IBV_QPS_ERR);
}

CASE(last_wqe_reaches_the_subscriber_and_not_verbs) {
    struct rig r = connected_rig(CYCLIC_RMP);
    struct mlx5dv_devx_event_channel *channel =
        MADE(mlx5dv_devx_create_event_channel(r.e->context, 0));
    OK(mlx5dv_devx_subscribe_devx_event(channel, r.qp.object, 2, &(uint16_t){LAST_WQE}, 66));
    modify(&r, command(TO_ERR, r.qp.number));
    uint64_t event[16];
    CHECK_EQ(mlx5dv_devx_get_event(channel, (void *)event, sizeof event), 8 + 64);
    CHECK_EQ(event[0], 66);
    CHECK_EQ(get(event + 1, FIELD(8, 8)), LAST_WQE);
    CHECK_EQ(get(event + 1, FIELD(0x1c8, 24)), r.qp.number);
    expect_unreadable(r.e->context->async_fd);
}
