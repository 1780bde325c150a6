//! What a process says about itself.

use adverb_verbs::{Failure, PortCounters, QpNumber, QpState, QpType, Status};
use serde::{Deserialize, Serialize};

/// A process's use of the NIC at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The monotonic clock at that moment, in nanoseconds.
    pub time: u64,
    /// The name of its program.
    pub command: String,
    /// Its traffic since it joined the fabric. An access that it made directly in a peer's
    /// memory counts here as both sent and received.
    pub counters: PortCounters,
    /// Its regions and windows.
    pub memory_keys: u32,
    /// Its protection domains.
    pub pds: u32,
    /// Its completion queues.
    pub cqs: u32,
    /// Its completion channels.
    pub channels: u32,
    /// Its other objects, on each device.
    pub devices: Vec<DeviceReport>,
    /// Its queue pairs.
    pub qps: Vec<QpReport>,
    /// Its latest failures, oldest first. Their queue pairs may be gone.
    pub failures: Vec<QpFailure>,
}

/// A process's objects on one device, each with its handle.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceReport {
    /// The device's name.
    pub name: String,
    /// How many contexts have it open.
    pub contexts: u32,
    /// The protection domains.
    pub pds: Vec<u32>,
    /// The completion queues, and their sizes.
    pub cqs: Vec<(u32, u32)>,
    /// The regions, and their PDs and lengths.
    pub regions: Vec<(u32, u32, u64)>,
    /// The shared receive queues, and their PDs.
    pub srqs: Vec<(u32, u32)>,
}

/// A queue pair at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpReport {
    /// Its address on the fabric.
    pub number: QpNumber,
    /// The name of its device.
    pub device: String,
    /// Its port, which is the first until it has been given one.
    pub port: u8,
    /// Its transport.
    pub kind: QpType,
    /// Its state.
    pub state: QpState,
    /// The queue pair that it is connected to.
    pub peer: Option<QpNumber>,
    /// The handle of its protection domain.
    pub pd: u32,
    /// Those of the CQs of its sends and its receives.
    pub cqs: [u32; 2],
    /// The first sequence numbers that it was given, to send and to receive.
    pub psns: (u32, u32),
    /// The slots of its send queue that are taken.
    pub send_queue: Fill,
    /// The receives that wait for a message, in its own queue or its shared one.
    pub receive_queue: Fill,
    /// The unpolled completions where its sends complete.
    pub send_cq: Fill,
    /// The unpolled completions where its receives complete.
    pub receive_cq: Fill,
    /// The requests that its send queue has finished since it left RESET. It wraps.
    pub completed: u32,
    /// If its oldest request is being retried, the status that it gets if that is in vain.
    pub retrying: Option<Status>,
}

/// How full a queue is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fill {
    /// The entries that it holds.
    pub used: u32,
    /// The most that it can.
    pub capacity: u32,
}

/// What began the flush of a queue pair.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpFailure {
    /// The queue pair.
    pub qp: QpNumber,
    /// The status, and why.
    pub failure: Failure,
}
