//! Decoding receives, of a queue pair or shared.
//!
//! A request's id is what its CQE gives as its place. A shared one has its queue above that.

use adverb_verbs::{CompletionOpcode, QpNumber, RecvRequest, Result, Sge};

use super::kernel::srq::SrqContext;
use super::null::NullRegion;
use crate::mlx5::layouts::{RecvHeader, SEGMENT, record, recv_signature};
use crate::mlx5::rings::{Count, RecvRing};
use crate::model::{Fetched, Malformed, SrqReader, trace};

/// The token of the shared queue that a request came from.
pub(super) fn queue_of(id: u64) -> Option<u32> {
    ((id >> u16::BITS) as u32).checked_sub(1)
}

/// What both kinds of ring have.
struct Reader {
    ring: RecvRing,
    record: Count,
    null: NullRegion,
    fetched: Fetched,
    /// What the latest request refers to.
    sges: Vec<Sge>,
}

impl Reader {
    fn new(ring: RecvRing, record: Count, null: NullRegion) -> Self {
        Self {
            sges: Vec::with_capacity(ring.shape.max_sge() as usize),
            ring,
            record,
            null,
            fetched: Fetched::default(),
        }
    }

    /// If a request is waiting, counts it, and gives the count before it.
    #[inline]
    fn claim(&mut self) -> Option<u16> {
        self.fetched.claim(self.record.get() as u16, self.ring.shape.entries)
    }

    /// Reads a WQE's buffers, and returns how many it has.
    #[inline]
    fn read(&mut self, index: u16) -> u32 {
        self.sges.clear();
        self.sges.extend(self.ring.buffers(index.into()));
        let count = self.sges.len() as u32;
        if log::log_enabled!(log::Level::Trace) {
            let header = self.ring.shape.header;
            let bytes = self.ring.wqe(index.into()).bytes(header + count);
            trace("recv", self.record.get() & 0xffff, &bytes[header as usize * SEGMENT..]);
        }
        self.sges.retain(|sge| sge.length != 0);
        self.null.translate(&mut self.sges);
        count
    }
}

/// A queue pair's own receives.
pub(super) struct OwnRing {
    reader: Reader,
    number: QpNumber,
}

impl OwnRing {
    pub(super) fn new(ring: RecvRing, record: Count, null: NullRegion, number: QpNumber) -> Self {
        Self { reader: Reader::new(ring, record, null), number }
    }

    fn ring(&self) -> &RecvRing {
        &self.reader.ring
    }

    pub(super) fn reset(&mut self) {
        self.reader.fetched = Fetched::default();
    }

    #[inline]
    pub(super) fn next(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>> {
        let count = self.reader.claim()?;
        let (id, buffers) = (count.into(), self.reader.read(count));
        if self.ring().shape.header != 0 && !self.is_signed(count, buffers) {
            return Some(Err(Malformed::new(id, CompletionOpcode::Recv, "its signature is wrong")));
        }
        Some(Ok(RecvRequest { id, sges: &self.reader.sges }))
    }

    /// A stock driver's signature takes in the end of the list, if it left out an empty buffer.
    #[cold]
    fn is_signed(&self, count: u16, buffers: u32) -> bool {
        (buffers..=self.ring().shape.max_sge().min(buffers + 1)).any(|buffers| {
            let bytes = self.ring().wqe(count.into()).bytes(1 + buffers);
            recv_signature(&bytes, self.number.0, count) == 0
        })
    }
}

/// Shared receives. Each names the next, which is read before it can complete and be linked anew.
pub(super) struct SharedRing {
    reader: Reader,
    head: u16,
    token: u32,
    /// Whether they are taken in order instead, whatever each names.
    pub(super) is_cyclic: bool,
}

/// What a shared queue's CQEs need of it.
pub(super) struct SharedView {
    pub(super) number: u32,
    /// What the CQEs of an XRC queue carry in version 1.
    pub(super) index: Option<u32>,
}

impl SharedRing {
    pub(super) fn new(
        SrqContext { ring, record, index }: SrqContext,
        null: NullRegion,
        token: u32,
    ) -> Result<(Self, SharedView)> {
        let reader = Reader::new(ring, Count::new(&record, record::RECEIVES)?, null);
        Ok((Self { reader, head: 0, token, is_cyclic: false }, SharedView { number: 0, index }))
    }
}

impl SrqReader for SharedRing {
    #[inline]
    fn next_recv(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>> {
        let count = self.reader.claim()?;
        let (ring, index) = (&self.reader.ring, if self.is_cyclic { count } else { self.head });
        let RecvHeader { next, .. } = ring.wqe(index.into()).take();
        self.head = next.get() & (ring.shape.entries - 1) as u16;
        self.reader.read(index);
        let id = u64::from(self.token + 1) << u16::BITS | u64::from(index);
        Some(Ok(RecvRequest { id, sges: &self.reader.sges }))
    }
}
