//! Every family's model, under a driver whose commands and WQEs are damaged on their way.
//!
//! `FUZZ_SEEDS` says how many seeds each test tries on each family.

mod commands;
mod devx;
mod program;
mod tap;
mod wqes;

use std::ops::Range;
use std::sync::Once;

use adverb_families::Nic;
use adverb_families::model::Modelled;
use adverb_nic::{Config, Link};
use tempfile::TempDir;

struct Dice(fastrand::Rng);

impl Dice {
    fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    fn below(&mut self, bound: usize) -> usize {
        self.0.usize(..bound)
    }

    /// Another value for a byte: a near one, an extreme, or any.
    fn spoil(&mut self, byte: u8) -> u8 {
        match self.below(6) {
            0 | 1 => byte ^ 1 << self.below(8),
            2 => byte.wrapping_add(1),
            3 => 0,
            4 => u8::MAX,
            _ => self.below(256) as u8,
        }
    }
}

fn seeds() -> Range<u64> {
    0..std::env::var("FUZZ_SEEDS").map_or(60, |count| count.parse().expect("FUZZ_SEEDS is a count"))
}

fn for_each_model(test: impl Fn(&dyn Modelled)) {
    // A panic on a model's own thread would otherwise go unseen.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        std::panic::set_hook(Box::new(|panic| {
            let report = format!("{panic}\n{}\n", std::backtrace::Backtrace::capture());
            let _ = std::io::Write::write_all(&mut std::io::stderr(), report.as_bytes());
            std::process::exit(1);
        }));
    });
    let directory = TempDir::new().unwrap();
    let fabric = directory.path().join("fabric");
    let config = Config { fabric, link: Link::Roce, ..Config::default() };
    for model in Nic::WORDS.iter().filter_map(|word| word.parse::<Nic>().unwrap().model(&config)) {
        test(&*model);
    }
}
