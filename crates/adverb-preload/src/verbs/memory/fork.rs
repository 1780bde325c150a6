//! Protection of registered memory from `fork`.
//!
//! Only an older kernel's devices need any. A region of the software NIC follows the parent's pages.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use adverb_families::Nics;
use adverb_uverbs::fork::{self, Status};

use crate::edge::Errno;

entry! {
    fn ibv_fork_init() -> Errno {
        if is_host() { fork::enable() } else { Ok(()) }
    }

    fn ibv_is_fork_initialized() -> c_int {
        Ok(if is_host() { fork::status() } else { Status::Unneeded } as c_int)
    }

    fn ibv_dontfork_range(base: *mut c_void, size: usize) -> Errno {
        if is_host() { fork::withhold(range(base, size)) } else { Ok(()) }
    }

    fn ibv_dofork_range(base: *mut c_void, size: usize) -> Errno {
        is_host().then(|| fork::release(&range(base, size)));
        Ok(())
    }
}

fn is_host() -> bool {
    Nics::from_env().is_ok_and(|nics| nics.is_host())
}

fn range(base: *mut c_void, size: usize) -> Range<usize> {
    base.addr()..base.addr().saturating_add(size)
}
