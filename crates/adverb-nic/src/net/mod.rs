//! The network transport: how requests travel between hosts.
//!
//! [`roce`] is the protocol, and has no socket or clock. [`driving`] gives it both, and
//! [`arrivals`] hands it the packets that come to the [`port`]. A queue pair whose peer is on this
//! host uses none of this.

mod arrivals;
mod driving;
mod interface;
mod outbox;
mod port;
mod roce;
mod steering;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;

use adverb_verbs::{Error, QpNumber, Result};

pub use self::driving::Remote;
pub use self::interface::Interface;
use self::outbox::Outbox;
use self::port::Port;
use self::roce::Responder;
pub use self::steering::Lane;
use crate::fabric::Fabric;
use crate::objects::keys::KeyIndex;
use crate::objects::qp::QpIndex;
use crate::sys::udp::Inbox;

/// A process's place on the network.
pub struct Net {
    interface: &'static Interface,
    port: Port,
    outbox: Outbox,
    /// It is taken out while its packets are dealt with.
    inbox: Option<Box<Inbox>>,
    /// The queue pairs that may have something to send.
    due: Vec<QpIndex>,
    timers: BinaryHeap<Reverse<(u64, QpIndex)>>,
    /// This process's part in each XRC target that it has served.
    targets: HashMap<QpNumber, Responder>,
    changed_keys: Vec<KeyIndex>,
    /// Whether the next packet wakes the service thread.
    armed: bool,
    /// How many more times that may wake in vain for a program that seems to be polling.
    vigilance: u8,
}

impl Net {
    pub fn join(fabric: &Arc<Fabric>, interface: &'static Interface) -> Result<Self> {
        let outbox = Outbox::new(fabric.clone(), interface.index).map_err(|error| {
            Error::system(format_args!("opening a UDP socket on {}", interface.name), error)
        })?;
        Ok(Self {
            interface,
            port: Port::join(fabric.clone(), interface)?,
            outbox,
            inbox: Some(Box::new(Inbox::new())),
            due: Vec::new(),
            timers: BinaryHeap::new(),
            targets: HashMap::new(),
            changed_keys: Vec::new(),
            armed: false,
            vigilance: 0,
        })
    }

    pub fn lane(&self) -> Lane {
        self.port.lane
    }
}
