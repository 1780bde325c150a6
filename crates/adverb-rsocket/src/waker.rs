//! How a thread that sleeps on sockets is woken.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use adverb_sys::fork::PrivateFd;
use adverb_verbs::{Error, Result};
use rustix::event::{EventfdFlags, eventfd};

/// A blocking eventfd, which its thread reads to sleep.
pub struct Waker(PrivateFd);

/// The wakers that are due at the next change of something.
#[derive(Default)]
pub struct Waiters(Vec<Weak<Waker>>);

impl Waker {
    /// One that has not been woken.
    pub fn new() -> Result<Arc<Self>> {
        let fd = PrivateFd::open(|| eventfd(0, EventfdFlags::CLOEXEC));
        Ok(Arc::new(Self(fd.map_err(|error| Error::system("creating an eventfd", error))?)))
    }

    /// Sleeps until it has been woken since the last sleep, or a signal comes.
    pub fn sleep(&self) {
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Waiters {
    /// Adds a waker, unless it is there.
    pub fn add(&mut self, waker: &Arc<Waker>) {
        self.0.retain(|it| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(waker));
        self.0.push(Arc::downgrade(waker));
    }

    /// Wakes them all, and forgets them.
    pub fn wake(&mut self) {
        for waker in self.0.drain(..).filter_map(|it| it.upgrade()) {
            // It fails only if the count is about to overflow, and so wakes the thread anyway.
            let _ = rustix::io::write(&*waker, &1u64.to_ne_bytes());
        }
    }
}
