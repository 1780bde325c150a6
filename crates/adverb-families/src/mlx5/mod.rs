//! NVIDIA's ConnectX adapters: RC, UC, UD, XRC and DC on InfiniBand or RoCE, and raw Ethernet.

mod abi;
mod driver;
mod layouts;
mod methods;
mod model;
mod rings;

pub use abi::ClockInfo;
pub use driver::devx::{Delivery, Devx, DevxObject, DevxUar, UarKind, Umem};
pub use driver::direct::{CqLayout, Features, MAX_WQE, QpLayout, RingLayout, SrqLayout, wqe_size};
pub use driver::{CqOptions, Mlx5, QpOptions, Scatter};
pub(crate) use model::Mlx5Hardware;

use crate::family::Family;

const FAMILY: Family = Family("mlx5");
/// The PCI vendor id of Mellanox.
const VENDOR: u16 = 0x15b3;
/// What its devices report as their vendor: its IEEE identifier.
pub const VENDOR_ID: u32 = 0x02c9;
/// The version of its part of the ABI.
pub(crate) const DRIVER_ABI: u32 = 1;

/// The devices are Connect-IB, ConnectX-4 to 10, and the BlueFields.
pub(crate) fn serves((vendor, part): (u16, u16)) -> bool {
    let is_adapter = matches!(part, 0x1011..=0x101f | 0x1021 | 0x1023 | 0x1025 | 0x1027 | 0x2101);
    vendor == VENDOR && (is_adapter || matches!(part, 0xa2d2 | 0xa2d3 | 0xa2d6 | 0xa2dc | 0xa2df))
}
