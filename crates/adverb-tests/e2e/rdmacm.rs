//! Programs that connect through librdmacm.

use crate::harness::{LINKS, Port, Sandbox, compile};

fn sandboxes() -> impl Iterator<Item = Sandbox> {
    LINKS.into_iter().map(|link| Sandbox::with(&format!("--link {link}")))
}

#[test]
fn cases_pass() {
    for sandbox in sandboxes() {
        sandbox.install(compile("rdmacm")).run("rdmacm --skip iwarp/*").succeeds();
    }
}

#[test]
fn iwarp_ties_each_connection_to_a_queue_pair() {
    for nic in ["soft", "irdma", "qedr"] {
        let sandbox = Sandbox::with(&format!("--nic {nic} --link iwarp"));
        sandbox.install(compile("rdmacm")).run("rdmacm iwarp/*").succeeds();
    }
}

#[test]
fn refusals_are_explained() {
    let sandbox = Sandbox::new();
    let cases = "rdmacm connect/too_much_private_data_is_refused ids/options_are_checked \
                 connect/read_depths_of_zero*";
    let output = sandbox.install(compile("rdmacm")).run(cases).succeeds();
    for reason in [
        "adverb: rdma_connect: 57 bytes of private data, but a connection request holds 56",
        "adverb: rdma_accept: 197 bytes of private data, but an acceptance holds 196",
        "adverb: rdma_set_option: optlen is 4, but this option takes 1",
    ] {
        assert!(output.reasons().contains(&reason), "{reason:?} is missing");
    }
    assert!(output.stderr.contains("set responder_resources and initiator_depth in both ends'"));
}

#[test]
fn a_client_and_a_server_that_miss_each_other_are_told_why() {
    let sandbox = Sandbox::with("--nic soft,soft");
    let rejected = |at| {
        format!(
            "adverb: a request to connect was rejected: nothing listens at {at} in RDMA_PS_TCP; \
             check the address and the port, and start the server first"
        )
    };
    let early = sandbox.run("rping -c -a 127.0.0.1").finish();
    assert_eq!(early.reasons(), [rejected("127.0.0.1:7174")]);

    let mut server = sandbox.run("stdbuf -oL rping -s -d -a 127.0.0.1").spawn();
    server.wait_for_output("rdma_listen");
    let astray = sandbox.run("rping -c -a 127.1.0.1").finish();
    assert_eq!(astray.reasons(), [rejected("127.1.0.1:7174")]);
    server.wait_for_output(
        "a client asked for 127.1.0.1:7174, but the listener is bound to 127.0.0.1",
    );

    for (address, reason) in [
        ("127.0.0.1", "another process has port 7174 in RDMA_PS_TCP"),
        ("198.51.100.7", "198.51.100.7 is not an address of this host"),
    ] {
        let second = sandbox.run(&format!("rping -s -a {address}")).finish();
        let line = format!("adverb: the program failed after rdma_bind_addr: {reason}");
        assert_eq!(second.reasons(), [line]);
    }
}

#[test]
fn rping_validates_its_data() {
    for sandbox in sandboxes() {
        for (options, on, to) in [("", "0.0.0.0", "127.0.0.1"), ("-q", "::", "::1")] {
            let rping = format!("rping -V -C 50 -S 4096 {options}");
            let (server, client) =
                (format!("{rping} -s -a {on}"), format!("{rping} -c -v -a {to}"));
            let [server, client] = sandbox.served("tcp 7174", &server, &client);
            server.assert_unremarked();
            client.assert_prints("rdma-ping-49").assert_unremarked();
        }
        sandbox.assert_carried(2 * 2 * 50 * 4096);
    }
}

#[test]
fn ucmatose_connects_many_and_migrates() {
    for sandbox in sandboxes() {
        let ucmatose = "ucmatose -c 100 -C 10 -S 1000 -m -t 32 -a 18";
        for output in sandbox.served("tcp 7471", ucmatose, &format!("{ucmatose} -s 127.0.0.1")) {
            output.assert_prints("data transfers complete").assert_unremarked();
        }
        sandbox.assert_carried(2 * 100 * 10 * 1000);
    }
}

#[test]
fn ucmatose_connects_by_gid() {
    let sandbox = Sandbox::new();
    let gid = sandbox.run("cat /sys/class/infiniband/adverb0/ports/1/gids/0").succeeds().stdout;
    let ucmatose = "ucmatose -f gid -P ib";
    let (server, client) = (format!("{ucmatose} -b ::"), format!("{ucmatose} -s {gid}"));
    for output in sandbox.served("ib 7471", &server, &client) {
        output.assert_prints("data transfers complete").assert_unremarked();
    }
}

#[test]
fn udaddy_finds_a_datagram_service() {
    for sandbox in sandboxes() {
        let udaddy = "udaddy -c 4 -C 10 -S 1000";
        for output in sandbox.served("udp 7174", udaddy, &format!("{udaddy} -s 127.0.0.1")) {
            output.assert_prints("data transfers complete").assert_unremarked();
        }
        sandbox.assert_carried(2 * 4 * 10 * 1000);
    }
}

#[test]
fn mckey_reaches_every_member() {
    // It sleeps for three seconds, so the links run side by side.
    let sandbox = Sandbox::new();
    let mckey = |link, options| {
        let run = format!("adverb run --link {link} --fabric {link} -- stdbuf -oL");
        sandbox.plain(&format!("{run} mckey -m 239.1.2.3 -b 127.0.0.1 -C 10 {options}")).spawn()
    };
    let mut members: Vec<_> = LINKS.repeat(2).into_iter().map(|link| mckey(link, "")).collect();
    members.iter_mut().for_each(|member| member.wait_for_output("joined dgid"));
    for process in LINKS.map(|link| mckey(link, "-s -o")).into_iter().chain(members) {
        process.succeeds().assert_prints("data transfers complete").assert_unremarked();
    }
}

#[test]
fn synchronous_examples_run() {
    for sandbox in sandboxes() {
        for (service, server, client) in [
            ("tcp 7471", "rdma_server", "rdma_client -s 127.0.0.1"),
            ("tcp 7471", "rdma_xserver -c r", "rdma_xclient -c r -s 127.0.0.1"),
            ("ib 7471", "rdma_xserver -c x", "rdma_xclient -c x -s 127.0.0.1"),
        ] {
            for output in sandbox.served(service, server, client) {
                output.assert_prints("end 0").assert_unremarked();
            }
        }
    }
}

#[test]
fn perftest_connects_its_queue_pairs() {
    let sandbox = Sandbox::new();
    for test in ["ib_write_bw -q 4", "ib_read_lat", "ib_send_lat -c UD"] {
        let server = format!("{test} -R -F -n 100 -s 4096");
        let [_, client] = sandbox.served("tcp 18515", &server, &format!("{server} 127.0.0.1"));
        client.assert_prints("rdma_cm QPs\t : ON").assert_unremarked();
    }
    sandbox.assert_carried((4 + 1 + 2) * 100 * 4096);
}

#[test]
fn qperf_connects_its_queue_pairs() {
    let (sandbox, port) = (Sandbox::new(), Port::free());
    let server = format!("qperf -lp {port}");
    let client = format!("{server} -cm1 -t 1 127.0.0.1 rc_bw quit");
    sandbox.pair(&server, &client, &port)[1].assert_prints("bw  =");
    sandbox.assert_carried(64 << 10);
}

#[test]
fn fio_moves_its_blocks() {
    let sandbox = Sandbox::new();
    let fio = "fio --name=job --ioengine=rdma --port=8998 --bs=64k --size=4m";
    for verb in ["write", "read", "send"] {
        // fio connects with an `rnr_retry` of 0, so every block needs its receive beforehand.
        let server = format!("{fio} --rw=read --iodepth=64");
        let client = format!("{fio} --rw=write --iodepth=4 --hostname=127.0.0.1 --verb={verb}");
        sandbox.served("tcp 8998", &server, &client)[1].assert_prints("io=4096KiB");
    }
    sandbox.assert_carried(3 * (4 << 20));
}
