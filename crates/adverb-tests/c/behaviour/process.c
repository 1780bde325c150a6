// What the NIC costs the process that it lives in, and what it leaves alone.
#include <dirent.h>
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include "memory.h"

static void exchange(struct end *e) {
    receive(e, AT(e, LENGTH));
    meet();
    perform(e);
    received(e, 0);
}

// Counts, rather than times: a thread that spins or ticks is switched out again and again.
PAIR_CASE(idle_process_sleeps) {
    struct end *e = connected();
    exchange(e);
    OK(ibv_req_notify_cq(e->recv_cq, 0));
    for (double deadline = now() + PATIENCE;; CHECK(now() < deadline)) {
        struct rusage before, after;
        OK(getrusage(RUSAGE_SELF, &before));
        CHECK(!is_readable(e->channel->fd, 0.3));
        OK(getrusage(RUSAGE_SELF, &after));
        struct timeval spent;
        timersub(&after.ru_utime, &before.ru_utime, &spent);
        if (after.ru_nvcsw - before.ru_nvcsw == 1 && !spent.tv_sec && spent.tv_usec < 10000)
            break;
    }
}

PAIR_CASE(signals_stay_the_programs_own) {
    struct sigaction before[NSIG] = {0}, after;
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &before[number]);
    exchange(connected());
    for (int number = 1; number < NSIG; number++)
        if (sigaction(number, NULL, &after) == 0)
            CHECK(after.sa_handler == before[number].sa_handler);

    // Any other thread that took this signal would end the process.
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR1);
    OK(pthread_sigmask(SIG_BLOCK, &set, NULL));
    OK(kill(getpid(), SIGUSR1));
    usleep(MOMENT * 1e6);
    CHECK_EQ(sigwaitinfo(&set, NULL), SIGUSR1);
}

static int count_descriptors(void) {
    struct dirent **names;
    return scandir("/proc/self/fd", &names, NULL, NULL);
}

CASE(a_channel_takes_one_descriptor) {
    struct end *e = opened();
    int before = count_descriptors();
    MADE(ibv_create_comp_channel(e->context));
    CHECK_EQ(count_descriptors(), before + 1);
}

PAIR_CASE(connections_come_and_go_without_a_leak) {
    struct end *base = opened();
    int descriptors = 0;
    size_t memory = 0;
    for (int round = 0; round < 1000; round++) {
        struct end *e = connect_end(sibling(base));
        exchange(e);
        perform(e, WRITE, .remote = e->peer.buffer + LENGTH);
        meet();
        OK(ibv_destroy_qp(e->qp));
        free(e);
        if (round == 100)
            descriptors = count_descriptors(), memory = peak_memory();
    }
    CHECK(count_descriptors() <= descriptors);
    CHECK(peak_memory() < memory + 4 * MIB);
}

CASE(registration_touches_no_page) {
    struct end *e = opened();
    size_t before = peak_memory();
    with_memory(e, HEAP, GIB);
    CHECK(peak_memory() < before + MIB);
}

static int runnable_threads(void) {
    glob_t threads;
    int count = 0;
    OK(glob("/proc/self/task/*/stat", 0, NULL, &threads));
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        FILE *file = MADE(fopen(threads.gl_pathv[i], "r"));
        char state;
        count += fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && state != 'S';
        fclose(file);
    }
    globfree(&threads);
    return count;
}

CASE(queue_beyond_the_memory_limit_is_refused) {
    struct end *e = connected();
    struct ibv_qp_init_attr attr = {.send_cq = e->send_cq,
                                    .recv_cq = e->recv_cq,
                                    .cap = {32768, 1, 32, 1, 1024},
                                    .qp_type = IBV_QPT_RC};
    struct rlimit usual;
    OK(getrlimit(RLIMIT_DATA, &usual));
    // A thread cannot start under this limit, so the NIC's must have done so.
    for (double start = now(); runnable_threads() > 1; usleep(1000))
        CHECK(now() - start < PATIENCE);
    // The queue takes 50 MB.
    OK(setrlimit(RLIMIT_DATA, &(struct rlimit){MIB, usual.rlim_max}));
    struct ibv_qp *qp = ibv_create_qp(e->pd, &attr);
    int error = errno;
    OK(setrlimit(RLIMIT_DATA, &usual));
    CHECK(!qp && error == ENOMEM);
    perform(e, WRITE);
    OK(ibv_destroy_qp(MADE(ibv_create_qp(e->pd, &attr))));
}

PAIR_CASE(four_thousand_queue_pairs) {
    enum { QPS = 4096 };
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
    struct end *base = opened();
    for (int i = 0; i < QPS; i++)
        exchange(connect_end(sibling(base, .depth = 16)));
    CHECK(peak_memory() < 256 * MIB);
}

GROUP_CASE(sixteen_processes_all_to_all, 16) {
    enum { ROUNDS = 20, SIZE = 2 * KIB };
    struct end *e = opened(), *links[MAX_SIDES];
    for (int a = 0; a < sides; a++) {
        for (int b = a; b < sides; b++) {
            struct end *link = linked(e, a, b);
            if (link)
                links[side == a ? b : a] = link;
        }
    }
    for (int round = 0; round < ROUNDS; round++) {
        fill(e->buffer, SIZE, side + round);
        for (int other = 0; other < sides; other++) {
            receive(links[other], .id = other, AT(e, (other + 1) * SIZE), .length = SIZE);
            post(links[other], .length = SIZE);
        }
        for (int i = 0; i < sides; i++) {
            struct ibv_wc wc = next_completion(e->recv_cq);
            OK(wc.status);
            expect_filled(e->buffer + (wc.wr_id + 1) * SIZE, SIZE, wc.wr_id + round);
            sent(e, 0);
        }
    }
}

enum { THREADS = 4, EACH = 5000 };

// Any thread may take any completion, and each takes one for each that it posts.
static void *add_many(void *argument) {
    struct end *e = argument;
    for (int i = 0; i < EACH; i++)
        perform(e, FETCH_ADD, AT(e, 8), .operand = 1);
    return NULL;
}

PAIR_CASE(threads_share_a_queue_pair) {
    struct end *e = connected();
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, add_many, e));
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
    meet();
    CHECK_EQ(*(uint64_t *)e->buffer, THREADS * EACH);
}
