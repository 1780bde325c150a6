//! Intel's irdma: the E810 on RoCE or iWARP, and the X722 before it on iWARP.

mod abi;
mod driver;
mod geometry;
mod layouts;
mod model;

use std::sync::Arc;

use adverb_nic::{Config, Link};
pub use driver::Irdma;
use model::{IrdmaHardware, Variant};

use crate::family::Family;
use crate::model::{ModelDevice, Modelled};

const FAMILY: Family = Family("irdma");
/// The PCI vendor id of Intel.
const VENDOR: u16 = 0x8086;

/// The model of the [`Variant`] in the environment. Opening it reports a word that names none.
pub(crate) fn model(config: Config) -> Arc<dyn Modelled> {
    match (Variant::from_env(), config.link) {
        (Ok(Variant::X722), _) => Arc::new(ModelDevice::<IrdmaHardware<true, true>>::new(config)),
        (_, Link::Iwarp) => Arc::new(ModelDevice::<IrdmaHardware<false, true>>::new(config)),
        _ => Arc::new(ModelDevice::<IrdmaHardware<false, false>>::new(config)),
    }
}

/// The links that the [`Variant`] in the environment has.
pub(crate) fn links() -> &'static [Link] {
    match Variant::from_env() {
        Ok(Variant::X722) => &[Link::Iwarp],
        _ => &[Link::Roce, Link::Iwarp],
    }
}

/// The version of its ABI is agreed when the device is opened.
pub(crate) fn serves((vendor, part): (u16, u16), _: u32) -> bool {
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
