//! The connection manager's messages, against a capture of Linux's and against themselves.

use adverb_verbs::cm::PortSpace;
use adverb_verbs::{Mtu, QpType};
use adverb_wire::cm::{Body, Mad};
use adverb_wire::roce::Packet;
use proptest::prelude::*;

use crate::{captured, seeded};

#[test]
fn what_linux_says_to_connect_is_understood() {
    let packets = captured("rxe-rping");
    let parsed = packets.iter().map(|(.., bytes)| Packet::parse(bytes).unwrap());
    let mads = parsed.filter(|(packet, _)| packet.destination == Mad::QP);
    let mads = Vec::from_iter(mads.map(|(packet, payload)| Mad::parse(&packet, payload).unwrap()));
    let [Mad { sender: client, body: Body::Request(request), .. }, reply, ready, ..] = &mads[..]
    else {
        panic!("{mads:?}");
    };
    assert_eq!(request.addressing.service.port(), Some((PortSpace::Tcp, 7174)));
    assert_eq!((request.kind, request.mtu), (QpType::Rc, Mtu::Mtu1024));
    assert_eq!(request.addressing.server, packets[0].0.destination.to_ip());
    assert!(matches!(reply.body, Body::Reply(_)) && reply.receiver == *client);
    assert_eq!((&ready.body, ready.receiver), (&Body::Ready, reply.sender));
    // The client's first packet has the sequence number that the server asked for.
    let Body::Reply(terms) = &reply.body else { unreachable!() };
    let first = packets
        .iter()
        .map(|(.., bytes)| Packet::parse(bytes).unwrap().0)
        .find(|packet| packet.destination != Mad::QP);
    assert_eq!(
        first.map(|packet| (packet.destination, packet.psn)),
        Some((terms.parameters.qp, terms.psn))
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn whatever_parses_round_trips(attribute in 0x10..=0x18u8, mut bytes in prop::collection::vec(any::<u8>(), Mad::LEN)) {
        bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
        bytes[16..18].copy_from_slice(&[0, attribute]);
        // The IP headers of a lookup and of a request.
        [40, 164].into_iter().for_each(|at| bytes[at..at + 2].copy_from_slice(&[0, 0x60]));
        if let Ok(mad) = Mad::parse(&Mad::packet(), &bytes) {
            prop_assert_eq!(Mad::parse(&Mad::packet(), &mad.encode()), Ok(mad));
        }
    }
}
