//! What a port counts.

use std::array;

/// The traffic that has crossed a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PortCounters {
    /// Packets sent.
    pub sent_packets: u64,
    /// Payload bytes sent.
    pub sent_bytes: u64,
    /// Packets received.
    pub received_packets: u64,
    /// Payload bytes received.
    pub received_bytes: u64,
    /// Unreliable messages dropped because no receive was posted.
    pub out_of_buffer: u64,
    /// Datagrams dropped for having the wrong Q_Key.
    pub qkey_violations: u64,
    /// Packets from other hosts that were malformed, out of sequence or for no queue pair.
    pub discarded: u64,
    /// Requests and their failures. Only a model counts these.
    pub statistics: [u64; Statistic::COUNT],
}

impl PortCounters {
    /// One of its statistics.
    pub fn get(&self, statistic: Statistic) -> u64 {
        self.statistics[statistic as usize]
    }

    /// The traffic of both.
    #[must_use]
    pub fn plus(&self, other: &Self) -> Self {
        self.combine(other, u64::wrapping_add)
    }

    /// The traffic after an `earlier` reading.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::wrapping_sub)
    }

    fn combine(&self, other: &Self, each: fn(u64, u64) -> u64) -> Self {
        Self {
            sent_packets: each(self.sent_packets, other.sent_packets),
            sent_bytes: each(self.sent_bytes, other.sent_bytes),
            received_packets: each(self.received_packets, other.received_packets),
            received_bytes: each(self.received_bytes, other.received_bytes),
            out_of_buffer: each(self.out_of_buffer, other.out_of_buffer),
            qkey_violations: each(self.qkey_violations, other.qkey_violations),
            discarded: each(self.discarded, other.discarded),
            statistics: array::from_fn(|at| each(self.statistics[at], other.statistics[at])),
        }
    }
}

/// A count of requests, or of something that befell them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Statistic {
    /// Sends that succeeded.
    Sends,
    /// Their bytes.
    SendBytes,
    /// RDMA writes that succeeded.
    Writes,
    /// Their bytes.
    WriteBytes,
    /// RDMA reads that succeeded.
    Reads,
    /// Their bytes.
    ReadBytes,
    /// Atomics that succeeded.
    Atomics,
    /// Peers' sends that were received.
    ServedSends,
    /// Their bytes.
    ServedSendBytes,
    /// Peers' RDMA writes that were carried out.
    ServedWrites,
    /// Their bytes.
    ServedWriteBytes,
    /// Peers' RDMA reads that were accepted.
    ServedReads,
    /// Their bytes.
    ServedReadBytes,
    /// Peers' atomics that were carried out.
    ServedAtomics,
    /// Requests of send queues that completed in error, flushed ones among them.
    FailedRequests,
    /// Those that were RDMA writes.
    FailedWrites,
    /// Those that were RDMA reads.
    FailedReads,
    /// Those that were flushed.
    FlushedRequests,
    /// Those with `IBV_WC_LOC_PROT_ERR`.
    LocalProtectionErrors,
    /// Those with `IBV_WC_REM_ACCESS_ERR`.
    RemoteAccessErrors,
    /// Those with `IBV_WC_REM_INV_REQ_ERR`.
    RemoteInvalidRequests,
    /// Those with `IBV_WC_REM_OP_ERR`.
    RemoteOperationErrors,
    /// Those with `IBV_WC_RETRY_EXC_ERR`.
    RetriesExceeded,
    /// Those with `IBV_WC_RNR_RETRY_EXC_ERR`.
    RnrRetriesExceeded,
    /// Receives that completed in error, flushed ones among them.
    FailedReceives,
    /// Those that were flushed.
    FlushedReceives,
    /// Those that were too short for their message.
    ShortReceives,
    /// Peers' requests that their rkeys did not allow.
    RefusedAccesses,
    /// RNR NAKs that came.
    RnrNaks,
    /// Times that a request went unanswered.
    Timeouts,
    /// NAKs that came for a packet out of sequence.
    SequenceNaks,
    /// Packets that came after a gap.
    OutOfSequence,
}

impl Statistic {
    /// How many there are.
    pub const COUNT: usize = Self::OutOfSequence as usize + 1;
}
