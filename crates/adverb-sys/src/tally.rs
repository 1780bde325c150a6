//! Counts how far programs get with the NIC, in a file that `adverb test` reads afterwards.
//!
//! A process maps the file once, so it goes on counting after `chroot`, a change of user or a fork.
//! Without a file, nothing is counted.

use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::{fmt, io, iter};

use rustix::io::pwrite;

use crate::file_size::growing;
use crate::mapping::{Overlay, Shared};

/// What the message of a [`finding`] starts with.
pub const FINDING_PREFIX: &str = "strict: ";
/// How many messages of each kind are kept, and how many bytes of each.
const KEPT: usize = 32;
const MESSAGE_LEN: usize = 512;

static CURRENT: OnceLock<Tally> = OnceLock::new();

/// Something that is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    /// Listings of the devices.
    Listings,
    /// Openings of a device.
    Opens,
    /// QPs that were created.
    Qps,
    /// QPs that reached RTR.
    ConnectedQps,
    /// Bytes that crossed the NICs of a cluster which the command started, and which has ended.
    ClusterBytes,
}

/// Something that is counted, and whose first messages are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remark {
    /// The explanation of a failure.
    Error,
    /// What `--strict` has found.
    Finding,
}

/// A mapping of the file.
pub struct Tally(Shared<Layout>);

#[repr(C)]
struct Layout {
    counts: [AtomicU64; Count::ALL.len()],
    remarks: [Remarks; Remark::ALL.len()],
}

#[repr(C)]
struct Remarks {
    count: AtomicU64,
    /// Each is padded with zeros.
    messages: [[AtomicU8; MESSAGE_LEN]; KEPT],
}

// SAFETY: it is all atomics.
unsafe impl Overlay for Layout {}

impl Count {
    const ALL: [Self; 5] =
        [Self::Listings, Self::Opens, Self::Qps, Self::ConnectedQps, Self::ClusterBytes];
}

impl Remark {
    const ALL: [Self; 2] = [Self::Error, Self::Finding];
}

impl Tally {
    /// Makes a tally of zeros in an empty file.
    pub fn create(file: impl AsFd) -> io::Result<Self> {
        // A store to a hole would be a signal on a full disk.
        growing(|| pwrite(&file, &vec![0; size_of::<Layout>()], 0))?;
        Self::open(file)
    }

    /// Maps a file that holds one.
    pub fn open(file: impl AsFd) -> io::Result<Self> {
        Shared::map_inherited(file).map(Self)
    }

    /// One of its counts.
    pub fn get(&self, what: Count) -> u64 {
        self.0.counts[what as usize].load(Relaxed)
    }

    /// Adds to one of its counts.
    pub fn add(&self, what: Count, amount: u64) {
        self.0.counts[what as usize].fetch_add(amount, Relaxed);
    }

    /// How many remarks of a kind there have been, and the first of them.
    pub fn remarks(&self, kind: Remark) -> (u64, Vec<String>) {
        let Remarks { count, messages } = &self.0.remarks[kind as usize];
        let read = |cells: &[AtomicU8; MESSAGE_LEN]| {
            let bytes = cells.iter().map(|cell| cell.load(Relaxed)).take_while(|&byte| byte != 0);
            String::from_utf8_lossy(&Vec::from_iter(bytes)).into_owned()
        };
        (count.load(Relaxed), messages.iter().map(read).filter(|it| !it.is_empty()).collect())
    }

    /// Adds all that another has counted.
    pub fn absorb(&self, other: &Self) {
        Count::ALL.into_iter().for_each(|what| self.add(what, other.get(what)));
        for kind in Remark::ALL {
            let (count, messages) = other.remarks(kind);
            messages.iter().for_each(|message| self.remark(kind, message));
            let unkept = count.saturating_sub(messages.len() as u64);
            self.0.remarks[kind as usize].count.fetch_add(unkept, Relaxed);
        }
    }

    fn remark(&self, kind: Remark, message: &str) {
        let Remarks { count, messages } = &self.0.remarks[kind as usize];
        let cells = messages.get(count.fetch_add(1, Relaxed) as usize).into_iter().flatten();
        iter::zip(cells, message.bytes()).for_each(|(cell, byte)| cell.store(byte, Relaxed));
    }
}

/// Makes this process count in the tally that `open` finds, unless it has one already.
pub fn attach(open: impl FnOnce() -> Option<Tally>) {
    if CURRENT.get().is_none()
        && let Some(tally) = open()
    {
        let _ = CURRENT.set(tally);
    }
}

/// Counts one more.
pub fn count(what: Count) {
    CURRENT.get().inspect(|tally| tally.add(what, 1));
}

/// Whether this process counts.
pub fn is_attached() -> bool {
    CURRENT.get().is_some()
}

/// Counts an explanation that this process gives. A finding has been counted already.
pub fn explanation(message: &str) {
    if !message.starts_with(FINDING_PREFIX) {
        CURRENT.get().inspect(|tally| tally.remark(Remark::Error, message));
    }
}

/// Logs and counts a finding of `--strict`.
#[cold]
pub fn finding(message: fmt::Arguments<'_>) {
    CURRENT.get().inspect(|tally| tally.remark(Remark::Finding, &message.to_string()));
    log::warn!("{FINDING_PREFIX}{message}");
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    fn empty() -> Tally {
        Tally::create(memfd_create("tally", MemfdFlags::CLOEXEC).unwrap()).unwrap()
    }

    #[test]
    fn a_flood_is_counted_whole_and_its_first_messages_are_kept() {
        let (sum, part) = (empty(), empty());
        sum.remark(Remark::Error, &"x".repeat(2 * MESSAGE_LEN));
        (0..100).for_each(|number| part.remark(Remark::Error, &number.to_string()));
        part.add(Count::Qps, 3);
        sum.absorb(&part);

        let (count, messages) = sum.remarks(Remark::Error);
        assert_eq!((count, messages.len(), sum.get(Count::Qps)), (101, KEPT, 3));
        assert_eq!((messages[0].len(), &*messages[1]), (MESSAGE_LEN, "0"));
        assert_eq!(sum.remarks(Remark::Finding), (0, vec![]));
    }
}
