//! QLogic's FastLinQ adapters: RC on RoCE or iWARP, with shared receive queues.

mod abi;
mod driver;
mod layouts;
mod model;

pub use driver::Qedr;
pub(crate) use model::model;

use crate::family::Family;

const FAMILY: Family = Family("qedr");
/// The PCI vendor id of QLogic.
const VENDOR: u16 = 0x1077;
/// The PCI device ids that the driver serves.
const PARTS: [u16; 12] = [
    0x1629, 0x1634, 0x1636, 0x1644, 0x1654, 0x1656, 0x1664, 0x1666, 0x8070, 0x8090, 0x8170, 0x8190,
];
/// The version of its part of the ABI.
pub(crate) const DRIVER_ABI: u32 = 8;

pub(crate) fn serves((vendor, part): (u16, u16)) -> bool {
    vendor == VENDOR && PARTS.contains(&part)
}
