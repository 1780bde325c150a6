//! Two queue pairs and a bad network between them, in virtual time.

use std::collections::BTreeMap;
use std::sync::Arc;

use adverb_verbs::*;
use adverb_wire::roce::{Flow, Packet};

use super::{Connection, Turn, Wire};
use crate::events::EventQueue;
use crate::objects::Objects;
use crate::objects::cq::{Cq, Slots};
use crate::objects::grant::{Denial, Grant, Scope};
use crate::objects::keys::Storage;
use crate::objects::notifier::Notifier;
use crate::objects::place::Backing;
use crate::objects::qp::{Parts, Qp, QpIndex};
use crate::objects::receive_queue::ReceiveQueue;
use crate::objects::table::Owner;
use crate::sys::mapping::{Mapping, memory_file};
use crate::sys::span::Span;

mod cases;

const MEMORY: usize = 1 << 20;
const DEPTH: u32 = 64;
const MICROSECOND: u64 = 1000;

/// SplitMix64.
struct Random(u64);

/// In how many packets of a hundred each thing happens.
#[derive(Clone, Copy, Debug, Default)]
struct Weather {
    loss: u64,
    reordering: u64,
    duplication: u64,
    corruption: u64,
}

struct World {
    ends: [End; 2],
    weather: Weather,
    random: Random,
    now: u64,
    /// Packets by when they arrive, and whom they are for.
    travelling: BTreeMap<(u64, u64), (usize, Vec<u8>)>,
    packets: u64,
}

struct End {
    qp: Qp,
    objects: Objects,
    connection: Connection,
    flow: Flow,
    sent: Vec<Vec<u8>>,
    key: Key,
    memory: Mapping,
}

impl Random {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }

    fn happens(&mut self, percent: u64) -> bool {
        self.below(100) < percent
    }
}

impl Wire for Vec<Vec<u8>> {
    fn send(
        &mut self,
        flow: &Flow,
        packet: &Packet,
        len: usize,
        fill: impl FnOnce(Span<'_>) -> Result<(), Denial>,
    ) -> Result<(), Denial> {
        let mut bytes = vec![0; packet.len(len)];
        fill(packet.write(len, &mut bytes).into())?;
        flow.seal(0, &mut bytes);
        self.push(bytes);
        Ok(())
    }
}

impl World {
    fn new(kind: QpType, seed: u64, weather: Weather, adjust: impl Fn(&mut QpAttributes)) -> Self {
        let mut random = Random(seed);
        // Sequence numbers wrap early.
        let psn = Psn(0xff_ffff - random.below(300) as u32);
        let mut attributes = QpAttributes {
            state: QpState::Rts,
            access: Access::REMOTE,
            path_mtu: Mtu::Mtu256,
            send_psn: psn,
            recv_psn: psn,
            timeout: 20,
            retry_count: 7,
            rnr_retry: RNR_RETRY_FOREVER,
            min_rnr_timer: 5,
            initiator_depth: 1 + random.below(8) as u8,
            responder_resources: 8,
            ..QpAttributes::default()
        };
        adjust(&mut attributes);
        let ends = [0, 1].map(|side| End::new(kind, side, attributes));
        Self { ends, weather, random, now: 0, travelling: BTreeMap::new(), packets: 0 }
    }

    /// Moves to the next thing that happens. Returns false if nothing ever will.
    fn step(&mut self) -> bool {
        for side in [0, 1] {
            self.ends[side].act(self.now, |connection, turn| {
                connection.requester.expire(turn);
                connection.requester.transmit(turn);
                while connection.responder.owes() {
                    connection.responder.reply(turn);
                }
            });
            for bytes in std::mem::take(&mut self.ends[side].sent) {
                self.launch(1 - side, bytes);
            }
        }
        let deadlines =
            self.ends.iter().filter_map(|end| end.connection.requester.deadline(&end.qp));
        let arrival = self.travelling.first_key_value().map(|((time, _), _)| *time);
        let Some(next) = deadlines.chain(arrival).min() else { return false };
        self.now = self.now.max(next);
        while let Some(entry) = self.travelling.first_entry().filter(|entry| entry.key().0 <= next)
        {
            let (side, bytes) = entry.remove();
            self.arrive(side, self.ends[1 - side].flow, &bytes);
        }
        true
    }

    fn settle(&mut self) {
        while self.step() {}
    }

    fn launch(&mut self, to: usize, bytes: Vec<u8>) {
        let Self { weather, random, .. } = self;
        for _ in 0..1 + u32::from(random.happens(weather.duplication)) {
            let mut bytes = bytes.clone();
            if random.happens(weather.corruption) {
                let at = random.below(bytes.len() as u64) as usize;
                bytes[at] ^= 1 << random.below(8);
            }
            let late = if random.happens(weather.reordering) { random.below(100) } else { 0 };
            self.packets += 1;
            if !random.happens(weather.loss) {
                let time = self.now + (20 + late) * MICROSECOND;
                self.travelling.insert((time, self.packets), (to, bytes));
            }
        }
    }

    fn arrive(&mut self, side: usize, flow: Flow, bytes: &[u8]) {
        if let Ok((packet, payload)) = flow.verify(0, bytes).and_then(|()| Packet::parse(bytes)) {
            self.ends[side].act(self.now, |connection, turn| {
                let _ = connection.receive(
                    turn,
                    &flow,
                    &packet,
                    payload.to_vec().as_mut_slice().into(),
                );
            });
        }
    }
}

impl End {
    fn new(kind: QpType, side: u8, attributes: QpAttributes) -> Self {
        let (owner, mut objects) = (Owner(0), Objects::new());
        let pd = objects.pds.insert(owner, ()).unwrap();
        let events = Arc::new(EventQueue::new().unwrap());
        let [send_cq, recv_cq] = [(); 2].map(|()| {
            let spec = CqSpec { capacity: DEPTH, ..CqSpec::default() };
            let cq = Cq::new(&spec, None, Notifier::new(&events, Subject::Cq(Token(0)))).unwrap();
            objects.cqs.insert(owner, cq).unwrap()
        });
        let queue = ReceiveQueue::new(pd, DEPTH, 1, None);
        let parts = Parts {
            owner,
            index: QpIndex(0),
            number: QpNumber(side.into()),
            kind,
            pd,
            send_cq,
            recv_cq,
            receive_queue: objects.receive_queues.insert(owner, queue).unwrap(),
            shares_receives: false,
            capacities: QpCapacities { max_send_wr: DEPTH, max_send_sge: 1, ..Default::default() },
            signal_all: true,
            block_own_multicast: false,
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
        // SAFETY: the memory outlives the table, and is reached only through spans.
        let key = unsafe { objects.keys.insert_region(owner, grant, Storage::default()) }.unwrap();
        let qp = Qp { attributes, ..Qp::new(parts, None) };
        let flow = Flow::new([192, 0, 2, side].into(), 49152, [192, 0, 2, 1 - side].into());
        Self { connection: Connection::new(&qp), qp, objects, flow, sent: Vec::new(), key, memory }
    }

    fn act(&mut self, now: u64, action: impl FnOnce(&mut Connection, &mut Turn<'_, Vec<Vec<u8>>>)) {
        let Self { qp, objects, connection, sent: wire, flow, .. } = self;
        action(
            connection,
            &mut Turn { qp, objects, wire, flow: *flow, now, changed_keys: &mut Vec::new() },
        );
    }

    fn at(&self, offset: usize) -> RemoteAddress {
        RemoteAddress { address: offset as u64, key: self.key }
    }

    fn post(&mut self, id: u64, operation: Operation, offset: usize, len: usize) {
        let sges = &[Sge { address: offset as u64, length: len as u32, key: self.key }];
        let (flags, destination) = (SendFlags::empty(), Destination::Connected);
        let request = SendRequest { id, operation, flags, sges, destination };
        // SAFETY: it is not inline.
        unsafe { self.qp.post_send(&mut self.objects, &[request], Batch::Whole) }.unwrap();
    }

    fn post_receive(&mut self, id: u64, offset: usize, len: usize) {
        let sges = &[Sge { address: offset as u64, length: len as u32, key: self.key }];
        self.qp.post_recv(&mut self.objects, &[RecvRequest { id, sges }], Batch::Whole).unwrap();
    }

    fn poll(&mut self, receives: bool) -> Option<Completion> {
        let Parts { send_cq, recv_cq, .. } = self.qp.parts;
        let cq = &mut self.objects.cqs[if receives { recv_cq } else { send_cq }];
        let entry = *cq.pop()?;
        match entry.frees {
            Slots::Send(_, position) => self.qp.sq.retired = position,
            Slots::Receive(queue) => self.objects.receive_queues[queue].free_slot(),
        }
        Some(entry.completion)
    }

    fn store(&self, offset: usize, bytes: &[u8]) {
        self.memory.span(offset, bytes.len()).unwrap().write(bytes);
    }

    fn load(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.span(offset, len).unwrap().read(&mut bytes);
        bytes
    }
}
