//! QLogic's FastLinQ adapters: RC on RoCE or iWARP, with shared receive queues.

mod abi;
mod chain;
mod driver;
mod layouts;
mod model;
mod rules;

use std::sync::Arc;

use adverb_nic::{Config, Link};
pub use driver::Qedr;
use model::QedrHardware;

use crate::family::Family;
use crate::model::{ModelDevice, Modelled};

const FAMILY: Family = Family("qedr");
/// The PCI vendor id of QLogic.
const VENDOR: u16 = 0x1077;
/// The PCI device ids that the driver serves.
const PARTS: [u16; 12] = [
    0x1629, 0x1634, 0x1636, 0x1644, 0x1654, 0x1656, 0x1664, 0x1666, 0x8070, 0x8090, 0x8170, 0x8190,
];
/// The version of its part of the ABI.
const DRIVER_ABI: u32 = 8;

/// The model, on iWARP if `config` asks for that, and otherwise on RoCE.
pub(crate) fn model(config: Config) -> Arc<dyn Modelled> {
    match config.link {
        Link::Iwarp => Arc::new(ModelDevice::<QedrHardware<true>>::new(config)),
        _ => Arc::new(ModelDevice::<QedrHardware<false>>::new(config)),
    }
}

pub(crate) fn serves((vendor, part): (u16, u16), abi: u32) -> bool {
    vendor == VENDOR && PARTS.contains(&part) && abi == DRIVER_ABI
}
