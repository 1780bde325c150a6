// Messages, collectives and one-sided calls among any number of ranks, with every result checked.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST = 1 << 18, SUMS = 1000, ADDS = 50 };

static int rank, ranks;

static void expect(long found, long expected, const char *what) {
    if (found == expected)
        return;
    fprintf(stderr, "rank %d: %s gave %ld, not %ld\n", rank, what, found, expected);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static long value(int owner, int index) {
    return owner * 1000003L + index;
}

static void expect_values(const long *found, int count, int owner, int first, const char *what) {
    for (int i = 0; i < count; i++)
        expect(found[i], value(owner, first + i), what);
}

static void exchange(const long *mine, long *in, int count) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    MPI_Sendrecv(mine, count, MPI_LONG, next, 0, in, count, MPI_LONG, previous, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    expect_values(in, count, previous, 0, "MPI_Sendrecv");

    MPI_Bcast(rank ? in : (long *)mine, count, MPI_LONG, 0, MPI_COMM_WORLD);
    expect_values(rank ? in : mine, count, 0, 0, "MPI_Bcast");

    MPI_Allreduce(mine, in, count, MPI_LONG, MPI_MAX, MPI_COMM_WORLD);
    expect_values(in, count, ranks - 1, 0, "MPI_Allreduce");

    MPI_Alltoall(mine, count, MPI_LONG, in, count, MPI_LONG, MPI_COMM_WORLD);
    for (int other = 0; other < ranks; other++)
        expect_values(in + other * count, count, other, rank * count, "MPI_Alltoall");
}

// Every rank increments a counter that lies behind the values of rank 0.
static void increment(MPI_Win window) {
    long one = 1, last = -1, before;
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < ADDS; i++, last = before) {
        MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, LONGEST, MPI_SUM, window);
        MPI_Win_flush(0, window);
        expect(before > last, 1, "a later MPI_Fetch_and_op");
    }
    MPI_Win_unlock_all(window);
    MPI_Barrier(MPI_COMM_WORLD);
}

// The atomics come first: libfabric's ofi_rxd loses one that follows a long transfer, on any NIC.
static void access_windows(const long *mine, long *in) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    long *exposed = calloc(LONGEST + 1, sizeof *exposed);
    memcpy(exposed, mine, SUMS * sizeof *exposed);
    MPI_Win window;
    MPI_Win_create(exposed, (LONGEST + 1) * sizeof *exposed, sizeof *exposed, MPI_INFO_NULL,
                   MPI_COMM_WORLD, &window);
    increment(window);

    MPI_Win_fence(0, window);
    MPI_Accumulate(mine, SUMS, MPI_LONG, next, 0, SUMS, MPI_LONG, MPI_SUM, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < SUMS; i++)
        expect(exposed[i], value(rank, i) + value(previous, i), "MPI_Accumulate");
    MPI_Win_fence(0, window);
    MPI_Put(mine, LONGEST, MPI_LONG, next, 0, LONGEST, MPI_LONG, window);
    MPI_Win_fence(0, window);
    expect_values(exposed, LONGEST, previous, 0, "MPI_Put");
    MPI_Get(in, LONGEST, MPI_LONG, next, 0, LONGEST, MPI_LONG, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    expect_values(in, LONGEST, rank, 0, "MPI_Get");

    MPI_Win_free(&window);
    expect(exposed[LONGEST], rank ? 0 : ranks * ADDS, "MPI_Fetch_and_op");
    free(exposed);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    long *mine = calloc(ranks * LONGEST, sizeof *mine), *in = calloc(ranks * LONGEST, sizeof *in);
    for (int i = 0; i < ranks * LONGEST; i++)
        mine[i] = value(rank, i);
    for (int count = 1; count <= LONGEST; count *= 64)
        exchange(mine, in, count);
    access_windows(mine, in);
    MPI_Finalize();
    if (rank == 0)
        printf("%d ranks agree\n", ranks);
}
