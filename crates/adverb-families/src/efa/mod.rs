//! AWS's Elastic Fabric Adapter: unreliable datagrams, and scalable reliable ones (SRD).

mod abi;
mod driver;
mod layouts;
mod model;
#[cfg(test)]
mod tests;

pub use abi::Capabilities;
pub use driver::{CqOptions, Efa, Limits, QpOptions, address_number};
pub(crate) use model::EfaHardware;

use crate::family::Family;

const FAMILY: Family = Family("EFA");
/// The PCI vendor id of Amazon.
const VENDOR: u16 = 0x1d0f;
/// The PCI device ids that the driver serves.
const PARTS: std::ops::RangeInclusive<u16> = 0xefa0..=0xefa4;
/// The version of its part of the ABI.
pub(crate) const DRIVER_ABI: u32 = 1;

pub(crate) fn serves((vendor, part): (u16, u16)) -> bool {
    vendor == VENDOR && PARTS.contains(&part)
}
