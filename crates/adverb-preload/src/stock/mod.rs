//! Runs rdma-core's own libibverbs and driver on a model.
//!
//! Under `--driver stock`, a stub library sends four functions of the C library here, and a few
//! of the verbs. Opening the device node starts a [`Session`], whose commands are its writes and
//! ioctls. Every program calls these for all its files, so with any other file descriptor each is
//! as safe as the function behind it: in a signal handler, after a fork, or when cancelled.

mod direct;
mod doorbells;
mod session;
mod teardown;

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};

use adverb_uverbs::method::{IOCTL, Invocation};
use session::Session;

use crate::edge::{self, Count, MinusOne, array};

/// The path of a device node, without its number.
const NODE: &str = "/dev/infiniband/uverbs";

// The C library's other names for these functions, which the stub library does not take.
unsafe extern "C-unwind" {
    fn open64(path: *const c_char, flags: c_int, ...) -> c_int;
    fn __write(fd: c_int, bytes: *const c_void, length: usize) -> isize;
    fn __close(fd: c_int) -> c_int;
}

/// The mode is a variadic argument, which Linux's 64-bit ABIs pass as they do any other.
#[unsafe(export_name = "adverb_stock_open")]
unsafe extern "C-unwind" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the caller keeps the function's contract, and a path that was opened is a string.
    unsafe {
        let fd = open64(path, flags, mode);
        let Some(index) = (fd >= 0).then(|| node_index(CStr::from_ptr(path))).flatten() else {
            return fd;
        };
        edge::control::<Count, _>("open", || {
            Session::start(fd, index).map(|()| fd).inspect_err(|_| _ = __close(fd))
        })
    }
}

fn node_index(path: &CStr) -> Option<usize> {
    str::from_utf8(path.to_bytes().strip_prefix(NODE.as_bytes())?).ok()?.parse().ok()
}

#[unsafe(export_name = "adverb_stock_write")]
unsafe extern "C-unwind" fn write(fd: c_int, bytes: *const c_void, length: usize) -> isize {
    // SAFETY: the caller keeps the function's contract, which for a device file is the ABI's.
    unsafe {
        let Some(session) = Session::find(fd) else { return __write(fd, bytes, length) };
        edge::control::<isize, _>("the device", || {
            session.execute(array(bytes.cast(), length, "the command")?)?;
            Ok(length.cast_signed())
        })
    }
}

/// The argument is variadic, as the mode of [`open`] is.
#[unsafe(export_name = "adverb_stock_ioctl")]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the caller keeps the function's contract, which for a device file is the ABI's.
    unsafe {
        match Session::find(fd).filter(|_| request as u32 == IOCTL && !argument.is_null()) {
            Some(session) => edge::control::<MinusOne, _>("the device", || {
                session.model.invoke(&mut Invocation::unframe(argument.cast())?)
            }),
            None => crate::umad::ioctl(fd, request, argument),
        }
    }
}

#[unsafe(export_name = "adverb_stock_close")]
unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    // SAFETY: the caller gives the file descriptor up, and with it all that was made through it.
    unsafe {
        if Session::find(fd).is_some() {
            edge::control::<(), _>("close", || {
                Session::end(fd);
                Ok(())
            });
        }
        crate::confinement::closing(fd, || __close(fd))
    }
}
