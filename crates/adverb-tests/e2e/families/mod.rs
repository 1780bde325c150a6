//! Real programs on the models of real NICs, under both drivers.
//!
//! Each family's module gives the checks below its own settings, and adds what only it has.

pub mod bnxt_re;
mod dc;
mod devx;
mod efa;
mod irdma;
mod mlx5;
mod qedr;
mod shared;

use crate::harness::{Release, Sandbox};

pub const DRIVERS: [&str; 2] = ["rust", "stock"];

/// A sandbox for each driver.
fn under_each_driver(options: &str) -> [Sandbox; 2] {
    DRIVERS.map(|driver| Sandbox::with(&format!("{options} --driver {driver}")))
}

/// Checks that `ibv_devinfo` prints the same under both drivers, with each of `facts` in it.
fn assert_described(options: &str, variables: &str, facts: &[&str]) {
    let [ours, stock] = under_each_driver(options)
        .map(|sandbox| sandbox.run(&format!("env {variables} ibv_devinfo -v")).succeeds());
    for fact in facts {
        ours.assert_prints(fact);
    }
    assert_eq!(ours.stdout, stock.stdout);
}

/// Runs each command between a server and a client with the options beside it.
fn exchange(release: Release, rows: &[([&str; 2], &str)]) {
    let sandbox = Sandbox::new();
    rows.iter().for_each(|&(sides, command)| sandbox.exchange(release, sides, command));
}

/// Runs both sides of `rping`, which checks its data, under each driver. The server says when it
/// listens, since the probe of [`Sandbox::served`] has no queue pair to connect on iWARP.
fn rping(options: &str, variables: &str) {
    let rping = format!("env {variables} stdbuf -oL rping -V -C 300 -a 127.0.0.1");
    for sandbox in under_each_driver(options) {
        let mut server = sandbox.run(&format!("{rping} -s -d")).spawn();
        server.wait_for_output("rdma_listen");
        sandbox.run(&format!("{rping} -c -v")).succeeds().assert_prints("rdma-ping-299");
        server.succeeds();
    }
}

/// Runs those of rdma-core's tests that match `pattern`. None may fail, and `least` must pass.
fn assert_suite_passes(options: &str, device: &str, pattern: &str, least: usize) {
    let sandbox = Sandbox::with(options);
    sandbox.install("scripts/pyverbs-suite");
    let output = sandbox.run(&format!("pyverbs-suite --dev {device} {pattern}")).succeeds();
    assert!(output.stdout.matches("\tpass\t").count() >= least);
}
