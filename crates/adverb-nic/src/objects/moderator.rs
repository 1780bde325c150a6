//! Event moderation: when an armed completion queue that has completions raises its event.

use adverb_sys::clock::clock;
use adverb_verbs::{Moderation, Result, ensure};

use crate::limits::MAX_MODERATION;

/// Has [`Objects::expire`](super::Objects::expire) called soon after a time.
pub type Alarm = Box<dyn Fn(u64) + Send>;

pub struct Moderator {
    limits: Moderation,
    alarm: Alarm,
    /// The completions that the next event stands for.
    held: u16,
    /// When that is due, if there are any.
    deadline: u64,
}

impl Moderator {
    /// There is none for `limits` that delay nothing.
    pub fn new(limits: Moderation, alarm: Alarm) -> Result<Option<Self>> {
        let (period, most) = (limits.period, MAX_MODERATION.period);
        ensure!(period <= most, "cq_period is {period}, but the device allows {most}");
        Ok(limits.is_on().then_some(Self { limits, alarm, held: 0, deadline: 0 }))
    }

    pub fn holds_event(&self) -> bool {
        self.held != 0
    }

    /// Counts a completion, and returns whether the event is to be raised.
    pub fn count(&mut self) -> bool {
        if self.held == 0 {
            self.deadline = clock() + 1000 * u64::from(self.limits.period);
            (self.alarm)(self.deadline);
        }
        self.held = (self.held + 1) % self.limits.count;
        self.held == 0
    }

    /// Returns whether the event is to be raised by `now`. A later one sets the alarm again.
    pub fn expire(&mut self, now: u64) -> bool {
        let is_due = self.holds_event() && now >= self.deadline;
        if is_due {
            self.held = 0;
        } else if self.holds_event() {
            (self.alarm)(self.deadline);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_due_at_the_count_or_at_the_period() {
        let limits = Moderation { count: 3, period: 100 };
        let mut moderator = Moderator::new(limits, Box::new(|_| ())).unwrap().unwrap();
        assert_eq!([(); 4].map(|()| moderator.count()), [false, false, true, false]);
        let deadline = moderator.deadline;
        let times = [deadline - 1, deadline, deadline + 1];
        assert_eq!(times.map(|now| moderator.expire(now)), [false, true, false]);
    }
}
