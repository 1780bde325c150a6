// Released memory beside the rest of verbs, other threads and other allocators.
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "traffic.h"

// Any allocator gives back a block this long, sooner or later.
PAIR_CASE(freed_large_block) {
    uint8_t *block = malloc(64 * MIB);
    struct offer *o = offered(block);
    free(block);
    for (int i = 0; i < 8; i++) {
        void *volatile other = malloc(64 * MIB);
        free(other);
    }
    expect_apart(o, malloc(64 * MIB), 2 * SIZE);
}

// Its pages stay, and no sanitizer sees a NIC use them. The allocator may use its first words.
PAIR_CASE(freed_small_block) {
    struct offer *o = opened_offer();
    uint8_t *block = malloc(2 * LENGTH);
    struct ibv_mr *mr = MADE(ibv_reg_mr(o->e->pd, block, 2 * LENGTH, IBV_ACCESS_LOCAL_WRITE));
    receive(o->e, .id = 1, .address = (uintptr_t)block + LENGTH, .lkey = mr->lkey);
    free(block);
    meet();
    OK(attempt(o, FROM_SCRATCH(o)));
    received(o->e, 1);
}

PAIR_CASE(overlapping_regions_still_share_their_pages) {
    uint8_t *memory = mapped(NULL, SIZE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    struct offer *o = offered(memory);
    struct ibv_mr *inner = MADE(ibv_reg_mr(o->e->pd, memory + 5000, PAGE, IBV_ACCESS_REMOTE_READ));
    uint64_t rkey = swap(inner->rkey);
    OK(munmap(memory, SIZE));
    exercise(o);
    ON(RESPONDER)
        OK(ibv_dereg_mr(o->mr));
    ON(REQUESTER) {
        OK(attempt(o, READ, FROM_SCRATCH(o), TO_REGION(o, 5000), .rkey = rkey, .length = PAGE));
        CHECK(!memcmp(o->scratch, o->model + 5000, PAGE));
    }
}

PAIR_CASE(new_region_at_the_same_address_has_the_new_pages) {
    uint8_t *memory = mapped(NULL, SIZE, ANONYMOUS, -1);
    struct offer *o = offered(memory);
    fill(mapped(memory, SIZE, ANONYMOUS | MAP_FIXED, -1), SIZE, 4);
    uint64_t rkey = swap(MADE(ibv_reg_mr(o->e->pd, memory, SIZE, IBV_ACCESS_REMOTE_READ))->rkey);
    exercise(o);
    ON(REQUESTER) {
        OK(attempt(o, READ, FROM_SCRATCH(o), TO_REGION(o, 0), .rkey = rkey, .length = SIZE));
        expect_filled(o->scratch, SIZE, 4);
    }
}

PAIR_CASE(child_releases_only_its_own_pages) {
    uint8_t *memory = mapped(NULL, SIZE, ANONYMOUS, -1);
    struct offer *o = offered(memory);
    int status;
    pid_t child = fork();
    if (!child)
        _exit(munmap(memory, SIZE));
    CHECK(waitpid(child, &status, 0) == child && !status);
    expect_shared(o, memory);
}

// Not all that is mapped: malloc reserves 64 MiB for each of the device's threads as it starts.
static long writable_pages(void) {
    long pages;
    FILE *file = MADE(fopen("/proc/self/statm", "r"));
    CHECK_EQ(fscanf(file, "%*s %*s %*s %*s %*s %ld", &pages), 1);
    fclose(file);
    return pages;
}

CASE(pages_go_with_their_last_region) {
    struct end *e = opened(.region_access = IBV_ACCESS_LOCAL_WRITE);
    enum { LARGE = 256 * MIB };
    long before = writable_pages();
    void *memory = mapped(NULL, LARGE, ANONYMOUS, -1);
    struct ibv_mr *first = MADE(ibv_reg_mr(e->pd, memory, LARGE, 0));
    struct ibv_mr *second = MADE(ibv_reg_mr(e->pd, memory, LARGE, 0));
    OK(munmap(memory, LARGE));
    OK(ibv_dereg_mr(first));
    CHECK(writable_pages() - before > LARGE / PAGE / 2);
    OK(ibv_dereg_mr(second));
    CHECK(writable_pages() - before < LARGE / PAGE / 2);
}

static atomic_bool is_over;

// Has the allocator release registered blocks with its locks held, and forks, which takes them all.
static void *churn(void *pd) {
    for (int round = 0; !is_over; round++) {
        void *volatile block = malloc(SIZE << round % 4);
        struct ibv_mr *mr = MADE(ibv_reg_mr(pd, block, SIZE, IBV_ACCESS_LOCAL_WRITE));
        free(block);
        OK(ibv_dereg_mr(mr));
        pid_t child = round % 64 ? -1 : fork();
        if (!child)
            _exit(0);
        if (child > 0)
            waitpid(child, NULL, 0);
        usleep(50);
    }
    return NULL;
}

// The responder releases each page in its own way, while the requester writes and reads them all.
PAIR_CASE(released_under_traffic) {
    uint8_t *memory = mapped(NULL, SIZE, ANONYMOUS, -1);
    struct offer *o = offered(memory);
    uint64_t flag = swap((uintptr_t)o->e->buffer), rkey = swap(o->e->mr->rkey);
    if (side == REQUESTER) {
        for (int round = 0; !*(volatile uint8_t *)o->e->buffer; round++) {
            uint32_t length = (uint32_t[]){SIZE, PAGE, 16 * KIB}[round % 3];
            fill(o->scratch, length, round);
            OK(attempt(o, WRITE, FROM_SCRATCH(o), TO_REGION(o, 0), .length = length));
            memset(o->scratch, 0, length);
            OK(attempt(o, READ, FROM_SCRATCH(o), TO_REGION(o, 0), .length = length));
            expect_filled(o->scratch, length, round);
        }
        return;
    }
    pthread_t thread;
    mallopt(M_MMAP_THRESHOLD, 4 * SIZE);
    OK(pthread_create(&thread, NULL, churn, o->e->pd));
    for (uint8_t *page = memory; page < memory + SIZE; page += 4 * PAGE) {
        usleep(1000);
        mapped(page, PAGE, ANONYMOUS | MAP_FIXED, -1);
        OK(madvise(page + PAGE, PAGE, MADV_DONTNEED));
        OK(mprotect(page + 2 * PAGE, PAGE, PROT_NONE));
        void *place = mapped(NULL, PAGE, ANONYMOUS, -1);
        CHECK(mremap(page + 3 * PAGE, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, place) == place);
    }
    is_over = true;
    OK(pthread_join(thread, NULL));
    o->scratch[0] = 1;
    OK(attempt(o, WRITE, FROM_SCRATCH(o), .length = 1, .remote = flag, .rkey = rkey));
    for (uint8_t *page = memory; page < memory + SIZE; page += 4 * PAGE)
        expect_zeros(page, 2 * PAGE);
}

static uint8_t *last_buffer;

static void release_and_exit(int signal) {
    (void)signal;
    for (int offset = 0; offset < SIZE; offset += PAGE)
        munmap(last_buffer + offset, PAGE);
    _exit(0);
}

// The signal most likely comes inside a poll, which holds the lock that a release needs.
GROUP_CASE(released_by_a_signal_handler, 8) {
    struct end *e = opened(.region_access = IBV_ACCESS_LOCAL_WRITE);
    last_buffer = mapped(NULL, SIZE, ANONYMOUS, -1);
    for (int offset = 0; offset < SIZE; offset += PAGE)
        MADE(ibv_reg_mr(e->pd, last_buffer + offset, PAGE, 0));
    signal(SIGVTALRM, release_and_exit);
    OK(setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value.tv_usec = 5000}, NULL));
    for (struct ibv_wc wc;;)
        ibv_poll_cq(e->send_cq, 1, &wc);
}

PAIR_CASE(window_keeps_its_pages) {
    uint8_t *memory = mapped(NULL, SIZE, ANONYMOUS, -1);
    struct offer *o = opened_offer();
    offer(o, memory, IBV_ACCESS_MW_BIND);
    struct ibv_mw *window = MADE(ibv_alloc_mw(o->e->pd, IBV_MW_TYPE_1));
    ON(RESPONDER) {
        struct ibv_mw_bind bind = {.send_flags = IBV_SEND_SIGNALED,
                                   .bind_info = {o->mr, o->address, SIZE, REMOTE_ACCESS}};
        OK(ibv_bind_mw(o->e->qp, window, &bind));
        sent(o->e, 0);
    }
    o->rkey = swap(window->rkey);
    expect_apart(o, mapped(memory, SIZE, ANONYMOUS | MAP_FIXED, -1), SIZE);
}

PAIR_CASE(on_demand_region_follows_the_address) {
    uint8_t *memory = mapped(NULL, SIZE, ANONYMOUS, -1);
    struct offer *o = opened_offer();
    offer(o, memory, IBV_ACCESS_ON_DEMAND);
    fill(o->model, SIZE, 6);
    fill(mapped(memory, SIZE, ANONYMOUS | MAP_FIXED, -1), SIZE, 6);
    expect_shared(o, memory);
}

// On mlx5 the message waits in its CQE, and the driver copies it at the poll.
PAIR_CASE(unmapped_between_arrival_and_poll) {
    uint8_t *memory = mapped(NULL, SIZE, ANONYMOUS, -1);
    struct offer *o = opened_offer();
    struct ibv_mr *mr = MADE(ibv_reg_mr(o->e->pd, memory, SIZE, IBV_ACCESS_LOCAL_WRITE));
    for (int id = 0; id < 2; id++)
        receive(o->e, .id = id, .address = (uintptr_t)memory, .lkey = mr->lkey);
    fill(o->scratch, 8, 1);
    meet();
    for (int id = 0; id < 2; id++)
        OK(attempt(o, FROM_SCRATCH(o), .length = 8));
    meet();
    received(o->e, 0);
    mapped(memory, SIZE, ANONYMOUS | MAP_FIXED, -1);
    received(o->e, 1);
    expect_zeros(memory, SIZE);
}

PAIR_CASE(truncated_descriptor) {
    struct offer *o = opened_offer();
    int file = memfd_create("region", 0);
    OK(ftruncate(file, SIZE));
    struct ibv_mr *mr = ibv_reg_dmabuf_mr(o->e->pd, 0, SIZE, 0, file, IBV_ACCESS_REMOTE_READ);
    o->rkey = swap(MADE(mr)->rkey);
    for (int i = 0; i < 100; i++)
        OK(attempt(o, READ, FROM_SCRATCH(o), TO_REGION(o, 0)));
    meet();
    ON(RESPONDER)
        OK(ftruncate(file, 0));
    ON(REQUESTER)
        CHECK_EQ(attempt(o, READ, FROM_SCRATCH(o), TO_REGION(o, 0)), IBV_WC_REM_ACCESS_ERR);
}
