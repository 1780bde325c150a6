//! What Linux's EFA driver checks in each command, and the limits that it has from the firmware.
//! Nothing here is shared with the Rust driver, which it judges.

use adverb_nic::setting;
use adverb_verbs::{
    Access, Error, QpAttributes, QpMask, QpSpec, QpType, RegionSpec, Result, ensure,
};

use crate::efa::FAMILY;
use crate::efa::abi::{self, Capabilities};
use crate::efa::layouts::{Cqe, CqeTail, RecvWqe, SendWqe};

pub(super) const SUB_CQS: u16 = 2;
pub(super) const MAX_CQE: u32 = 1 << 15;
pub(super) const MAX_SEND_WR: u32 = 1 << 12;
pub(super) const MAX_RECV_SGE: usize = 3;
pub(super) const MAX_SEND_SGE: u16 = 2;
pub(super) const MAX_SEND: u32 = 8928;
pub(super) const MAX_RDMA: u32 = 1 << 30;
const MAX_RECV_WR: u32 = 1 << 15;
const MAX_INLINE: u16 = 32;
const MAX_SEND_RING: u32 = 256 << 10;
/// The access flags that a device may ignore.
const OPTIONAL_ACCESS: u32 = 0x3ff << 20;

/// `efa_query_qp` refuses to be asked for any other attribute.
pub(super) const QUERIES: QpMask = QpMask::STATE
    .union(QpMask::PKEY_INDEX)
    .union(QpMask::PORT)
    .union(QpMask::QKEY)
    .union(QpMask::SQ_PSN)
    .union(QpMask::CAP)
    .union(QpMask::RNR_RETRY);

setting! {
    /// Which EFA device is modelled.
    Chip in "ADVERB_EFA" {
        /// The first generation, which has no RDMA, and no rules for the size of a batch.
        Efa0 = "efa0",
        /// The second.
        #[default]
        Efa1 = "efa1",
        /// The third, on which libfabric uses RDMA whatever version of its API is asked for.
        Efa2 = "efa2",
    }
}

impl Chip {
    /// Its PCI device id.
    pub(super) fn part(self) -> u16 {
        0xefa0 + self as u16
    }

    pub(super) fn has_rdma(self) -> bool {
        self != Self::Efa0
    }

    /// The least depth of a send queue, and the most sends between two doorbells. Zero is no rule.
    fn send_limits(self) -> (u16, u16) {
        if self == Self::Efa0 { (0, 0) } else { (32, 16) }
    }

    /// `efa_alloc_ucontext`
    pub(super) fn open(self, request: &abi::OpenContext) -> Result<abi::ContextOpened> {
        let (min_send_wr, max_batch) = self.send_limits();
        // `efa_user_supp_handshake` refuses a driver that would not heed a rule of this device.
        if max_batch != 0 && request.understood & abi::HEEDS_SEND_LIMITS != abi::HEEDS_SEND_LIMITS {
            return Err(Error::new(libc::EOPNOTSUPP, "the EFA driver is too old for this device"));
        }
        Ok(abi::ContextOpened {
            with_driver_data: abi::QUERY_AND_AH,
            sub_cqs: SUB_CQS,
            max_inline: MAX_INLINE,
            // `efa_com_get_device_attr` repeats the limit for a device that has no wide WQEs.
            max_wide_inline: MAX_INLINE,
            max_send_ring: MAX_SEND_RING,
            max_batch,
            min_send_wr,
            ..Default::default()
        })
    }

    /// The driver's part of `efa_query_device`.
    pub(super) fn describe(self) -> abi::Device {
        let mut capabilities =
            Capabilities::RNR_RETRY | Capabilities::CQ_NOTIFICATIONS | Capabilities::CQ_WITH_SGID;
        capabilities.set(Capabilities::RDMA_READ | Capabilities::RDMA_WRITE, self.has_rdma());
        abi::Device {
            comp_mask: 0,
            max_send_wr: MAX_SEND_WR,
            max_recv_wr: MAX_RECV_WR,
            max_send_sge: MAX_SEND_SGE,
            max_recv_sge: MAX_RECV_SGE as u16,
            max_rdma_size: if self.has_rdma() { MAX_RDMA } else { 0 },
            capabilities: capabilities.bits(),
        }
    }

    /// `efa_alloc_mr` allows remote access only on a device that has RDMA.
    pub(super) fn check_region(self, spec: &RegionSpec) -> Result<()> {
        let mut known = Access::LOCAL_WRITE | Access::from_bits_retain(OPTIONAL_ACCESS);
        known.set(Access::REMOTE_READ | Access::REMOTE_WRITE, self.has_rdma());
        match spec.access - known {
            unknown if unknown.is_empty() => Ok(()),
            unknown => Err(FAMILY.lacks(unknown)),
        }
    }

    /// `efa_create_qp`, and then what the firmware needs of the rings.
    pub(super) fn check_qp(self, spec: &QpSpec, request: &abi::CreateQp) -> Result<()> {
        check_extensions("a QP", request.comp_mask, &request.reserved)?;
        if request.flags != 0 {
            return Err(Error::unsupported(&format!("a QP with the flags {:#x}", request.flags)));
        }
        // `efa_qp_validate_cap`
        let asked = spec.capacities;
        FAMILY.at_most("max_send_wr", asked.max_send_wr, MAX_SEND_WR)?;
        FAMILY.at_most("the send ring's size", request.send_ring_size, MAX_SEND_RING)?;
        FAMILY.at_most("max_recv_wr", asked.max_recv_wr, MAX_RECV_WR)?;
        FAMILY.at_most("max_send_sge", asked.max_send_sge, MAX_SEND_SGE.into())?;
        FAMILY.at_most("max_recv_sge", asked.max_recv_sge, MAX_RECV_SGE as u32)?;
        FAMILY.at_most("max_inline_data", asked.max_inline_data, MAX_INLINE.into())?;
        // `efa_qp_validate_attr`
        FAMILY.check_kind(spec.kind, &[QpType::Ud, QpType::Srd])?;
        if spec.kind == QpType::Srd && request.driver_type != 0 {
            return Err(Error::unsupported(&format!("the driver QP type {}", request.driver_type)));
        }
        let (depth, least) = (asked.max_send_wr, self.send_limits().0);
        ensure!(depth >= least.into(), "max_send_wr is {depth}, but EFA needs {least}");
        check_ring::<SendWqe>("send", request.send_ring_size, depth)?;
        check_ring::<RecvWqe>("receive", request.recv_ring_size, asked.max_recv_wr)?;
        let wqes = request.recv_ring_size / size_of::<RecvWqe>() as u32;
        FAMILY.at_most("the number of SGEs in the receive ring", wqes, MAX_RECV_WR)
    }
}

/// `efa_create_user_cq`. The `entries` are those of each sub-CQ, and the kernel does not round them.
pub(super) fn check_cq(entries: u32, request: &abi::CreateCq) -> Result<()> {
    FAMILY.check_cqe(entries, MAX_CQE)?;
    check_extensions("a CQ", request.comp_mask, &request.reserved)?;
    let (size, has_gids) = (request.cqe_size as usize, request.flags & abi::CQ_WITH_SGID != 0);
    ensure!(
        size == size_of::<(Cqe, CqeTail)>() || size == size_of::<Cqe>() && !has_gids,
        "a CQE has 32 bytes, or 16 if it reports no GID, but not {size}"
    );
    ensure!(request.sub_cqs == SUB_CQS, "a CQ has {SUB_CQS} sub-CQs, not {}", request.sub_cqs);
    ensure!(entries.is_power_of_two(), "a sub-CQ has {entries} CQEs, which is no power of two");
    Ok(())
}

/// `efa_modify_qp_validate`. Its table of transitions is the software NIC's.
pub(super) fn check_change(attributes: &QpAttributes, mask: QpMask) -> Result<()> {
    let known = QpMask::STATE
        | QpMask::CUR_STATE
        | QpMask::EN_SQD_ASYNC_NOTIFY
        | QpMask::PKEY_INDEX
        | QpMask::PORT
        | QpMask::QKEY
        | QpMask::SQ_PSN
        | QpMask::RNR_RETRY;
    if !known.contains(mask) {
        return Err(FAMILY.lacks(mask - known));
    }
    if mask.contains(QpMask::PKEY_INDEX) && attributes.pkey_index != 0 {
        return Err(FAMILY.lacks("pkey_index but 0"));
    }
    Ok(())
}

/// `ib_copy_validate_udata_in_cm` refuses any `comp_mask`, and the driver any reserved byte.
fn check_extensions(object: &str, comp_mask: u32, reserved: &[u8]) -> Result<()> {
    if comp_mask != 0 {
        return Err(Error::unsupported(&format!("{object} with the comp_mask {comp_mask:#x}")));
    }
    ensure!(reserved.iter().all(|&byte| byte == 0), "the request for {object} sets reserved bytes");
    Ok(())
}

/// The device wraps a ring of `size` bytes by a mask, and it must have room for its `depth`.
fn check_ring<Wqe>(name: &str, size: u32, depth: u32) -> Result<()> {
    ensure!(
        size.is_power_of_two() && size as usize >= size_of::<Wqe>() * depth.max(1) as usize
            || (size, depth) == (0, 0),
        "the {name} ring has {size} bytes, but needs a power of two that holds {depth} WQEs"
    );
    Ok(())
}
