//! The chips that can be modelled, and what Linux learns of each from its firmware.

use adverb_nic::setting;
use adverb_verbs::{DeviceAttributes, DeviceCapabilities};

use crate::bnxt_re::layouts::Table;

/// `bnxt_qplib_get_dev_attr` lowers the firmware's figures to these.
pub(super) const MAX_CQE: u32 = 0xf_ffff;
pub(super) const MAX_READS: u8 = 126;
/// The SGEs of a static WQE, and of a receive in an SRQ.
pub(super) const STATIC_SGES: u32 = 6;
/// The WQEs that Linux sets aside in a static send ring.
pub(super) const RESERVED_SENDS: u32 = 128;
/// `bnxt_re_query_port` reports this for every chip.
pub(super) const MAX_MESSAGE: u32 = 1 << 30;
pub(super) const MAX_REGION: u64 = 1 << 39;
pub(super) const MAX_AH: u32 = 1 << 16;
/// The numbers of 16 bits, less the first 256.
pub(super) const MAX_QP: u32 = 0xff00;
pub(super) const MAX_SRQ_WR: u32 = 0xffff;

setting! {
    /// Which bnxt_re device is modelled.
    Chip in "ADVERB_BNXT_RE" {
        /// A BCM57414.
        P4 = "p4",
        /// A BCM57508.
        #[default]
        P5 = "p5",
        /// A BCM57608, whose firmware offers pushing, doorbell pacing and a table of messages.
        P7 = "p7",
    }
}

impl Chip {
    /// Its number, which is also its PCI device id.
    pub(super) fn number(self) -> u16 {
        match self {
            Self::P4 => 0x16d7,
            Self::P5 => 0x1750,
            Self::P7 => 0x1760,
        }
    }

    /// `bnxt_re_qp_calculate_msn_psn_size` chooses this.
    pub(super) fn table(self) -> Table {
        match self {
            Self::P4 => Table::Psn,
            Self::P5 => Table::WidePsn,
            Self::P7 => Table::Msn,
        }
    }

    /// `bnxt_qplib_get_dev_attr` takes one from the firmware's figure, and on P4 the reserved WQEs
    /// too. The model's firmware gives what a queue of the software NIC holds. P7 has a fixed limit.
    pub(super) fn max_qp_wr(self) -> u32 {
        match self {
            Self::P4 => (1 << 15) - RESERVED_SENDS - 1,
            Self::P5 => (1 << 15) - 1,
            Self::P7 => 4351,
        }
    }

    /// The same function allows more only where WQEs are of variable size.
    pub(super) fn max_sge(self) -> u32 {
        if self == Self::P7 { 13 } else { STATIC_SGES }
    }

    /// What `bnxt_re_query_device` reports. Linux offers windows only inside the kernel.
    pub(super) fn attributes(self, nic: DeviceAttributes) -> DeviceAttributes {
        DeviceAttributes {
            part_id: self.number().into(),
            capabilities: DeviceCapabilities::CURR_QP_STATE_MOD
                | DeviceCapabilities::RC_RNR_NAK_GEN
                | DeviceCapabilities::PORT_ACTIVE_EVENT
                | DeviceCapabilities::SYS_IMAGE_GUID
                | DeviceCapabilities::MEM_MGT_EXTENSIONS,
            page_sizes: 0x7fff_f000,
            max_region_size: MAX_REGION,
            max_pd: 1 << 16,
            max_window: 0,
            max_ah: MAX_AH,
            max_cq: 1 << 16,
            max_cqe: MAX_CQE,
            max_qp: MAX_QP,
            max_qp_wr: self.max_qp_wr(),
            max_sge: self.max_sge(),
            max_read_sge: self.max_sge(),
            max_initiator_depth: MAX_READS.into(),
            max_responder_resources: MAX_READS.into(),
            max_total_responder_resources: 0,
            max_srq_wr: MAX_SRQ_WR,
            max_srq_sge: STATIC_SGES,
            max_multicast_groups: 0,
            max_multicast_members: 0,
            ..nic
        }
    }
}
