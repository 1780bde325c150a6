//! What two queue pairs tell each other in order to connect.

use std::fmt;
use std::str::FromStr;

use adverb_verbs::{Gid, Lid, Mtu, Psn, QKey, QpNumber, QpType, ensure};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, Result, exchange};

/// Marks the encoding, and its version.
const MAGIC: [u8; 3] = *b"av1";

/// All that a peer needs in order to reach a queue pair.
///
/// Hand it over by any means: [`to_bytes`](Self::to_bytes), or `Display` and `FromStr` for one word
/// of text. The fields are public for peers that have a format of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The type of the queue pair.
    pub kind: QpType,
    /// Its port's LID.
    pub lid: Lid,
    /// Its port's GID.
    pub gid: Gid,
    /// Its number.
    pub qp: QpNumber,
    /// The first sequence number that it sends.
    pub psn: Psn,
    /// The key that datagrams must present.
    pub qkey: QKey,
    /// Its port's MTU.
    pub mtu: Mtu,
    /// The most reads and atomics that it serves at once.
    pub responder_resources: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Encoded {
    magic: [u8; 3],
    kind: u8,
    mtu: u8,
    responder_resources: u8,
    lid: U16,
    gid: [u8; 16],
    qp: U32,
    psn: U32,
    qkey: U32,
}

impl Endpoint {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LEN: usize = size_of::<Encoded>();

    /// Its fields, in network byte order.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(Encoded {
            magic: MAGIC,
            kind: self.kind as u8,
            mtu: self.mtu as u8,
            responder_resources: self.responder_resources,
            lid: self.lid.0.into(),
            gid: self.gid.0,
            qp: self.qp.0.into(),
            psn: self.psn.0.into(),
            qkey: self.qkey.0.into(),
        })
    }

    /// Reads one from the start of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let Encoded { magic, kind, mtu, responder_resources, lid, gid, qp, psn, qkey } =
            exchange::read_prefix("an Endpoint", bytes)?;
        ensure!(magic == MAGIC, "these bytes are not an Endpoint: they start with {magic:02x?}");
        let unknown = |field, value| {
            Error::new(libc::EINVAL, format!("the Endpoint's {field}, {value}, is unknown"))
        };
        Ok(Self {
            kind: QpType::from_abi(kind.into()).ok_or_else(|| unknown("transport", kind))?,
            lid: Lid(lid.get()),
            gid: Gid(gid),
            qp: QpNumber(qp.get()),
            psn: Psn(psn.get()),
            qkey: QKey(qkey.get()),
            mtu: Mtu::from_raw(mtu.into()).ok_or_else(|| unknown("MTU", mtu))?,
            responder_resources,
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        exchange::write_text(&self.to_bytes(), f)
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&exchange::read_text::<{ Self::LEN }>("an Endpoint", text)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str =
        "617631020510_0001_fe800000000000000000000000000007_00000123_00abcdef_01234567";

    #[test]
    fn the_encoding_is_fixed_and_read_as_people_paste_it() {
        let endpoint = Endpoint {
            kind: QpType::Rc,
            lid: Lid(1),
            gid: Gid::link_local(7),
            qp: QpNumber(0x123),
            psn: Psn(0xab_cdef),
            qkey: QKey(0x0123_4567),
            mtu: Mtu::Mtu4096,
            responder_resources: 16,
        };
        let text = TEXT.replace('_', "");
        assert_eq!(endpoint.to_string(), text);
        assert_eq!(format!(" {}\r\n", text.to_uppercase()).parse::<Endpoint>().unwrap(), endpoint);
    }

    #[test]
    fn what_is_not_an_endpoint_is_explained() {
        let refusal =
            |text: &str| text.replace('_', "").parse::<Endpoint>().unwrap_err().to_string();
        assert_eq!(refusal("abc"), r#"an Endpoint is 72 hexadecimal digits, not "abc""#);
        assert_eq!(
            refusal(&TEXT.replace("6176", "0000")),
            "these bytes are not an Endpoint: they start with [00, 00, 31]"
        );
        assert_eq!(
            refusal(&TEXT.replace("0205", "0705")),
            "the Endpoint's transport, 7, is unknown"
        );
        assert_eq!(refusal(&TEXT.replace("0205", "0200")), "the Endpoint's MTU, 0, is unknown");
        let short = Endpoint::from_bytes(&[0; 5]).unwrap_err();
        assert_eq!(short.to_string(), "an Endpoint takes 36 bytes, but there are 5");
    }
}
