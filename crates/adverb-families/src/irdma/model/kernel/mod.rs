//! What Linux's irdma driver checks, rounds and pins. Each rule names the function that has it.
//!
//! None of this is shared with our driver, which it judges.

pub(super) mod context;
pub(super) mod qp;
pub(super) mod regions;
pub(super) mod states;
