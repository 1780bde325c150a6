// Two connected rsockets in one process, and a pattern that shows where a byte was in its stream.
#pragma once

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "case.h"

#define FAILS(call, error) (CHECK_EQ(call, -1), CHECK_EQ(errno, error))

struct pair {
    int client, server;
};

static inline uint8_t byte_at(size_t position) {
    return position * 2654435761u >> 13;
}

static inline int set_option(int fd, int level, int name, int value) {
    return rsetsockopt(fd, level, name, &value, sizeof value);
}

// Binds to a free port of loopback.
static inline struct sockaddr_in bind_anywhere(int fd) {
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    OK(rbind(fd, (struct sockaddr *)&address, sizeof address));
    OK(rgetsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    return address;
}

// As with TCP, the client connects before the server accepts.
static inline struct pair connect_pair(void (*configure)(int fd)) {
    int listener = rsocket(AF_INET, SOCK_STREAM, 0), client = rsocket(AF_INET, SOCK_STREAM, 0);
    if (configure)
        configure(listener), configure(client);
    struct sockaddr_in address = bind_anywhere(listener);
    OK(rlisten(listener, 1));
    OK(rconnect(client, (struct sockaddr *)&address, sizeof address));
    int server = raccept(listener, NULL, NULL);
    CHECK(server >= 0);
    OK(rclose(listener));
    return (struct pair){client, server};
}

static inline short wait_for(int fd, short events) {
    struct pollfd one = {fd, events, 0};
    CHECK_EQ(rpoll(&one, 1, PATIENCE * 1000), 1);
    return one.revents;
}
