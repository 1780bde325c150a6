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
fn a_path_that_linux_could_not_resolve_is_refused() {
    let sandbox = sandbox("--link roce");
    let advice = "grh.dgid must be what ibv_query_gid gives the peer";
    let family = "grh.dgid is ::1, but GID 1 is ::ffff:127.0.0.1: one is IPv4 and the other IPv6; \
                  give both ends the same kind of GID";
    let nobody =
        format!("no port has GID ::ffff:198.51.100.7: {advice}, and other hosts need --net");
    let zeros = format!("the GID is zero: {advice}");
    for (case, reason) in [("another_family", family), ("nobody", &nobody), ("zeros", &zeros)] {
        let lines = [format!("ibv_modify_qp: QP *: {reason}"), format!("ibv_create_ah: {reason}")];
        assert_says(&sandbox, &format!("mistakes/gid_of_{case}"), &[&lines[0], &lines[1]]);
    }
}

#[test]
fn unequal_mtus_and_a_reached_limit_are_named() {
    let sandbox = sandbox("");
    let reason = "the message has 2000 bytes, and path_mtu is 4096 at the requester but 1024 at the \
                  responder: both ends need the same";
    let responder = format!("QP *: IBV_EVENT_QP_REQ_ERR: {reason}");
    let requester = format!(
        "QP *: IBV_WR_RDMA_WRITE failed with IBV_WC_REM_INV_REQ_ERR: the peer's QP * refused it: \
         {reason}"
    );
    assert_says(&sandbox, "mistakes/unequal_mtus", &[&responder, &requester]);
    let line = "ibv_create_srq: a process may have 65536 SRQs";
    assert_says(&sandbox, "mistakes/too_many_srqs", &[line]);
}

#[test]
fn a_program_that_wants_roce_is_told_of_the_link() {
    let (sandbox, advice) = (sandbox(""), "if it needs RoCE, run it with --link roce");
    let output = sandbox.run("insight mistakes/roce_on_infiniband").succeeds();
    let is_advised = Vec::from_iter(output.reasons().iter().map(|line| line.ends_with(advice)));
    assert_eq!(is_advised, [true; 3]);

    let line =
        format!("adverb: the program failed after finding that port 1 is InfiniBand; {advice}");
    assert_eq!(sandbox.run("insight probes/link_is_not_liked").finish().reasons(), [line]);
    sandbox.run("insight probes/server_is_not_up").finish().assert_unremarked();
    sandbox
        .run_with("--link roce", "insight probes/link_is_not_liked")
        .finish()
        .assert_unremarked();
}

#[test]
fn a_probe_is_shown_only_if_its_refusal_ends_the_program() {
    let sandbox = sandbox("");
    let run = |options, case| sandbox.run_with(options, &format!("insight probes/{case}")).finish();
    let line = "adverb: the program failed after ibv_create_qp: this device does not support \
                RAW_PACKET without --link roce";
    for case in ["then_exit", "then__exit", "then_abort"] {
        assert_eq!(run("", case).reasons(), [line], "{case}");
    }
    let stock = sandbox.run_with("--nic qedr --driver stock", "ibv_ud_pingpong").finish();
    assert!(
        stock.stderr.contains("the program failed after the device: qedr has RC QPs, but no UD")
    );
    run("", "then_progress").assert_unremarked();
    run("--quiet", "then_exit").assert_unremarked();
    for nic in ["--nic soft", "--nic qedr"] {
        sandbox.run_with(nic, "insight probes/survived").succeeds().assert_unremarked();
    }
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
