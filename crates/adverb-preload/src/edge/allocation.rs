//! Memory from `malloc`, for what programs take apart, reorder or free themselves.

use std::ptr::{self, NonNull};

use adverb_verbs::{Error, Result};

/// A copy of `items` that `free` releases.
pub fn allocated<T: Copy>(items: &[T]) -> Result<*mut T> {
    // SAFETY: any size may be asked for.
    let copy = NonNull::new(unsafe { libc::malloc(size_of_val(items)) }.cast::<T>());
    let copy = copy.ok_or(Error::exhausted("out of memory"))?.as_ptr();
    // SAFETY: it is new, has room for the items, and is aligned for any C type.
    unsafe { copy.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    Ok(copy)
}

/// A list of `pointers` and then a null, which `free` releases.
pub fn allocated_list<T>(pointers: impl Iterator<Item = *mut T>) -> Result<*mut *mut T> {
    allocated(&Vec::from_iter(pointers.chain([ptr::null_mut()])))
}
