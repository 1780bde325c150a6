//! Common mistakes, and what adverb says of each where hardware gives only a number.

use crate::harness::{Sandbox, compile};

/// A conformance case, and a line that it must cause. `*` stands for any text.
const EXPLANATIONS: &[(&str, &str)] = &[
    ("queues/unsignaled_*", "max_send_wr is 4, and all 4 outstanding requests are unsignaled"),
    ("queues/too_many_send_*", "ibv_post_send: the request has 5 SGEs, but the queue allows 4"),
    ("queues/too_much_inline_*", "has 65 inline bytes, but max_inline_data is 64"),
    ("states/wrong_mask_*", "RESET to INIT * needs IBV_QP_ACCESS_FLAGS * not take IBV_QP_QKEY"),
    ("states/only_roce_*", "ibv_modify_qp: * needs a GRH: set is_global to 1*sgid_index"),
    ("retry/wrong_qp_number", "RETRY_EXC_ERR: no process * has QP 0xabcdef: the number is wrong"),
    ("retry/peer_is_not_in_rtr", "RETRY_EXC_ERR: * is in INIT, and has not reached RTR"),
    ("retry/psn_mismatch", "RETRY_EXC_ERR: * expects PSN 0xfffffe, not 0x1388"),
    ("retry/no_receive_and_*", "QP 0x*RNR_RETRY_EXC_ERR: the peer's QP 0x* has no receive posted"),
    ("errors/rkey_of_another_pd", "REM_ACCESS_ERR: * belongs to PD *, but the queue is in PD"),
    ("errors/write_runs_past_*", "REM_ACCESS_ERR: * covers 0x*000..0x*000 * is for 0x*001..0x*001"),
    ("errors/region_forbids_writes", "REM_ACCESS_ERR: * lacks IBV_ACCESS_REMOTE_WRITE"),
    ("errors/entry_runs_past_*", "LOC_PROT_ERR: * covers 0x*000..0x*000 * is for 0x*f9d..0x*001"),
];

fn holds(line: &str, pattern: &str) -> bool {
    pattern.split('*').try_fold(line, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
}

/// Most of the cases also flush requests, which must add nothing.
#[test]
fn each_is_explained_once() {
    let sandbox = Sandbox::with("--link roce");
    sandbox.install(compile("conformance"));
    for (case, pattern) in EXPLANATIONS {
        let output = sandbox.run("conformance").arg(case).succeeds();
        let reasons = output.reasons();
        assert_eq!(reasons.iter().filter(|line| holds(line, pattern)).count(), 1, "{case}");
        assert!(reasons.len() <= 2, "{case}: each side has one line at most");
    }
}

#[test]
fn a_dead_peer_is_named_as_the_cause() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("behaviour"));
    let output = sandbox.run("behaviour peers/send_to_the_killed").succeeds();
    assert!(matches!(output.reasons()[..], [line] if holds(line, "RETRY_EXC_ERR: * has exited")));
}

#[test]
fn hangs_are_explained() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("hangs"));
    let mut sender = sandbox.run("hangs */no_receive").spawn();
    let mut destroyer = sandbox.run("hangs */unacknowledged_events").spawn();
    sender.wait_for_output("is still waiting: the peer's QP 0x");
    sender.wait_for_output("has no receive posted");
    destroyer.wait_for_output("ibv_destroy_cq: waiting, because 2 events are unacknowledged");
}

#[test]
fn quiet_silences_them() {
    let sandbox = Sandbox::with("--quiet");
    sandbox.install(compile("conformance"));
    sandbox.run("conformance errors/* states/*").succeeds().assert_unremarked();
}
