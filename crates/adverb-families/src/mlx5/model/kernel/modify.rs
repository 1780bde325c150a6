//! Modifying and querying queue pairs. The software NIC has the rules of `ib_modify_qp_is_ok`.

use adverb_uverbs::Call;
use adverb_verbs::{Access, Error, QpAttributes, QpMask, QpState, QpType, Result, ensure};

use super::device::check_static_rate;
use crate::mlx5::model::chip::{MAX_RATE, MAX_READS};
use crate::mlx5::{FAMILY, abi};

/// The driver's part, which `mlx5_ib_modify_wq` insists on and `mlx5_ib_modify_qp` does not.
pub fn check_request(kind: QpType, from: QpState, call: &Call<'_>) -> Result<()> {
    if kind == QpType::Dct {
        super::dc::check_dct_change(from, call)?;
    }
    let has_unknown = if kind == QpType::Wq {
        let request: abi::ModifyWq = super::request(call, size_of::<abi::ModifyWq>())?;
        (request.comp_mask, request.reserved) != (0, 0)
    } else {
        let request: abi::ModifyQp = call.driver_request()?;
        // `qp_rl_parse`.
        let shapes_bursts = (request.burst_size, request.packet_size) != (0, 0);
        ensure!(!shapes_bursts, "the device cannot limit the size of a burst");
        (request.comp_mask, request.reserved) != (0, 0)
    };
    if has_unknown { Err(Error::unsupported("these options of a modification")) } else { Ok(()) }
}

/// `mlx5_ib_modify_qp` and `__mlx5_ib_modify_qp`.
pub fn plan(kind: QpType, attributes: &mut QpAttributes, mask: &mut QpMask) -> Result<()> {
    // `validate_rd_atomic`.
    FAMILY.check_reads(attributes, *mask, MAX_READS)?;
    if mask.contains(QpMask::AV) {
        check_static_rate(&attributes.path)?;
    }
    // The table of the firmware's commands has none that leads there.
    let drains = mask.contains(QpMask::STATE) && attributes.state == QpState::Sqd;
    ensure!(!drains, "mlx5 cannot take a QP to SQD");
    if mask.contains(QpMask::RATE_LIMIT) {
        check_rate_limit(kind, attributes.rate_limit)?;
        // A limit may be set in any state.
        mask.remove(QpMask::RATE_LIMIT);
    }
    // The firmware takes logarithms, so a requester may always have one read in flight.
    let round = |depth: u8| depth.checked_next_power_of_two().unwrap_or(depth);
    attributes.initiator_depth = round(attributes.initiator_depth);
    if attributes.responder_resources != 0 {
        attributes.responder_resources = round(attributes.responder_resources);
    }
    Ok(())
}

/// `qp_rate_limit_supported` and `mlx5_rl_is_in_range`.
fn check_rate_limit(kind: QpType, rate: u32) -> Result<()> {
    if kind != QpType::Raw {
        return Err(FAMILY.lacks(format_args!("rate limits on {kind}")));
    }
    FAMILY.at_most("rate_limit", rate, MAX_RATE)
}

/// `query_qp_attr` reads back what the firmware was given. By `set_qpc_atomic_flags`, that allows
/// no reads or atomics for as long as `max_dest_rd_atomic` is zero.
pub fn report(kind: QpType, mask: QpMask, attributes: &mut QpAttributes) -> Result<()> {
    if kind == QpType::Dct {
        attributes.access &= Access::REMOTE;
        return super::dc::check_dct_query(attributes.state, mask);
    }
    attributes.access &=
        if attributes.responder_resources == 0 { Access::REMOTE_WRITE } else { Access::REMOTE };
    attributes.initiator_depth = attributes.initiator_depth.max(1);
    attributes.responder_resources = attributes.responder_resources.max(1);
    Ok(())
}
