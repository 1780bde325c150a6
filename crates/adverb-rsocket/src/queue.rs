//! A socket's QP, with its CQ and its registered memory.
//!
//! The memory has three parts: what the peer writes, a slot for each receive, and a ring that holds
//! the payload of each send until it completes.

use std::sync::Arc;

use adverb_sys::mapping::{Mapping, memory_file};
use adverb_sys::span::Span;
use adverb_verbs::cm::{Channel, Handshake, Id};
use adverb_verbs::provider::{CompletionQueue, QueuePair};
use adverb_verbs::{
    Access, Batch, Completion, CqSpec, Destination, Error, Memory, Notify, Operation, QpAttributes,
    QpCapacities, QpMask, QpNumber, QpSpec, QpType, RecvRequest, Result, SendFlags, SendRequest,
    Sge, Status, Token,
};

use crate::device::{Device, Region};
use crate::wire::Buffer;

/// Marks the `wr_id` of a receive, whose rest is its slot. That of a send is its bytes of the ring.
const RECEIVE: u64 = 1 << 63;

/// The sizes of a [`Queue`].
#[derive(Clone, Copy)]
pub struct Sizes {
    pub sends: u32,
    pub inline: u32,
    pub send_ring: usize,
    pub receives: u32,
    /// The bytes of each receive. With none, receives serve only for immediate data.
    pub slot: usize,
    /// The bytes that the peer may write.
    pub exposed: usize,
}

pub struct Queue {
    qp: Box<dyn QueuePair>,
    cq: Cq,
    region: Region,
    exposed_region: Option<Region>,
    memory: Mapping,
    pub device: Arc<Device>,
    kind: QpType,
    sizes: Sizes,
    is_armed: bool,
    free_wqes: u32,
    free_bytes: usize,
    /// Where in the ring the next payload goes.
    head: usize,
    completions: Vec<Completion>,
}

/// Destroys the CQ, which must outlast the QP.
struct Cq(Box<dyn CompletionQueue>);

impl Queue {
    /// Creates one whose CQ's events carry `token`.
    pub fn new(device: Arc<Device>, kind: QpType, sizes: Sizes, token: Token) -> Result<Self> {
        let length = sizes.ring_start() + sizes.send_ring;
        let failed = |error| Error::system("allocating an rsocket's buffers", error);
        // A peer on this host can map a file, and so write to it without a system call.
        let file = Arc::new(memory_file("adverb-rsocket", length).map_err(failed)?);
        let memory = Mapping::new(&file, 0, length, true).map_err(failed)?;
        let register = |length, access| {
            let start = Memory::Shared { address: memory.address(), file: file.clone(), offset: 0 };
            // SAFETY: the mapping outlasts the regions, and is reached only through spans.
            unsafe { Region::new(&device, start, length, access) }
        };
        let region = register(length, Access::empty())?;
        let exposed = (sizes.exposed > 0).then(|| register(sizes.exposed, Access::REMOTE_WRITE));
        let exposed_region = exposed.transpose()?;

        let (capacity, channel) = (sizes.sends + sizes.receives, Some(device.channel.id()));
        let cq = Cq(device.context.create_cq(&CqSpec {
            token,
            capacity,
            channel,
            ..CqSpec::default()
        })?);
        let qp = device.context.create_qp(&QpSpec {
            pd: Some(device.pd),
            send_cq: Some(cq.0.id()),
            recv_cq: Some(cq.0.id()),
            capacities: QpCapacities {
                max_send_wr: sizes.sends,
                max_recv_wr: sizes.receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: sizes.inline,
            },
            signal_all: true,
            ..QpSpec::new(kind)
        })?;
        Ok(Self {
            qp,
            cq,
            region,
            exposed_region,
            memory,
            device,
            kind,
            sizes,
            is_armed: false,
            free_wqes: sizes.sends,
            free_bytes: sizes.send_ring,
            head: 0,
            completions: Vec::new(),
        })
    }

    /// Takes the QP to where it can have receives, and posts them all.
    pub fn prepare(&self, channel: &dyn Channel, id: Id) -> Result<()> {
        self.step(channel, id, |step| step.prepare())?;
        (0..self.sizes.receives).try_for_each(|slot| self.post_receive(slot as usize))
    }

    /// Takes a step of the connection manager's handshake.
    pub fn step(
        &self,
        channel: &dyn Channel,
        id: Id,
        step: impl FnOnce(Handshake<'_>) -> Result<()>,
    ) -> Result<()> {
        let modify = |attributes: &QpAttributes, mask: QpMask| self.qp.modify(attributes, mask);
        step(Handshake { channel, id, kind: self.kind, qp: Some(&modify) })
    }

    pub fn number(&self) -> QpNumber {
        self.qp.number()
    }

    /// Some of the bytes that the peer may write.
    pub fn exposed(&self, offset: usize, length: usize) -> Span<'_> {
        self.span(0, self.sizes.exposed).part(offset, length)
    }

    /// How the peer names the exposed bytes from `offset`.
    pub fn buffer(&self, offset: usize, length: u32) -> Buffer {
        let key = self.exposed_region.as_ref().map(|it| it.keys.rkey).unwrap_or_default();
        Buffer { address: (self.memory.address() + offset) as u64, key, length }
    }

    pub fn free_wqes(&self) -> u32 {
        self.free_wqes
    }

    pub fn free_bytes(&self) -> usize {
        self.free_bytes
    }

    /// The bytes from the head of the ring to its end. A longer payload skips them.
    pub fn bytes_to_wrap(&self) -> usize {
        self.sizes.send_ring - self.head
    }

    /// Whether every send has completed.
    pub fn is_idle(&self) -> bool {
        self.free_wqes == self.sizes.sends
    }

    /// Copies a payload to the ring, and posts it. The caller has seen that there is room.
    pub fn post(&mut self, operation: Operation, payload: Span<'_>, to: Destination) -> Result<()> {
        let length = payload.len();
        let skipped = if length > self.bytes_to_wrap() { self.bytes_to_wrap() } else { 0 };
        let (start, used) = ((self.head + skipped) % self.sizes.send_ring, skipped + length);
        assert!(self.free_wqes > 0 && used <= self.free_bytes);
        let copy = self.span(self.sizes.ring_start() + start, length);
        copy.copy_from(payload);

        let sges = self.sge(copy);
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::INLINE, (1..=self.sizes.inline as usize).contains(&length));
        let request = SendRequest {
            id: used as u64,
            operation,
            flags,
            sges: sges.as_slice(),
            destination: to,
        };
        // SAFETY: these bytes of the ring are not used again until the request completes.
        unsafe { self.qp.post_send(&[request], Batch::Whole) }.map_err(|it| it.error)?;
        self.head = (start + length) % self.sizes.send_ring;
        self.free_wqes -= 1;
        self.free_bytes -= used;
        Ok(())
    }

    /// Takes the completions that are waiting. `receive` gets each message and the bytes of its slot,
    /// which is then posted again. Returns the first failure among them.
    pub fn poll(&mut self, mut receive: impl FnMut(&Completion, Span<'_>)) -> Result<Status> {
        self.completions.clear();
        let most = (self.sizes.sends + self.sizes.receives) as usize;
        self.cq.0.poll(most, &mut |completion| self.completions.push(*completion))?;
        let mut outcome = Status::Success;
        for completion in &self.completions {
            if outcome == Status::Success {
                outcome = completion.status;
            }
            if completion.id & RECEIVE == 0 {
                self.free_wqes += 1;
                self.free_bytes += completion.id as usize;
            } else if completion.status != Status::Flushed {
                let slot = (completion.id & !RECEIVE) as usize;
                if completion.status == Status::Success {
                    receive(completion, self.slot(slot));
                }
                self.post_receive(slot)?;
            }
        }
        Ok(outcome)
    }

    /// Asks for an event at the next completion.
    pub fn arm(&mut self) -> Result<()> {
        if !self.is_armed {
            self.cq.0.arm(Notify::Next)?;
            self.is_armed = true;
        }
        Ok(())
    }

    /// Notes that the event may have come.
    pub fn disarm(&mut self) {
        self.is_armed = false;
    }

    fn post_receive(&self, slot: usize) -> Result<()> {
        let sges = self.sge(self.slot(slot));
        let request = RecvRequest { id: RECEIVE | slot as u64, sges: sges.as_slice() };
        // SAFETY: the slot is not read again until the request completes.
        unsafe { self.qp.post_recv(&[request], Batch::Whole) }.map_err(|it| it.error)
    }

    fn slot(&self, index: usize) -> Span<'_> {
        self.span(self.sizes.exposed + index * self.sizes.slot, self.sizes.slot)
    }

    /// There is none for an empty span: on InfiniBand, a length of zero means 2 GiB.
    fn sge(&self, span: Span<'_>) -> Option<Sge> {
        let (address, length) = (span.address() as u64, span.len() as u32);
        (length > 0).then_some(Sge { address, length, key: self.region.keys.lkey })
    }

    fn span(&self, offset: usize, length: usize) -> Span<'_> {
        self.memory.span(offset, length).expect("the memory was made for these sizes")
    }
}

impl Sizes {
    fn ring_start(&self) -> usize {
        (self.exposed + self.receives as usize * self.slot).next_multiple_of(64)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // It is in no multicast group, which alone could keep it.
        let _ = self.qp.destroy();
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        let _ = self.0.destroy();
    }
}
