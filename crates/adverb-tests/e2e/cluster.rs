//! `adverb cluster`, `adverb on`, and failures between hosts.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use rustix::process::{Signal, kill_process};

use crate::harness::{Job, Output, Sandbox, document};

/// Functions for each script.
const PRELUDE: &str = r#"
    wait_for() { until "$@" >/dev/null 2>&1; do sleep 0.02; done; }
    status() { "$@" || { echo "status $?"; return; }; echo "status 0"; }
    listens() { adverb on $1 ss -Hltn "sport = $2" | grep -q .; }
    received() { adverb on $1 cat /sys/class/infiniband/${2:-*}/ports/1/hw_counters/rx_bytes; }
    has_traffic() { test "$(received $1)" -gt 0; }
    serve() {
        adverb on $1 stdbuf -oL rping -s -P -d -S 4000 >$1.log 2>&1 &
        wait_for grep -q rdma_listen $1.log
    }
    # It checks the data, and that the server's NIC carried it.
    ping() {
        before=$(received $2)
        adverb on $1 rping -c -a $2 -V -C 5 -S 4000 >/dev/null 2>&1
        test $(($(received $2) - before)) -ge 20000
        echo "$1 pings $2"
    }
    # A closed port refuses at once, unless the frames are lost.
    knock() {
        adverb on $1 timeout 0.5 bash -c ": </dev/tcp/$2/9" 2>/dev/null || test $? = 124
        echo "$1 hears nothing from $2"
    }
"#;

/// A script on the first host of a cluster. Its first failure ends it.
pub fn cluster<'a>(sandbox: &'a Sandbox, options: &str, script: &str) -> Job<'a> {
    sandbox.plain(&format!("adverb cluster {options} -- bash -ec")).arg(PRELUDE.to_owned() + script)
}

fn lines(output: &Output) -> Vec<&str> {
    output.stdout.lines().collect()
}

#[test]
fn the_example_in_the_docs_holds() {
    let page = document("cluster.md");
    let script = page.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0;
    let output = Sandbox::new().plain("sh -ec").arg(script).succeeds();
    output.assert_prints("node1 is cut off").assert_prints("node3 is not").assert_prints("healed");
}

#[test]
fn each_host_has_its_own_name_network_and_memory() {
    let script = r#"
        touch /dev/shm/mine shared; ipcmk -M 4096 >/dev/null
        for host in node1 node2; do
            adverb on $host 'echo $(hostname; hostname -i; ls /sys/class/net /dev/shm/* shared -d
                cat /sys/class/net/eth0/address; ipcs -m | grep -c ^0x)' 2>/dev/null
        done
        getent hosts 10.0.0.2 | xargs
        adverb on node2 ibv_devinfo -v | grep -o '::ffff:[0-9.]*'
        # Without the preloaded library, the kernel itself finds the device.
        adverb on node2 env -i cat /sys/class/infiniband/adverb0/ports/1/gids/1
        adverb cluster --hosts 3 ssh node3 hostname -i
        ls /sys/class/net | xargs; test $(id -u) = $0"#;
    let sandbox = Sandbox::new();
    let user = sandbox.plain("id -u").succeeds().stdout;
    let output = cluster(&sandbox, "--hosts 2", script).arg(user.trim()).succeeds();
    let expected = [
        "node1 10.0.0.1 /dev/shm/mine /sys/class/net shared 02:00:0a:00:00:01 1",
        "node2 10.0.0.2 /sys/class/net shared 02:00:0a:00:00:02 0",
        "10.0.0.2 node2 node2-eth0",
        "::ffff:10.0.0.2",
        "0000:0000:0000:0000:0000:ffff:0a00:0002",
        "10.0.0.3",
        "eth0 lo",
    ];
    assert_eq!(lines(output.assert_unremarked()), expected);
}

#[test]
fn each_port_has_a_network_of_its_own() {
    let script = r#"
        for port in 'adverb0 -i 1 -g 1' 'mlx5_0 -i 2 -g 3'; do
            pingpong="ibv_rc_pingpong -c -n 50 -s 4000 -d $port"
            adverb on node2 $pingpong >/dev/null &
            wait_for listens node2 18515
            $pingpong node2 | grep -o 'remote.*' | grep -o '::ffff:.*'; wait $!
        done
        adverb on node2 'for n in 0 1 2 3; do
            echo $(($(cat /sys/class/net/eth$n/statistics/rx_bytes) > 200000)); done' | xargs
        getent hosts node2-eth3 | xargs"#;
    let output = cluster(&Sandbox::new(), "--hosts 2 --nic soft,mlx5 --ports 2", script).succeeds();
    let expected = ["::ffff:10.0.0.2", "::ffff:10.0.3.2", "1 0 0 1", "10.0.3.2 node2-eth3"];
    assert_eq!(lines(output.assert_unremarked()), expected);
}

#[test]
fn a_client_moves_to_the_second_network_when_the_first_goes_down() {
    let script = r#"
        dial() { timeout $2 rping -c -a $1 -V -C 5 -S 4000 >/dev/null 2>&1 && echo $1 || echo no $1; }
        serve node2; dial node2 60
        adverb inject port-down --host node2 --device adverb0 >&2
        dial node2 0.5; dial node2-eth1 60
        adverb stat | grep -E 'host|adverb.:1 ' | awk '{print $1 == "ports" ? $NF : $2}' | xargs
        for device in adverb0 adverb1; do test $(received node2 $device) -ge 20000; done
        adverb stat --json | grep -A40 '"processes"' | grep -m1 '"host"' | xargs"#;
    for link in ["roce", "iwarp"] {
        let options = format!("--hosts 2 --nic soft,soft --link {link}");
        let output = cluster(&Sandbox::new(), &options, script).succeeds();
        let ports = "node1 ACTIVE ACTIVE node2 DOWN ACTIVE";
        assert_eq!(lines(&output), ["node2", "no node2", "node2-eth1", ports, "host: node2,"]);
    }
}

#[test]
fn on_passes_input_output_signals_and_status() {
    let script = r#"
        echo input | adverb on ' Node2' cat
        adverb on 10.0.0.2 -- printf '%s\n' '$(touch oops); a  b'
        status adverb on node2 sh -c 'exit 7'
        adverb on node2 sh -c 'trap "exit 9" TERM; touch ready; while :; do sleep 0.02; done' &
        wait_for test -e ready; kill $!; status wait $!
        adverb on node2 adverb on localhost hostname
        echo hostname | adverb on node2
        echo unread | ssh -xT -o BatchMode=yes -p22 me@node2 -n 'cat;' echo '$(hostname)'
        status adverb on node2 no-such-program
        status adverb on node3 true
        status ssh node3 true
        status ssh -L 1:node1:1 node2 true"#;
    let sandbox = Sandbox::new();
    let output = cluster(&sandbox, "--hosts 2", script).succeeds();
    let expected = "input|$(touch oops); a  b|status 7|status 9|node2|node2|node2|status 127|\
                    status 125|status 255|status 255";
    assert_eq!(lines(&output).join("|"), expected);
    assert!(output.stderr.contains(r#"no host "node3": this cluster has node1 to node2"#));
    assert!(!sandbox.path("oops").exists());
}

/// Runs `ranks.c` by a command that has no other option, and checks each host's counter.
fn mpi_job(mpi: &str, options: &str, hosts: &str) {
    let sandbox = Sandbox::new();
    sandbox.install("crates/adverb-tests/c/mpi/ranks.c");
    sandbox.plain(&format!("mpicc.{mpi} -O2 -o ranks ranks.c")).succeeds();
    let count = hosts.split(',').count();
    let script = format!(
        "mpirun.{mpi} --host {hosts} ./ranks >&2; for n in $(seq {count}); do received node$n; done"
    );
    let output = cluster(&sandbox, &format!("--hosts {count} {options}"), &script).succeeds();
    assert!(output.stderr.contains("4 ranks agree"));
    // The largest all-to-all alone brings each rank 2 MiB from each of the others.
    let enough =
        lines(&output).into_iter().filter(|bytes| bytes.parse::<u64>().unwrap() >= 6 << 20);
    assert_eq!(enough.count(), count);
}

#[test]
fn open_mpi_runs_on_four_hosts() {
    mpi_job("openmpi", "", "node1,node2,node3,node4");
}

#[test]
fn mpich_runs_on_four_hosts() {
    mpi_job("mpich", "--nic mlx5", "node1,node2,node3,node4");
}

#[test]
fn open_mpi_runs_two_ranks_on_each_host() {
    for options in ["", "--nic efa"] {
        mpi_job("openmpi", options, "node1:2,node2:2");
    }
}

#[test]
fn a_partition_leaves_the_third_host_reachable_and_heals() {
    let script = "
        serve node2; serve node3; ping node1 node2
        adverb inject partition node1 node2 >&2
        knock node1 node2; knock node2 node1
        before=$(received node2)
        status timeout 0.5 rping -c -a node2 -C 1 -S 4000 2>/dev/null
        test $(received node2) -lt $((before + 4000))
        ping node1 node3; ping node3 node2
        adverb inject heal >&2
        ping node1 node2";
    for link in ["roce", "iwarp"] {
        let sandbox = Sandbox::new();
        let output = cluster(&sandbox, &format!("--hosts 3 --link {link}"), script).succeeds();
        let expected = [
            "node1 pings node2",
            "node1 hears nothing from node2",
            "node2 hears nothing from node1",
            "status 124",
            "node1 pings node3",
            "node3 pings node2",
            "node1 pings node2",
        ];
        assert_eq!(lines(&output), expected);
    }
}

#[test]
fn a_partition_stops_multicast() {
    // Datagrams keep their order, so the first to arrive shows whether an earlier one was lost.
    let script = r#"
        for host in node2 node3; do
            adverb on $host /usr/bin/python3 -uc 'from socket import *
s = socket(AF_INET, SOCK_DGRAM); s.bind(("", 7000))
s.setsockopt(IPPROTO_IP, IP_ADD_MEMBERSHIP, inet_aton("239.1.2.3") + bytes(4))
print("ready"); print(gethostname(), s.recv(99).decode())' >$host.log &
            wait_for grep -q ready $host.log
        done
        adverb inject partition node1 node2; printf during >/dev/udp/239.1.2.3/7000
        wait $!
        adverb inject heal; printf after >/dev/udp/239.1.2.3/7000
        wait; cat node?.log"#;
    let output = cluster(&Sandbox::new(), "--hosts 3", script).succeeds();
    output.assert_prints("node2 after").assert_prints("node3 during");
}

#[test]
fn a_crash_is_silent_kills_one_host_and_heals() {
    let script = r#"
        serve node3
        adverb on node2 sh -c 'touch /dev/shm/lost; setsid sleep 600 & echo $! >daemon'
        adverb on node2 ib_write_bw -F -D 100 >/dev/null & server=$!
        wait_for listens node2 18515
        ib_write_bw -F -D 100 node2 >/dev/null & client=$!
        wait_for has_traffic node2
        adverb inject crash node2 >&2
        status wait $server
        wait_for test ! -e /proc/$(cat daemon)
        # Its peer's connection has not been closed.
        ss -Htn dst 10.0.0.2 | grep -c CLOSE-WAIT || true
        wait $client || echo the client fails
        knock node1 node2; status adverb on node2 true; ping node1 node3
        adverb inject heal >&2
        adverb on node2 ls /dev/shm; serve node2; ping node3 node2"#;
    let output = cluster(&Sandbox::new(), "--hosts 3", script).succeeds();
    let expected = [
        "status 137",
        "0",
        "the client fails",
        "node1 hears nothing from node2",
        "status 255",
        "node1 pings node3",
        "node3 pings node2",
    ];
    assert_eq!(lines(&output), expected);
    assert!(output.stderr.contains("IBV_WC_RETRY_EXC_ERR"));
    assert!(output.stderr.contains("node2 has crashed"));
}

#[test]
fn sixty_four_hosts_all_reach_each_other() {
    // That is 4,032 neighbours, where Linux by default lets all namespaces together learn 1,024.
    let script = r#"
        for n in $(seq 64); do
            adverb on node$n bash -c 'for n in {1..64}; do : </dev/tcp/node$n/9; done 2>&1
                ip -4 neighbour show nud reachable nud stale nud delay' || true
        done | grep -v /dev/tcp | sed 's/.*connect: //' | uniq -c | xargs
        serve node64; ping node33 node64"#;
    let output = cluster(&Sandbox::new(), "--hosts 64", script).succeeds();
    assert_eq!(lines(&output), ["4096 Connection refused", "node33 pings node64"]);
}

#[test]
fn one_capture_has_every_host() {
    let sandbox = Sandbox::new();
    let script = "serve node2; ping node1 node2; ping node3 node2";
    cluster(&sandbox, "--hosts 3 --capture traffic.pcapng", script).succeeds();
    let read = "tshark -r traffic.pcapng -Y infiniband.bth.opcode==4 -T fields -e ip.src | sort -u";
    let senders = sandbox.plain("sh -c").arg(read).succeeds();
    assert_eq!(lines(&senders), ["10.0.0.1", "10.0.0.2", "10.0.0.3"]);
}

#[test]
fn the_cluster_takes_its_commands_status_and_signals() {
    let sandbox = Sandbox::new();
    let status = |script| cluster(&sandbox, "--hosts 1", script).finish().status;
    assert_eq!(status("exit 7").code(), Some(7));
    assert_eq!(status("kill -INT $$").signal(), Some(Signal::INT.as_raw()));

    let script = "trap 'exit 9' TERM; echo ready; sleep 600 & wait";
    let mut process = cluster(&sandbox, "--hosts 1", script).spawn();
    process.wait_for_output("ready");
    kill_process(process.id(), Signal::TERM).unwrap();
    assert_eq!(process.finish().status.code(), Some(9));
}

#[test]
fn nothing_is_left_even_when_it_is_killed() {
    let sandbox = Sandbox::new();
    sandbox.run("true").succeeds();
    let state =
        || sandbox.plain("sh -c").arg("cat /proc/self/mounts; ls -A /tmp; ls").succeeds().stdout;
    sandbox.plain("touch lock").succeeds();
    let before = state();
    // Each process in the cluster holds the lock.
    let hold = "exec 3<lock; flock 3; serve node2; adverb on node2 setsid sleep 600 &
                ping node1 node2; rm node2.log";
    cluster(&sandbox, "--hosts 2", hold).succeeds();
    sandbox.plain("flock --nonblock lock true").succeeds();

    let mut process = cluster(&sandbox, "--hosts 2", &format!("{hold}; echo ready; wait")).spawn();
    process.wait_for_output("ready");
    kill_process(process.id(), Signal::KILL).unwrap();
    sandbox.plain("flock lock true").succeeds();
    assert_eq!(state(), before);
    assert!(!fs::exists("/dev/shm/.adverb").unwrap());
}

#[test]
fn no_packet_leaves() {
    // The machine is a namespace too, where a closed port shows that it was reached.
    let script = r#"
        ip link set lo up; ip address add 192.0.2.1/32 dev lo
        probe=': 2>&1 </dev/tcp/192.0.2.1/9'
        bash -c "$probe" | grep -c 'connect: .*refused'; before=$(ip -s link)
        adverb cluster --hosts 2 -- timeout 0.5 bash -c "$probe" || echo status $?
        test "$(ip -s link)" = "$before""#;
    let output = Sandbox::new().plain("unshare -rn sh -ec").arg(script).succeeds();
    assert_eq!(lines(output.assert_unremarked()), ["1", "status 124"]);
}

#[test]
fn a_machine_that_forbids_it_is_told_what_to_change() {
    let sandbox = Sandbox::new();
    for (restriction, advice) in [
        ("echo 1 >/proc/sys/user/max_user_namespaces", "user.max_user_namespaces"),
        ("mount --bind /dev/null /proc/uptime", "systempaths=unconfined"),
    ] {
        let restricted = |command| {
            let script = format!("{restriction}; unshare --map-user=9 --map-group=9 {command}");
            sandbox.plain("unshare -rm sh -ec").arg(script).finish()
        };
        let refused = restricted("adverb cluster --hosts 2 true");
        assert_eq!(refused.status.code(), Some(125));
        assert!(refused.stderr.contains(advice));
        restricted("adverb doctor")
            .assert_prints("clusters          limited")
            .assert_prints(advice);
    }
    let off_the_path = sandbox.plain("env PATH=/usr/bin ./adverb doctor").succeeds();
    off_the_path.assert_prints("clusters          ok");
}

#[test]
fn mistakes_are_explained() {
    let sandbox = Sandbox::new();
    let inside = "cluster --hosts 2 adverb";
    for (arguments, status, reason) in [
        ("cluster --hosts 65 true", 2, "1..=64"),
        ("cluster --hosts 2 --net lo true", 125, "does not take --net"),
        ("cluster --hosts 2 --fabric here true", 125, "does not take --fabric"),
        ("cluster --hosts 2 --nic host true", 125, "--nic host"),
        ("cluster --hosts 2 --link ib true", 125, "use --link roce"),
        ("cluster --hosts 2 no-such-program", 127, "command not found"),
        ("on node2 true", 125, "only inside `adverb cluster`"),
        ("inject heal", 125, "only inside `adverb cluster`"),
        (&format!("{inside} inject partition node2 NODE2"), 125, "two different hosts"),
        (&format!("{inside} inject crash node1"), 125, "runs the cluster's command"),
        (&format!("{inside} inject crash node3"), 125, "has node1 to node2"),
    ] {
        let output = sandbox.plain(&format!("adverb {arguments}")).finish();
        assert!(output.status.code() == Some(status) && output.stderr.contains(reason));
    }
}
