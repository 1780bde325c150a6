//! Any mix of requests has the effect of carrying them out one by one, whichever way each goes.

use adverb_verbs::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::rig::*;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Send,
    Write,
    WriteWithImmediate,
    Read,
    FetchAdd,
}

#[derive(Clone, Copy, Debug)]
struct Step {
    kind: Kind,
    local: usize,
    remote: usize,
    len: usize,
    /// Where its list is split in two, unless that is at its start.
    split: usize,
    /// Whether it, and all before it, finish before the next is posted.
    drain: bool,
    /// Whether its receive is posted after it.
    late: bool,
}

fn step() -> impl Strategy<Value = Step> {
    use Kind::*;
    let kind = prop::sample::select(&[Send, Write, WriteWithImmediate, Read, FetchAdd][..]);
    let len = prop_oneof![4 => 0..100usize, 3 => 0..20_000usize, 2 => 0..1_200_000usize];
    // Small ranges often overlap, so that their order shows.
    (kind, 0..256usize, 0..256usize, len, any::<(usize, bool, bool)>()).prop_map(
        |(kind, local, remote, len, (split, drain, late))| {
            let (remote, len) =
                if matches!(kind, FetchAdd) { (remote & !7, 8) } else { (remote, len) };
            Step {
                kind,
                local,
                remote,
                len,
                split: if split % 2 == 0 { 0 } else { split % (len + 1) },
                drain,
                late,
            }
        },
    )
}

fn pattern(seed: u32) -> Vec<u8> {
    (0..MEMORY as u32 / 2)
        .map(|index| ((index ^ seed).wrapping_mul(0x9e37_79b9) >> 24) as u8)
        .collect()
}

fn run(path: Path, steps: &[Step]) {
    let (a, b) = connected(QpType::Rc, path);
    let (mut near, mut far) = (pattern(1), pattern(0x5555));
    a.store(0, &near);
    b.store(0, &far);
    let (mut finished, mut expected_receives) = (0, Vec::new());
    for (id, &Step { kind, local, remote, len, split, drain, late }) in (0..).zip(steps) {
        let (ours, theirs) = (&mut near[local..][..len], &mut far[remote..][..len]);
        let operation = match kind {
            Kind::Send => Operation::Send,
            Kind::Write => Operation::Write(b.at(remote)),
            Kind::WriteWithImmediate => {
                Operation::WriteWithImmediate(b.at(remote), Immediate([1, 2, 3, 4]))
            }
            Kind::Read => Operation::Read(b.at(remote)),
            Kind::FetchAdd => Operation::FetchAdd { target: b.at(remote), add: id },
        };
        match kind {
            Kind::Read | Kind::FetchAdd => ours.copy_from_slice(theirs),
            _ => theirs.copy_from_slice(ours),
        }
        if let (Kind::FetchAdd, Some(word)) = (kind, theirs.first_chunk_mut()) {
            *word = u64::from_ne_bytes(*word).wrapping_add(id).to_ne_bytes();
        }
        let receives = matches!(kind, Kind::Send | Kind::WriteWithImmediate);
        let post_receive = || {
            b.post_receive(id, &[b.sge(remote, len - split), b.sge(remote + len - split, split)]);
        };
        if receives && !late {
            post_receive();
        }
        let sges =
            &[a.sge(local, split), a.sge(local + split, len - split)][usize::from(split == 0)..];
        // The fence keeps a request from overtaking the data of an earlier read.
        a.post_request(SendRequest {
            id,
            operation,
            flags: SendFlags::FENCE,
            sges,
            destination: Destination::Connected,
        });
        if receives && late {
            post_receive();
        }
        expected_receives.extend(receives.then_some((id, Status::Success, len as u32)));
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
        a.load(0, near.len()) == near && b.load(0, far.len()) == far,
        "the memory differs from the model's"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, max_shrink_iters: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn requests_take_effect_in_order(
        path in prop::sample::select(&PATHS[..]),
        steps in prop::collection::vec(step(), 1..DEPTH as usize),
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
