//! The commands of the dynamically connected transport.

use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{DcKey, QpCapacities, QpNumber, QpSpec, QpType, Result, ensure};

use crate::mlx5::abi;

/// The flag that says that a queue pair is a DCI, if it is one.
pub fn dci_flag(spec: &QpSpec) -> Result<u32> {
    if spec.kind != QpType::Dci {
        return Ok(0);
    }
    // The kernel is told only what is granted, so it could not refuse this.
    let QpCapacities { max_recv_wr, max_recv_sge, .. } = spec.capacities;
    ensure!(
        (max_recv_wr, max_recv_sge) == (0, 0),
        "a DCI takes no receives, so max_recv_wr and max_recv_sge must be 0"
    );
    Ok(abi::IS_DCI)
}

/// The driver's request for a DCT that would like to have the flags `scatter`.
pub fn dct_request(
    key: DcKey,
    scatter: u32,
    device: &abi::DeviceDescribed,
) -> Result<abi::CreateQp> {
    ensure!(
        scatter & abi::SCATTERS_RESPONSES == 0,
        "a DCT sends nothing, so it cannot have MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE"
    );
    let flags = abi::IS_DCT | if device.flags & abi::DCTS_SCATTER == 0 { 0 } else { scatter };
    Ok(abi::CreateQp { flags, separate_send_ring: key.value(), ..Default::default() })
}

/// Only the extended command has room for the DCT's number in its answer.
pub fn modify_dct(channel: &dyn Channel, request: &uverbs::ModifyQp) -> Result<QpNumber> {
    let request = uverbs::ModifyQpEx { base: *request, rate_limit: 0, reserved: 0 };
    let (_, abi::DctModified { number, .. }) = channel.call_with(&request, &())?;
    Ok(QpNumber(number))
}
