//! Strictness, faults, events and captures on a model, under both drivers.

use crate::capture::packets;
use crate::explanations::{assert_says, sandbox};
use crate::harness::Sandbox;

fn on_efa(options: &str) -> impl Iterator<Item = Sandbox> {
    ["rust", "stock"]
        .into_iter()
        .map(move |driver| sandbox(&format!("--nic efa --driver {driver} {options}")))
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
