//! Looking into running processes from outside, and injecting events into them.
//!
//! An [`Inspector`] knocks on each process's door with a question in place of a greeting. The
//! service thread answers from what the engine keeps anyway, so the data path does nothing for it.

mod answer;
mod inspector;
mod question;
mod report;

pub(crate) use self::answer::Inspection;
pub use self::inspector::{Injected, Inspector, Member, Silence};
pub use self::question::Injection;
pub use self::report::{Fill, QpFailure, QpReport, Report};
