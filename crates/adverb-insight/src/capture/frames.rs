//! The frames of raw packet queue pairs. A capture has only IP packets, so it gets theirs.

use adverb_verbs::{Operation, SendFlags};
use adverb_wire::ethernet::{Headers, Segment, fill_checksums};

use super::CaptureFile;
use crate::layer::Request;
use crate::memory::Payload;

/// Writes them as they are after any offloads.
pub fn write(request: &Request, payload: Payload<'_>, file: &mut CaptureFile) -> Option<()> {
    let (total, mut offset) = (payload.len() as usize, 0);
    let most = match request.operation {
        Operation::Tso(cut) if cut.mss != 0 => cut.mss,
        _ => u16::MAX,
    };
    let whole = payload.pieces(most.into(), |piece| {
        let mut frame = [&request.header, piece].concat();
        if let Operation::Tso(cut) = &request.operation {
            Segment::at(offset, total, cut).finish(&mut frame);
        } else if request.flags.contains(SendFlags::IP_CSUM) {
            fill_checksums(&mut frame);
        }
        if let Some(packet) = Headers::parse(&frame).and_then(|headers| headers.ip_packet()) {
            file.push(packet);
        }
        offset += piece.len();
    });
    file.flush();
    whole
}
