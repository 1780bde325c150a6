//! The doorbell page, and the pages that a driver asks for by methods: for pushing, pacing and toggles.

use std::collections::HashMap;

use adverb_uverbs::dma::{Area, Register, barrier, page_size};
use adverb_uverbs::method::{self, Invocation, Method};
use adverb_verbs::{Error, Result, ensure};
use slab::Slab;
use zerocopy::IntoBytes;

use crate::bnxt_re::abi::{self, Alert, AllocPage, FindToggle, ReleaseToggle, pacing};
use crate::bnxt_re::layouts::{
    DbValue, HEAD_SLOTS, MAX_PUSHED, PUSH_BUFFER, PUSH_BUFFERS, SLOT, SendHead,
};
use crate::driver::foreign;
use crate::model::{Block, DeviceMemory, trace};

/// The index of a context's one push page. Zero would mean that it has none.
const PUSH_INDEX: u32 = 1;

/// The depth of P7's doorbell FIFO, and where the model's register for it lies.
const FIFO_DEPTH: u32 = 0x8000;
const FIFO_REGISTER: u32 = 0x21a8;
const ROOM_SHIFT: u32 = 15;

pub(super) struct Pages {
    /// Whether the chip has any but the doorbell page.
    offered: bool,
    /// The pages of the pacing values and of the FIFO's register, once they are asked for.
    pacing: Option<Block>,
    /// The doorbell of all queues, and then those of each push buffer.
    doorbells: Area,
    /// The first of those, if it has been taken and must wait for the pushes before it.
    held: u64,
    push: Option<(Block, Area)>,
    /// The key of each queue's toggle page, by its kind and number.
    toggle_keys: HashMap<(u64, u32), u64>,
    /// The handles of those that the driver has found.
    found: Slab<()>,
}

/// The two bits that count a queue's events.
pub(super) struct Toggle {
    register: Register,
    _page: Block,
}

impl Pages {
    /// The doorbell page lies at `offset` in `block`.
    pub(super) fn new(block: &Block, offset: usize, offered: bool) -> Result<Self> {
        Ok(Self {
            offered,
            pacing: None,
            doorbells: block.mapping.area(offset, 8 * (1 + PUSH_BUFFERS))?,
            held: 0,
            push: None,
            toggle_keys: HashMap::new(),
            found: Slab::new(),
        })
    }

    /// Empties a doorbell that has rung, and returns its value, or else zero.
    #[inline]
    pub(super) fn take_doorbell(&mut self) -> DbValue {
        if self.held == 0 {
            self.held = self.doorbells.take(0);
        }
        let pushed = self.push.as_ref().and_then(|(_, buffers)| self.take_push(buffers));
        pushed.unwrap_or_else(|| DbValue(std::mem::take(&mut self.held)))
    }

    /// A toggle for a new queue, on a chip that has those.
    pub(super) fn add_toggle(
        &mut self,
        memory: &mut DeviceMemory,
        queue: (u64, u32),
    ) -> Result<Option<Toggle>> {
        if !self.offered {
            return Ok(None);
        }
        let page = memory.allocate(page_size())?;
        self.toggle_keys.insert(queue, page.key);
        Ok(Some(Toggle { register: page.mapping.register(0)?, _page: page }))
    }

    pub(super) fn invoke(
        &mut self,
        memory: &mut DeviceMemory,
        invocation: &mut Invocation<'_>,
    ) -> Result<()> {
        match invocation.numbers() {
            AllocPage::NUMBERS => invocation.answer(|method| self.alloc(memory, method)),
            // The model works on each doorbell as it is rung, so there is nothing to slow down.
            Alert::NUMBERS => invocation.answer(|_: &mut Alert| Ok(())),
            FindToggle::NUMBERS => invocation.answer(|method: &mut FindToggle| {
                let key = self.toggle_keys.get(&(method.kind, method.queue));
                method.key = *key.ok_or_else(|| Error::invalid("the queue has no toggle page"))?;
                (method.handle, method.length) = (self.found.insert(()) as u32, page_size() as u32);
                Ok(())
            }),
            ReleaseToggle::NUMBERS => invocation.answer(|method: &mut ReleaseToggle| {
                self.found.try_remove(method.handle as usize).ok_or_else(|| foreign("toggle page"))
            }),
            _ => Err(method::unknown()),
        }
    }

    /// Linux's handler of `BNXT_RE_METHOD_ALLOC_PAGE`.
    fn alloc(&mut self, memory: &mut DeviceMemory, method: &mut AllocPage) -> Result<()> {
        (method.index, method.key) = match method.kind {
            abi::FOR_PUSH => (PUSH_INDEX, self.alloc_push(memory)?),
            abi::FOR_PACING if self.offered => (0, self.pacing_key(memory)?),
            abi::FOR_FIFO if self.offered => (0, self.pacing_key(memory)? + page_size() as u64),
            kind => return Err(Error::unsupported(&format!("a page of type {kind}"))),
        };
        method.length = page_size() as u32;
        Ok(())
    }

    fn alloc_push(&mut self, memory: &mut DeviceMemory) -> Result<u64> {
        ensure!(self.offered, "the device has no push pages");
        if self.push.is_some() {
            return Err(Error::new(libc::EEXIST, "the context has a push page already"));
        }
        let page = memory.allocate(page_size())?;
        let (key, buffers) = (page.key, page.mapping.area(0, PUSH_BUFFERS * PUSH_BUFFER)?);
        self.push = Some((page, buffers));
        Ok(key)
    }

    /// The values are those of `bnxt_re_set_default_pacing_data`, and the FIFO is always empty.
    fn pacing_key(&mut self, memory: &mut DeviceMemory) -> Result<u64> {
        if let Some(pages) = &self.pacing {
            return Ok(pages.key);
        }
        let pages = memory.allocate(2 * page_size())?;
        for (at, value) in [
            (pacing::SHARE, 0x7f),
            (pacing::WAIT_ABOVE, 250),
            (pacing::ALERT_ABOVE, 500),
            (pacing::FIFO_DEPTH, FIFO_DEPTH),
            (pacing::ROOM_MASK, 0x1_ffff << ROOM_SHIFT),
            (pacing::ROOM_SHIFT, ROOM_SHIFT),
            (pacing::REGISTER_AT, FIFO_REGISTER),
            (page_size() + FIFO_REGISTER as usize % page_size(), FIFO_DEPTH << ROOM_SHIFT),
        ] {
            pages.mapping.register(at)?.write(value);
        }
        Ok(self.pacing.insert(pages).key)
    }

    /// The end of a push, as the plain doorbell that it stands for. What was pushed is in the ring too.
    fn take_push(&self, buffers: &Area) -> Option<DbValue> {
        let mut rung = (0..PUSH_BUFFERS)
            .map(|buffer| (buffer, DbValue(self.doorbells.take(8 * (1 + buffer)))));
        let (buffer, db_value) = rung.find(|(_, db_value)| db_value.kind() == DbValue::PUSH_END)?;
        if log::log_enabled!(log::Level::Trace) {
            barrier::from_device();
            let at = buffer * PUSH_BUFFER;
            let head = SendHead { header: buffers.read(at), operands: buffers.read(at + SLOT) };
            let bytes: [u64; MAX_PUSHED as usize / 8] =
                buffers.read(at + HEAD_SLOTS as usize * SLOT);
            trace(
                "push",
                db_value.0 as u32,
                &bytes.as_bytes()[..head.length().min(MAX_PUSHED) as usize],
            );
        }
        Some(DbValue::new(DbValue::SEND, db_value.queue()).at(db_value.index()))
    }
}

impl Toggle {
    /// The `features` of a queue that may have one.
    pub(super) fn features(toggle: &Option<Self>) -> u64 {
        if toggle.is_some() { abi::TOGGLE_PAGE } else { 0 }
    }

    pub(super) fn advance(&self) {
        self.register.write((self.register.read() + 1) & 3);
    }

    /// Whether an arming was made since the latest event.
    pub(super) fn is_echoed(&self, arming: DbValue) -> bool {
        arming.toggle() == self.register.read()
    }
}
