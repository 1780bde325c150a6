// Functions that are newer than the installed header may be, found as a careful program finds them.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include "work.h"

#define FIND(name, version) MADE(dlvsym(RTLD_DEFAULT, name, "IBVERBS_" version))

enum { IOVA = 1, ADDRESS = 2, FD = 4, FD_OFFSET = 8, BUFFER = 32, SIZE = 8192 };

struct registration {
    size_t length;
    int access;
    uint64_t mask, iova;
    void *address;
    int fd;
    uint64_t fd_offset;
    void *dmah, *buffer;
};

static struct ibv_mr *register_ex(struct ibv_pd *pd, struct registration attr) {
    struct ibv_mr *(*call)(struct ibv_pd *, struct registration *) = FIND("ibv_reg_mr_ex", "1.15");
    attr.length = LENGTH;
    attr.access = FULL_ACCESS;
    return call(pd, &attr);
}

// The requester writes to the responder's region, whose first byte is `iova` and lies at `bytes`.
static void write_to(struct end *e, struct ibv_mr *mr, uint64_t iova, uint8_t *bytes) {
    uint32_t rkey = swap(mr->rkey);
    uint64_t remote = swap(iova);
    ON(REQUESTER) {
        fill(e->buffer, LENGTH, remote);
        perform(e, WRITE, .remote = remote, .rkey = rkey);
    }
    ON(RESPONDER)
        expect_filled(bytes, LENGTH, iova);
    OK(ibv_dereg_mr(mr));
}

PAIR_CASE(allocated_buffer) {
    void *(*allocate)(struct ibv_pd *, size_t, void **) = FIND("ibv_alloc_buf", "1.17");
    struct ibv_mr *(*reg)(struct ibv_pd *, void *, void *, size_t, int) =
        FIND("ibv_reg_buf_mr", "1.17");
    void (*release)(void *) = FIND("ibv_free_buf", "1.17");
    struct end *e = connected();
    void *buffer;
    uint8_t *start = MADE(allocate(e->pd, SIZE, &buffer)), *part = start + 5000;
    write_to(e, MADE(reg(e->pd, buffer, part, LENGTH, FULL_ACCESS)), (uintptr_t)part, part);
    int on_demand = FULL_ACCESS | IBV_ACCESS_ON_DEMAND;
    write_to(e, MADE(reg(e->pd, buffer, part + 1, LENGTH, on_demand)), (uintptr_t)part + 1,
             part + 1);
    struct registration attr = {
        .mask = ADDRESS | BUFFER | IOVA, .address = part, .buffer = buffer, .iova = 5000};
    write_to(e, MADE(register_ex(e->pd, attr)), attr.iova, part);
    expect_zeros(start, part - start);
    REFUSED(reg(e->pd, buffer, part, SIZE, 0), EINVAL);
    REFUSED(reg(e->pd, buffer, e->buffer, 1, 0), EINVAL);
    REFUSED(reg(MADE(ibv_alloc_pd(e->context)), buffer, part, 1, 0), EINVAL);
    release(buffer);
}

PAIR_CASE(extended_registration) {
    struct end *e = connected();
    struct registration attr = {.mask = ADDRESS, .address = e->buffer};
    write_to(e, MADE(register_ex(e->pd, attr)), e->self.buffer, e->buffer);
    attr = (struct registration){.fd = memfd_create("", 0), .fd_offset = 4096, .iova = 1 << 20};
    OK(ftruncate(attr.fd, SIZE));
    uint8_t *file = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, attr.fd, 0);
    attr.mask = FD | FD_OFFSET;
    REFUSED(register_ex(e->pd, attr), EINVAL);
    attr.mask |= IOVA;
    write_to(e, MADE(register_ex(e->pd, attr)), attr.iova, file + attr.fd_offset);
}

CASE(port_speed) {
    int (*query_speed)(struct ibv_context *, uint32_t, uint64_t *) =
        FIND("ibv_query_port_speed", "1.16");
    struct end *e = opened();
    uint64_t speed;
    OK(query_speed(e->context, PORT, &speed));
    // Four lanes of 25 Gbit/s, in units of 100 Mbit/s.
    CHECK(e->port.active_width == 2 && e->port.active_speed == 32);
    CHECK_EQ(speed, 1000);
    CHECK_EQ(query_speed(e->context, 256 + PORT, &speed), EINVAL);
}

CASE(recent_flags) {
    enum { ALLOW_CC_UNPROTECTED_ALLOC = 1 << 2, FLUSH_GLOBAL = 1 << 8 };
    struct end *e = opened();
    struct ibv_parent_domain_init_attr init = {.pd = e->pd,
                                               .comp_mask = ALLOW_CC_UNPROTECTED_ALLOC};
    OK(ibv_dealloc_pd(MADE(ibv_alloc_parent_domain(e->context, &init))));
    REFUSED(ibv_reg_mr(e->pd, e->buffer, LENGTH, FLUSH_GLOBAL), EOPNOTSUPP);
}

// Only the read that UCX makes is spared its key.
PAIR_CASE(fence_of_ucx) {
    struct end *e = connected();
    ON(REQUESTER) {
        perform(e, READ, .remote = 0, .rkey = 0xff, .length = 8);
        expect_failure(e, IBV_WC_REM_ACCESS_ERR, READ, .remote = 0, .rkey = 0xff, .length = 9);
    }
}
