//! The names of enumerations. Programs print them and scripts match them, so they are part of the
//! interface.

use std::ffi::{CStr, c_char, c_int};

/// Defines functions that give the name at the place of their argument in a list.
macro_rules! names {
    ($($function:ident: [$($name:expr),+ $(,)?];)+) => {$(
        entry! {
            fast fn $function(value: c_int) -> *const c_char {
                let name = usize::try_from(value).ok().and_then(|at| [$($name),+].get(at).copied());
                Ok(name.unwrap_or(UNKNOWN).as_ptr())
            }
        }
    )+};
}

const UNKNOWN: &CStr = c"unknown";

names! {
    ibv_node_type_str: [
        UNKNOWN, c"InfiniBand channel adapter", c"InfiniBand switch", c"InfiniBand router",
        c"iWARP NIC", c"usNIC", c"usNIC UDP", c"unspecified",
    ];
    ibv_port_state_str: [
        c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer",
    ];
    ibv_event_type_str: [
        c"CQ error", c"local work queue catastrophic error",
        c"invalid request local work queue error", c"local access violation work queue error",
        c"communication established", c"send queue drained", c"path migrated",
        c"path migration request error", c"local catastrophic error", c"port active",
        c"port error", c"LID change", c"P_Key change", c"SM change", c"SRQ catastrophic error",
        c"SRQ limit reached", c"last WQE reached", c"client reregistration", c"GID table change",
        c"WQ fatal", c"Device link speed change",
    ];
    ibv_wc_status_str: [
        c"success", c"local length error", c"local QP operation error",
        c"local EE context operation error", c"local protection error",
        c"Work Request Flushed Error", c"memory management operation error",
        c"bad response error", c"local access error", c"remote invalid request error",
        c"remote access error", c"remote operation error", c"transport retry counter exceeded",
        c"RNR retry counter exceeded", c"local RDD violation error", c"remote invalid RD request",
        c"aborted error", c"invalid EE context number", c"invalid EE context state",
        c"fatal error", c"response timeout error", c"general error", c"TM error",
        c"TM software rendezvous",
    ];
    ibv_wr_opcode_str: [
        c"rdma-write", c"rdma-write-with-imm", c"send", c"send-with-imm", c"rdma-read",
        c"atomic-cmp-and-swp", c"atomic-fetch-and-add", c"local-inv", c"bind-mw", c"send-with-inv",
        c"tso", c"driver1", UNKNOWN, UNKNOWN, c"flush", c"atomic-write",
    ];
}
