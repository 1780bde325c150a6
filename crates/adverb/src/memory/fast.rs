//! Fast registration.

use std::ops::{Deref, Range};

use adverb_verbs::{Access, Bind, Key};

use super::{Part, Region, Remote, Window};
use crate::Result;

/// A key that [`Request::register`] points at scattered pages of a [`Region`], which a peer then
/// sees as one range.
///
/// It is a [`Window`] in all else: [`Request::invalidate`], a peer's
/// [`send_with_invalidate`](crate::Request::send_with_invalidate) and dropping it each revoke it.
/// But it serves every queue pair of its domain, and the region needs no [`Access::MW_BIND`].
///
/// [`Request::register`]: crate::Request::register
/// [`Request::invalidate`]: crate::Request::invalidate
#[derive(Debug)]
pub struct FastRegion(Window);

impl FastRegion {
    pub(super) fn new(region: &Region, max_pages: u32) -> Result<Self> {
        let window = region.0.pd.device.context().alloc_fast_region(region.0.id(), max_pages)?;
        Ok(Self(Window::adopt(region, window)))
    }

    /// The key for the SGEs of a raw request, which address it as a peer does.
    pub fn local_key(&self) -> Key {
        self.0.remote.key
    }

    /// What it was last registered for, as its own key addresses that.
    pub(crate) fn pages(&self) -> Part<'_> {
        let Remote { address, len, .. } = self.0.remote;
        Part { registration: &self.0.region().0, address, len: len as usize }
    }

    /// Takes a new key, and describes the request that will make it valid.
    #[track_caller]
    pub(crate) fn stage(
        &mut self,
        ranges: impl IntoIterator<Item = Range<usize>>,
        access: Access,
    ) -> Result<Bind> {
        let (window, region, mut pieces) = (self.0.id, self.0.region(), Vec::new());
        for range in ranges {
            let part = region.part(range);
            pieces.push(part.address..part.address + part.len as u64);
        }
        let key = self.0.remote.key.with_next_tag();
        region.0.pd.device.context().stage_pages(window, key, &pieces)?;
        let length = pieces.iter().map(|piece| piece.end - piece.start).sum();
        let address = if access.contains(Access::ZERO_BASED) { 0 } else { pieces[0].start };
        self.0.remote = Remote { address, len: length, key };
        Ok(Bind { window, key, region: None, address, length, access })
    }
}

impl Deref for FastRegion {
    type Target = Window;

    fn deref(&self) -> &Window {
        &self.0
    }
}
