//! What the sockets of a process share, and the thread that takes their events.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use adverb_sys::fork::PrivateFd;
use adverb_sys::lock::Lock;
use adverb_sys::thread::spawn_deaf;
use adverb_verbs::cm::{Channel, EventKind, Route};
use adverb_verbs::{Error, Result, Token, provider};
use rustix::buffer::spare_capacity;
use rustix::event::epoll;
use rustix::io::retry_on_intr;

use crate::Socket;
use crate::device::Device;

pub(crate) const RESOLVE_TIMEOUT: Duration = Duration::from_secs(8);
/// The token of the file descriptors that are not one socket's own.
const SHARED: Token = Token(0);

/// The devices, the connection manager's channel, and the sockets by their tokens.
pub struct Stack {
    providers: &'static [Arc<dyn provider::Device>],
    pub(crate) cm: Arc<dyn Channel>,
    devices: Lock<Vec<Arc<Device>>>,
    sockets: Lock<HashMap<Token, Weak<Socket>>>,
    last_token: AtomicU64,
    epoll: PrivateFd,
}

impl Stack {
    /// Starts one on these devices. It and its thread last as long as the process.
    pub fn start(providers: &'static [Arc<dyn provider::Device>]) -> Result<&'static Self> {
        let epoll = PrivateFd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        let stack = Box::leak(Box::new(Self {
            providers,
            cm: new_channel(providers)?,
            devices: Lock::default(),
            sockets: Lock::default(),
            last_token: SHARED.0.into(),
            epoll: epoll.map_err(|error| Error::system("creating an epoll instance", error))?,
        }));
        stack.watch(stack.cm.as_fd(), SHARED)?;
        let stack = &*stack;
        let serve =
            || stack.serve().unwrap_or_else(|error| log::warn!("rsockets have stopped: {error}"));
        let started = spawn_deaf("adverb-rsocket", serve);
        started
            .map(|_| stack)
            .map_err(|error| Error::system("starting the thread of rsockets", error))
    }

    /// Adds the socket that `make` gives for a new token. No event reaches a socket before it is made.
    pub(crate) fn add(&self, make: impl FnOnce(Token) -> Result<Socket>) -> Result<Arc<Socket>> {
        let token = Token(self.last_token.fetch_add(1, Ordering::Relaxed) + 1);
        let socket = Arc::new(make(token)?);
        self.sockets.lock().insert(token, Arc::downgrade(&socket));
        Ok(socket)
    }

    pub(crate) fn forget(&self, token: Token) {
        self.sockets.lock().remove(&token);
    }

    /// Has the thread attend to a socket whenever `fd` is readable, until that is closed.
    pub(crate) fn watch(&self, fd: impl AsFd, token: Token) -> Result<()> {
        epoll::add(&self.epoll, fd, epoll::EventData::new_u64(token.0), epoll::EventFlags::IN)
            .map_err(|error| Error::system("watching an rsocket", error))
    }

    pub(crate) fn new_channel(&self) -> Result<Arc<dyn Channel>> {
        new_channel(self.providers)
    }

    pub(crate) fn device_of(&self, route: &Route) -> Result<Arc<Device>> {
        self.device(route.attachment.ok_or_else(absent)?.guid)
    }

    /// The device with this GUID, which is opened on first use.
    pub(crate) fn device(&self, guid: u64) -> Result<Arc<Device>> {
        let mut devices = self.devices.lock();
        if let Some(open) = devices.iter().find(|it| it.provider.identity().guid == guid) {
            return Ok(open.clone());
        }
        let provider = self.providers.iter().find(|it| it.identity().guid == guid);
        let device = Arc::new(Device::open(provider.ok_or_else(absent)?)?);
        self.watch(device.channel.as_fd(), SHARED)?;
        devices.push(device.clone());
        Ok(device)
    }

    fn socket(&self, token: Token) -> Option<Arc<Socket>> {
        self.sockets.lock().get(&token)?.upgrade()
    }

    fn serve(&self) -> Result<()> {
        let mut ready = Vec::with_capacity(16);
        loop {
            retry_on_intr(|| epoll::wait(&self.epoll, spare_capacity(&mut ready), None))
                .map_err(|error| Error::system("waiting for events", error))?;
            for token in ready.drain(..).map(|event| Token(event.data.u64())) {
                match token {
                    SHARED => self.take_events()?,
                    own => self.socket(own).into_iter().for_each(|socket| socket.attend()),
                }
            }
        }
    }

    fn take_events(&self) -> Result<()> {
        while let Some(event) = self.cm.try_next()? {
            match self.socket(event.token) {
                Some(socket) => socket.handle(&event),
                // Its listener has just closed.
                None if event.kind == EventKind::Request => drop(self.cm.destroy_id(event.id)),
                None => {}
            }
        }
        let devices = self.devices.lock().clone();
        for device in devices {
            while let Some(token) = device.channel.try_next()? {
                self.socket(token).inspect(|socket| socket.notify());
            }
        }
        Ok(())
    }
}

/// A manager serves each device that has made a channel. Some devices have no manager.
fn new_channel(providers: &[Arc<dyn provider::Device>]) -> Result<Arc<dyn Channel>> {
    let each = providers.iter().map(|device| device.create_cm_channel());
    each.reduce(Result::or).ok_or_else(absent)?
}

fn absent() -> Error {
    Error::new(libc::ENODEV, "there is no such RDMA device")
}
