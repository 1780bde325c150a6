//! Real programs on the model of bnxt_re, under both drivers.

use crate::harness::{Sandbox, compile, newer_rdma_core};
use crate::rdmacm::served;

const RUST: &str = "--nic bnxt_re";
const STOCK: &str = "--nic bnxt_re --driver stock";
const SOFT: &str = "--link roce";
pub const MODE: &str = "ADVERB_BNXT_RE_WQE";
const MODES: [&str; 2] = ["static", "variable"];

#[test]
fn the_cases_pass_in_each_mode() {
    let sandbox = Sandbox::with(RUST);
    sandbox.install(compile("bnxt_re")).install(compile("conformance"));
    for mode in MODES {
        for command in ["bnxt_re", "conformance retry/* events/*"] {
            sandbox.run(command).env(MODE, mode).succeeds();
        }
    }
}

#[test]
fn the_cases_pass_under_stock_drivers() {
    let sandbox = Sandbox::with(STOCK);
    sandbox.install(compile("bnxt_re")).run("bnxt_re device/* threads/*").succeeds();
    if let Some(libraries) = newer_rdma_core() {
        for mode in MODES {
            let job = sandbox.run("bnxt_re --skip beyond/*").env(MODE, mode);
            job.env("LD_LIBRARY_PATH", &libraries).succeeds();
        }
    }
}

#[test]
fn both_drivers_describe_the_same_device() {
    let [ours, stock] =
        [RUST, STOCK].map(|options| Sandbox::with(options).run("ibv_devinfo -v").succeeds());
    ours.assert_prints("bnxt_re0").assert_prints("0x14e4");
    assert_eq!(ours.stdout, stock.stdout);
}

#[test]
fn the_drivers_talk_to_each_other_and_to_other_devices() {
    let sandbox = Sandbox::new();
    for (sides, command) in [
        ([RUST, STOCK], "ibv_rc_pingpong -g 1 -c -e"),
        ([STOCK, RUST], "ibv_ud_pingpong -g 1 -c"),
        ([RUST, STOCK], "ibv_srq_pingpong -g 1 -c"),
        ([RUST, SOFT], "ibv_ud_pingpong -g 1 -c -e"),
        ([SOFT, STOCK], "ibv_rc_pingpong -g 1 -c"),
    ] {
        sandbox.exchange(sides, command);
    }
}

#[test]
fn perftest_runs() {
    let sandbox = Sandbox::new();
    sandbox.exchange([RUST, STOCK], "ib_write_lat -F -I 96 -s 96");
    sandbox.exchange([STOCK, RUST], "ib_read_bw -F");
    sandbox.exchange([STOCK, RUST], "ib_atomic_bw -F");
}

#[test]
fn rping_validates_its_data() {
    for options in [RUST, STOCK] {
        let rping = |side| format!("rping -V -C 300 -a 127.0.0.1 {side}");
        let [_, client] =
            served(&Sandbox::with(options), "tcp 7174", &rping("-s"), &rping("-c -v"));
        client.assert_prints("rdma-ping-299");
    }
}

#[test]
fn rdma_cores_own_tests_pass() {
    let sandbox = Sandbox::with(RUST);
    let suite = "pyverbs-suite --dev bnxt_re0 test_(atomic|cq_events|addr|qpex)[.](?!.*larger_sgl)";
    let output = sandbox.install("scripts/pyverbs-suite").run(suite).succeeds();
    assert!(output.stdout.matches("\tpass\t").count() >= 20);
}

#[test]
fn an_unknown_mode_is_named() {
    let output = Sandbox::with(RUST).run("ibv_devinfo").env(MODE, "packed").finish();
    assert!(!output.status.success());
    assert!(output.stderr.contains("ADVERB_BNXT_RE_WQE: \"packed\" is not one of"));
}
