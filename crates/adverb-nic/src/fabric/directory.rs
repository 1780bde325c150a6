//! The directory that a fabric's processes share.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::{fmt, io};

use adverb_sys::fork::PrivateFd;
use adverb_verbs::{Error, Result};
use rustix::fs::{self, FlockOperation};

use super::descent;
use super::entrance::{Entrance, Entry};
use crate::config::default_fabric;

/// It is open. Other users may be able to change anything in it.
pub struct Directory {
    path: PathBuf,
    fd: PrivateFd,
}

impl Directory {
    /// Opens that of the fabric at `path`, creating it if need be.
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |error| Error::system(format_args!("opening the fabric {path:?}"), error);
        let fd = match descent::open(path) {
            Some(inherited) => inherited.map_err(failed)?,
            None => Entrance::open(path)?.enter()?,
        };
        Ok(Self { path: path.into(), fd })
    }

    /// The same, if the fabric exists and this process may join it.
    pub fn open_existing(path: &Path) -> Option<Self> {
        (descent::has(path) || path.exists()).then(|| Self::open(path).ok())?
    }

    /// Keeps `systemd-tmpfiles` from removing its files for their age, while it is open.
    pub fn exempt_from_aging(&self) {
        let _ = fs::flock(self, FlockOperation::NonBlockingLockShared);
    }

    /// Those who have it open keep their links, but can make no more.
    pub fn check_present(&self) -> Result<()> {
        if fs::fstat(self).is_ok_and(|status| status.st_nlink == 0) {
            let reason =
                format!("{self} has been removed; restart the programs that were using it");
            return Err(Error::new(libc::ENOENT, reason));
        }
        Ok(())
    }

    /// Opens a file in it for reading and writing, creating it if need be.
    pub fn file(&self, name: &str) -> io::Result<PrivateFd> {
        Entry::FILE.open(self, name)
    }
}

/// A place for files about the fabric at `path`, which only this user can change. That is in the
/// fabric if no other user can change that, and otherwise in this user's default fabric.
pub fn private_path(path: &Path, name: &str) -> Result<PathBuf> {
    if Entrance::open(path).is_ok_and(|entrance| entrance.is_private()) {
        return Ok(path.join(name));
    }
    // A user who may not join gets that reason, and leaves nothing behind.
    Directory::open(path)?;
    let own = default_fabric();
    if !Entrance::open(&own)?.is_private() {
        let reason = format!("{own:?} can be written by its group; make it private with chmod 700");
        return Err(Error::new(libc::EACCES, reason));
    }
    Ok(own.join(format!("{name}-{}", descent::digest(path))))
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl fmt::Display for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the fabric {:?}", self.path)
    }
}
