//! Any mix of requests has the effect of carrying them out one by one, whichever way each goes.

use adverb_verbs::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::rig::*;
use crate::steps::{Model, REACH, Step, step};

/// Each step comes with whether its receive is posted after it.
fn run(path: Path, steps: &[(Step, bool)]) {
    let ((a, b), mut model) = (connected(QpType::Rc, path), Model::new());
    a.store(0, &model.near);
    b.store(0, &model.far);
    let (mut finished, mut expected_receives) = (0, Vec::new());
    for (id, &(step @ Step { remote, len, split, drain, .. }, late)) in (0..).zip(steps) {
        let sges = [b.sge(remote, len - split), b.sge(remote + len - split, split)];
        if step.takes_receive() && !late {
            b.post_receive(id, &sges);
        }
        model.post(&a, b.region.rkey, id, &step);
        if step.takes_receive() && late {
            b.post_receive(id, &sges);
        }
        expected_receives.extend(step.takes_receive().then_some((id, Status::Success, len as u32)));
        while finished <= id && (drain || id + 1 == steps.len() as u64) {
            let completion = next(&*a.sends);
            assert_eq!((completion.id, completion.status), (finished, Status::Success));
            finished += 1;
        }
    }
    for expected in expected_receives {
        let completion = next(&*b.receives);
        assert_eq!((completion.id, completion.status, completion.length), expected);
    }
    assert!(
        a.load(0, REACH) == model.near && b.load(0, REACH) == model.far,
        "the memory differs from the model's"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, max_shrink_iters: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn requests_take_effect_in_order(
        path in prop::sample::select(&PATHS[..]),
        steps in prop::collection::vec((step(25), any::<bool>()), 1..DEPTH as usize),
    ) {
        run(path, &steps);
    }
}

#[test]
fn requests_behind_a_long_read_complete_after_it() {
    let (a, b) = connected(QpType::Rc, Path::Ring);
    for id in 0..u64::from(DEPTH) {
        match id % 4 {
            0 | 1 => a.post(id, Operation::Read(b.at(0)), &[a.sge(0, 1 << 20)]),
            _ => a.post(id, Operation::Write(b.at(2 << 20)), &[a.sge(2 << 20, 8)]),
        }
    }
    for id in 0..u64::from(DEPTH) {
        let completion = next(&*a.sends);
        assert_eq!((completion.id, completion.status), (id, Status::Success));
    }
}

#[test]
fn a_receiver_that_is_behind_loses_no_datagram() {
    let (a, b) = connected(QpType::Ud, Path::Ring);
    let ah = a.context.create_ah(a.pd, &a.attributes(&b).path).unwrap();
    let destination = Destination::Datagram { ah, qp: b.qp.number(), qkey: QKey(7) };
    b.post_receive(0, &[b.sge(0, 48)]);
    for id in 0..200u8 {
        let operation = Operation::SendWithImmediate(Immediate([id; 4]));
        a.post_request(SendRequest {
            id: 0,
            operation,
            flags: SendFlags::empty(),
            sges: &[a.sge(0, 8)],
            destination,
        });
        assert_eq!(next(&*a.sends).status, Status::Success);
        if id == 0 {
            (1..u64::from(DEPTH)).for_each(|id| b.post_receive(id, &[b.sge(0, 48)]));
        }
    }
    drop(a);
    for id in 0..200u8 {
        assert_eq!(next(&*b.receives).immediate(), Some(Immediate([id; 4])));
        b.post_receive(0, &[b.sge(0, 48)]);
    }
}
