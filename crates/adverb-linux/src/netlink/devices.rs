//! The answers about devices, ports and counters.

use adverb_families::Nic;
use adverb_verbs::{Error, LinkLayer, Result, Transport};

use super::message::{Attributes, Key};
use super::{Request, handle};
use crate::counters;
use crate::host::{Adapter, interface_name};

/// As `fill_dev_info`.
pub fn device(adapter: &Adapter) -> Result<Attributes> {
    let attributes = adapter.device.attributes()?;
    let answer = handle(adapter)
        .with(Key::PortIndex, u32::from(adapter.ports))
        .with(Key::CapFlags, attributes.capabilities.bits())
        .with_text(Key::FwVersion, &attributes.firmware)
        .with(Key::NodeGuid, attributes.guid)
        .with(Key::SysImageGuid, attributes.system_guid)
        .with(Key::DevNodeType, adapter.node_type().0)
        .with(Key::DevDim, false);
    let protocol = match (adapter.device.identity().transport, adapter.device.port(1)?.link_layer) {
        (Transport::Unspecified, _) => return Ok(answer),
        (Transport::Iwarp, _) => "iw",
        (Transport::Ib, LinkLayer::InfiniBand) => "ib",
        (Transport::Ib, _) => "roce",
    };
    Ok(answer.with_text(Key::DevProtocol, protocol))
}

/// As `fill_port_info`.
pub fn port(adapter: &Adapter, number: u8) -> Result<Attributes> {
    let port = adapter.device.port(number)?;
    let answer = port_handle(adapter, number)
        .with(Key::PortState, port.state as u8)
        .with(Key::PortPhysState, port.physical_state);
    if port.link_layer == LinkLayer::InfiniBand {
        let gid = adapter.device.gid(number, 0)?.map_or([0; 16], |entry| entry.gid.0);
        return Ok(answer
            .with(Key::CapFlags, u64::from(port.capabilities))
            .with(Key::SubnetPrefix, (u128::from_be_bytes(gid) >> 64) as u64)
            .with(Key::Lid, u32::from(port.lid.0))
            .with(Key::SmLid, u32::from(port.sm_lid.0))
            .with(Key::Lmc, 0u8));
    }
    let index = adapter.interfaces(number)?.first().copied();
    Ok(match index.zip(index.and_then(interface_name)) {
        Some((index, name)) => answer.with(Key::NdevIndex, index).with_text(Key::NdevName, &name),
        None => answer,
    })
}

/// Devices are seen from every network namespace, and a fork leaves registered pages to the parent.
pub fn system() -> Attributes {
    Attributes::default().with(Key::SysNetnsMode, true).with(Key::SysCopyOnFork, true)
}

/// The node that a stock libibverbs opens, and the driver that it needs.
pub fn node(request: &Request<'_>) -> Result<Attributes> {
    /// The numbers of `/dev/null`.
    const NUMBERS: u64 = 1 << 8 | 3;
    let (adapter, none) = (request.adapter()?, || Error::unsupported("such a node").routine());
    let is_for_verbs = request.attributes.get(Key::ChardevType) == Some(b"uverbs\0");
    let nameplate = adapter.nameplate.filter(|_| is_for_verbs).ok_or_else(none)?;
    // `enum rdma_driver_id`.
    let driver: u32 = match adapter.kind {
        Nic::Mlx5 => 1,
        Nic::BnxtRe => 6,
        Nic::Irdma => 9,
        Nic::Qedr => 11,
        Nic::Efa => 17,
        Nic::Soft | Nic::Host => return Err(none()),
    };
    Ok(Attributes::default()
        .with(Key::UverbsDriverId, driver)
        .with(Key::Chardev, NUMBERS)
        .with(Key::ChardevAbi, u64::from(nameplate.driver_abi))
        .with_text(Key::ChardevName, &adapter.verbs_node()))
}

/// A port's counters. No QP or region has a set of its own, so those lists are empty.
pub fn statistics(request: &Request<'_>) -> Result<Vec<Attributes>> {
    const NO_MODE: u32 = 0;
    let adapter = request.adapter()?;
    Ok(match request.attributes.number(Key::StatRes) {
        None => vec![counters(adapter, request.port()?)?],
        Some(_) if request.is_dump => Vec::new(),
        Some(_) => vec![port_handle(adapter, request.port()?).with(Key::StatMode, NO_MODE)],
    })
}

/// The same counters as in sysfs.
pub fn counters(adapter: &Adapter, port: u8) -> Result<Attributes> {
    let all = counters::hardware(adapter.kind, &adapter.device.counters(port)?);
    let entries = all.into_iter().zip(0u32..).map(|((name, count), index)| {
        Attributes::default()
            .with_text(Key::StatHwcounterEntryName, name)
            .with(Key::StatHwcounterEntryValue, count)
            .with(Key::StatHwcounterIndex, index)
    });
    let keys = [Key::StatHwcounters, Key::StatHwcounterEntry];
    Ok(port_handle(adapter, port).with_table(keys, entries))
}

fn port_handle(adapter: &Adapter, port: u8) -> Attributes {
    handle(adapter).with(Key::PortIndex, u32::from(port))
}
