//! Events on their way from the software NIC to a driver, and the thread that carries them.

use std::collections::{HashMap, VecDeque};
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use adverb_sys::descriptor::KeptFd;
use adverb_sys::scheduling::{prefer_exact_timers, prefer_short_slices};
use adverb_sys::worker::{Worker, checkpoint};
use adverb_uverbs::{Layout, abi, readiness};
use adverb_verbs::provider::{CompletionChannel, Context};
use adverb_verbs::seam::ChannelCounter;
use adverb_verbs::{AsyncEvent, Error, Result, Subject, Token, ensure};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::OwnEvent;

/// How often records that found a file descriptor full are tried again.
pub(super) const RETRY: Duration = Duration::from_millis(1);

/// The file descriptors that a context's driver reads.
pub(super) struct EventFiles {
    asynchronous: Pipe<abi::Event>,
    /// By the driver's file descriptor, which is how it names them.
    channels: HashMap<RawFd, Pipe<u64>>,
    open_at_last_look: usize,
    /// A channel whose next event goes straight to the thread that is at work, and that event.
    pub(super) claim: Option<(RawFd, Option<u64>)>,
    /// The events that the family has yet to [raise](super::Hardware::raise) itself.
    pub(super) own: Vec<OwnEvent>,
    waker: Arc<Waker>,
}

/// One queue's events so far.
pub(super) struct QueueEvents {
    pub(super) token: Token,
    pub(super) channel: Option<RawFd>,
    /// It has one if it is the family's [own](super::OwnQueues).
    pub(super) owner: Option<u32>,
    completions: u32,
    asynchronous: u32,
}

impl QueueEvents {
    pub(super) fn new(token: u64, channel: Option<RawFd>) -> Self {
        Self { token: Token(token), channel, owner: None, completions: 0, asynchronous: 0 }
    }

    pub(super) fn owned(owner: u32) -> Self {
        Self { owner: Some(owner), ..Self::new(0, None) }
    }
}

impl EventFiles {
    /// Returns the driver's end of the asynchronous events too.
    pub(super) fn new(waker: Arc<Waker>) -> Result<(Self, OwnedFd)> {
        let (asynchronous, reader) = Pipe::new()?;
        Ok((
            Self {
                asynchronous,
                channels: HashMap::new(),
                open_at_last_look: 0,
                claim: None,
                own: Vec::new(),
                waker,
            },
            reader,
        ))
    }

    pub(super) fn create_channel(&mut self) -> Result<OwnedFd> {
        // Looking for closed channels takes a system call for each, so it waits until they have doubled.
        if self.channels.len() >= 2 * self.open_at_last_look {
            self.channels.retain(|_, pipe| !pipe.is_abandoned());
            self.open_at_last_look = self.channels.len();
        }
        let (pipe, reader) = Pipe::new()?;
        self.channels.insert(reader.as_raw_fd(), pipe);
        Ok(reader)
    }

    /// What counts those of its present channels that the driver still has.
    pub(super) fn channel_counter(&self) -> Box<ChannelCounter> {
        let writers = Vec::from_iter(self.channels.values().map(|it| Arc::downgrade(&it.writer)));
        Box::new(move || {
            let open = writers.iter().filter_map(Weak::upgrade);
            open.filter(|writer| !is_abandoned(writer)).count() as u32
        })
    }

    pub(super) fn check_channel(&self, channel: RawFd) -> Result<()> {
        let open = self.channels.get(&channel).is_some_and(|pipe| !pipe.is_abandoned());
        ensure!(open, "file descriptor {channel} is not a completion channel of this context");
        Ok(())
    }

    pub(super) fn raise_completion(&mut self, events: &mut QueueEvents) {
        if let Some(owner) = events.owner {
            self.own.push(OwnEvent::Completion(owner));
            return self.waker.ring();
        }
        if let Some(pipe) = events.channel.and_then(|channel| self.channels.get_mut(&channel)) {
            events.completions = events.completions.wrapping_add(1);
            match &mut self.claim {
                Some((channel, taken @ None)) if events.channel == Some(*channel) => {
                    *taken = Some(events.token.0);
                }
                _ if pipe.push(events.token.0) => {}
                _ => self.waker.ring(),
            }
        }
    }

    pub(super) fn raise(&mut self, event: AsyncEvent, events: Option<&mut QueueEvents>) {
        match (events, event.subject) {
            (Some(&mut QueueEvents { owner: Some(owner), .. }), _) => {
                return self.own.push(OwnEvent::Queue(owner, event.kind));
            }
            (Some(events), _) => events.asynchronous = events.asynchronous.wrapping_add(1),
            (None, Subject::Port(port)) => self.own.push(OwnEvent::Port(port, event.kind)),
            (None, _) => {}
        }
        self.asynchronous.push(event.into());
    }

    /// Takes back a queue's unread events, and counts those that were read.
    pub(super) fn close(&mut self, events: &QueueEvents) -> abi::CqDestroyed {
        let QueueEvents { token, channel, mut completions, mut asynchronous, .. } = *events;
        if let Some(pipe) = channel.and_then(|channel| self.channels.get_mut(&channel)) {
            completions = completions.wrapping_sub(pipe.withdraw(|&record| record == token.0));
        }
        if asynchronous != 0 {
            asynchronous = asynchronous
                .wrapping_sub(self.asynchronous.withdraw(|event| event.subject == token.0));
        }
        abi::CqDestroyed { completion_events: completions, async_events: asynchronous }
    }

    pub(super) fn wake_thread(&self) {
        self.waker.ring();
    }

    /// Returns whether every record has now reached its file descriptor.
    pub(super) fn flush(&mut self) -> bool {
        self.channels.values_mut().fold(self.asynchronous.flush(), |all, pipe| pipe.flush() && all)
    }
}

/// Wakes the thread.
pub(super) struct Waker(KeptFd);

impl Waker {
    pub(super) fn new() -> Result<Arc<Self>> {
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Arc::new(Self(
            waker.map_err(|error| Error::system("creating an eventfd", error))?.into(),
        )))
    }

    pub(super) fn ring(&self) {
        // It fails only when the count is full, and then the thread wakes anyway.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

/// What the thread does next.
pub(super) enum Next {
    Sleep,
    /// It comes back within this time.
    Return(Duration),
    Stop,
}

/// Starts a thread that calls `serve` whenever the NIC has an event or the bell rings.
pub(super) fn start(
    nic: Arc<dyn Context>,
    wake: Arc<dyn CompletionChannel>,
    waker: Arc<Waker>,
    mut serve: impl FnMut() -> Next + Send + 'static,
) -> Result<Worker> {
    let bell = waker.clone();
    let body = move || {
        prefer_short_slices();
        prefer_exact_timers();
        loop {
            let timeout = match serve() {
                Next::Sleep => None,
                Next::Return(delay) => Timespec::try_from(delay).ok(),
                Next::Stop => return ControlFlow::Continue(()),
            };
            checkpoint()?;
            let watched = [nic.events().as_fd(), wake.as_fd(), waker.0.as_fd()];
            let mut watched = watched.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
            let _ = poll(&mut watched, timeout.as_ref());
            // A program that closes file descriptors it does not own would make this spin.
            if watched.iter().any(|file| !file.revents().difference(PollFlags::IN).is_empty()) {
                return ControlFlow::Continue(());
            }
            if matches!(&watched, [.., waker] if !waker.revents().is_empty()) {
                let _ = rustix::io::read(&waker.0, &mut [0; 8]);
            }
        }
    };
    Worker::start("adverb-model", move || bell.ring(), body)
        .map_err(|error| Error::system("starting the model's thread", error))
}

/// A socket whose every packet is one record.
pub(crate) struct Pipe<T> {
    writer: Arc<KeptFd>,
    /// The driver's file descriptor, which it keeps open while any queue can raise events on it.
    reader: RawFd,
    /// Its inode. The program may have put a file of its own at that number.
    inode: u64,
    /// Records that the socket had no room for.
    overflow: VecDeque<T>,
}

impl<T: Layout> Pipe<T> {
    /// Returns the driver's end too.
    pub(crate) fn new() -> Result<(Self, OwnedFd)> {
        let (reader, writer) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .map_err(|error| Error::system("creating an event descriptor", error))?;
        let (writer, inode) = (Arc::new(writer.into()), inode(reader.as_fd()));
        Ok((Self { writer, reader: reader.as_raw_fd(), inode, overflow: VecDeque::new() }, reader))
    }

    /// Queues a record, and returns whether all have reached the socket.
    pub(crate) fn push(&mut self, record: T) -> bool {
        self.overflow.push_back(record);
        self.flush()
    }

    /// Returns whether every record has now reached the socket.
    pub(crate) fn flush(&mut self) -> bool {
        while let Some(record) = self.overflow.front()
            && self.offer(record.as_bytes())
        {
            self.overflow.pop_front();
        }
        self.overflow.is_empty()
    }

    /// Sends a record of any length if the socket has room, and returns whether it had.
    pub(crate) fn offer(&self, record: &[u8]) -> bool {
        // Any other failure means that nobody is left to read.
        net::send(&self.writer, record, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
            != Err(Errno::AGAIN)
    }

    /// Takes back the unread records that `matches`, and returns how many.
    pub(crate) fn withdraw(&mut self, matches: impl Fn(&T) -> bool) -> u32 {
        // SAFETY: it is read only if it is still the driver's end.
        let reader = unsafe { BorrowedFd::borrow_raw(self.reader) };
        if self.is_abandoned() || inode(reader) != self.inode {
            return 0;
        }
        let unread = std::iter::from_fn(|| {
            let mut record = T::new_zeroed();
            matches!(net::recv(reader, record.as_mut_bytes(), RecvFlags::DONTWAIT), Ok((1.., _)))
                .then_some(record)
        });
        let (withdrawn, kept): (VecDeque<_>, _) =
            unread.chain(self.overflow.drain(..)).partition(matches);
        self.overflow = kept;
        self.flush();
        withdrawn.len() as u32
    }

    /// Whether the driver has closed its end, which no command reports.
    pub(crate) fn is_abandoned(&self) -> bool {
        is_abandoned(&self.writer)
    }
}

fn is_abandoned(writer: &KeptFd) -> bool {
    readiness(writer.as_fd()).contains(PollFlags::HUP)
}

fn inode(file: BorrowedFd<'_>) -> u64 {
    rustix::fs::fstat(file).map_or(0, |status| status.st_ino)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_keep_their_order_through_overflow_and_withdrawal() {
        let (mut pipe, reader) = Pipe::<u64>::new().unwrap();
        let count = (0..).find(|&record| !pipe.push(record)).unwrap() + 1;
        (count..3 * count).for_each(|record| assert!(!pipe.push(record)));
        assert_eq!(u64::from(pipe.withdraw(|record| record % 3 == 0)), count);
        for expected in (0..3 * count).filter(|record| record % 3 != 0) {
            let mut record = [0; 8];
            pipe.flush();
            net::recv(&reader, &mut record, RecvFlags::DONTWAIT).unwrap();
            assert_eq!(u64::from_ne_bytes(record), expected);
        }
        assert!(pipe.flush() && !pipe.is_abandoned());
        drop(reader);
        assert!(pipe.is_abandoned());
    }
}
