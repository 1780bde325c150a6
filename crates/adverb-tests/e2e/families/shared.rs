//! What holds on several models: strictness, faults, events, captures and each other's cases.

use super::DRIVERS;
use crate::capture::packets;
use crate::explanations::{assert_says, sandbox};
use crate::harness::{Sandbox, compile};

/// A sandbox with the `insight` cases for each of `nics`, under each driver.
fn on<'a>(nics: &'a str, options: &'a str) -> impl Iterator<Item = Sandbox> + 'a {
    nics.split(' ').flat_map(move |nic| {
        DRIVERS.map(|driver| sandbox(&format!("--nic {nic} --driver {driver} {options}")))
    })
}

#[test]
fn one_familys_cases_hold_on_the_others_that_have_the_feature() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("ordered")).install(compile("qedr")).install(compile("bnxt_re"));
    for (nics, cases) in [
        ("bnxt_re", "ordered flush/each* flush/reset* flush/flush* objects/* resize/*"),
        ("irdma bnxt_re mlx5", "qedr */immediates* */deregistered* */short_timeout* */wide_key*"),
        ("bnxt_re mlx5", "qedr */atomics* */srq_wraps"),
        ("irdma qedr mlx5", "bnxt_re */receive_with_no* */one_entry* threads/*"),
        ("qedr mlx5", "bnxt_re */requests_in_err*"),
        ("irdma mlx5", "bnxt_re */cq_works* */datagram_with_no* */completions_keep*"),
        ("qedr mlx5", "bnxt_re */qp_with_an_srq* */srq_regains* */whole_batch* */failure_is*"),
    ] {
        for nic in nics.split(' ') {
            sandbox.run_with(&format!("--nic {nic}"), cases).succeeds();
        }
    }
}

/// The rings of the other families hold more than their CQs report.
#[test]
fn a_cq_overruns_when_its_ring_is_full() {
    let sandbox = Sandbox::with("--nic mlx5 --driver stock");
    sandbox.install(compile("conformance")).run("conformance events/overrun_*").succeeds();
}

#[test]
fn a_long_datagram_stops_no_qp() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("conformance"));
    for nic in ["efa", "irdma", "bnxt_re", "mlx5"] {
        for driver in DRIVERS {
            let options = format!("--nic {nic} --driver {driver}");
            sandbox.run_with(&options, "conformance */long_datagram_stops_nothing").succeeds();
        }
    }
}

#[test]
fn a_stock_drivers_arming_survives_another_threads_poll() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("racing"));
    for (nic, kind) in [("efa", "4"), ("qedr", "2")] {
        let options = format!("--nic {nic} --driver stock");
        sandbox.run_with(&options, "racing").env("TYPE", kind).succeeds();
    }
}

#[test]
fn perftest_runs_on_events() {
    for nic in ["efa", "irdma", "bnxt_re", "qedr", "mlx5"] {
        let service = if nic == "efa" { "-c UD -x 0" } else { "" };
        let sandbox = Sandbox::with(&format!("--nic {nic}"));
        sandbox.both_sides(&format!("ib_send_lat --CPU-freq --inline_size=0 --events {service}"));
    }
}

#[test]
fn four_thousand_queue_pairs_stay_small() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("behaviour"));
    for nic in ["irdma", "bnxt_re", "qedr", "mlx5"] {
        sandbox.run_with(&format!("--nic {nic}"), "behaviour process/four_thousand*").succeeds();
    }
}

#[test]
fn rc_is_strict_and_has_faults_and_captures() {
    let options = "--strict --fault request=REM_OP_ERR@3 --capture traffic.pcapng";
    for sandbox in on("irdma bnxt_re qedr mlx5", options) {
        let output = sandbox.run("insight models/third_write_fails").succeeds();
        for words in ["strict: the region has no bytes", "--fault made it fail"] {
            assert!(output.reasons().iter().any(|reason| reason.contains(words)), "{words}");
        }
        let capture = std::fs::read(sandbox.path("traffic.pcapng")).unwrap();
        let has = |text: &[u8]| capture.windows(text.len()).any(|bytes| bytes == text);
        assert!(has(b"first") && has(b"second") && !has(b"third"));
    }
}

#[test]
fn strict_srd_is_out_of_order() {
    for sandbox in on("efa", "--strict") {
        assert_says(&sandbox, "srd/messages_overtake", &[]);
    }
}

#[test]
fn a_request_fails_and_the_others_are_captured() {
    for sandbox in on("efa", "--fault request=REM_INV_RD_REQ_ERR@2 --capture traffic.pcapng") {
        let line = "QP *: a request failed with IBV_WC_REM_INV_RD_REQ_ERR: --fault made it fail";
        assert_says(&sandbox, "srd/second_request_fails", &[line]);
        let payloads = packets(&sandbox, &["bth.opcode"]);
        assert_eq!(
            Vec::from_iter(payloads.iter().map(|p| p.trim_end_matches('\0'))),
            ["100 first", "100 third"]
        );
    }
}

/// Under the stock driver nothing orders its destructor before adverb's.
#[test]
fn what_libfabric_frees_as_it_unloads_is_no_leak() {
    for sandbox in on("efa", "--strict") {
        sandbox.run("fi_info -p efa").succeeds().assert_unremarked();
    }
}

#[test]
fn its_queue_pairs_are_listed_and_can_be_failed() {
    for sandbox in on("efa", "") {
        sandbox.run("insight srd/injected_qp_error").succeeds().assert_prints(" SRD ");
    }
}
