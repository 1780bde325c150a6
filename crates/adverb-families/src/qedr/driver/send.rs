//! Encoding sends.

use std::sync::Arc;

use adverb_uverbs::dma::page_size;
use adverb_uverbs::{Channel, abi as uverbs};
use adverb_verbs::{
    Access, Bind, Operation, QpAttributes, QpMask, QpState, QpType, Result, SendFlags, SendRequest,
    Sge, ensure,
};
use zerocopy::IntoBytes;

use super::doorbell::WqDoorbell;
use crate::driver::grant::{check_atomic_sges, check_ready, length_of};
use crate::driver::ledger::{Ledger, Recorder};
use crate::driver::{FastRegions, Grant, WorkQueue, inline_pieces};
use crate::qedr::layouts::{
    Chain, ELEMENT, FLAGS, InlineBytes, LocalHeader, Registration, SendBuffer, SendHead, kind,
};

/// A send queue. Its ring has room for the largest WQEs, so only requests are counted.
pub struct SendQueue {
    chain: Chain<ELEMENT>,
    doorbell: WqDoorbell,
    recorder: Recorder,
    /// The elements of the latest WQE.
    previous: u8,
    grant: Grant,
    rules: StateRules,
    fast_regions: Arc<FastRegions>,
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
        fast_regions: Arc<FastRegions>,
    ) -> Self {
        let depth = grant.capacities.max_send_wr;
        Self {
            chain,
            doorbell,
            recorder: Recorder::new(depth, depth),
            previous: 0,
            grant,
            rules,
            fast_regions,
        }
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

    /// Checks an operation that only fast regions have.
    #[cold]
    fn check_fast(&self, request: &SendRequest<'_>) -> Result<()> {
        let is_fast = self.fast_regions.is_subject_of(request);
        let allowed = if is_fast { request.operation.kind() } else { self.grant.operations };
        request.check(QpType::Rc, allowed, &self.grant.capacities)?;
        Ok(())
    }

    /// Writes a fast registration, or else a local invalidation.
    #[cold]
    fn write_local(&mut self, request: &SendRequest<'_>) {
        let flags = self.grant.flags(request) & (SendFlags::SIGNALED | SendFlags::FENCE);
        let common = LocalHeader {
            flags: FLAGS.encode(flags),
            previous: self.previous,
            ..Default::default()
        };
        let header = match request.operation {
            Operation::Bind(Bind { key, address, .. }) => {
                LocalHeader { address, key: key.0, kind: kind::REGISTER, elements: 2, ..common }
            }
            Operation::LocalInvalidate(key) => {
                LocalHeader { key: key.0, kind: kind::INVALIDATE, elements: 1, ..common }
            }
            _ => unreachable!("it is a local operation that passed the check"),
        };
        self.chain.push(&header);
        if let Operation::Bind(bind) = request.operation {
            self.chain.push(&registration(&bind));
        }
        self.previous = header.elements;
        let (opcode, signaled) =
            (request.operation.completion_opcode(), flags.contains(SendFlags::SIGNALED));
        self.recorder.record_send(1, request.id, 0, opcode, signaled);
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

fn registration(&Bind { length, access, .. }: &Bind) -> Registration {
    let zero_based = if access.contains(Access::ZERO_BASED) { Registration::ZERO_BASED } else { 0 };
    Registration {
        control: (page_size().ilog2() - 12) as u8 | zero_based,
        access: Registration::RIGHTS.encode(access) | Registration::LOCAL_READ,
        length_high: (length >> 32) as u8,
        length_low: length as u32,
        ..Default::default()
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
        let operation = &request.operation;
        if operation.is_local() || matches!(operation, Operation::ReadWithInvalidate(_)) {
            // A copy, so that on the usual path the request can stay in registers.
            return self.check_fast(&{ *request });
        }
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
        if operation.is_local() {
            return self.write_local(&{ *request });
        }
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
