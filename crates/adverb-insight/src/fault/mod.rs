//! Faults on request.

mod plan;
mod spec;

pub use self::plan::{Fate, Plan};
pub use self::spec::{Faults, Verb};
