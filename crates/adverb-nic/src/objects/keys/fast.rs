//! Fast registration: a key that a request points at a list of pages.
//!
//! The pages are mapped once more, side by side. So the key grants one range as any other does,
//! and no data path knows of lists.

use std::ops::Range;
use std::sync::Arc;

use adverb_sys::mapping::Mapping;
use adverb_verbs::{
    Access, Bind, Error, Key, Mappable, PdId, RegionId, Result, Sge, Window, WindowId, ensure,
};
use rustix::param::page_size;

use super::KeyIndex;
use super::registry::{Entry, Kind, Registry};
use crate::objects::grant::{Grant, Scope};
use crate::objects::place::Backing;
use crate::objects::table::Owner;

/// Each page may take one of the process's mappings, of which Linux allows about 65,000.
const MAX_PAGES: u32 = 4096;

pub struct FastRegion {
    /// The region whose pages it lists, which it holds.
    pub(super) region: KeyIndex,
    max_pages: u32,
    /// The lists that wait for their requests, each with the tag that it is for.
    staged: Vec<(u8, Mapping)>,
    /// It outlasts its invalidation, during which a peer may still be touching it.
    registered: Option<Mapping>,
}

/// Returns it with its PD, which is the region's.
pub fn alloc(
    registry: &mut Registry,
    owner: Owner,
    id: RegionId,
    max_pages: u32,
) -> Result<(Window, PdId)> {
    let region = registry.find(owner, id.into(), true)?;
    ensure!(
        (1..=MAX_PAGES).contains(&max_pages),
        "a fast region may have 1 to {MAX_PAGES} pages, not {max_pages}"
    );
    let Some((Grant { pd, .. }, _)) = shareable(registry, region) else {
        return Err(Error::unsupported("fast registration of memory that cannot be shared"));
    };
    let fast = FastRegion { region, max_pages, staged: Vec::new(), registered: None };
    let window = registry.insert_as_window(owner, pd, Kind::Fast(Box::new(fast)))?;
    registry.entries.hold(region);
    Ok((window, pd))
}

/// Maps `pieces` for the request that will give the fast region this `key`.
pub fn stage_pages(
    registry: &mut Registry,
    owner: Owner,
    id: WindowId,
    key: Key,
    pieces: &[Range<u64>],
) -> Result<()> {
    let index = registry.find(owner, id.into(), false)?;
    let Kind::Fast(fast) = &registry.entries[index].kind else {
        return Err(Error::invalid("only a fast region has a list of pages"));
    };
    let (region, file) = shareable(registry, fast.region).expect("a held region stays as it was");
    let mapping = map(&region, file, pieces, fast.max_pages)?;
    let (staged, tag) = (&mut fast_region(registry, index).staged, key.0 as u8);
    staged.retain(|(other, _)| *other != tag);
    staged.push((tag, mapping));
    Ok(())
}

/// Carries out a bind of a fast region, in `pd`. If it fails, nothing has changed.
pub(super) fn register_staged(registry: &mut Registry, pd: PdId, bind: &Bind) -> Result<()> {
    let (index, tag) = (KeyIndex::from(bind.window), bind.key.0 as u8);
    let Entry { key, pd: own, .. } = registry.entries[index];
    ensure!(own == pd, "the fast region is in PD {own}, but the QP is in PD {pd}");
    ensure!(
        registry.grant(index).is_none(),
        "the fast region is registered; invalidate key {key} first"
    );
    let region = fast_region(registry, index).region;
    let region = registry.grant(region).expect("a region has a grant");
    let access = bind.access & (Access::REMOTE | Access::LOCAL_WRITE);
    ensure!(
        access.contains(Access::LOCAL_WRITE) || !access.intersects(Access::REMOTE_CHANGE),
        "{} needs IBV_ACCESS_LOCAL_WRITE too",
        access & Access::REMOTE_CHANGE
    );
    ensure!(
        region.access.contains(access & Access::LOCAL_WRITE),
        "the region that holds its pages lacks IBV_ACCESS_LOCAL_WRITE"
    );
    let fast = fast_region(registry, index);
    let place = fast.staged.iter().position(|(staged, _)| *staged == tag);
    let place = place.ok_or_else(|| Error::invalid("no pages were staged for this key"))?;
    let mapping = fast.staged.swap_remove(place).1;
    let (host, length) = (mapping.address(), mapping.size() as u64);
    let replaced = fast.registered.replace(mapping);
    registry.replaced.extend(replaced);
    let start = if bind.access.contains(Access::ZERO_BASED) { 0 } else { bind.address };
    // The mapping is the NIC's own, whatever has become of the program's.
    let backing = match region.backing {
        Backing::Diverted(_) => Backing::Mapped,
        other => other,
    };
    let (entry, scope) = (&mut registry.entries[index], Scope::Any);
    entry.key = Key(key.0 & !0xff | u32::from(tag));
    let grant = Grant { access, start, length, host, backing, scope, segment: None, ..region };
    registry.table.publish(entry.key, grant);
    Ok(())
}

/// Checks that a read into `sges` has a fast region to invalidate.
pub fn check_sink(registry: &Registry, sges: &[Sge]) -> Result<()> {
    let entry = sges.first().and_then(|sge| registry.entries.find(KeyIndex::of(sge.key)));
    ensure!(
        matches!(entry, Some(Entry { kind: Kind::Fast(_), .. })),
        "a read that invalidates needs a fast region as its first SGE"
    );
    Ok(())
}

/// A file, and an offset in it.
type InFile = (Arc<dyn Mappable>, u64);

/// The grant of a region, with its file and its offset there, if it has one.
fn shareable(registry: &Registry, index: KeyIndex) -> Option<(Grant, &InFile)> {
    registry.grant(index).zip(registry.storage(index)?.file.as_ref())
}

fn fast_region(registry: &mut Registry, index: KeyIndex) -> &mut FastRegion {
    match &mut registry.entries[index].kind {
        Kind::Fast(fast) => fast,
        _ => unreachable!("it was just found to be a fast region"),
    }
}

fn map(
    grant: &Grant,
    (file, offset): &InFile,
    pieces: &[Range<u64>],
    max_pages: u32,
) -> Result<Mapping> {
    let in_file = |piece: &Range<u64>| {
        ensure!(
            grant.start <= piece.start
                && piece.start < piece.end
                && piece.end - grant.start <= grant.length,
            "the piece {:#x}..{:#x} is empty, or not within the region",
            piece.start,
            piece.end
        );
        Ok(offset + (piece.start - grant.start)..offset + (piece.end - grant.start))
    };
    let pieces = pieces.iter().map(in_file).collect::<Result<Vec<_>>>()?;
    check_pages(&pieces, max_pages)?;
    Mapping::joined(file, &pieces, grant.access.contains(Access::LOCAL_WRITE))
        .map_err(|error| Error::system("mapping the pages of a fast region", error))
}

fn check_pages(pieces: &[Range<u64>], max_pages: u32) -> Result<()> {
    let page = page_size() as u64;
    for (place, pair) in pieces.windows(2).enumerate() {
        ensure!(
            pair[0].end.is_multiple_of(page) && pair[1].start.is_multiple_of(page),
            "pieces {place} and {} do not meet at the end of a page of {page} bytes",
            place + 1
        );
    }
    let pages: u64 = pieces.iter().map(|piece| piece.end.div_ceil(page) - piece.start / page).sum();
    ensure!(
        (1..=max_pages.into()).contains(&pages),
        "the pieces take {pages} pages, but the fast region holds 1 to {max_pages}"
    );
    Ok(())
}
