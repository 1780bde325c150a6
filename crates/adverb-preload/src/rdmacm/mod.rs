//! The entry points of librdmacm.
//!
//! They delegate to a [`Channel`](adverb_verbs::cm::Channel), and reach verbs objects only through
//! the entry points of libibverbs, as a C library would.

/// A field of an identifier's C struct, as a `Cell`: programs write these too, `qp` above all.
macro_rules! field {
    ($id:ident.$($name:ident).+) => {
        // SAFETY: the struct lives as long as the identifier and is never borrowed, and it is the
        // program's duty not to use a field during a call that sets it.
        unsafe { $crate::rdmacm::cell(&raw mut (*$id.c.as_ptr()).$($name).+) }
    };
}

mod address;
mod channel;
mod connect;
mod device;
mod endpoint;
mod event;
mod id;
mod libibverbs;
mod multicast;
mod names;
mod queues;
mod route;

use std::cell::Cell;
use std::ffi::c_int;
use std::io;

pub use address::to_c as address_to_c;
use adverb_verbs::{Error, Result};

/// # Safety
///
/// `place` must stay valid during `'a`, and be reached only through raw pointers and cells.
unsafe fn cell<'a, T>(place: *mut T) -> &'a Cell<T> {
    // SAFETY: a cell has the layout of its content, and the rest is the caller's promise.
    unsafe { &*place.cast() }
}

/// The outcome of a verb that returns an errno.
fn done(errno: c_int) -> Result<()> {
    if errno == 0 { Ok(()) } else { Err(explained(errno)) }
}

/// The outcome of a verb that returns an object.
fn made<T>(object: *mut T) -> Result<*mut T> {
    let errno = || io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO);
    if object.is_null() { Err(explained(errno())) } else { Ok(object) }
}

/// The verb has logged its own reason.
fn explained(errno: c_int) -> Error {
    Error::new(errno, "a verb failed").routine()
}
