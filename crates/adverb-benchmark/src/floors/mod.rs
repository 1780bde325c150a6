//! The bare mechanisms that bound what any stack can do between two processes.

pub mod duet;

use std::fs::File;
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Context, Result, ensure};
use libc::iovec;
use rustix::event::{EventfdFlags, eventfd};
use rustix::mm::MapFlags;
use rustix::process::{PTracer, Pid, getpid, set_ptracer};

use self::duet::{Duet, Mapping, spin_until};
use crate::measure::Load;
use crate::process::Cores;

const RING_CHUNKS: u64 = 16;
const CHUNK_SIZE: usize = 32 << 10;

/// A way for two processes to communicate, with no protocol on top.
#[derive(Clone, Copy, Debug)]
pub enum Floor {
    /// A word in shared memory, which the other side spins on.
    CacheLine,
    /// A `pwrite` to the other side's `/proc/PID/mem`, at a word that it spins on.
    Pwrite,
    /// An eventfd that the other side sleeps on.
    Wake,
    /// A ring in shared memory, which one side copies into as the other copies out.
    Ring,
    /// One copy into shared memory.
    Memcpy,
    /// One copy by the kernel.
    VmWrite,
    /// The same, with each side copying half.
    VmHalves,
}

impl Floor {
    /// Its name in a table.
    pub fn label(self) -> &'static str {
        match self {
            Self::CacheLine => "cache line",
            Self::Pwrite => "`pwrite`",
            Self::Wake => "eventfd",
            Self::Ring => "shared ring",
            Self::Memcpy => "`memcpy`",
            Self::VmWrite => "`process_vm_writev`",
            Self::VmHalves => "`process_vm_*`, half each",
        }
    }

    /// The mean seconds that one message takes, one way.
    pub fn time(self, cores: Cores, load: Load) -> Result<f64> {
        let duet = Duet { cores, count: load.count };
        let size = load.size as usize;
        match self {
            Self::CacheLine => cache_line(duet).map(|round_trip| round_trip / 2.0),
            Self::Pwrite => pwrite(duet).map(|round_trip| round_trip / 2.0),
            Self::Wake => wake(duet).map(|round_trip| round_trip / 2.0),
            Self::Ring => ring(duet, size),
            Self::Memcpy => memcpy(duet, size),
            Self::VmWrite => vm_write(duet, size),
            Self::VmHalves => vm_halves(duet, size),
        }
        .with_context(|| format!("timing the {} floor", self.label()))
    }
}

fn cache_line(duet: Duet) -> Result<f64> {
    let shared = Mapping::new(4096, MapFlags::SHARED)?;
    let (ping, pong) = (shared.word(0), shared.word(1));
    let write = |word: &AtomicU64, turn| {
        word.store(turn, Release);
        Ok(())
    };
    duet.play(
        || Ok(|turn| answer(turn, ping, || write(pong, turn))),
        |_| Ok(|turn| ask(turn, pong, || write(ping, turn))),
    )
}

fn pwrite(duet: Duet) -> Result<f64> {
    // After the fork, each side has its own word at this one address.
    let private = Mapping::new(4096, MapFlags::PRIVATE)?;
    let word = private.word(0);
    let open = |process: &str| File::options().write(true).open(format!("/proc/{process}/mem"));
    let write = |memory: &File, turn: u64| {
        Ok(memory.write_all_at(&turn.to_ne_bytes(), word.as_ptr().addr() as u64)?)
    };
    let parent = open("self")?;
    duet.play(
        || Ok(|turn| answer(turn, word, || write(&parent, turn))),
        |child| {
            let child = open(&child.to_string())?;
            Ok(move |turn| ask(turn, word, || write(&child, turn)))
        },
    )
}

fn wake(duet: Duet) -> Result<f64> {
    let bell = || eventfd(0, EventfdFlags::CLOEXEC).map(File::from);
    let (ping, pong) = (bell()?, bell()?);
    let ring = |mut bell: &File| bell.write_all(&1u64.to_ne_bytes());
    let sleep = |mut bell: &File| bell.read_exact(&mut [0; 8]);
    duet.play(
        || Ok(|_| Ok(sleep(&ping).and_then(|()| ring(&pong))?)),
        |_| Ok(|_| Ok(ring(&ping).and_then(|()| sleep(&pong))?)),
    )
}

fn ring(duet: Duet, size: usize) -> Result<f64> {
    let counters = Mapping::new(4096, MapFlags::SHARED)?;
    let (produced, consumed) = (counters.word(0), counters.word(1));
    let ring = Mapping::new(RING_CHUNKS as usize * CHUNK_SIZE, MapFlags::SHARED)?;
    let slot = |chunk: u64| ring.at((chunk % RING_CHUNKS) as usize * CHUNK_SIZE);
    duet.play(
        || {
            Ok(pump(size, consumed, produced, 0, |chunk, bytes: &mut [u8]| {
                // SAFETY: the counters give this side the slot, which holds a whole chunk.
                unsafe { ptr::copy_nonoverlapping(slot(chunk), bytes.as_mut_ptr(), bytes.len()) }
            }))
        },
        |_| {
            Ok(pump(size, produced, consumed, RING_CHUNKS, |chunk, bytes: &mut [u8]| {
                // SAFETY: as above.
                unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), slot(chunk), bytes.len()) }
            }))
        },
    )
}

/// One side of the ring, which may run `lead` chunks ahead of the other.
fn pump(
    size: usize,
    own: &AtomicU64,
    other: &AtomicU64,
    lead: u64,
    copy: impl Fn(u64, &mut [u8]),
) -> impl FnMut(u64) -> Result<()> {
    let (mut message, mut chunk, mut limit) = (vec![1; size], 0, 0);
    move |_| {
        for bytes in black_box(&mut message).chunks_mut(CHUNK_SIZE) {
            if chunk == limit {
                spin_until(|| {
                    limit = other.load(Acquire) + lead;
                    chunk < limit
                })?;
            }
            copy(chunk, bytes);
            chunk += 1;
            own.store(chunk, Release);
        }
        Ok(())
    }
}

fn memcpy(duet: Duet, size: usize) -> Result<f64> {
    let (message, target) = (vec![1u8; size], Mapping::new(size, MapFlags::SHARED)?);
    let copy = |_| {
        // SAFETY: both hold `size` bytes, and the other side touches neither.
        unsafe { ptr::copy_nonoverlapping(message.as_ptr(), black_box(target.at(0)), size) };
        Ok(())
    };
    duet.play(|| Ok(|_| Ok(())), |_| Ok(copy))
}

fn vm_write(duet: Duet, size: usize) -> Result<f64> {
    let message = Mapping::new(size, MapFlags::PRIVATE)?;
    let write = |child| vm_copy(libc::process_vm_writev, child, &message, 0..size);
    duet.play(
        || Ok(|_| Ok(())),
        |child| {
            message.touch();
            Ok(move |_| write(child))
        },
    )
}

fn vm_halves(duet: Duet, size: usize) -> Result<f64> {
    let (message, shared) =
        (Mapping::new(size, MapFlags::PRIVATE)?, Mapping::new(4096, MapFlags::SHARED)?);
    let (offered, copied, parent) = (shared.word(0), shared.word(1), getpid().as_raw_pid());
    let read = |turn| {
        vm_copy(libc::process_vm_readv, parent, &message, 0..size / 2)?;
        copied.store(turn, Release);
        Ok(())
    };
    let write = |child, turn| {
        offered.store(turn, Release);
        vm_copy(libc::process_vm_writev, child, &message, size / 2..size)
    };
    duet.play(
        || Ok(|turn| answer(turn, offered, || read(turn))),
        |child| {
            // Under Yama a child needs leave to read its parent. Without Yama this fails.
            let _ = set_ptracer(Pid::from_raw(child).map_or(PTracer::None, PTracer::ProcessID));
            message.touch();
            Ok(move |turn| ask(turn, copied, || write(child, turn)))
        },
    )
}

type VmCall = unsafe extern "C" fn(i32, *const iovec, u64, *const iovec, u64, u64) -> isize;

/// Copies between this process's `message` and the one at the same address in `other`.
fn vm_copy(call: VmCall, other: libc::pid_t, message: &Mapping, part: Range<usize>) -> Result<()> {
    let range = iovec { iov_base: message.at(part.start).cast(), iov_len: part.len() };
    // SAFETY: the range lies in the mapping, whose bytes neither process refers to.
    let copied = unsafe { call(other, &range, 1, &range, 1, 0) };
    ensure!(copied == part.len() as isize, io::Error::last_os_error());
    Ok(())
}

fn ask(turn: u64, reply: &AtomicU64, send: impl FnOnce() -> Result<()>) -> Result<()> {
    send()?;
    spin_until(|| reply.load(Acquire) == turn)
}

fn answer(turn: u64, request: &AtomicU64, send: impl FnOnce() -> Result<()>) -> Result<()> {
    spin_until(|| request.load(Acquire) == turn)?;
    send()
}
