//! What keeps a thread's cancellation and its signal handlers from breaking into a verb.
//!
//! With hardware, a verb that takes the device's locks is a system call, which neither can enter.
//! Here each thread counts the verbs that it is in. A cancellation, or a handler's teardown, that
//! finds it in one is left for the thread to carry out as that verb ends.
//!
//! Asynchronous cancellation unwinds from any instruction, and Rust aborts if that is in a function
//! with a landing pad. So until cancellation is held off, the code here owns nothing, and calls
//! only `extern "C"` functions, which cannot panic.

use std::alloc::{GlobalAlloc, Layout, System};
use std::arch::{asm, global_asm};
use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, compiler_fence};

use adverb_sys::errno::keeping_errno;
use adverb_sys::thread::{fence_all_threads, thread_id};
use adverb_verbs::{Error, Result};

use super::{Next, contain, with_stack};

/// The thread has been cancelled, so each verb must hold that off.
const CANCELLED: u32 = 1 << 0;
/// The C library has yet to be told so.
const UNDELIVERED: u32 = 1 << 1;
const HAS_POSTPONED: u32 = 1 << 2;

/// A thread's state, which starts as zeros.
#[repr(C)]
struct Thread {
    /// How many verbs it is in.
    depth: AtomicU32,
    /// How many of them have [called out](calling_out).
    callouts: AtomicU32,
    attention: AtomicU32,
    /// The latest first.
    postponed: AtomicPtr<Postponed>,
}

/// A verb that a signal handler has called. It starts a block that goes on with the verb's body.
#[repr(C)]
struct Postponed {
    next: *mut Self,
    name: &'static str,
    run: unsafe fn(*mut Self) -> Result<()>,
}

// `thread_local!` costs a call in a shared library, and cannot reach another thread's value.
global_asm!(
    ".pushsection .tbss, \"awT\", %nobits",
    ".globl adverb_thread; .hidden adverb_thread; .type adverb_thread, %tls_object",
    ".balign 8; adverb_thread: .zero {}",
    ".popsection",
    const size_of::<Thread>(),
);

/// Runs a post or a poll. `verb` must be no more than the call of an `extern "C"` function that is
/// never inlined.
#[inline(always)]
pub fn guarded<T: Copy>(verb: impl FnOnce() -> T + Copy) -> T {
    let thread = Thread::current();
    if thread.count(1) {
        adverb_verbs::cold_path();
        thread.count(-1);
        return uncancelled(verb);
    }
    let result = verb();
    if thread.count(-1) {
        adverb_verbs::cold_path();
        uncancelled(|| ());
    }
    result
}

/// Runs any verb, with cancellation held off. `verb` must not panic.
#[inline(never)]
pub extern "C" fn uncancelled<T: Copy>(verb: impl FnOnce() -> T) -> T {
    const DEFERRED: c_int = 0;
    const DISABLED: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcanceltype(kind: c_int, previous: &mut c_int) -> c_int;
        safe fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
    }
    #[inline(never)]
    extern "C" fn run<T>(verb: impl FnOnce() -> T) -> T {
        let thread = Thread::current();
        thread.count(1);
        let result = verb();
        if thread.count(-1) && thread.depth.load(Relaxed) == 0 {
            keeping_errno(|| thread.catch_up());
        }
        result
    }
    let (mut kind, mut state) = (0, 0);
    // A cancellation whose signal is already on its way heeds only the type.
    pthread_setcanceltype(DEFERRED, &mut kind);
    pthread_setcancelstate(DISABLED, &mut state);
    let result = run(verb);
    pthread_setcancelstate(state, &mut 0);
    pthread_setcanceltype(kind, &mut 0);
    result
}

/// Runs `body`, the rest of the verb `name`, which gives something up. If a signal handler called
/// the verb in the middle of another, whose locks it may need, it succeeds now and runs later.
pub fn tear_down<F: FnOnce() -> Result<()> + 'static>(name: &'static str, body: F) -> Result<()> {
    #[repr(C)]
    struct Block<F>(Postponed, F);
    unsafe fn run<F: FnOnce() -> Result<()>>(block: *mut Postponed) -> Result<()> {
        // SAFETY: it is the block that was filled below, and is run once.
        let Block(_, body) = unsafe { block.cast::<Block<F>>().read() };
        // SAFETY: it was allocated so.
        unsafe { System.dealloc(block.cast(), Layout::new::<Block<F>>()) };
        body()
    }
    let thread = Thread::current();
    if thread.depth.load(Relaxed) - thread.callouts.load(Relaxed) == 1 {
        return body();
    }
    // SAFETY: the layout has a size. The library's own heap may be what was interrupted.
    let block = NonNull::new(unsafe { System.alloc(Layout::new::<Block<F>>()) }.cast());
    let block = block.ok_or_else(|| Error::exhausted("there is no memory to postpone it"))?;
    let next = thread.postponed.swap(block.cast().as_ptr(), Relaxed);
    // SAFETY: it is allocated for this, and nothing reads the list while the thread is in a verb.
    unsafe { block.write(Block(Postponed { next, name, run: run::<F> }, body)) };
    thread.attention.fetch_or(HAS_POSTPONED, SeqCst);
    // A handler that exits never gets back to the verb.
    adverb_insight::excuse_leaks();
    Ok(())
}

/// Has a verb call code that calls verbs, which are then not taken for a signal handler's.
pub fn calling_out<T>(call: impl FnOnce() -> T) -> T {
    let callouts = &Thread::current().callouts;
    callouts.fetch_add(1, Relaxed);
    let result = call();
    callouts.fetch_sub(1, Relaxed);
    result
}

/// Cancels a thread that is in no verb. Any other cancels itself, as it leaves its verb.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_cancel(target: libc::pthread_t) -> c_int {
    uncancelled(|| {
        // SAFETY: the caller names a thread that has not been joined.
        let thread = unsafe { Thread::of(target) };
        thread.attention.fetch_or(CANCELLED | UNDELIVERED, SeqCst);
        // Now either its next look finds the flag, or its count can be seen here.
        fence_all_threads();
        if thread.depth.load(Relaxed) == 0 { thread.deliver_cancellation(target) } else { 0 }
    })
}

impl Thread {
    #[inline(always)]
    fn current() -> &'static Self {
        let address: *const Self;
        // SAFETY: it is the initial-exec sequence of the ABI for thread-local storage, and no
        // reference leaves the thread but through `of`.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!(
                "mov {0}, fs:0; add {0}, [rip + adverb_thread@GOTTPOFF]",
                out(reg) address, options(nostack, pure, nomem),
            );
            #[cfg(target_arch = "aarch64")]
            asm!(
                "adrp {1}, :gottprel:adverb_thread; ldr {1}, [{1}, :gottprel_lo12:adverb_thread]",
                "mrs {0}, tpidr_el0; add {0}, {0}, {1}",
                out(reg) address, out(reg) _, options(nostack, pure, nomem),
            );
            &*address
        }
    }

    /// # Safety
    ///
    /// The thread must not be joined, nor end while detached, during `'a`.
    unsafe fn of<'a>(thread: libc::pthread_t) -> &'a Self {
        let offset = ptr::from_ref(Self::current()).addr().wrapping_sub(thread_id());
        // SAFETY: every thread's static storage lies at the same offset from its `pthread_t`.
        unsafe { &*ptr::with_exposed_provenance((thread as usize).wrapping_add(offset)) }
    }

    /// Counts a verb in or out, and returns whether the thread needs attention. A handler that
    /// comes between the load and the store leaves the count as it found it.
    #[inline(always)]
    fn count(&self, step: i32) -> bool {
        compiler_fence(SeqCst);
        self.depth.store(self.depth.load(Relaxed).wrapping_add_signed(step), Relaxed);
        compiler_fence(SeqCst);
        self.attention.load(Relaxed) != 0
    }

    /// Does what had to wait for the end of a verb.
    #[cold]
    fn catch_up(&self) {
        self.attention.fetch_and(!HAS_POSTPONED, SeqCst);
        let (mut verbs, mut next) = (Vec::new(), self.postponed.swap(ptr::null_mut(), Relaxed));
        self.count(1);
        // SAFETY: `tear_down` filled each block, and they have left the list.
        unsafe {
            while !next.is_null() {
                verbs.push(next);
                next = (*next).next;
            }
            for verb in verbs.into_iter().rev() {
                // A failure is explained, which is all that can be done by now.
                let _ = contain((*verb).name, || with_stack(|| ((*verb).run)(verb)));
            }
        }
        self.count(-1);
        if self.attention.load(Relaxed) & HAS_POSTPONED != 0 {
            self.catch_up();
        }
        self.deliver_cancellation(thread_id() as libc::pthread_t);
    }

    /// Tells the C library, unless the other of the two threads has.
    fn deliver_cancellation(&self, id: libc::pthread_t) -> c_int {
        type Cancel = unsafe extern "C" fn(libc::pthread_t) -> c_int;
        static NEXT: Next = Next::new("pthread_cancel\0");
        let is_due = self.attention.fetch_and(!UNDELIVERED, SeqCst) & UNDELIVERED != 0;
        // SAFETY: the function has this signature, and `id` is this thread's.
        let cancel = |next| unsafe { transmute::<NonNull<c_void>, Cancel>(next)(id) };
        is_due.then(|| NEXT.get()).flatten().map_or(0, cancel)
    }
}
