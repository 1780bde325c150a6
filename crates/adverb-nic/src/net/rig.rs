//! A QP and its memory, with no shard around them, for the protocols' tests.

use std::sync::Arc;

use adverb_sys::mapping::{Mapping, memory_file};
use adverb_verbs::*;

use crate::events::EventQueue;
use crate::objects::Objects;
use crate::objects::address_handles::AddressHandles;
use crate::objects::cq::{Cq, Slots};
use crate::objects::grant::{Grant, Scope};
use crate::objects::keys::{Keys, Registration, Storage};
use crate::objects::notifier::Notifier;
use crate::objects::place::Backing;
use crate::objects::qp::{Parts, Qp, QpIndex};
use crate::objects::receive_queue::ReceiveQueue;
use crate::objects::table::Owner;

pub const MEMORY: usize = 1 << 20;
const DEPTH: u32 = 64;

pub struct Rig {
    pub qp: Qp,
    pub objects: Objects,
    key: Key,
    memory: Mapping,
}

pub struct Random(fastrand::Rng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.0.u64(..bound)
    }

    pub fn happens(&mut self, percent: u64) -> bool {
        self.below(100) < percent
    }
}

impl Rig {
    pub fn new(kind: QpType, side: u8, attributes: QpAttributes) -> Self {
        let (owner, mut objects) =
            (Owner(0), Objects::new(Keys::new(None, false).unwrap(), AddressHandles::new(false)));
        let (pd, receive_queue) = (PdId(0), SrqId(0));
        let events = Arc::new(EventQueue::new().unwrap());
        let [send_cq, recv_cq] = [CqId(0), CqId(1)].map(|id| {
            let spec = CqSpec { capacity: DEPTH, ..CqSpec::default() };
            let cq = Cq::new(&spec, None, Notifier::new(&events, Subject::Cq(Token(0)))).unwrap();
            objects.cqs.put(id, owner, cq);
            id
        });
        objects.receive_queues.put(receive_queue, owner, ReceiveQueue::new(pd, DEPTH, 1, None));
        let parts = Parts {
            owner,
            index: QpIndex(0),
            number: QpNumber(side.into()),
            kind,
            pd,
            send_cq,
            recv_cq,
            receive_queue,
            shares_receives: false,
            capacities: QpCapacities { max_send_wr: DEPTH, max_send_sge: 1, ..Default::default() },
            signal_all: true,
            block_own_multicast: false,
            strip_vlan: false,
            drop_long_datagrams: false,
            takes_ucx_flush: false,
            dc_key: Default::default(),
            max_tso_header: 0,
            operations: kind.operations(),
        };
        let memory = Mapping::new(memory_file("test", MEMORY).unwrap(), 0, MEMORY, true).unwrap();
        let grant = Grant {
            pd,
            access: Access::LOCAL_WRITE | Access::REMOTE,
            start: 0,
            length: MEMORY as u64,
            host: memory.address(),
            backing: Backing::Mapped,
            scope: Scope::Any,
            segment: None,
        };
        let region = Registration { grant, storage: Storage::default(), pin_owner: None };
        // SAFETY: the memory outlives the table, and is reached only through spans.
        let key = unsafe { objects.keys.registry().register(owner, region) }.unwrap().rkey;
        let qp = Qp { attributes, ..Qp::new(parts, None).unwrap() };
        Self { qp, objects, key, memory }
    }

    pub fn at(&self, offset: usize) -> RemoteAddress {
        RemoteAddress { address: offset as u64, key: self.key }
    }

    pub fn post(&mut self, id: u64, operation: Operation, offset: usize, len: usize) {
        self.post_to(Destination::Connected, id, operation, self.sge(offset, len));
    }

    pub fn sge(&self, offset: usize, len: usize) -> Sge {
        Sge { address: offset as u64, length: len as u32, key: self.key }
    }

    pub fn post_to(&mut self, destination: Destination, id: u64, operation: Operation, sge: Sge) {
        let request =
            SendRequest { id, operation, flags: SendFlags::empty(), sges: &[sge], destination };
        // SAFETY: it is not inline.
        unsafe { self.qp.post_send(&mut self.objects, &[request], Batch::Whole) }.unwrap();
    }

    pub fn post_receive(&mut self, id: u64, offset: usize, len: usize) {
        let sges = &[self.sge(offset, len)];
        self.qp.post_recv(&mut self.objects, &[RecvRequest { id, sges }], Batch::Whole).unwrap();
    }

    pub fn poll(&mut self, receives: bool) -> Option<Completion> {
        let Parts { send_cq, recv_cq, .. } = self.qp.parts;
        let cq = &mut self.objects.cqs[if receives { recv_cq } else { send_cq }];
        let entry = *cq.pop()?;
        match entry.frees {
            Slots::Send(_, position) => self.qp.sq.retire(position),
            Slots::Receive(queue) => self.objects.receive_queues[queue].free_slot(),
        }
        Some(entry.completion)
    }

    pub fn store(&self, offset: usize, bytes: &[u8]) {
        self.memory.span(offset, bytes.len()).unwrap().write(bytes);
    }

    pub fn load(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.span(offset, len).unwrap().read(&mut bytes);
        bytes
    }
}

pub fn pattern(id: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at * 7 + at / 251 + id * 31) as u8).collect()
}
