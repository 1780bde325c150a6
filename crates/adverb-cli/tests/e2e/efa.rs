//! Real programs on the model of EFA, under both drivers.

use crate::harness::{Output, Port, Sandbox, compile};

const DRIVERS: [&str; 2] = ["rust", "stock"];

fn on(driver: &str, command: &str) -> String {
    format!("adverb run --nic efa --driver {driver} -- {command}")
}

/// Runs a server and its client, each under its own driver, and returns the client's output.
fn pair(sandbox: &Sandbox, drivers: [&str; 2], commands: impl Fn(&Port) -> [String; 2]) -> Output {
    let port = Port::free();
    let [server, client] = commands(&port);
    let mut server = sandbox.plain(&on(drivers[0], &server)).spawn();
    server.wait_for_port(&port);
    let client = sandbox.plain(&on(drivers[1], &client)).succeeds();
    server.succeeds().assert_unremarked();
    client
}

fn with_port(command: &str) -> impl Fn(&Port) -> [String; 2] {
    move |port| [format!("{command} -p {port}"), format!("{command} -p {port} localhost")]
}

#[test]
fn the_cases_pass() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("efa"));
    sandbox.plain(&on("rust", "efa")).succeeds();
    sandbox.plain(&on("stock", "efa device/*")).succeeds();
}

#[test]
fn both_drivers_describe_the_same_device() {
    let sandbox = Sandbox::new();
    let [ours, stock] =
        DRIVERS.map(|driver| sandbox.plain(&on(driver, "ibv_devinfo -v")).succeeds());
    ours.assert_prints("efa_0").assert_prints("0x1d0f");
    assert_eq!(ours.stdout, stock.stdout);
}

#[test]
fn the_drivers_talk_to_each_other() {
    let sandbox = Sandbox::new();
    for (drivers, command) in [
        (["rust", "stock"], "ibv_ud_pingpong -g 0 -c -n 200"),
        (["stock", "rust"], "ibv_ud_pingpong -g 0 -c -n 200 -e"),
        (["rust", "stock"], "ib_send_bw -c SRD -x 0 -F -n 200"),
        (["stock", "rust"], "ib_read_bw -c SRD -x 0 -F -n 200"),
    ] {
        pair(&sandbox, drivers, with_port(command)).assert_unremarked().assert_prints("200 ");
    }
}

#[test]
fn libfabric_checks_its_bytes() {
    let sandbox = Sandbox::new();
    for (endpoint, size) in [("rdm", 1 << 20), ("dgram", 1024)] {
        let command = format!(
            "env FI_EFA_ENABLE_SHM_TRANSFER=0 fi_pingpong -p efa -e {endpoint} -c -I 10 -S {size}"
        );
        pair(&sandbox, DRIVERS, |port| {
            [format!("{command} -B {port}"), format!("{command} -P {port} localhost")]
        });
    }
    let counter = on("rust", "cat /sys/class/infiniband/efa_0/ports/1/hw_counters/rx_bytes");
    assert!(sandbox.plain(&counter).succeeds().stdout.trim().parse::<u64>().unwrap() >= 20 << 20);
}

#[test]
fn rdma_cores_own_tests_pass() {
    let sandbox = Sandbox::new();
    sandbox.install("scripts/pyverbs-suite");
    for driver in DRIVERS {
        let output = sandbox.plain(&on(driver, "pyverbs-suite --dev efa_0 test_efa")).succeeds();
        assert!(output.stderr.contains("16 passed, 0 failed, 0 skipped"));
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
        let output = sandbox.plain(&format!("adverb run {options} -- true")).finish();
        assert!(!output.status.success() && output.stderr.contains(reason));
    }
}

#[test]
fn a_stock_driver_that_cannot_be_loaded_is_named() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path("libefa.so.1"), "").unwrap();
    let output =
        sandbox.plain(&on("stock", "true")).env("LD_LIBRARY_PATH", sandbox.path("")).finish();
    assert!(!output.status.success() && output.stderr.contains("needs rdma-core's libefa.so.1"));
}
