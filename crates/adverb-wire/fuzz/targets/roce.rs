//! No UDP payload makes the checks panic, and whatever parses is written back the same.

#![no_main]

use adverb_wire::roce::{Flow, Packet};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let flow = Flow::new([192, 0, 2, 1].into(), 49152, [192, 0, 2, 2].into());
    let _ = flow.verify(0, bytes);
    if let Ok((packet, payload)) = Packet::parse(bytes) {
        let again = flow.encode(bytes.len() as u16, &packet, payload);
        assert_eq!(flow.verify(0, &again), Ok(()));
        assert_eq!(Packet::parse(&again), Ok((packet, payload)));
        assert_eq!(&bytes[packet.payload_offset()..][..payload.len()], payload);
    }
});
