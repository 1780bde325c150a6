//! The directories from which relative paths start: file descriptors, and the working directory.
//!
//! Asking Linux where one is costs a system call. So those that may be in our tree are marked, and
//! a path from any other is judged by its spelling. Nothing here allocates or locks.

use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use adverb_linux::sysfs::shown_path;
use libc::AT_FDCWD;

/// Room for the path of a base. No longer one is ours.
pub type Room = [u8; 1024];

/// By file descriptor. A mark outlives its file, until it is next checked.
static MARKS: [AtomicBool; 1 << 16] = [const { AtomicBool::new(false) }; _];
static WORKING_DIRECTORY: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

/// A shell may have started this program in the tree.
extern "C" fn at_load() {
    path_of(AT_FDCWD, &mut [0; _]);
}

#[inline]
fn slot(base: c_int) -> Option<&'static AtomicBool> {
    if base == AT_FDCWD { Some(&WORKING_DIRECTORY) } else { MARKS.get(base as usize) }
}

#[inline]
pub fn is_marked(base: c_int) -> bool {
    slot(base).is_some_and(|mark| mark.load(Relaxed))
}

/// Marks a base. -1, the result of a call that failed, is none.
pub fn mark(base: c_int) {
    slot(base).inspect(|mark| mark.store(true, Relaxed));
}

/// Passes on the mark of `base` to its `copy`, and returns that.
#[inline]
pub fn duplicated(base: c_int, copy: c_int) -> c_int {
    if is_marked(base) {
        mark(copy);
    }
    copy
}

/// The path under which programs know a base. This corrects its mark, and leaves `errno` alone.
pub fn path_of(base: c_int, room: &mut Room) -> Option<&[u8]> {
    let length = if base == AT_FDCWD {
        // SAFETY: the buffer has this size.
        let length = super::redirect::keeping_errno(|| unsafe {
            libc::syscall(libc::SYS_getcwd, room.as_mut_ptr(), room.len())
        });
        usize::try_from(length - 1).ok()
    } else {
        let mut link = [0; 32];
        write!(&mut link[..], "/proc/self/fd/{base}").ok()?;
        let link = std::ffi::CStr::from_bytes_until_nul(&link).ok()?;
        rustix::fs::readlinkat_raw(rustix::fs::CWD, link, &mut room[..]).ok()
    };
    let path = length.filter(|&length| length < room.len()).map(|length| &room[..length]);
    let shown = path.and_then(shown_path);
    slot(base).inspect(|mark| mark.store(shown.is_some(), Relaxed));
    shown.or(path).filter(|path| path.starts_with(b"/"))
}
