//! Encoding sends.

use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{
    QpAttributes, QpMask, QpState, QpType, Result, SendFlags, SendRequest, Sge, ensure,
};
use zerocopy::IntoBytes;

use super::doorbell::WqDoorbell;
use crate::driver::grant::{check_atomic_sges, check_ready, length_of};
use crate::driver::ledger::{Ledger, Recorder};
use crate::driver::{Grant, WorkQueue, inline_pieces};
use crate::qedr::layouts::{Chain, ELEMENT, InlineBytes, SendBuffer, SendHead};

/// A send queue. Its ring has room for the largest WQEs, so only requests are counted.
pub struct SendQueue {
    chain: Chain<ELEMENT>,
    doorbell: WqDoorbell,
    recorder: Recorder,
    /// The elements of the latest WQE.
    previous: u8,
    grant: Grant,
    rules: StateRules,
}

/// What depends on the link.
pub(super) enum StateRules {
    /// The device hears no receive doorbell before RTR, so this one rings again then.
    Roce(Option<WqDoorbell>),
    /// The kernel moves the queue pair without the driver's knowledge.
    Iwarp,
}

impl SendQueue {
    pub(super) fn new(
        chain: Chain<ELEMENT>,
        doorbell: WqDoorbell,
        grant: Grant,
        rules: StateRules,
    ) -> Self {
        let depth = grant.capacities.max_send_wr;
        Self { chain, doorbell, recorder: Recorder::new(depth, depth), previous: 0, grant, rules }
    }

    pub(super) fn ledger(&self) -> Ledger {
        self.recorder.ledger()
    }

    /// Sets the attributes of its queue pair.
    pub(super) fn modify(&self, channel: &dyn Channel, request: &uverbs::ModifyQp) -> Result<()> {
        let StateRules::Roce(receives) = &self.rules else { return channel.call(request) };
        let enters = |state| {
            request.mask & QpMask::STATE.bits() != 0 && request.attributes.state == state as u8
        };
        if enters(QpState::Reset) {
            // It may have failed since it was last modified.
            let query = uverbs::QueryQp { handle: request.handle, mask: QpMask::STATE.bits() };
            let from = QpAttributes::from(&channel.call(&query)?).state;
            // The kernel would allow it, but the stock driver then fails with the same errno.
            ensure!(
                matches!(from, QpState::Reset | QpState::Error),
                "the QP is in {from}, but qedr on RoCE reaches RESET only through ERR"
            );
        }
        channel.call(request)?;
        if enters(QpState::Rtr) {
            receives.iter().for_each(WqDoorbell::repeat);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The SGEs must be readable memory.
    #[inline]
    unsafe fn push_inline(&mut self, sges: &[Sge]) {
        let (mut elements, mut length) = (InlineBytes::default(), 0);
        // SAFETY: the caller's promise.
        for piece in unsafe { inline_pieces(sges) } {
            elements.as_mut_bytes()[length..][..piece.len()].copy_from_slice(piece);
            length += piece.len();
        }
        for [first, second] in &elements[..length.div_ceil(ELEMENT)] {
            self.chain.push(&[first.swap_bytes(), second.swap_bytes()]);
        }
    }
}

impl WorkQueue for SendQueue {
    type Request<'a> = SendRequest<'a>;

    #[inline(always)]
    fn check(&self, request: &SendRequest<'_>, state: QpState) -> Result<()> {
        check_ready(state).or_else(|early| match self.rules {
            StateRules::Roce(_) => Err(early),
            StateRules::Iwarp => Ok(()),
        })?;
        request.check(QpType::Rc, self.grant.operations, &self.grant.capacities)?;
        check_atomic_sges(request)?;
        Ok(())
    }

    #[inline]
    fn room(&self) -> u32 {
        self.recorder.room()
    }

    #[inline(always)]
    unsafe fn write(&mut self, request: &SendRequest<'_>) {
        let SendRequest { id, ref operation, sges, .. } = *request;
        let length = length_of(sges);
        let (mut flags, is_inline) = (self.grant.flags(request), request.is_inline());
        flags.set(SendFlags::INLINE, is_inline && length != 0);
        let payload = if is_inline { (length as usize).div_ceil(ELEMENT) } else { sges.len() };
        let head = SendHead::encode(operation, flags, length, payload as u8, self.previous);
        self.previous = head.header.elements;
        self.chain.push(&head.header);
        self.chain.push(&head.target);
        if head.header.is_atomic() {
            self.chain.push(&head.operands);
        }
        if is_inline {
            // SAFETY: the caller's promise.
            unsafe { self.push_inline(sges) };
        } else {
            for sge in sges {
                self.chain.push(&SendBuffer::from(sge));
            }
        }
        let signaled = flags.contains(SendFlags::SIGNALED);
        self.recorder.record_send(1, id, length, operation.completion_opcode(), signaled);
    }

    #[inline(always)]
    fn ring(&mut self, _: &dyn Channel) -> Result<()> {
        self.doorbell.ring(self.recorder.position());
        Ok(())
    }

    fn reset(&mut self) {
        self.chain.rewind();
        self.doorbell.reset();
        self.recorder.restart(0);
        self.previous = 0;
    }
}
