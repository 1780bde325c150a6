// What only iWARP refuses.
#include "link.h"

PAIR_CASE(unknown_queue_pair_is_refused) {
    struct link *l = routed(RDMA_PS_TCP);
    ON(CLIENT) {
        FAILS(rdma_connect(l->id, TERMS(.qp_num = 100)), EINVAL);
        l->e = equip(l->id);
        DONE(rdma_connect(l->id, TERMS()));
    }
    ON(SERVER) {
        l->id = hear(l->channel, CONNECT_REQUEST, 0).event.id;
        FAILS(rdma_accept(l->id, TERMS(.qp_num = 100)), EINVAL);
    }
}
