//! Generates `docs/features.md` by trying each feature on each device, and checks it.

use std::sync::Arc;

use adverb_nic::Config;
use adverb_verbs::provider::Context;
use adverb_verbs::{
    Access, CqId, CqSpec, DeviceAttributes, DeviceCapabilities, Memory, Operations, PdId,
    PortAttributes, QpCapacities, QpSpec, QpType, RegionSpec, SrqSpec, Token, WindowType,
};

use super::target::Target;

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
    ("Raw packets, with TSO", |it| it.creates(it.qp(QpType::Raw, Operations::TSO))),
    ("RSS", |it| it.has(QpType::Wq)),
    ("Multicast", |it| it.device.max_multicast_groups != 0),
    ("Read and write", |it| it.does(Operations::RDMA_READ | Operations::RDMA_WRITE)),
    ("Send with immediate", |it| it.does(Operations::SEND_WITH_IMM)),
    ("Write with immediate", |it| it.does(Operations::RDMA_WRITE_WITH_IMM)),
    ("Send with invalidate", |it| it.does(Operations::SEND_WITH_INV)),
    ("Atomics", |it| it.does(Operations::FETCHING_ATOMICS)),
    ("Atomic write", |it| it.does(Operations::ATOMIC_WRITE)),
    ("SRQs", Probe::has_srqs),
    ("Resizing an SRQ", |it| it.device.capabilities.contains(DeviceCapabilities::SRQ_RESIZE)),
    ("Resizing a CQ", |it| it.context.create_cq(&CQ).unwrap().resize(1024).is_ok()),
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

const CQ: CqSpec = CqSpec {
    token: Token(0),
    capacity: 64,
    channel: None,
    vector: 0,
    timestamps: false,
    ignore_overrun: false,
};
const LEAST: QpCapacities = QpCapacities {
    max_send_wr: 1,
    max_recv_wr: 1,
    max_send_sge: 1,
    max_recv_sge: 1,
    max_inline_data: 0,
};

#[test]
fn the_page_is_current() {
    let directory = tempfile::tempdir_in("/tmp").unwrap();
    let config = Config { fabric: directory.path().join("fabric"), ..Config::default() };
    let targets = Target::all(&config).unwrap();
    let probes = Vec::from_iter(targets.iter().map(Probe::new));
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

/// An open device. Whatever is made on it goes with its context.
struct Probe {
    device: DeviceAttributes,
    port: PortAttributes,
    context: Arc<dyn Context>,
    pd: PdId,
    cq: CqId,
}

impl Probe {
    fn new(Target { device, .. }: &Target) -> Self {
        let context = device.open().unwrap();
        let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(&CQ).unwrap().id());
        Self {
            device: device.attributes().unwrap(),
            port: device.port(1).unwrap(),
            context,
            pd,
            cq,
        }
    }

    fn qp(&self, kind: QpType, required: Operations) -> QpSpec {
        QpSpec {
            token: Token(0),
            kind,
            pd: Some(self.pd),
            xrcd: None,
            send_cq: Some(self.cq),
            recv_cq: Some(self.cq),
            srq: None,
            capacities: LEAST,
            signal_all: false,
            required,
            block_own_multicast: false,
            max_tso_header: if kind == QpType::Raw { 64 } else { 0 },
        }
    }

    /// A queue pair of its reliable transport.
    fn reliable(&self, required: Operations) -> QpSpec {
        self.qp(if self.has(QpType::Rc) { QpType::Rc } else { QpType::Srd }, required)
    }

    fn creates(&self, spec: QpSpec) -> bool {
        self.context.create_qp(&spec).map(|qp| qp.destroy().unwrap()).is_ok()
    }

    fn has(&self, kind: QpType) -> bool {
        self.creates(self.qp(kind, Operations::empty()))
    }

    fn does(&self, operations: Operations) -> bool {
        self.creates(self.reliable(operations))
    }

    /// The largest number that it grants in some capacities.
    fn most(&self, with: fn(u32) -> QpCapacities) -> u32 {
        let spec = self.reliable(Operations::empty());
        let is_granted = |&number: &u32| self.creates(QpSpec { capacities: with(number), ..spec });
        Vec::from_iter(1..1 << 16).partition_point(is_granted) as u32
    }

    fn has_srqs(&self) -> bool {
        let spec = SrqSpec { token: Token(0), pd: self.pd, max_wr: 8, max_sge: 1, xrc: None };
        self.context.create_srq(&spec).is_ok()
    }

    fn reregisters(&self) -> bool {
        static BYTE: u8 = 0;
        let memory = Memory::Host { address: (&raw const BYTE).expose_provenance() };
        let iova = (&raw const BYTE).addr() as u64;
        let spec = RegionSpec { pd: self.pd, memory, length: 1, iova, access: Access::empty() };
        // SAFETY: the byte lasts for ever, and the region allows only reading it.
        unsafe { self.context.reregister(self.context.register(&spec).unwrap().id, &spec).is_ok() }
    }
}
