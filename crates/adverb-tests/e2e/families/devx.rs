//! mlx5's DEVX, under both drivers.

use std::collections::BTreeSet;

use super::{DRIVERS, assert_suite_passes};
use crate::harness::{LINKS, Output, Release, Sandbox, compile, test_each_release};

const RUST: &str = "--nic mlx5";
const STOCK: &str = "--nic mlx5 --driver stock";
/// The first words of the lines of a trace that are not about DEVX.
const RINGS: [&str; 4] = ["send", "recv", "completion", "reset"];

test_each_release!(the_cases_pass, ucx_makes_its_queues_by_it, ucx_can_leave_its_queues_to_verbs);

fn the_cases_pass(release: Release) {
    for (driver, link) in DRIVERS.into_iter().flat_map(|driver| LINKS.map(|link| (driver, link))) {
        let sandbox = Sandbox::with(&format!("{RUST} --driver {driver} --link {link}"));
        let command = format!("env {} devx", release.variable());
        let output = sandbox.install(compile("devx")).run(&command).succeeds();
        let said = output.stdout + &output.stderr;
        for explanation in [
            "RTR2RTS_QP failed (status 0x10, syndrome 0xad0504): the QP is in RESET",
            "the ring takes 8192 bytes from cq_umem_offset 0, but its umem has 4096",
            "log_rra_max is 7, but must be from 0 to 4",
        ] {
            assert!(said.contains(explanation), "{explanation}");
        }
    }
}

/// Runs the cases in `c/ucx`, which check their data, and returns the commands that made and
/// modified objects.
fn ucx(release: Release, options: &str, transport: &str, variables: &str) -> BTreeSet<String> {
    let (sandbox, libraries) = (Sandbox::with(options), release.variable());
    let variables = format!("{libraries} UCX_TLS={transport},ud_mlx5:aux {variables}");
    let job = sandbox.install(compile("ucx")).run(&format!("env {variables} ucx --polling"));
    let output = job.env("ADVERB_TRACE", "1").succeeds();
    output.assert_prints(&format!(":{transport}/mlx5_0:1"));
    // Each of three sides sends, puts and gets a megabyte for each of the others.
    sandbox.assert_carried(3 * 3 * 2 * (1 << 20));
    traced_commands(&output)
}

/// Checks too that neither UCX nor adverb had anything to say.
fn traced_commands(output: &Output) -> BTreeSet<String> {
    assert!(!output.stdout.contains("UCX  "), "UCX logged a warning or an error");
    let lines = output.stdout.lines().chain(output.stderr.lines());
    let command = |line: &str| match Vec::from_iter(line.split(' '))[..] {
        [_, "devx", command, _] => Some(command.to_owned()),
        [_, word, ..] if RINGS.contains(&word) => None,
        _ => panic!("{line}"),
    };
    lines.filter(|line| line.starts_with("adverb")).filter_map(command).collect()
}

fn ucx_makes_its_queues_by_it(release: Release) {
    for (options, link, transport) in [
        (RUST, "ib", "rc_mlx5"),
        (STOCK, "roce", "rc_mlx5"),
        (RUST, "roce", "dc_mlx5"),
        (STOCK, "ib", "dc_mlx5"),
    ] {
        let given =
            ucx(release, &format!("{options} --link {link}"), transport, "UCX_IB_MLX5_DEVX=y");
        for command in ["CREATE_RMP", "CREATE_QP", "RST2INIT_QP", "INIT2RTR_QP", "RTR2RTS_QP"] {
            assert!(given.contains(command), "{command}");
        }
        assert!(transport != "dc_mlx5" || given.contains("CREATE_DCT"));
        assert_eq!(given.contains("CREATE_CQ"), release == Release::Newer);
    }
}

/// With DEVX on, it still connects them by commands.
fn ucx_can_leave_its_queues_to_verbs(release: Release) {
    assert_eq!(ucx(release, STOCK, "rc_mlx5", "UCX_IB_MLX5_DEVX=n"), BTreeSet::new());
    let given = ucx(release, RUST, "rc_mlx5", "UCX_IB_MLX5_DEVX_OBJECTS=");
    assert!(given.contains("RTR2RTS_QP") && !given.contains("CREATE_QP"));
}

/// Debian's Open MPI must be told to use UCX, which then takes DEVX by itself.
#[test]
fn open_mpi_needs_no_variables() {
    let mpirun = "mpirun -np 2 --oversubscribe --mca pml ucx --mca osc ucx --mca btl self \
                  --mca oob_tcp_if_include lo";
    for options in [RUST, STOCK] {
        let sandbox = Sandbox::with(options);
        sandbox.install("crates/adverb-tests/c/mpi/ranks.c");
        sandbox.plain("mpicc -O2 -o ranks ranks.c").succeeds();
        let job = || sandbox.run(&format!("{mpirun} ./ranks"));
        let output = job().succeeds();
        assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("2 ranks agree\n", ""));
        assert!(job().env("ADVERB_TRACE", "1").succeeds().stderr.contains("devx CREATE_QP"));
    }
}

#[test]
fn rdma_cores_own_tests_pass() {
    for options in [RUST, STOCK] {
        assert_suite_passes(options, "mlx5_0", "test_mlx5_devx", 1);
    }
}
