//! The network transports: how requests travel between hosts.
//!
//! A [`Transport`] has no QPs of its own. Each call lends it a [`Context`], and whatever concerns
//! its caller comes back as [`Effects`]. A QP whose peer is on this host uses none of this.
//!
//! | | RoCEv2 | iWARP |
//! |---|---|---|
//! | The protocol, with no socket or clock | [`roce`] | [`iwarp`] |
//! | Its sockets | [`udp_port`], [`steering`], [`outbox`] | [`stream`] |
//! | What joins the two | [`RoceTransport`], [`remotes`] | [`IwarpTransport`] |

mod exit;
mod hosts;
mod iwarp;
mod iwarp_transport;
mod lone_write;
mod outbox;
mod payload;
mod remotes;
#[cfg(test)]
mod rig;
mod roce;
mod roce_transport;
mod source_port;
mod steering;
mod stream;
mod udp_port;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use adverb_verbs::{Gid, QpNumber, Result};
use adverb_wire::cm::Mad;
use adverb_wire::roce::Flow;

pub use self::exit::{SentAtExit, before_exit, may_exit};
pub use self::hosts::{Source, number as host_number};
pub use self::iwarp_transport::{IwarpTransport, StreamEvent};
pub use self::roce_transport::RoceTransport;
pub use self::steering::Lane;
pub use self::stream::StreamId;
pub use self::udp_port::LaneClaim;
use crate::Link;
use crate::fabric::Fabric;
use crate::fabric::board::Counters;
use crate::objects::Objects;
use crate::objects::qp::{Qp, QpIndex};
use crate::port::DevicePort;

pub enum Transport {
    Roce(Box<RoceTransport>),
    Iwarp(Box<IwarpTransport>),
}

/// What a transport borrows for one call.
pub struct Context<'a> {
    pub qps: &'a mut dyn QpTable,
    pub objects: &'a mut Objects,
    pub counters: &'a Counters,
    pub effects: &'a mut Effects,
}

/// The QPs of a port.
pub trait QpTable {
    fn index_of(&self, number: QpNumber) -> Option<QpIndex>;

    /// The QP at an index that is in use.
    fn qp(&mut self, index: QpIndex) -> &mut Qp;

    /// Those that are attached to a multicast group.
    fn attached(&self, group: Gid) -> Arc<[QpIndex]>;

    /// Runs `serve` on a QP that stands for the XRC `target`, and takes its receives from `srq`.
    /// Returns false if the target's domain has no such SRQ.
    fn with_target(
        &mut self,
        objects: &mut Objects,
        target: QpNumber,
        srq: QpNumber,
        serve: &mut dyn FnMut(&mut Qp, &mut Objects),
    ) -> bool;
}

/// What the caller of a transport must do or know afterwards.
#[derive(Default)]
pub struct Effects {
    /// The QPs whose send queues have been flushed.
    pub halted: Vec<QpIndex>,
    /// The SRD QPs that it has finished with, and whose next WQEs may be for anywhere.
    pub released: Vec<QpIndex>,
    /// The QPs to call [`RoceTransport::receive_posted`] for, when they have a receive.
    pub starved: Vec<QpIndex>,
    /// The earliest new time at which to call [`Transport::expire`].
    pub alarm: Option<u64>,
    pub had_traffic: bool,
    /// Whether more traffic will follow that no completion brings the program to poll for.
    pub streaming: bool,
    /// If one-sided traffic has come, whether the last of it ended a message.
    pub one_sided: Option<bool>,
    /// Whether a response has come that left a send queue idle.
    pub answered: bool,
    pub notices: Vec<Notice>,
}

/// An event for the connection manager.
pub enum Notice {
    /// A MAD from another host, and the way back there.
    Mad(Flow, Box<Mad>),
    Stream(StreamId, Box<StreamEvent>),
}

/// Who is looking at the network.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Look {
    /// A program in a loop of polls. An ACK may wait to go with its reply, since the next poll sends
    /// it otherwise.
    PollingLoop,
    /// A program that may not poll again.
    Poll,
    /// A thread that must leave nothing undone.
    Thorough,
}

impl Transport {
    /// Joins the network, if the port has an interface. `slot` has the port's counters, and only RoCE
    /// uses the `lane`.
    pub fn open(
        fabric: &Arc<Fabric>,
        slot: u8,
        port: DevicePort,
        lane: Lane,
    ) -> Result<Option<Self>> {
        let Some(interface) = port.interface else { return Ok(None) };
        let (fabric, link, port) = (fabric.clone(), port.link, port.id);
        let transport = match link {
            Link::Iwarp => Self::Iwarp(IwarpTransport::new(fabric, port, interface)?.into()),
            _ => Self::Roce(RoceTransport::join(fabric, slot, port, interface, lane)?.into()),
        };
        exit::register();
        Ok(Some(transport))
    }

    /// What is readable when it has work.
    pub fn readiness(&self) -> BorrowedFd<'_> {
        match self {
            Self::Roce(roce) => roce.readiness(),
            Self::Iwarp(iwarp) => iwarp.readiness(),
        }
    }

    /// Starts the WQEs of a QP that [is remote](Qp::is_remote).
    pub fn transmit(&mut self, cx: &mut Context<'_>, index: QpIndex) {
        cx.effects.had_traffic = true;
        match self {
            Self::Roce(roce) => roce.transmit(cx, index),
            Self::Iwarp(iwarp) => iwarp.transmit(cx, index),
        }
    }

    /// Takes what has come, and sends what follows from it.
    pub fn exchange(&mut self, cx: &mut Context<'_>, look: Look) {
        match self {
            Self::Roce(roce) => roce.exchange(cx, look),
            Self::Iwarp(iwarp) => iwarp.exchange(cx, look),
        }
    }

    /// Does what has fallen due by `now`, and sets the alarm for the rest.
    pub fn expire(&mut self, cx: &mut Context<'_>, now: u64) {
        match self {
            Self::Roce(roce) => roce.expire(cx, now),
            Self::Iwarp(iwarp) => iwarp.expire(cx, now),
        }
    }

    /// Ends the connection of a remote QP.
    pub fn disconnect(&mut self, cx: &mut Context<'_>, index: QpIndex) {
        match self {
            Self::Roce(roce) => roce.disconnect(cx, index),
            Self::Iwarp(iwarp) => iwarp.disconnect(cx, index),
        }
    }
}

impl Effects {
    fn set_alarm(&mut self, due: u64) {
        self.alarm = Some(self.alarm.map_or(due, |earlier| earlier.min(due)));
    }
}
