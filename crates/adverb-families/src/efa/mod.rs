//! AWS's Elastic Fabric Adapter: unreliable datagrams, and scalable reliable ones (SRD).

mod abi;
mod driver;
mod layouts;
mod model;
#[cfg(test)]
mod tests;

pub use abi::Capabilities;
pub use driver::{CqOptions, Efa, Limits, QpOptions, address_number};
pub use model::EfaHardware;

/// The PCI vendor id of Amazon.
pub const VENDOR: u16 = 0x1d0f;
/// The PCI device ids that the driver serves.
pub const PARTS: std::ops::RangeInclusive<u16> = 0xefa0..=0xefa4;
/// The version of its part of the ABI.
pub const DRIVER_ABI: u32 = 1;
