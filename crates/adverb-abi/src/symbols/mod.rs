//! The symbol table, from which the stub libraries and the list of functions are generated.
//!
//! The table does not say what works. A function works if the core library has its entry point.

mod providers;
mod table;

use std::ops::RangeInclusive;

pub use providers::{PROVIDER_VARIABLE, provider_functions};

/// The file name of the library that holds the entry points.
pub const CORE: &str = "libadverb.so";

/// The file name of the library that stands in for the others under a stock driver.
pub const STOCK: &str = "libadverb-stock.so";

/// Each function that [`STOCK`] takes over, and its entry point. The last two would let a program
/// ring doorbells with no call at which a model could look at them.
pub const STOCK_FUNCTIONS: [(&str, &str); 15] = [
    ("open", "stock_open"),
    ("write", "stock_write"),
    ("ioctl", "stock_ioctl"),
    ("close", "stock_close"),
    ("ibv_dereg_mr", "stock_dereg_mr"),
    ("ibv_destroy_ah", "stock_destroy_ah"),
    ("ibv_destroy_qp", "stock_destroy_qp"),
    ("ibv_destroy_srq", "stock_destroy_srq"),
    ("ibv_destroy_cq", "stock_destroy_cq"),
    ("ibv_destroy_comp_channel", "stock_destroy_comp_channel"),
    ("ibv_dealloc_pd", "stock_dealloc_pd"),
    ("ibv_close_device", "stock_close_device"),
    ("mlx5dv_init_obj", "stock_mlx5dv_init_obj"),
    ("efadv_query_cq", "unsupported_errno"),
    ("efadv_query_qp_wqs", "unsupported_errno"),
];

/// What the core library puts before the name of each entry point.
pub const PREFIX: &str = "adverb_";

/// The libraries that are stood in for.
pub const LIBRARIES: [Library; 4] = [
    Library { name: "libibverbs", groups: table::LIBIBVERBS },
    Library { name: "librdmacm", groups: table::LIBRDMACM },
    Library { name: "libefa", groups: table::LIBEFA },
    Library { name: "libmlx5", groups: table::LIBMLX5 },
];

/// The releases whose private version node is declared, with room for those to come.
const PRIVATE_RELEASES: RangeInclusive<u32> = 25..=99;

/// A library of rdma-core.
#[derive(Clone, Copy, Debug)]
pub struct Library {
    /// Its file name, without `.so.1`.
    pub name: &'static str,
    groups: &'static [Group],
}

/// A function of a library.
#[derive(Clone, Copy, Debug)]
pub struct Function {
    /// Its name in C.
    pub name: &'static str,
    /// How programs link to it.
    pub version: Version,
    /// What it returns when it fails.
    pub failure: Failure,
}

/// How programs link to a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// Under this version node.
    Named(&'static str),
    /// Under `IBVERBS_PRIVATE_N`, which changes with the release.
    Private,
    /// They do not: the header calls it through a function table.
    Inline,
}

/// What a function returns when it fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The errno.
    Errno,
    /// The errno, negated.
    NegatedErrno,
    /// -1.
    MinusOne,
    /// A null pointer.
    Null,
    /// Zero, false or nothing.
    Zero,
}

impl Library {
    /// Its functions, oldest first.
    pub fn functions(&self) -> impl Iterator<Item = Function> + use<> {
        self.groups.iter().flat_map(|&Group { version, failure, names }| {
            names.iter().map(move |&name| Function { name, version, failure })
        })
    }
}

impl Version {
    /// The version nodes that hold the symbol. The last is the default.
    pub fn nodes(self) -> Vec<String> {
        match self {
            Self::Named(node) => vec![node.into()],
            Self::Private => PRIVATE_RELEASES.map(|n| format!("IBVERBS_PRIVATE_{n}")).collect(),
            Self::Inline => Vec::new(),
        }
    }
}

impl Failure {
    /// The entry point that fails in this way, with `EOPNOTSUPP`.
    pub fn entry_point(self) -> &'static str {
        match self {
            Self::Errno => "unsupported_errno",
            Self::NegatedErrno => "unsupported_negated_errno",
            Self::MinusOne => "unsupported_minus_one",
            Self::Null => "unsupported_null",
            Self::Zero => "unsupported_zero",
        }
    }
}

#[derive(Debug)]
struct Group {
    version: Version,
    failure: Failure,
    names: &'static [&'static str],
}
