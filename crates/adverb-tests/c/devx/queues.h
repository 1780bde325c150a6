// Commands to the firmware, and the queues that they make.
#pragma once

#include <infiniband/mlx5dv.h>

#include "work.h"

// A field of a mailbox: its first bit, and how many it has.
struct field {
    unsigned at, bits;
};
#define FIELD(at, bits) ((struct field){at, bits})

#define OPCODE FIELD(0, 16)
#define OP_MOD FIELD(0x30, 16)
#define NUMBER FIELD(0x48, 24)
#define STATUS FIELD(0, 8)
#define SYNDROME FIELD(0x20, 32)

#define CQC(at, bits) FIELD(0x80 + (at), bits)
#define CQ_DBR_UMEM CQC(0x20, 32)
#define CQ_LOG_SIZE CQC(0x63, 5)
#define CQ_UAR CQC(0x68, 24)
#define CQ_EQN CQC(0xb8, 8)
#define CQ_DBR_OFFSET CQC(0x1c0, 64)
#define CQ_OFFSET FIELD(0x280, 64)
#define CQ_UMEM FIELD(0x2c0, 32)

#define WQ(at, bits) FIELD(0x280 + (at), bits)
#define RMP_STATE FIELD(0x108, 4)
#define RMP_PD WQ(0x48, 24)
#define RMP_LOG_STRIDE WQ(0x10c, 4)

#define QPC(at, bits) FIELD(0xc0 + (at), bits)
#define PATH(at, bits) QPC(0xc0 + (at), bits)
#define QP_OPTIONS FIELD(0x80, 32)
#define QP_STATE QPC(0, 4)
#define QP_SERVICE QPC(0x8, 8)
#define QP_PD QPC(0x28, 24)
#define QP_MTU QPC(0x40, 3)
#define QP_LOG_SQ_SIZE QPC(0x51, 4)
#define QP_UAR QPC(0x68, 24)
#define QP_PEER QPC(0xa8, 24)
#define QP_PORT PATH(0x128, 8)
#define QP_SEND_CQ QPC(0x3e8, 24)
#define QP_LOG_RRA_MAX QPC(0x488, 3)
#define QP_RWE QPC(0x491, 1)
#define QP_RQ_TYPE QPC(0x565, 3)
#define QP_RMP QPC(0x568, 24)

enum {
    QUERY_HCA_CAP = 0x100,
    CREATE_CQ = 0x400,
    CREATE_QP = 0x500,
    RST2INIT = 0x502,
    INIT2RTR,
    RTR2RTS,
    RTS2RTS,
    TO_ERR = 0x507,
    TO_RST = 0x50a,
    QUERY_QP,
    CREATE_RMP = 0x90c,
};
enum { BAD_PARAMETER = 3, BAD_RESOURCE = 5, BAD_QP_STATE = 0x10, BAD_INPUT_LENGTH = 0x50 };
enum receives { OWN_RING, LINKED_RMP, CYCLIC_RMP };
enum { LOG_DEPTH = 3, DEPTH = 1 << LOG_DEPTH, USER_INDEX = 0xabcde };

struct mailbox {
    uint8_t bytes[272];
};
// An input and an output, as the calls take them.
#define MAILBOXES(in, out) in, sizeof(struct mailbox), out, sizeof(struct mailbox)

// A ring at the start of a umem, whose doorbell record lies at RECORD.
enum { RECORD = 2048, UMEM_SIZE = 4096 };
struct queue {
    uint8_t *ring;
    struct mlx5dv_devx_umem *umem;
    struct mlx5dv_devx_obj *object;
    uint32_t number, count;
};

// An RC queue pair of DEVX, whose peer is the end's own queue pair of verbs.
struct rig {
    struct end *e;
    enum receives receives;
    struct mlx5dv_devx_uar *uar;
    uint32_t pd, eq, received;
    struct queue cq, rmp, qp;
};

void set(void *mailbox, struct field field, uint64_t value);
uint64_t get(const void *mailbox, struct field field);
struct mailbox command(uint16_t opcode, uint32_t number);

// These give valid commands for the rig.
struct mailbox create_cq(const struct rig *r);
struct mailbox create_rmp(const struct rig *r);
struct mailbox create_qp(const struct rig *r);
struct mailbox transition(const struct rig *r, uint16_t opcode);

// A rig in RESET.
struct rig new_rig(enum receives receives);
// A rig in RTS, whose peer is too.
struct rig connected_rig(enum receives receives);
void modify(const struct rig *r, struct mailbox in);
struct mailbox query_rig(const struct rig *r);

// Posts a signaled send of LENGTH bytes from the start of the end's buffer.
void write_send(struct rig *r);
// Posts a receive of LENGTH bytes at this offset in the end's buffer.
void write_receive(struct rig *r, size_t offset);
void arm(const struct rig *r);
// Waits for the next CQE, which must be of this kind.
struct mlx5_cqe64 next_cqe(struct rig *r, uint8_t kind);
