//! A driver on its model.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use adverb::{Access, Nic, Rc, Request, Status, Ud};

use crate::fixture::{Expect, Fixture, Outcome, PATIENCE, assert_says};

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

/// Only an initiator that has mapped the memory can finish an atomic within the post.
#[test]
fn peers_map_shared_memory_through_a_model() -> Outcome {
    for nic in [Nic::BnxtRe, Nic::Qedr, Nic::Mlx5] {
        let on = Fixture::of(nic);
        let (mut a, _b) = on.pair();
        let memory = on.domain.shared_memory(8, Access::REMOTE_ATOMIC)?;
        let (start, mut in_a_row) = (Instant::now(), 0);
        while in_a_row < 1000 {
            assert!(start.elapsed() < PATIENCE, "{nic:?} does not map it");
            let before = memory.atomic(0).load(SeqCst);
            a.qp.post(Request::fetch_add(on.domain.buffer(8)?, memory.remote(), 1))?;
            in_a_row = if memory.atomic(0).load(SeqCst) == before { 0 } else { in_a_row + 1 };
            a.cq.success();
        }
    }
    Ok(())
}
