//! `glob`, whose own reading of directories would go past the hooks.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;

use super::paths::status;
use super::{Opaque, Text};
use crate::loaded;

const ALTDIRFUNC: c_int = 1 << 9;
/// From this version on, `glob` calls the `lstat` among the functions that it is given.
const WITH_LSTAT: &CStr = c"GLIBC_2.27";
const FIRST_VERSION: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

type Function = unsafe extern "C-unwind" fn(Text, c_int, Opaque, *mut Glob) -> c_int;

/// `glob_t`.
#[repr(C)]
struct Glob {
    count: usize,
    paths: *mut *mut c_char,
    reserved: usize,
    flags: c_int,
    /// `closedir`, `readdir`, `opendir`, `lstat` and `stat`.
    functions: [*const c_void; 5],
}

hooks! {
    glob glob64: (pattern: Text, flags: c_int, on_error: Opaque, found: *mut Glob) -> c_int = |next| {
        if found.is_null() {
            return next(pattern, flags, on_error, found);
        }
        if flags & ALTDIRFUNC != 0 {
            return version_for((*found).functions[2]).unwrap_or(next)(pattern, flags, on_error, found);
        }
        (*found).functions = [
            libc::closedir as _,
            libc::readdir64 as _,
            libc::opendir as _,
            status::<false> as _,
            status::<true> as _,
        ];
        let outcome = next(pattern, flags | ALTDIRFUNC, on_error, found);
        (*found).flags &= !ALTDIRFUNC;
        outcome
    };
}

/// The older `glob`, if the program that has this `opendir` of its own was linked to that. Such a
/// program, as GNU make 4.2 is, gives no `lstat`.
fn version_for(opendir: *const c_void) -> Option<Function> {
    if loaded::names_version(opendir.addr(), WITH_LSTAT) {
        return None;
    }
    // SAFETY: the names are strings, and that version has the same type.
    unsafe { transmute(libc::dlvsym(libc::RTLD_NEXT, c"glob".as_ptr(), FIRST_VERSION.as_ptr())) }
}
