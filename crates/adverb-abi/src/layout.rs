//! Declares C structs and constants, and records them so that they can be checked.

/// What one module declares.
#[derive(Debug)]
pub struct Declarations {
    /// Each constant's name and value.
    pub constants: &'static [(&'static str, i128)],
    /// Each struct.
    pub structs: &'static [Struct],
}

/// The layout of a struct.
#[derive(Debug)]
pub struct Struct {
    /// The type as C spells it.
    pub name: &'static str,
    /// Its size in bytes.
    pub size: usize,
    /// The fields that every supported release has.
    pub fields: &'static [Field],
    /// The fields that follow those in newer releases.
    pub later: &'static [Field],
}

/// The place of a field.
#[derive(Debug)]
pub struct Field {
    /// Its name, after `r#` if Rust reserves that.
    pub name: &'static str,
    /// Its distance in bytes from the start of the struct.
    pub offset: usize,
    /// Its size in bytes.
    pub size: usize,
}

/// Declares a module's constants, then its structs, and records them as `DECLARATIONS`.
///
/// `struct name = "type"` gives the C spelling of a struct that has no tag, and `later { .. }`
/// holds the fields added since rdma-core 44. A struct's `Default` is all zeros, so an
/// enumeration is declared as its integer and a function pointer as an `Option`.
macro_rules! declare {
    (
        $(const $constant:ident: $constant_type:ty = $value:expr;)*
        $(struct $name:ident $(= $spelling:literal)? { $($field:ident: $type:ty),* $(,)? }
            $(later { $($later:ident: $later_type:ty),* $(,)? })?)*
    ) => {
        $(pub const $constant: $constant_type = $value;)*

        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
                $($(pub $later: $later_type,)*)?
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: zero is a value of every integer, pointer and optional function.
                    unsafe { ::std::mem::zeroed() }
                }
            }
        )*

        pub(crate) const DECLARATIONS: $crate::layout::Declarations = $crate::layout::Declarations {
            constants: &[$((stringify!($constant), $constant as i128)),*],
            structs: &[$($crate::layout::Struct {
                name: [$($spelling,)? concat!("struct ", stringify!($name))][0],
                size: size_of::<$name>(),
                fields: &[$(declare!(@field $name $field $type)),*],
                later: &[$($(declare!(@field $name $later $later_type)),*)?],
            }),*],
        };
    };
    (@field $name:ident $field:ident $type:ty) => {
        $crate::layout::Field {
            name: stringify!($field),
            offset: ::std::mem::offset_of!($name, $field),
            size: size_of::<$type>(),
        }
    };
}

/// The type of a slot in a function table.
macro_rules! slot {
    ($($argument:ty),* $(=> $result:ty)?) => {
        Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>
    };
}
