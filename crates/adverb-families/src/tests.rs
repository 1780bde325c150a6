//! What holds for several families, and no C program can show.

use std::time::{Duration, Instant};

use adverb_uverbs::{Queue, abi};
use adverb_verbs::provider::Context;
use adverb_verbs::*;
use tempfile::TempDir;

use crate::Nic;
use crate::bnxt_re::BnxtRe;
use crate::driver::{Driver, DriverContext};
use crate::efa::Efa;
use crate::irdma::Irdma;
use crate::mlx5::Mlx5;
use crate::qedr::Qedr;
use crate::rig::{End, Tap, config};

fn tapped<D: Driver>(nic: Nic, fabric: &TempDir) -> (DriverContext<D>, std::sync::Arc<Tap>) {
    let tap = Tap::new(&*nic.model(&config(fabric)).unwrap());
    (DriverContext::open(tap.clone()).unwrap(), tap)
}

#[test]
fn each_driver_reads_what_its_model_is() {
    describe::<BnxtRe>(Nic::BnxtRe);
    describe::<Efa>(Nic::Efa);
    describe::<Irdma>(Nic::Irdma);
    describe::<Mlx5>(Nic::Mlx5);
    describe::<Qedr>(Nic::Qedr);
}

fn describe<D: Driver>(nic: Nic) {
    let fabric = TempDir::new().unwrap();
    let device = nic.model(&config(&fabric)).unwrap();
    let context = DriverContext::<D>::open(device.open_channel().unwrap()).unwrap();
    assert_eq!((Ok(context.attributes()), context.port(1)), (device.attributes(), device.port(1)));
    assert_eq!(context.port(2).unwrap_err().errno(), libc::EINVAL);
}

#[test]
fn a_send_invalidates_a_window_of_the_software_nic() {
    [Nic::Irdma, Nic::BnxtRe, Nic::Qedr].into_iter().for_each(invalidate_from);
}

fn invalidate_from(nic: Nic) {
    let fabric = TempDir::new().unwrap();
    let mut bytes = [0u8; 8];
    let devices = [nic, Nic::Soft].map(|nic| nic.devices(config(&fabric)).unwrap().remove(0));
    let [ours, soft] = devices.map(|device| End::new(&*device, device.open().unwrap()));
    ours.connect(&soft);
    soft.connect(&ours);
    let address = bytes.as_mut_ptr().expose_provenance();
    let (memory, access) = (Memory::Host { address }, Access::LOCAL_WRITE | Access::MW_BIND);
    let spec = RegionSpec { pd: soft.pd, memory, length: 8, iova: 0, access };
    // SAFETY: the bytes outlive the context.
    let region = Some(unsafe { soft.context.register(&spec) }.unwrap().id);
    let Window { id: window, rkey: key } =
        soft.context.alloc_window(soft.pd, WindowType::Type2).unwrap();
    let access = Access::REMOTE_READ;
    soft.send(0, Operation::Bind(Bind { window, key, region, address: 0, length: 8, access }));
    assert_eq!(soft.next().status, Status::Success);
    soft.receive(1);
    ours.send(2, Operation::SendWithInvalidate(key));
    assert_eq!(ours.next().status, Status::Success);
    assert_eq!(soft.next().invalidated(), Some(key));
}

#[test]
fn an_error_of_an_srq_is_reported_as_its_own() {
    fail_srq::<BnxtRe>(Nic::BnxtRe);
    fail_srq::<Qedr>(Nic::Qedr);
}

fn fail_srq<D: Driver>(nic: Nic) {
    let fabric = TempDir::new().unwrap();
    let ((context, tap), token) = (tapped::<D>(nic, &fabric), Token(7));
    let pd = context.alloc_pd().unwrap();
    let srq = context.create_srq(&SrqSpec { token, pd, max_wr: 3, max_sge: 1, xrc: None }).unwrap();
    let event = AsyncEvent { kind: EventKind::SrqError, subject: Subject::Srq(token) };
    tap.raise(event);
    assert_eq!(context.events().try_next(), Ok(Some(event)));
    // SAFETY: they name no memory.
    let posted = unsafe { srq.post(&[RecvRequest { id: 0, sges: &[] }; 4], Batch::Prefix) };
    assert_eq!(posted.unwrap_err().index, 3);
    srq.destroy().unwrap();
}

/// The driver's doorbell leaves no trace, as when another thread's poll has overwritten it.
#[test]
fn an_arming_that_the_model_never_sees_still_raises_its_event() {
    let fabric = TempDir::new().unwrap();
    let device = Nic::Qedr.model(&config(&fabric)).unwrap();
    let channel = device.open_channel().unwrap();
    let context = device.drive(channel.clone()).unwrap();
    let events = context.create_channel().unwrap();
    let end = End::with_channel(&*device, context, Some(events.id()));
    end.connect(&end);
    channel.arm_by(end.cq.id().0, Notify::Next, &mut || true);
    assert_eq!(events.try_next(), Ok(None));
    end.receive(0);
    end.send(0, Operation::Send);
    end.next();
    assert!(events.try_next().unwrap().is_some());
}

#[test]
fn a_cq_at_a_bad_address_is_refused() {
    assert_eq!(misplace_cq::<Irdma>(Nic::Irdma), libc::EPROTO);
    assert_eq!(misplace_cq::<BnxtRe>(Nic::BnxtRe), libc::EFAULT);
    assert_eq!(misplace_cq::<Qedr>(Nic::Qedr), libc::EINVAL);
}

/// Repeats the driver's command, whose own part starts with the ring's address.
fn misplace_cq<D: Driver>(nic: Nic) -> i32 {
    let fabric = TempDir::new().unwrap();
    let (context, tap) = tapped::<D>(nic, &fabric);
    let _cq = context.create_cq(&CqSpec { capacity: 16, ..CqSpec::default() }).unwrap();
    let [_, rest] = tap.latest::<abi::CreateCq, [u64; 2]>();
    let request = abi::CreateCq { capacity: 16, channel: -1, ..Default::default() };
    tap.model.call_with::<_, [u64; 4]>(&request, &[4096, rest]).unwrap_err().errno()
}

/// Purging moves completions out of the ring, which is all that a poll without the lock can see.
#[test]
fn completions_are_found_however_far_a_purged_ring_has_moved() {
    let fabric = TempDir::new().unwrap();
    let device = Nic::Qedr.model(&config(&fabric)).unwrap();
    let tap = Tap::new(&*device);
    let end = End::new(&*device, device.drive(tap.clone()).unwrap());
    end.connect(&end);
    let (pd, cq) = (Some(end.pd), Some(end.cq.id()));
    let other = QpSpec { pd, send_cq: cq, recv_cq: cq, ..QpSpec::new(QpType::Rc) };
    assert_eq!(end.cq.poll(1, &mut |_| {}), Ok(0));
    // Their CQEs take the ring into its second lap.
    let receive = RecvRequest { id: 0, sges: &[] };
    let (start, mut posted) = (Instant::now(), 0);
    while posted < 100 {
        assert!(start.elapsed() < Duration::from_secs(60), "only {posted} receives found room");
        // SAFETY: it names no memory.
        if unsafe { end.qp.post_recv(&[receive], Batch::Whole) }.is_ok() {
            end.send(0, Operation::Send);
            posted += 1;
        }
        for queue in [Queue::Recv(0), Queue::Send(0), Queue::Completion(end.cq.id().0)] {
            tap.model.process(queue);
        }
        end.context.create_qp(&other).unwrap().destroy().unwrap();
    }
    assert_eq!(end.cq.poll(1, &mut |_| {}), Ok(1));
}
