//! The two ends of DC. The software NIC has the tables of `modify_dci_qp_is_ok` and
//! `mlx5_ib_modify_dct`.

use adverb_uverbs::Call;
use adverb_verbs::{DcKey, Error, QpCapacities, QpMask, QpSpec, QpState, QpType, Result, ensure};

use super::context::Context;
use crate::mlx5::abi;
use crate::mlx5::model::pair::DctContext;

/// `process_vendor_flags`: which end a queue pair of the driver's own type is.
pub fn kind(call: &Call<'_>) -> Result<QpType> {
    let command: abi::CreateQp = super::request(call, 48)?;
    match command.flags & (abi::IS_DCI | abi::IS_DCT) {
        abi::IS_DCI => Ok(QpType::Dci),
        abi::IS_DCT => Ok(QpType::Dct),
        _ => Err(Error::invalid("a QP of the driver's own type must be a DCI or a DCT")),
    }
}

/// `check_qp_attr`. Beyond this, `create_dci` has the rules of any queue pair.
pub fn check_dci(spec: &QpSpec) -> Result<()> {
    let QpCapacities { max_recv_wr, max_recv_sge, .. } = spec.capacities;
    ensure!(
        max_recv_wr == 0 && max_recv_sge == 0,
        "a DCI's max_recv_wr and max_recv_sge must be 0"
    );
    Ok(())
}

/// `process_create_flags`, `check_qp_attr` and `create_dct`. It pins nothing, and reads no size.
pub fn read_dct(context: &Context, spec: &QpSpec, call: &Call<'_>) -> Result<(DcKey, DctContext)> {
    let command: abi::CreateQp = super::request(call, 48)?;
    super::qp::check_flags(command.flags - abi::IS_DCT)?;
    ensure!(!spec.block_own_multicast, "a DCT takes no create_flags");
    ensure!(spec.srq.is_some(), "a DCT needs an SRQ");
    let (index, scatters) = (context.index(command.index)?, command.flags & abi::SCATTERS != 0);
    Ok((DcKey::from_value(command.separate_send_ring), DctContext { index, scatters }))
}

/// `mlx5_ib_modify_dct`: the firmware makes a DCT on its way to RTR, and the answer has its number.
pub fn check_dct_change(from: QpState, call: &Call<'_>) -> Result<()> {
    let has_room = call.driver_response.len() >= size_of::<abi::DctModified>();
    ensure!(from != QpState::Init || has_room, "the driver has no room for the DCT's number");
    Ok(())
}

/// `mlx5_ib_dct_query_qp`.
pub fn check_dct_query(state: QpState, mask: QpMask) -> Result<()> {
    let known = QpMask::STATE
        | QpMask::ACCESS_FLAGS
        | QpMask::PORT
        | QpMask::MIN_RNR_TIMER
        | QpMask::AV
        | QpMask::PATH_MTU
        | QpMask::PKEY_INDEX;
    ensure!(known.contains(mask), "a DCT has no {}", mask - known);
    ensure!(state == QpState::Rtr, "a DCT can be queried only in RTR, and this is in {state}");
    Ok(())
}
