// Binds that the stock driver leaves to the device, under a kernel that has windows.
#include "work.h"

static int bind(struct end *e, struct ibv_mr *mr) {
    struct ibv_mw *mw = MADE(ibv_alloc_mw(e->pd, IBV_MW_TYPE_1));
    struct ibv_mw_bind_info info = {mr, e->self.buffer, LENGTH, IBV_ACCESS_REMOTE_READ};
    return ibv_bind_mw(e->qp, mw, &(struct ibv_mw_bind){.bind_info = info});
}

CASE(bad_binds_are_refused) {
    struct end *e = connected(), *datagram = connected(.type = IBV_QPT_UD);
    struct ibv_pd *other = MADE(ibv_alloc_pd(e->context));
    int zero_based = FULL_ACCESS | IBV_ACCESS_ZERO_BASED;
    CHECK_EQ(bind(e, MADE(ibv_reg_mr(other, e->buffer, LENGTH, FULL_ACCESS))), EPERM);
    CHECK_EQ(bind(e, MADE(ibv_reg_mr(e->pd, e->buffer, LENGTH, zero_based))), EINVAL);
    CHECK_EQ(bind(datagram, datagram->mr), EINVAL);
}
