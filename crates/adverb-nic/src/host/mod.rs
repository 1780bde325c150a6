//! The host transport: how requests travel between the processes of one machine.
//!
//! Each pair of transports shares a [`ring`] in each direction, which all their queue pairs use.
//! Consuming a frame acknowledges it, so only a rejected request costs a reply. One-sided requests
//! skip the rings when they can go [`direct`].
//!
//! A [`Transport`] has the state. Each step of the protocol is a function that takes it as a [`Host`],
//! in the module for its role: [`requester`] sends, [`progress`] consumes, `responder` answers.

pub mod access;
pub mod backlog;
mod choice;
mod datagram;
mod direct;
mod dynamic;
pub mod endpoint;
mod ethernet;
mod exports;
mod frame;
mod message;
pub mod multicast;
pub mod neighbour;
pub mod network;
mod overflow;
mod peer;
mod peer_memory;
mod peers;
mod pieces;
pub mod progress;
pub mod progress_mode;
mod protocol;
mod realm;
mod rejection;
mod rendezvous;
mod replies;
pub mod requester;
mod responder;
mod responses;
pub mod retry;
mod ring;
pub mod routing;
pub mod scalable;
pub mod steering;
mod transport;
mod xrc;

use std::sync::atomic;

pub use self::choice::DataPath;
pub use self::endpoint::Endpoint;
pub use self::exports::Exports;
pub use self::progress::Pace;
pub use self::progress_mode::Activity;
pub use self::realm::Realm;
use self::requester::Requester;
use self::responder::Responder;
pub use self::transport::{Equipment, Host, Transport};
