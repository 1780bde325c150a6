//! Sends a path to the place where it leads.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_int};
use std::io;
use std::os::unix::ffi::OsStringExt;

use adverb_linux::Host;
use adverb_linux::sysfs::{self, Place, may_enter};
use adverb_verbs::{Error, Result};

use super::{Text, bases};
use crate::devices;
use crate::edge::{self, Convention, Errno, set_errno};

/// A path as a function gets it.
#[derive(Clone, Copy)]
pub struct Lookup {
    /// Where it starts, if it is relative.
    pub base: c_int,
    pub path: Text,
    /// Whether a link at its end is followed.
    pub follow: bool,
}

impl Lookup {
    /// A path whose last link is followed.
    pub fn of(path: Text) -> Self {
        Self { base: libc::AT_FDCWD, path, follow: true }
    }

    /// A path whose last link is not.
    pub fn link(path: Text) -> Self {
        Self { follow: false, ..Self::of(path) }
    }

    /// A path with the flags of `fstatat`.
    pub fn at(base: c_int, path: Text, flags: c_int) -> Self {
        Self { base, path, follow: flags & libc::AT_SYMLINK_NOFOLLOW == 0 }
    }

    /// Calls `next` with the path, or with another that leads to the same place in the tree.
    ///
    /// # Safety
    ///
    /// The path must be null or a string.
    #[inline(always)]
    pub unsafe fn call<R: Convention>(self, next: impl Fn(Text) -> R::C) -> R::C {
        // SAFETY: the caller's promise.
        unsafe { self.call_or::<R>(&next, |path, _| next(path)) }
    }

    /// The same, but that other path goes to `diverted`, with whether it is to a file of ours.
    ///
    /// # Safety
    ///
    /// The path must be null or a string.
    #[inline(always)]
    pub unsafe fn call_or<R: Convention>(
        self,
        next: impl FnOnce(Text) -> R::C,
        diverted: impl FnOnce(Text, bool) -> R::C,
    ) -> R::C {
        // SAFETY: the caller's promise.
        let Some(path) = (unsafe { self.suspect() }) else { return next(self.path) };
        match self.divert(path) {
            Ok(None) => next(self.path),
            Ok(Some((path, is_ours))) => edge::uncancelled(|| diverted(path.as_ptr(), is_ours)),
            Err(errno) => R::failure(errno),
        }
    }

    /// The path, unless it cannot be ours.
    ///
    /// # Safety
    ///
    /// It must be null or a string.
    #[inline(always)]
    pub unsafe fn suspect<'a>(self) -> Option<&'a [u8]> {
        // SAFETY: the caller's promise.
        let path = unsafe { CStr::from_ptr(self.path.as_ref()?) }.to_bytes();
        let is_relative = *path.first()? != b'/';
        (is_relative && bases::is_marked(self.base) || may_enter(path)).then_some(path)
    }

    #[cold]
    #[inline(never)]
    fn divert(self, path: &[u8]) -> Result<Option<(CString, bool)>, c_int> {
        let (mut room, mut base) = ([0; _], &b""[..]);
        if !path.starts_with(b"/") {
            let Some(found) = bases::path_of(self.base, &mut room) else { return Ok(None) };
            let is_near = found == b"/" || found.starts_with(b"/sys") || found.starts_with(b"/dev");
            if !(is_near || path.starts_with(b"..") && may_enter(path)) {
                return Ok(None);
            }
            base = found;
        }
        with_host(|host| {
            let (place, is_ours) =
                match sysfs::locate(host, &[base, b"/", path].concat(), self.follow)? {
                    Place::Machine(place) => (place, false),
                    Place::Ours(place) => (place, true),
                };
            let place = CString::new(place.into_os_string().into_vec());
            Ok((place.map_err(|error| Error::system("finding a device's file", error))?, is_ours))
        })
    }
}

/// Runs `body`, whose own use of files no hook diverts. It does not run if the devices are the
/// kernel's. A failure is reported, and `errno` is left alone.
pub fn with_host<T>(body: impl FnOnce(&'static Host) -> Result<T>) -> Result<Option<T>, c_int> {
    thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
    if IS_INSIDE.replace(true) {
        return Ok(None);
    }
    let mut value = None;
    let errno = keeping_errno(|| {
        edge::control::<Errno, _>("sysfs", || {
            value = devices::host()?.map(body).transpose()?;
            Ok(())
        })
    });
    IS_INSIDE.set(false);
    if errno == 0 { Ok(value) } else { Err(errno) }
}

pub fn errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

pub fn keeping_errno<T>(body: impl FnOnce() -> T) -> T {
    let (errno, result) = (errno(), body());
    set_errno(errno);
    result
}
