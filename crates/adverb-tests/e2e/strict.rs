//! `--strict` catches what works by luck, and leaves correct programs alone.

use crate::explanations::{assert_says, sandbox};
use crate::harness::{Sandbox, compile, document};
use crate::recipes::recipe;

const RELEASED: &str = "strict: a request used the memory at *, which was freed, unmapped or moved \
                        while it was registered";

#[test]
fn it_grants_only_what_was_asked_for() {
    let sandbox = sandbox("--strict");
    let beyond = |verb, problem| {
        format!("{verb}: QP *: {problem}; --strict grants no more than was asked for")
    };
    let inline =
        beyond("ibv_post_send", "the request has 8 inline bytes, but max_inline_data is 0");
    assert_says(&sandbox, "luck/more_inline_data_than_asked", &[&inline]);
    let send = beyond("ibv_post_send", "num_sge is 1, but the queue's max_sge is 0");
    let receive = beyond("ibv_post_recv", "num_sge is 1, but the queue's max_sge is 0");
    assert_says(&sandbox, "luck/more_sges_than_asked", &[&send, &receive]);
    assert_says(
        &sandbox,
        "luck/more_requests_than_asked",
        &[
            "ibv_post_send: QP *: the send queue is full: max_send_wr is 3, and 3 requests are \
             outstanding: 1 unsignaled, and 2 signaled but unpolled",
            "ibv_post_recv: QP *: the receive queue is full: max_recv_wr is 3, and as many \
             receives are waiting or unpolled",
        ],
    );
}

#[test]
fn it_reports_each_finding_once() {
    let sandbox = sandbox("--strict");
    for (case, finding) in [
        (
            "luck/buffer_changed",
            "strict: QP *: the buffer of IBV_WR_RDMA_WRITE with wr_id 0xb0f changed before its \
             completion was polled: a NIC may read it until then, unless it is IBV_SEND_INLINE",
        ),
        (
            "luck/more_completions_than_asked",
            "strict: a CQ that was created with cqe 4 held more completions than that: on a NIC \
             that grants no more, it overruns",
        ),
        (
            "luck/empty_region",
            "ibv_reg_mr: strict: the region has no bytes, which some NICs refuse",
        ),
        (
            "luck/more_memory_than_may_be_locked",
            "strict: ibv_reg_mr: 128 KiB are now registered, but `ulimit -l` is 64: a NIC refuses \
             that with ENOMEM, unless the process has CAP_IPC_LOCK",
        ),
        ("luck/source_released", RELEASED),
        ("luck/target_released", RELEASED),
        (
            "luck/source_unmapped",
            "QP *: IBV_WR_RDMA_WRITE failed with IBV_WC_LOC_PROT_ERR: memory at * is registered, \
             but not mapped for that access",
        ),
        ("luck/datagram_before_its_receive", "QP *: a message was dropped: no receive was posted"),
        ("luck/leaks", "strict: at exit, these were never destroyed: 1 ibv_qp, 3 ibv_cq, 1 ibv_pd"),
        (
            "mistakes/queue_of_unpolled_requests",
            "ibv_post_send: QP *: the send queue is full: max_send_wr is 4, and 4 requests are \
             outstanding: 3 unsignaled, and 1 signaled but unpolled",
        ),
    ] {
        assert_says(&sandbox, case, &[finding]);
    }
    let output = sandbox.run("insight luck/target_unmapped").succeeds();
    assert!(output.stderr.contains("is registered, but not mapped for that access"));
}

#[test]
fn it_reads_late_and_completes_in_any_order() {
    let sandbox = sandbox("--strict");
    sandbox.run("insight luck/buffer_is_read_late").succeeds();
    assert_says(&sandbox, "luck/order_in_a_shared_cq luck/inline_buffer_changed", &[]);
}

#[test]
fn correct_programs_hear_nothing() {
    let sandbox = sandbox("--strict");
    for program in ["ibv_rc_pingpong", "ibv_rc_pingpong -e", "ibv_ud_pingpong", "ibv_srq_pingpong"]
    {
        for output in sandbox.both_sides(&format!("{program} -n 100")) {
            output.assert_prints("100 iters").assert_unremarked();
        }
    }
}

#[test]
fn what_librdmacm_keeps_for_itself_is_no_leak() {
    let sandbox = Sandbox::with("--strict");
    for output in sandbox.served("tcp 7471", "rdma_server", "rdma_client -s 127.0.0.1") {
        output.assert_unremarked();
    }
}

#[test]
fn rdma_cores_tests_pass_but_for_those_in_the_docs() {
    let sandbox = Sandbox::with("--strict");
    let output = sandbox.install("scripts/pyverbs-suite").run("pyverbs-suite").finish();
    assert!(output.stdout.matches("\tpass\t").count() >= 130);
    for (test, reason) in output.stdout.lines().filter_map(|line| line.split_once("\tfail\t")) {
        let name = test.rsplit('.').next().unwrap();
        assert!(document("debugging.md").contains(&format!("`{name}`")), "{test}: {reason}");
    }
}

#[test]
fn the_mpi_job_passes() {
    let sandbox = Sandbox::new();
    sandbox.install("crates/adverb-tests/c/mpi/ranks.c");
    let job = recipe(&sandbox, "mpirun").env("OMPI_MCA_oob_tcp_if_include", "lo");
    job.env("ADVERB_STRICT", "1").succeeds().assert_prints("4 ranks agree");
}

#[test]
fn the_conformance_cases_pass_under_it() {
    let sandbox = Sandbox::with("--strict");
    // It reports an overrun in words instead, which `it_reports_each_finding_once` checks.
    let cases = "conformance --skip events/overrun_*";
    sandbox.install(compile("conformance")).run(cases).succeeds();
}
