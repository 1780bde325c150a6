//! perftest and qperf. Their figures are not judged here: that is the benchmark's job.

use crate::harness::{Port, Sandbox};

/// With `-a`, perftest tries each power of two from 2 bytes to this, or on UD to the MTU. It
/// times the processor's clock for each, which takes seconds in all.
const LARGEST: u64 = 8 << 20;
const MTU: u64 = 4096;
const ITERATIONS: u64 = 5;

/// Checks that the client reports a result for `size` bytes, and that they crossed the NIC.
fn measure(options: &str, command: &str, size: u64) {
    let sandbox = Sandbox::with(options);
    let [server, client] = sandbox.both_sides(&format!("{command} -n {ITERATIONS}"));
    let row = [size.to_string(), ITERATIONS.to_string()];
    assert!(client.stdout.lines().any(|line| line.split_whitespace().take(2).eq(&row)));
    server.assert_unremarked();
    client.assert_unremarked();
    sandbox.assert_carried(size * ITERATIONS);
}

macro_rules! tests {
    ($($name:ident: $options:literal, $command:literal, $size:expr;)+) => {$(
        #[test]
        fn $name() {
            measure($options, $command, $size);
        }
    )+};
}

tests! {
    send_lat: "", "ib_send_lat", 2;
    send_lat_uc: "", "ib_send_lat -s 8388608 -c UC", LARGEST;
    send_lat_ud: "", "ib_send_lat -s 4096 -c UD", MTU;
    send_lat_events: "--link roce", "ib_send_lat -e", 2;
    send_bw: "", "ib_send_bw -a", LARGEST;
    send_bw_uc: "", "ib_send_bw -s 8388608 -c UC", LARGEST;
    send_bw_ud: "", "ib_send_bw -a -c UD", MTU;
    send_bw_srq: "--link roce", "ib_send_bw --use-srq", 65536;
    write_lat: "", "ib_write_lat -s 8388608", LARGEST;
    write_lat_uc: "", "ib_write_lat -c UC", 2;
    write_lat_served: "--direct off", "ib_write_lat", 2;
    write_bw: "", "ib_write_bw -a", LARGEST;
    write_bw_uc: "", "ib_write_bw -s 8388608 -c UC", LARGEST;
    write_bw_both_ways: "--link roce", "ib_write_bw -b", 65536;
    write_bw_on_demand: "", "ib_write_bw --odp", 65536;
    read_lat: "", "ib_read_lat", 2;
    read_bw: "", "ib_read_bw -a", LARGEST;
    atomic_lat: "", "ib_atomic_lat", 8;
    atomic_bw: "--link roce", "ib_atomic_bw -A CMP_AND_SWAP", 8;
}

#[test]
#[ignore = "it is slow, and scripts/test --all runs it"]
fn qperf() {
    let tests = "rc_bw rc_bi_bw rc_lat rc_rdma_read_bw rc_rdma_read_lat rc_rdma_write_bw \
                 rc_rdma_write_lat rc_rdma_write_poll_lat rc_compare_swap_mr rc_fetch_add_mr \
                 ver_rc_compare_swap ver_rc_fetch_add uc_bw uc_bi_bw uc_lat uc_rdma_write_bw \
                 uc_rdma_write_lat uc_rdma_write_poll_lat ud_bw ud_bi_bw ud_lat";
    let (sandbox, port) = (Sandbox::new(), Port::free());
    let mut server = sandbox.run(&format!("qperf -lp {port}")).spawn();
    server.wait_for_port(&port);
    let client = sandbox.run(&format!("qperf localhost -lp {port} -t 1 {tests}")).succeeds();
    for test in tests.split_whitespace() {
        client.assert_prints(&format!("{test}:\n    "));
    }
    sandbox.assert_carried(1 << 20);
}
