//! Memory windows.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use adverb_verbs::{Access, Bind, WindowId, WindowType};

use super::{Region, Remote};
use crate::Result;
use crate::error::destroyed;

/// A second key to a [`Region`], which [`Request::bind`] points at a part of it.
///
/// Binding and revoking are requests, which cost far less than registering. Dropping the window
/// revokes it too.
///
/// [`Request::bind`]: crate::Request::bind
pub struct Window {
    region: Region,
    pub(super) id: WindowId,
    pub(super) remote: Remote,
}

impl Window {
    pub(super) fn new(region: &Region, kind: WindowType) -> Result<Self> {
        let pd = &region.0.pd;
        Ok(Self::adopt(region, pd.device.context().alloc_window(pd.id, kind)?))
    }

    pub(super) fn adopt(region: &Region, window: adverb_verbs::Window) -> Self {
        let remote = Remote { address: 0, len: 0, key: window.rkey };
        Self { region: Region(Arc::clone(&region.0)), id: window.id, remote }
    }

    /// What a peer needs in order to use it, once its latest bind has been carried out.
    pub fn remote(&self) -> Remote {
        self.remote
    }

    /// Takes a new key, and describes the bind that will make it valid.
    #[track_caller]
    pub(crate) fn rebind(&mut self, range: impl RangeBounds<usize>, access: Access) -> Bind {
        let part = self.region.part(range);
        let (address, length, key) =
            (part.address, part.len as u64, self.remote.key.with_next_tag());
        let seen_at = if access.contains(Access::ZERO_BASED) { 0 } else { address };
        self.remote = Remote { address: seen_at, len: length, key };
        Bind { window: self.id, key, region: Some(self.region.0.id()), address, length, access }
    }

    pub(crate) fn region(&self) -> &Region {
        &self.region
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Window").field(&self.remote).finish()
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        destroyed("a window", self.region.0.pd.device.context().dealloc_window(self.id));
    }
}
