//! Each format, against what Linux's rxe and siw were captured sending, and against itself.

mod cm;
mod ethernet;
mod iwarp;
mod roce;

use std::net::IpAddr;

use adverb_wire::roce::{Flow, PORT};
use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { cases: 2048, rng_seed: RngSeed::Fixed(1), ..Config::default() }
}

/// The IPv4 packets in a capture of Ethernet.
fn ip_packets(name: &str) -> Vec<Vec<u8>> {
    let file = std::fs::read(format!("{}/tests/captures/{name}.pcap", env!("CARGO_MANIFEST_DIR")));
    let (file, mut packets) = (file.unwrap(), Vec::new());
    let mut rest = &file[24..];
    while let Some((record, after)) = rest.split_first_chunk::<16>() {
        let frame;
        (frame, rest) = after.split_at(u32::from_le_bytes(record.as_chunks().0[2]) as usize);
        if let ip @ [0x45, _, high, low, ..] = &frame[14..] {
            packets.push(ip[..u16::from_be_bytes([*high, *low]).into()].to_vec());
        }
    }
    packets
}

/// The flow, identification and UDP payload of each RoCE packet in a capture.
fn captured(name: &str) -> Vec<(Flow, u16, Vec<u8>)> {
    let roce = |ip: Vec<u8>| {
        let word = |at: usize| u16::from_be_bytes([ip[at], ip[at + 1]]);
        let address = |at: usize| IpAddr::from(*ip[at..].first_chunk::<4>().unwrap());
        let flow = Flow::new(address(12), word(20), address(16));
        (ip[9] == 17 && word(22) == PORT).then(|| (flow, word(4), ip[28..].to_vec()))
    };
    ip_packets(name).into_iter().filter_map(roce).collect()
}
