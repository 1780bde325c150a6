// Each limit that the model of EFA reports can be reached, and is enforced.
#include "efa.h"

CASE(queues) {
    struct end *e = opened(EFA, .region_access = IBV_ACCESS_LOCAL_WRITE);
    struct ibv_device_attr common;
    struct efadv_device_attr own;
    OK(ibv_query_device(e->context, &common));
    OK(efadv_query_device(e->context, &own, sizeof own));
    uint32_t sends = own.max_sq_wr, sges = own.max_sq_sge, bytes = own.inline_buf_size;
    MADE(try_qp(e, IBV_QPT_UD, (struct ibv_qp_cap){sends, own.max_rq_wr, sges, 1, bytes}));
    MADE(try_qp(e, IBV_QPT_UD, (struct ibv_qp_cap){1, 1, 1, own.max_rq_sge, 0}));
    const struct ibv_qp_cap beyond[] = {
        {sends + 1, 1, 1, 1, 0},          {1, own.max_rq_wr + 1, 1, 1, 0}, {1, 1, sges + 1, 1, 0},
        {1, 1, 1, own.max_rq_sge + 1, 0}, {1, 1, 1, 1, bytes + 1},
    };
    for (size_t i = 0; i < COUNT(beyond); i++)
        REFUSED(try_qp(e, IBV_QPT_UD, beyond[i]), EINVAL);
    MADE(ibv_create_cq(e->context, common.max_cqe, NULL, NULL, 0));
    REFUSED(ibv_create_cq(e->context, common.max_cqe + 1, NULL, NULL, 0), EINVAL);

    // The first generation has no RDMA, and so no remote access.
    bool has_rdma = common.vendor_part_id != 0xefa0;
    CHECK_EQ(!!(own.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ), has_rdma);
    CHECK_EQ(!!ibv_reg_mr(e->pd, e->buffer, 1, IBV_ACCESS_REMOTE_READ), has_rdma);
}

// The end has a PD, a region and three CQs already.
CASE(counts) {
    struct end *e = opened(EFA);
    struct ibv_device_attr limits;
    OK(ibv_query_device(e->context, &limits));
    int pds = 1, regions = 1, cqs = 3;
    while (ibv_alloc_pd(e->context))
        pds++;
    CHECK_EQ(pds, limits.max_pd);
    while (ibv_reg_mr(e->pd, e->buffer, 1, 0))
        regions++;
    CHECK_EQ(regions, limits.max_mr);
    while (ibv_create_cq(e->context, 1, NULL, NULL, 0))
        cqs++;
    CHECK_EQ(cqs, limits.max_cq);
    CHECK_EQ(errno, ENOMEM);
}
