//! rsockets: stream and datagram sockets over RDMA verbs, with rdma-core's wire protocol.
//!
//! It uses a device only through the traits of [`adverb_verbs`], so it works on each one that has
//! a connection manager.
//!
//! No operation blocks. One that cannot go on fails with `EAGAIN`, and its caller may then
//! [subscribe](Socket::subscribe) a [`Waker`], try once more, and sleep. One thread for the process
//! takes the events of the connection manager and of the CQs, and wakes the subscribers.

mod datagram;
mod device;
mod options;
mod queue;
mod socket;
mod stack;
mod stream;
mod waker;
mod wire;

use adverb_verbs::Error;
pub use socket::{Received, Socket};
pub use stack::Stack;
pub use waker::{Waiters, Waker};

/// An error that correct programs meet, and that needs no explanation.
fn routine(errno: i32) -> Error {
    Error::new(errno, "a routine condition of a socket").routine()
}

fn would_block() -> Error {
    routine(libc::EAGAIN)
}
