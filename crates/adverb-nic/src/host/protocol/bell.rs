//! Waking a process that sleeps, at no cost to one that does not.
//!
//! The sleeper announces itself, fences, and looks for work. The waker publishes work, fences, and
//! looks for a sleeper. At least one of them sees the other.

use super::atomic::{AtomicU32, Ordering, fence};

/// What a process does about the work that its peers give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Its program polls, or its service thread is about to look.
    Watching,
    /// Its service thread spins.
    Serving,
    /// Nothing, until its bell rings.
    Asleep,
}

/// One process's [`Presence`], as one of its peers sees it.
#[derive(Default)]
#[repr(transparent)]
pub struct Bell(AtomicU32);

impl Bell {
    /// Tells each peer. Work that they published without waking it is visible after this.
    pub fn announce<'a>(bells: impl Iterator<Item = &'a Self>, presence: Presence) {
        for bell in bells.filter(|bell| !bell.shows(presence)) {
            bell.0.store(presence as u32, Ordering::Relaxed);
        }
        fence(Ordering::SeqCst);
    }

    /// Whether the caller, who has published work, must wake the process. Only one caller must.
    #[inline]
    pub fn must_ring(&self) -> bool {
        fence(Ordering::SeqCst);
        let (asleep, woken) = (Presence::Asleep as u32, Presence::Watching as u32);
        self.shows(Presence::Asleep)
            && self.0.compare_exchange(asleep, woken, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }

    #[inline]
    pub fn shows(&self, presence: Presence) -> bool {
        self.0.load(Ordering::Relaxed) == presence as u32
    }
}
