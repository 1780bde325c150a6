//! Who may have a port, and who answers on it.

use adverb_verbs::Gid;
use adverb_verbs::cm::{EventKind, Setting};

use super::*;

const TCP: PortSpace = PortSpace::Tcp;

fn bind(pair: &mut Pair, at: usize, settings: &[Setting], to: &str) -> Result<Id, i32> {
    let id = pair.create(at, TCP);
    let manager = &mut pair.managers[at];
    settings.iter().for_each(|&setting| manager.endpoint(id).unwrap().set(setting).unwrap());
    manager.bind(id, address(to)).map(|()| id).map_err(|error| error.errno())
}

#[test]
fn two_ids_share_a_port_unless_their_addresses_overlap() {
    let (plain, v6, reuse) =
        (&[][..], &[Setting::Ipv6Only(true)][..], &[Setting::ReuseAddress(true)][..]);
    let (any, same) = (Some(libc::EADDRNOTAVAIL), Some(libc::EADDRINUSE));
    for (settings, first, second, errno) in [
        (plain, "192.0.2.1:7", "192.0.2.1:7", same),
        (plain, "127.0.0.1:7", "127.0.0.1:7", any),
        (plain, "127.0.0.1:7", "192.0.2.1:7", any),
        (plain, "127.0.0.1:7", "127.1.0.1:7", None),
        (plain, "0.0.0.0:7", "0.0.0.0:7", any),
        (plain, "0.0.0.0:7", "127.0.0.1:7", any),
        (plain, "192.0.2.1:7", "0.0.0.0:7", any),
        (plain, "0.0.0.0:7", "[::1]:7", any),
        (plain, "[::]:7", "127.0.0.1:7", any),
        (v6, "0.0.0.0:7", "[::1]:7", None),
        (v6, "[::]:7", "0.0.0.0:7", None),
        (reuse, "127.0.0.1:7", "127.0.0.1:7", None),
    ] {
        let mut pair = Pair::new(Link::Ib);
        bind(&mut pair, SERVER, settings, first).unwrap();
        assert_eq!(bind(&mut pair, SERVER, settings, second).err(), errno, "{first}, {second}");
    }
}

#[test]
fn only_a_particular_address_has_a_device() {
    for (on, has_device) in [
        ("0.0.0.0:7", false),
        ("127.0.0.1:7", false),
        ("127.1.0.1:7", false),
        ("[::1]:7", false),
        ("192.0.2.1:7", true),
    ] {
        let mut pair = Pair::new(Link::Roce);
        let id = pair.listen(TCP, on);
        assert_eq!(pair.managers[SERVER].route(id).unwrap().attachment.is_some(), has_device);
    }
}

#[test]
fn a_shared_address_cannot_listen() {
    let mut pair = Pair::new(Link::Ib);
    let [a, b] = [(); 2]
        .map(|()| bind(&mut pair, SERVER, &[Setting::ReuseAddress(true)], "0.0.0.0:7").unwrap());
    assert_eq!(pair.managers[SERVER].listen(a).unwrap_err().errno(), libc::EADDRNOTAVAIL);
    pair.managers[SERVER].destroy(b);
    assert_eq!(pair.managers[SERVER].listen(a), Ok(()));
}

#[test]
fn a_port_is_one_processs_until_its_id_is_destroyed() {
    let mut pair = Pair::new(Link::Ib);
    let id = pair.listen(TCP, "0.0.0.0:7");
    pair.listen(PortSpace::Udp, "0.0.0.0:7");
    assert_eq!(bind(&mut pair, CLIENT, &[], "192.0.2.1:7"), Err(libc::EADDRNOTAVAIL));
    pair.listen(TCP, "192.0.2.1:8");
    assert_eq!(bind(&mut pair, CLIENT, &[], "192.0.2.1:8"), Err(libc::EADDRINUSE));
    assert_eq!(bind(&mut pair, CLIENT, &[], "0.0.0.0:8"), Err(libc::EADDRNOTAVAIL));
    pair.managers[SERVER].destroy(id);
    assert!(bind(&mut pair, CLIENT, &[], "0.0.0.0:7").is_ok());
}

#[test]
fn only_the_hosts_addresses_can_be_bound() {
    for foreign in ["192.0.2.2:7", "239.0.0.1:7", "[2001:db8::1]:7"] {
        assert_eq!(bind(&mut Pair::new(Link::Ib), SERVER, &[], foreign), Err(libc::EADDRNOTAVAIL));
    }
}

#[test]
fn a_listener_answers_for_the_addresses_that_it_covers() {
    for (on, to, answers) in [
        ("0.0.0.0:7", "127.0.0.1:7", true),
        ("0.0.0.0:7", "192.0.2.9:7", true),
        ("0.0.0.0:7", "127.0.0.1:8", false),
        ("0.0.0.0:7", "[::1]:7", false),
        ("[::]:7", "127.0.0.1:7", true),
        ("127.0.0.1:7", "0.0.0.0:7", true),
        ("127.0.0.1:7", "192.0.2.1:7", true),
        ("127.0.0.1:7", "127.1.0.1:7", false),
        ("192.0.2.1:7", "127.0.0.1:7", false),
    ] {
        let mut pair = Pair::new(Link::Roce);
        pair.listen(TCP, on);
        let client = pair.call(TCP, to, &Parameters::default());
        if answers {
            let request = pair.event(SERVER).id;
            let (near, far) =
                (pair.managers[CLIENT].route(client), pair.managers[SERVER].route(request));
            assert_eq!(near.unwrap().source, far.unwrap().destination, "{on}, {to}");
        } else {
            let Event { kind, status, .. } = pair.event(CLIENT);
            assert_eq!((kind, status), (EventKind::Rejected, 8), "{on}, {to}");
        }
    }
}

#[test]
fn each_end_takes_the_port_that_has_its_address() {
    let second = crate::port::device_guid(1);
    // The client's source and the server's device, and then the LID of each end.
    for (from, to, device, lids) in [
        (None, "127.0.0.1:7", None, [1, 1]),
        (None, "127.1.0.2:7", None, [6, 6]),
        (None, "192.0.2.1:7", None, [1, 1]),
        (Some("127.1.0.1:0"), "127.0.0.1:7", None, [5, 1]),
        (None, "127.0.0.1:7", Some(second), [1, 5]),
    ] {
        let mut pair = Pair::new(Link::Ib);
        let [client, listener] = [CLIENT, SERVER].map(|at| pair.create(at, TCP));
        let [near, far] = &mut pair.managers;
        far.endpoint(listener).unwrap().device = device;
        far.bind(listener, address("0.0.0.0:7")).and_then(|()| far.listen(listener)).unwrap();
        near.resolve_address(client, from.map(address), address(to), TIMEOUT).unwrap();
        near.resolve_route(client)
            .and_then(|()| near.connect(client, &Default::default()))
            .unwrap();
        let server = pair.event(SERVER).id;
        pair.managers[SERVER].act(server, |it| it.accept(&Default::default())).unwrap();
        pair.settle();
        let ends = [(CLIENT, client), (SERVER, server)].map(|(at, id)| {
            let path = pair.managers[at].route(id).unwrap().path.unwrap();
            [path.source.0, path.destination.0]
        });
        assert_eq!(ends, [lids, [lids[1], lids[0]]], "{from:?} to {to}");
    }
}

#[test]
fn an_address_that_nobody_has_is_not_resolved() {
    let mut pair = Pair::new(Link::Roce);
    let id = pair.create(CLIENT, TCP);
    let resolve = |pair: &mut Pair, to| {
        let outcome = pair.managers[CLIENT].resolve_address(id, None, address(to), TIMEOUT);
        outcome.map_err(|error| error.errno())
    };
    assert_eq!(resolve(&mut pair, "[2001:db8::1]:7"), Err(libc::ENETUNREACH));
    assert_eq!(resolve(&mut pair, "192.0.2.2:7"), Ok(()));
    pair.pass(TIMEOUT / 2);
    assert_eq!(pair.events(CLIENT), []);
    let Event { kind, status, .. } = pair.event(CLIENT);
    assert_eq!((kind, status), (EventKind::AddressError, -libc::ETIMEDOUT));
    assert_eq!(resolve(&mut pair, "192.0.2.9:7"), Ok(()));
    assert_eq!(pair.event(CLIENT).kind, EventKind::AddressResolved);
}

#[test]
fn a_request_waits_a_moment_for_its_listener() {
    for is_bound in [false, true] {
        let mut pair = Pair::new(Link::Ib);
        let server = pair.create(SERVER, TCP);
        let bind =
            |pair: &mut Pair| pair.managers[SERVER].bind(server, address("0.0.0.0:7")).unwrap();
        is_bound.then(|| bind(&mut pair));
        let [patient, gone] =
            [(); 2].map(|()| pair.call(TCP, "127.0.0.1:7", &Parameters::default()));
        for _ in 0..200 {
            pair.pass(Duration::from_millis(1));
            pair.settle();
        }
        pair.managers[CLIENT].destroy(gone);
        (!is_bound).then(|| bind(&mut pair));
        pair.managers[SERVER].listen(server).unwrap();
        let request = pair.event(SERVER).id;
        let source = pair.managers[CLIENT].route(patient).unwrap().source;
        assert_eq!(pair.managers[SERVER].route(request).unwrap().destination, source);
        assert_eq!(pair.events(CLIENT), []);
    }
}

#[test]
fn groups_get_the_gids_that_linux_gives_them() {
    for (link, space, group, gid) in [
        (Link::Ib, PortSpace::Ipoib, "224.0.0.2:0", "ff12:401b:ffff::2"),
        (Link::Ib, PortSpace::Udp, "239.1.2.3:0", "ff12:4001:ffff::f01:203"),
        (Link::Ib, PortSpace::Ipoib, "[ff02::2]:0", "ff12:601b:ffff::2"),
        (Link::Roce, PortSpace::Udp, "239.1.2.3:0", "::ffff:239.1.2.3"),
    ] {
        let mut pair = Pair::new(link);
        let id = pair.create(CLIENT, space);
        pair.managers[CLIENT].bind(id, address("192.0.2.1:0")).unwrap();
        let path = pair.managers[CLIENT].group(id, address(group)).unwrap().path;
        assert_eq!(
            path.global.unwrap().destination,
            Gid::from(gid.parse::<std::net::IpAddr>().unwrap())
        );
        assert_eq!(path.lid.is_multicast(), link == Link::Ib);
    }
}
