//! A device that the sockets of a process have opened, and regions on it.

use std::sync::Arc;

use adverb_verbs::provider::{self, CompletionChannel, Context};
use adverb_verbs::{Access, DeviceAttributes, Memory, PdId, RegionSpec, Result, Transport};

/// An open device, with the one PD and completion channel that its sockets share. It is never closed.
pub struct Device {
    pub provider: Arc<dyn provider::Device>,
    pub attributes: DeviceAttributes,
    pub context: Arc<dyn Context>,
    pub pd: PdId,
    pub channel: Box<dyn CompletionChannel>,
}

/// A memory region. Dropping it deregisters it.
pub struct Region {
    device: Arc<Device>,
    pub keys: adverb_verbs::Region,
}

impl Device {
    pub fn open(provider: &Arc<dyn provider::Device>) -> Result<Self> {
        let context = provider.open()?;
        Ok(Self {
            provider: provider.clone(),
            attributes: provider.attributes()?,
            pd: context.alloc_pd()?,
            channel: context.create_channel()?,
            context,
        })
    }

    pub fn transport(&self) -> Transport {
        self.provider.identity().transport
    }
}

impl Region {
    /// # Safety
    ///
    /// As for [`Context::register`].
    pub unsafe fn new(
        device: &Arc<Device>,
        memory: Memory,
        length: usize,
        access: Access,
    ) -> Result<Self> {
        let (iova, access) = (memory.address(), access | Access::LOCAL_WRITE);
        let spec = RegionSpec { pd: device.pd, memory, length: length as u64, iova, access };
        // SAFETY: the caller's promise.
        Ok(Self { keys: unsafe { device.context.register(&spec) }?, device: device.clone() })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // Only a memory window could keep it, and it has none.
        let _ = self.device.context.deregister(self.keys.id);
    }
}
