// What the Rust driver gets right, and some stock one does not.
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "work.h"

CASE(each_refusal_sets_errno) {
    struct end *e = introduced();
    struct ibv_ah_attr path = path_to(e, &e->peer);
    path.port_num = errno = 0;
    REFUSED(ibv_create_ah(e->pd, &path), EINVAL);

    struct ibv_qp_init_attr_ex qp = {.qp_type = IBV_QPT_RC,
                                     .send_cq = e->send_cq,
                                     .recv_cq = e->recv_cq,
                                     .pd = e->pd,
                                     .comp_mask = IBV_QP_INIT_ATTR_PD | 1 << 20};
    errno = 0;
    REFUSED(ibv_create_qp_ex(e->context, &qp), EOPNOTSUPP);

    struct ibv_srq_init_attr_ex srq = {
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD, .srq_type = 9, .pd = e->pd};
    errno = 0;
    REFUSED(ibv_create_srq_ex(e->context, &srq), EOPNOTSUPP);
}

CASE(xrc_target_takes_no_requests) {
    struct end *e = opened();
    struct ibv_xrcd_init_attr domain = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1,
                                        O_CREAT};
    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_XRC_RECV,
                                       .comp_mask = IBV_QP_INIT_ATTR_XRCD,
                                       .xrcd = MADE(ibv_open_xrcd(e->context, &domain))};
    adopt_qp(e, MADE(ibv_create_qp_ex(e->context, &init)));
    CHECK_EQ(try_post(e), EINVAL);
    CHECK_EQ(try_receive(e), EINVAL);
}

// A machine may have no huge pages, and then asking for them fails.
CASE(huge_pages_are_for_the_type_that_asks) {
    struct end *e = opened();
    struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC,
                                    .send_cq = e->send_cq,
                                    .recv_cq = e->recv_cq,
                                    .cap = {1, 1, 1, 1, 0}};
    OK(setenv("HUGE_UD", "y", true));
    MADE(ibv_create_qp(e->pd, &init));
    init.qp_type = IBV_QPT_UD;
    struct mlx5dv_qp rings = {0};
    struct mlx5dv_obj object = {.qp = {ibv_create_qp(e->pd, &init), &rings}};
    if (!object.qp.in) {
        CHECK_EQ(errno, ENOMEM);
        return;
    }
    OK(mlx5dv_init_obj(&object, MLX5DV_OBJ_QP));
    CHECK_EQ((uintptr_t)rings.rq.buf % (2 << 20), 0);
}

// The message is in its entry by the time the send completes and the queue has had a look.
CASE(message_in_an_entry_spares_memory_that_has_gone) {
    struct end *e = connected();
    void *page = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, page, LENGTH, IBV_ACCESS_LOCAL_WRITE));
    receive(e, .id = 1);
    receive(e, .id = 2, .address = (uintptr_t)page, .lkey = mr->lkey);
    perform(e, .length = 8);
    perform(e, .length = 8);
    received(e, 1);
    OK(ibv_dereg_mr(mr));
    OK(munmap(page, LENGTH));
    expect(e->recv_cq, 2, IBV_WC_LOC_PROT_ERR);
}

CASE(request_that_outgrows_its_descriptor_is_refused) {
    struct end *e = connected(.builder = IBV_QP_EX_WITH_SEND, .sges = 3, .inline_size = 0);
    struct ibv_sge list[] = {entry(e, 0, 1), entry(e, 1, 1), entry(e, 2, 1)};
    CHECK_EQ(try_post(e, WRITE, .list = list, .entries = 3), EINVAL);
    perform(e, WRITE, .list = list, .entries = 2);
}

CASE(null_region_takes_a_short_message_from_an_srq) {
    struct end *e = connected_with_srq(4);
    receive(e, .address = 0, .lkey = MADE(ibv_alloc_null_mr(e->pd))->lkey);
    perform(e, .length = 8);
    CHECK_EQ(received(e, 0).byte_len, 8);
}
