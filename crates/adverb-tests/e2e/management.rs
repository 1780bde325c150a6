//! RDMA netlink and libibumad, with iproute2's `rdma` and infiniband-diags.

use crate::harness::{Port, Sandbox, compile};

#[test]
fn rdma_lists_devices_and_links_under_either_driver() {
    for driver in ["rust", "stock"] {
        let sandbox = Sandbox::with(&format!("--nic mlx5,efa --driver {driver}"));
        let ask = |command| sandbox.run(command).succeeds();
        ask("rdma dev").assert_prints("0: mlx5_0: node_type ca").assert_prints("1: efa_0:");
        ask("rdma -j link show efa_0/1").assert_prints(r#""state":"ACTIVE""#).assert_unremarked();
        ask("rdma link").assert_prints("link mlx5_0/1 subnet_prefix fe80:0000:0000:0000 lid 1 ");
        ask("rdma system").assert_prints("netns shared");
        ask("rdma statistic").assert_prints("rdma_write_bytes 0").assert_prints("req_cqe_error 0");
    }
    let sandbox = Sandbox::with("--link roce");
    sandbox.plain("adverb inject port-down").finish();
    sandbox.run("rdma link").succeeds().assert_prints("state DOWN physical_state DISABLED netdev ");
    let refused = sandbox.run("rdma dev set adverb0 name other").finish();
    assert!(!refused.status.success() && refused.reasons()[0].contains("nldev"), "{refused:?}");
}

#[test]
fn rdma_lists_a_running_programs_resources() {
    let (sandbox, port) = (Sandbox::with("--nic soft,soft"), Port::free());
    let mut server = sandbox.run(&format!("ibv_rc_pingpong -d adverb1 -s 5000 -p {port}")).spawn();
    server.wait_for_port(&port);
    let ask = |command| sandbox.run(command).succeeds();
    ask("rdma res")
        .assert_prints("adverb0: pd 0 cq 0 qp 0 mr 0 ctx 0")
        .assert_prints("adverb1: pd 1 cq 1 qp 1 mr 1 ctx 1");
    ask("rdma res show qp")
        .assert_prints("type RC state INIT")
        .assert_prints("comm ibv_rc_pingpong");
    ask("rdma res show mr").assert_prints("mrlen 5000");
    ask("rdma res show cq").assert_prints("users 2");
    ask("rdma res show pd").assert_prints("users 2");
}

#[test]
fn perfquery_reads_and_resets_the_counters() {
    let sandbox = Sandbox::with("--nic soft,mlx5");
    sandbox.both_sides("ibv_rc_pingpong -d adverb0 -n 10");
    let count = |command: &str| {
        let output = sandbox.run(&format!("/usr/sbin/perfquery {command}")).succeeds();
        let line =
            output.assert_unremarked().stdout.lines().find(|it| it.starts_with("PortXmitData"));
        line.unwrap().rsplit('.').next().unwrap().parse::<u64>().unwrap()
    };
    assert_eq!(["-C adverb0", "-C mlx5_0 -x 1 1", "-C mlx5_0"].map(count), [20480, 20480, 0]);
    assert_eq!(["-r 1 1", "1 1"].map(count), [20480, 0]);
    sandbox.run("/usr/sbin/smpquery nodedesc 5").succeeds().assert_prints("mlx5_0");
    let info = sandbox.run("/usr/sbin/smpquery -D portinfo 0").succeeds();
    info.assert_prints("..Active").assert_prints("..4X").assert_prints("..25.78125 Gbps");

    let refused = sandbox.run_with("--link roce", "/usr/sbin/perfquery -C adverb0 -P 1");
    let refused = refused.finish();
    assert!(!refused.status.success() && refused.reasons()[0].contains("--link ib"), "{refused:?}");
}

#[test]
fn ibping_crosses_the_nic() {
    for options in ["--nic soft,soft", "--nic mlx5,mlx5 --driver stock"] {
        let sandbox = Sandbox::with(options);
        let ping = || sandbox.run("/usr/sbin/ibping -f -c 3 5").finish().stdout;
        assert!(ping().contains("3 packets transmitted, 0 received"));
        let name = if options.contains("soft") { "adverb1" } else { "mlx5_1" };
        let mut server = sandbox.run(&format!("/usr/sbin/ibping -S -C {name}")).spawn();
        server.wait_until("a pong", |_| ping().contains("3 packets transmitted, 3 received"));
        let counter = format!("cat /sys/class/infiniband/{name}/ports/1/hw_counters/rx_bytes");
        assert!(sandbox.run(&counter).succeeds().stdout.trim().parse::<u32>().unwrap() >= 3 * 256);
    }
}

#[test]
fn every_device_with_a_gsi_qp_carries_mads() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("umad"));
    for nic in [
        "soft --link ib",
        "soft --link roce",
        "mlx5 --link roce",
        "bnxt_re",
        "qedr --link roce",
        "irdma --link roce",
    ] {
        sandbox.run_with(&format!("--nic {nic}"), "umad").succeeds();
    }
    for nic in ["efa", "soft --link iwarp"] {
        let nodes = sandbox.run_with(&format!("--nic {nic}"), "ls /dev/infiniband").succeeds();
        assert_eq!(nodes.stdout, "uverbs0\n");
    }
}
