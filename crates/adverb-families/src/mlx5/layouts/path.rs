//! The address vector that each datagram, and each request of a DCI, carries in its WQE.

use adverb_sys::random::random;
use adverb_uverbs::layouts;
use adverb_verbs::{AddressVector, DcKey, Gid, GlobalRoute, Lid, QKey, QpNumber};
use zerocopy::big_endian::{U16, U32};

use super::SEGMENT;

pub const PATH_SEGMENTS: u32 = (size_of::<Path>() / SEGMENT) as u32;

/// The device's code for each static rate of the ABI. Those that it lacks are rounded up.
const RATES: [u8; 21] = [0, 0, 7, 8, 9, 10, 11, 12, 13, 14, 15, 11, 13, 15, 0, 9, 15, 0, 0, 9, 13];
const HAS_ROUTE: u32 = 1 << 30;
const FLOW_LABEL: u32 = 0xf_ffff;
const FIRST_UDP_PORT: u16 = 0xc000;

layouts! {
    /// On Ethernet, `lid` is the UDP port to send from. A Q_Key is the first half of `key`.
    Local[16] { key: [U32; 2], qp: U32, rate_level: u8, path_bits: u8, lid: U16 }
    /// From the top, `route` says whether there is one, the GID to send from and the flow label.
    Global[32] {
        reserved: u32, mac: [u8; 6], traffic_class: u8, hop_limit: u8, route: U32, gid: [u8; 16],
    }
    Path[48] { local: Local, global: Global }
}

impl Local {
    /// In `qp`: the global part follows.
    const EXTENDED: u32 = 1 << 31;

    #[inline]
    pub fn aim(&mut self, qp: QpNumber, qkey: QKey) {
        (self.qp, self.key[0]) = ((Self::EXTENDED | qp.0).into(), qkey.0.into());
    }

    #[inline]
    pub fn aim_at_dct(&mut self, dct: QpNumber, key: DcKey) {
        (self.qp, self.key) = ((Self::EXTENDED | dct.0).into(), zerocopy::transmute!(key.0));
    }

    #[inline]
    pub fn is_extended(&self) -> bool {
        self.qp.get() & Self::EXTENDED != 0
    }

    #[inline]
    pub fn recipient(&self) -> (QpNumber, QKey) {
        (QpNumber(self.qp.get() & 0xff_ffff), QKey(self.key[0].get()))
    }

    #[inline]
    pub fn dc_key(&self) -> DcKey {
        DcKey(zerocopy::transmute!(self.key))
    }
}

impl Path {
    /// A path on InfiniBand, or with a `mac` on Ethernet.
    pub fn encode(path: &AddressVector, mac: Option<[u8; 6]>) -> Self {
        let route = path.global.unwrap_or_default();
        let flow = route.flow_label & FLOW_LABEL;
        let rate = rate_code(path.static_rate);
        // Ethernet has eight priorities, and always a route.
        let (level, path_bits, lid, has_route) = match mac {
            Some(_) => ((path.service_level & 7) << 1, 0, udp_port(flow), false),
            None => {
                (path.service_level & 0xf, path.source_path_bits, path.lid.0, path.global.is_some())
            }
        };
        let local = Local {
            rate_level: rate << 4 | level,
            path_bits: path_bits & 0x7f,
            lid: lid.into(),
            ..Local::default()
        };
        let source = u32::from(route.source_index) << 20;
        let global = Global {
            reserved: 0,
            mac: mac.unwrap_or_default(),
            traffic_class: route.traffic_class,
            hop_limit: route.hop_limit,
            route: ((HAS_ROUTE * u32::from(has_route)) | source | flow).into(),
            gid: route.destination.0,
        };
        Self { local, global }
    }

    /// The path. A WQE names no port, so this has the first.
    #[inline]
    pub fn decode(&self, is_ethernet: bool) -> AddressVector {
        let (Self { local, global }, word) = (self, self.global.route.get());
        let route = GlobalRoute {
            destination: Gid(global.gid),
            source_index: (word >> 20) as u8,
            flow_label: word & FLOW_LABEL,
            hop_limit: global.hop_limit,
            traffic_class: global.traffic_class,
        };
        AddressVector {
            port: 1,
            lid: Lid(if is_ethernet { 0 } else { local.lid.get() }),
            global: (is_ethernet || word & HAS_ROUTE != 0).then_some(route),
            service_level: (local.rate_level & 0xf) >> u8::from(is_ethernet),
            source_path_bits: local.path_bits & 0x7f,
            static_rate: static_rate(local.rate_level >> 4),
        }
    }
}

/// The device's code for a static rate of the ABI.
pub fn rate_code(static_rate: u8) -> u8 {
    RATES.get(usize::from(static_rate)).copied().unwrap_or(0)
}

/// The static rate that a code stands for.
#[inline]
pub fn static_rate(code: u8) -> u8 {
    RATES.iter().position(|&known| known == code).unwrap_or(0) as u8
}

/// Folds a flow label into a port, as Linux does. Each path that has none gets a random port, so
/// that switches spread them over their links.
fn udp_port(flow: u32) -> u16 {
    let flow = if flow == 0 { random() as u32 & FLOW_LABEL } else { flow };
    FIRST_UDP_PORT | (flow & 0x3fff ^ flow >> 14) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_priority_on_each_link() {
        let route = GlobalRoute { flow_label: 0xabcde, source_index: 2, ..GlobalRoute::default() };
        let path = AddressVector {
            port: 1,
            global: Some(route),
            service_level: 5,
            static_rate: 3,
            ..AddressVector::default()
        };
        for (mac, rate_level) in [(None, 0x85), (Some([2; 6]), 0x8a)] {
            let encoded = Path::encode(&path, mac);
            assert_eq!(encoded.local.rate_level, rate_level);
            assert_eq!(encoded.decode(mac.is_some()), path);
        }
    }
}
