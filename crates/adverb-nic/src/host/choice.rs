//! Choosing how messages travel to a peer, by timing each way on real traffic.
//!
//! Which is fastest depends on the processor, on whether the two cores share a cache, and on the
//! program. The differences are two- or threefold, in any direction.

/// Amounts of traffic are bytes, but one message counts for at most this, so that each span below
/// holds several.
const HEAVIEST: u32 = 512 << 10;
/// The traffic that passes after a change before it is timed, and the traffic that is timed.
const SETTLING: u64 = 2 << 20;
const TRIAL: u64 = 4 << 20;
/// How long a winner reigns. The term doubles each time that it wins again.
const SHORTEST_TERM: u64 = 32 << 20;
const LONGEST_TERM: u64 = 1 << 30;

/// How the bytes of a message reach the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Through the ring and the caches.
    Cached,
    /// Through the ring and main memory.
    Streamed,
    Lent,
}

/// A choice among `N` ways.
pub struct Choice<const N: usize> {
    /// The first is in use, and between contests is the last winner.
    ways: [Way; N],
    phase: Phase,
    /// The traffic left in this phase.
    left: u64,
    term: u64,
    /// When this phase began, and its bytes so far.
    since: u64,
    bytes: u64,
    /// The rates of this contest so far.
    rates: [f64; N],
}

#[derive(Clone, Copy)]
enum Phase {
    Reign,
    /// These hold how many ways have had their trial.
    Settling(usize),
    Trial(usize),
}

impl<const N: usize> Choice<N> {
    pub fn new(ways: [Way; N]) -> Self {
        let (phase, left, term) = (Phase::Reign, SETTLING, SHORTEST_TERM);
        Self { ways, phase, left, term, since: 0, bytes: 0, rates: [0.0; N] }
    }

    #[inline]
    pub fn way(&self) -> Way {
        self.ways[0]
    }

    /// Counts a message that has just been sent.
    #[inline]
    pub fn count(&mut self, bytes: u32, clock: impl FnOnce() -> u64) {
        self.bytes += u64::from(bytes);
        self.left = self.left.saturating_sub(bytes.min(HEAVIEST).into());
        if self.left == 0 {
            self.end_phase(clock());
        }
    }

    /// The peer could not use `way`, which so loses a contest.
    pub fn refuse(&mut self, way: Way) {
        match self.phase {
            _ if self.way() != way => {}
            Phase::Reign => self.score(0, 0.0),
            Phase::Settling(tried) | Phase::Trial(tried) => self.score(tried, 0.0),
        }
    }

    #[cold]
    fn end_phase(&mut self, now: u64) {
        let rate = self.bytes as f64 / (now - self.since) as f64;
        (self.since, self.bytes) = (now, 0);
        match self.phase {
            Phase::Reign => (self.phase, self.left) = (Phase::Trial(0), TRIAL),
            Phase::Settling(tried) => (self.phase, self.left) = (Phase::Trial(tried), TRIAL),
            Phase::Trial(tried) => self.score(tried, rate),
        }
    }

    /// Ends a trial, and with the last one the contest.
    fn score(&mut self, tried: usize, rate: f64) {
        self.rates[tried] = rate;
        self.ways.rotate_left(1);
        if tried + 1 < N {
            (self.phase, self.left) = (Phase::Settling(tried + 1), SETTLING);
            return;
        }
        let faster = |best: usize, way| if self.rates[way] > self.rates[best] { way } else { best };
        let winner = (1..N).fold(0, faster);
        self.ways.rotate_left(winner);
        self.term = if winner == 0 { LONGEST_TERM.min(2 * self.term) } else { SHORTEST_TERM };
        (self.phase, self.left) = (Phase::Reign, self.term);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nearly_all_traffic_goes_the_fastest_way_even_when_that_changes() {
        for size in [64 << 10, 8 << 20] {
            let (mut choice, mut now) = (Choice::new([Way::Lent, Way::Cached, Way::Streamed]), 0);
            for fastest in [Way::Lent, Way::Streamed, Way::Cached, Way::Lent] {
                let messages = (32 << 30) / u64::from(HEAVIEST.min(size));
                let right = (0..messages).filter(|_| {
                    let right = choice.way() == fastest;
                    now += u64::from(size) / if right { 30 } else { 20 };
                    choice.count(size, || now);
                    right
                });
                assert!(right.count() as u64 > messages * 95 / 100);
            }
        }
    }

    #[test]
    fn a_way_that_is_always_refused_leaves_the_others_their_contest() {
        let (mut choice, mut now) = (Choice::new([Way::Lent, Way::Cached, Way::Streamed]), 0);
        let right = (0..10_000).filter(|_| {
            choice.refuse(Way::Lent);
            let right = choice.way() == Way::Streamed;
            now += if right { 20 } else { 30 };
            choice.count(HEAVIEST, || now);
            right
        });
        assert!(right.count() > 9_500);
    }
}
