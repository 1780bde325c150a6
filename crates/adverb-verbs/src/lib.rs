//! The vocabulary and rules of RDMA verbs, and the traits that a device implements.
//!
//! Everything above this crate (the C ABI, the safe API) calls the traits in [`provider`], and
//! everything below it (the software NIC, the drivers) implements them. It does no I/O.
//!
//! Enumerations and flags carry the numbers of the Linux verbs ABI, so an edge converts with a
//! cast or a checked `from_raw`.

#[macro_use]
mod macros;

mod address;
pub mod cm;
mod completion;
mod counters;
mod device;
mod error;
mod event;
mod grh;
mod id;
mod memory;
pub mod provider;
mod qp;
mod request;
#[doc(hidden)]
pub mod seam;
mod srq;
mod steering;

pub use address::*;
pub use completion::*;
pub use counters::*;
pub use device::*;
pub use error::*;
pub use event::*;
pub use grh::*;
pub use id::*;
pub use memory::*;
pub use qp::*;
pub use request::*;
pub use srq::*;
pub use steering::*;

/// Marks the branch that calls it as unlikely, as `std::hint::cold_path` does from Rust 1.95.
#[doc(hidden)]
#[cold]
#[inline(always)]
pub const fn cold_path() {}
