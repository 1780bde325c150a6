//! Encoding sends.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use adverb_uverbs::Channel;
use adverb_uverbs::dma::{Ring, barrier};
use adverb_verbs::{
    Access, Bind, Completion, Destination, Error, Key, Operation, Operations, QpCapacities,
    QpNumber, QpSpec, QpState, QpType, Refusal, Result, SendFlags, SendRequest, Sge, WindowType,
    check_entries, ensure,
};
use zerocopy::IntoBytes;

use super::direct::QpLayout;
use super::doorbell::SendBell;
use super::frames::{TsoLimits, put_offloads};
use crate::driver::ledger::{Ledger, Recorder};
use crate::driver::{Keys, WorkQueue, inline_pieces};
use crate::mlx5::geometry::SendShape;
use crate::mlx5::layouts::{
    BLOCK_SEGMENTS, Binding, Buffer, Control, INLINE, INLINE_HEADER, LOCAL, MAX_WINDOW, Path,
    SEGMENT, XrcTarget, encode_operation, head_segments, opcode, signature,
};
use crate::mlx5::rings::{Count, Segments, SendRing};

/// What a send queue writes to and reads from.
pub struct SendParts {
    pub ring: SendRing,
    pub record: Count,
    pub bell: SendBell,
    pub paths: Ring<Path>,
    pub keys: Arc<Keys>,
    pub layout: QpLayout,
    pub tso: TsoLimits,
}

/// A send queue. Its ring has room for the longest descriptors, so only requests are counted.
pub struct SendQueue {
    pub(super) parts: SendParts,
    recorder: Recorder,
    starts: Starts,
    /// The count of blocks written, and what that was before the latest descriptor and at the
    /// latest doorbell.
    blocks: u32,
    latest: u32,
    rung: u32,
    /// The least fence of the next request.
    fence: u8,
    /// `Control::SIGNALED` if every send is.
    implied: u8,
    signed: bool,
    /// Whether a send needs nothing but its control segment and one entry.
    is_plain: bool,
    kind: QpType,
    number: u32,
    operations: Operations,
    capacities: QpCapacities,
    max_segments: u32,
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

    #[inline(always)]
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
    #[inline(always)]
    pub fn retire(&self, block: u32) -> Option<Completion> {
        self.ledger.retire_at(self.starts.of(block).load(Ordering::Relaxed))
    }
}

impl SendQueue {
    /// A queue with the capacities of `spec`, and the operations that it requires.
    pub(super) fn new(
        parts: SendParts,
        shape: SendShape,
        spec: &QpSpec,
        number: u32,
        signed: bool,
    ) -> Self {
        Self {
            parts,
            recorder: Recorder::new(shape.depth, shape.depth),
            starts: Starts::new(shape.blocks),
            blocks: 0,
            latest: 0,
            rung: 0,
            fence: 0,
            implied: Control::SIGNALED * u8::from(spec.signal_all),
            signed,
            is_plain: matches!(spec.kind, QpType::Rc | QpType::Uc)
                && !signed
                && spec.capacities.max_send_sge != 0,
            kind: spec.kind,
            number,
            operations: spec.required,
            capacities: spec.capacities,
            max_segments: shape.segments,
        }
    }

    pub(super) fn tracker(&self) -> Sends {
        let (ledger, starts) = (self.recorder.ledger(), self.starts.clone());
        Sends { ledger, starts, ring: self.parts.ring.clone() }
    }

    /// Checks the size of a request that is not a send, since only those always have room.
    #[inline]
    fn check_size(&self, request: &SendRequest<'_>, length: u64) -> Result<()> {
        let operation = request.operation.kind();
        let data = match request.is_inline() {
            true => inline_segments(length as usize),
            false if LOCAL.contains(operation) => 0,
            false => request.sges.len() as u32,
        };
        ensure!(
            head_segments(self.kind, operation) + data <= self.max_segments.max(BLOCK_SEGMENTS),
            "the QP's descriptors have no room for this {operation}: add that to send_ops_flags"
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
            Destination::Xrc(srq) => to.put(&XrcTarget { srq: srq.0.into(), reserved: [0; 3] }),
        }
    }

    /// # Safety
    ///
    /// The entries must be readable memory.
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
        if self.kind == QpType::Raw {
            // SAFETY: the caller's promise.
            to.at = unsafe { put_offloads(&self.parts.ring, &{ *request }, to.clone()) };
        }
        let coded = encode_operation(&request.operation, to);
        if request.is_inline() {
            // SAFETY: the caller's promise.
            unsafe { self.put_inline(request.sges, length, to) };
        } else {
            to.put_buffers(request.sges);
        }
        coded
    }

    /// The control segment of the next descriptor.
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
            flags: self.implied | Control::flags_for(flags, fence),
            word: word.into(),
            ..Control::default()
        }
    }

    /// Takes note of the request whose descriptor starts at `block`.
    #[inline(always)]
    fn track(&mut self, block: u32, request: &SendRequest<'_>, length: u32) {
        self.starts.of(block).store(self.recorder.position(), Ordering::Relaxed);
        self.recorder.record(1, request.id, length, request.operation.completion_opcode());
    }

    /// Posts a send whose data takes the first `segments` of `rest`.
    #[inline(always)]
    fn post_block(
        &mut self,
        request: &SendRequest<'_>,
        length: u32,
        segments: u32,
        rest: [u64; 6],
    ) {
        let (start, end) = (self.blocks, self.blocks.wrapping_add(1));
        let [a, b] =
            zerocopy::transmute!(self.control(request.flags, 0, (opcode::SEND, 0), 1 + segments));
        let [c, d, e, f, g, h] = rest;
        let block = [a, b, c, d, e, f, g, h];
        self.parts.ring.put_block(start, &block);
        self.track(start, request, length);
        (self.blocks, self.rung) = (end, end);
        self.announce(end);
        self.parts.bell.ring_block(&block);
    }

    #[inline(always)]
    fn announce(&self, blocks: u32) {
        barrier::to_device();
        self.parts.record.set(blocks & 0xffff);
    }

    #[cold]
    fn check_descriptor(&self, request: &SendRequest<'_>) -> Result<u32> {
        ensure!(
            self.operations.contains(Operations::DESCRIPTOR),
            "the QP was not made for raw descriptors"
        );
        ensure!(request.flags.contains(SendFlags::INLINE), "a descriptor must be inline");
        let most = self.max_segments.max(BLOCK_SEGMENTS) * SEGMENT as u32;
        ensure!(
            matches!(request.sges, [only] if (SEGMENT as u32..=most).contains(&only.length)),
            "a descriptor on this QP has {SEGMENT} to {most} bytes"
        );
        Ok(1)
    }

    /// Copies the program's own descriptor, gives it its place, and returns its segments.
    ///
    /// # Safety
    ///
    /// As for [`WorkQueue::write`].
    #[cold]
    unsafe fn put_descriptor(&self, sges: &[Sge]) -> u32 {
        let mut start = self.parts.ring.descriptor(self.blocks);
        // SAFETY: the caller's promise.
        unsafe { inline_pieces(sges) }.for_each(|all| self.parts.ring.write(start.at, 0, all));
        let given: Control = start.clone().take();
        start.put(&Control { block: (self.blocks as u16).into(), ..given });
        Sge::total(sges) as u32 / SEGMENT as u32
    }

    /// Counts the descriptor that has been written for `request`.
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

    #[cold]
    fn sign_latest(&self) {
        let mut descriptor = self.parts.ring.descriptor(self.latest);
        let control: Control = descriptor.clone().take();
        let signature = signature(&descriptor.clone().bytes(control.segments()));
        descriptor.put(&Control { signature, ..control });
    }
}

#[inline(always)]
fn inline_segments(length: usize) -> u32 {
    (INLINE_HEADER as usize + length).div_ceil(SEGMENT) as u32
}

#[inline(always)]
fn is_early(state: QpState) -> bool {
    matches!(state, QpState::Reset | QpState::Init | QpState::Rtr)
}

#[cold]
fn refuse(refusal: Refusal) -> Error {
    refusal.with_errno(match refusal {
        Refusal::State(_) | Refusal::Entries { .. } | Refusal::Inline { .. } => libc::ENOMEM,
        _ => libc::EINVAL,
    })
}

impl WorkQueue for SendQueue {
    type Request<'a> = SendRequest<'a>;

    #[inline(always)]
    fn check(&self, request: &SendRequest<'_>, state: QpState) -> Result<u32> {
        if is_early(state) {
            return Err(refuse(Refusal::State(state)));
        }
        if matches!(request.operation, Operation::Descriptor) {
            return self.check_descriptor(&{ *request });
        }
        // The limit holds for inline requests too.
        check_entries(request.sges, self.capacities.max_send_sge.max(1)).map_err(refuse)?;
        let length = request.check(self.kind, self.operations, &self.capacities).map_err(refuse)?;
        match request.operation {
            Operation::Send | Operation::SendWithImmediate(_) => return Ok(1),
            Operation::Tso(cut) => self.parts.tso.check(&cut, length)?,
            Operation::Bind(bind) => _ = self.binding(&bind)?,
            _ => {}
        }
        self.check_size(&{ *request }, length).map(|()| 1)
    }

    #[cold]
    fn batch_refusal(refusal: Error, state: QpState) -> Error {
        if is_early(state) { Refusal::State(state).into() } else { refusal }
    }

    #[inline(always)]
    fn room(&self) -> u32 {
        self.recorder.room()
    }

    #[inline(always)]
    unsafe fn write(&mut self, request: &SendRequest<'_>) {
        if matches!(request.operation, Operation::Descriptor) {
            // SAFETY: the caller's promise.
            return self.finish(unsafe { self.put_descriptor(request.sges) }, request, 0);
        }
        let length = Sge::total(request.sges).min(u32::MAX.into()) as u32;
        let mut start = self.parts.ring.descriptor(self.blocks);
        let mut rest = start.clone();
        rest.skip(1);
        // SAFETY: the caller's promise.
        let (opcode, word) = unsafe { self.put_rest(request, length, &mut rest) };
        let segments = rest.at.wrapping_sub(start.at);
        start.put(&self.control(request.flags, self.fence, (opcode, word), segments));
        self.fence = Control::SMALL_FENCE * u8::from(opcode == opcode::UMR);
        self.finish(segments, request, length);
    }

    /// A send of one entry that fits a block goes to the ring and the doorbell from registers.
    #[inline(always)]
    unsafe fn post_short(&mut self, request: &SendRequest<'_>, state: QpState) -> bool {
        let SendRequest {
            operation: Operation::Send,
            destination: Destination::Connected,
            sges: [sge],
            ..
        } = request
        else {
            return false;
        };
        if !self.is_plain
            || self.fence != 0
            || is_early(state)
            || sge.length == 0
            || self.room() == 0
        {
            return false;
        }
        if !request.is_inline() {
            let [first, second] = zerocopy::transmute!(Buffer::from(sge));
            self.post_block(request, sge.length, 1, [first, second, 0, 0, 0, 0]);
            return true;
        }
        let mut data = [0; 6];
        let (header, room) = data.as_mut_bytes().split_at_mut(INLINE_HEADER as usize);
        let room = room
            .get_mut(..sge.length as usize)
            .filter(|_| sge.length <= self.capacities.max_inline_data);
        // SAFETY: the caller's promise.
        let Some((room, piece)) = room.zip(unsafe { inline_pieces(request.sges) }.next()) else {
            return false;
        };
        room.copy_from_slice(piece);
        header.copy_from_slice(&(INLINE | sge.length).to_be_bytes());
        self.post_block(request, sge.length, inline_segments(sge.length as usize), data);
        true
    }

    #[inline(always)]
    fn ring(&mut self, _: &dyn Channel) -> Result<()> {
        let (latest, end) = (self.latest, self.blocks);
        self.announce(end);
        self.parts.bell.ring(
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
