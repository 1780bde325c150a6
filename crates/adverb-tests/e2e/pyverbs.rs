//! rdma-core's own test suite.

use crate::harness::Sandbox;

/// Checks that nothing fails, that enough passes, and that the docs explain every skip.
fn run(link: &str, least: usize) {
    let sandbox = Sandbox::new();
    sandbox.install("scripts/pyverbs-suite").install("docs/conformance.md");
    let page = sandbox.path("conformance.md");
    // The tests of raw packets run only for user 0.
    let suite =
        format!("unshare -r adverb run --link {link} pyverbs-suite --least {least} --skips");
    sandbox.plain(&suite).arg(page).succeeds();
}

#[test]
fn on_infiniband() {
    run("ib", 130);
}

#[test]
fn on_roce() {
    run("roce", 141);
}
