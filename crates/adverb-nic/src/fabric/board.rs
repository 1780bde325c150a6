//! The board: the one file that every process on a fabric maps.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use adverb_sys::file_size::growing;
use adverb_sys::fork::PrivateFd;
use adverb_sys::lifeline::Lifeline;
use adverb_sys::mapping::{Overlay, Shared};
use adverb_sys::random::random;
use adverb_verbs::{Error, PortCounters, Result, Statistic};
use rustix::fs::{FallocateFlags, fallocate, fstat, ftruncate};

use super::doorbell::Doorbell;
use super::target::TargetRecord;
use super::{Directory, NodeId};
use crate::port::{MTU, PortId};
use crate::{Link, MAX_DEVICES};

/// Its name. A change to [`Layout`] or to the claims takes a new one.
pub const FILE: &str = "board-5";
/// The most processes on a fabric.
pub const SEATS: u32 = 1024;
/// The most transports in a process.
pub const SLOTS: usize = 64;
/// The most XRC targets on a fabric.
pub const TARGETS: u32 = 1 << 14;
const NAME_LEN: usize = 32;

pub struct Board {
    layout: Shared<Layout>,
    file: PrivateFd,
    /// A copy of the layout's, which another user could change.
    identity: u32,
}

#[repr(C)]
struct Layout {
    multicast_changes: AtomicU64,
    /// A bit for each [`PortId`] that any process has opened, by the link that it gave the port.
    ports_present: [AtomicU64; Link::ALL.len()],
    /// A bit for each that is down.
    ports_down: AtomicU64,
    /// The name that each device was last opened under, padded with zeros.
    names: [[AtomicU8; NAME_LEN]; MAX_DEVICES as usize],
    /// The seats from this one on have never been taken, and have no room on disk.
    seats_used: AtomicU32,
    /// Random bits that tell it from a board that has been removed, and is still in use.
    identity: AtomicU32,
    /// Each port's traffic through slots that have since gone to another port.
    retired: [Counters; PortId::COUNT],
    seats: [Seat; SEATS as usize],
    targets: [TargetRecord; TARGETS as usize],
}

// SAFETY: it is all atomics.
unsafe impl Overlay for Layout {}

/// What a process shows its peers. Each of its transports has a slot: a doorbell and counters.
#[repr(C)]
pub struct Seat {
    holder: AtomicU32,
    /// The holder's network namespace once it has published its addresses, or zero.
    pub(super) namespace: AtomicU32,
    pub lifeline: Lifeline,
    /// A bit for each slot that a transport of the holder has.
    pub(super) taken: AtomicU64,
    pub slots: [Slot; SLOTS],
    counters: [Counters; SLOTS],
}

#[repr(C, align(64))]
pub struct Slot {
    pub doorbell: Doorbell,
    /// One more than the id of the port that it serves or last served, or zero.
    port: AtomicU32,
}

/// The traffic of all who have used one slot for its present port. Only its holder writes.
///
/// Processors fetch cache lines in pairs, so no two slots share a pair.
#[repr(C, align(128))]
pub struct Counters {
    pub sent: Traffic,
    pub received: Traffic,
    pub out_of_buffer: Counter,
    pub qkey_violations: Counter,
    pub discarded: Counter,
    statistics: [Counter; Statistic::COUNT],
}

#[repr(C)]
pub struct Traffic {
    packets: Counter,
    bytes: Counter,
}

#[repr(transparent)]
pub struct Counter(AtomicU64);

impl Board {
    pub fn open(directory: &Directory) -> Result<Self> {
        let open = || {
            let file = directory.file(FILE)?;
            if (fstat(&file)?.st_size as usize) < size_of::<Layout>() {
                reserve(&file, 0, offset_of!(Layout, seats))?;
                growing(|| ftruncate(&file, size_of::<Layout>() as u64))?;
            }
            // The copy of a process that reports its exit reads the state of the ports.
            let (layout, new) = (Shared::<Layout>::map_inherited(&file)?, random() as u32 | 1);
            let set =
                layout.identity.compare_exchange(0, new, Ordering::Relaxed, Ordering::Relaxed);
            std::io::Result::Ok(Self { identity: set.err().unwrap_or(new), layout, file })
        };
        open().map_err(|error| Error::system(format_args!("opening {FILE} in {directory}"), error))
    }

    /// The name of a file that goes with this board. If a cleaner removes the board, the processes
    /// that still use it then touch no file of its successor.
    pub fn name_for(&self, file: impl std::fmt::Display) -> String {
        format!("{file}.{:08x}", self.identity)
    }

    /// Readies the seat that `node` has just claimed.
    pub(super) fn occupy(&self, node: NodeId) -> Result<()> {
        if node.seat() >= self.layout.seats_used.load(Ordering::Acquire) {
            let seats = node.seat() + 1;
            self.reserve(offset_of!(Layout, seats), seats as usize * size_of::<Seat>())?;
            self.layout.seats_used.fetch_max(seats, Ordering::Release);
        }
        self.seat(node).taken.store(0, Ordering::Relaxed);
        self.seat(node).namespace.store(0, Ordering::Relaxed);
        self.seat(node).holder.store(node.raw(), Ordering::Release);
        Ok(())
    }

    #[inline]
    pub fn seat(&self, node: NodeId) -> &Seat {
        &self.layout.seats[node.seat() as usize]
    }

    /// Whether the service thread of `node` is running. It costs no system call.
    #[inline]
    pub fn is_alive(&self, node: NodeId) -> bool {
        self.seat(node).is_held_by(node)
    }

    /// The last holder of each seat that has been used, and the network namespace that it published.
    pub(super) fn namespaces(&self) -> impl Iterator<Item = (NodeId, u32)> {
        let used = self.layout.seats_used.load(Ordering::Acquire) as usize;
        self.layout.seats.iter().take(used).filter_map(|seat| {
            let holder = NodeId::from_raw(seat.holder.load(Ordering::Acquire))?;
            Some((holder, seat.namespace.load(Ordering::Acquire)))
        })
    }

    /// Gives a slot of `node`, which is this process, to `port`.
    pub(super) fn assign(&self, node: NodeId, slot: usize, port: PortId) {
        let seat = self.seat(node);
        if let Some(last) = seat.slots[slot].port().filter(|&last| last != port) {
            let retired = self.layout.retired[usize::from(last.0)].all();
            for (total, counter) in retired.zip(seat.counters(slot as u8).all()) {
                total.0.fetch_add(counter.0.swap(0, Ordering::Relaxed), Ordering::Relaxed);
            }
        }
        seat.slots[slot].port.store(u32::from(port.0) + 1, Ordering::Release);
    }

    /// Records a device that this process is opening. Its ports are given as bits.
    pub fn add_device(&self, index: u8, name: &str, link: Link, ports: u64) {
        for earlier in (0..MAX_DEVICES).filter(|&it| it != index && self.device_name(it) == name) {
            self.layout.names[usize::from(earlier)][0].store(0, Ordering::Relaxed);
        }
        let padded = name.bytes().chain(std::iter::repeat(0));
        for (cell, byte) in self.layout.names[usize::from(index)].iter().zip(padded) {
            cell.store(byte, Ordering::Relaxed);
        }
        self.layout.ports_present[link as usize].fetch_or(ports, Ordering::Relaxed);
    }

    /// The name that a device was last opened under. It is empty if it has never been, or if another
    /// device has had that name since.
    pub fn device_name(&self, index: u8) -> String {
        let bytes = self.layout.names[usize::from(index)].iter();
        let bytes = bytes.map(|cell| cell.load(Ordering::Relaxed));
        bytes.take_while(u8::is_ascii_graphic).map(char::from).collect()
    }

    /// A port, in words. They name its device unless the fabric has only had the first.
    pub fn describe(&self, port: PortId) -> String {
        let (number, name) = (port.number(), self.device_name(port.device()));
        let is_alone = (1..MAX_DEVICES).all(|index| self.device_name(index).is_empty());
        if is_alone || name.is_empty() {
            format!("port {number}")
        } else {
            format!("port {number} of {name}")
        }
    }

    /// The traffic through a port, from every process that has ever used it.
    pub fn totals(&self, port: PortId) -> PortCounters {
        let used = self.layout.seats_used.load(Ordering::Acquire).min(SEATS) as usize;
        let slots = self.layout.seats[..used].iter().flat_map(|seat| {
            seat.slots.iter().map_while(Slot::port).zip((0..).map(|slot| seat.counters(slot)))
        });
        let own = slots.filter(|&(served, _)| served == port);
        let retired = self.layout.retired[usize::from(port.0)].read();
        own.fold(retired, |sum, (_, counters)| sum.plus(&counters.read()))
    }

    /// The ports that any process has opened on `link`, as bits.
    #[inline]
    pub fn ports_present(&self, link: Link) -> u64 {
        self.layout.ports_present[link as usize].load(Ordering::Relaxed)
    }

    pub fn is_down(&self, port: PortId) -> bool {
        self.ports_down() & port.bit() != 0
    }

    /// The ports that are down, as bits.
    pub fn ports_down(&self) -> u64 {
        self.layout.ports_down.load(Ordering::Relaxed)
    }

    /// Takes the ports with these bits down or up, and returns those that this has changed.
    pub fn set_down(&self, ports: u64, down: bool) -> u64 {
        let changed = match down {
            true => !self.layout.ports_down.fetch_or(ports, Ordering::Relaxed),
            false => self.layout.ports_down.fetch_and(!ports, Ordering::Relaxed),
        };
        // A group's members are those whose ports are up.
        self.layout.multicast_changes.fetch_add(1, Ordering::Release);
        changed & ports
    }

    /// Counts joins and leaves, so that a sender knows when its list of members is stale.
    pub fn multicast_changes(&self) -> &AtomicU64 {
        &self.layout.multicast_changes
    }

    pub fn target(&self, index: u32) -> &TargetRecord {
        &self.layout.targets[index as usize]
    }

    /// Gives a target's record its room on disk, before its first use.
    pub fn reserve_target(&self, index: u32) -> Result<()> {
        let len = size_of::<TargetRecord>();
        self.reserve(offset_of!(Layout, targets) + index as usize * len, len)
    }

    fn reserve(&self, offset: usize, len: usize) -> Result<()> {
        reserve(&self.file, offset, len)
            .map_err(|error| Error::system("growing the fabric's board", error))
    }
}

impl Seat {
    /// Whether `node` has it, and that process's service thread is running.
    #[inline]
    pub fn is_held_by(&self, node: NodeId) -> bool {
        self.lifeline.is_alive() && self.holder.load(Ordering::Relaxed) == node.raw()
    }

    /// The slots that its holder's transports have, as bits.
    pub fn slots_taken(&self) -> u64 {
        self.taken.load(Ordering::Acquire)
    }

    /// The slot that serves `port`, of those that were taken together with `first`.
    pub fn sibling(&self, first: u8, port: PortId) -> Option<u8> {
        let slot =
            first.checked_add(port.number() - 1).filter(|&slot| usize::from(slot) < SLOTS)?;
        let is_taken = self.slots_taken() >> slot & 1 != 0;
        (is_taken && self.slot(slot).port() == Some(port)).then_some(slot)
    }

    #[inline]
    pub fn counters(&self, slot: u8) -> &Counters {
        &self.counters[usize::from(slot) % SLOTS]
    }

    #[inline]
    pub fn slot(&self, slot: u8) -> &Slot {
        &self.slots[usize::from(slot) % SLOTS]
    }
}

impl Slot {
    /// The port that it serves, or last served.
    pub fn port(&self) -> Option<PortId> {
        let id = self.port.load(Ordering::Acquire).checked_sub(1)?;
        (id < PortId::COUNT as u32).then_some(PortId(id as u8))
    }
}

/// A store to a hole in a mapped file would be a signal on a full disk.
pub fn reserve(file: &PrivateFd, offset: usize, len: usize) -> std::io::Result<()> {
    growing(|| match fallocate(file, FallocateFlags::KEEP_SIZE, offset as u64, len as u64) {
        Err(rustix::io::Errno::OPNOTSUPP) => Ok(()),
        result => result,
    })
}

impl Counters {
    /// The bytes that have gone either way.
    pub fn traffic(&self) -> u64 {
        self.sent.bytes.get().wrapping_add(self.received.bytes.get())
    }

    #[inline]
    pub fn count(&self, statistic: Statistic, amount: u64) {
        self.statistics[statistic as usize].add(amount);
    }

    fn all(&self) -> impl Iterator<Item = &Counter> {
        let Self { sent, received, out_of_buffer, qkey_violations, discarded, statistics } = self;
        let ([a, b], [c, d]) = ([&sent.packets, &sent.bytes], [&received.packets, &received.bytes]);
        [a, b, c, d, out_of_buffer, qkey_violations, discarded].into_iter().chain(statistics)
    }

    pub fn read(&self) -> PortCounters {
        PortCounters {
            sent_packets: self.sent.packets.get(),
            sent_bytes: self.sent.bytes.get(),
            received_packets: self.received.packets.get(),
            received_bytes: self.received.bytes.get(),
            out_of_buffer: self.out_of_buffer.get(),
            qkey_violations: self.qkey_violations.get(),
            discarded: self.discarded.get(),
            statistics: self.statistics.each_ref().map(Counter::get),
        }
    }
}

impl Traffic {
    /// Counts `bytes` as the packets that they would take on a wire.
    #[inline]
    pub fn add(&self, bytes: usize) {
        self.packets.add(bytes.div_ceil(MTU.bytes() as usize).max(1) as u64);
        self.bytes.add(bytes as u64);
    }
}

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Ordering::Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
