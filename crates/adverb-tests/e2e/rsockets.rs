//! rsockets: rdma-core's programs, a plain TCP program under librspreload, and the C cases.

use std::env;

use crate::harness::{Sandbox, compile};

/// Each NIC that has RC.
const NICS: [&str; 9] = [
    "soft",
    "soft --link roce",
    "soft --link iwarp",
    "mlx5",
    "mlx5 --driver stock",
    "bnxt_re",
    "irdma",
    "irdma --link iwarp",
    "qedr",
];

/// Runs a command under `adverb test`, which fails unless that much crossed the NIC.
fn judged(sandbox: &Sandbox, nic: &str, least: &str, script: &str) -> String {
    let job = sandbox.plain(&format!("adverb test --nic {nic} --min-bytes {least} -- bash -ec"));
    let prelude = "listens() { SERVICE='tcp 7471' ADVERB_QUIET=1 listening >/dev/null; };";
    job.arg(format!("{prelude} {script}")).succeeds().stdout
}

#[test]
fn the_cases_pass() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("rsockets"));
    judged(&sandbox, "soft", "12M", "rsockets");
    judged(&sandbox, "soft --link iwarp", "12M", "rsockets --skip 'datagrams/*'");
    judged(&sandbox, "mlx5 --link roce", "900K", "rsockets 'datagrams/*'");
}

#[test]
fn rstream_riostream_and_rcopy_run_on_each_nic() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("listening"));
    for nic in NICS {
        let script =
            "for program in 'rstream -T b' 'rstream -T a' 'rstream -T n -k 1' riostream; do
                $program -T v -S 70000 -C 3 -I 2 & listens
                $program -T v -S 70000 -C 3 -I 2 -s 127.0.0.1; wait $!
            done
            head -c 1M /dev/urandom >original
            rcopy -p 7471 & listens
            rcopy original 127.0.0.1:copy -p 7471; kill $!; cmp original copy; rm copy";
        assert_eq!(judged(&sandbox, nic, "4M", script).matches("custom ").count(), 8, "{nic}");
    }
}

#[test]
fn udpong_runs_on_each_nic_with_ud() {
    let sandbox = Sandbox::new();
    // A network of its own keeps its UDP port from other tests.
    let script = "unshare -rn sh -ec 'ip link set lo up
        udpong -b 127.0.0.1 & until ss -Hlun | grep -q .; do sleep 0.02; done
        udpong -s 127.0.0.1 -T e -S 900 -C 100; kill $!'";
    for nic in NICS.into_iter().filter(|&nic| !nic.contains("iwarp") && nic != "qedr") {
        assert!(judged(&sandbox, nic, "150K", script).contains("custom "), "{nic}");
    }
}

#[test]
fn a_tcp_program_crosses_the_nic_under_librspreload() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("listening"));
    let library = format!("/usr/lib/{}-linux-gnu/rsocket/librspreload.so", env::consts::ARCH);
    // With `-T s` it uses the C library's sockets.
    let tcp = "rstream -T s -T v -S 70000 -C 8 -I 2";
    let pair = |preload: &str| {
        let program = format!("LD_PRELOAD={preload} {tcp}");
        format!("{program} & listens; {program} -s 127.0.0.1; wait $!")
    };
    for nic in NICS {
        judged(&sandbox, nic, "2M", &pair(&format!("$LD_PRELOAD:{library}")));
    }
    judged(&sandbox, "soft", "2M", &pair(&format!("{library}:$LD_PRELOAD")));
}
