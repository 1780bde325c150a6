//! The explanation that is printed only if the program fails.
//!
//! Correct programs probe for features and addresses, so a [routine](Error::routine) refusal is not
//! explained at once. The latest is kept until the program gets further, and shown if it fails first.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Once};
use std::{fmt, io, mem, process, ptr};

use adverb_verbs::{Error, Result};

use crate::report;

/// It is only ever tried: a signal handler or a forked child may find it held.
static KEPT: Mutex<Option<Kept>> = Mutex::new(None);
/// How many explanations have been printed or kept.
static EXPLANATIONS: AtomicU32 = AtomicU32::new(0);
/// How many calls of [`cleaning_up`] are under way.
static CLEANUPS: AtomicU32 = AtomicU32::new(0);

struct Kept {
    /// It is ready to print, since the program may end where it cannot allocate.
    line: String,
    errno: c_int,
    process: u32,
}

impl Kept {
    /// Programs meet their peers over TCP after they have looked at the device, and often fail there.
    fn explains_failure(&self) -> bool {
        let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
        let of_socket = [libc::ECONNREFUSED, libc::EADDRINUSE, libc::EHOSTUNREACH].contains(&errno);
        self.process == process::id() && (errno == self.errno || !of_socket)
    }
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Runs the body of the entry point `name`, and keeps its refusal if that is routine.
pub fn watch<T>(name: &str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let before = EXPLANATIONS.load(Ordering::Relaxed);
    let outcome = body();
    match &outcome {
        Ok(_) if is_progress(name) => replace(None),
        // If this call failed because one within it did, that one has the reason.
        Err(error) if is_probe(error) && EXPLANATIONS.load(Ordering::Relaxed) == before => {
            let name = name.trim_start_matches('_');
            keep(format_args!("the program failed after {name}: {error}"), error.errno());
        }
        _ => {}
    }
    outcome
}

/// Notes that the program has learnt that a port of the software NIC is InfiniBand.
pub fn note_infiniband(port: u8) {
    let advice = adverb_nic::ROCE_ADVICE;
    keep(
        format_args!("the program failed after finding that port {port} is InfiniBand; {advice}"),
        0,
    );
}

/// Notes that a newer explanation has been printed.
pub fn supersede() {
    EXPLANATIONS.fetch_add(1, Ordering::Relaxed);
    replace(None);
}

/// Runs the body of a verb that gives an object up. Nothing within that is progress.
pub fn cleaning_up<T>(body: impl FnOnce() -> T) -> T {
    CLEANUPS.fetch_add(1, Ordering::Relaxed);
    let result = body();
    CLEANUPS.fetch_sub(1, Ordering::Relaxed);
    result
}

/// Prints what is kept, as the program fails without `exit`. It is safe in a signal handler.
pub fn show() {
    if let Ok(mut kept) = KEPT.try_lock()
        && let Some(kept) = kept.take_if(|kept| kept.explains_failure())
    {
        report::print(&kept.line);
        mem::forget(kept);
    }
}

extern "C" fn exiting(status: c_int, _: *mut c_void) {
    let kept = KEPT.try_lock().ok().and_then(|mut kept| kept.take());
    if let Some(kept) = kept.filter(|kept| status != 0 && kept.explains_failure()) {
        report::once(format_args!("{}", kept.line));
    }
}

/// A program that is giving up may still ask questions, and free the answers.
fn is_progress(name: &str) -> bool {
    CLEANUPS.load(Ordering::Relaxed) == 0
        && !["query", "_get_", "free", "close"].iter().any(|word| name.contains(word))
}

/// Two errnos are only answers. `ENODATA` is for an empty entry of a table, and `EPROTONOSUPPORT`
/// tells a stock library to send its command in the older way.
fn is_probe(error: &Error) -> bool {
    error.is_routine() && !matches!(error.errno(), libc::ENODATA | libc::EPROTONOSUPPORT)
}

fn keep(message: fmt::Arguments<'_>, errno: c_int) {
    static HANDLER: Once = Once::new();
    if !report::is_quiet() {
        // SAFETY: the handler ignores its argument, and this library is never unloaded.
        HANDLER.call_once(|| _ = unsafe { on_exit(exiting, ptr::null_mut()) });
        EXPLANATIONS.fetch_add(1, Ordering::Relaxed);
        replace(Some(Kept { line: message.to_string(), errno, process: process::id() }));
    }
}

fn replace(new: Option<Kept>) {
    if let Ok(mut kept) = KEPT.try_lock() {
        *kept = new;
    }
}
