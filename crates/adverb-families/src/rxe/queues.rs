//! Queues whose producer and consumer indices lie in their own first page.

use adverb_uverbs::dma::{Direction, Register, Ring, barrier};
use adverb_uverbs::{Channel, Layout, abi};
use adverb_verbs::{
    Completion, CompletionFlags, CompletionOpcode, Destination, Error, Lid, Notify, Operation,
    QpNumber, QpState, RecvRequest, RemoteAddress, Result, SendFlags, SendRequest, Sge, Status,
};

use super::layouts::{Buffer, Cqe, List, Place, Recv, Send, offset};
use crate::driver::grant::{check_ready, check_receive, length_of};
use crate::driver::{Completions, Directory, Grant, Step, WorkQueue, inline_pieces};

/// A ring that always has one entry empty.
pub(super) struct SharedRing<T> {
    ring: Ring<T>,
    producer: Register,
    consumer: Register,
}

impl<T: Layout> SharedRing<T> {
    pub(super) fn map(channel: &dyn Channel, place: Place) -> Result<Self> {
        let mapping = channel.map(place.key, place.size as usize, Direction::Both)?;
        let stride = 1usize.wrapping_shl(mapping.register(offset::LOG2_STRIDE)?.read());
        let entries = mapping.register(offset::INDEX_MASK)?.read().wrapping_add(1);
        Ok(Self {
            ring: mapping.ring(offset::ENTRIES, entries, stride)?,
            producer: mapping.register(offset::PRODUCER)?,
            consumer: mapping.register(offset::CONSUMER)?,
        })
    }

    #[inline]
    fn wrap(&self, index: u32) -> u32 {
        index & (self.ring.entries() - 1)
    }

    #[inline]
    fn room(&self, written: u32) -> u32 {
        let consumed = self.consumer.read();
        barrier::from_device();
        self.wrap(consumed.wrapping_sub(written).wrapping_sub(1))
    }

    #[inline]
    fn write_buffers(&self, index: u32, sges: &[Sge]) {
        for (at, sge) in sges.iter().enumerate() {
            let buffer = Buffer { address: sge.address, length: sge.length, key: sge.key.0 };
            self.ring.write_at(index, size_of::<T>() + at * size_of::<Buffer>(), &buffer);
        }
    }

    #[inline]
    fn publish(&self, written: u32) {
        barrier::to_device();
        self.producer.write(self.wrap(written));
    }
}

fn list(sges: &[Sge]) -> List {
    let length = length_of(sges);
    List { length, remaining: length, count: sges.len() as u32, ..List::default() }
}

/// The opcode of a request, its `target`, and its immediate or key.
fn encode(request: &SendRequest<'_>) -> (u32, [u64; 4], u32) {
    let rdma = |remote: RemoteAddress| [remote.address, remote.key.0.into(), 0, 0];
    let datagram = match request.destination {
        Destination::Datagram { ah, qp, qkey } => {
            [u64::from(qkey.0) << 32 | u64::from(qp.0), u64::from(ah.0 as u16) << 32, 0, 0]
        }
        _ => [0; 4],
    };
    match request.operation {
        Operation::Write(remote) => (0, rdma(remote), 0),
        Operation::WriteWithImmediate(remote, immediate) => {
            (1, rdma(remote), u32::from_ne_bytes(immediate.0))
        }
        Operation::Send => (2, datagram, 0),
        Operation::SendWithImmediate(immediate) => (3, datagram, u32::from_ne_bytes(immediate.0)),
        Operation::Read(remote) => (4, rdma(remote), 0),
        Operation::CompareSwap { target, compare, swap } => {
            (5, [target.address, compare, swap, target.key.0.into()], 0)
        }
        Operation::FetchAdd { target, add } => {
            (6, [target.address, add, 0, target.key.0.into()], 0)
        }
        Operation::SendWithInvalidate(key) => (9, datagram, key.0),
        _ => unreachable!("the check refuses it"),
    }
}

pub struct SendQueue {
    shared: SharedRing<Send>,
    written: u32,
    handle: u32,
    grant: Grant,
}

impl SendQueue {
    pub(super) fn map(
        channel: &dyn Channel,
        place: Place,
        handle: u32,
        grant: Grant,
    ) -> Result<Self> {
        let shared = SharedRing::map(channel, place)?;
        Ok(Self { written: shared.producer.read(), shared, handle, grant })
    }
}

impl WorkQueue for SendQueue {
    type Request<'a> = SendRequest<'a>;

    fn check(&self, request: &SendRequest<'_>, state: QpState) -> Result<()> {
        check_ready(state)?;
        match self.grant.check(request)? {
            length @ 0x8000_0001.. => {
                Err(Error::invalid(format!("the request has {length} bytes, more than 2 GiB")))
            }
            _ => Ok(()),
        }
    }

    fn room(&self) -> u32 {
        self.shared.room(self.written)
    }

    unsafe fn write(&mut self, request: &SendRequest<'_>) {
        let (opcode, target, extra) = encode(request);
        let mut flags = request.flags;
        flags.set(SendFlags::INLINE, request.is_inline());
        let (id, list, index) = (request.id, list(request.sges), self.written);
        let send = Send {
            id,
            opcode,
            flags: flags.bits().into(),
            extra,
            target,
            remote_address: target[0],
            list,
            ..Send::default()
        };
        self.shared.ring.write(index, &send);
        if request.is_inline() {
            // SAFETY: the caller's promise.
            unsafe { inline_pieces(request.sges) }.fold(size_of::<Send>(), |offset, piece| {
                self.shared.ring.write_bytes(index, offset, piece);
                offset + piece.len()
            });
        } else {
            self.shared.write_buffers(index, request.sges);
        }
        self.written = index.wrapping_add(1);
    }

    fn ring(&mut self, channel: &dyn Channel) -> Result<()> {
        self.shared.publish(self.written);
        channel.call(&abi::PostSend::doorbell(self.handle)).map(drop)
    }

    /// The kernel keeps its indices through a reset.
    fn reset(&mut self) {}
}

pub struct RecvQueue {
    shared: SharedRing<Recv>,
    written: u32,
    max_sge: u32,
}

impl RecvQueue {
    pub(super) fn map(channel: &dyn Channel, place: Place, max_sge: u32) -> Result<Self> {
        let shared = SharedRing::map(channel, place)?;
        Ok(Self { written: shared.producer.read(), shared, max_sge })
    }

    pub(super) fn max_sge(&self) -> u32 {
        self.max_sge
    }
}

impl WorkQueue for RecvQueue {
    type Request<'a> = RecvRequest<'a>;

    fn check(&self, request: &RecvRequest<'_>, state: QpState) -> Result<()> {
        check_receive(request, state, self.max_sge)?;
        Ok(())
    }

    fn room(&self) -> u32 {
        self.shared.room(self.written)
    }

    unsafe fn write(&mut self, request: &RecvRequest<'_>) {
        self.shared
            .ring
            .write(self.written, &Recv { id: request.id, reserved: 0, list: list(request.sges) });
        self.shared.write_buffers(self.written, request.sges);
        self.written = self.written.wrapping_add(1);
    }

    fn ring(&mut self, _: &dyn Channel) -> Result<()> {
        self.shared.publish(self.written);
        Ok(())
    }

    fn reset(&mut self) {}
}

pub struct RxeCompletions {
    shared: SharedRing<Cqe>,
    consumed: u32,
    handle: u32,
}

impl RxeCompletions {
    pub(super) fn new(shared: SharedRing<Cqe>, handle: u32) -> Self {
        Self { consumed: shared.consumer.read(), shared, handle }
    }
}

impl Completions for RxeCompletions {
    /// A CQE carries its request's id, and the kernel frees the request's room.
    type Tracker = ();

    fn step(&mut self, _: &Directory<()>, sink: impl FnOnce(&Completion)) -> Step {
        if self.shared.producer.read() == self.consumed {
            return Step::Empty;
        }
        barrier::from_device();
        let cqe = self.shared.ring.read(self.consumed);
        self.consumed = self.shared.wrap(self.consumed.wrapping_add(1));
        sink(&Completion {
            id: cqe.id,
            length: cqe.length,
            extra: cqe.extra,
            qp: QpNumber(cqe.qp),
            source_qp: QpNumber(cqe.source_qp),
            vendor_error: cqe.vendor_error,
            source_lid: Lid(cqe.source_lid),
            service_level: cqe.service_level,
            partition: cqe.pkey_index,
            path_bits: cqe.path_bits,
            status: Status::from_raw(cqe.status).unwrap_or(Status::General),
            opcode: CompletionOpcode::from_raw(cqe.opcode).unwrap_or_default(),
            flags: CompletionFlags::from_bits_truncate(cqe.flags as u8),
            ..Completion::default()
        });
        Step::Delivered
    }

    fn acknowledge(&mut self) {
        // The CQEs must have been read before the kernel may overwrite them.
        barrier::from_device();
        self.shared.consumer.write(self.consumed);
    }

    fn arm(&mut self, channel: &dyn Channel, notify: Notify) -> Result<()> {
        channel.call(&abi::ArmCq {
            handle: self.handle,
            solicited_only: (notify == Notify::Solicited).into(),
        })
    }

    fn resize(
        &mut self,
        channel: &dyn Channel,
        capacity: u32,
        _: &mut dyn FnMut(&mut Self),
    ) -> Result<u32> {
        let (resized, place) =
            channel.call_with(&abi::ResizeCq { handle: self.handle, capacity }, &())?;
        *self = Self::new(SharedRing::map(channel, place)?, self.handle);
        Ok(resized.capacity)
    }
}
