//! Waiting for any of several rsockets and other file descriptors: `rpoll`, `rselect` and `repoll`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{iter, ptr};

use adverb_rsocket::{Socket, Waiters, Waker};
use adverb_verbs::{Error, Result, ensure};
use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, epoll_event, fd_set, pollfd};

use super::blocking::{SPIN, Step, poll_sleep, run, spin, waker};
use super::{Descriptor, Object};
use crate::edge::{Count, MinusOne, array, lock, room};

/// An instance of `repoll_create`. As in rdma-core, it is level-triggered whatever the flags say.
#[derive(Default)]
pub struct Epoll(Mutex<Interests>);

#[derive(Default)]
struct Interests {
    all: BTreeMap<c_int, epoll_event>,
    /// Where the next report starts, so that each ready descriptor has its turn.
    next: c_int,
    waiters: Waiters,
}

/// When a call gives up.
#[derive(Clone, Copy)]
struct Deadline(Option<Instant>);

/// File descriptors, and the rsockets that some of them stand for.
struct Watched {
    fds: Vec<Cell<pollfd>>,
    sockets: Vec<Option<Arc<Socket>>>,
}

#[unsafe(export_name = "adverb_rpoll")]
unsafe extern "C-unwind" fn rpoll(fds: *mut pollfd, nfds: usize, timeout: c_int) -> c_int {
    let deadline = Deadline::in_milliseconds(timeout);
    run("rpoll", || {
        // SAFETY: the program passes that many.
        let watched = Watched::new(unsafe { array(fds, nfds, "fds") }?.iter().copied());
        watched.step(deadline, |_| ()).inspect(|_| {
            // SAFETY: as above.
            watched.results().enumerate().for_each(|(at, fd)| unsafe { fds.add(at).write(fd) });
        })
    }) as c_int
}

#[unsafe(export_name = "adverb_rselect")]
unsafe extern "C-unwind" fn rselect(
    nfds: c_int,
    readfds: *mut fd_set,
    writefds: *mut fd_set,
    exceptfds: *mut fd_set,
    timeout: *const libc::timeval,
) -> c_int {
    // SAFETY: the program passes a timeout, or null.
    let deadline = Deadline::after(unsafe { timeout.as_ref() }.map(|it| {
        Duration::from_secs(it.tv_sec.max(0) as u64)
            + Duration::from_micros(it.tv_usec.max(0) as u64)
    }));
    // Each set, the event that it asks for, and those that Linux reports in it.
    let sets = [
        (readfds, POLLIN, POLLIN | POLLHUP | POLLERR),
        (writefds, POLLOUT, POLLOUT | POLLERR),
        (exceptfds, POLLPRI, POLLPRI),
    ];
    let sets = || sets.into_iter().filter(|(set, ..)| !set.is_null());
    run("rselect", || {
        ensure!((0..=libc::FD_SETSIZE as c_int).contains(&nfds), "nfds cannot be {nfds}");
        // SAFETY: the sets are the program's, and have room for `fd`.
        let asked = |fd| sets().filter(move |&(set, ..)| unsafe { libc::FD_ISSET(fd, set) });
        let fds =
            (0..nfds).map(|fd| pollfd { fd, events: asked(fd).map(|it| it.1).sum(), revents: 0 });
        let watched = Watched::new(fds.filter(|fd| fd.events != 0));
        let Step::Done(_) = watched.step(deadline, |_| ())? else { return watched.sleep(deadline) };
        if watched.results().any(|fd| fd.revents & POLLNVAL != 0) {
            return Err(Error::new(libc::EBADF, "a set has a file descriptor that is not open"));
        }
        let mut count = 0;
        for pollfd { fd, events, revents } in watched.results() {
            for (set, _, reported) in sets().filter(|(_, event, _)| events & event != 0) {
                match revents & reported {
                    // SAFETY: as above.
                    0 => unsafe { libc::FD_CLR(fd, set) },
                    _ => count += 1,
                }
            }
        }
        Ok(Step::Done(count))
    }) as c_int
}

entry! {
    fn repoll_create(flags: c_int) -> Count {
        Descriptor::open(Object::Epoll(Epoll::default()), flags)
    }

    fn repoll_ctl(epfd: c_int, op: c_int, fd: c_int, event: Option<&epoll_event>) -> MinusOne {
        let descriptor = Descriptor::get(epfd)?;
        let mut interests = lock(&epoll(&descriptor)?.0);
        ensure!(fd >= 0 && fd != epfd, "fd cannot be {fd}");
        let refused = |errno, reason| Err(Error::new(errno, reason).routine());
        match (op, interests.all.contains_key(&fd), event) {
            (libc::EPOLL_CTL_ADD, true, _) => return refused(libc::EEXIST, "fd is in the set already"),
            (libc::EPOLL_CTL_MOD | libc::EPOLL_CTL_DEL, false, _) => {
                return refused(libc::ENOENT, "fd is not in the set");
            }
            (libc::EPOLL_CTL_ADD | libc::EPOLL_CTL_MOD, _, Some(&event)) => interests.all.insert(fd, event),
            (libc::EPOLL_CTL_DEL, ..) => interests.all.remove(&fd),
            _ => return Err(Error::invalid(format!("op {op} is unknown, or needs an event"))),
        };
        interests.waiters.wake();
        Ok(())
    }
}

#[unsafe(export_name = "adverb_repoll_wait")]
unsafe extern "C-unwind" fn repoll_wait(
    epfd: c_int,
    events: *mut epoll_event,
    maxevents: c_int,
    timeout: c_int,
) -> c_int {
    let deadline = Deadline::in_milliseconds(timeout);
    run("repoll_wait", || {
        ensure!(maxevents > 0, "maxevents cannot be {maxevents}");
        // SAFETY: the program passes room for that many.
        let places = unsafe { room(events, maxevents as usize, "events") }?;
        let descriptor = Descriptor::get(epfd)?;
        let mut interests = lock(&epoll(&descriptor)?.0);
        let Interests { all, next, waiters } = &mut *interests;
        loop {
            // The low bits of epoll's events are those of poll.
            let ask = |(&fd, event): (_, &epoll_event)| pollfd {
                fd,
                events: event.events as i16,
                revents: 0,
            };
            let watched = Watched::new(all.range(*next..).chain(all.range(..*next)).map(ask));
            let Step::Done(found) = watched.step(deadline, |waker| waiters.add(waker))? else {
                return watched.sleep(deadline);
            };
            let (closed, ready): (Vec<_>, Vec<_>) = watched
                .results()
                .filter(|fd| fd.revents != 0)
                .partition(|fd| fd.revents & POLLNVAL != 0);
            closed.iter().for_each(|closed| _ = all.remove(&closed.fd));
            for (place, &pollfd { fd, revents, .. }) in iter::zip(&mut *places, &ready) {
                place.write(epoll_event { events: revents as u32, ..all[&fd] });
                *next = fd + 1;
            }
            if found == 0 || !ready.is_empty() {
                return Ok(Step::Done(ready.len().min(places.len())));
            }
        }
    }) as c_int
}

fn epoll(descriptor: &Descriptor) -> Result<&Epoll> {
    match &descriptor.object {
        Object::Epoll(epoll) => Ok(epoll),
        Object::Socket(_) => Err(Error::invalid("epfd did not come from repoll_create")),
    }
}

impl Deadline {
    fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    /// A negative timeout has no end.
    fn in_milliseconds(timeout: c_int) -> Self {
        Self::after(timeout.try_into().ok().map(Duration::from_millis))
    }

    fn left(self) -> Option<Duration> {
        self.0.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }
}

impl Watched {
    fn new(fds: impl Iterator<Item = pollfd>) -> Self {
        let socket = |fd: pollfd| Descriptor::find(fd.fd)?.socket().ok().cloned();
        let (fds, sockets) = fds.map(|fd| (Cell::new(fd), socket(fd))).unzip();
        Self { fds, sockets }
    }

    /// Counts those that are ready, or prepares to sleep. `subscribe` may add a reason to wake.
    fn step(&self, deadline: Deadline, subscribe: impl FnOnce(&Arc<Waker>)) -> Result<Step> {
        let ready = || Some(self.check()).filter(|&count| count > 0);
        if let Some(count) = spin(deadline.left().map_or(SPIN, |left| left.min(SPIN)), ready) {
            return Ok(Step::Done(count));
        }
        if deadline.left() == Some(Duration::ZERO) {
            return Ok(Step::Done(0));
        }
        let waker = waker()?;
        subscribe(&waker);
        self.sockets.iter().flatten().try_for_each(|socket| socket.subscribe(&waker))?;
        ready().map_or_else(|| self.sleep(deadline), |count| Ok(Step::Done(count)))
    }

    fn sleep(&self, deadline: Deadline) -> Result<Step> {
        poll_sleep(self.others().map(Cell::get), deadline.left()).map(Step::Sleep)
    }

    fn results(&self) -> impl Iterator<Item = pollfd> {
        self.fds.iter().map(Cell::get)
    }

    /// Those that are not rsockets.
    fn others(&self) -> impl Iterator<Item = &Cell<pollfd>> {
        iter::zip(&self.fds, &self.sockets).filter(|(_, socket)| socket.is_none()).map(|(fd, _)| fd)
    }

    fn check(&self) -> usize {
        let mut others = Vec::from_iter(self.others().map(|fd| pollfd { revents: 0, ..fd.get() }));
        if !others.is_empty() {
            let now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: it has that many. If a signal makes this fail, none is ready.
            unsafe { libc::ppoll(others.as_mut_ptr(), others.len() as _, &now, ptr::null()) };
        }
        iter::zip(self.others(), others).for_each(|(fd, result)| fd.set(result));
        for (fd, socket) in iter::zip(&self.fds, &self.sockets) {
            if let Some(socket) = socket {
                let revents = socket.readiness() & (fd.get().events | POLLHUP | POLLERR);
                fd.set(pollfd { revents, ..fd.get() });
            }
        }
        self.results().filter(|fd| fd.revents != 0).count()
    }
}
