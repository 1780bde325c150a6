//! What processes say to each other over their sockets.

use std::fs;
use std::os::unix::fs::MetadataExt;

use zerocopy::{FromBytes, IntoBytes};

use crate::fabric::NodeId;
use crate::objects::grant::SegmentId;

/// It changes whenever these messages, the rings or the published tables do.
const VERSION: u64 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// The first on a socket. It comes with the sender's ring and its bell.
    Hello { from: NodeId, to: NodeId, realm: Option<Realm>, beacon: Option<usize> },
    /// It comes with the sender's published tables and its memory.
    Reach,
    /// It comes with the file that holds a region.
    Offer(Offer),
    /// The region is gone.
    Forget(SegmentId),
    /// For the connection manager.
    Mail(Vec<u8>),
}

/// A region that the receiver may map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub id: SegmentId,
    /// Its address in its owner's process.
    pub host: usize,
    /// Its place in the file.
    pub offset: u64,
    pub len: usize,
    pub writable: bool,
}

/// A process's user and mount namespaces. Direct access never crosses from one realm to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Realm([u64; 2]);

impl Realm {
    pub fn current() -> Option<Self> {
        let inode = |kind| Some(fs::metadata(format!("/proc/thread-self/ns/{kind}")).ok()?.ino());
        Some(Self([inode("user")?, inode("mnt")?]))
    }
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, fields, mail) = match *self {
            Self::Hello { from, to, realm, beacon } => {
                let [user, mount] = realm.map_or([0; 2], |realm| realm.0);
                (
                    0,
                    [from.raw().into(), to.raw().into(), user, mount, beacon.unwrap_or(0) as u64],
                    &[][..],
                )
            }
            Self::Reach => (1, [0; 5], &[][..]),
            Self::Offer(Offer { id, host, offset, len, writable }) => {
                (2, [id.to_bits(), host as u64, offset, len as u64, writable.into()], &[][..])
            }
            Self::Forget(id) => (3, [id.to_bits(), 0, 0, 0, 0], &[][..]),
            Self::Mail(ref bytes) => (4, [0; 5], &bytes[..]),
        };
        [[VERSION, kind].as_bytes(), fields.as_bytes(), mail].concat()
    }

    /// Returns `None` for what another version sent.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let ([VERSION, kind, a, b, c, d, e], mail) = <[u64; 7]>::read_from_prefix(bytes).ok()?
        else {
            return None;
        };
        let (node, id) = (|raw| NodeId::from_raw(raw as u32), SegmentId::from_bits(a));
        Some(match kind {
            0 => Self::Hello {
                from: node(a)?,
                to: node(b)?,
                realm: (c != 0).then_some(Realm([c, d])),
                beacon: (e != 0).then_some(e as usize),
            },
            1 => Self::Reach,
            2 => Self::Offer(Offer {
                id: id?,
                host: b as usize,
                offset: c,
                len: d as usize,
                writable: e != 0,
            }),
            3 => Self::Forget(id?),
            4 => Self::Mail(mail.into()),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_message_round_trips() {
        let (id, node) = (SegmentId { index: 3, serial: 9 }, |raw| NodeId::from_raw(raw).unwrap());
        for message in [
            Message::Hello {
                from: node(1),
                to: node(2),
                realm: Realm::current(),
                beacon: Some(4096),
            },
            Message::Hello { from: node(1), to: node(2), realm: None, beacon: None },
            Message::Reach,
            Message::Offer(Offer { id, host: 1, offset: 2, len: 3, writable: true }),
            Message::Forget(id),
            Message::Mail(vec![1, 2, 3]),
        ] {
            assert_eq!(Message::decode(&message.encode()), Some(message));
        }
    }
}
