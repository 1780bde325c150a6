//! `nftw` and `ftw`, for walks near our tree. The C library's own would go past the hooks.

use std::collections::HashSet;
use std::ffi::{CStr, OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::{env, iter};

use libc::AT_FDCWD;

use super::Text;
use super::fts::{Entry, Walk, info, instruction, option};
use super::listings::concerns_us;
use crate::edge::{Convention, Count};

const PHYS: c_int = 1;
const MOUNT: c_int = 2;
const CHDIR: c_int = 4;
const DEPTH: c_int = 8;
const ACTIONRETVAL: c_int = 16;

const SKIP_SUBTREE: c_int = 2;
const SKIP_SIBLINGS: c_int = 3;

/// What a callback is told that a file is.
#[derive(Clone, Copy)]
#[repr(C)]
enum Kind {
    File,
    Directory,
    Unreadable,
    NoStatus,
    Link,
    AfterDirectory,
    BrokenLink,
}

/// `struct FTW`.
#[repr(C)]
struct Position {
    name_offset: c_int,
    level: c_int,
}

type Status = *const libc::stat;
type Visit = unsafe extern "C-unwind" fn(Text, Status, Kind, *mut Position) -> c_int;
type OldVisit = unsafe extern "C-unwind" fn(Text, Status, Kind) -> c_int;

hooks! {
    nftw nftw64: (root: Text, visit: Visit, fds: c_int, flags: c_int) -> Count = |next| {
        if !concerns_us(AT_FDCWD, root) {
            return next(root, visit, fds, flags);
        }
        walk(CStr::from_ptr(root), flags, |it, kind, mut at| visit(it.path, &it.status, kind, &mut at))
    };
    ftw ftw64: (root: Text, visit: OldVisit, fds: c_int) -> Count = |next| {
        if !concerns_us(AT_FDCWD, root) {
            return next(root, visit, fds);
        }
        walk(CStr::from_ptr(root), 0, |it, kind, _| match kind {
            Kind::BrokenLink => visit(it.path, &it.status, Kind::NoStatus),
            kind => visit(it.path, &it.status, kind),
        })
    };
}

fn walk(root: &CStr, flags: c_int, visit: impl Fn(&Entry, Kind, Position) -> c_int) -> c_int {
    let has = |flag| flags & flag != 0;
    let mut walk = Walk::new(iter::once(root), if has(PHYS) { 0 } else { option::LOGICAL }, None);
    // A directory is walked once, however many links lead to it.
    let (mut seen, mut home, mut is_skipped) = (HashSet::new(), None, false);
    // SAFETY: an entry lasts until the next is read.
    while let Some(entry) = unsafe { walk.read().as_mut() } {
        let (device, inode) = (entry.status.st_dev, entry.status.st_ino);
        let is_foreign = has(MOUNT) && *home.get_or_insert(device) != device;
        let kind = match entry.info {
            info::AFTER_DIRECTORY if std::mem::take(&mut is_skipped) || !has(DEPTH) => continue,
            info::NO_STATUS if entry.level == 0 => return Count::failure(entry.errno),
            info::NO_STATUS => Kind::NoStatus,
            info::DIRECTORY if is_foreign || !seen.insert((device, inode)) => {
                (entry.instruction, is_skipped) = (instruction::SKIP, true);
                continue;
            }
            _ if is_foreign => continue,
            info::CYCLE => continue,
            // One that cannot be read is reported as that alone.
            info::DIRECTORY
                // SAFETY: the path is a string.
                if has(DEPTH) || unsafe { libc::access(entry.path, libc::R_OK) } != 0 =>
            {
                continue;
            }
            info::DIRECTORY => Kind::Directory,
            info::AFTER_DIRECTORY => Kind::AfterDirectory,
            info::UNREADABLE => Kind::Unreadable,
            info::LINK => Kind::Link,
            info::BROKEN_LINK => Kind::BrokenLink,
            _ => Kind::File,
        };
        let name_offset = entry.path_length - entry.name_length;
        let position = Position { name_offset: name_offset.into(), level: entry.level.into() };
        // SAFETY: the path is a string.
        let parent = &unsafe { CStr::from_ptr(entry.path) }.to_bytes()[..name_offset.into()];
        match within(Some(parent).filter(|_| has(CHDIR)), || visit(entry, kind, position)) {
            0 => {}
            SKIP_SUBTREE if has(ACTIONRETVAL) => entry.instruction = instruction::SKIP,
            SKIP_SIBLINGS if has(ACTIONRETVAL) => {
                entry.instruction = instruction::SKIP;
                walk.skip_siblings();
            }
            outcome => return outcome,
        }
    }
    0
}

/// Runs `visit` in a directory, if there is one, and then goes back.
fn within(directory: Option<&[u8]>, visit: impl FnOnce() -> c_int) -> c_int {
    let Some(directory) = directory.filter(|path| !path.is_empty()) else { return visit() };
    let attempt = || {
        let before = env::current_dir()?;
        env::set_current_dir(OsStr::from_bytes(directory))?;
        let outcome = visit();
        env::set_current_dir(before).map(|()| outcome)
    };
    attempt().unwrap_or_else(|error| Count::failure(error.raw_os_error().unwrap_or(libc::EIO)))
}
