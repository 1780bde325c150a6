//! The same seeded requests through the Rust driver and the stock one, on every model.

use std::collections::{BTreeMap, BTreeSet};

use crate::families::bnxt_re::CHIP;
use crate::harness::{Output, Release, Sandbox, compile, test_each_release};

/// What to ask of one type of queue pair of one family.
struct Subject {
    nic: &'static str,
    /// `enum ibv_qp_type`.
    kind: u32,
    /// The `send_ops_flags` that every release of the stock driver has.
    operations: u32,
    sges: u32,
    inline: u32,
    /// Whether every release of the stock driver has the `ibv_wr_*` builder.
    builder: bool,
    /// Whether it resizes completion queues.
    resizes: bool,
    /// Whether requests complete in order, and a failure ends the connection.
    ordered: bool,
    /// Whether the queues hold more than any list.
    deep: bool,
    /// Whether the stock driver is bnxt_re's of release 44, which must be spared much. Its
    /// doorbells have no epoch, and it rings for completions at other times.
    frail: bool,
    /// Whether the stock driver lets a receive queue overflow, and a send have too many SGEs.
    unchecked: bool,
    /// Whether the queue pair takes its receives from an SRQ.
    shared: bool,
    /// Whether it is a DCI, which sends to a DCT on that SRQ.
    dynamic: bool,
    /// Where the stock driver comes from.
    release: Release,
    /// The variables that choose the model's mode.
    mode: &'static [(&'static str, &'static str)],
    /// The listed differences: a queue, a byte of its descriptors, and the bits that may differ.
    differing: &'static [(&'static str, usize, u8)],
    /// Those that only follow a reset.
    differing_after_reset: &'static [(&'static str, usize, u8)],
    /// Text of the Rust driver's outcomes, and what the stock driver gives in its place.
    misreported: &'static [(&'static str, &'static str)],
}

test_each_release!(
    bnxt_re_rc,
    bnxt_re_ud,
    bnxt_re_srq,
    qedr_rc,
    qedr_srq,
    irdma_rc,
    irdma_ud,
    irdma_pushing,
    irdma_first_generation,
    mlx5_rc,
    mlx5_uc_with_wide_entries,
    mlx5_ud,
    mlx5_dc,
    mlx5_srq_with_old_entries
);

const EFA: Subject = Subject {
    nic: "efa",
    kind: 4,
    operations: 0b1100,
    sges: 2,
    inline: 32,
    builder: true,
    resizes: false,
    ordered: false,
    deep: false,
    frail: false,
    unchecked: false,
    shared: false,
    dynamic: false,
    release: Release::System,
    mode: &[],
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

const BNXT_RE: Subject = Subject {
    nic: "bnxt_re",
    kind: 2,
    operations: 0b111_1111,
    sges: 6,
    inline: 96,
    builder: false,
    resizes: true,
    ordered: true,
    deep: true,
    differing: &[],
    differing_after_reset: &[],
    misreported: &[],
    ..EFA
};

fn compare_bnxt_re(subject: &Subject) {
    if subject.release == Release::System {
        // Release 44 puts the operand of a fetch and add in the wrong field.
        let operations = subject.operations & !0b100_0000;
        // It rounds each ring up to a power of two, as this depth makes them anyway.
        let mode = &[("ASKED", "127")];
        return compare(&Subject { frail: true, resizes: false, operations, mode, ..*subject });
    }
    compare(&Subject { mode: &[(CHIP, "p4"), ("ASKED", "70")], resizes: false, ..*subject });
    compare(&Subject { mode: &[("ASKED", "100")], ..*subject });
    let (mode, sges) = (&[(CHIP, "p7"), ("ASKED", "70")], if subject.shared { 6 } else { 13 });
    compare(&Subject { mode, sges, inline: 208, resizes: false, ..*subject });
}

fn bnxt_re_rc(release: Release) {
    compare_bnxt_re(&Subject { release, ..BNXT_RE });
}

fn bnxt_re_ud(release: Release) {
    compare_bnxt_re(&Subject { release, kind: 4, operations: 0b1100, ..BNXT_RE });
}

fn bnxt_re_srq(release: Release) {
    // Each driver picks its own tags.
    compare_bnxt_re(&Subject { release, shared: true, differing: &[("recv", 8, !0)], ..BNXT_RE });
}

const QEDR: Subject = Subject {
    nic: "qedr",
    sges: 4,
    inline: 256,
    resizes: false,
    unchecked: true,
    misreported: &[("error=12", "error=-12"), ("error=22", "error=-22")],
    ..BNXT_RE
};

fn qedr_rc(release: Release) {
    compare(&Subject { release, ..QEDR });
}

fn qedr_srq(release: Release) {
    compare(&Subject { release, shared: true, ..QEDR });
}

const IRDMA: Subject = Subject {
    nic: "irdma",
    operations: 0b1_1111,
    sges: 13,
    inline: 101,
    // Release 44 reports a write's immediate as a plain receive.
    misreported: &[("opcode=129", "opcode=128")],
    ..BNXT_RE
};

fn irdma_rc(release: Release) {
    compare(&Subject { release, ..IRDMA });
    // Release 44 cannot read wide entries.
    if release == Release::Newer {
        compare(&Subject { release, mode: &[("ADVERB_IRDMA", "e810-cqe64")], ..IRDMA });
    }
}

fn irdma_ud(release: Release) {
    // The stock driver says that a send has a GRH.
    let misreported = &[("opcode=0 flags=0", "opcode=0 flags=1")];
    compare(&Subject { release, kind: 4, operations: 0b1100, sges: 4, misreported, ..IRDMA });
}

fn irdma_pushing(release: Release) {
    compare(&Subject { release, mode: &[("ADVERB_IRDMA", "e810-push")], ..IRDMA });
}

fn irdma_first_generation(release: Release) {
    let mode = &[("ADVERB_IRDMA", "x722")];
    compare(&Subject {
        release,
        operations: 0b1_0101,
        sges: 3,
        inline: 48,
        resizes: false,
        mode,
        ..IRDMA
    });
}

const MLX5: Subject = Subject {
    nic: "mlx5",
    sges: 14,
    inline: 220,
    builder: true,
    misreported: &[
        // The stock driver says that a send or write had an immediate.
        ("opcode=0 flags=2", "opcode=0 flags=0"),
        ("opcode=1 flags=2", "opcode=1 flags=0"),
        ("built=1 count=1 taken=0 error=22", "built=1 count=1 taken=0 error=12"),
    ],
    ..BNXT_RE
};

fn mlx5_rc(release: Release) {
    compare(&Subject { release, ..MLX5 });
}

fn mlx5_uc_with_wide_entries(release: Release) {
    let mode = &[("MLX5_CQE_SIZE", "128")];
    compare(&Subject { release, kind: 3, operations: 0b1111, sges: 3, inline: 44, mode, ..MLX5 });
}

fn mlx5_ud(release: Release) {
    compare(&Subject { release, kind: 4, operations: 0b1100, sges: 4, inline: 60, ..MLX5 });
}

fn mlx5_dc(release: Release) {
    compare(&Subject { release, shared: true, dynamic: true, sges: 7, inline: 156, ..MLX5 });
}

fn mlx5_srq_with_old_entries(release: Release) {
    let mode = &[("ADVERB_MLX5_CQE_VERSION", "0")];
    compare(&Subject { release, shared: true, sges: 7, inline: 108, mode, ..MLX5 });
}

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
            .map(|driver| Run::new(&run(&sandbox, subject, driver, seed, true), subject));
        assert!(ours.outcomes.len() > 2000, "too little happened");
        assert_same("outcome", &ours.outcomes, &stock.outcomes, PartialEq::eq);
        compare_written(&ours, &stock, subject);
        // A trace has the model run before every poll, which no other program does.
        let driver = if seed == 1 { "rust" } else { "stock" };
        let untraced = Run::new(&run(&sandbox, subject, driver, seed, false), subject);
        assert_same("untraced outcome", &untraced.outcomes, &stock.outcomes, PartialEq::eq);
    }
}

fn compare_written(ours: &Run, stock: &Run, subject: &Subject) {
    // The bytes of a queue pair's number and of a key differ from run to run.
    let chosen = BTreeSet::from_iter(ours.chosen.iter().zip(&stock.chosen));
    let pushes = stock.written.contains_key("push");
    // bnxt_re's doorbells count from a resize, which an entry may come before or after.
    let timeless = !(subject.frail || subject.deep && subject.resizes);
    let optional = [timeless.then_some("completion"), pushes.then_some("push")];
    for queue in ["send", "recv"].into_iter().chain(optional.into_iter().flatten()) {
        // A list that is partly pushed rings twice, and the model may look in between.
        let heeded = if pushes && queue == "send" { 0 } else { !(u32::from(subject.frail) << 24) };
        assert_same(queue, &ours.written[queue], &stock.written[queue], |a, b| {
            let mut bytes = a.descriptor.iter().zip(&b.descriptor);
            (a.doorbell & heeded, a.descriptor.len()) == (b.doorbell & heeded, b.descriptor.len())
                && bytes.all(|(a, b)| a == b || chosen.contains(&(a, b)))
        });
    }
}

fn run(sandbox: &Sandbox, subject: &Subject, driver: &str, seed: u32, is_traced: bool) -> Output {
    let Subject { nic, kind, operations, sges, inline, builder, resizes, ordered, mode, .. } =
        *subject;
    let job =
        sandbox.plain(&format!("adverb run --nic {nic} --driver {driver} --quiet -- differential"));
    let job = mode.iter().fold(job, |job, (name, value)| job.env(name, value));
    let release = if driver == "stock" { subject.release } else { Release::System };
    let job = job.env("LD_LIBRARY_PATH", release.libraries());
    let settings = [
        ("TYPE", kind),
        ("OPERATIONS", operations),
        ("SGES", sges),
        ("INLINE", inline),
        ("BUILDER", builder.into()),
        ("RESIZES", resizes.into()),
        ("ORDERED", ordered.into()),
        ("DEEP", subject.deep.into()),
        ("FRAIL", subject.frail.into()),
        ("UNCHECKED", subject.unchecked.into()),
        ("SINGLE_USE", (nic == "irdma").into()),
        ("SHARED", subject.shared.into()),
        ("DYNAMIC", subject.dynamic.into()),
        ("SEED", seed),
    ];
    let job = if is_traced { job.env("ADVERB_TRACE", "1") } else { job };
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
