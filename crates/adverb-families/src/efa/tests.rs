//! The model under a driver that breaks the rules.

use std::sync::Arc;
use std::time::{Duration, Instant};

use adverb_uverbs::dma::{Direction, Register, Ring};
use adverb_uverbs::{Channel, EventFile, Layout, Queue, abi as uverbs};
use adverb_verbs::provider::Device;
use adverb_verbs::{AddressVector, GlobalRoute, QpMask, QpState, QpType};
use proptest::prelude::*;
use tempfile::TempDir;

use super::layouts::{Cqe, RecvWqe, SendWqe};
use super::{EfaHardware, abi};
use crate::model::{ModelDevice, Modelled};
use crate::rig::config;

const DEPTH: u32 = 64;

/// A ready SRD queue pair with no driver between it and the test.
struct Bare {
    channel: Arc<dyn Channel>,
    qp: u32,
    cq: u32,
    send: (Ring<SendWqe>, Register),
    recv: (Ring<RecvWqe>, Register),
    /// Where sends and receives complete.
    entries: [Ring<Cqe>; 2],
    _events: EventFile<uverbs::Event>,
}

impl Bare {
    fn new(fabric: &TempDir) -> adverb_verbs::Result<Self> {
        let device = ModelDevice::<EfaHardware>::new(config(fabric));
        let channel = device.open_channel()?;
        let open = abi::OpenContext { understood: abi::HEEDS_SEND_LIMITS, reserved: 0 };
        let (context, ()) = channel.call_with(&uverbs::GetContext {}, &open)?;
        let pd = channel.call(&uverbs::AllocPd {})?;
        let route =
            GlobalRoute { destination: device.gid(1, 0)?.unwrap().gid, ..Default::default() };
        let path = AddressVector { port: 1, global: Some(route), ..Default::default() };
        channel.call(&uverbs::CreateAh { pd, address: (&path).into(), ..Default::default() })?;
        let (uverbs::CqCreated { handle: cq, .. }, entries): (_, abi::CqCreated) = channel
            .call_with(
                &uverbs::CreateCq { capacity: DEPTH, channel: -1, ..Default::default() },
                &abi::CreateCq { cqe_size: 16, sub_cqs: 2, ..Default::default() },
            )?;
        let capacities = uverbs::Capacities {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data: 32,
        };
        let (uverbs::QpCreated { handle: qp, .. }, rings): (_, abi::QpCreated) = channel
            .call_with(
                &uverbs::CreateQp {
                    pd,
                    send_cq: cq,
                    recv_cq: cq,
                    capacities,
                    kind: QpType::Srd as u8,
                    ..Default::default()
                },
                &abi::CreateQp {
                    send_ring_size: 64 * DEPTH,
                    recv_ring_size: 16 * DEPTH,
                    ..Default::default()
                },
            )?;
        let map = |key| channel.map(key, 64 * DEPTH as usize, Direction::Both);
        let doorbells = map(rings.send_doorbell_key)?;
        let sub_cq =
            |at: u16| map(entries.ring_key)?.ring(usize::from(at) * 16 * DEPTH as usize, DEPTH, 16);
        let bare = Self {
            send: (
                map(rings.send_ring_key)?.ring(0, DEPTH, 64)?,
                doorbells.register(rings.send_doorbell_offset as usize)?,
            ),
            recv: (
                map(rings.recv_ring_key)?.ring(0, DEPTH, 16)?,
                doorbells.register(rings.recv_doorbell_offset as usize)?,
            ),
            entries: [sub_cq(rings.send_sub_cq)?, sub_cq(rings.recv_sub_cq)?],
            // SAFETY: the command made the WQE for its caller.
            _events: unsafe { EventFile::adopt(context.async_fd) },
            channel: channel.clone(),
            qp,
            cq,
        };
        bare.enter(QpState::Init, QpMask::PKEY_INDEX | QpMask::PORT | QpMask::QKEY);
        bare.enter(QpState::Rtr, QpMask::empty());
        bare.enter(QpState::Rts, QpMask::SQ_PSN);
        Ok(bare)
    }

    fn enter(&self, state: QpState, mask: QpMask) {
        let attributes =
            uverbs::Attributes { state: state as u8, port: 1, qkey: 7, ..Default::default() };
        let mask = (mask | QpMask::STATE).bits();
        self.channel
            .call(&uverbs::ModifyQp { handle: self.qp, mask, attributes, ..Default::default() })
            .unwrap();
    }

    /// The CQEs of a sub-CQ, once there are at least `count`.
    fn completed(&self, sub_cq: usize, count: usize) -> Vec<Cqe> {
        let (ring, start) = (&self.entries[sub_cq], Instant::now());
        loop {
            self.channel.process(Queue::Completion(self.cq));
            let written =
                (0..DEPTH).take_while(|&at| ring.read_at::<u64>(at, 0) & Cqe::PHASE_BIT != 0);
            let entries = Vec::from_iter(written.map(|at| ring.read(at)));
            if entries.len() >= count {
                return entries;
            }
            assert!(
                start.elapsed() < Duration::from_secs(60),
                "only {} entries came",
                entries.len()
            );
        }
    }
}

/// Random bytes, of which many get past the first checks.
fn send_wqe() -> impl Strategy<Value = SendWqe> {
    (any::<[u8; 64]>(), 0..4u16, 0..40u16, 0..2u16, any::<bool>()).prop_map(
        |(bytes, operation, count, ah, plausible)| {
            let mut wqe = SendWqe { qkey: 8, ..Layout::from_prefix(&bytes) };
            if plausible {
                wqe.control = wqe.control & !SendWqe::OPERATION | SendWqe::REQUIRED | operation;
                (wqe.count, wqe.ah) = (count >> (bytes[63] % 5), ah);
                wqe.buffers.iter_mut().for_each(|buffer| buffer.length %= 10_000);
            }
            wqe
        },
    )
}

proptest! {
    #![proptest_config(crate::rig::trials(40))]

    #[test]
    fn each_malformed_send_fails_once(wqes in prop::collection::vec(send_wqe(), 1..=DEPTH as usize)) {
        let fabric = TempDir::new().unwrap();
        let bare = Bare::new(&fabric).unwrap();
        for (tag, wqe) in (0..).zip(&wqes) {
            bare.send.0.write(tag.into(), &SendWqe { tag, ..*wqe });
        }
        bare.send.1.write(wqes.len() as u32);
        bare.channel.process(Queue::Send(bare.qp));
        let mut failed = Vec::from_iter(bare.completed(0, wqes.len()).iter().map(|cqe| (cqe.tag, cqe.status != 0)));
        failed.sort_unstable();
        prop_assert_eq!(failed, Vec::from_iter((0..wqes.len() as u16).map(|tag| (tag, true))));
    }

    #[test]
    fn each_receive_that_starts_fails_once(wqes in prop::collection::vec(any::<[u8; 16]>(), 1..=DEPTH as usize)) {
        let fabric = TempDir::new().unwrap();
        let bare = Bare::new(&fabric).unwrap();
        let wqes = Vec::from_iter((0..).zip(&wqes).map(|(tag, bytes)| RecvWqe { tag, ..Layout::from_prefix(bytes) }));
        wqes.iter().for_each(|wqe| bare.recv.0.write(wqe.tag.into(), wqe));
        bare.recv.1.write(wqes.len() as u32);
        bare.channel.process(Queue::Recv(bare.qp));
        bare.enter(QpState::Error, QpMask::empty());
        let entries = bare.completed(1, 1);
        for first in wqes.iter().filter(|wqe| wqe.key_and_marks & RecvWqe::FIRST != 0) {
            prop_assert_eq!(entries.iter().filter(|cqe| cqe.tag == first.tag && cqe.status != 0).count(), 1);
        }
    }
}

#[test]
fn a_cq_is_refused_as_linux_refuses_it() {
    let fabric = TempDir::new().unwrap();
    let bare = Bare::new(&fabric).unwrap();
    let narrow = abi::CreateCq { cqe_size: 16, sub_cqs: 2, ..Default::default() };
    for (request, errno) in [
        (abi::CreateCq { flags: abi::CQ_WITH_SGID, ..narrow }, libc::EINVAL),
        (abi::CreateCq { reserved: [1; 5], ..narrow }, libc::EINVAL),
        (abi::CreateCq { comp_mask: 1, ..narrow }, libc::EOPNOTSUPP),
    ] {
        let common = uverbs::CreateCq { capacity: DEPTH, channel: -1, ..Default::default() };
        assert_eq!(bare.channel.call_with::<_, ()>(&common, &request).unwrap_err().errno(), errno);
    }
}

#[test]
fn a_doorbell_past_the_ring_announces_nothing() {
    let fabric = TempDir::new().unwrap();
    let bare = Bare::new(&fabric).unwrap();
    for (count, entries) in [(DEPTH + 1, 0), (DEPTH + 2, 1)] {
        bare.send.1.write(count);
        bare.channel.process(Queue::Send(bare.qp));
        assert_eq!(bare.completed(0, 0).len(), entries);
    }
}
