//! Encoding receives.

use std::sync::Arc;

use adverb_sys::lock::Lock;
use adverb_uverbs::Channel;
use adverb_uverbs::abi::ModifySrq;
use adverb_uverbs::dma::Cursor;
use adverb_verbs::{CompletionOpcode, QpState, RecvRequest, Result};

use super::doorbell::Doorbell;
use super::refuse;
use super::toggle::Toggle;
use crate::bnxt_re::layouts::{Buffer, DbValue, HEAD_SLOTS, Header, SLOT, kind};
use crate::driver::WorkQueue;
use crate::driver::grant::check_receive;
use crate::driver::ledger::Recorder;
use crate::driver::tags::{Issuer, Tags};

/// A receive queue, shared or not.
pub struct RecvQueue {
    ring: Cursor<Header>,
    entries: u32,
    doorbell: Doorbell,
    db_value: DbValue,
    index: u32,
    max_sge: u32,
    tracking: Tracking,
}

pub(super) enum Tracking {
    /// A queue pair's own receives complete in order.
    Own(Recorder),
    /// Shared ones complete by their tags.
    Shared {
        issuer: Issuer,
        /// While this is kept, new queue pairs can find it.
        _listed: Arc<Lock<Tags>>,
        /// The limit, until more than that are posted and the device is told to watch for it.
        unarmed: Option<u32>,
        toggle: Toggle,
    },
}

impl RecvQueue {
    pub(super) fn new(
        ring: Cursor<Header>,
        doorbell: Doorbell,
        db_value: DbValue,
        max_sge: u32,
        tracking: Tracking,
    ) -> Self {
        Self {
            entries: ring.entries() as u32,
            ring,
            doorbell,
            db_value,
            index: 0,
            max_sge,
            tracking,
        }
    }

    /// Sets a shared queue's limit.
    pub(super) fn modify(&mut self, channel: &dyn Channel, request: &ModifySrq) -> Result<()> {
        channel.call(request)?;
        if let Tracking::Shared { unarmed, .. } = &mut self.tracking {
            *unarmed = Some(request.limit);
        }
        Ok(())
    }
}

impl WorkQueue for RecvQueue {
    type Request<'a> = RecvRequest<'a>;

    #[inline(always)]
    fn check(&self, request: &RecvRequest<'_>, state: QpState) -> Result<()> {
        check_receive(request, state, self.max_sge).map_err(refuse)?;
        Ok(())
    }

    #[inline]
    fn room(&self) -> u32 {
        match &self.tracking {
            Tracking::Own(recorder) => recorder.room(),
            Tracking::Shared { issuer, .. } => issuer.room(),
        }
    }

    #[inline(always)]
    unsafe fn write(&mut self, request: &RecvRequest<'_>) {
        let (payload, mut count) = (SLOT * HEAD_SLOTS as usize, request.sges.len() as u32);
        for (at, sge) in request.sges.iter().enumerate() {
            self.ring.write_at(payload + SLOT * at, &Buffer::from(sge));
        }
        let tag = match &mut self.tracking {
            Tracking::Own(recorder) => {
                recorder.record(1, request.id, 0, CompletionOpcode::Recv);
                // The device wants a buffer even where the request has none.
                if count == 0 {
                    self.ring.write_at(payload, &Buffer::default());
                    count = 1;
                }
                self.index
            }
            Tracking::Shared { issuer, .. } => issuer.issue(request.id).into(),
        };
        let (slots, operand) = ((HEAD_SLOTS + count) as u8, tag.into());
        let header = Header { kind: kind::RECEIVE, slots, operand, ..Header::default() };
        self.ring.push(&header);
        self.index += 1;
        if self.index == self.entries {
            self.index = 0;
            self.db_value.flip();
        }
    }

    #[inline(always)]
    fn ring(&mut self, channel: &dyn Channel) -> Result<()> {
        self.doorbell.ring(channel, self.db_value.at(self.index));
        if let Tracking::Shared { issuer, unarmed, toggle, .. } = &mut self.tracking
            && let Some(limit) = unarmed.take_if(|limit| self.entries - 1 - issuer.room() > *limit)
        {
            let arm = DbValue::new(DbValue::ARM_SRQ, self.db_value.queue()).at(limit);
            self.doorbell.ring(channel, arm.with_toggle(toggle.read()));
        }
        Ok(())
    }

    fn release(&mut self, channel: &dyn Channel) {
        if let Tracking::Shared { toggle, .. } = &mut self.tracking {
            toggle.release(channel);
        }
    }

    fn reset(&mut self) {
        if let Tracking::Own(recorder) = &mut self.tracking {
            recorder.restart(0);
            self.ring.rewind();
            self.index = 0;
        }
    }
}
