//! The functions that read a directory. One such as `/sys/class` lists our entries after its own.

use std::ffi::{CStr, c_char, c_int, c_long};
use std::os::fd::BorrowedFd;
use std::{mem, ptr};

use adverb_linux::sysfs::{self, Addition, may_enter, may_list};
use libc::{AT_FDCWD, DIR, dirent64};

use super::redirect::{Lookup, errno, keeping_errno, with_host};
use super::table::Table;
use super::{Text, bases};
use crate::edge::{Convention, Count, Errno, set_errno};

// On Linux's 64-bit ABIs, `dirent` is the same struct.
type Entry = *mut dirent64;
type Stream = *mut DIR;
type Filter = Option<unsafe extern "C-unwind" fn(Entry) -> c_int>;
type Order = Option<unsafe extern "C" fn(*const libc::c_void, *const libc::c_void) -> c_int>;

/// The open streams that have additions.
static LISTINGS: Table<Listing> = Table::new();

struct Listing {
    additions: Vec<dirent64>,
    /// How many of them have been read.
    position: usize,
}

hooks! {
    opendir: (path: Text) -> Stream = |next| {
        let open = |path| adopt(next(path));
        Lookup::of(path).call_or::<Stream>(open, |path, is_ours| {
            let stream = open(path);
            if is_ours && !stream.is_null() {
                bases::mark(libc::dirfd(stream));
            }
            stream
        })
    };
    fdopendir: (fd: c_int) -> Stream = |next| adopt(next(fd));
    closedir: (stream: Stream) -> Count = |next| {
        LISTINGS.remove(stream.addr());
        next(stream)
    };
    readdir readdir64: (stream: Stream) -> Entry = |next| match LISTINGS.get(stream.addr()) {
        Some(listing) => listing.read(|| next(stream)),
        None => next(stream),
    };
    readdir_r readdir64_r: (stream: Stream, room: Entry, found: *mut Entry) -> Errno = |next| {
        if LISTINGS.get(stream.addr()).is_none() {
            return next(stream, room, found);
        }
        let entry = libc::readdir64(stream);
        found.write(if entry.is_null() { entry } else { copy(entry, room) });
        0
    };
    rewinddir: (stream: Stream) -> () = |next| {
        LISTINGS.get(stream.addr()).into_iter().for_each(|listing| listing.position = 0);
        next(stream);
    };
    seekdir: (stream: Stream, place: c_long) -> () = |next| {
        LISTINGS.get(stream.addr()).into_iter().for_each(|listing| listing.position = 0);
        next(stream, place);
    };
    scandir scandir64: (path: Text, list: *mut *mut Entry, filter: Filter, order: Order) -> Count =
        |next| match concerns_us(AT_FDCWD, path) {
            true => scan(AT_FDCWD, path, list, filter, order),
            false => next(path, list, filter, order),
        };
    scandirat scandirat64:
        (at: c_int, path: Text, list: *mut *mut Entry, filter: Filter, order: Order) -> Count =
        |next| match concerns_us(at, path) {
            true => scan(at, path, list, filter, order),
            false => next(at, path, list, filter, order),
        };
}

/// Whether `path` may be a directory of ours, or one that has additions.
///
/// # Safety
///
/// It must be null or a string.
pub unsafe fn concerns_us(base: c_int, path: Text) -> bool {
    // SAFETY: the caller's promise.
    let (is_suspect, text) = unsafe {
        (Lookup::at(base, path, 0).suspect().is_some(), path.as_ref().map(|it| CStr::from_ptr(it)))
    };
    let is_near = |path: &[u8]| {
        let is_above_or_inside = |base: &[u8]| may_list(base) || may_enter(base);
        path.starts_with(b"/") || bases::path_of(base, &mut [0; _]).is_some_and(is_above_or_inside)
    };
    text.map(CStr::to_bytes).is_some_and(|path| (is_suspect || may_list(path)) && is_near(path))
}

/// Takes note of a new stream if its directory has additions, and returns it.
///
/// # Safety
///
/// It must be null or open.
unsafe fn adopt(stream: Stream) -> Stream {
    if !stream.is_null() {
        // SAFETY: the caller's promise.
        let (fd, file) =
            unsafe { (libc::dirfd(stream), BorrowedFd::borrow_raw(libc::dirfd(stream))) };
        // This call is much cheaper than that for the path.
        let kind = rustix::fs::fstatfs(file).map(|status| status.f_type);
        if matches!(kind, Ok(libc::SYSFS_MAGIC | libc::TMPFS_MAGIC)) {
            Listing::of(fd).map(|listing| LISTINGS.insert(stream.addr(), Box::new(listing)));
        }
    }
    stream
}

impl Listing {
    #[inline(never)]
    fn of(fd: c_int) -> Option<Self> {
        let mut room = [0; _];
        let path = bases::path_of(fd, &mut room).filter(|path| may_list(path))?;
        let additions = with_host(|host| Ok(sysfs::additions(host, path))).ok()??;
        Some(Self { additions: additions.iter().map(entry).collect(), position: 0 })
    }

    /// The next entry.
    ///
    /// # Safety
    ///
    /// `next` must be `readdir` on its stream.
    unsafe fn read(&mut self, next: impl Fn() -> Entry) -> Entry {
        let before = errno();
        set_errno(0);
        // SAFETY: each entry has a name.
        let is_hidden = |entry| unsafe { self.additions.iter().any(|it| name(it) == name(entry)) };
        let mut entry = next();
        while !entry.is_null() && is_hidden(entry) {
            entry = next();
        }
        if errno() != 0 {
            return entry;
        }
        set_errno(before);
        match self.additions.get_mut(self.position).filter(|_| entry.is_null()) {
            Some(addition) => {
                self.position += 1;
                addition
            }
            None => entry,
        }
    }
}

fn entry(addition: &Addition) -> dirent64 {
    let mut d_name = [0; _];
    d_name.iter_mut().zip(addition.name.bytes()).for_each(|(to, byte)| *to = byte as c_char);
    let d_type = if addition.target.is_none() { libc::DT_DIR } else { libc::DT_LNK };
    // Programs skip an entry whose inode is zero.
    dirent64 { d_ino: 1, d_off: 0, d_reclen: size_of::<dirent64>() as u16, d_type, d_name }
}

/// # Safety
///
/// `entry` must be valid up to the end of its name, which may come before that of the struct.
pub unsafe fn name<'a>(entry: *const dirent64) -> &'a CStr {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr((&raw const (*entry).d_name).cast()) }
}

/// # Safety
///
/// `entry` must be valid, and `room` must hold one with the longest name.
unsafe fn copy(entry: Entry, room: Entry) -> Entry {
    // SAFETY: the caller's promise.
    unsafe {
        let length = mem::offset_of!(dirent64, d_name) + name(entry).count_bytes() + 1;
        ptr::copy_nonoverlapping(entry.cast::<u8>(), room.cast(), length);
    }
    room
}

/// `scandirat`. The C library's own would go past the hooks.
///
/// # Safety
///
/// The arguments must suit that function.
unsafe fn scan(at: c_int, path: Text, to: *mut *mut Entry, filter: Filter, order: Order) -> c_int {
    let mut kept = Vec::<Entry>::new();
    // SAFETY: the caller's promise. Each entry is copied before the next is read.
    unsafe {
        let fd = libc::openat(at, path, libc::O_DIRECTORY | libc::O_CLOEXEC);
        let stream = if fd < 0 { return -1 } else { libc::fdopendir(fd) };
        if stream.is_null() {
            keeping_errno(|| libc::close(fd));
            return -1;
        }
        while let Some(entry) = ptr::NonNull::new(libc::readdir64(stream)) {
            if filter.is_none_or(|filter| filter(entry.as_ptr()) != 0) {
                let room: Entry = libc::malloc(size_of::<dirent64>()).cast();
                kept.push(if room.is_null() { room } else { copy(entry.as_ptr(), room) });
            }
        }
        libc::closedir(stream);
        let list: *mut Entry = libc::calloc(kept.len() + 1, size_of::<Entry>()).cast();
        if list.is_null() || kept.contains(&ptr::null_mut()) {
            kept.into_iter().chain([list.cast()]).for_each(|block| libc::free(block.cast()));
            return Count::failure(libc::ENOMEM);
        }
        ptr::copy_nonoverlapping(kept.as_ptr(), list, kept.len());
        if order.is_some() {
            libc::qsort(list.cast(), kept.len(), size_of::<Entry>(), order);
        }
        to.write(list);
    }
    kept.len() as c_int
}
