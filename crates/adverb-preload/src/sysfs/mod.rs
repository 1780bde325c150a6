//! Stands in for the C library's functions that take a path or read a directory, so that programs
//! see the tree of [`adverb_linux::sysfs`].
//!
//! Every program under `adverb run` calls these, for all its files. With any path but ours, a hook
//! is as safe as the function behind it: in a signal handler, after a fork, or when cancelled.

mod bases;
mod fts;
mod ftw;
mod glob;
mod listings;
mod paths;
mod redirect;
mod table;

pub use bases::duplicated;
pub use redirect::{errno, keeping_errno, with_host};

/// A pointer that is only passed on.
type Opaque = *mut std::ffi::c_void;
/// A C string.
type Text = *const std::ffi::c_char;
