//! Registering memory.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use adverb_nic::SoftDevice;
use adverb_sys::descriptor::KeptFd;
use adverb_uverbs::dma::page_size;
use adverb_uverbs::method::RegisterDmaBuf;
use adverb_uverbs::{Call, abi};
use adverb_verbs::provider::Context;
use adverb_verbs::{
    Access, Bind, Error, Key, Memory, Operation, PdId, Region, RegionId, RegionSpec, Result,
    WindowId, ensure,
};

use super::Hardware;
use crate::driver::foreign;

/// The bind that a WQE asks for. It names the window by the key that this is to have.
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

/// The regions of a context.
pub(super) struct Regions {
    nic: Arc<dyn Context>,
    /// The commands that made them, of which re-registering may keep a part.
    requests: HashMap<RegionId, abi::RegisterRegion>,
}

impl Regions {
    pub(super) fn new(nic: Arc<dyn Context>) -> Self {
        Self { nic, requests: HashMap::new() }
    }

    /// # Safety
    ///
    /// As for [`Channel::execute`](adverb_uverbs::Channel::execute).
    pub(super) unsafe fn register(
        &mut self,
        hardware: &mut impl Hardware,
        request: &abi::RegisterRegion,
        call: &Call<'_>,
    ) -> Result<abi::RegionCreated> {
        let spec = Self::plan(hardware, request)?;
        // SAFETY: the caller's promise.
        let region = unsafe { self.add(hardware, &spec, call) }?;
        self.requests.insert(region.id, *request);
        Ok(abi::RegionCreated { handle: region.id.0, lkey: region.lkey.0, rkey: region.rkey.0 })
    }

    /// # Safety
    ///
    /// As for [`Channel::invoke`](adverb_uverbs::Channel::invoke).
    pub(super) unsafe fn register_dma_buf(
        &mut self,
        hardware: &mut impl Hardware,
        method: &mut RegisterDmaBuf,
    ) -> Result<()> {
        let RegisterDmaBuf { pd, offset, length, iova, file, access, .. } = *method;
        let spec = Self::plan(
            hardware,
            &abi::RegisterRegion { address: offset, length, iova, pd, access },
        )?;
        if file < 0 {
            // Programs probe for the method with this.
            return Err(
                Error::new(libc::EBADF, format!("{file} is not a file descriptor")).routine()
            );
        }
        // SAFETY: the caller's promise.
        let file = unsafe { BorrowedFd::borrow_raw(file) }.try_clone_to_owned();
        let file = file.map_err(|error| Error::system("keeping the file descriptor", error))?;
        let file = Arc::new(KeptFd::from(file));
        let spec = RegionSpec { memory: Memory::Descriptor { file, offset }, ..spec };
        // SAFETY: the caller's promise.
        let region = unsafe { self.add(hardware, &spec, &Call::default()) }?;
        (method.handle, method.lkey, method.rkey) = (region.id.0, region.lkey.0, region.rkey.0);
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub(super) unsafe fn reregister<H: Hardware>(
        &mut self,
        hardware: &mut H,
        request: &abi::ReregisterRegion,
        call: &Call<'_>,
    ) -> Result<[u32; 2]> {
        if !H::REREGISTERS {
            return Err(Error::unsupported("re-registration"));
        }
        let abi::ReregisterRegion { handle, changes, region: new } = *request;
        hardware.check_reregistration(RegionId(handle))?;
        let known = abi::CHANGE_RANGE | abi::CHANGE_PD | abi::CHANGE_ACCESS;
        ensure!(changes != 0 && changes & !known == 0, "flags cannot be {changes:#x}");
        let old = *self.requests.get(&RegionId(handle)).ok_or_else(|| foreign("region"))?;
        let source = |change| if changes & change == 0 { old } else { new };
        let merged = abi::RegisterRegion {
            pd: source(abi::CHANGE_PD).pd,
            access: source(abi::CHANGE_ACCESS).access,
            ..source(abi::CHANGE_RANGE)
        };
        let spec = Self::plan(hardware, &merged)?;
        // SAFETY: the caller's promise.
        let region = unsafe { self.nic.reregister(RegionId(handle), &as_told(&spec, call)) }?;
        hardware.change_region(&region, &spec);
        self.requests.insert(region.id, merged);
        Ok([region.lkey.0, region.rkey.0])
    }

    pub(super) fn deregister(
        &mut self,
        hardware: &mut impl Hardware,
        region: RegionId,
    ) -> Result<()> {
        hardware.check_deregistration(region)?;
        self.nic.deregister(region)?;
        self.requests.remove(&region);
        hardware.remove_region(region);
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Context::register`](adverb_verbs::provider::Context::register).
    unsafe fn add(
        &mut self,
        hardware: &mut impl Hardware,
        spec: &RegionSpec,
        call: &Call<'_>,
    ) -> Result<Region> {
        // SAFETY: the caller's promise.
        let region = unsafe { self.nic.register(&as_told(spec, call)) }?;
        let added = hardware.add_region(&region, spec, call);
        added.map(|()| region).inspect_err(|_| drop(self.nic.deregister(region.id)))
    }

    fn plan(hardware: &impl Hardware, request: &abi::RegisterRegion) -> Result<RegionSpec> {
        let abi::RegisterRegion { address, length, iova, pd, access } = *request;
        ensure!(
            (address ^ iova).is_multiple_of(page_size() as u64),
            "the address {address:#x} and the iova {iova:#x} lie at different offsets in their pages"
        );
        let (memory, access) =
            (Memory::Host { address: address as usize }, Access::from_bits_retain(access));
        let spec = RegionSpec { pd: PdId(pd), memory, length, iova, access };
        spec.check()?;
        hardware.check_region(&spec)?;
        Ok(spec)
    }
}

/// `spec`, with all that the driver knows of its memory. Peers can map that if it is shareable.
fn as_told(spec: &RegionSpec, call: &Call<'_>) -> RegionSpec {
    RegionSpec { memory: call.memory.unwrap_or(&spec.memory).clone(), ..*spec }
}
