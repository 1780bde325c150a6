//! Places in a peer's memory.

use std::fmt;
use std::str::FromStr;

use adverb_verbs::{Key, RemoteAddress};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, Result, exchange};

/// A range of a peer's memory, and the key to it.
///
/// To hand it over, use [`to_bytes`](Self::to_bytes), or `Display` and `FromStr` for one word of
/// text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The first byte, as the peer's region addresses it.
    pub address: u64,
    /// The length in bytes. A request that is longer is refused before it can fail its queue pair.
    pub len: u64,
    /// The remote key.
    pub key: Key,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Encoded {
    address: U64,
    len: U64,
    key: U32,
}

impl Remote {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LEN: usize = size_of::<Encoded>();

    /// What lies from `offset` on, which is nothing if that is past its end.
    #[inline]
    #[must_use]
    pub fn at(self, offset: u64) -> Self {
        let (address, len) = (self.address.wrapping_add(offset), self.len.saturating_sub(offset));
        Self { address, len, ..self }
    }

    /// Its address, length and key, in network byte order.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let Self { address, len, key } = self;
        zerocopy::transmute!(Encoded {
            address: address.into(),
            len: len.into(),
            key: key.0.into()
        })
    }

    /// Reads one from the start of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let Encoded { address, len, key } = exchange::read_prefix("a Remote", bytes)?;
        Ok(Self { address: address.get(), len: len.get(), key: Key(key.get()) })
    }

    #[inline]
    pub(crate) fn start(self) -> RemoteAddress {
        RemoteAddress { address: self.address, key: self.key }
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        exchange::write_text(&self.to_bytes(), f)
    }
}

impl FromStr for Remote {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&exchange::read_text::<{ Self::LEN }>("a Remote", text)?)
    }
}
