//! The model's control path: a second-generation device, with RDMA reads and writes.

mod completions;
mod peers;
mod wqes;

use adverb_nic::{Config, GidLayout, Link};
use adverb_uverbs::dma::page_size;
use adverb_uverbs::{Call, abi as uverbs};
use adverb_verbs::{
    Access, AddressVector, AhId, CqSpec, DeviceAttributes, Error, LinkLayer, PortAttributes,
    QpAttributes, QpMask, QpNumber, QpSpec, QpState, QpType, RNR_RETRY_FOREVER, Region, RegionSpec,
    Result, Transport, ensure,
};
use completions::CompletionRings;
use peers::Peers;
use wqes::WorkRings;

use super::abi::{self, Capabilities};
use super::layouts::{KEY_MASK, RecvWqe, SEND_PAYLOAD, SendWqe};
use super::{DRIVER_ABI, Efa, FAMILY, VENDOR};
use crate::model::{Backend, DeviceMemory, Hardware, Nameplate};

const SUB_CQS: u16 = 2;
const MAX_CQE: u32 = 1 << 15;
const MAX_SEND_WR: u32 = 1 << 12;
const MIN_SEND_WR: u16 = 32;
const MAX_BATCH: u16 = 16;
const MAX_RECV_WR: u32 = 1 << 15;
const MAX_SEND_RING: u32 = MAX_SEND_WR * size_of::<SendWqe>() as u32;
const MAX_RECV_RING: u32 = MAX_RECV_WR * size_of::<RecvWqe>() as u32;
const MAX_SEND_SGE: usize = 2;
const MAX_RECV_SGE: usize = 3;
const MAX_SEND: u32 = 8928;
const MAX_RDMA: u32 = 1 << 30;

/// The model of an EFA device.
pub struct EfaHardware {
    peers: Peers,
}

impl Hardware for EfaHardware {
    type Driver = Efa;
    type Qp = WorkRings;
    type Cq = CompletionRings;

    const NAMEPLATE: Nameplate = Nameplate {
        prefix: "efa_",
        driver: "efa",
        driver_abi: DRIVER_ABI,
        pci_id: (VENDOR, 0xefa1),
        transport: Transport::Unspecified,
        stock_library: "libefa.so.1",
        stock_extended_cqs: true,
        stock_extended_qps: true,
    };
    const ORDERED: bool = false;

    /// A GID is all that addresses it, as on RoCE.
    fn configure(config: Config) -> Config {
        Config {
            link: Link::Roce,
            narrow_numbers: true,
            narrow_keys: true,
            gids: GidLayout::Single,
            ..config
        }
    }

    fn attributes(nic: DeviceAttributes) -> DeviceAttributes {
        DeviceAttributes {
            guid: nic.guid,
            part_id: nic.part_id,
            ports: 1,
            completion_vectors: nic.completion_vectors,
            page_sizes: nic.page_sizes,
            max_region_size: nic.max_region_size,
            max_pd: nic.max_pd,
            max_region: KEY_MASK >> 8,
            max_ah: u16::MAX.into(),
            max_cq: nic.max_cq,
            max_cqe: MAX_CQE,
            max_qp: 1 << u16::BITS,
            max_qp_wr: MAX_SEND_WR,
            max_sge: MAX_SEND_SGE as u32,
            max_read_sge: 1,
            max_pkeys: 1,
            ..DeviceAttributes::default()
        }
    }

    fn port(nic: PortAttributes) -> PortAttributes {
        PortAttributes {
            link_layer: LinkLayer::Unspecified,
            max_message_size: MAX_SEND,
            capabilities: 0,
            ..nic
        }
    }

    fn open(
        Backend { address, .. }: Backend,
        _: &mut DeviceMemory,
        call: &mut Call<'_>,
    ) -> Result<Self> {
        let understood = call.driver_request::<abi::OpenContext>()?.understood;
        if understood & abi::HEEDS_SEND_LIMITS != abi::HEEDS_SEND_LIMITS {
            return Err(Error::new(libc::EOPNOTSUPP, "the EFA driver is too old for this device"));
        }
        call.answer_driver(&abi::ContextOpened {
            with_driver_data: abi::QUERY_AND_AH,
            sub_cqs: SUB_CQS,
            max_inline: SEND_PAYLOAD as u16,
            max_send_ring: MAX_SEND_RING,
            max_batch: MAX_BATCH,
            min_send_wr: MIN_SEND_WR,
            ..Default::default()
        });
        Ok(Self { peers: Peers::new(address) })
    }

    fn describe(_: &uverbs::DeviceEx, call: &mut Call<'_>) {
        call.answer_driver(&abi::Device {
            comp_mask: 0,
            max_send_wr: MAX_SEND_WR,
            max_recv_wr: MAX_RECV_WR,
            max_send_sge: MAX_SEND_SGE as u16,
            max_recv_sge: MAX_RECV_SGE as u16,
            max_rdma_size: MAX_RDMA,
            capabilities: Capabilities::all().bits(),
        });
    }

    fn check_region(&self, spec: &RegionSpec) -> Result<()> {
        let known = Access::LOCAL_WRITE
            | Access::REMOTE_READ
            | Access::REMOTE_WRITE
            | Access::RELAXED_ORDERING;
        match (spec.access & Access::all()) - known {
            unknown if unknown.is_empty() => Ok(()),
            unknown => Err(FAMILY.lacks(unknown)),
        }
    }

    fn add_region(&mut self, region: &Region, _: &RegionSpec, _: &Call<'_>) -> Result<()> {
        match region.lkey.0 {
            ..=KEY_MASK => Ok(()),
            _ => Err(Error::exhausted("EFA's 24-bit keys are all in use")),
        }
    }

    fn check_path(path: &AddressVector) -> Result<()> {
        ensure!(
            path.global.is_some_and(|route| route.source_index == 0),
            "EFA needs a GRH: set is_global to 1, grh.dgid to the peer's GID and grh.sgid_index to 0"
        );
        Ok(())
    }

    fn add_ah(&mut self, ah: AhId, path: &AddressVector, call: &mut Call<'_>) -> Result<()> {
        let number = self.peers.add(path.global.unwrap_or_default().destination, ah)?;
        call.answer_driver(&abi::AhCreated { number, ..Default::default() });
        Ok(())
    }

    fn remove_ah(&mut self, ah: AhId) {
        self.peers.remove(ah);
    }

    fn create_cq(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &mut CqSpec,
        call: &mut Call<'_>,
    ) -> Result<CompletionRings> {
        let (request, entries) = (call.driver_request::<abi::CreateCq>()?, spec.capacity);
        FAMILY.check_cqe(entries, MAX_CQE)?;
        ensure!(request.sub_cqs == SUB_CQS, "a CQ has {SUB_CQS} sub-CQs, not {}", request.sub_cqs);
        ensure!(
            [16, 32].contains(&request.cqe_size),
            "a CQE has 16 or 32 bytes, not {}",
            request.cqe_size
        );
        let unknown_flags = request.flags & !(abi::CQ_WITH_CHANNEL | abi::CQ_WITH_SGID);
        ensure!(
            request.comp_mask == 0 && unknown_flags == 0,
            "the driver asked for an unknown kind of CQ"
        );

        let (stride, page) = (request.cqe_size as usize, page_size());
        let ring_size = (stride * entries as usize * usize::from(SUB_CQS)).next_multiple_of(page);
        let block = memory.allocate(page + ring_size)?;
        call.answer_driver(&abi::CqCreated {
            comp_mask: abi::CQ_HAS_DOORBELL,
            doorbell_key: block.key,
            ring_key: block.key + page as u64,
            ring_size: ring_size as u64,
            number: spec.token.0 as u16,
            ..Default::default()
        });
        spec.capacity *= u32::from(SUB_CQS);
        CompletionRings::new(block, page, entries, stride, request.flags & abi::CQ_WITH_SGID != 0)
    }

    fn plan_qp(&self, spec: &mut QpSpec, call: &Call<'_>) -> Result<()> {
        let request = call.driver_request::<abi::CreateQp>()?;
        if !matches!(spec.kind, QpType::Ud | QpType::Srd)
            || request.driver_type != 0
            || request.flags != 0
        {
            return Err(Error::unsupported("this kind of QP"));
        }
        let asked = spec.capacities;
        FAMILY.at_most("max_send_wr", asked.max_send_wr, MAX_SEND_WR)?;
        FAMILY.at_most("max_recv_wr", asked.max_recv_wr, MAX_RECV_WR)?;
        FAMILY.at_most("max_send_sge", asked.max_send_sge, MAX_SEND_SGE as u32)?;
        FAMILY.at_most("max_recv_sge", asked.max_recv_sge, MAX_RECV_SGE as u32)?;
        FAMILY.at_most("max_inline_data", asked.max_inline_data, SEND_PAYLOAD as u32)?;
        FAMILY.at_most("the send ring's size", request.send_ring_size, MAX_SEND_RING)?;
        FAMILY.at_most("the receive ring's size", request.recv_ring_size, MAX_RECV_RING)
    }

    fn create_qp(
        &mut self,
        memory: &mut DeviceMemory,
        spec: &QpSpec,
        number: QpNumber,
        call: &mut Call<'_>,
    ) -> Result<WorkRings> {
        let (rings, created) =
            WorkRings::new(memory, &call.driver_request()?, spec.kind, number.0 as u16)?;
        call.answer_driver(&created);
        Ok(rings)
    }

    fn plan_change(
        kind: QpType,
        from: QpState,
        attributes: &mut QpAttributes,
        mask: &mut QpMask,
    ) -> Result<()> {
        let known = QpMask::STATE
            | QpMask::CUR_STATE
            | QpMask::EN_SQD_ASYNC_NOTIFY
            | QpMask::PKEY_INDEX
            | QpMask::PORT
            | QpMask::QKEY
            | QpMask::SQ_PSN
            | QpMask::RNR_RETRY;
        if !known.contains(*mask) {
            return Err(FAMILY.lacks(*mask - known));
        }
        let starts = mask.contains(QpMask::STATE)
            && (from, attributes.state) == (QpState::Rtr, QpState::Rts);
        if kind == QpType::Srd && starts && !mask.contains(QpMask::RNR_RETRY) {
            *mask |= QpMask::RNR_RETRY;
            attributes.rnr_retry = RNR_RETRY_FOREVER;
        }
        Ok(())
    }
}
