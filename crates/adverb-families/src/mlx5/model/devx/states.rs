//! The commands that take a QP from state to state, and the one that reads it.

use adverb_verbs::{
    Access, AddressVector, Error, Gid, GlobalRoute, Lid, Mtu, Psn, QKey, QpAttributes, QpMask,
    QpNumber, QpState, QpType, Result, Transition, ensure,
};

use super::fields::{ads, qp, qpc};
use super::general::LOG_MAX_MESSAGE;
use super::mailbox::{Field, Input, Output, Refusal, Status};
use super::queues::{QP_INPUT, SERVICES, rq_type};
use super::{Command, Context, HEADER};
use crate::mlx5::layouts::{rate_code, static_rate};
use crate::mlx5::model::{cq_number, pd_number, srq_number};
use crate::model::OwnQp;

/// The state that a command starts from, unless any will do, and the one that it leads to.
type Step = (Option<QpState>, QpState);
type Query = fn(&mut Context<'_>, u32, &mut Output<'_>) -> Result<(), Refusal>;

pub const TRANSITIONS: [Command<Step>; 8] = {
    use QpState::*;
    [
        Command::new(0x502, "RST2INIT_QP", QP_INPUT, (Some(Reset), Init)),
        Command::new(0x503, "INIT2RTR_QP", QP_INPUT, (Some(Init), Rtr)),
        Command::new(0x504, "RTR2RTS_QP", QP_INPUT, (Some(Rtr), Rts)),
        Command::new(0x505, "RTS2RTS_QP", QP_INPUT, (Some(Rts), Rts)),
        Command::new(0x506, "SQERR2RTS_QP", QP_INPUT, (Some(Sqe), Rts)),
        Command::new(0x507, "2ERR_QP", HEADER, (None, Error)),
        Command::new(0x50a, "2RST_QP", HEADER, (None, Reset)),
        Command::new(0x50e, "INIT2INIT_QP", QP_INPUT, (Some(Init), Init)),
    ]
};
pub const QUERIES: [Command<Query>; 1] = [Command::new(0x50b, "QUERY_QP", HEADER, query)];

/// Each right of a peer: its bit in `opt_param_mask`, and its field.
const RIGHTS: [(u32, Field, Access); 3] = [
    (1 << 1, qpc::RRE, Access::REMOTE_READ),
    (1 << 2, qpc::RAE, Access::REMOTE_ATOMIC),
    (1 << 3, qpc::RWE, Access::REMOTE_WRITE),
];
/// The other bits of `opt_param_mask`. Those for migration, bonding and counters change nothing.
const OPTIONS: [(u32, QpMask); 7] = [
    (1 << 4, QpMask::PKEY_INDEX),
    (1 << 5, QpMask::QKEY),
    (1 << 6, QpMask::MIN_RNR_TIMER),
    (1 << 10, QpMask::empty()),
    (1 << 15, QpMask::empty()),
    (1 << 16, QpMask::PORT),
    (1 << 25, QpMask::empty()),
];
/// The greatest `atomic_mode`, which is for operands of up to 8 bytes. Zero is for none.
const MAX_ATOMIC_MODE: u32 = 3;
const MIGRATED: u8 = 3;

/// The number of a QP that verbs have made, if it is of a type that DEVX has.
pub fn verbs_qp(context: &mut Context<'_>, handle: u32) -> Result<QpNumber> {
    let OwnQp { number, spec, .. } = context.qp(handle)?;
    match SERVICES.iter().any(|&(_, kind)| kind == spec.kind) {
        true => Ok(number),
        false => Err(Error::unsupported(&format!("DEVX on {}", spec.kind))),
    }
}

pub fn modify(
    context: &mut Context<'_>,
    handle: u32,
    input: Input<'_>,
    (from, to): Step,
) -> Result<(), Refusal> {
    let OwnQp { spec, attributes: old, .. } = context.qp(handle)?;
    let Some(from) = from else { return Ok(stop(context, handle, spec.kind, old.state, to)?) };
    let transition = Transition::between(spec.kind, from, to).filter(|_| old.state == from);
    let transition = transition.ok_or_else(|| {
        Refusal::Firmware(Status::BadQpState, format!("the QP is in {}", old.state))
    })?;
    input.lacks(&[qp::ECE, qpc::DP_ORDERING_0, qpc::DP_ORDERING_1, qpc::DP_ORDERING_FORCE])?;
    let mask = transition.required | options(input, transition, spec.kind)?;
    let mut new = QpAttributes { state: to, ..decode(context, input, mask)? };
    new.access = rights(input, old.access, transition.required.contains(QpMask::ACCESS_FLAGS))?;
    Ok(context.modify_qp(handle, new, mask | QpMask::STATE)?)
}

/// Goes to ERR or RESET. Unlike the specification, the firmware goes from RESET to ERR too.
fn stop(
    context: &mut Context<'_>,
    handle: u32,
    kind: QpType,
    from: QpState,
    to: QpState,
) -> Result<()> {
    if (from, to) == (QpState::Reset, QpState::Error)
        && let Some(Transition { required, .. }) = Transition::between(kind, from, QpState::Init)
    {
        let init = QpAttributes { state: QpState::Init, port: 1, ..QpAttributes::default() };
        context.modify_qp(handle, init, required | QpMask::STATE)?;
    }
    context.modify_qp(handle, QpAttributes { state: to, ..QpAttributes::default() }, QpMask::STATE)
}

/// The attributes that `opt_param_mask` adds to those which the transition always sets.
fn options(input: Input<'_>, transition: Transition, kind: QpType) -> Result<QpMask> {
    let (mut left, mut mask) = (input.get(qp::OPT_PARAM_MASK), QpMask::empty());
    // A DCI has no responder, and the firmware lets it be given rights all the same.
    let rights = if kind == QpType::Dci { QpMask::empty() } else { QpMask::ACCESS_FLAGS };
    for (bit, attributes) in RIGHTS.map(|(bit, ..)| (bit, rights)).into_iter().chain(OPTIONS) {
        if left & bit != 0 {
            let is_taken = (transition.required | transition.optional).contains(attributes);
            ensure!(is_taken, "on {kind}, it does not take the bit {bit:#x} of opt_param_mask");
            (left, mask) = (left - bit, mask | attributes);
        }
    }
    match left {
        0 => Ok(mask),
        _ => Err(Error::unsupported(&format!("the bits {left:#x} of opt_param_mask"))),
    }
}

/// The `old` rights, with those changed that `opt_param_mask` names, or else `all`.
fn rights(input: Input<'_>, mut old: Access, all: bool) -> Result<Access> {
    let has_atomics = has_atomics(input, qpc::ATOMIC_MODE)?;
    for (bit, field, right) in RIGHTS {
        if all || input.get(qp::OPT_PARAM_MASK) & bit != 0 {
            old.set(right, input.has(field) && (has_atomics || right != Access::REMOTE_ATOMIC));
        }
    }
    Ok(old)
}

/// Whether an `atomic_mode` allows any.
pub fn has_atomics(input: Input<'_>, mode: Field) -> Result<bool> {
    Ok(input.within(mode, 0..=MAX_ATOMIC_MODE)? != 0)
}

/// The attributes in a QP's context. Those that `mask` names are checked.
fn decode(context: &Context<'_>, input: Input<'_>, mask: QpMask) -> Result<QpAttributes> {
    let limits = context.limits();
    for (attribute, field, range) in [
        (QpMask::PORT, ads::VHCA_PORT_NUM, 1..=limits.ports.into()),
        (QpMask::AV, ads::VHCA_PORT_NUM, 1..=limits.ports.into()),
        (QpMask::PATH_MTU, qpc::MTU, 1..=Mtu::Mtu4096 as u32),
        (QpMask::PATH_MTU, qpc::LOG_MSG_MAX, 0..=LOG_MAX_MESSAGE),
        (QpMask::MAX_QP_RD_ATOMIC, qpc::LOG_SRA_MAX, 0..=limits.max_initiator_depth.ilog2()),
        (QpMask::MAX_DEST_RD_ATOMIC, qpc::LOG_RRA_MAX, 0..=limits.max_responder_resources.ilog2()),
    ] {
        mask.contains(attribute).then(|| input.within(field, range)).transpose()?;
    }
    Ok(QpAttributes {
        pkey_index: input.get(ads::PKEY_INDEX) as u16,
        port: input.byte(ads::VHCA_PORT_NUM),
        qkey: QKey(input.get(qpc::Q_KEY)),
        path: decode_path(input, context.hardware().is_ethernet),
        path_mtu: Mtu::from_raw(input.get(qpc::MTU)).unwrap_or_default(),
        peer: QpNumber(input.get(qpc::REMOTE_QPN)),
        send_psn: Psn(input.get(qpc::NEXT_SEND_PSN)),
        recv_psn: Psn(input.get(qpc::NEXT_RCV_PSN)),
        timeout: input.byte(ads::ACK_TIMEOUT),
        retry_count: input.byte(qpc::RETRY_COUNT),
        rnr_retry: input.byte(qpc::RNR_RETRY),
        min_rnr_timer: input.byte(qpc::MIN_RNR_NAK),
        initiator_depth: 1 << input.get(qpc::LOG_SRA_MAX),
        responder_resources: 1 << input.get(qpc::LOG_RRA_MAX),
        ..QpAttributes::default()
    })
}

/// On Ethernet the next hop is known by its GID alone, so its MAC address is not read.
fn decode_path(input: Input<'_>, is_ethernet: bool) -> AddressVector {
    let gid = u128::from(input.wide(ads::RGID_HIGH)) << 64 | u128::from(input.wide(ads::RGID_LOW));
    let route = GlobalRoute {
        destination: Gid(gid.to_be_bytes()),
        source_index: input.byte(ads::SRC_ADDR_INDEX),
        flow_label: input.get(ads::FLOW_LABEL),
        hop_limit: input.byte(ads::HOP_LIMIT),
        traffic_class: if is_ethernet {
            input.byte(ads::DSCP) << 2
        } else {
            input.byte(ads::TCLASS)
        },
    };
    AddressVector {
        port: input.byte(ads::VHCA_PORT_NUM),
        lid: Lid(if is_ethernet { 0 } else { input.get(ads::RLID) as u16 }),
        global: (is_ethernet || input.has(ads::GRH)).then_some(route),
        service_level: input.byte(if is_ethernet { ads::ETH_PRIO } else { ads::SL }),
        source_path_bits: input.byte(ads::MLID),
        static_rate: static_rate(input.byte(ads::STAT_RATE)),
    }
}

fn query(context: &mut Context<'_>, handle: u32, output: &mut Output<'_>) -> Result<(), Refusal> {
    let found = context.qp(handle)?;
    encode_queues(&found, output);
    encode_attributes(&found.attributes, output);
    encode_path(&found.attributes.path, context.hardware().is_ethernet, output);
    Ok(())
}

/// What a QP was created with.
fn encode_queues(OwnQp { spec, queues, .. }: &OwnQp, output: &mut Output<'_>) {
    let service = SERVICES.iter().find(|&&(_, kind)| kind == spec.kind).map_or(0, |it| it.0);
    let (sizes, log) = (spec.capacities, |size: u32| size.checked_ilog2().unwrap_or(0));
    let rq_type = match (queues.srq, sizes.max_recv_wr) {
        (Some(_), _) => rq_type::SHARED,
        (None, 0) => rq_type::NONE,
        (None, _) => rq_type::OWN,
    };
    output
        .set(qpc::ST, service)
        .set(qpc::PD, spec.pd.map_or(0, pd_number))
        .set(qpc::NO_SQ, sizes.max_send_wr == 0)
        .set(qpc::LOG_SQ_SIZE, log(sizes.max_send_wr))
        .set(qpc::LOG_RQ_SIZE, log(sizes.max_recv_wr))
        .set(qpc::LOG_RQ_STRIDE, log(sizes.max_recv_sge.next_power_of_two()))
        .set(qpc::RQ_TYPE, rq_type)
        .set(qpc::SRQN_RMPN_XRQN, queues.srq.map_or(0, srq_number))
        .set(qpc::CQN_SND, cq_number(queues.send_cq))
        .set(qpc::CQN_RCV, cq_number(queues.recv_cq));
}

fn encode_attributes(attributes: &QpAttributes, output: &mut Output<'_>) {
    let state: u8 = match attributes.state {
        QpState::Sqe => 4,
        QpState::Sqd if attributes.draining => 5,
        QpState::Sqd => 7,
        alike => alike as u8,
    };
    for (_, field, right) in RIGHTS {
        output.set(field, attributes.access.contains(right));
    }
    output
        .set(qpc::STATE, state)
        .set(qpc::PM_STATE, MIGRATED)
        .set(qpc::ATOMIC_MODE, attributes.access.contains(Access::REMOTE_ATOMIC))
        .set(qpc::MTU, attributes.path_mtu as u8)
        .set(qpc::LOG_MSG_MAX, LOG_MAX_MESSAGE)
        .set(qpc::REMOTE_QPN, attributes.peer.0)
        .set(qpc::Q_KEY, attributes.qkey.0)
        .set(qpc::NEXT_SEND_PSN, attributes.send_psn.0)
        .set(qpc::NEXT_RCV_PSN, attributes.recv_psn.0)
        .set(qpc::RETRY_COUNT, attributes.retry_count)
        .set(qpc::RNR_RETRY, attributes.rnr_retry)
        .set(qpc::MIN_RNR_NAK, attributes.min_rnr_timer)
        .set(qpc::LOG_SRA_MAX, attributes.initiator_depth.next_power_of_two().ilog2())
        .set(qpc::LOG_RRA_MAX, attributes.responder_resources.next_power_of_two().ilog2())
        .set(ads::PKEY_INDEX, attributes.pkey_index)
        .set(ads::VHCA_PORT_NUM, attributes.port)
        .set(ads::ACK_TIMEOUT, attributes.timeout);
}

fn encode_path(path: &AddressVector, is_ethernet: bool, output: &mut Output<'_>) {
    let route = path.global.unwrap_or_default();
    let gid = u128::from_be_bytes(route.destination.0);
    output
        .set(ads::GRH, path.global.is_some() && !is_ethernet)
        .set(ads::RLID, path.lid.0)
        .set(ads::MLID, path.source_path_bits)
        .set(ads::STAT_RATE, rate_code(path.static_rate))
        .set(if is_ethernet { ads::ETH_PRIO } else { ads::SL }, path.service_level)
        .set(ads::RGID_HIGH, (gid >> 64) as u64)
        .set(ads::RGID_LOW, gid as u64)
        .set(ads::SRC_ADDR_INDEX, route.source_index)
        .set(ads::FLOW_LABEL, route.flow_label)
        .set(ads::HOP_LIMIT, route.hop_limit)
        .set(ads::TCLASS, route.traffic_class)
        .set(ads::DSCP, if is_ethernet { route.traffic_class >> 2 } else { 0 });
}
