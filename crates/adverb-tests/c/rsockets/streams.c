// Stream rsockets: their bytes, their ends, and the calls that wait for them.
#include <signal.h>
#include <sys/time.h>

#include "sockets.h"

enum { TOTAL = 3 << 20, LONGEST = 150000 };

// Most transfers are short, so that credits run out as well as buffers.
static size_t next_length(unsigned *seed, size_t done) {
    size_t length = 1 + rand_r(seed) % (rand_r(seed) % 64 ? 100 : LONGEST);
    return length < TOTAL - done ? length : TOTAL - done;
}

static void *send_all(void *fd) {
    uint8_t *bytes = malloc(LONGEST);
    unsigned seed = *(int *)fd;
    for (size_t done = 0, length; done < TOTAL; done += length) {
        length = next_length(&seed, done);
        for (size_t i = 0; i < length; i++)
            bytes[i] = byte_at(done + i);
        struct iovec halves[] = {{bytes, length / 2}, {bytes + length / 2, length - length / 2}};
        CHECK_EQ(rwritev(*(int *)fd, halves, 2), length);
    }
    free(bytes);
    return NULL;
}

static void *receive_all(void *fd) {
    uint8_t *bytes = malloc(LONGEST);
    unsigned seed = ~*(int *)fd;
    for (size_t done = 0, length; done < TOTAL; done += length) {
        length = next_length(&seed, done);
        CHECK_EQ(rrecv(*(int *)fd, bytes, length, MSG_WAITALL), length);
        for (size_t i = 0; i < length; i++)
            if (bytes[i] != byte_at(done + i))
                CHECK_EQ(bytes[i], byte_at(done + i));
    }
    free(bytes);
    return NULL;
}

static void exchange(void (*configure)(int)) {
    struct pair pair = connect_pair(configure);
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        OK(pthread_create(&threads[i], NULL, i < 2 ? send_all : receive_all,
                          i % 2 ? &pair.client : &pair.server));
    for (int i = 0; i < 4; i++)
        OK(pthread_join(threads[i], NULL));
    OK(rclose(pair.client));
    OK(rclose(pair.server));
}

static void shrink(int fd) {
    OK(set_option(fd, SOL_SOCKET, SO_SNDBUF, 1) | set_option(fd, SOL_SOCKET, SO_RCVBUF, 3001));
    OK(set_option(fd, SOL_RDMA, RDMA_SQSIZE, 1) | set_option(fd, SOL_RDMA, RDMA_RQSIZE, 1));
    OK(set_option(fd, SOL_RDMA, RDMA_INLINE, 0));
}

CASE(four_threads_move_every_byte_both_ways) {
    exchange(NULL);
}

CASE(so_they_do_with_the_smallest_queues) {
    exchange(shrink);
}

CASE(data_outlasts_a_half_close_and_a_close) {
    struct pair pair = connect_pair(NULL);
    char bytes[8];
    CHECK_EQ(rwrite(pair.client, "ask", 3), 3);
    OK(rshutdown(pair.client, SHUT_WR));
    FAILS(rwrite(pair.client, "x", 1), ECONNRESET);
    CHECK_EQ(rrecv(pair.server, bytes, 2, MSG_PEEK), 2);
    CHECK_EQ(rrecv(pair.server, bytes, 8, MSG_WAITALL), 3);
    CHECK_EQ(rwrite(pair.server, "answer", 6), 6);
    OK(rclose(pair.server));
    CHECK_EQ(rrecv(pair.client, bytes, 8, MSG_WAITALL), 6);
    OK(memcmp(bytes, "answer", 6));
    CHECK_EQ(rread(pair.client, bytes, 8), 0);
    CHECK_EQ(wait_for(pair.client, POLLIN), POLLIN | POLLHUP);
}

CASE(a_full_stream_is_writable_again_once_it_is_read) {
    struct pair pair = connect_pair(NULL);
    static char bytes[1 << 20];
    FAILS(rrecv(pair.server, bytes, 1, MSG_DONTWAIT), EAGAIN);
    OK(rfcntl(pair.client, F_SETFL, O_NONBLOCK));
    ssize_t sent = rwrite(pair.client, bytes, sizeof bytes);
    CHECK(sent > 0 && sent <= 1 << 17);
    CHECK_EQ(rrecv(pair.server, bytes, sent, MSG_WAITALL), sent);
    CHECK_EQ(wait_for(pair.client, POLLOUT), POLLOUT);
}

CASE(a_refusal_reaches_a_client_that_does_not_block) {
    int closed = rsocket(AF_INET, SOCK_STREAM, 0), error;
    int client = rsocket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    struct sockaddr_in address = bind_anywhere(closed);
    FAILS(rconnect(client, (struct sockaddr *)&address, sizeof address), EINPROGRESS);
    CHECK(wait_for(client, POLLOUT) & POLLERR);
    OK(rgetsockopt(client, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}));
    CHECK_EQ(error, ECONNREFUSED);
}

CASE(select_watches_other_descriptors_too) {
    struct pair pair = connect_pair(NULL);
    int ends[2];
    OK(pipe(ends));
    fd_set set, both;
    FD_ZERO(&both);
    FD_SET(pair.server, &both);
    FD_SET(ends[0], &both);
    set = both;
    CHECK_EQ(rselect(FD_SETSIZE, &set, NULL, NULL, &(struct timeval){0, 2000}), 0);
    CHECK_EQ(write(ends[1], "x", 1), 1);
    set = both;
    CHECK_EQ(rselect(FD_SETSIZE, &set, NULL, NULL, NULL), 1);
    CHECK(FD_ISSET(ends[0], &set) && !FD_ISSET(pair.server, &set));
    CHECK_EQ(rwrite(pair.client, "x", 1), 1);
    wait_for(pair.server, POLLIN);
    CHECK_EQ(rselect(FD_SETSIZE, &both, NULL, NULL, NULL), 2);
}

static void *read_one(void *fd) {
    return (void *)rread(*(int *)fd, (char[1]){0}, 1);
}

static void ignore(int signal) {
    (void)signal;
}

CASE(a_wait_ends_by_cancellation_or_a_signal) {
    struct pair pair = connect_pair(NULL);
    pthread_t reader;
    void *result;
    OK(pthread_create(&reader, NULL, read_one, &pair.server));
    OK(pthread_cancel(reader) | pthread_join(reader, &result));
    CHECK(result == PTHREAD_CANCELED);

    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL));
    FAILS((intptr_t)read_one(&pair.server), EINTR);
}

static void allow_one_mapping(int fd) {
    OK(set_option(fd, SOL_RDMA, RDMA_IOMAPSIZE, 1));
}

CASE(a_mapped_buffer_is_written_in_place) {
    struct pair pair = connect_pair(allow_one_mapping);
    static uint8_t source[300000], target[sizeof source];
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = byte_at(i);
    CHECK_EQ(riomap(pair.server, target, sizeof target, PROT_WRITE, 0, 1000), 1000);
    FAILS(riomap(pair.server, source, 1, PROT_WRITE, 0, 0), ENOMEM);
    CHECK_EQ(rwrite(pair.server, "x", 1) + (intptr_t)read_one(&pair.client), 2);
    CHECK_EQ(riowrite(pair.client, source, 1, 999, 0), 0);
    CHECK_EQ(riowrite(pair.client, source, sizeof source, 1001, 0), sizeof source - 1);
    CHECK_EQ(rwrite(pair.client, "x", 1) + (intptr_t)read_one(&pair.server), 2);
    OK(memcmp(target + 1, source, sizeof source - 1));
    OK(riounmap(pair.server, target, sizeof target));
}
