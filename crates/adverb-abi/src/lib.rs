//! The C interface of rdma-core, as data: its structs, its constants and its symbols.
//!
//! The preloaded library implements this interface, and the command line packages and calls it.
//! Every declaration is also recorded in a [`layout::Declarations`], which a test compares with
//! the installed headers.

#[macro_use]
pub mod layout;

pub mod efadv;
pub mod mlx5dv;
pub mod rdmacm;
pub mod symbols;
pub mod verbs;

/// The environment variable that stops the library from explaining failures on stderr.
pub const QUIET_VARIABLE: &str = "ADVERB_QUIET";

/// The environment variable that names a file to add the explanations to, in place of stderr.
pub const LOG_VARIABLE: &str = "ADVERB_LOG";

/// The environment variable that has a model print each doorbell and descriptor on stderr.
pub const TRACE_VARIABLE: &str = "ADVERB_TRACE";

/// Whether the value of a variable such as [`QUIET_VARIABLE`] turns it on.
pub fn is_on(value: &str) -> bool {
    !["", "0", "no", "off", "false"].iter().any(|off| value.trim().eq_ignore_ascii_case(off))
}
