// What the kernel of the default variant does, and older ones do not.
#include "work.h"

CASE(windows_are_gone) {
    struct end *e = opened();
    struct ibv_device_attr device;
    OK(ibv_query_device(e->context, &device));
    CHECK_EQ(device.max_mw, 0);
    CHECK(!ibv_alloc_mw(e->pd, IBV_MW_TYPE_1));
}

// The limit is on the ring, which has two CQEs for each completion.
CASE(resizing_reaches_half_of_max_cqe) {
    struct end *e = opened();
    CHECK_EQ(ibv_resize_cq(e->send_cq, 524287), EINVAL);
    OK(ibv_resize_cq(e->send_cq, 524286));
}
