//! The methods that read GID tables. A stock library's other way, sysfs, fails at an empty entry.

use adverb_uverbs::method::{QueryGid, QueryGidTable};
use adverb_uverbs::{abi, copy_prefix};
use adverb_verbs::provider::Device;
use adverb_verbs::{Error, GidEntry, Result, ensure};
use zerocopy::IntoBytes;

pub(super) fn query(device: &dyn Device, method: &mut QueryGid) -> Result<()> {
    let QueryGid { port, index, flags, .. } = *method;
    ensure!(flags.unwrap_or(0) == 0, "flags must be 0");
    let port = port.try_into().map_err(|_| Error::invalid(format!("there is no port {port}")))?;
    let empty = || Error::new(libc::ENODATA, "this entry of the GID table is empty").routine();
    copy_prefix(&mut method.entry, entry(device, port, index)?.ok_or_else(empty)?.as_bytes());
    Ok(())
}

pub(super) fn list(device: &dyn Device, method: &mut QueryGidTable) -> Result<()> {
    let QueryGidTable { size, flags, entries, count } = method;
    ensure!(flags.unwrap_or(0) == 0 && *size != 0, "flags must be 0, and an entry needs a size");
    let mut places = entries.chunks_exact_mut(*size as usize);
    for port in 1..=device.attributes()?.ports {
        for index in 0..device.port(port)?.gid_table_len {
            let Some(found) = entry(device, port, index)? else { continue };
            let full = || Error::invalid("the device has more GIDs than max_entries");
            copy_prefix(places.next().ok_or_else(full)?, found.as_bytes());
            *count += 1;
        }
    }
    Ok(())
}

fn entry(device: &dyn Device, port: u8, index: u32) -> Result<Option<abi::GidEntry>> {
    Ok(device.gid(port, index)?.map(|GidEntry { gid, kind, interface }| abi::GidEntry {
        gid: gid.0,
        index,
        port: port.into(),
        kind: kind as u32,
        interface,
    }))
}
