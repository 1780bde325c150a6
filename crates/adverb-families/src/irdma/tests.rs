//! The commands between the driver and the model's kernel half.

use std::sync::Arc;

use adverb_uverbs::abi as uverbs;
use adverb_uverbs::dma::DmaBuffer;
use adverb_verbs::{Access, Result};
use tempfile::TempDir;

use super::abi::{CqCreated, CreateCq, OpenContext, RegisterRegion, negotiated, purpose};
use super::layouts::PAGE;
use crate::Nic;
use crate::rig::{End, Tap, config};

fn tapped(fabric: &TempDir) -> (End, Arc<Tap>) {
    let device = Nic::Irdma.model(&config(fabric)).unwrap();
    let tap = Tap::new(&*device);
    (End::new(&*device, device.drive(tap.clone()).unwrap()), tap)
}

#[test]
fn the_kernel_sizes_the_rings_and_reports_the_same_depths() {
    let fabric = TempDir::new().unwrap();
    let (end, tap) = tapped(&fabric);
    assert_eq!(tap.latest::<uverbs::GetContext, OpenContext>().comp_mask, negotiated::RAW_DEPTHS);
    let kernels = tap.model.call(&uverbs::QueryQp { handle: 0, mask: 0 }).unwrap().capacities;
    assert_eq!((kernels.max_send_wr, kernels.max_recv_wr), (254, 15));
    assert_eq!(end.qp.capacities(), kernels.into());
}

#[test]
fn a_queue_needs_its_pages_and_holds_them() {
    let fabric = TempDir::new().unwrap();
    let (memory, (end, tap)) = (DmaBuffer::private(2 * PAGE).unwrap(), tapped(&fabric));
    let (ring, shadow) = (memory.address(), memory.address() + PAGE as u64);
    let register = |address, cq_pages| -> Result<u32> {
        let (length, pd, access) = (PAGE as u64, end.pd.0, Access::LOCAL_WRITE.bits());
        let common = uverbs::RegisterRegion { address, length, iova: address, pd, access };
        let pages = RegisterRegion { purpose: purpose::CQ, cq_pages, ..Default::default() };
        // SAFETY: the memory outlives the context.
        Ok(unsafe { tap.model.lend::<_, ()>(&common, &pages) }?.0.handle)
    };
    let create = |capacity| {
        let handle = register(ring, 1).and_then(|handle| register(shadow, 1).map(|_| handle))?;
        let request = uverbs::CreateCq { capacity, channel: -1, ..Default::default() };
        let created = tap.model.call_with::<_, CqCreated>(&request, &CreateCq { ring, shadow });
        created.map(|(cq, _)| (cq.handle, uverbs::DeregisterRegion { handle }))
    };
    assert_eq!(register(ring, 2).unwrap_err().errno(), libc::EINVAL);
    assert_eq!(create(130).unwrap_err().errno(), libc::EINVAL);
    let (handle, deregister) = create(128).unwrap();
    assert_eq!(tap.model.call(&deregister).unwrap_err().errno(), libc::EBUSY);
    tap.model.call(&uverbs::DestroyCq { handle, reserved: 0 }).unwrap();
    tap.model.call(&deregister).unwrap();
}
