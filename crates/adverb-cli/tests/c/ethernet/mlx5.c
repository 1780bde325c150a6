// What mlx5 refuses, and the software NIC takes.
#include "station.h"

enum { MELLANOX = 0x2c9 };

CASE(rules_have_limits) {
    struct end *e = station(NULL);
    struct ibv_device_attr device;
    OK(ibv_query_device(e->context, &device));
#define REFUSES(error, ...) \
    CHECK_EQ(try_steer(e->qp, __VA_ARGS__) ? 0 : errno, device.vendor_id == MELLANOX ? error : 0)
    REFUSES(0, RULE(.priority = 7), SPEC(ipv4_ext, IPV4_EXT, .mask.tos = 0xff));
    REFUSES(ENOMEM, RULE(.priority = 8), SPEC(ipv4, IPV4));
    REFUSES(EINVAL, RULE(), SPEC(action_tag, ACTION_TAG, .tag_id = 1 << 24));
    REFUSES(EOPNOTSUPP, RULE(), SPEC(ipv4_ext, IPV4_EXT, .mask.ttl = 0xff));
    REFUSES(EOPNOTSUPP, RULE(), SPEC(ipv6, IPV6, .mask.hop_limit = 0xff));
}
