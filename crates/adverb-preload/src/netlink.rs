//! Stands in for the kernel's end of an RDMA netlink socket.
//!
//! The program gets a socket of `NETLINK_USERSOCK`, where nobody listens in the kernel's place. So
//! a send to the kernel is refused, and only then does a hook do anything: it puts the answers in
//! the socket. Other sockets pay for no check, and polling needs no hook.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::{io, ptr, slice};

use adverb_sys::thread::spawn_deaf;
use adverb_verbs::{Error, Result};
use libc::{AF_NETLINK, msghdr, sockaddr_nl, socklen_t};
use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, sendto, socket_with};

use crate::edge::{Convention, Count};
use crate::sysfs::{errno, keeping_errno, with_host};

/// Our sockets have this `SO_RCVLOWAT`, which netlink ignores. It lasts through `dup` and `exec`.
const MARK: c_int = 0xad;

type Bytes = *mut c_void;
type Address = *mut sockaddr_nl;

hooks! {
    socket: (family: c_int, kind: c_int, protocol: c_int) -> Count = |next| {
        if (family, protocol) != (AF_NETLINK, libc::NETLINK_RDMA) {
            return next(family, kind, protocol);
        }
        // This is how a stock libibverbs begins to list the devices.
        match with_host(|_| {
            crate::devices::count_listing();
            Ok(())
        }) {
            Ok(None) => next(family, kind, protocol),
            Ok(Some(())) => mark(next(family, kind, libc::NETLINK_USERSOCK)),
            Err(errno) => Count::failure(errno),
        }
    };
    send: (fd: c_int, bytes: Bytes, length: usize, flags: c_int) -> isize =
        |next| sent(fd, next(fd, bytes, length, flags), || copy(bytes, length));
    sendto: (fd: c_int, bytes: Bytes, length: usize, flags: c_int, to: Address, size: socklen_t) -> isize =
        |next| sent(fd, next(fd, bytes, length, flags, to, size), || copy(bytes, length));
    sendmsg: (fd: c_int, message: *const msghdr, flags: c_int) -> isize =
        |next| sent(fd, next(fd, message, flags), || {
            let parts = (0..(*message).msg_iovlen).map(|index| *(*message).msg_iov.add(index));
            parts.flat_map(|part| copy(part.iov_base, part.iov_len)).collect()
        });
    recvfrom: (fd: c_int, to: Bytes, room: usize, flags: c_int, from: Address, size: *mut socklen_t) -> isize =
        |next| {
            let offered = if from.is_null() || size.is_null() { 0 } else { *size };
            let length = next(fd, to, room, flags, from, size);
            received(fd, length, from, || offered.min(*size))
        };
    recvmsg: (fd: c_int, message: *mut msghdr, flags: c_int) -> isize = |next| {
        let Some(&msghdr { msg_name, msg_namelen, .. }) = message.as_ref() else {
            return next(fd, message, flags);
        };
        let length = next(fd, message, flags);
        received(fd, length, msg_name.cast(), || msg_namelen.min((*message).msg_namelen))
    };
}

fn mark(fd: c_int) -> c_int {
    let (value, size) = (ptr::from_ref(&MARK).cast(), size_of::<c_int>() as socklen_t);
    // SAFETY: the value has that size.
    keeping_errno(|| unsafe {
        libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, size)
    });
    fd
}

fn is_ours(fd: c_int) -> bool {
    let has = |option, wanted: c_int| {
        let (mut value, mut size) = (0, size_of::<c_int>() as socklen_t);
        // SAFETY: the value has that size.
        unsafe {
            libc::getsockopt(fd, libc::SOL_SOCKET, option, (&raw mut value).cast(), &mut size)
        };
        value == wanted
    };
    keeping_errno(|| has(libc::SO_RCVLOWAT, MARK) && has(libc::SO_DOMAIN, AF_NETLINK))
}

/// # Safety
///
/// The bytes must be readable.
unsafe fn copy(bytes: Bytes, length: usize) -> Vec<u8> {
    if length == 0 {
        Vec::new()
    } else {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(bytes.cast(), length) }.into()
    }
}

/// The result of a send that Linux has answered with `outcome`.
#[inline]
fn sent(fd: c_int, outcome: isize, datagram: impl FnOnce() -> Vec<u8>) -> isize {
    if outcome >= 0 || errno() != libc::ECONNREFUSED || !is_ours(fd) {
        return outcome;
    }
    let answered = with_host(|host| {
        crate::report::install_logger();
        let failed = |error: io::Error| Error::system("answering on RDMA netlink", error);
        // SAFETY: the caller has it open.
        let own = rustix::net::getsockname(unsafe { BorrowedFd::borrow_raw(fd) });
        let own =
            own.and_then(SocketAddrNetlink::try_from).map_err(|error| failed(error.into()))?;
        let datagram = datagram();
        deliver(own.pid(), adverb_linux::netlink::answer(host, &datagram, own.pid()))
            .map_err(failed)?;
        Result::Ok(datagram.len().cast_signed())
    });
    answered.map_or_else(isize::failure, |length| length.unwrap_or(outcome))
}

/// Sends the answers to a socket. If it cannot hold them all, a thread waits with the rest.
fn deliver(port: u32, answers: Vec<Vec<u8>>) -> io::Result<()> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::USERSOCK));
    let socket = socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    let send = move |socket: &OwnedFd, answer: &[u8], flags| {
        sendto(socket, answer, flags, &SocketAddrNetlink::new(port, 0)).map(drop)
    };
    let mut answers = answers.into_iter().peekable();
    while let Some(answer) = answers.peek() {
        match send(&socket, answer, SendFlags::DONTWAIT) {
            Err(Errno::AGAIN) => {
                let finish =
                    move || _ = answers.try_for_each(|it| send(&socket, &it, SendFlags::empty()));
                return spawn_deaf("adverb-netlink", finish).map(drop);
            }
            outcome => outcome?,
        }
        answers.next();
    }
    Ok(())
}

/// Makes an answer seem to come from the kernel, as careful programs check. Returns `outcome`.
///
/// # Safety
///
/// After a success, `from` must be null or hold an address of the length that `size` gives.
#[inline]
unsafe fn received(
    fd: c_int,
    outcome: isize,
    from: Address,
    size: impl FnOnce() -> socklen_t,
) -> isize {
    if outcome >= 0 && !from.is_null() && size() as usize == size_of::<sockaddr_nl>() {
        // SAFETY: the caller's promise.
        unsafe {
            let mut sender = from.read_unaligned();
            if c_int::from(sender.nl_family) == AF_NETLINK && sender.nl_pid != 0 && is_ours(fd) {
                sender.nl_pid = 0;
                from.write_unaligned(sender);
            }
        }
    }
    outcome
}
