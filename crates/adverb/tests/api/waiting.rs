//! Sleeping, by each means, and giving up.

use std::thread;
use std::time::{Duration, SystemTime};

use adverb::verbs::{EventKind, Notify, Subject};
use adverb::{CompletionQueue, CqOptions, Rc, Receive, Request};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::time::timeout;

use crate::fixture::{Expect, Fixture, MOMENT, Outcome, PATIENCE, connect};

fn is_readable(cq: &CompletionQueue, within: Duration) -> bool {
    let mut descriptors = [PollFd::new(cq, PollFlags::IN)];
    poll(&mut descriptors, Timespec::try_from(within).ok().as_ref()).unwrap() == 1
}

#[test]
fn a_sleeper_is_woken_for_every_completion() -> Outcome {
    let on = Fixture::new();
    let sleepy = CqOptions { spin: Duration::ZERO, ..Default::default() };
    let [mut a, mut b] = [(); 2].map(|()| {
        let cq = on.device.completion_queue_with(sleepy).unwrap();
        (on.domain.qp::<Rc>(&cq).unwrap(), cq)
    });
    connect(&mut a.0, &mut b.0);
    thread::scope(|scope| {
        for (qp, cq) in [&mut a, &mut b] {
            scope.spawn(|| {
                for _ in 0..500 {
                    qp.receive(Receive::empty()).unwrap();
                    qp.send(b"").unwrap();
                    assert_ne!(cq.success().is_receive(), cq.success().is_receive());
                }
            });
        }
    });
    Ok(())
}

#[test]
fn the_descriptor_turns_readable_only_for_a_completion() -> Outcome {
    let on = Fixture::new();
    let (mut a, mut b) = on.pair();
    for id in 0..3 {
        b.qp.receive(Receive::empty().id(id))?;
        assert!(b.cq.poll_or_arm()?.is_none() && !is_readable(&b.cq, MOMENT));
        a.qp.send(b"")?;
        assert!(is_readable(&b.cq, PATIENCE));
        assert_eq!(b.cq.poll_or_arm()?.unwrap().id(), id);
    }
    Ok(())
}

#[test]
fn a_wait_that_slept_leaves_no_events_piling_up() -> Outcome {
    let on = Fixture::of(adverb::Nic::Qedr);
    let (mut a, mut b) = on.pair();
    assert!(b.cq.wait_timeout(MOMENT)?.is_none());
    for round in 0..10 {
        b.qp.receive(Receive::empty())?;
        a.qp.send(b"")?;
        a.cq.success();
        // The first message answers the arming.
        assert!(round != 0 || is_readable(&b.cq, PATIENCE));
        b.cq.wait()?;
    }
    assert!(!is_readable(&b.cq, MOMENT));
    Ok(())
}

#[test]
fn a_queue_can_sleep_through_all_but_solicited_messages() -> Outcome {
    let on = Fixture::new();
    let mut cq = on
        .device
        .completion_queue_with(CqOptions { wake_on: Notify::Solicited, ..Default::default() })?;
    let (mut a, mut b) = (on.end::<Rc>(|qp| qp), on.domain.qp::<Rc>(&cq)?);
    connect(&mut a.qp, &mut b);
    b.receive_all([0, 1].map(|id| Receive::empty().id(id)))?;
    assert!(cq.poll_or_arm()?.is_none());
    a.qp.send(b"")?;
    a.cq.success();
    assert!(!is_readable(&cq, MOMENT));
    a.qp.post(Request::send(b"").solicited())?;
    assert!(is_readable(&cq, PATIENCE));
    assert_eq!([cq.success().id(), cq.success().id()], [0, 1]);
    Ok(())
}

#[test]
fn completions_are_stamped_by_the_clock() -> Outcome {
    let on = Fixture::new();
    let mut cq =
        on.device.completion_queue_with(CqOptions { timestamps: true, ..Default::default() })?;
    let (mut a, mut b) = (on.domain.qp::<Rc>(&cq)?, on.domain.qp::<Rc>(&cq)?);
    connect(&mut a, &mut b);
    let before = on.device.clock()?;
    b.receive(Receive::empty())?;
    a.send(b"")?;
    let stamp = cq.success().timestamp();
    assert!((before..=on.device.clock()?).contains(&stamp));
    assert!(on.device.time_of(stamp)? > SystemTime::now() - PATIENCE);
    Ok(())
}

#[tokio::test]
async fn a_cancelled_wait_loses_nothing() -> Outcome {
    let on = Fixture::new();
    let (mut a, mut b) = on.pair();
    b.qp.receive_all([on.domain.buffer(8)?, on.domain.buffer(8)?])?;
    assert!(timeout(MOMENT, b.cq.wait_async()).await.is_err());

    // This one is woken, and then forgotten before it can run.
    let mut abandoned = Box::pin(b.cq.wait_async());
    assert!(timeout(MOMENT, &mut abandoned).await.is_err());
    a.qp.send(b"first")?;
    tokio::time::sleep(MOMENT).await;
    std::mem::forget(abandoned);

    let waiter = tokio::spawn(async move { [b.cq.wait_async().await, b.cq.wait_async().await] });
    tokio::time::sleep(MOMENT).await;
    a.qp.send(b"second")?;
    let [first, second] = timeout(PATIENCE, waiter).await??;
    assert_eq!((first?.bytes(), second?.bytes()), (&b"first"[..], &b"second"[..]));
    Ok(())
}

#[tokio::test]
async fn an_event_can_be_awaited() -> Outcome {
    let on = Fixture::new();
    let (mut a, _b) = on.pair();
    assert!(timeout(MOMENT, on.device.next_event_async()).await.is_err());
    let (event, paused) =
        tokio::join!(timeout(PATIENCE, on.device.next_event_async()), async { a.qp.pause() });
    paused?;
    let event = event??;
    assert_eq!((event.kind, event.subject), (EventKind::SqDrained, Subject::Qp(a.qp.token())));
    Ok(())
}

#[test]
fn a_queue_can_be_awaited_in_one_runtime_after_another() -> Outcome {
    let on = Fixture::new();
    let (mut a, mut b) = on.pair();
    for id in 0..2 {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        b.qp.receive(Receive::empty().id(id))?;
        let (received, sent) = runtime.block_on(async {
            let late = async { (tokio::time::sleep(MOMENT).await, a.qp.send(b"")).1 };
            tokio::join!(timeout(PATIENCE, b.cq.wait_async()), late)
        });
        assert_eq!((received??.id(), sent?), (id, ()));
    }
    Ok(())
}
