//! How the arguments of C functions become Rust values.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::{ptr, slice};

use adverb_verbs::{Error, Result};

use super::{Handle, Object, Released};

/// A parameter of an entry point. A reference or a [`Handle`] refuses null with `EINVAL`, and an
/// `Option` of one accepts it.
pub trait Argument: Sized {
    /// What C passes.
    type C;

    /// Whether this is a null that [`from_c`](Self::from_c) would refuse.
    #[inline(always)]
    fn is_missing(_: &Self::C) -> bool {
        false
    }

    /// Converts the argument called `name`.
    ///
    /// # Safety
    ///
    /// A pointer must be null, or valid for what `Self` allows for as long as that is used.
    unsafe fn from_c(value: Self::C, name: &'static str) -> Result<Self>;
}

/// A place for a result, which the caller need not have initialised.
pub struct Out<'a, T>(&'a mut MaybeUninit<T>);

impl<T> Out<'_, T> {
    /// Stores the result.
    #[inline]
    pub fn write(self, value: T) {
        self.0.write(value);
    }
}

/// Borrows the array called `name`, which may be null if it is empty.
///
/// # Safety
///
/// Unless it is null, `start` must point to `length` elements that stay unchanged during `'a`.
#[inline]
pub unsafe fn array<'a, T>(start: *const T, length: usize, name: &'static str) -> Result<&'a [T]> {
    let start = checked(start, length, name)?;
    // SAFETY: the caller's promise, and the pointer and size were checked.
    Ok(unsafe { slice::from_raw_parts(start, length) })
}

/// Borrows the array called `name` to fill it. It may be null if it is empty.
///
/// # Safety
///
/// Unless it is null, `start` must point to room for `length` elements that nothing else uses
/// during `'a`.
#[inline]
pub unsafe fn room<'a, T>(
    start: *mut T,
    length: usize,
    name: &'static str,
) -> Result<&'a mut [MaybeUninit<T>]> {
    let start = checked(start, length, name)?.cast_mut().cast();
    // SAFETY: the caller's promise, and the pointer and size were checked.
    Ok(unsafe { slice::from_raw_parts_mut(start, length) })
}

/// Borrows the program's descriptor `fd`.
///
/// # Safety
///
/// The program must not close it during `'a`.
pub unsafe fn descriptor<'a>(fd: c_int) -> Result<BorrowedFd<'a>> {
    // SAFETY: this only asks whether the number is in use.
    if unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 {
        let error = Error::new(libc::EBADF, format!("{fd} is not an open descriptor"));
        // UCX passes -1 to learn whether registration by descriptor exists.
        return Err(if fd == -1 { error.routine() } else { error });
    }
    // SAFETY: it is open, and the caller promises that it stays so.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

/// A start from which a slice of `length` elements may be made.
#[inline]
fn checked<T>(start: *const T, length: usize, name: &'static str) -> Result<*const T> {
    if length == 0 {
        Ok(ptr::dangling())
    } else if start.is_null() {
        Err(null(name))
    } else if length > isize::MAX as usize / size_of::<T>() {
        Err(too_long(name, length))
    } else {
        Ok(start)
    }
}

macro_rules! unchanged {
    ($([$($generics:tt)*] $type:ty),+) => {$(
        impl<$($generics)*> Argument for $type {
            type C = Self;

            #[inline(always)]
            unsafe fn from_c(value: Self, _: &'static str) -> Result<Self> {
                Ok(value)
            }
        }
    )+};
}
unchanged!([] u8, [] u16, [] u32, [] u64, [] usize, [] i32, [] i64, [T] *mut T, [T] *const T);

macro_rules! pointers {
    ($([$($generics:tt)*] $type:ty = $c:ty, |$pointer:ident| $convert:expr;)+) => {$(
        impl<$($generics)*> Argument for Option<$type> {
            type C = *mut $c;

            #[inline(always)]
            unsafe fn from_c($pointer: Self::C, _: &'static str) -> Result<Self> {
                // SAFETY: the caller's promise.
                Ok(unsafe { $convert })
            }
        }

        impl<$($generics)*> Argument for $type {
            type C = *mut $c;

            #[inline(always)]
            fn is_missing(pointer: &Self::C) -> bool {
                pointer.is_null()
            }

            #[inline(always)]
            unsafe fn from_c($pointer: Self::C, name: &'static str) -> Result<Self> {
                // SAFETY: the caller's promise.
                unsafe { $convert }.ok_or_else(|| null(name))
            }
        }
    )+};
}
pointers! {
    [T] &T = T, |pointer| pointer.as_ref();
    [T] &mut T = T, |pointer| pointer.as_mut();
    [T] Out<'_, T> = T, |pointer| pointer.cast::<MaybeUninit<T>>().as_mut().map(Out);
    [T: Object] Handle<T> = T::C, |pointer| Handle::from_ptr(pointer);
    [T: Object] Released<T> = T::C, |pointer| Handle::from_ptr(pointer).map(Released);
}

/// The refusal of a null pointer for the argument called `name`.
#[cold]
#[inline(never)]
pub fn null(name: &str) -> Error {
    Error::invalid(format!("{name} is NULL"))
}

#[cold]
#[inline(never)]
fn too_long(name: &str, length: usize) -> Error {
    Error::invalid(format!("{name} cannot have {} entries", length.cast_signed()))
}
