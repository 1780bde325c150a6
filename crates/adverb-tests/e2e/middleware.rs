//! UCX, libfabric and MPICH, each held to its verbs transports.

use crate::harness::{LINKS, Port, Sandbox};

const ITERATIONS: u64 = 200;

fn ucx_perftest(transports: &str, tests: &[(&str, u64)]) {
    for link in LINKS {
        for (test, size) in tests {
            let sandbox = Sandbox::with(&format!("--link {link}"));
            sandbox.ucx_perftest(transports, &format!("-t {test} -s {size} -n {ITERATIONS} -w 1"));
            sandbox.assert_carried(size * ITERATIONS);
        }
    }
}

#[test]
fn ucx_rc_verbs() {
    let tests = [
        ("tag_lat", 8),
        ("tag_bw", 1 << 20),
        ("ucp_put_lat", 8),
        ("ucp_put_bw", 1 << 16),
        ("ucp_get", 1 << 16),
        ("ucp_fadd", 8),
        ("am_lat -d adverb0:1 -x rc_verbs", 8),
    ];
    ucx_perftest("rc_verbs,ud_verbs:aux", &tests);
}

#[test]
fn ucx_ud_verbs() {
    let tests = [("tag_lat", 8), ("tag_bw", 1 << 16), ("am_lat -d adverb0:1 -x ud_verbs", 8)];
    ucx_perftest("ud_verbs", &tests);
}

fn fi_pingpong(endpoint: &str, sizes: &[u64]) {
    for link in LINKS {
        for size in sizes {
            let (sandbox, port) = (Sandbox::with(&format!("--link {link}")), Port::free());
            let common = format!("fi_pingpong -p verbs -e {endpoint} -c -S {size} -I {ITERATIONS}");
            let (server, client) = (format!("{common} -B {port}"), format!("{common} -P {port}"));
            for output in sandbox.pair(&server, &format!("{client} localhost"), &port) {
                output.assert_prints(&format!("={ITERATIONS}")).assert_unremarked();
            }
            sandbox.assert_carried(2 * size * ITERATIONS);
        }
    }
}

#[test]
fn libfabric_msg() {
    fi_pingpong("msg", &[64, 1 << 18]);
}

#[test]
fn libfabric_rdm() {
    fi_pingpong("rdm", &[64, 1 << 18]);
}

#[test]
fn libfabric_dgram() {
    fi_pingpong("dgram", &[64, 2048]);
}

/// It tries features and sizes that a device refuses, and goes on without them.
#[test]
fn libfabric_probes_in_silence() {
    let sandbox = Sandbox::new();
    for nic in ["soft", "soft --link iwarp", "mlx5", "irdma", "bnxt_re", "qedr"] {
        let options = format!("--nic {nic}");
        let listed = sandbox.run_with(&options, "fi_info -p verbs").succeeds();
        listed.assert_prints("provider: verbs").assert_unremarked();
    }
}

#[test]
fn ucx_probes_in_silence() {
    let sandbox = Sandbox::new();
    for (nic, name) in [("soft", "adverb0"), ("mlx5", "mlx5_0"), ("bnxt_re", "bnxt_re0")] {
        let listed = sandbox.run_with(&format!("--nic {nic}"), "ucx_info -d").succeeds();
        listed.assert_prints(name).assert_unremarked();
    }
}

#[test]
fn mpich_prints_nothing() {
    let sandbox = Sandbox::with("--link roce");
    sandbox.install("crates/adverb-tests/c/mpi/ranks.c");
    sandbox.plain("mpicc.mpich -O2 -o ranks ranks.c").succeeds();
    let job = sandbox.run("mpirun.mpich -np 2 ./ranks").env("MPIR_CVAR_NOLOCAL", "1");
    job.env("UCX_TLS", "ib,self").succeeds().assert_prints("2 ranks agree").assert_unremarked();
    sandbox.assert_carried(2 * (2 << 20));
}
