//! Finding functions in the libraries that the program has loaded.
//!
//! A plugin may have loaded one outside the global scope. And a Python wheel brings copies of its
//! own, under names such as `libibverbs-1a2b3c4d.so.1`, which work only on their own objects.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::{MaybeUninit, transmute_copy};
use std::ptr;

use adverb_verbs::{Error, Result};

/// The function `name` of the library that `address` lies in.
///
/// # Safety
///
/// `F` must be the function's type.
pub unsafe fn function_beside<F>(address: usize, name: &CStr) -> Result<F> {
    let mut place = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success the loader fills `place`, with a path that lasts as long as the library.
    let function = unsafe {
        let is_known = libc::dladdr(ptr::without_provenance(address), place.as_mut_ptr()) != 0;
        is_known.then(|| function(CStr::from_ptr(place.assume_init().dli_fname), name))
    };
    function.flatten().ok_or_else(|| Error::unsupported(&name.to_string_lossy()))
}

/// The function `name` of the library at `path`, which is loaded if need be, and stays so.
///
/// # Safety
///
/// `F` must be the function's type.
pub unsafe fn function<F>(path: &CStr, name: &CStr) -> Option<F> {
    // SAFETY: the names are strings, and the rest is the caller's promise.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY);
        let address = if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) };
        (!address.is_null()).then(|| transmute_copy(&address))
    }
}

/// Whether the program or library that `address` lies in has or needs this symbol version.
pub fn names_version(address: usize, version: &CStr) -> bool {
    const RTLD_DL_LINKMAP: c_int = 2;
    const DT_STRTAB: usize = 5;
    const DT_STRSZ: usize = 10;
    /// The start of `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        base: usize,
        name: *const libc::c_char,
        dynamic: *const [usize; 2],
    }
    let (mut place, mut map) = (MaybeUninit::uninit(), ptr::null_mut());
    // SAFETY: on success the loader points `map` at the object's record. Its dynamic section ends
    // with a zero tag, and glibc has made the address of the string table absolute.
    unsafe {
        let address = ptr::without_provenance(address);
        if libc::dladdr1(address, place.as_mut_ptr(), &mut map, RTLD_DL_LINKMAP) == 0 {
            return false;
        }
        let entries = (0..).map(|index| *(*map.cast::<LinkMap>()).dynamic.add(index));
        let value = |tag| entries.clone().take_while(|it| it[0] != 0).find(|it| it[0] == tag);
        let (Some([_, strings]), Some([_, size])) = (value(DT_STRTAB), value(DT_STRSZ)) else {
            return false;
        };
        let (strings, wanted) =
            (ptr::with_exposed_provenance(strings), version.to_bytes_with_nul());
        !libc::memmem(strings, size, wanted.as_ptr().cast(), wanted.len()).is_null()
    }
}

/// The path of the first library to be loaded whose file name starts with `prefix`.
pub fn first_library(prefix: &str) -> Option<CString> {
    unsafe extern "C" fn list(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and `to` is the list below.
        unsafe { (*to.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: the callback takes `paths` for what it is.
    unsafe { libc::dl_iterate_phdr(Some(list), (&raw mut paths).cast()) };
    paths.into_iter().find(|path| {
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
        name.is_some_and(|name| name.starts_with(prefix.as_bytes()))
    })
}
