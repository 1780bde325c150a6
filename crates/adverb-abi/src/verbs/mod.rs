//! `<infiniband/verbs.h>`, under its C names. The manual pages of rdma-core describe each item.
//!
//! Enumerations and flags that `adverb-verbs` already numbers are not repeated here.

#![allow(missing_docs, nonstandard_style, reason = "these are the names and types of C")]

mod completion;
mod context;
mod device;
mod memory;
mod queue;
mod recent;
mod request;
mod steering;

pub use completion::*;
pub use context::*;
pub use device::*;
pub use memory::*;
pub use queue::*;
pub use recent::*;
pub use request::*;
pub use steering::*;

/// What this module declares that older releases lack.
pub const RECENT_DECLARATIONS: crate::layout::Declarations = recent::DECLARATIONS;

/// Everything else that it declares.
pub const DECLARATIONS: &[crate::layout::Declarations] = &[
    completion::DECLARATIONS,
    context::DECLARATIONS,
    device::DECLARATIONS,
    memory::DECLARATIONS,
    queue::DECLARATIONS,
    request::DECLARATIONS,
    steering::DECLARATIONS,
];
