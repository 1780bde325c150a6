//! The functions of libibverbs and librdmacm, from whichever library the process was started with.

use std::ffi::{c_int, c_void};
use std::{io, mem};

use adverb_abi::rdmacm::*;
use adverb_abi::verbs::*;
use anyhow::{Context, Result, ensure};

use crate::stock::Driver;

/// Defines, for each C function, one that looks it up, calls it and checks its result.
macro_rules! import {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) -> $result:ty;)+) => {$(
        /// # Safety
        ///
        /// As its manual page says.
        pub unsafe fn $name($($parameter: $type),*) -> Result<$result> {
            let name = stringify!($name);
            // SAFETY: the name ends with a null.
            let address = unsafe {
                libc::dlsym(libc::RTLD_DEFAULT, concat!(stringify!($name), "\0").as_ptr().cast())
            };
            ensure!(!address.is_null(), "{name} is missing, so LD_PRELOAD had no effect");
            // SAFETY: the function has this signature, and the caller keeps its contract.
            let result = unsafe {
                mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> $result>(address)($($parameter),*)
            };
            result.check().context(name)
        }
    )+};
}

import! {
    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    fn ibv_query_device(context: *mut ibv_context, found: *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(context: *mut ibv_context, port: u8, found: *mut ibv_port_attr) -> c_int;
    fn ibv_query_gid(context: *mut ibv_context, port: u8, index: c_int, found: *mut ibv_gid) -> c_int;
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    fn ibv_reg_mr(pd: *mut ibv_pd, start: *mut u8, length: usize, access: u32) -> *mut ibv_mr;
    fn ibv_create_cq(context: *mut ibv_context, entries: c_int, token: usize, channel: *mut ibv_comp_channel, vector: c_int) -> *mut ibv_cq;
    fn ibv_create_qp(pd: *mut ibv_pd, attributes: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(qp: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: u32) -> c_int;
    fn rdma_create_id(channel: *mut rdma_event_channel, id: *mut *mut rdma_cm_id, token: usize, space: u32) -> c_int;
    fn rdma_bind_addr(id: *mut rdma_cm_id, address: *const libc::sockaddr_in) -> c_int;
    fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int;
    fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16;
    fn rdma_get_request(listener: *mut rdma_cm_id, id: *mut *mut rdma_cm_id) -> c_int;
    fn rdma_accept(id: *mut rdma_cm_id, terms: *mut rdma_conn_param) -> c_int;
    fn rdma_resolve_addr(id: *mut rdma_cm_id, source: *const libc::sockaddr_in, destination: *const libc::sockaddr_in, milliseconds: c_int) -> c_int;
    fn rdma_resolve_route(id: *mut rdma_cm_id, milliseconds: c_int) -> c_int;
    fn rdma_connect(id: *mut rdma_cm_id, terms: *mut rdma_conn_param) -> c_int;
}

/// Under `--driver stock` libibverbs is not preloaded, and this program is not linked to it.
pub fn load_stock_library() -> Result<()> {
    if Driver::from_env()? == Driver::Stock {
        let flags = libc::RTLD_LAZY | libc::RTLD_GLOBAL;
        // SAFETY: the name is a string, and the library runs nothing as it loads.
        let library = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), flags) };
        ensure!(!library.is_null(), "libibverbs.so.1 cannot be loaded");
    }
    Ok(())
}

/// The result of a C function.
pub trait Outcome: Sized {
    /// The result, unless it reports a failure.
    fn check(self) -> io::Result<Self>;
}

impl<T> Outcome for *mut T {
    fn check(self) -> io::Result<Self> {
        if self.is_null() { Err(io::Error::last_os_error()) } else { Ok(self) }
    }
}

impl Outcome for u16 {
    fn check(self) -> io::Result<Self> {
        Ok(self)
    }
}

impl Outcome for c_int {
    fn check(self) -> io::Result<Self> {
        match self {
            0 => Ok(0),
            ..0 => Err(io::Error::last_os_error()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}
