//! `adverb bench` and `adverb doctor`, and the cases that `scripts/benchmark` runs.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::harness::{LINKS, Process, Sandbox, compile};

#[test]
fn bench_moves_its_messages_through_the_nic() {
    for (link, direct) in LINKS.into_iter().zip(["auto", "off"]) {
        let sandbox = Sandbox::new();
        let command = format!("adverb bench --link {link} --direct {direct} -t 1 -s 1,1M --json");
        let output = sandbox.plain(&command).succeeds();
        assert_eq!(output.stderr, "");
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!([&report["link"], &report["direct"]], [link, direct]);
        let results = report["results"].as_array().unwrap();
        let operations = Vec::from_iter(results.iter().map(|row| &row["operation"]));
        assert_eq!(operations, ["send", "send", "write", "write", "read", "read", "atomic"]);
        assert!(results.iter().all(|row| row["latency_seconds"].as_f64() > Some(0.0)));
        sandbox.assert_carried(18 << 20);
    }
}

#[test]
fn bench_prints_a_table() {
    let sandbox = Sandbox::new();
    let output = sandbox.plain("adverb bench --nic qedr --time 0 --size 4k").succeeds();
    output
        .assert_prints("page-aligned memory, --nic qedr --link roce")
        .assert_prints("\nwrite           4096 ");
}

#[test]
fn bench_ends_when_a_side_is_killed() {
    let sandbox = Sandbox::new();
    let mut bench = sandbox.plain("adverb bench --time 100000").spawn();
    let target = |bench: &Process<'_>| {
        let id = bench.id().as_raw_pid();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
        Pid::from_raw(children.split_whitespace().nth(1)?.parse().ok()?)
    };
    bench.wait_until("both sides start", |bench| target(bench).is_some());
    kill_process(target(&bench).unwrap(), Signal::KILL).unwrap();
    let output = bench.finish();
    assert_eq!(output.status.code(), Some(125));
    assert!(output.reasons().last().unwrap().starts_with("adverb: the "), "{output:?}");
}

#[test]
fn doctor_tries_the_nic_and_names_the_paths() {
    let sandbox = Sandbox::new();
    let output = sandbox.plain("adverb doctor --direct off").succeeds();
    output.assert_prints("arrived intact").assert_prints("lone writes and reads  shared rings");
    output.assert_prints("long RC messages       shared rings");
    output.assert_prints("peers do not map it: direct access is off");
    sandbox.assert_carried(3 << 20);
    sandbox.plain("adverb doctor").succeeds().assert_prints("ok       peers map it");
    let limited = sandbox.plain("prlimit --as=8000000000 adverb doctor").succeeds();
    limited.assert_prints("peers do not map it: `ulimit -v` is set");
}

#[test]
fn doctor_passes_on_every_family() {
    let ours =
        ["soft --link iwarp", "efa", "irdma", "bnxt_re", "qedr", "qedr --link iwarp", "mlx5"];
    let stock = ["irdma --driver stock", "qedr --link iwarp --driver stock", "mlx5 --driver stock"];
    for nic in ours.into_iter().chain(stock) {
        let output = Sandbox::new().plain(&format!("adverb doctor --nic {nic}")).succeeds();
        output.assert_prints("arrived intact").assert_unremarked();
    }
}

#[test]
fn doctor_fails_on_a_fabric_that_others_can_write() {
    let sandbox = Sandbox::new();
    let output = sandbox.plain("adverb doctor --fabric").arg(sandbox.path("")).finish();
    assert_eq!(output.status.code(), Some(1));
    output.assert_prints("fabric            FAILED");
}

/// With no duration set, each plays only a few turns.
#[test]
fn the_benchmarks_timed_cases_run() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("benchmark"));
    let traffic = "benchmark traffic/send* traffic/write* traffic/read* traffic/atomic*";
    let others =
        "shapes/* connect/* streams/* group/yielding cost/idle cost/asleep threads/* destroy/few";
    sandbox.run(&format!("{traffic} {others}")).succeeds().assert_unremarked();
    sandbox.run(traffic).env("BENCHMARK_INTERFACE", "extended").succeeds().assert_unremarked();
}

#[test]
fn memory_stays_within_its_bounds() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("benchmark"));
    for (case, mebibytes) in [("crowd", 256.0), ("registration_memory", 1.0)] {
        let output = sandbox.run(&format!("benchmark cost/{case}")).succeeds();
        let figure = output.stdout.lines().find_map(|line| line.strip_prefix("figure "));
        let bytes: f64 = figure.unwrap().parse().unwrap();
        assert!(bytes < mebibytes * f64::from(1 << 20), "{case} took {bytes} bytes");
    }
}
