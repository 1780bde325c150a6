//! Each failure has its status, and a reason that names the cause.

use adverb_nic::Config;
use adverb_verbs::*;

use crate::rig::*;

/// Enough one-sided requests for the direct path to have opened.
fn warm_up(a: &End, b: &End) {
    for _ in 0..200 {
        assert_eq!(a.run(Operation::Write(b.at(0)), &[a.sge(0, 8)]), Status::Success);
    }
}

#[test]
fn nothing_lands_after_deregistration() {
    for path in PATHS {
        let (a, b) = connected(QpType::Rc, path);
        warm_up(&a, &b);
        b.context.deregister(b.region.id).unwrap();
        a.store(0, &[1; 8]);
        assert_eq!(a.run(Operation::Write(b.at(0)), &[a.sge(0, 8)]), Status::RemoteAccess);
        assert!(
            a.reason().ends_with("names no registered region or bound window"),
            "{}",
            a.reason()
        );
        assert_eq!(b.load(0, 8), [0; 8]);
        assert_eq!(b.context.events().try_next().unwrap().unwrap().kind, EventKind::QpAccessError);
    }
}

#[test]
fn nothing_lands_after_a_reset() {
    for path in PATHS {
        let (a, b) = connected(QpType::Rc, path);
        warm_up(&a, &b);
        b.qp.modify(&QpAttributes::default(), QpMask::STATE).unwrap();
        a.store(0, &[1; 8]);
        assert_eq!(a.run(Operation::Write(b.at(0)), &[a.sge(0, 8)]), Status::RetryExceeded);
        assert_eq!(b.load(0, 8), [0; 8]);
    }
}

#[test]
fn a_source_is_not_read_once_its_request_is_flushed() {
    for _ in 0..20 {
        let (a, b) = connected(QpType::Rc, Path::Called);
        warm_up(&a, &b);
        a.store(0, &vec![1; MEMORY]);
        (0..4).for_each(|id| a.post(id, Operation::Write(b.at(0)), &[a.sge(0, MEMORY)]));
        a.qp.modify(&QpAttributes { state: QpState::Error, ..Default::default() }, QpMask::STATE)
            .unwrap();
        a.store(0, &vec![2; MEMORY]);
        b.qp.query().unwrap();
        assert!(!b.load(0, MEMORY).contains(&2));
    }
}

#[test]
fn a_long_write_stops_landing_at_deregistration() {
    for _ in 0..20 {
        let (a, b) = connected(QpType::Rc, Path::Called);
        warm_up(&a, &b);
        a.store(0, &vec![1; MEMORY]);
        (0..8).for_each(|id| a.post(id, Operation::Write(b.at(0)), &[a.sge(0, MEMORY)]));
        std::thread::scope(|scope| {
            scope.spawn(|| (0..8).for_each(|_| _ = next(&*a.sends)));
            b.context.deregister(b.region.id).unwrap();
            (0..MEMORY).rev().step_by(4096).for_each(|offset| b.store(offset, &[2]));
        });
        assert!((0..MEMORY).rev().step_by(4096).all(|offset| b.load(offset, 1) == [2]));
    }
}

#[test]
fn a_write_past_the_end_changes_nothing() {
    for path in PATHS {
        let (a, b) = connected(QpType::Rc, path);
        warm_up(&a, &b);
        a.store(0, &[1; 8]);
        assert_eq!(a.run(Operation::Write(b.at(MEMORY - 7)), &[a.sge(0, 8)]), Status::RemoteAccess);
        assert_eq!(b.load(MEMORY - 7, 7), [0; 7]);
    }
}

#[test]
fn an_unanswered_request_says_why() {
    type Mistake = fn(&mut QpAttributes, &mut QpAttributes);
    let cases: [(Mistake, &str); 6] = [
        (|ours, _| ours.peer.0 ^= 0x80, "does not exist"),
        (|ours, _| ours.peer.0 = 0xfe_0000, "no process on this fabric has QP 0xfe0000"),
        (|ours, _| ours.send_psn = Psn(5), "expects PSN 0xfffffd, not 0x5"),
        (|ours, _| ours.path.lid = Lid(9), "no port has LID 9"),
        (|_, theirs| theirs.peer.0 ^= 1, "is connected to another"),
        (|_, theirs| theirs.path.lid = Lid(9), "cannot answer"),
    ];
    for (mistake, reason) in cases {
        let (a, b) = ends(QpType::Rc, Path::Called);
        let (mut ours, mut theirs) = (a.attributes(&b), b.attributes(&a));
        mistake(&mut ours, &mut theirs);
        a.connect(QpType::Rc, &ours);
        b.connect(QpType::Rc, &theirs);
        assert_eq!(a.run(Operation::Write(b.at(0)), &[a.sge(0, 8)]), Status::RetryExceeded);
        assert!(a.reason().contains(reason), "{}", a.reason());
    }
}

#[test]
fn a_request_waits_for_its_peer_to_reach_rtr() {
    let (a, b) = ends(QpType::Rc, Path::Called);
    a.connect(QpType::Rc, &QpAttributes { timeout: 0, ..a.attributes(&b) });
    a.post(1, Operation::Write(b.at(0)), &[a.sge(0, 1 << 20)]);
    assert_eq!((0..10_000).find_map(|_| poll(&*a.sends)), None);
    b.connect(QpType::Rc, &b.attributes(&a));
    assert_eq!(next(&*a.sends).status, Status::Success);
}

#[test]
fn a_peer_that_has_left_fails_the_oldest_and_flushes_the_rest() {
    let (a, b) = connected(QpType::Rc, Path::Called);
    warm_up(&a, &b);
    (0..3).for_each(|id| a.post(id, Operation::Send, &[]));
    drop(b);
    let statuses = [(); 3].map(|()| next(&*a.sends).status);
    assert_eq!(statuses, [Status::RetryExceeded, Status::Flushed, Status::Flushed]);
}

#[test]
fn a_fabric_that_was_removed_is_named() {
    let fabric = tempfile::tempdir().unwrap();
    let a = End::new(
        Config { fabric: fabric.path().join("fabric"), ..Config::default() },
        QpType::Rc,
        Path::Called,
    );
    drop(fabric);
    a.connect(QpType::Rc, &End::attributes_toward(QpNumber(0xfe_0000)));
    assert_eq!(a.run(Operation::Send, &[]), Status::RetryExceeded);
    assert!(a.reason().contains("has been removed"), "{}", a.reason());
}

#[test]
fn retries_for_a_receive_run_out() {
    let (a, b) = ends(QpType::Rc, Path::Ring);
    a.connect(QpType::Rc, &QpAttributes { rnr_retry: 2, ..a.attributes(&b) });
    b.connect(QpType::Rc, &QpAttributes { min_rnr_timer: 12, ..b.attributes(&a) });
    assert_eq!(a.run(Operation::Send, &[]), Status::RnrRetryExceeded);
    assert!(a.reason().ends_with("has no receive posted"));
}

#[test]
fn a_short_receive_fails_both_ends() {
    let (a, b) = connected(QpType::Rc, Path::Ring);
    b.post_receive(0, &[b.sge(0, 99)]);
    assert_eq!(a.run(Operation::Send, &[a.sge(0, 100)]), Status::RemoteInvalidRequest);
    assert_eq!(next(&*b.receives).status, Status::LocalLength);
    assert!(a.reason().ends_with("the message has 100 bytes, but the receive has room for 99"));
}

#[test]
fn a_local_error_waits_its_turn() {
    let (a, b) = connected(QpType::Rc, Path::Ring);
    a.post(0, Operation::Send, &[]);
    a.post(1, Operation::Send, &[a.sge(MEMORY, 1)]);
    b.post_receive(0, &[]);
    assert_eq!(
        [(); 2].map(|()| next(&*a.sends).status),
        [Status::Success, Status::LocalProtection]
    );
}
