//! Choosing between the ring and loans for long messages, by timing both.
//!
//! Which is faster depends on the processor, on whether the two cores share a cache, and on the
//! program. The difference is two- or threefold, either way.

/// Amounts of traffic are bytes, but one message counts for at most this, so that each span below
/// holds several.
const HEAVIEST: u32 = 512 << 10;
/// The traffic that passes after a change before it is timed, and the traffic that is timed.
const SETTLING: u64 = 3 << 20;
const TRIAL: u64 = 4 << 20;
/// How long a winner reigns. The term doubles each time that it wins again.
const SHORTEST_TERM: u64 = 32 << 20;
const LONGEST_TERM: u64 = 1 << 30;

pub struct Choice {
    lending: bool,
    phase: Phase,
    /// The traffic left in this phase.
    left: u64,
    term: u64,
    /// When this phase began, and its bytes so far.
    since: u64,
    bytes: u64,
}

#[derive(Clone, Copy)]
enum Phase {
    Reign,
    Defence,
    /// The other way has its turn. These hold the rate to beat.
    Settling(f64),
    Challenge(f64),
}

impl Choice {
    pub fn new() -> Self {
        Self {
            lending: true,
            phase: Phase::Reign,
            left: SETTLING,
            term: SHORTEST_TERM,
            since: 0,
            bytes: 0,
        }
    }

    pub fn is_lending(&self) -> bool {
        self.lending
    }

    /// Counts a message that has just been sent.
    pub fn count(&mut self, bytes: u32, clock: impl FnOnce() -> u64) {
        self.bytes += u64::from(bytes);
        self.left = self.left.saturating_sub(bytes.min(HEAVIEST).into());
        if self.left != 0 {
            return;
        }
        let now = clock();
        let rate = self.bytes as f64 / (now - self.since) as f64;
        (self.since, self.bytes) = (now, 0);
        match self.phase {
            Phase::Reign => (self.phase, self.left) = (Phase::Defence, TRIAL),
            Phase::Defence => {
                (self.phase, self.left, self.lending) =
                    (Phase::Settling(rate), SETTLING, !self.lending);
            }
            Phase::Settling(best) => (self.phase, self.left) = (Phase::Challenge(best), TRIAL),
            Phase::Challenge(best) if rate > best => self.crown(self.lending, SHORTEST_TERM),
            Phase::Challenge(_) => self.crown(!self.lending, 2 * self.term),
        }
    }

    /// The peer could not use a loan.
    pub fn refuse(&mut self) {
        if self.lending {
            self.crown(false, 2 * self.term);
        }
    }

    fn crown(&mut self, lending: bool, term: u64) {
        (self.lending, self.phase, self.term) = (lending, Phase::Reign, term.min(LONGEST_TERM));
        self.left = self.term;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nearly_all_traffic_goes_the_faster_way_even_when_that_changes() {
        for size in [64 << 10, 8 << 20] {
            let (mut choice, mut now) = (Choice::new(), 0);
            for faster in [true, false, true] {
                let messages = (32 << 30) / u64::from(HEAVIEST.min(size));
                let right = (0..messages).filter(|_| {
                    let right = choice.is_lending() == faster;
                    now += u64::from(size) / if right { 30 } else { 20 };
                    choice.count(size, || now);
                    right
                });
                assert!(right.count() as u64 > messages * 95 / 100);
            }
        }
    }
}
