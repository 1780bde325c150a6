/// Declares an enumeration whose discriminants are those of the verbs ABI, each with the name
/// that the manual pages give it. That name is its `Display` form.
macro_rules! abi_enum {
    ($(#[$meta:meta])* pub enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $value:literal => $text:literal,)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[repr(u8)]
        pub enum $name {
            $($(#[$variant_meta])* $variant = $value,)+
        }

        impl $name {
            /// Every value, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The value that the ABI numbers `raw`, if there is one.
            #[inline]
            pub const fn from_raw(raw: u32) -> Option<Self> {
                match raw {
                    $($value => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl ::std::fmt::Display for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $text,)+
                })
            }
        }
    };
}

/// Displays a set of flags as a C programmer would write it, each name after `$prefix`.
macro_rules! display_flags {
    ($name:ty, $prefix:literal) => {
        impl ::std::fmt::Display for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                let mut names: Vec<_> =
                    self.iter_names().map(|(name, _)| format!("{}{name}", $prefix)).collect();
                let unknown = self.bits() & !Self::all().bits();
                if unknown != 0 || names.is_empty() {
                    names.push(format!("{unknown:#x}"));
                }
                f.pad(&names.join(" | "))
            }
        }
    };
}
