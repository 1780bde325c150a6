//! Numbers that name things: on the fabric, and within one context.

use std::fmt;

macro_rules! numbers {
    ($format:literal: $($(#[$meta:meta])* $name:ident,)+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[repr(transparent)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    )+};
}

numbers! { "{:#x}":
    /// A queue pair's 24-bit address on the fabric.
    QpNumber,
    /// An XRC shared receive queue's 24-bit address on the fabric.
    SrqNumber,
    /// A local or remote memory key: a 24-bit index above an 8-bit tag.
    Key,
    /// The key that a datagram must present to a UD queue pair.
    QKey,
    /// A 24-bit packet sequence number.
    Psn,
}

numbers! { "{}":
    /// A protection domain's handle.
    PdId,
    /// A memory region's handle.
    RegionId,
    /// A memory window's handle.
    WindowId,
    /// The handle of a piece of device memory.
    DeviceMemoryId,
    /// An address handle.
    AhId,
    /// A completion channel's handle.
    ChannelId,
    /// A completion queue's handle.
    CqId,
    /// A shared receive queue's handle.
    SrqId,
    /// An XRC domain's handle.
    XrcdId,
    /// A flow rule's handle.
    FlowId,
    /// An indirection table's handle.
    TableId,
}

/// A value that the creator of a queue chooses, and that the queue's events carry back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// The key that a request must present to a DCT. Its bytes are in wire order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DcKey(pub [u8; 8]);

impl DcKey {
    /// The one whose bytes are `value` in network order.
    #[inline]
    pub const fn from_value(value: u64) -> Self {
        Self(value.to_be_bytes())
    }

    /// The number that its bytes are in network order.
    #[inline]
    pub const fn value(self) -> u64 {
        u64::from_be_bytes(self.0)
    }
}

impl QpNumber {
    /// The destination of every multicast datagram.
    pub const MULTICAST: Self = Self(0xff_ffff);
}

impl Key {
    /// The part that names a region or a window.
    #[inline]
    pub const fn index(self) -> u32 {
        self.0 >> 8
    }

    /// The same index with the next tag, as a window takes on each bind.
    #[must_use]
    pub const fn with_next_tag(self) -> Self {
        Self(self.0 & !0xff | self.0.wrapping_add(1) & 0xff)
    }
}

impl QKey {
    /// The key that a request naming `self` sends. With the top bit set it stands for the queue
    /// pair's `own`.
    #[inline]
    #[must_use]
    pub const fn or_own(self, own: Self) -> Self {
        if self.0 >> 31 == 0 { self } else { own }
    }
}

impl Psn {
    /// The low 24 bits of `raw`.
    #[inline]
    pub const fn new(raw: u32) -> Self {
        Self(raw & 0xff_ffff)
    }

    /// The sequence number after this one.
    #[inline]
    #[must_use]
    pub const fn next(self) -> Self {
        Self::new(self.0.wrapping_add(1))
    }
}
