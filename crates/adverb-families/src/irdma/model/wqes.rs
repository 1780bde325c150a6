//! Decoding the model's copy of a WQE.

use adverb_verbs::{
    Access, Destination, Immediate, Key, Operation, QKey, QpNumber, RemoteAddress, Result,
    SendFlags, SendRequest, Sge,
};
use zerocopy::IntoBytes;

use super::rings::Identity;
use crate::irdma::layouts::{
    Generation, QUANTUM, fragment_offset, fragment_quanta, header, opcode,
};
use crate::model::{AhNumbers, bind, inline_sge};

pub(super) const MAX_QUANTA: usize = 8;

/// The model's copy of a WQE, and what its request refers to.
pub(super) struct Descriptor {
    pub(super) quanta: [[u64; 4]; MAX_QUANTA],
    sges: [Sge; 2 * MAX_QUANTA],
    inline: [u8; MAX_QUANTA * QUANTUM],
}

#[inline]
pub(super) fn code(header: u64) -> u8 {
    (header >> header::OPCODE_SHIFT) as u8 & opcode::MASK
}

#[inline]
pub(super) fn fragments(header: u64) -> usize {
    (header >> header::FRAGMENTS_SHIFT & 0xf) as usize + 1
}

#[inline]
fn inline_length(header: u64) -> u8 {
    (header >> header::INLINE_LENGTH_SHIFT) as u8
}

#[inline]
fn send_flags(header: u64) -> SendFlags {
    let mut flags = SendFlags::empty();
    flags.set(SendFlags::SIGNALED, header & header::SIGNALED != 0);
    flags.set(SendFlags::FENCE, header & header::FENCE != 0);
    flags.set(SendFlags::INLINE, header & header::INLINE != 0);
    flags.set(
        SendFlags::SOLICITED,
        matches!(
            code(header),
            opcode::SEND_SOLICITED | opcode::SEND_SOLICITED_INVALIDATE | opcode::WRITE_SOLICITED
        ),
    );
    flags
}

/// How many quanta a send's header claims.
#[inline]
pub(super) fn send_quanta(generation: Generation, header: u64) -> u32 {
    match header & header::INLINE {
        0 => fragment_quanta(fragments(header)),
        _ => generation.inline_quanta(inline_length(header).into()),
    }
}

impl Descriptor {
    pub(super) const EMPTY: Self = Self {
        quanta: [[0; _]; _],
        sges: [Sge { address: 0, length: 0, key: Key(0) }; _],
        inline: [0; _],
    };

    /// The fragments that are not empty.
    #[inline]
    pub(super) fn fragments(&mut self, generation: Generation, header: u64) -> &[Sge] {
        let (words, mut count) = (self.quanta.as_flattened(), 0);
        for index in usize::from(header & header::IMMEDIATE != 0)..fragments(header) {
            let at = fragment_offset(index) / 8;
            self.sges[count] = generation.sge([words[at], words[at + 1]]);
            count += usize::from(self.sges[count].length != 0);
        }
        &self.sges[..count]
    }

    #[inline]
    fn inline(&mut self, generation: Generation, header: u64) -> &[Sge] {
        let mut end = 0;
        for quantum in 0..send_quanta(generation, header) as usize {
            let (offset, length) = generation.inline_run(quantum);
            self.inline[end..][..length]
                .copy_from_slice(&self.quanta.as_bytes()[offset..][..length]);
            end += length;
        }
        self.sges[0] = inline_sge(&self.inline, inline_length(header).into());
        &self.sges[..1]
    }

    #[inline]
    fn operation(&self, generation: Generation) -> Result<Operation, &'static str> {
        let [first, second, target, header] = self.quanta[0];
        let (key, immediate) = (
            Key(header as u32),
            (header & header::IMMEDIATE != 0).then(|| Immediate::from_value(first as u32)),
        );
        let remote = RemoteAddress { address: target, key };
        Ok(match (code(header), immediate) {
            (_, Some(_)) if generation == Generation::First => return Err("it has an immediate"),
            (opcode::SEND | opcode::SEND_SOLICITED, None) => Operation::Send,
            (opcode::SEND | opcode::SEND_SOLICITED, Some(value)) => {
                Operation::SendWithImmediate(value)
            }
            (opcode::SEND_INVALIDATE | opcode::SEND_SOLICITED_INVALIDATE, None) => {
                Operation::SendWithInvalidate(key)
            }
            (opcode::WRITE | opcode::WRITE_SOLICITED, None) => Operation::Write(remote),
            (opcode::WRITE | opcode::WRITE_SOLICITED, Some(value)) => {
                Operation::WriteWithImmediate(remote, value)
            }
            _ if header & header::INLINE != 0 => {
                return Err("it has inline data, but sends nothing");
            }
            (opcode::READ, None) if generation == Generation::First && fragments(header) > 1 => {
                return Err("it is a read of several SGEs");
            }
            (opcode::READ, None) => Operation::Read(remote),
            (opcode::INVALIDATE, None) => {
                Operation::LocalInvalidate(generation.sge([first, second]).key)
            }
            (opcode::BIND, None) => {
                let ([window, region], mut access) =
                    (generation.bound_keys(second), Access::empty());
                access.set(Access::REMOTE_READ, header & header::BIND_READ != 0);
                access.set(Access::REMOTE_WRITE, header & header::BIND_WRITE != 0);
                access.set(Access::ZERO_BASED, header & header::BIND_ADDRESSED == 0);
                bind(window, region, first, target, access)
            }
            _ => return Err("it has an unknown operation"),
        })
    }

    #[inline]
    pub(super) fn send(
        &mut self,
        identity: &Identity,
        ahs: &AhNumbers,
        id: u64,
    ) -> Result<SendRequest<'_>, String> {
        let ([.., target, header], generation) = (self.quanta[0], identity.generation);
        if send_quanta(generation, header) > MAX_QUANTA as u32 {
            return Err("it is longer than eight quanta".into());
        }
        let operation = self.operation(generation)?;
        let destination = if identity.is_datagram {
            let ah = ahs.get((header & header::AH) as u32)?;
            Destination::Datagram {
                ah,
                qp: QpNumber((target >> 32) as u32 & 0xff_ffff),
                qkey: QKey(target as u32),
            }
        } else {
            Destination::Connected
        };

        let flags = send_flags(header);
        let sges = match operation {
            Operation::Bind(_) | Operation::LocalInvalidate(_) => &[],
            _ if flags.contains(SendFlags::INLINE) => self.inline(generation, header),
            _ => self.fragments(generation, header),
        };
        Ok(SendRequest { id, operation, flags, sges, destination })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::rig::trials(256))]

        #[test]
        fn any_bytes_give_a_bounded_request_or_a_fault(
            mut quanta in any::<[[u64; 4]; MAX_QUANTA]>(),
            code in 0..16u64,
            first in any::<bool>(),
        ) {
            quanta[0][3] = quanta[0][3] & !(0x3f << header::OPCODE_SHIFT) | code << header::OPCODE_SHIFT;
            let generation = if first { Generation::First } else { Generation::Second };
            let identity = Identity { number: QpNumber(1), cookie: 0, generation, is_datagram: false, is_iwarp: false };
            let mut wqe = Descriptor { quanta, ..Descriptor::EMPTY };
            if let Ok(request) = wqe.send(&identity, &AhNumbers::new(0), 0) {
                prop_assert!(!matches!(code as u8, 2 | 7 | 9 | opcode::NOP | 14..));
                prop_assert!(!request.is_inline() || Sge::total(request.sges) <= 240);
            }
        }
    }
}
