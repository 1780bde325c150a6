//! Broadcom's NetXtreme RoCE adapters: RC, UD and shared receive queues, behind one doorbell.

mod abi;
mod driver;
mod layouts;
mod model;
#[cfg(test)]
mod tests;

pub use driver::BnxtRe;
pub(crate) use model::BnxtReHardware;

use crate::family::Family;

const FAMILY: Family = Family("bnxt_re");
/// The PCI vendor id of Broadcom.
const VENDOR: u16 = 0x14e4;
/// The PCI device ids that the driver serves.
const PARTS: [u16; 32] = [
    0x1605, 0x1606, 0x1614, 0x16c0, 0x16c1, 0x16ce, 0x16cf, 0x16d6, 0x16d7, 0x16d8, 0x16d9, 0x16df,
    0x16e2, 0x16e3, 0x16e5, 0x16eb, 0x16ed, 0x16ef, 0x16f0, 0x16f1, 0x1750, 0x1751, 0x1752, 0x1760,
    0x1803, 0x1804, 0x1805, 0x1807, 0x1809, 0xd800, 0xd802, 0xd804,
];
/// The version of its part of the ABI.
pub(crate) const DRIVER_ABI: u32 = 1;

pub(crate) fn serves((vendor, part): (u16, u16)) -> bool {
    vendor == VENDOR && PARTS.contains(&part)
}
