//! Real programs on the model of qedr, under both drivers.

use crate::harness::{Sandbox, compile, newer_rdma_core};
use crate::rdmacm::rping;

const RUST: &str = "--nic qedr";
const STOCK: &str = "--nic qedr --driver stock";
const LINKS: [&str; 2] = ["roce", "iwarp"];

#[test]
fn the_cases_pass() {
    let sandbox = Sandbox::with(RUST);
    sandbox.install(compile("qedr")).run("qedr").succeeds();
    sandbox.install(compile("ordered")).run("ordered flush/* objects/*").succeeds();
}

#[test]
fn the_cases_pass_under_stock_drivers() {
    let sandbox = Sandbox::with(STOCK);
    sandbox.install(compile("qedr")).run("qedr device/*").succeeds();
    if let Some(libraries) = newer_rdma_core() {
        sandbox.run("qedr device/*").env("LD_LIBRARY_PATH", &libraries).succeeds();
    }
}

#[test]
fn both_drivers_describe_the_same_device() {
    for link in LINKS {
        let [ours, stock] = [RUST, STOCK].map(|options| {
            Sandbox::with(&format!("{options} --link {link}")).run("ibv_devinfo -v").succeeds()
        });
        ours.assert_prints("qedr0").assert_prints("0x1077");
        assert_eq!(ours.stdout.contains("iWARP"), link == "iwarp");
        assert_eq!(ours.stdout, stock.stdout);
    }
}

#[test]
fn the_drivers_talk_to_each_other_and_to_other_devices() {
    let sandbox = Sandbox::new();
    for (sides, command) in [
        ([RUST, STOCK], "ibv_rc_pingpong -g 1 -c -e"),
        ([STOCK, RUST], "ibv_srq_pingpong -g 1 -c"),
        ([RUST, STOCK], "ib_write_lat -F -I 256 -s 256"),
        ([STOCK, RUST], "ib_read_bw -F"),
        ([RUST, STOCK], "ib_atomic_bw -F"),
        ([RUST, "--link roce"], "ibv_rc_pingpong -g 1 -c"),
        ([RUST, "--nic bnxt_re"], "ibv_srq_pingpong -g 1 -c"),
    ] {
        sandbox.exchange(sides, command);
    }
}

#[test]
fn rping_validates_its_data_on_each_link() {
    for link in LINKS {
        for options in [RUST, STOCK] {
            let sandbox = Sandbox::with(&format!("{options} --link {link}"));
            rping(&sandbox, "");
        }
    }
}

#[test]
fn rdma_cores_own_tests_pass() {
    for (options, least) in [(RUST, 10), (STOCK, 5)] {
        let sandbox = Sandbox::with(options);
        let suite = "pyverbs-suite --dev qedr0 test_(atomic|cq|cq_events|qpex)[.]";
        let output = sandbox.install("scripts/pyverbs-suite").run(suite).succeeds();
        assert!(output.stdout.matches("\tpass\t").count() >= least);
    }
}
