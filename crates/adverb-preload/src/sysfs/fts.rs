//! The `fts` functions, for walks near our tree. The C library's own would go past the hooks.

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_void};
use std::mem;
use std::ptr::{self, NonNull};

use libc::AT_FDCWD;

use super::listings::{self, concerns_us};
use super::paths::status;
use super::redirect::errno;
use super::table::Table;
use super::{Opaque, Text};
use crate::edge::{Convention, Count, set_errno};

/// The options of `fts_open`. A walk here never changes directory, and always gets each status.
pub mod option {
    pub const COMFOLLOW: i32 = 0x01;
    pub const LOGICAL: i32 = 0x02;
    pub const SEEDOT: i32 = 0x20;
    pub const XDEV: i32 = 0x40;
    pub const ALL: i32 = 0xff;
}

/// The values of `fts_info`.
pub mod info {
    pub const DIRECTORY: u16 = 1;
    pub const CYCLE: u16 = 2;
    pub const OTHER: u16 = 3;
    pub const UNREADABLE: u16 = 4;
    pub const DOT: u16 = 5;
    pub const AFTER_DIRECTORY: u16 = 6;
    pub const FILE: u16 = 8;
    pub const NO_STATUS: u16 = 10;
    pub const LINK: u16 = 12;
    pub const BROKEN_LINK: u16 = 13;
}

/// What `fts_set` leaves in an entry. That function needs no hook.
pub mod instruction {
    pub const AGAIN: u16 = 1;
    pub const FOLLOW: u16 = 2;
    pub const NONE: u16 = 3;
    pub const SKIP: u16 = 4;
}

type Order = Option<unsafe extern "C" fn(*const c_void, *const c_void) -> c_int>;

/// `FTSENT`, followed by what its pointers lead to.
#[repr(C)]
pub struct Entry {
    cycle: *mut Entry,
    parent: *mut Entry,
    next: *mut Entry,
    number: c_long,
    pointer: *mut c_void,
    access_path: Text,
    pub path: Text,
    pub errno: c_int,
    link_fd: c_int,
    pub path_length: u16,
    pub name_length: u16,
    inode: libc::ino_t,
    device: libc::dev_t,
    links: libc::nlink_t,
    pub level: i16,
    pub info: u16,
    flags: u16,
    pub instruction: u16,
    status_pointer: *mut libc::stat,
    name: [c_char; 256],
    pub status: libc::stat,
}

/// An entry, which the program may write through its pointer, and its path.
struct Owned(NonNull<Entry>, CString);

/// The entries of one directory, and the index of the one that the walk has reached.
struct Level(Vec<Owned>, usize);

/// A walk. Its address serves as the `FTS`, whose fields are all left zero.
#[repr(C)]
pub struct Walk {
    fts: [usize; 9],
    options: c_int,
    order: Order,
    /// The parent of the roots.
    top: Owned,
    levels: Vec<Level>,
    has_started: bool,
    /// The entries of the current directory, if the program has asked for them.
    children: Option<Vec<Owned>>,
}

static WALKS: Table<Walk> = Table::new();

hooks! {
    fts_open fts64_open: (roots: *const Text, options: c_int, order: Order) -> Opaque = |next| {
        let paths = (0..).map(|index| *roots.add(index)).take_while(|path| !path.is_null());
        if options & !option::ALL != 0 || !paths.clone().any(|path| concerns_us(AT_FDCWD, path)) {
            return next(roots, options, order);
        }
        let walk = Box::new(Walk::new(paths.map(|path| CStr::from_ptr(path)), options, order));
        let handle = ptr::from_ref(&*walk).cast_mut().cast::<c_void>();
        if WALKS.insert(handle.addr(), walk) { handle } else { next(roots, options, order) }
    };
    fts_read fts64_read: (walk: Opaque) -> *mut Entry =
        |next| WALKS.get(walk.addr()).map_or_else(|| next(walk), Walk::read);
    fts_children fts64_children: (walk: Opaque, options: c_int) -> *mut Entry =
        |next| WALKS.get(walk.addr()).map_or_else(|| next(walk, options), Walk::children);
    fts_close fts64_close: (walk: Opaque) -> Count =
        |next| WALKS.remove(walk.addr()).map_or_else(|| next(walk), |_| 0);
}

impl Owned {
    fn new(path: CString, parent: *mut Entry, level: i16) -> Self {
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        // SAFETY: zeros are valid for every field.
        let mut entry: Box<Entry> = Box::new(unsafe { mem::zeroed() });
        entry.name[..255].iter_mut().zip(name).for_each(|(to, &byte)| *to = byte as c_char);
        (entry.path, entry.access_path) = (path.as_ptr(), path.as_ptr());
        (entry.path_length, entry.name_length) = (path.count_bytes() as u16, name.len() as u16);
        (entry.parent, entry.level, entry.instruction) = (parent, level, instruction::NONE);
        let mut owned = Self(Box::leak(entry).into(), path);
        owned.get().status_pointer = &raw mut owned.get().status;
        owned
    }

    fn get(&mut self) -> &mut Entry {
        // SAFETY: it is alive, and the program does not touch it during a call.
        unsafe { self.0.as_mut() }
    }

    /// Gets its status, and with that its kind.
    fn examine(&mut self, follow: bool) {
        let entry = self.get();
        // SAFETY: the path is a string, and each entry's parent outlives it.
        unsafe {
            let was_followed = follow && status::<true>(entry.path, &mut entry.status) == 0;
            if !was_followed && status::<false>(entry.path, &mut entry.status) != 0 {
                (entry.info, entry.errno) = (info::NO_STATUS, errno());
                return;
            }
            let libc::stat { st_dev, st_ino, st_nlink, st_mode, .. } = entry.status;
            (entry.device, entry.inode, entry.links) = (st_dev, st_ino, st_nlink);
            entry.cycle = entry.parent;
            while entry.cycle.as_ref().is_some_and(|it| (it.device, it.inode) != (st_dev, st_ino)) {
                entry.cycle = (*entry.cycle).parent;
            }
            let is_dot = matches!(CStr::from_ptr(entry.name.as_ptr()).to_bytes(), b"." | b"..");
            entry.info = match st_mode & libc::S_IFMT {
                libc::S_IFDIR if is_dot && entry.level > 0 => info::DOT,
                libc::S_IFDIR if !entry.cycle.is_null() => info::CYCLE,
                libc::S_IFDIR => info::DIRECTORY,
                libc::S_IFLNK if follow => info::BROKEN_LINK,
                libc::S_IFLNK => info::LINK,
                libc::S_IFREG => info::FILE,
                _ => info::OTHER,
            };
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it came from a box in `new`.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Walk {
    pub fn new<'a>(roots: impl Iterator<Item = &'a CStr>, options: c_int, order: Order) -> Self {
        let top = Owned::new(CString::default(), ptr::null_mut(), -1);
        let (fts, levels, has_started, children) = Default::default();
        let mut walk = Self { fts, options, order, top, levels, has_started, children };
        let roots = walk.make_entries(roots.map(Into::into).collect(), walk.top.0.as_ptr(), 0);
        walk.levels.push(Level(roots, 0));
        walk
    }

    /// `fts_read`.
    pub fn read(&mut self) -> *mut Entry {
        if mem::replace(&mut self.has_started, true) && self.revisit() {
            return self.current_pointer();
        }
        while let Some(entry) = self.current() {
            match mem::replace(&mut entry.get().instruction, instruction::NONE) {
                instruction::SKIP => self.step(),
                instruction => {
                    if instruction == instruction::FOLLOW {
                        entry.examine(true);
                    }
                    return self.current_pointer();
                }
            }
        }
        self.levels.pop();
        self.current().into_iter().for_each(|parent| parent.get().info = info::AFTER_DIRECTORY);
        set_errno(0);
        self.current_pointer()
    }

    /// Passes over the remaining entries of the current one's directory.
    pub fn skip_siblings(&mut self) {
        self.levels.last_mut().into_iter().for_each(|Level(entries, at)| entries.truncate(*at + 1));
    }

    /// Returns whether the current entry is to be given again. If not, it moves on from that.
    fn revisit(&mut self) -> bool {
        let (options, children) = (self.options, self.children.take());
        let root = self.levels.first_mut().and_then(|Level(roots, at)| roots.get_mut(*at));
        let home = root.map(|root| root.get().device).filter(|_| options & option::XDEV != 0);
        let Some(entry) = self.current() else { return false };
        match (mem::replace(&mut entry.get().instruction, instruction::NONE), entry.get().info) {
            (instruction::AGAIN, _) => entry.examine(options & option::LOGICAL != 0),
            (instruction::FOLLOW, info::LINK | info::BROKEN_LINK) => entry.examine(true),
            (instruction, info::DIRECTORY) => {
                let is_foreign = home.is_some_and(|home| home != entry.get().device);
                if instruction == instruction::SKIP || is_foreign {
                    entry.get().info = info::AFTER_DIRECTORY;
                    return true;
                }
                let Some(entries) = children.or_else(|| self.list()) else { return true };
                self.levels.push(Level(entries, 0));
                return false;
            }
            _ => {
                self.step();
                return false;
            }
        }
        true
    }

    /// `fts_children`.
    fn children(&mut self) -> *mut Entry {
        let first = |list: &[Owned]| list.first().map_or(ptr::null_mut(), |it| it.0.as_ptr());
        if !self.has_started {
            return first(&self.levels[0].0);
        }
        if self.current().is_some_and(|entry| entry.get().info == info::DIRECTORY) {
            self.children = self.list();
            if self.children.is_none() {
                return <*mut Entry>::failure(errno());
            }
        }
        set_errno(0);
        first(self.children.as_deref().unwrap_or_default())
    }

    /// The entries of the current directory. If that cannot be read, it is marked so.
    fn list(&mut self) -> Option<Vec<Owned>> {
        let (shows_dots, directory) = (self.options & option::SEEDOT != 0, self.current()?);
        let (path, mut paths) = (directory.1.to_bytes(), Vec::new());
        let prefix = path.strip_suffix(b"/").unwrap_or(path);
        // SAFETY: the path is a string, and each name is copied before the next is read.
        unsafe {
            let stream = libc::opendir(directory.1.as_ptr());
            if stream.is_null() {
                (directory.get().info, directory.get().errno) = (info::UNREADABLE, errno());
                return None;
            }
            while let Some(entry) = NonNull::new(libc::readdir64(stream)) {
                let name = listings::name(entry.as_ptr()).to_bytes();
                if shows_dots || !matches!(name, b"." | b"..") {
                    paths.extend(CString::new([prefix, b"/", name].concat()));
                }
            }
            libc::closedir(stream);
        }
        let (parent, level) = (directory.0.as_ptr(), directory.get().level + 1);
        Some(self.make_entries(paths, parent, level))
    }

    /// Entries for these paths, in order and linked.
    fn make_entries(&self, paths: Vec<CString>, parent: *mut Entry, level: i16) -> Vec<Owned> {
        let following = option::LOGICAL | if level == 0 { option::COMFOLLOW } else { 0 };
        let mut entries = Vec::from_iter(paths.into_iter().map(|it| Owned::new(it, parent, level)));
        entries.iter_mut().for_each(|entry| entry.examine(self.options & following != 0));
        if let Some(order) = self.order {
            entries.sort_by(|a, b| {
                // SAFETY: the program's function compares two pointers to pointers to entries.
                unsafe { order((&raw const a.0).cast(), (&raw const b.0).cast()) }.cmp(&0)
            });
        }
        for index in 1..entries.len() {
            entries[index - 1].get().next = entries[index].0.as_ptr();
        }
        entries
    }

    fn current(&mut self) -> Option<&mut Owned> {
        self.levels.last_mut().and_then(|Level(entries, at)| entries.get_mut(*at))
    }

    fn current_pointer(&mut self) -> *mut Entry {
        self.current().map_or(ptr::null_mut(), |entry| entry.0.as_ptr())
    }

    fn step(&mut self) {
        self.levels.last_mut().into_iter().for_each(|level| level.1 += 1);
    }
}
