//! The one register that rings every queue of a context.

use adverb_uverbs::dma::{Area, Direction, barrier, page_size};
use adverb_uverbs::{Channel, Queue, abi as uverbs};
use adverb_verbs::Result;

use crate::bnxt_re::abi;
use crate::bnxt_re::layouts::Knock;

/// Hardware takes each store as it comes. A device that takes turns must have emptied the register
/// before the next store, or that would bury another thread's.
#[derive(Clone)]
pub struct Doorbell {
    register: Area,
    takes_turns: bool,
}

impl Doorbell {
    /// The kernel tells where the page is only when it allocates a protection domain.
    pub fn map(channel: &dyn Channel) -> Result<Self> {
        let (handle, pd): (_, abi::PdAllocated) = channel.call_with(&uverbs::AllocPd {}, &())?;
        let page = channel.map(pd.doorbell_key, page_size(), Direction::Write);
        channel.call(&uverbs::DeallocPd { handle })?;
        Ok(Self { register: page?.area(0, 8)?, takes_turns: channel.takes_turns() })
    }

    #[inline(always)]
    pub fn ring(&self, channel: &dyn Channel, knock: Knock) {
        while !self.try_ring(knock) {
            channel.turn(Queue::Any);
        }
    }

    /// Returns whether it rang.
    #[inline(always)]
    pub fn try_ring(&self, knock: Knock) -> bool {
        if self.takes_turns {
            return self.register.offer(0, knock.0);
        }
        barrier::to_device();
        self.register.write(0, &knock.0);
        barrier::flush_writes();
        true
    }
}
