//! The agents that a port has in its firmware: for subnet management, and for performance.
//!
//! No process need have the port open, so the requester works out their answers itself.

use std::fs;
use std::path::Path;

use adverb_families::Nic;
use adverb_verbs::{Error, LinkLayer, Result};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{Mad, Refusal};
use crate::host::Adapter;

/// The data of a response, or why there is none.
type Answer = Result<[u8; 192], Refusal>;

/// A port that has been asked something.
pub struct Firmware<'a> {
    pub adapter: &'a Adapter,
    pub port: u8,
    /// Where the port keeps the values at which its counters were last reset.
    pub directory: &'a Path,
}

impl Firmware<'_> {
    /// Its response, if it has an agent for the request's class.
    pub fn respond(&self, request: &Mad) -> Result<Option<Mad>> {
        let is_infiniband =
            self.adapter.device.port(self.port)?.link_layer == LinkLayer::InfiniBand;
        // The kernel drivers of the others pass no MAD to their hardware.
        let counts = matches!(self.adapter.kind, Nic::Soft | Nic::Mlx5 | Nic::BnxtRe);
        let agent = match request.class {
            _ if !matches!(request.method, Mad::GET | Mad::SET) => return Ok(None),
            Mad::PERFORMANCE if counts => Self::performance,
            class if Mad::is_smp(class) && is_infiniband => Self::subnet,
            _ => return Ok(None),
        };
        Ok(Some(request.response(match (request.base_version, request.class_version) {
            (1, 1) => agent(self, request)?,
            _ => Err(Refusal::BadVersion),
        })))
    }

    /// InfiniBand volume 1, section 16.1.3.
    fn performance(&self, request: &Mad) -> Result<Answer> {
        const CLASS_PORT_INFO: u16 = 0x01;
        const PORT_COUNTERS: u16 = 0x12;
        const PORT_COUNTERS_EXTENDED: u16 = 0x1d;
        /// Counters of 64 bits, without those for unicast and multicast.
        const EXTENDED_WIDTH_NO_IETF: u16 = 1 << 10;
        let is_extended = match request.attribute.get() {
            CLASS_PORT_INFO if request.method == Mad::GET => {
                return Ok(fields(&[(0, &[1, 1]), (2, &EXTENDED_WIDTH_NO_IETF.to_be_bytes())]));
            }
            PORT_COUNTERS => false,
            PORT_COUNTERS_EXTENDED => true,
            _ => return Ok(Err(Refusal::Unsupported)),
        };
        let [_, port, high, low, ..] = request.data;
        let Some(port) = self.select(port.into()) else { return Ok(Err(Refusal::InvalidValue)) };
        let selected = if is_extended { low } else { high >> 4 };
        let counts = self.counts(port, if request.method == Mad::SET { selected } else { 0 })?;
        let selection = (0, &request.data[..4]);
        // Counters stop at their highest value. Those of link errors stay zero, as no link has any.
        let narrow = counts.map(|count| u32::try_from(count).unwrap_or(u32::MAX).to_be_bytes());
        Ok(match is_extended {
            true => fields(&[selection, (8, counts.map(u64::to_be_bytes).as_flattened())]),
            false => fields(&[selection, (24, narrow.as_flattened())]),
        })
    }

    /// Words sent and received, then packets, once those with a bit in `reset` are zero again.
    fn counts(&self, port: u8, reset: u8) -> Result<[u64; 4]> {
        let all = self.adapter.device.counters(port)?;
        let now =
            [all.sent_bytes / 4, all.received_bytes / 4, all.sent_packets, all.received_packets];
        let path = self.directory.with_file_name(format!("reset-{}-{port}", self.adapter.index));
        let stored =
            fs::read(&path).ok().and_then(|bytes| <[u64; 4]>::read_from_bytes(&bytes).ok());
        let mut origin = stored.unwrap_or_default();
        if reset & 0xf != 0 {
            (0..4).filter(|bit| reset >> bit & 1 != 0).for_each(|bit| origin[bit] = now[bit]);
            fs::write(&path, origin.as_bytes())
                .map_err(|error| Error::system("resetting a port's counters", error))?;
        }
        Ok(std::array::from_fn(|index| now[index].saturating_sub(origin[index])))
    }

    /// Section 14.2.5. There is no subnet to manage, so nothing can be set.
    fn subnet(&self, request: &Mad) -> Result<Answer> {
        const NODE_DESCRIPTION: u16 = 0x10;
        const NODE_INFO: u16 = 0x11;
        const PORT_INFO: u16 = 0x15;
        const PKEY_TABLE: u16 = 0x16;
        let device = &self.adapter.device;
        Ok(match (request.method, request.attribute.get()) {
            (Mad::GET, NODE_DESCRIPTION) => fields(&[(0, self.adapter.name().as_bytes())]),
            (Mad::GET, NODE_INFO) => self.node_info()?,
            (Mad::GET, PORT_INFO) => match self.select(request.modifier.get() & 0xff) {
                Some(port) => self.port_info(port)?,
                None => Err(Refusal::InvalidValue),
            },
            (Mad::GET, PKEY_TABLE) if request.modifier.get() & 0xffff == 0 => {
                fields(&[(0, &device.pkey(self.port, 0)?.to_be_bytes())])
            }
            _ => Err(Refusal::Unsupported),
        })
    }

    fn node_info(&self) -> Result<Answer> {
        let (node, gid) = (self.adapter.device.attributes()?, self.gid(self.port)?);
        Ok(fields(&[
            (0, &[1, 1, self.adapter.node_type().0, self.adapter.ports]),
            (4, &node.system_guid.to_be_bytes()),
            (12, &node.guid.to_be_bytes()),
            (20, &gid[8..]),
            (28, &node.max_pkeys.to_be_bytes()),
            (30, &(node.part_id as u16).to_be_bytes()),
            (32, &node.hardware_version.to_be_bytes()),
            (36, &[self.port]),
            (37, &node.vendor_id.to_be_bytes()[1..]),
        ]))
    }

    fn port_info(&self, number: u8) -> Result<Answer> {
        const EXTENDED_SPEEDS: u32 = 1 << 14;
        const QDR: u8 = 4;
        const POLLING: u8 = 2;
        let (port, gid) = (self.adapter.device.port(number)?, self.gid(number)?);
        // FDR and later are in a field of their own, and show as QDR in the first.
        let (speed, extended) = (port.speed.min(QDR), port.speed >> 4);
        let capabilities = port.capabilities | if extended != 0 { EXTENDED_SPEEDS } else { 0 };
        Ok(fields(&[
            (8, &gid[..8]),
            (16, &port.lid.0.to_be_bytes()),
            (18, &port.sm_lid.0.to_be_bytes()),
            (20, &capabilities.to_be_bytes()),
            (28, &[self.port, port.width, port.width, port.width]),
            (32, &[speed << 4 | port.state as u8, port.physical_state << 4 | POLLING]),
            (35, &[speed << 4 | speed, (port.active_mtu as u8) << 4, 1 << 4]),
            (41, &[port.max_mtu as u8, 0, 1 << 4]),
            (48, &u16::try_from(port.qkey_violations).unwrap_or(u16::MAX).to_be_bytes()),
            (50, &[port.gid_table_len.min(255) as u8]),
            (62, &[extended << 4 | extended, extended]),
        ]))
    }

    fn gid(&self, port: u8) -> Result<[u8; 16]> {
        Ok(self.adapter.device.gid(port, 0)?.map_or([0; 16], |entry| entry.gid.0))
    }

    /// The port that a request names. Zero is the one that it came to.
    fn select(&self, port: u32) -> Option<u8> {
        let port = if port == 0 { self.port } else { port.try_into().ok()? };
        (port <= self.adapter.ports).then_some(port)
    }
}

/// Data that has these bytes at these offsets, and zeros elsewhere.
fn fields(all: &[(usize, &[u8])]) -> Answer {
    let mut data = [0; 192];
    all.iter().for_each(|&(offset, bytes)| data[offset..][..bytes.len()].copy_from_slice(bytes));
    Ok(data)
}
