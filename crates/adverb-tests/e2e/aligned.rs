//! That page-aligned allocations are shareable, and that no program can tell.

use crate::harness::{Sandbox, compile};

/// They ask for what another allocator or a checker may answer in its own way.
const GLIBC_ONLY: &str = "*/other_requests_* */failed_realloc_* */second_free_* */hundred_* \
                          */under_a_limit_* */next_block_* */moved_pages_*";

fn sandbox(program: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.install(compile(program));
    sandbox
}

#[test]
fn act_as_private_memory() {
    let sandbox = sandbox("aligned");
    sandbox.run("aligned").succeeds();
    sandbox
        .run_with("--nic mlx5 --driver stock", "aligned */each_* */both_* */region_*")
        .succeeds();
}

/// The cases pass on the C library's own memory, so that is what they describe.
#[test]
fn are_the_c_librarys_where_they_cannot_be_shared() {
    let sandbox = sandbox("aligned");
    let unshared = |options, command: &str| {
        sandbox.run_with(options, command).env("NOT_SHAREABLE", "1").succeeds()
    };
    unshared("--direct off", "aligned --skip */next_block_*");
    unshared("--strict", "aligned */each_* */region_*");
    unshared("", "prlimit --as=8000000000 aligned */each_* */region_*");
}

#[test]
fn are_left_to_jemalloc() {
    let sandbox = sandbox("aligned");
    let job = sandbox.run(&format!("aligned --skip {GLIBC_ONLY}")).env("NOT_SHAREABLE", "1");
    job.env("LD_PRELOAD", "libjemalloc.so.2").succeeds();
}

#[test]
fn are_left_to_address_sanitizer() {
    let sandbox = sandbox("aligned-sanitized");
    let job = sandbox.run("aligned-sanitized */each_* */realloc_* */discarded_* */region_*");
    job.env("NOT_SHAREABLE", "1").succeeds();
}

#[test]
#[ignore = "it is slow, and scripts/test --all runs it"]
fn are_left_to_valgrind() {
    let sandbox = sandbox("aligned");
    let job = sandbox.run("valgrind -q --error-exitcode=1 aligned */realloc_* */both_*");
    job.env("NOT_SHAREABLE", "1").succeeds();
}
