//! A send queue: what it refuses, how it encodes a WQE, and how it rings its doorbell.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use adverb_uverbs::Channel;
use adverb_uverbs::dma::{Ring, barrier};
use adverb_verbs::{
    Access, Bind, Completion, Destination, Error, Key, Operation, Operations, QpNumber, QpState,
    QpType, Refusal, Result, SendFlags, SendRequest, Sge, WindowType, check_sges, ensure,
};
use zerocopy::{IntoBytes, transmute};

use super::direct::QpLayout;
use super::doorbell::SendDoorbell;
use super::frames::{TsoLimits, put_offloads};
use super::geometry::SendShape;
use crate::driver::grant::{check_ready, length_of};
use crate::driver::ledger::{Ledger, Recorder};
use crate::driver::{Grant, Keys, WorkQueue, inline_pieces};
use crate::mlx5::layouts::*;
use crate::mlx5::rings::{Count, Segments, SendRing};

/// The most inline bytes in a send of one block.
const SHORT_INLINE: u32 = (BLOCK - SEGMENT) as u32 - INLINE_HEADER;

/// What a send queue writes to and reads from.
pub struct SendParts {
    pub ring: SendRing,
    pub record: Count,
    pub doorbell: SendDoorbell,
    pub paths: Ring<Path>,
    pub keys: Arc<Keys>,
    pub layout: QpLayout,
    pub tso: TsoLimits,
}

/// A send queue. Its ring has room for the longest WQEs, so only requests are counted.
pub struct SendQueue {
    pub(super) parts: SendParts,
    recorder: Recorder,
    starts: Starts,
    /// The count of blocks written, and what that was before the latest WQE and at the latest
    /// doorbell.
    blocks: u32,
    latest: u32,
    rung: u32,
    /// The least fence of the next request.
    fence: u8,
    signed: bool,
    /// The operations that may be [built in registers](WorkQueue::post_short).
    short: Operations,
    number: u32,
    grant: Grant,
    max_segments: u32,
}

impl SendQueue {
    pub(super) fn new(
        parts: SendParts,
        shape: SendShape,
        grant: Grant,
        number: u32,
        signed: bool,
    ) -> Self {
        let is_plain = matches!(grant.kind, QpType::Rc | QpType::Uc)
            && !signed
            && grant.capacities.max_send_sge != 0;
        let short = if is_plain {
            Operations::CARRYING | Operations::RDMA_READ
        } else {
            Operations::empty()
        };
        Self {
            short: short & grant.operations,
            parts,
            recorder: Recorder::new(shape.depth, shape.depth),
            starts: Starts::new(shape.blocks),
            blocks: 0,
            latest: 0,
            rung: 0,
            fence: 0,
            signed,
            number,
            grant,
            max_segments: shape.segments,
        }
    }

    pub(super) fn tracker(&self) -> Sends {
        Sends {
            ledger: self.recorder.ledger(),
            starts: self.starts.clone(),
            ring: self.parts.ring.clone(),
        }
    }

    /// Counts the WQE that has been written for `request`.
    #[inline(always)]
    fn finish(&mut self, segments: u32, request: &SendRequest<'_>, length: u32) {
        let block = self.blocks;
        self.latest = block;
        self.blocks = block.wrapping_add(segments.div_ceil(BLOCK_SEGMENTS));
        if self.signed {
            self.sign_latest();
        }
        self.track(block, request, length);
    }

    /// Takes note of the request whose WQE starts at `block`.
    #[inline(always)]
    fn track(&mut self, block: u32, request: &SendRequest<'_>, length: u32) {
        self.starts.of(block).store(self.recorder.position(), Ordering::Relaxed);
        self.recorder.record(1, request.id, length, request.operation.completion_opcode());
    }

    #[inline]
    fn update_record(&self, blocks: u32) {
        barrier::to_device();
        self.parts.record.set(blocks & 0xffff);
    }

    /// Posts a WQE of one block, which has the first `segments` of `rest` after its control segment.
    #[inline(always)]
    fn post_block(
        &mut self,
        request: &SendRequest<'_>,
        length: u32,
        rest: [u64; 6],
        segments: u32,
    ) {
        let Encoded { opcode, word, .. } = encode_operation(&request.operation);
        let control: Segment =
            transmute!(self.control(request.flags, 0, (opcode, word), 1 + segments));
        let ([a, b], [c, d, e, f, g, h]) = (control, rest);
        let (block, start, end) =
            ([a, b, c, d, e, f, g, h], self.blocks, self.blocks.wrapping_add(1));
        self.parts.ring.put_block(start, &block);
        self.track(start, request, length);
        (self.blocks, self.rung) = (end, end);
        self.update_record(end);
        self.parts.doorbell.ring_block(&block);
    }

    /// Checks the size of a request that is not a send, since only those always have room.
    #[inline(always)]
    fn check_size(&self, request: &SendRequest<'_>, length: u64) -> Result<()> {
        let operation = request.operation.kind();
        let data = match request.is_inline() {
            true => inline_segments(length as usize),
            false if LOCAL.contains(operation) => 0,
            false => request.sges.len() as u32,
        };
        if head_segments(self.grant.kind, operation) + data > self.max_segments.max(BLOCK_SEGMENTS)
        {
            return Err(too_long(operation));
        }
        Ok(())
    }

    #[cold]
    fn check_raw_wqe(&self, request: &SendRequest<'_>) -> Result<()> {
        ensure!(
            self.grant.operations.contains(Operations::DESCRIPTOR),
            "the QP was not made for raw WQEs"
        );
        ensure!(request.flags.contains(SendFlags::INLINE), "a WQE must be inline");
        let most = self.max_segments.max(BLOCK_SEGMENTS) * SEGMENT as u32;
        ensure!(
            matches!(request.sges, [only] if (SEGMENT as u32..=most).contains(&only.length)),
            "a WQE on this QP has {SEGMENT} to {most} bytes"
        );
        Ok(())
    }

    /// The key and the segments of a bind.
    fn binding(&self, bind: &Bind) -> Result<(Key, Binding)> {
        if bind.length > MAX_WINDOW {
            return Err(Error::unsupported("windows of more than 2 GiB"));
        }
        let (window, region) = self.parts.keys.resolve(bind)?;
        if window.kind == WindowType::Type1 {
            let access = region.map_or(bind.access, |region| region.access | bind.access);
            let is_zero_based = access.contains(Access::ZERO_BASED);
            ensure!(!is_zero_based, "neither a type 1 window nor its region can be zero-based");
        }
        let key = region.map_or(Key(0), |known| known.region.lkey);
        let binding = Binding {
            tag: window.key.0 as u8,
            qp: (window.kind == WindowType::Type2).then_some(QpNumber(self.number)),
            target: (&Sge { address: bind.address, length: bind.length as u32, key }).into(),
            access: bind.access,
        };
        Ok((window.key, binding))
    }

    /// Writes a change of a key, and returns that key. A window that has gone since the check gets
    /// none, and so fails.
    #[cold]
    fn put_change(&self, operation: &Operation, mut to: Segments<'_>) -> (u32, u32) {
        let invalidation = |key| (key, Binding::invalidation(QpNumber(self.number)));
        let (key, binding) = match operation {
            Operation::Bind(bind) => self.binding(bind).unwrap_or_else(|_| invalidation(Key(0))),
            Operation::LocalInvalidate(key) => invalidation(*key),
            _ => invalidation(Key(0)),
        };
        binding.encode(&mut to);
        (key.0, to.at)
    }

    #[inline(always)]
    fn put_destination(&self, destination: Destination, to: &mut Segments<'_>) {
        match destination {
            Destination::Connected => {}
            Destination::Datagram { ah, qp, qkey } => {
                let mut path = self.parts.paths.read(ah.0);
                path.local.aim(qp, qkey);
                to.put(&path);
            }
            Destination::Dynamic { ah, dct, key } => {
                let mut path = self.parts.paths.read(ah.0);
                path.local.aim_at_dct(dct, key);
                to.put(&path);
            }
            Destination::Xrc(srq) => to.put(&XrcTarget { srq: srq.0.into(), reserved: [0; 3] }),
        }
    }

    /// # Safety
    ///
    /// The SGEs must be readable memory.
    #[inline(always)]
    unsafe fn put_inline(&self, sges: &[Sge], length: u32, to: &mut Segments<'_>) {
        if length == 0 {
            return;
        }
        let (ring, first) = (&self.parts.ring, to.at);
        to.clone().put(&[(INLINE | length).to_be(), 0, 0, 0]);
        let mut written = INLINE_HEADER as usize;
        // SAFETY: the caller's promise.
        for piece in unsafe { inline_pieces(sges) } {
            ring.write(first, written, piece);
            written += piece.len();
        }
        to.skip(inline_segments(length as usize));
    }

    /// Writes all but the control segment, and returns the opcode and the word for that.
    ///
    /// # Safety
    ///
    /// As for [`WorkQueue::write`].
    #[inline(always)]
    unsafe fn put_rest(
        &self,
        request: &SendRequest<'_>,
        length: u32,
        to: &mut Segments<'_>,
    ) -> (u8, u32) {
        if LOCAL.contains(request.operation.kind()) {
            let key;
            (key, to.at) = self.put_change(&{ request.operation }, to.clone());
            return (opcode::UMR, key);
        }
        self.put_destination(request.destination, to);
        if self.grant.kind == QpType::Raw {
            // SAFETY: the caller's promise.
            to.at = unsafe { put_offloads(&self.parts.ring, &{ *request }, to.clone()) };
        }
        let Encoded { opcode, word, target, operands } = encode_operation(&request.operation);
        target.inspect(|target| to.put(target));
        operands.inspect(|operands| to.put(operands));
        if request.is_inline() {
            // SAFETY: the caller's promise.
            unsafe { self.put_inline(request.sges, length, to) };
        } else {
            to.put_buffers(request.sges);
        }
        (opcode, word)
    }

    /// The control segment of the next WQE.
    #[inline(always)]
    fn control(
        &self,
        flags: SendFlags,
        fence: u8,
        (opcode, word): (u8, u32),
        segments: u32,
    ) -> Control {
        Control {
            block: (self.blocks as u16).into(),
            opcode,
            qp_segments: (self.number << 8 | segments).into(),
            flags: Control::flags_for(flags | self.grant.implied, fence),
            word: word.into(),
            ..Control::default()
        }
    }

    /// Copies the program's own WQE, gives it its place, and returns its segments.
    ///
    /// # Safety
    ///
    /// As for [`WorkQueue::write`].
    #[cold]
    unsafe fn put_raw_wqe(&self, sges: &[Sge]) -> u32 {
        let mut start = self.parts.ring.wqe(self.blocks);
        // SAFETY: the caller's promise.
        unsafe { inline_pieces(sges) }.for_each(|all| self.parts.ring.write(start.at, 0, all));
        let given: Control = start.clone().take();
        start.put(&Control { block: (self.blocks as u16).into(), ..given });
        Sge::total(sges) as u32 / SEGMENT as u32
    }

    #[cold]
    fn sign_latest(&self) {
        let mut wqe = self.parts.ring.wqe(self.latest);
        let control: Control = wqe.clone().take();
        let signature = signature(&wqe.clone().bytes(control.segments()));
        wqe.put(&Control { signature, ..control });
    }
}

impl WorkQueue for SendQueue {
    type Request<'a> = SendRequest<'a>;

    #[inline(always)]
    fn check(&self, request: &SendRequest<'_>, state: QpState) -> Result<()> {
        check_ready(state).map_err(refuse)?;
        if matches!(request.operation, Operation::Descriptor) {
            return self.check_raw_wqe(&{ *request });
        }
        // The limit holds for inline requests too.
        check_sges(request.sges, self.grant.capacities.max_send_sge.max(1)).map_err(refuse)?;
        let length = self.grant.check(request).map_err(refuse)?;
        match request.operation {
            Operation::Send | Operation::SendWithImmediate(_) => return Ok(()),
            Operation::Tso(cut) => self.parts.tso.check(&cut, length)?,
            Operation::Bind(bind) => _ = self.binding(&bind)?,
            _ => {}
        }
        self.check_size(request, length)
    }

    #[cold]
    fn batch_refusal(refusal: Error, state: QpState) -> Error {
        check_ready(state).map_or_else(Error::from, |()| refusal)
    }

    #[inline]
    fn room(&self) -> u32 {
        self.recorder.room()
    }

    #[inline(always)]
    unsafe fn write(&mut self, request: &SendRequest<'_>) {
        if matches!(request.operation, Operation::Descriptor) {
            // SAFETY: the caller's promise.
            return self.finish(unsafe { self.put_raw_wqe(request.sges) }, request, 0);
        }
        let length = length_of(request.sges);
        let mut start = self.parts.ring.wqe(self.blocks);
        let mut rest = start.clone();
        rest.skip(1);
        // SAFETY: the caller's promise.
        let (opcode, word) = unsafe { self.put_rest(request, length, &mut rest) };
        let segments = rest.at.wrapping_sub(start.at);
        start.put(&self.control(request.flags, self.fence, (opcode, word), segments));
        self.fence = Control::SMALL_FENCE * u8::from(opcode == opcode::UMR);
        self.finish(segments, request, length);
    }

    /// A WQE of one block goes to the ring and to BlueFlame straight from registers. That saves a
    /// quarter of the instructions, without which `ibv_wr_*` would cost more than in rdma-core.
    #[inline(always)]
    unsafe fn post_short(&mut self, request: &SendRequest<'_>, state: QpState) -> bool {
        let SendRequest { destination: Destination::Connected, sges: sges @ [sge], .. } = request
        else {
            return false;
        };
        let is_short = self.short.contains(request.operation.kind()) && sge.length != 0;
        if !is_short || self.fence != 0 || check_ready(state).is_err() || self.room() == 0 {
            return false;
        }
        let [c, d]: Segment = transmute!(Buffer::from(sge));
        match (request.is_inline(), encode_operation(&request.operation).target) {
            (false, None) => self.post_block(request, sge.length, [c, d, 0, 0, 0, 0], 1),
            (false, Some(target)) => {
                let [a, b]: Segment = transmute!(target);
                self.post_block(request, sge.length, [a, b, c, d, 0, 0], 2);
            }
            (true, None)
                if sge.length <= self.grant.capacities.max_inline_data.min(SHORT_INLINE) =>
            {
                let (mut words, length) = ([0u64; 6], sge.length as usize);
                let (header, room) = words.as_mut_bytes().split_at_mut(INLINE_HEADER as usize);
                header.copy_from_slice(&(INLINE | sge.length).to_be_bytes());
                // SAFETY: the caller's promise.
                room[..length]
                    .copy_from_slice(unsafe { inline_pieces(sges) }.next().unwrap_or_default());
                self.post_block(request, sge.length, words, inline_segments(length));
            }
            _ => return false,
        }
        true
    }

    #[inline(always)]
    fn ring(&mut self, _: &dyn Channel) -> Result<()> {
        let (latest, end) = (self.latest, self.blocks);
        self.update_record(end);
        self.parts.doorbell.ring(
            &self.parts.ring,
            latest,
            end,
            mem::replace(&mut self.rung, end) == latest,
        );
        Ok(())
    }

    fn reset(&mut self) {
        self.parts.record.set(0);
        self.recorder.restart(0);
        (self.blocks, self.rung, self.fence) = (0, 0, 0);
    }
}

#[cold]
fn refuse(refusal: Refusal) -> Error {
    refusal.with_errno(match refusal {
        Refusal::State(_) | Refusal::Sges { .. } | Refusal::Inline { .. } => libc::ENOMEM,
        _ => libc::EINVAL,
    })
}

#[cold]
fn too_long(operation: Operations) -> Error {
    Error::invalid(format!(
        "the QP's WQEs have no room for this {operation}: add that to send_ops_flags"
    ))
}

#[inline]
fn inline_segments(length: usize) -> u32 {
    (INLINE_HEADER as usize + length).div_ceil(SEGMENT) as u32
}

/// For each block of the ring, the count of requests before the one that starts there.
#[derive(Clone)]
struct Starts {
    counts: Arc<[AtomicU32]>,
    /// One less than their number.
    mask: u32,
}

impl Starts {
    fn new(blocks: u32) -> Self {
        let mask = blocks.next_power_of_two() - 1;
        Self { counts: (0..=mask).map(|_| AtomicU32::new(0)).collect(), mask }
    }

    #[inline]
    fn of(&self, block: u32) -> &AtomicU32 {
        // SAFETY: the masked index is at most the last one's.
        unsafe { self.counts.get_unchecked((block & self.mask) as usize) }
    }
}

/// The polling side of a send queue.
#[derive(Clone)]
pub struct Sends {
    ledger: Ledger,
    starts: Starts,
    pub ring: SendRing,
}

impl Sends {
    /// Retires the request that starts at `block`, and all before it.
    #[inline]
    pub fn retire(&self, block: u32) -> Option<Completion> {
        self.ledger.retire_at(self.starts.of(block).load(Ordering::Relaxed))
    }
}
