//! The pytest plugin, on a suite that uses pyverbs.

use std::fs;
use std::process::Command;

use crate::harness::{Job, Sandbox, repository};

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let mut copy = Command::new("cp");
    copy.args(["-r", "--no-preserve=mode"]).arg(repository().join("python"));
    assert!(copy.arg(sandbox.path("")).status().unwrap().success());
    sandbox.install("crates/adverb-tests/python/test_plugin.py");
    sandbox
}

/// Debian's Python has pyverbs. Its pytest loads the plugin by name, as it is not installed.
fn pytest<'a>(sandbox: &'a Sandbox, options: &str, selection: &str) -> Job<'a> {
    let line = format!("/usr/bin/python3 -m pytest -p pytest_adverb.plugin {options} -k");
    sandbox.plain(&line).arg(selection).env("PYTHONPATH", sandbox.path("python"))
}

const CORRECT: &str = "not mistake and not untouched";

#[test]
fn a_suite_runs_on_each_nic_with_a_report_for_each() {
    let sandbox = sandbox();
    let job = pytest(&sandbox, "--junitxml=out.xml", CORRECT).arg("--adverb-nic= Soft,mlx5, EFA");
    let output = job.succeeds();
    output.assert_prints("adverb: soft passed, mlx5 passed, efa passed\n");
    assert_eq!(output.stdout.matches(" 9 passed").count(), 3);
    for nic in ["soft", "mlx5", "efa"] {
        let report = fs::read_to_string(sandbox.path(&format!("out-{nic}.xml"))).unwrap();
        assert!(report.contains(r#"tests="9""#));
    }
}

#[test]
fn each_worker_of_xdist_has_a_fabric() {
    let sandbox = sandbox();
    let output = pytest(&sandbox, "--adverb-nic mlx5 -n 3", "not untouched").finish();
    output.assert_prints("2 failed, 9 passed").assert_prints("adverb's explanations on mlx5");
}

#[test]
fn each_failed_test_has_its_explanation() {
    let sandbox = sandbox();
    let output = pytest(&sandbox, "--adverb-nic soft", "mistake").finish();
    assert_eq!(output.assert_prints("adverb: soft failed\n").status.code(), Some(1));
    assert_eq!(output.stdout.matches("\nibv_create_cq: ").count(), 2);
}

#[test]
fn without_the_flag_it_does_nothing() {
    let sandbox = sandbox();
    let output = pytest(&sandbox, "", "untouched or nic_of_the_run").succeeds();
    assert!(!output.assert_prints("1 passed, 1 skipped").stdout.contains("adverb:"));
}

#[test]
fn a_bad_name_is_refused_before_any_test() {
    let sandbox = sandbox();
    let output = pytest(&sandbox, "--adverb-nic soft,mlx6", CORRECT).finish();
    assert_eq!((output.status.code(), &*output.stdout), (Some(4), ""));
    assert!(output.stderr.contains("mlx6"));
}
