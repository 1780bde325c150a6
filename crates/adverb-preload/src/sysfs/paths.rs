//! The functions that take a path, or give one.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr;

use adverb_linux::sysfs::shown_path;
use libc::AT_FDCWD;

use super::bases::{self, duplicated};
use super::redirect::Lookup;
use super::{Opaque, Text};
use crate::edge::{Convention, Count};
use crate::umad;

type Buffer = *mut c_char;

// The last arguments of `open` and `fcntl` are variadic, which Linux's 64-bit ABIs pass as they do
// any other.
hooks! {
    open open64: (path: Text, flags: c_int, mode: c_uint) -> Count =
        |next| opening(AT_FDCWD, path, flags, |path| next(path, flags, mode));
    openat openat64: (at: c_int, path: Text, flags: c_int, mode: c_uint) -> Count =
        |next| opening(at, path, flags, |path| next(at, path, flags, mode));
    __open_2 __open64_2: (path: Text, flags: c_int) -> Count =
        |next| opening(AT_FDCWD, path, flags, |path| next(path, flags));
    __openat_2 __openat64_2: (at: c_int, path: Text, flags: c_int) -> Count =
        |next| opening(at, path, flags, |path| next(at, path, flags));
    fopen fopen64: (path: Text, mode: Text) -> Opaque =
        |next| Lookup::of(path).call::<Opaque>(|path| next(path, mode));
    freopen freopen64: (path: Text, mode: Text, file: Opaque) -> Opaque =
        |next| Lookup::of(path).call::<Opaque>(|path| next(path, mode, file));
    dup: (fd: c_int) -> Count = |next| duplicated(fd, next(fd));
    fcntl fcntl64: (fd: c_int, command: c_int, argument: usize) -> Count = |next| match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicated(fd, next(fd, command, argument)),
        _ => next(fd, command, argument),
    };

    stat stat64 statfs statfs64 statvfs statvfs64: (path: Text, status: Opaque) -> Count =
        |next| Lookup::of(path).call::<Count>(|path| next(path, status));
    lstat lstat64: (path: Text, status: Opaque) -> Count =
        |next| Lookup::link(path).call::<Count>(|path| next(path, status));
    fstatat fstatat64: (at: c_int, path: Text, status: Opaque, flags: c_int) -> Count =
        |next| Lookup::at(at, path, flags).call::<Count>(|path| next(at, path, status, flags));
    statx: (at: c_int, path: Text, flags: c_int, mask: c_uint, to: Opaque) -> Count =
        |next| Lookup::at(at, path, flags).call::<Count>(|path| next(at, path, flags, mask, to));
    __xstat __xstat64: (version: c_int, path: Text, status: Opaque) -> Count =
        |next| Lookup::of(path).call::<Count>(|path| next(version, path, status));
    __lxstat __lxstat64: (version: c_int, path: Text, status: Opaque) -> Count =
        |next| Lookup::link(path).call::<Count>(|path| next(version, path, status));
    __fxstatat __fxstatat64: (version: c_int, at: c_int, path: Text, to: Opaque, flags: c_int) -> Count =
        |next| Lookup::at(at, path, flags).call::<Count>(|path| next(version, at, path, to, flags));
    access eaccess euidaccess: (path: Text, mode: c_int) -> Count =
        |next| Lookup::of(path).call::<Count>(|path| next(path, mode));
    faccessat: (at: c_int, path: Text, mode: c_int, flags: c_int) -> Count =
        |next| Lookup::at(at, path, flags).call::<Count>(|path| next(at, path, mode, flags));
    getxattr: (path: Text, name: Text, value: Opaque, size: usize) -> isize =
        |next| Lookup::of(path).call::<isize>(|path| next(path, name, value, size));
    lgetxattr: (path: Text, name: Text, value: Opaque, size: usize) -> isize =
        |next| Lookup::link(path).call::<isize>(|path| next(path, name, value, size));
    listxattr: (path: Text, list: Opaque, size: usize) -> isize =
        |next| Lookup::of(path).call::<isize>(|path| next(path, list, size));
    llistxattr: (path: Text, list: Opaque, size: usize) -> isize =
        |next| Lookup::link(path).call::<isize>(|path| next(path, list, size));

    readlink: (path: Text, target: Buffer, size: usize) -> isize =
        |next| Lookup::link(path).call::<isize>(|path| next(path, target, size));
    __readlink_chk: (path: Text, target: Buffer, size: usize, room: usize) -> isize =
        |next| Lookup::link(path).call::<isize>(|path| next(path, target, size, room));
    readlinkat: (base: c_int, path: Text, target: Buffer, size: usize) -> isize =
        |next| Lookup { base, path, follow: false }.call::<isize>(|it| next(base, it, target, size));
    __readlinkat_chk: (base: c_int, path: Text, to: Buffer, size: usize, room: usize) -> isize =
        |next| Lookup { base, path, follow: false }.call::<isize>(|it| next(base, it, to, size, room));
    realpath: (path: Text, resolved: Buffer) -> Buffer =
        |next| resolving(path, |path| next(path, resolved));
    __realpath_chk: (path: Text, resolved: Buffer, room: usize) -> Buffer =
        |next| resolving(path, |path| next(path, resolved, room));
    canonicalize_file_name: (path: Text) -> Buffer = |next| resolving(path, |path| next(path));

    chdir: (path: Text) -> Count = |next| Lookup::of(path).call_or::<Count>(|path| next(path), |path, _| {
        bases::mark(AT_FDCWD);
        next(path)
    });
    fchdir: (fd: c_int) -> Count = |next| {
        duplicated(fd, AT_FDCWD);
        next(fd)
    };
    getcwd: (buffer: Buffer, size: usize) -> Buffer =
        |next| working_directory(buffer, size).unwrap_or_else(|| next(buffer, size));
    __getcwd_chk: (buffer: Buffer, size: usize, room: usize) -> Buffer =
        |next| working_directory(buffer, size.min(room)).unwrap_or_else(|| next(buffer, size, room));
    get_current_dir_name: () -> Buffer =
        |next| working_directory(ptr::null_mut(), 0).unwrap_or_else(|| next());
}

/// `stat`, or else `lstat`. Before glibc 2.33 there was no function of either name.
///
/// # Safety
///
/// The arguments must suit those.
pub unsafe extern "C" fn status<const FOLLOW: bool>(path: Text, to: *mut libc::stat) -> c_int {
    let flags = if FOLLOW { 0 } else { libc::AT_SYMLINK_NOFOLLOW };
    // SAFETY: the caller's promise. On the 64-bit ABIs, the kernel's struct is the C library's.
    unsafe {
        Lookup::at(AT_FDCWD, path, flags).call::<Count>(|path| {
            libc::syscall(libc::SYS_newfstatat, AT_FDCWD, path, to, flags) as c_int
        })
    }
}

/// # Safety
///
/// `path` must be null or a string.
#[inline(always)]
unsafe fn opening(base: c_int, path: Text, flags: c_int, open: impl Fn(Text) -> c_int) -> c_int {
    let diverted = |place, is_ours| {
        // SAFETY: a path that has been diverted is a string, and so is the result.
        let (named, found) = unsafe { (CStr::from_ptr(path), CStr::from_ptr(place)) };
        if let Some(number) = umad::node_number(named).filter(|_| found == c"/dev/null") {
            return umad::open(number, flags);
        }
        let fd = open(place);
        if is_ours {
            bases::mark(fd);
        }
        fd
    };
    let lookup = Lookup { base, path, follow: flags & libc::O_NOFOLLOW == 0 };
    // SAFETY: the caller's promise.
    unsafe { lookup.call_or::<Count>(&open, diverted) }
}

/// # Safety
///
/// `path` must be null or a string, and so must what `resolve` returns.
unsafe fn resolving(path: Text, resolve: impl Fn(Text) -> Buffer) -> Buffer {
    // SAFETY: the caller's promise. The path that is shown is the end of the one on disk.
    unsafe {
        Lookup::of(path).call_or::<Buffer>(&resolve, |path, _| {
            let resolved = resolve(path);
            let text = (!resolved.is_null()).then(|| CStr::from_ptr(resolved).to_bytes_with_nul());
            if let Some(shown) = text.and_then(shown_path) {
                let (length, skipped) = (shown.len(), text.map_or(0, <[u8]>::len) - shown.len());
                ptr::copy(resolved.add(skipped), resolved, length);
            }
            resolved
        })
    }
}

/// What `getcwd` returns, if the working directory is in the tree.
///
/// # Safety
///
/// `buffer` must be null, or hold `size` bytes.
unsafe fn working_directory(buffer: Buffer, size: usize) -> Option<Buffer> {
    bases::is_marked(AT_FDCWD).then_some(())?;
    let mut room = [0; _];
    let path = bases::path_of(AT_FDCWD, &mut room).filter(|_| bases::is_marked(AT_FDCWD))?;
    let size = if buffer.is_null() && size == 0 { path.len() + 1 } else { size };
    if size <= path.len() {
        return Some(Buffer::failure(if size == 0 { libc::EINVAL } else { libc::ERANGE }));
    }
    // SAFETY: either buffer holds `size` bytes, which is more than the path has.
    unsafe {
        let buffer = if buffer.is_null() { libc::malloc(size).cast() } else { buffer };
        if !buffer.is_null() {
            ptr::copy_nonoverlapping(path.as_ptr().cast(), buffer, path.len());
            buffer.add(path.len()).write(0);
        }
        Some(buffer)
    }
}
