//! The model's control path.

mod completions;
mod kernel;
mod peers;
mod wqes;

use adverb_nic::{Config, GidLayout, Link};
use adverb_uverbs::dma::page_size;
use adverb_uverbs::{Call, abi as uverbs};
use adverb_verbs::{
    AddressVector, AhId, CqSpec, DeviceAttributes, Error, LinkLayer, PdId, PortAttributes,
    QpAttributes, QpMask, QpNumber, QpSpec, QpState, QpType, RNR_RETRY_FOREVER, Region, RegionSpec,
    Result, Transport, ensure,
};
use completions::CompletionRings;
use kernel::{Chip, MAX_CQE, MAX_SEND, MAX_SEND_SGE, MAX_SEND_WR, SUB_CQS};
use peers::Peers;
use wqes::WorkRings;

use super::layouts::KEY_MASK;
use super::{DRIVER_ABI, Efa, VENDOR, abi};
use crate::model::{Backend, DeviceMemory, Hardware, Nameplate};

/// The chosen chip. Opening the device is what refuses a bad setting.
fn chip() -> Chip {
    Chip::from_env().unwrap_or_default()
}

/// The model of an EFA device.
pub struct EfaHardware {
    chip: Chip,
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
    const QUERIES: QpMask = kernel::QUERIES;
    const ORDERED: bool = false;

    fn part() -> u16 {
        chip().part()
    }

    /// A GID is all that addresses it, as on RoCE.
    fn configure(config: Config) -> Config {
        Config {
            link: Link::Roce,
            narrow_numbers: true,
            narrow_keys: true,
            gids: GidLayout::Single,
            known_initiators: true,
            ..config
        }
    }

    /// `efa_query_device` leaves the rest zero.
    fn attributes(nic: DeviceAttributes) -> DeviceAttributes {
        DeviceAttributes {
            guid: nic.guid,
            part_id: nic.part_id,
            ports: 1,
            completion_vectors: nic.completion_vectors,
            page_sizes: nic.page_sizes,
            max_region_size: nic.max_region_size,
            max_pd: 1 << u16::BITS,
            max_region: KEY_MASK >> 8,
            max_ah: u16::MAX.into(),
            // A driver maps two parts of each, and Linux allows a process 65,530 mappings.
            max_cq: 1 << 13,
            max_cqe: MAX_CQE,
            // Drivers find a QP by as many bits of its number as this has.
            max_qp: 0xff00,
            max_qp_wr: MAX_SEND_WR,
            max_sge: MAX_SEND_SGE.into(),
            max_read_sge: chip().has_rdma().into(),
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
        let chip = Chip::from_env()?;
        let opened = chip.open(&call.driver_request()?)?;
        call.answer_driver(&opened);
        Ok(Self { chip, peers: Peers::new(address) })
    }

    fn describe(_: &uverbs::DeviceEx, call: &mut Call<'_>) {
        call.answer_driver(&chip().describe());
    }

    fn add_pd(&mut self, pd: PdId, call: &mut Call<'_>) {
        call.answer_driver(&abi::PdAllocated { number: pd.0 as u16, ..Default::default() });
    }

    fn check_region(&self, spec: &RegionSpec) -> Result<()> {
        self.chip.check_region(spec)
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
        kernel::check_cq(entries, &request)?;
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
        self.chip.check_qp(spec, &call.driver_request()?)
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
        kernel::check_change(attributes, *mask)?;
        let starts = mask.contains(QpMask::STATE)
            && (from, attributes.state) == (QpState::Rtr, QpState::Rts);
        if kind == QpType::Srd && starts && !mask.contains(QpMask::RNR_RETRY) {
            *mask |= QpMask::RNR_RETRY;
            attributes.rnr_retry = RNR_RETRY_FOREVER;
        }
        Ok(())
    }
}
