//! How many packets may be unacknowledged: slow start, then additive increase, halving on loss.
//!
//! RoCE expects a network that drops nothing. A socket's buffer does, so this finds its size.

use adverb_verbs::Mtu;

const INITIAL: u32 = 32;
const LEAST: u32 = 2;
const MOST: u32 = 1024;
const MOST_BYTES: u32 = 1 << 20;

pub struct Window {
    size: u32,
    /// Below this it doubles each round trip.
    threshold: u32,
    most: u32,
    /// Packets acknowledged since it last grew.
    credit: u32,
}

impl Window {
    pub fn new(mtu: Mtu) -> Self {
        let most = MOST.min(MOST_BYTES / mtu.bytes());
        Self { size: INITIAL, threshold: most, most, credit: 0 }
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    pub fn grow(&mut self, acknowledged: u32) {
        if self.size < self.threshold {
            self.size = self.threshold.min(self.size + acknowledged);
        } else if self.size < self.most {
            self.credit += acknowledged;
            if self.credit >= self.size {
                (self.size, self.credit) = (self.size + 1, 0);
            }
        }
    }

    pub fn shrink(&mut self) {
        self.size = LEAST.max(self.size / 2);
        (self.threshold, self.credit) = (self.size, 0);
    }
}
