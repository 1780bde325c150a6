//! An open device, and its function tables.

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::Arc;

use adverb_abi::verbs::*;
use adverb_families::driver::{Driver, DriverContext};
use adverb_sys::descriptor::KeptFd;
use adverb_verbs::{Error, RawPackets, Result, ensure, provider};
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};

use super::*;
use crate::edge::{Argument, Handle, Lifeline, MinusOne, Released, Shared};

/// `struct ibv_context`.
pub(crate) struct Context {
    c: Shared<verbs_context>,
    pub device: &'static Arc<dyn provider::Device>,
    /// It comes before `inner`, whose end wakes the threads that wait for asynchronous events.
    pub(super) lifeline: Lifeline<()>,
    pub inner: Arc<dyn provider::Context>,
    /// Its driver's own end for a batch of `ibv_wr_*`.
    pub wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> std::ffi::c_int>,
    /// Programs duplicate `cmd_fd` and ask for its status, so it must be open.
    _commands: KeptFd,
    _blocks: Option<adverb_blocks::Supply>,
}

// SAFETY: the offset is that of the `ibv_context` inside `c`.
unsafe impl Object for Context {
    type C = ibv_context;
    const OFFSET: usize = offset_of!(Self, c) + offset_of!(verbs_context, context);
}

impl Context {
    /// Refuses an object of another context, whose handle would name something else in this one.
    pub fn check_owns(&self, child: &impl Child, name: &str) -> Result<()> {
        ensure!(ptr::eq(self, child.context()), "{name} belongs to another context");
        Ok(())
    }

    /// The device's limits for Ethernet frames, without which it refuses this `feature`.
    pub fn raw_packets(&self, feature: &str) -> Result<RawPackets> {
        self.device.attributes()?.raw_packets.ok_or_else(|| Error::unsupported(feature))
    }

    /// The context of the driver `D`, if that is what lies beneath any layers.
    pub fn driver<D: Driver>(&self) -> Option<&DriverContext<D>> {
        adverb_insight::vendor::context(&*self.inner)
    }

    /// The object of this context that the field called `name` points to.
    ///
    /// # Safety
    ///
    /// `pointer` must be null, or the program's pointer to a live object.
    pub unsafe fn child<T: Child>(
        &self,
        pointer: *mut T::C,
        name: &'static str,
    ) -> Result<Handle<T>> {
        // SAFETY: the caller's promise.
        let child = unsafe { Handle::<T>::from_c(pointer, name) }?;
        self.check_owns(&*child, name)?;
        Ok(child)
    }

    /// As [`child`](Self::child), for a field that may be null.
    ///
    /// # Safety
    ///
    /// The same.
    pub unsafe fn optional_child<T: Child>(
        &self,
        pointer: *mut T::C,
        name: &'static str,
    ) -> Result<Option<Handle<T>>> {
        // SAFETY: the caller's promise.
        (!pointer.is_null()).then(|| unsafe { self.child(pointer, name) }).transpose()
    }
}

entry! {
    fn ibv_open_device(device: Handle<Device>) -> Handle<Context> {
        open_device(device)
    }

    teardown fn ibv_close_device(context: Released<Context>) -> MinusOne {
        context.free();
        Ok(())
    }
}

pub(crate) fn open_device(device: Handle<Device>) -> Result<Handle<Context>> {
    let blocks = crate::pinning::watch();
    // After `chroot` there may be no such device.
    let commands = rustix::fs::open("/dev/null", OFlags::CLOEXEC, Mode::empty())
        .or_else(|_| memfd_create("adverb-commands", MemfdFlags::CLOEXEC))
        .map_err(|error| Error::system("opening /dev/null", error))?;
    let commands = KeptFd::from(commands);
    let vectors = device.inner.attributes()?.completion_vectors;
    let inner = device.inner.open()?;
    let inlined::Functions { table, wr_complete } = inlined::specialise(&*inner, classic_table());
    let context = ibv_context {
        device: device.as_ptr(),
        ops: table,
        cmd_fd: commands.as_fd().as_raw_fd(),
        async_fd: inner.events().as_fd().as_raw_fd(),
        num_comp_vectors: saturated(vectors),
        abi_compat: VERBS_ABI_IS_EXTENDED,
        ..Default::default()
    };
    let (c, lifeline) = (Shared::new(extended_table(context)), Lifeline::default());
    Ok(Handle::new(Context {
        c,
        device: device.inner,
        lifeline,
        inner,
        wr_complete,
        _commands: commands,
        _blocks: blocks,
    }))
}

fn classic_table() -> ibv_context_ops {
    ibv_context_ops {
        _compat_query_device: Some(ibv_query_device),
        _compat_query_port: Some(ibv_query_port),
        alloc_mw: Some(ibv_alloc_mw),
        bind_mw: Some(ibv_bind_mw),
        dealloc_mw: Some(ibv_dealloc_mw),
        poll_cq: Some(ibv_poll_cq),
        req_notify_cq: Some(ibv_req_notify_cq),
        post_srq_recv: Some(ibv_post_srq_recv),
        post_send: Some(ibv_post_send),
        post_recv: Some(ibv_post_recv),
        ..Default::default()
    }
}

fn extended_table(context: ibv_context) -> verbs_context {
    verbs_context {
        query_port: Some(___ibv_query_port),
        advise_mr: Some(ibv_advise_mr),
        alloc_null_mr: Some(ibv_alloc_null_mr),
        reg_dm_mr: Some(ibv_reg_dm_mr),
        alloc_dm: Some(ibv_alloc_dm),
        free_dm: Some(ibv_free_dm),
        alloc_parent_domain: Some(ibv_alloc_parent_domain),
        dealloc_td: Some(ibv_dealloc_td),
        alloc_td: Some(ibv_alloc_td),
        modify_cq: Some(ibv_modify_cq),
        destroy_rwq_ind_table: Some(ibv_destroy_rwq_ind_table),
        create_rwq_ind_table: Some(ibv_create_rwq_ind_table),
        destroy_wq: Some(ibv_destroy_wq),
        modify_wq: Some(ibv_modify_wq),
        create_wq: Some(ibv_create_wq),
        modify_qp_rate_limit: Some(ibv_modify_qp_rate_limit),
        query_rt_values: Some(ibv_query_rt_values_ex),
        create_cq_ex: Some(ibv_create_cq_ex),
        query_device_ex: Some(ibv_query_device_ex),
        ibv_destroy_flow: Some(ibv_destroy_flow),
        ibv_create_flow: Some(ibv_create_flow),
        open_qp: Some(ibv_open_qp),
        create_qp_ex: Some(ibv_create_qp_ex),
        get_srq_num: Some(ibv_get_srq_num),
        create_srq_ex: Some(ibv_create_srq_ex),
        open_xrcd: Some(ibv_open_xrcd),
        close_xrcd: Some(ibv_close_xrcd),
        sz: size_of::<verbs_context>(),
        context,
        ..Default::default()
    }
}
