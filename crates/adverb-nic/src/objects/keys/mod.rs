//! A device's memory keys, and copying through them.

pub mod fast;
mod registry;
mod table;
pub mod windows;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use adverb_sys::fork::PrivateFd;
use adverb_sys::mapping::Shared;
use adverb_sys::room::{Room, Stores};
use adverb_sys::span::Span;
use adverb_verbs::{Access, Error, Key, PdId, Sge, ensure};

use self::registry::Registry;
pub use self::registry::{Registration, Retired, Storage};
pub use self::table::{KeyIndex, KeyTable};
use super::grant::{AccessError, Grant, Use};
use super::place::Place;

/// A list that starts with an entry shorter than this is streamed in parts of `JOINED` bytes.
const SHORT_ENTRY: u32 = 2 << 10;
const JOINED: usize = 8 << 10;

/// A handle on the keys of a device.
///
/// It translates them with no lock. That is sound only under the lock of a shard, because a key's
/// memory goes once its revocation has passed through each of those.
#[derive(Clone)]
pub struct Keys {
    table: Arc<Shared<KeyTable>>,
    registry: Arc<Mutex<Registry>>,
}

impl Keys {
    /// The table lies at the start of `file`, if peers are to read it.
    pub fn new(file: Option<&PrivateFd>, strict: bool) -> io::Result<Self> {
        let table: Arc<Shared<KeyTable>> =
            Arc::new(file.map_or_else(Shared::anonymous, |file| Shared::map(file, true))?);
        Ok(Self { registry: Arc::new(Mutex::new(Registry::new(table.clone(), strict))), table })
    }

    /// It may be taken under a shard's lock, but not the other way round.
    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// As [`KeyTable::grant`].
    #[inline(always)]
    pub fn grant(&self, key: Key) -> Option<Grant> {
        self.table.grant(key)
    }

    #[inline(always)]
    pub fn resolve(&self, asked: Use) -> Result<Place<'_>, AccessError> {
        match self.grant(asked.key).and_then(|grant| self.place(&grant, &asked)) {
            Some(place) => Ok(place),
            None => self.resolve_at_rest(asked),
        }
    }

    /// Looks again, while no row can be changing.
    #[cold]
    fn resolve_at_rest(&self, asked: Use) -> Result<Place<'_>, AccessError> {
        let grant = self.registry().table.grant(asked.key);
        let place = grant.and_then(|grant| self.place(&grant, &asked));
        place.ok_or_else(|| AccessError::explain(grant.as_ref(), asked))
    }

    #[inline(always)]
    fn place(&self, grant: &Grant, asked: &Use) -> Option<Place<'_>> {
        // SAFETY: the grant allows it, and its memory stays until the caller's shard is unlocked.
        Some(unsafe { Place::new(grant.check(asked)?, asked.length as usize, grant.backing) })
    }

    /// The memory of a local request's entry.
    #[inline(always)]
    pub fn local(&self, pd: PdId, sge: &Sge, need: Access) -> Result<Place<'_>, AccessError> {
        self.resolve(Use {
            key: sge.key,
            address: sge.address,
            length: sge.length.into(),
            need,
            pd,
            via: None,
        })
    }

    /// Brings in pages of on-demand regions.
    pub fn prefetch(&self, pd: PdId, sges: &[Sge], write: bool) -> Result<(), Error> {
        let need = if write { Access::LOCAL_WRITE } else { Access::empty() };
        for sge in sges {
            let on_demand =
                self.grant(sge.key).is_none_or(|grant| grant.access.contains(Access::ON_DEMAND));
            ensure!(on_demand, "lkey {} is not that of an on-demand region", sge.key);
            let fetched = self.local(pd, sge, need).and_then(|place| Ok(place.prefetch(write)?));
            fetched.map_err(|error| Error::new(libc::EFAULT, error.to_string()))?;
        }
        Ok(())
    }

    /// Checks a whole list. The key of an empty entry is never looked at.
    pub fn check_list(&self, pd: PdId, sges: &[Sge], need: Access) -> Result<(), AccessError> {
        sges.iter()
            .filter(|sge| sge.length != 0)
            .try_for_each(|sge| self.local(pd, sge, need).map(drop))
    }

    /// Fills `into` with the bytes of a list from `offset` on.
    #[inline(always)]
    pub fn gather(
        &self,
        pd: PdId,
        sges: &[Sge],
        offset: usize,
        into: Room<'_>,
    ) -> Result<(), AccessError> {
        if let (Stores::Streamed, [Sge { length: ..SHORT_ENTRY, .. }, _, ..]) = (into.stores, sges)
        {
            return self.gather_short(pd, sges, offset, into);
        }
        walk(
            sges,
            offset,
            into.span,
            #[inline(always)]
            |sge, offset, span| {
                // All of an SGE will be sent, so none of it is unless its key allows all.
                let place = self.local(pd, sge, Access::empty())?.part(offset, span.len());
                Ok(place.read(Room { span, ..into })?)
            },
        )
    }

    /// A stream wants whole cache lines and costs a fence, so short entries are joined first.
    #[inline(never)]
    fn gather_short(
        &self,
        pd: PdId,
        sges: &[Sge],
        offset: usize,
        into: Room<'_>,
    ) -> Result<(), AccessError> {
        let mut joined = vec![0; JOINED];
        for start in (0..into.span.len()).step_by(JOINED) {
            let len = JOINED.min(into.span.len() - start);
            let joined = Span::from(&mut joined[..len]);
            self.gather(pd, sges, offset + start, joined.into())?;
            Room { span: into.span.part(start, len), ..into }.fill(joined);
        }
        Ok(())
    }

    /// Stores `from` in a list, from `offset` on. As on a NIC, the keys must allow only the bytes
    /// that it touches, so a receive may reach past its region.
    #[inline(always)]
    pub fn scatter(
        &self,
        pd: PdId,
        sges: &[Sge],
        offset: usize,
        from: Span<'_>,
    ) -> Result<(), AccessError> {
        walk(
            sges,
            offset,
            from,
            #[inline(always)]
            |sge, offset, span| {
                let address = sge.address.wrapping_add(offset as u64);
                let touched = Sge { address, length: span.len() as u32, ..*sge };
                Ok(self.local(pd, &touched, Access::LOCAL_WRITE)?.write(span)?)
            },
        )
    }
}

/// Pairs `bytes` with a list that is long enough: `copy` gets an SGE, an offset in that, and the
/// bytes for there. It checks the key each time, so a region that goes in the middle of a message
/// is not touched again.
#[inline(always)]
fn walk(
    sges: &[Sge],
    mut offset: usize,
    mut bytes: Span<'_>,
    copy: impl Fn(&Sge, usize, Span<'_>) -> Result<(), AccessError>,
) -> Result<(), AccessError> {
    if let ([only], 1..) = (sges, bytes.len()) {
        assert!(offset + bytes.len() <= only.length as usize);
        return copy(only, offset, bytes);
    }
    for sge in sges {
        let len = (sge.length as usize).saturating_sub(offset).min(bytes.len());
        if len != 0 {
            let (now, later) = bytes.split_at(len);
            copy(sge, offset, now)?;
            bytes = later;
        }
        offset = offset.saturating_sub(sge.length as usize);
    }
    debug_assert_eq!(bytes.len(), 0);
    Ok(())
}
