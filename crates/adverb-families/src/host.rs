//! The kernel's devices, each under the driver of its family.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use adverb_uverbs::{Channel, KernelCm, KernelDevice, driver_numbers};
use adverb_verbs::provider::{Context, Device};
use adverb_verbs::{
    DeviceAttributes, GidEntry, Identity, PortAttributes, PortCounters, Result, cm,
};

use crate::driver::{Driver, DriverContext};
use crate::{bnxt_re, efa, irdma, mlx5, qedr, rxe};

/// The devices under `sysfs` that have a driver here. Each of the others gets a warning.
pub fn devices(sysfs: &Path) -> Result<Vec<Arc<dyn Device>>> {
    let devices = KernelDevice::list(sysfs)?;
    let numbers = if devices.is_empty() { Default::default() } else { driver_numbers() };
    let driven = |device: KernelDevice| {
        let number = numbers.get(&device.identity.name).copied();
        drive(device, number).inspect_err(|reason| log::warn!("{reason}")).ok()
    };
    Ok(devices.into_iter().filter_map(driven).collect())
}

/// How a family's devices are known.
struct Family {
    /// The kernel's number for its driver, from `enum rdma_driver_id`.
    number: u32,
    /// The version of its part of the ABI, unless that is agreed when a device is opened.
    abi: Option<u32>,
    /// Whether a device is its own, where the kernel does not name the driver.
    serves: fn(&KernelDevice) -> bool,
    drives: fn(KernelDevice, u32) -> Arc<dyn Device>,
}

const FAMILIES: [Family; 6] = [
    Family {
        number: 6,
        abi: Some(bnxt_re::DRIVER_ABI),
        serves: |device| device.pci_id().is_some_and(bnxt_re::serves),
        drives: HostDevice::<bnxt_re::BnxtRe>::shared,
    },
    Family {
        number: 17,
        abi: Some(efa::DRIVER_ABI),
        serves: |device| device.pci_id().is_some_and(efa::serves),
        drives: HostDevice::<efa::Efa>::shared,
    },
    Family {
        number: 9,
        abi: None,
        serves: |device| device.pci_id().is_some_and(irdma::serves),
        drives: HostDevice::<irdma::Irdma>::shared,
    },
    Family {
        number: 1,
        abi: Some(mlx5::DRIVER_ABI),
        serves: |device| device.pci_id().is_some_and(mlx5::serves),
        drives: HostDevice::<mlx5::Mlx5>::shared,
    },
    Family {
        number: 11,
        abi: Some(qedr::DRIVER_ABI),
        serves: |device| device.pci_id().is_some_and(qedr::serves),
        drives: HostDevice::<qedr::Qedr>::shared,
    },
    Family {
        number: 14,
        abi: Some(rxe::DRIVER_ABI),
        serves: KernelDevice::is_rxe,
        drives: HostDevice::<rxe::Rxe>::shared,
    },
];

/// Finds the family of a device, by the `number` of its driver if the kernel has told that.
fn drive(device: KernelDevice, number: Option<u32>) -> Result<Arc<dyn Device>, String> {
    let abi = device.driver_abi;
    let suits = |family: &&Family| {
        number.map_or_else(|| (family.serves)(&device), |number| number == family.number)
            && family.abi.is_none_or(|known| known == abi)
    };
    if let Some(family) = FAMILIES.iter().find(suits) {
        return Ok((family.drives)(device, family.number));
    }
    let id = device.pci_id().map(|(vendor, part)| format!("PCI {vendor:04x}:{part:04x}, "));
    Err(format!(
        "the device {:?} ({}ABI {abi}) is left out: there are drivers for bnxt_re, efa, irdma, \
         mlx5, qedr and rxe only",
        device.identity.name,
        id.unwrap_or_default()
    ))
}

/// A device's open contexts. The kernel answers queries only in one, and each holds scarce pages of
/// doorbells.
struct Contexts<D: Driver> {
    open_file: Box<dyn Fn() -> Result<Arc<dyn Channel>> + Send + Sync>,
    open: Mutex<Vec<Weak<DriverContext<D>>>>,
}

impl<D: Driver> Contexts<D> {
    fn new(open_file: impl Fn() -> Result<Arc<dyn Channel>> + Send + Sync + 'static) -> Self {
        Self { open_file: Box::new(open_file), open: Mutex::default() }
    }

    fn open(&self) -> Result<Arc<DriverContext<D>>> {
        let context = Arc::new(DriverContext::open((self.open_file)()?)?);
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|known| known.strong_count() != 0);
        open.push(Arc::downgrade(&context));
        Ok(context)
    }

    /// The latest that is still open, or else a new one.
    fn any(&self) -> Result<Arc<DriverContext<D>>> {
        let open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let latest = open.iter().rev().find_map(Weak::upgrade);
        drop(open);
        latest.map_or_else(|| self.open(), Ok)
    }
}

struct HostDevice<D: Driver> {
    device: KernelDevice,
    contexts: Contexts<D>,
}

impl<D: Driver> HostDevice<D> {
    fn shared(device: KernelDevice, driver: u32) -> Arc<dyn Device> {
        let opened = device.clone();
        Arc::new(Self { device, contexts: Contexts::new(move || opened.open(driver)) })
    }
}

impl<D: Driver> Device for HostDevice<D> {
    fn identity(&self) -> &Identity {
        &self.device.identity
    }

    fn attributes(&self) -> Result<DeviceAttributes> {
        Ok(self.contexts.any()?.attributes())
    }

    fn port(&self, port: u8) -> Result<PortAttributes> {
        self.contexts.any()?.port(port)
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
        Ok(self.contexts.open()?)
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
    fn a_query_uses_a_context_that_is_open() {
        let fabric = tempfile::tempdir().unwrap();
        let model = crate::Nic::Mlx5.model(&crate::rig::config(&fabric)).unwrap();
        let contexts = Contexts::<mlx5::Mlx5>::new(move || model.open_channel());
        let [first, second] = [(); 2].map(|()| contexts.open().unwrap());
        assert!(Arc::ptr_eq(&contexts.any().unwrap(), &second));
        drop(second);
        assert!(Arc::ptr_eq(&contexts.any().unwrap(), &first));
        drop(first);
        assert!(contexts.any().unwrap().port(1).is_ok());
    }

    #[test]
    fn a_device_gets_its_family_or_is_named() {
        let matched = |vendor, part, abi, number| {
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
            drive(device, number).map(|device| device.identity().name.clone())
        };
        // A subfunction has no PCI ids, and a chip may be newer than the list of them.
        assert!(matched("", "", "1", Some(1)).is_ok());
        assert!(matched("0x15b3", "0x1099", "1", Some(1)).is_ok());
        assert!(matched("0x15b3", "0x1099", "2", Some(1)).is_err());
        assert!(matched("0x15b3", "0x101d", "1", Some(2)).is_err());
        let outcome = |vendor, part, abi| matched(vendor, part, abi, None);
        assert!(["0x1025", "0xa2df"].iter().all(|part| outcome("0x15b3", part, "1").is_ok()));
        assert_eq!(outcome("0x1d0f", "0xefa2", "1").unwrap(), "nic0");
        assert!(outcome("0x1d0f", "0xefa2", "2").is_err());
        assert!(outcome("0x15b3", "0x101d", "1").is_ok());
        let reason = outcome("0x15b3", "0x1007", "1").unwrap_err();
        assert!(reason.starts_with(r#"the device "nic0" (PCI 15b3:1007, ABI 1) is left out"#));
    }
}
