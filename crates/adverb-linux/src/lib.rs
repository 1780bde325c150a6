//! What Linux shows of an RDMA device apart from verbs.
//!
//! A [`Host`] has the devices, [`sysfs`] and [`netlink`] describe them, and [`umad`] carries their
//! management datagrams. Nothing here stands in for a function of the C library: the preloaded
//! library does that, and delegates to this crate.

mod counters;
mod host;
pub mod netlink;
pub mod sysfs;
pub mod umad;

pub use host::Host;
