//! What a process holds under `--strict`: its objects, and the memory that a NIC would pin.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::{process, ptr};

use rustix::process::{Resource, getrlimit};

/// A kind of object, in the order in which they are destroyed.
#[derive(Clone, Copy)]
pub enum Kind {
    Flow,
    Qp,
    Table,
    Wq,
    Srq,
    Cq,
    Window,
    Region,
    Ah,
    Pd,
}

const NAMES: [&str; 10] = [
    "ibv_flow",
    "ibv_qp",
    "ibv_rwq_ind_table",
    "ibv_wq",
    "ibv_srq",
    "ibv_cq",
    "ibv_mw",
    "ibv_mr",
    "ibv_ah",
    "ibv_pd",
];

/// The process that the counts are of. A forked child starts its own.
static OWNER: AtomicU32 = AtomicU32::new(0);
static LIVE: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; NAMES.len()];
/// The PDs that are meant to outlive the program's use of them.
static LASTING: AtomicU64 = AtomicU64::new(0);
static IS_EXCUSED: AtomicBool = AtomicBool::new(false);
static PINNED: AtomicU64 = AtomicU64::new(0);

#[used]
// SAFETY: the section holds functions of this type, which the loader calls at exit.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = unload;

/// Starts to count for this process, if that has not begun.
pub fn begin() {
    if OWNER.swap(process::id(), Relaxed) != process::id() {
        LIVE.iter().chain([&LASTING, &PINNED]).for_each(|count| count.store(0, Relaxed));
    }
}

pub fn created(kind: Kind) {
    LIVE[kind as usize].fetch_add(1, Relaxed);
}

pub fn destroyed(kind: Kind) {
    LIVE[kind as usize].fetch_sub(1, Relaxed);
}

/// Says that the PD just allocated is a library's own, and lasts as long as the process. `--strict`
/// then does not report it as a leak.
pub fn excuse_pd() {
    LASTING.fetch_add(1, Relaxed);
}

/// Says that objects which the program has destroyed may still be there when it exits. `--strict`
/// then reports no leaks.
pub fn excuse_leaks() {
    IS_EXCUSED.store(true, Relaxed);
}

/// Memory that a NIC would have pinned, for as long as this lives.
pub struct Pinned(u64);

impl Pinned {
    /// Linux charges for each region's whole pages, even where regions overlap.
    pub fn new(address: usize, length: u64) -> Self {
        let page = rustix::param::page_size() as u64;
        let bytes = (address as u64 % page + length).next_multiple_of(page);
        let before = PINNED.fetch_add(bytes, Relaxed);
        if let Some(limit) = getrlimit(Resource::Memlock).current
            && (before..before + bytes).contains(&limit)
        {
            adverb_sys::tally::finding(format_args!(
                "ibv_reg_mr: {} KiB are now registered, but `ulimit -l` is {}: a NIC \
                 refuses that with ENOMEM, unless the process has CAP_IPC_LOCK",
                (before + bytes) >> 10,
                limit >> 10
            ));
        }
        Self(bytes)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        PINNED.fetch_sub(self.0, Relaxed);
    }
}

/// The destructors of other libraries may still clean up. They run within one of the handlers of
/// `exit`, so a handler that is added now runs after them all.
extern "C" fn unload() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn report(_status: c_int, _: *mut c_void) {
        if let leaks @ [_, ..] = &leaks()[..] {
            adverb_sys::tally::finding(format_args!(
                "at exit, these were never destroyed: {}",
                leaks.join(", ")
            ));
        }
    }
    if OWNER.load(Relaxed) == process::id() && !IS_EXCUSED.load(Relaxed) && !leaks().is_empty() {
        // SAFETY: a library with queues still open has threads too, and so is not being unmapped.
        unsafe { on_exit(report, ptr::null_mut()) };
    }
}

fn leaks() -> Vec<String> {
    let mut counts = LIVE.each_ref().map(|count| count.load(Relaxed));
    counts[Kind::Pd as usize] = counts[Kind::Pd as usize].saturating_sub(LASTING.load(Relaxed));
    let live = counts.into_iter().zip(NAMES).filter(|&(count, _)| count != 0);
    live.map(|(count, name)| format!("{count} {name}")).collect()
}
