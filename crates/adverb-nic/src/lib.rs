//! A software RDMA NIC that lives in the process and needs no privileges.

mod config;

pub use config::{Config, Direct, Link};
