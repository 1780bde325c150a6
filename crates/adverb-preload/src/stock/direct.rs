//! Has a model watch the queues that the stock libmlx5 hands to a program.

use std::ffi::{c_int, c_void};
use std::mem;

use adverb_abi::mlx5dv::*;
use adverb_abi::verbs::ibv_context;
use adverb_uverbs::Queue;
use adverb_verbs::{Error, Result};

use super::Session;
use crate::edge::{self, Errno};

type InitObject = unsafe extern "C" fn(*const mlx5dv_obj, u64) -> c_int;

#[unsafe(export_name = "adverb_stock_mlx5dv_init_obj")]
unsafe extern "C" fn init_object(obj: *const mlx5dv_obj, types: u64) -> c_int {
    edge::control::<Errno, _>("mlx5dv_init_obj", || {
        // SAFETY: the program keeps the function's contract, so the objects that it names are live.
        unsafe {
            let errno = original()?(obj, types);
            if errno != 0 {
                return Err(Error::new(errno, "the stock driver refused").routine());
            }
            if types & MLX5DV_OBJ_QP != 0 {
                let qp = (*obj).qp.object;
                watch((*qp).context, &[Queue::Recv((*qp).handle), Queue::Send((*qp).handle)]);
            }
            if types & MLX5DV_OBJ_CQ != 0 {
                let cq = (*obj).cq.object;
                watch((*cq).context, &[Queue::Completion((*cq).handle)]);
            }
            if types & MLX5DV_OBJ_SRQ != 0 {
                let srq = (*obj).srq.object;
                watch((*srq).context, &[Queue::SharedRecv((*srq).handle)]);
            }
        }
        Ok(())
    })
}

/// The library is asked by name, since a plugin may have loaded it out of the global scope.
fn original() -> Result<InitObject> {
    // SAFETY: the names are strings, the library is only looked up, and the symbol has this type.
    // The library stays loaded, since it is the driver.
    unsafe {
        let library = libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let function = if library.is_null() {
            library
        } else {
            libc::dlsym(library, c"mlx5dv_init_obj".as_ptr())
        };
        mem::transmute::<*mut c_void, Option<InitObject>>(function)
            .ok_or_else(|| Error::unsupported("mlx5's direct verbs"))
    }
}

/// # Safety
///
/// The context must be open.
unsafe fn watch(context: *mut ibv_context, queues: &[Queue]) {
    // SAFETY: the caller's promise.
    if let Some(session) = unsafe { Session::find((*context).cmd_fd) } {
        queues.iter().for_each(|&queue| session.model.watch(queue));
    }
}
