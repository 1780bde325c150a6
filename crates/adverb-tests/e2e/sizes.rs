//! Queues of seeded random sizes on every model, under our driver and the stock ones.
//!
//! `SIZES_SEED` and `SIZES_TRIALS` choose other sizes, and more of them.

use std::env;

use crate::harness::{Release, Sandbox, compile, test_each_release};

/// The values of `enum ibv_qp_type`.
const RC: &str = "2";
const RC_UD: &str = "2 4";
const RC_UC_UD: &str = "2 3 4";
const SRD_UD: &str = "255 4";

/// One device.
#[derive(Clone, Copy)]
struct Row {
    options: &'static str,
    /// The variables that choose the model's variant.
    variables: &'static str,
    types: &'static str,
    /// The most inline bytes and requests to ask for.
    inline: u32,
    depth: u32,
    /// Whether the stock driver of release 44 can run on it.
    suits_44: bool,
}

const fn row(options: &'static str, types: &'static str, inline: u32) -> Row {
    Row { options, variables: "", types, inline, depth: 140, suits_44: true }
}

test_each_release!(bnxt_re, efa, irdma, mlx5, qedr);

fn bnxt_re(release: Release) {
    let p5 = row("--nic bnxt_re", RC_UD, 96);
    let p7 = Row { variables: "ADVERB_BNXT_RE=p7", inline: 208, suits_44: false, ..p5 };
    check(release, &[Row { variables: "ADVERB_BNXT_RE=p4", ..p5 }, p5, p7]);
}

fn efa(release: Release) {
    let second = row("--nic efa", SRD_UD, 32);
    check(release, &[Row { variables: "ADVERB_EFA=efa0", ..second }, second]);
}

fn irdma(release: Release) {
    let (roce, iwarp) =
        (row("--nic irdma --link roce", RC_UD, 101), row("--nic irdma --link iwarp", RC, 101));
    check(
        release,
        &[
            roce,
            iwarp,
            Row { variables: "ADVERB_IRDMA=e810-push", ..roce },
            Row { variables: "ADVERB_IRDMA=e810-cqe64", suits_44: false, ..roce },
            Row { variables: "ADVERB_IRDMA=e810-linux6", ..roce },
            Row { variables: "ADVERB_IRDMA=x722", inline: 48, ..iwarp },
            Row { variables: "ADVERB_IRDMA=x722-i40iw", inline: 48, ..iwarp },
            Row { variables: "ADVERB_IRDMA=x722-abi4", inline: 48, ..iwarp },
        ],
    );
}

fn mlx5(release: Release) {
    let links = ["--nic mlx5 --link ib", "--nic mlx5 --link roce"];
    let [ib, roce] = links.map(|options| row(options, RC_UC_UD, 400));
    let chips = ["ADVERB_MLX5=connectx-6-vf", "ADVERB_MLX5=connect-ib"];
    let [guest, oldest] = chips.map(|variables| Row { variables, types: RC_UD, ..ib });
    check(release, &[ib, roce, guest, oldest]);
}

fn qedr(release: Release) {
    check(
        release,
        &[row("--nic qedr --link roce", RC, 256), row("--nic qedr --link iwarp", RC, 128)],
    );
}

/// Our driver runs beside the installed release.
fn check(release: Release, rows: &[Row]) {
    for row in rows {
        if release == Release::System {
            run(row, "rust", release);
        }
        if release == Release::Newer || row.suits_44 {
            run(row, "stock", release);
        }
    }
}

fn run(
    &Row { options, variables, types, inline, depth, .. }: &Row,
    driver: &str,
    release: Release,
) {
    let sandbox = Sandbox::with(&format!("{options} --driver {driver}"));
    let chosen = |name, default: &str| env::var(name).unwrap_or_else(|_| default.into());
    sandbox
        .install(compile("sizes"))
        .run(&format!("env {} {variables} DEPTH={depth} INLINE={inline} sizes", release.variable()))
        .env("TYPES", types)
        .env("SEED", chosen("SIZES_SEED", "1"))
        .env("TRIALS", chosen("SIZES_TRIALS", "6"))
        .env("GRANTED_CQES", u8::from(driver == "rust").to_string())
        .succeeds();
    sandbox.assert_carried(10_000);
}
