//! Generates `docs/features.md` by trying each feature on each device, and checks it.

mod probe;

use adverb_nic::Config;
use adverb_verbs::{
    CqSpec, DeviceCapabilities, Immediate, Key, Operation, Operations, QpCapacities, QpType,
    RemoteAddress, WindowType,
};

use self::probe::{CQ, LEAST, Probe};
use super::target::{Target, device};

const INTRODUCTION: &str = "\
What each `--nic` offers on each `--link`, with our drivers. A test asks each device for each
feature, and reads its limits. The limits are those of the models, which real NICs may not share.
[`adverb matrix`](cli.md#adverb-matrix) runs a program on every column, and
[Drivers and models](drivers.md) has each family's refusals. SRD on `soft` is for Rust programs.";

type Row<T> = (&'static str, fn(&Probe) -> T);

const FEATURES: &[Row<bool>] = &[
    ("RC", |it| it.has(QpType::Rc)),
    ("UC", |it| it.has(QpType::Uc)),
    ("UD", |it| it.has(QpType::Ud)),
    ("XRC", |it| it.has(QpType::XrcSend)),
    ("SRD", |it| it.has(QpType::Srd)),
    ("DC", Probe::has_dc),
    ("Raw packets, with TSO", |it| it.creates(it.qp(QpType::Raw, Operations::TSO))),
    ("RSS", |it| it.has(QpType::Wq)),
    ("Multicast", |it| it.device.max_multicast_groups != 0),
    ("Read and write", |it| it.takes(Operation::Read(FAR)) && it.takes(Operation::Write(FAR))),
    ("Send with immediate", |it| it.takes(Operation::SendWithImmediate(NOTE))),
    ("Write with immediate", |it| it.takes(Operation::WriteWithImmediate(FAR, NOTE))),
    ("Send with invalidate", |it| it.takes(Operation::SendWithInvalidate(Key(0)))),
    ("Atomics", |it| it.takes(Operation::FetchAdd { target: FAR, add: 0 })),
    ("Atomic write", |it| it.takes(Operation::AtomicWrite { target: FAR, value: 0 })),
    ("`ibv_wr_*`", |it| it.creates(it.reliable(Operations::SEND))),
    ("SRQs", Probe::has_srqs),
    ("Resizing an SRQ", |it| it.device.capabilities.contains(DeviceCapabilities::SRQ_RESIZE)),
    ("Resizing a CQ", |it| it.context.create_cq(&CQ).unwrap().resize(1024).is_ok()),
    ("CQ moderation", |it| it.context.create_cq(&CQ).unwrap().moderate(Default::default()).is_ok()),
    ("Timestamps", |it| it.context.create_cq(&CqSpec { timestamps: true, ..CQ }).is_ok()),
    ("Windows of type 1", |it| it.context.alloc_window(it.pd, WindowType::Type1).is_ok()),
    ("Windows of type 2", |it| it.context.alloc_window(it.pd, WindowType::Type2).is_ok()),
    ("Re-registration", Probe::reregisters),
    ("On-demand paging", |it| it.device.on_demand.is_some()),
    ("Device memory", |it| it.context.alloc_device_memory(64).is_ok()),
];

const LIMITS: &[Row<u32>] = &[
    ("Requests in a queue", |it| it.device.max_qp_wr),
    ("Requests in an SRQ", |it| it.device.max_srq_wr),
    ("Entries in a CQ", |it| it.device.max_cqe),
    ("SGEs in a send", |it| it.most(|max_send_sge| QpCapacities { max_send_sge, ..LEAST })),
    ("Inline bytes", |it| it.most(|max_inline_data| QpCapacities { max_inline_data, ..LEAST })),
    ("Reads in flight", |it| it.device.max_initiator_depth),
    ("Bytes in a send", |it| it.port.max_message_size),
];

const FAR: RemoteAddress = RemoteAddress { address: 0, key: Key(0) };
const NOTE: Immediate = Immediate([0; 4]);

#[test]
fn the_page_is_current() {
    let directory = tempfile::tempdir_in("/tmp").unwrap();
    let config = Config { fabric: directory.path().join("fabric"), ..Config::default() };
    let targets = Target::all(&config).unwrap();
    let open =
        |it: &Target| Probe::new(&*device(it.nic, it.link.unwrap_or_default(), &config).unwrap());
    let probes = Vec::from_iter(targets.iter().map(open));
    let heading = |Target { nic, link, .. }: &Target| {
        link.map_or(format!("`{nic}`"), |link| format!("`{nic}` {link}"))
    };
    let mut page = format!("{INTRODUCTION}\n\n{}", line("", targets.iter().map(heading)));
    page += &format!("{}|\n", "|---".repeat(1 + targets.len()));
    for (name, has) in FEATURES {
        page += &line(name, probes.iter().map(|it| if has(it) { "yes" } else { "-" }.into()));
    }
    for (name, limit) in LIMITS {
        page += &line(name, probes.iter().map(limit).map(number));
    }
    crate::pages::check("Features", &page);
}

fn line(name: &str, cells: impl Iterator<Item = String>) -> String {
    cells.fold(format!("| {name} |"), |line, cell| format!("{line} {cell} |")) + "\n"
}

fn number(value: u32) -> String {
    if value == 0 { "-".into() } else { indicatif::HumanCount(value.into()).to_string() }
}
