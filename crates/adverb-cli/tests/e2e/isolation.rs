//! One user's programs need no privilege, and are out of every other user's reach.

use crate::harness::Sandbox;

#[test]
fn programs_under_test_have_no_privilege() {
    let sandbox = Sandbox::new();
    let status = sandbox.run("cat /proc/self/status").succeeds();
    status.assert_prints("CapEff:\t0000000000000000\n").assert_unremarked();
    assert!(!status.stdout.contains("Uid:\t0\t"));
}
