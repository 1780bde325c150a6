//! The command that creates a DCT, which is ready at once.

use adverb_uverbs::Queue;
use adverb_verbs::{
    Access, AddressVector, DcKey, GlobalRoute, Mtu, QpAttributes, QpMask, QpSpec, QpState, QpType,
    Result, Transition, ensure,
};

use super::fields::dctc;
use super::mailbox::{Input, Refusal};
use super::queues::{cq, index, pd, rmp};
use super::states::has_atomics;
use super::{Context, Kind, Object};
use crate::mlx5::model::pair::{DctContext, WorkRings};
use crate::model::QpQueues;

/// The one value of `cs_res` that scatters: for messages of up to 64 bytes.
const SCATTERS: u32 = 2;

pub fn create(context: &mut Context<'_>, input: Input<'_>, owner: u32) -> Result<Object, Refusal> {
    input.lacks(&[dctc::OFFLOAD_TYPE, dctc::DP_ORDERING_1, dctc::DP_ORDERING_FORCE])?;
    let (attributes, scatter) = (decode(context, input)?, input.get(dctc::CS_RES));
    ensure!(matches!(scatter, 0 | SCATTERS), "cs_res is {scatter}, but must be 0 or {SCATTERS}");
    let rings =
        DctContext { index: index(context, input, dctc::USER_INDEX), scatters: scatter != 0 };
    let (cq, srq) = (cq(context, input, dctc::CQN)?, Some(rmp(context, input, dctc::SRQN_XRQN)?));
    let (pd, dc_key) =
        (Some(pd(input, dctc::PD)?), DcKey::from_value(input.wide(dctc::DC_ACCESS_KEY)));
    let spec = QpSpec { pd, dc_key, ..QpSpec::new(QpType::Dct) };
    let queues = QpQueues { send_cq: cq, recv_cq: cq, srq };
    let (queue, number) = context
        .create_qp(owner, spec, queues, |_, _, number| Ok(WorkRings::of_dct(&rings, number)))?;
    start(context, queue, attributes).inspect_err(|_| drop(context.destroy(Queue::Send(queue))))?;
    Ok(Object { kind: Kind::Dct, queue, number: number.0, _umems: Vec::new() })
}

/// Takes the software NIC's DCT through the states that verbs give it.
fn start(context: &mut Context<'_>, queue: u32, attributes: QpAttributes) -> Result<()> {
    for (from, state) in [(QpState::Reset, QpState::Init), (QpState::Init, QpState::Rtr)] {
        let mask = Transition::between(QpType::Dct, from, state)
            .map_or_else(QpMask::empty, |it| it.required);
        context.modify_qp(queue, QpAttributes { state, ..attributes }, mask | QpMask::STATE)?;
    }
    Ok(())
}

fn decode(context: &Context<'_>, input: Input<'_>) -> Result<QpAttributes> {
    let mut access = Access::empty();
    access.set(Access::REMOTE_READ, input.has(dctc::RRE));
    access.set(Access::REMOTE_WRITE, input.has(dctc::RWE));
    access
        .set(Access::REMOTE_ATOMIC, has_atomics(input, dctc::ATOMIC_MODE)? && input.has(dctc::RAE));
    let port = input.within(dctc::PORT, 1..=context.limits().ports.into())? as u8;
    let route = GlobalRoute {
        source_index: input.byte(dctc::MY_ADDR_INDEX),
        flow_label: input.get(dctc::FLOW_LABEL),
        hop_limit: input.byte(dctc::HOP_LIMIT),
        traffic_class: input.byte(dctc::TCLASS),
        ..GlobalRoute::default()
    };
    let global = context.hardware().is_ethernet.then_some(route);
    Ok(QpAttributes {
        access,
        port,
        pkey_index: input.get(dctc::PKEY_INDEX) as u16,
        path: AddressVector { port, global, ..AddressVector::default() },
        path_mtu: Mtu::from_raw(input.within(dctc::MTU, 1..=Mtu::Mtu4096 as u32)?)
            .unwrap_or_default(),
        min_rnr_timer: input.byte(dctc::MIN_RNR_NAK),
        ..QpAttributes::default()
    })
}
