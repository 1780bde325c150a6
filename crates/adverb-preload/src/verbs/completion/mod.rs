//! Completion queues.

mod channel;
mod poll;

use std::ffi::{c_int, c_void};
use std::ptr;

use adverb_abi::efadv::efadv_cq;
use adverb_abi::verbs::*;
use adverb_families::driver::{Driver, DriverCq};
use adverb_verbs::provider::CompletionQueue;
use adverb_verbs::{Completion, CqSpec, Moderation, Result, ensure};
pub(crate) use channel::*;
pub(crate) use poll::*;

use super::{Context, Extended, Pd, only, saturated};
use crate::edge::{Acknowledgements, Errno, Handle, Object, Released, Section, Shared};

const TIMESTAMPS: u64 =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

/// `struct ibv_cq`, and `struct ibv_cq_ex`.
pub(crate) struct Cq {
    c: Shared<ibv_cq_ex>,
    context: Handle<Context>,
    channel: Option<Handle<Channel>>,
    pub inner: Box<dyn CompletionQueue>,
    /// The completion that the program is reading between `ibv_start_poll` and `ibv_end_poll`.
    pub current: Section<Completion>,
    pub efa: Shared<efadv_cq>,
    channel_events: Acknowledgements,
    pub async_events: Acknowledgements,
}
child!(Cq: ibv_cq);

// SAFETY: `Extended` is transparent, and `c` is this struct.
unsafe impl Object for Extended<Cq> {
    type C = ibv_cq_ex;
    const OFFSET: usize = Cq::OFFSET;
}

impl Cq {
    /// The queue of the driver `D`, if that is what lies beneath any layers.
    pub fn driver<D: Driver>(&self) -> Option<&DriverCq<D>> {
        adverb_insight::vendor::cq(&*self.inner)
    }
}

entry! {
    fn ibv_create_cq(
        context: Handle<Context>,
        cqe: c_int,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: c_int,
    ) -> Handle<Cq> {
        ensure!(cqe >= 0, "cqe cannot be {cqe}");
        ensure!(comp_vector >= 0, "comp_vector cannot be {comp_vector}");
        let (cqe, comp_vector) = (cqe.cast_unsigned(), comp_vector.cast_unsigned());
        let attr =
            ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
        // SAFETY: the program passes its live channel.
        unsafe { create(context, &attr) }
    }

    fn ibv_create_cq_ex(context: Handle<Context>, cq_attr: &ibv_cq_init_attr_ex) -> *mut ibv_cq_ex {
        // SAFETY: the program passes its live objects.
        Ok(unsafe { create(context, cq_attr) }?.as_ptr().cast())
    }

    fn ibv_resize_cq(cq: Handle<Cq>, cqe: c_int) -> Errno {
        ensure!(cqe >= 0, "cqe cannot be {cqe}");
        cq.inner.resize(cqe.cast_unsigned())?;
        // SAFETY: the program expects this call to change the field.
        unsafe { (*cq.c.as_ptr()).cqe = saturated(cq.inner.capacity()) };
        Ok(())
    }

    fn ibv_modify_cq(cq: Handle<Cq>, attr: &ibv_modify_cq_attr) -> Errno {
        ensure!(attr.attr_mask == IBV_CQ_ATTR_MODERATE, "attr_mask must be IBV_CQ_ATTR_MODERATE");
        let ibv_moderate_cq { cq_count: count, cq_period: period } = attr.moderate;
        cq.inner.moderate(Moderation { count, period })
    }

    teardown fn ibv_destroy_cq(cq: Released<Cq>) -> Errno {
        let delivered = cq.inner.destroy()?;
        cq.channel_events.wait(delivered.completion, "ibv_destroy_cq", "ibv_ack_cq_events");
        cq.async_events.wait(delivered.asynchronous, "ibv_destroy_cq", "ibv_ack_async_event");
        if let Some(channel) = cq.channel {
            channel.count_users(-1);
        }
        cq.free();
        Ok(())
    }
}

/// # Safety
///
/// The pointers that `attr` declares valid must each be null or live.
unsafe fn create(context: Handle<Context>, attr: &ibv_cq_init_attr_ex) -> Result<Handle<Cq>> {
    // SAFETY: the caller's promise.
    unsafe { create_cq_by(context, attr, |spec| context.inner.create_cq(spec)) }
}

/// # Safety
///
/// As for [`create`].
pub(crate) unsafe fn create_cq_by(
    context: Handle<Context>,
    attr: &ibv_cq_init_attr_ex,
    make: impl FnOnce(&CqSpec) -> Result<Box<dyn CompletionQueue>>,
) -> Result<Handle<Cq>> {
    let has = |bit| attr.comp_mask & bit != 0;
    let known = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD;
    ensure!(!has(!known), "comp_mask cannot be {:#x}", attr.comp_mask);
    let tags = IBV_WC_EX_WITH_FLOW_TAG | IBV_WC_EX_WITH_CVLAN;
    only(IBV_WC_STANDARD_FLAGS | TIMESTAMPS | tags, attr.wc_flags, "wc_flags")?;
    if attr.wc_flags & tags != 0 {
        context.raw_packets("flow tags and VLAN tags")?;
    }
    let flags = if has(IBV_CQ_INIT_ATTR_MASK_FLAGS) { attr.flags } else { 0 };
    only(IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN, flags, "flags")?;
    let parent = if has(IBV_CQ_INIT_ATTR_MASK_PD) { attr.parent_domain } else { ptr::null_mut() };
    // SAFETY: the caller's promise.
    let parent = unsafe { context.optional_child::<Pd>(parent, "parent_domain") }?;
    // SAFETY: the caller's promise.
    let channel = unsafe { context.optional_child::<Channel>(attr.channel, "channel") }?;
    let single_threaded = flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0
        || parent.is_some_and(|parent| parent.is_single_threaded());
    if attr.wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK != 0 {
        // Reading a completion cannot fail, so a device that lacks this must say so now.
        context.inner.wall_clock(context.inner.clock()?)?;
    }
    Handle::with_token(|token| {
        let inner = make(&CqSpec {
            token,
            capacity: attr.cqe,
            channel: channel.map(|channel| channel.inner.id()),
            vector: attr.comp_vector,
            timestamps: attr.wc_flags & TIMESTAMPS != 0,
            ignore_overrun: flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0,
        })?;
        if let Some(channel) = channel {
            channel.count_users(1);
        }
        let c = Shared::new(ibv_cq_ex {
            context: context.as_ptr(),
            channel: attr.channel,
            cq_context: attr.cq_context,
            handle: inner.id().0,
            cqe: saturated(inner.capacity()),
            ..poll::table()
        });
        let current = Section::new(Completion::default(), single_threaded);
        let (channel_events, async_events) = Default::default();
        let efa = Shared::new(efadv_cq::default());
        Ok(Cq { c, context, channel, inner, current, efa, channel_events, async_events })
    })
}
