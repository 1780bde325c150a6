//! Socket options that rustix lacks.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// Makes a socket send and receive on one interface alone.
pub fn confine(socket: impl AsFd, interface: u32) -> io::Result<()> {
    set(socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, &interface)
}

pub fn set<T>(socket: impl AsFd, level: c_int, option: c_int, value: &T) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as _);
    // SAFETY: the kernel only reads, and checks each address that it reads from.
    match unsafe { libc::setsockopt(fd, level, option, (&raw const *value).cast(), len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Who is at the other end of a Unix socket. rustix's reader of this assumes a process id, which a
/// peer in another namespace lacks.
pub fn credentials(socket: impl AsFd) -> libc::ucred {
    let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes of `peer`.
    unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    peer
}
