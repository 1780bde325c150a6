//! A modelled device, with its Rust driver on top.

use std::marker::PhantomData;
use std::sync::Arc;

use adverb_nic::{Config, SoftDevice};
use adverb_uverbs::Channel;
use adverb_verbs::provider::{Context, Device};
use adverb_verbs::{
    DeviceAttributes, Error, GidEntry, Identity, Moderation, PortAttributes, PortCounters, Result,
    Transport, cm,
};

use super::channel::Model;
use super::{Hardware, Nameplate, Quirks};
use crate::driver::{Driver, DriverContext, Extras};

/// A modelled device of any family.
pub trait Modelled: Device {
    /// Who it is.
    fn nameplate(&self) -> Nameplate;

    /// What special care it needs.
    fn quirks(&self) -> Quirks;

    /// Opens its device file, for any driver.
    fn open_channel(&self) -> Result<Arc<dyn Channel>>;

    /// Runs its Rust driver on a channel that leads to its device file.
    fn drive(&self, channel: Arc<dyn Channel>) -> Result<Arc<dyn Context>>;

    /// The software NIC that it runs on.
    fn software_nic(&self) -> Arc<dyn Device>;

    /// The same device, with `layer` between the model and its software NIC.
    fn over(&self, layer: &dyn Fn(Arc<dyn Device>) -> Arc<dyn Device>) -> Arc<dyn Modelled>;
}

/// A device of the family `H` on the software NIC's fabric.
pub struct ModelDevice<H> {
    identity: Identity,
    nic: Arc<dyn Device>,
    pub(super) is_networked: bool,
    family: PhantomData<fn() -> H>,
}

impl<H: Hardware> ModelDevice<H> {
    /// The family has the last word on `config`.
    pub fn new(config: Config) -> Self {
        let Nameplate { prefix, transport, .. } = H::NAMEPLATE;
        let name = config.name.clone().or_else(|| Some(format!("{prefix}{}", config.index)));
        let config = H::configure(Config { name, statistics: true, ..config });
        let is_networked = config.net.is_some();
        let nic = Arc::new(SoftDevice::new(config));
        Self {
            identity: Identity { transport, ..nic.identity().clone() },
            nic,
            is_networked,
            family: PhantomData,
        }
    }

    pub(super) fn nic(&self) -> &dyn Device {
        &*self.nic
    }
}

impl<H: Hardware> Modelled for ModelDevice<H> {
    fn nameplate(&self) -> Nameplate {
        Nameplate { pci_id: (H::NAMEPLATE.pci_id.0, H::part()), ..H::NAMEPLATE }
    }

    fn quirks(&self) -> Quirks {
        H::QUIRKS
    }

    fn open_channel(&self) -> Result<Arc<dyn Channel>> {
        let device = Self { identity: self.identity.clone(), nic: self.nic.clone(), ..*self };
        Ok(Arc::new(Model::new(device)?))
    }

    fn drive(&self, channel: Arc<dyn Channel>) -> Result<Arc<dyn Context>> {
        Ok(Arc::new(DriverContext::<H::Driver>::open(channel)?))
    }

    fn software_nic(&self) -> Arc<dyn Device> {
        self.nic.clone()
    }

    fn over(&self, layer: &dyn Fn(Arc<dyn Device>) -> Arc<dyn Device>) -> Arc<dyn Modelled> {
        Arc::new(Self { identity: self.identity.clone(), nic: layer(self.nic.clone()), ..*self })
    }
}

impl<H: Hardware> Device for ModelDevice<H> {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn attributes(&self) -> Result<DeviceAttributes> {
        let mut nic = H::Driver::EXTRAS.limit(self.nic.attributes()?);
        if !H::Driver::EXTRAS.contains(Extras::TIMESTAMPS) {
            (nic.clock_khz, nic.timestamp_mask) = (0, 0);
        }
        if !H::Driver::EXTRAS.contains(Extras::MODERATION) {
            nic.max_moderation = Moderation::default();
        }
        nic.part_id = H::part().into();
        Ok(DeviceAttributes {
            firmware: H::Driver::firmware(H::firmware()),
            vendor_id: H::VENDOR_ID,
            ..H::attributes(nic)
        })
    }

    fn port(&self, port: u8) -> Result<PortAttributes> {
        self.nic.port(port).map(H::port)
    }

    fn gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        self.nic.gid(port, index)
    }

    fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.nic.pkey(port, index)
    }

    fn counters(&self, port: u8) -> Result<PortCounters> {
        self.nic.counters(port)
    }

    fn open(&self) -> Result<Arc<dyn Context>> {
        self.drive(self.open_channel()?)
    }

    fn create_cm_channel(&self) -> Result<Arc<dyn cm::Channel>> {
        if self.identity.transport != Transport::Unspecified {
            return self.nic.create_cm_channel();
        }
        // Programs take this errno to mean that the machine has no connection manager.
        Err(Error::new(libc::ENODEV, format!("{} has no connection manager", self.identity.name))
            .routine())
    }
}
