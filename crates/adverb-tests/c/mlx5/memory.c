// On-demand paging, device memory and the null region, beyond the conformance cases.
#include <infiniband/mlx5dv.h>
#include <sys/mman.h>

#include "work.h"

enum { ON_DEVICE = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_ZERO_BASED };

static struct ibv_dm *allocate(const struct end *e, size_t length) {
    return ibv_alloc_dm(e->context, &(struct ibv_alloc_dm_attr){.length = length});
}

CASE(device_memory_runs_out_at_its_limit) {
    struct end *e = opened();
    struct ibv_device_attr_ex device;
    OK(ibv_query_device_ex(e->context, NULL, &device));
    REFUSED(allocate(e, device.max_dm_size + 1), EINVAL);
    struct ibv_dm *most = MADE(allocate(e, device.max_dm_size - 64));
    struct ibv_dm *rest = MADE(allocate(e, 1));
    REFUSED(allocate(e, 1), ENOMEM);
    REFUSED(ibv_reg_dm_mr(e->pd, rest, 0, 2, ON_DEVICE), EINVAL);
    REFUSED(ibv_reg_dm_mr(e->pd, most, 0, 2, ON_DEVICE | IBV_ACCESS_MW_BIND), EINVAL);
    OK(ibv_free_dm(most));
    OK(ibv_free_dm(rest));
    MADE(allocate(e, device.max_dm_size));
}

// UCX copies short messages there, and sends them from it.
CASE(mapped_device_memory_is_sent_and_takes_atomics) {
    struct end *e = connected();
    MADE(allocate(e, 1));
    struct ibv_dm *dm = MADE(allocate(e, PAGE));
    struct ibv_mr *mr = MADE(ibv_reg_dm_mr(e->pd, dm, 0, PAGE, ON_DEVICE));
    struct mlx5dv_dm mapped = {0};
    OK(mlx5dv_init_obj(&(struct mlx5dv_obj){.dm = {dm, &mapped}}, MLX5DV_OBJ_DM));
    CHECK_EQ(mapped.length, PAGE);
    fill(mapped.buf + 64, LENGTH, 1);
    perform(e, WRITE, .address = 64, .lkey = mr->lkey);
    expect_filled(e->buffer, LENGTH, 1);
    uint64_t sum = 40;
    OK(ibv_memcpy_to_dm(dm, 8, &sum, sizeof sum));
    perform(e, FETCH_ADD, .remote = 8, .rkey = mr->rkey, .operand = 2);
    OK(ibv_memcpy_from_dm(&sum, dm, 8, sizeof sum));
    CHECK_EQ(sum, 42);
}

// The short message arrives in its CQE, and the driver must not copy it anywhere.
CASE(null_key_takes_messages_in_any_domain) {
    struct end *e = connected(.signal_all = true);
    struct ibv_mr *null = MADE(ibv_alloc_null_mr(MADE(ibv_alloc_pd(e->context))));
    for (uint32_t length = 8; length <= LENGTH; length += LENGTH - 8) {
        receive(e, .address = 0, .lkey = null->lkey);
        perform(e, .length = length);
        CHECK_EQ(received(e, 0).byte_len, length);
        perform(e, READ, .address = 0, .length = length, .lkey = null->lkey);
    }
    OK(ibv_dereg_mr(null));
}

CASE(advice_brings_in_pages_of_on_demand_regions) {
    struct end *e = opened();
    uint8_t *pages =
        mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ON_DEMAND;
    struct ibv_sge sge = {(uintptr_t)pages, PAGE,
                          MADE(ibv_reg_mr(e->pd, pages, 2 * PAGE, access))->lkey};
#define ADVISE(pd) \
    ibv_advise_mr(pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1)
    OK(ADVISE(e->pd));
    unsigned char resident;
    OK(mincore(pages, PAGE, &resident));
    CHECK(resident & 1);
    CHECK_EQ(ADVISE(MADE(ibv_alloc_pd(e->context))), EPERM);
    OK(munmap(pages, PAGE));
    CHECK_EQ(ADVISE(e->pd), EFAULT);
    sge = entry(e, 0, PAGE);
    CHECK_EQ(ADVISE(e->pd), ENOENT);
}
