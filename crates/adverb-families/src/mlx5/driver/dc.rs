//! The commands of the dynamically connected transport.

use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{QpCapacities, QpNumber, QpSpec, QpType, Result, ensure};

use crate::mlx5::abi;

/// The flag that says which end of DC a queue pair is, if it is either.
pub fn flags(spec: &QpSpec) -> Result<u32> {
    let QpCapacities { max_recv_wr, max_recv_sge, .. } = spec.capacities;
    Ok(match spec.kind {
        QpType::Dct => abi::IS_DCT,
        QpType::Dci => {
            ensure!(
                (max_recv_wr, max_recv_sge) == (0, 0),
                "a DCI takes no receives, so max_recv_wr and max_recv_sge must be 0"
            );
            abi::IS_DCI
        }
        _ => 0,
    })
}

/// The driver's request for a DCT whose CQEs are to carry `index`.
pub fn dct_request(spec: &QpSpec, index: u32) -> Result<abi::CreateQp> {
    let separate_send_ring = spec.dc_key.value();
    Ok(abi::CreateQp { flags: flags(spec)?, index, separate_send_ring, ..Default::default() })
}

/// Only the extended command has room for the DCT's number in its answer.
pub fn modify_dct(channel: &dyn Channel, request: &uverbs::ModifyQp) -> Result<QpNumber> {
    let request = uverbs::ModifyQpEx { base: *request, rate_limit: 0, reserved: 0 };
    let (_, abi::DctModified { number, .. }) = channel.call_with(&request, &())?;
    Ok(QpNumber(number))
}
