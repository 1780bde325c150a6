//! The hash of receive-side scaling.

use adverb_verbs::{HashFields, HashKey, Layer};

use super::Headers;

impl Headers<'_> {
    /// The Toeplitz hash of those of `fields` that the frame has. Without any, it is zero.
    pub fn hash(&self, fields: HashFields, key: &HashKey) -> u32 {
        use HashFields as F;
        let addresses = self.ip_addresses().map(|both| match both.len() {
            8 => ([F::SRC_IPV4, F::DST_IPV4], both),
            _ => ([F::SRC_IPV6, F::DST_IPV6], both),
        });
        let ports = self.transport().map(|(layer, bytes)| match layer {
            Layer::Tcp => ([F::SRC_PORT_TCP, F::DST_PORT_TCP], &bytes[..4]),
            _ => ([F::SRC_PORT_UDP, F::DST_PORT_UDP], &bytes[..4]),
        });
        let present = addresses.into_iter().chain(ports);
        let present = present.flat_map(|(names, both)| both.chunks(both.len() / 2).zip(names));
        toeplitz(
            key,
            present.filter(|&(_, name)| fields.contains(name)).flat_map(|(bytes, _)| bytes),
        )
    }
}

/// Each bit that is set in the input adds the 32 bits of the key that start at its position.
fn toeplitz<'a>(key: &HashKey, input: impl Iterator<Item = &'a u8>) -> u32 {
    input.zip(key.windows(5)).fold(0, |hash, (byte, window)| {
        let window = window.iter().fold(0, |bits, &next| bits << 8 | u64::from(next));
        let set = (0..8).filter(|bit| byte << bit & 0x80 != 0);
        set.fold(hash, |hash, bit| hash ^ (window >> (8 - bit)) as u32)
    })
}
