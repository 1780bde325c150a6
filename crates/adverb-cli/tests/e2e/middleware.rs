//! UCX and libfabric, each held to its verbs transports.

use crate::harness::{LINKS, Port, Sandbox};

const ITERATIONS: u64 = 200;
/// UCX 1.22 needs this here and on Soft-RoCE, as `docs/recipes.md` explains. 1.13 lacks it.
pub const WEAK_FENCE: &str = "UCX_FENCE_MODE=weak UCX_WARN_UNUSED_ENV_VARS=n";

fn ucx_perftest(transports: &str, tests: &[(&str, u64)]) {
    for link in LINKS {
        for (test, size) in tests {
            let (sandbox, port) = (Sandbox::with(&format!("--link {link}")), Port::free());
            let options = format!("-p {port} -t {test} -s {size} -n {ITERATIONS} -w 1");
            let server = format!("env {WEAK_FENCE} UCX_TLS={transports} ucx_perftest {options}");
            let outputs = sandbox.pair(&server, &format!("{server} localhost"), &port);
            outputs[1].assert_prints("Final:");
            for output in outputs {
                assert!(!output.stdout.contains("UCX  "), "UCX logged a warning or an error");
                output.assert_unremarked();
            }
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
