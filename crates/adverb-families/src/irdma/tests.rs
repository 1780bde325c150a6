//! The commands between the driver and the model's kernel half.

use std::sync::Arc;

use adverb_uverbs::abi as uverbs;
use adverb_uverbs::dma::DmaBuffer;
use adverb_verbs::*;
use tempfile::TempDir;

use super::abi::{CqCreated, CreateCq, OpenContext, RegisterRegion, negotiated, purpose};
use super::layouts::{PAGE, QUANTUM, VALID, cqe};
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

/// The model never gives such a CQE, so this writes it.
#[test]
fn a_remark_on_a_datagram_is_no_failure() {
    let fabric = TempDir::new().unwrap();
    let (end, tap) = tapped(&fabric);
    let (pd, cq) = (Some(end.pd), Some(end.cq.id()));
    let spec = QpSpec { pd, send_cq: cq, recv_cq: cq, ..QpSpec::new(QpType::Ud) };
    let qp = end.context.create_qp(&spec).unwrap();
    let destination = Destination::Datagram { ah: AhId(0), qp: qp.number(), qkey: QKey(0) };
    let (operation, flags) = (Operation::Send, SendFlags::SIGNALED);
    let request = SendRequest { id: 7, operation, flags, sges: &[], destination };
    // SAFETY: it names no memory.
    unsafe { qp.post_send(&[request], Batch::Whole) }.unwrap();

    let CreateCq { ring, .. } = tap.latest::<uverbs::CreateCq, _>();
    // SAFETY: the CQ keeps its ring for longer than this view is used.
    let ring = unsafe { DmaBuffer::borrowed(ring, QUANTUM) }.unwrap().area(0, QUANTUM).unwrap();
    let header = VALID | cqe::FROM_SEND_QUEUE | cqe::FAILED | 0xe000_0001;
    ring.write(0, &[0, 0, u64::from(qp.number().0) << 32, header]);
    let Completion { id, status, .. } = end.next();
    assert_eq!((id, status), (7, Status::Success));
}
