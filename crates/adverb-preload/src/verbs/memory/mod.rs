//! Memory, and the domains that protect it.

mod buffer;
mod device;
mod domain;
mod fork;
mod region;
mod window;

pub(crate) use device::*;
pub(crate) use domain::*;
pub(crate) use region::*;
pub(crate) use window::*;
