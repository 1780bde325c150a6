//! What Linux shows of an RDMA device apart from verbs.
//!
//! A [`Host`] has the devices, and [`sysfs`] describes them. Nothing here stands in for a function
//! of the C library: the preloaded library does that, and delegates to this crate.

#![forbid(unsafe_code)]

mod counters;
mod host;
pub mod sysfs;

pub use host::Host;
