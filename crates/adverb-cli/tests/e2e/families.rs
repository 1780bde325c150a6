//! Strictness, faults, events and captures on the models, under both drivers.

use crate::capture::packets;
use crate::explanations::{assert_says, sandbox};
use crate::harness::Sandbox;

fn on_efa(options: &str) -> impl Iterator<Item = Sandbox> {
    ["rust", "stock"]
        .into_iter()
        .map(move |driver| sandbox(&format!("--nic efa --driver {driver} {options}")))
}

/// The families that have RC, under both drivers.
fn on_rc(options: &str) -> impl Iterator<Item = Sandbox> {
    ["irdma", "bnxt_re", "qedr"].into_iter().flat_map(move |nic| {
        ["rust", "stock"]
            .into_iter()
            .map(move |driver| sandbox(&format!("--nic {nic} --driver {driver} {options}")))
    })
}

#[test]
fn rc_is_strict_and_has_faults_and_captures() {
    for sandbox in on_rc("--strict --fault request=REM_OP_ERR@3 --capture traffic.pcapng") {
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
    for sandbox in on_efa("--strict") {
        assert_says(&sandbox, "srd/messages_overtake", &[]);
    }
}

#[test]
fn a_request_fails_and_the_others_are_captured() {
    for sandbox in on_efa("--fault request=REM_INV_RD_REQ_ERR@2 --capture traffic.pcapng") {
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
    for sandbox in on_efa("--strict") {
        sandbox.run("fi_info -p efa").succeeds().assert_unremarked();
    }
}

#[test]
fn its_queue_pairs_are_listed_and_can_be_failed() {
    for sandbox in on_efa("") {
        sandbox.run("insight srd/injected_qp_error").succeeds().assert_prints(" SRD ");
    }
}
