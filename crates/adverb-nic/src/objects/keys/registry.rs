//! Registering and withdrawing regions and windows.
//!
//! Each change is made in the table at once. Whoever read the old row may still be using it, so
//! the caller then revokes the key, and only after that lets its memory go.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use adverb_blocks::Arena;
use adverb_pin::{Pin, PinId, Terms};
use adverb_sys::mapping::{Mapping, Shared};
use adverb_sys::random::random;
use adverb_verbs::{
    Access, Key, Mappable, PdId, Region, RegionId, Result, Window, WindowId, WindowType, ensure,
};

use super::fast::FastRegion;
use super::table::{KeyIndex, KeyTable};
use crate::limits::{MAX_KEYS, check_on_demand};
use crate::objects::grant::{Grant, Segment, SegmentId};
use crate::objects::place::Backing;
use crate::objects::table::{Handle, Owner, Table};

/// What lies behind each key. It is the only writer of the table.
pub struct Registry {
    pub(super) table: Arc<Shared<KeyTable>>,
    pub(super) entries: Table<KeyIndex, Entry>,
    /// The tag that each index last had, so that its next key is a new one.
    tags: Vec<u8>,
    /// Whether the bits of a key above its index are random.
    salted: bool,
    /// The serial of the latest segment.
    segments: u32,
    strict: bool,
    /// The earlier pages of fast regions, until their keys have been revoked.
    pub replaced: Vec<Mapping>,
}

pub(super) struct Entry {
    pub key: Key,
    pub pd: PdId,
    pub kind: Kind,
}

pub(super) enum Kind {
    Region(Storage),
    Window { kind: WindowType, region: Option<KeyIndex> },
    Fast(Box<FastRegion>),
}

/// What a region keeps alive.
#[derive(Default)]
pub struct Storage {
    /// The file that peers can map it from, and its offset there.
    pub file: Option<(Arc<dyn Mappable>, u64)>,
    /// Its memory, if the NIC mapped that.
    pub mapping: Option<Arc<Mapping>>,
    /// Its pages, if they are the program's to release.
    pub pin: Option<Pin>,
    /// Those that it lies in, which would otherwise lose their bytes with their last block.
    pub arenas: Vec<Arc<Arena>>,
}

/// A region whose memory has been checked.
pub struct Registration {
    pub grant: Grant,
    pub storage: Storage,
    /// Whom to tell before the program releases its memory, if that needs a pin.
    pub pin_owner: Option<Weak<dyn adverb_pin::Owner>>,
}

/// A region or a window that has left the table. It keeps its memory until it is dropped.
#[must_use = "its key must be revoked before it is dropped"]
pub struct Retired {
    pub index: KeyIndex,
    pub pd: PdId,
    /// The segment that it was, if peers could map it.
    pub segment: Option<SegmentId>,
    _memory: Kind,
}

impl Registry {
    pub(super) fn new(table: Arc<Shared<KeyTable>>, strict: bool) -> Self {
        let entries = Table::new("memory region", MAX_KEYS);
        Self {
            table,
            entries,
            tags: Vec::new(),
            salted: false,
            segments: 0,
            strict,
            replaced: Vec::new(),
        }
    }

    /// Makes the keys of an empty table hard to guess. Their places, salts and tags come to 26 bits,
    /// of which the salt has 6.
    pub fn obscure(&mut self, salted: bool) {
        const PLACES: u32 = 1 << 12;
        let hasher = RandomState::new();
        let mut indices = Vec::from_iter(0..PLACES);
        indices.sort_by_cached_key(|index| hasher.hash_one(index));
        self.entries.prefer(indices);
        self.tags = (PLACES..2 * PLACES).map(|index| hasher.hash_one(index) as u8).collect();
        self.salted = salted;
    }

    /// The index, the PD and the length of each region.
    pub fn regions(&self) -> Vec<(u32, u32, u64)> {
        let describe = |index: KeyIndex| {
            let Entry { key, pd, kind } = &self.entries[index];
            let length = self.table.grant(*key).map_or(0, |grant| grant.length);
            (!matches!(kind, Kind::Window { .. })).then_some((index.0, pd.0, length))
        };
        self.entries.handles().filter_map(describe).collect()
    }

    /// How many regions and windows there are.
    pub fn count(&self) -> usize {
        self.entries.handles().count()
    }

    /// # Safety
    ///
    /// The memory must be as `Context::register` requires.
    pub unsafe fn register(&mut self, owner: Owner, region: Registration) -> Result<Region> {
        let (grant, storage) = self.admit(self.entries.vacancy()?, region);
        let key = self.insert(owner, grant.pd, Kind::Region(storage))?;
        Ok(self.publish_region(key, grant))
    }

    /// Gives a region new contents under the same key, and returns the old.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub unsafe fn reregister(
        &mut self,
        owner: Owner,
        id: RegionId,
        region: Registration,
    ) -> Result<(Region, Retired)> {
        let index = self.find(owner, id.into(), true)?;
        self.entries.check_unused(owner, index)?;
        let ((grant, storage), key) = (self.admit(index, region), self.entries[index].key);
        let new = Entry { key, pd: grant.pd, kind: Kind::Region(storage) };
        let old = std::mem::replace(&mut self.entries[index], new);
        let retired = self.retire(old);
        Ok((self.publish_region(key, grant), retired))
    }

    pub fn deregister(&mut self, owner: Owner, id: RegionId) -> Result<Retired> {
        self.remove(owner, self.find(owner, id.into(), true)?)
    }

    pub fn dealloc_window(&mut self, owner: Owner, id: WindowId) -> Result<Retired> {
        self.remove(owner, self.find(owner, id.into(), false)?)
    }

    /// Removes all that a context has.
    pub fn remove_all(&mut self, owner: Owner) -> Result<Vec<Retired>> {
        let mut indices = self.entries.owned_by(owner);
        indices.sort_by_key(|&index| matches!(self.entries[index].kind, Kind::Region(_)));
        indices.into_iter().map(|index| self.remove(owner, index)).collect()
    }

    /// Has the region at `index` and its windows go through `pin`, if that is still the region's.
    /// Returns the keys to revoke. They include `index` in any case, since another thread may have
    /// changed it and not yet revoked it.
    pub fn divert(&mut self, index: KeyIndex, pin: PinId) -> Vec<KeyIndex> {
        let mut changed = vec![index];
        if self.storage(index).and_then(|storage| storage.pin.as_ref()).map(Pin::id) != Some(pin) {
            return changed;
        }
        if self.entries.is_held(index) {
            changed.extend(self.entries.handles().filter(|&other| {
                matches!(self.entries[other].kind, Kind::Window { region, .. } if region == Some(index))
            }));
        }
        for &index in &changed {
            let grant = self.grant(index).expect("a region or a bound window has a grant");
            let diverted = Grant { backing: Backing::Diverted(pin), ..grant };
            self.table.publish(self.entries[index].key, diverted);
        }
        changed
    }

    /// The region at `index`, with its file and its offset there, if it is still this segment.
    pub fn segment(
        &self,
        index: KeyIndex,
        id: SegmentId,
    ) -> Option<(Grant, Arc<dyn Mappable>, u64)> {
        let (file, offset) = self.storage(index)?.file.clone()?;
        Some((self.grant(index).filter(|grant| grant.segment == Some(id))?, file, offset))
    }

    /// A window has none until it is bound.
    pub(super) fn grant(&self, index: KeyIndex) -> Option<Grant> {
        self.table.grant(self.entries.find(index)?.key)
    }

    pub(super) fn storage(&self, index: KeyIndex) -> Option<&Storage> {
        match &self.entries.find(index)?.kind {
            Kind::Region(storage) => Some(storage),
            _ => None,
        }
    }

    /// Checks a handle that the program has given for a `region`, or else for a window.
    pub(super) fn find(&self, owner: Owner, index: KeyIndex, region: bool) -> Result<KeyIndex> {
        let is_region = matches!(self.entries.get(owner, index)?.kind, Kind::Region(_));
        let noun = if region { "memory region" } else { "memory window" };
        ensure!(is_region == region, "the {noun} is destroyed");
        Ok(index)
    }

    /// Adds a window or a fast region.
    pub(super) fn insert_as_window(
        &mut self,
        owner: Owner,
        pd: PdId,
        kind: Kind,
    ) -> Result<Window> {
        let rkey = self.insert(owner, pd, kind)?;
        Ok(Window { id: WindowId(KeyIndex::of(rkey).0), rkey })
    }

    /// Gives it a key, which permits nothing yet.
    fn insert(&mut self, owner: Owner, pd: PdId, kind: Kind) -> Result<Key> {
        let index = self.entries.vacancy()?.index();
        if index as usize == self.tags.len() {
            self.tags.push(random() as u8);
        }
        let salts = (1 << 24) / MAX_KEYS - 1;
        let salt = if self.salted { random() as u32 % salts } else { 0 };
        let key = Key((salt * MAX_KEYS + index + 1) << 8 | u32::from(self.tags[index as usize]))
            .with_next_tag();
        self.entries.insert(owner, Entry { key, pd, kind })?;
        Ok(key)
    }

    /// Pins the pages of the region that will have `index`, and settles how they are reached.
    fn admit(&mut self, index: KeyIndex, region: Registration) -> (Grant, Storage) {
        let Registration { mut grant, mut storage, pin_owner } = region;
        let Grant { host, length, access, backing, .. } = grant;
        let terms = Terms {
            writable: access.contains(Access::LOCAL_WRITE),
            truncatable: backing == Backing::File,
            strict: self.strict,
        };
        let pin = |owner| Pin::new(host..host + length as usize, terms, owner, index.0);
        storage.pin = pin_owner.and_then(pin);
        // A peer that mapped a file would get a signal when that was truncated.
        if storage.file.is_some() && backing == Backing::Mapped {
            self.segments = self.segments.checked_add(1).unwrap_or(1);
            grant.segment = Some(SegmentId::new(Segment::Region(index.0), self.segments));
        } else if self.strict && backing == Backing::Mapped && check_on_demand().is_ok() {
            // Memory that goes unseen, by a raw system call, then gives an error and no crash.
            grant.backing = Backing::OnDemand;
        }
        (grant, storage)
    }

    fn publish_region(&self, key: Key, grant: Grant) -> Region {
        self.table.publish(key, grant);
        let rkey = if grant.backing == Backing::Null { Key(0) } else { key };
        Region { id: RegionId(KeyIndex::of(key).0), lkey: key, rkey }
    }

    fn remove(&mut self, owner: Owner, index: KeyIndex) -> Result<Retired> {
        let entry = self.entries.remove(owner, index)?;
        self.tags[index.0 as usize] = entry.key.0 as u8;
        Ok(self.retire(entry))
    }

    fn retire(&mut self, Entry { key, pd, kind }: Entry) -> Retired {
        let (index, mut segment) = (KeyIndex::of(key), None);
        match &kind {
            Kind::Region(_) => {
                let is_own = |id: &SegmentId| id.segment() == Segment::Region(index.0);
                segment = self.table.grant(key).and_then(|grant| grant.segment).filter(is_own);
            }
            Kind::Window { region, .. } => region.iter().for_each(|&at| self.entries.release(at)),
            Kind::Fast(fast) => self.entries.release(fast.region),
        }
        self.table.withdraw(index);
        Retired { index, pd, segment, _memory: kind }
    }
}
