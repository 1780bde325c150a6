//! Machines that lack something. A program works there, or is told what is missing.

use std::fs;

use crate::harness::{Output, Port, Sandbox, compile};

/// Runs a script as root of its own user, mount and network namespaces.
fn confined(sandbox: &Sandbox, script: &str) -> Output {
    sandbox.plain("unshare -rmn sh -ec").arg(format!("ip link set lo up; {script}")).finish()
}

#[track_caller]
fn assert_refused(output: &Output, reason: &str) {
    assert!(matches!(output.status.code(), Some(1..126) | Some(255)), "{}", output.status);
    assert!(output.reasons().iter().any(|line| line.contains(reason)));
}

#[test]
fn a_full_disk_is_named_wherever_the_fabric_meets_it() {
    let sandbox = Sandbox::new();
    let outcomes = (30..60).map(|pages| {
        let script = format!(
            "mkdir -p disk; mount -t tmpfs -o size={}k,mode=700 none disk
            adverb run --fabric disk --net lo -- ibv_devinfo",
            4 * pages
        );
        confined(&sandbox, &script)
    });
    let failures = Vec::from_iter(outcomes.take_while(|output| !output.status.success()));
    assert!((1..30).contains(&failures.len()));
    failures.iter().for_each(|failure| assert_refused(failure, "No space left on device"));
}

#[test]
fn a_capture_that_fills_its_disk_ends_and_the_program_goes_on() {
    let sandbox = Sandbox::new();
    let script = "mkdir disk; mount -t tmpfs -o size=8k none disk
        adverb run --capture disk/capture -- conformance transfer/*";
    let output = confined(sandbox.install(compile("conformance")), script);
    assert!(output.status.success());
    assert!(output.stderr.contains("the capture ends here: No space left on device"));
}

#[test]
fn a_queue_that_does_not_fit_in_memory_is_refused() {
    let sandbox = Sandbox::new();
    let output = sandbox.install(compile("behaviour")).run("behaviour process/queue_*").succeeds();
    assert!(output.stderr.contains("no memory for a send queue of 32768 requests"));
}

#[test]
fn no_home_is_needed() {
    let sandbox = Sandbox::new();
    let output = sandbox.plain("env -u HOME adverb run -- ibv_devinfo").succeeds();
    output.assert_prints("adverb0").assert_unremarked();
}

#[test]
fn a_missing_proc_is_named() {
    let sandbox = Sandbox::new();
    let output = confined(&sandbox, "mount -t tmpfs none /proc; adverb run -- ibv_devinfo");
    assert_refused(&output, "/proc is not mounted");
}

#[test]
fn data_crosses_between_pid_namespaces() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("behaviour"));
    let job = sandbox.plain("unshare -rpf --mount-proc adverb run -- behaviour integrity/every_*");
    job.env("OWN_PID_NAMESPACES", "1").succeeds().assert_unremarked();
}

#[test]
fn a_peer_of_another_version_is_named_and_harms_no_other() {
    let (sandbox, port) = (Sandbox::new(), Port::free());
    let program = format!("ibv_rc_pingpong -p {port}");
    let mut server = sandbox.run(&program).spawn();
    server.wait_for_port(&port);
    let names = fs::read_dir(sandbox.fabric()).unwrap().map(|entry| entry.unwrap().path());
    let seat = names.into_iter().find(|path| path.to_string_lossy().contains("/seat-")).unwrap();
    // The first word of a greeting is its version. The other end hangs up on it.
    let greet = "import socket, sys; s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
s.connect(sys.argv[1]); s.send((1).to_bytes(56, sys.byteorder)); assert not s.recv(1)";
    sandbox.plain("/usr/bin/python3 -c").arg(greet).arg(seat).succeeds();
    sandbox.run(&format!("{program} localhost")).succeeds();
    assert!(server.succeeds().stderr.contains("it runs another version of adverb"));
}
