//! Standing in for functions of the C library.

/// Defines hooks. Each body gets `next`, the function that it hides, and is `unsafe` code whose
/// caller keeps that function's contract. The result is a [`Convention`](crate::edge::Convention).
macro_rules! hooks {
    ($($($name:ident)+: $parameters:tt -> $result:ty = |$next:ident| $body:expr;)+) => {
        $($(hooks!(@define $name $parameters $result, $next, $body);)+)+

        /// Looks up all the functions as the library loads, because `dlsym` is not safe in a
        /// signal handler and discards the message that `dlerror` holds.
        #[used]
        #[unsafe(link_section = ".init_array")]
        static LOOK_UP_ALL: extern "C" fn() = {
            extern "C" fn look_up_all() {
                $($($name::NEXT.get();)+)+
            }
            look_up_all
        };
    };
    (@define $name:ident ($($argument:ident: $type:ty),*) $result:ty, $next:ident, $body:expr) => {
        mod $name {
            use super::*;
            use crate::edge::{Convention, Next};

            pub static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));

            type Output = <$result as Convention>::C;
            type Function = unsafe extern "C-unwind" fn($($type),*) -> Output;

            #[unsafe(export_name = stringify!($name))]
            pub unsafe extern "C-unwind" fn hook($($argument: $type),*) -> Output {
                let Some(next) = NEXT.get() else { return <$result>::failure(libc::ENOSYS) };
                // SAFETY: the function has this signature, and the caller keeps its contract.
                unsafe {
                    let $next = std::mem::transmute::<*mut std::ffi::c_void, Function>(next.as_ptr());
                    $body
                }
            }
        }
    };
}
