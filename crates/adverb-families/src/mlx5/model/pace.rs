//! A send queue's rate limit.

use std::time::{Duration, Instant};

/// How much unused time a queue may make up for. It covers the wait between two looks at it.
const CREDIT: Duration = Duration::from_millis(2);

/// Spaces requests so that their bytes leave at a rate. Each request leaves whole.
pub struct Pace {
    kilobits_per_second: u32,
    /// When the next may leave.
    due: Instant,
}

impl Pace {
    /// A rate of zero is no limit.
    pub fn new(kilobits_per_second: u32) -> Option<Self> {
        (kilobits_per_second != 0).then(|| Self { kilobits_per_second, due: Instant::now() })
    }

    pub fn is_due(&self) -> bool {
        self.due <= Instant::now()
    }

    pub fn spend(&mut self, bytes: u64) {
        let earliest = Instant::now().checked_sub(CREDIT).unwrap_or(self.due);
        let nanoseconds = bytes.saturating_mul(8_000_000) / u64::from(self.kilobits_per_second);
        self.due = self.due.max(earliest) + Duration::from_nanos(nanoseconds);
    }
}
