//! `adverb matrix`.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Output, Sandbox, compile, document};

fn results(output: &Output) -> Vec<Value> {
    serde_json::from_str::<Value>(&output.stdout).unwrap()["results"].as_array().unwrap().clone()
}

#[test]
fn atomics_pass_where_the_docs_say_and_are_explained_elsewhere() {
    let (sandbox, page) = (Sandbox::new(), document("features.md"));
    sandbox.install(compile("conformance"));
    let output = sandbox.plain("adverb matrix --json conformance transfer/fetch_and_add").finish();
    assert_eq!(output.status.code(), Some(1));
    let row = page.lines().find_map(|line| line.strip_prefix("| Atomics |")).unwrap();
    let (results, row) = (results(&output), Vec::from_iter(row.split_terminator('|')));
    assert_eq!(results.len(), row.len());
    for (result, cell) in results.iter().zip(row) {
        let reason = result["reason"].as_str().unwrap_or_default();
        match (cell.trim(), result["nic"].as_str().unwrap()) {
            ("yes", _) => assert_eq!((&result["result"], reason), (&json!("passed"), "")),
            (_, "efa") => {
                assert!(reason.contains("EFA has no IBV_ACCESS_REMOTE_ATOMIC"), "{result}");
            }
            _ => assert!(reason.contains("IBV_WR_ATOMIC_FETCH_AND_ADD"), "{result}"),
        }
    }
}

#[test]
fn each_run_has_its_own_fabric_which_then_goes() {
    let sandbox = Sandbox::new();
    let matrix = sandbox.plain("adverb matrix --json --link ROCE --nic soft,qedr sh -ec");
    let output = matrix.arg("ibv_devinfo >&-; ls -d $ADVERB_FABRIC").succeeds();
    let results = results(&output);
    let [first, second] = [0, 1].map(|n| results[n]["output"].as_str().unwrap().trim());
    assert_eq!((results.len(), &results[1]["nic"]), (2, &json!("qedr")));
    assert!(first != second && !fs::exists(first).unwrap());
}

#[test]
fn a_pass_without_traffic_is_marked() {
    let output = Sandbox::new().plain("adverb matrix --nic efa ibv_devices").succeeds();
    output.assert_prints("no traffic: it listed the devices, but never opened one\n");
}

#[test]
fn a_failure_with_no_refusal_shows_its_last_words_as_text() {
    let sandbox = Sandbox::new();
    let script = r"echo early; printf 'bad \033[2J news\n\n' >&2; exit 3";
    let output = sandbox.plain("adverb matrix --nic efa sh -c").arg(script).finish();
    output.assert_prints("efa      -      failed").assert_prints("  bad  [2J news\n");
}

#[test]
fn nothing_outlasts_the_time_limit_or_an_interruption() {
    let (sandbox, script) =
        (Sandbox::new(), "exec 3>lock; flock 3; touch locked; sleep 100 & wait");
    let late = sandbox.plain("adverb matrix --nic efa -t 0.3 sh -c").arg(script).finish();
    assert_eq!(late.assert_prints("timed out").status.code(), Some(1));
    let _ = fs::remove_file(sandbox.path("locked"));

    let mut matrix = sandbox.plain("adverb matrix sh -c").arg(script).spawn();
    matrix.wait_until("the lock is free", |_| sandbox.path("locked").exists());
    matrix.signal(Signal::INT);
    assert_eq!(matrix.finish().status.code(), None);
    sandbox.plain("flock -w 30 lock true").succeeds();
}

#[test]
fn what_cannot_run_is_refused_once() {
    let sandbox = Sandbox::new();
    for (arguments, status) in [
        ("absent", 127),
        ("--nic efa --link ib true", 125),
        ("--nic host true", 125),
        ("-t 0 true", 2),
    ] {
        let output = sandbox.plain(&format!("adverb matrix {arguments}")).finish();
        assert_eq!((output.status.code(), &*output.stdout), (Some(status), ""));
    }
}
