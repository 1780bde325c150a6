//! Real programs on the model of irdma, under both drivers.

use crate::harness::{Sandbox, compile, newer_rdma_core};
use crate::rdmacm::rping;

const RUST: &str = "--nic irdma";
const STOCK: &str = "--nic irdma --driver stock";

fn on(options: &str, command: &str) -> String {
    format!("adverb run {options} -- {command}")
}

#[test]
fn the_cases_pass_in_each_mode() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("irdma")).install(compile("ordered")).install(compile("conformance"));
    for variant in ["e810", "e810-push", "e810-cqe64"] {
        for command in
            ["irdma", "ordered", "conformance windows/* multicast/* retry/* regions/descriptor*"]
        {
            sandbox.plain(&on(RUST, command)).env("ADVERB_IRDMA", variant).succeeds();
        }
    }
}

#[test]
fn the_cases_pass_under_stock_drivers() {
    let sandbox = Sandbox::with(STOCK);
    sandbox.install(compile("irdma")).run("irdma device/*").succeeds();
    if let Some(libraries) = newer_rdma_core() {
        for variant in ["e810", "e810-push", "e810-cqe64"] {
            let job = sandbox.run("irdma device/*").env("ADVERB_IRDMA", variant);
            job.env("LD_LIBRARY_PATH", &libraries).succeeds();
        }
    }
}

#[test]
fn both_drivers_describe_the_same_device() {
    let sandbox = Sandbox::new();
    for (variant, link, part) in
        [("e810", "roce", "5522"), ("e810", "iwarp", "5522"), ("x722", "iwarp", "14288")]
    {
        let [ours, stock] = [RUST, STOCK].map(|options| {
            let job = sandbox.plain(&on(&format!("{options} --link {link}"), "ibv_devinfo -v"));
            job.env("ADVERB_IRDMA", variant).succeeds()
        });
        ours.assert_prints("irdma0").assert_prints(part);
        assert_eq!(ours.stdout.contains("iWARP"), link == "iwarp");
        assert_eq!(ours.stdout, stock.stdout);
    }
}

#[test]
fn the_drivers_talk_to_each_other_and_to_other_devices() {
    let sandbox = Sandbox::new();
    for (sides, command) in [
        ([RUST, STOCK], "ibv_rc_pingpong -g 1 -c"),
        ([STOCK, RUST], "ibv_ud_pingpong -g 1 -c -e"),
        ([RUST, STOCK], "ib_write_lat -F -I 101 -s 101"),
        ([STOCK, RUST], "ib_read_bw -F"),
        ([RUST, "--link roce"], "ibv_rc_pingpong -g 1 -c -e"),
        (["--link roce", STOCK], "ibv_ud_pingpong -g 1 -c"),
        ([RUST, "--nic bnxt_re"], "ibv_ud_pingpong -g 1 -c"),
        (["--nic qedr", RUST], "ibv_rc_pingpong -g 1 -c"),
    ] {
        sandbox.exchange(sides, command);
    }
}

#[test]
fn rping_validates_its_data_on_each_link() {
    for (variant, link, options) in [
        ("e810", "roce", RUST),
        ("e810", "roce", STOCK),
        ("e810", "iwarp", RUST),
        ("x722", "iwarp", RUST),
        ("x722", "iwarp", STOCK),
    ] {
        let sandbox = Sandbox::with(&format!("{options} --link {link}"));
        rping(&sandbox, &format!("ADVERB_IRDMA={variant}"));
    }
}

#[test]
fn rdma_cores_own_tests_pass() {
    let sandbox = Sandbox::new();
    sandbox.install("scripts/pyverbs-suite");
    for options in [RUST, STOCK] {
        let suite = on(options, "pyverbs-suite --dev irdma0 test_(mr|cq|cq_events|addr)[.]");
        assert!(sandbox.plain(&suite).succeeds().stdout.matches("\tpass\t").count() >= 12);
    }
}

#[test]
fn a_variant_must_exist_and_have_the_link() {
    let sandbox = Sandbox::new();
    for (variant, reason) in
        [("x722", "does not take --link roce"), ("e900", "ADVERB_IRDMA: \"e900\" is not one of")]
    {
        let job = sandbox.plain(&on("--nic irdma --link roce", "ibv_devinfo"));
        let output = job.env("ADVERB_IRDMA", variant).finish();
        assert!(!output.status.success() && output.stderr.contains(reason));
    }
}
