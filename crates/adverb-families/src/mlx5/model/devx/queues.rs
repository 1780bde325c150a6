//! The commands that create queues.

use std::sync::Arc;

use adverb_uverbs::Queue;
use adverb_uverbs::dma::DmaBuffer;
use adverb_verbs::{
    CqSpec, Error, PdId, QpCapacities, QpSpec, QpType, Result, SrqSpec, Token, ensure,
};

use super::fields::{cqc, qp, qpc, rmpc, wq};
use super::mailbox::{Field, Input, Refusal};
use super::umem::{Part, Umem};
use super::{Command, Context, FIRST_EQ, Kind, Object, dct};
use crate::mlx5::layouts::{BLOCK, SEGMENT, record};
use crate::mlx5::model::chip::{MAX_CQ_RING, MAX_RECV_WQE, MAX_RING};
use crate::mlx5::model::completions::CompletionRing;
use crate::mlx5::model::kernel::srq::SrqContext;
use crate::mlx5::model::null::NullRegion;
use crate::mlx5::model::pair::{QpContext, WorkRings};
use crate::mlx5::model::receives::SharedRing;
use crate::mlx5::model::{cq_number, srq_number};
use crate::mlx5::rings::{CqRing, CqShape, RecvRing, RecvShape, SendRing};
use crate::model::QpQueues;

/// It is given the handle that the object is to have.
type Create = fn(&mut Context<'_>, Input<'_>, u32) -> Result<Object, Refusal>;

pub const COMMANDS: [Command<Create>; 4] = [
    Command::new(0x400, "CREATE_CQ", 272, create_cq),
    Command::new(0x500, "CREATE_QP", QP_INPUT, create_qp),
    Command::new(0x710, "CREATE_DCT", 128, dct::create),
    Command::new(0x90c, "CREATE_RMP", 272, create_rmp),
];

/// The bytes in an input that has a QP's context.
pub const QP_INPUT: usize = 272;
/// The values of `st` that the model has.
pub const SERVICES: [(u8, QpType); 4] =
    [(0, QpType::Rc), (1, QpType::Uc), (2, QpType::Ud), (5, QpType::Dci)];
/// The one other that a program may ask the hardware for.
const XRC: u8 = 3;
/// The software NIC copies this many inline bytes of a WQE, and reads any more from the ring.
const COPIED_INLINE: u32 = 256;
const RMP_READY: u32 = 1;

/// The values of `rq_type`.
pub mod rq_type {
    pub const OWN: u8 = 0;
    pub const SHARED: u8 = 1;
    pub const NONE: u8 = 3;
}

/// Finds the memory of a new queue, and notes the umems that this must hold.
struct Placer<'a> {
    input: Input<'a>,
    umems: Vec<Arc<Umem>>,
}

impl<'a> Placer<'a> {
    fn new(input: Input<'a>) -> Self {
        Self { input, umems: Vec::new() }
    }

    fn ring(
        &mut self,
        context: &Context<'_>,
        [umem, offset]: [Field; 2],
        length: usize,
        is_written: bool,
    ) -> Result<Arc<DmaBuffer>, Refusal> {
        let alignment = BLOCK as u64;
        self.find(context, &Part { name: "the ring", umem, offset, length, alignment, is_written })
    }

    fn record(
        &mut self,
        context: &Context<'_>,
        [umem, offset]: [Field; 2],
    ) -> Result<Arc<DmaBuffer>, Refusal> {
        let (name, length, alignment) = ("the doorbell record", record::SIZE, record::SIZE as u64);
        self.find(context, &Part { name, umem, offset, length, alignment, is_written: false })
    }

    fn find(&mut self, context: &Context<'_>, part: &Part) -> Result<Arc<DmaBuffer>, Refusal> {
        let (memory, umem) = context.hardware().devx.umems.find(self.input, part)?;
        self.umems.push(umem);
        Ok(memory)
    }

    fn finish(self, kind: Kind, queue: u32, number: u32) -> Object {
        Object { kind, queue, number, _umems: self.umems }
    }
}

fn create_cq(context: &mut Context<'_>, input: Input<'_>, owner: u32) -> Result<Object, Refusal> {
    input.lacks(&[cqc::APU_CQ, cqc::CQE_COMP_EN, cqc::CQ_PERIOD, cqc::CQ_MAX_COUNT])?;
    input.unmodelled(&[cqc::CC])?;
    let shape = CqShape {
        entries: 1 << input.within(cqc::LOG_CQ_SIZE, 0..=MAX_CQ_RING.ilog2())?,
        cqe_size: 64 << input.within(cqc::CQE_SZ, 0..=1)?,
    };
    if shape.entries == 1 {
        return Err(Error::unsupported("a CQ of one CQE").into());
    }
    check_uar(context, input, cqc::UAR_PAGE)?;
    let vector = input.get(cqc::C_EQN).checked_sub(FIRST_EQ);
    let vector = vector.filter(|&vector| vector < context.limits().completion_vectors);
    let spec = CqSpec {
        token: Token::default(),
        capacity: shape.entries.min(context.limits().max_cqe),
        channel: None,
        vector: vector.ok_or_else(|| Refusal::missing(input, cqc::C_EQN, "EQ"))?,
        timestamps: true,
        ignore_overrun: input.has(cqc::OI),
    };
    let mut placer = Placer::new(input);
    let ring = placer.ring(context, [cqc::CQ_UMEM_ID, cqc::CQ_UMEM_OFFSET], shape.bytes(), true)?;
    let record = placer.record(context, [cqc::DBR_UMEM_ID, cqc::DBR_ADDR])?;
    let mut ring = CompletionRing::new(CqRing::new(&ring, shape)?, &record, spec.ignore_overrun)?;
    ring.is_resizable = false;
    let handle = context.create_cq(owner, spec, ring)?;
    Ok(placer.finish(Kind::Cq, handle, cq_number(handle)))
}

/// An RMP is a shared receive queue. Its WQEs have a header even if it is cyclic, and so no list.
fn create_rmp(context: &mut Context<'_>, input: Input<'_>, owner: u32) -> Result<Object, Refusal> {
    input.lacks(&[rmpc::BASIC_CYCLIC_RCV_WQE])?;
    input.unmodelled(&[wq::LWM, wq::WQ_SIGNATURE])?;
    input.within(rmpc::STATE, RMP_READY..=RMP_READY)?;
    let segment = SEGMENT.ilog2();
    let is_cyclic = input.within(wq::WQ_TYPE, 0..=1)? == 1;
    let shape = RecvShape {
        entries: 1 << input.within(wq::LOG_WQ_SZ, 0..=MAX_RING.ilog2())?,
        shift: input.within(wq::LOG_WQ_STRIDE, segment + 1..=MAX_RECV_WQE.ilog2())? - segment,
        header: 1,
    };
    let mut placer = Placer::new(input);
    let ring = placer.ring(context, [wq::WQ_UMEM_ID, wq::WQ_UMEM_OFFSET], shape.bytes(), false)?;
    let record = placer.record(context, [wq::DBR_UMEM_ID, wq::DBR_ADDR])?;
    let (pd, max_wr, max_sge) = (pd(input, wq::PD)?, shape.entries, shape.max_sge());
    let spec = SrqSpec { token: Token::default(), pd, max_wr, max_sge, xrc: None };
    let handle = context.create_srq(owner, spec, |hardware, handle| {
        let parts = SrqContext { ring: RecvRing::new(&ring, shape)?, record, index: None };
        let (mut ring, view) = SharedRing::new(parts, NullRegion::new(hardware, pd), handle)?;
        ring.is_cyclic = is_cyclic;
        hardware.srqs.insert(handle, view);
        Ok(Box::new(ring))
    })?;
    Ok(placer.finish(Kind::Rmp, handle, srq_number(handle)))
}

fn create_qp(context: &mut Context<'_>, input: Input<'_>, owner: u32) -> Result<Object, Refusal> {
    input.lacks(&[qp::ECE, qpc::OFFLOAD_TYPE, qpc::SEND_DBR_MODE, qpc::RDMA_WR_DISABLED])?;
    input.lacks(&[qpc::LOG_NUM_DCI_STREAM_CHANNELS])?;
    check_uar(context, input, qpc::UAR_PAGE)?;
    let (recv, srq) = receives(context, input)?;
    let (send_cq, recv_cq) = (cq(context, input, qpc::CQN_SND)?, cq(context, input, qpc::CQN_RCV)?);
    let most = MAX_RING.ilog2();
    let blocks = u32::from(!input.has(qpc::NO_SQ)) << input.within(qpc::LOG_SQ_SIZE, 0..=most)?;
    let capacities = QpCapacities {
        max_send_wr: blocks,
        max_recv_wr: recv.entries,
        max_send_sge: context.limits().max_sge,
        max_recv_sge: recv.max_sge(),
        max_inline_data: COPIED_INLINE,
    };
    let (pd, block_own_multicast) = (Some(pd(input, qpc::PD)?), input.has(qpc::BLOCK_LB_MC));
    let spec = QpSpec { pd, capacities, block_own_multicast, ..QpSpec::new(service(input)?) };
    let mut placer = Placer::new(input);
    let rings = place_rings(context, &mut placer, spec.kind, recv, blocks)?;
    let queues = QpQueues { send_cq, recv_cq, srq };
    let (handle, number) = context.create_qp(owner, spec, queues, |hardware, spec, number| {
        WorkRings::new(hardware, rings, spec, number, None)
    })?;
    Ok(placer.finish(Kind::Qp, handle, number.0))
}

fn service(input: Input<'_>) -> Result<QpType> {
    let service = input.byte(qpc::ST);
    let known = SERVICES.iter().find(|known| known.0 == service);
    known.map(|&(_, kind)| kind).ok_or_else(|| match service {
        XRC => Error::unsupported("XRC through DEVX"),
        _ => Error::invalid(format!("st is {service}, which is no service of a program's")),
    })
}

/// The shape of a QP's own receive ring, which may be empty, and the handle of its RMP.
fn receives(context: &Context<'_>, input: Input<'_>) -> Result<(RecvShape, Option<u32>), Refusal> {
    let header = input.get(qpc::WQ_SIGNATURE);
    match input.byte(qpc::RQ_TYPE) {
        rq_type::OWN => {
            let entries = 1 << input.within(qpc::LOG_RQ_SIZE, 0..=MAX_RING.ilog2())?;
            let most = MAX_RECV_WQE.ilog2() - SEGMENT.ilog2();
            let shift = input.within(qpc::LOG_RQ_STRIDE, header..=most)?;
            Ok((RecvShape { entries, shift, header }, None))
        }
        rq_type::SHARED => {
            Ok((RecvShape::default(), Some(rmp(context, input, qpc::SRQN_RMPN_XRQN)?)))
        }
        rq_type::NONE => Ok((RecvShape::default(), None)),
        other => Err(Error::invalid(format!("rq_type cannot be {other}")).into()),
    }
}

/// The receive ring comes first, and the send ring starts at the next block.
fn place_rings(
    context: &Context<'_>,
    placer: &mut Placer<'_>,
    kind: QpType,
    recv: RecvShape,
    blocks: u32,
) -> Result<QpContext, Refusal> {
    let (input, send_start) = (placer.input, recv.bytes().next_multiple_of(BLOCK));
    let length = send_start + blocks as usize * BLOCK;
    let memory = placer.ring(context, [qp::WQ_UMEM_ID, qp::WQ_UMEM_OFFSET], length, false)?;
    let responses = input.get(qpc::CS_REQ);
    ensure!(matches!(responses, 0 | 0x11 | 0x22), "cs_req cannot be {responses:#x}");
    Ok(QpContext {
        send: (blocks != 0).then(|| SendRing::new(&memory, send_start, blocks)).transpose()?,
        recv: (recv.entries != 0).then(|| RecvRing::new(&memory, recv)).transpose()?,
        record: placer.record(context, [qpc::DBR_UMEM_ID, qpc::DBR_ADDR])?,
        index: index(context, input, qpc::USER_INDEX),
        signed: input.has(qpc::WQ_SIGNATURE),
        scatters_receives: input.within(qpc::CS_RES, 0..=2)? != 0 && kind.is_connected(),
        scatters_responses: responses != 0 && kind == QpType::Rc,
    })
}

/// What CQEs are to carry, if they are of version 1.
pub fn index(context: &Context<'_>, input: Input<'_>, field: Field) -> Option<u32> {
    (context.hardware().context.cqe_version != 0).then(|| input.get(field))
}

/// The software NIC checks that it exists.
pub fn pd(input: Input<'_>, field: Field) -> Result<PdId, Refusal> {
    input.get(field).checked_sub(1).map(PdId).ok_or_else(|| Refusal::missing(input, field, "PD"))
}

pub fn cq(context: &Context<'_>, input: Input<'_>, field: Field) -> Result<u32, Refusal> {
    let handle = input.get(field).checked_sub(cq_number(0));
    let handle = handle.filter(|&handle| context.has(Queue::Completion(handle)));
    handle.ok_or_else(|| Refusal::missing(input, field, "CQ"))
}

pub fn rmp(context: &Context<'_>, input: Input<'_>, field: Field) -> Result<u32, Refusal> {
    let handle = input.get(field).checked_sub(srq_number(0));
    let handle = handle.filter(|&handle| context.has(Queue::SharedRecv(handle)));
    handle.ok_or_else(|| Refusal::missing(input, field, "RMP or SRQ"))
}

fn check_uar(context: &Context<'_>, input: Input<'_>, field: Field) -> Result<(), Refusal> {
    let exists = context.hardware().uars.has(input.get(field));
    exists.then_some(()).ok_or_else(|| Refusal::missing(input, field, "UAR"))
}
