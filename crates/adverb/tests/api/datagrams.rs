//! Datagrams, unreliable and reliable.

use std::net::{IpAddr, Ipv6Addr};

use adverb::verbs::{Gid, Lid, QKey};
use adverb::{Access, Link, Nic, Receive, Request, Srd, Status, Ud};

use crate::fixture::{Expect, Fixture, Outcome, assert_says};

#[test]
fn a_datagram_is_echoed_to_its_sender() -> Outcome {
    for link in [Link::Ib, Link::Roce] {
        let on = Fixture::on(link);
        let [mut a, mut b] = [(); 2].map(|()| on.end::<Ud>(|qp| qp.qkey(QKey(7))));
        // The header is split between two buffers.
        b.qp.receive(on.domain.buffer(30)?.chain(on.domain.buffer(30)?))?;
        a.qp.receive(on.domain.buffer(Ud::HEADER + 4)?)?;
        let route = a.qp.route(&b.qp.endpoint())?;
        a.qp.post(Request::datagram_with_immediate(b"ping", &route, 9))?;
        a.cq.success();

        let ping = b.cq.success();
        assert_eq!((ping.transferred(), ping.immediate()), (4, Some(9)));
        let back = b.qp.route_back(&ping)?;
        b.qp.send_to(ping.into_buffer().unwrap(), &back)?;
        drop(back);

        let mut pong = a.cq.success().into_buffer().unwrap();
        assert_eq!(&pong[..], b"ping");
        // Growing over the header keeps the contents.
        pong.set_len(pong.capacity());
        assert!(pong.starts_with(b"ping"));
    }
    Ok(())
}

#[test]
fn a_group_reaches_its_members_until_they_leave() -> Outcome {
    let on = Fixture::new();
    let (group, lid) =
        (Gid::from(IpAddr::from(Ipv6Addr::new(0xff0e, 0, 0, 0, 0, 0, 0, 5))), Lid(0xc001));
    let [mut sender, mut stays, mut leaves] = [(); 3].map(|()| on.end::<Ud>(|qp| qp));
    for member in [&mut stays, &mut leaves] {
        member.qp.join(group, lid)?;
        member.qp.receive_all([on.domain.buffer(64)?, on.domain.buffer(64)?])?;
    }
    let route = sender.qp.route_to_group(group, lid)?;
    sender.qp.send_to(b"one", &route)?;
    assert_eq!([stays.cq.success().bytes(), leaves.cq.success().bytes()], [b"one"; 2]);
    leaves.qp.leave(group, lid)?;
    sender.qp.send_to(b"two", &route)?;
    assert_eq!(stays.cq.success().bytes(), b"two");
    leaves.cq.silence();
    assert_says(
        &sender.qp.route_to_group(Gid::link_local(1), lid).unwrap_err(),
        "not a multicast GID",
    );
    Ok(())
}

#[test]
fn sending_resumes_after_a_failure() -> Outcome {
    let on = Fixture::new();
    let [mut a, mut b] = [(); 2].map(|()| on.end::<Ud>(|qp| qp));
    let route = a.qp.route(&b.qp.endpoint())?;
    a.qp.send_to(on.domain.buffer(4097)?, &route)?;
    assert_eq!(a.cq.failure().request().unwrap().status, Status::LocalLength);
    a.qp.resume()?;
    b.qp.receive(on.domain.buffer(64)?)?;
    a.qp.send_to(b"again", &route)?;
    assert_eq!(b.cq.success().bytes(), b"again");
    Ok(())
}

#[test]
fn reliable_datagrams_send_write_and_read() -> Outcome {
    for nic in [Nic::Soft, Nic::Efa] {
        let on = Fixture::of(nic);
        let [mut a, mut b] = [(); 2].map(|()| on.end::<Srd>(|qp| qp));
        let route = a.qp.route(&b.qp.endpoint())?;
        let memory = on.domain.shared_memory(8, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        let (bytes, remote) = (|text| on.domain.buffer_from(text), memory.remote());

        // On EFA the target of a write or a read needs a route back.
        let _back = b.qp.route(&a.qp.endpoint())?;

        // It is retried until there is a receive, and is signaled whatever it asks.
        a.qp.post(Request::datagram(b"ping", &route).unsignaled())?;
        a.cq.silence();
        b.qp.receive_all([Receive::new(on.domain.buffer(4)?), Receive::empty()])?;
        assert_eq!((b.cq.success().bytes(), a.cq.success().transferred()), (&b"ping"[..], 4));

        a.qp.post(Request::write_to(bytes("left")?, remote, &route))?;
        a.qp.post(Request::write_to_with_immediate(bytes("over")?, remote.at(4), &route, 7))?;
        let _ = (a.cq.success(), a.cq.success());
        assert_eq!(b.cq.success().immediate(), Some(7));

        // A failure ends only its own request.
        let wrong = adverb::Remote { key: remote.key.with_next_tag(), ..remote };
        a.qp.post(Request::read_from(on.domain.buffer(8)?, wrong, &route))?;
        assert_eq!(a.cq.failure().request().unwrap().status, Status::RemoteAccess);
        a.qp.post(Request::read_from(on.domain.buffer(8)?, remote, &route))?;
        assert_eq!(a.cq.success().bytes(), b"leftover");
    }
    Ok(())
}

#[test]
fn each_failed_reliable_datagram_has_its_own_reason() -> Outcome {
    for (nic, reasons) in [
        (Nic::Soft, ["no receive", "key"]),
        (Nic::Efa, ["the peer has no receive posted", "the rkey"]),
    ] {
        let on = Fixture::of(nic);
        let [mut a, b] = [(); 2].map(|()| on.end::<Srd>(|qp| qp.rnr_retries(0)));
        let route = a.qp.route(&b.qp.endpoint())?;
        let memory = on.domain.shared_memory(8, Access::REMOTE_READ)?;
        let wrong = adverb::Remote { key: memory.remote().key.with_next_tag(), ..memory.remote() };
        a.qp.send_to(b"unheard", &route)?;
        a.qp.post(Request::read_from(on.domain.buffer(8)?, wrong, &route))?;
        reasons.iter().for_each(|reason| assert_says(&a.cq.failure(), reason));
    }
    Ok(())
}

#[test]
fn a_reliable_datagram_can_give_up_on_a_receive() -> Outcome {
    for nic in [Nic::Soft, Nic::Efa] {
        let on = Fixture::of(nic);
        let [mut a, b] = [(); 2].map(|()| on.end::<Srd>(|qp| qp.rnr_retries(1)));
        a.qp.send_to(b"unheard", &a.qp.route(&b.qp.endpoint())?)?;
        assert_eq!(a.cq.failure().request().unwrap().status, Status::RnrRetryExceeded);
        let unreliable = on.end::<Ud>(|qp| qp).qp.endpoint();
        assert_says(&a.qp.route(&unreliable).unwrap_err(), "go to SRD, but the peer is UD");
    }
    Ok(())
}
