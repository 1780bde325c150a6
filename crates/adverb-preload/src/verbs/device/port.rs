//! A port's state, and its tables of GIDs and P_Keys.

use std::ffi::c_int;
use std::mem::offset_of;

use adverb_abi::verbs::*;
use adverb_verbs::provider::Device;
use adverb_verbs::{Error, GidEntry, GidType, LinkLayer, PortAttributes, Result, ensure};

use super::saturated;
use crate::edge::{Count, Errno, Handle, MinusOne, NegatedErrno, Out, write_sized};
use crate::verbs::Context;
use crate::{devices, last_refusal};

/// The size of `struct ibv_port_attr` before the header began to pass it.
const FIRST_PORT_ATTR_SIZE: usize = offset_of!(ibv_port_attr, port_cap_flags2);
/// `max_vl_num` for a port with one virtual lane.
const ONE_LANE: u8 = 1;

entry! {
    fn ibv_query_port(context: Handle<Context>, port: u8, attr: *mut ibv_port_attr) -> Errno {
        let attributes = query(&context, port)?;
        // SAFETY: every version of the struct is at least this large.
        unsafe { write_sized(attr, FIRST_PORT_ATTR_SIZE, &attributes) }
    }

    fn ___ibv_query_port(
        context: Handle<Context>,
        port: u8,
        attr: *mut ibv_port_attr,
        size: usize,
    ) -> Errno {
        // SAFETY: the header passes the size of the program's struct.
        unsafe { write_sized(attr, size, &query(&context, port)?) }
    }

    fn ibv_query_gid(
        context: Handle<Context>,
        port: u8,
        index: u32,
        gid: Out<ibv_gid>,
    ) -> MinusOne {
        let entry = context.device.gid(port, index)?;
        gid.write(ibv_gid { raw: entry.map(|entry| entry.gid.0).unwrap_or_default() });
        Ok(())
    }

    /// It tells only RoCE v2, as 1, from everything else.
    fn ibv_query_gid_type(
        context: Handle<Context>,
        port: u8,
        index: u32,
        kind: Out<u32>,
    ) -> MinusOne {
        let entry = context.device.gid(port, index)?;
        kind.write(entry.is_some_and(|entry| entry.kind == GidType::RoceV2).into());
        Ok(())
    }

    fn _ibv_query_gid_ex(
        context: Handle<Context>,
        port: u32,
        index: u32,
        entry: *mut ibv_gid_entry,
        flags: u32,
        size: usize,
    ) -> Errno {
        ensure!(flags == 0, "flags must be 0");
        let port = port_number(port)?;
        let empty = || Error::new(libc::ENODATA, "this entry of the GID table is empty").routine();
        let found = context.device.gid(port, index)?.ok_or_else(empty)?;
        // SAFETY: the header passes the size of the program's struct.
        unsafe { write_sized(entry, size, &gid_entry(port, index, found)) }
    }

    fn _ibv_query_gid_table(
        context: Handle<Context>,
        entries: *mut ibv_gid_entry,
        max_entries: usize,
        flags: u32,
        size: usize,
    ) -> NegatedErrno {
        ensure!(flags == 0, "flags must be 0");
        let mut table = Vec::new();
        for port in 1..=context.device.attributes()?.ports {
            let found = gids(&**context.device, port)?.into_iter();
            table.extend(found.map(|(index, entry)| gid_entry(port, index, entry)));
        }
        let count = table.len();
        ensure!(
            count <= max_entries,
            "the device has {count} GIDs, but max_entries is {max_entries}"
        );
        for (index, entry) in table.iter().enumerate() {
            // SAFETY: the program has room for `max_entries` structs of `size` bytes.
            unsafe { write_sized(entries.wrapping_byte_add(index * size), size, entry) }?;
        }
        Ok(count)
    }

    fn ibv_query_pkey(
        context: Handle<Context>,
        port: u8,
        index: c_int,
        pkey: Out<u16>,
    ) -> MinusOne {
        let index =
            index.try_into().map_err(|_| Error::invalid(format!("index cannot be {index}")))?;
        pkey.write(context.device.pkey(port, index)?.to_be());
        Ok(())
    }

    fn ibv_get_pkey_index(context: Handle<Context>, port: u8, pkey: u16) -> Count {
        for index in 0..context.device.port(port)?.pkey_table_len {
            if context.device.pkey(port, index)? == u16::from_be(pkey) {
                return Ok(index.into());
            }
        }
        Err(Error::new(libc::ENOENT, "the port lacks this P_Key").routine())
    }
}

/// The entries of a port's GID table that are not empty, each with its index.
pub(super) fn gids(device: &dyn Device, port: u8) -> Result<Vec<(u32, GidEntry)>> {
    let entry = |index| Some(device.gid(port, index).transpose()?.map(|entry| (index, entry)));
    (0..device.port(port)?.gid_table_len).filter_map(entry).collect()
}

pub(super) fn port_number(port: u32) -> Result<u8> {
    port.try_into().map_err(|_| Error::invalid(format!("there is no port {port}")))
}

fn gid_entry(port: u8, index: u32, entry: GidEntry) -> ibv_gid_entry {
    ibv_gid_entry {
        gid: ibv_gid { raw: entry.gid.0 },
        gid_index: index,
        port_num: port.into(),
        gid_type: entry.kind as u32,
        ndev_ifindex: entry.interface,
    }
}

/// A program that needs RoCE often gives up as soon as it has seen this.
fn query(context: &Context, port: u8) -> Result<ibv_port_attr> {
    let attributes = context.device.port(port)?;
    if attributes.link_layer == LinkLayer::InfiniBand && devices::are_simulated() {
        last_refusal::note_infiniband(port);
    }
    Ok(port_attr(&attributes))
}

fn port_attr(port: &PortAttributes) -> ibv_port_attr {
    ibv_port_attr {
        state: port.state as u32,
        max_mtu: port.max_mtu as u32,
        active_mtu: port.active_mtu as u32,
        gid_tbl_len: saturated(port.gid_table_len),
        port_cap_flags: port.capabilities,
        max_msg_sz: port.max_message_size,
        qkey_viol_cntr: port.qkey_violations,
        pkey_tbl_len: port.pkey_table_len,
        lid: port.lid.0,
        sm_lid: port.sm_lid.0,
        max_vl_num: ONE_LANE,
        active_width: port.width,
        active_speed: port.speed,
        active_speed_ex: port.speed.into(),
        phys_state: port.physical_state,
        link_layer: port.link_layer as u8,
        flags: if port.requires_global_route { IBV_QPF_GRH_REQUIRED } else { 0 },
        ..Default::default()
    }
}
