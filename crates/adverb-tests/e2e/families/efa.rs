//! Real programs on the model of EFA, under both drivers.

use super::{assert_described, assert_suite_passes, exchange};
use crate::harness::{Port, Release, Sandbox, compile, meet, test_each_release};

const RUST: &str = "--nic efa";
const STOCK: &str = "--nic efa --driver stock";

test_each_release!(the_drivers_talk_to_each_other);

#[test]
fn the_cases_pass() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("efa"));
    sandbox.run_with(RUST, "efa").succeeds();
    sandbox.run_with(STOCK, "efa device/* limits/queues").succeeds();
    for options in [RUST, STOCK] {
        sandbox.run_with(options, "efa limits/queues").env("ADVERB_EFA", "efa0").succeeds();
    }
    for path in ["mapped", "cross-memory"] {
        sandbox.run_with(RUST, "efa */rdma_needs*").env("ADVERB_TEST_PATH", path).succeeds();
    }
}

#[test]
fn both_drivers_describe_the_same_device() {
    assert_described(RUST, "", &["efa_0", "0x1d0f", "61345"]);
    assert_described(RUST, "ADVERB_EFA=efa2", &["61346"]);
}

fn the_drivers_talk_to_each_other(release: Release) {
    exchange(
        release,
        &[
            ([RUST, STOCK], "ibv_ud_pingpong -g 0 -c"),
            ([STOCK, RUST], "ibv_ud_pingpong -g 0 -c -e"),
            ([RUST, STOCK], "ib_send_bw -c SRD -x 0 -F"),
            ([STOCK, RUST], "ib_read_bw -c SRD -x 0 -F"),
        ],
    );
}

#[test]
fn libfabric_checks_its_bytes() {
    let sandbox = Sandbox::new();
    // Datagram endpoints are used through rxd. With fi_pingpong's own format of completion,
    // libfabric 1.17 reads their flags from uninitialised stack.
    for (provider, size) in [("efa", 1 << 20), ("efa;ofi_rxd", 1024)] {
        let command = format!(
            "env FI_EFA_ENABLE_SHM_TRANSFER=0 fi_pingpong -p {provider} -e rdm -c -I 10 -S {size}"
        );
        let port = Port::free();
        let server = sandbox.run_with(RUST, &format!("{command} -B {port}"));
        let client = sandbox.run_with(STOCK, &format!("{command} -P {port} localhost"));
        meet(server, client, &port)[0].assert_unremarked();
    }
    let counter =
        sandbox.run_with(RUST, "cat /sys/class/infiniband/efa_0/ports/1/hw_counters/rx_bytes");
    assert!(counter.succeeds().stdout.trim().parse::<u64>().unwrap() >= 20 << 20);
}

#[test]
fn rdma_cores_own_tests_pass() {
    for options in [RUST, STOCK] {
        assert_suite_passes(options, "efa_0", "test_efa", 16);
    }
}

#[test]
fn options_that_do_not_go_together_are_refused() {
    let sandbox = Sandbox::new();
    for (options, reason) in [
        ("--driver stock", "--driver stock needs a model to run on"),
        ("--nic host --driver stock", "--driver stock needs a model to run on"),
        ("--nic efa --link ib", "does not take --link ib"),
    ] {
        let output = sandbox.run_with(options, "true").finish();
        assert!(!output.status.success() && output.stderr.contains(reason));
    }
}

#[test]
fn a_stock_driver_that_cannot_be_loaded_is_named() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path("libefa.so.1"), "").unwrap();
    let output = sandbox.run_with(STOCK, "true").env("LD_LIBRARY_PATH", sandbox.path("")).finish();
    assert!(!output.status.success() && output.stderr.contains("needs rdma-core's libefa.so.1"));
}
