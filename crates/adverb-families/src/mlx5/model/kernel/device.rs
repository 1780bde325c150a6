//! Describing the device, and checking regions and address handles.

use adverb_uverbs::{Call, abi as uverbs};
use adverb_verbs::{
    Access, AddressVector, AtomicScope, DeviceAttributes, DeviceCapabilities, LinkLayer, QpType,
    RateLimits, RegionSpec, Result, ensure,
};

use crate::mlx5::abi;
use crate::mlx5::layouts::{BLOCK, SEGMENT};
use crate::mlx5::model::chip::{self, Chip};
use crate::mlx5::model::frames;
use crate::model::Backend;

/// Only raw packets can be paced.
const RATE_LIMITS: RateLimits =
    RateLimits { least: 1, most: chip::MAX_RATE, types: 1 << QpType::Raw as u8 };

pub fn is_ethernet(backend: &Backend) -> bool {
    backend.port.link_layer == LinkLayer::Ethernet
}

/// `mlx5_ib_query_device`. The counts of objects are the software NIC's.
pub fn attributes(chip: &Chip, nic: DeviceAttributes) -> DeviceAttributes {
    let receive_sges = chip::MAX_RECV_WQE / SEGMENT as u32;
    // A send is taken to have 512 bytes at most, with a control segment and a remote address.
    let send_sges = chip::MAX_SEND_WQE.min(512) / SEGMENT as u32 - 2;
    DeviceAttributes {
        capabilities: nic.capabilities
            - DeviceCapabilities::SRQ_RESIZE
            - DeviceCapabilities::ATOMIC_WRITE,
        atomics: if chip.has_atomics { AtomicScope::Device } else { AtomicScope::None },
        on_demand: nic.on_demand.map(|_| chip.on_demand),
        max_device_memory: chip.device_memory,
        timestamp_mask: u64::MAX >> 1,
        max_ah: 1 << u16::BITS,
        max_cqe: chip::MAX_CQ_RING - 1,
        // `mlx5_ib_calc_max_qp_wr`: any request of one SGE fits in 256 bytes.
        max_qp_wr: chip::MAX_RING * BLOCK as u32 / 256,
        max_sge: send_sges.min(receive_sges),
        max_read_sge: chip::MAX_READ_SGES,
        max_initiator_depth: chip::MAX_READS,
        max_responder_resources: chip::MAX_READS,
        max_total_responder_resources: chip::MAX_READS * nic.max_qp,
        max_srq_wr: chip::MAX_RING - 1,
        max_srq_sge: receive_sges - 1,
        rate_limits: nic.raw_packets.map(|_| RATE_LIMITS),
        ..nic
    }
}

/// The driver's part of the same.
pub fn describe(chip: &Chip, device: &uverbs::DeviceEx, call: &mut Call<'_>) {
    let length = size_of::<abi::DeviceDescribed>().min(call.driver_response.len()) as u32;
    let mut described =
        abi::DeviceDescribed { length, flags: abi::DCTS_SCATTER, ..Default::default() };
    if chip.compresses_cqes {
        (described.max_compressed, described.compression_formats) =
            (chip::MAX_COMPRESSED, (super::cq::WITH_HASH | super::cq::WITH_CHECKSUM).into());
    }
    if device.steering.decode().is_some() {
        let RateLimits { least, most, types } = RATE_LIMITS;
        (described.least_rate, described.most_rate, described.paced_types) = (least, most, types);
        described.multi_packet = abi::PACKS_FRAMES * u32::from(chip.packs_frames);
    }
    call.answer_driver(&frames::describe(device, described));
}

/// `create_user_odp_mr`: an implicit region is addressed as the process is.
pub fn check_region(chip: &Chip, spec: &RegionSpec) -> Result<()> {
    if spec.access.contains(Access::ON_DEMAND)
        && (spec.memory.address(), spec.length) == (0, u64::MAX)
    {
        ensure!(spec.iova == 0, "an implicit region cannot have an iova");
        ensure!(chip.on_demand.implicit, "the device has no implicit regions");
    }
    Ok(())
}

/// `mlx5r_ib_rate`: it rounds a rate that the device lacks, but refuses one that verbs lack.
pub fn check_static_rate(path: &AddressVector) -> Result<()> {
    let rate = path.static_rate;
    ensure!(matches!(rate, 0 | 2..=25), "static_rate is {rate}, which is no rate of verbs");
    Ok(())
}

/// `mlx5_ib_create_ah`: on Ethernet the driver must take the next hop's address. The model knows a
/// hop by its GID alone, so any address will do.
pub fn resolve(path: &AddressVector, call: &mut Call<'_>) -> Result<()> {
    const LENGTH: u32 = std::mem::offset_of!(abi::AhCreated, reserved) as u32;
    ensure!(call.driver_response.len() >= LENGTH as usize, "the driver has no room for a MAC");
    let [.., a, b, c, d] = path.global.unwrap_or_default().destination.0;
    let mac = [2, 0, a, b, c, d];
    call.answer_driver(&abi::AhCreated { length: LENGTH, mac, reserved: [0; 6] });
    Ok(())
}
