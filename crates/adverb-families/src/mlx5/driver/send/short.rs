//! A lone request of one entry that fits a block goes to the ring and the doorbell from registers.

use adverb_verbs::{Destination, Operation, QpState, RemoteAddress, SendRequest, Sge};
use zerocopy::IntoBytes;

use super::SendQueue;
use super::encode::inline_segments;
use crate::driver::grant::check_ready;
use crate::driver::{WorkQueue, inline_pieces};
use crate::mlx5::layouts::{Buffer, INLINE, INLINE_HEADER, Target, opcode};

/// The words of a block after its control segment, and how many segments of those are in use.
type Rest = ([u64; 6], u32);

impl SendQueue {
    /// Does nothing for a request that needs the general way, which also words any refusal.
    ///
    /// # Safety
    ///
    /// As for [`WorkQueue::write`].
    #[inline(always)]
    pub(super) unsafe fn post_in_one_block(
        &mut self,
        request: &SendRequest<'_>,
        state: QpState,
    ) -> Option<()> {
        let SendRequest { destination: Destination::Connected, sges: [sge], .. } = request else {
            return None;
        };
        let (coded, remote) = match request.operation {
            Operation::Send => ((opcode::SEND, 0), None),
            Operation::SendWithImmediate(data) => ((opcode::SEND_IMMEDIATE, data.value()), None),
            Operation::Write(to) => ((opcode::WRITE, 0), Some(to)),
            Operation::WriteWithImmediate(to, data) => {
                ((opcode::WRITE_IMMEDIATE, data.value()), Some(to))
            }
            Operation::Read(from) if self.grant.operations.contains(request.operation.kind()) => {
                ((opcode::READ, 0), Some(from))
            }
            _ => return None,
        };
        if !self.is_plain
            || self.fence != 0
            || check_ready(state).is_err()
            || sge.length == 0
            || self.room() == 0
        {
            return None;
        }
        match (request.is_inline(), remote) {
            (false, _) => self.post_block(request, coded, sge.length, buffer(sge, remote)),
            (true, None) => {
                // SAFETY: the caller's promise.
                let bytes = unsafe { self.inline(sge) }?;
                self.post_block(request, coded, sge.length, bytes);
            }
            (true, Some(_)) => return None,
        }
        Some(())
    }

    /// The bytes of an entry, if they fit and are allowed.
    ///
    /// # Safety
    ///
    /// It must be readable memory.
    #[inline(always)]
    unsafe fn inline(&self, sge: &Sge) -> Option<Rest> {
        let mut words = [0; 6];
        let (header, room) = words.as_mut_bytes().split_at_mut(INLINE_HEADER as usize);
        let room = room
            .get_mut(..sge.length as usize)
            .filter(|_| sge.length <= self.grant.capacities.max_inline_data)?;
        // SAFETY: the caller's promise.
        room.copy_from_slice(unsafe { inline_pieces(std::slice::from_ref(sge)) }.next()?);
        header.copy_from_slice(&(INLINE | sge.length).to_be_bytes());
        Some((words, inline_segments(sge.length as usize)))
    }

    #[inline(always)]
    fn post_block(&mut self, request: &SendRequest<'_>, coded: (u8, u32), length: u32, rest: Rest) {
        let (start, end) = (self.blocks, self.blocks.wrapping_add(1));
        let ([c, d, e, f, g, h], segments) = rest;
        let [a, b] = zerocopy::transmute!(self.control(request.flags, 0, coded, 1 + segments));
        let block = [a, b, c, d, e, f, g, h];
        self.parts.ring.put_block(start, &block);
        self.track(start, request, length);
        (self.blocks, self.rung) = (end, end);
        self.announce(end);
        self.parts.bell.ring_block(&block);
    }
}

#[inline(always)]
fn buffer(sge: &Sge, remote: Option<RemoteAddress>) -> Rest {
    let [first, second] = zerocopy::transmute!(Buffer::from(sge));
    let Some(remote) = remote else { return ([first, second, 0, 0, 0, 0], 1) };
    let [address, key] = zerocopy::transmute!(Target::from(remote));
    ([address, key, first, second, 0, 0], 2)
}
