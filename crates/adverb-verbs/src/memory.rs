//! Memory regions and windows.

use std::fmt::Debug;
use std::os::fd::AsFd;
use std::sync::Arc;

use bitflags::bitflags;

use crate::{DeviceMemoryId, Error, Key, PdId, RegionId, Result, WindowId, ensure};

bitflags! {
    /// What a region, a window or a queue pair permits. Local reads are always permitted.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// The local device may write it.
        const LOCAL_WRITE = 1 << 0;
        /// Peers may write it.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may read it.
        const REMOTE_READ = 1 << 2;
        /// Peers may apply atomics to it.
        const REMOTE_ATOMIC = 1 << 3;
        /// Windows may be bound to it.
        const MW_BIND = 1 << 4;
        /// Addresses in it are offsets from its start.
        const ZERO_BASED = 1 << 5;
        /// Its pages need only exist when they are touched.
        const ON_DEMAND = 1 << 6;
        /// It lies in huge pages.
        const HUGETLB = 1 << 7;
        /// Writes to it may land out of order. A device is free to ignore this.
        const RELAXED_ORDERING = 1 << 20;
    }
}
display_flags!(Access, "IBV_ACCESS_");

impl Access {
    /// Everything that a peer can be allowed.
    pub const REMOTE: Self = Self::REMOTE_READ.union(Self::REMOTE_CHANGE);
    /// The remote rights that change memory, and so need [`LOCAL_WRITE`](Self::LOCAL_WRITE).
    pub const REMOTE_CHANGE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC);
    /// Bits that the ABI lets a device ignore, whether or not it knows them.
    const OPTIONAL: Self = Self::from_bits_retain(0x3ff << 20);
    /// The rights to flush it, which no device here grants.
    const FLUSH: Self = Self::from_bits_retain(0b11 << 8);
}

/// An open file that holds memory, such as an `OwnedFd`.
pub trait Mappable: AsFd + Debug + Send + Sync {}

impl<T: AsFd + Debug + Send + Sync> Mappable for T {}

/// The memory behind a region.
#[derive(Clone, Debug)]
pub enum Memory {
    /// Memory of this process.
    Host {
        /// Where it starts.
        address: usize,
    },
    /// Memory of this process that is a shared mapping of a file, which peers may map too.
    Shared {
        /// Where it starts.
        address: usize,
        /// The file.
        file: Arc<dyn Mappable>,
        /// Where in the file `address` lies.
        offset: u64,
    },
    /// A dma-buf, or anything else that can be mapped.
    Descriptor {
        /// The file.
        file: Arc<dyn Mappable>,
        /// Where in the file the region starts.
        offset: u64,
    },
    /// Memory on the device.
    Device {
        /// The allocation.
        id: DeviceMemoryId,
        /// Where in the allocation the region starts.
        offset: u64,
    },
    /// No memory: reads give zeros and writes vanish. It has no remote key.
    Null,
}

impl Memory {
    /// The address that a region of it has unless the program chooses another: its own in this
    /// process, its offset in a file descriptor, or zero.
    pub fn address(&self) -> u64 {
        match *self {
            Self::Host { address } | Self::Shared { address, .. } => address as u64,
            Self::Descriptor { offset, .. } => offset,
            Self::Device { .. } | Self::Null => 0,
        }
    }
}

/// A region to register.
#[derive(Clone, Debug)]
pub struct RegionSpec {
    /// Its protection domain.
    pub pd: PdId,
    /// The memory behind it.
    pub memory: Memory,
    /// Its length in bytes. An on-demand region of `u64::MAX` bytes at address zero is implicit:
    /// it covers the whole address space.
    pub length: u64,
    /// The address that requests use for its first byte, unless it is zero-based.
    pub iova: u64,
    /// What it permits.
    pub access: Access,
}

impl RegionSpec {
    /// The implicit on-demand region, whose addresses are the process's own.
    pub fn implicit(pd: PdId, access: Access) -> Self {
        let (memory, access) = (Memory::Host { address: 0 }, access | Access::ON_DEMAND);
        Self { pd, memory, length: u64::MAX, iova: 0, access }
    }

    /// The address that requests use for its first byte.
    pub fn start(&self) -> u64 {
        if self.access.contains(Access::ZERO_BASED) { 0 } else { self.iova }
    }

    /// Checks the rules that hold on every device.
    pub fn check(&self) -> Result<()> {
        let Self { access, length, .. } = *self;
        let unknown = access.difference(Access::all() | Access::OPTIONAL | Access::FLUSH);
        ensure!(unknown.is_empty(), "the access flags {unknown} are unknown");
        if access.intersects(Access::FLUSH) {
            return Err(Error::unsupported("flushing regions"));
        }
        let changing = access & Access::REMOTE_CHANGE;
        ensure!(
            changing.is_empty() || access.contains(Access::LOCAL_WRITE),
            "{changing} needs IBV_ACCESS_LOCAL_WRITE too"
        );
        let start = self.start();
        ensure!(start.checked_add(length).is_some(), "{length} bytes at {start:#x} wrap around");
        Ok(())
    }
}

/// A registered region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// Its handle.
    pub id: RegionId,
    /// The key that local requests name it by.
    pub lkey: Key,
    /// The key that peers name it by.
    pub rkey: Key,
}

abi_enum! {
    /// Who owns a window's key, and who may use it.
    pub enum WindowType {
        /// It serves the whole protection domain, and each bind replaces the last.
        Type1 = 1 => "IBV_MW_TYPE_1",
        /// It serves the queue pair that bound it, until it is invalidated.
        Type2 = 2 => "IBV_MW_TYPE_2",
    }
}

/// An allocated window, which grants nothing until it is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// Its handle.
    pub id: WindowId,
    /// Its first key. Each bind gives it a new tag.
    pub rkey: Key,
}

/// A request to point a window at part of a region.
///
/// For a fast region it registers the pages that were [staged](crate::provider::Context::stage_pages)
/// for `key`, at `address`, and needs no `region` or `length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind {
    /// The window.
    pub window: WindowId,
    /// The key that it is to have.
    pub key: Key,
    /// The region. Only a bind of no bytes, which unbinds, may leave it out.
    pub region: Option<RegionId>,
    /// The first byte, as the region addresses it.
    pub address: u64,
    /// The length in bytes.
    pub length: u64,
    /// What peers may do through the window.
    pub access: Access,
}
