//! Random requests from several threads, to peers that are stopped, fork, release their
//! registered memory, exec and are killed. The peers are on one port, then on several devices,
//! and then on another host.
//!
//! Each round has a peer of its own, and ends in its death. `scripts/soak` runs many more.

mod peer;
mod releases;
#[expect(dead_code, reason = "it needs only part of the rig")]
#[path = "../traffic/rig.rs"]
mod rig;
mod site;
#[expect(dead_code, reason = "every receive here is posted ahead")]
#[path = "../traffic/steps.rs"]
mod steps;

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use adverb_verbs::*;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use rustix::process::{Pid, Signal, kill_process};

use self::peer::{Order, Peer};
use self::rig::{DEPTH, End, next, poll};
use self::site::{DISTANCES, Distance, Site};
use self::steps::{Kind, Model, REACH, Step, step};

const THREADS: usize = 3;
const BATCHES: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Upset {
    None,
    Stop,
    Fork,
    /// The peer releases some of its registered memory.
    Release,
    /// This process protects its own for a while.
    Protect,
    Kill,
    Exec,
}

struct Round {
    peer: Peer,
    end: End,
    model: Model,
    posted: u64,
    completed: u64,
    /// The status of the last completion.
    status: Status,
}

impl Round {
    /// Runs `steps`, upsetting the peer after `delay` microseconds.
    fn run(&mut self, steps: &[Step], upset: Upset, delay: u64) {
        let Self { peer, end, model, posted, completed, status } = self;
        let signal = |signal| kill_process(Pid::from_child(&peer.process), signal).unwrap();
        let memory = end.address()..end.address() + REACH;
        let mortal = matches!(upset, Upset::Kill | Upset::Exec);
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_micros(delay));
                match upset {
                    Upset::None => {}
                    Upset::Stop => {
                        signal(Signal::STOP);
                        thread::sleep(Duration::from_millis(8));
                        signal(Signal::CONT);
                    }
                    Upset::Fork => peer.order(Order::Fork),
                    Upset::Release => peer.order(Order::Release),
                    Upset::Protect => releases::while_protected(memory, || {
                        thread::sleep(Duration::from_micros(delay));
                    }),
                    Upset::Kill => signal(Signal::KILL),
                    Upset::Exec => peer.order(Order::Exec),
                }
            });
            for (index, step) in steps.iter().enumerate() {
                let remote = if step.kind == Kind::Send { 0 } else { step.remote };
                model.post(end, peer.key, *posted, &Step { remote, ..*step });
                *posted += 1;
                while completed != posted
                    && (step.drain && index % 4 == 0 || index + 1 == steps.len())
                {
                    let completion = next(&*end.sends);
                    let expected = match (*status, completion.status) {
                        (Status::Success, Status::RetryExceeded) if mortal => Status::RetryExceeded,
                        (Status::Success, _) => Status::Success,
                        _ => Status::Flushed,
                    };
                    assert_eq!(
                        (completion.id, completion.status),
                        (*completed, expected),
                        "{:?}",
                        end.qp.failure()
                    );
                    (*completed, *status) = (*completed + 1, expected);
                }
            }
        });
        assert_eq!(poll(&*end.sends), None);
        assert!(
            *status != Status::Success || end.load(0, REACH) == model.near,
            "a byte is corrupt"
        );
    }
}

/// Returns how many requests completed.
fn round(directory: &Path, distance: Distance, seed: usize) -> u64 {
    let mut runner = TestRunner::new(ProptestConfig {
        rng_seed: RngSeed::Fixed(seed as u64),
        ..Default::default()
    });
    // Released memory has no direct access, so half the rounds keep theirs.
    let [release, protect] =
        if seed % 4 < 2 { [Upset::None; 2] } else { [Upset::Release, Upset::Protect] };
    let upset = prop_oneof![
        4 => Just(Upset::None),
        1 => Just(Upset::Stop),
        1 => Just(Upset::Fork),
        3 => Just(release),
        1 => Just(protect),
    ];
    let batch = (prop::collection::vec(step(2), 32..=DEPTH as usize), upset, 0..400u64);
    let mut draw = || batch.new_tree(&mut runner).unwrap().current();
    let (peer, end) = Peer::start(directory, distance, seed);
    let mut round =
        Round { peer, end, model: Model::new(), posted: 0, completed: 0, status: Status::Success };
    round.end.store(0, &round.model.near);
    for _ in 0..BATCHES {
        let (steps, upset, delay) = draw();
        round.run(&steps, upset, delay);
    }
    let everything =
        Step { kind: Kind::Read, local: 0, remote: 0, len: REACH, split: 0, drain: true };
    round.run(&[everything], release, 0);
    let (upset, start) =
        (if seed.is_multiple_of(7) { Upset::Exec } else { Upset::Kill }, Instant::now());
    while round.status == Status::Success {
        assert!(start.elapsed() < Duration::from_secs(60), "the peer's death went unnoticed");
        let (steps, _, delay) = draw();
        round.run(&steps, upset, delay);
    }
    round.peer.process.kill().unwrap();
    assert_eq!(round.peer.process.wait().unwrap().signal(), Some(libc::SIGKILL));
    round.completed
}

/// This process's descriptors, and its mappings of shared memory.
fn holdings() -> (usize, usize) {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    (fs::read_dir("/proc/self/fd").unwrap().count(), maps.matches("/memfd:").count())
}

#[test]
fn nothing_is_corrupt_lost_doubled_or_leaked() {
    site::make_hosts();
    adverb_pin::watch();
    peer::serve_if_asked();
    let rounds = env::var("ADVERB_SOAK_ROUNDS").map_or(12, |rounds| rounds.parse().unwrap());
    for distance in DISTANCES {
        // There it takes seconds to notice a death.
        soak(distance, if distance == Distance::Hosts { rounds / 4 } else { rounds });
    }
}

fn soak(distance: Distance, rounds: usize) {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    // They keep each device alive from round to round.
    let resident = |seed| Site::pair(distance, seed)[0].config(directory);
    let _residents = [0, 1, 2].map(|seed| End::new(resident(seed), QpType::Rc, rig::Path::Called));
    let before = holdings();
    let share = |first| {
        let seeds = (first..rounds).step_by(THREADS);
        move || seeds.map(|seed| round(directory, distance, seed)).sum::<u64>()
    };
    let requests: u64 = thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|first| scope.spawn(share(first))));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    let start = Instant::now();
    while holdings() != before && start.elapsed() < Duration::from_secs(30) {
        thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(holdings(), before);
    // A killed process leaves its socket to the next that takes its seat.
    let sockets = fs::read_dir(resident(0).fabric)
        .unwrap()
        .filter(|entry| entry.as_ref().unwrap().file_name().to_string_lossy().starts_with("seat"));
    assert!(sockets.count() <= 1 + 2 * THREADS);
    println!("{distance:?}: {requests} requests, {rounds} deaths");
}
