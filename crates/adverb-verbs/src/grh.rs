//! The 40 bytes that precede a received datagram.

use std::net::IpAddr;

use crate::{Gid, GlobalRoute};

/// The route header of a datagram, as a UD receive buffer holds it.
///
/// On InfiniBand and over IPv6 it fills the 40 bytes. Over IPv4 the IP header takes the last 20.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteHeader {
    /// The sender's GID.
    pub source: Gid,
    /// The GID that it sent to.
    pub destination: Gid,
    /// The 20-bit flow label, which IPv4 lacks.
    pub flow_label: u32,
    /// How many more routers the packet could have crossed.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
}

const NEXT_HEADER_BTH: u8 = 0x1b;
const NEXT_HEADER_UDP: u8 = 17;
const UDP_HEADER: usize = 8;
const IPV4_HEADER: usize = 20;
/// The base and datagram transport headers, and the invariant CRC.
const TRANSPORT_OVERHEAD: usize = 12 + 8 + 4;

impl RouteHeader {
    /// The room that every UD receive reserves, whether or not a header arrives.
    pub const LEN: usize = 40;

    /// The header that `source` sends along `route`.
    pub fn new(source: Gid, route: &GlobalRoute) -> Self {
        let GlobalRoute { destination, flow_label, hop_limit, traffic_class, .. } = *route;
        Self { source, destination, flow_label, hop_limit, traffic_class }
    }

    /// The bytes for a datagram of `payload` bytes, carried in UDP if `roce`.
    pub fn to_bytes(&self, payload: usize, roce: bool) -> [u8; Self::LEN] {
        let transport = payload.next_multiple_of(4) + TRANSPORT_OVERHEAD;
        let mut bytes = [0; Self::LEN];
        if let (true, IpAddr::V4(source), IpAddr::V4(destination)) =
            (roce, self.source.to_ip(), self.destination.to_ip())
        {
            let ip = &mut bytes[Self::LEN - IPV4_HEADER..];
            let [high, low] = ((IPV4_HEADER + UDP_HEADER + transport) as u16).to_be_bytes();
            ip[..8].copy_from_slice(&[0x45, self.traffic_class, high, low, 0, 0, 0x40, 0]);
            ip[8..10].copy_from_slice(&[self.hop_limit, NEXT_HEADER_UDP]);
            ip[12..16].copy_from_slice(&source.octets());
            ip[16..].copy_from_slice(&destination.octets());
            let checksum = internet_checksum(ip);
            ip[10..12].copy_from_slice(&checksum.to_be_bytes());
            return bytes;
        }
        let (length, next) = if roce {
            (UDP_HEADER + transport, NEXT_HEADER_UDP)
        } else {
            (transport, NEXT_HEADER_BTH)
        };
        let first = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
        bytes[..4].copy_from_slice(&first.to_be_bytes());
        bytes[4..6].copy_from_slice(&(length as u16).to_be_bytes());
        bytes[6..8].copy_from_slice(&[next, self.hop_limit]);
        bytes[8..24].copy_from_slice(&self.source.0);
        bytes[24..].copy_from_slice(&self.destination.0);
        bytes
    }

    /// Reads either form, or returns `None` if the bytes are neither.
    pub fn parse(bytes: &[u8; Self::LEN]) -> Option<Self> {
        if let Some(ip) = ipv4_header(bytes) {
            let gid = |at: usize| Some(IpAddr::from(*ip[at..].first_chunk::<4>()?).into());
            let (hop_limit, traffic_class) = (ip[8], ip[1]);
            let (source, destination) = (gid(12)?, gid(16)?);
            return Some(Self { source, destination, flow_label: 0, hop_limit, traffic_class });
        }
        let first = u32::from_be_bytes(*bytes.first_chunk()?);
        (first >> 28 == 6).then_some(Self {
            source: Gid(*bytes[8..].first_chunk()?),
            destination: Gid(*bytes.last_chunk()?),
            flow_label: first & 0xf_ffff,
            hop_limit: bytes[7],
            traffic_class: (first >> 20) as u8,
        })
    }

    /// Whether the datagram that `bytes` came with was carried in UDP, as on RoCE v2.
    pub fn is_udp(bytes: &[u8; Self::LEN]) -> bool {
        ipv4_header(bytes).is_some() || bytes[6] == NEXT_HEADER_UDP
    }
}

/// An IPv6 source address can look like the start of an IPv4 header; its checksum cannot.
fn ipv4_header(bytes: &[u8; RouteHeader::LEN]) -> Option<&[u8; IPV4_HEADER]> {
    bytes.last_chunk().filter(|&ip| ip[0] == 0x45 && internet_checksum(ip) == 0)
}

/// The checksum of an IPv4 header (RFC 1071).
pub fn internet_checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
    !words.fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(source: &str, destination: &str, flow_label: u32) -> RouteHeader {
        let gid = |text: &str| text.parse::<IpAddr>().unwrap().into();
        let (source, destination) = (gid(source), gid(destination));
        RouteHeader { source, destination, flow_label, hop_limit: 64, traffic_class: 0x68 }
    }

    #[test]
    fn both_forms_round_trip() {
        for header in [header("fe80::1", "ff0e::2", 0xabcde), header("10.0.0.1", "10.0.0.2", 0)] {
            for roce in [false, true] {
                let bytes = header.to_bytes(100, roce);
                assert_eq!(RouteHeader::parse(&bytes), Some(header));
                assert_eq!(RouteHeader::is_udp(&bytes), roce);
            }
        }
    }

    #[test]
    fn ipv4_takes_the_last_twenty_bytes() {
        let bytes = header("10.0.0.1", "10.0.0.2", 0).to_bytes(100, true);
        assert_eq!(bytes[..20], [0; 20]);
        assert_eq!(bytes[20..24], [0x45, 0x68, 0, 152]);
        assert_eq!(bytes[32..], [10, 0, 0, 1, 10, 0, 0, 2]);
    }

    #[test]
    fn an_untouched_buffer_is_no_header() {
        assert_eq!(RouteHeader::parse(&[0; 40]), None);
    }
}
