//! The same seeded requests through the Rust driver and the stock one, on every model.

use std::collections::{BTreeMap, BTreeSet};

use crate::harness::{Output, Sandbox, compile};

/// What to ask of one type of queue pair of one family.
struct Subject {
    nic: &'static str,
    /// `enum ibv_qp_type`.
    kind: u32,
    /// The `send_ops_flags` that every release of the stock driver has.
    operations: u32,
    sges: u32,
    inline: u32,
    /// The listed differences: a queue, a byte of its descriptors, and the bits that may differ.
    differing: &'static [(&'static str, usize, u8)],
    /// Those that only follow a reset.
    differing_after_reset: &'static [(&'static str, usize, u8)],
    /// Text of the Rust driver's outcomes, and what the stock driver gives in its place.
    misreported: &'static [(&'static str, &'static str)],
}

const EFA: Subject = Subject {
    nic: "efa",
    kind: 4,
    operations: 0b1100,
    sges: 2,
    inline: 32,
    // Each driver picks its own tags.
    differing: &[("send", 0, !0), ("send", 1, !0), ("recv", 8, !0), ("recv", 9, !0)],
    // The stock driver starts the ring afresh, but not its phase.
    differing_after_reset: &[("send", 3, 1)],
    misreported: &[
        // It reports a read as a send, and in release 44 a bad remote key as a general error.
        ("opcode=2 ", "opcode=0 "),
        ("status=10 vendor=7", "status=21 vendor=7"),
    ],
};

#[test]
fn efa_ud() {
    compare(&EFA);
}

#[test]
fn efa_srd() {
    compare(&Subject { kind: 0xff, operations: 0b1_1100, ..EFA });
}

fn compare(subject: &Subject) {
    let sandbox = Sandbox::new();
    sandbox.install(compile("differential"));
    for seed in 1..=2 {
        let [ours, stock] = ["rust", "stock"]
            .map(|driver| Run::new(&run(&sandbox, subject, driver, seed), subject));
        assert!(ours.outcomes.len() > 3000, "too little happened");
        assert_same("outcome", &ours.outcomes, &stock.outcomes, PartialEq::eq);
        // The bytes of a queue pair's number and of a key differ from run to run.
        let chosen = BTreeSet::from_iter(ours.chosen.iter().zip(&stock.chosen));
        let alike = |a: &Written, b: &Written| {
            let mut bytes = a.descriptor.iter().zip(&b.descriptor);
            (a.doorbell, a.descriptor.len()) == (b.doorbell, b.descriptor.len())
                && bytes.all(|(a, b)| a == b || chosen.contains(&(a, b)))
        };
        for queue in ["send", "recv", "completion"] {
            assert_same(queue, &ours.written[queue], &stock.written[queue], alike);
        }
    }
}

fn run(sandbox: &Sandbox, subject: &Subject, driver: &str, seed: u32) -> Output {
    let Subject { nic, kind, operations, sges, inline, .. } = *subject;
    let job =
        sandbox.plain(&format!("adverb run --nic {nic} --driver {driver} --quiet -- differential"));
    let settings = [
        ("TYPE", kind),
        ("OPERATIONS", operations),
        ("SGES", sges),
        ("INLINE", inline),
        ("SEED", seed),
        ("ADVERB_TRACE", 1),
    ];
    settings.iter().fold(job, |job, (name, value)| job.env(name, value.to_string())).succeeds()
}

/// What one driver did, less the listed differences.
struct Run {
    chosen: Vec<u8>,
    outcomes: Vec<String>,
    written: BTreeMap<String, Vec<Written>>,
}

#[derive(Debug)]
struct Written {
    doorbell: u32,
    descriptor: Vec<u8>,
}

impl Run {
    fn new(output: &Output, subject: &Subject) -> Self {
        let mut lines = output.stdout.lines();
        let chosen = lines.next().unwrap().strip_prefix("chosen by the device: ").unwrap();
        let chosen = chosen
            .split(' ')
            .flat_map(|number| number.parse::<u32>().unwrap().to_le_bytes())
            .collect();
        let misreport = |line: &str| {
            subject
                .misreported
                .iter()
                .fold(line.to_owned(), |line, (ours, stock)| line.replace(ours, stock))
        };
        let outcomes = lines.filter(|line| !line.starts_with("ok ")).map(misreport).collect();

        let (mut written, mut differing) =
            (BTreeMap::<_, Vec<_>>::new(), subject.differing.to_vec());
        for line in output.stderr.lines().filter_map(|line| line.strip_prefix("adverb: ")) {
            let [queue, doorbell, hex] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{line:?} is not a trace")
            };
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            let mut descriptor = Vec::from_iter((0..hex.len()).step_by(2).map(byte));
            if queue == "reset" {
                differing.extend(subject.differing_after_reset);
            }
            for (_, at, bits) in differing.iter().filter(|(name, ..)| *name == queue) {
                descriptor[*at] &= !bits;
            }
            let doorbell = u32::from_str_radix(doorbell, 16).unwrap();
            written.entry(queue.into()).or_default().push(Written { doorbell, descriptor });
        }
        Self { chosen, outcomes, written }
    }
}

#[track_caller]
fn assert_same<T: std::fmt::Debug>(
    what: &str,
    ours: &[T],
    stock: &[T],
    alike: impl Fn(&T, &T) -> bool,
) {
    for (index, (ours, stock)) in ours.iter().zip(stock).enumerate() {
        assert!(
            alike(ours, stock),
            "{what} {index} differs:\n rust: {ours:02x?}\nstock: {stock:02x?}"
        );
    }
    assert_eq!(ours.len(), stock.len(), "the drivers differ in how many of {what} there are");
}
