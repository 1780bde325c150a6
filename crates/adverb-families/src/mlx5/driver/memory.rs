//! Where a queue pair's rings lie, in one piece of the driver's own memory.

use std::sync::Arc;

use adverb_uverbs::dma::{DmaBuffer, page_size};
use adverb_verbs::{QpCapacities, QpType, Result};

use super::direct::{QpLayout, RingLayout};
use super::geometry::SendShape;
use super::receive::RecvQueue;
use super::settings;
use crate::driver::Handle;
use crate::mlx5::abi;
use crate::mlx5::layouts::{BLOCK, record};
use crate::mlx5::rings::{Count, RecvRing, RecvShape};

/// A queue pair's receive ring, then its send ring, then a block for its record.
pub struct QpMemory {
    pub mapping: Arc<DmaBuffer>,
    /// Where the send ring starts. That of a raw packet queue pair is lent apart, in its own pages.
    pub send_start: usize,
    pub send: SendShape,
    recv: RecvShape,
}

impl QpMemory {
    pub fn new(kind: QpType, send: SendShape, recv: RecvShape) -> Result<Self> {
        let send_start =
            recv.bytes().next_multiple_of(if kind == QpType::Raw { page_size() } else { 1 });
        let length = send_start + (send.blocks as usize + 1) * BLOCK;
        Ok(Self {
            mapping: settings::allocate("QP", Some(settings::huge_switch(kind)), length)?,
            send_start,
            send,
            recv,
        })
    }

    fn record(&self) -> usize {
        self.send_start + self.send.blocks as usize * BLOCK
    }

    pub fn count(&self, which: usize) -> Result<Count> {
        Count::new(&self.mapping, self.record() + which)
    }

    /// The queue pair's own receive queue, which has a handle and an index if it is for frames.
    pub fn receives(&self, qp: u32, receiver: Option<(Handle, u32)>) -> Result<RecvQueue> {
        let queue = RecvQueue::own(
            RecvRing::new(&self.mapping, self.recv)?,
            self.count(record::RECEIVES)?,
            qp,
        );
        Ok(match receiver {
            Some((handle, _)) => queue.for_frames(handle, Some(self.count(record::SIZE)?)),
            None => queue,
        })
    }

    pub fn lent(&self) -> abi::CreateQp {
        abi::CreateQp {
            rings: self.mapping.address(),
            record: self.mapping.address() + self.record() as u64,
            send_blocks: self.send.blocks,
            recv_entries: self.recv.entries,
            recv_shift: if self.recv.entries == 0 { 0 } else { self.recv.stride().ilog2() },
            ..Default::default()
        }
    }

    pub fn capacities(&self, asked: &QpCapacities) -> QpCapacities {
        QpCapacities {
            max_send_wr: self.send.depth,
            max_send_sge: asked.max_send_sge,
            max_inline_data: self.send.max_inline,
            max_recv_wr: self.recv.entries,
            max_recv_sge: self.recv.max_sge(),
        }
    }

    pub fn layout(&self, (register, register_size): (u64, u32)) -> QpLayout {
        let abi::CreateQp { rings, record, send_blocks, recv_entries, recv_shift, .. } =
            self.lent();
        let address = rings + self.send_start as u64;
        QpLayout {
            record,
            send: RingLayout { address, entries: send_blocks, stride: BLOCK as u32 },
            recv: RingLayout { address: rings, entries: recv_entries, stride: 1 << recv_shift },
            register,
            register_size,
        }
    }
}
