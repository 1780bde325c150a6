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

fn drive(device: KernelDevice) -> Result<Arc<dyn Device>, String> {
    let (name, abi) = (device.identity.name.clone(), device.driver_abi);
    match device.pci_id() {
        Some((efa::VENDOR, part)) if efa::PARTS.contains(&part) && abi == efa::DRIVER_ABI => {
            Ok(HostDevice::<efa::Efa>::shared(device))
        }
        Some((bnxt_re::VENDOR, part))
            if bnxt_re::PARTS.contains(&part) && abi == bnxt_re::DRIVER_ABI =>
        {
            Ok(HostDevice::<bnxt_re::BnxtRe>::shared(device))
        }
        Some((qedr::VENDOR, part)) if qedr::PARTS.contains(&part) && abi == qedr::DRIVER_ABI => {
            Ok(HostDevice::<qedr::Qedr>::shared(device))
        }
        Some((irdma::VENDOR, part)) if irdma::serves(part) => {
            Ok(HostDevice::<irdma::Irdma>::shared(device))
        }
        Some((mlx5::VENDOR, part)) if mlx5::serves(part) && abi == mlx5::DRIVER_ABI => {
            Ok(HostDevice::<mlx5::Mlx5>::shared(device))
        }
        _ if device.is_rxe() && abi == rxe::DRIVER_ABI => {
            Ok(HostDevice::<rxe::Rxe>::shared(device))
        }
        id => {
            let id = id
                .map(|(vendor, part)| format!("PCI {vendor:04x}:{part:04x}, "))
                .unwrap_or_default();
            Err(format!(
                "the device {name:?} ({id}ABI {abi}) is left out: there are drivers for bnxt_re, efa, irdma, mlx5, qedr and rxe only"
            ))
        }
    }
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
