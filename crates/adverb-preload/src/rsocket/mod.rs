//! The entry points of `rsocket.h`, and the file descriptors that name rsockets.

mod blocking;
mod control;
mod polling;
mod transfer;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};

use adverb_rsocket::{Socket, Stack};
use adverb_sys::fork::PerProcess;
use adverb_verbs::cm::Address;
use adverb_verbs::{Error, Result};
use libc::{sockaddr, socklen_t};
use rustix::event::{EventfdFlags, eventfd};

use self::polling::Epoll;
use crate::devices;
use crate::edge::{Argument, lock};
use crate::rdmacm::address_to_c;

/// A forked child starts with none of its parent's rsockets.
static OPEN: PerProcess<Mutex<BTreeMap<c_int, Arc<Descriptor>>>> = PerProcess::new();

/// What a program's file descriptor stands for.
struct Descriptor {
    object: Object,
    /// The values of `F_GETFL` and `F_GETFD`.
    status_flags: AtomicI32,
    flags: AtomicI32,
    /// It keeps the number from being used for anything else.
    placeholder: OwnedFd,
}

enum Object {
    Socket(Arc<Socket>),
    Epoll(Epoll),
}

impl Descriptor {
    /// Gives an object a number. `flags` may have `SOCK_NONBLOCK` and `SOCK_CLOEXEC`.
    fn open(object: Object, flags: c_int) -> Result<c_int> {
        let placeholder = eventfd(0, EventfdFlags::CLOEXEC);
        let descriptor = Self {
            object,
            status_flags: (flags & libc::SOCK_NONBLOCK).into(),
            flags: c_int::from(flags & libc::SOCK_CLOEXEC != 0).into(),
            placeholder: placeholder
                .map_err(|error| Error::system("creating an eventfd", error))?,
        };
        let fd = descriptor.placeholder.as_raw_fd();
        lock(OPEN.get()).insert(fd, Arc::new(descriptor));
        Ok(fd)
    }

    fn find(fd: c_int) -> Option<Arc<Self>> {
        lock(OPEN.get()).get(&fd).cloned()
    }

    fn get(fd: c_int) -> Result<Arc<Self>> {
        let unknown = || Error::new(libc::EBADF, format!("{fd} is not an rsocket of this process"));
        // Programs close what they never opened as they clean up.
        Self::find(fd).ok_or_else(|| if fd < 0 { unknown().routine() } else { unknown() })
    }

    fn socket(&self) -> Result<&Arc<Socket>> {
        match &self.object {
            Object::Socket(socket) => Ok(socket),
            Object::Epoll(_) => {
                Err(Error::new(libc::EBADF, "it is an epoll instance, not an rsocket"))
            }
        }
    }

    fn is_blocking(&self) -> bool {
        self.status_flags.load(Ordering::Relaxed) & libc::O_NONBLOCK == 0
    }
}

impl Argument for Arc<Socket> {
    type C = c_int;

    unsafe fn from_c(fd: c_int, _: &'static str) -> Result<Self> {
        Descriptor::get(fd)?.socket().cloned()
    }
}

fn stack() -> Result<&'static Stack> {
    static STACK: PerProcess<Mutex<Option<&'static Stack>>> = PerProcess::new();
    match &mut *lock(STACK.get()) {
        Some(stack) => Ok(stack),
        vacant => Ok(vacant.insert(Stack::start(devices::list()?)?)),
    }
}

fn ip(address: Address) -> Result<SocketAddr> {
    address.as_ip().ok_or_else(|| Error::unsupported("rsockets of AF_IB"))
}

/// Stores as much of an address as fits, and then its whole length. It does nothing without `length`.
///
/// # Safety
///
/// `length` must be null or valid, and `place` null or that long.
unsafe fn store_address(address: SocketAddr, place: *mut sockaddr, length: *mut socklen_t) {
    let (storage, size) = address_to_c(address.into(), 0);
    // SAFETY: the caller's promise.
    unsafe {
        let Some(length) = length.as_mut() else { return };
        if !place.is_null() {
            place.cast::<u8>().copy_from((&raw const storage).cast(), size.min(*length as usize));
        }
        *length = size as socklen_t;
    }
}
