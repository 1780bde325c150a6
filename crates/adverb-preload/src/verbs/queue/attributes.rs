//! Setting and reading a queue pair's attributes.

use adverb_abi::verbs::*;
use adverb_verbs::{
    Access, Error, Mtu, Psn, QKey, QpAttributes, QpCapacities, QpMask, QpNumber, QpState, QpType,
    Result, ensure,
};

use super::Qp;
use crate::edge::{Errno, Handle, Out};
use crate::verbs::{ah_attr_from_c, ah_attr_to_c, enumerated};

entry! {
    fn ibv_modify_qp_rate_limit(qp: Handle<Qp>, attr: &ibv_qp_rate_limit_attr) -> Errno {
        if qp.context.device.attributes()?.rate_limits.is_none() {
            return Err(Error::unsupported("rate limits"));
        }
        ensure!(attr.comp_mask == 0, "comp_mask must be 0");
        ensure!(attr.max_burst_sz == 0 && attr.typical_pkt_sz == 0, "the device cannot shape bursts");
        let attributes = QpAttributes { rate_limit: attr.rate_limit, ..QpAttributes::default() };
        qp.inner.modify(&attributes, QpMask::RATE_LIMIT).map_err(|error| qp.blame(error))
    }

    fn ibv_modify_qp(qp: Handle<Qp>, attr: &ibv_qp_attr, attr_mask: u32) -> Errno {
        let mask = QpMask::from_bits_retain(attr_mask);
        let attributes = qp_attr_from_c(attr, mask)?;
        let stops = mask == QpMask::STATE && matches!(attributes.state, QpState::Error | QpState::Reset);
        let modify = move || {
            qp.inner.modify(&attributes, mask).map_err(|error| qp.blame(error))?;
            note_state(&qp, attributes.state, mask);
            if qp.kind == QpType::Dct {
                // SAFETY: the program expects a DCT to get its number in this call.
                unsafe { (*qp.c.as_ptr()).qp_base.qp_num = qp.inner.number().0 };
            }
            Ok(())
        };
        if stops { crate::edge::tear_down("ibv_modify_qp", modify) } else { modify() }
    }

    /// The mask is only a hint, so it reports every attribute. Only a DCT minds what it names.
    fn ibv_query_qp(
        qp: Handle<Qp>,
        attr: Out<ibv_qp_attr>,
        attr_mask: u32,
        init_attr: Option<Out<ibv_qp_init_attr>>,
    ) -> Errno {
        let lacking = QpMask::from_bits_retain(attr_mask) - QpMask::OF_DCT;
        ensure!(qp.kind != QpType::Dct || lacking.is_empty(), "a DCT has no {lacking}");
        let (attributes, cap) = (qp.inner.query()?, capacities_to_c(qp.inner.capacities()));
        note_state(&qp, attributes.state, QpMask::from_bits_retain(attr_mask));
        attr.write(ibv_qp_attr { cap, ..qp_attr_to_c(&attributes) });
        if let Some(init_attr) = init_attr {
            // SAFETY: the program does not change these fields during a call.
            let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = unsafe { *qp.as_ptr() };
            let sq_sig_all = qp.signal_all.into();
            init_attr.write(ibv_qp_init_attr {
                qp_context,
                send_cq,
                recv_cq,
                srq,
                cap,
                qp_type,
                sq_sig_all,
            });
        }
        Ok(())
    }
}

/// The field `state` holds the last state that the program set or asked for.
fn note_state(qp: &Qp, state: QpState, mask: QpMask) {
    if mask.contains(QpMask::STATE) {
        // SAFETY: the program expects such a call to change the field.
        unsafe { (*qp.c.as_ptr()).qp_base.state = state as u32 };
    }
}

/// Fields outside `mask` may hold anything, so none of them is judged.
fn qp_attr_from_c(attr: &ibv_qp_attr, mask: QpMask) -> Result<QpAttributes> {
    let mut attributes = QpAttributes {
        notify_drained: attr.en_sqd_async_notify != 0,
        access: Access::from_bits_retain(attr.qp_access_flags),
        pkey_index: attr.pkey_index,
        port: attr.port_num,
        qkey: QKey(attr.qkey),
        peer: QpNumber(attr.dest_qp_num),
        send_psn: Psn(attr.sq_psn),
        recv_psn: Psn(attr.rq_psn),
        timeout: attr.timeout,
        retry_count: attr.retry_cnt,
        rnr_retry: attr.rnr_retry,
        min_rnr_timer: attr.min_rnr_timer,
        initiator_depth: attr.max_rd_atomic,
        responder_resources: attr.max_dest_rd_atomic,
        rate_limit: attr.rate_limit,
        ..Default::default()
    };
    if mask.contains(QpMask::STATE) {
        attributes.state = enumerated(QpState::from_raw, attr.qp_state, "qp_state")?;
    }
    if mask.contains(QpMask::CUR_STATE) {
        attributes.current_state =
            enumerated(QpState::from_raw, attr.cur_qp_state, "cur_qp_state")?;
    }
    if mask.contains(QpMask::PATH_MTU) {
        attributes.path_mtu = enumerated(Mtu::from_raw, attr.path_mtu, "path_mtu, an IBV_MTU_*,")?;
    }
    if mask.contains(QpMask::AV) {
        attributes.path = ah_attr_from_c(&attr.ah_attr);
    }
    Ok(attributes)
}

/// The attributes, without the capacities, for the program to read.
pub(crate) fn qp_attr_to_c(attributes: &QpAttributes) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: attributes.state as u32,
        cur_qp_state: attributes.state as u32,
        path_mtu: attributes.path_mtu as u32,
        qkey: attributes.qkey.0,
        rq_psn: attributes.recv_psn.0,
        sq_psn: attributes.send_psn.0,
        dest_qp_num: attributes.peer.0,
        qp_access_flags: attributes.access.bits(),
        ah_attr: ah_attr_to_c(&attributes.path),
        pkey_index: attributes.pkey_index,
        en_sqd_async_notify: attributes.notify_drained.into(),
        sq_draining: attributes.draining.into(),
        max_rd_atomic: attributes.initiator_depth,
        max_dest_rd_atomic: attributes.responder_resources,
        min_rnr_timer: attributes.min_rnr_timer,
        port_num: attributes.port,
        timeout: attributes.timeout,
        retry_cnt: attributes.retry_count,
        rnr_retry: attributes.rnr_retry,
        rate_limit: attributes.rate_limit,
        ..Default::default()
    }
}

pub(super) fn capacities_from_c(cap: ibv_qp_cap) -> QpCapacities {
    let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = cap;
    QpCapacities { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
}

pub(crate) fn capacities_to_c(granted: QpCapacities) -> ibv_qp_cap {
    let QpCapacities { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
        granted;
    ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
}
