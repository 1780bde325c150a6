//! mlx5's dynamically connected transport, under both drivers.

use super::{DRIVERS, exchange};
use crate::harness::{Output, Release, Sandbox, compile, test_each_release};

const RUST: &str = "--nic mlx5";
const STOCK: &str = "--nic mlx5 --driver stock";
const UCX: &str = "UCX_IB_MLX5_DEVX=n";

test_each_release!(the_cases_pass, perftest_runs_between_the_drivers, ucx_carries_checked_traffic);

fn the_cases_pass(release: Release) {
    let release = release.variable();
    for driver in DRIVERS {
        for (link, mode) in [("ib", "ADVERB_MLX5_CQE_VERSION=0"), ("roce", "MLX5_CQE_SIZE=128")] {
            let sandbox = Sandbox::with(&format!("{RUST} --driver {driver} --link {link}"));
            sandbox.install(compile("mlx5"));
            let output = sandbox.run(&format!("env {release} {mode} mlx5 dc/*")).succeeds();
            assert!(output.stderr.contains("is a DCT whose key is not 0x76543210"));
        }
    }
}

#[test]
fn the_cases_pass_under_strict_checks() {
    for driver in DRIVERS {
        let sandbox = Sandbox::with(&format!("{RUST} --driver {driver} --strict"));
        sandbox.install(compile("mlx5")).run("mlx5 dc/*").succeeds();
    }
}

fn perftest_runs_between_the_drivers(release: Release) {
    exchange(
        release,
        &[
            ([RUST, STOCK], "ib_write_bw -F -c DC"),
            ([STOCK, RUST], "ib_write_bw -F -c DC"),
            ([RUST, STOCK], "ib_write_lat -F -c DC"),
            ([STOCK, RUST], "ib_send_bw -F -c DC"),
            ([RUST, STOCK], "ib_send_lat -F -c DC"),
            ([STOCK, RUST], "ib_read_bw -F -c DC"),
            ([RUST, STOCK], "ib_read_lat -F -c DC"),
            ([STOCK, RUST], "ib_atomic_bw -F -c DC"),
            ([RUST, STOCK], "ib_atomic_lat -F -c DC"),
        ],
    );
}

/// Runs the cases in `c/ucx` on one of UCX's transports, with these further `variables`.
pub fn ucx_traffic(release: Release, options: &str, transport: &str, variables: &str) -> Output {
    let (sandbox, libraries) = (Sandbox::with(options), release.variable());
    let variables = format!("{libraries} {UCX} UCX_TLS={transport},ud_mlx5:aux {variables}");
    let job = sandbox.install(compile("ucx")).run(&format!("env {variables} ucx --polling"));
    let output = job.succeeds();
    output.assert_prints(&format!(":{transport}/mlx5_0:1")).assert_unremarked();
    assert!(!output.stdout.contains("UCX  "), "UCX logged a warning or an error");
    // Each of three sides sends, puts and gets a megabyte for each of the others.
    sandbox.assert_carried(3 * 3 * 2 * (1 << 20));
    output
}

fn ucx_carries_checked_traffic(release: Release) {
    for (options, link, transport) in [
        (RUST, "ib", "dc_mlx5"),
        (STOCK, "roce", "dc_mlx5"),
        (RUST, "roce", "rc_mlx5"),
        (STOCK, "ib", "rc_mlx5"),
    ] {
        ucx_traffic(release, &format!("{options} --link {link}"), transport, "");
    }
}

#[test]
fn open_mpi_runs_over_it() {
    let mpirun = "mpirun -np 4 --oversubscribe --mca pml ucx --mca osc ucx --mca btl self \
                  --mca pml_ucx_devices any --mca pml_ucx_tls any --mca oob_tcp_if_include lo";
    for options in [RUST, STOCK] {
        let sandbox = Sandbox::with(options);
        sandbox.install("crates/adverb-tests/c/mpi/ranks.c");
        sandbox.plain("mpicc -O2 -o ranks ranks.c").succeeds();
        let job = sandbox.run(&format!("env {UCX} UCX_TLS=dc_mlx5,self {mpirun} ./ranks"));
        job.succeeds().assert_prints("4 ranks agree").assert_unremarked();
        // The largest all-to-all alone moves 2 MiB from each rank to each of the others.
        sandbox.assert_carried(4 * 3 * (2 << 20));
    }
}
