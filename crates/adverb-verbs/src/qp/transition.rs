//! The state table: which transitions exist, and which attributes each must and may set.

use crate::{QpMask, QpState, QpType};

/// The attributes that a transition sets, besides the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transition {
    /// Those that it must set.
    pub required: QpMask,
    /// Those that it may.
    pub optional: QpMask,
}

macro_rules! mask {
    ($($bit:ident)|*) => { QpMask::empty()$(.union(QpMask::$bit))* };
}

impl Transition {
    /// The transition of a queue pair of type `kind` between two states, if it exists.
    pub fn between(kind: QpType, from: QpState, to: QpState) -> Option<Self> {
        use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};

        // Each row names the attributes of every transport; a transport takes those that it has.
        let local = mask!(PKEY_INDEX | PORT | QKEY | ACCESS_FLAGS);
        let sending = mask!(CUR_STATE | QKEY | ACCESS_FLAGS | ALT_PATH | PATH_MIG_STATE);
        let retrying = mask!(TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC);
        let responding = mask!(MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER);
        let (required, optional) = match (from, to) {
            _ if kind == QpType::Dct => return Self::of_dct(from, to),
            (Reset, Error) => return None,
            (_, Reset | Error) => (mask!(), mask!()),
            (Reset | Rtr, Rtr) if kind == QpType::Wq => (mask!(), mask!()),
            _ if kind == QpType::Wq => return None,
            _ if kind == QpType::Dci => return Self::of_dci(from, to),
            (Reset, Init) => (local, mask!()),
            (Init, Init) => (mask!(), local),
            (Init, Rtr) => (
                mask!(AV | PATH_MTU | DEST_QPN | RQ_PSN) | responding,
                mask!(ALT_PATH | ACCESS_FLAGS | PKEY_INDEX | QKEY),
            ),
            (Rtr, Rts) => (mask!(SQ_PSN) | retrying, sending | mask!(MIN_RNR_TIMER | RATE_LIMIT)),
            (Rts, Rts) => (mask!(), sending | mask!(MIN_RNR_TIMER | RATE_LIMIT)),
            (Rts, Sqd) => (mask!(), mask!(EN_SQD_ASYNC_NOTIFY)),
            (Sqd, Rts) => (mask!(), sending | mask!(MIN_RNR_TIMER)),
            (Sqd, Sqd) => {
                (mask!(), local | retrying | responding | mask!(AV | ALT_PATH | PATH_MIG_STATE))
            }
            (Sqe, Rts) => (mask!(), mask!(CUR_STATE | QKEY | ACCESS_FLAGS)),
            _ => return None,
        };
        let absent = match kind {
            QpType::Rc | QpType::Dci | QpType::Dct => mask!(QKEY),
            QpType::XrcSend | QpType::XrcRecv => mask!(QKEY) | ignored(kind),
            QpType::Uc => mask!(QKEY | RATE_LIMIT) | retrying | responding,
            QpType::Raw | QpType::Wq => !mask!(CUR_STATE | EN_SQD_ASYNC_NOTIFY | PORT | RATE_LIMIT),
            QpType::Ud | QpType::Srd => {
                !mask!(CUR_STATE | EN_SQD_ASYNC_NOTIFY | PKEY_INDEX | PORT | QKEY | SQ_PSN)
            }
        };
        let extra =
            if (kind, from, to) == (QpType::Srd, Rtr, Rts) { mask!(RNR_RETRY) } else { mask!() };
        Some(Self { required: required - absent, optional: (optional - absent) | extra })
    }

    /// A DCI has no peer, and cannot be drained. Linux has this table in `modify_dci_qp_is_ok`.
    fn of_dci(from: QpState, to: QpState) -> Option<Self> {
        use QpState::{Init, Reset, Rtr, Rts};

        let (required, optional) = match (from, to) {
            (Reset, Init) => (mask!(PKEY_INDEX | PORT), mask!()),
            (Init, Init) => (mask!(STATE), mask!(PKEY_INDEX | PORT)),
            (Init, Rtr) => (mask!(PATH_MTU), mask!(PKEY_INDEX | AV)),
            (Rtr, Rts) => (
                mask!(SQ_PSN | TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC),
                mask!(MIN_RNR_TIMER),
            ),
            (Rts, Rts) => (mask!(STATE), mask!(MIN_RNR_TIMER)),
            _ => return None,
        };
        Some(Self { required, optional })
    }

    /// A DCT goes to RTR, and stays there until it is destroyed (`mlx5_ib_modify_dct`).
    fn of_dct(from: QpState, to: QpState) -> Option<Self> {
        let required = match (from, to) {
            (QpState::Reset, QpState::Init) => mask!(ACCESS_FLAGS | PKEY_INDEX | PORT),
            (QpState::Init, QpState::Rtr) => mask!(MIN_RNR_TIMER | AV | PATH_MTU),
            _ => return None,
        };
        Some(Self { required, optional: mask!() })
    }
}

/// The attributes of the other end of XRC. Linux drops them from a mask, so programs set both ends
/// alike.
pub(super) const fn ignored(kind: QpType) -> QpMask {
    match kind {
        QpType::XrcSend => mask!(MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER),
        QpType::XrcRecv => mask!(RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC),
        _ => mask!(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DeviceAttributes, QpAttributes, Result};
    use QpState::*;

    fn check(kind: QpType, from: QpState, to: QpState, mask: QpMask) -> Result<QpState> {
        let device = DeviceAttributes { ports: 1, max_pkeys: 1, ..Default::default() };
        let attributes = QpAttributes { state: to, port: 1, ..Default::default() };
        attributes.check(mask | QpMask::STATE, kind, from, &device)
    }

    #[test]
    fn required_attributes_match_the_manual() {
        let required = |kind, from, to| Transition::between(kind, from, to).unwrap().required;
        let connect = mask!(AV | PATH_MTU | DEST_QPN | RQ_PSN);
        assert_eq!(required(QpType::Ud, Reset, Init), mask!(PKEY_INDEX | PORT | QKEY));
        assert_eq!(required(QpType::Ud, Init, Rtr), mask!());
        assert_eq!(required(QpType::Raw, Reset, Init), mask!(PORT));
        assert_eq!(required(QpType::Raw, Rtr, Rts), mask!());
        assert_eq!(required(QpType::Uc, Init, Rtr), connect);
        assert_eq!(required(QpType::Uc, Rtr, Rts), mask!(SQ_PSN));
        assert_eq!(required(QpType::XrcSend, Init, Rtr), connect);
        assert_eq!(required(QpType::XrcRecv, Rtr, Rts), mask!(SQ_PSN | TIMEOUT));
        assert_eq!(
            required(QpType::Rc, Init, Rtr),
            connect | mask!(MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER)
        );
    }

    #[test]
    fn a_wrong_mask_is_explained_by_its_bits() {
        let error = check(QpType::Rc, Reset, Init, mask!(PKEY_INDEX | PORT | QKEY)).unwrap_err();
        assert_eq!(
            error.reason(),
            "RESET to INIT on RC needs IBV_QP_ACCESS_FLAGS and does not take IBV_QP_QKEY"
        );
    }

    #[test]
    fn a_skipped_state_is_explained_by_the_possible_ones() {
        let error = check(QpType::Rc, Init, Rts, mask!()).unwrap_err();
        assert_eq!(
            error.reason(),
            "no transition leads from INIT to RTS, only to RESET, INIT, RTR, ERR"
        );
    }

    #[test]
    fn either_end_of_xrc_takes_the_masks_of_rc() {
        for kind in [QpType::XrcSend, QpType::XrcRecv] {
            for (from, to) in [(Init, Rtr), (Rtr, Rts)] {
                let mask = Transition::between(QpType::Rc, from, to).unwrap().required;
                let attributes = QpAttributes {
                    state: to,
                    path: crate::AddressVector { port: 1, ..Default::default() },
                    ..Default::default()
                };
                let device = DeviceAttributes { ports: 1, ..Default::default() };
                assert_eq!(attributes.check(mask | QpMask::STATE, kind, from, &device), Ok(to));
            }
        }
    }
}
