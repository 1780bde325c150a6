//! Completion queues and their channels.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use adverb_sys::clock::clock;
use adverb_verbs::provider::{CompletionChannel, CompletionQueue, EventSource};
use adverb_verbs::seam::{self, CompletionChannel as _};
use adverb_verbs::{
    ChannelId, Completion, CqId, EventsDelivered, Moderation, Notify, Result, Token,
};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::thread::sched_yield;

use super::Handle;
use crate::device::{self, Member, ShardId};
use crate::host::{Host, Pace, progress, progress_mode};
use crate::objects::moderator::Moderator;
use crate::shard::Locked;

/// After this many looks at a ring in vain, what the program waits for may itself be waiting for a processor.
const YIELD_AFTER: u32 = 512;
/// How long a thread looks for an event before it sleeps, in nanoseconds: about two wake-ups.
const SPIN: u64 = 30_000;

/// Each poll writes to it, so it shares no cache line with another thread's.
#[repr(align(128))]
pub struct Queue {
    handle: Handle<CqId>,
    channel: Option<device::Channel>,
    capacity: AtomicU32,
    vain_looks: AtomicU32,
    vain_polls: AtomicU32,
}

pub struct Channel {
    handle: Handle<ChannelId>,
    shared: device::Channel,
    /// Whether the last wait ended while it spun. The descriptor then blocked, and likely still does.
    is_brisk: AtomicBool,
}

impl Queue {
    pub(super) fn new(
        handle: Handle<CqId>,
        capacity: u32,
        channel: Option<device::Channel>,
    ) -> Self {
        Self {
            handle,
            channel,
            capacity: capacity.into(),
            vain_looks: 0.into(),
            vain_polls: 0.into(),
        }
    }

    #[inline(always)]
    fn shard(&self) -> Result<(ShardId, Locked<'_>)> {
        Ok(self.handle.device.get()?.shards.lock_home(Member::Cq(self.handle.id)))
    }

    /// Its shard, once no peer is touching the memory of its completions.
    #[cold]
    fn after_revocation<'a>(&'a self, mut shard: Locked<'a>) -> Result<Locked<'a>> {
        loop {
            shard = match shard.await_revocation(self.handle.id) {
                Some(shard) => return Ok(shard),
                None => self.shard()?.1,
            };
            shard.objects.cqs.get(self.handle.owner, self.handle.id)?;
        }
    }
}

impl CompletionQueue for Queue {
    fn id(&self) -> CqId {
        self.handle.id
    }

    fn capacity(&self) -> u32 {
        self.capacity.load(Ordering::Relaxed)
    }

    fn poll(&self, limit: usize, sink: &mut dyn FnMut(&Completion)) -> Result<usize> {
        let Handle { device, owner, id } = &self.handle;
        let mut vain_looks = self.vain_looks.load(Ordering::Relaxed);
        // Before the poll, or "empty" could be a time slice old. libfabric would then see a
        // disconnection first, and report the last message as flushed.
        if vain_looks >= YIELD_AFTER {
            sched_yield();
            vain_looks = 0;
        }
        let shards = &device.get()?.shards;
        let (home, mut shard) = shards.lock_home(Member::Cq(*id));
        if !shard.gather_completions(*owner, *id, limit)? {
            shard = self.after_revocation(shard)?;
        }
        let count = shard.take_completions(*id, limit, sink)?;
        vain_looks = if count == 0 { vain_looks + shard.active_rings().max(1) as u32 } else { 0 };
        drop(shard);
        self.vain_looks.store(vain_looks, Ordering::Relaxed);
        if shards.are_several() {
            let turn = self.vain_polls.load(Ordering::Relaxed).wrapping_add(1);
            self.vain_polls.store(turn, Ordering::Relaxed);
            shards.note_poll(home, (count == 0).then_some(turn));
        }
        Ok(count)
    }

    fn arm(&self, notify: Notify) -> Result<()> {
        let (home, mut shard) = self.shard()?;
        let cq = shard.objects.cqs.get_mut(self.handle.owner, self.handle.id)?;
        cq.arm(notify);
        if !self.handle.device.get()?.config.strict {
            cq.announce_unpolled();
        }
        shard.each_host(progress_mode::expect_sleep);
        self.channel.as_ref().inspect(|channel| channel.note_armed(home));
        Ok(())
    }

    fn moderate(&self, moderation: Moderation) -> Result<()> {
        let mut shard = self.shard()?.1;
        shard.objects.cqs.get(self.handle.owner, self.handle.id)?;
        let activity = shard.first_host().mode.activity.clone();
        let moderator = Moderator::new(moderation, Box::new(move |time| activity.wake_by(time)))?;
        shard.objects.moderate(self.handle.id, moderator);
        Ok(())
    }

    fn resize(&self, capacity: u32) -> Result<()> {
        let mut shard = self.shard()?.1;
        shard.progress(Pace::Thorough);
        let cq = shard.objects.cqs.get_mut(self.handle.owner, self.handle.id)?;
        cq.resize(capacity)?;
        self.capacity.store(cq.capacity(), Ordering::Relaxed);
        Ok(())
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        self.handle.device.destroy(|device| device.destroy_cq(self.handle.owner, self.handle.id))
    }
}

impl Channel {
    pub(super) fn new(handle: Handle<ChannelId>, shared: device::Channel) -> Self {
        Self { handle, shared, is_brisk: false.into() }
    }

    /// Drives the shards of its CQs for a while, so that an event that comes soon wakes no thread.
    /// Returns whether `take` ended the wait.
    fn drive(&self, take: &mut dyn FnMut() -> bool) -> Result<bool> {
        let (shards, queue) = (&self.handle.device.get()?.shards, &self.shared.queue);
        let each_host = |action: &dyn Fn(&mut Host<'_>)| {
            self.shared.armed_shards().for_each(|id| shards.lock(id).each_host(action));
        };
        let end = clock() + SPIN;
        let is_over = loop {
            each_host(&|host| {
                // A reply that brought the acknowledgement too would raise two events at once, and
                // the second would cost two system calls.
                progress::follow_all(host);
                if queue.is_empty() {
                    progress::make(host, Pace::Polling);
                }
            });
            let is_over = !queue.is_empty() && take();
            if is_over || clock() >= end {
                break is_over;
            }
        };
        each_host(&|host| progress_mode::end_spin(host, is_over));
        if !is_over {
            // The service thread looks after those shards now, until they are armed again.
            self.shared.forget_armed();
        }
        Ok(is_over)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.queue.as_fd()
    }
}

impl EventSource<Token> for Channel {
    fn try_next(&self) -> Result<Option<Token>> {
        self.shared.queue.try_next()
    }

    fn spin(&self) -> bool {
        let blocks = || fcntl_getfl(self).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK));
        if self.is_brisk.load(Ordering::Relaxed) || blocks() {
            self.busy_wait(&mut || true);
        }
        !self.shared.queue.is_empty()
    }

    fn wait(&self) -> io::Result<()> {
        self.shared.queue.wait()
    }
}

impl CompletionChannel for Channel {
    fn id(&self) -> ChannelId {
        self.handle.id
    }

    fn seam(&self) -> Option<&dyn seam::CompletionChannel> {
        Some(self)
    }

    fn destroy(&self) -> Result<()> {
        let Handle { device, owner, id } = &self.handle;
        device.destroy(|device| device.destroy_channel(*owner, *id))
    }
}

impl seam::CompletionChannel for Channel {
    fn stand_for(&self, counter: Box<seam::ChannelCounter>) {
        self.shared.stand_for(counter);
    }

    fn without_wakeups(&self, work: &mut dyn FnMut()) {
        self.shared.queue.watching(work);
    }

    /// Spinning fails only in a forked child, which learns that when it asks for the event.
    fn busy_wait(&self, take: &mut dyn FnMut() -> bool) {
        let is_over = self.shared.queue.watching(|| self.drive(take)).unwrap_or(false);
        self.is_brisk.store(is_over, Ordering::Relaxed);
        // The thread is about to sleep, and an event may have come since it last looked.
        if !is_over && !self.shared.queue.is_empty() {
            take();
        }
    }
}
