//! The software NIC's data paths, through the provider traits.

mod devices;
mod dynamic;
mod failures;
mod ordering;
mod rig;
mod scalable;
mod shards;
mod steps;
