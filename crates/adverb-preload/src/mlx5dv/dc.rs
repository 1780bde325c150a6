//! The dynamically connected transport, in `mlx5dv_create_qp` and in the builder.

use adverb_abi::mlx5dv::*;
use adverb_abi::verbs::*;
use adverb_verbs::{DcKey, Destination, Error, QpNumber, QpType, Result, ensure};

use super::DirectBuilder;
use crate::edge::Handle;
use crate::verbs::{Ah, stage_destination};

/// The bits of `mlx5dv_qp_init_attr.comp_mask` that [`end`] reads.
pub const MASKS: u64 = MLX5DV_QP_INIT_ATTR_MASK_DC | MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS;

/// Which end of DC a program asks for, if it asks for either, and the key of a DCT.
///
/// # Safety
///
/// `own` must be null, or have the fields that its mask names.
pub unsafe fn end(
    common: &ibv_qp_init_attr_ex,
    own: *const mlx5dv_qp_init_attr,
) -> Result<Option<(QpType, DcKey)>> {
    // SAFETY: the caller's promise.
    let mask = if own.is_null() { 0 } else { unsafe { (&raw const (*own).comp_mask).read() } };
    let is_dc = mask & MLX5DV_QP_INIT_ATTR_MASK_DC != 0;
    ensure!(
        is_dc == (common.qp_type == IBV_QPT_DRIVER),
        "IBV_QPT_DRIVER and MLX5DV_QP_INIT_ATTR_MASK_DC need each other"
    );
    if !is_dc {
        return Ok(None);
    }
    ensure!(mask & MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS == 0, "the device has no DCI streams");
    // SAFETY: the caller's promise.
    let dc = unsafe { (&raw const (*own).dc_init_attr).read() };
    match dc.dc_type {
        MLX5DV_DCTYPE_DCI => Ok(Some((QpType::Dci, DcKey::default()))),
        MLX5DV_DCTYPE_DCT => {
            ensure!(
                common.comp_mask == IBV_QP_INIT_ATTR_PD
                    && mask & MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS == 0,
                "a DCT sends nothing, so its comp_mask is IBV_QP_INIT_ATTR_PD, with no send_ops_flags"
            );
            Ok(Some((QpType::Dct, DcKey::from_value(dc.dct_access_key))))
        }
        other => Err(Error::invalid(format!("dc_type cannot be {other}"))),
    }
}

entry! {
    fast fn mlx5dv_wr_set_dc_addr(mqp: *const mlx5dv_qp_ex, ah: Option<Handle<Ah>>, remote_dctn: u32, remote_dc_key: u64) {
        // SAFETY: the program passes the builder of a live queue pair.
        unsafe { set_address(mqp, ah, remote_dctn, remote_dc_key) }
    }

    /// A DCI here has one stream, in which all its requests go.
    fast fn mlx5dv_wr_set_dc_addr_stream(
        mqp: *const mlx5dv_qp_ex,
        ah: Option<Handle<Ah>>,
        remote_dctn: u32,
        remote_dc_key: u64,
        _stream_id: u16,
    ) {
        // SAFETY: as above.
        unsafe { set_address(mqp, ah, remote_dctn, remote_dc_key) }
    }
}

/// With no address handle the request has no destination, so the device refuses it.
///
/// # Safety
///
/// `builder` must be null, or that of a live queue pair.
unsafe fn set_address(
    builder: *const mlx5dv_qp_ex,
    ah: Option<Handle<Ah>>,
    dct: u32,
    key: u64,
) -> Result<()> {
    let (dct, key) = (QpNumber(dct), DcKey::from_value(key));
    // SAFETY: the caller's promise.
    match (unsafe { DirectBuilder::qp_of(builder) }, ah) {
        (Some(qp), Some(ah)) => stage_destination(qp, Destination::Dynamic { ah: ah.id, dct, key }),
        _ => Ok(()),
    }
}
