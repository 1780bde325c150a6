//! The kernel's devices, each under the driver of its family.

use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use adverb_uverbs::{KernelCm, KernelDevice};
use adverb_verbs::provider::{Context, Device};
use adverb_verbs::{
    DeviceAttributes, GidEntry, Identity, PortAttributes, PortCounters, Result, cm,
};

use crate::driver::{Driver, DriverContext};
use crate::{bnxt_re, efa, irdma, mlx5, qedr, rxe};

/// The devices under `sysfs` that have a driver here. Each of the others gets a warning.
pub fn devices(sysfs: &Path) -> Result<Vec<Arc<dyn Device>>> {
    let driven = |device| drive(device).inspect_err(|reason| log::warn!("{reason}")).ok();
    Ok(KernelDevice::list(sysfs)?.into_iter().filter_map(driven).collect())
}

/// Whether a family serves a PCI vendor and device id, with this version of its part of the ABI.
type Serves = fn((u16, u16), u32) -> bool;
type Drives = fn(KernelDevice) -> Arc<dyn Device>;

const PCI_FAMILIES: [(Serves, Drives); 5] = [
    (bnxt_re::serves, HostDevice::<bnxt_re::BnxtRe>::shared),
    (efa::serves, HostDevice::<efa::Efa>::shared),
    (irdma::serves, HostDevice::<irdma::Irdma>::shared),
    (mlx5::serves, HostDevice::<mlx5::Mlx5>::shared),
    (qedr::serves, HostDevice::<qedr::Qedr>::shared),
];

fn drive(device: KernelDevice) -> Result<Arc<dyn Device>, String> {
    let (id, abi) = (device.pci_id(), device.driver_abi);
    if let Some((_, drives)) =
        id.and_then(|id| PCI_FAMILIES.iter().find(|(serves, _)| serves(id, abi)))
    {
        return Ok(drives(device));
    }
    if device.is_rxe() && abi == rxe::DRIVER_ABI {
        return Ok(HostDevice::<rxe::Rxe>::shared(device));
    }
    let id = id.map(|(vendor, part)| format!("PCI {vendor:04x}:{part:04x}, ")).unwrap_or_default();
    Err(format!(
        "the device {:?} ({id}ABI {abi}) is left out: there are drivers for bnxt_re, efa, irdma, \
         mlx5, qedr and rxe only",
        device.identity.name
    ))
}

struct HostDevice<D> {
    device: KernelDevice,
    driver: PhantomData<fn() -> D>,
}

impl<D: Driver> HostDevice<D> {
    fn shared(device: KernelDevice) -> Arc<dyn Device> {
        Arc::new(Self { device, driver: PhantomData })
    }

    /// The kernel answers queries only in a context.
    fn context(&self) -> Result<DriverContext<D>> {
        DriverContext::open(self.device.open()?)
    }
}

impl<D: Driver> Device for HostDevice<D> {
    fn identity(&self) -> &Identity {
        &self.device.identity
    }

    fn attributes(&self) -> Result<DeviceAttributes> {
        Ok(self.context()?.attributes())
    }

    fn port(&self, port: u8) -> Result<PortAttributes> {
        self.context()?.port(port)
    }

    fn gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        self.device.gid(port, index)
    }

    fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.device.pkey(port, index)
    }

    fn counters(&self, port: u8) -> Result<PortCounters> {
        self.device.counters(port)
    }

    fn open(&self) -> Result<Arc<dyn Context>> {
        Ok(Arc::new(self.context()?))
    }

    fn create_cm_channel(&self) -> Result<Arc<dyn cm::Channel>> {
        Ok(Arc::new(KernelCm::open()?))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_device_gets_its_family_or_is_named() {
        let outcome = |vendor, part, abi| {
            let sysfs = tempfile::tempdir().unwrap();
            for (path, text) in [
                ("infiniband_verbs/abi_version", "6"),
                ("infiniband_verbs/uverbs0/ibdev", "nic0"),
                ("infiniband_verbs/uverbs0/abi_version", abi),
                ("infiniband/nic0/node_guid", "0011:2233:4455:6677"),
                ("infiniband/nic0/node_type", "1: CA"),
                ("infiniband/nic0/device/vendor", vendor),
                ("infiniband/nic0/device/device", part),
            ] {
                let path = sysfs.path().join("class").join(path);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
            }
            let device = KernelDevice::list(sysfs.path()).unwrap().remove(0);
            drive(device).map(|device| device.identity().name.clone())
        };
        assert_eq!(outcome("0x1d0f", "0xefa2", "1").unwrap(), "nic0");
        assert!(outcome("0x1d0f", "0xefa2", "2").is_err());
        assert!(outcome("0x15b3", "0x101d", "1").is_ok());
        let reason = outcome("0x15b3", "0x1007", "1").unwrap_err();
        assert!(reason.starts_with(r#"the device "nic0" (PCI 15b3:1007, ABI 1) is left out"#));
    }
}
