//! Stands in for the C library's functions by which a daemon confines itself.
//!
//! Every program under `adverb run` calls these. Those that close descriptors are as safe as the
//! functions behind them: in a signal handler, and after any kind of fork.

mod by_number;
mod descriptors;
mod privileges;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr::NonNull;

use libc::uid_t;

pub use self::descriptors::closing;
use self::descriptors::{closing_from, closing_range, replacing};
use self::privileges::{changing, entering, unsharing};
use crate::edge::{self, Convention, Count, Next, set_errno};
use crate::sysfs::duplicated;

/// Defines each hook. Its body gets `next`, the function that it hides.
macro_rules! hooks {
    ($($name:ident($($argument:ident: $type:ty),*) = |$next:ident| $body:expr;)+) => {
        $(mod $name {
            use super::*;

            pub static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));

            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C-unwind" fn hook($($argument: $type),*) -> c_int {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> c_int;
                let Some(next) = NEXT.get() else { return Count::failure(libc::ENOSYS) };
                // SAFETY: the function has this signature, and the caller keeps its contract.
                let $next = |$($argument),*| unsafe {
                    transmute::<NonNull<c_void>, Function>(next)($($argument),*)
                };
                $body
            }
        })+

        /// `dlsym` is not safe in a signal handler, so it is called as the library loads.
        fn look_up_all() {
            $($name::NEXT.get();)+
        }
    };
}

// `closefrom` is given a result all the same.
hooks! {
    close(fd: c_int) = |next| closing(fd, || next(fd));
    closefrom(first: c_int) = |next| closing_from(first, next);
    close_range(first: c_uint, last: c_uint, flags: c_int) =
        |next| closing_range(first, last, flags, |first, last| next(first, last, flags));
    dup2(fd: c_int, to: c_int) = |next| replacing(fd, to, || duplicated(fd, next(fd, to)));
    dup3(fd: c_int, to: c_int, flags: c_int) =
        |next| replacing(fd, to, || duplicated(fd, next(fd, to, flags)));

    setuid(user: uid_t) = |next| changing(|| next(user));
    seteuid(user: uid_t) = |next| changing(|| next(user));
    setreuid(real: uid_t, effective: uid_t) = |next| changing(|| next(real, effective));
    setresuid(real: uid_t, effective: uid_t, saved: uid_t) =
        |next| changing(|| next(real, effective, saved));
    capset(header: *mut c_void, sets: *const c_void) = |next| changing(|| next(header, sets));
    chroot(path: *const c_char) = |next| changing(|| next(path));
    unshare(flags: c_int) = |next| unsharing(flags, next);
    setns(fd: c_int, flags: c_int) = |next| entering(flags, |flags| next(fd, flags));
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    unnoticed(|| {
        look_up_all();
        by_number::look_up();
        privileges::prepare_descendants();
    });
}

/// Runs a part of a hook that leaves `errno` alone, and can neither be cancelled nor unwind.
fn unnoticed(part: impl FnOnce()) {
    let errno = errno();
    edge::control::<(), _>("confining the process", || {
        part();
        Ok(())
    });
    set_errno(errno);
}

fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// Runs a call that fails with -1 by way of `runner`, which may change `errno` afterwards.
fn through(runner: fn(&mut dyn FnMut()), mut call: impl FnMut() -> c_int) -> c_int {
    let mut outcome = (0, 0);
    runner(&mut || outcome = (call(), errno()));
    set_errno(outcome.1);
    outcome.0
}
