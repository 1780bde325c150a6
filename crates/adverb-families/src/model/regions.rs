//! The commands for regions and windows.

use std::os::fd::BorrowedFd;

use adverb_nic::SoftDevice;
use adverb_uverbs::dma::page_size;
use adverb_uverbs::method::RegisterDescriptor;
use adverb_uverbs::{Call, abi};
use adverb_verbs::{
    Access, Bind, Error, Key, Memory, Operation, PdId, Region, RegionId, RegionSpec, Result,
    WindowId, WindowType, ensure,
};

use super::Hardware;
use super::queues::Machine;
use crate::driver::foreign;

/// The bind that a descriptor asks for. It names the window by the key that this is to have.
pub fn bind(window: Key, region: Key, address: u64, length: u64, access: Access) -> Operation {
    Operation::Bind(Bind {
        window: WindowId(SoftDevice::handle_of(window)),
        key: window,
        region: Some(RegionId(SoftDevice::handle_of(region))),
        address,
        length,
        access,
    })
}

impl<H: Hardware> Machine<H> {
    /// # Safety
    ///
    /// As for [`Channel::execute`](adverb_uverbs::Channel::execute).
    pub(super) unsafe fn register(
        &mut self,
        request: &abi::RegisterRegion,
        call: &Call<'_>,
    ) -> Result<abi::RegionCreated> {
        let spec = self.plan_region(request)?;
        // SAFETY: the caller's promise.
        let region = unsafe { self.add_region(&spec, call) }?;
        self.regions.insert(region.id, *request);
        Ok(abi::RegionCreated { handle: region.id.0, lkey: region.lkey.0, rkey: region.rkey.0 })
    }

    /// # Safety
    ///
    /// As for [`Channel::invoke`](adverb_uverbs::Channel::invoke).
    pub(super) unsafe fn register_descriptor(
        &mut self,
        method: &mut RegisterDescriptor,
    ) -> Result<()> {
        let RegisterDescriptor { pd, offset, length, iova, file, access, .. } = *method;
        let spec =
            self.plan_region(&abi::RegisterRegion { address: offset, length, iova, pd, access })?;
        if file < 0 {
            // Programs probe for the method with this.
            return Err(Error::new(libc::EBADF, format!("{file} is not a descriptor")).routine());
        }
        // SAFETY: the caller's promise.
        let file = unsafe { BorrowedFd::borrow_raw(file) }.try_clone_to_owned();
        let file = file.map_err(|error| Error::system("keeping the descriptor", error))?.into();
        let spec = RegionSpec { memory: Memory::Descriptor { file, offset }, ..spec };
        // SAFETY: the caller's promise.
        let region = unsafe { self.add_region(&spec, &Call::default()) }?;
        (method.handle, method.lkey, method.rkey) = (region.id.0, region.lkey.0, region.rkey.0);
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub(super) unsafe fn reregister(
        &mut self,
        request: &abi::ReregisterRegion,
        call: &Call<'_>,
    ) -> Result<[u32; 2]> {
        if !H::REREGISTERS {
            return Err(Error::unsupported("re-registration"));
        }
        let abi::ReregisterRegion { handle, changes, region: new } = *request;
        let known = abi::CHANGE_RANGE | abi::CHANGE_PD | abi::CHANGE_ACCESS;
        ensure!(changes != 0 && changes & !known == 0, "flags cannot be {changes:#x}");
        let old = *self.regions.get(&RegionId(handle)).ok_or_else(|| foreign("region"))?;
        let source = |change| if changes & change == 0 { old } else { new };
        let merged = abi::RegisterRegion {
            pd: source(abi::CHANGE_PD).pd,
            access: source(abi::CHANGE_ACCESS).access,
            ..source(abi::CHANGE_RANGE)
        };
        let spec = self.plan_region(&merged)?;
        // SAFETY: the caller's promise.
        let region = unsafe { self.nic.reregister(RegionId(handle), &as_told(&spec, call)) }?;
        self.hardware.change_region(&region, &spec);
        self.regions.insert(region.id, merged);
        Ok([region.lkey.0, region.rkey.0])
    }

    pub(super) fn deregister(&mut self, region: RegionId) -> Result<()> {
        self.nic.deregister(region)?;
        self.regions.remove(&region);
        self.hardware.remove_region(region);
        Ok(())
    }

    pub(super) fn alloc_window(&self, request: &abi::AllocWindow) -> Result<abi::WindowCreated> {
        if self.limits.max_window == 0 {
            return Err(Error::unsupported("memory windows"));
        }
        let kind = WindowType::from_raw(request.kind.into())
            .ok_or_else(|| Error::invalid("a window is of type 1 or 2"))?;
        let window = self.nic.alloc_window(PdId(request.pd), kind)?;
        Ok(abi::WindowCreated { handle: window.id.0, rkey: window.rkey.0 })
    }

    /// # Safety
    ///
    /// As for [`Context::register`](adverb_verbs::provider::Context::register).
    unsafe fn add_region(&mut self, spec: &RegionSpec, call: &Call<'_>) -> Result<Region> {
        // SAFETY: the caller's promise.
        let region = unsafe { self.nic.register(&as_told(spec, call)) }?;
        let added = self.hardware.add_region(&region, spec, call);
        added.map(|()| region).inspect_err(|_| drop(self.nic.deregister(region.id)))
    }

    fn plan_region(&self, request: &abi::RegisterRegion) -> Result<RegionSpec> {
        let abi::RegisterRegion { address, length, iova, pd, access } = *request;
        ensure!(
            (address ^ iova).is_multiple_of(page_size() as u64),
            "the address {address:#x} and the iova {iova:#x} lie at different offsets in their pages"
        );
        let (memory, access) =
            (Memory::Host { address: address as usize }, Access::from_bits_retain(access));
        let spec = RegionSpec { pd: PdId(pd), memory, length, iova, access };
        spec.check()?;
        self.hardware.check_region(&spec)?;
        Ok(spec)
    }
}

/// `spec`, with all that the driver knows of its memory. Peers can map that if it is shareable.
fn as_told(spec: &RegionSpec, call: &Call<'_>) -> RegionSpec {
    RegionSpec { memory: call.memory.unwrap_or(&spec.memory).clone(), ..*spec }
}
