//! The hardware counters of each family, under the names that its kernel driver gives them.
//!
//! One that the software NIC cannot count is left out, rather than shown as zero.

use adverb_families::Nic;
use adverb_verbs::Statistic::*;
use adverb_verbs::{PortCounters, Statistic};

/// From `hw/mlx5/counters.c`.
const MLX5: &[(&str, Statistic)] = &[
    ("rx_write_requests", ServedWrites),
    ("rx_read_requests", ServedReads),
    ("rx_atomic_requests", ServedAtomics),
    ("out_of_sequence", OutOfSequence),
    ("rnr_nak_retry_err", RnrNaks),
    ("packet_seq_err", SequenceNaks),
    ("local_ack_timeout_err", Timeouts),
    ("resp_local_length_error", ShortReceives),
    ("resp_cqe_error", FailedReceives),
    ("req_cqe_error", FailedRequests),
    ("req_remote_invalid_request", RemoteInvalidRequests),
    ("req_remote_access_errors", RemoteAccessErrors),
    ("resp_remote_access_errors", RefusedAccesses),
    ("resp_cqe_flush_error", FlushedReceives),
    ("req_cqe_flush_error", FlushedRequests),
    ("req_transport_retries_exceeded", RetriesExceeded),
    ("req_rnr_retries_exceeded", RnrRetriesExceeded),
];

/// From `hw/efa/efa_verbs.c`.
const EFA: &[(&str, Statistic)] = &[
    ("send_bytes", SendBytes),
    ("send_wrs", Sends),
    ("recv_bytes", ServedSendBytes),
    ("recv_wrs", ServedSends),
    ("rdma_read_wrs", Reads),
    ("rdma_read_bytes", ReadBytes),
    ("rdma_read_wr_err", FailedReads),
    ("rdma_read_resp_bytes", ServedReadBytes),
    ("rdma_write_wrs", Writes),
    ("rdma_write_bytes", WriteBytes),
    ("rdma_write_wr_err", FailedWrites),
    ("rdma_write_recv_bytes", ServedWriteBytes),
    ("retrans_timeout_events", Timeouts),
    ("unresponsive_remote_events", RetriesExceeded),
];

/// From `hw/bnxt_re/hw_counters.c`.
const BNXT_RE: &[(&str, Statistic)] = &[
    ("local_ack_timeout_err", Timeouts),
    ("packet_seq_err", SequenceNaks),
    ("max_retry_exceeded", RetriesExceeded),
    ("rnr_nak_retry_err", RnrNaks),
    ("local_protection_err", LocalProtectionErrors),
    ("req_remote_invalid_request", RemoteInvalidRequests),
    ("req_remote_access_errors", RemoteAccessErrors),
    ("remote_op_err", RemoteOperationErrors),
    ("resp_local_length_error", ShortReceives),
    ("out_of_sequence", OutOfSequence),
    ("tx_atomic_req", Atomics),
    ("tx_read_req", Reads),
    ("tx_write_req", Writes),
    ("tx_send_req", Sends),
    ("rx_atomic_requests", ServedAtomics),
    ("rx_read_requests", ServedReads),
    ("rx_write_requests", ServedWrites),
    ("rx_send_req", ServedSends),
    ("req_cqe_error", FailedRequests),
    ("resp_cqe_error", FailedReceives),
    ("resp_remote_access_errors", RefusedAccesses),
];

/// From `hw/irdma/verbs.c`.
const IRDMA: &[(&str, Statistic)] = &[
    ("InRdmaReads", ServedReads),
    ("InRdmaSends", ServedSends),
    ("InRdmaWrites", ServedWrites),
    ("OutRdmaReads", Reads),
    ("OutRdmaSends", Sends),
    ("OutRdmaWrites", Writes),
];

/// The hardware counters of a port with this traffic.
pub fn hardware(kind: Nic, port: &PortCounters) -> Vec<(&'static str, u64)> {
    // Every device has these, so that one test can read any.
    let mut all = vec![
        ("tx_bytes", port.sent_bytes),
        ("rx_bytes", port.received_bytes),
        ("discarded", port.discarded),
        ("out_of_buffer", port.out_of_buffer),
        ("qkey_violations", port.qkey_violations),
    ];
    let packets = [("tx_pkts", port.sent_packets), ("rx_pkts", port.received_packets)];
    let drops = port.discarded + port.out_of_buffer + port.qkey_violations;
    let statistics = match kind {
        Nic::Mlx5 => MLX5,
        Nic::Irdma => IRDMA,
        Nic::Efa => {
            all.extend(packets.into_iter().chain([("rx_drops", drops)]));
            EFA
        }
        Nic::BnxtRe => {
            all.extend(packets.into_iter().chain([("rx_roce_discards", drops)]));
            BNXT_RE
        }
        // qedr's kernel driver has none.
        Nic::Qedr | Nic::Soft | Nic::Host => &[],
    };
    all.extend(statistics.iter().map(|&(name, statistic)| (name, port.get(statistic))));
    all
}
