//! `--net`, between two network namespaces that stand for two hosts.

pub mod hosts;
mod trouble;

use rustix::process::Signal;

use self::hosts::{ADDRESS, CLIENT, Hosts, SERVER};
use crate::harness::{Sandbox, compile};

const CONNECTED_MODELS: [&str; 6] =
    ["bnxt_re", "mlx5", "irdma", "irdma --link iwarp --driver stock", "qedr", "qedr --link iwarp"];

#[test]
fn perftest_crosses_on_every_transport() {
    let sandbox = Sandbox::new();
    let hosts = Hosts::new(&sandbox, "roce", 9000);
    for test in [
        "send_bw -s 100000",
        "write_bw -s 100000 -x 2",
        "read_bw -s 1000000 -x 0",
        "atomic_bw",
        "send_lat -c UC",
        "send_lat -c UD",
        "send_lat -e",
    ] {
        hosts.pair(&format!("ib_{test} -F -n 20"));
    }
    assert!(4 * hosts.counter(SERVER, "counters/port_rcv_data") > 4_000_000);
}

#[test]
fn the_connection_manager_crosses() {
    let sandbox = Sandbox::new();
    let hosts = Hosts::new(&sandbox, "roce", 1500);
    hosts.rping("0.0.0.0", ADDRESS);
    hosts.rping("::", "2001:db8::2");
    hosts.managed("udaddy", "starting server", &format!("udaddy -s {ADDRESS}"));
    let mckey = "mckey -m 239.1.2.3 -b 192.0.2.";
    hosts.managed(&format!("{mckey}2"), "receiving data", &format!("{mckey}1 -s"));
    // Only a host that runs adverb can refuse.
    let mut other = hosts.run(SERVER, "rping -s -d -p 1").spawn();
    other.wait_for_output("rdma_listen");
    let refused = hosts.run(CLIENT, &format!("rping -c -a {ADDRESS}")).finish();
    assert!(refused.stderr.contains("RDMA_CM_EVENT_REJECTED, error 8"));
}

#[test]
fn the_rules_of_verbs_hold_between_hosts() {
    let sandbox = Sandbox::new();
    let hosts = Hosts::new(sandbox.install(compile("conformance")), "roce", 9000);
    // An XRC domain belongs to one host.
    hosts.cases("conformance --skip xrc/domain_opens*");
    hosts.cases("conformance --stack=16384 transfer/* unreliable/datagram*");
}

#[test]
fn srd_crosses_and_survives_loss() {
    let sandbox = Sandbox::new();
    let mut hosts = Hosts::new(sandbox.install(compile("efa")), "roce", 1500);
    hosts.options = "--nic efa".into();
    // With `--net` a process has at most 256 QPs.
    hosts.cases("efa --skip */four_thousand* limits/*");
    hosts.lose(5);
    hosts.pair("ib_send_bw -c SRD -x 0 -s 8928 -q 2 -F -n 100");
    hosts.options += " --driver stock";
    hosts.pair("ib_read_bw -c SRD -x 0 -s 100000 -F -n 20");
    let fabric = "env FI_EFA_ENABLE_SHM_TRANSFER=0 fi_pingpong -p efa -e rdm -c -I 5 -S 100000";
    let mut server = hosts.run(SERVER, &format!("{fabric} -B 18515")).spawn();
    server.wait_until("listening socket", |_| hosts.listens(18515));
    hosts.run(CLIENT, &format!("{fabric} -P 18515 {ADDRESS}")).succeeds();
    server.succeeds();
    hosts.options.clear();
    assert!(hosts.counter(SERVER, "hw_counters/discarded") > 0);
}

#[test]
fn the_connected_families_cross() {
    let sandbox = Sandbox::new();
    let mut hosts = Hosts::new(&sandbox, "roce", 1500);
    for options in CONNECTED_MODELS {
        hosts.options = format!("--nic {options}");
        hosts.rping("0.0.0.0", ADDRESS);
    }
}

#[test]
fn a_process_that_ends_loses_no_message_and_disconnects() {
    let sandbox = Sandbox::new();
    let mut hosts = Hosts::new(sandbox.install(compile("rdmacm")), "roce", 1500);
    // A slow link keeps what the client has sent in its kernel.
    hosts.shell(CLIENT, "tc qdisc add dev eth0 root tbf rate 200mbit burst 128k latency 200ms");
    hosts.cases("rdmacm exits/*");
    hosts.options = "--link iwarp".into();
    hosts.cases("rdmacm exits/* connect/*death*");
    hosts.cases("rdmacm --stack=16384 exits/completed_sends*");
    for options in CONNECTED_MODELS {
        hosts.options = format!("--nic {options}");
        hosts.cases("rdmacm exits/by__exit exits/by_execv exits/completed_sends*");
    }
}

#[test]
fn loss_is_repaired_and_a_partition_is_reported() {
    let sandbox = Sandbox::new();
    let hosts = Hosts::new(&sandbox, "roce", 1500);
    hosts.lose(5);
    hosts.rping("0.0.0.0", ADDRESS);
    hosts.pair("ibv_rc_pingpong -g 1 -c -s 20000 -n 50");
    assert!(hosts.counter(SERVER, "hw_counters/discarded") > 0);
    hosts.lose(100);
    let [_server, client] = hosts.start("ibv_rc_pingpong -g 1");
    assert!(client.finish().stderr.contains("IBV_WC_RETRY_EXC_ERR"));
}

#[test]
fn a_killed_and_a_stopped_process_hold_up_no_other() {
    let sandbox = Sandbox::new();
    let hosts = Hosts::new(&sandbox, "roce", 1500);
    let command = "ibv_rc_pingpong -g 1 -e -c -n 3000";
    let [killed, stopped, others @ ..] =
        [1, 2, 3, 4].map(|number| hosts.serve(command, 18515 + number));
    let mut clients = [3, 4].map(|number| hosts.call(command, 18515 + number));
    clients.iter_mut().for_each(|client| client.wait_for_output("remote address"));
    // The kernel moves the last socket into the place of the first.
    stopped.signal(Signal::STOP);
    killed.signal(Signal::KILL);
    clients.into_iter().chain(others).for_each(|process| drop(process.succeeds()));
    hosts.rping("0.0.0.0", ADDRESS);
}

#[test]
fn what_is_not_a_packet_is_counted_and_dropped() {
    let sandbox = Sandbox::new();
    let hosts = Hosts::new(&sandbox, "roce", 1500);
    let mut server = hosts.run(SERVER, "rping -s -d -V -C 1").spawn();
    server.wait_for_output("rdma_listen");
    let send = format!(
        r"for text in x '\4\0\377\377%012d' '\377%063d' '\376%099d'; do printf $text >/dev/udp/{ADDRESS}/4791; done"
    );
    hosts.plain(CLIENT, "bash -ec").arg(send).succeeds();
    server.wait_until("count", |_| hosts.counter(SERVER, "hw_counters/discarded") == 4);
    hosts.run(CLIENT, &format!("rping -c -V -C 1 -a {ADDRESS}")).succeeds();
}

#[test]
fn only_the_interface_is_listened_on_and_mistakes_are_explained() {
    let sandbox = Sandbox::new();
    let hosts = Hosts::new(&sandbox, "roce", 1500);
    let sockets = |command: &str| {
        let mut server =
            hosts.plain(SERVER, &format!("adverb run {command} -- stdbuf -oL rping -s -d")).spawn();
        server.wait_for_output("rdma_listen");
        (hosts.shell(SERVER, "ss -HOnltu").stdout, server)
    };
    assert_eq!(sockets("--link roce").0, "");
    let (listed, _server) = sockets("--net eth0");
    assert!(listed.contains(":4791") && listed.lines().all(|line| line.contains("%eth0:")));

    let complaint = |host, options: &str| {
        hosts.plain(host, &format!("adverb run {options} -- ibv_devinfo")).finish().stderr
    };
    assert!(
        complaint(SERVER, "--net eth0 --fabric other").contains("UDP port 4791 on eth0 is taken")
    );
    assert!(complaint(CLIENT, "--net eth7").contains(r#"those that do: "eth0", "lo""#));
    assert!(complaint(CLIENT, "--net eth0 --link ib").contains("use --link roce"));
    let [server, _client] = hosts.start("ibv_rc_pingpong -g 1 -m 4096");
    assert!(server.finish().stderr.contains("raise the MTU of eth0 to 4192"));
    hosts.shell(CLIENT, "ip link set eth0 mtu 300");
    assert!(complaint(CLIENT, "--net eth0").contains("raise it to at least 352"));
}

#[test]
fn iwarp_crosses() {
    let sandbox = Sandbox::new();
    let hosts = Hosts::new(sandbox.install(compile("rdmacm")), "iwarp", 1500);
    hosts.cases("rdmacm iwarp/send_* iwarp/*flushes* iwarp/*_qp_ends*");
    hosts.rping("0.0.0.0", ADDRESS);
    hosts.rping("::", "2001:db8::2");
    // With -e a sender sleeps until TCP has acknowledged its message.
    for test in [
        "send_bw -s 100000",
        "send_lat -e",
        "write_bw -s 1000000",
        "read_bw -s 1000000",
        "write_lat",
    ] {
        hosts.pair(&format!("ib_{test} -R -F -n 20"));
    }
    assert!(4 * hosts.counter(SERVER, "counters/port_rcv_data") > 20_000_000);
    let refused = hosts.run(CLIENT, &format!("rping -c -a {ADDRESS}")).finish();
    assert!(refused.stderr.contains("RDMA_CM_EVENT_REJECTED"));
}

#[test]
fn iwarp_stops_while_the_port_is_down() {
    let sandbox = Sandbox::new();
    let hosts = Hosts::new(&sandbox, "iwarp", 1500);
    let (call, listen) = (format!("rping -c -v -a {ADDRESS}"), "rping -s -d -P");
    let mut server = hosts.run(SERVER, listen).spawn();
    server.wait_for_output("rdma_listen");
    let mut client = hosts.run(CLIENT, &call).spawn();
    client.wait_for_output("ping data");
    hosts.plain(CLIENT, "adverb inject port-down").succeeds();
    assert!(client.finish().stderr.contains("its TCP connection failed: port 1 is down"));
    hosts.plain(CLIENT, "adverb inject port-up").succeeds();

    let once = format!("{call} -C 1");
    hosts.plain(SERVER, "adverb inject port-down").succeeds();
    assert!(!hosts.run(CLIENT, &once).finish().stdout.contains("ping data"));
    hosts.plain(SERVER, "adverb inject port-up").succeeds();
    hosts.run(CLIENT, &once).succeeds().assert_prints("ping data");
}
