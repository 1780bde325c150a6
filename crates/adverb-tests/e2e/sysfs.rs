//! The views under `/sys/class` and `/dev`.

use crate::harness::{Sandbox, compile};

const DEVICE: &str = "/sys/class/infiniband/adverb0";

#[test]
fn the_c_librarys_path_functions_see_the_device() {
    let sandbox = Sandbox::new();
    sandbox.install(compile("paths")).run("paths").succeeds();
}

#[test]
fn each_link_has_its_own_view_in_one_fabric() {
    let sandbox = Sandbox::new();
    let read = |link, script| {
        let command = format!("adverb run --link {link} -- bash -ec");
        let output =
            sandbox.plain(&command).arg(format!("cd {DEVICE}/ports/1; {script}")).succeeds();
        output.assert_unremarked().stdout.clone()
    };
    assert_eq!(read("ib", "cat link_layer lid; ls gid_attrs/ndevs"), "InfiniBand\n0x1\n");
    assert_eq!(
        read("roce", "cat link_layer lid gids/1 gid_attrs/*/1; ls ../../device/net | grep -x lo"),
        "Ethernet\n0x0\n0000:0000:0000:0000:0000:ffff:7f00:0001\nlo\nRoCE v2\nlo\n"
    );
}

#[test]
fn everyday_tools_walk_it() {
    let sandbox = Sandbox::new();
    let listing = sandbox.run("ls -lR /sys/class/infiniband/adverb0/ /dev/infiniband").succeeds();
    assert_eq!(listing.assert_prints("port_xmit_data").assert_prints("uverbs0").stderr, "");
    sandbox.run(&format!("grep -r ACTIVE {DEVICE}")).succeeds().assert_prints(DEVICE);
    sandbox.run("/usr/sbin/ibstatus").succeeds().assert_prints("100 Gb/sec (4X EDR)");
}

/// What a shell script prints under these options.
fn script(sandbox: &Sandbox, options: &str, script: &str) -> String {
    let output = sandbox.run_with(options, "bash -ec").arg(script).succeeds();
    assert_eq!(output.stderr, "");
    output.stdout
}

#[test]
fn a_shell_moves_in_and_out_of_it() {
    let commands = r#"
        readlink -f /sys/class/infiniband/mlx5_0/device /sys/class/infiniband/adverb0/../..
        cd /sys/class; ls -d infiniband_v*; cd -P infiniband/mlx5_0/device; /bin/pwd
        cat class; basename $(realpath driver); cat ../../system/cpu/online | cmp - /sys/devices/system/cpu/online
        cd -P ../..; /bin/pwd; find pci00ad* -name board_id | sort | xargs cat
        /usr/bin/python3 -c 'import glob, os
print(*sorted(os.path.realpath(it)[13:] for it in glob.glob("/sys/bus/pci/devices/*/infiniband/*")))'"#;
    let expected = [
        "/sys/devices/pci00ad:10/00ad:10:00.0",
        "/sys/devices/pci00ad:11/00ad:11:00.0",
        "infiniband_verbs",
        "/sys/devices/pci00ad:10/00ad:10:00.0",
        "0x020700",
        "mlx5_core",
        "/sys/devices",
        "MT_0000000222",
        "adverb",
        "pci00ad:10/00ad:10:00.0/infiniband/mlx5_0 pci00ad:11/00ad:11:00.0/infiniband/adverb0",
    ];
    let printed = script(&Sandbox::new(), "--nic mlx5,soft", commands);
    assert_eq!(Vec::from_iter(printed.lines()), expected);
}

#[test]
fn lstopo_shows_each_device_on_its_pci_function() {
    let sandbox = Sandbox::with("--nic mlx5,efa");
    let output = sandbox.run("lstopo-no-graphics -v").succeeds();
    output.assert_prints("busid=00ad:10:00.0 id=15b3:101b class=0207(InfiniBand) link=31.51GB/s");
    output.assert_prints("busid=00ad:11:00.0 id=1d0f:efa1");
    output.assert_prints("\"mlx5_0\"").assert_prints("\"efa_0\"");
}

/// The counts with these names, which `grep` reads through a duplicated file descriptor.
fn hardware_counts<const N: usize>(sandbox: &Sandbox, names: [&str; N]) -> [u64; N] {
    let all = script(sandbox, "", "grep -r . /sys/class/infiniband/*/ports");
    names.map(|name| {
        let count = all.lines().find_map(|line| line.split_once(&format!("/hw_counters/{name}:")));
        count.unwrap().1.parse().unwrap()
    })
}

#[test]
fn a_family_counts_each_request_once_on_every_data_path() {
    for (direct, size) in [("auto", 64), ("off", 64), ("auto", 1 << 20), ("off", 1 << 20)] {
        let sandbox = Sandbox::with(&format!("--nic bnxt_re --direct {direct}"));
        let names = ["tx_write_req", "rx_write_requests", "tx_read_req", "rx_read_requests"];
        assert_eq!(hardware_counts(&sandbox, names), [0; 4]);
        sandbox.both_sides(&format!("ib_write_bw -n 20 -s {size}"));
        sandbox.both_sides(&format!("ib_read_bw -n 10 -s {size}"));
        assert_eq!(hardware_counts(&sandbox, names), [20, 20, 10, 10], "{direct} {size}");
    }
    let sandbox = Sandbox::with("--nic efa");
    sandbox.both_sides("ibv_ud_pingpong -g 0 -n 10 -s 100");
    let names = ["send_wrs", "send_bytes", "recv_wrs", "recv_bytes"];
    assert_eq!(hardware_counts(&sandbox, names), [20, 2000, 20, 2000]);
}

#[test]
fn a_family_counts_failures() {
    let sandbox = Sandbox::with("--nic mlx5");
    sandbox
        .install(compile("insight"))
        .run("insight mistakes/no_receive mistakes/rkey_*")
        .succeeds();
    let names = ["rnr_nak_retry_err", "req_remote_access_errors", "resp_remote_access_errors"];
    let counts = hardware_counts(&sandbox, names);
    assert!(counts.iter().all(|&count| count > 0) && counts[1] == counts[2], "{counts:?}");
}

/// Without the preloaded library, `cat` stands for a program that makes its own system calls.
#[test]
fn the_printed_tree_is_kept_fresh() {
    let sandbox = Sandbox::new();
    let sys = sandbox.plain("adverb sysfs --interval 10").succeeds().stdout;
    sandbox.both_sides("ibv_rc_pingpong -n 10");
    let wait = "until test $(cat $0/class/infiniband/adverb0/ports/1/hw_counters/rx_bytes) = 81920
        do sleep 0.02; done; test -r $0/class/net/lo/mtu -a -r $0/bus/pci/devices/00ad:10:00.0/vendor";
    sandbox.plain("sh -c").arg(wait).arg(sys.trim()).succeeds();
}

#[test]
fn a_cluster_has_it_at_the_real_paths() {
    let commands = "nic=/sys/class/infiniband/mlx5_0
        adverb on node2 env -i readlink -e $nic/device /sys/bus/pci/devices/00ad:10:00.0/driver
        adverb inject port-down --host node2 >/dev/null
        until adverb on node2 env -i grep DOWN $nic/ports/1/state; do sleep 0.02; done
        env -i cat $nic/ports/1/state";
    let sandbox = Sandbox::new();
    let output = sandbox.plain("adverb cluster --hosts 2 --nic mlx5 -- sh -ec").arg(commands);
    assert_eq!(
        output.succeeds().stdout,
        "/sys/devices/pci00ad:10/00ad:10:00.0\n/sys/bus/pci/drivers/mlx5_core\n1: DOWN\n4: ACTIVE\n"
    );
}

#[test]
fn a_program_that_never_looks_writes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.run("ls /sys/class /dev").succeeds();
    assert!(!sandbox.fabric().join("sysfs").exists());
}

#[test]
fn an_unusable_fabric_is_explained() {
    let sandbox = Sandbox::new();
    // The sandbox's own directory is open to every user.
    for fabric in [sandbox.path(""), "/dev/infiniband/fabric".into()] {
        let setting = format!("ADVERB_FABRIC={}", fabric.display());
        let output =
            sandbox.run("env").arg(setting).arg("cat").arg(format!("{DEVICE}/node_type")).finish();
        assert!(
            !output.status.success() && output.reasons()[0].contains("the fabric"),
            "{output:?}"
        );
    }
}
