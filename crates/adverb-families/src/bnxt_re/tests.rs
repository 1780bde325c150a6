//! Each half against another that misbehaves, or does what the model never does.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use adverb_nic::{Config, Link, Lock, SoftDevice};
use adverb_uverbs::abi::{self as uverbs, Command};
use adverb_uverbs::dma::{Area, Mapping};
use adverb_uverbs::{Call, Channel, Layout, Queue};
use adverb_verbs::provider::{CompletionQueue, Context, Device, QueuePair};
use adverb_verbs::*;
use proptest::prelude::*;
use tempfile::TempDir;

use super::layouts::{Entry, Header, Trailer, entry, join};
use super::{BnxtRe, BnxtReHardware, abi};
use crate::driver::DriverContext;
use crate::model::{ModelDevice, Modelled};

/// A model's channel, which notes where the driver's rings lie.
struct Tap {
    model: Arc<dyn Channel>,
    cq: Lock<abi::CreateCq>,
    qp: Lock<abi::CreateQp>,
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.model.as_fd()
    }
}

impl Channel for Tap {
    unsafe fn execute(&self, call: &mut Call<'_>) -> Result<()> {
        match call.number {
            uverbs::CreateCq::NUMBER => *self.cq.lock() = Layout::from_prefix(call.driver_request),
            uverbs::CreateQp::NUMBER => *self.qp.lock() = Layout::from_prefix(call.driver_request),
            _ => {}
        }
        // SAFETY: the caller's promise.
        unsafe { self.model.execute(call) }
    }

    fn close(&self) {
        self.model.close();
    }
}

/// An RC queue pair and its one completion queue.
struct End {
    qp: Box<dyn QueuePair>,
    cq: Box<dyn CompletionQueue>,
    pd: PdId,
    gid: Gid,
    context: Arc<dyn Context>,
}

impl End {
    fn new(device: &dyn Device, context: Arc<dyn Context>) -> Self {
        let pd = context.alloc_pd().unwrap();
        let cq = context.create_cq(&CqSpec { capacity: 16, ..CqSpec::default() }).unwrap();
        let capacities = QpCapacities { max_send_wr: 8, max_recv_wr: 8, ..Default::default() };
        let qp = context.create_qp(&QpSpec {
            token: Token(0),
            kind: QpType::Rc,
            pd: Some(pd),
            xrcd: None,
            send_cq: Some(cq.id()),
            recv_cq: Some(cq.id()),
            srq: None,
            capacities,
            signal_all: true,
            required: Operations::empty(),
            block_own_multicast: false,
            max_tso_header: 0,
        });
        Self { qp: qp.unwrap(), cq, pd, gid: device.gid(1, 0).unwrap().unwrap().gid, context }
    }

    fn connect(&self, peer: &Self) {
        let global = Some(GlobalRoute { destination: peer.gid, ..Default::default() });
        let attributes = QpAttributes {
            port: 1,
            path: AddressVector { port: 1, global, ..Default::default() },
            peer: peer.qp.number(),
            timeout: 14,
            ..Default::default()
        };
        let responder = QpMask::RQ_PSN | QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER;
        let retries = QpMask::TIMEOUT | QpMask::RETRY_CNT | QpMask::RNR_RETRY;
        for (state, mask) in [
            (QpState::Init, QpMask::PKEY_INDEX | QpMask::PORT | QpMask::ACCESS_FLAGS),
            (QpState::Rtr, QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | responder),
            (QpState::Rts, QpMask::SQ_PSN | QpMask::MAX_QP_RD_ATOMIC | retries),
        ] {
            self.qp.modify(&QpAttributes { state, ..attributes }, mask | QpMask::STATE).unwrap();
        }
    }

    fn send(&self, id: u64, operation: Operation) {
        let (flags, destination) = (SendFlags::empty(), Destination::Connected);
        let request = SendRequest { id, operation, flags, sges: &[], destination };
        // SAFETY: it names no memory.
        unsafe { self.qp.post_send(&[request], Batch::Whole) }.unwrap();
    }

    fn receive(&self, id: u64) {
        // SAFETY: it names no memory.
        unsafe { self.qp.post_recv(&[RecvRequest { id, sges: &[] }], Batch::Whole) }.unwrap();
    }

    fn next(&self) -> Completion {
        let (start, mut next) = (Instant::now(), Completion::default());
        while self.cq.poll(1, &mut |completion| next = *completion).unwrap() == 0 {
            assert!(start.elapsed() < Duration::from_secs(60), "nothing completed");
        }
        next
    }
}

fn config(fabric: &TempDir) -> Config {
    Config { fabric: fabric.path().join("fabric"), link: Link::Roce, ..Config::default() }
}

/// An end that is its own peer. The driver takes its model for hardware, and gives it no turns.
fn tapped(fabric: &TempDir) -> (End, Arc<Tap>) {
    let device = ModelDevice::<BnxtReHardware>::new(config(fabric));
    let model = device.open_channel().unwrap();
    let tap = Arc::new(Tap { model, cq: Lock::default(), qp: Lock::default() });
    let end = End::new(&device, Arc::new(DriverContext::<BnxtRe>::open(tap.clone()).unwrap()));
    end.connect(&end);
    (end, tap)
}

fn first_page(ring: u64) -> Area {
    // SAFETY: each test keeps the ring's owner for as long as the view.
    unsafe { Mapping::borrowed(ring, 4096) }.unwrap().area(0, 4096).unwrap()
}

impl Tap {
    /// Writes the first entries in the device's place.
    fn complete(&self, entries: &[Entry]) {
        let ring = first_page(self.cq.lock().ring);
        for (at, mut entry) in entries.iter().copied().enumerate() {
            entry.trailer.control |= 1;
            ring.write(at * size_of::<Entry>(), &entry);
        }
    }
}

#[test]
fn one_entry_reports_several_signaled_sends() {
    let fabric = TempDir::new().unwrap();
    let (end, tap) = tapped(&fabric);
    (0..4).for_each(|id| end.send(id, Operation::Send));
    let handle = tap.qp.lock().handle;
    // The first entry is of no queue pair.
    tap.complete(&[u64::MAX, handle].map(|handle| Entry::new(entry::SEND, 0, [handle, 3, 0])));
    assert_eq!([end.next().id, end.next().id, end.next().id], [0, 1, 2]);
    assert_eq!(end.cq.poll(1, &mut |_| {}), Ok(0));
}

#[test]
fn receives_report_a_whole_sender_and_an_invalidated_key() {
    let fabric = TempDir::new().unwrap();
    let (end, tap) = tapped(&fabric);
    (0..2).for_each(|id| end.receive(id));
    let handle = tap.qp.lock().handle;
    let mut datagram = Entry::new(entry::RECV_UD, 0, [0, handle, 0x0001 << 48]);
    let mut invalidation = Entry::new(entry::RECV_RC, 0, [join(0, 0xabcd), handle, 0]);
    (datagram.trailer.tag, invalidation.trailer.flags) = (0x01 << 24, Trailer::INVALIDATED);
    tap.complete(&[datagram, invalidation]);
    assert_eq!(end.next().source_qp, QpNumber(0x1_0001));
    assert_eq!(end.next().invalidated(), Some(Key(0xabcd)));
}

#[test]
fn a_send_invalidates_a_window_of_the_software_nic() {
    let fabric = TempDir::new().unwrap();
    let mut bytes = [0u8; 8];
    let devices: [&dyn Device; 2] =
        [&ModelDevice::<BnxtReHardware>::new(config(&fabric)), &SoftDevice::new(config(&fabric))];
    let [ours, soft] = devices.map(|device| End::new(device, device.open().unwrap()));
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

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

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
        let ring = first_page(tap.qp.lock().send_ring);
        ring.write(0, &words);
        ring.write(0, &Header { kind, flags: flags | 1, slots, ..ring.read(0) });
        let start = Instant::now();
        let mut ids = Vec::new();
        while ids.is_empty() && start.elapsed() < Duration::from_secs(60) {
            tap.model.turn(Queue::Completion(end.cq.id().0));
            end.cq.poll(16, &mut |completion| ids.push(completion.id)).unwrap();
        }
        prop_assert_eq!(ids, [7]);
    }
}
