//! Registering memory.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use adverb_nic::SoftDevice;
use adverb_sys::descriptor::KeptFd;
use adverb_uverbs::dma::page_size;
use adverb_uverbs::method::{Advise, RegisterDeviceMemory, RegisterDmaBuf};
use adverb_uverbs::{Call, Layout, abi};
use adverb_verbs::provider::Context;
use adverb_verbs::{
    Access, Bind, DeviceMemoryId, Error, Key, Memory, Operation, PdId, Region, RegionId,
    RegionSpec, Result, Sge, WindowId, ensure,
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

    /// Linux's `UVERBS_METHOD_DM_MR_REG`.
    pub(super) fn register_device_memory(
        &mut self,
        hardware: &mut impl Hardware,
        method: &mut RegisterDeviceMemory,
    ) -> Result<()> {
        let RegisterDeviceMemory { pd, offset, length, memory, access, .. } = *method;
        let (id, access) = (DeviceMemoryId(memory), Access::from_bits_retain(access));
        let is_zero_based = access.contains(Access::ZERO_BASED);
        ensure!(is_zero_based, "a region of device memory needs IBV_ACCESS_ZERO_BASED");
        let memory = Memory::Device { id, offset };
        let spec = RegionSpec { pd: PdId(pd), memory, length, iova: 0, access };
        spec.check()?;
        let located = hardware.locate(id, offset, &spec)?;
        let call = Call { memory: Some(&located), ..Call::default() };
        // SAFETY: the model keeps device memory for as long as a region lies in it.
        let region = unsafe { self.add(hardware, &spec, &call) }?;
        (method.handle, method.lkey, method.rkey) = (region.id.0, region.lkey.0, region.rkey.0);
        Ok(())
    }

    /// Linux's `UVERBS_METHOD_ADVISE_MR`, with the errors of mlx5's `get_prefetchable_mr`. A missing
    /// page is an error only if the call is to bring it in, and waits for that.
    pub(super) fn advise(&self, method: &mut Advise) -> Result<()> {
        let Advise { pd, advice, flags, ref sges } = *method;
        ensure!(flags & !Advise::WAITS == 0, "flags cannot be {flags:#x}");
        if advice > Advise::NO_FAULT {
            return Err(Error::unsupported("this advice"));
        }
        let sges = sges.chunks(size_of::<abi::Sge>()).map(abi::Sge::from_prefix);
        let (sges, write) = (Vec::from_iter(sges.map(Sge::from)), advice == Advise::WRITE);
        for &Sge { key, .. } in &sges {
            let refuse = |errno, reason| Err(Error::new(errno, format!("lkey {key} {reason}")));
            let region = self.requests.get(&RegionId(SoftDevice::handle_of(key)));
            let has = |access: Access| region.is_some_and(|it| it.access & access.bits() != 0);
            if !has(Access::ON_DEMAND) {
                return refuse(libc::ENOENT, "is not that of an on-demand region");
            }
            if region.is_some_and(|it| it.pd != pd) || write && !has(Access::LOCAL_WRITE) {
                return refuse(libc::EPERM, "is of another PD, or not for writing");
            }
        }
        if advice == Advise::NO_FAULT {
            return Ok(());
        }
        self.nic.prefetch(PdId(pd), &sges, write).or_else(|error| match flags {
            Advise::WAITS => Err(error),
            _ => Ok(()),
        })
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
