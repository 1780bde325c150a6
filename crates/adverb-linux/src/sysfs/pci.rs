//! A device's PCI function, as Linux's `pci-sysfs.c` shows one.

use std::fs;

use adverb_families::Nic;
use adverb_verbs::{LinkLayer, Result};

use super::device;
use super::names::PCI_DOMAIN;
use super::node::Folder;
use crate::host::{Adapter, Host};

const ETHERNET_CONTROLLER: u32 = 0x02_00_00;
const INFINIBAND_CONTROLLER: u32 = 0x02_07_00;
/// No company has this vendor id, which is the end of the software NIC's OUI.
const SOFT_IDS: (u16, u16) = (0x6164, 1);

/// Each device has a root bus to itself, since programs take a bus to be on one NUMA node.
fn bus(adapter: &Adapter) -> String {
    format!("{PCI_DOMAIN}:{:02x}", 0x10 + adapter.index)
}

pub fn address(adapter: &Adapter) -> String {
    format!("{}:00.0", bus(adapter))
}

/// The function's directory, from `/sys`.
pub fn path(adapter: &Adapter) -> String {
    format!("devices/pci{}/{}", bus(adapter), address(adapter))
}

/// Adds the function to `/sys`.
pub fn plug_in<'a>(sys: &mut Folder<'a>, host: &'a Host, adapter: &'a Adapter) {
    sys.shared("devices").directory(format_args!("pci{}", bus(adapter)), move |bus| {
        bus.directory(address(adapter), move |function| describe(function, host, adapter));
        Ok(())
    });
    sys.shared("bus/pci/devices")
        .link(address(adapter), format_args!("../../../{}", path(adapter)));
    let Some(name) = driver(adapter) else { return };
    sys.shared("bus/pci/drivers").directory(name, move |bound| {
        for adapter in host.adapters.iter().filter(|other| driver(other) == Some(name)) {
            bound.link(address(adapter), format_args!("../../../../{}", path(adapter)));
        }
        Ok(())
    });
}

fn driver(adapter: &Adapter) -> Option<&'static str> {
    adapter.nameplate.map(|nameplate| nameplate.driver)
}

fn describe<'a>(function: &mut Folder<'a>, host: &'a Host, adapter: &'a Adapter) -> Result<()> {
    describe_identity(function, adapter)?;
    describe_locality(function, usize::from(adapter.index), host.adapters.len());
    describe_link(function, adapter.kind);
    function.link("subsystem", "../../../bus/pci");
    if let Some(driver) = driver(adapter) {
        function.link("driver", format_args!("../../../bus/pci/drivers/{driver}"));
    }
    function.file("enable", 1);
    function.file("irq", 0);
    // No BAR can be mapped through sysfs, so all six and the ROM are shown as unassigned.
    function.bytes("resource", format!("{0:#018x} {0:#018x} {0:#018x}\n", 0).repeat(7).into());
    device::attach(function, host, adapter);
    Ok(())
}

fn describe_identity(function: &mut Folder<'_>, adapter: &Adapter) -> Result<()> {
    let (vendor, part) = adapter.nameplate.map_or(SOFT_IDS, |nameplate| nameplate.pci_id);
    let class = match adapter.device.port(1)?.link_layer {
        LinkLayer::InfiniBand => INFINIBAND_CONTROLLER,
        _ => ETHERNET_CONTROLLER,
    };
    for prefix in ["", "subsystem_"] {
        function.file(format_args!("{prefix}vendor"), format_args!("{vendor:#06x}"));
        function.file(format_args!("{prefix}device"), format_args!("{part:#06x}"));
    }
    function.file("class", format_args!("{class:#08x}"));
    function.file("revision", "0x00");
    function.bytes("config", configuration_header(vendor, part, class));

    let [_, base, subclass, interface] = class.to_be_bytes();
    let alias = format!(
        "pci:v{vendor:08X}d{part:08X}sv{vendor:08X}sd{part:08X}\
         bc{base:02X}sc{subclass:02X}i{interface:02X}"
    );
    let bound = driver(adapter).map(|name| format!("DRIVER={name}\n")).unwrap_or_default();
    let (ids, slot) = (format!("{vendor:04X}:{part:04X}"), address(adapter));
    let uevent = format!(
        "{bound}PCI_CLASS={class:X}\nPCI_ID={ids}\nPCI_SUBSYS_ID={ids}\nPCI_SLOT_NAME={slot}\n\
         MODALIAS={alias}"
    );
    function.file("uevent", uevent);
    function.file("modalias", alias);
    Ok(())
}

/// The 64 bytes of configuration space that Linux lets any user read.
fn configuration_header(vendor: u16, part: u16, class: u32) -> Vec<u8> {
    const MEMORY_AND_BUS_MASTER: u32 = 0b110;
    let (ids, mut words) = (u32::from(part) << 16 | u32::from(vendor), [0; 16]);
    (words[0], words[1], words[2], words[11]) = (ids, MEMORY_AND_BUS_MASTER, class << 8, ids);
    words.map(u32::to_le_bytes).concat()
}

/// Shares the machine's NUMA nodes out in order. Programs bind memory to a device's node, so it
/// must be a real one.
fn describe_locality(function: &mut Folder<'_>, index: usize, devices: usize) {
    const NODES: &str = "/sys/devices/system/node";
    let number =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok();
    let entries = fs::read_dir(NODES).into_iter().flatten().flatten();
    let mut nodes: Vec<i32> = entries.filter_map(number).collect();
    nodes.sort_unstable();
    let node = nodes.get(index * nodes.len() / devices).copied().unwrap_or(-1);
    function.file("numa_node", node);

    let list = fs::read_to_string(format!("{NODES}/node{node}/cpulist"))
        .or_else(|_| fs::read_to_string("/sys/devices/system/cpu/online"))
        .unwrap_or("0".into());
    function.file("local_cpulist", list.trim());
    function.file("local_cpus", cpu_mask(list.trim()));
}

/// A list such as `0-3,8` as a mask: words of 32 bits, the highest first.
fn cpu_mask(list: &str) -> String {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    let mut words = vec![0u32];
    for cpu in list.split(',').filter_map(range).flatten() {
        words.resize(words.len().max(cpu / 32 + 1), 0);
        words[cpu / 32] |= 1 << (cpu % 32);
    }
    Vec::from_iter(words.iter().rev().map(|word| format!("{word:08x}"))).join(",")
}

/// The software NIC has no link, or UCX would hold its estimates of bandwidth to that.
fn describe_link(function: &mut Folder<'_>, kind: Nic) {
    let (gigatransfers, lanes) = match kind {
        Nic::Soft | Nic::Host => return,
        Nic::Qedr => (8, 8),
        Nic::Mlx5 | Nic::Efa | Nic::BnxtRe | Nic::Irdma => (16, 16),
    };
    for which in ["current", "max"] {
        let speed = format!("{gigatransfers}.0 GT/s PCIe");
        function.file(format_args!("{which}_link_speed"), speed);
        function.file(format_args!("{which}_link_width"), lanes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cpus_becomes_a_mask() {
        assert_eq!(cpu_mask("0-3,8"), "0000010f");
        assert_eq!(cpu_mask("31-32,64"), "00000001,00000001,80000000");
        assert_eq!(cpu_mask(""), "00000000");
    }
}
