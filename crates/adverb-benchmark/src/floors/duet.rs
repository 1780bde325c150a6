//! Two pinned processes that take turns, and the memory between them.

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::time::Instant;
use std::{io, ptr, thread};

use anyhow::{Result, ensure};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use crate::process::{Cores, PATIENCE, die_with_parent, pin};

/// This process and a forked child, each on its own core.
#[derive(Clone, Copy)]
pub struct Duet {
    /// The child takes the server's core.
    pub cores: Cores,
    /// How many turns are timed.
    pub count: u64,
}

impl Duet {
    /// The mean seconds that a turn takes, after a tenth as many to warm up. Each side first
    /// prepares a function that plays its part in the turns 1, 2 and so on.
    pub fn play<C, P>(
        self,
        child: impl FnOnce() -> Result<C>,
        parent: impl FnOnce(libc::pid_t) -> Result<P>,
    ) -> Result<f64>
    where
        C: FnMut(u64) -> Result<()>,
        P: FnMut(u64) -> Result<()>,
    {
        // A stream's first turns only fill its pipeline.
        let warm_up = self.count / 10 + 3;
        let last = warm_up + self.count;
        let forked = Forked::start(self.cores.server, || (1..=last).try_for_each(child()?))?;
        let allowed = sched_getaffinity(None)?;
        pin(self.cores.client)?;
        let seconds = parent(forked.0.as_raw_pid()).and_then(|mut turn| {
            (1..=warm_up).try_for_each(&mut turn)?;
            let start = Instant::now();
            (warm_up + 1..=last).try_for_each(turn)?;
            Ok(start.elapsed().as_secs_f64() / self.count as f64)
        });
        sched_setaffinity(None, &allowed)?;
        seconds
    }
}

/// Spins until `is_ready`, or until the other side must have failed.
#[inline]
pub fn spin_until(mut is_ready: impl FnMut() -> bool) -> Result<()> {
    let mut since = None;
    // There is no pause instruction, because one takes a fair part of the time being measured.
    while !(0..1 << 20).any(|_| is_ready()) {
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        ensure!(waited < PATIENCE, "the other process does not answer");
    }
    Ok(())
}

/// Zeroed pages, which a forked child inherits.
pub struct Mapping {
    start: *mut c_void,
    length: usize,
}

impl Mapping {
    /// Maps `length` bytes, shared or private.
    pub fn new(length: usize, sharing: MapFlags) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), length, protection, sharing) }?;
        Ok(Self { start, length })
    }

    /// Maps a new memory file of `length` bytes, which another process can map too.
    pub fn of_new_file(length: usize) -> Result<(Self, OwnedFd)> {
        let file = memfd_create("benchmark", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, length as u64)?;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mmap(ptr::null_mut(), length, protection, MapFlags::SHARED, &file, 0) }?;
        Ok((Self { start, length }, file))
    }

    /// The address of a byte.
    pub fn at(&self, offset: usize) -> *mut u8 {
        assert!(offset < self.length);
        self.start.cast::<u8>().wrapping_add(offset)
    }

    /// Gives it pages of its own, in place of the kernel's one page of zeros.
    pub fn touch(&self) {
        // SAFETY: it is mapped, and this comes before any other use.
        unsafe { self.at(0).write_bytes(1, self.length) };
    }

    /// One of a series of words that are too far apart to be fetched together.
    pub fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: it is aligned, mapped for as long as `self`, and only ever used atomically.
        unsafe { AtomicU64::from_ptr(self.at(index * 256).cast()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every borrow of it has ended.
        let _ = unsafe { munmap(self.start, self.length) };
    }
}

/// A child that lives until this is dropped, so that its memory can be written to the end.
struct Forked(Pid);

impl Forked {
    fn start(core: usize, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        // SAFETY: the benchmark has one thread: a device's own ends as the device is closed.
        let pid = unsafe { libc::fork() };
        ensure!(pid >= 0, io::Error::last_os_error());
        if let Some(child) = Pid::from_raw(pid) {
            return Ok(Self(child));
        }
        let pinned = die_with_parent().and_then(|()| pin(core));
        if let Err(error) = pinned.map_err(Into::into).and_then(|()| work()) {
            eprintln!("{error:#}");
        }
        loop {
            thread::park();
        }
    }
}

impl Drop for Forked {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
        let _ = waitpid(Some(self.0), WaitOptions::empty());
    }
}
