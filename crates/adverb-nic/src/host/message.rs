//! What processes say to each other over their sockets.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use crate::fabric::NodeId;
use crate::objects::grant::SegmentId;

/// It changes whenever these messages, the rings or the published tables do.
const VERSION: u8 = 5;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Realm([u64; 2]);

impl Realm {
    pub fn current() -> Option<Self> {
        let inode = |kind| Some(fs::metadata(format!("/proc/thread-self/ns/{kind}")).ok()?.ino());
        Some(Self([inode("user")?, inode("mnt")?]))
    }
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(&(VERSION, self)).expect("all of it has a known length")
    }

    /// Returns `None` for what another version sent.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&[VERSION])?).ok()
    }
}
