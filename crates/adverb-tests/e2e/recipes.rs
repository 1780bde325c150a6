//! The scripts in `docs/recipes.md`, exactly as printed there.

use crate::harness::{Job, Sandbox, document};

/// The first shell block under a heading.
pub fn recipe<'a>(sandbox: &'a Sandbox, heading: &str) -> Job<'a> {
    let page = document("recipes.md");
    let section = page.split_once(&format!("## {heading}\n")).unwrap().1;
    let script = section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0;
    sandbox.plain("sh -ec").arg(script)
}

#[test]
fn ci_job() {
    let sandbox = Sandbox::new();
    let output = recipe(&sandbox, "A CI job").succeeds();
    let report =
        ["adverb: bytes: 8,192,000, QPs: 2 (2 connected), errors: 0", "adverb: test passed"];
    assert_eq!(output.reasons(), report.repeat(2));
}

#[test]
fn ctest() {
    let sandbox = Sandbox::new();
    let program =
        "#!/bin/sh\nrping -s -C 3 & until rping -c -a 127.0.0.1 -V -C 3; do sleep 0.1; done";
    let create = sandbox.plain("sh -ec").arg(r#"echo "$0" >transfer; chmod +x transfer"#);
    create.arg(program).succeeds();
    recipe(&sandbox, "CTest").succeeds().assert_prints("0 tests failed out of 2");
}

#[test]
fn container_pair() {
    let sandbox = Sandbox::new();
    let output = recipe(&sandbox, "Two containers").succeeds();
    output.assert_prints("ping data: rdma-ping-9").assert_unremarked();
    sandbox.assert_carried(2 * 10 * 64);
}

fn mpi_job(link: &str, heading: &str) {
    let sandbox = Sandbox::new();
    sandbox.install("crates/adverb-tests/c/mpi/ranks.c");
    let job = recipe(&sandbox, heading).env("OMPI_MCA_oob_tcp_if_include", "lo");
    job.env("ADVERB_LINK", link).succeeds().assert_prints("4 ranks agree").assert_unremarked();
    // The largest all-to-all alone moves 2 MiB from each rank to each of the others.
    sandbox.assert_carried(4 * 3 * (2 << 20));
}

#[test]
fn mpirun_on_infiniband() {
    mpi_job("ib", "mpirun");
}

#[test]
fn mpirun_on_roce() {
    mpi_job("roce", "mpirun");
}
