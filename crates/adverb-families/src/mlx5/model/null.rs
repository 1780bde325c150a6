//! The null key: a local key that reads as zeros and swallows writes, in any protection domain.

use std::sync::Arc;

use adverb_verbs::provider::Context;
use adverb_verbs::{Access, Key, Memory, PdId, Region, RegionSpec, Sge};

use super::Mlx5Hardware;
use super::scatter::PlainRegions;

/// It lies far from the keys that the software NIC gives out.
pub const KEY: Key = Key(0xffff_fe00);

/// What stands for that key in one queue's WQEs: a null region of the software NIC, which is
/// registered when it is first needed.
pub(super) struct NullRegion {
    /// A chip that has no such key has none.
    nic: Option<Arc<dyn Context>>,
    plain: PlainRegions,
    pd: PdId,
    region: Option<Region>,
}

impl NullRegion {
    pub(super) fn new(hardware: &Mlx5Hardware, pd: PdId) -> Self {
        let nic = hardware.chip.has_null_key.then(|| hardware.nic.clone());
        Self { nic, plain: hardware.regions.clone(), pd, region: None }
    }

    #[inline]
    pub(super) fn translate(&mut self, sges: &mut [Sge]) {
        for sge in sges.iter_mut().filter(|sge| sge.key == KEY) {
            sge.key = self.key().unwrap_or(KEY);
        }
    }

    #[cold]
    fn key(&mut self) -> Option<Key> {
        if self.region.is_none() {
            let (memory, access) = (Memory::Null, Access::LOCAL_WRITE);
            let spec = RegionSpec { pd: self.pd, memory, length: u64::MAX, iova: 0, access };
            // SAFETY: it has no memory.
            let region = unsafe { self.nic.as_ref()?.register(&spec) }.ok()?;
            self.plain.add_null(&region, self.pd);
            self.region = Some(region);
        }
        self.region.map(|region| region.lkey)
    }
}

impl Drop for NullRegion {
    /// No window is bound to it, so the NIC has no cause to refuse.
    fn drop(&mut self) {
        if let Some((nic, region)) = self.nic.as_ref().zip(self.region) {
            self.plain.remove(region.id);
            let _ = nic.deregister(region.id);
        }
    }
}
