//! The host transport: how requests travel between the processes of one machine.
//!
//! Each pair of processes shares a [`ring`] in each direction, which all their queue pairs use.
//! Consuming a frame acknowledges it, so only a rejected request costs a reply. One-sided requests
//! skip the rings when they can go [`direct`].

mod answers;
mod attention;
mod choice;
mod datagram;
mod direct;
mod ethernet;
mod frame;
mod line;
mod links;
mod loans;
mod message;
mod multicast;
mod peer;
mod peers;
mod pieces;
mod progress;
mod protocol;
mod published;
mod pulse;
mod reach;
mod rejection;
mod replies;
mod requester;
mod responder;
mod retry;
mod ring;
mod scalable;
mod stall;
mod xrc;

use std::sync::atomic;

pub use self::attention::Attention;
pub use self::ethernet::Ethernet;
pub use self::links::Notice;
pub use self::multicast::Multicast;
pub use self::peers::Peers;
pub use self::progress::Pace;
pub use self::protocol::Presence;
pub use self::published::Published;
pub use self::pulse::{Pulse, Source};
pub use self::requester::Requester;
pub use self::responder::Responder;
pub use self::retry::Retries;
