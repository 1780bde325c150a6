//! What the tests of several families share.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use adverb_nic::{Config, Link};
use adverb_sys::lock::Lock;
use adverb_uverbs::abi::{self, Command};
use adverb_uverbs::{Call, Channel, Layout, copy_prefix};
use adverb_verbs::provider::{CompletionQueue, Context, Device, QueuePair};
use adverb_verbs::*;
use proptest::test_runner::{Config as Trials, RngSeed};
use tempfile::TempDir;
use zerocopy::IntoBytes;

use crate::model::Modelled;

/// A model's channel, which notes what the driver asks, and raises events in the model's place. It
/// does not say that it is a model, so the driver treats it as hardware.
pub struct Tap {
    pub model: Arc<dyn Channel>,
    /// The driver's part of the latest command of each number.
    requests: Lock<HashMap<u32, Vec<u8>>>,
    events: Lock<Option<UnixDatagram>>,
}

impl Tap {
    pub fn new(device: &dyn Modelled) -> Arc<Self> {
        let model = device.open_channel().unwrap();
        Arc::new(Self { model, requests: Lock::default(), events: Lock::default() })
    }

    /// The driver's part of the latest `C`.
    pub fn latest<C: Command, T: Layout>(&self) -> T {
        T::from_prefix(&self.requests.lock()[&C::NUMBER])
    }

    pub fn raise(&self, event: AsyncEvent) {
        self.events.lock().as_ref().unwrap().send(abi::Event::from(event).as_bytes()).unwrap();
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.model.as_fd()
    }
}

impl Channel for Tap {
    unsafe fn execute(&self, call: &mut Call<'_>) -> Result<()> {
        self.requests.lock().insert(call.number, call.driver_request.into());
        // SAFETY: the caller's promise.
        unsafe { self.model.execute(call) }?;
        if call.number == abi::GetContext::NUMBER {
            let created = abi::ContextCreated::from_prefix(call.response);
            // SAFETY: the command made the file descriptor, and the driver will not hear of it.
            drop(unsafe { OwnedFd::from_raw_fd(created.async_fd) });
            let (ours, theirs) = UnixDatagram::pair().unwrap();
            let created = abi::ContextCreated { async_fd: theirs.into_raw_fd(), ..created };
            copy_prefix(call.response, created.as_bytes());
            *self.events.lock() = Some(ours);
        }
        Ok(())
    }

    fn close(&self) {
        self.model.close();
    }
}

/// An RC queue pair and its one completion queue.
pub struct End {
    pub qp: Box<dyn QueuePair>,
    pub cq: Box<dyn CompletionQueue>,
    pub pd: PdId,
    gid: Gid,
    pub context: Arc<dyn Context>,
}

impl End {
    pub fn new(device: &dyn Device, context: Arc<dyn Context>) -> Self {
        Self::with_channel(device, context, None)
    }

    pub fn with_channel(
        device: &dyn Device,
        context: Arc<dyn Context>,
        channel: Option<ChannelId>,
    ) -> Self {
        let pd = context.alloc_pd().unwrap();
        let cq = context.create_cq(&CqSpec { capacity: 16, channel, ..CqSpec::default() }).unwrap();
        let capacities = QpCapacities { max_send_wr: 16, max_recv_wr: 8, ..Default::default() };
        let qp = context.create_qp(&QpSpec {
            pd: Some(pd),

            send_cq: Some(cq.id()),
            recv_cq: Some(cq.id()),

            capacities,
            signal_all: true,
            ..QpSpec::new(QpType::Rc)
        });
        Self { qp: qp.unwrap(), cq, pd, gid: device.gid(1, 0).unwrap().unwrap().gid, context }
    }

    pub fn connect(&self, peer: &Self) {
        let global = Some(GlobalRoute { destination: peer.gid, ..Default::default() });
        let attributes = QpAttributes {
            port: 1,
            path: AddressVector { port: 1, global, ..Default::default() },
            peer: peer.qp.number(),
            timeout: 14,
            ..Default::default()
        };
        for &[from, state] in
            [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts].array_windows()
        {
            let mask =
                Transition::between(QpType::Rc, from, state).unwrap().required | QpMask::STATE;
            self.qp.modify(&QpAttributes { state, ..attributes }, mask).unwrap();
        }
    }

    pub fn send(&self, id: u64, operation: Operation) {
        let (flags, destination) = (SendFlags::empty(), Destination::Connected);
        let request = SendRequest { id, operation, flags, sges: &[], destination };
        // SAFETY: it names no memory.
        unsafe { self.qp.post_send(&[request], Batch::Whole) }.unwrap();
    }

    pub fn receive(&self, id: u64) {
        // SAFETY: it names no memory.
        unsafe { self.qp.post_recv(&[RecvRequest { id, sges: &[] }], Batch::Whole) }.unwrap();
    }

    pub fn next(&self) -> Completion {
        let (start, mut next) = (Instant::now(), Completion::default());
        while self.cq.poll(1, &mut |completion| next = *completion).unwrap() == 0 {
            assert!(start.elapsed() < Duration::from_secs(60), "nothing completed");
        }
        next
    }
}

pub fn config(fabric: &TempDir) -> Config {
    Config { fabric: fabric.path().join("fabric"), link: Link::Roce, ..Config::default() }
}

/// So many cases of a property, which are the same in every run.
pub fn trials(cases: u32) -> Trials {
    Trials { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Trials::default() }
}
