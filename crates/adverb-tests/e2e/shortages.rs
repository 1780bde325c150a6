//! Machines that lack something. A program works there, or is told what is missing.

use std::fs;

use crate::harness::{Output, Port, Sandbox, build, compile};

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
    let outcomes = (1..31).map(|pages| {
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
fn a_peer_with_no_descriptors_for_a_link_fails_the_request() {
    let sandbox = Sandbox::new();
    let bench = |limit| sandbox.plain(&format!("prlimit -n{limit} adverb bench")).finish();
    let is_refusal = |output: &Output| output.stderr.contains("does not take a link");
    let refusal = (12..32).map(bench).find(is_refusal).unwrap();
    assert!(refusal.stderr.contains("Too many open files") && !refusal.status.success());
}

#[test]
fn a_program_short_of_descriptors_is_told_so() {
    let sandbox = Sandbox::new();
    build(&sandbox, "linked", "-libverbs");
    let outcomes = (4..64).map(|limit| sandbox.run(&format!("prlimit -n{limit} linked")).finish());
    let failures: Vec<_> = outcomes.take_while(|output| !output.status.success()).collect();
    assert!((1..60).contains(&failures.len()));
    for failure in failures {
        assert_eq!(failure.status.code(), Some(1));
        assert!(failure.reasons()[0].contains("Too many open files"));
    }
}

#[test]
fn a_limit_on_the_size_of_files_is_named_wherever_it_is_met() {
    let sandbox = Sandbox::new();
    let limited = |kibibytes: u64, command: &str| {
        sandbox.plain(&format!("prlimit --fsize={} {command}", kibibytes << 10)).finish()
    };
    // The shared directories may hold the libraries already.
    let hidden = "mount -t tmpfs none /var/tmp; mount -t tmpfs none /dev/shm; cd .
        mount -t tmpfs none /tmp; prlimit --fsize=4096 ./adverb run true";
    assert!(confined(&sandbox, hidden).stderr.contains("raise `ulimit -f`"));

    sandbox.install(compile("conformance")).run("true").succeeds();
    for nic in ["soft", "mlx5"] {
        let outcomes = (0..12).map(|doubling| {
            let options = format!("--nic {nic} --fabric {nic}{doubling}");
            limited(
                16 << doubling,
                &format!("adverb run {options} conformance transfer/fetch_and_add"),
            )
        });
        let failures = Vec::from_iter(outcomes.take_while(|output| !output.status.success()));
        assert!((1..12).contains(&failures.len()));
        failures.iter().for_each(|failure| assert_refused(failure, "raise `ulimit -f`"));
    }

    let output = limited(32 << 10, "adverb bench --capture capture --time 0 --size 16M");
    assert!(output.status.success() && output.stderr.contains("the capture ends here: File too"));
}

#[test]
fn the_rings_serve_where_seccomp_forbids_rendezvous() {
    let sandbox = Sandbox::new();
    build(sandbox.install(compile("behaviour")), "confined", "");
    sandbox
        .run("confined behaviour integrity/every_*_heap integrity/every_*_shareable")
        .succeeds()
        .assert_unremarked();
    let doctor = sandbox.plain("confined adverb doctor").succeeds();
    doctor.assert_prints("process_vm_readv: Operation not permitted");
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

/// Container engines hide a file by mounting `/dev/null` over it, which takes any write.
#[test]
fn a_masked_proc_self_mem_is_not_trusted() {
    let sandbox = Sandbox::new();
    let output = confined(&sandbox, "mount --bind /dev/null /proc/$$/mem; exec adverb doctor");
    output.assert_prints("limited  direct access needs /proc/self/mem");
}

#[test]
fn a_file_that_is_of_the_wrong_kind_is_named() {
    let sandbox = Sandbox::new();
    let fabric = sandbox.run_with("--fabric /etc/passwd", "ibv_devinfo").finish();
    assert_refused(&fabric, "Not a directory");
    sandbox.plain("mkfifo pipe").succeeds();
    assert_refused(&sandbox.run_with("--capture pipe", "true").finish(), "it must be a file");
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
    let names = fs::read_dir(sandbox.fabric().join("user/shared"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let seat = names.into_iter().find(|path| path.to_string_lossy().contains("/seat-")).unwrap();
    // The first word of a greeting is its version. The other end hangs up on it.
    let greet = "import socket, sys; s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
s.connect(sys.argv[1]); s.send((1).to_bytes(56, sys.byteorder)); assert not s.recv(1)";
    sandbox.plain("/usr/bin/python3 -c").arg(greet).arg(seat).succeeds();
    sandbox.run(&format!("{program} localhost")).succeeds();
    assert!(server.succeeds().stderr.contains("it runs another version of adverb"));
}
