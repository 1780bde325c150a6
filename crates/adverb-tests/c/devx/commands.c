// What the firmware says of itself, and what it and the kernel refuse.
#include <sys/mman.h>
#include <unistd.h>

#include "queues.h"

CASE(capabilities_agree_with_verbs) {
    struct ibv_context *context =
        MADE(mlx5dv_open_device(opened()->context->device,
                                &(struct mlx5dv_context_attr){.flags = MLX5DV_CONTEXT_FLAGS_DEVX}));
    struct ibv_device_attr device;
    struct ibv_port_attr port;
    OK(ibv_query_device(context, &device));
    OK(ibv_query_port(context, PORT, &port));
    struct mailbox in = command(QUERY_HCA_CAP, 0), out;
    set(&in, OP_MOD, 1);
    OK(mlx5dv_devx_general_cmd(context, MAILBOXES(&in, &out)));
    const uint8_t *capabilities = out.bytes + 16;
    CHECK_EQ(1 << get(capabilities, FIELD(0x80, 8)), device.max_srq_wr + 1);
    CHECK_EQ(1 << get(capabilities, FIELD(0xc8, 8)), device.max_cqe + 1);
    CHECK_EQ(1 << get(capabilities, FIELD(0x15a, 6)), device.max_qp_rd_atom);
    CHECK_EQ(get(capabilities, FIELD(0x1b6, 2)), port.link_layer == IBV_LINK_LAYER_ETHERNET);
}

static void expect_status(const struct mailbox *out, uint8_t status) {
    CHECK_EQ(get(out, STATUS), status);
    CHECK(get(out, SYNDROME) != 0);
}

CASE(firmware_refuses_a_bad_queue) {
    struct rig r = new_rig(CYCLIC_RMP);
    struct mlx5dv_devx_umem *read_only =
        MADE(mlx5dv_devx_umem_reg(r.e->context, r.cq.ring, UMEM_SIZE, 0));
    const struct {
        struct mailbox (*command)(const struct rig *);
        struct field field;
        uint64_t value;
        uint8_t status;
    } TRIALS[] = {
        {create_cq, CQ_UMEM, 999, BAD_RESOURCE},
        {create_cq, CQ_UMEM, read_only->umem_id, BAD_PARAMETER},
        {create_cq, CQ_LOG_SIZE, 7, BAD_PARAMETER},
        {create_cq, CQ_OFFSET, -64, BAD_PARAMETER},
        {create_cq, CQ_DBR_OFFSET, UMEM_SIZE, BAD_PARAMETER},
        {create_cq, CQ_DBR_OFFSET, RECORD + 1, BAD_PARAMETER},
        {create_cq, CQ_UAR, 0, BAD_RESOURCE},
        {create_cq, CQ_EQN, 0, BAD_RESOURCE},
        {create_rmp, RMP_STATE, 0, BAD_PARAMETER},
        {create_rmp, RMP_LOG_STRIDE, 4, BAD_PARAMETER},
        {create_rmp, RMP_PD, 999, BAD_PARAMETER},
        {create_qp, QP_SERVICE, 0xf, BAD_PARAMETER},
        {create_qp, QP_LOG_SQ_SIZE, 7, BAD_PARAMETER},
        {create_qp, QP_SEND_CQ, 999, BAD_RESOURCE},
        {create_qp, QP_RMP, 999, BAD_RESOURCE},
        {create_qp, QP_UAR, 999, BAD_RESOURCE},
    };
    struct mailbox in, out;
    for (size_t i = 0; i < COUNT(TRIALS); i++) {
        in = TRIALS[i].command(&r);
        set(&in, TRIALS[i].field, TRIALS[i].value);
        REFUSED(mlx5dv_devx_obj_create(r.e->context, MAILBOXES(&in, &out)), EREMOTEIO);
        expect_status(&out, TRIALS[i].status);
    }
    in = create_qp(&r);
    REFUSED(mlx5dv_devx_obj_create(r.e->context, &in, 64, &out, sizeof out), EREMOTEIO);
    expect_status(&out, BAD_INPUT_LENGTH);
}

CASE(firmware_refuses_a_bad_transition) {
    struct rig r = new_rig(OWN_RING);
    struct mailbox in = transition(&r, RTR2RTS), out;
    CHECK_EQ(mlx5dv_devx_obj_modify(r.qp.object, MAILBOXES(&in, &out)), EREMOTEIO);
    expect_status(&out, BAD_QP_STATE);
    modify(&r, transition(&r, RST2INIT));
    const struct {
        struct field field;
        uint64_t value;
    } TRIALS[] = {{QP_MTU, 0}, {QP_PORT, 9}, {QP_LOG_RRA_MAX, 7}, {QP_OPTIONS, 1 << 5}};
    for (size_t i = 0; i < COUNT(TRIALS); i++) {
        in = transition(&r, INIT2RTR);
        set(&in, TRIALS[i].field, TRIALS[i].value);
        CHECK_EQ(mlx5dv_devx_obj_modify(r.qp.object, MAILBOXES(&in, &out)), EREMOTEIO);
        expect_status(&out, BAD_PARAMETER);
    }
    modify(&r, transition(&r, INIT2RTR));
}

CASE(kernel_refuses_a_command_in_the_wrong_call) {
    struct rig r = new_rig(OWN_RING);
    struct mailbox in = create_cq(&r), out;
    CHECK_EQ(mlx5dv_devx_general_cmd(r.e->context, MAILBOXES(&in, &out)), EINVAL);
    REFUSED(mlx5dv_devx_obj_create(r.e->context, &in, 8, &out, sizeof out), EINVAL);
    REFUSED(mlx5dv_devx_obj_create(r.e->context, &in, sizeof in, &out, 8), EINVAL);
    in = command(QUERY_QP, r.qp.number);
    REFUSED(mlx5dv_devx_obj_create(r.e->context, MAILBOXES(&in, &out)), EINVAL);
    CHECK_EQ(mlx5dv_devx_obj_modify(r.qp.object, MAILBOXES(&in, &out)), EINVAL);
    CHECK_EQ(mlx5dv_devx_obj_query(r.cq.object, MAILBOXES(&in, &out)), EINVAL);
    CHECK_EQ(mlx5dv_devx_qp_query(r.e->qp, MAILBOXES(&in, &out)), EINVAL);
    // The hardware has flow counters, and the model has not.
    in = command(0x939, 0);
    REFUSED(mlx5dv_devx_obj_create(r.e->context, MAILBOXES(&in, &out)), EOPNOTSUPP);
}

CASE(kernel_refuses_bad_memory_vectors_and_subscriptions) {
    struct rig r = new_rig(OWN_RING);
    struct ibv_context *context = r.e->context;
    void *page = mmap(NULL, UMEM_SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REFUSED(mlx5dv_devx_umem_reg(context, page, UMEM_SIZE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    REFUSED(mlx5dv_devx_umem_reg(context, page, 0, 0), EINVAL);
    REFUSED(mlx5dv_devx_umem_reg(context, page, UMEM_SIZE, IBV_ACCESS_MW_BIND), EINVAL);
    struct mlx5dv_devx_umem_in huge = {page, UMEM_SIZE, .pgsz_bitmap = 1 << 21};
    REFUSED(mlx5dv_devx_umem_reg_ex(context, &huge), EINVAL);
    CHECK_EQ(mlx5dv_devx_query_eqn(context, context->num_comp_vectors, &r.eq), EINVAL);

    REFUSED(mlx5dv_devx_create_event_channel(context, 2), EINVAL);
    struct mlx5dv_devx_event_channel *channel = MADE(mlx5dv_devx_create_event_channel(context, 0));
    uint16_t completion = 0, port_change = 9;
    CHECK_EQ(mlx5dv_devx_subscribe_devx_event(channel, NULL, 2, &completion, 0), EINVAL);
    CHECK_EQ(mlx5dv_devx_subscribe_devx_event(channel, r.cq.object, 2, &port_change, 0), EINVAL);
    CHECK_EQ(mlx5dv_devx_subscribe_devx_event_fd(channel, STDERR_FILENO, r.cq.object, 0), EINVAL);
}

CASE(what_a_queue_uses_goes_only_after_it) {
    struct rig r = new_rig(CYCLIC_RMP);
    CHECK_EQ(mlx5dv_devx_obj_destroy(r.cq.object), EBUSY);
    CHECK_EQ(mlx5dv_devx_obj_destroy(r.rmp.object), EBUSY);
    struct queue *queues[] = {&r.qp, &r.rmp, &r.cq};
    for (size_t i = 0; i < COUNT(queues); i++) {
        CHECK_EQ(mlx5dv_devx_umem_dereg(queues[i]->umem), EBUSY);
        OK(mlx5dv_devx_obj_destroy(queues[i]->object));
        OK(mlx5dv_devx_umem_dereg(queues[i]->umem));
    }
}

CASE(blue_flame_uar_has_one_holder_and_the_uncached_one_is_shared) {
    struct ibv_context *context = opened()->context;
    for (uint32_t type = MLX5DV_UAR_ALLOC_TYPE_BF; type <= MLX5DV_UAR_ALLOC_TYPE_NC; type++) {
        struct mlx5dv_devx_uar *first = MADE(mlx5dv_devx_alloc_uar(context, type));
        struct mlx5dv_devx_uar *second = MADE(mlx5dv_devx_alloc_uar(context, type));
        CHECK_EQ(first->reg_addr == second->reg_addr, type == MLX5DV_UAR_ALLOC_TYPE_NC);
        mlx5dv_devx_free_uar(second);
        mlx5dv_devx_free_uar(first);
    }
}
