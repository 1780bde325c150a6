//! A driver on its model.

use adverb::{Nic, Rc, Request, Status, Ud};

use crate::fixture::{Expect, Fixture, Outcome, assert_says};

#[test]
fn efa_carries_datagrams_and_has_no_connections() -> Outcome {
    let on = Fixture::of(Nic::Efa);
    assert_eq!(on.device.name(), "efa_0");
    let [mut a, mut b] = [(); 2].map(|()| on.end::<Ud>(|qp| qp));
    b.qp.receive(on.domain.buffer(Ud::HEADER + 4)?)?;
    let route = a.qp.route(&b.qp.endpoint())?;
    a.qp.post(Request::datagram(b"ping", &route))?;
    a.qp.post(Request::datagram(on.domain.buffer_from([0; 10_000])?, &route))?;
    a.cq.success();
    assert_eq!(a.cq.failure().request().unwrap().status, Status::LocalLength);
    assert_eq!(&b.cq.success().into_buffer().unwrap()[..], b"ping");
    assert_says(&on.domain.qp::<Rc>(&a.cq).unwrap_err(), "EFA has UD and SRD QPs, but no RC");
    Ok(())
}

#[test]
fn mlx5_delivers_a_message_that_arrives_in_its_completion() -> Outcome {
    let on = Fixture::of(Nic::Mlx5);
    let (mut a, mut b) = on.pair();
    b.qp.receive(on.domain.buffer(64)?)?;
    a.qp.post(Request::send(b"ping"))?;
    a.cq.success();
    assert_eq!(&b.cq.success().into_buffer().unwrap()[..], b"ping");
    Ok(())
}
