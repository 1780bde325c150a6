//! Queue pairs and shared receive queues, and the requests that are posted to them.

mod attributes;
mod builder;
mod pair;
mod post;
mod shared;
mod staging;

pub(crate) use attributes::*;
pub(crate) use builder::{ibv_wr_complete, stage_destination, stage_raw_wqe};
pub(crate) use pair::*;
pub(crate) use post::*;
pub(crate) use shared::*;
