// The ways to register memory.
#include <sys/mman.h>
#include <unistd.h>

#include "work.h"

enum { USUAL = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS };

static uint8_t *map(size_t size, int protection) {
    void *pages = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

// Writes to the other side's region, and reads the bytes back. The caller checks where they fell.
static void write_and_read(struct end *e, struct ibv_mr *mr, uint64_t address) {
    uint32_t rkey = swap(mr->rkey);
    uint64_t remote = swap(address);
    ON(REQUESTER) {
        fill(e->buffer, LENGTH, 1);
        perform(e, WRITE, .remote = remote, .rkey = rkey);
        perform(e, READ, AT(e, PAGE), .remote = remote, .rkey = rkey);
        expect_filled(e->buffer + PAGE, LENGTH, 1);
    }
}

CASE(remote_changes_need_local_write) {
    struct end *e = opened();
    REFUSED(ibv_reg_mr(e->pd, e->buffer, PAGE, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    REFUSED(ibv_reg_mr(e->pd, e->buffer, PAGE, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
}

CASE(unmapped_memory_is_refused) {
    struct end *e = opened();
    uint8_t *pages = map(3 * PAGE, PROT_READ | PROT_WRITE);
    OK(munmap(pages + PAGE, PAGE));
    REFUSED(ibv_reg_mr(e->pd, pages, 3 * PAGE, USUAL), EFAULT);
    REFUSED(ibv_reg_mr(e->pd, NULL, PAGE, 0), EFAULT);
}

CASE(read_only_memory_is_only_for_reading) {
    struct end *e = opened();
    uint8_t *page = map(PAGE, PROT_READ);
    REFUSED(ibv_reg_mr(e->pd, page, PAGE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    MADE(ibv_reg_mr(e->pd, page, PAGE, IBV_ACCESS_REMOTE_READ));
}

PAIR_CASE(iova_replaces_the_address) {
    struct end *e = connected();
    uint64_t iova = 0x7000000000;
    write_and_read(e, MADE(ibv_reg_mr_iova(e->pd, e->buffer, PAGE, iova, USUAL)), iova + 8);
    ON(RESPONDER)
        expect_filled(e->buffer + 8, LENGTH, 1);
}

PAIR_CASE(zero_based) {
    struct end *e = connected();
    write_and_read(e, MADE(ibv_reg_mr(e->pd, e->buffer, PAGE, USUAL | IBV_ACCESS_ZERO_BASED)), 8);
    ON(RESPONDER)
        expect_filled(e->buffer + 8, LENGTH, 1);
}

PAIR_CASE(reregistration_moves_the_region) {
    struct end *e = connected();
    uint8_t *page = map(PAGE, PROT_READ | PROT_WRITE);
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, e->buffer, PAGE, USUAL));
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, page, PAGE, 0));
    write_and_read(e, mr, (uintptr_t)page);
    ON(RESPONDER)
        expect_filled(page, LENGTH, 1);
    uint32_t rkey = swap(mr->rkey);
    ON(REQUESTER)
        expect_failure(e, IBV_WC_REM_ACCESS_ERR, WRITE, .rkey = rkey);
}

PAIR_CASE(reregistration_withdraws_access) {
    struct end *e = connected();
    ON(REQUESTER)
        perform(e, WRITE);
    OK(ibv_rereg_mr(e->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
    uint32_t rkey = swap(e->mr->rkey);
    ON(REQUESTER)
        expect_failure(e, IBV_WC_REM_ACCESS_ERR, WRITE, .rkey = rkey);
}

PAIR_CASE(on_demand_follows_the_mapping) {
    struct end *e = connected();
    uint8_t *page = map(PAGE, PROT_NONE);
    struct ibv_mr *mr = MADE(ibv_reg_mr(e->pd, page, PAGE, USUAL | IBV_ACCESS_ON_DEMAND));
    for (int round = 0; round < 2; round++) {
        int fresh = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        CHECK(mmap(page, PAGE, PROT_READ | PROT_WRITE, fresh, -1, 0) == page);
        write_and_read(e, mr, (uintptr_t)page);
        ON(RESPONDER)
            expect_filled(page, LENGTH, 1);
    }
}

static struct ibv_mr *whole_address_space(struct end *e) {
    return MADE(ibv_reg_mr(e->pd, NULL, SIZE_MAX, USUAL | IBV_ACCESS_ON_DEMAND));
}

PAIR_CASE(implicit_region_covers_everything) {
    struct end *e = connected();
    uint8_t stack[LENGTH];
    e->mr = whole_address_space(e);
    write_and_read(e, e->mr, (uintptr_t)stack);
    ON(RESPONDER)
        expect_filled(stack, LENGTH, 1);
}

PAIR_CASE(on_demand_respects_page_protection) {
    struct end *e = connected();
    uint8_t *page = map(PAGE, PROT_READ);
    uint32_t rkey = swap(whole_address_space(e)->rkey);
    uint64_t remote = swap((uintptr_t)page);
    ON(REQUESTER) {
        fill(e->buffer, LENGTH, 1);
        expect_failure(e, IBV_WC_REM_ACCESS_ERR, WRITE, .remote = remote, .rkey = rkey);
    }
    expect_zeros(page, PAGE);
}

PAIR_CASE(on_demand_atomic_needs_a_page) {
    struct end *e = connected();
    uint32_t rkey = swap(whole_address_space(e)->rkey);
    ON(REQUESTER)
        expect_failure(e, IBV_WC_REM_ACCESS_ERR, FETCH_ADD, .remote = 8, .rkey = rkey);
}

PAIR_CASE(on_demand_source_needs_a_page) {
    struct end *e = connected();
    uint32_t lkey = whole_address_space(e)->lkey;
    ON(REQUESTER)
        expect_failure(e, IBV_WC_LOC_PROT_ERR, WRITE, .address = 8, .lkey = lkey);
}

PAIR_CASE(descriptor_outlives_its_closing) {
    struct end *e = connected();
    int file = memfd_create("region", 0);
    OK(ftruncate(file, 2 * PAGE));
    uint8_t *view = mmap(NULL, 2 * PAGE, PROT_READ, MAP_SHARED, file, 0);
    struct ibv_mr *mr = MADE(ibv_reg_dmabuf_mr(e->pd, PAGE, PAGE, 0x5000, file, USUAL));
    OK(close(file));
    write_and_read(e, mr, 0x5008);
    ON(RESPONDER)
        expect_filled(view + PAGE + 8, LENGTH, 1);
}

PAIR_CASE(device_memory) {
    struct end *e = connected();
    struct ibv_dm *dm = MADE(ibv_alloc_dm(e->context, &(struct ibv_alloc_dm_attr){.length = PAGE}));
    struct ibv_mr *mr = MADE(ibv_reg_dm_mr(e->pd, dm, 64, 512, USUAL | IBV_ACCESS_ZERO_BASED));
    write_and_read(e, mr, 8);
    ON(RESPONDER) {
        OK(ibv_memcpy_from_dm(e->buffer, dm, 64 + 8, LENGTH));
        expect_filled(e->buffer, LENGTH, 1);
    }
    CHECK(ibv_memcpy_to_dm(dm, PAGE - 4, e->buffer, 8) != 0);
    CHECK_EQ(ibv_memcpy_to_dm(dm, 2, e->buffer, 8), EINVAL);
    CHECK_EQ(ibv_memcpy_from_dm(e->buffer, dm, 0, 6), EINVAL);
    CHECK_EQ(ibv_free_dm(dm), EBUSY);
    OK(ibv_dereg_mr(mr));
    OK(ibv_free_dm(dm));
}

PAIR_CASE(null_region_gives_zeros_and_takes_anything) {
    struct end *e = connected();
    uint32_t lkey = MADE(ibv_alloc_null_mr(e->pd))->lkey;
    fill(e->buffer, LENGTH, 1);
    meet();
    ON(REQUESTER) {
        perform(e, READ, .lkey = lkey);
        expect_filled(e->buffer, LENGTH, 1);
        perform(e, WRITE, .lkey = lkey);
    }
    ON(RESPONDER)
        expect_zeros(e->buffer, LENGTH);
}

PAIR_CASE(parent_domain_stands_for_its_pd) {
    struct end *e = opened();
    struct ibv_td *td = MADE(ibv_alloc_td(e->context, &(struct ibv_td_init_attr){0}));
    struct ibv_parent_domain_init_attr init = {.pd = e->pd, .td = td};
    e->pd = MADE(ibv_alloc_parent_domain(e->context, &init));
    connect_end(add_qp(e));
    write_and_read(e, e->mr, e->self.buffer);
    CHECK_EQ(ibv_dealloc_td(td), EBUSY);
}
