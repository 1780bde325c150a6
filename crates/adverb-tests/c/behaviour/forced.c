// Traffic takes the path that ADVERB_TEST_PATH names. Without that variable there is no case here.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "memory.h"

enum { SIZE = 64 * KIB, REQUESTS = 16 };

// What a burst of writes has cost the requester.
struct trace {
    bool used_ring;
    long write_calls;
};

// Returns how much of the rings this process has touched since it last asked.
static size_t take_touched(void) {
    FILE *maps = MADE(fopen("/proc/self/smaps", "r"));
    char line[256], *start = NULL, *end = NULL;
    size_t total = 0, resident;
    while (fgets(line, sizeof line, maps)) {
        if (strstr(line, "adverb-ring")) {
            CHECK_EQ(sscanf(line, "%p-%p", &start, &end), 2);
        } else if (start && sscanf(line, "Rss: %zu", &resident) == 1) {
            total += resident * KIB;
            // They are shared, so they keep their contents.
            OK(madvise(start, end - start, MADV_DONTNEED));
            start = NULL;
        }
    }
    fclose(maps);
    return total;
}

static long write_calls(void) {
    FILE *io = MADE(fopen("/proc/thread-self/io", "r"));
    long calls;
    CHECK_EQ(fscanf(io, "rchar: %*d wchar: %*d syscr: %*d syscw: %ld", &calls), 1);
    fclose(io);
    return calls;
}

// A long list is what timing would send by the ring.
static struct trace burst(struct end *e) {
    take_touched();
    long before = write_calls();
    for (int i = 0; i < REQUESTS; i++)
        post(e, WRITE, .length = SIZE);
    long calls = write_calls() - before;
    for (int i = 0; i < REQUESTS; i++)
        sent(e, 0);
    return (struct trace){take_touched() >= 8 * SIZE, calls};
}

// The first requests go by the ring, until the peer has shown the way to its memory. So the first
// burst that bypasses it may still take two paths, and this returns the trace of the second.
static struct trace bypass_ring(enum memory memory) {
    struct end *e = connected_with(memory, SIZE);
    struct trace trace = {.used_ring = true};
    double deadline = now() + PATIENCE;
    ON(REQUESTER)
        for (int bypassed = 0; bypassed < 2; CHECK(now() < deadline)) {
            trace = burst(e);
            bypassed += !trace.used_ring;
        }
    return trace;
}

static void stay_in_ring(enum memory memory) {
    struct end *e = connected_with(memory, SIZE);
    ON(REQUESTER)
        for (int i = 0; i < 50; i++)
            CHECK(burst(e).used_ring);
}

static void takes_its_path(void) {
    // Where there is Yama, cross-memory attach needs this.
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    meet();
    const char *path = getenv("ADVERB_TEST_PATH");
    if (!strcmp(path, "rendezvous")) {
        bypass_ring(HEAP);
    } else if (!strcmp(path, "mapped")) {
        bypass_ring(SHAREABLE);
        stay_in_ring(HEAP);
    } else if (!strcmp(path, "cross-memory")) {
        CHECK(bypass_ring(HEAP).write_calls < REQUESTS / 2);
    } else if (!strcmp(path, "file")) {
        CHECK(bypass_ring(SHAREABLE).write_calls >= REQUESTS / 2 || side == RESPONDER);
    } else {
        stay_in_ring(SHAREABLE);
    }
}

__attribute__((constructor)) static void add_if_forced(void) {
    const char *path = getenv("ADVERB_TEST_PATH");
    if (path && *path)
        add_case(__FILE__, "takes_its_path", 2, takes_its_path);
}
