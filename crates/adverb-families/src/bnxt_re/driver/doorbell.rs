//! The one register that rings every queue of a context, and the push buffers beside it.

use std::sync::Arc;

use adverb_sys::lock::Lock;
use adverb_uverbs::dma::{Area, Direction, DmaBuffer, barrier, page_size};
use adverb_uverbs::{Channel, Queue, abi as uverbs};
use adverb_verbs::Result;

use super::pacing::Pacing;
use crate::bnxt_re::abi::{self, AllocPage};
use crate::bnxt_re::layouts::{DbValue, PUSH_BUFFER, PUSH_BUFFERS, SLOT};

/// Hardware takes each store as it comes. A model must have emptied the register before the next
/// store, or that would bury another thread's.
#[derive(Clone)]
pub struct Doorbell {
    register: Area,
    is_model: bool,
    push: Option<Arc<PushPage>>,
    pacing: Option<Box<Pacing>>,
}

impl Doorbell {
    /// The kernel tells where the page is only when it allocates a protection domain.
    pub fn map(channel: &dyn Channel, features: u64) -> Result<Self> {
        let (handle, pd): (_, abi::PdAllocated) = channel.call_with(&uverbs::AllocPd {}, &())?;
        let page = channel.map(pd.doorbell_key, page_size(), Direction::Write);
        channel.call(&uverbs::DeallocPd { handle })?;
        let page = page?;
        // A device has few push pages, and the ring alone is enough.
        let push = (features & abi::PUSH_PAGE != 0).then(|| PushPage::map(channel, &page).ok());
        let pacing = (features & abi::PACING != 0).then(|| Pacing::map(channel).map(Box::new));
        Ok(Self {
            register: page.area(0, 8)?,
            is_model: channel.is_model(),
            push: push.flatten(),
            pacing: pacing.transpose()?,
        })
    }

    /// A push buffer, if one is free.
    pub fn take_push(&self) -> Option<Push> {
        self.push.as_ref()?.take()
    }

    #[inline(always)]
    pub fn ring(&self, channel: &dyn Channel, db_value: DbValue) {
        if !self.try_ring(Some(channel), db_value) {
            self.wait_and_ring(channel, db_value);
        }
    }

    #[cold]
    #[inline(never)]
    fn wait_and_ring(&self, channel: &dyn Channel, db_value: DbValue) {
        while !self.try_ring(Some(channel), db_value) {
            channel.process(Queue::Any);
        }
    }

    /// Waits if the device has too many doorbells to work through. Only a caller that has the
    /// `channel` alerts the kernel to that.
    #[inline]
    pub fn pace(&self, channel: Option<&dyn Channel>) {
        if let Some(pacing) = &self.pacing {
            pacing.pace(channel);
        }
    }

    /// Returns whether it rang.
    #[inline]
    pub fn try_ring(&self, channel: Option<&dyn Channel>, db_value: DbValue) -> bool {
        self.pace(channel);
        if self.is_model {
            return self.register.offer(0, db_value.0);
        }
        barrier::to_device();
        self.register.write(0, &db_value.0);
        barrier::flush_writes();
        true
    }
}

/// A context's buffers. The queue pairs that come too late for one do without.
pub struct PushPage {
    buffers: Area,
    doorbells: Area,
    index: u32,
    free: Lock<Vec<usize>>,
}

/// One queue pair's buffer in the device. A small inline send copied there need not be fetched.
pub struct Push {
    page: Arc<PushPage>,
    number: usize,
}

impl PushPage {
    pub fn map(channel: &dyn Channel, doorbells: &Arc<DmaBuffer>) -> Result<Arc<Self>> {
        // SAFETY: it names no file descriptor.
        let page = unsafe {
            channel.perform(abi::DRIVER, AllocPage { kind: abi::FOR_PUSH, ..Default::default() })
        }?;
        let buffers = channel.map(page.key, page.length as usize, Direction::Write)?;
        Ok(Arc::new(Self {
            buffers: buffers.area(0, PUSH_BUFFERS * PUSH_BUFFER)?,
            doorbells: doorbells.area(8, 8 * PUSH_BUFFERS)?,
            index: page.index,
            // The stock driver leaves the first alone too.
            free: Lock::new((1..PUSH_BUFFERS).rev().collect()),
        }))
    }

    pub fn take(self: &Arc<Self>) -> Option<Push> {
        Some(Push { number: self.free.lock().pop()?, page: self.clone() })
    }
}

impl Push {
    /// Pushes the WQE of `qp` that has these `slots`, and lies from `start` to `end`. That also
    /// announces all before it.
    pub fn send(&self, qp: u32, [start, end]: [u32; 2], slots: impl Iterator<Item = [u64; 2]>) {
        let PushPage { buffers, doorbells, index, .. } = &*self.page;
        let ring = |kind, at| {
            barrier::to_device();
            doorbells.write(8 * self.number, &DbValue::new(kind, qp).through(*index).at(at).0);
            barrier::flush_writes();
        };
        ring(DbValue::PUSH_START, start);
        for (at, slot) in (self.number * PUSH_BUFFER..).step_by(SLOT).zip(slots) {
            buffers.write(at, &slot);
        }
        barrier::flush_writes();
        ring(DbValue::PUSH_END, end);
    }
}

impl Drop for Push {
    fn drop(&mut self) {
        self.page.free.lock().push(self.number);
    }
}
