//! Pauses before polls that follow a vain one.
//!
//! On some processors, a thread that keeps reading a CQE delays the device's write to it.

use std::hint;

/// When a completion queue's polls wait, and for how long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stall {
    rule: Rule,
    /// When the latest poll ended, if it found less than it asked for.
    since: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// It reads the cycle counter so many times.
    Fixed { readings: u32 },
    /// It waits until so many `cycles` have passed. That grows while polls find only a few
    /// completions, and otherwise shrinks.
    Adaptive { cycles: u32, least: u32, most: u32, growth: u32, decay: u32 },
}

impl Stall {
    pub fn new(rule: Rule) -> Self {
        Self { rule, since: None }
    }

    pub fn wait(&self) {
        match (self.since, self.rule) {
            (None, _) => {}
            (Some(_), Rule::Fixed { readings }) => {
                (0..readings).for_each(|_| _ = hint::black_box(cycle_count()));
            }
            (Some(since), Rule::Adaptive { cycles, .. }) => {
                while cycle_count().is_some_and(|now| now.wrapping_sub(since) < cycles.into()) {
                    hint::spin_loop();
                }
            }
        }
    }

    pub fn note_poll(&mut self, count: usize, limit: usize) {
        self.since = (count < limit).then(|| cycle_count().unwrap_or(0));
        if let Rule::Adaptive { cycles, least, most, growth, decay } = &mut self.rule {
            *cycles = match (1..limit).contains(&count) {
                true => cycles.saturating_add(*growth).min(*most),
                false => cycles.saturating_sub(*decay).max(*least),
            };
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn cycle_count() -> Option<u64> {
    // SAFETY: every such processor has the instruction.
    Some(unsafe { std::arch::x86_64::_rdtsc() })
}

/// Only x86 processors need the pauses.
#[cfg(not(target_arch = "x86_64"))]
fn cycle_count() -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_follows_a_short_poll_and_grows_while_polls_find_a_few() {
        let rule = |cycles| Rule::Adaptive { cycles, least: 60, most: 200, growth: 100, decay: 10 };
        let mut stall = Stall::new(rule(60));
        for (count, cycles) in [(0, 60), (1, 160), (3, 200), (0, 190), (4, 180)] {
            stall.note_poll(count, 4);
            assert_eq!((stall.rule, stall.since.is_some()), (rule(cycles), count < 4));
            stall.wait();
            let waited = cycle_count().zip(stall.since).map(|(now, since)| now - since);
            assert!(waited.is_none_or(|waited| waited >= cycles.into()));
        }
    }
}
