//! Each half against another that misbehaves, or does what the model never does.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use adverb_uverbs::abi::Command;
use adverb_uverbs::dma::{Area, DmaBuffer};
use adverb_uverbs::{Call, Channel, Queue, abi as uverbs};
use adverb_verbs::*;
use proptest::prelude::*;
use tempfile::TempDir;

use super::layouts::{Cqe, Header, RECEIPTS, cqe, join};
use super::{BnxtRe, BnxtReHardware, abi};
use crate::driver::DriverContext;
use crate::model::{ModelDevice, Modelled};
use crate::rig::{End, Tap, config};

/// An end that is its own peer. The driver takes its model for hardware, and never runs it.
fn tapped(fabric: &TempDir) -> (End, Arc<Tap>) {
    let device = ModelDevice::<BnxtReHardware>::new(config(fabric));
    let tap = Tap::new(&device);
    let end = End::new(&device, Arc::new(DriverContext::<BnxtRe>::open(tap.clone()).unwrap()));
    end.connect(&end);
    (end, tap)
}

fn first_page(ring: u64) -> Area {
    // SAFETY: each test keeps the ring's owner for as long as the view.
    unsafe { DmaBuffer::borrowed(ring, 4096) }.unwrap().area(0, 4096).unwrap()
}

impl Tap {
    fn qp(&self) -> abi::CreateQp {
        self.latest::<uverbs::CreateQp, _>()
    }

    /// Writes the first CQEs in the device's place.
    fn complete(&self, entries: &[Cqe]) {
        let ring = first_page(self.latest::<uverbs::CreateCq, abi::CreateCq>().ring);
        for (at, mut cqe) in entries.iter().copied().enumerate() {
            cqe.trailer.control |= 1;
            ring.write(at * size_of::<Cqe>(), &cqe);
        }
    }
}

#[test]
fn one_cqe_reports_several_signaled_sends() {
    let fabric = TempDir::new().unwrap();
    let (end, tap) = tapped(&fabric);
    (0..4).for_each(|id| end.send(id, Operation::Send));
    let handle = tap.qp().handle;
    // The first CQE is of no queue pair.
    tap.complete(&[u64::MAX, handle].map(|handle| Cqe::new(cqe::SEND, 0, [handle, 3, 0])));
    assert_eq!([end.next().id, end.next().id, end.next().id], [0, 1, 2]);
    assert_eq!(end.cq.poll(1, &mut |_| {}), Ok(0));
}

#[test]
fn receives_report_a_whole_sender_and_an_invalidated_key() {
    let fabric = TempDir::new().unwrap();
    let (end, tap) = tapped(&fabric);
    (0..2).for_each(|id| end.receive(id));
    let handle = tap.qp().handle;
    let mut datagram = Cqe::new(cqe::RECV_UD, 0, [0, handle, 0x0001 << 48]);
    let mut invalidation = Cqe::new(cqe::RECV_RC, 0, [join(0, 0xabcd), handle, 0]);
    (datagram.trailer.tag, invalidation.trailer.flags) = (0x01 << 24, RECEIPTS.invalidated);
    tap.complete(&[datagram, invalidation]);
    assert_eq!(end.next().source_qp, QpNumber(0x1_0001));
    assert_eq!(end.next().invalidated(), Some(Key(0xabcd)));
}

#[test]
fn a_terminal_cqe_flushes_both_cqs_until_a_reset() {
    let fabric = TempDir::new().unwrap();
    let (mut end, tap) = tapped(&fabric);
    let send_cq = end.context.create_cq(&CqSpec { capacity: 16, ..CqSpec::default() }).unwrap();
    let spec = QpSpec {
        pd: Some(end.pd),
        send_cq: Some(send_cq.id()),
        recv_cq: Some(end.cq.id()),
        capacities: end.qp.capacities(),
        ..QpSpec::new(QpType::Rc)
    };
    let _first = std::mem::replace(&mut end.qp, end.context.create_qp(&spec).unwrap());
    end.connect(&end);
    end.receive(7);
    tap.complete(&[Cqe::new(cqe::TERMINAL, 0, [tap.qp().handle, 0, 0])]);
    assert_eq!(send_cq.poll(1, &mut |_| {}), Ok(0));
    assert_eq!(flushed(&end), [7]);
    enter(&end, QpState::Reset);
    end.connect(&end);
    end.receive(8);
    assert_eq!(flushed(&end), [0; 0]);
}

#[test]
fn a_fatal_event_flushes_unless_a_reset_has_overtaken_it() {
    let fabric = TempDir::new().unwrap();
    let (end, tap) = tapped(&fabric);
    let take_event = || {
        tap.raise(AsyncEvent { kind: EventKind::QpFatal, subject: Subject::Qp(Token(0)) });
        assert!(end.context.events().try_next().unwrap().is_some());
    };
    // The model's thread may still see a doorbell, so a send could fail by itself here.
    end.receive(1);
    take_event();
    assert_eq!(flushed(&end), [0; 0]);
    enter(&end, QpState::Error);
    end.send(2, Operation::Send);
    take_event();
    assert_eq!(BTreeSet::from_iter(flushed(&end)), [1, 2].into());
}

fn enter(end: &End, state: QpState) {
    end.qp.modify(&QpAttributes { state, ..Default::default() }, QpMask::STATE).unwrap();
}

/// The ids of all that can be polled, which must have been flushed.
fn flushed(end: &End) -> Vec<u64> {
    let mut all = Vec::new();
    end.cq.poll(16, &mut |completion| all.push(*completion)).unwrap();
    assert!(all.iter().all(|completion| completion.status == Status::Flushed));
    all.iter().map(|completion| completion.id).collect()
}

/// A kernel from before contexts took a request, which therefore rounds every ring up.
struct OldKernel(Arc<dyn Channel>);

impl AsFd for OldKernel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Channel for OldKernel {
    unsafe fn execute(&self, call: &mut Call<'_>) -> Result<()> {
        if call.number == uverbs::GetContext::NUMBER {
            call.driver_request = &[];
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.execute(call) }
    }

    fn is_model(&self) -> bool {
        true
    }

    fn process(&self, queue: Queue) {
        self.0.process(queue);
    }
}

#[test]
fn rings_wrap_where_an_old_kernel_rounds_them() {
    let fabric = TempDir::new().unwrap();
    let device = ModelDevice::<BnxtReHardware>::new(config(&fabric));
    let channel = Arc::new(OldKernel(device.open_channel().unwrap()));
    let end = End::new(&device, device.drive(channel).unwrap());
    end.connect(&end);
    let granted = end.qp.capacities();
    assert_eq!((granted.max_send_wr, granted.max_recv_wr), (127, 15));
    for id in 0..600 {
        end.receive(id);
        end.send(id, Operation::Send);
        let both = [end.next(), end.next()].map(|done| (done.id, done.status));
        assert_eq!(both, [(id, Status::Success); 2]);
    }
}

proptest! {
    #![proptest_config(crate::rig::trials(40))]

    #[test]
    fn a_send_of_any_bytes_completes_once(
        mut words in any::<[u64; 16]>(),
        kind in 0..14u8,
        flags in any::<u8>(),
        slots in 0..10u8,
    ) {
        let fabric = TempDir::new().unwrap();
        let (end, tap) = tapped(&fabric);
        end.send(7, Operation::Send);
        words[1] %= 128;
        let ring = first_page(tap.qp().send_ring);
        ring.write(0, &words);
        ring.write(0, &Header { kind, flags: flags | 1, slots, ..ring.read(0) });
        let start = Instant::now();
        let mut ids = Vec::new();
        while ids.is_empty() && start.elapsed() < Duration::from_secs(60) {
            tap.model.process(Queue::Completion(end.cq.id().0));
            end.cq.poll(16, &mut |completion| ids.push(completion.id)).unwrap();
        }
        prop_assert_eq!(ids, [7]);
    }
}
