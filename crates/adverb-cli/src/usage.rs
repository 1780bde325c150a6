//! What a command did with the NIC: the measure by which `adverb test` and `adverb matrix` judge it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use adverb_nic::inspect::Inspector;
use adverb_nic::{Config, tally};
use adverb_sys::tally::{Count, Remark, Tally};
use anyhow::Result;
use serde::Serialize;

/// Counts the use of one fabric, or of those of a cluster's hosts.
pub struct Meter {
    fabrics: Vec<(Inspector, Tally)>,
    /// Whether peers may be on other machines, where what they receive is not counted.
    has_unseen_peers: bool,
    bytes_at_start: u64,
}

/// What a [`Meter`] has counted.
#[derive(Serialize)]
pub struct Usage {
    pub progress: Progress,
    /// The payload that arrived.
    pub bytes: u64,
    pub qps: u64,
    pub connected_qps: u64,
    pub errors: Remarks,
    pub findings: Remarks,
}

/// The furthest step that any process took.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    None,
    Listed,
    Opened,
    Connected,
    Transferred,
}

/// How many there were, and the first few that differ.
#[derive(Default, Serialize)]
pub struct Remarks {
    pub count: u64,
    pub messages: Vec<String>,
}

impl Meter {
    /// Starts to count the programs that start from now on.
    pub fn start(fabrics: Vec<PathBuf>, has_unseen_peers: bool) -> Result<Self> {
        let watch = |fabric: PathBuf| {
            let tally = tally::create(&fabric)?;
            Ok((Inspector::open(&Config { fabric, ..Config::default() })?, tally))
        };
        let fabrics = fabrics.into_iter().map(watch).collect::<Result<_>>()?;
        let meter = Self { fabrics, has_unseen_peers, bytes_at_start: 0 };
        Ok(Self { bytes_at_start: meter.bytes(), ..meter })
    }

    /// What it has counted so far.
    pub fn read(&self) -> Usage {
        let sum = |what| self.tallies().map(|tally| tally.get(what)).sum::<u64>();
        let bytes = self.bytes() + sum(Count::ClusterBytes);
        let steps = [
            (bytes, Progress::Transferred),
            (sum(Count::ConnectedQps), Progress::Connected),
            (sum(Count::Opens), Progress::Opened),
            (sum(Count::Listings), Progress::Listed),
        ];
        let furthest = steps.into_iter().find(|&(count, _)| count > 0);
        Usage {
            progress: furthest.map_or(Progress::None, |(_, step)| step),
            bytes,
            qps: sum(Count::Qps),
            connected_qps: sum(Count::ConnectedQps),
            errors: self.remarks(Remark::Error),
            findings: self.remarks(Remark::Finding),
        }
    }

    /// Adds what it has counted in a cluster to the tally of the command that started the cluster.
    pub fn add_to(&self, outer: &Tally) {
        self.tallies().for_each(|tally| outer.absorb(tally));
        outer.add(Count::ClusterBytes, self.bytes());
    }

    fn tallies(&self) -> impl Iterator<Item = &Tally> {
        self.fabrics.iter().map(|(_, tally)| tally)
    }

    /// A request that nobody takes is counted as sent, so where it can this counts what is received.
    fn bytes(&self) -> u64 {
        let ports = Vec::from_iter(self.fabrics.iter().flat_map(|(fabric, _)| fabric.ports()));
        let received: u64 = ports.iter().map(|port| port.counters.received_bytes).sum();
        let sent: u64 = ports.iter().map(|port| port.counters.sent_bytes).sum();
        let total = if self.has_unseen_peers { received.max(sent) } else { received };
        total.saturating_sub(self.bytes_at_start)
    }

    fn remarks(&self, kind: Remark) -> Remarks {
        let (mut all, mut seen) = (Remarks::default(), BTreeSet::new());
        for (count, messages) in self.tallies().map(|tally| tally.remarks(kind)) {
            all.count += count;
            all.messages.extend(messages.into_iter().filter(|it| seen.insert(it.clone())));
        }
        all
    }
}

impl Progress {
    /// Where the command stopped, if that was before any traffic.
    pub fn shortfall(self) -> Option<&'static str> {
        Some(match self {
            Self::None => "it never listed the devices",
            Self::Listed => "it listed the devices, but never opened one",
            Self::Opened => "it opened a device, but never connected a QP",
            Self::Connected => "it connected a QP, but no data arrived",
            Self::Transferred => return None,
        })
    }
}
