//! Decoding sends and receives.

use std::sync::Arc;

use adverb_uverbs::Layout;
use adverb_uverbs::dma::{DmaBuffer, Register, Ring, barrier, page_size};
use adverb_verbs::seam::Work;
use adverb_verbs::{
    Completion, CompletionOpcode, Destination, Immediate, Key, Operation, QKey, QpNumber, QpType,
    RecvRequest, RemoteAddress, Result, SendFlags, SendRequest, Sge, Status,
};

use super::EfaHardware;
use super::completions::Origin;
use super::kernel::{MAX_RDMA, MAX_RECV_SGE, MAX_SEND, SUB_CQS};
use crate::efa::abi;
use crate::efa::layouts::{
    Buffer, KEY_MASK, RecvWqe, SEND_PAYLOAD, SendWqe, code, from_status, operation, to_status,
};
use crate::model::{Block, DeviceMemory, Malformed, WqeReader, inline_sge, trace};

/// Where the receive doorbell lies in the page that it shares with the send doorbell.
const RECV_DOORBELL: usize = 64;

/// A queue pair's rings.
pub struct WorkRings {
    send: WorkRing<SendWqe>,
    recv: WorkRing<RecvWqe>,
    /// What the latest request refers to.
    sges: [Sge; MAX_RECV_SGE],
    inline: [Buffer; 2],
    kind: QpType,
    _block: Block,
}

struct WorkRing<T> {
    ring: Ring<T>,
    doorbell: Register,
    fetched: u16,
    sub_cq: u8,
}

impl<T: Layout> WorkRing<T> {
    fn new(
        mapping: &Arc<DmaBuffer>,
        offset: usize,
        size: u32,
        doorbell: usize,
        sub_cq: u16,
    ) -> Result<Self> {
        let ring = mapping.ring(offset, (size / size_of::<T>() as u32).max(1), size_of::<T>())?;
        Ok(Self { ring, doorbell: mapping.register(doorbell)?, fetched: 0, sub_cq: sub_cq as u8 })
    }

    /// The next WQE, if the doorbell's count covers it.
    #[inline]
    fn peek(&mut self) -> Option<T> {
        let announced = self.doorbell.read() as u16;
        match u32::from(announced.wrapping_sub(self.fetched)) {
            0 => None,
            waiting if waiting > self.ring.entries() => {
                log::warn!(
                    "a doorbell announced {waiting} WQEs in a ring of {}; they are ignored",
                    self.ring.entries()
                );
                self.fetched = announced;
                None
            }
            _ => {
                barrier::from_device();
                Some(self.ring.read(self.fetched.into()))
            }
        }
    }

    #[inline]
    fn next(&mut self, name: &str) -> Option<T> {
        let wqe = self.peek()?;
        trace(name, self.doorbell.read(), wqe.as_bytes());
        self.fetched = self.fetched.wrapping_add(1);
        Some(wqe)
    }

    fn reset(&mut self) {
        self.doorbell.write(0);
        self.fetched = 0;
    }
}

impl WorkRings {
    pub(super) fn new(
        memory: &mut DeviceMemory,
        request: &abi::CreateQp,
        kind: QpType,
        number: u16,
    ) -> Result<(Self, abi::QpCreated)> {
        let page = page_size();
        let [send_size, recv_size] = [request.send_ring_size, request.recv_ring_size]
            .map(|size| (size as usize).next_multiple_of(page));
        let (send_at, recv_at) = (page, page + send_size.max(page));
        // A QP may have no ring for one direction. The model then keeps a page that is not mapped.
        let block = memory.allocate(recv_at + recv_size.max(page))?;
        let created = abi::QpCreated {
            send_doorbell_key: block.key,
            recv_doorbell_key: block.key,
            recv_doorbell_offset: RECV_DOORBELL as u32,
            send_ring_key: block.key + send_at as u64,
            recv_ring_key: block.key + recv_at as u64,
            recv_ring_size: recv_size as u64,
            send_sub_cq: number % SUB_CQS,
            recv_sub_cq: number.wrapping_add(1) % SUB_CQS,
            ..Default::default()
        };
        let (mapping, [send_cq, recv_cq]) =
            (&block.mapping, [created.send_sub_cq, created.recv_sub_cq]);
        let send = WorkRing::new(mapping, send_at, request.send_ring_size, 0, send_cq)?;
        let recv = WorkRing::new(mapping, recv_at, request.recv_ring_size, RECV_DOORBELL, recv_cq)?;
        let (sges, inline) = Default::default();
        Ok((Self { send, recv, sges, inline, kind, _block: block }, created))
    }

    #[inline]
    fn decode_send(
        &mut self,
        hardware: &EfaHardware,
        wqe: &SendWqe,
        id: u64,
    ) -> Result<SendRequest<'_>, Fault> {
        let (kind, operation) = (self.kind, decode_operation(wqe, self.kind)?);
        let is_send = wqe.operation() == operation::SEND;
        if !is_send && !hardware.chip.has_rdma() {
            return unsupported("is not a send, on a device that has no RDMA");
        }
        let (sges, flags) = self.payload(wqe, is_send)?;
        let (length, limit) = (Sge::total(sges), if is_send { MAX_SEND } else { MAX_RDMA });
        // The software NIC has a lower limit for UD, and keeps such a failure in order.
        if length > limit.into() && kind == QpType::Srd {
            let reason = format!("it has {length} bytes, but EFA allows {limit}");
            return Err((from_status(Status::LocalLength), reason));
        }
        let SendWqe { ah, qp, qkey, .. } = *wqe;
        let unknown = || (code::INVALID_AH, format!("no address handle has the number {ah}"));
        let ah = hardware.peers.handle(ah).ok_or_else(unknown)?;
        let destination = Destination::Datagram { ah, qp: QpNumber(qp.into()), qkey: QKey(qkey) };
        Ok(SendRequest { id, operation, flags, sges, destination })
    }

    /// The local buffers or the inline bytes of a WQE, and the flags that go with those.
    #[inline]
    fn payload(&mut self, wqe: &SendWqe, is_send: bool) -> Result<(&[Sge], SendFlags), Fault> {
        let SendWqe { control, count, buffers, .. } = *wqe;
        let local = &buffers[usize::from(!is_send)..];
        match (control & SendWqe::INLINE != 0, usize::from(count)) {
            (true, ..=SEND_PAYLOAD) => {
                self.inline = buffers;
                self.sges[0] = inline_sge(&self.inline, count.into());
                Ok((&self.sges[..1], SendFlags::SIGNALED | SendFlags::INLINE))
            }
            (false, count) if count <= local.len() => {
                self.sges.iter_mut().zip(local).for_each(|(sge, buffer)| *sge = buffer.to_sge());
                Ok((&self.sges[..count], SendFlags::SIGNALED))
            }
            _ => unsupported("counts more than it can hold"),
        }
    }
}

/// The device's code for what is wrong with a WQE, and the same in words.
type Fault = (u8, String);

#[cold]
fn unsupported<T>(what: &str) -> Result<T, Fault> {
    Err((code::UNSUPPORTED_OPERATION, format!("its WQE {what}")))
}

#[inline]
fn decode_operation(wqe: &SendWqe, kind: QpType) -> Result<Operation, Fault> {
    let has = |flags| wqe.control & flags == flags;
    let immediate = has(SendWqe::HAS_IMMEDIATE).then(|| Immediate::from_value(wqe.immediate));
    let Buffer { address, key, .. } = wqe.buffers[0];
    let remote = RemoteAddress { address, key: Key(key) };
    match (wqe.operation(), immediate) {
        _ if !has(SendWqe::REQUIRED) => unsupported("lacks a required flag"),
        (operation::SEND, None) => Ok(Operation::Send),
        (operation::SEND, Some(immediate)) => Ok(Operation::SendWithImmediate(immediate)),
        _ if kind != QpType::Srd => unsupported("is not a send, on a UD QP"),
        _ if has(SendWqe::INLINE) => unsupported("has inline data, but is not a send"),
        (operation::READ, None) => Ok(Operation::Read(remote)),
        (operation::WRITE, None) => Ok(Operation::Write(remote)),
        (operation::WRITE, Some(immediate)) => Ok(Operation::WriteWithImmediate(remote, immediate)),
        _ => unsupported("has an unknown operation"),
    }
}

impl WqeReader<EfaHardware> for WorkRings {
    #[inline]
    fn next_send(&mut self, hardware: &EfaHardware) -> Option<Result<Work<'_>, Malformed>> {
        let wqe = self.send.next("send")?;
        let id = Origin { tag: wqe.tag, sub_cq: self.send.sub_cq }.into();
        Some(self.decode_send(hardware, &wqe, id).map(Work::from).map_err(|(code, reason)| {
            let opcode = operation::completion_opcode(wqe.operation());
            malformed(id, opcode, code, reason)
        }))
    }

    #[inline]
    fn next_recv(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>> {
        let mut wqe = self.recv.next("recv")?;
        let id = Origin { tag: wqe.tag, sub_cq: self.recv.sub_cq }.into();
        let is = |wqe: &RecvWqe, mark| wqe.key_and_marks & mark != 0;
        let (mut count, starts) = (0, is(&wqe, RecvWqe::FIRST));
        while starts && count < MAX_RECV_SGE {
            let RecvWqe { address, length, key_and_marks, .. } = wqe;
            // The one WQE of a receive that has no buffers is empty.
            self.sges[count] =
                Sge { address, length: length.into(), key: Key(key_and_marks & KEY_MASK) };
            count += usize::from(length != 0 || count != 0 || !is(&wqe, RecvWqe::LAST));
            if is(&wqe, RecvWqe::LAST) {
                return Some(Ok(RecvRequest { id, sges: &self.sges[..count] }));
            }
            match self.recv.peek() {
                Some(next) if !is(&next, RecvWqe::FIRST) => {
                    wqe = self.recv.next("recv")?;
                }
                _ => break,
            }
        }
        let reason = format!("its WQEs do not run from a first to a last within {MAX_RECV_SGE}");
        Some(Err(malformed(id, CompletionOpcode::Recv, code::UNSUPPORTED_OPERATION, reason)))
    }

    fn reset(&mut self) {
        self.send.reset();
        self.recv.reset();
    }
}

#[cold]
fn malformed(id: u64, opcode: CompletionOpcode, code: u8, reason: String) -> Malformed {
    let completion = Completion {
        id,
        opcode,
        status: to_status(code),
        vendor_error: code.into(),
        ..Completion::default()
    };
    Malformed { completion, reason }
}
