//! Real programs on the model of qedr, under both drivers.

use super::{assert_described, assert_suite_passes, exchange, rping};
use crate::harness::{Release, Sandbox, compile, test_each_release};

const RUST: &str = "--nic qedr";
const STOCK: &str = "--nic qedr --driver stock";

test_each_release!(
    the_cases_pass_under_stock_drivers,
    the_drivers_talk_to_each_other_and_to_other_devices
);

#[test]
fn the_cases_pass() {
    let sandbox = Sandbox::with(RUST);
    sandbox.install(compile("qedr")).run("qedr device/* beyond/*").succeeds();
    sandbox.run_with("--nic qedr --link iwarp", "qedr iwarp/both_* iwarp/rust_*").succeeds();
    sandbox.install(compile("ordered")).run("ordered flush/* objects/*").succeeds();
}

fn the_cases_pass_under_stock_drivers(release: Release) {
    let sandbox = Sandbox::with(STOCK);
    let program = format!("env {} qedr", release.variable());
    sandbox.install(compile("qedr")).run(&format!("{program} device/* stock/*")).succeeds();
    sandbox
        .run_with(
            &format!("{STOCK} --link iwarp"),
            &format!("{program} iwarp/both_* iwarp/stock_*"),
        )
        .succeeds();
}

#[test]
fn both_drivers_describe_the_same_device() {
    assert_described("--nic qedr --link roce", "", &["qedr0", "0x1077", "InfiniBand"]);
    assert_described("--nic qedr --link iwarp", "", &["qedr0", "0x1077", "iWARP"]);
}

fn the_drivers_talk_to_each_other_and_to_other_devices(release: Release) {
    exchange(
        release,
        &[
            ([RUST, STOCK], "ibv_rc_pingpong -g IPV4 -c -e"),
            ([STOCK, RUST], "ibv_srq_pingpong -g IPV4 -c"),
            ([RUST, STOCK], "ib_write_lat -F -I 256 -s 256"),
            ([STOCK, RUST], "ib_read_bw -F"),
            ([RUST, STOCK], "ib_atomic_bw -F"),
            ([RUST, "--link roce"], "ibv_rc_pingpong -g IPV4 -c"),
            ([RUST, "--nic bnxt_re"], "ibv_srq_pingpong -g IPV4 -c"),
        ],
    );
}

#[test]
fn rping_validates_its_data_on_each_link() {
    rping("--nic qedr --link roce", "");
    rping("--nic qedr --link iwarp", "");
}

#[test]
fn rdma_cores_own_tests_pass() {
    for (options, least) in [(RUST, 10), (STOCK, 5)] {
        assert_suite_passes(options, "qedr0", "test_(atomic|cq|cq_events|qpex)[.]", least);
    }
}
