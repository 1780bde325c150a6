//! The software NIC's data paths, through the provider traits.

mod failures;
mod ordering;
mod rig;
mod scalable;
mod steps;
