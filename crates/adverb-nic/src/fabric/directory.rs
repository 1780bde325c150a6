//! The fabric's directory, and the rule that keeps other users out of it.

use std::fmt;
use std::fs::DirBuilder;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use adverb_verbs::{Error, Result};
use rustix::fs::{self, Mode, OFlags};

/// An open directory that only this user can change.
pub struct Directory {
    path: PathBuf,
    fd: OwnedFd,
}

impl Directory {
    /// Opens it, creating it if need be.
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |error: std::io::Error| {
            Error::system(format_args!("opening the fabric {path:?}"), error)
        };
        // If something else has the name, opening it gives the clearer error.
        if path.symlink_metadata().is_err() {
            DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed)?;
        }
        let fd = fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .map_err(|error| failed(error.into()))?;
        let status = fs::fstat(&fd).map_err(|error| failed(error.into()))?;
        // In a directory such as /tmp, anyone could have planted a link of that name.
        let name = fs::lstat(path).map_err(|error| failed(error.into()))?;
        let user = rustix::process::geteuid().as_raw();
        let stranger = [status.st_uid, if name.st_uid == 0 { user } else { name.st_uid }];
        let problem = match stranger.into_iter().find(|&owner| owner != user) {
            Some(owner) => {
                format!("belongs to user {owner}, not to user {user}; choose another with --fabric")
            }
            None if status.st_mode & 0o022 != 0 => {
                "can be written by other users; make it private with chmod 700".into()
            }
            None => return Ok(Self { path: path.into(), fd }),
        };
        Err(Error::new(libc::EACCES, format!("the fabric {path:?} {problem}")))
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
    pub fn file(&self, name: &str) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        fs::openat(self, name, flags, Mode::RUSR | Mode::WUSR)
    }

    /// A path to `name` that fits a socket address, however long the directory's own is.
    pub fn short_path(&self, name: &str) -> String {
        format!("/proc/thread-self/fd/{}/{name}", self.fd.as_raw_fd())
    }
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
