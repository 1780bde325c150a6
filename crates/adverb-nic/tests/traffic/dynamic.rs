//! DC: many initiators share a target, and a failure costs only the one that caused it.

use adverb_verbs::provider::{QueuePair, SharedReceiveQueue};
use adverb_verbs::*;

use crate::rig::*;

const KEY: DcKey = DcKey::from_value(0xfeed_0000_0000_beef);

/// A DCT with an SRQ of its own.
struct Target {
    dct: Box<dyn QueuePair>,
    srq: Box<dyn SharedReceiveQueue>,
}

impl Target {
    fn new(end: &End, access: Access) -> Self {
        let spec = SrqSpec { token: Token(0), pd: end.pd, max_wr: DEPTH, max_sge: 2, xrc: None };
        let srq = end.context.create_srq(&spec).unwrap();
        let spec = qp_spec(QpType::Dct, end.pd, &*end.receives, &*end.receives);
        let dct =
            end.context.create_qp(&QpSpec { srq: Some(srq.id()), dc_key: KEY, ..spec }).unwrap();
        advance(&*dct, QpType::Dct, access, &[QpState::Reset, QpState::Init, QpState::Rtr]);
        Self { dct, srq }
    }

    fn receive(&self, id: u64, sges: &[Sge]) {
        // SAFETY: no reference to the region's memory exists.
        unsafe { self.srq.post(&[RecvRequest { id, sges }], Batch::Whole) }.unwrap();
    }

    fn as_seen_by(&self, end: &End, key: DcKey) -> Destination {
        let ah = end.context.create_ah(end.pd, &end.attributes(end).path).unwrap();
        Destination::Dynamic { ah, dct: self.dct.number(), key }
    }
}

fn advance(qp: &dyn QueuePair, kind: QpType, access: Access, states: &[QpState]) {
    let attributes =
        QpAttributes { access, timeout: 1, retry_count: 0, ..End::attributes_toward(QpNumber(0)) };
    for &[from, state] in states.array_windows() {
        let mask = Transition::between(kind, from, state).unwrap().required | QpMask::STATE;
        qp.modify(&QpAttributes { state, ..attributes }, mask).unwrap();
    }
}

fn initiator(end: &End) -> Box<dyn QueuePair> {
    let dci =
        end.context.create_qp(&qp_spec(QpType::Dci, end.pd, &*end.sends, &*end.sends)).unwrap();
    let states = [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts];
    advance(&*dci, QpType::Dci, Access::empty(), &states);
    dci
}

fn post(dci: &dyn QueuePair, operation: Operation, sges: &[Sge], destination: Destination) {
    let request = SendRequest { id: 0, operation, flags: SendFlags::empty(), sges, destination };
    // SAFETY: it is not inline, and no reference to the region's memory exists.
    unsafe { dci.post_send(&[request], Batch::Whole) }.unwrap();
}

/// Each message is longer than a ring, so the pieces of the two alternate.
#[test]
fn long_sends_from_several_initiators_each_get_a_receive() {
    const LENGTH: usize = 1 << 20;
    for path in PATHS {
        let (a, b) = ends(QpType::Dci, path);
        let (target, dcis) = (Target::new(&b, Access::empty()), [initiator(&a), initiator(&a)]);
        for (n, dci) in dcis.iter().enumerate() {
            a.store(n * LENGTH, &vec![dci.number().0 as u8; LENGTH]);
            target.receive(n as u64, &[b.sge(n * LENGTH, LENGTH)]);
        }
        for (n, dci) in dcis.iter().enumerate() {
            post(&**dci, Operation::Send, &[a.sge(n * LENGTH, LENGTH)], target.as_seen_by(&a, KEY));
        }
        assert_eq!([(); 2].map(|()| next(&*a.sends).status), [Status::Success; 2]);
        for received in [(); 2].map(|()| next(&*b.receives)) {
            assert_eq!((received.qp, received.source_lid), (target.dct.number(), Lid(1)));
            let bytes = b.load(received.id as usize * LENGTH, received.length as usize);
            assert!(bytes == vec![received.source_qp.0 as u8; LENGTH], "{path:?}");
        }
    }
}

#[test]
fn an_initiator_keeps_its_order_across_targets() {
    let (a, b) = ends(QpType::Dci, Path::Called);
    let (dci, targets) = (initiator(&a), [(); 2].map(|()| Target::new(&b, Access::REMOTE)));
    let [first, second] = targets.each_ref().map(|target| target.as_seen_by(&a, KEY));
    a.store(0, &5u64.to_ne_bytes());
    // The send has no receive yet, and nothing may pass it.
    post(&*dci, Operation::Send, &[], first);
    post(&*dci, Operation::Write(b.at(0)), &[a.sge(0, 8)], second);
    post(&*dci, Operation::FetchAdd { target: b.at(0), add: 2 }, &[a.sge(8, 8)], first);
    post(&*dci, Operation::Read(b.at(0)), &[a.sge(16, 8)], second);
    assert!(poll(&*b.receives).is_none() && poll(&*a.sends).is_none());
    assert_eq!(b.load(0, 8), [0; 8]);
    targets[0].receive(0, &[]);
    assert_eq!([(); 4].map(|()| next(&*a.sends).status), [Status::Success; 4]);
    assert_eq!(a.load(8, 16), [5u64.to_ne_bytes(), 7u64.to_ne_bytes()].concat());
}

#[test]
fn a_failure_ends_its_initiator_and_spares_the_target() {
    let (a, b) = ends(QpType::Dci, Path::Called);
    let target = Target::new(&b, Access::REMOTE_WRITE);
    let (right, wrong) =
        (target.as_seen_by(&a, KEY), target.as_seen_by(&a, DcKey::from_value(0xbeef)));
    let Destination::Dynamic { ah, key, .. } = right else { unreachable!() };
    let no_dct = Destination::Dynamic { ah, dct: b.qp.number(), key };
    let write = Operation::Write(b.at(0));
    target.receive(0, &[b.sge(0, 4)]);
    for (operation, destination, status, reason) in [
        (write, wrong, Status::RetryExceeded, "is a DCT whose key is not 0xbeef"),
        (write, no_dct, Status::RetryExceeded, "is of another transport, DCI"),
        (
            Operation::Read(b.at(0)),
            right,
            Status::RemoteInvalidRequest,
            "lack IBV_ACCESS_REMOTE_READ",
        ),
        (Operation::Write(b.at(MEMORY - 7)), right, Status::RemoteAccess, "refused it"),
        (Operation::Send, right, Status::RemoteInvalidRequest, "the receive has room for 4"),
    ] {
        let dci = initiator(&a);
        a.store(0, &[1; 8]);
        post(&*dci, operation, &[a.sge(0, 8)], destination);
        post(&*dci, write, &[a.sge(0, 8)], right);
        assert_eq!([(); 2].map(|()| next(&*a.sends).status), [status, Status::Flushed]);
        let failure = dci.failure().unwrap();
        assert!(failure.reason.contains(reason), "{failure}");
        assert_eq!(b.load(0, 8), [0; 8]);
    }
    assert_eq!(next(&*b.receives).status, Status::LocalLength);
    post(&*initiator(&a), write, &[a.sge(0, 8)], right);
    assert_eq!((next(&*a.sends).status, b.load(0, 8)), (Status::Success, vec![1; 8]));
    assert!(b.context.events().try_next().unwrap().is_none());
}

#[test]
fn the_receive_of_an_abandoned_send_serves_the_next() {
    let (a, b) = ends(QpType::Dci, Path::Ring);
    let (target, dci) = (Target::new(&b, Access::empty()), initiator(&a));
    let destination = target.as_seen_by(&a, KEY);
    target.receive(1, &[b.sge(0, 4), b.sge(8, 200_000)]);
    target.receive(2, &[b.sge(0, 8)]);
    let sges = [a.sge(0, 100_000), Sge { key: Key(1), ..a.sge(0, 8) }];
    post(&*dci, Operation::Send, &sges, destination);
    assert_eq!(next(&*a.sends).status, Status::LocalProtection);
    let states = [QpState::Error, QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts];
    advance(&*dci, QpType::Dci, Access::empty(), &states);
    a.store(0, b"12345678");
    post(&*dci, Operation::Send, &[a.sge(0, 8)], destination);
    assert_eq!(next(&*b.receives).id, 1);
    assert_eq!([b.load(0, 4), b.load(8, 4)].concat(), b"12345678");
}
