//! The machine: raw memory, mappings, descriptors and threads. All `unsafe` of substance is here.

pub mod clock;
pub mod conduit;
mod control;
pub mod file_size;
pub mod fold;
pub mod fork;
pub mod interfaces;
pub mod lifeline;
pub mod lock;
pub mod mapping;
pub mod options;
pub mod protection;
pub mod range_lock;
pub mod room;
pub mod span;
pub mod tcp;
pub mod thread;
pub mod udp;
