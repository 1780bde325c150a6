//! Real programs on the model of mlx5, under both drivers.

use super::{assert_described, assert_suite_passes, exchange, rping};
use crate::harness::{Release, Sandbox, compile, test_each_release};

const RUST: &str = "--nic mlx5";
const STOCK: &str = "--nic mlx5 --driver stock";

/// The variables that change the WQEs, the CQEs or how those are polled.
const MODES: [&str; 4] = [
    "MLX5_STALL_CQ_POLL=1 MLX5_STALL_NUM_LOOP=-1",
    "MLX5_CQE_SIZE=128",
    "MLX5_SCATTER_TO_CQE=0",
    "ADVERB_MLX5_CQE_VERSION=0 MLX5_QP_SIGNATURE=1 MLX5_SRQ_SIGNATURE=1",
];
/// The conformance cases of what only mlx5 has among the families.
const CONFORMANCE: &str = "conformance transfer/* unreliable/* windows/* multicast/* \
    regions/on_demand* regions/implicit* regions/device_memory regions/null*";

fn cases(options: &str) -> Sandbox {
    let sandbox = Sandbox::with(options);
    sandbox.install(compile("mlx5")).install(compile("ordered")).install(compile("conformance"));
    sandbox
}

test_each_release!(
    the_cases_pass_under_stock_drivers,
    the_drivers_talk_to_each_other_and_to_other_devices
);

#[test]
fn the_cases_pass() {
    let sandbox = cases(RUST);
    for command in ["mlx5 --skip dc/*", "ordered", CONFORMANCE, "conformance xrc/*"] {
        sandbox.run(command).succeeds();
    }
    for mode in MODES {
        sandbox.run(&format!("env {mode} mlx5 device/short*")).succeeds();
    }
    sandbox.run("env ADVERB_MLX5_CQE_VERSION=0 conformance xrc/*").succeeds();
    sandbox
        .run_with("--link roce", "mlx5 direct/path* direct/frame* direct/only* kernel/unknown*")
        .succeeds();
}

fn the_cases_pass_under_stock_drivers(release: Release) {
    let (sandbox, release) = (cases(STOCK), release.variable());
    for command in ["mlx5 device/* direct/* kernel/* memory/*", "ordered", CONFORMANCE] {
        sandbox.run(&format!("env {release} {command}")).succeeds();
    }
    for mode in MODES {
        sandbox.run(&format!("env {release} {mode} mlx5 device/short*")).succeeds();
    }
    sandbox.run_with("--link roce", &format!("env {release} mlx5 direct/frames_*")).succeeds();
}

#[test]
fn each_other_chip_works_under_both_drivers() {
    for (chip, facts) in [
        ("connectx-6-vf", ["4124", "ATOMIC_HCA"]),
        ("connectx-4", ["4115", "12.28.2006"]),
        ("connect-ib", ["4113", "ATOMIC_NONE"]),
    ] {
        let variable = format!("ADVERB_MLX5={chip}");
        assert_described(RUST, &variable, &facts);
        for sandbox in [RUST, STOCK].map(cases) {
            sandbox.run(&format!("env {variable} mlx5 device/short_messages* kernel/*")).succeeds();
        }
    }
}

#[test]
fn connectx_4_sends_frames_that_start_in_their_wqes() {
    let sandbox = cases(&format!("{STOCK} --link roce"));
    sandbox.install(compile("ethernet"));
    for command in ["mlx5 direct/only* direct/frame_starts*", "ethernet frames/arrive*"] {
        sandbox.run(command).env("ADVERB_MLX5", "connectx-4").succeeds();
    }
}

#[test]
fn both_drivers_describe_the_same_device() {
    for (link, layer) in [("ib", "link_layer:\t\tInfiniBand"), ("roce", "Ethernet")] {
        assert_described(
            &format!("{RUST} --link {link}"),
            "",
            &["mlx5_0", "0x02c9", "4123", layer],
        );
    }
}

fn the_drivers_talk_to_each_other_and_to_other_devices(release: Release) {
    let [rust_roce, stock_roce] = [RUST, STOCK].map(|options| format!("{options} --link roce"));
    exchange(
        release,
        &[
            ([RUST, STOCK], "ibv_rc_pingpong -c -e -N"),
            ([STOCK, RUST], "ibv_uc_pingpong -c"),
            ([RUST, STOCK], "ibv_ud_pingpong -c"),
            ([STOCK, RUST], "ibv_srq_pingpong -c"),
            ([RUST, STOCK], "ib_write_lat -F -I 828 -s 828"),
            ([STOCK, RUST], "ib_read_bw -F"),
            ([RUST, STOCK], "ib_atomic_bw -F"),
            ([STOCK, RUST], "ib_send_bw -F -c XRC"),
            ([RUST, STOCK], "ib_send_lat -F -c XRC"),
            ([RUST, ""], "ibv_ud_pingpong -c"),
            ([&rust_roce, "--nic irdma"], "ibv_ud_pingpong -g IPV4 -c"),
            (["--nic bnxt_re", &stock_roce], "ibv_ud_pingpong -g IPV4 -c"),
            ([&rust_roce, "--nic qedr"], "ibv_rc_pingpong -g IPV4 -c"),
        ],
    );
}

#[test]
fn rping_validates_its_data() {
    rping("--nic mlx5 --link ib", "");
    rping("--nic mlx5 --link roce", "");
}

/// UCX writes descriptors and reads entries itself.
#[test]
fn ucx_runs_its_own_transports() {
    for (options, link, transports, test) in [
        (RUST, "ib", "rc_mlx5", "am_lat -d mlx5_0:1 -x rc_mlx5"),
        (RUST, "ib", "ud_mlx5", "am_lat -d mlx5_0:1 -x ud_mlx5"),
        (RUST, "roce", "rc_mlx5,ud_mlx5:aux", "tag_bw -s 20000"),
        (RUST, "roce", "ud_mlx5", "tag_bw -s 20000"),
        (STOCK, "ib", "rc_mlx5,ud_mlx5:aux", "ucp_fadd"),
    ] {
        let sandbox = Sandbox::with(&format!("{options} --link {link}"));
        sandbox.ucx_perftest(transports, &format!("-n 1000 -w 10 -t {test}"));
    }
}

#[test]
fn rdma_cores_own_tests_pass() {
    let pattern = "test_(qpex|cqex|cq|mlx5_cq|mlx5_dc|mlx5_huge_page|mlx5_raw_wqe)[.]";
    for options in [RUST, STOCK] {
        assert_suite_passes(options, "mlx5_0", pattern, 28);
    }
}
