//! The nodes `/dev/infiniband/umadN`, under rdma-core's own libibumad.
//!
//! Opening one gives a socket, so reading, writing and polling need no hook. Its ioctls come here.

use std::ffi::{CStr, c_int, c_ulong, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::slice;
use std::sync::{Arc, Mutex};

use adverb_linux::umad::{File, Ioctl};
use adverb_sys::fork::PerProcess;
use adverb_verbs::{Error, Result};
use rustix::fs::{OFlags, fcntl_setfl, fstat};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::edge::{self, Convention, Count, lock};
use crate::sysfs::with_host;

/// The open files, each after the inode of the program's socket.
static FILES: PerProcess<Mutex<Vec<Open>>> = PerProcess::new();
type Open = (u64, Arc<File>);

// The argument is variadic, which Linux's 64-bit ABIs pass as they do any other.
hooks! {
    ioctl: (fd: c_int, request: c_ulong, argument: *mut c_void) -> Count =
        |next| control(fd, request, argument).unwrap_or_else(|| next(fd, request, argument));
}

/// The number of the node at `path`, if it is named as one.
pub fn node_number(path: &CStr) -> Option<usize> {
    path.to_str().ok()?.rsplit('/').next()?.strip_prefix("umad")?.parse().ok()
}

/// `open`, for the node with this number.
pub fn open(number: usize, flags: c_int) -> c_int {
    let opened = with_host(|host| {
        crate::report::install_logger();
        let mut files = lock(FILES.get());
        files.retain(|(_, file)| !file.end_if_closed());
        let (file, socket) = File::open(host, number)?;
        let prepare = || {
            fcntl_setfl(&socket, OFlags::from_bits_retain(flags as u32) & OFlags::NONBLOCK)?;
            let closes =
                if flags & libc::O_CLOEXEC != 0 { FdFlags::CLOEXEC } else { FdFlags::empty() };
            fcntl_setfd(&socket, closes).and_then(|()| fstat(&socket))
        };
        let status = prepare().map_err(|error| Error::system("opening a umad node", error))?;
        files.push((status.st_ino, file));
        Ok(socket.into_raw_fd())
    });
    opened.and_then(|fd| fd.ok_or(libc::ENODEV)).unwrap_or_else(Count::failure)
}

/// `ioctl`, for a library that stands in for that itself.
///
/// # Safety
///
/// The caller keeps that function's contract.
pub unsafe fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        control(fd, request, argument)
            .unwrap_or_else(|| libc::syscall(libc::SYS_ioctl, fd, request, argument) as c_int)
    }
}

/// The result of an ioctl, if it is one of umad's on a file of ours.
///
/// # Safety
///
/// `argument` must be null, or what the request needs.
#[inline]
unsafe fn control(fd: c_int, request: c_ulong, argument: *mut c_void) -> Option<c_int> {
    let request = Ioctl::from_number(request as u32).filter(|_| fd >= 0)?;
    // SAFETY: it is not -1, and is only asked about.
    let status = fstat(unsafe { BorrowedFd::borrow_raw(fd) }).ok()?;
    (status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(())?;
    let file = lock(FILES.get()).iter().find(|(inode, _)| *inode == status.st_ino)?.1.clone();
    Some(edge::control::<Count, _>("umad", || -> Result<c_int> {
        let argument = match request.argument_size() {
            0 => &mut [][..],
            _ if argument.is_null() => {
                return Err(Error::new(libc::EFAULT, "the argument is null"));
            }
            // SAFETY: the caller's promise.
            size => unsafe { slice::from_raw_parts_mut(argument.cast(), size) },
        };
        file.control(request, argument).map(|()| 0)
    }))
}
