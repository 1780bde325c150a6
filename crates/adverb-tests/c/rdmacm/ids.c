// Identifiers, their addresses and their channels.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "link.h"

// An identifier with an event waiting.
static struct rdma_cm_id *resolving(struct rdma_event_channel *channel) {
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    struct sockaddr_in address = local_address();
    DONE(rdma_resolve_addr(id, NULL, ADDRESS(address), TIMEOUT_MS));
    CHECK(is_readable(channel->fd, PATIENCE));
    return id;
}

static atomic_bool destroyed;

static void *destroy_id(void *id) {
    destroyed = rdma_destroy_id(id) == 0;
    return NULL;
}

CASE(destruction_waits_for_acknowledgements) {
    struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
    struct rdma_cm_id *id = resolving(channel);
    struct rdma_cm_event *event;
    pthread_t thread;
    DONE(rdma_get_cm_event(channel, &event));
    OK(pthread_create(&thread, NULL, destroy_id, id));
    usleep(MOMENT * 1e6);
    CHECK(!destroyed);
    DONE(rdma_ack_cm_event(event));
    OK(pthread_join(thread, NULL));
    CHECK(destroyed);
}

CASE(unread_events_die_with_their_id) {
    struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
    struct rdma_cm_event *event;
    DONE(rdma_destroy_id(resolving(channel)));
    expect_unreadable(channel->fd);
    DONE(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    FAILS(rdma_get_cm_event(channel, &event), EAGAIN);
}

CASE(migration_takes_waiting_events_along) {
    struct rdma_event_channel *from = MADE(rdma_create_event_channel());
    struct rdma_event_channel *to = MADE(rdma_create_event_channel());
    struct rdma_cm_id *id = resolving(from);
    DONE(rdma_migrate_id(id, to));
    expect_unreadable(from->fd);
    rdma_destroy_event_channel(from);
    CHECK(id->channel == to && hear(to, ADDR_RESOLVED, 0).event.id == id);
    DONE(rdma_migrate_id(id, NULL));
    DONE(rdma_resolve_route(id, TIMEOUT_MS));
    CHECK_EQ(id->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
    DONE(rdma_destroy_id(id));
}

static atomic_int events_taken;

static void *take_events(void *channel) {
    struct rdma_cm_event *event;
    while (!rdma_get_cm_event(channel, &event) && !rdma_ack_cm_event(event))
        events_taken++;
    return NULL;
}

CASE(a_thread_sleeps_on_when_its_channel_is_destroyed) {
    struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
    struct rdma_cm_id *id = resolving(channel);
    pthread_t thread;
    OK(pthread_create(&thread, NULL, take_events, channel));
    do
        usleep(MOMENT * 1e6);
    while (!events_taken);
    DONE(rdma_destroy_id(id));
    rdma_destroy_event_channel(channel);
    usleep(MOMENT * 1e6);
    void *result;
    OK(pthread_cancel(thread));
    OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
}

PAIR_CASE(a_port_has_one_owner) {
    struct link *l = routed(RDMA_PS_TCP);
    struct rdma_cm_id *id = new_id(l->channel, RDMA_PS_TCP);
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = l->service.sin_port};
    bool is_loopback = l->service.sin_addr.s_addr == htonl(INADDR_LOOPBACK);
    FAILS(rdma_bind_addr(id, ADDRESS(l->service)), is_loopback ? EADDRNOTAVAIL : EADDRINUSE);
    FAILS(rdma_bind_addr(id, ADDRESS(any)), EADDRNOTAVAIL);
    ON(CLIENT)
        DONE(rdma_bind_addr(new_id(l->channel, RDMA_PS_UDP), ADDRESS(l->service)));
    ON(SERVER)
        DONE(rdma_destroy_id(l->listener));
    ON(CLIENT)
        DONE(rdma_bind_addr(id, ADDRESS(l->service)));
}

CASE(a_wildcard_has_no_device) {
    struct rdma_cm_id *id = new_id(NULL, RDMA_PS_TCP);
    struct sockaddr_in6 any = {.sin6_family = AF_INET6};
    DONE(rdma_bind_addr(id, ADDRESS(any)));
    CHECK(id->verbs == NULL && rdma_get_src_port(id) != 0);
    FAILS(rdma_bind_addr(id, ADDRESS(any)), EINVAL);
    FAILS(rdma_disconnect(id), EINVAL);
}

CASE(loopback_has_no_device_until_it_resolves) {
    struct rdma_cm_id *id = new_id(NULL, RDMA_PS_TCP), *listener;
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    DONE(rdma_bind_addr(id, ADDRESS(loopback)));
    CHECK(id->verbs == NULL && id->pd == NULL && id->port_num == 0);
    DONE(rdma_resolve_addr(id, NULL, ADDRESS(loopback), TIMEOUT_MS));
    CHECK(id->verbs != NULL && id->port_num == PORT);

    struct rdma_addrinfo hints = {.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP}, *info;
    DONE(rdma_getaddrinfo("127.0.0.1", "0", &hints, &info));
    DONE(rdma_create_ep(&listener, info, NULL, NULL));
    DONE(rdma_listen(listener, 1));
    CHECK(listener->verbs == NULL);
    rdma_freeaddrinfo(info);
}

CASE(options_are_checked) {
    struct rdma_cm_id *id = new_id(NULL, RDMA_PS_TCP);
    int on = 1;
    DONE(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on, sizeof on));
    FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &on, sizeof on), EINVAL);
    FAILS(rdma_set_option(id, RDMA_OPTION_ID, 99, &on, sizeof on), ENOSYS);
}

PAIR_CASE(the_ack_timeout_reaches_the_queue_pair) {
    struct link *l = requested(NULL);
    uint8_t timeout = 20 + side;
    DONE(rdma_set_option(l->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
    ON(SERVER)
        DONE(rdma_accept(l->id, NULL));
    hear(l->channel, ESTABLISHED, 0);
    CHECK_EQ(query(l->e).timeout, timeout);
}

CASE(a_forked_child_starts_afresh) {
    struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
    struct rdma_cm_id *id = routed_id(channel, RDMA_PS_TCP, local_address());
    int status;
    if (fork() == 0) {
        equip(routed_id(MADE(rdma_create_event_channel()), RDMA_PS_TCP, local_address()));
        _exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    equip(id);
}

// These calls are newer than the oldest headers that the cases build with.
CASE(posted_events_come_back) {
    enum { ADDRINFO_RESOLVED = 16, USER = 18 };
    int (*write_event)(struct rdma_cm_id *, int, int, uint64_t) =
        MADE(dlsym(RTLD_DEFAULT, "rdma_write_cm_event"));
    int (*resolve)(struct rdma_cm_id *, const char *, const char *, struct rdma_addrinfo *) =
        MADE(dlsym(RTLD_DEFAULT, "rdma_resolve_addrinfo"));
    int (*take)(struct rdma_cm_id *, struct rdma_addrinfo **) =
        MADE(dlsym(RTLD_DEFAULT, "rdma_query_addrinfo"));
    struct rdma_cm_id *id = new_id(MADE(rdma_create_event_channel()), RDMA_PS_TCP);
    struct rdma_addrinfo *info;
    DONE(write_event(id, USER, 5, 0x1234));
    CHECK(await_news(id->channel, (int)USER, 5).event.param.conn.private_data == (void *)0x1234);
    FAILS(take(id, &info), ENOENT);
    DONE(resolve(id, "127.0.0.1", "7", NULL));
    await_news(id->channel, (int)ADDRINFO_RESOLVED, 0);
    DONE(take(id, &info));
    CHECK_EQ(((struct sockaddr_in *)info->ai_dst_addr)->sin_port, htons(7));
    rdma_freeaddrinfo(info);
}
