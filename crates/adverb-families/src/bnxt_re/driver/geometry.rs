//! The sizes of rings. Commands carry few of them, so the driver must arrive at the kernel's.

use adverb_verbs::{DeviceAttributes, QpCapacities, QpSpec, QpType, Result};

use crate::bnxt_re::FAMILY;
use crate::bnxt_re::layouts::{HEAD_SLOTS, MAX_PAYLOAD_SLOTS, SLOT, STATIC_SLOTS, Table};

/// The SGEs that fit in a WQE of static size.
const STATIC_SGES: u32 = STATIC_SLOTS - HEAD_SLOTS;
/// The WQEs of a send ring that the device keeps for itself.
const RESERVED_SENDS: u32 = 128;
/// CQEs count sends in 16 bits, so a send ring has no more indices than this.
const MAX_INDICES: u32 = 1 << 16;
/// The most sends that a static ring of that size holds.
pub const MAX_SENDS: u32 = MAX_INDICES - RESERVED_SENDS - 1;
/// A variable ring fills whole pages of 4 KiB.
const SLOTS_IN_PAGE: u32 = 256;

/// How a context's rings are laid out.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// Whether a send takes only the slots that it needs.
    pub variable: bool,
    /// Whether rings have just the entries asked for. Older kernels round them up.
    pub exact: bool,
    pub table: Table,
    /// The bytes that the kernel may pin for each entry of the table. Older kernels pin 16 on the
    /// seventh generation, although its table of messages uses 8.
    pub pinned_entry: usize,
}

/// The sizes of a send ring.
#[derive(Clone, Copy, Debug)]
pub struct SendGeometry {
    pub format: Format,
    pub slots: u32,
    /// Where a doorbell's index wraps, and a CQE's count of requests.
    pub indices: u32,
    /// The slots from one index to the next.
    pub step: u32,
    /// How many indices may be in use.
    pub capacity: u32,
    /// Where the numbers of messages wrap.
    pub messages: u32,
}

/// The rings of a queue pair.
pub struct QpGeometry {
    pub send: SendGeometry,
    /// The WQEs of the receive ring, which are none with an SRQ, and the bytes of each.
    pub recv_entries: u32,
    pub recv_stride: usize,
    /// What they hold.
    pub capacities: QpCapacities,
}

impl Format {
    /// The entries of a ring for `wanted`, where the device allows `most`. One more stays empty, so
    /// that full differs from empty.
    pub fn entries(self, wanted: u32, most: u32) -> u32 {
        if self.exact { wanted + 1 } else { (wanted + 1).next_power_of_two().min(most + 1) }
    }

    /// The entries of an SRQ's ring, if a device with these `limits` allows it.
    pub fn srq_entries(self, max_wr: u32, max_sge: u32, limits: &DeviceAttributes) -> Result<u32> {
        FAMILY.at_most("max_wr", max_wr, limits.max_srq_wr)?;
        FAMILY.at_most("max_sge", max_sge, limits.max_srq_sge.min(STATIC_SGES))?;
        Ok(self.entries(max_wr, limits.max_srq_wr))
    }

    /// The rings of a queue pair, if a device with these `limits` allows it.
    pub fn qp(self, spec: &QpSpec, limits: &DeviceAttributes) -> Result<QpGeometry> {
        self.check(spec, limits)?;
        let (asked, most) = (spec.capacities, limits.max_qp_wr);
        let requests = self.entries(asked.max_send_wr + RESERVED_SENDS, most + RESERVED_SENDS);
        let (send, max_send_wr) = match self.variable {
            false => (self.static_sends(requests), requests - RESERVED_SENDS - 1),
            true => (self.variable_sends(requests, &asked)?, asked.max_send_wr),
        };
        let (recv_entries, max_recv_sge) = match spec.srq {
            // Even a receive with no buffers has room for one.
            None => (self.entries(asked.max_recv_wr, most), asked.max_recv_sge.max(1)),
            Some(_) => (0, 0),
        };
        let recv_slots = if self.variable { HEAD_SLOTS + max_recv_sge } else { STATIC_SLOTS };
        let max_recv_wr = recv_entries.saturating_sub(1);
        // A static WQE has the same room for inline bytes, however few are wanted.
        let max_inline_data = match asked.max_inline_data {
            1.. if !self.variable => STATIC_SGES * SLOT as u32,
            bytes => bytes,
        };
        Ok(QpGeometry {
            send,
            recv_entries,
            recv_stride: SLOT * recv_slots as usize,
            capacities: QpCapacities {
                max_send_wr,
                max_recv_wr,
                max_recv_sge,
                max_inline_data,
                ..asked
            },
        })
    }

    fn check(self, spec: &QpSpec, limits: &DeviceAttributes) -> Result<()> {
        FAMILY.check_kind(spec.kind, &[QpType::Rc, QpType::Ud])?;
        let payload = if self.variable { MAX_PAYLOAD_SLOTS as u32 } else { STATIC_SGES };
        let (asked, max_sge) = (spec.capacities, limits.max_sge.min(payload));
        FAMILY.at_most("max_send_wr", asked.max_send_wr, limits.max_qp_wr.min(MAX_SENDS))?;
        FAMILY.at_most("max_send_sge", asked.max_send_sge, max_sge)?;
        FAMILY.at_most("max_inline_data", asked.max_inline_data, max_sge * SLOT as u32)?;
        if spec.srq.is_none() {
            FAMILY.at_most("max_recv_wr", asked.max_recv_wr, limits.max_qp_wr)?;
            FAMILY.at_most("max_recv_sge", asked.max_recv_sge, max_sge)?;
        }
        Ok(())
    }

    fn static_sends(self, requests: u32) -> SendGeometry {
        SendGeometry {
            format: self,
            slots: requests * STATIC_SLOTS,
            indices: requests,
            step: STATIC_SLOTS,
            capacity: requests - RESERVED_SENDS - 1,
            messages: requests.next_power_of_two(),
        }
    }

    /// The largest ring gives up part of its reserve, so that the device's limits can be reached.
    fn variable_sends(self, requests: u32, asked: &QpCapacities) -> Result<SendGeometry> {
        let inline = asked.max_inline_data.div_ceil(SLOT as u32);
        let largest = HEAD_SLOTS + asked.max_send_sge.max(inline);
        let needed = asked.max_send_wr * largest;
        FAMILY.at_most("the number of 16-byte slots for sends", needed, MAX_INDICES - 1)?;
        let slots = (requests * largest).next_multiple_of(SLOTS_IN_PAGE).min(MAX_INDICES);
        Ok(SendGeometry {
            format: self,
            slots,
            indices: slots,
            step: 1,
            capacity: needed.max(slots - RESERVED_SENDS * largest - 1),
            messages: slots.next_power_of_two() / 2,
        })
    }
}

impl SendGeometry {
    /// Where the slot lies that is `ahead` of the slot `first`.
    #[inline]
    pub fn offset(&self, first: u32, ahead: usize) -> usize {
        let (slot, slots) = (first as usize + ahead, self.slots as usize);
        SLOT * if slot < slots { slot } else { slot - slots }
    }

    /// Where the table's entry `index` lies.
    #[inline]
    pub fn table_entry(&self, index: u32) -> usize {
        self.slots as usize * SLOT + index as usize * self.format.table.entry_size()
    }

    /// The bytes of the ring and its table, as the kernel pins them.
    pub fn size(&self) -> usize {
        let entries = match self.format.table {
            Table::Msn => self.indices.next_power_of_two(),
            Table::Psn | Table::WidePsn => self.indices,
        };
        self.table_entry(0) + entries as usize * self.format.pinned_entry
    }
}
