//! Spotting a program that waits for writes by watching its memory, and replies to each.
//!
//! The ACK of such a write waits for the reply. The writer is then still polling when that comes, so
//! no service thread has to wake for it.

use crate::limits::REPLY_TIME;

/// What one connection has seen of that.
#[derive(Default)]
pub(super) struct LoneWrite {
    /// When a write of one packet came, if that is the only request since the program last posted.
    arrived: Option<u64>,
    /// Whether the program replied to the last such write.
    is_replied_to: bool,
}

impl LoneWrite {
    /// A request has come, which may be a write of one packet that completes no receive.
    pub fn note_request(&mut self, is_plain_write: bool, now: u64) {
        let is_lone = is_plain_write && self.arrived.is_none();
        self.arrived = is_lone.then_some(now);
        self.is_replied_to &= is_lone;
    }

    pub fn note_post(&mut self, now: u64) {
        self.is_replied_to = self.arrived.take().is_some_and(|at| now < at + REPLY_TIME);
    }

    /// Until when the ACK waits, if it still does.
    pub fn reply_due(&self, now: u64) -> Option<u64> {
        self.arrived.map(|at| at + REPLY_TIME).filter(|&due| self.is_replied_to && now < due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ack_waits_only_while_each_write_gets_a_prompt_reply() {
        let mut lone = LoneWrite::default();
        lone.note_request(true, 0);
        assert_eq!(lone.reply_due(0), None);
        lone.note_post(1);
        lone.note_request(true, 2);
        assert_eq!(lone.reply_due(2), Some(2 + REPLY_TIME));
        assert_eq!(lone.reply_due(2 + REPLY_TIME), None);
        lone.note_request(true, 3);
        assert_eq!(lone.reply_due(3), None);
    }
}
