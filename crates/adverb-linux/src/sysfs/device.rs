//! A device and its ports, in the formats of Linux's `sysfs-class-infiniband` ABI.

use adverb_families::Nic;
use adverb_verbs::{GidEntry, GidType, PortAttributes, PortCounters, Result, Transport};

use super::node::Folder;
use super::pci;
use crate::counters;
use crate::host::{Adapter, Host, interface_name};

/// Adds the device, its node and its interfaces to the directory of its PCI function.
pub fn attach<'a>(function: &mut Folder<'a>, host: &'a Host, adapter: &'a Adapter) {
    function.directory("infiniband", move |class| {
        class.directory(adapter.name(), move |device| describe_device(device, adapter));
        Ok(())
    });
    function.directory("infiniband_verbs", move |class| {
        class.directory(adapter.verbs_node(), move |node| {
            join_class(node, "infiniband_verbs", adapter);
            node.file("ibdev", adapter.name());
            // Without these, a stock libibverbs passes over a device.
            if let Some(nameplate) = adapter.nameplate {
                node.file("abi_version", nameplate.driver_abi);
                // The numbers of `/dev/null`.
                node.file("dev", "1:3");
            }
            Ok(())
        });
        Ok(())
    });
    let nodes = move || {
        let ports = host.management_ports().enumerate();
        ports.filter(move |(_, (owner, _))| owner.index == adapter.index)
    };
    if nodes().next().is_some() {
        function.directory("infiniband_mad", move |class| {
            for (number, (_, port)) in nodes() {
                class.directory(format_args!("umad{number}"), move |node| {
                    join_class(node, "infiniband_mad", adapter);
                    node.file("ibdev", adapter.name());
                    node.file("port", port);
                    Ok(())
                });
            }
            Ok(())
        });
    }
    let interfaces = move || -> Result<Vec<_>> {
        let each = (1..=adapter.ports).map(|port| adapter.interfaces(port));
        let all = each.collect::<Result<Vec<_>>>()?;
        Ok(all.into_iter().flatten().filter_map(interface_name).collect())
    };
    // A device with no interface, such as EFA, does not have the folder.
    if interfaces().is_ok_and(|names| !names.is_empty()) {
        function.directory("net", move |class| {
            for name in interfaces()? {
                class.link(&name, format_args!("/sys/class/net/{name}"));
            }
            Ok(())
        });
    }
}

/// The links that every member of a class has.
fn join_class(member: &mut Folder<'_>, class: &str, adapter: &Adapter) {
    member.link("device", format_args!("../../../{}", pci::address(adapter)));
    member.link("subsystem", format_args!("../../../../../class/{class}"));
}

fn describe_device<'a>(folder: &mut Folder<'a>, adapter: &'a Adapter) -> Result<()> {
    let (identity, attributes) = (adapter.device.identity(), adapter.device.attributes()?);
    let (node_type, node_type_name) = adapter.node_type();
    join_class(folder, "infiniband", adapter);
    folder.file("uevent", format_args!("NAME={}", identity.name));
    folder.file("node_type", format_args!("{node_type}: {node_type_name}"));
    folder.file("node_desc", &identity.name);
    folder.file("node_guid", groups(&attributes.guid.to_be_bytes()));
    folder.file("sys_image_guid", groups(&attributes.system_guid.to_be_bytes()));
    folder.file("fw_ver", &attributes.firmware);
    folder.file("hw_rev", format_args!("{:x}", attributes.hardware_version));
    let part = attributes.part_id;
    let hca_type = match adapter.kind {
        Nic::Mlx5 => format!("MT{part}"),
        Nic::BnxtRe => format!("{part:#x}"),
        Nic::Qedr if identity.transport == Transport::Iwarp => format!("FastLinQ QL{part:x} iWARP"),
        Nic::Qedr => format!("FastLinQ QL{part:x} RoCE"),
        _ => "adverb".into(),
    };
    folder.file("hca_type", hca_type);
    // Of the families' kernel drivers, only mlx5's has this.
    match adapter.kind {
        Nic::Mlx5 => folder.file("board_id", "MT_0000000222"),
        Nic::Soft => folder.file("board_id", "adverb"),
        _ => {}
    }
    folder.directory("ports", move |ports| {
        for number in 1..=adapter.ports {
            ports.directory(number, move |port| describe_port(port, adapter, number));
        }
        Ok(())
    });
    Ok(())
}

fn describe_port<'a>(folder: &mut Folder<'a>, adapter: &'a Adapter, number: u8) -> Result<()> {
    let (device, port) = (&adapter.device, adapter.device.port(number)?);
    describe_state(folder, &port);
    folder.directory("counters", move |folder| {
        describe_counters(folder, &device.counters(number)?);
        Ok(())
    });
    folder.directory("hw_counters", move |folder| {
        let all = counters::hardware(adapter.kind, &device.counters(number)?);
        all.into_iter().for_each(|(name, count)| folder.file(name, count));
        Ok(())
    });
    folder.directory("pkeys", move |folder| {
        for index in 0..port.pkey_table_len {
            folder.file(index, format_args!("{:#06x}", device.pkey(number, index)?));
        }
        Ok(())
    });
    let each_gid = move |describe: fn(Option<GidEntry>) -> Option<String>| {
        move |folder: &mut Folder<'a>| {
            for (index, entry) in adapter.gids(number)?.into_iter().enumerate() {
                describe(entry).into_iter().for_each(|line| folder.file(index, line));
            }
            Ok(())
        }
    };
    folder.directory("gids", each_gid(|it| Some(groups(&it.map_or([0; 16], |it| it.gid.0)))));
    folder.directory("gid_attrs", move |folder| {
        folder.directory("types", each_gid(|entry| Some(gid_type(entry?.kind).into())));
        folder.directory("ndevs", each_gid(|entry| interface_name(entry?.interface)));
        Ok(())
    });
    Ok(())
}

fn describe_state(folder: &mut Folder<'_>, port: &PortAttributes) {
    const PHYSICAL_STATES: [&str; 7] = [
        "Sleep",
        "Polling",
        "Disabled",
        "PortConfigurationTraining",
        "LinkUp",
        "LinkErrorRecovery",
        "Phy Test",
    ];
    let physical = usize::from(port.physical_state);
    let physical_name = PHYSICAL_STATES.get(physical.wrapping_sub(1)).unwrap_or(&"<unknown>");
    folder.file("state", format_args!("{}: {}", port.state as u32, port.state));
    folder.file("phys_state", format_args!("{physical}: {physical_name}"));
    folder.file("link_layer", port.link_layer);
    folder.file("rate", rate(port.width, port.speed));
    folder.file("cap_mask", format_args!("{:#010x}", port.capabilities));
    folder.file("lid", format_args!("{:#x}", port.lid.0));
    folder.file("lid_mask_count", 0);
    folder.file("sm_lid", format_args!("{:#x}", port.sm_lid.0));
    folder.file("sm_sl", 0);
}

fn describe_counters(folder: &mut Folder<'_>, counters: &PortCounters) {
    // InfiniBand counts data in words of four bytes.
    folder.file("port_xmit_data", counters.sent_bytes / 4);
    folder.file("port_rcv_data", counters.received_bytes / 4);
    folder.file("port_xmit_packets", counters.sent_packets);
    folder.file("port_rcv_packets", counters.received_packets);
}

fn gid_type(kind: GidType) -> &'static str {
    match kind {
        GidType::Ib | GidType::RoceV1 => "IB/RoCE v1",
        GidType::RoceV2 => "RoCE v2",
    }
}

/// Hexadecimal, in groups of two bytes.
fn groups(bytes: &[u8]) -> String {
    Vec::from_iter(bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))).join(":")
}

fn rate(width: u8, speed: u8) -> String {
    let lanes = match width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    let (gigabits, name) = match speed {
        2 => (5.0, "DDR"),
        4 => (10.0, "QDR"),
        8 => (10.0, "FDR10"),
        16 => (14.0, "FDR"),
        32 => (25.0, "EDR"),
        64 => (50.0, "HDR"),
        128 => (100.0, "NDR"),
        _ => (2.5, "SDR"),
    };
    format!("{} Gb/sec ({lanes}X {name})", gigabits * f64::from(lanes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_and_identifiers_are_written_as_linux_writes_them() {
        assert_eq!(rate(2, 32), "100 Gb/sec (4X EDR)");
        assert_eq!(rate(1, 1), "2.5 Gb/sec (1X SDR)");
        assert_eq!(groups(&0x0261_00ff_fe76_0001_u64.to_be_bytes()), "0261:00ff:fe76:0001");
    }
}
