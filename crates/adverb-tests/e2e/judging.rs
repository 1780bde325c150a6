//! `adverb test`.

use std::os::unix::process::ExitStatusExt;

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Job, Port, Sandbox, compile};

/// 100 round trips of 4096 bytes, between a server and a client that the script starts.
fn pingpong(port: &Port) -> String {
    format!(
        "ibv_rc_pingpong -n 100 -p {port} &
         until ss -Hltn 'sport = {port}' | grep -q .; do sleep 0.02; done
         ibv_rc_pingpong -n 100 -p {port} localhost; wait $!"
    )
}

fn script<'a>(sandbox: &'a Sandbox, options: &str, script: &str) -> Job<'a> {
    sandbox.plain(&format!("adverb test {options} -- sh -ec")).arg(script)
}

/// The exit status and the report.
fn judge(sandbox: &Sandbox, options: &str, text: &str) -> (i32, Value) {
    let output = script(sandbox, &format!("--json {options}"), text).finish();
    (output.status.code().unwrap(), serde_json::from_str(&output.stdout).unwrap())
}

#[test]
fn it_counts_the_bytes_and_qps_under_each_driver() {
    let (sandbox, port) = (Sandbox::new(), Port::free());
    for options in ["", "--nic mlx5", "--nic mlx5 --driver stock"] {
        let (status, report) = judge(&sandbox, options, &pingpong(&port));
        let expected = json!({
            "result": "passed", "reason": null, "status": 0, "signal": null,
            "progress": "transferred", "bytes": 2 * 100 * 4096, "qps": 2, "connected_qps": 2,
            "errors": {"count": 0, "messages": []}, "findings": {"count": 0, "messages": []},
        });
        assert_eq!((status, report), (0, expected), "{options}");
    }
    assert!(!sandbox.fabric().exists());
}

#[test]
fn too_little_traffic_fails() {
    let (sandbox, port) = (Sandbox::new(), Port::free());
    script(&sandbox, "--min-bytes 800k", &pingpong(&port)).succeeds();
    let output = script(&sandbox, "--min-bytes 1M", &pingpong(&port)).finish();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(
        output.reasons(),
        [
            "adverb: bytes: 819,200, QPs: 2 (2 connected), errors: 0",
            "adverb: test failed: fewer than 1,048,576 bytes crossed the NIC"
        ]
    );
    script(&sandbox, "--min-bytes 0", "true").succeeds();
}

#[test]
fn it_says_how_far_a_program_got() {
    let sandbox = Sandbox::new();
    for options in ["", "--nic mlx5 --driver stock"] {
        for (command, progress, words) in [
            ("true", "none", "never listed the devices"),
            ("ibv_devices", "listed", "but never opened one"),
            ("ibv_devinfo", "opened", "but never connected a QP"),
        ] {
            let (status, report) = judge(&sandbox, options, command);
            assert_eq!((status, &report["progress"]), (1, &json!(progress)), "{options}");
            assert!(report["reason"].as_str().unwrap().ends_with(words), "{report}");
        }
    }
}

#[test]
fn a_command_that_fails_keeps_its_status_and_shows_its_error() {
    let sandbox = Sandbox::new();
    let (status, report) = judge(&sandbox, "-q", "ibv_rc_pingpong -r 100000000 || exit 7");
    assert_eq!((status, &report["errors"]["count"]), (7, &json!(1)));
    assert!(report["errors"]["messages"][0].as_str().unwrap().starts_with("ibv_create_cq: "));
    assert_eq!(sandbox.plain("adverb test absent").finish().status.code(), Some(127));
    for refused in ["--fabric here", "--nic host"] {
        assert_eq!(script(&sandbox, refused, "true").finish().status.code(), Some(125));
    }
}

#[test]
fn a_signal_reaches_the_command_and_ends_both() {
    let sandbox = Sandbox::new();
    let mut test = script(&sandbox, "", "echo started; exec sleep 100").spawn();
    test.wait_for_output("started");
    kill_process(test.id(), Signal::TERM).unwrap();
    assert_eq!(test.finish().status.signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn a_finding_of_strict_fails() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("insight"));
    assert_eq!(judge(&sandbox, "", "insight luck/buffer_changed").0, 0);
    let (status, report) = judge(&sandbox, "--strict -q", "insight luck/buffer_changed");
    assert_eq!((status, &report["status"], &report["errors"]["count"]), (1, &json!(0), &json!(0)));
    assert!(report["reason"].as_str().unwrap().contains("changed before its completion"));
}

#[test]
fn it_counts_a_cluster_from_outside_and_from_inside() {
    let sandbox = Sandbox::new();
    let between_hosts = "adverb on node2 ibv_rc_pingpong -g 0 -n 100 &
        until adverb on node2 ss -Hltn 'sport = 18515' | grep -q .; do sleep 0.02; done
        ibv_rc_pingpong -g 0 -n 100 node2; wait $!";
    let (test, cluster) = ("adverb test --json --", "adverb cluster --hosts 2 --");
    for nested in [format!("{test} {cluster} sh -ec"), format!("{cluster} {test} sh -ec")] {
        let output = sandbox.plain(&nested).arg(between_hosts).succeeds();
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!((&report["bytes"], &report["qps"]), (&json!(2 * 100 * 4096), &json!(2)));
    }
}
