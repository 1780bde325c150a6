//! Finding the C library's function behind a hook.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The function that a hook hides.
pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// The name ends in a zero byte.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { unreachable!() };
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Other libraries' constructors may call a hook before this library's own has run.
    #[inline]
    pub fn get(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed)).or_else(|| self.look_up())
    }

    #[cold]
    fn look_up(&self) -> Option<NonNull<c_void>> {
        // Before glibc 2.36, `dlsym` finds the oldest version of these, which behaves differently.
        let version = match self.name.to_bytes() {
            b"realpath" if cfg!(target_arch = "x86_64") => Some(c"GLIBC_2.3"),
            b"nftw" | b"nftw64" if cfg!(target_arch = "x86_64") => Some(c"GLIBC_2.3.3"),
            b"glob" | b"glob64" => Some(c"GLIBC_2.27"),
            _ => None,
        };
        let name = self.name.as_ptr();
        // SAFETY: the names are strings.
        let address = unsafe {
            let newer =
                version.map(|version| libc::dlvsym(libc::RTLD_NEXT, name, version.as_ptr()));
            newer.filter(|it| !it.is_null()).unwrap_or_else(|| libc::dlsym(libc::RTLD_NEXT, name))
        };
        self.address.store(address, Relaxed);
        NonNull::new(address)
    }
}
