//! What Ethernet frames add to a send, and to a receive's CQE.

use adverb_uverbs::layouts;
use adverb_verbs::{Completion, CompletionFlags, SendFlags};
use zerocopy::big_endian::{U16, U32};

use super::{Cqe, CqeSource, LOW_24, SEGMENT, Trailer};

/// In [`Offloads::checksums`]: that of IPv4, and that of TCP or UDP.
const FILLED: u8 = 0b11 << 6;
/// In [`CqeSource::packet`]: both checksums are right, and the packet is IPv4.
const SOUND_IPV4: u16 = u16::from_ne_bytes([0b11 << 1, 2 << 2]);
const SOUND_MASK: u16 = u16::from_ne_bytes([0b11 << 1, 3 << 2]);
/// A VLAN tag was stripped.
const STRIPPED: u16 = u16::from_ne_bytes([0, 1]);

layouts! {
    /// It follows the control segment. The frame's first `header_length` bytes start in `header`.
    Offloads[16] {
        reserved: u32, checksums: u8, padding: u8, mss: U16, metadata: u32, header_length: U16,
        header: [u8; 2],
    }
}

impl Offloads {
    /// Where the header starts.
    pub const HEADER: usize = std::mem::offset_of!(Self, header);

    pub fn new(flags: SendFlags, mss: u16, header_length: u16) -> Self {
        let checksums = FILLED * u8::from(flags.contains(SendFlags::IP_CSUM));
        Self { checksums, mss: mss.into(), header_length: header_length.into(), ..Self::default() }
    }

    pub fn send_flags(&self) -> SendFlags {
        if self.checksums & FILLED == 0 { SendFlags::empty() } else { SendFlags::IP_CSUM }
    }

    /// How many segments it takes, with its header.
    pub fn segments(&self) -> u32 {
        (Self::HEADER + usize::from(self.header_length.get())).div_ceil(SEGMENT) as u32
    }
}

/// Makes a CQE that of a frame, which has its rule's tag where others have their queue pair.
pub fn encode_frame(cqe: &mut Cqe, completion: &Completion, is_tagged: bool) {
    let is_sound = completion.flags.contains(CompletionFlags::IP_CSUM_OK);
    cqe.source.packet =
        (SOUND_IPV4 * u16::from(is_sound)) | (STRIPPED * u16::from(completion.partition != 0));
    (cqe.source.vlan, cqe.body.word) = (completion.partition.into(), U32::ZERO);
    if is_tagged {
        cqe.trailer.opcode_qp = U32::new(completion.flow_tag() & LOW_24);
    }
}

/// Fills in what [`encode_frame`] wrote.
#[inline]
pub fn decode_frame(source: &CqeSource, trailer: Trailer, completion: &mut Completion) {
    (completion.extra, completion.partition) = (trailer.qp().0, source.vlan.get());
    completion.flags.set(CompletionFlags::IP_CSUM_OK, source.packet & SOUND_MASK == SOUND_IPV4);
}
