//! An end that calls the device's traits, as a C program calls verbs: each request's id is the
//! number of its buffer, and nothing checks whose turn it is to use that.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use adverb::provider::{self, Device};
use adverb::verbs::*;
use adverb::{Endpoint, Remote};
use adverb_nic::{Config, SoftDevice};
use anyhow::{Context, Result, bail, ensure};

use super::{End, MOST_POLLS, Seat, WINDOW};
use crate::floors::duet::Mapping;

const DEPTH: u32 = 128;

pub struct Raw {
    qp: Box<dyn provider::QueuePair>,
    sent: Box<dyn provider::CompletionQueue>,
    received: Box<dyn provider::CompletionQueue>,
    target: RemoteAddress,
    /// The entry of each buffer. They are leaked, so that a list of requests can be kept.
    entries: &'static [[Sge; 1]],
    to_send: Vec<u64>,
    to_receive: Vec<RecvRequest<'static>>,
    /// It comes before the memory, so that it is dropped first and deregisters that.
    _context: Arc<dyn provider::Context>,
    memory: Mapping,
    _buffers: Mapping,
}

impl End for Raw {
    fn open(seat: &Seat) -> Result<Self> {
        let Seat { size, window, .. } = *seat;
        let context = SoftDevice::new(Config::from_env()?).open()?;
        let (pd, stride) = (context.alloc_pd()?, size.next_multiple_of(128));
        let register = |length: usize, access| -> Result<_> {
            let (mapping, file) = Mapping::of_new_file(length)?;
            let address = mapping.at(0).expose_provenance();
            let memory = Memory::Shared { address, file: Arc::new(file), offset: 0 };
            let spec =
                RegionSpec { pd, memory, length: length as u64, iova: address as u64, access };
            // SAFETY: the mapping outlasts the context, and is only ever used atomically.
            Ok((unsafe { context.register(&spec) }?, spec.iova, mapping))
        };
        let (exposed, address, memory) =
            register(size, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
        let (local, first, _buffers) = register(2 * window * stride, Access::LOCAL_WRITE)?;
        let entry = |index| Sge {
            address: first + (index * stride) as u64,
            length: size as u32,
            key: local.lkey,
        };
        let entries: &[_] = Vec::from_iter((0..2 * window).map(|index| [entry(index)])).leak();

        let cq = || context.create_cq(&CqSpec { capacity: DEPTH, ..Default::default() });
        let (sent, received) = (cq()?, cq()?);
        let qp = context.create_qp(&qp_spec(pd, sent.id(), received.id()))?;
        let remote = Remote { address, len: size as u64, key: exposed.rkey };
        let ((), Remote { address, key, .. }) =
            seat.meet(endpoint(&*qp), remote, |peer| connect(&*qp, peer))?;
        let receive = |index: usize| RecvRequest { id: index as u64, sges: &entries[index] };
        let mut end = Self {
            qp,
            sent,
            received,
            target: RemoteAddress { address, key },
            entries,
            to_send: (0..window as u64).collect(),
            to_receive: (window..2 * window).map(receive).collect(),
            _context: context,
            memory,
            _buffers,
        };
        end.replenish().map(|()| end)
    }

    fn word(&self) -> &AtomicU64 {
        self.memory.word(0)
    }

    fn write_word(&mut self, value: u64) -> Result<()> {
        let sges = &[Sge {
            address: (&raw const value).expose_provenance() as u64,
            length: 8,
            key: Key(0),
        }];
        let flags = SendFlags::SIGNALED | SendFlags::INLINE;
        self.post(&[SendRequest {
            id: u64::MAX,
            flags,
            sges,
            ..self.request(0, Operation::Write(self.target))
        }])
    }

    fn write(&mut self) -> Result<()> {
        let id = self.to_send.pop().context("no buffer")?;
        self.post(&[self.request(id, Operation::Write(self.target))])
    }

    fn send(&mut self) -> Result<()> {
        let id = self.to_send.pop().context("no buffer")?;
        self.post(&[self.request(id, Operation::Send)])
    }

    fn send_list(&mut self) -> Result<()> {
        let ids: &[_; WINDOW] = self.to_send.last_chunk().context("no buffers")?;
        self.post(&ids.map(|id| self.request(id, Operation::Send)))?;
        self.to_send.truncate(self.to_send.len() - WINDOW);
        Ok(())
    }

    fn finish(&mut self, count: usize) -> Result<()> {
        collect(&*self.sent, count, |id| {
            if id != u64::MAX {
                self.to_send.push(id);
            }
        })
    }

    fn take(&mut self, count: usize) -> Result<()> {
        collect(&*self.received, count, |id| {
            self.to_receive.push(RecvRequest { id, sges: &self.entries[id as usize] });
        })
    }

    fn replenish(&mut self) -> Result<()> {
        // SAFETY: the program never touches the buffers.
        unsafe { self.qp.post_recv(&self.to_receive, Batch::Prefix) }?;
        self.to_receive.clear();
        Ok(())
    }
}

impl Raw {
    fn request(&self, id: u64, operation: Operation) -> SendRequest<'static> {
        let (flags, sges) = (SendFlags::SIGNALED, &self.entries[id as usize]);
        SendRequest { id, operation, flags, sges, destination: Destination::Connected }
    }

    fn post(&self, requests: &[SendRequest<'_>]) -> Result<()> {
        // SAFETY: an inline request names a live local, and the program never touches the buffers.
        Ok(unsafe { self.qp.post_send(requests, Batch::Prefix) }?)
    }
}

fn collect(
    cq: &dyn provider::CompletionQueue,
    mut count: usize,
    mut take: impl FnMut(u64),
) -> Result<()> {
    let mut succeeded = true;
    for _ in 0..MOST_POLLS {
        if count == 0 {
            ensure!(succeeded, "a request failed");
            return Ok(());
        }
        count -= cq.poll(count, &mut |completion| {
            succeeded &= completion.status == Status::Success;
            take(completion.id);
        })?;
    }
    bail!("the other process does not answer")
}

fn qp_spec(pd: PdId, sent: CqId, received: CqId) -> QpSpec {
    QpSpec {
        token: Token(0),
        kind: QpType::Rc,
        pd: Some(pd),
        xrcd: None,
        send_cq: Some(sent),
        recv_cq: Some(received),
        srq: None,
        capacities: QpCapacities {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 2,
            max_recv_sge: 2,
            max_inline_data: 32,
        },
        signal_all: false,
        required: Operations::empty(),
        block_own_multicast: false,
        strip_vlan: false,
        drop_long_datagrams: false,
        dc_key: Default::default(),
        max_tso_header: 0,
    }
}

/// Both ends are on one port, so only the number tells them apart.
fn endpoint(qp: &dyn provider::QueuePair) -> Endpoint {
    let (lid, gid, psn, qkey) = Default::default();
    Endpoint {
        kind: QpType::Rc,
        lid,
        gid,
        qp: qp.number(),
        psn,
        qkey,
        mtu: Mtu::Mtu4096,
        responder_resources: 0,
    }
}

fn connect(qp: &dyn provider::QueuePair, peer: &Endpoint) -> Result<()> {
    let device = SoftDevice::new(Config::from_env()?);
    let destination = device.gid(1, 0)?.context("the port has no GID")?.gid;
    let global = Some(GlobalRoute { destination, ..Default::default() });
    let attributes = QpAttributes {
        port: 1,
        access: Access::REMOTE_WRITE,
        path: AddressVector { port: 1, lid: device.port(1)?.lid, global, ..Default::default() },
        path_mtu: peer.mtu,
        peer: peer.qp,
        timeout: 14,
        retry_count: 7,
        rnr_retry: RNR_RETRY_FOREVER,
        min_rnr_timer: 12,
        ..Default::default()
    };
    for &[from, state] in
        [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts].array_windows()
    {
        let step = Transition::between(QpType::Rc, from, state).context("no such transition")?;
        qp.modify(&QpAttributes { state, ..attributes }, step.required | QpMask::STATE)?;
    }
    Ok(())
}
