// The device's own atomics, through UCT. UCP uses those only on a device that has masked atomics as
// well, and otherwise sends messages.
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <uct/api/uct.h>

#include "case.h"

enum { ROUNDS = 100, ROOM = 128 };

static uct_md_h domain;
static uct_component_h component;
static uct_iface_h interface;
static uct_ep_h endpoint;

// uct_worker_progress is inline, and would tie the program to one release.
static void progress(void *unused) {
    (void)unused;
    if (!uct_iface_progress(interface))
        sched_yield();
}

// Replaces an address or a key with the other side's.
static void trade(char bytes[ROOM]) {
    char both[2][ROOM];
    gather(bytes, ROOM, both);
    memcpy(bytes, both[!side], ROOM);
}

static void open_domain(void) {
    uct_component_h *components;
    unsigned count;
    OK(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t about = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        OK(uct_component_query(components[i], &about));
        if (strcmp(about.name, "ib") == 0)
            component = components[i];
    }
    uct_md_config_t *config;
    OK(uct_md_config_read(MADE(component), NULL, NULL, &config));
    OK(uct_md_open(component, "mlx5_0", config, &domain));
}

// Its transport is the first in UCX_TLS.
static void open_interface(void) {
    char *transport = strtok(strdup(MADE(getenv("UCX_TLS"))), ",");
    uct_iface_params_t params = {.field_mask =
                                     UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
                                 .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
                                 .mode.device = {transport, "mlx5_0:1"}};
    ucs_async_context_t *async;
    uct_worker_h worker;
    uct_iface_config_t *config;
    OK(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    OK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker));
    OK(uct_md_iface_config_read(domain, transport, NULL, NULL, &config));
    OK(uct_iface_open(domain, worker, &params, config, &interface));
    uct_iface_progress_enable(interface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    while_waiting(progress, NULL);
}

// On DC an endpoint leads to an interface, and on RC to another endpoint.
static void connect_endpoint(void) {
    char device[ROOM], address[ROOM];
    uct_ep_params_t params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE,
                              .iface = interface,
                              .dev_addr = (void *)device,
                              .iface_addr = (void *)address};
    // It is longer in later releases.
    uct_iface_attr_t about[2];
    OK(uct_iface_query(interface, about));
    OK(uct_iface_get_device_address(interface, (void *)device));
    trade(device);
    if (about->cap.flags & UCT_IFACE_FLAG_CONNECT_TO_EP) {
        OK(uct_ep_create(&params, &endpoint));
        OK(uct_ep_get_address(endpoint, (void *)address));
        trade(address);
        OK(uct_ep_connect_to_ep(endpoint, (void *)device, (void *)address));
    } else {
        OK(uct_iface_get_address(interface, (void *)address));
        trade(address);
        params.field_mask |= UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR;
        OK(uct_ep_create(&params, &endpoint));
    }
}

static void do_nothing(uct_completion_t *completion) {
    (void)completion;
}

static void await(ucs_status_t started, const uct_completion_t *completion) {
    require_equal(started, UCS_INPROGRESS, "the atomic's status");
    for (double deadline = now() + PATIENCE; completion->count; progress(NULL))
        require(now() < deadline, "the atomic completes");
    require_equal(completion->status, UCS_OK, "the atomic's outcome");
}

PAIR_CASE(each_returns_what_the_last_left) {
    static uint64_t word = 1;
    open_domain();
    open_interface();
    connect_endpoint();

    char packed[ROOM];
    uct_mem_h memory;
    uct_rkey_bundle_t key;
    OK(uct_md_mem_reg(domain, &word, sizeof word, UCT_MD_MEM_ACCESS_ALL, &memory));
    OK(uct_md_mkey_pack(domain, memory, packed));
    trade(packed);
    OK(uct_rkey_unpack(component, packed, &key));
    // The upper half is a second key, for atomics at an offset. Without DEVX, UCX 1.22 adds the
    // offset although it has no such key, so this says that there is none.
    key.rkey |= ~(uct_rkey_t)UINT32_MAX;
    uint64_t remote = swap((uintptr_t)&word), expected = 1, held;

    for (uint64_t round = 0; round < ROUNDS; round++) {
        uct_completion_t added = {do_nothing, 1, UCS_OK}, swapped = added;
        HERE(await(uct_ep_atomic64_fetch(endpoint, UCT_ATOMIC_OP_ADD, round, &held, remote,
                                         key.rkey, &added),
                   &added));
        CHECK_EQ(held, expected);
        expected += round;
        // Every other comparison fails.
        HERE(await(uct_ep_atomic_cswap64(endpoint, expected + round % 2, 3 * expected, remote,
                                         key.rkey, &held, &swapped),
                   &swapped));
        CHECK_EQ(held, expected);
        expected *= round % 2 ? 1 : 3;
    }
    meet();
    CHECK_EQ(word, expected);
}
