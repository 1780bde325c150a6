//! The attributes of a queue pair.

use std::time::Duration;

use bitflags::bitflags;

use super::transition::ignored;
use crate::{
    Access, AddressVector, DeviceAttributes, Error, Mtu, Psn, QKey, QpNumber, QpState, QpType,
    Result, Transition, ensure,
};

bitflags! {
    /// Which [`QpAttributes`] a modification sets.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct QpMask: u32 {
        /// `state`.
        const STATE = 1 << 0;
        /// `current_state`.
        const CUR_STATE = 1 << 1;
        /// `notify_drained`.
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        /// `access`.
        const ACCESS_FLAGS = 1 << 3;
        /// `pkey_index`.
        const PKEY_INDEX = 1 << 4;
        /// `port`.
        const PORT = 1 << 5;
        /// `qkey`.
        const QKEY = 1 << 6;
        /// `path`.
        const AV = 1 << 7;
        /// `path_mtu`.
        const PATH_MTU = 1 << 8;
        /// `timeout`.
        const TIMEOUT = 1 << 9;
        /// `retry_count`.
        const RETRY_CNT = 1 << 10;
        /// `rnr_retry`.
        const RNR_RETRY = 1 << 11;
        /// `recv_psn`.
        const RQ_PSN = 1 << 12;
        /// `initiator_depth`.
        const MAX_QP_RD_ATOMIC = 1 << 13;
        /// An alternate path, which no device here supports.
        const ALT_PATH = 1 << 14;
        /// `min_rnr_timer`.
        const MIN_RNR_TIMER = 1 << 15;
        /// `send_psn`.
        const SQ_PSN = 1 << 16;
        /// `responder_resources`.
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        /// The state of path migration, which no device here supports.
        const PATH_MIG_STATE = 1 << 18;
        /// The capacities, which no transition may change.
        const CAP = 1 << 19;
        /// `peer`.
        const DEST_QPN = 1 << 20;
        /// `rate_limit`.
        const RATE_LIMIT = 1 << 25;
    }
}
display_flags!(QpMask, "IBV_QP_");

impl QpMask {
    /// All that a query of a DCT may ask for.
    pub const OF_DCT: Self = Self::STATE
        .union(Self::ACCESS_FLAGS)
        .union(Self::PKEY_INDEX)
        .union(Self::PORT)
        .union(Self::AV)
        .union(Self::PATH_MTU)
        .union(Self::MIN_RNR_TIMER);
}

/// The attributes of a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpAttributes {
    /// Its state.
    pub state: QpState,
    /// The state that the caller believes it to be in.
    pub current_state: QpState,
    /// Whether draining raises an event.
    pub notify_drained: bool,
    /// Whether it is in SQD with requests still running. Only a query sets this.
    pub draining: bool,
    /// What its peer may do.
    pub access: Access,
    /// Its entry in the P_Key table.
    pub pkey_index: u16,
    /// Its port, counted from 1.
    pub port: u8,
    /// The key that datagrams must present.
    pub qkey: QKey,
    /// The path to its peer.
    pub path: AddressVector,
    /// The MTU of that path.
    pub path_mtu: Mtu,
    /// Its peer.
    pub peer: QpNumber,
    /// The first sequence number that it sends.
    pub send_psn: Psn,
    /// The first sequence number that it expects.
    pub recv_psn: Psn,
    /// How long it waits for an answer; see [`ack_timeout`](Self::ack_timeout).
    pub timeout: u8,
    /// How often it retries when there is no answer.
    pub retry_count: u8,
    /// How often it retries when its peer has no receive; [`RNR_RETRY_FOREVER`] is without end.
    pub rnr_retry: u8,
    /// How long its peer should wait when there is no receive; see [`rnr_delay`].
    pub min_rnr_timer: u8,
    /// The most reads and atomics that it has outstanding.
    pub initiator_depth: u8,
    /// The most reads and atomics that it serves at once.
    pub responder_resources: u8,
    /// Its highest rate in kbit/s, or zero.
    pub rate_limit: u32,
}

/// The `rnr_retry` that never gives up.
pub const RNR_RETRY_FOREVER: u8 = 7;

/// The wait that a 5-bit RNR timer stands for.
pub fn rnr_delay(timer: u8) -> Duration {
    // In steps of 10 µs: 1, 2, 3, 4, 6, 8, 12, and on, doubling every second value. Zero is last.
    let steps: u64 = match timer & 31 {
        0 => 1 << 16,
        1 => 1,
        timer => (2 + u64::from(timer & 1)) << (timer / 2 - 1),
    };
    Duration::from_micros(10 * steps)
}

impl QpAttributes {
    /// How long the requester waits for an answer before it retries; `None` is without end.
    pub fn ack_timeout(&self) -> Option<Duration> {
        (self.timeout != 0).then(|| Duration::from_nanos(4096 << (self.timeout & 31)))
    }

    /// Takes from `new` the attributes in `mask`.
    pub fn update(&mut self, new: &Self, mask: QpMask) {
        macro_rules! take {
            ($($bit:ident => $field:ident,)+) => {$(
                if mask.contains(QpMask::$bit) {
                    self.$field = new.$field;
                }
            )+};
        }
        take! {
            STATE => state,
            EN_SQD_ASYNC_NOTIFY => notify_drained,
            ACCESS_FLAGS => access,
            PKEY_INDEX => pkey_index,
            PORT => port,
            QKEY => qkey,
            AV => path,
            PATH_MTU => path_mtu,
            TIMEOUT => timeout,
            RETRY_CNT => retry_count,
            RNR_RETRY => rnr_retry,
            RQ_PSN => recv_psn,
            MAX_QP_RD_ATOMIC => initiator_depth,
            MIN_RNR_TIMER => min_rnr_timer,
            SQ_PSN => send_psn,
            MAX_DEST_RD_ATOMIC => responder_resources,
            DEST_QPN => peer,
            RATE_LIMIT => rate_limit,
        }
        // Programs pass 32 random bits, and Linux keeps the low 24.
        self.send_psn = Psn::new(self.send_psn.0);
        self.recv_psn = Psn::new(self.recv_psn.0);
    }

    /// Checks a modification of a queue pair that is in state `from` against the state table and
    /// the device's limits, and returns the state that it leads to.
    ///
    /// The path is the port's to check: see [`check_path`](crate::PortAttributes::check_path).
    pub fn check(
        &self,
        mask: QpMask,
        kind: QpType,
        from: QpState,
        device: &DeviceAttributes,
    ) -> Result<QpState> {
        let mask = mask - ignored(kind);
        let to = if mask.contains(QpMask::STATE) { self.state } else { from };
        let Some(Transition { required, optional }) = Transition::between(kind, from, to) else {
            let next =
                QpState::ALL.iter().filter(|&&to| Transition::between(kind, from, to).is_some());
            let next = next.map(QpState::to_string).collect::<Vec<_>>().join(", ");
            ensure!(!next.is_empty(), "a {kind} stays in {from} until it is destroyed");
            return Err(Error::invalid(format!(
                "no transition leads from {from} to {to}, only to {next}"
            )));
        };
        let (missing, extra) = (required - mask, mask - required - optional - QpMask::STATE);
        let problem = match (missing.is_empty(), extra.is_empty()) {
            (true, true) => return self.check_values(mask, from, device).map(|()| to),
            (false, true) => format!("needs {missing}"),
            (true, false) => format!("does not take {extra}"),
            (false, false) => format!("needs {missing} and does not take {extra}"),
        };
        Err(Error::invalid(format!("{from} to {to} on {kind} {problem}")))
    }

    fn check_values(&self, mask: QpMask, from: QpState, device: &DeviceAttributes) -> Result<()> {
        let assumed = self.current_state;
        ensure!(
            !mask.contains(QpMask::CUR_STATE) || assumed == from,
            "cur_qp_state is {assumed}, but the QP is in {from}"
        );
        let (ports, pkeys) = (u32::from(device.ports), u32::from(device.max_pkeys));
        let (depth, resources) = (device.max_initiator_depth, device.max_responder_resources);
        let ranges = [
            (QpMask::PORT, "port_num", self.port.into(), 1..=ports),
            (QpMask::AV, "ah_attr.port_num", self.path.port.into(), 1..=ports),
            (QpMask::PKEY_INDEX, "pkey_index", self.pkey_index.into(), 0..=pkeys.saturating_sub(1)),
            (QpMask::DEST_QPN, "dest_qp_num", self.peer.0, 0..=0xff_ffff),
            (QpMask::TIMEOUT, "timeout", self.timeout.into(), 0..=31),
            (QpMask::MIN_RNR_TIMER, "min_rnr_timer", self.min_rnr_timer.into(), 0..=31),
            (QpMask::RETRY_CNT, "retry_cnt", self.retry_count.into(), 0..=7),
            (QpMask::RNR_RETRY, "rnr_retry", self.rnr_retry.into(), 0..=7),
            (QpMask::MAX_QP_RD_ATOMIC, "max_rd_atomic", self.initiator_depth.into(), 0..=depth),
            (
                QpMask::MAX_DEST_RD_ATOMIC,
                "max_dest_rd_atomic",
                self.responder_resources.into(),
                0..=resources,
            ),
        ];
        for (bit, name, value, range) in ranges {
            let (least, most) = (range.start(), range.end());
            ensure!(
                !mask.contains(bit) || range.contains(&value),
                "{name} is {value}, but must be from {least} to {most}"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timers_match_the_specification() {
        for (timer, micros) in [(0, 655_360), (1, 10), (3, 30), (5, 60), (12, 640), (31, 491_520)] {
            assert_eq!(rnr_delay(timer), Duration::from_micros(micros));
        }
    }

    #[test]
    fn an_update_takes_only_what_its_mask_names() {
        let new = QpAttributes { port: 1, timeout: 14, send_psn: Psn(!0), ..Default::default() };
        let mut attributes = QpAttributes::default();
        attributes.update(&new, QpMask::PORT | QpMask::SQ_PSN);
        let expected = QpAttributes { port: 1, send_psn: Psn(0xff_ffff), ..Default::default() };
        assert_eq!(attributes, expected);
    }
}
