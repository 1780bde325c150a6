//! The C interface itself: its arguments, its waits and its explanations.

use crate::harness::{Sandbox, compile};

#[test]
fn every_case_passes() {
    Sandbox::new().install(compile("interface")).run("interface").succeeds();
}

#[test]
fn the_keyless_fence_of_ucx_fails_where_hardware_refuses_it() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("interface"));
    for (nic, passes) in [("mlx5", true), ("bnxt_re", false), ("irdma", false), ("qedr", false)] {
        let output = sandbox.run_with(&format!("--nic {nic}"), "interface */fence_of_ucx").finish();
        assert_eq!(output.status.success(), passes, "{nic}");
        assert!(output.stderr.contains("rkey 0xff"), "{nic}");
    }
}

#[test]
fn a_drivers_waits_behave_alike() {
    Sandbox::with("--nic mlx5").install(compile("interface")).run("interface waits/*").succeeds();
}

#[test]
fn mlx5_moderates_events_under_each_driver() {
    for driver in crate::families::DRIVERS {
        let sandbox = Sandbox::with(&format!("--nic mlx5 --driver {driver}"));
        sandbox.install(compile("interface")).run("interface moderation/*").succeeds();
    }
}

#[test]
fn a_mistake_is_explained_once_unless_the_user_asks_for_quiet() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("interface"));
    let case = "interface arguments/mistake_made_many_times";
    assert_eq!(sandbox.run(case).succeeds().reasons(), ["adverb: ibv_create_cq: cqe cannot be -1"]);
    sandbox.plain(&format!("adverb run --quiet {case}")).succeeds().assert_unremarked();
    sandbox.run(case).env("ADVERB_QUIET", " Yes").succeeds().assert_unremarked();
}

#[test]
fn probing_for_a_feature_is_no_mistake() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("interface"));
    sandbox.run("interface arguments/absent_features_can_be_probed").succeeds().assert_unremarked();
}
