//! The edge between C and Rust: the one place where panics stop and errors become errnos.

mod acknowledgements;
mod allocation;
mod argument;
mod convention;
mod handle;
#[macro_use]
mod hooks;
mod interruption;
mod lifeline;
mod next;
mod section;
mod sized;

use std::ffi::c_int;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use acknowledgements::Acknowledgements;
use adverb_sys::stack::with_stack;
use adverb_verbs::provider::EventSource;
use adverb_verbs::{Error, Result};
pub use allocation::{allocated, allocated_list};
pub use argument::{Argument, Out, array, descriptor, null, room};
pub use convention::{Convention, Count, Errno, Found, MinusOne, NegatedErrno};
pub use handle::{Handle, Object, Released, Shared};
pub use interruption::{calling_out, guarded, tear_down, uncancelled};
pub use lifeline::Lifeline;
pub use next::Next;
pub use section::Section;
pub use sized::{read_sized, write_sized};

use crate::{last_refusal, report};

/// Defines C entry points, each exported as `adverb_NAME`.
///
/// Each parameter is an [`Argument`], and the result a [`Convention`]; together they give the C
/// signature. The body returns a `Result` of the convention's value.
///
/// - `fn` holds off thread cancellation, which must not unwind through frames that own things.
/// - `teardown fn` is one that a signal handler may call at any time. See [`tear_down`].
/// - `guarded fn` is for posts and polls, and holds off cancellation only once there is one.
/// - `fast fn` is for what takes no lock of a device's, and reaches no cancellation point.
/// - `blocking fn` returns an [`Attempt`], and is repeated until it is done.
macro_rules! entry {
    ($($(#[$meta:meta])* $($word:ident)+ ($($parameters:tt)*) $(-> $result:ty)? $body:block)+) => {$(
        entry!(@mode $($word)+ [$(#[$meta])*] ($($parameters)*) ($($result)?) $body);
    )+};
    (@mode fn $name:ident $($rest:tt)+) => { entry!(@define "C" control $name $($rest)+); };
    (@mode fast fn $name:ident $($rest:tt)+) => { entry!(@define "C" fast $name $($rest)+); };
    (@mode teardown fn $name:ident $($rest:tt)+) => { entry!(@define "C" teardown $name $($rest)+); };
    (@mode guarded fn $name:ident $($rest:tt)+) => { entry!(@define "C" guarded $name $($rest)+); };
    (@mode blocking fn $name:ident $($rest:tt)+) => {
        entry!(@define "C-unwind" blocking $name $($rest)+);
    };
    (@define $abi:literal $mode:ident $name:ident $metas:tt $parameters:tt () $body:block) => {
        entry!(@define $abi $mode $name $metas $parameters (()) $body);
    };
    (@define $abi:literal $mode:ident $name:ident [$(#[$meta:meta])*]
        ($($parameter:ident: $type:ty),* $(,)?) ($result:ty) $body:block
    ) => {
        $(#[$meta])*
        #[unsafe(export_name = concat!("adverb_", stringify!($name)))]
        pub(crate) unsafe extern $abi fn $name(
            $($parameter: <$type as $crate::edge::Argument>::C),*
        ) -> <$result as $crate::edge::Convention>::C {
            entry!(@call $mode $name ($($parameter: $type),*) ($result) $body)
        }
    };
    (@call guarded $name:ident ($($parameter:ident: $type:ty),*) ($result:ty) $body:block) => {{
        #[inline(never)]
        unsafe extern "C" fn verb(
            $($parameter: <$type as $crate::edge::Argument>::C),*
        ) -> <$result as $crate::edge::Convention>::C {
            entry!(@call fast $name ($($parameter: $type),*) ($result) $body)
        }
        // SAFETY: it has the same contract.
        $crate::edge::guarded(move || unsafe { verb($($parameter),*) })
    }};
    (@call $mode:ident $name:ident ($($parameter:ident: $type:ty),*) ($result:ty) $body:block) => {{
        $(if <$type as $crate::edge::Argument>::is_missing(&$parameter) {
            let names = &[stringify!($name), stringify!($parameter)];
            return $crate::edge::missing::<$result>(names);
        })*
        $crate::edge::$mode::<$result, _>(stringify!($name), move || {
            $(
                // SAFETY: the caller keeps the contract of the function's manual page.
                let $parameter = unsafe {
                    <$type as $crate::edge::Argument>::from_c($parameter, stringify!($parameter))
                }?;
            )*
            $body
        })
    }};
}

/// How far a blocking call has come.
pub enum Attempt<'a, T, E> {
    /// It has its result.
    Done(T),
    /// It must wait for an event.
    Wait(&'a dyn EventSource<E>),
}

/// Runs the body of a `fast fn`.
#[inline(always)]
pub fn fast<R: Convention, F>(name: &'static str, body: F) -> R::C
where
    F: FnOnce() -> Result<R::Value>,
{
    contain(name, body).map_or_else(R::failure, R::success)
}

/// Runs the body of a plain `fn`.
pub fn control<R: Convention, F>(name: &'static str, body: F) -> R::C
where
    F: FnOnce() -> Result<R::Value>,
{
    uncancelled(move || fast::<R, _>(name, || with_stack(|| last_refusal::watch(name, body))))
}

/// Runs the body of a `teardown fn`.
pub fn teardown<R: Convention<Value = ()>, F>(name: &'static str, body: F) -> R::C
where
    F: FnOnce() -> Result<()> + 'static,
{
    let body = move || last_refusal::cleaning_up(|| tear_down(name, body));
    uncancelled(move || fast::<R, _>(name, || with_stack(body)))
}

/// Runs the body of a `blocking fn`.
///
/// `pthread_cancel` unwinds from the wait, so that lies outside the panic boundary, and nothing
/// here has a destructor.
pub fn blocking<'a, R: Convention, E: 'a>(
    name: &'static str,
    body: impl Fn() -> Result<Attempt<'a, R::Value, E>> + Copy,
) -> R::C {
    let attempt = move || match body()? {
        Attempt::Done(value) => Ok(ControlFlow::Break(R::success(value))),
        Attempt::Wait(source) => Ok(ControlFlow::Continue((!source.spin()).then_some(source))),
    };
    loop {
        let source = match uncancelled(|| contain(name, || with_stack(attempt))) {
            Ok(ControlFlow::Break(result)) => return result,
            Ok(ControlFlow::Continue(source)) => source,
            Err(errno) => return R::failure(errno),
        };
        let failure = source.and_then(|source| source.wait().err());
        let failure = failure.map(|error| error.raw_os_error().unwrap_or(libc::EIO));
        let destroyed = uncancelled(lifeline::let_go).then_some(libc::EIO);
        if let Some(errno) = destroyed.or(failure) {
            return R::failure(errno);
        }
    }
}

/// Refuses a null argument. It cannot unwind, so an entry point jumps here, and a short one then
/// needs no stack frame.
#[cold]
#[inline(never)]
pub extern "C" fn missing<R: Convention>([function, parameter]: &[&'static str; 2]) -> R::C {
    fast::<R, _>(function, || Err(null(parameter)))
}

/// Sets the calling thread's `errno`.
pub fn set_errno(errno: c_int) {
    // SAFETY: the location is the calling thread's own, and always valid.
    unsafe { *libc::__errno_location() = errno };
}

/// Takes a lock, even if a panic that was contained has poisoned it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The panic boundary. The panic hook has printed the message by the time that it is caught.
#[inline(always)]
fn contain<T>(name: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    let explained = || body().map_err(|error| refuse(name, error));
    catch_unwind(AssertUnwindSafe(explained)).unwrap_or(Err(libc::EIO))
}

#[cold]
#[inline(never)]
fn refuse(name: &str, error: Error) -> c_int {
    let message = format_args!("{}: {error}", name.trim_start_matches('_'));
    if !error.is_routine() {
        report::once(message);
    } else if error.errno() == libc::EOPNOTSUPP {
        report::absence(message);
    }
    error.errno()
}

#[cfg(test)]
mod tests {
    use std::{io, ptr};

    use super::*;

    entry! {
        fn test_halve(number: &u32, half: Out<u32>) -> MinusOne {
            assert!(*number != 0, "a fault in the library");
            adverb_verbs::ensure!(number.is_multiple_of(2), "{number} is odd");
            half.write(number / 2);
            Ok(())
        }
    }

    fn halve(number: Option<u32>) -> Result<u32, Option<i32>> {
        let (mut number, mut half) = (number, 0);
        let number = number.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        // SAFETY: each pointer is null or valid.
        match unsafe { test_halve(number, &raw mut half) } {
            0 => Ok(half),
            _ => Err(io::Error::last_os_error().raw_os_error()),
        }
    }

    #[test]
    fn refusals_nulls_and_panics_become_errnos() {
        assert_eq!(halve(Some(6)), Ok(3));
        assert_eq!(halve(Some(7)), Err(Some(libc::EINVAL)));
        assert_eq!(halve(Some(0)), Err(Some(libc::EIO)));
        assert_eq!(halve(None), Err(Some(libc::EINVAL)));
    }
}
