//! What a cluster's files have in place of the machine's.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use adverb_linux::Host as Devices;
use adverb_linux::sysfs;
use anyhow::{Context, Result};
use rustix::fs::statvfs;
use rustix::mount::{self, MountFlags, MountPropagationFlags};

use super::directory::{self, TOP};
use super::layout::{Host, Layout};

/// Each host has its own.
pub const SHARED_MEMORY: &str = "/dev/shm";
/// The directories of sysfs that gain entries for the devices.
const PARENTS: [&str; 4] =
    ["/sys/class", "/sys/devices", "/sys/bus/pci/devices", "/sys/bus/pci/drivers"];

/// Gives the switch its own `/proc` and `/dev/shm`. From here on no mount reaches the machine.
pub fn prepare_machine() -> Result<()> {
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .context("detaching the cluster's mounts")?;
    mount_again("proc", "/proc", "/proc".as_ref())?;
    mount_empty(SHARED_MEMORY.as_ref())
}

/// Makes the changes that every host inherits.
pub fn prepare_shared(layout: Layout, devices: &Devices) -> Result<()> {
    let known = fs::read("/etc/hosts").context("reading /etc/hosts")?;
    replace("/etc/hosts", Path::new(TOP), [layout.name_table().into(), known].concat())?;
    // A resolver outside the cluster knows none of its names, and would send packets for it.
    if let Ok(services) = fs::read_to_string("/etc/nsswitch.conf") {
        let others = services.lines().filter(|line| !line.trim_start().starts_with("hosts"));
        let lines = Vec::from_iter(others.chain(["hosts: files\n"]));
        replace("/etc/nsswitch.conf", Path::new(TOP), lines.join("\n"))?;
    }
    let cache = Path::new("/var/run/nscd");
    if cache.is_dir() {
        mount_empty(cache)?;
    }
    parents().try_for_each(|parent| make_room(parent, devices))
}

/// Gives the host that this process has just entered its `/dev/shm`, name, interfaces and devices.
pub fn prepare_host(host: Host, devices: &Devices) -> Result<()> {
    std::env::set_current_dir(TOP)?;
    mount_empty(SHARED_MEMORY.as_ref())?;
    bind_directory(".".as_ref(), TOP.as_ref())?;
    bind_directory(&directory::of_host(host), &directory::local())?;
    if Path::new("/etc/hostname").exists() {
        replace("/etc/hostname", &directory::local(), format!("{host}\n"))?;
    }
    for parent in parents() {
        let added = sysfs::additions(devices, parent.as_bytes());
        for addition in added.iter().filter(|addition| addition.target.is_none()) {
            let path = Path::new(parent).join(&addition.name);
            let source = directory::local_sysfs().join(path.strip_prefix("/")?);
            fs::create_dir_all(&source)?;
            mount::mount_bind(&source, &path).with_context(|| format!("mounting {path:?}"))?;
        }
    }
    // A sysfs shows the interfaces of whoever mounted it. Covering all of /sys would hide its cgroups.
    with_staging(|staging| {
        mount_again("sysfs", "/sys", staging)?;
        ["class/net", "devices/virtual/net"]
            .iter()
            .try_for_each(|part| bind_directory(&staging.join(part), &Path::new("/sys").join(part)))
    })
}

/// A machine may have no PCI bus.
fn parents() -> impl Iterator<Item = &'static str> {
    PARENTS.into_iter().filter(|parent| rustix::fs::stat(*parent).is_ok())
}

/// Nothing can be added to a sysfs, so this covers `parent` with a copy that has the new entries.
fn make_room(parent: &str, devices: &Devices) -> Result<()> {
    with_staging(|staging| {
        mount_empty(staging)?;
        for entry in fs::read_dir(parent).with_context(|| format!("reading {parent}"))? {
            let entry = entry?;
            let (kind, copy) = (entry.file_type()?, staging.join(entry.file_name()));
            if sysfs::may_enter(entry.file_name().as_encoded_bytes()) {
                continue;
            } else if kind.is_symlink() {
                symlink(entry.path().read_link()?, copy)?;
            } else if kind.is_dir() {
                bind_directory(&entry.path(), &copy)?;
            }
        }
        for addition in sysfs::additions(devices, parent.as_bytes()) {
            match addition.target {
                Some(target) => symlink(target, staging.join(addition.name))?,
                None => fs::create_dir(staging.join(addition.name))?,
            }
        }
        bind_directory(staging, parent.as_ref())
    })
}

/// Lends `work` a directory to mount on, and unmounts that afterwards.
fn with_staging(work: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let staging = Path::new(TOP).join("staging");
    fs::create_dir_all(&staging)?;
    work(&staging)?;
    Ok(mount::unmount(&staging, mount::UnmountFlags::DETACH)?)
}

/// Mounts a new file system of the `kind` that is at `model`. In a user namespace Linux allows that
/// only with the same flags.
fn mount_again(kind: &str, model: &str, target: &Path) -> Result<()> {
    let kept = MountFlags::RDONLY | MountFlags::NOATIME | MountFlags::NODIRATIME;
    let flags = MountFlags::from_bits_retain(statvfs(model)?.f_flag.bits() as u32) & kept;
    let flags = flags | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount(kind, target, kind, flags, None).with_context(|| format!("mounting a new {model}"))
}

fn mount_empty(target: &Path) -> Result<()> {
    mount::mount("tmpfs", target, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, None)
        .with_context(|| format!("mounting a new {target:?}"))
}

fn bind_directory(source: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target)?;
    mount::mount_bind_recursive(source, target).with_context(|| format!("mounting {target:?}"))
}

/// Covers the file `target` with one that has this `text`, and lies in `home`.
fn replace(target: &str, home: &Path, text: impl AsRef<[u8]>) -> Result<()> {
    let source = home.join(target.trim_start_matches("/etc/"));
    fs::write(&source, text)?;
    mount::mount_bind(&source, target).with_context(|| format!("covering {target}"))
}
