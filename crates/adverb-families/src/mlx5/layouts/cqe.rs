//! CQEs, and the doorbell that arms their queue.

use adverb_uverbs::layouts;
use adverb_verbs::{Completion, CompletionFlags, CompletionOpcode, Lid, Notify, QpNumber, Status};
use zerocopy::big_endian::{U16, U32, U64};

use crate::codes::add_immediate;

/// The bits of a queue pair's number, of an index, and of a count of CQEs.
pub const LOW_24: u32 = 0xff_ffff;
/// Where the doorbell that arms completion queues lies in the first page of doorbells.
pub const ARMING_REGISTER: usize = 0x20;

layouts! {
    /// From the top, `sender` says whether there is a GRH, the service level and the queue pair.
    /// `path_bits` are the low bits of the LID that a message was sent to. `packet` and `vlan` are a
    /// frame's.
    CqeSource[16] {
        unused: u8, path_bits: u8, padding: [u8; 4], lid: U16, sender: U32, packet: u16, vlan: U16,
    }
    /// `index` is the queue's own in version 1, and in version 0 the number of a shared queue.
    /// `word` is an immediate, a key or a P_Key index. A failure has its two codes at the end of `timestamp`.
    Body[24] { index: U32, word: U32, matching: u32, length: U32, timestamp: U64 }
    /// The last word, which the device writes last. `opcode_qp` has a send's opcode on top.
    /// `counter` is where the request lies in its ring.
    Trailer[8] { opcode_qp: U32, counter: U16, signature: u8, state: u8 }
    /// What is left of a compressed CQE. `check` is a hash of its packet, or a checksum.
    ShortCqe[8] { check: U32, length: U32 }
    /// A CQE of 128 bytes has 64 more before these.
    Cqe[64] { unused: [u64; 2], source: CqeSource, body: Body, trailer: Trailer }
}

/// The values of [`Trailer::kind`].
pub mod kind {
    pub const SENT: u8 = 0;
    pub const WRITE_IMMEDIATE: u8 = 1;
    pub const RECEIVED: u8 = 2;
    pub const RECEIVED_IMMEDIATE: u8 = 3;
    pub const RECEIVED_INVALIDATE: u8 = 4;
    /// The queue goes on in its new ring.
    pub const RESIZED: u8 = 5;
    pub const SEND_FAILED: u8 = 13;
    pub const RECV_FAILED: u8 = 14;
    pub const UNWRITTEN: u8 = 15;
}

impl Trailer {
    /// In `state`: it is set on odd laps.
    pub const OWNER: u8 = 1 << 0;
    /// The message lies in the first 32 bytes of the CQE.
    pub const HOLDS_32: u8 = 1 << 2;
    /// It lies in the 64 before those.
    pub const HOLDS_64: u8 = 1 << 3;

    /// Both of those: it is the title of compressed CQEs.
    pub const COMPRESSED: u8 = Self::HOLDS_32 | Self::HOLDS_64;

    pub fn of(kind: u8) -> Self {
        Self { state: kind << 4, ..Self::default() }
    }

    #[inline]
    pub fn kind(&self) -> u8 {
        self.state >> 4
    }

    #[inline]
    pub fn holds_message(&self) -> bool {
        self.state & (Self::HOLDS_32 | Self::HOLDS_64) != 0
    }

    #[inline]
    pub fn qp(&self) -> QpNumber {
        QpNumber(self.opcode_qp.get() & LOW_24)
    }
}

/// Each failure, and its syndrome.
const SYNDROMES: [(Status, u8); 13] = [
    (Status::LocalLength, 0x01),
    (Status::LocalQpOperation, 0x02),
    (Status::LocalProtection, 0x04),
    (Status::Flushed, 0x05),
    (Status::WindowBind, 0x06),
    (Status::BadResponse, 0x10),
    (Status::LocalAccess, 0x11),
    (Status::RemoteInvalidRequest, 0x12),
    (Status::RemoteAccess, 0x13),
    (Status::RemoteOperation, 0x14),
    (Status::RetryExceeded, 0x15),
    (Status::RnrRetryExceeded, 0x16),
    (Status::RemoteAborted, 0x22),
];

impl Cqe {
    /// The CQE of a completion, less its index and where its request lies.
    #[inline]
    pub fn encode(completion: &Completion) -> Self {
        let Completion { status, length, timestamp, qp, .. } = *completion;
        let (kind, word) = match (completion.immediate(), completion.invalidated()) {
            _ if !completion.opcode.is_receive() => {
                (if status == Status::Success { kind::SENT } else { kind::SEND_FAILED }, 0)
            }
            _ if status != Status::Success => (kind::RECV_FAILED, 0),
            (Some(data), _) if completion.opcode == CompletionOpcode::RecvWriteImmediate => {
                (kind::WRITE_IMMEDIATE, data.value())
            }
            (Some(data), _) => (kind::RECEIVED_IMMEDIATE, data.value()),
            (_, Some(key)) => (kind::RECEIVED_INVALIDATE, key.0),
            _ => (kind::RECEIVED, completion.partition.into()),
        };
        let last = if status == Status::Success { timestamp } else { codes(completion) };
        let has_route = u32::from(completion.flags.contains(CompletionFlags::GRH));
        let sender = has_route << 28
            | u32::from(completion.service_level & 0xf) << 24
            | completion.source_qp.0;
        Self {
            unused: [0; 2],
            source: CqeSource {
                path_bits: completion.path_bits,
                lid: completion.source_lid.0.into(),
                sender: sender.into(),
                ..CqeSource::default()
            },
            body: Body {
                word: word.into(),
                length: length.into(),
                timestamp: last.into(),
                ..Body::default()
            },
            trailer: Trailer { opcode_qp: qp.0.into(), ..Trailer::of(kind) },
        }
    }
}

/// A failure's syndrome, and the vendor's code above that. The latter are undocumented, so each is
/// one that real devices have logged with its syndrome, or else zero.
#[cold]
fn codes(&Completion { status, opcode, .. }: &Completion) -> u64 {
    let vendor = match status {
        Status::LocalQpOperation => 0x68,
        Status::LocalProtection if opcode.is_receive() => 0x32,
        Status::LocalProtection => 0x51,
        Status::Flushed => 0xf9,
        Status::RemoteInvalidRequest => 0x8a,
        Status::RemoteAccess => 0x88,
        Status::RemoteOperation => 0x89,
        Status::RetryExceeded => 0x81,
        _ => 0,
    };
    let syndrome = SYNDROMES.iter().find(|known| known.0 == status).map_or(0xff, |known| known.1);
    u16::from_be_bytes([vendor, syndrome]).into()
}

impl Body {
    /// Fills in how a request failed.
    #[inline]
    pub fn decode_failure(&self, completion: &mut Completion) {
        let [.., vendor, syndrome] = self.timestamp.to_bytes();
        let known = SYNDROMES.iter().find(|failure| failure.1 == syndrome);
        completion.status = known.map_or(Status::General, |failure| failure.0);
        completion.vendor_error = vendor.into();
    }

    /// Fills in what a receive of this `kind` took.
    #[inline(always)]
    pub fn decode_receipt(&self, kind: u8, completion: &mut Completion) {
        completion.length = self.length.get();
        if kind == kind::RECEIVED {
            completion.partition = self.word.get() as u16;
        } else if kind == kind::RECEIVED_INVALIDATE {
            (completion.flags, completion.extra) = (CompletionFlags::WITH_INV, self.word.get());
        } else {
            add_immediate(completion, self.word.get());
            if kind == kind::WRITE_IMMEDIATE {
                completion.opcode = CompletionOpcode::RecvWriteImmediate;
            }
        }
    }
}

impl CqeSource {
    /// Fills in who sent a message.
    #[inline(always)]
    pub fn decode(&self, completion: &mut Completion) {
        let sender = self.sender.get();
        (completion.source_lid, completion.path_bits) =
            (Lid(self.lid.get()), self.path_bits & 0x7f);
        completion.source_qp = QpNumber(sender & LOW_24);
        completion.service_level = (sender >> 24) as u8 & 0xf;
        if sender >> 28 & 3 != 0 {
            completion.flags |= CompletionFlags::GRH;
        }
    }
}

/// A request for an event, as the record holds it. The doorbell adds the queue's number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ArmingWord(pub u32);

impl ArmingWord {
    const SOLICITED: u32 = 1 << 24;

    /// It follows so many `events`, and so many `consumed` CQEs.
    pub fn new(notify: Notify, events: u32, consumed: u32) -> Self {
        let command = if notify == Notify::Solicited { Self::SOLICITED } else { 0 };
        Self((events & 3) << 28 | command | consumed & LOW_24)
    }

    pub fn notify(self) -> Notify {
        if self.0 & Self::SOLICITED == 0 { Notify::Next } else { Notify::Solicited }
    }

    pub fn consumed(self) -> u32 {
        self.0 & LOW_24
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The model's fabric has one P_Key and one LID for each port, so it never gives these.
    #[test]
    fn a_receive_has_its_pkey_index_and_path_bits() {
        let mut bytes = [0u8; 64];
        (bytes[17], bytes[38], bytes[39]) = (0x85, 1, 2);
        let (cqe, mut completion): (Cqe, _) = (zerocopy::transmute!(bytes), Completion::default());
        cqe.body.decode_receipt(kind::RECEIVED, &mut completion);
        cqe.source.decode(&mut completion);
        assert_eq!((completion.partition, completion.path_bits), (0x102, 5));
    }
}
