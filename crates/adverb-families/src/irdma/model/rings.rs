//! Fetching sends and receives. A WQE is announced by its valid bit alone, since every queue pair
//! of a context overwrites the same doorbell.

use adverb_uverbs::dma::{Area, Register, barrier, page_size};
use adverb_uverbs::{Call, Layout, abi as uverbs};
use adverb_verbs::seam::Work;
use adverb_verbs::{Access, CompletionOpcode, QpNumber, QpState, RecvRequest, Result};
use zerocopy::IntoBytes;

use super::IrdmaHardware;
use super::completions::{Flush, Origin};
use super::kernel::context::Terms;
use super::kernel::qp::{RingSize, Sizes, connection_quanta};
use super::kernel::states::{ACCESS, History};
use super::wqes::{Descriptor, MAX_QUANTA, code, fragments, send_quanta};
use crate::irdma::abi;
use crate::irdma::layouts::{
    Generation, HEADER, QUANTUM, VALID, fragment_quanta, header, opcode, validity,
};
use crate::model::{Block, Malformed, WqeReader, trace};

/// A queue pair's rings.
pub struct WorkRings {
    pub(super) identity: Identity,
    pub(super) send: WorkRing,
    pub(super) recv: WorkRing,
    pub(super) history: History,
    depths: [u32; 2],
    doorbell: Register,
    /// The push page and its doorbell. Whatever is pushed is in the ring too.
    push: Option<(Block, Register)>,
    has_offered_push: bool,
    latest: Descriptor,
}

/// What its WQEs and CQEs depend on.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub(super) number: QpNumber,
    pub(super) cookie: u64,
    pub(super) generation: Generation,
    pub(super) is_datagram: bool,
    pub(super) is_iwarp: bool,
}

pub(super) struct WorkRing {
    area: Area,
    pub(super) size: RingSize,
    /// The quanta read so far.
    pub(super) fetched: u32,
    pub(super) flush: Option<Flush>,
}

impl WorkRing {
    #[inline]
    fn offset(&self, position: u32) -> usize {
        (position & (self.size.quanta - 1)) as usize * QUANTUM
    }

    /// The header of the next WQE, if it has been written.
    #[inline]
    fn header(&self) -> Option<u64> {
        let header = self.area.read::<u64>(self.offset(self.fetched) + HEADER);
        barrier::from_device();
        (header & VALID == validity(self.fetched, self.size.quanta)).then_some(header)
    }

    /// Copies out the `count` quanta of the WQE that has `header`, and moves on by `step`.
    #[inline]
    fn fetch<'a>(
        &mut self,
        header: u64,
        count: u32,
        step: u32,
        into: &'a mut Descriptor,
    ) -> &'a [u8] {
        let quanta = &mut into.quanta[..count as usize];
        for (index, quantum) in (0..).zip(&mut *quanta) {
            *quantum = self.area.read(self.offset(self.fetched.wrapping_add(index)));
        }
        quanta[0][3] = header;
        self.fetched = self.fetched.wrapping_add(step);
        quanta.as_bytes()
    }
}

impl WorkRings {
    pub(super) fn new(
        identity: Identity,
        terms: &Terms,
        sizes: Sizes,
        [send, recv]: [Area; 2],
        doorbell: Register,
        push: Option<Block>,
    ) -> Result<Self> {
        let start = if identity.is_iwarp { connection_quanta(terms) } else { 0 };
        let with_doorbell =
            |block: Block| block.mapping.register(page_size()).map(|doorbell| (block, doorbell));
        Ok(Self {
            identity,
            send: WorkRing { area: send, size: sizes.send, fetched: start, flush: None },
            recv: WorkRing { area: recv, size: sizes.recv, fetched: 0, flush: None },
            history: History::new(terms.kernel),
            depths: sizes.depths,
            doorbell,
            push: push.map(with_doorbell).transpose()?,
            has_offered_push: false,
            latest: Descriptor::EMPTY,
        })
    }

    /// Copies out the next send that is not padding. A ring of nothing else is left after one lap.
    #[inline]
    fn fetch_send(&mut self) -> Option<Origin> {
        for _ in 0..self.send.size.quanta {
            let (header, position) = (self.send.header()?, self.send.fetched);
            let count = send_quanta(self.identity.generation, header).min(MAX_QUANTA as u32);
            let bytes = self.send.fetch(header, count, count, &mut self.latest);
            // Each doorbell holds the queue pair's number, which is left out.
            let rung = |doorbell: &Register| doorbell.read() ^ self.identity.number.0;
            trace(
                "send",
                rung(self.push.as_ref().map_or(&self.doorbell, |(_, pushed)| pushed)),
                bytes,
            );
            if code(header) != opcode::NOP {
                return Some(Origin { position, code: code(header) });
            }
        }
        None
    }

    #[inline]
    fn fetch_recv(&mut self) -> Option<Origin> {
        let (header, position, slot) =
            (self.recv.header()?, self.recv.fetched, 1 << self.recv.size.shift);
        let count = fragment_quanta(fragments(header)).min(slot);
        trace("recv", 0, self.recv.fetch(header, count, slot, &mut self.latest));
        Some(Origin { position, code: opcode::RECEIVED })
    }
}

impl<const FIRST: bool, const IWARP: bool> WqeReader<IrdmaHardware<FIRST, IWARP>> for WorkRings {
    #[inline]
    fn next_send(
        &mut self,
        hardware: &IrdmaHardware<FIRST, IWARP>,
    ) -> Option<Result<Work<'_>, Malformed>> {
        let id = self.fetch_send()?.into();
        let request = self.latest.send(&self.identity, &hardware.ahs, id).map(Work::from);
        Some(request.map_err(|fault| Malformed::new(id, CompletionOpcode::Send, fault)))
    }

    #[inline]
    fn next_recv(&mut self) -> Option<Result<RecvRequest<'_>, Malformed>> {
        let id = self.fetch_recv()?.into();
        let header = self.latest.quanta[0][3] & !header::IMMEDIATE;
        if fragment_quanta(fragments(header)) > 1 << self.recv.size.shift {
            return Some(Err(Malformed::new(
                id,
                CompletionOpcode::Recv,
                "it is longer than its slot",
            )));
        }
        Some(Ok(RecvRequest { id, sges: self.latest.fragments(self.identity.generation, header) }))
    }

    /// It is never used again, so its rings stay as they are.
    fn reset(&mut self) {
        self.history.note_reset();
    }

    fn plan_move(&mut self, from: QpState, to: QpState) -> Result<()> {
        self.history.plan_move(from, to)
    }

    /// `irdma_query_qp`.
    fn describe(&self, answer: &mut uverbs::Qp) {
        [answer.capacities.max_send_wr, answer.capacities.max_recv_wr] = self.depths;
        answer.attributes.access = (ACCESS | Access::LOCAL_WRITE).bits();
    }

    fn changed(&mut self, state: QpState, call: &mut Call<'_>) {
        let request = abi::ModifyQp::from_prefix(call.driver_request);
        for (ring, again) in
            [(&mut self.send, request.flush_sends), (&mut self.recv, request.flush_receives)]
        {
            if let Some(flush) = ring.flush.as_mut().filter(|_| again != 0) {
                flush.was_read();
            }
        }
        // `irdma_alloc_push_page`. The first answer after that has the page, and no later one.
        let gets_page = if IWARP { QpState::Init } else { QpState::Rts };
        if let Some((block, _)) = &self.push
            && state == gets_page
            && !call.driver_response.is_empty()
            && !std::mem::replace(&mut self.has_offered_push, true)
        {
            let (push_key, push_doorbell_key) = (block.key, block.key + page_size() as u64);
            call.answer_driver(&abi::QpModified {
                push_key,
                push_doorbell_key,
                can_push: 1,
                ..Default::default()
            });
        }
    }
}
