// Datagram rsockets.
#include "sockets.h"

CASE(each_arrives_whole_with_its_source) {
    int server = rsocket(AF_INET, SOCK_DGRAM, 0), client = rsocket(AF_INET, SOCK_DGRAM, 0);
    struct sockaddr_in address = bind_anywhere(server), source;
    uint8_t sent[4096], received[sizeof sent];
    for (size_t i = 0; i < sizeof sent; i++)
        sent[i] = byte_at(i);
    FAILS(rsend(client, sent, 1, 0), EDESTADDRREQ);
    OK(rconnect(client, (struct sockaddr *)&address, sizeof address));
    FAILS(rsend(client, sent, sizeof sent, 0), EMSGSIZE);
    for (size_t length = 0; length < 1000; length++) {
        socklen_t size = sizeof source;
        CHECK_EQ(rsend(client, sent, length, 0), length);
        CHECK_EQ(rrecvfrom(server, received, sizeof received, 0, (void *)&source, &size), length);
        CHECK_EQ(rsendto(server, received, length, 0, (void *)&source, size), length);
        memset(received, 0, length);
        CHECK_EQ(rrecv(client, received, sizeof received, MSG_WAITALL), length);
        OK(memcmp(received, sent, length));
    }
    OK(rclose(client) | rclose(server));
}
