//! The refusals that every family has, worded once.

use std::fmt::Display;

use adverb_verbs::{Error, Operations, QpAttributes, QpMask, QpSpec, QpType, Result, ensure};

/// A family, by the name that its refusals give it.
#[derive(Clone, Copy)]
pub struct Family(pub &'static str);

impl Family {
    /// Refuses a `value` of the field called `name` that is above its `limit`.
    pub fn at_most(self, name: &str, value: u32, limit: u32) -> Result<()> {
        if value <= limit {
            return Ok(());
        }
        let error = Error::invalid(format!("{name} is {value}, but {} allows {limit}", self.0));
        // No query reports this limit, so programs such as libfabric search for it.
        Err(if name == "max_inline_data" { error.routine() } else { error })
    }

    /// The refusal of something that the family does not have. Programs probe for such things.
    pub fn lacks(self, feature: impl Display) -> Error {
        Error::new(libc::EOPNOTSUPP, format!("{} has no {feature}", self.0)).routine()
    }

    /// Checks the size that is asked of a completion queue.
    pub fn check_cqe(self, asked: u32, most: u32) -> Result<()> {
        ensure!((1..=most).contains(&asked), "cqe is {asked}, but {} allows 1 to {most}", self.0);
        Ok(())
    }

    /// Refuses a type of queue pair that is not among those `offered`.
    pub fn check_kind(self, kind: QpType, offered: &[QpType]) -> Result<()> {
        if offered.contains(&kind) {
            return Ok(());
        }
        let offered = Vec::from_iter(offered.iter().map(QpType::to_string)).join(" and ");
        let reason = format!("{} has {offered} QPs, but no {kind}", self.0);
        Err(Error::new(libc::EOPNOTSUPP, reason).routine())
    }

    /// Gives the operations `offered` to a queue pair, if it requires no others.
    pub fn offer(self, offered: Operations, spec: &QpSpec) -> Result<Operations> {
        match spec.required - offered {
            missing if missing.is_empty() => Ok(offered),
            missing => Err(self.lacks(format_args!("{missing} on {}", spec.kind))),
        }
    }

    /// Checks how many reads and atomics a modification lets be in flight, each way.
    pub fn check_reads(self, attributes: &QpAttributes, mask: QpMask, most: u32) -> Result<()> {
        if mask.contains(QpMask::MAX_QP_RD_ATOMIC) {
            self.at_most("max_rd_atomic", attributes.initiator_depth.into(), most)?;
        }
        if mask.contains(QpMask::MAX_DEST_RD_ATOMIC) {
            self.at_most("max_dest_rd_atomic", attributes.responder_resources.into(), most)?;
        }
        Ok(())
    }
}
