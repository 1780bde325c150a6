//! Completion queues.

use std::fmt;
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use adverb_verbs::{Completion as Cqe, CqId, CqSpec, Notify, Status, Token, provider};
use arrayvec::ArrayVec;
use slab::Slab;

use super::lane::{self, Lane, Lease, MAX_LANES, Match, Role, Tickets};
use crate::error::destroyed;
use crate::wait::{Awaited, Spin};
use crate::{Completion, Device, Error, Result, lock};

/// The most CQEs that one call takes from the device.
const BURST: usize = 64;
/// How often a spinning wait polls before it looks at the clock. It does not yield: among busy
/// strangers that loses whole time slices, and the software NIC yields when polls stay in vain.
const POLLS_PER_ROUND: u32 = 256;
/// The same for a task, which holds up all others on its thread.
#[cfg(feature = "tokio")]
const POLLS_PER_YIELD: u32 = 48;

/// How to create a [`CompletionQueue`].
#[derive(Clone, Copy, Debug)]
pub struct CqOptions {
    /// Its first capacity. It grows, if the device allows, to hold a completion for every request
    /// that its queues can hold. So it never overruns.
    pub capacity: u32,
    /// How long a wait polls before it sleeps. Waking takes some tens of microseconds.
    pub spin: Duration,
    /// Which completions wake a sleeping wait. The rest are found when it next polls.
    pub wake_on: Notify,
    /// Whether completions carry a [`timestamp`](Completion::timestamp).
    pub timestamps: bool,
    /// Its completion vector.
    pub vector: u32,
}

impl Default for CqOptions {
    fn default() -> Self {
        Self {
            capacity: 256,
            spin: Duration::from_micros(50),
            wake_on: Notify::Next,
            timestamps: false,
            vector: 0,
        }
    }
}

/// Where requests come back, with their buffers. Any number of queue pairs can share one.
///
/// Every request that was posted comes back exactly once, unless its queue pair is dropped first:
/// as a [`Completion`] if it succeeded, and as an [`Error`] with a [`request`](Error::request) if
/// it failed. The queue stays usable after either.
pub struct CompletionQueue {
    reader: Reader,
    spin: Duration,
    #[cfg(feature = "tokio")]
    registration: crate::wait::Registration,
}

struct Reader {
    handle: Arc<CqHandle>,
    lanes: Vec<Option<Box<Lane>>>,
    /// CQEs taken from the device, of which those from `cursor` on are still to be returned.
    cqes: Box<ArrayVec<Cqe, BURST>>,
    cursor: usize,
    wake_on: Notify,
    /// Whether a wait has armed it, and not yet fetched the event.
    is_armed: bool,
}

/// The device's queue, which lasts as long as its reader or any of its lanes.
pub struct CqHandle {
    raw: Box<dyn provider::CompletionQueue>,
    channel: Channel,
    token: Token,
    /// Whether the roster has closed lanes for the reader to drop.
    has_closed: AtomicBool,
    table: Mutex<LaneTable>,
    device: Device,
}

struct Channel(Box<dyn provider::CompletionChannel>);

/// The lanes that are open, and the changes that the reader has yet to hear of.
#[derive(Default)]
struct LaneTable {
    /// Each lane, until the reader takes it and again after the reader has been dropped.
    lanes: Slab<LaneSlot>,
    closed: Vec<usize>,
    /// The generation of the next lane to open.
    generation: u64,
    /// The sum of the open lanes' depths.
    reserved: u64,
    /// Whether the reader has been dropped.
    orphaned: bool,
}

struct LaneSlot {
    lane: Option<Box<Lane>>,
    depth: u32,
}

impl CompletionQueue {
    pub(crate) fn new(device: &Device, options: CqOptions) -> Result<Self> {
        let CqOptions { capacity, spin, wake_on, timestamps, vector } = options;
        let (channel, token) = (Channel(device.context().create_channel()?), device.new_token());
        let spec = CqSpec {
            token,
            capacity,
            channel: Some(channel.0.id()),
            vector,
            timestamps,
            ignore_overrun: false,
        };
        let handle = Arc::new(CqHandle {
            raw: device.context().create_cq(&spec)?,
            channel,
            token,
            has_closed: AtomicBool::new(false),
            table: Mutex::default(),
            device: device.clone(),
        });
        Ok(Self {
            reader: Reader {
                handle,
                lanes: Vec::new(),
                cqes: Box::default(),
                cursor: 0,
                wake_on,
                is_armed: false,
            },
            spin,
            #[cfg(feature = "tokio")]
            registration: Default::default(),
        })
    }

    /// The next completion, if there is one. It never blocks.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.reader.poll()
    }

    /// Waits for the next completion: by polling for a while, and then asleep.
    #[inline]
    pub fn wait(&mut self) -> Result<Completion> {
        loop {
            if let Some(completion) = self.wait_timeout(Duration::MAX)? {
                return Ok(completion);
            }
        }
    }

    /// Like [`wait`](Self::wait), but returns `None` once `timeout` has passed.
    #[inline]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        self.reader.disarm();
        let mut spin = Spin::new(self.spin.min(timeout));
        loop {
            if let Some(completion) = spin.round(POLLS_PER_ROUND, || self.reader.poll())? {
                return Ok(Some(completion));
            }
            if let Some(spun) = spin.ended() {
                return self
                    .reader
                    .block_for(timeout.saturating_sub(spun))
                    .inspect(|_| self.reader.disarm());
            }
        }
    }

    /// Waits for the next completion without blocking the runtime. It polls for a while first, and
    /// lets the other tasks run meanwhile.
    ///
    /// It is safe to cancel: no completion is lost, and posted buffers stay in their queues.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&mut self) -> Result<Completion> {
        tokio::task::coop::consume_budget().await;
        self.reader.disarm();
        let mut spin = Spin::new(self.spin);
        loop {
            if let Some(completion) = spin.round(POLLS_PER_YIELD, || self.reader.poll())? {
                return Ok(completion);
            }
            if spin.ended().is_some() {
                return self
                    .registration
                    .wait(&mut self.reader)
                    .await
                    .inspect(|_| self.reader.disarm());
            }
            tokio::task::yield_now().await;
        }
    }

    /// Like [`poll`](Self::poll), for an event loop: after it has returned `None`, the queue's file
    /// descriptor turns readable when the next completion comes.
    pub fn poll_or_arm(&mut self) -> Result<Option<Completion>> {
        let polled = self.reader.step();
        // The event of this arming is for the program to see.
        self.reader.is_armed = false;
        polled
    }

    /// What asynchronous events name it by.
    pub fn token(&self) -> Token {
        self.reader.handle.token
    }

    /// Its handle, for a queue of `device` to complete on.
    pub(crate) fn handle(&self, device: &Device) -> Result<&Arc<CqHandle>> {
        device.check_owns("the completion queue", &self.reader.handle.device)?;
        Ok(&self.reader.handle)
    }
}

impl Reader {
    /// Fetches the event of a wait that is over. Until then, qedr raises another for each completion.
    #[inline(always)]
    fn disarm(&mut self) {
        // A channel that has failed says so at the next sleep.
        if self.is_armed {
            let events = std::iter::from_fn(|| self.handle.channel.0.try_next().ok()?);
            self.is_armed = events.count() == 0;
        }
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<Option<Completion>> {
        if self.cursor >= self.cqes.len() {
            self.refill()?;
        }
        let Some(cqe) = self.cqes.get(self.cursor) else { return Ok(None) };
        let index = lane::index_of(cqe.id);
        let lane = match self.lanes.get_mut(index) {
            Some(Some(lane)) => lane,
            _ => match self.handle.hand_over(index, &mut self.lanes) {
                Some(lane) => lane,
                None => return self.skip_stale(),
            },
        };
        match (lane.match_cqe(cqe), cqe.status) {
            (Match::Oldest, Status::Success) => self.cursor += 1,
            (Match::Unsignaled, _) => {}
            (Match::Stale, _) => return self.skip_stale(),
            _ => {
                self.cursor += 1;
                return self.handle.redeem_unusual(lane, cqe).map(Some);
            }
        }
        Ok(Some(lane.redeem_oldest(cqe, Status::Success)))
    }

    /// Drops a completion that the device should have dropped with its work queue, and polls on.
    #[cold]
    #[inline(never)]
    fn skip_stale(&mut self) -> Result<Option<Completion>> {
        log::warn!("QP {}: a completion outlived its queue", self.cqes[self.cursor].qp);
        self.cursor += 1;
        self.poll()
    }

    #[inline(always)]
    fn refill(&mut self) -> Result<()> {
        self.cqes.clear();
        self.cursor = 0;
        // Only now, with no CQE in hand, can none of them name a lane that has closed.
        if self.handle.has_closed.load(Ordering::Relaxed) {
            self.drop_closed();
        }
        let cqes = &mut *self.cqes;
        self.handle.raw.poll(BURST, &mut move |cqe| cqes.push(*cqe))?;
        Ok(())
    }

    #[cold]
    fn drop_closed(&mut self) {
        let mut table = lock(&self.handle.table);
        self.handle.has_closed.store(false, Ordering::Relaxed);
        for index in mem::take(&mut table.closed) {
            let lane = table.lanes.remove(index).lane.or_else(|| self.lanes[index].take());
            table.generation += lane.map_or(0, |lane| lane.requests());
        }
    }
}

impl Awaited for Reader {
    type Output = Completion;

    fn step(&mut self) -> Result<Option<Completion>> {
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        while self.handle.channel.0.try_next()?.is_some() {}
        self.handle.raw.arm(self.wake_on)?;
        self.is_armed = true;
        // One that came before the queue was armed raised no event.
        self.poll()
    }

    fn file_descriptor(&self) -> impl AsFd {
        self.handle.channel.0.as_fd()
    }
}

/// The device may still be using the memory of its lanes' requests, so they go back to the roster.
impl Drop for Reader {
    fn drop(&mut self) {
        let mut table = lock(&self.handle.table);
        table.orphaned = true;
        for (index, lane) in self.lanes.drain(..).enumerate().filter(|(_, lane)| lane.is_some()) {
            table.lanes[index].lane = lane;
        }
        for index in mem::take(&mut table.closed) {
            table.lanes.remove(index);
        }
    }
}

impl CqHandle {
    pub fn id(&self) -> CqId {
        self.raw.id()
    }

    /// Opens a lane for a work queue of `depth` requests, and makes room for their completions.
    pub fn open_lane(self: &Arc<Self>, depth: u32, role: Role) -> Result<(Tickets, Lease)> {
        let mut table = lock(&self.table);
        let (index, needed) = (table.lanes.vacant_key(), table.reserved + u64::from(depth));
        if index == MAX_LANES {
            return Err(Error::new(
                libc::ENOMEM,
                format!("a CQ serves at most {MAX_LANES} queues"),
            ));
        }
        self.grow_to(needed)?;
        let (tickets, lane) = lane::open(index, table.generation, depth, role);
        table.lanes.insert(LaneSlot { lane: Some(lane), depth });
        table.reserved = needed;
        Ok((tickets, Lease { cq: ManuallyDrop::new(Arc::clone(self)), index }))
    }

    pub(super) fn close_lane(&self, index: usize) {
        let mut table = lock(&self.table);
        table.reserved -= u64::from(table.lanes[index].depth);
        if table.orphaned {
            table.lanes.remove(index);
        } else {
            table.closed.push(index);
            self.has_closed.store(true, Ordering::Relaxed);
        }
    }

    /// The request that `cqe` names, which has failed or has overtaken another.
    #[cold]
    #[inline(never)]
    fn redeem_unusual(&self, lane: &mut Lane, cqe: &Cqe) -> Result<Completion> {
        match cqe.status {
            Status::Success => Ok(lane.redeem(cqe)),
            _ => Err(self.device.0.directory.explain(cqe, lane.redeem(cqe))),
        }
    }

    #[cold]
    fn hand_over<'a>(
        &self,
        index: usize,
        lanes: &'a mut Vec<Option<Box<Lane>>>,
    ) -> Option<&'a mut Lane> {
        let lane = lock(&self.table).lanes.get_mut(index)?.lane.take()?;
        lanes.resize_with(lanes.len().max(index + 1), || None);
        Some(lanes[index].insert(lane))
    }

    fn grow_to(&self, needed: u64) -> Result<()> {
        let (capacity, most) = (self.raw.capacity(), self.device.attributes().max_cqe);
        if needed <= capacity.into() {
            return Ok(());
        }
        let refuse = |errno, why: &dyn fmt::Display| {
            Error::new(
                errno,
                format!("the CQ has {capacity} entries, and its queues need {needed}: {why}"),
            )
        };
        if needed > most.into() {
            return Err(refuse(libc::ENOMEM, &format_args!("the device allows {most}")));
        }
        let wanted = needed.next_power_of_two().min(most.into()) as u32;
        self.raw.resize(wanted).map_err(|error| {
            refuse(error.errno(), &format_args!("{error}; give it a larger CqOptions::capacity"))
        })
    }
}

impl Drop for CqHandle {
    fn drop(&mut self) {
        destroyed("a completion queue", self.raw.destroy());
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        destroyed("a completion channel", self.0.destroy());
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.handle.channel.0.as_fd()
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue").field(&self.reader.handle.id().0).finish()
    }
}
