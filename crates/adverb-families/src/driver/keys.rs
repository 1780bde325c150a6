//! The regions and windows of a context. A bind names them by handle, and its WQE by key.

use std::collections::HashMap;

use adverb_sys::lock::Lock;
use adverb_verbs::{Access, Bind, Key, PdId, Region, RegionId, Result, WindowId, WindowType};

use super::foreign;
use crate::extents::Extents;

/// What a driver that has windows knows of them, and of regions.
#[derive(Default)]
pub struct Keys {
    pub(super) regions: Lock<HashMap<RegionId, KnownRegion>>,
    pub(super) windows: Lock<HashMap<WindowId, KnownWindow>>,
    /// The regions by their local keys.
    pub(crate) extents: Extents,
    /// The local key that stands for no memory, if the device has one.
    pub(crate) null: Option<Key>,
}

/// A registered region.
#[derive(Clone, Copy, Debug)]
pub struct KnownRegion {
    /// Its handle and keys.
    pub region: Region,
    /// Its protection domain.
    pub pd: PdId,
    /// What it permits.
    pub access: Access,
}

/// An allocated window.
#[derive(Clone, Copy, Debug)]
pub struct KnownWindow {
    /// Its key, with the tag that a bind asks for.
    pub key: Key,
    /// Its protection domain.
    pub pd: PdId,
    /// Its type.
    pub kind: WindowType,
}

impl Keys {
    /// Those of a device that may have a `null` key.
    pub fn with_null(null: Option<Key>) -> Self {
        Self { null, ..Self::default() }
    }

    /// The window of a bind, and its region if it names one.
    pub fn resolve(&self, bind: &Bind) -> Result<(KnownWindow, Option<KnownRegion>)> {
        let window = self.windows.lock().get(&bind.window).copied();
        let window = window.ok_or_else(|| foreign("window"))?;
        let find = |id| self.regions.lock().get(&id).copied().ok_or_else(|| foreign("region"));
        let key = Key(window.key.0 & !0xff | bind.key.0 & 0xff);
        Ok((KnownWindow { key, ..window }, bind.region.map(find).transpose()?))
    }
}
