//! Each usual mistake gets one explanation, which names the call, the object, the rule and the numbers.

use crate::harness::{Sandbox, compile};

/// Runs a case of `c/insight`, and checks all that adverb says. A `*` stands for a number.
#[track_caller]
pub fn assert_says(sandbox: &Sandbox, case: &str, expected: &[&str]) {
    let output = sandbox.run(&format!("insight {case}")).succeeds();
    let said = output.reasons();
    let agree = said.len() == expected.len()
        && said.iter().zip(expected).all(|(line, text)| fits(line, &format!("adverb: {text}")));
    assert!(agree, "{case} was told {said:#?}, not {expected:#?}");
}

pub fn sandbox(options: &str) -> Sandbox {
    let sandbox = Sandbox::with(options);
    sandbox.install(compile("insight"));
    sandbox
}

fn fits(line: &str, pattern: &str) -> bool {
    let Some((text, rest)) = pattern.split_once('*') else { return line == pattern };
    let is_digit = |c: char| c == 'x' || c.is_ascii_hexdigit();
    line.strip_prefix(text).is_some_and(|line| fits(line.trim_start_matches(is_digit), rest))
}

#[test]
fn refusals_name_the_limit_or_the_rule() {
    let sandbox = sandbox("--link roce");
    let says = |case, lines: &[&str]| assert_says(&sandbox, &format!("mistakes/{case}"), lines);
    says(
        "queue_of_unsignaled_requests",
        &["ibv_post_send: QP *: the send queue is full for good: max_send_wr is 4, and all 4 \
           outstanding requests are unsignaled; set IBV_SEND_SIGNALED on some, and poll their \
           completions"],
    );
    says("queue_of_unpolled_requests", &[]);
    says(
        "too_many_sges",
        &[
            "ibv_post_send: QP *: num_sge is 3, but the queue's max_sge is 2",
            "ibv_post_recv: QP *: num_sge is 3, but the queue's max_sge is 2",
        ],
    );
    says(
        "too_much_inline_data",
        &["ibv_post_send: QP *: the request has 65 inline bytes, but max_inline_data is 64"],
    );
    says(
        "wrong_mask",
        &["ibv_modify_qp: QP *: RESET to INIT on RC needs IBV_QP_ACCESS_FLAGS and does not take \
           IBV_QP_QKEY"],
    );
    says(
        "no_grh",
        &["ibv_modify_qp: QP *: port 1 is Ethernet and needs a GRH: set is_global to 1, grh.dgid \
           to the peer's GID and grh.sgid_index to an index below *"],
    );
}

#[test]
fn silence_from_a_peer_is_traced_to_its_cause() {
    let sandbox = sandbox("");
    for (case, cause) in [
        (
            "wrong_qp_number",
            "the peer's QP * does not exist: the number is wrong, or it has been destroyed",
        ),
        ("peer_not_in_rtr", "the peer's QP * is in INIT, and has not reached RTR"),
        (
            "psn_mismatch",
            "the peer's QP * expects PSN 0x60, not 0x50: its rq_psn must equal this sq_psn",
        ),
        (
            "peer_exited",
            "no process on this fabric has QP *: the number is wrong, or its process has exited",
        ),
    ] {
        let line = format!("QP *: IBV_WR_RDMA_WRITE failed with IBV_WC_RETRY_EXC_ERR: {cause}");
        assert_says(&sandbox, &format!("mistakes/{case}"), &[&line]);
    }
    let line = "QP *: IBV_WR_SEND failed with IBV_WC_RNR_RETRY_EXC_ERR: the peer's QP * has no \
                receive posted";
    assert_says(&sandbox, "mistakes/no_receive", &[line]);
}

#[test]
fn a_bad_key_is_shown_beside_what_it_allows() {
    let sandbox = sandbox("");
    for (case, problem) in [
        ("rkey_of_another_pd", "belongs to PD 1, but the queue is in PD 0"),
        ("missing_access_flag", "lacks IBV_ACCESS_REMOTE_WRITE"),
        (
            "address_past_the_region",
            "covers 0x1000..0x2000 (4096 bytes), but the request is for 0x2000..0x2064 (100 bytes)",
        ),
    ] {
        let responder = format!("QP *: IBV_EVENT_QP_ACCESS_ERR: rkey * {problem}");
        let requester = format!(
            "QP *: IBV_WR_RDMA_WRITE failed with IBV_WC_REM_ACCESS_ERR: the peer's QP * refused \
             it: rkey * {problem}"
        );
        assert_says(&sandbox, &format!("mistakes/{case}"), &[&responder, &requester]);
    }
    for (case, problem) in [
        ("flush_errors", "names no registered region or bound window"),
        (
            "sge_past_the_region",
            "covers 0x1000..0x2000 (4096 bytes), but the request is for 0x1fc0..0x2024 (100 bytes)",
        ),
    ] {
        let line =
            format!("QP *: IBV_WR_RDMA_WRITE failed with IBV_WC_LOC_PROT_ERR: lkey * {problem}");
        assert_says(&sandbox, &format!("mistakes/{case}"), &[&line]);
    }
}

#[test]
fn a_hang_says_what_it_waits_for() {
    let sandbox = sandbox("");
    let [mut sender, mut destroyer] = ["hang_for_a_receive", "hang_in_destroy"]
        .map(|case| sandbox.run(&format!("insight mistakes/{case}")).spawn());
    sender.wait_for_output(" is still waiting: the peer's QP 0x");
    sender.wait_for_output(" has no receive posted\n");
    destroyer.wait_for_output(
        "ibv_destroy_cq: waiting, because 2 events are unacknowledged: call ibv_ack_cq_events\n",
    );
}
