//! A software RDMA NIC that lives in the process and needs no privileges.
//!
//! [`SoftDevice`] implements the traits of [`adverb_verbs::provider`]. From the top down:
//!
//! - `soft` and `context` have those implementations, and `cm` is the connection manager;
//! - `runtime` is the process's membership of a fabric, with the thread that works when the program
//!   does not;
//! - `device` creates and destroys objects, and puts each queue in a `shard`, which has its own lock;
//! - `host` carries requests between processes, and `net` between hosts;
//! - `objects` has the rules of verbs, which every transport shares;
//! - `links` are the sockets to other processes, and `fabric` is how those find each other;
//! - `port`, `limits` and `config` say what a device is;
//! - [`inspect`] looks into running processes, and injects events.
//!
//! No module imports one above it.

mod cm;
mod config;
mod context;
mod device;
mod events;
mod fabric;
mod gid_table;
mod host;
pub mod inspect;
mod interface;
mod limits;
mod links;
mod net;
mod objects;
mod poller;
mod port;
mod runtime;
mod shard;
mod soft;
mod sys;

pub use config::{Config, Direct, Link, MAX_DEVICES, MAX_PORTS, PortCount, ROCE_ADVICE, variable};
#[doc(hidden)]
pub use fabric::{descent, private_path, tally};
pub use gid_table::{GidLayout, host_addresses};
pub use net::{Source, before_exit, may_exit};
pub use runtime::heed_privileges;
pub use soft::{Probe, SoftDevice, check_network, probe};
