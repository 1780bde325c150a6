//! NVIDIA's ConnectX adapters: RC, UC, UD and XRC on InfiniBand or RoCE, and raw Ethernet.

mod abi;
mod driver;
mod geometry;
mod layouts;
mod model;
mod rings;

pub use abi::ClockInfo;
pub use driver::direct::{
    CqLayout, Features, MAX_DESCRIPTOR, QpLayout, RingLayout, SrqLayout, descriptor_size,
};
pub use driver::{CqOptions, Mlx5, QpOptions, Scatter};
pub use model::Mlx5Hardware;

/// The PCI vendor id of Mellanox.
pub const VENDOR: u16 = 0x15b3;
/// What its devices report as their vendor: its IEEE identifier.
pub const VENDOR_ID: u32 = 0x02c9;
/// The version of its part of the ABI.
pub const DRIVER_ABI: u32 = 1;

/// Whether the driver serves this PCI device id: Connect-IB, ConnectX-4 to 8, or a BlueField.
pub fn serves(part: u16) -> bool {
    matches!(part, 0x1011..=0x101f | 0x1021 | 0x1023 | 0xa2d2 | 0xa2d3 | 0xa2d6 | 0xa2dc)
}
