//! What a terminate message says.

use std::fmt;

/// Why a connection is terminated: the layer, the type of error and its code (RFC 5040, section 4.8).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cause(pub u16);

impl Cause {
    /// The sender has failed by itself.
    pub const LOCAL: Self = Self(0x0000);
    /// A key does not allow a read or a write.
    pub const ACCESS: Self = Self(0x0102);
    /// A message is not one that could come now.
    pub const UNEXPECTED: Self = Self(0x0206);
    /// A send could not be carried out.
    pub const OPERATION: Self = Self(0x02ff);
    /// No receive is posted.
    pub const NO_RECEIVE: Self = Self(0x1202);
    /// A frame's CRC is wrong.
    pub const CRC: Self = Self(0x2002);

    /// Whether a key is at fault, as RDMAP or DDP sees it.
    pub fn is_protection(self) -> bool {
        matches!(self.0 >> 8, 0x01 | 0x11)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match *self {
            Self::LOCAL => "it has failed",
            Self::NO_RECEIVE => "it has no receive posted",
            Self::CRC => "a frame was corrupt",
            _ if self.is_protection() => "the rkey does not allow that access to that range",
            _ => "it could not carry out a request",
        };
        write!(
            f,
            "{meaning} (layer {}, type {}, code {})",
            self.0 >> 12,
            self.0 >> 8 & 0xf,
            self.0 & 0xff
        )
    }
}
