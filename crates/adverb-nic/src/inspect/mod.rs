//! Looking into running processes from outside, and injecting events into them.
//!
//! An [`Inspector`] connects to each process's socket, and sends a question in place of a hello. The
//! service thread answers from what the devices keep anyway, so the data path does nothing for it.

pub(crate) mod faults;
mod inspector;
pub(crate) mod question;
mod report;

pub use self::faults::{FaultTaker, take_faults};
pub use self::inspector::{Injected, Inspector, Member, PortReport, Silence, Target};
pub use self::question::Injection;
pub use self::report::{DeviceReport, Fill, QpFailure, QpReport, Report};
