//! Real programs on the model of irdma, under both drivers.

use super::{assert_described, assert_suite_passes, exchange, rping};
use crate::harness::{Release, Sandbox, compile, test_each_release};

const RUST: &str = "--nic irdma";
const STOCK: &str = "--nic irdma --driver stock";
const MODES: [&str; 3] = ["e810", "e810-push", "e810-cqe64"];

test_each_release!(
    the_cases_pass_under_stock_drivers,
    the_drivers_talk_to_each_other_and_to_other_devices
);

#[test]
fn the_cases_pass_in_each_mode() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("irdma")).install(compile("ordered")).install(compile("conformance"));
    let pass = |variant, command| {
        sandbox.run_with(RUST, command).env("ADVERB_IRDMA", variant).succeeds();
    };
    for variant in MODES {
        pass(variant, "irdma device/* beyond/*");
        pass(variant, "ordered --skip windows/* flush/reset*");
        pass(variant, "conformance multicast/* retry/* regions/descriptor*");
    }
    pass("e810", "irdma current/*");
    for command in ["irdma device/* windows/*", "ordered windows/*", "conformance windows/*"] {
        pass("e810-linux6", command);
    }
    for variant in ["x722", "x722-i40iw", "x722-abi4"] {
        pass(variant, "irdma first/*");
    }
}

fn the_cases_pass_under_stock_drivers(release: Release) {
    let sandbox = Sandbox::with(STOCK);
    sandbox.install(compile("irdma"));
    let modes = if release == Release::Newer { &MODES[..] } else { &MODES[..1] };
    for mode in modes {
        sandbox
            .run(&format!("env {} ADVERB_IRDMA={mode} irdma device/*", release.variable()))
            .succeeds();
    }
    sandbox.run(&format!("env {} irdma current/*", release.variable())).succeeds();
}

#[test]
fn both_drivers_describe_the_same_device() {
    assert_described("--nic irdma --link roce", "", &["irdma0", "5522", "InfiniBand"]);
    assert_described("--nic irdma --link iwarp", "", &["irdma0", "5522", "iWARP"]);
    assert_described("--nic irdma --link iwarp", "ADVERB_IRDMA=x722", &["14288", "iWARP"]);
    assert_described("--nic irdma --link iwarp", "ADVERB_IRDMA=x722-abi4", &["14288", "511"]);
}

fn the_drivers_talk_to_each_other_and_to_other_devices(release: Release) {
    exchange(
        release,
        &[
            ([RUST, STOCK], "ibv_rc_pingpong -g IPV4 -c"),
            ([STOCK, RUST], "ibv_ud_pingpong -g IPV4 -c -e"),
            ([RUST, STOCK], "ib_write_lat -F -I 101 -s 101"),
            ([STOCK, RUST], "ib_read_bw -F"),
            ([RUST, "--link roce"], "ibv_rc_pingpong -g IPV4 -c -e"),
            (["--link roce", STOCK], "ibv_ud_pingpong -g IPV4 -c"),
            ([RUST, "--nic bnxt_re"], "ibv_ud_pingpong -g IPV4 -c"),
            (["--nic qedr", RUST], "ibv_rc_pingpong -g IPV4 -c"),
        ],
    );
}

#[test]
fn rping_validates_its_data_on_each_link() {
    rping("--nic irdma --link roce", "");
    rping("--nic irdma --link iwarp", "");
    rping("--nic irdma --link iwarp", "ADVERB_IRDMA=x722");
    rping("--nic irdma --link iwarp", "ADVERB_IRDMA=x722-abi4");
}

#[test]
fn rdma_cores_own_tests_pass() {
    // The two that are left out reset a QP and use it again, which Linux refuses.
    let pattern = "test_(mr|cq|cq_events|addr)[.](?!.*rereg_(addr|pd))";
    for (options, least) in [(RUST, 13), (STOCK, 10)] {
        assert_suite_passes(options, "irdma0", pattern, least);
    }
}

#[test]
fn a_variant_must_exist_and_have_the_link() {
    let sandbox = Sandbox::new();
    for (variant, reason) in
        [("x722", "does not take --link roce"), ("e900", "ADVERB_IRDMA: \"e900\" is not one of")]
    {
        let job = sandbox.run_with("--nic irdma --link roce", "ibv_devinfo");
        let output = job.env("ADVERB_IRDMA", variant).finish();
        assert!(!output.status.success() && output.stderr.contains(reason));
    }
}
