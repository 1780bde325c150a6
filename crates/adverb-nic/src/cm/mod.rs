//! The connection manager.
//!
//! From the inside out: a [`connection`] is the state machine of one exchange, and knows only
//! queue pair numbers and attributes. The [`manager`] gives connections addresses and ports, and
//! reaches the world through one trait. Neither has a socket or a clock. The [`host`] runs a
//! manager on a fabric, [`delivery`] queues its events, and a [`channel`] is the program's way in.
//! The [`post`] carries its messages: as mail on the fabric, to other hosts as [`exchanges`] of
//! management datagrams, or on iWARP as [`greetings`].

mod channel;
mod connection;
mod delivery;
mod endpoint;
mod exchanges;
mod greetings;
mod host;
mod manager;
mod message;
mod path;
mod post;
#[cfg(test)]
mod tests;

pub use channel::create_channel;
