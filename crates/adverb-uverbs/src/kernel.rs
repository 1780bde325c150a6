//! The kernel's devices: finding them in sysfs, and opening their files.

use std::fs::{self, File};
use std::io;
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use adverb_verbs::{
    Error, Gid, GidEntry, GidType, Identity, PortCounters, Result, Transport, ensure,
};

use crate::abi::{self, Command};
use crate::dma::DmaBuffer;
use crate::method::{CarryCommand, Invocation};
use crate::{Call, Channel, fork};

/// An RDMA device that the kernel has.
#[derive(Clone, Debug)]
pub struct KernelDevice {
    /// Its name, GUID and transport.
    pub identity: Identity,
    /// The name of its file in `/dev/infiniband`.
    pub file_name: String,
    /// The version of its driver's part of the ABI.
    pub driver_abi: u32,
    sysfs: PathBuf,
}

impl KernelDevice {
    /// The devices under `sysfs`, which is normally `/sys`, by name.
    pub fn list(sysfs: &Path) -> Result<Vec<Self>> {
        let class = sysfs.join("class/infiniband_verbs");
        let Ok(entries) = fs::read_dir(&class) else { return Ok(Vec::new()) };
        let version = number(&class.join("abi_version"))?;
        ensure!(
            version == abi::VERSION.into(),
            "the kernel's uverbs ABI is {version}, not {}",
            abi::VERSION
        );
        // An entry that is not a device, or is being removed, does not describe itself.
        let mut devices: Vec<_> =
            entries.flatten().filter_map(|entry| Self::describe(sysfs, &entry).ok()).collect();
        devices.sort_by(|a, b| a.identity.name.cmp(&b.identity.name));
        Ok(devices)
    }

    /// The vendor and device ids of a PCI device.
    pub fn pci_id(&self) -> Option<(u16, u16)> {
        let id =
            |name| number(&self.directory().join("device").join(name)).ok().map(|id| id as u16);
        id("vendor").zip(id("device"))
    }

    /// Whether it is Soft-RoCE, which alone names its network interface as its `parent`.
    pub fn is_rxe(&self) -> bool {
        self.directory().join("parent").is_file() && self.identity.transport == Transport::Ib
    }

    /// An entry of a port's GID table, or `None` if that entry is empty.
    pub fn gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        let read = |table| text(&self.port(port).join(format!("{table}/{index}")));
        let gid =
            read("gids").map_err(|_| Error::invalid(format!("port {port} has no GID {index}")))?;
        let Some(gid) = gid.parse().ok().filter(|gid: &Ipv6Addr| !gid.is_unspecified()) else {
            return Ok(None);
        };
        let interface = read("gid_attrs/ndevs").ok();
        let kind = match read("gid_attrs/types").as_deref() {
            Ok("RoCE v2") => GidType::RoceV2,
            Ok(_) if interface.is_some() => GidType::RoceV1,
            _ => GidType::Ib,
        };
        let index = |name| number(&self.sysfs.join(format!("class/net/{name}/ifindex"))).ok();
        Ok(Some(GidEntry {
            gid: Gid(gid.octets()),
            kind,
            interface: interface.and_then(index).unwrap_or(0) as u32,
        }))
    }

    /// An entry of a port's P_Key table.
    pub fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        let pkey = number(&self.port(port).join(format!("pkeys/{index}")));
        pkey.map(|pkey| pkey as u16)
            .map_err(|_| Error::invalid(format!("port {port} has no P_Key {index}")))
    }

    /// A port's standard counters.
    pub fn counters(&self, port: u8) -> Result<PortCounters> {
        let counter = |name| number(&self.port(port).join("counters").join(name));
        Ok(PortCounters {
            sent_packets: counter("port_xmit_packets")?,
            // The data counters count words.
            sent_bytes: 4 * counter("port_xmit_data")?,
            received_packets: counter("port_rcv_packets")?,
            received_bytes: 4 * counter("port_rcv_data")?,
            ..PortCounters::default()
        })
    }

    /// Opens its file, given the kernel's number for its `driver`.
    pub fn open(&self, driver: u32) -> Result<Arc<dyn Channel>> {
        let file = open_device_file(&self.file_name)?;
        DmaBuffer::serve_kernel();
        Ok(Arc::new(DeviceFile::new(file, self.identity.transport, driver)))
    }

    fn describe(sysfs: &Path, entry: &fs::DirEntry) -> Result<Self> {
        let name = text(&entry.path().join("ibdev"))?;
        let directory = sysfs.join("class/infiniband").join(&name);
        let guid = parse(&text(&directory.join("node_guid"))?.replace(':', ""), 16)?;
        let transport = match text(&directory.join("node_type"))?.split(':').next() {
            Some("1" | "2" | "3") => Transport::Ib,
            Some("4") => Transport::Iwarp,
            _ => Transport::Unspecified,
        };
        Ok(Self {
            identity: Identity { name, guid, transport },
            file_name: entry.file_name().to_string_lossy().into(),
            driver_abi: number(&entry.path().join("abi_version"))? as u32,
            sysfs: sysfs.into(),
        })
    }

    fn directory(&self) -> PathBuf {
        self.sysfs.join("class/infiniband").join(&self.identity.name)
    }

    fn port(&self, port: u8) -> PathBuf {
        self.directory().join(format!("ports/{port}"))
    }
}

struct DeviceFile {
    file: File,
    transport: Transport,
    /// The number of its driver, if commands can go by `ioctl`. Linux refuses a `write` once the
    /// process's credentials have changed, but before 5.0 it has no other way.
    driver: Option<u32>,
    regions: fork::Regions,
}

impl DeviceFile {
    fn new(file: File, transport: Transport, driver: u32) -> Self {
        let device = Self { file, transport, driver: None, regions: fork::Regions::default() };
        // A kernel that has the method finds this command too short.
        let mut empty =
            CarryCommand { number: abi::QueryDevice::NUMBER.into(), ..Default::default() };
        // SAFETY: it names no memory.
        let outcome = unsafe { device.carry(driver, &mut empty) };
        let has_method = outcome.is_err_and(|error| error.errno() == libc::ENOSPC);
        Self { driver: has_method.then_some(driver), ..device }
    }

    /// # Safety
    ///
    /// As for [`Channel::execute`].
    unsafe fn carry(&self, driver: u32, command: &mut CarryCommand) -> Result<()> {
        // SAFETY: the caller's promise.
        Invocation::framed(command, driver, |invocation| unsafe { self.invoke(invocation) })
    }
}

impl AsFd for DeviceFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Channel for DeviceFile {
    fn is_iwarp(&self) -> bool {
        self.transport == Transport::Iwarp
    }

    unsafe fn execute(&self, call: &mut Call<'_>) -> Result<()> {
        self.regions.follow(call, |call| match self.driver {
            // SAFETY: the caller's promise.
            Some(driver) => call.as_method(|command| unsafe { self.carry(driver, command) }),
            None => {
                call.framed(|frame| rustix::io::write(&self.file, frame).map(drop)).map_err(refused)
            }
        })
    }

    unsafe fn invoke(&self, invocation: &mut Invocation<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { invocation.send(self.as_fd()) }.map_err(refused)
    }
}

/// Opens a file in `/dev/infiniband`.
pub(crate) fn open_device_file(name: &str) -> Result<File> {
    let path = Path::new("/dev/infiniband").join(name);
    let file = File::options().read(true).write(true).open(&path);
    file.map_err(|error| Error::system(format_args!("opening {}", path.display()), error))
}

/// The kernel's refusal, which comes with no reason.
fn refused(errno: rustix::io::Errno) -> Error {
    let error = Error::system("the kernel refused", io::Error::from(errno));
    if error.errno() == libc::EOPNOTSUPP { error.routine() } else { error }
}

fn text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path)
        .map_err(|error| Error::system(format_args!("reading {}", path.display()), error))?;
    Ok(text.trim().into())
}

fn number(path: &Path) -> Result<u64> {
    let text = text(path)?;
    text.strip_prefix("0x").map_or_else(|| parse(&text, 10), |digits| parse(digits, 16))
}

fn parse(digits: &str, radix: u32) -> Result<u64> {
    u64::from_str_radix(digits, radix)
        .map_err(|_| Error::new(libc::EPROTO, format!("sysfs gave {digits:?} for a number")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_described_by_its_files() {
        let sysfs = tempfile::tempdir().unwrap();
        assert!(KernelDevice::list(sysfs.path()).unwrap().is_empty());
        for (path, text) in [
            ("infiniband_verbs/abi_version", "6"),
            ("infiniband_verbs/uverbs3/ibdev", "nic0"),
            ("infiniband_verbs/uverbs3/abi_version", "1"),
            ("infiniband/nic0/node_guid", "0011:2233:4455:6677"),
            ("infiniband/nic0/node_type", "4: RNIC"),
            ("infiniband/nic0/device/vendor", "0x1d0f"),
            ("infiniband/nic0/device/device", "0xefa1"),
            ("infiniband/nic0/ports/1/gids/0", "0000:0000:0000:0000:0000:ffff:c000:0201"),
            ("infiniband/nic0/ports/1/gids/1", "0000:0000:0000:0000:0000:0000:0000:0000"),
            ("infiniband/nic0/ports/1/gid_attrs/types/0", "RoCE v2"),
            ("infiniband/nic0/ports/1/gid_attrs/ndevs/0", "eth0"),
            ("net/eth0/ifindex", "7"),
        ] {
            let path = sysfs.path().join("class").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let [device] = &KernelDevice::list(sysfs.path()).unwrap()[..] else {
            panic!("not one device")
        };
        assert_eq!(
            device.identity,
            Identity {
                name: "nic0".into(),
                guid: 0x11_2233_4455_6677,
                transport: Transport::Iwarp
            }
        );
        assert_eq!((&*device.file_name, device.pci_id()), ("uverbs3", Some((0x1d0f, 0xefa1))));
        let gid = std::net::IpAddr::from([192, 0, 2, 1]).into();
        assert_eq!(
            device.gid(1, 0),
            Ok(Some(GidEntry { gid, kind: GidType::RoceV2, interface: 7 }))
        );
        assert_eq!(device.gid(1, 1), Ok(None));
        assert_eq!(device.gid(1, 2).unwrap_err().errno(), libc::EINVAL);
    }
}
