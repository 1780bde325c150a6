//! Keeping the pages that a kernel's device uses from forked children.
//!
//! After a fork, a parent that writes to a shared page gets a new one, while the device keeps the
//! old. Newer kernels prevent that for pinned pages. On older ones, a program asks by
//! `ibv_fork_init` that its regions be left out of children.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::{env, ptr};

use adverb_sys::fork::PerProcess;
use adverb_verbs::{Access, Error, Result, ensure};
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};

use crate::abi::{CHANGE_RANGE, Command, DeregisterRegion, RegisterRegion, ReregisterRegion};
use crate::dma::page_size;
use crate::{Call, Layout, netlink};

static COPIES_ON_FORK: LazyLock<bool> = LazyLock::new(netlink::copies_on_fork);
/// Whether this process, or one that it was forked from, has called [`enable`].
static WAS_ASKED: AtomicBool = AtomicBool::new(false);
static LEDGER: PerProcess<Mutex<Ledger>> = PerProcess::new();

/// Whether regions survive a fork. The values are those of `enum ibv_fork_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// They may not.
    Disabled = 0,
    /// They do, because children do not get them.
    Enabled = 1,
    /// They do, because the kernel copies them.
    Unneeded = 2,
}

/// The status of this process.
pub fn status() -> Status {
    match ledger() {
        None => Status::Unneeded,
        Some(ledger) if ledger.is_enabled => Status::Enabled,
        Some(_) => Status::Disabled,
    }
}

/// Has regions left out of children, if that is needed. None may have been registered yet.
pub fn enable() -> Result<()> {
    ledger().map_or(Ok(()), |mut ledger| ledger.enable())?;
    WAS_ASKED.store(true, Ordering::Relaxed);
    Ok(())
}

/// Leaves the pages of `range` out of children, if that is enabled.
pub fn withhold(range: Range<usize>) -> Result<()> {
    ledger().map_or(Ok(()), |mut ledger| ledger.withhold(range))
}

/// Undoes one call of [`withhold`] with the same range.
pub fn release(range: &Range<usize>) {
    ledger().into_iter().for_each(|mut ledger| ledger.release(range));
}

fn ledger() -> Option<MutexGuard<'static, Ledger>> {
    (!*COPIES_ON_FORK).then(|| LEDGER.get().lock().unwrap_or_else(PoisonError::into_inner))
}

struct Ledger {
    is_enabled: bool,
    /// Whether a region has gone unprotected.
    is_late: bool,
    /// Each withheld range, and its pages. They may overlap.
    ranges: Vec<(Range<usize>, Range<usize>)>,
}

impl Default for Ledger {
    fn default() -> Self {
        let is_enabled = WAS_ASKED.load(Ordering::Relaxed)
            || ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].map(env::var_os) != [None, None];
        Self { is_enabled, is_late: false, ranges: Vec::new() }
    }
}

impl Ledger {
    fn enable(&mut self) -> Result<()> {
        ensure!(!self.is_late, "it must come before the first region is registered");
        self.is_enabled = true;
        Ok(())
    }

    fn withhold(&mut self, range: Range<usize>) -> Result<()> {
        self.is_late |= !self.is_enabled;
        if !self.is_enabled || range.is_empty() {
            return Ok(());
        }
        // The kernel refuses to split a huge page, and nothing else says how big one is.
        let mut outcome = Err(Errno::INVAL);
        for size in [page_size(), 2 << 20, 1 << 30] {
            if outcome == Err(Errno::INVAL)
                && let Some(end) = range.end.checked_next_multiple_of(size)
            {
                let pages = range.start / size * size..end;
                outcome = advise(&pages, Advice::LinuxDontFork).map(|()| pages);
            }
        }
        let pages = outcome.map_err(|error| Error::system("keeping memory from forks", error))?;
        self.ranges.push((range, pages));
        Ok(())
    }

    /// Gives children those of its pages that no other range has.
    fn release(&mut self, range: &Range<usize>) {
        let Some(place) = self.ranges.iter().position(|known| known.0 == *range) else { return };
        let (_, Range { mut start, end }) = self.ranges.swap_remove(place);
        let others = self.ranges.iter().map(|(_, pages)| pages.clone());
        let mut others = Vec::from_iter(others.filter(|it| it.start < end && start < it.end));
        others.sort_by_key(|pages| pages.start);
        for other in others.into_iter().chain(Some(end..end)) {
            if start < other.start {
                // The program may have unmapped them already.
                let _ = advise(&(start..other.start), Advice::LinuxDoFork);
            }
            start = start.max(other.end);
        }
    }
}

fn advise(pages: &Range<usize>, advice: Advice) -> rustix::io::Result<()> {
    // SAFETY: advice about forks changes nothing in this process.
    unsafe { madvise(ptr::with_exposed_provenance_mut(pages.start), pages.len(), advice) }
}

/// The withheld ranges of one context's regions, by their handles.
#[derive(Default)]
pub(crate) struct Regions(Mutex<HashMap<u32, Range<usize>>>);

impl Regions {
    /// Has `send` carry out a command, and follows what that does to regions.
    pub(crate) fn follow(
        &self,
        call: &mut Call<'_>,
        send: impl FnOnce(&mut Call<'_>) -> Result<()>,
    ) -> Result<()> {
        let reregistered = ReregisterRegion::from_prefix(call.request);
        let new = match call.number {
            _ if *COPIES_ON_FORK => return send(call),
            RegisterRegion::NUMBER => pinned(&RegisterRegion::from_prefix(call.request)),
            ReregisterRegion::NUMBER if reregistered.changes & CHANGE_RANGE != 0 => {
                pinned(&reregistered.region)
            }
            DeregisterRegion::NUMBER => None,
            _ => return send(call),
        };
        // It is held throughout, since a freed handle may be given out again at once.
        let mut ranges = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        new.clone().map_or(Ok(()), withhold)?;
        send(call).inspect_err(|_| new.iter().for_each(release))?;
        let is_new = call.number == RegisterRegion::NUMBER;
        let handle = u32::from_prefix(if is_new { call.response } else { call.request });
        ranges.remove(&handle).iter().for_each(release);
        ranges.extend(new.map(|range| (handle, range)));
        Ok(())
    }
}

impl Drop for Regions {
    fn drop(&mut self) {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner).values().for_each(release);
    }
}

fn pinned(
    &RegisterRegion { address, length, access, .. }: &RegisterRegion,
) -> Option<Range<usize>> {
    let end = address.checked_add(length).filter(|_| access & Access::ON_DEMAND.bits() == 0)?;
    Some(address as usize..end as usize)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use adverb_sys::mapping::Mapping;
    use rustix::mm::MapFlags;

    use super::*;

    /// Whether children go without the page at `address`.
    fn is_withheld(address: usize) -> bool {
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let holds = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
            Some((start?..end?).contains(&address))
        };
        let mut lines = maps.lines().skip_while(|line| holds(line) != Some(true));
        lines.find(|line| line.starts_with("VmFlags:")).unwrap().contains(" dc")
    }

    #[test]
    fn a_page_is_withheld_until_its_last_range_is_released() {
        let (page, mut ledger) = (page_size(), Ledger::default());
        let memory = Mapping::anonymous(4 * page, MapFlags::PRIVATE).unwrap();
        let at = |offset| memory.address() + offset;
        let withheld = || [0, 1, 2, 3].map(|index| is_withheld(at(index * page)));
        let (long, short) = (at(8)..at(2 * page + 1), at(page)..at(page + 8));
        ledger.enable().unwrap();
        ledger.withhold(long.clone()).unwrap();
        ledger.withhold(short.clone()).unwrap();
        assert_eq!(withheld(), [true, true, true, false]);
        ledger.release(&long);
        assert_eq!(withheld(), [false, true, false, false]);
        ledger.release(&short);
        assert_eq!(withheld(), [false; 4]);
    }

    #[test]
    fn it_cannot_be_enabled_after_a_region() {
        let mut ledger = Ledger { is_enabled: false, ..Ledger::default() };
        ledger.withhold(4096..8192).unwrap();
        assert_eq!(ledger.enable().unwrap_err().errno(), libc::EINVAL);
    }
}
