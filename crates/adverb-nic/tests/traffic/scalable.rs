//! Scalable reliable datagrams: each is carried out once or fails alone.

use std::time::{Duration, Instant};

use adverb_verbs::*;

use crate::rig::*;

/// Two ready ends, and the way from the first to the second.
fn pair(rnr_retry: u8) -> (End, End, Destination) {
    let (a, b) = ends(QpType::Srd, Path::Called);
    for end in [&a, &b] {
        let attributes = QpAttributes { rnr_retry, ..end.attributes(end) };
        let steps = [
            (QpState::Init, QpMask::PKEY_INDEX | QpMask::PORT | QpMask::QKEY),
            (QpState::Rtr, QpMask::empty()),
            (QpState::Rts, QpMask::SQ_PSN | QpMask::RNR_RETRY),
        ];
        for (state, mask) in steps {
            end.qp.modify(&QpAttributes { state, ..attributes }, mask | QpMask::STATE).unwrap();
        }
    }
    let QpAttributes { path, peer, qkey, .. } = a.attributes(&b);
    let ah = a.context.create_ah(a.pd, &path).unwrap();
    (a, b, Destination::Datagram { ah, qp: peer, qkey })
}

fn post(from: &End, id: u64, operation: Operation, sge: Sge, destination: Destination) {
    from.post_request(SendRequest {
        id,
        operation,
        flags: SendFlags::empty(),
        sges: &[sge],
        destination,
    });
}

#[test]
fn a_failure_costs_one_request_and_repeats_none() {
    let (a, b, to_b) = pair(RNR_RETRY_FOREVER);
    let Destination::Datagram { ah, qp, qkey } = to_b else { unreachable!() };
    let (good, unknown) = (a.sge(0, 8), Sge { key: Key(1), ..a.sge(0, 8) });
    let faults = [
        (
            Operation::Send,
            good,
            Destination::Datagram { ah, qp: QpNumber(qp.0 ^ 1), qkey },
            Status::RemoteInvalidRdRequest,
        ),
        (
            Operation::Send,
            good,
            Destination::Datagram { ah, qp: QpNumber(2), qkey },
            Status::RemoteInvalidRdRequest,
        ),
        (
            Operation::Send,
            good,
            Destination::Datagram { ah, qp, qkey: QKey(8) },
            Status::RemoteInvalidRdRequest,
        ),
        (Operation::Send, unknown, to_b, Status::LocalProtection),
        (Operation::Send, a.sge(0, 10_000), to_b, Status::LocalLength),
        (Operation::Write(b.at(MEMORY - 7)), a.sge(0, 100_000), to_b, Status::RemoteAccess),
        (Operation::Read(b.at(MEMORY - 7)), good, to_b, Status::RemoteAccess),
        (Operation::Read(b.at(0)), unknown, to_b, Status::LocalProtection),
    ];
    (0..DEPTH).for_each(|_| b.post_receive(0, &[b.sge(0, 8)]));
    for (id, &(operation, sge, destination, _)) in (0..).zip(&faults) {
        post(&a, 0, operation, sge, destination);
        post(&a, 0, Operation::SendWithImmediate(Immediate([id; 4])), good, to_b);
    }
    for (id, (.., status)) in (0..).zip(faults) {
        assert_eq!([next(&*a.sends).status, next(&*a.sends).status], [status, Status::Success]);
        let received = next(&*b.receives);
        assert_eq!(
            (received.immediate(), received.source_qp),
            (Some(Immediate([id; 4])), a.qp.number())
        );
    }
    assert_eq!(poll(&*b.receives), None);
    assert_eq!([&a, &b].map(|end| end.qp.query().unwrap().state), [QpState::Rts; 2]);
}

#[test]
fn a_send_waits_for_a_receive_as_often_as_it_may() {
    let (a, _b, to_b) = pair(1);
    post(&a, 0, Operation::Send, a.sge(0, 8), to_b);
    assert_eq!(next(&*a.sends).status, Status::RnrRetryExceeded);

    let (a, b, to_b) = pair(RNR_RETRY_FOREVER);
    (1..=20).for_each(|length| post(&a, 0, Operation::Send, a.sge(0, length * 400), to_b));
    for length in 1..=20 {
        b.post_receive(0, &[b.sge(0, 8000)]);
        assert_eq!(next(&*b.receives).length, length * 400);
        assert_eq!(next(&*a.sends).status, Status::Success);
    }
}

#[test]
fn a_short_receive_fails_alone() {
    let (a, b, to_b) = pair(RNR_RETRY_FOREVER);
    for room in [7, 8] {
        b.post_receive(0, &[b.sge(0, room)]);
        post(&a, 0, Operation::Send, a.sge(0, 8), to_b);
    }
    let statuses = [&a.sends, &a.sends, &b.receives, &b.receives].map(|cq| next(&**cq).status);
    assert_eq!(
        statuses,
        [Status::RemoteInvalidRequest, Status::Success, Status::LocalLength, Status::Success]
    );
}

#[test]
fn long_writes_and_reads_arrive_whole() {
    let (a, b, to_b) = pair(RNR_RETRY_FOREVER);
    let bytes = Vec::from_iter((0..1_000_003u32).map(|at| (at % 251) as u8));
    a.store(0, &bytes);
    // The receive comes late, so the write is rejected at its last piece and sent again.
    post(
        &a,
        1,
        Operation::WriteWithImmediate(b.at(5), Immediate([1; 4])),
        a.sge(0, bytes.len()),
        to_b,
    );
    post(&a, 2, Operation::Read(b.at(5)), a.sge(2 << 20, bytes.len()), to_b);
    std::thread::sleep(Duration::from_millis(20));
    b.post_receive(0, &[]);
    assert_eq!(next(&*b.receives).length as usize, bytes.len());
    assert_eq!(
        [(); 2].map(|()| next(&*a.sends)).map(|done| (done.id, done.status)),
        [(1, Status::Success), (2, Status::Success)]
    );
    assert!(a.load(2 << 20, bytes.len()) == bytes);
}

#[test]
fn a_lone_write_skips_the_ring_only_while_the_responder_would_take_it() {
    let (a, b, to_b) = pair(RNR_RETRY_FOREVER);
    let Destination::Datagram { ah, qp, .. } = to_b else { unreachable!() };
    // Returns whether it landed within the post, and its status.
    let write = |value: u64, destination| {
        a.store(0, &value.to_ne_bytes());
        post(&a, 0, Operation::Write(b.at(0)), a.sge(0, 8), destination);
        (b.load(0, 8) == value.to_ne_bytes(), next(&*a.sends).status)
    };
    let start = Instant::now();
    while !(1..=1000).all(|value| write(value, to_b) == (true, Status::Success)) {
        assert!(start.elapsed() < Duration::from_secs(30), "writes keep going by the ring");
    }
    let refused = (false, Status::RemoteInvalidRdRequest);
    assert_eq!(write(0, Destination::Datagram { ah, qp, qkey: QKey(8) }), refused);
    let failed = QpAttributes { state: QpState::Error, ..Default::default() };
    b.qp.modify(&failed, QpMask::STATE).unwrap();
    assert_eq!(write(0, to_b), refused);
}
