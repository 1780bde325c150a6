//! Management datagrams (MADs) for programs, by the ABI of Linux's `user_mad.c`.
//!
//! A [`File`] stands for an open `/dev/infiniband/umadN`. The program reads and writes one end of a
//! socket, and a thread serves the other.

mod abi;
mod agents;
mod gsi;
mod route;
mod servers;
mod session;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use adverb_sys::fork::PrivateFd;
use adverb_sys::thread::spawn_deaf;
use adverb_verbs::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType};

pub(crate) use self::abi::ABI_VERSION;
pub use self::abi::Ioctl;
use self::gsi::Doorbell;
use self::session::Session;
use crate::Host;

/// An open node.
pub struct File {
    socket: PrivateFd,
    /// There is none once the program has closed its end.
    session: Mutex<Option<Session>>,
    exchanged: Condvar,
}

impl File {
    /// Opens `umad{index}`. It lasts until the socket that comes with it is closed.
    pub fn open(host: &Host, index: usize) -> Result<(Arc<Self>, OwnedFd)> {
        let session = Session::open(host, index)?;
        let pair = PrivateFd::open_many(|keep| {
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .map(|(ours, theirs)| (keep(ours), theirs))
        });
        let (socket, theirs) = pair.map_err(|error| Error::system("opening a umad node", error))?;
        let doorbell = session.gsi().doorbell();
        let file = Arc::new(Self {
            socket,
            session: Mutex::new(Some(session)),
            exchanged: Condvar::new(),
        });
        let served = file.clone();
        spawn_deaf("adverb-umad", move || served.serve(&doorbell))
            .map_err(|error| Error::system("starting a thread", error))?;
        Ok((file, theirs))
    }

    /// Carries out an ioctl, after whatever was written before it.
    pub fn control(&self, ioctl: Ioctl, argument: &mut [u8]) -> Result<()> {
        // Only the thread may take it, or that would sleep through the timeouts of requests.
        let mut session = self.lock();
        while session.is_some()
            && rustix::io::ioctl_fionread(&self.socket).is_ok_and(|left| left > 0)
        {
            session = self.exchanged.wait(session).unwrap_or_else(PoisonError::into_inner);
        }
        let closed = || Error::new(libc::EPIPE, "the umad file has failed");
        session.as_mut().ok_or_else(closed)?.control(ioctl, argument)
    }

    /// Whether the program has closed it. If so, its agents are gone when this returns.
    pub fn end_if_closed(&self) -> bool {
        let mut session = self.lock();
        let mut watched = [PollFd::new(&self.socket, PollFlags::empty())];
        if poll(&mut watched, Some(&Timespec::default())) == Ok(1) {
            self.exchange(&mut session);
        }
        session.is_none()
    }

    fn serve(&self, doorbell: &Doorbell) {
        loop {
            let mut session = self.lock();
            let deadline = self.exchange(&mut session);
            self.exchanged.notify_all();
            if session.is_none() {
                return;
            }
            drop(session);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let mut watched =
                [PollFd::new(&self.socket, PollFlags::IN), PollFd::new(doorbell, PollFlags::IN)];
            let _ = poll(&mut watched, left.and_then(|left| left.try_into().ok()).as_ref());
        }
    }

    /// Passes on what has been written and what has come. Returns when the next request is overdue.
    fn exchange(&self, place: &mut Option<Session>) -> Option<Instant> {
        let (session, mut buffer) = (place.as_mut()?, [0; 512]);
        let is_open = loop {
            match net::recv(&self.socket, &mut buffer, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => break true,
                // The program closed it with MADs unread. What it wrote is still to come.
                Err(Errno::CONNRESET) => {}
                Ok((0, _)) | Err(_) => break false,
                Ok((length, _)) => session.write(&buffer[..length]),
            }
        };
        let deadline = session.advance().inspect_err(|error| log::warn!("umad: {error}"));
        // As in Linux, MADs are dropped if the program leaves too many unread.
        for bytes in session.output.drain(..) {
            let _ = net::send(&self.socket, &bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
        if !is_open || deadline.is_err() {
            *place = None;
            let _ = net::shutdown(&self.socket, Shutdown::Both);
        }
        deadline.ok().flatten()
    }

    fn lock(&self) -> MutexGuard<'_, Option<Session>> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
