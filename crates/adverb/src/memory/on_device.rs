//! Memory on the device.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use adverb_verbs::{Access, Memory, provider};

use super::Region;
use crate::domain::Pd;
use crate::error::destroyed;
use crate::{Device, Result};

/// Memory on the device itself. The program reaches it by copies, whose offsets and lengths are
/// multiples of 4, and peers as any [`Region`].
pub struct DeviceMemory {
    region: Region,
    allocation: Arc<Allocation>,
}

struct Allocation {
    raw: Box<dyn provider::DeviceMemory>,
    _device: Device,
}

impl DeviceMemory {
    pub(crate) fn new(pd: &Arc<Pd>, len: usize, access: Access) -> Result<Self> {
        let raw = pd.device.context().alloc_device_memory(len as u64)?;
        let memory = Memory::Device { id: raw.id(), offset: 0 };
        let allocation = Arc::new(Allocation { raw, _device: pd.device.clone() });
        let access = access | Access::LOCAL_WRITE | Access::ZERO_BASED;
        let owner = Box::new(Arc::clone(&allocation));
        // SAFETY: the region keeps the allocation, of which the program has no reference.
        let region = unsafe { Region::new(pd, memory, len, access, Some(owner)) }?;
        Ok(Self { region, allocation })
    }

    /// Fills `bytes` from `offset` on.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        Ok(self.allocation.raw.read(offset as u64, bytes)?)
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        Ok(self.allocation.raw.write(offset as u64, bytes)?)
    }
}

impl Deref for DeviceMemory {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}

impl fmt::Debug for DeviceMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceMemory").field(&self.remote()).finish()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        destroyed("device memory", self.raw.destroy());
    }
}
