//! Structs that grow from release to release, and so are passed with their size.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use adverb_verbs::{Result, ensure};

use super::{array, room};

/// Reads the `size` bytes of the caller's version. The fields that it lacks are zero, and so must
/// be those that are unknown here.
///
/// # Safety
///
/// Unless it is null, `from` must point to `size` bytes. Any bytes must be a `T`.
pub unsafe fn read_sized<T: Default>(from: *const T, size: usize) -> Result<T> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { array(from.cast::<u8>(), size, "the attributes") }?;
    let (known, newer) = bytes.split_at(size.min(size_of::<T>()));
    ensure!(
        newer.iter().all(|&byte| byte == 0),
        "the attributes have fields that are unknown here"
    );
    let mut value = T::default();
    // SAFETY: it has room for them, and the rest is the caller's promise.
    unsafe { (&raw mut value).cast::<u8>().copy_from(known.as_ptr(), known.len()) };
    Ok(value)
}

/// Fills the `size` bytes of the caller's version. The fields that are unknown here are zeroed.
///
/// # Safety
///
/// Unless it is null, `place` must point to `size` writable bytes.
pub unsafe fn write_sized<T>(place: *mut T, size: usize, value: &T) -> Result<()> {
    // SAFETY: the caller's promise.
    let place = unsafe { room(place.cast::<u8>(), size, "the result") }?;
    // SAFETY: any value can be viewed as bytes that may be uninitialised.
    let bytes = unsafe { slice::from_raw_parts(ptr::from_ref(value).cast(), size_of::<T>()) };
    let (known, newer) = place.split_at_mut(size.min(bytes.len()));
    known.copy_from_slice(&bytes[..known.len()]);
    newer.fill(MaybeUninit::new(0));
    Ok(())
}
