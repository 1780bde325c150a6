//! Structures that cross to a kernel or a device as bytes.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A structure with no padding, for which any bytes are a value.
pub trait Layout: FromBytes + IntoBytes + Immutable + Copy {
    /// The value that starts with `bytes`. The ABI grows at the end, so missing bytes are zero.
    fn from_prefix(bytes: &[u8]) -> Self {
        let mut value = Self::new_zeroed();
        copy_prefix(value.as_mut_bytes(), bytes);
        value
    }
}

impl<T: FromBytes + IntoBytes + Immutable + Copy> Layout for T {}

/// Copies as many bytes as both sides have.
pub fn copy_prefix(to: &mut [u8], from: &[u8]) {
    let common = to.len().min(from.len());
    to[..common].copy_from_slice(&from[..common]);
}

/// Declares [`Layout`]s, each with the size that its C definition has. The default is all zeros.
#[macro_export]
macro_rules! layouts {
    ($($(#[$meta:meta])* $name:ident[$size:literal] {
        $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)?
    })+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(::zerocopy::FromBytes, ::zerocopy::IntoBytes, ::zerocopy::Immutable)]
        #[repr(C)]
        #[allow(missing_docs, reason = "the fields are those of the C definition")]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                const { assert!(size_of::<Self>() == $size) };
                ::zerocopy::FromZeros::new_zeroed()
            }
        }
    )+};
}

/// A `$type` that takes the fields in brackets from `$from`, where they have the same names.
macro_rules! alike {
    ($($type:ident)::+, $from:ident, [$($same:ident)+] $($rest:tt)*) => {
        $($type)::+ { $($same: $from.$same,)+ $($rest)* }
    };
}
