//! The Linux uverbs ABI, and the channel that carries it to a kernel or to a model.
//!
//! A driver sends [commands](abi) and [methods](method) down a [`Channel`], maps the queues that
//! the answers name with [`dma`], and reads events from an [`EventFile`]. It cannot tell what is at
//! the other end.

#[macro_use]
mod layout;

pub mod abi;
mod call;
mod channel;
mod cm;
mod convert;
pub mod dma;
mod events;
pub mod fork;
mod kernel;
pub mod method;
mod netlink;
pub mod steering;

pub use call::*;
pub use channel::*;
pub use cm::KernelCm;
pub use events::*;
pub use kernel::*;
pub use layout::*;
pub use netlink::driver_numbers;
