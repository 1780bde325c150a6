//! Joining a fabric by descent.
//!
//! A process that may become another user, or lose sight of the fabric's path, first opens the
//! fabric's shared directory on a descriptor that survives `exec`. Its descendants join through that,
//! whoever they are by then. No other process of their user gains anything.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path};

use adverb_sys::fork::PrivateFd;
use adverb_verbs::{Error, Result};
use rustix::fs::{AtFlags, Mode, OFlags, openat, statat};
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_getfd, fcntl_setfd};

use super::entrance::{Entrance, Entry};

/// The numbers that the descriptor may have: the last that fit in a process's first table.
pub const NUMBERS: Range<RawFd> = 56..64;
/// An empty file that tells a fabric's directory from any other.
const MARK: &str = "adverb-fabric";

/// Leaves the fabric at `path` open for this process and its descendants, unless it is already.
pub fn hand_down(path: &Path) -> Result<()> {
    if has(path) {
        return Ok(());
    }
    let directory = Entrance::open(path)?.enter()?;
    let marks = [MARK, &alias(path)].map(|name| Entry::FILE.open(&directory, name).map(drop));
    let left = marks.into_iter().try_fold((), |(), mark| mark).and_then(|()| leave(&directory));
    left.map_err(|error| Error::system(format_args!("handing down the fabric {path:?}"), error))
}

/// Whether a fabric has been handed down as `fd`. It is safe in a signal handler.
#[inline]
pub fn is_handed_down(fd: RawFd) -> bool {
    NUMBERS.contains(&fd)
        && fcntl_getfd(borrow(fd)) == Ok(FdFlags::empty())
        && statat(borrow(fd), MARK, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}

/// Copies a fabric that has been handed down to another number, since `fd` is about to be replaced.
pub fn vacate(fd: RawFd) {
    // With no number free, the fabric is left to those who can reach it by its path.
    let _ = leave(borrow(fd));
}

/// Whether the fabric at `path` has been handed down.
pub(super) fn has(path: &Path) -> bool {
    find(path).is_some()
}

/// Opens the shared directory of the fabric at `path`, if that has been handed down.
pub(super) fn open(path: &Path) -> Option<rustix::io::Result<PrivateFd>> {
    let (fd, flags) = (find(path)?, OFlags::DIRECTORY | OFlags::CLOEXEC);
    Some(PrivateFd::open(|| openat(borrow(fd), ".", flags, Mode::empty())))
}

fn find(path: &Path) -> Option<RawFd> {
    let alias = alias(path);
    let has_alias = |fd| statat(borrow(fd), &alias, AtFlags::SYMLINK_NOFOLLOW).is_ok();
    NUMBERS.into_iter().find(|&fd| has_alias(fd) && is_handed_down(fd))
}

fn leave(directory: impl AsFd) -> std::io::Result<()> {
    let copy = fcntl_dupfd_cloexec(directory, NUMBERS.start)?;
    if !NUMBERS.contains(&copy.as_raw_fd()) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    fcntl_setfd(&copy, FdFlags::empty())?;
    let _for_life = copy.into_raw_fd();
    Ok(())
}

/// The name of an empty file, which says that `path` has led to the directory that holds it.
fn alias(path: &Path) -> String {
    format!("path-{}", digest(path))
}

/// A short name for a fabric's path.
pub(super) fn digest(path: &Path) -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(path::absolute(path).as_deref().unwrap_or(path).as_os_str().as_bytes());
    format!("{:016x}", hasher.finish())
}

fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: a number that is closed, or that is the program's, is only asked what it is.
    unsafe { BorrowedFd::borrow_raw(fd) }
}
