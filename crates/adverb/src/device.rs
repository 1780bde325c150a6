//! Open devices.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use adverb_families::{Nic, Nics};
use adverb_insight::Settings;
use adverb_nic::Config;
use adverb_verbs::{AsyncEvent, DeviceAttributes, GidEntry, PortAttributes, Token, provider};

use crate::cm::Watcher;
use crate::qp::Directory;
use crate::request::Flaw;
use crate::wait::Awaited;
use crate::{CompletionQueue, CqOptions, Domain, Result};

/// An open RDMA device. Clones share it, and everything made from it keeps it open.
///
/// Its file descriptor is readable while an asynchronous event is waiting.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Opened>);

pub(crate) struct Opened {
    pub watcher: Mutex<Option<Arc<Watcher>>>,
    pub directory: Arc<Directory>,
    pub context: Arc<dyn provider::Context>,
    pub provider: Arc<dyn provider::Device>,
    attributes: DeviceAttributes,
    tokens: AtomicU64,
}

impl Device {
    /// Opens the first device that the `ADVERB_*` variables ask for. By default that is the software
    /// NIC, and every process of one user is on one fabric.
    pub fn open() -> Result<Self> {
        Self::built_in(first_of(from_env()?)?)
    }

    /// Opens each device that the `ADVERB_*` variables ask for.
    pub fn open_all() -> Result<Vec<Self>> {
        from_env()?.into_iter().map(Self::built_in).collect()
    }

    /// Opens the first of the devices of `nic`.
    pub fn first(nic: Nic, config: Config) -> Result<Self> {
        Self::built_in(first_of(nic.devices(config)?)?)
    }

    /// Opens all the devices of a [`Nic`] or a list of [`Nics`], to choose from by
    /// [`name`](Self::name) or by port.
    pub fn all(nics: impl Into<Nics>, config: Config) -> Result<Vec<Self>> {
        nics.into().devices(&config)?.into_iter().map(Self::built_in).collect()
    }

    /// Opens the software NIC with these settings.
    pub fn software(config: Config) -> Result<Self> {
        Self::first(Nic::Soft, config)
    }

    /// Opens a device from elsewhere that implements the [`provider`] traits.
    ///
    /// # Safety
    ///
    /// It must keep the traits' promises, on which the ownership of buffers rests. Above all, it
    /// must have finished with a request's memory before it reports the request complete, or its
    /// queue destroyed.
    pub unsafe fn from_provider(provider: Arc<dyn provider::Device>) -> Result<Self> {
        Ok(Self(Arc::new(Opened {
            watcher: Mutex::default(),
            directory: Arc::default(),
            context: provider.open()?,
            attributes: provider.attributes()?,
            provider,
            tokens: AtomicU64::new(1),
        })))
    }

    /// Creates a protection domain, which memory and queue pairs are made from.
    pub fn domain(&self) -> Result<Domain> {
        Domain::new(self)
    }

    /// Creates a completion queue with the default options.
    pub fn completion_queue(&self) -> Result<CompletionQueue> {
        self.completion_queue_with(CqOptions::default())
    }

    /// Creates a completion queue.
    pub fn completion_queue_with(&self, options: CqOptions) -> Result<CompletionQueue> {
        CompletionQueue::new(self, options)
    }

    /// Its name, such as `adverb0`.
    pub fn name(&self) -> &str {
        &self.0.provider.identity().name
    }

    /// Its features and limits.
    pub fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    /// The state of a port, counted from 1.
    pub fn port(&self, port: u8) -> Result<PortAttributes> {
        Ok(self.0.provider.port(port)?)
    }

    /// An entry of a port's GID table, or `None` if that entry is empty.
    pub fn gid(&self, port: u8, index: u8) -> Result<Option<GidEntry>> {
        Ok(self.0.provider.gid(port, index.into())?)
    }

    /// The clock that gives completions their [`timestamp`](crate::Completion::timestamp).
    pub fn clock(&self) -> Result<u64> {
        Ok(self.context().clock()?)
    }

    /// The time of day at a reading of the [`clock`](Self::clock).
    pub fn time_of(&self, timestamp: u64) -> Result<SystemTime> {
        Ok(SystemTime::UNIX_EPOCH + Duration::from_nanos(self.context().wall_clock(timestamp)?))
    }

    /// The next asynchronous event, if one comes within `timeout`. An event names a queue by its
    /// `token()`, and needs no acknowledgement.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<AsyncEvent>> {
        Events(self).block_for(timeout)
    }

    /// Waits for the next asynchronous event. It is safe to cancel.
    #[cfg(feature = "tokio")]
    pub async fn next_event_async(&self) -> Result<AsyncEvent> {
        crate::wait::Registration::default().wait(&mut Events(self)).await
    }

    fn built_in(provider: Arc<dyn provider::Device>) -> Result<Self> {
        // SAFETY: adverb's own devices keep the traits' promises.
        unsafe { Self::from_provider(provider) }
    }

    pub(crate) fn context(&self) -> &dyn provider::Context {
        &*self.0.context
    }

    pub(crate) fn new_token(&self) -> Token {
        Token(self.0.tokens.fetch_add(1, Ordering::Relaxed))
    }

    /// Handles and keys are numbers, so another device's could name an unrelated object of this one.
    #[inline]
    pub(crate) fn owns(&self, what: &'static str, owner: &Self) -> Result<(), Flaw> {
        if Arc::ptr_eq(&self.0, &owner.0) { Ok(()) } else { Err(Flaw::Foreign(what)) }
    }

    pub(crate) fn check_owns(&self, what: &'static str, owner: &Self) -> Result<()> {
        self.owns(what, owner).map_err(|flaw| flaw.into_error().into())
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.context().events().as_fd()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}

struct Events<'a>(&'a Device);

impl Awaited for Events<'_> {
    type Output = AsyncEvent;

    fn step(&mut self) -> Result<Option<AsyncEvent>> {
        Ok(self.0.context().events().try_next()?)
    }

    fn file_descriptor(&self) -> impl AsFd {
        self.0
    }
}

type Providers = Vec<Arc<dyn provider::Device>>;

fn from_env() -> adverb_verbs::Result<Providers> {
    let settings = Settings::from_env()?;
    let config = settings.configure(Config::from_env()?);
    adverb_nic::tally::arrive(&config.fabric, adverb_sys::tally::Count::Listings);
    let devices = Nics::from_env()?.devices(&config)?;
    Ok(devices.into_iter().map(|device| settings.wrap(device)).collect())
}

fn first_of(devices: Providers) -> adverb_verbs::Result<Arc<dyn provider::Device>> {
    let absent = || {
        adverb_verbs::Error::new(libc::ENODEV, "the kernel has no RDMA device with a driver here")
    };
    devices.into_iter().next().ok_or_else(absent)
}
