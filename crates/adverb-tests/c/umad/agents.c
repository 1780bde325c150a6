// Agents on /dev/infiniband/umad0, by the kernel's ABI. Every MAD goes to the port itself.
#include <endian.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_mad.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "case.h"

enum { CLASS = 0x09, GET = 1, SET = 2, RESPONSE = 0x81, METHOD = 3, STATUS = 5, DATA = 64 };

struct packet {
    struct ib_user_mad_hdr header;
    uint8_t mad[256];
};

static int enrol(int file, uint64_t methods) {
    struct ib_user_mad_reg_req2 agent = {
        .qpn = 1, .mgmt_class = CLASS, .mgmt_class_version = 1, .method_mask = {methods}};
    return ioctl(file, IB_USER_MAD_REGISTER_AGENT2, &agent);
}

static int open_agent(uint64_t methods) {
    int file = open("/dev/infiniband/umad0", O_RDWR);
    OK(enrol(file, methods));
    return file;
}

static struct packet request(uint8_t method, uint32_t timeout_ms) {
    struct ibv_context *context = MADE(ibv_open_device(MADE(ibv_get_device_list(NULL))[0]));
    struct packet packet = {
        .header = {.qpn = htobe32(1), .lid = htobe16(1), .grh_present = 1, .hop_limit = 1},
        .mad = {1, CLASS, 1, method, [15] = 7}};
    packet.header.timeout_ms = timeout_ms;
    OK(ibv_query_gid(context, 1, 0, (union ibv_gid *)packet.header.gid));
    OK(ibv_close_device(context));
    return packet;
}

static void put(int file, struct packet packet) {
    CHECK_EQ(write(file, &packet, sizeof packet), sizeof packet);
}

static struct packet take(int file) {
    struct packet packet = {0};
    ssize_t length = read(file, &packet, sizeof packet);
    CHECK_EQ(length, packet.header.length);
    return packet;
}

CASE(a_request_reaches_its_server_and_the_response_its_client) {
    int server = open_agent(1 << GET), client = open_agent(0);
    put(client, request(GET, 60000));
    struct packet packet = take(server);
    CHECK(packet.header.grh_present && packet.mad[METHOD] == GET);
    packet.mad[METHOD] = RESPONSE;
    packet.mad[DATA] = 42;
    put(server, packet);
    packet = take(client);
    CHECK(packet.header.status == 0 && packet.mad[15] == 7 && packet.mad[DATA] == 42);

    put(client, request(SET, 60000));
    packet = take(client);
    CHECK(packet.mad[METHOD] == RESPONSE && packet.mad[STATUS] == 0x0c);
}

CASE(an_unanswered_request_is_retried_and_times_out) {
    int server = open_agent(1 << GET), client = open_agent(0);
    struct packet packet = request(GET, 1);
    packet.header.retries = 2;
    put(client, packet);
    for (int try = 0; try < 3; try++)
        CHECK_EQ(take(server).mad[METHOD], GET);
    CHECK_EQ(take(client).header.status, ETIMEDOUT);
}

CASE(a_method_has_one_server_until_that_closes) {
    int first = open_agent(1 << GET), second = open_agent(1 << SET);
    CHECK(enrol(second, 1 << GET) == -1 && errno == EINVAL);
    OK(close(first));
    open_agent(1 << GET);
}

CASE(a_mad_that_cannot_be_sent_comes_back) {
    int client = open_agent(0);
    struct packet packet = request(GET, 60000);
    packet.header.id = 9;
    put(client, packet);
    CHECK_EQ(take(client).header.status, EIO);
    CHECK_EQ(write(client, "abc", 3), 3);
    CHECK_EQ(take(client).header.status, EINVAL);
}
