//! Each kind of traffic, through each interface, on each family and transport.

use crate::api::Path;
use crate::row::{Row, Subject, Table};
use crate::traffic::{Interface, Site, Traffic, Work};
use crate::unit::Unit::{self, BytesPerSecond, MessagesPerSecond, Seconds};

const GRID: Table = Table::new("Every interface on every device");

const WORKS: [(&str, &str, Unit, Work, u64); 9] = [
    ("send-lat", "Send latency", Seconds, Work::SendLatency, 8),
    ("write-lat", "Write latency", Seconds, Work::WriteLatency, 8),
    ("read-lat", "Read latency", Seconds, Work::ReadLatency, 8),
    ("atomic-lat", "Atomic latency", Seconds, Work::AtomicLatency, 8),
    ("send-rate", "Send rate", MessagesPerSecond, Work::SendStream, 8),
    ("write-rate", "Write rate", MessagesPerSecond, Work::WriteStream, 8),
    ("send-bw", "Send bandwidth", BytesPerSecond, Work::SendStream, 7001),
    ("write-bw", "Write bandwidth", BytesPerSecond, Work::WriteStream, 200_003),
    ("read-bw", "Read bandwidth", BytesPerSecond, Work::ReadStream, 200_003),
];

const INTERFACES: [Interface; 4] = [
    Interface::Classic,
    Interface::Extended,
    Interface::Rust(Path::Safe),
    Interface::Rust(Path::Async),
];

const SITES: [Site; 10] = [
    Site::SOFT,
    Site::Devices,
    Site::Users,
    Site::Nic("efa"),
    Site::Nic("irdma"),
    Site::Nic("bnxt_re"),
    Site::Nic("qedr"),
    Site::Nic("mlx5"),
    Site::Network("roce"),
    Site::Network("iwarp"),
];

/// Each is set beside the same work through the classic calls on the software NIC.
pub fn cells() -> Vec<Row> {
    let mut cells = Vec::new();
    for (stem, title, unit, work, size) in WORKS {
        let plainest = Traffic { work, interface: Interface::Classic, site: Site::SOFT };
        for interface in INTERFACES {
            let title = &*format!("{title}, {}", interface.label()).leak();
            let all = SITES.map(|site| Traffic { work, interface, site });
            cells.extend(all.into_iter().filter(is_offered).map(|traffic| {
                let column = traffic.site.name();
                let stem = format!("grid-{stem}-{}-{column}", interface.name()).leak();
                let row = GRID.row(stem, title, unit, Subject::Traffic(traffic));
                Row { size, column: Some(column), ..row.beside(Subject::Traffic(plainest)) }
            }));
        }
    }
    cells
}

/// docs/features.md has the same facts.
fn is_offered(&Traffic { work, interface, site }: &Traffic) -> bool {
    let is_send = matches!(work, Work::SendLatency | Work::SendStream);
    match (site.name(), interface) {
        ("efa" | "irdma" | "iwarp", _) if work == Work::AtomicLatency => false,
        ("efa", Interface::Classic) => is_send,
        ("irdma", Interface::Extended) => false,
        _ => true,
    }
}
