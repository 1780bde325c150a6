//! Ethernet frames: the published hashes, and offloads against frames that are built whole.

use std::net::SocketAddr;

use adverb_verbs::{Fields, Filter, HashFields, HashKey, Layer, Segmentation};
use adverb_wire::ethernet::{Headers, Segment, fill_checksums};
use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder, PacketBuilderStep, VlanId};
use proptest::collection::vec;
use proptest::prelude::*;

/// The key and the vectors of Microsoft's "Verifying the RSS Hash Calculation".
const KEY: HashKey = *b"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb\
                        \xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";
/// The source and the destination, and the hashes without and with the ports.
const VECTORS: [(&str, &str, u32, u32); 8] = [
    ("66.9.149.187:2794", "161.142.100.80:1766", 0x323e8fc2, 0x51ccc178),
    ("199.92.111.2:14230", "65.69.140.83:4739", 0xd718262a, 0xc626b0ea),
    ("24.19.198.95:12898", "12.22.207.184:38024", 0xd2d0a5de, 0x5c2b394a),
    ("38.27.205.30:48228", "209.142.163.6:2217", 0x82989176, 0xafc7327f),
    ("153.39.163.191:44251", "202.188.127.2:1303", 0x5d1809c5, 0x10e828a2),
    ("[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766", 0x2cc18cd5, 0x40207d3d),
    ("[3ffe:501:8::260:97ff:fe40:efab]:14230", "[ff02::1]:4739", 0x0f0c461c, 0xdde51bbf),
    (
        "[3ffe:1900:4545:3:200:f8ff:fe21:67cf]:44251",
        "[fe80::200:f8ff:fe21:67cf]:38024",
        0x4b61e985,
        0x02d1feef,
    ),
];

/// The start of a tagged frame, and the length of its headers so far.
fn ip(from: SocketAddr, to: SocketAddr, id: u16) -> (PacketBuilderStep<IpHeaders>, usize) {
    let link = PacketBuilder::ethernet2([2; 6], [4; 6]).single_vlan(VlanId::try_new(7).unwrap());
    match (from, to) {
        (SocketAddr::V4(from), SocketAddr::V4(to)) => {
            let (from, to) = (from.ip().octets(), to.ip().octets());
            let mut header = Ipv4Header::new(0, 64, IpNumber::TCP, from, to).unwrap();
            header.identification = id;
            (link.ip(IpHeaders::Ipv4(header, Default::default())), 18 + 20)
        }
        (SocketAddr::V6(from), SocketAddr::V6(to)) => {
            (link.ipv6(from.ip().octets(), to.ip().octets(), 64), 18 + 40)
        }
        _ => unreachable!("no vector mixes the versions"),
    }
}

/// Frame `index` of a stream on the addresses of a vector, and the length of its headers.
fn frame(vector: usize, is_tcp: bool, index: u16, offset: u32, bytes: &[u8]) -> (Vec<u8>, usize) {
    let (from, to) = (VECTORS[vector].0.parse().unwrap(), VECTORS[vector].1.parse().unwrap());
    let ((start, len), mut frame) = (ip(from, to, index.wrapping_sub(2)), Vec::new());
    if is_tcp {
        let sequence = offset.wrapping_sub(100);
        start.tcp(from.port(), to.port(), sequence, 512).write(&mut frame, bytes).unwrap();
    } else {
        start.udp(from.port(), to.port()).write(&mut frame, bytes).unwrap();
    }
    (frame, len + if is_tcp { 20 } else { 8 })
}

#[test]
fn hashes_match_the_published_vectors() {
    let udp = HashFields::SRC_PORT_UDP | HashFields::DST_PORT_UDP;
    let tcp = HashFields::SRC_PORT_TCP | HashFields::DST_PORT_TCP;
    for (vector, &(.., addresses, with_ports)) in VECTORS.iter().enumerate() {
        for (is_tcp, ports) in [(true, tcp), (false, udp)] {
            let (frame, _) = frame(vector, is_tcp, 0, 0, b"");
            let hash = |fields| Headers::parse(&frame).unwrap().hash(fields, &KEY);
            assert_eq!(hash(HashFields::all()), with_ports);
            assert_eq!(hash(HashFields::all() - ports), addresses);
            assert_eq!(hash(HashFields::empty()), 0);
        }
    }
}

proptest! {
    #[test]
    fn segments_are_the_frames_that_a_stack_would_build(
        vector in 0..8usize, is_tcp: bool, mss in 1..700u16, bytes in vec(any::<u8>(), 1..2000)
    ) {
        let (header, len) = frame(vector, is_tcp, 0, 0, b"");
        let cut = Segmentation { header: 0, header_length: len as u16, mss };
        for (index, payload) in bytes.chunks(mss.into()).enumerate() {
            let segment = Segment::at(index * usize::from(mss), bytes.len(), &cut);
            let mut made = [&header, &bytes[segment.offset..][..segment.len]].concat();
            segment.finish(&mut made);
            let (expected, _) = frame(vector, is_tcp, index as u16, segment.offset as u32, payload);
            prop_assert_eq!(&made, &expected);
            prop_assert_eq!(Headers::parse(&made).unwrap().checksums_hold(), vector < 5);
            *made.last_mut().unwrap() ^= 1;
            prop_assert!(!Headers::parse(&made).unwrap().checksums_hold());
        }
    }

    #[test]
    fn no_damage_to_a_frame_causes_a_panic(
        vector in 0..8usize, is_tcp: bool, len in 0..90usize, damage in vec((12..70usize, any::<u8>()), 0..6)
    ) {
        let (mut frame, _) = frame(vector, is_tcp, 0, 0, &[0; 50]);
        damage.iter().for_each(|&(at, byte)| frame[at] = byte);
        frame.truncate(len);
        if let Some(headers) = Headers::parse(&frame) {
            headers.hash(HashFields::all(), &KEY);
            headers.checksums_hold();
            let any = |layer| Filter { layer, value: Fields::new(&[]), mask: Fields::new(&[]) };
            prop_assert!(Layer::ALL.iter().filter(|&&layer| headers.passes(&any(layer))).count() > 0);
        }
        fill_checksums(&mut frame);
        Segment::at(0, 0, &Segmentation { header: 0, header_length: 0, mss: 0 }).finish(&mut frame);
    }
}
