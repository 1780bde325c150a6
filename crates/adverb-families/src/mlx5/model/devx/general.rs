//! The commands that are about no object: what the device can do, and the state of a port.

use adverb_uverbs::dma::page_size;
use adverb_verbs::ensure;

use super::fields::{atomic_caps, hca_cap, header, vport};
use super::mailbox::{Input, Output, Refusal};
use super::umem::MAX_UMEMS;
use super::{Command, Context, HEADER};
use crate::mlx5::model::chip;

type Run = fn(&Context<'_>, Input<'_>, &mut Output<'_>) -> Result<(), Refusal>;

/// The answer to QUERY_LAG is all zeros, since the ports are not bonded.
pub const COMMANDS: [Command<Run>; 4] = [
    Command::new(0x100, "QUERY_HCA_CAP", HEADER, query_capabilities),
    Command::new(0x762, "QUERY_HCA_VPORT_CONTEXT", HEADER, query_port),
    Command::new(0x80d, "NOP", HEADER, |_, _, _| Ok(())),
    Command::new(0x842, "QUERY_LAG", HEADER, |_, _, _| Ok(())),
];

/// The longest message has 2 to the power of this many bytes.
pub const LOG_MAX_MESSAGE: u32 = 30;
/// The pages of capabilities that have any bit set.
const GENERAL: u32 = 0;
const ATOMIC: u32 = 3;

/// The lowest bit of `op_mod` chooses between the present values and the greatest, which are alike.
fn query_capabilities(
    context: &Context<'_>,
    input: Input<'_>,
    output: &mut Output<'_>,
) -> Result<(), Refusal> {
    input.lacks(&[header::OTHER_FUNCTION])?;
    match input.get(header::OP_MOD) >> 1 {
        GENERAL => {
            describe_features(context, output);
            describe_limits(context, output);
        }
        ATOMIC => describe_atomics(context, output),
        _ => {}
    }
    Ok(())
}

/// Only what works through DEVX is set, although verbs may offer more.
fn describe_features(context: &Context<'_>, output: &mut Output<'_>) {
    use hca_cap::*;
    let hardware = context.hardware();
    for field in [RC, UC, UD, ATOMIC, CQ_OI, COMPACT_ADDRESS_VECTOR, LOG_MAX_UCTX] {
        output.set(field, true);
    }
    output
        .set(UMR_MODIFY_ENTITY_SIZE_DISABLED, true)
        .set(UMR_MODIFY_ATOMIC_DISABLED, true)
        .set(DCT, hardware.has_dc)
        .set(PORT_TYPE, hardware.is_ethernet)
        .set(ROCE, hardware.is_ethernet)
        .set(BF, hardware.chip.has_blue_flame)
        .set(CQE_VERSION, hardware.context.cqe_version);
}

fn describe_limits(context: &Context<'_>, output: &mut Output<'_>) {
    use hca_cap::*;
    let (device, dc) = (context.limits(), u32::from(context.hardware().has_dc));
    for (field, most) in [
        (LOG_MAX_QP, device.max_qp),
        (LOG_MAX_QP_SZ, chip::MAX_RING),
        (LOG_MAX_SRQ, device.max_srq),
        (LOG_MAX_RMP, device.max_srq),
        (LOG_MAX_SRQ_SZ, chip::MAX_RING),
        (LOG_MAX_WQ_SZ, chip::MAX_RING),
        (LOG_MAX_CQ, device.max_cq),
        (LOG_MAX_CQ_SZ, chip::MAX_CQ_RING),
        (LOG_MAX_MKEY, device.max_region),
        (LOG_MAX_PD, device.max_pd),
        (LOG_MAX_UMEM, MAX_UMEMS),
        (LOG_MAX_RA_REQ_QP, device.max_initiator_depth),
        (LOG_MAX_RA_RES_QP, device.max_responder_resources),
        (LOG_MAX_RA_REQ_DC, dc * device.max_initiator_depth),
        (LOG_MAX_RA_RES_DC, dc * device.max_responder_resources),
        (LOG_BF_REG_SIZE, chip::REGISTER_SIZE),
        (LOG_PG_SZ, page_size() as u32),
    ] {
        output.set(field, most.checked_ilog2().unwrap_or(0));
    }
    output
        .set(LOG_MAX_MSG, LOG_MAX_MESSAGE)
        .set(NUM_PORTS, device.ports)
        .set(MAX_WQE_SZ_SQ, chip::MAX_SEND_WQE)
        .set(MAX_WQE_SZ_RQ, chip::MAX_RECV_WQE)
        .set(MAX_WQE_SZ_SQ_DC, dc * chip::MAX_SEND_WQE)
        .set(DEVICE_FREQUENCY_KHZ, device.clock_khz)
        .set(DEVICE_FREQUENCY_MHZ, device.clock_khz / 1000);
}

/// There are compare-and-swap and fetch-and-add, of 8 bytes, whose responses are in the host's order.
fn describe_atomics(context: &Context<'_>, output: &mut Output<'_>) {
    use atomic_caps::*;
    output
        .set(ATOMIC_REQ_8B_ENDIANNESS_MODE, true)
        .set(SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1, true)
        .set(ATOMIC_OPERATIONS, 0b11u8)
        .set(ATOMIC_SIZE_QP, 8u8)
        .set(ATOMIC_SIZE_DC, 8 * u8::from(context.hardware().has_dc));
}

/// A device of one port takes zero for that.
fn query_port(
    context: &Context<'_>,
    input: Input<'_>,
    output: &mut Output<'_>,
) -> Result<(), Refusal> {
    use vport::*;
    input.lacks(&[header::OTHER_FUNCTION])?;
    ensure!(!context.hardware().is_ethernet, "it is only for InfiniBand");
    let limits = context.limits();
    let number = input.within(header::PORT_NUM, (limits.ports > 1).into()..=limits.ports.into())?;
    let number = number.max(1) as u8;
    let port = context.device().port(number)?;
    let gid = context.device().gid(number, 0)?.map(|entry| entry.gid).unwrap_or_default();
    output
        .set(GRH_REQUIRED, port.requires_global_route)
        .set(PORT_PHYSICAL_STATE, port.physical_state)
        .set(PORT_STATE, port.state as u8)
        .set(VPORT_STATE, port.state as u8)
        .set(SYSTEM_IMAGE_GUID, limits.system_guid)
        .set(NODE_GUID, limits.guid)
        .set(PORT_GUID, u128::from_be_bytes(gid.0) as u64)
        .set(CAP_MASK1, port.capabilities)
        .set(LID, port.lid.0)
        .set(SM_LID, port.sm_lid.0)
        .set(QKEY_VIOLATION_COUNTER, port.qkey_violations.min(u16::MAX.into()));
    Ok(())
}
