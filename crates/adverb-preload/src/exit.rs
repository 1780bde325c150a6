//! Stands in for the C library's functions that end or replace the program without running its
//! destructors, so that the NIC can tell its peers on other hosts, and a failure is explained.
//!
//! Each hook is as safe as the function behind it: in a signal handler, and after `vfork`.

use std::arch::naked_asm;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr::{self, NonNull};

use adverb_nic::{before_exit, may_exit};

use crate::edge::{Convention, Count, Next};
use crate::last_refusal;

type Text = *const c_char;
type List = *const Text;

/// Defines each hook, which calls the function that it hides through `$wrapper`.
macro_rules! hooks {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $wrapper:expr;)+) => {
        $(#[allow(non_snake_case)]
        mod $name {
            use super::*;

            pub static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));

            #[unsafe(export_name = stringify!($name))]
            pub unsafe extern "C-unwind" fn hook($($argument: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                let Some(next) = NEXT.get() else { return Count::failure(libc::ENOSYS) };
                // SAFETY: the function has this signature, and the caller keeps its contract.
                $wrapper(|| unsafe { transmute::<NonNull<c_void>, Function>(next)($($argument),*) })
            }
        })+

        /// `dlsym` is not safe in a signal handler, so it is called as the library loads.
        extern "C" fn look_up_all() {
            $($name::NEXT.get();)+
        }
    };
}

// Those that never return are given a result all the same.
hooks! {
    _exit(status: c_int) -> c_int = |next| exiting(status, next);
    _Exit(status: c_int) -> c_int = |next| exiting(status, next);

    // A handler of SIGABRT may jump back into the program.
    abort() -> c_int = aborting;
    __assert_fail(condition: Text, file: Text, line: c_uint, function: Text) -> c_int = aborting;
    raise(signal: c_int) -> c_int = |next| raising(signal, next);

    execv(path: Text, arguments: List) -> c_int = may_exit;
    execvp(file: Text, arguments: List) -> c_int = may_exit;
    execve(path: Text, arguments: List, variables: List) -> c_int = may_exit;
    execvpe(file: Text, arguments: List, variables: List) -> c_int = may_exit;
    fexecve(fd: c_int, arguments: List, variables: List) -> c_int = may_exit;
    execveat(at: c_int, path: Text, arguments: List, variables: List, flags: c_int) -> c_int = may_exit;
}

#[used]
#[unsafe(link_section = ".init_array")]
static LOOK_UP_ALL: extern "C" fn() = look_up_all;

fn exiting(status: c_int, next: impl FnOnce() -> c_int) -> c_int {
    if status != 0 {
        last_refusal::show();
    }
    before_exit();
    next()
}

fn aborting(next: impl FnOnce() -> c_int) -> c_int {
    last_refusal::show();
    may_exit(next)
}

/// A handler of a fatal signal often ends by restoring the default action and raising it again.
fn raising(signal: c_int, next: impl FnOnce() -> c_int) -> c_int {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: it only fills `action`, for which zeros are valid too.
    let handler = unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction
    };
    if handler == libc::SIG_DFL { may_exit(next) } else { next() }
}

/// Defines `execl` and its like, since Rust cannot define a variadic function. Each pushes the
/// arguments that came in registers, which makes one list with those on the stack, and passes that on.
macro_rules! variadic_hooks {
    ($($name:ident => $target:path;)+) => {$(
        // SAFETY: it keeps the stack aligned, restores it, and changes no register that is preserved.
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "pop r11; push r9; push r8; push rcx; push rdx; push rsi",
                "mov rsi, rsp; push r11; call {}",
                "pop r11; add rsp, 40; push r11; ret",
                sym $target,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x29, x30, [sp, -80]!; str x1, [sp, 24]",
                "stp x2, x3, [sp, 32]; stp x4, x5, [sp, 48]; stp x6, x7, [sp, 64]",
                "add x1, sp, 24; bl {}",
                "ldp x29, x30, [sp], 80; ret",
                sym $target,
            );
        }
    )+};
}

variadic_hooks! {
    execl => execv::hook;
    execlp => execvp::hook;
    execle => exec_with_variables;
}

/// # Safety
///
/// As `execle`, whose variables follow the null pointer that ends its arguments.
unsafe extern "C" fn exec_with_variables(path: Text, arguments: List) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let count = (0..).take_while(|&n| !arguments.add(n).read().is_null()).count();
        execve::hook(path, arguments, arguments.add(count + 1).read().cast())
    }
}
