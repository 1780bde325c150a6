//! The fields of the mailboxes, under their names in Linux's `mlx5_ifc.h`, or else in UCX's.

/// Each group starts `at` a bit of its mailbox. A field has its offset in that, and its bits.
macro_rules! fields {
    ($($(#[$meta:meta])* $group:ident at $start:literal { $($name:ident $at:literal $bits:literal),+ $(,)? })+) => {$(
        $(#[$meta])*
        pub mod $group {
            use crate::mlx5::model::devx::mailbox::Field;
            $(pub const $name: Field = Field { name: stringify!($name), at: $start + $at, bits: $bits };)+
        }
    )+};
}

fields! {
    /// `NUMBER` is that of the object which a command is about, or has made.
    header at 0 {
        OPCODE 0 16, VHCA_TUNNEL_ID 0x20 16, OP_MOD 0x30 16, OTHER_FUNCTION 0x40 1, NUMBER 0x48 24,
        PORT_NUM 0x4c 4, STATUS 0 8, SYNDROME 0x20 32,
    }
    hca_cap at 0x80 {
        LOG_MAX_SRQ_SZ 0x80 8, LOG_MAX_QP_SZ 0x88 8, LOG_MAX_QP 0x9b 5, LOG_MAX_SRQ 0xab 5,
        LOG_MAX_CQ_SZ 0xc8 8, LOG_MAX_CQ 0xdb 5, LOG_MAX_MKEY 0xea 6, LOG_MAX_RA_REQ_DC 0x12a 6,
        LOG_MAX_RA_RES_DC 0x13a 6, LOG_MAX_RA_REQ_QP 0x14a 6, LOG_MAX_RA_RES_QP 0x15a 6,
        PORT_TYPE 0x1b6 2, NUM_PORTS 0x1b8 8, LOG_MAX_MSG 0x1c3 5, CQE_VERSION 0x1fc 4,
        COMPACT_ADDRESS_VECTOR 0x200 1, UMR_MODIFY_ENTITY_SIZE_DISABLED 0x207 1,
        UMR_MODIFY_ATOMIC_DISABLED 0x208 1, DCT 0x21a 1, ROCE 0x21d 1, ATOMIC 0x21e 1, CQ_OI 0x220 1,
        UD 0x23d 1, UC 0x23e 1, RC 0x23f 1, LOG_PG_SZ 0x258 8, BF 0x260 1, LOG_BF_REG_SIZE 0x26b 5,
        MAX_WQE_SZ_SQ 0x290 16, MAX_WQE_SZ_RQ 0x2b0 16, MAX_WQE_SZ_SQ_DC 0x2d0 16, LOG_MAX_PD 0x32b 5,
        LOG_MAX_RMP 0x383 5, LOG_MAX_WQ_SZ 0x3db 5, LOG_MAX_UCTX 0x463 5, LOG_MAX_UMEM 0x46b 5,
        DEVICE_FREQUENCY_MHZ 0x4c0 32, DEVICE_FREQUENCY_KHZ 0x4e0 32,
    }
    atomic_caps at 0x80 {
        ATOMIC_REQ_8B_ENDIANNESS_MODE 0x40 2, SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1 0x46 1,
        ATOMIC_OPERATIONS 0x90 16, ATOMIC_SIZE_QP 0xb0 16, ATOMIC_SIZE_DC 0xd0 16,
    }
    vport at 0x80 {
        GRH_REQUIRED 0x103 1, PORT_PHYSICAL_STATE 0x110 4, PORT_STATE 0x118 4, VPORT_STATE 0x11c 4,
        SYSTEM_IMAGE_GUID 0x140 64, PORT_GUID 0x180 64, NODE_GUID 0x1c0 64, CAP_MASK1 0x200 32,
        LID 0x300 16, SM_LID 0x320 16, QKEY_VIOLATION_COUNTER 0x340 16,
    }
    cqc at 0x80 {
        APU_CQ 0x7 1, CQE_SZ 0x8 3, CC 0xb 1, OI 0xe 1, CQE_COMP_EN 0x11 1, DBR_UMEM_ID 0x20 32,
        LOG_CQ_SIZE 0x63 5, UAR_PAGE 0x68 24, CQ_PERIOD 0x84 12, CQ_MAX_COUNT 0x90 16, C_EQN 0xa0 32,
        DBR_ADDR 0x1c0 64, CQ_UMEM_OFFSET 0x200 64, CQ_UMEM_ID 0x240 32,
    }
    rmpc at 0x100 { STATE 0x8 4, BASIC_CYCLIC_RCV_WQE 0x20 1 }
    /// An RMP's ring.
    wq at 0x280 {
        WQ_TYPE 0 4, WQ_SIGNATURE 0x4 1, LWM 0x30 16, PD 0x48 24, DBR_ADDR 0x80 64,
        LOG_WQ_STRIDE 0x10c 4, LOG_WQ_SZ 0x11b 5, DBR_UMEM_ID 0x140 32, WQ_UMEM_ID 0x160 32,
        WQ_UMEM_OFFSET 0x180 64,
    }
    /// What the commands for a QP have around its context.
    qp at 0 {
        OPT_PARAM_MASK 0x80 32, ECE 0xa0 32, WQ_UMEM_OFFSET 0x800 64, WQ_UMEM_ID 0x840 32,
    }
    qpc at 0xc0 {
        STATE 0 4, ST 0x8 8, PM_STATE 0x13 2, RDMA_WR_DISABLED 0x15 1, OFFLOAD_TYPE 0x18 4,
        WQ_SIGNATURE 0x20 1, BLOCK_LB_MC 0x21 1, DP_ORDERING_0 0x26 1, DP_ORDERING_FORCE 0x27 1,
        PD 0x28 24, MTU 0x40 3, LOG_MSG_MAX 0x43 5, LOG_RQ_SIZE 0x49 4, LOG_RQ_STRIDE 0x4d 3,
        NO_SQ 0x50 1, LOG_SQ_SIZE 0x51 4, UAR_PAGE 0x68 24, SEND_DBR_MODE 0x80 2, USER_INDEX 0x88 24,
        REMOTE_QPN 0xa8 24, LOG_SRA_MAX 0x388 3, RETRY_COUNT 0x38d 3, RNR_RETRY 0x390 3,
        NEXT_SEND_PSN 0x3c8 24, LOG_NUM_DCI_STREAM_CHANNELS 0x3e3 5, CQN_SND 0x3e8 24,
        LOG_RRA_MAX 0x488 3, ATOMIC_MODE 0x48c 4, RRE 0x490 1, RWE 0x491 1, RAE 0x492 1,
        DP_ORDERING_1 0x49c 1, MIN_RNR_NAK 0x4a3 5, NEXT_RCV_PSN 0x4a8 24, CQN_RCV 0x4e8 24,
        DBR_ADDR 0x500 64, Q_KEY 0x540 32, RQ_TYPE 0x565 3, SRQN_RMPN_XRQN 0x568 24, CS_REQ 0x630 8,
        CS_RES 0x638 8, DBR_UMEM_ID 0x720 32,
    }
    /// A QP's primary path.
    ads at 0x180 {
        PKEY_INDEX 0x10 16, GRH 0x28 1, MLID 0x29 7, RLID 0x30 16, ACK_TIMEOUT 0x40 5,
        SRC_ADDR_INDEX 0x48 8, STAT_RATE 0x54 4, HOP_LIMIT 0x58 8, TCLASS 0x64 8, FLOW_LABEL 0x6c 20,
        RGID_HIGH 0x80 64, RGID_LOW 0xc0 64, DSCP 0x10a 6, ETH_PRIO 0x121 3, SL 0x124 4,
        VHCA_PORT_NUM 0x128 8,
    }
    dctc at 0x80 {
        OFFLOAD_TYPE 0x18 4, DP_ORDERING_FORCE 0x27 1, USER_INDEX 0x28 24, CQN 0x48 24,
        ATOMIC_MODE 0x68 4, RRE 0x6c 1, RWE 0x6d 1, RAE 0x6e 1, DP_ORDERING_1 0x74 1, CS_RES 0x88 8,
        MIN_RNR_NAK 0x93 5, SRQN_XRQN 0xa8 24, PD 0xc8 24, TCLASS 0xe0 8, FLOW_LABEL 0xec 20,
        DC_ACCESS_KEY 0x100 64, MTU 0x145 3, PORT 0x148 8, PKEY_INDEX 0x150 16,
        MY_ADDR_INDEX 0x168 8, HOP_LIMIT 0x178 8,
    }
}
