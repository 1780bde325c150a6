//! Steering Ethernet frames: flow rules, work queues, and the tables that spread frames over them.

mod flow;
mod rss;
mod wq;

pub(crate) use flow::*;
pub(crate) use rss::*;
pub(crate) use wq::*;
