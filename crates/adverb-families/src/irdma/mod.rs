//! Intel's irdma: the E810 on RoCE or iWARP, and the X722 before it on iWARP.

mod abi;
mod driver;
mod layouts;
mod model;
#[cfg(test)]
mod tests;

pub use driver::Irdma;
pub(crate) use model::{links, model};

use crate::family::Family;

const FAMILY: Family = Family("irdma");
/// The PCI vendor id of Intel.
const VENDOR: u16 = 0x8086;

pub(crate) fn serves((vendor, part): (u16, u16)) -> bool {
    vendor == VENDOR
        && matches!(
            part,
            // X722
            0x374c..=0x374d | 0x37cd..=0x37d3 | 0x37d9
            // E810
            | 0x1591..=0x1593 | 0x1599..=0x159b
            // E822 and E823
            | 0x124c..=0x124f | 0x151d | 0x188a..=0x188e | 0x1890..=0x1894 | 0x1897..=0x189a
        )
}
