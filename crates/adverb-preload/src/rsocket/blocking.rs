//! How a call on an rsocket waits.
//!
//! It tries for a moment, subscribes its thread's [`Waker`], tries once more, and sleeps. The sleep
//! is a cancellation point, so it lies outside the panic boundary and nothing there has a destructor.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use adverb_rsocket::{Socket, Waker};
use adverb_sys::fork::Generation;
use adverb_verbs::{Error, Result};
use libc::pollfd;

use crate::edge::control;

/// How long a call tries before it sleeps. Waking it takes two other threads, and about as long.
pub const SPIN: Duration = Duration::from_micros(100);

thread_local! {
    static SLEEPER: RefCell<Option<Sleeper>> = const { RefCell::new(None) };
}

// librspreload stands in for `read` and `poll`, but not for these.
unsafe extern "C-unwind" {
    fn eventfd_read(fd: c_int, value: *mut u64) -> c_int;
    fn ppoll(
        fds: *mut pollfd,
        count: libc::nfds_t,
        timeout: *const libc::timespec,
        mask: *const libc::sigset_t,
    ) -> c_int;
}

/// What a thread sleeps on.
struct Sleeper {
    generation: Generation,
    waker: Arc<Waker>,
    fds: Vec<pollfd>,
}

/// How far a call has come.
pub enum Step {
    Done(usize),
    Sleep(Sleep),
}

/// A sleep until the thread is woken.
#[derive(Clone, Copy)]
pub enum Sleep {
    /// As in `read`: a signal ends it unless its handler restarts calls.
    Read(c_int),
    /// As in `poll`, on the thread's own list of file descriptors.
    Poll { fds: *mut pollfd, count: usize, timeout: Option<Duration> },
}

/// Runs the entry point `name`: repeats `step` until it is done.
pub fn run(name: &'static str, step: impl Fn() -> Result<Step> + Copy) -> isize {
    loop {
        let sleep = Cell::new(None);
        let result = control::<isize, _>(name, || match step()? {
            Step::Done(result) => Ok(result.cast_signed()),
            Step::Sleep(how) => {
                sleep.set(Some(how));
                Ok(0)
            }
        });
        let Some(sleep) = sleep.get() else { return result };
        if sleep.take() < 0 {
            return -1;
        }
    }
}

/// Makes an attempt on a socket. If that would block and `may_wait`, it prepares to sleep.
pub fn persist(
    socket: &Socket,
    may_wait: bool,
    attempt: impl Fn() -> Result<usize>,
) -> Result<Step> {
    let done = || match attempt() {
        Err(error) if may_wait && error.errno() == libc::EAGAIN => None,
        outcome => Some(outcome.map(Step::Done)),
    };
    spin(SPIN, done).unwrap_or_else(|| {
        let waker = waker()?;
        socket.subscribe(&waker)?;
        done().unwrap_or(Ok(Step::Sleep(Sleep::Read(waker.as_fd().as_raw_fd()))))
    })
}

/// Waits for an attempt to succeed, as `close` does: neither a signal nor cancellation ends that.
pub fn insist(socket: &Socket, attempt: impl Fn() -> Result<()>) -> Result<()> {
    let done =
        || Some(attempt()).filter(|it| !it.as_ref().is_err_and(|it| it.errno() == libc::EAGAIN));
    spin(SPIN, done).unwrap_or_else(|| {
        // An exit handler may close a socket when the thread's own waker has gone.
        let waker = Waker::new()?;
        loop {
            socket.subscribe(&waker)?;
            match done() {
                Some(outcome) => return outcome,
                None => waker.sleep(),
            }
        }
    })
}

/// Repeats `attempt` until it gives something, for at most about `limit`.
pub fn spin<T>(limit: Duration, attempt: impl Fn() -> Option<T>) -> Option<T> {
    attempt().or_else(|| {
        let start = Instant::now();
        std::iter::from_fn(|| (start.elapsed() < limit).then(&attempt)).flatten().next()
    })
}

/// This thread's waker.
pub fn waker() -> Result<Arc<Waker>> {
    with_sleeper(|waker, _| waker.clone())
}

/// A sleep until the thread is woken, or one of `others` is ready.
pub fn poll_sleep(
    others: impl Iterator<Item = pollfd>,
    timeout: Option<Duration>,
) -> Result<Sleep> {
    with_sleeper(|waker, fds| {
        fds.clear();
        fds.push(pollfd { fd: waker.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 });
        fds.extend(others);
        Sleep::Poll { fds: fds.as_mut_ptr(), count: fds.len(), timeout }
    })
}

fn with_sleeper<T>(body: impl FnOnce(&Arc<Waker>, &mut Vec<pollfd>) -> T) -> Result<T> {
    let outcome = SLEEPER.try_with(|sleeper| {
        let mut sleeper = sleeper.borrow_mut();
        // A forked child does not have its parent's waker.
        sleeper.take_if(|it| it.generation.is_inherited());
        let Sleeper { waker, fds, .. } = match &mut *sleeper {
            Some(present) => present,
            vacant => vacant.insert(Sleeper {
                generation: Generation::current(),
                waker: Waker::new()?,
                fds: Vec::new(),
            }),
        };
        Ok(body(waker, fds))
    });
    outcome
        .unwrap_or_else(|_| Err(Error::new(libc::EAGAIN, "a thread that is exiting cannot wait")))
}

impl Sleep {
    /// Sleeps, and returns -1 if a signal has ended that.
    fn take(self) -> c_int {
        match self {
            // SAFETY: it writes only the count.
            Self::Read(waker) => unsafe { eventfd_read(waker, &mut 0) },
            Self::Poll { fds, count, timeout } => {
                let timeout = timeout.map(|it| libc::timespec {
                    tv_sec: it.as_secs() as _,
                    tv_nsec: it.subsec_nanos().into(),
                });
                let timeout = timeout.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
                // SAFETY: the list is this thread's own, starts with its waker, and changes only
                // as the thread next prepares to sleep.
                unsafe {
                    match ppoll(fds, count as _, timeout, std::ptr::null()) {
                        1.. if (*fds).revents != 0 => Self::Read((*fds).fd).take(),
                        result => result,
                    }
                }
            }
        }
    }
}
