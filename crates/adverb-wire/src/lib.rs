//! The packet formats and checksums of RDMA's network protocols.
//!
//! Nothing here does I/O or keeps state, and no input makes a parser panic.

#![forbid(unsafe_code)]

pub mod cm;
mod cursor;
mod draft;
pub mod ethernet;
pub mod iwarp;
pub mod roce;

use std::fmt;

pub use self::draft::{Crc, Draft, Folded};

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// They end before the headers do.
    Truncated,
    /// Their checksum is wrong.
    Checksum,
    /// The named field has a value that is reserved, or not implemented.
    Field(&'static str),
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Truncated => f.write_str("it is truncated"),
            Self::Checksum => f.write_str("its checksum is wrong"),
            Self::Field(name) => write!(f, "its {name} is not valid"),
        }
    }
}

impl std::error::Error for Malformed {}
