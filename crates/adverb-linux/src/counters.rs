//! The names that each family's kernel driver gives to its hardware counters.

use adverb_families::Nic;
use adverb_verbs::PortCounters;

/// The hardware counters of a port with this traffic.
pub fn hardware(_kind: Nic, port: &PortCounters) -> Vec<(&'static str, u64)> {
    vec![
        ("tx_bytes", port.sent_bytes),
        ("rx_bytes", port.received_bytes),
        ("discarded", port.discarded),
        ("out_of_buffer", port.out_of_buffer),
        ("qkey_violations", port.qkey_violations),
    ]
}
