//! Completion channels and asynchronous events.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use adverb_sys::lock::Lock;
use adverb_uverbs::{Channel, EventFile, abi};
use adverb_verbs::provider::{CompletionChannel, EventSource};
use adverb_verbs::{AsyncEvent, ChannelId, CqId, Error, EventKind, Result, Subject, Token};
use rustix::fs::{OFlags, fcntl_getfl};

/// How many of a completion queue's events have been taken. Doorbells carry its low bits, so that
/// a device can tell a new arming from a repeated one.
#[derive(Clone, Default)]
pub struct EventCount(Arc<AtomicU32>);

impl EventCount {
    /// The count.
    #[inline]
    pub fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }

    pub(super) fn add_one(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// The completion queues that have channels, by channel and token.
#[derive(Default)]
pub(super) struct Listeners(Lock<BTreeMap<(ChannelId, u64, CqId), Listener>>);

/// What a queue does when one of its events is taken.
type Listener = Box<dyn Fn() + Send>;

impl Listeners {
    pub(super) fn add(&self, channel: ChannelId, token: Token, cq: CqId, listener: Listener) {
        self.0.lock().insert((channel, token.0, cq), listener);
    }

    pub(super) fn remove(&self, channel: ChannelId, token: Token, cq: CqId) {
        self.0.lock().remove(&(channel, token.0, cq));
    }
}

pub(super) struct DriverChannel {
    file: EventFile<u64>,
    channel: Arc<dyn Channel>,
    listeners: Arc<Listeners>,
    /// The events that a model has given to spinning threads, which take them next.
    handed: Lock<Vec<u64>>,
    /// Whether the last spin got one. The file descriptor then blocked, and likely still does.
    is_brisk: AtomicBool,
}

impl DriverChannel {
    pub(super) fn create(channel: Arc<dyn Channel>, listeners: Arc<Listeners>) -> Result<Self> {
        let file = channel.call(&abi::CreateChannel {})?;
        // SAFETY: the command made the file descriptor for its caller.
        let file = unsafe { EventFile::adopt(file) };
        Ok(Self { file, channel, listeners, handed: Lock::default(), is_brisk: false.into() })
    }
}

impl AsFd for DriverChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl EventSource<Token> for DriverChannel {
    fn try_next(&self) -> Result<Option<Token>> {
        let handed = self.handed.lock().pop();
        let token = handed.map(Ok).or_else(|| self.file.try_next().transpose());
        let Some(token) = token.transpose()? else { return Ok(None) };
        let queues = (self.id(), token, CqId(0))..=(self.id(), token, CqId(u32::MAX));
        self.listeners.0.lock().range(queues).for_each(|(_, listener)| listener());
        Ok(Some(Token(token)))
    }

    fn spin(&self) -> bool {
        let blocks = || fcntl_getfl(self).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK));
        let may_spin =
            self.channel.is_model() && (self.is_brisk.load(Ordering::Relaxed) || blocks());
        let token = may_spin.then(|| self.channel.busy_wait(self.as_fd())).flatten();
        self.is_brisk.store(token.is_some(), Ordering::Relaxed);
        self.handed.lock().extend(token);
        token.is_some()
    }

    fn wait(&self) -> io::Result<()> {
        self.file.wait()
    }
}

impl CompletionChannel for DriverChannel {
    fn id(&self) -> ChannelId {
        ChannelId(self.as_fd().as_raw_fd().cast_unsigned())
    }

    /// The channel is its file descriptor, which closes when this is dropped.
    fn destroy(&self) -> Result<()> {
        if self.listeners.0.lock().keys().any(|&(channel, ..)| channel == self.id()) {
            return Err(Error::busy("a CQ still uses the completion channel"));
        }
        Ok(())
    }
}

/// What queue pairs do when an event of their failure is taken, by token and handle.
pub(super) type FailureListeners = Lock<BTreeMap<(u64, u32), Listener>>;

pub(super) struct AsyncEvents(pub(super) EventFile<abi::Event>, pub(super) Arc<FailureListeners>);

impl AsyncEvents {
    fn tell_listeners(&self, event: AsyncEvent) {
        use EventKind::{PathMigrationError, QpAccessError, QpFatal, QpRequestError};
        if let Subject::Qp(Token(token)) = event.subject
            && matches!(event.kind, QpFatal | QpRequestError | QpAccessError | PathMigrationError)
        {
            self.1.lock().range((token, 0)..=(token, u32::MAX)).for_each(|(_, listen)| listen());
        }
    }
}

impl AsFd for AsyncEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl EventSource<AsyncEvent> for AsyncEvents {
    fn try_next(&self) -> Result<Option<AsyncEvent>> {
        while let Some(record) = self.0.try_next()? {
            if let Some(event) = record.decode() {
                self.tell_listeners(event);
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn wait(&self) -> io::Result<()> {
        self.0.wait()
    }
}
