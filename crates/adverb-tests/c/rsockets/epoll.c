// repoll, which older headers lack.
#include <dlfcn.h>
#include <sys/epoll.h>

#include "sockets.h"

CASE(each_ready_rsocket_has_its_turn) {
    int (*create)(int) = MADE(dlsym(RTLD_DEFAULT, "repoll_create"));
    int (*control)(int, int, int, struct epoll_event *) = MADE(dlsym(RTLD_DEFAULT, "repoll_ctl"));
    int (*wait)(int, struct epoll_event *, int, int) = MADE(dlsym(RTLD_DEFAULT, "repoll_wait"));
    struct pair pair = connect_pair(NULL);
    struct epoll_event first, second;
    int set = create(0);
    OK(control(set, EPOLL_CTL_ADD, pair.client, &(struct epoll_event){EPOLLIN, {.u32 = 1}}));
    OK(control(set, EPOLL_CTL_ADD, pair.server, &(struct epoll_event){EPOLLIN, {.u32 = 2}}));
    FAILS(control(set, EPOLL_CTL_ADD, pair.server, &(struct epoll_event){0}), EEXIST);
    CHECK_EQ(wait(set, &first, 1, 2), 0);

    CHECK_EQ(rwrite(pair.client, "x", 1), 1);
    CHECK_EQ(wait(set, &first, 1, -1), 1);
    CHECK(first.events == EPOLLIN && first.data.u32 == 2);
    CHECK_EQ(rwrite(pair.server, "x", 1), 1);
    wait_for(pair.client, POLLIN);
    CHECK_EQ(wait(set, &second, 1, -1), 1);
    CHECK_EQ(second.data.u32, 1);
    OK(rclose(set));
}
