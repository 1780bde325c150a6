//! When to ask again, and when to give up.
//!
//! Programs choose timeouts of tens of milliseconds, for networks that seldom lose a packet. So
//! tries follow the measured round trip (RFC 6298), and the limits of verbs apply as a length of
//! time: `retry_cnt` + 1 timeouts without progress.

use adverb_verbs::QpAttributes;

/// In nanoseconds, like the rest. A peer that is a process is often this late.
const SHORTEST: u64 = 2_000_000;
/// The longest between tries, if the timeout is longer or infinite.
const LONGEST: u64 = 1_000_000_000;

#[derive(Default)]
pub struct Timer {
    round_trip: u64,
    deviation: u64,
    /// The packet that is being timed, and when it went.
    sample: Option<(u64, u64)>,
    /// When the peer was last heard to make progress, or the wait began.
    since: u64,
    tried_at: u64,
    tries: u32,
}

impl Timer {
    pub fn round_trip(&self) -> u64 {
        self.round_trip
    }

    pub fn restart(&mut self, now: u64) {
        (self.since, self.tried_at, self.tries) = (now, now, 0);
    }

    /// A packet that will be answered has gone for the first time.
    pub fn sent(&mut self, packet: u64, now: u64) {
        self.sample.get_or_insert((packet, now));
    }

    /// Packets go again, so an answer could be to either copy.
    pub fn forget_sample(&mut self) {
        self.sample = None;
    }

    /// The packets before `end` have been acknowledged.
    pub fn acknowledged(&mut self, end: u64, now: u64) {
        self.restart(now);
        if let Some((_, sent_at)) = self.sample.take_if(|(packet, _)| *packet < end) {
            let measured = now.saturating_sub(sent_at);
            let smoothed = if self.round_trip == 0 { measured } else { self.round_trip };
            self.deviation = (3 * self.deviation + smoothed.abs_diff(measured)) / 4;
            self.round_trip = (7 * smoothed + measured) / 8;
        }
    }

    pub fn deadline(&self, attributes: &QpAttributes) -> u64 {
        let first = SHORTEST.max(2 * self.round_trip + 4 * self.deviation).min(LONGEST);
        let longest = timeout(attributes).unwrap_or(LONGEST).min(LONGEST);
        self.tried_at + longest.min(first << self.tries.min(16))
    }

    /// Counts a try, or returns false if there have been enough.
    pub fn try_again(&mut self, attributes: &QpAttributes, now: u64) -> bool {
        let retries = u32::from(attributes.retry_count);
        let limit = timeout(attributes).map_or(u64::MAX, |each| u64::from(retries + 1) * each);
        let exhausted = self.tries >= retries && now - self.since >= limit;
        (self.tried_at, self.tries) = (now, self.tries.saturating_add(1));
        !exhausted
    }
}

fn timeout(attributes: &QpAttributes) -> Option<u64> {
    attributes.ack_timeout().map(|timeout| timeout.as_nanos() as u64)
}
