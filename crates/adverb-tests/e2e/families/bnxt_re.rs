//! Real programs on the model of bnxt_re, under both drivers.

use super::{assert_described, assert_suite_passes, exchange, rping};
use crate::harness::{Release, Sandbox, compile, test_each_release};

const RUST: &str = "--nic bnxt_re";
const STOCK: &str = "--nic bnxt_re --driver stock";
const SOFT: &str = "--link roce";
pub const CHIP: &str = "ADVERB_BNXT_RE";

test_each_release!(
    the_cases_pass_under_stock_drivers,
    the_drivers_talk_to_each_other_and_to_other_devices
);

#[test]
fn the_cases_pass_on_each_chip() {
    let sandbox = Sandbox::with(RUST);
    sandbox.install(compile("bnxt_re")).install(compile("conformance"));
    sandbox.run("bnxt_re --skip threads/* */limits_are*").env(CHIP, "p4").succeeds();
    for chip in ["p5", "p7"] {
        // A CQ holds more than it reports, so the case of its overrun is the family's own.
        for command in ["bnxt_re", "conformance retry/* events/[!o]* regions/descriptor*"] {
            sandbox.run(command).env(CHIP, chip).succeeds();
        }
    }
}

fn the_cases_pass_under_stock_drivers(release: Release) {
    let sandbox = Sandbox::with(STOCK);
    sandbox.install(compile("bnxt_re"));
    if release == Release::System {
        sandbox.run("bnxt_re device/* threads/*").succeeds();
        return;
    }
    sandbox.install(compile("conformance"));
    let newer = release.variable();
    // It unmaps a toggle page before the device can refuse to destroy the CQ.
    for chip in ["p4", "p5", "p7"] {
        for command in
            ["bnxt_re --skip beyond/* */arming_works_after*", "conformance regions/descriptor*"]
        {
            sandbox.run(&format!("env {newer} {CHIP}={chip} {command}")).succeeds();
        }
    }
}

#[test]
fn small_inline_sends_are_pushed_and_limits_echo_their_toggle() {
    let sandbox = Sandbox::with(RUST);
    let job = sandbox.install(compile("bnxt_re")).run("bnxt_re device/*laps*");
    let trace = job.env(CHIP, "p7").env("ADVERB_TRACE", "1").succeeds().stderr;
    assert_eq!(trace.matches("adverb: push ").count(), 2000);
    let limits = trace.lines().filter_map(|line| line.strip_prefix("adverb: limit "));
    let toggles = limits.map(|value| u32::from_str_radix(value.trim(), 16).unwrap() >> 25);
    assert_eq!(Vec::from_iter(toggles), [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]);
}

#[test]
fn both_drivers_describe_the_same_device() {
    assert_described(RUST, "", &["bnxt_re0", "0x14e4", "5968"]);
    assert_described(RUST, &format!("{CHIP}=p4"), &["5847"]);
}

fn the_drivers_talk_to_each_other_and_to_other_devices(release: Release) {
    exchange(
        release,
        &[
            ([RUST, STOCK], "ibv_rc_pingpong -g IPV4 -c -e"),
            ([STOCK, RUST], "ibv_ud_pingpong -g IPV4 -c"),
            ([RUST, STOCK], "ibv_srq_pingpong -g IPV4 -c"),
            ([RUST, SOFT], "ibv_ud_pingpong -g IPV4 -c -e"),
            ([SOFT, STOCK], "ibv_rc_pingpong -g IPV4 -c"),
            ([RUST, STOCK], "ib_write_lat -F -I 96 -s 96"),
            ([STOCK, RUST], "ib_read_bw -F"),
            ([STOCK, RUST], "ib_atomic_bw -F"),
        ],
    );
}

#[test]
fn rping_validates_its_data() {
    rping(RUST, "");
}

#[test]
fn rdma_cores_own_tests_pass() {
    let pattern = "test_(atomic|cq_events|addr|qpex)[.](?!.*larger_sgl)";
    assert_suite_passes(RUST, "bnxt_re0", pattern, 20);
}

#[test]
fn an_unknown_chip_is_named() {
    let output = Sandbox::with(RUST).run("ibv_devinfo").env(CHIP, "p6").finish();
    assert!(!output.status.success());
    assert!(output.stderr.contains("ADVERB_BNXT_RE: \"p6\" is not one of"));
}
