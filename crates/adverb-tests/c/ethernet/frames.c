// Frames between two processes, and what the NIC does to them on the way.
#include <string.h>
#include <unistd.h>

#include "station.h"

// A station whose peer takes every frame.
static struct end *wired(void) {
    struct end *e = station(NULL);
    ON(RESPONDER)
        steer(e->qp, RULE(.type = IBV_FLOW_ATTR_ALL_DEFAULT));
    return e;
}

PAIR_CASE(arrive_whole_and_padded) {
    struct end *e = wired();
    for (size_t length = 0; length < 2000; length = 2 * length + 1) {
        ON(REQUESTER)
            send_packet(e, PACKET(.length = length), length < 20 ? IBV_SEND_INLINE : 0);
        ON(RESPONDER)
            arrives(e, .length = length);
    }
}

PAIR_CASE(a_completion_names_its_qp) {
    struct end *e = wired();
    ON(REQUESTER)
        transmit(e);
    ON(RESPONDER)
        CHECK_EQ(arrives(e).qp_num, e->qp->qp_num);
}

PAIR_CASE(receives_from_init_serve_in_rtr_and_again_after_reset) {
    struct end *e = side == REQUESTER ? station(NULL) : early_station(NULL);
    ON(RESPONDER)
        steer(e->qp, RULE(), SPEC(ipv4, IPV4));
    for (int round = 0; round < 2; round++) {
        ON(RESPONDER) {
            enter(e, IBV_QPS_RTR);
            expect_nothing(e->recv_cq);
        }
        ON(REQUESTER)
            transmit(e, .seed = round);
        ON(RESPONDER) {
            CHECK_EQ(arrives(e, .seed = round).wr_id, 5 * round);
            enter(e, IBV_QPS_RESET);
            enter(e, IBV_QPS_INIT);
            receive(e, .id = 5, AT(e, 5 * SLOT), .length = SLOT);
        }
    }
}

PAIR_CASE(checksums_are_filled_in_when_asked_for) {
    struct end *e = wired();
    struct packet packets[] = {PACKET(), PACKET(OVER_TCP, .length = 333), PACKET(.vlan = 5),
                               PACKET(OVER_IPV6), PACKET(OVER_IPV6, OVER_TCP)};
    for (size_t i = 0; i < COUNT(packets); i++) {
        struct packet unsummed = packets[i];
        unsummed.unsummed = true;
        ON(REQUESTER) {
            send_packet(e, unsummed, IBV_SEND_IP_CSUM);
            send_packet(e, unsummed, 0);
        }
        ON(RESPONDER) {
            CHECK_EQ(await_packet(e, packets[i]).wc_flags, i < 3 ? IBV_WC_IP_CSUM_OK : 0);
            CHECK_EQ(await_packet(e, unsummed).wc_flags, 0);
        }
    }
}

enum { MSS = 1000, STREAM = 4500 };

// The header is overwritten as soon as the call that takes it returns.
static void post_tso(struct end *e, struct packet packet, bool by_builder) {
    uint8_t header[MAX_HEADER];
    uint16_t size = build(header, packet);
    fill(e->buffer + OUTBOX, STREAM, 0);
    struct ibv_sge list[] = {entry(e, OUTBOX, 1234), entry(e, OUTBOX + 1234, STREAM - 1234)};
    if (by_builder) {
        struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(e->qp);
        ibv_wr_start(qp);
        qp->wr_id = 7, qp->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_IP_CSUM;
        ibv_wr_send_tso(qp, header, size, MSS);
        explicit_bzero(header, size);
        ibv_wr_set_sge_list(qp, COUNT(list), list);
        OK(ibv_wr_complete(qp));
    } else {
        struct ibv_send_wr *bad, wr = {.wr_id = 7,
                                       .sg_list = list,
                                       .num_sge = COUNT(list),
                                       .opcode = IBV_WR_TSO,
                                       .send_flags = IBV_SEND_SIGNALED | IBV_SEND_IP_CSUM,
                                       .tso = {header, size, MSS}};
        OK(ibv_post_send(e->qp, &wr, &bad));
        explicit_bzero(header, size);
    }
    CHECK_EQ(sent(e, 7).opcode, IBV_WC_TSO);
}

PAIR_CASE(tso_cuts_a_stream_into_segments) {
    struct end *e = wired();
    struct packet starts[] = {PACKET(OVER_TCP, .id = 0xfffe, .vlan = 9),
                              PACKET(OVER_TCP, OVER_IPV6)};
    for (size_t i = 0; i < 2 * COUNT(starts); i++) {
        struct packet p = starts[i / 2];
        p.sequence = -2500, p.tcp_flags = CWR | ACK | PSH | FIN, p.length = 0, p.unsummed = true;
        ON(REQUESTER)
            post_tso(e, p, i % 2);
        ON(RESPONDER)
            for (p.unsummed = false; p.seed < STREAM; p.seed += MSS, p.sequence += MSS, p.id++) {
                bool is_last = p.seed + MSS >= STREAM;
                p.length = is_last ? STREAM - p.seed : MSS;
                p.tcp_flags = ACK | (p.seed ? 0 : CWR) | (is_last ? PSH | FIN : 0);
                await_packet(e, p);
            }
    }
}

// The first frame leaves the others out of step with a ring of descriptors, so one straddles its
// end.
PAIR_CASE(tso_goes_round_the_send_queue) {
    struct end *e = wired();
    ON(REQUESTER)
        transmit(e);
    ON(RESPONDER)
        arrives(e);
    for (uint32_t round = 0; round < 160; round++) {
        ON(REQUESTER)
            post_tso(e, PACKET(OVER_TCP, .sequence = round, .length = 0), round % 2);
        ON(RESPONDER)
            for (size_t at = 0; at < STREAM; at += MSS) {
                size_t length = at + MSS < STREAM ? MSS : STREAM - at;
                uint64_t slot = arrives(e, OVER_TCP, .sequence = round + at, .id = at / MSS,
                                        .seed = at, .length = length)
                                    .wr_id;
                receive(e, .id = slot, AT(e, slot * SLOT), .length = SLOT);
            }
    }
}

PAIR_CASE(a_flood_loses_nothing_while_receives_are_replaced) {
    enum { FRAMES = 3000 };
    struct end *e = wired();
    for (int i = 0; side == REQUESTER && i < FRAMES; i++)
        transmit(e, .length = 1400, .seed = i);
    for (int i = 0; side == RESPONDER && i < FRAMES; i++) {
        uint64_t slot = arrives(e, .length = 1400, .seed = i).wr_id;
        receive(e, .id = slot, AT(e, slot * SLOT), .length = SLOT);
    }
    meet();
}

// The receiver would need minutes for all the frames.
PAIR_CASE(a_flood_to_a_slow_receiver_holds_up_no_other_qp) {
    enum { FRAMES = 4000 };
    struct end *e = wired(), *rc = connected();
    ON(RESPONDER)
        receive(rc);
    for (int i = 0; side == REQUESTER && i < FRAMES; i++)
        transmit(e);
    if (side == REQUESTER)
        perform(rc);
    struct ibv_wc wc;
    for (int taken = 0; side == RESPONDER && !poll_for(rc->recv_cq, 0.001, &wc); taken++) {
        CHECK(taken < FRAMES / 10);
        if (ibv_poll_cq(e->recv_cq, 1, &wc) == 1)
            receive(e, .id = wc.wr_id, AT(e, wc.wr_id * SLOT), .length = SLOT);
        usleep(50000);
    }
}

PAIR_CASE(too_long_for_its_receive) {
    struct end *e = wired();
    ON(REQUESTER)
        transmit(e, .length = SLOT);
    ON(RESPONDER) {
        expect(e->recv_cq, 0, IBV_WC_LOC_LEN_ERR);
        expect(e->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
    }
}

CASE(too_short_or_long_for_ethernet) {
    for (uint32_t *length = (uint32_t[]){ETHERNET - 1, 9217, 0}; *length; length++) {
        struct end *e = station(NULL);
        post(e, .length = *length);
        expect(e->send_cq, 0, IBV_WC_LOC_LEN_ERR);
    }
}

CASE(only_sends_can_be_posted) {
    struct end *e = station(NULL);
    struct ibv_send_wr *bad, wr = {.opcode = IBV_WR_TSO, .tso = {e->buffer, 2 * MAX_HEADER, MSS}};
    CHECK_EQ(ibv_post_send(e->qp, &wr, &bad), EINVAL);
    CHECK_EQ(try_post(e, WRITE), EINVAL);
    transmit(e);
}

CASE(a_stripped_vlan_tag_is_in_the_completion) {
    struct end *sender = station(NULL), *whole = station(NULL);
    struct end *stripped = flagged_station(NULL, IBV_QP_CREATE_CVLAN_STRIPPING);
    steer(whole->qp, RULE(.type = IBV_FLOW_ATTR_SNIFFER));
    steer(stripped->qp, RULE(.type = IBV_FLOW_ATTR_SNIFFER));
    transmit(sender, .vlan = 0x2005);
    arrives(whole, .vlan = 0x2005);
    arrives(stripped);
    struct ibv_cq_ex *cq = (struct ibv_cq_ex *)stripped->recv_cq;
    for (uint16_t vlan = 0; vlan <= 0x300; vlan += 0x300) {
        transmit(sender, .vlan = vlan);
        for (double end = now() + PATIENCE; ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0});)
            CHECK(now() < end);
        CHECK_EQ(ibv_wc_read_cvlan(cq), vlan);
        ibv_end_poll(cq);
    }
}
