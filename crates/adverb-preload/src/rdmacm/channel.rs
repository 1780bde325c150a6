//! Event channels.

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use adverb_abi::rdmacm::rdma_event_channel;
use adverb_verbs::{Result, cm};

use super::device;
use crate::devices;
use crate::edge::{Argument, Shared, null};

thread_local! {
    /// The channel that this thread last took events from.
    ///
    /// This keeps it open. Programs destroy a channel while their event thread sleeps on it, and on
    /// Linux that thread goes on sleeping. It is thread-local so that cancellation releases it too.
    static WATCHED: Cell<Option<Arc<Channel>>> = const { Cell::new(None) };
}

/// `struct rdma_event_channel`. The program's pointer is one of its counted references.
#[repr(C)]
pub struct Channel {
    c: Shared<rdma_event_channel>,
    pub inner: Arc<dyn cm::Channel>,
}

impl Channel {
    pub fn new() -> Result<Arc<Self>> {
        // A manager serves each device that has made a channel. Some devices have no manager.
        let each = devices::list()?.iter().map(|device| device.create_cm_channel());
        let first = each.reduce(|first, next| first.or(next));
        let inner = first.ok_or_else(device::absent)??;
        let c = Shared::new(rdma_event_channel { fd: inner.as_fd().as_raw_fd() });
        Ok(Arc::new(Self { c, inner }))
    }

    pub fn as_ptr(self: &Arc<Self>) -> *mut rdma_event_channel {
        Arc::as_ptr(self).cast_mut().cast()
    }

    /// Keeps the channel open until this thread watches another, destroys it, or ends.
    ///
    /// # Safety
    ///
    /// The result must not be used after that.
    pub unsafe fn watch<'a>(self: Arc<Self>) -> &'a dyn cm::Channel {
        let inner = Arc::as_ptr(&self.inner);
        // In an exit handler the thread's locals are gone. The program's reference keeps it open.
        let _ = WATCHED.try_with(|watched| watched.set(Some(self)));
        // SAFETY: the caller's promise.
        unsafe { &*inner }
    }

    /// Gives up this reference, and this thread's watch.
    pub fn release(self: Arc<Self>) {
        let _ = WATCHED.try_with(|watched| {
            watched.set(watched.take().filter(|channel| !Arc::ptr_eq(channel, &self)));
        });
    }
}

impl Argument for Option<Arc<Channel>> {
    type C = *mut rdma_event_channel;

    unsafe fn from_c(channel: Self::C, _: &'static str) -> Result<Self> {
        let channel = channel.cast::<Channel>();
        // SAFETY: the pointer stands for a live reference, which this copies.
        Ok((!channel.is_null()).then(|| unsafe {
            Arc::increment_strong_count(channel);
            Arc::from_raw(channel)
        }))
    }
}

impl Argument for Arc<Channel> {
    type C = *mut rdma_event_channel;

    unsafe fn from_c(channel: Self::C, name: &'static str) -> Result<Self> {
        // SAFETY: the caller's promise.
        let channel = unsafe { Option::from_c(channel, name) }?;
        channel.ok_or_else(|| null(name))
    }
}

entry! {
    fn rdma_create_event_channel() -> *mut rdma_event_channel {
        Ok(Arc::into_raw(Channel::new()?).cast_mut().cast())
    }

    teardown fn rdma_destroy_event_channel(channel: Arc<Channel>) {
        // SAFETY: the program gives up the reference that it had.
        unsafe { Arc::decrement_strong_count(Arc::as_ptr(&channel)) };
        channel.release();
        Ok(())
    }
}
